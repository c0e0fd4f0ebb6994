"""Rotary position embedding."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.definition import op, wide
from ascend_compile.ops.norm import rms_norm
from ascend_compile.rewrite.sizes import inverse, memory_order

NEOX, INTERLEAVED, INTERLEAVED_TO_NEOX = ROPE_STYLES = range(3)
"""Which channels are rotated as a pair: i and i + R/2 in the NeoX style, 2i and 2i + 1 in the interleaved one.

DeepSeek's third style pairs them as the interleaved one does, and leaves the results where NeoX has them.
"""


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for rope_style in ROPE_STYLES:
        for x, angles in (
            (torch.randn(5, 4, 64), torch.randn(5, 1, 64)),
            (torch.randn(2, 3, 4, 128).transpose(1, 2), torch.randn(2, 1, 3, 128)),
            (torch.randn(3, 2, 40), torch.randn(3, 1, 10)),
        ):
            yield x.to(dtype), angles.cos().to(dtype), angles.sin().to(dtype), rope_style


def interleaved_to_neox(x: Tensor) -> Tensor:
    return torch.cat((x[..., ::2], x[..., 1::2]), dim=-1)


def rope_result(x: Tensor) -> Tensor:
    """Keeps x's order of dimensions, as eager arithmetic does, so that the transposes around it stay views."""
    like = torch.empty_like(x)
    return like if like.stride(-1) == 1 else x.new_empty(x.shape)


@op(fake=rope_result, samples=_samples, keeps_layout_of="x", x="... D", cos="... R", sin="... R")
def rope(x: Tensor, cos: Tensor, sin: Tensor, rope_style: int) -> Tensor:
    """Rotate the first R channels of x in pairs.

    cos and sin hold a value for each of those channels, and broadcast over x's other dimensions.
    """
    rotated, passed = wide(x[..., : cos.shape[-1]]), x[..., cos.shape[-1] :]
    if rope_style == INTERLEAVED_TO_NEOX:
        rotated = interleaved_to_neox(rotated)
    if rope_style == INTERLEAVED:
        partners = torch.stack((-rotated[..., 1::2], rotated[..., ::2]), dim=-1).flatten(-2)
    else:
        low, high = rotated.chunk(2, dim=-1)
        partners = torch.cat((-high, low), dim=-1)
    return rope_result(x).copy_(torch.cat(((rotated * cos + partners * sin).to(x.dtype), passed), dim=-1))


def _norm_then_rope(
    run: Callable[..., Any], x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, **rotation: Any
) -> Any:
    # A norm's result is contiguous, so heads that are transposed go through it in the order that they lie in.
    order = [dim for dim in memory_order(x) if dim != x.dim() - 1] + [x.dim() - 1]
    normed = run(rms_norm, x.permute(order), weight, eps, weight_offset).permute(inverse(order))
    return run(rope, normed, **rotation)


def _normed_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for index, (x, *angles) in enumerate(_samples(dtype)):
        yield x, *angles, torch.randn(x.shape[-1], dtype=dtype), 1e-2, float(index % 2)


@op(
    fake=rope_result,
    samples=_normed_samples,
    decomposition=_norm_then_rope,
    keeps_layout_of="x",
    x="... D",
    cos="... R",
    sin="... R",
    weight="D",
)
def norm_rope(
    x: Tensor, cos: Tensor, sin: Tensor, rope_style: int, weight: Tensor | None, eps: float, weight_offset: float
) -> Tensor:
    """`rms_norm` of each head, then `rope`."""
    return rope_result(x).copy_(
        rope.reference(rms_norm.reference(wide(x), weight, eps, weight_offset), cos, sin, rope_style)
    )
