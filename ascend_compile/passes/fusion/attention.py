"""Recognise attention that is written out, and fuse attention with the write to its KV cache."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.operators import PrivateAten
from ascend_compile.passes.fusion.cache_writes import operands_of_writes, write_of
from ascend_compile.passes.fusion.matching import behind_steps, narrowest_dtype
from ascend_compile.rewrite.emit import Emit, Refused, require
from ascend_compile.rewrite.formulas import reshape, tanh
from ascend_compile.rewrite.nodes import arguments, calls, operand, operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern, Scalar, Value, constant_of, fits_float32, is_scalar
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.rewrite.scalars import constant_given
from ascend_compile.rewrite.sizes import inverse, is_one

aten = torch.ops.aten

query, value = Argument("query"), Argument("value")

_matmul = Call(aten.bmm.default, query, Argument("transposed_key"))
_scores = (_matmul | reshape(_matmul)).named("scores")
_scaled = _scores * Argument("factor") | _scores / Argument("divisor") | _scores
_capped = tanh(_scaled / Scalar("cap")) * Scalar("cap") | _scaled
_masked = _capped + Value("bias") | Call(aten.masked_fill.Scalar, _capped, Argument("hidden"), -torch.inf) | _capped
_softmax = Call(PrivateAten.softmax.default, _masked, Argument("dim")).named("weights")
# gpt-oss gives each head one more column of scores, and drops its weight.
_sinks = Call(aten.expand.default, reshape(Argument("sinks")).named("sinks_by_head"))
_logits = Call(aten.cat.default, [_masked, _sinks], 3).named("logits")
_largest = Call(operator.getitem, Call(aten.max.dim, Argument("logits"), Argument("dim"), True), 0)
_with_sinks = Call(PrivateAten.softmax.default, _logits | _logits - _largest, Argument("dim"))
_softmax |= Call(aten.slice.Tensor, _with_sinks, 3, 0, ..., 1).named("weights")


def _steps_before_softmax(steps: list[str]) -> str:
    return (
        f"the scores go through {', '.join(steps)}, and the kernel takes one scale, a softcap, "
        "one added or masked_fill mask, and sinks"
    )


def _steps_after_softmax(steps: list[str]) -> str:
    return f"the softmax's result goes through {', '.join(steps)}, and the kernel multiplies it by the values as it is"


_baddbmm = Call(aten.baddbmm.default, where=lambda _: "the scores come from baddbmm, and the rule needs a plain matmul")
_any_scores = behind_steps(Call(aten.bmm.default) | _baddbmm, _steps_before_softmax)
_any_softmax = Call(PrivateAten.softmax.default, _masked) | Call(PrivateAten.softmax.default, _any_scores)
_exponentials = behind_steps(
    Call(aten.exp.default, behind_steps(Call(aten.bmm.default), lambda _: None)),
    lambda _: "the softmax is spelled with exp, and the rule needs a call of softmax",
)


def _constant_scale(emit: Emit, scale: Any, head_size: Any) -> float:
    """A scale that follows from the head size becomes a constant under a guard, since a layer's head size is fixed."""
    constant = constant_of(scale)
    if constant is None and (constant := constant_given(head_size, scale, emit.sizes)) is None:
        found = "varies between calls" if is_scalar(scale) else "is a tensor with dimensions"
        raise Refused(f"the scale {found}, and the kernel needs a constant")
    return constant


@rule(
    Call(aten.bmm.default, _softmax | reshape(_softmax), value),
    resembles=Call(aten.bmm.default, behind_steps(_any_softmax, _steps_after_softmax) | _exponentials),
    stage=Stage.RECOGNISE,
)
def attention(
    emit: Emit,
    query: Node,
    transposed_key: Node,
    value: Node,
    scores: Node,
    weights: Node,
    dim: int,
    factor: Any,
    divisor: Any,
    bias: Node | None,
    hidden: Node | None,
    cap: float | None,
    sinks: Node | None,
    sinks_by_head: Node,
    logits: Node,
) -> Node:
    shape = tensor(scores).shape
    (flat, tokens, depth), length = tensor(query).shape, tensor(transposed_key).shape[-1]
    require(len(shape) in (3, 4) and emit.sizes.equal(shape[-2:], (tokens, length)), "the scores are regrouped")
    require(emit.sizes.equal(tensor(weights).shape, shape), "the mask broadcasts the scores")
    require(emit.sizes.equal(tensor(value).shape[:2], (flat, length)), "the weights are regrouped")
    require(dim % len(shape) == len(shape) - 1, f"the softmax is over dimension {dim}, not the keys")
    factor, divisor = (1 if each is None else _constant_scale(emit, each, depth) for each in (factor, divisor))
    require(divisor != 0, "the scores are divided by 0")
    require(fits_float32(factor / divisor), f"the scale is {factor / divisor}, and the kernel needs a finite float32")
    require(cap is None or cap > 0, f"the softcap is {cap}, and the kernel needs a positive one")
    heads = [1, *shape[:-2]][-2:]
    if sinks:
        is_by_head = emit.sizes.equal(tensor(sinks_by_head).shape, (1, heads[1], 1, 1))
        is_one_column = emit.sizes.equal(tensor(logits).shape, (*shape[:-1], length + 1))
        require(is_by_head and is_one_column, "the columns after the scores are not one sink for each head")
        sinks = emit.reshape(sinks, heads[1:])
    query, transposed_key, value = emit.promoted(query, transposed_key, value)
    # A bias takes the dtype that the sum is rounded to. So a bool adds 0 or 1, as in eager, and hides nothing.
    bias = bias and emit.cast(bias, narrowest_dtype(*arguments(logits)[0][:1] if sinks else [operand(weights)]))
    mask = emit(aten.logical_not.default, hidden) if hidden else bias
    attended = emit(
        ops.attention,
        emit.reshape(query, (*heads, tokens, depth)),
        emit.permute(emit.reshape(transposed_key, (*heads, depth, length)), (0, 1, 3, 2)),
        emit.reshape(value, (*heads, *tensor(value).shape[1:])),
        mask=mask and emit.reshape(mask, [1, 1, 1, 1, *tensor(mask).shape][-4:]),
        scale=factor / divisor,
        causal=False,
        plain_softmax=True,
        sinks=sinks,
        softcap=cap or 0.0,
    )
    return emit.reshape(attended, tensor(emit.root).shape)


