"""Lowerings of what precedes attention, by our Triton kernel."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.ops.attention_prolog import sample_prolog
from ascend_compile.targets.limits import need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu.limits import DENSE_PAGES
from ascend_compile.targets.npu.lowerings import triton_ops
from ascend_compile.targets.served import ServedModel

D, Dv, R, blocks, block = size_symbols("D Dv R blocks block")

_HEAD_LIMITS = [D <= 1024, Dv <= 1024]
_LIMITS = [*_HEAD_LIMITS, blocks * block < 2**31]
_ONE_DTYPE = need(
    "keys, values and caches of one dtype",
    lambda call: all(call[name].dtype == call.dtype for name in ("key", "value", "key_cache", "value_cache")),
)
_ROTATION = [
    need("a bias only after a norm", lambda call: all(_is_normed_or_unbiased(call, each) for each in ("query", "key"))),
    need("whole pairs of channels", lambda call: call["positions"] is not None or call["cos"].shape[-1] % 2 == 0),
]


def _with_the_model_s_heads(op: ops.Op, model: ServedModel) -> Iterator[tuple[Any, ...]]:
    yield from op.samples(model.dtype)
    for (heads, kv_heads, size), normed, looked_up in itertools.product(model.heads, (False, True), (False, True)):
        form = {"normed": normed, "looked_up": looked_up, "cached": op is ops.rope_kv_write}
        yield sample_prolog(model.dtype, (heads, kv_heads), size, size // 2 * 2, **form)


_ROTATING: dict[str, Any] = triton_ops.DECLARATION | {"trial": _with_the_model_s_heads}


@lowering(
    ops.qkv_rope,
    needs=[
        need("a key and a value of its dtype", lambda call: call["key"].dtype == call["value"].dtype == call.dtype),
        *_ROTATION,
    ],
    limits=[*_HEAD_LIMITS, R > 0],
    **_ROTATING,
)
def triton_qkv_rope(**operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    heads: tuple[Tensor, Tensor, Tensor] = triton_ops.qkv_rope(**triton_ops.with_dense_rows(operands))
    return heads


@lowering(ops.rope_kv_write, needs=[DENSE_PAGES, _ONE_DTYPE, *_ROTATION], limits=[*_LIMITS, R > 0], **_ROTATING)
def triton_rope_kv_write(**operands: Any) -> Tensor:
    query: Tensor = triton_ops.rope_kv_write(**triton_ops.with_dense_rows(operands))
    return query


def _is_normed_or_unbiased(call: ops.Call, part: str) -> bool:
    return call[f"{part}_norm"] is not None or call[f"{part}_bias"] is None


@lowering(
    ops.kv_write,
    priority=1,
    needs=[
        DENSE_PAGES,
        _ONE_DTYPE,
        need("a key or value that is part of a projection", lambda call: any(map(_is_strided, call.args[:2]))),
    ],
    limits=_LIMITS,
    **triton_ops.DECLARATION,
)
def triton_kv_write(**operands: Any) -> None:
    """The vendor's operator would need a copy of each first."""
    triton_ops.kv_write(**triton_ops.with_dense_rows(operands))


def _is_strided(heads: Tensor) -> bool:
    return not is_contiguous_or_false(heads)
