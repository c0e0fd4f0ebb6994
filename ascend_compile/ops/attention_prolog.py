"""What lies between a layer's QKV projection and its paged attention, as one op."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.definition import op, wide
from ascend_compile.ops.norm import rms_norm
from ascend_compile.ops.operands import INDEX
from ascend_compile.ops.paged import kv_write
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
) -> tuple[Any, ...]:
    """The operands of `rope_kv_write` for two tokens and one of padding, cut from one projection."""
    projected = torch.randn(3, heads[0] + 2 * heads[1], head_size, dtype=dtype)
    angles = torch.randn(3, rotary_dim, dtype=dtype)
    caches = [torch.randn(2, 16, heads[1], head_size, dtype=dtype) for _ in range(2)]
    vectors = [torch.randn(head_size, dtype=dtype) if given else None for given in (normed, normed, biased, biased)]
    parts, slot_mapping = projected.split([heads[0], heads[1], heads[1]], dim=1), torch.tensor([19, -1, 3])
    return *parts, *caches, slot_mapping, angles.cos(), angles.sin(), rope_style, *vectors, 1e-2, float(biased)


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield sample_prolog(dtype, (4, 2), 128, 128, normed=True)
    yield sample_prolog(dtype, (3, 1), 80, 20, INTERLEAVED, normed=True, biased=True)
    yield sample_prolog(dtype, (2, 2), 64, 64, INTERLEAVED_TO_NEOX)


@op(
    fake=lambda query: query.new_empty(query.shape),
    samples=_samples,
    writes=("key_cache", "value_cache"),
    dtypes={"slot_mapping": INDEX},
    query="T N D",
    key="T H D",
    value="T H Dv",
    key_cache="blocks block H D",
    value_cache="blocks block H Dv",
    cos="T R",
    sin="T R",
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
) -> Tensor:
    """Apply QK-norm and RoPE to each head of the query and the key, cache the key and the value, and give the query.

    A part without a norm weight is not normed. A bias is added after the norm.
    """

    def rotated(heads: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        normed = wide(heads) if weight is None else rms_norm.reference(wide(heads), weight, eps, weight_offset)
        normed = normed if bias is None else normed + bias
        return rope.reference(normed, cos[:, None], sin[:, None], rope_style).to(heads.dtype).contiguous()

    kv_write.reference(rotated(key, key_norm, key_bias), value, key_cache, value_cache, slot_mapping)
    return rotated(query, query_norm, query_bias)
