"""Stock Triton's interpreter in place of triton-ascend, so that vllm-ascend's Triton kernels and ours really run."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from ascend_compile import foreign
from ascend_compile.emulator import triton_bfloat16, triton_speed
from ascend_compile.emulator.activity import SHAPES_ONLY_VARIABLE
from ascend_compile.emulator.errors import CardError

_LARGEST_GRID = 65535


def attach(_triton: ModuleType) -> None:
    triton_bfloat16.mend_interpreter()
    _allow_any_block_size()
    _add_ascend_extension()
    triton_speed.hasten_interpreter()
    utilities = SimpleNamespace(get_device_properties=_device_properties)
    triton.runtime.driver.set_active(SimpleNamespace(utils=utilities))
    foreign.replace(interpreter.InterpretedFunction, "run", _as_a_launch(interpreter.InterpretedFunction.run))
    foreign.replace(interpreter, "InterpretedFunction", _Kernel)


def _device_properties(_index: int) -> dict[str, int]:
    """Far fewer cores than a card has, since the interpreter runs them one after another."""
    # vllm-ascend's batch-invariant matmul divides by a quarter of their number.
    cores = 4 if os.environ.get("VLLM_BATCH_INVARIANT") == "1" else 2
    if SHAPES_ONLY_VARIABLE in os.environ:
        # As many as a 910B3 has: their number decides whether attention's parts need merging.
        cores = 20
    return {"num_aicore": cores, "num_vectorcore": 2 * cores}


class _Kernel(interpreter.InterpretedFunction, triton.JITFunction):
    """On a card Dynamo puts a kernel's launch into its graph, and it knows a kernel by that second class."""

    __hash__, __eq__, __repr__ = object.__hash__, object.__eq__, object.__repr__

    @functools.cached_property
    def params(self) -> Any:
        return triton.JITFunction(self.fn).params


def _as_a_launch(interpret: Callable[..., Any]) -> Callable[..., None]:
    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        # Triton may be imported before torch_npu, which these need.
        from ascend_compile.emulator import graphs, shapes_only, warm_up
        from ascend_compile.emulator.costs import cost_of
        from ascend_compile.emulator.host_memory import each_operand, host_view, is_on_card, on_host, tensors_in

        name, operands = f"triton::{kernel.fn.__name__}", tensors_in((args, kwargs))
        if warmup:
            return
        if any(each.is_cpu and each.numel() and not each.is_pinned() for each in operands):
            raise CardError(f"{name} was given a tensor on the CPU, which the card cannot read.")
        by_name = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        if callable(grid):
            grid = grid(by_name)
        if np.prod(grid) > _LARGEST_GRID:
            raise CardError(f"{name} needs a grid of at most {_LARGEST_GRID} programs, and was given {grid}.")
        with on_host():
            args, kwargs = each_operand(host_view, (args, kwargs))

        def run() -> None:
            with on_host(), np.errstate(all="ignore"):
                results = shapes_only.results_to_clear(name, args)
                for each in results:
                    each.zero_()
                if not results:
                    interpret(kernel, *args, grid=grid, warmup=False, **kwargs)

        is_ours = kernel.fn.__module__.startswith("ascend_compile.")
        # A graph may hold vLLM's sampler too.
        is_captured = graphs.is_recording() and is_ours
        skipped = warm_up.skips(name) or shapes_only.skips(name, operands, is_captured=is_captured)
        cost = cost_of(name, by_name, our_cores=int(np.prod(grid)) * is_ours)
        graphs.launch(name, (lambda: None) if skipped else run, cost, list(filter(is_on_card, operands)))

    def launch_untraced(*args: Any, **kwargs: Any) -> None:
        """Dynamo would otherwise trace the interpreter."""
        import torch

        torch.compiler.disable(launch)(*args, **kwargs)

    return launch_untraced


def _allow_any_block_size() -> None:
    """triton-ascend does not ask for powers of two."""

    def arange(semantic: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
        values = semantic.builder.create_make_range(None, start, end)
        return semantic.make_tensor(values, tl.block_type(tl.int32, [end - start]))

    foreign.replace(TritonSemantic, "arange", arange)
    foreign.replace(triton._utils, "is_power_of_two", lambda size: size > 0)


def _add_ascend_extension() -> None:
    cann, extension = ModuleType("triton.language.extra.cann"), ModuleType("triton.language.extra.cann.extension")
    vars(extension).update(extract_slice=_extract_slice, insert_slice=_insert_slice, get_element=_get_element)
    vars(cann).update(extension=extension)
    foreign.add(tl.extra, "cann", cann)
    foreign.replace(tl.tensor, "cast", _cast)
    sys.modules.update({module.__name__: module for module in (cann, extension)})


def _extract_slice(whole: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    """vllm-ascend's SwiGLU takes a slice that runs past the end, and masks that part when it stores."""
    part = whole.handle.data[_slices(offsets, sizes, strides)]
    missing = [(0, _as_int(size) - found) for size, found in zip(sizes, part.shape, strict=True)]
    return _as_tensor(np.pad(part, missing) if any(after for _, after in missing) else part, whole.dtype)


def _cast(x: Any, dtype: Any, *args: Any, overflow_mode: str | None = None, **kwargs: Any) -> Any:
    if overflow_mode == "saturate":
        x = tl.minimum(tl.maximum(x.to(tl.float32), dtype.get_int_min_value()), dtype.get_int_max_value())
    return x.to(dtype, *args, **kwargs)


def _insert_slice(whole: Any, part: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    data = whole.handle.data.copy()
    data[_slices(offsets, sizes, strides)] = part.handle.data
    return _as_tensor(data, whole.dtype)


def _get_element(whole: Any, indice: Sequence[Any]) -> Any:
    return _as_tensor(np.asarray(whole.handle.data[tuple(map(_as_int, indice))]), whole.dtype)


def _slices(*offsets_sizes_strides: Sequence[Any]) -> tuple[slice, ...]:
    dimensions = zip(*(map(_as_int, each) for each in offsets_sizes_strides), strict=True)
    return tuple(slice(start, start + size * step, step) for start, size, step in dimensions)


def _as_int(value: Any) -> int:
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


def _as_tensor(data: np.ndarray, dtype: Any) -> Any:
    handle = interpreter.TensorHandle(np.array(data, ndmin=1), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if data.ndim else dtype)
