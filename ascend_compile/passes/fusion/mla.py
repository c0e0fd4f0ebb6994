"""Multi-head latent attention: attend to the cached latents, in place of keys and values expanded from them."""

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import last_dim_slice, reshape
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import arguments, calls, operand, tensor
from ascend_compile.rewrite.pattern import Argument, Call
from ascend_compile.rewrite.rule import rule

aten = torch.ops.aten

_up = Call(ops.linear.functional, Argument("latent"), Argument("weight"), None)
_heads = Call(aten.permute.default, reshape(_up), [0, 2, 1, 3]).named("heads")
_own_key, _value = (Call(aten.slice.Tensor, _heads).named(name) for name in ("own_key", "value"))
_shared_key = Call(aten.expand.default, Argument("shared_key"))
_blank = Call(aten.new_empty.default, _heads) | Call(aten.empty.memory_format)
_key = Call(aten.cat.default, [_own_key, _shared_key]) | Call(
    aten.slice_scatter.default, Call(aten.slice_scatter.default, _blank, _own_key).named("first_write"), _shared_key
)


@rule(Call(ops.attention.functional, Argument("query"), _key.named("key"), _value).named("call"))
def mla_absorb(
    emit: Emit,
    call: Node,
    query: Node,
    key: Node,
    first_write: Node | None,
    own_key: Node,
    shared_key: Node,
    value: Node,
    heads: Node,
    latent: Node,
    weight: Node,
) -> Node:
    equal = emit.sizes.equal
    batch, head_count, length, expanded = tensor(heads).shape
    tokens, rank = tensor(query).shape[2], tensor(weight).shape[1]
    own, shared, value_width = (tensor(each).shape[-1] for each in (own_key, shared_key, value))
    parts = [last_dim_slice(each) for each in (own_key, value)]
    require(
        parts[0] and parts[1] and equal((*parts[0][1:], *parts[1][1:], own + value_width), (0, 1, own, 1, expanded)),
        "the up-projection is not split into a key and then a value",
    )
    require(equal(tensor(weight).shape[:1], [head_count * expanded]), "the up-projection is not split by head")
    require(equal(tensor(shared_key).shape, (batch, 1, length, shared)), "the heads do not share one rotary key")
    require(equal(tensor(key).shape, (batch, head_count, length, own + shared)), "the parts are not joined by channel")
    if first_write is not None and calls(key, aten.slice_scatter.default):
        (dim, start, *_), (first_dim, first_start, *_) = arguments(key)[2:], arguments(first_write)[2:]
        steps = arguments(key)[-1], arguments(first_write)[-1]
        places = (dim % 4, first_dim % 4, first_start or 0, start or 0, *steps)
        require(equal(places, (3, 3, 0, own, 1, 1)), "the parts are not joined by channel")
    require(equal(tensor(query).shape[:2], (batch, head_count)), "the query has other heads than the key")
    require(len({tensor(each).dtype for each in (query, latent, weight, shared_key, key)}) == 1, "the dtypes differ")
    pays = ops.absorbing_pays(tokens, length, rank, own, shared, value_width)
    require(emit.sizes.holds(pays), "with so many new tokens, the expanded form costs less")

    def channels(x: Node, dim: int, start: int, end: int) -> Node:
        return emit(aten.slice.Tensor, x, dim, start, end, 1)

    def by_head(x: Node, matrices: Node) -> Node:
        return emit.permute(emit(ops.head_linear, emit.permute(x, (0, 2, 1, 3)), matrices), (0, 2, 1, 3))

    up = emit.reshape(weight, (head_count, expanded, rank))
    queries = by_head(channels(query, 3, 0, own), channels(up, 1, 0, own)), channels(query, 3, own, own + shared)
    if calls(latent, aten.select.int) and equal(tensor(operand(latent)).shape, (batch, 1, length, rank)):
        latent = operand(latent)
    latent = emit.reshape(latent, (batch, 1, length, rank))
    attended = emit(ops.latent_attention, *queries, latent, shared_key, *call.args[3:])
    return by_head(attended, emit.permute(channels(up, 1, own, expanded), (0, 2, 1)))
