"""The platform: what vLLM asks before and while it builds an engine."""

import os
import platform
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from ascend_compile.integrations.vllm import PASS_MANAGER, fit, patches

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_PACKAGE = __name__.rpartition(".")[0]
COMPILER = f"{_PACKAGE}.adapter.CpuCompiler"
INDEXER_OP = "vllm::ascend_compile_indexer"
# Padding costs real arithmetic here, so the small sizes are exact. Larger steps gain little from a graph.
_DECODE_SIZES = (*range(1, 9), 12, 16, 20, 24, 28, 32)
_PIECEWISE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
_QUANTISATIONS = ("compressed-tensors", "gptq", "gptq_marlin", "auto_gptq", "awq", "awq_marlin", "auto_awq")
_SERVED = (
    "ascend_compile's CPU platform runs symmetric W8A8 int8 from compressed-tensors, "
    "and 4- or 8-bit integer weights from GPTQ, AWQ and compressed-tensors"
)


def _require_served_quantisation(config: "VllmConfig") -> None:
    schemes = getattr(config.quant_config, "target_scheme_map", {}).values()
    is_weight_only = config.quant_config is not None and not hasattr(config.quant_config, "target_scheme_map")
    for scheme in schemes:
        weights, inputs = scheme.get("weights"), scheme.get("input_activations")
        if weights and not inputs and f"{weights.type}{weights.num_bits}" in ("int4", "int8"):
            is_weight_only = True
            continue
        for part, given in (("weights", weights), ("input_activations", inputs)):
            kind = given and f"{'symmetric' if given.symmetric else 'asymmetric'} {given.type}{given.num_bits}"
            if kind != "symmetric int8":
                raise ValueError(f"{_SERVED}, and this model's {part} are {kind or 'not quantised'}")
    if is_weight_only and config.model_config.is_moe:
        raise ValueError("ascend_compile's CPU platform has no experts with weight-only quantisation. W8A8 has them")


def _refuse_batch_invariance() -> None:
    from vllm import envs

    from ascend_compile.integrations.vllm.config import BATCH_INVARIANCE

    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError(f"ascend_compile's CPU platform cannot serve this: {BATCH_INVARIANCE}.")


def _require_served_layers(config: "VllmConfig") -> None:
    if (model := config.model_config) is None:
        return
    if (model.is_hybrid or model.is_attention_free) and not hasattr(model.hf_text_config, "linear_num_key_heads"):
        raise ValueError(f"ascend_compile's CPU platform has no recurrent layers of the kind that {model.model} has")
    lora = config.lora_config
    if lora and model.is_moe and (not lora.target_modules or "experts" in lora.target_modules):
        raise ValueError(
            "ascend_compile's CPU platform has no LoRA on experts. Name the other layers in lora_target_modules"
        )


class CpuPlatform(Platform):
    # As a platform from a plugin, it has vLLM's layers run their PyTorch forms: no compiled extension is needed.
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    ray_device_key = "CPU"
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CUDAGraphMode

        from ascend_compile.integrations.vllm import config

        model, cache = vllm_config.model_config, vllm_config.cache_config
        if model is not None and model.is_hybrid and cache.enable_prefix_caching:
            config.logger.info("Prefix caching is off: the CPU platform's recurrent layers keep no earlier states.")
            cache.enable_prefix_caching, cache.mamba_block_size = False, model.max_model_len
        compilation = vllm_config.compilation_config
        # vLLM fills in our compiler where no backend is named. Its usual default stands.
        if compilation.backend == COMPILER:
            compilation.backend = "inductor"
        # Without vLLM's passes, nothing would lower its IR ops.
        compilation.ir_enable_torch_wrap = False
        config.check_backend_name(vllm_config)
        if config.wants_ascend(vllm_config):
            config.apply_defaults(vllm_config)
            return
        # Inductor's kernels call no operator, so a capture would not see them.
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        # Inductor would also reorder the indexer and the attention that reads its results.
        if compilation.splitting_ops is None and not config.has_sparse_attention(vllm_config):
            compilation.splitting_ops = []

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        _refuse_batch_invariance()
        _require_served_layers(vllm_config)
        _require_served_quantisation(vllm_config)
        parallel = vllm_config.parallel_config
        if splitting_ops := vllm_config.compilation_config.splitting_ops:
            splitting_ops += [INDEXER_OP] * (INDEXER_OP not in splitting_ops)
        if parallel.distributed_executor_backend == "ray":
            fit.install(patches.RAY)
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{_PACKAGE}.worker.CpuWorker"
        parallel.disable_custom_all_reduce = True
        # Both need a second stream.
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        parallel.enable_dbo = False
        # Its mask comes from a context that a compiled graph does not read again. Padding is routed like any token.
        os.environ["VLLM_MOE_SKIP_PADDING"] = "0"
        # OpenMP's threads do not survive a fork.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        # vLLM's benchmark of Inductor's combined kernels needs a GPU.
        vllm_config.compilation_config.inductor_compile_config.update(combo_kernels=False, benchmark_combo_kernel=False)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        from ascend_compile.integrations.vllm.config import logger
        from ascend_compile.integrations.vllm.cpu_platform.attention import Backend
        from ascend_compile.integrations.vllm.cpu_platform.mla import MlaBackend, SparseMlaBackend

        mla_backend = SparseMlaBackend if attn_selector_config.use_sparse else MlaBackend
        backend = mla_backend if attn_selector_config.use_mla else Backend
        if selected_backend is not None and selected_backend.name != backend.get_name():
            # vLLM picks one itself for some models.
            logger.warning_once("The CPU platform has one attention backend, and uses it for %s", selected_backend.name)
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"ascend_compile's CPU attention cannot serve this model: {'; '.join(reasons)}")
        return f"{backend.__module__}.{backend.__name__}"

    @classmethod
    def get_mla_prefill_backend_cls(cls, *_: Any) -> Any:
        # vLLM insists on one, though no token reaches it.
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

        return CPUSDPAMLAPrefillBackend

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        if quant not in _QUANTISATIONS:
            raise ValueError(f"{_SERVED}, and this model uses {quant}")

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{_PACKAGE}.lora.Adapters"

    @classmethod
    def get_compile_backend(cls) -> str:
        return COMPILER

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return PASS_MANAGER

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from ascend_compile.integrations.vllm.cpu_platform.launcher import replace_triton_kernels

        replace_triton_kernels()

    def get_cudagraph_capture_defaults(self, vllm_config: "VllmConfig") -> Any:
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        return CUDAGraphCaptureDefaults(max_prefill_tokens=_PIECEWISE_SIZES[-1], max_decode_requests=_DECODE_SIZES[-1])

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        return sorted({min(size, max_requests) for size in _DECODE_SIZES})

    @classmethod
    def get_prefill_cudagraph_capture_grid(cls, max_tokens: int, dense_head: bool = False) -> list[int]:
        return sorted({min(size, max_tokens) for size in _PIECEWISE_SIZES})

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        from ascend_compile.targets.cpu.graph import is_capturing

        return is_capturing()

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{_PACKAGE}.communicator.Communicator"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return platform.machine()

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return int(psutil.virtual_memory().total)

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return float(psutil.Process().memory_info().rss)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return (0, 0)

    @classmethod
    def _yes(cls) -> bool:
        return True

    opaque_attention_op = support_static_graph_mode = support_hybrid_kv_cache = use_custom_op_collectives = _yes
    is_sleep_mode_available = _yes

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def _nothing_to_do(cls, *_: Any) -> None:
        pass

    set_device = manual_seed_all = import_kernels = check_runner_kv_caches_multi_layer = _nothing_to_do
