"""Spare Triton's interpreter the work that changes no result."""

import dataclasses
import functools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from ascend_compile import foreign


def hasten_interpreter() -> None:
    # It swaps the language's functions in and out at every call, which is most of its time.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    foreign.replace(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    # It would copy every operand's whole storage, a KV cache too, to the host and back. Ours are there already.
    foreign.replace(interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (list(args), kwargs))
    foreign.replace(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
    # Checks for integer overflow, which only a debug build acts on, are a third of its time.
    builder = interpreter.interpreter_builder
    foreign.replace(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    _build_each_shape_once()


def _build_each_shape_once() -> None:
    """It builds and checks a shape several times for each value, which is half of the time that is left."""
    build_type, build_tensor, compare = tl.block_type.__init__, tl.tensor.__init__, tl.tuple.__eq__

    @functools.cache
    def sample(*sizes: int) -> tuple[Any, str]:
        tensor, kind = object.__new__(tl.tensor), object.__new__(tl.block_type) if sizes else tl.int1
        if sizes:
            build_type(kind, tl.int1, list(sizes))
        build_tensor(tensor, None, kind)
        return tensor, str(tensor.shape)

    def block_type(kind: Any, element_ty: Any, shape: Iterable[Any]) -> None:
        if not (sizes := [getattr(size, "value", size) for size in shape]):
            raise TypeError("0d block_type is forbidden")
        like, label = sample(*sizes)
        vars(kind).update(vars(like.type), element_ty=element_ty, name=f"<{label}, {element_ty}>")

    def tensor(value: Any, handle: Any, kind: Any) -> None:
        like, _ = sample(*kind.shape) if kind.is_block() else sample()
        vars(value).update(vars(like), handle=handle, type=kind, dtype=kind.scalar)

    def is_equal(shape: Any, other: Any) -> Any:
        is_flat = isinstance(other, list) and all(isinstance(size, int) for size in other)
        return tl.constexpr(shape.values == other) if is_flat else compare(shape, other)

    foreign.replace(tl.block_type, "__init__", block_type)
    foreign.replace(tl.tensor, "__init__", tensor)
    foreign.replace(tl.tuple, "__eq__", is_equal)
    find_dtype, found = interpreter._get_np_dtype, dict[str, Any]()
    foreign.replace(
        interpreter, "_get_np_dtype", lambda kind: found.get(kind.name) or found.setdefault(kind.name, find_dtype(kind))
    )
