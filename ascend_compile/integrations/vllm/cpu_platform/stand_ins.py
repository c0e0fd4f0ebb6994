"""What lets vLLM's GPU model runner run on a CPU. The table of patches says what each stands in for, and why."""

import contextlib
import functools
import types
from typing import Any

import torch
from triton.runtime import interpreter

from ascend_compile import foreign
from ascend_compile._torch.operators import outside_dispatch_modes
from ascend_compile.integrations.vllm.config import logger
from ascend_compile.integrations.vllm.context_parallel import merge
from ascend_compile.integrations.vllm.hooks import Original
from ascend_compile.targets.cpu.graph import CpuGraph, launch_python, shared_pool


class CudaGraph(CpuGraph):
    # vLLM's own ops find their layer through a context that is gone at replay, so what they launch is recorded instead.
    __init__ = functools.partialmethod(CpuGraph.__init__, opens=lambda op: op.namespace == "vllm")


def capturing(graph: CpuGraph, pool: Any = None, **_: Any) -> Any:
    return graph.capturing(shared_pool(pool))


def without_a_stream(*_: Any, **__: Any) -> Any:
    return contextlib.nullcontext(types.SimpleNamespace(stream=None))


def uncaptured(function: Original, *args: Any, **kwargs: Any) -> Any:
    with outside_dispatch_modes():
        return function(*args, **kwargs)


def dequantised(through_identity: Original, layer: Any, out_dtype: torch.dtype) -> Any:
    if getattr(layer, "weight", torch.empty(0)).dtype != torch.int8:
        return through_identity(layer, out_dtype=out_dtype)
    return (layer.weight * layer.weight_scale.view(-1, 1)).to(out_dtype)


def with_our_merge(initialise: Original, manager: Any, *args: Any, **kwargs: Any) -> None:
    initialise(manager, *args, **kwargs)
    foreign.replace(manager, "combine", lambda attended, log_sums, **_: merge(attended, log_sums))


def _as_bool(mask: Any) -> Any:
    """`vector & scalar` gives a mask of integers."""
    return interpreter.TensorHandle(mask.data.astype(bool), mask.dtype)


def load(original: Original, builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
    return original(builder, pointers, _as_bool(mask), *rest)


def store(original: Original, builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    return original(builder, pointers, value, _as_bool(mask), *rest)


def interpret(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Triton's own functions are not interpreted if something imported Triton before vLLM found our platform."""
    return interpreter.InterpretedFunction(function.fn)(*args, **kwargs)


@torch.compiler.disable
def launch(run: Original, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    logger.warning_once("vLLM's kernel %s runs in Triton's interpreter, which is slow.", kernel.fn.__name__)
    return launch_python(run, kernel, *args, **kwargs)
