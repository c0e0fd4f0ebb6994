"""Each op as a launch of a native kernel."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops import Call, Op
from ascend_compile.runtime.lowering import FLOATS, Lowering
from ascend_compile.targets.cpu.graph import launch

P = ParamSpec("P")
R = TypeVar("R")

LOWERINGS: dict[Op, Lowering] = {}

_KERNEL_DTYPES = (*FLOATS, torch.bool, torch.int32, torch.int64)
_ACTIVATION_CODES = {name: code for code, name in enumerate(ops.ACTIVATIONS)}


def _plain_operands(call: Call) -> str | None:
    if call.args[0].dim() == 0:
        return "takes no tensor without dimensions"
    for each in call.args:
        if isinstance(each, Tensor) and (each.dtype not in _KERNEL_DTYPES or each.is_neg()):
            return f"takes no {each.dtype} operand"
        if isinstance(each, Tensor) and each.device.type not in ("cpu", "meta"):
            return f"takes no tensor on {each.device}"
    return None


def _in_place(*parameters: str) -> Callable[[Call], str | None]:
    """Other operands are copied if their last stride is not 1. These are too large for that, or are written."""

    def complaint(call: Call) -> str | None:
        strided = [name for name in parameters if call[name].stride(-1) != 1 and call[name].shape[-1] != 1]
        return f"needs the rows of {strided[0]} to be contiguous" if strided else None

    return complaint


def _lowering(op: Op, *needs: Callable[[Call], str | None]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def register(run: Callable[P, R]) -> Callable[P, R]:
        LOWERINGS[op] = Lowering(op, run, needs=(_plain_operands, *needs))
        return run

    return register


def _rows(x: Any) -> Any:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


@_lowering(ops.linear, _in_place("weight"))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = ops.linear.fake(x, weight, bias)
    launch("linear", (out, _rows(x), weight, _rows(bias)), ())
    return out


@_lowering(ops.quick_gelu)
def quick_gelu(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    launch("activation", (out, _rows(x), None), (_ACTIVATION_CODES["quick_gelu"],))
    return out


@_lowering(ops.gated_activation)
def gated_activation(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    out: Tensor = ops.gated_activation.fake(x, up, activation)
    gate, up = _rows(x).tensor_split(2, dim=-1) if up is None else (_rows(x), _rows(up))
    launch("activation", (out, gate, up), (_ACTIVATION_CODES[activation],))
    return out


@_lowering(ops.moe, _in_place("gate_up", "down"))
def moe(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, shares: Tensor, activation: str) -> Tensor:
    def through_experts(rows: Tensor, weights: Tensor) -> Tensor:
        # In float32, so that a result is rounded only where it becomes an operand of the next product.
        product = rows.new_empty((*experts.shape, weights.shape[1]), dtype=torch.float32)
        launch("expert_linear", (product, rows, weights, experts), ())
        return product

    gate, up = through_experts(_rows(x)[:, None].expand(*experts.shape, -1), gate_up).tensor_split(2, dim=-1)
    hidden, out = x.new_empty(gate.shape), x.new_empty(x.shape)
    launch("activation", (hidden, gate, up), (_ACTIVATION_CODES[activation],))
    launch("weighted_sum", (out, through_experts(hidden, down), _rows(shares)), ())
    return out


@_lowering(ops.rms_norm)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch("rms_norm", (out, None, _rows(x), None, _rows(weight)), (eps, weight_offset))
    return out


@_lowering(ops.add_rms_norm)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    launch("rms_norm", (out, total, _rows(x), _rows(residual), _rows(weight)), (eps, weight_offset))
    return out, total


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, *scalars: float) -> Tensor:
    out: Tensor = ops.rope.fake(x)
    shape = (*x.shape[:-1], cos.shape[-1])
    launch("rope", (out, _rows(x), _rows(cos).expand(shape), _rows(sin).expand(shape), _rows(weight)), scalars)
    return out


@_lowering(ops.rope)
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _rotate(x, cos, sin, None, interleaved, False, 0, 0)


@_lowering(ops.norm_rope)
def norm_rope(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, weight: Tensor | None, eps: float, weight_offset: float
) -> Tensor:
    return _rotate(x, cos, sin, weight, interleaved, True, eps, weight_offset)


def _dense_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, write: Sequence[Any], *scalars: float
) -> Tensor:
    out: Tensor = ops.attention.fake(query, keys, values)
    mask = None if mask is None else mask.expand(*query.shape[:3], keys.shape[2])
    head_major = (out, _rows(query), _rows(keys), _rows(values), mask, *map(_rows, write[:2]))
    launch("attention", (*(None if each is None else each.transpose(1, 2) for each in head_major), write[2]), scalars)
    return out


def _has_heads(call: Call) -> str | None:
    return "needs at least one head" if call["query"].shape[1] == 0 else None


@_lowering(ops.attention, _has_heads)
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    return _dense_attention(query, key, value, mask, (None, None, None), scale, causal)


@_lowering(ops.attention_kv_write, _in_place("key_cache", "value_cache"))
def attention_kv_write(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
) -> Tensor:
    return _dense_attention(query, key_cache, value_cache, mask, (key, value, positions), scale, causal)


@_lowering(ops.kv_write, _in_place("key_cache", "value_cache"))
def kv_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    launch("kv_write", (key_cache, value_cache, _rows(key), _rows(value), slots), ())


@_lowering(ops.paged_attention_kv_write, _in_place("key_cache", "value_cache"))
def paged_attention_kv_write(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor | None,
    block_table: Tensor | None,
    lengths: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    *scalars: float,
) -> Tensor:
    out: Tensor = ops.paged_attention.fake(query, key_cache, value_cache)
    attended = (out[None], _rows(query)[None], key_cache, value_cache, block_table, _rows(sinks), lengths, query_starts)
    launch("paged_attention", (*attended, _rows(key), _rows(value), slots), scalars)
    return out


@_lowering(ops.paged_attention, _in_place("key_cache", "value_cache"))
def paged_attention(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any) -> Tensor:
    return paged_attention_kv_write(query, None, None, key_cache, value_cache, None, *rest)
