"""Every name of vLLM, torch or Triton that we replace, each with its reason."""

import contextlib
import difflib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm import BACKEND, COMPILER, PASS_MANAGER
from ascend_compile.integrations.vllm.versions import mismatch


def _wrap_classmethod(platform: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the platform's own method first."""
    original = getattr(platform, name)
    setattr(platform, name, classmethod(lambda _, *args: wrapper(original, *args)))


def refuse_in_an_old_vllm(platform: Any) -> None:
    """It lacks the hooks that we need. A program that asks for another backend must not notice us."""

    def update_config(update_as_platform: Callable[[Any], None], vllm_config: Any) -> None:
        if vllm_config.compilation_config.backend == BACKEND:
            raise AscendCompileError(f'This vLLM is too old for backend "ascend". {mismatch("vllm")}')
        update_as_platform(vllm_config)

    _wrap_classmethod(platform, "check_and_update_config", update_config)


def watch_backend_name(platform: Any, *, served: bool) -> None:
    """vLLM ignores the backend's name and asks the platform, which would silently run another compiler."""

    def apply_defaults(apply_platform_defaults: Callable[[Any], None], vllm_config: Any) -> None:
        # On another's platform, only our name and its misspellings are our business.
        if not difflib.get_close_matches(
            vllm_config.compilation_config.backend.casefold().strip(), [BACKEND], cutoff=0.7
        ):
            apply_platform_defaults(vllm_config)
            return
        from ascend_compile.integrations.vllm import config

        config.check_backend_name(vllm_config)
        if config.wants_ascend(vllm_config) and not served:
            raise AscendCompileError(
                f'Backend "ascend" does not serve vLLM\'s platform {platform.__name__}, which would run another '
                "compiler in its place. It serves vllm-ascend, and CPUs where vLLM is built with "
                "VLLM_TARGET_DEVICE=empty. Choose another backend, or see ascend_compile's README."
            )
        apply_platform_defaults(vllm_config)
        if config.wants_ascend(vllm_config):
            config.warn_if_untested("vllm-ascend")
            config.apply_defaults(vllm_config)

    _wrap_classmethod(platform, "apply_config_platform_defaults", apply_defaults)


def take_over_compiling(platform: Any) -> None:
    """vllm-ascend offers no way to choose a compiler. With any backend but ours, all of this is its own."""

    def answer(ours: str, ask_platform: Callable[[], str]) -> str:
        from vllm.config import get_current_vllm_config_or_none

        from ascend_compile.integrations.vllm import config

        return ours if config.wants_ascend(get_current_vllm_config_or_none()) else ask_platform()

    def update_config(update_as_platform: Callable[[Any], None], vllm_config: Any) -> None:
        from ascend_compile.integrations.vllm import config

        mode = vllm_config.compilation_config.mode
        update_as_platform(vllm_config)
        if config.wants_ascend(vllm_config):
            config.keep_compiling(vllm_config, mode)

    _wrap_classmethod(platform, "get_compile_backend", functools.partial(answer, COMPILER))
    _wrap_classmethod(platform, "get_pass_manager_cls", functools.partial(answer, PASS_MANAGER))
    # It turns compiling off wherever it captures no ACL graph, which GE and eager graph modes do not.
    _wrap_classmethod(platform, "check_and_update_config", update_config)


@functools.cache
def after_ascend_metadata_is_built(callback: Callable[[Any, Any], None]) -> None:
    """A replay runs none of our Python, so this is the one place in a step to prepare what it reads."""
    from vllm_ascend.attention.attention_v1 import AscendAttentionMetadataBuilder
    from vllm_ascend.attention.mla_v1 import AscendMLAMetadataBuilder

    def wrapped(build: Callable[..., Any]) -> Callable[..., Any]:
        def build_then_call(
            builder: Any, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
        ) -> Any:
            metadata = build(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)
            callback(metadata, common_attn_metadata)
            return metadata

        return build_then_call

    for builder in (AscendAttentionMetadataBuilder, AscendMLAMetadataBuilder):
        builder.build = wrapped(builder.build)


@functools.cache
def after_loading_a_model() -> None:
    """vLLM tells a compiler of no model, but only of the graphs of those parts that it compiles itself."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load_model = BaseModelLoader.load_model

    def load_then_adopt(loader: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_compile.integrations.vllm import config

        model = load_model(loader, vllm_config, *args, **kwargs)
        if config.wants_ascend(vllm_config):
            # Only now, since it insists on our version of torch.
            from ascend_compile.integrations.vllm import towers

            towers.compile_towers(model, vllm_config)
            model.load_weights = _noting_a_reload(model.load_weights)
        return model

    BaseModelLoader.load_model = load_then_adopt


@functools.cache
def watch_reloads() -> None:
    """Weights that are already in the kernels' format are copied in without the model's `load_weights`."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    GPUModelRunner.reload_weights = _noting_a_reload(GPUModelRunner.reload_weights)


def _noting_a_reload(load: Callable[..., Any]) -> Callable[..., Any]:
    from ascend_compile.targets.npu import derived

    @functools.wraps(load)
    def noting(*args: Any, **kwargs: Any) -> Any:
        derived.STALE.set()
        return load(*args, **kwargs)

    return noting


def place_ray_workers_on_cpus() -> None:
    """vLLM's Ray executor takes a worker's device for an accelerator, with a number and a resource of its own."""
    from vllm.v1.executor import ray_executor_v2

    from ascend_compile.integrations.vllm.cpu.ray_actor import CpuActor

    ray_executor_v2.RayWorkerProc = CpuActor
    ray_executor_v2.RayExecutorV2._get_actor_resource_kwargs = staticmethod(lambda: {"num_gpus": 0})


def allow_shutdown_on_cpu() -> None:
    """vLLM calls these at shutdown, and they raise without an accelerator."""
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None


@functools.cache
def prepare_cpu_worker() -> None:
    """Let vLLM's GPU model runner, the only one with graph dispatch and speculation, run on a CPU."""
    # vLLM's own stand-ins for streams, events and pinned memory. They must precede its GPU modules.
    import vllm.v1.worker.cpu.shm  # noqa: F401

    _use_cpu_graphs()
    _mend_triton_interpreter()
    _serve_experts()
    _dequantise_exactly()
    _merge_latent_contexts()
    after_loading_a_model()

    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker import gpu_worker

    # Leaves torch one thread, as suits a GPU.
    gpu_worker.set_torch_threads_for_runtime = lambda: None
    # Selects vLLM's PyTorch twin of a kernel that the interpreter cannot run.
    topk_topp_sampler.HAS_TRITON = False


def _use_cpu_graphs() -> None:
    from vllm import forward_context
    from vllm.utils import torch_utils
    from vllm.v1.worker.gpu import cudagraph_utils

    from ascend_compile._torch import outside_dispatch_modes
    from ascend_compile.targets.cpu.graph import CpuGraph, shared_pool

    class CudaGraph(CpuGraph):
        # vLLM's own ops find their layer through a context that is gone at replay, so what they launch
        # is recorded in their place.
        __init__ = functools.partialmethod(CpuGraph.__init__, opens=lambda op: op.namespace == "vllm")

    # The runner calls these by name, and offers platforms no way in.
    torch.cuda.CUDAGraph = CudaGraph  # type: ignore[misc]
    torch.cuda.graph = lambda graph, pool=None, **_: graph.capturing(shared_pool(pool))  # type: ignore[misc, assignment]
    # Insists on a CUDA communicator.
    cudagraph_utils.graph_capture = lambda *_, **__: contextlib.nullcontext(types.SimpleNamespace(stream=None))
    # Needs vLLM's compiled extension. A piecewise graph's outputs keep their own memory instead.
    torch_utils.weak_ref_tensor = lambda tensor: tensor
    # These count each rank's tokens in tensors that are on the host even beside a GPU. A graph may freeze them.
    forward_context.DPMetadata.make = staticmethod(outside_dispatch_modes()(forward_context.DPMetadata.make))
    forward_context._compute_sp_num_tokens = outside_dispatch_modes()(forward_context._compute_sp_num_tokens)


def _serve_experts() -> None:
    from vllm import _custom_ops
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.fused_moe.runner import moe_runner

    from ascend_compile.integrations.vllm.config import options_of, wants_ascend
    from ascend_compile.integrations.vllm.cpu import experts

    # Both need vLLM's compiled extension.
    _custom_ops.topk_softmax, _custom_ops.topk_sigmoid = experts.topk_softmax, experts.topk_sigmoid
    # vLLM's own insists on one of its GPU kernels.
    experts.int8_moe.CompressedTensorsW8A8Int8MoEMethod = experts.Int8Experts
    opaque_forward = moe_runner.MoERunner._select_forward

    def select_forward(runner: Any) -> Any:
        config = get_current_vllm_config()
        # Tokens that cross ranks are counted in the forward context, which a compiled graph does not read again.
        crosses_ranks = runner.moe_config.dp_size > 1 or runner.moe_config.is_sequence_parallel
        if not wants_ascend(config) or crosses_ranks or "moe" in options_of(config).disable_passes:
            return opaque_forward(runner)
        return moe_runner._moe_forward if runner._shared_experts is None else moe_runner._moe_forward_shared

    # Except on its own CPU and TPU platforms, vLLM hides the router and all experts from the compiler.
    moe_runner.MoERunner._select_forward = select_forward


def _dequantise_exactly() -> None:
    from vllm.model_executor.layers.attention import mla_attention

    through_identity = mla_attention.get_and_maybe_dequant_weights

    def dequantised(layer: Any, out_dtype: torch.dtype) -> Any:
        if getattr(layer, "weight", torch.empty(0)).dtype != torch.int8:
            return through_identity(layer, out_dtype=out_dtype)
        return (layer.weight * layer.weight_scale.view(-1, 1)).to(out_dtype)

    # vLLM gets latent attention's up-projection by running it on an identity matrix, which a static scale rounds.
    mla_attention.get_and_maybe_dequant_weights = dequantised


def _merge_latent_contexts() -> None:
    from vllm.model_executor.layers.attention.mla_attention import MLADCPManager

    from ascend_compile.integrations.vllm.cpu.context_parallel import merge

    initialise = MLADCPManager.__init__

    def initialise_with_our_merge(manager: Any, *args: Any, **kwargs: Any) -> None:
        initialise(manager, *args, **kwargs)
        manager.combine = lambda attended, log_sums, **_: merge(attended, log_sums).to(attended.dtype)

    # Its own merge is a Triton kernel that the interpreter cannot launch.
    MLADCPManager.__init__ = initialise_with_our_merge


def _mend_triton_interpreter() -> None:
    from triton.runtime import JITFunction, interpreter

    from ascend_compile.targets.cpu.graph import launch_python

    builder, run = interpreter.InterpreterBuilder, interpreter.InterpretedFunction.run
    load, store = builder.create_masked_load, builder.create_masked_store

    def as_bool(mask: Any) -> Any:
        return interpreter.TensorHandle(mask.data.astype(bool), mask.dtype)

    # `vector & scalar` gives a mask of integers, which the interpreter's own loads and stores then reject.
    builder.create_masked_load = lambda self, pointers, mask, *rest: load(self, pointers, as_bool(mask), *rest)
    builder.create_masked_store = lambda self, at, value, mask, *rest: store(self, at, value, as_bool(mask), *rest)
    # Triton's own library functions are not interpreted if something imported Triton before vLLM found our platform.
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreter.InterpretedFunction(self.fn)(*args, **kwargs)
    # The interpreter writes memory behind torch's back, so a capture would miss its kernels.
    interpreter.InterpretedFunction.run = lambda *args, **kwargs: launch_python(run, *args, **kwargs)


@functools.cache
def replace_triton_kernels() -> None:
    """Interpreted, these take several times as long as the model's whole step."""
    from vllm.triton_utils.dispatcher import register_kernels

    from ascend_compile.integrations.vllm.cpu import batch_kernels, sampling_kernels  # noqa: F401
    from ascend_compile.integrations.vllm.cpu.launcher import REPLACEMENTS

    register_kernels(REPLACEMENTS)
