"""What lies between a layer's QKV projection and its attention, as one op, and that with the attention."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.cost import Cost, paged_reads
from ascend_compile.ops.definition import like_input, op, wide
from ascend_compile.ops.norm import rms_norm
from ascend_compile.ops.operands import INDEX
from ascend_compile.ops.paged import (
    METADATA_DTYPES,
    kv_write,
    paged_attention,
    paged_attention_result,
    real_tokens,
    sample_step,
)
from ascend_compile.ops.rotary import INTERLEAVED, INTERLEAVED_TO_NEOX, NEOX, rope


def sample_prolog(
    dtype: torch.dtype,
    heads: tuple[int, int],
    head_size: int,
    rotary_dim: int,
    rope_style: int = NEOX,
    *,
    normed: bool = False,
    biased: bool = False,
    looked_up: bool = False,
    cached: bool = True,
) -> tuple[Any, ...]:
    """The operands of `rope_kv_write`, or if not `cached` of `qkv_rope`, for two tokens and one of padding."""
    projected = torch.randn(3, heads[0] + 2 * heads[1], head_size, dtype=dtype)
    parts = projected.split([heads[0], heads[1], heads[1]], dim=1)
    caches = [torch.randn(2, 16, heads[1], head_size, dtype=dtype) for _ in range(2)]
    written = (*caches, torch.tensor([19, -1, 3])) if cached else ()
    angles = torch.randn((5, rotary_dim // 2) if looked_up else (3, rotary_dim), dtype=dtype)
    vectors = [torch.randn(head_size, dtype=dtype) if given else None for given in (normed, normed, biased, biased)]
    positions = torch.tensor([4, 0, 2]) if looked_up else None
    return *parts, *written, angles.cos(), angles.sin(), rope_style, *vectors, 1e-2, float(biased), positions


def _samples(dtype: torch.dtype, *, cached: bool = True) -> Iterator[tuple[Any, ...]]:
    yield sample_prolog(dtype, (4, 2), 128, 128, normed=True, looked_up=True, cached=cached)
    yield sample_prolog(dtype, (3, 1), 80, 20, INTERLEAVED, normed=True, biased=True, cached=cached)
    yield sample_prolog(dtype, (2, 2), 64, 64, INTERLEAVED_TO_NEOX, cached=cached)


def like_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return like_input(query), like_input(key), like_input(value)


_HEADS: dict[str, Any] = {"query": "T N D", "key": "T H D", "value": "T H Dv"}


@op(fake=like_heads, samples=lambda dtype: (each[:3] for each in _samples(dtype)), **_HEADS)
def contiguous_qkv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Marks the operands of an attention that is not ours, and that would copy each that is strided."""
    return like_input(query).copy_(query), like_input(key).copy_(key), like_input(value).copy_(value)


@op(
    fake=like_heads,
    samples=lambda dtype: _samples(dtype, cached=False),
    dtypes={"positions": INDEX},
    **_HEADS,
    cos="angles R",
    sin="angles R",
)
def qkv_rope(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    rope_style: int,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    eps: float,
    weight_offset: float,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply QK-norm and RoPE to each head of the query and the key, and give both and the value, all contiguous.

    A part without a norm weight is not normed. A bias is added after the norm. cos and sin have a row for each token
    and a value for each rotated channel. With `positions` they have a row for each position and a value for each pair.
    """
    if positions is not None:
        by_pair = cos[positions], sin[positions]
        cos, sin = (
            each.repeat_interleave(2, 1) if rope_style == INTERLEAVED else each.repeat(1, 2) for each in by_pair
        )

    def rotated(heads: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        normed = wide(heads) if weight is None else rms_norm.reference(wide(heads), weight, eps, weight_offset)
        normed = normed if bias is None else normed + bias
        return rope.reference(normed, cos[:, None], sin[:, None], rope_style).to(heads.dtype)

    return contiguous_qkv.reference(rotated(query, query_norm, query_bias), rotated(key, key_norm, key_bias), value)


@op(
    fake=lambda query: query.new_empty(query.shape),
    samples=_samples,
    writes=("key_cache", "value_cache"),
    dtypes={"slot_mapping": INDEX, "positions": INDEX},
    **_HEADS,
    key_cache="blocks block H D",
    value_cache="blocks block H Dv",
    cos="angles R",
    sin="angles R",
)
def rope_kv_write(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cos: Tensor,
    sin: Tensor,
    rope_style: int,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    eps: float,
    weight_offset: float,
    positions: Tensor | None = None,
) -> Tensor:
    """`qkv_rope`, which caches its key and its value, and gives the query."""
    norms = query_norm, key_norm, query_bias, key_bias, eps, weight_offset
    query, key, value = qkv_rope.reference(query, key, value, cos, sin, rope_style, *norms, positions)
    kv_write.reference(key, value, key_cache, value_cache, slot_mapping)
    return query


def sample_rotation(
    query: Tensor, rotary_dim: int, rope_style: int, *, normed: bool, looked_up: bool
) -> tuple[Any, ...]:
    """The operands of `qkv_rope` from `cos` on."""
    tokens, _, head_size = query.shape
    angles = torch.randn((5, rotary_dim // 2) if looked_up else (tokens, rotary_dim), dtype=query.dtype)
    norms = [1 + torch.randn(head_size, dtype=query.dtype) / 4 if normed else None for _ in range(2)]
    positions = torch.randint(5, (tokens,)) if looked_up else None
    return angles.cos(), angles.sin(), rope_style, *norms, None, None, 1e-2, 0.0, positions


def _decode_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for requests, rotary_dim, rope_style, window in (
        ([(1, 130), (1, 129), (1, 1), (0, 0)], 128, NEOX, 0),
        ([(3, 130), (2, 7)], 64, INTERLEAVED, 5),
    ):
        step, is_usual = sample_step(dtype, requests, padding=1), rope_style == NEOX
        rotation = sample_rotation(step[0], rotary_dim, rope_style, normed=is_usual, looked_up=is_usual)
        yield *step, None, 0.09, window, 0.0, *rotation


@op(
    fake=paged_attention_result,
    samples=_decode_samples,
    real_rows=real_tokens,
    writes=("key_cache", "value_cache"),
    cost=Cost(paged_reads("key_cache", "value_cache")),
    dtypes={**METADATA_DTYPES, "slot_mapping": INDEX, "positions": INDEX},
    **_HEADS,
    key_cache="blocks block H D",
    value_cache="blocks block H Dv",
    cos="angles R",
    sin="angles R",
)
def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    cos: Tensor,
    sin: Tensor,
    rope_style: int,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    eps: float,
    weight_offset: float,
    positions: Tensor | None = None,
) -> Tensor:
    """`rope_kv_write`, then causal `paged_attention`, in a step where each request has fewer new tokens than a block.

    A request's slots are those that its block table names. It sees another's new tokens only as a prefix cache lends
    them: they end the block before the one that its own new tokens start.
    """
    caches, rotation = (key_cache, value_cache), (cos, sin, rope_style, query_norm, key_norm, query_bias, key_bias)
    query = rope_kv_write.reference(query, key, value, *caches, slot_mapping, *rotation, eps, weight_offset, positions)
    metadata = block_table, lengths, query_starts
    attended: Tensor = paged_attention.reference(query, *caches, *metadata, sinks, scale, True, window, softcap)
    return attended
