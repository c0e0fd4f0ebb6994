"""Lowerings of norms, activations and RoPE."""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.rotary import neighbours_to_halves
from ascend_compile.rewrite.sizes import inverse, is_one, memory_order
from ascend_compile.runtime.lowering import size_symbols
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.derived import from_weights
from ascend_compile.targets.npu.inline import once_a_step
from ascend_compile.targets.npu.registry import LARGE_CHIPS, lowering, multiple_of, need

rows, D, R = size_symbols("rows D R")

_AT_MOST_8_DIMENSIONS = need("1 to 8 dimensions", lambda call: 1 <= call["x"].dim() <= 8)


@lowering(ops.quick_gelu, needs=[_AT_MOST_8_DIMENSIONS], source="op-plugin docs, npu_fast_gelu")
def fast_gelu(x: Tensor) -> Tensor:
    return vendor.npu_fast_gelu(x)


def gate_then_up(x: Tensor, up: Tensor | None) -> Tensor:
    both = x.contiguous() if up is None else torch.cat((x, up), dim=-1)
    return both.reshape(math.prod(x.shape[:-1]), both.shape[-1])


SILU_GATE = need("a SiLU gate", lambda call: call["activation"] == "silu")
_NOT_EMPTY = (rows > 0, D > 0)


@lowering(
    ops.gated_activation,
    chips=LARGE_CHIPS,
    needs=[SILU_GATE],
    limits=_NOT_EMPTY,
    source="op-plugin docs, npu_swiglu; on A3 and A5, vllm-ascend's use of it",
)
@lowering(
    ops.gated_activation,
    chips=["310P"],
    needs=[SILU_GATE],
    limits=(*_NOT_EMPTY, multiple_of(D, 32)),
    source="vllm-ascend's use of npu_swiglu on 310P",
)
def swiglu(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    return vendor.npu_swiglu(gate_then_up(x, up), -1).view(*x.shape[:-1], -1)


@lowering(
    ops.gated_activation,
    modes=("aclgraph", "eager"),
    needs=[
        need(
            "a GELU gate from one projection", lambda call: call["activation"].startswith("gelu") and call["up"] is None
        )
    ],
    limits=(D <= 1024, multiple_of(D, 32), rows <= 200_000),
    source="op-plugin docs, npu_gelu_mul, which has no GE converter",
)
def gelu_mul(x: Tensor, up: None, activation: str) -> Tensor:
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return vendor.npu_gelu_mul(gate_then_up(x, up), approximate=approximate).view(*x.shape[:-1], -1)


@lowering(ops.gated_activation, source="torch_npu's own implementations of ATen's activations")
def activation_then_mul(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    half = x.shape[-1] // 2
    gate, up = (x[..., :half], x[..., half:]) if up is None else (x, up)
    return (vendor.npu_fast_gelu(gate) if activation == "quick_gelu" else ops.ACTIVATIONS[activation](gate)) * up


@once_a_step
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(width, dtype=dtype, device=device)


@from_weights
def _offset_gamma(weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) + offset if offset else weight.to(dtype)


def gamma(x: Tensor, weight: Tensor | None, offset: float, dtype: torch.dtype) -> Tensor:
    if weight is None:
        return _ones(x.shape[-1], dtype, x.device)
    return _offset_gamma(weight, offset, dtype) if offset or weight.dtype != dtype else weight


def _normed(x: Tensor, gains: Tensor, eps: float) -> Tensor:
    return vendor.npu_rms_norm(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) if x.dim() < 2 else x, gains, eps)[
        0
    ].view(x.shape)


@lowering(
    ops.rms_norm,
    chips=LARGE_CHIPS,
    needs=[_AT_MOST_8_DIMENSIONS],
    source="op-plugin docs, npu_rms_norm; on A5, vllm-ascend's use of it",
)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    # 1 + w would lose most of w's digits in 16 bits, and these chips take a float32 gamma.
    exact = weight is None or (weight.dtype == x.dtype and not weight_offset)
    return _normed(x, gamma(x, weight, weight_offset, x.dtype if exact else torch.float32), eps)


@lowering(
    ops.rms_norm, chips=["310P"], needs=[_AT_MOST_8_DIMENSIONS], limits=[D >= 16], source="op-plugin docs, npu_rms_norm"
)
def rms_norm_in_one_dtype(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    return _normed(x, gamma(x, weight, weight_offset, x.dtype), eps)


@lowering(ops.add_rms_norm, needs=[_AT_MOST_8_DIMENSIONS], limits=_NOT_EMPTY, source="op-plugin docs, npu_add_rms_norm")
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    normed, _, total = vendor.npu_add_rms_norm(x, residual, gamma(x, weight, weight_offset, x.dtype), eps)
    return normed, total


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