def _repeated(name: str) -> Pattern:
    return reshape(Call(aten.expand.default, Argument(name)).named(f"{name}_copies"))


@rule(
    Call(ops.attention, key=_repeated("key"), value=_repeated("value")).named("call"),
    name="grouped_heads",
    counted=False,
    stage=Stage.FUSE,
)
def grouped_heads(emit: Emit, call: Node, key: Node, key_copies: Node, value: Node, value_copies: Node) -> Node:
    """GQA: read each KV head where it lies, in place of a copy for each query head that shares it."""
    given = operands(call)

    def single(source: Node, copies: Node, repeated: Any) -> Node:
        require(tensor(source).dim() == 5 and is_one(tensor(source).shape[2]), "the heads are not what is repeated")
        batch, heads, _, *inner = tensor(source).shape
        group = tensor(copies).shape[2]
        require(emit.sizes.equal(tensor(copies).shape, (batch, heads, group, *inner)), "more than heads is repeated")
        require(emit.sizes.equal(tensor(repeated).shape, (batch, heads * group, *inner)), "the copies are regrouped")
        require(tensor(source).dtype == tensor(repeated).dtype, "the copies are cast")
        return emit.reshape(source, (batch, heads, *inner))

    key, value = single(key, key_copies, given["key"]), single(value, value_copies, given["value"])
    require(emit.sizes.equal(tensor(key).shape[:2], tensor(value).shape[:2]), "keys and values differ in heads")
    return emit(ops.attention, **given | {"key": key, "value": value})


def _written(name: str) -> Pattern:
    write = write_of().named(name)
    return write | Call(aten.permute.default, write, Argument("order"))


@rule(
    Call(ops.attention, key=_written("keys"), value=_written("values")).named("call"),
    name="attention_kv_write",
    stage=Stage.COMBINE,
)
def dense_kv_write(emit: Emit, call: Node, keys: Node, values: Node, order: list[int] | None) -> Node:
    given = operands(call)
    read_keys, read_values = given.pop("key"), given.pop("value")
    require(calls(read_keys, aten.permute.default) == calls(read_values, aten.permute.default), "the layouts differ")
    order = order or [0, 1, 2, 3]
    written = operands_of_writes(emit, keys, values, order[2], tensor(given["query"]).dtype)
    head_major = {name: each if name == "positions" else emit.permute(each, order) for name, each in written.items()}
    attended, *caches = emit.unpack(emit(ops.attention_kv_write, **head_major, **given))
    for write, cache in zip((keys, values), caches, strict=True):
        emit.replace(write, emit.permute(cache, inverse(order)))
    return attended


_paged_write = Call(ops.kv_write).named("write")
_paged_keys, _paged_values = (Call(operator.getitem, _paged_write, index) for index in (0, 1))


@rule(
    Call(ops.paged_attention, key_cache=_paged_keys.named("keys"), value_cache=_paged_values.named("values")).named(
        "call"
    ),
    name="attention_kv_write",
    stage=Stage.COMBINE,
)
def paged_kv_write(emit: Emit, call: Node, write: Node, keys: Node, values: Node) -> Node:
    given = operands(call)
    require((given["key_cache"], given["value_cache"]) == (keys, values), "the cache is cast before attention reads it")
    readers = [user for user in keys.users if user.target is call.target]
    if min(readers) is not call:
        raise Refused("an earlier layer shares this cache")
    attended, *caches = emit.unpack(emit(ops.paged_attention_kv_write, **given | operands(write)))
    for old, new in zip((keys, values), caches, strict=True):
        emit.replace(old, new)
    return attended
