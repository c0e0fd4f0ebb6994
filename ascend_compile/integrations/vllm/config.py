"""Check what vLLM's configuration asks of us, and fill in our defaults."""

import dataclasses
import os
import sys
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.logger import init_logger

from ascend_compile.integrations.vllm import BACKEND, fit, patches
from ascend_compile.options import Options, require_choice

logger = init_logger(f"vllm.{__name__}")

BATCH_INVARIANCE = "VLLM_BATCH_INVARIANT is set, and our kernels sum in an order that depends on the batch"
_LEFT_TO_US = "ascend_chooses"
_SIZES = ("cudagraph_capture_sizes", "prefill_cudagraph_capture_token_sizes")
_GRAPH_SETTINGS = {
    "mode": ("cudagraph_mode",),
    "sizes": _SIZES,
    "largest size": (*_SIZES, "max_cudagraph_capture_size", "max_prefill_cudagraph_capture_tokens"),
}


def wants_ascend(config: VllmConfig | None) -> bool:
    return config is not None and config.compilation_config.backend == BACKEND


def options_of(config: VllmConfig) -> Options:
    from ascend_compile.compiler.pass_list import parse_options

    given = config.compilation_config.inductor_compile_config.get(BACKEND) or {}
    options = parse_options(given)
    # Layers whose weights are prefetched take turns in one buffer, so what a graph reads there is never frozen.
    is_prefetched = config.offload_config.prefetch.offload_group_size > 0
    return dataclasses.replace(options, freeze_weights=False) if is_prefetched else options


def check_backend_name(config: VllmConfig) -> None:
    """vLLM takes any name, and then runs its platform's compiler."""
    compilation = config.compilation_config
    name = compilation.backend
    through_dynamo = compilation.mode in (CompilationMode.STOCK_TORCH_COMPILE, CompilationMode.DYNAMO_TRACE_ONCE)
    if not (through_dynamo and ("." in name or name in torch.compiler.list_backends(exclude_tags=()))):
        require_choice("compilation backend", name, (BACKEND, "inductor", "eager"))


def note_what_is_left_to_us(config: VllmConfig) -> None:
    """Before any default is filled in. The note must reach the workers, and only that dictionary takes a new key."""
    compilation = config.compilation_config
    if wants_ascend(config) and compilation.cudagraph_mode is None:
        unset = [
            key for key, names in _GRAPH_SETTINGS.items() if all(vars(compilation)[each] is None for each in names)
        ]
        compilation.inductor_compile_config = {**compilation.inductor_compile_config, _LEFT_TO_US: unset}


def left_to_us(config: VllmConfig) -> list[str]:
    """Of the graphs' "mode", "sizes" and "largest size", those that the user has not set. A mode settles all."""
    return list(config.compilation_config.inductor_compile_config.get(_LEFT_TO_US, ()))


def apply_defaults(config: VllmConfig, graphs: CUDAGraphMode = CUDAGraphMode.FULL_DECODE_ONLY) -> None:
    """For backend "ascend": whole decode steps as one graph, with attention inside it."""
    compilation, options = config.compilation_config, options_of(config)
    if advice := fit.untested():
        logger.warning(advice)
    # Only a server has loaded this module. No other process should pay for importing a web framework.
    if "vllm.entrypoints.launchers.app" in sys.modules:
        fit.install(patches.SERVER)
    if reason := why_uncompiled(config):
        logger.warning('Backend "ascend" will compile nothing, because %s.', reason)
        return
    if options.graph_mode == "ge":
        # vLLM then pads decode steps to a set of sizes, and each gets a GE graph in place of a captured one.
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    elif options.graph_mode == "eager":
        compilation.cudagraph_mode = CUDAGraphMode.NONE
    elif (connector := layerwise_connector(config)) and compilation.cudagraph_mode != CUDAGraphMode.NONE:
        logger.warning("%s is called at each layer, which a full graph would skip. Graphs are piecewise.", connector)
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
    elif not isinstance(compilation.cudagraph_mode, CUDAGraphMode):
        pooling = config.model_config is not None and config.model_config.pooler_config is not None
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE if pooling else graphs
    # vLLM would otherwise cut attention out before we see the graph.
    if compilation.splitting_ops is None and not compilation.cudagraph_mode.has_piecewise_cudagraphs():
        compilation.splitting_ops = []
    # Our rules match what vLLM's own IR ops are made of.
    compilation.ir_enable_torch_wrap = False
    # That artifact can hold Inductor's output only; with it, a second start finds nothing to run.
    os.environ["VLLM_USE_MEGA_AOT_ARTIFACT"] = "0"


def chooses_our_compiler(config: VllmConfig | None) -> bool:
    """Batch invariance needs vllm-ascend's own kernels, so its own compiler stays."""
    return wants_ascend(config) and not envs.VLLM_BATCH_INVARIANT


def has_sparse_attention(config: VllmConfig) -> bool:
    return config.model_config is not None and hasattr(config.model_config.hf_text_config, "index_topk")


def layerwise_connector(config: VllmConfig) -> str | None:
    """The KV connector's name, if its calls around each layer's attention do anything."""
    if config.kv_transfer_config is None or not config.kv_transfer_config.is_kv_transfer_instance:
        return None
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    connector = KVConnectorFactory.get_connector_class(config.kv_transfer_config)
    return connector.__name__ if acts_at_each_layer(connector) else None


def acts_at_each_layer(connector: Any) -> bool:
    """Every connector must define both hooks, and few declare that they need them. An empty body uses no name."""
    hooks = (connector.wait_for_layer_load, connector.save_kv_layer)
    return any(hook.__code__.co_names or hook.__code__.co_freevars for hook in hooks)


def uses_ge(config: VllmConfig) -> bool:
    return chooses_our_compiler(config) and options_of(config).graph_mode == "ge"


def keep_compiling(config: VllmConfig, mode: CompilationMode) -> None:
    """After vllm-ascend has had its say on a configuration whose compilation mode was `mode`."""
    compilation = config.compilation_config
    if envs.VLLM_BATCH_INVARIANT:
        return
    if mode == CompilationMode.VLLM_COMPILE and config.model_config and not config.model_config.enforce_eager:
        compilation.mode = mode
    elif mode != compilation.mode:
        logger.warning('Backend "ascend" will compile nothing, because vllm-ascend has turned mode %s off.', mode)


def why_uncompiled(config: VllmConfig) -> str | None:
    """Only the user's own wish counts. A model that vLLM will not compile is traced by us."""
    compilation = config.compilation_config
    if config.model_config is not None and config.model_config.enforce_eager:
        return "enforce_eager is set"
    if envs.VLLM_BATCH_INVARIANT:
        return BATCH_INVARIANCE
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        return "TORCH_COMPILE_DISABLE is set"
    if not compilation.mode and not config.optimization_level:
        return "the optimization level is 0"
    if compilation.mode == CompilationMode.NONE and not compilation.use_breakable_cudagraph:
        return "the compilation mode is NONE"
    return None


def uses_our_compiler(config: VllmConfig) -> bool:
    """In its two other modes, vLLM calls the backend as `torch.compile` does."""
    mode = config.compilation_config.mode
    return mode in (CompilationMode.VLLM_COMPILE, CompilationMode.NONE) and not why_uncompiled(config)
