"""Each op as a launch of a native kernel."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch import collectives
from ascend_compile.ops import Call, Op
from ascend_compile.targets.lowering import FLOATS, Lowering
from ascend_compile.targets.cpu.graph import launch

P = ParamSpec("P")
R = TypeVar("R")

LOWERINGS: dict[Op, Lowering] = {}

_KERNEL_DTYPES = (*FLOATS, torch.bool, torch.int8, torch.int32, torch.int64)
_ACTIVATION_CODES = {name: code for code, name in enumerate(ops.GATES)}


def _plain_operands(call: Call) -> str | None:
    if call.args[0].dim() == 0:
        return "takes no tensor without dimensions"
    for each in call.args:
        if isinstance(each, Tensor) and (each.dtype not in _KERNEL_DTYPES or each.is_neg()):
            return f"takes no {each.dtype} operand"
        if isinstance(each, Tensor) and each.device.type not in ("cpu", "meta"):
            return f"takes no tensor on {each.device}"
    reason = call.op.refusal(call.args)
    return reason and f"is not defined here: {reason}"


def _in_place(*parameters: str) -> Callable[[Call], str | None]:
    """Other operands are copied if their last stride is not 1. These are too large for that, or are written."""

    def complaint(call: Call) -> str | None:
        given = [name for name in parameters if call[name] is not None]
        strided = [name for name in given if call[name].stride(-1) != 1 and call[name].shape[-1] != 1]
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
    launch("linear", (_rows(x), None, out, weight, _rows(bias), None), ())
    return out


@_lowering(ops.linear_all_reduce, _in_place("weight"))
def linear_all_reduce(x: Tensor, weight: Tensor, bias: Tensor | None, group: str, ranks: int) -> Tensor:
    out = linear(x, weight, bias)
    collectives.wait_tensor(collectives.all_reduce_(out, "sum", group))
    return out


@_lowering(ops.joint_linear, _in_place("first", "second", "third"))
def joint_linear(x: Tensor, *args: Any) -> Tensor:
    out: Tensor = ops.joint_linear.fake(x, *args)
    weights = [each for each in args[:3] if each is not None]
    parts = zip(out.split([len(each) for each in weights], dim=-1), weights, map(_rows, args[3:]), strict=False)
    launch("linear", (_rows(x), None, *(each for part in parts for each in (*part, None))), ())
    return out


@_lowering(ops.head_linear)
def head_linear(x: Tensor, weights: Tensor) -> Tensor:
    out: Tensor = ops.head_linear.fake(x, weights)
    launch("head_linear", (out, _rows(x), weights if weights.stride(1) == 1 else _rows(weights)), ())
    return out


@_lowering(ops.int8_linear, _in_place("weight"))
def int8_linear(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, *rest: Any) -> Tensor:
    out: Tensor = ops.int8_linear.fake(x, x_scales, weight, weight_scales, *rest)
    projection = (out, weight, _rows(rest[0]), weight_scales.expand(len(weight)))
    launch("linear", (_rows(x), x_scales.expand(*x.shape[:-1], 1), *projection), ())
    return out


def _launch_quantizing(
    kernel: str, like: Tensor, tensors: Sequence[Any], scalars: Sequence[float], scale: Tensor | None, *bounds: float
) -> tuple[Tensor, Tensor]:
    out, scales = ops.quantize.fake(like, scale)
    launch(kernel, (out, *tensors, scales, scale), (*scalars, *bounds))
    return out, scales


@_lowering(ops.quantize)
def quantize(x: Tensor, *scheme: Any) -> tuple[Tensor, Tensor]:
    return _launch_quantizing("quantize", x, [_rows(x)], (), *scheme)


@_lowering(ops.norm_quant)
def norm_quant(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, weight_offset: float, *scheme: Any
) -> tuple[Tensor, Tensor, Tensor]:
    total = x.new_empty(0 if residual is None else x.shape)
    tensors = (total, *map(_rows, (x, residual, weight)))
    return *_launch_quantizing("rms_norm", x, tensors, (eps, weight_offset), *scheme), total


def _gate_and_up(x: Tensor, up: Tensor | None, activation: str) -> Sequence[Tensor]:
    if activation == ops.CLAMPED_SWIGLU:
        x, up = x[..., ::2], x[..., 1::2]
    return _rows(x).tensor_split(2, dim=-1) if up is None else (_rows(x), _rows(up))


@_lowering(ops.activation_quant)
def activation_quant(x: Tensor, up: Tensor | None, activation: str, *scheme: Any) -> tuple[Tensor, Tensor]:
    gate, up = _gate_and_up(x, up, activation)
    return _launch_quantizing("activation", gate, (gate, up), [_ACTIVATION_CODES[activation]], *scheme)


@_lowering(ops.quick_gelu)
def quick_gelu(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    launch("activation", (out, _rows(x), None), (_ACTIVATION_CODES["quick_gelu"],))
    return out


@_lowering(ops.gated_activation)
def gated_activation(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    out: Tensor = ops.gated_activation.fake(x, up, activation)
    launch("activation", (out, *_gate_and_up(x, up, activation)), (_ACTIVATION_CODES[activation],))
    return out


@_lowering(ops.moe, _in_place("gate_up", "down"))
def moe(
    x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, shares: Tensor, activation: str, *extras: Any
) -> Tensor:
    def through_experts(rows: Tensor, weights: Tensor, biases: Tensor | None, scales: Tensor | None) -> Tensor:
        operands = [rows] if scales is None else quantize(rows, *ops.PER_TOKEN)
        rows, *row_scales = (each.expand(*experts.shape, -1) for each in operands)
        extra = (_rows(biases), next(iter(row_scales), None), scales)
        # In float32, so that a result is rounded only where it becomes an operand of the next product.
        product = x.new_empty((*experts.shape, weights.shape[1]), dtype=torch.float32)
        launch("expert_linear", (product, rows, weights, experts, *extra), [False])
        return product

    gate, up = _gate_and_up(through_experts(_rows(x)[:, None], gate_up, *extras[::2]), None, activation)
    hidden, out = x.new_empty(gate.shape, dtype=x.dtype if extras[3] is None else gate.dtype), x.new_empty(x.shape)
    launch("activation", (hidden, gate, up), (_ACTIVATION_CODES[activation],))
    launch("weighted_sum", (out, through_experts(hidden, down, *extras[1::2]), _rows(shares)), ())
    return out


@_lowering(ops.adapter_linear, _in_place("weights"))
def adapter_linear(x: Tensor, weights: Tensor, adapters: Tensor) -> Tensor:
    out: Tensor = ops.adapter_linear.fake(x, weights, adapters)
    launch("expert_linear", (out[:, None], _rows(x)[:, None], weights, adapters[:, None], None, None, None), [True])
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
def rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: int) -> Tensor:
    return _rotate(x, cos, sin, None, pairing, False, 0, 0)


@_lowering(ops.norm_rope)
def norm_rope(
    x: Tensor, cos: Tensor, sin: Tensor, pairing: int, weight: Tensor | None, eps: float, weight_offset: float
) -> Tensor:
    return _rotate(x, cos, sin, weight, pairing, True, eps, weight_offset)


def _token_major(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.transpose(1, 2) for each in tensors]


def _dense_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    plain_softmax: bool = False,
    *,
    rotary: Sequence[Any] = (None, None),
    write: Sequence[Any] = (None, None, None),
) -> Tensor:
    out: Tensor = ops.attention.fake(query, keys, values)
    mask = None if mask is None else mask.expand(*query.shape[:3], keys.shape[2])
    tensors = _token_major(out, *map(_rows, (query, keys, values)), mask, *map(_rows, (*rotary, *write[:2])))
    launch("attention", (*tensors, write[2]), (scale, causal, plain_softmax))
    return out


def _has_heads(call: Call) -> str | None:
    return "needs at least one head" if call["query"].shape[1] == 0 else None


@_lowering(ops.attention, _has_heads)
def attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    return _dense_attention(query, key, value, *rest)


@_lowering(ops.latent_attention, _has_heads)
def latent_attention(query: Tensor, rotary_query: Tensor, latents: Tensor, rotary_keys: Tensor, *rest: Any) -> Tensor:
    return _dense_attention(query, latents, latents, *rest, rotary=(rotary_query, rotary_keys))


@_lowering(ops.dense_write, _in_place("key_cache", "value_cache"))
def dense_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, positions: Tensor) -> None:
    launch("dense_write", (*_token_major(key_cache, value_cache, _rows(key), _rows(value)), positions), ())


@_lowering(ops.attention_kv_write, _has_heads, _in_place("key_cache", "value_cache"))
def attention_kv_write(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    *rest: Any,
) -> Tensor:
    return _dense_attention(query, key_cache, value_cache, *rest, write=(key, value, positions))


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
    rotary: Sequence[Any] = (None, None),
    log_sums: Tensor | None = None,
) -> Tensor:
    """`log_sums`, [1, token, head], receives the log-sum-exp of each row's scores."""
    out: Tensor = ops.paged_attention.fake(query, key_cache, value_cache)
    attended = (out[None], _rows(query)[None], key_cache, value_cache, block_table, _rows(sinks), lengths, query_starts)
    launch("paged_attention", (*attended, _rows(key), _rows(value), slots, *rotary, log_sums), scalars)
    return out


@_lowering(ops.paged_attention, _in_place("key_cache", "value_cache"))
def paged_attention(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any, **extras: Any) -> Tensor:
    return paged_attention_kv_write(query, None, None, key_cache, value_cache, None, *rest, **extras)


@_lowering(ops.paged_latent_attention, _in_place("latent_cache", "rotary_cache"))
def paged_latent_attention(
    query: Tensor, rotary_query: Tensor, latents: Tensor, rotary_cache: Tensor, *rest: Any, **extras: Any
) -> Tensor:
    rotary = (_rows(rotary_query)[None], rotary_cache)
    return paged_attention(query, latents, latents, *rest[:3], None, *rest[3:], 0.0, rotary=rotary, **extras)


@_lowering(ops.mla_prolog, _in_place("query_down", "query_up", "kv_down", "latent_cache", "rotary_cache"))
def mla_prolog(*args: Any) -> Any:
    assert ops.mla_prolog.steps is not None
    return ops.mla_prolog.steps(lambda op, *operands: LOWERINGS[op].run(*operands), *args)
