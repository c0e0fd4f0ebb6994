"""Lowerings of RoPE."""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.rotary import interleaved_to_neox
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.rewrite.sizes import inverse, is_one, memory_order
from ascend_compile.targets.limits import multiple_of, need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import LARGE_CHIPS

rows, D, R = size_symbols("rows D R")


@once_per_step
def _angles_by_token(table: Tensor, order: list[int], shape: list[int], dtype: torch.dtype) -> Tensor:
    """[1, token, 1, channel], which is the one layout that both rotary modes take."""
    aligned = table[(None,) * (len(order) - table.dim())] if table.dim() < len(order) else table
    spread = aligned.to(dtype).permute(order).expand(*shape, table.shape[-1])
    return spread.reshape(1, math.prod(shape), 1, table.shape[-1]).contiguous()


def _heads_dimension(x: Tensor, cos: Tensor) -> int | None:
    """The innermost dimension, beside the channels, if all of it shares one angle."""
    leading = [dim for dim in memory_order(x) if dim != x.dim() - 1 and not is_one(x.shape[dim])]
    shared = leading and (leading[-1] - x.dim() < -cos.dim() or is_one(cos.shape[leading[-1] - x.dim()]))
    return leading[-1] if shared else None


def _few_heads(call: ops.Call) -> bool:
    dim = _heads_dimension(call["x"], call["cos"])
    return dim is None or bool(call["x"].shape[dim] < 1000)


def _paired(x: Tensor, rotary_dim: int, rope_style: int) -> Tensor:
    return interleaved_to_neox(x[..., :rotary_dim]) if rope_style == ops.INTERLEAVED_TO_NEOX else x[..., :rotary_dim]


_ROTARY_MUL: dict[str, Any] = {
    "chips": LARGE_CHIPS,
    "limits": (multiple_of(R, 2), R < 896, rows > 0),
    "needs": [
        need("fewer than 1000 heads", _few_heads),
        need("cos and sin of one shape", lambda call: call["cos"].shape == call["sin"].shape),
    ],
}


@lowering(
    ops.rope,
    **_ROTARY_MUL,
    source="op-plugin docs, npu_rotary_mul; on A5, vllm-ascend's use of it. The docs give [-1, 1] for cos and sin, "
    "which YaRN exceeds, but the kernel (ops-transformer, rotary_position_embedding) only multiplies and adds them",
)
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rope_style: int) -> Tensor:
    heads, last, rotary_dim = _heads_dimension(x, cos), x.dim() - 1, cos.shape[-1]
    order = [dim for dim in memory_order(x) if dim not in (heads, last)] + ([last] if heads is None else [heads, last])
    ordered = x.permute(order)
    shared = [1 if dim == heads else x.shape[dim] for dim in order[:-1]]
    cos, sin = (_angles_by_token(table, order, shared, x.dtype) for table in (cos, sin))
    by_token = ordered.reshape(1, math.prod(shared), 1 if heads is None else x.shape[heads], x.shape[-1])
    mode = "interleave" if rope_style == ops.INTERLEAVED else "half"
    rotated = vendor.npu_rotary_mul(_paired(by_token, rotary_dim, rope_style), cos, sin, mode)
    if rotary_dim != x.shape[-1]:
        rotated = torch.cat((rotated, by_token[..., rotary_dim:]), dim=-1)
    return rotated.view(ordered.shape).permute(inverse(order))


@lowering(
    ops.rope,
    chips=["310P"],
    source="ATen; op-plugin docs give npu_rotary_mul on 310P only compiled just in time, which no ACL graph can hold",
)
def rotate_and_add(x: Tensor, cos: Tensor, sin: Tensor, rope_style: int) -> Tensor:
    paired = _paired(x, cos.shape[-1], rope_style)
    if rope_style == ops.INTERLEAVED:
        partners = torch.stack((-paired[..., 1::2], paired[..., ::2]), dim=-1).flatten(-2)
    else:
        partners = torch.cat((-paired[..., cos.shape[-1] // 2 :], paired[..., : cos.shape[-1] // 2]), dim=-1)
    rotated = (paired * cos + partners * sin).to(x.dtype)
    return rotated if cos.shape[-1] == x.shape[-1] else torch.cat((rotated, x[..., cos.shape[-1] :]), dim=-1)
