"""Lowerings of what precedes attention, alone or with it, by our Triton kernels."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.ops.attention_prolog import sample_prolog, sample_rotation
from ascend_compile.targets.limits import multiple_of, need, size_symbols
from ascend_compile.targets.lowering import Lowering, lowering
from ascend_compile.targets.npu.kernels import tiling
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
# A5's compiler refuses that form of the attention kernel.
_WITH_ATTENTION: dict[str, Any] = triton_ops.DECLARATION | {"chips": ("A2", "A3")}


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


def _decode_steps(op: ops.Op, model: ServedModel) -> Iterator[tuple[Any, ...]]:
    """A request that is split over cores, a new one, and padding. A layer does not say whether it norms its heads."""
    layers = [each for each in model.layers if each.op is ops.paged_attention]
    for layer, normed in itertools.product(layers, (False, True)):
        if any(layer.heads > tiling.most_fused_rows(size) * heads for (_, heads, size), _ in layer.caches):
            continue
        requests = [(1, min(layer.block_size + 2, layer.longest_context)), (1, 1), (1, 0)]
        step = ops.Call(layer.op, layer.step(caches := layer.scratch_caches(4, model.device), requests))
        table, size = step["block_table"].tolist(), layer.block_size
        last = [length - 1 for _, length in requests]
        slots = [row[at // size] * size + at % size if at >= 0 else -1 for row, at in zip(table, last, strict=True)]
        query = step["query"].cpu()
        key, value = (torch.randn(len(slots), *each.shape[2:], dtype=model.dtype) for each in caches)
        rotation = sample_rotation(query, query.shape[-1] // 32 * 32, ops.NEOX, normed=normed, looked_up=True)
        attention = (step[name] for name in ("block_table", "lengths", "query_starts", "sinks", "scale", "window"))
        yield query, key, value, *caches, torch.tensor(slots), *attention, step["softcap"], *rotation


def _for_longest_query(route: Lowering, longest_query: int) -> Lowering:
    run = route.op.by_name(functools.partial(triton_attention, longest_query=longest_query))

    def fits(call: ops.Call) -> Any:
        heads = call["key"], call["value"]
        rows = longest_query * call["query"].shape[1] // heads[0].shape[1]
        return all(rows <= tiling.most_fused_rows(each.shape[-1]) for each in heads)

    most = f"at most {tiling.MAX_FUSED_ROWS} query rows for a request's KV head, or half that for heads over 128"
    return dataclasses.replace(route, run=run, needs=[*route.needs, need(most, fits)])


@lowering(
    ops.decode_attention,
    needs=[
        DENSE_PAGES,
        _ONE_DTYPE,
        *_ROTATION,
        need("RoPE that keeps the order of the channels", lambda call: call["rope_style"] != ops.INTERLEAVED_TO_NEOX),
        need(
            "an angle for each channel where RoPE is interleaved",
            lambda call: call["rope_style"] == ops.NEOX or call["positions"] is None,
        ),
    ],
    limits=[
        *(each for size in (D, Dv) for each in (size <= 256, multiple_of(size, 16))),
        *(multiple_of(block, 16), blocks * block < 2**31, R > 0),
    ],
    for_longest_query=_for_longest_query,
    trial=_decode_steps,
    note="Attention is our Triton kernel, which reads lengths and block tables on the device.",
    **_WITH_ATTENTION,
)
def triton_attention(longest_query: int = 1, **operands: Any) -> Tensor:
    """It has the name of the attention route whose kernel it is."""
    attended: Tensor = triton_ops.decode_attention(**triton_ops.with_dense_rows(operands), longest_query=longest_query)
    return attended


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
