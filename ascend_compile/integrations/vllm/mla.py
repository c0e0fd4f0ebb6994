"""The parts of absorbed MLA, as the functions that the lifter puts into vLLM's graph."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops


def absorbed_attention(query: Tensor, rotary_query: Tensor, key_up: Tensor, value_up: Tensor, *pages: Any) -> Any:
    """Each head's up-projections move from the keys and values to the query and the result."""
    attended = ops.paged_latent_attention(ops.head_linear(query, key_up), rotary_query, *pages)
    return ops.head_linear(attended, value_up).flatten(1)


def channels(x: Tensor, start: int | None, end: int | None) -> Tensor:
    return x[..., start:end]


def with_rope(x: Tensor, angles: Tensor, positions: Tensor) -> Any:
    """In the style of vllm-ascend's MLA, whose prefills read and write the same cache."""
    cos, sin = (torch.cat((each, each), dim=-1)[:, None] for each in angles.index_select(0, positions).chunk(2, -1))
    return ops.rope(x, cos, sin, ops.INTERLEAVED_TO_NEOX)


def up_projections(weight: Tensor, heads: int, qk_nope_head_dim: int) -> tuple[Tensor, Tensor]:
    by_head = weight.unflatten(0, (heads, -1))
    return by_head[:, :qk_nope_head_dim], by_head[:, qk_nope_head_dim:].mT
