"""Lowerings of RoPE, alone and after a norm of each head."""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.rotary import neighbours_to_halves
from ascend_compile.rewrite.sizes import inverse, is_one, memory_order
from ascend_compile.targets.lowering import size_symbols
from ascend_compile.targets.npu import vendor
from ascend_compile.rewrite.inline import once_a_step
from ascend_compile.targets.npu.lowerings.norm import rms_norm, rms_norm_in_one_dtype
from ascend_compile.targets.npu.limits import LARGE_CHIPS, lowering, multiple_of, need

rows, D, R = size_symbols("rows D R")


@once_a_step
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


def _paired(x: Tensor, turned: int, pairing: int) -> Tensor:
    return neighbours_to_halves(x[..., :turned]) if pairing == ops.NEIGHBOURS_TO_HALVES else x[..., :turned]


_ROTARY_MUL: dict[str, Any] = {
    "chips": LARGE_CHIPS,
    "limits": (multiple_of(R, 2), R < 896, rows > 0),
    "needs": [
        need("fewer than 1000 heads", _few_heads),
        need("cos and sin of one shape", lambda call: call["cos"].shape == call["sin"].shape),
    ],
}


@lowering(ops.rope, **_ROTARY_MUL, source="op-plugin docs, npu_rotary_mul; on A5, vllm-ascend's use of it")
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, pairing: int) -> Tensor:
    heads, last, turned = _heads_dimension(x, cos), x.dim() - 1, cos.shape[-1]
    order = [dim for dim in memory_order(x) if dim not in (heads, last)] + ([last] if heads is None else [heads, last])
    ordered = x.permute(order)
    shared = [1 if dim == heads else x.shape[dim] for dim in order[:-1]]
    cos, sin = (_angles_by_token(table, order, shared, x.dtype) for table in (cos, sin))
    by_token = ordered.reshape(1, math.prod(shared), 1 if heads is None else x.shape[heads], x.shape[-1])
    mode = "interleave" if pairing == ops.NEIGHBOURS else "half"
    rotated = vendor.npu_rotary_mul(_paired(by_token, turned, pairing), cos, sin, mode)
    if turned != x.shape[-1]:
        rotated = torch.cat((rotated, by_token[..., turned:]), dim=-1)
    return rotated.view(ordered.shape).permute(inverse(order))


@lowering(
    ops.rope,
    chips=["310P"],
    source="ATen; op-plugin docs give npu_rotary_mul on 310P only compiled just in time, which no ACL graph can hold",
)
def rotate_and_add(x: Tensor, cos: Tensor, sin: Tensor, pairing: int) -> Tensor:
    turned = _paired(x, cos.shape[-1], pairing)
    if pairing == ops.NEIGHBOURS:
        partners = torch.stack((-turned[..., 1::2], turned[..., ::2]), dim=-1).flatten(-2)
    else:
        partners = torch.cat((-turned[..., cos.shape[-1] // 2 :], turned[..., : cos.shape[-1] // 2]), dim=-1)
    rotated = (turned * cos + partners * sin).to(x.dtype)
    return rotated if cos.shape[-1] == x.shape[-1] else torch.cat((rotated, x[..., cos.shape[-1] :]), dim=-1)


def _in_memory_order(norm: Any, x: Tensor, *parameters: Any) -> Tensor:
    """The operator would copy heads that are transposed, and transpose its result."""
    order = [dim for dim in memory_order(x) if dim != x.dim() - 1] + [x.dim() - 1]
    return norm(x.permute(order), *parameters).permute(inverse(order))


@lowering(ops.norm_rope, **_ROTARY_MUL, source="the two routes that it joins; torch_npu has no one operator for both")
def rms_norm_then_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, pairing: int, *norm: Any) -> Tensor:
    return rotary_mul(_in_memory_order(rms_norm, x, *norm), cos, sin, pairing)


@lowering(ops.norm_rope, chips=["310P"], limits=[D >= 16], source="the two routes that it joins")
def rms_norm_then_rotate_and_add(x: Tensor, cos: Tensor, sin: Tensor, pairing: int, *norm: Any) -> Tensor:
    return rotate_and_add(_in_memory_order(rms_norm_in_one_dtype, x, *norm), cos, sin, pairing)
