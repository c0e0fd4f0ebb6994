"""Absorb MLA's up-projection: attend to the cached latents, in place of keys and values expanded from them."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import last_dim_slice
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape
from ascend_compile.rewrite.nodes import arguments, calls, operand, operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call
from ascend_compile.rewrite.rule import Stage, rule

aten = torch.ops.aten

_up = Call(ops.linear, Argument("latent"), Argument("weight"), None)
_heads = Call(aten.permute.default, reshape(_up), [0, 2, 1, 3]).named("heads")
_nope_key, _value = (Call(aten.slice.Tensor, _heads).named(name) for name in ("nope_key", "value"))
_rotary_key = Call(aten.expand.default, Argument("rotary_key"))
_blank = Call(aten.new_empty.default, _heads) | Call(aten.empty.memory_format)
_key = Call(aten.cat.default, [_nope_key, _rotary_key]) | Call(
    aten.slice_scatter.default, Call(aten.slice_scatter.default, _blank, _nope_key).named("first_write"), _rotary_key
)


@rule(Call(ops.attention, Argument("query"), _key.named("key"), _value).named("call"), stage=Stage.COMBINE)
def mla_absorb(
    emit: Emit,
    call: Node,
    query: Node,
    key: Node,
    first_write: Node | None,
    nope_key: Node,
    rotary_key: Node,
    value: Node,
    heads: Node,
    latent: Node,
    weight: Node,
) -> Node:
    require(not (operands(call)["sinks"] or operands(call)["softcap"]), "the attention has sinks or a softcap")
    equal = emit.sizes.equal
    batch, head_count, length, expanded = tensor(heads).shape
    tokens, kv_lora_rank = tensor(query).shape[2], tensor(weight).shape[1]
    nope_dim, rotary_dim, v_head_dim = (tensor(each).shape[-1] for each in (nope_key, rotary_key, value))
    parts = [last_dim_slice(each) for each in (nope_key, value)]
    require(
        parts[0]
        and parts[1]
        and equal((*parts[0][1:], *parts[1][1:], nope_dim + v_head_dim), (0, 1, nope_dim, 1, expanded)),
        "the up-projection is not split into a key and then a value",
    )
    require(equal(tensor(weight).shape[:1], [head_count * expanded]), "the up-projection is not split by head")
    require(equal(tensor(rotary_key).shape, (batch, 1, length, rotary_dim)), "the heads do not share one rotary key")
    require(
        equal(tensor(key).shape, (batch, head_count, length, nope_dim + rotary_dim)),
        "the parts are not joined by channel",
    )
    if first_write is not None and calls(key, aten.slice_scatter.default):
        (dim, start, *_), (first_dim, first_start, *_) = arguments(key)[2:], arguments(first_write)[2:]
        steps = arguments(key)[-1], arguments(first_write)[-1]
        found = (dim % 4, first_dim % 4, first_start or 0, start or 0, *steps)
        require(equal(found, (3, 3, 0, nope_dim, 1, 1)), "the parts are not joined by channel")
    require(equal(tensor(query).shape[:2], (batch, head_count)), "the query has other heads than the key")
    require(len({tensor(each).dtype for each in (query, latent, weight, rotary_key, key)}) == 1, "the dtypes differ")
    pays = ops.absorption_is_cheaper(tokens, length, kv_lora_rank, nope_dim, rotary_dim, v_head_dim)
    require(emit.sizes.holds(pays), "with so many new tokens, the expanded form costs less")

    def channels(x: Node, dim: int, start: int, end: int) -> Node:
        return emit(aten.slice.Tensor, x, dim, start, end, 1)

    def by_head(x: Node, matrices: Node) -> Node:
        return emit.permute(emit(ops.head_linear, emit.permute(x, (0, 2, 1, 3)), matrices), (0, 2, 1, 3))

    up = emit.reshape(weight, (head_count, expanded, kv_lora_rank))
    queries = (
        by_head(channels(query, 3, 0, nope_dim), channels(up, 1, 0, nope_dim)),
        channels(query, 3, nope_dim, nope_dim + rotary_dim),
    )
    if calls(latent, aten.select.int) and equal(tensor(operand(latent)).shape, (batch, 1, length, kv_lora_rank)):
        latent = operand(latent)
    latent = emit.reshape(latent, (batch, 1, length, kv_lora_rank))
    masking = {name: operands(call)[name] for name in ("mask", "scale", "causal", "plain_softmax")}
    attended = emit(ops.latent_attention, *queries, latent, rotary_key, **masking)
    return by_head(attended, emit.permute(channels(up, 1, nope_dim, expanded), (0, 2, 1)))
