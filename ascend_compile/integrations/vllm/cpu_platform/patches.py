"""Every name of vLLM, torch or Triton that our CPU platform replaces, each with its reason."""

import contextlib
import functools
import types
from typing import Any

import torch

from ascend_compile import foreign
from ascend_compile.integrations.vllm.cpu_platform.platform import COMPILER
from ascend_compile.integrations.vllm.patches import around_loading_a_model


def place_ray_workers_on_cpus() -> None:
    """vLLM's Ray executor takes a worker's device for an accelerator, with a number and a resource of its own."""
    from vllm.v1.executor import ray_executor_v2

    from ascend_compile.integrations.vllm.cpu_platform.ray_actor import CpuActor

    foreign.replace(ray_executor_v2, "RayWorkerProc", CpuActor)
    foreign.replace(ray_executor_v2.RayExecutorV2, "_get_actor_resource_kwargs", staticmethod(lambda: {"num_gpus": 0}))


def allow_shutdown_on_cpu() -> None:
    """vLLM calls these at shutdown, and they raise without an accelerator."""
    for name in ("empty_cache", "empty_host_cache"):
        foreign.replace(torch.accelerator, name, lambda: None)


@functools.cache
def prepare_cpu_worker() -> None:
    """Let vLLM's GPU model runner, the only one with graph dispatch and speculation, run on a CPU."""
    # vLLM's own stand-ins for streams, events and pinned memory. They must precede its GPU modules.
    import vllm.v1.worker.cpu.shm  # noqa: F401

    _use_cpu_graphs()
    _mend_triton_interpreter()
    _serve_experts()
    _serve_weight_only_checkpoints()
    _dequantise_exactly()
    _merge_latent_contexts()
    _attend_to_chunks_in_place()
    around_loading_a_model(COMPILER)

    from vllm.v1.worker import gpu_worker

    # Leaves torch one thread, as suits a GPU.
    foreign.replace(gpu_worker, "set_torch_threads_for_runtime", lambda: None)


def _use_cpu_graphs() -> None:
    from vllm import forward_context
    from vllm.utils import torch_utils
    from vllm.v1.worker.gpu import cudagraph_utils

    from ascend_compile._torch.operators import outside_dispatch_modes
    from ascend_compile.targets.cpu.graph import CpuGraph, shared_pool

    class CudaGraph(CpuGraph):
        # vLLM's own ops find their layer through a context that is gone at replay, so what they launch
        # is recorded in their place.
        __init__ = functools.partialmethod(CpuGraph.__init__, opens=lambda op: op.namespace == "vllm")

    # The runner calls these by name, and offers platforms no way in.
    foreign.replace(torch.cuda, "CUDAGraph", CudaGraph)
    foreign.replace(torch.cuda, "graph", lambda graph, pool=None, **_: graph.capturing(shared_pool(pool)))
    # Insists on a CUDA communicator.
    foreign.replace(
        cudagraph_utils, "graph_capture", lambda *_, **__: contextlib.nullcontext(types.SimpleNamespace(stream=None))
    )
    # Needs vLLM's compiled extension. A piecewise graph's outputs keep their own memory instead.
    foreign.replace(torch_utils, "weak_ref_tensor", lambda tensor: tensor)
    # These count each rank's tokens in tensors that are on the host even beside a GPU. A graph may freeze them.
    foreign.replace(
        forward_context.DPMetadata, "make", staticmethod(outside_dispatch_modes()(forward_context.DPMetadata.make))
    )
    foreign.replace(
        forward_context, "_compute_sp_num_tokens", outside_dispatch_modes()(forward_context._compute_sp_num_tokens)
    )


def _serve_experts() -> None:
    from vllm import _custom_ops
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.fused_moe.runner import moe_runner

    from ascend_compile.integrations.vllm.config import options_of, wants_ascend
    from ascend_compile.integrations.vllm.cpu_platform import experts

    # Both need vLLM's compiled extension.
    foreign.replace(_custom_ops, "topk_softmax", experts.topk_softmax)
    foreign.replace(_custom_ops, "topk_sigmoid", experts.topk_sigmoid)
    # vLLM's own insists on one of its GPU kernels.
    foreign.replace(experts.int8_moe, "CompressedTensorsW8A8Int8MoEMethod", experts.Int8Experts)
    opaque_forward = moe_runner.MoERunner._select_forward

    def select_forward(runner: Any) -> Any:
        config = get_current_vllm_config()
        # Tokens that cross ranks are counted in the forward context, which a compiled graph does not read again.
        crosses_ranks = runner.moe_config.dp_size > 1 or runner.moe_config.is_sequence_parallel
        if not wants_ascend(config) or crosses_ranks or "moe" in options_of(config).disable_passes:
            return opaque_forward(runner)
        return moe_runner._moe_forward if runner._shared_experts is None else moe_runner._moe_forward_shared

    # Except on its own CPU and TPU platforms, vLLM hides the router and all experts from the compiler.
    foreign.replace(moe_runner.MoERunner, "_select_forward", select_forward)


