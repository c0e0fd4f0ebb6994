"""RoPE."""

import math

import torch
from torch import Tensor

from ascend_compile.emulator.operators.registry import covers_only, is_chip, require, require_floats, stand_in

_UB_BYTES = 192 * 1024


@stand_in()
def npu_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half") -> Tensor:
    """The docs give [-1, 1] for cos and sin. The kernel only multiplies and adds them, so that is not required."""
    require_floats(x)
    require(rotary_mode in ("half", "interleave"), 'the mode "half" or "interleave"')
    require(x.dim() == cos.dim() == 4 and cos.shape == sin.shape, "4 dimensions, and cos and sin of one shape")
    require(x.dtype == cos.dtype == sin.dtype, "operands of one dtype")
    require(x.shape[-1] % 2 == 0 and x.shape[-1] < 896, "an even head size below 896")
    require(cos.shape[-1] == x.shape[-1], "an angle for each channel")
    sharing = [size for size, angles in zip(x.shape[:3], cos.shape, strict=False) if angles == 1]
    require(max(sharing, default=1) < 1000, "fewer than 1000 heads, and batch entries, that share their angles")
    if rotary_mode == "interleave":
        require(len(sharing) >= 2 and math.prod(sharing) < 1000, "angles by token, for fewer than 1000 heads in all")
    half = x.shape[-1] // 2
    first, second = (
        (slice(half), slice(half, None)) if rotary_mode == "half" else (slice(0, None, 2), slice(1, None, 2))
    )
    partners = torch.empty(x.shape, dtype=torch.float32)
    partners[..., first], partners[..., second] = -x[..., second], x[..., first]
    return (x.float() * cos + partners * sin).to(x.dtype)


@stand_in()
def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """It writes the query and the key in place, though its schema does not say so."""
    covers_only(layout in ("BSND", "BSH") and query.dim() == key.dim() == 4, "the layout BSND")
    size = query.shape[3]
    require(key.shape[:2] == query.shape[:2] and key.shape[3] == size, "a query and a key that differ only in heads")
    require(cos.shape == (*query.shape[:2], 1, size), "one row of angles for each token")
    if not is_chip("A5"):
        require(size in (64, 128) and rotary_mode == "half", 'heads of 64 or 128 channels and the mode "half"')
        require(query.numel() and key.numel(), "a query and a key that are not empty")
        # Five buffers hold a token's heads, and four its angles. bfloat16 is widened, and its angles take two more.
        computed_in, widened_angles = (4, 2 * 4) if query.dtype == torch.bfloat16 else (query.itemsize, 0)
        most = (_UB_BYTES // size - 4 * query.itemsize - widened_angles) // (5 * computed_in)
        require(query.shape[2] + key.shape[2] <= most, f"at most {most} query and key heads, which must fit in UB")
    query.copy_(npu_rotary_mul(query, cos, sin, rotary_mode))
    return query, key.copy_(npu_rotary_mul(key, cos, sin, rotary_mode))


def interleaved_rope_in_neox_order(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Interleaved RoPE in float32, whose result has the even channels first and then the odd ones."""
    even, odd = x[..., ::2].float(), x[..., 1::2].float()
    return torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin


@stand_in()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    require(x.dim() == 4 and x.shape[-1] == 64, "4 dimensions and 64 channels")
    return interleaved_rope_in_neox_order(x, cos, sin).to(x.dtype)
