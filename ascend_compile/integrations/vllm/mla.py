"""The parts of absorbed MLA, as the functions that the lifter puts into vLLM's graph."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops


def absorbed_attention(query: Tensor, rotary_query: Tensor, key_up: Tensor, value_up: Tensor, *pages: Any) -> Any:
    """Each head's up-projections move from the keys and values to the query and the result."""
    attended = ops.paged_latent_attention(ops.head_linear(query, key_up), rotary_query, *pages)
    return expanded_values(attended, value_up)


def expanded_values(attended: Tensor, value_up: Tensor) -> Any:
    return ops.head_linear(attended, value_up).flatten(1)


def channels(x: Tensor, start: int | None, end: int | None) -> Tensor:
    return x[..., start:end]


def cos_and_sin(angles: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.cat((each, each), dim=-1) for each in angles.index_select(0, positions).chunk(2, -1))


def with_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """In the style of vllm-ascend's MLA, whose prefills read and write the same cache."""
    return ops.rope(x, cos[:, None], sin[:, None], ops.INTERLEAVED_TO_NEOX)