def _serve_weight_only_checkpoints() -> None:
    from vllm.model_executor.layers.quantization import auto_awq, auto_gptq

    from ascend_compile.integrations.vllm.cpu_platform import weight_only  # noqa: F401 - it registers its kernel

    # Both ask whether a GPU's kernel fits before they look for any other.
    for module in (auto_awq, auto_gptq):
        foreign.replace(module, "verify_marlin_supported", lambda **_: None)
    # On a platform that it does not know, AWQ skips the registry of kernels for one that needs the compiled extension.
    foreign.replace(auto_awq, "AutoAWQLinearMethod", auto_awq.AutoAWQMarlinLinearMethod)


def _dequantise_exactly() -> None:
    from vllm.model_executor.layers.attention import mla_attention

    through_identity = mla_attention.get_and_maybe_dequant_weights

    def dequantised(layer: Any, out_dtype: torch.dtype) -> Any:
        if getattr(layer, "weight", torch.empty(0)).dtype != torch.int8:
            return through_identity(layer, out_dtype=out_dtype)
        return (layer.weight * layer.weight_scale.view(-1, 1)).to(out_dtype)

    # vLLM gets MLA's up-projection by running it on an identity matrix, which a static scale rounds.
    foreign.replace(mla_attention, "get_and_maybe_dequant_weights", dequantised)


def _merge_latent_contexts() -> None:
    from vllm.model_executor.layers.attention.mla_attention import MLADCPManager

    from ascend_compile.integrations.vllm.context_parallel import merge

    def initialise_with_our_merge(initialise: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        initialise(manager, *args, **kwargs)
        foreign.replace(manager, "combine", lambda attended, log_sums, **_: merge(attended, log_sums))

    # Its own merge is a Triton kernel that the interpreter cannot launch.
    foreign.wrap(MLADCPManager, "__init__", initialise_with_our_merge)


def _attend_to_chunks_in_place() -> None:
    from vllm.model_executor.layers.attention import chunked_local_attention

    # vLLM makes a request of each chunk, on the host, and so captures nothing. Our kernel knows of chunks.
    foreign.replace(chunked_local_attention, "create_chunked_local_attention_backend", lambda backend, _: backend)


def _mend_triton_interpreter() -> None:
    from triton.runtime import JITFunction, interpreter

    from ascend_compile.integrations.vllm.config import logger
    from ascend_compile.targets.cpu.graph import launch_python

    builder, run = interpreter.InterpreterBuilder, interpreter.InterpretedFunction.run
    load, store = builder.create_masked_load, builder.create_masked_store

    def as_bool(mask: Any) -> Any:
        return interpreter.TensorHandle(mask.data.astype(bool), mask.dtype)

    # `vector & scalar` gives a mask of integers, which the interpreter's own loads and stores then reject.
    foreign.replace(
        builder, "create_masked_load", lambda self, pointers, mask, *rest: load(self, pointers, as_bool(mask), *rest)
    )
    foreign.replace(
        builder,
        "create_masked_store",
        lambda self, at, value, mask, *rest: store(self, at, value, as_bool(mask), *rest),
    )
    # Triton's own library functions are not interpreted if something imported Triton before vLLM found our platform.
    foreign.replace(
        JITFunction, "__call__", lambda self, *args, **kwargs: interpreter.InterpretedFunction(self.fn)(*args, **kwargs)
    )

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        logger.warning_once("vLLM's kernel %s runs in Triton's interpreter, which is slow.", kernel.fn.__name__)
        return launch_python(run, kernel, *args, **kwargs)

    # The interpreter writes memory behind torch's back, so a capture would miss its kernels.
    foreign.replace(interpreter.InterpretedFunction, "run", torch.compiler.disable(launch))


@functools.cache
def replace_triton_kernels() -> None:
    """Interpreted, these take several times as long as the model's whole step."""
    from vllm.triton_utils.dispatcher import register_kernels

    # These fill REPLACEMENTS.
    from ascend_compile.integrations.vllm.cpu_platform import (  # noqa: F401
        batch_kernels,
        draft_kernels,
        forcing_kernels,
        sampling_kernels,
        suffix_kernels,
        verification,
    )
    from ascend_compile.integrations.vllm.cpu_platform.launcher import REPLACEMENTS

    register_kernels(REPLACEMENTS)
