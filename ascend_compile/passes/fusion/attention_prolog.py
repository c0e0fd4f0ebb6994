"""Fuse the split of a QKV projection, QK-norm, RoPE and, where attention is ours, the write to its paged cache.

In a decode step, attention then takes all that in.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import result_of
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import reshape
from ascend_compile.rewrite.nodes import operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern, Value
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.rewrite.sizes import is_one

aten = torch.ops.aten


def _rotated(part: str) -> Pattern:
    biased = Call(ops.rms_norm).named(f"{part}_norm") + Value(f"{part}_bias")
    angles = Argument("cos"), Argument("sin"), Argument("rope_style")
    plain = Call(ops.rope, biased | reshape(biased) | Argument(f"{part}_heads"), *angles)
    rotation = (Call(ops.norm_rope, ..., *angles).named(f"{part}_norm") | plain).named(f"{part}_rope")
    # transformers rotates with the heads first, and vLLM serves many models through it.
    rotation |= Call(aten.permute.default, rotation, Argument(f"{part}_order"))
    return rotation | reshape(rotation)


_attention = Call(ops.paged_attention_kv_write, _rotated("query"), _rotated("key")).named("call")
_foreign_attention = Call(ops.contiguous_qkv, _rotated("query"), _rotated("key")).named("call")


@rule(Call(operator.getitem, _attention, 0), stage=Stage.JOIN, only_for=ops.rope_kv_write)
def rope_kv_write(emit: Emit, call: Node, **found: Any) -> Node:
    attending = operands(call)
    prolog = _prolog(emit, attending, **found)
    write = {name: attending.pop(name) for name in ("key_cache", "value_cache", "slot_mapping")}
    query, *caches = emit.unpack(emit(ops.rope_kv_write, **prolog, **write))
    _replace_later_results(emit, call, caches)
    return emit(ops.paged_attention, query, *caches, **attending)


_written = Call(ops.paged_attention, Call(operator.getitem, Call(ops.rope_kv_write).named("write"), 0)).named("call")


@rule(_written, stage=Stage.JOIN, only_for=ops.decode_attention)
def decode_attention(emit: Emit, call: Node, write: Node) -> Node:
    attending = operands(call)
    caches = [attending.pop(name) for name in ("key_cache", "value_cache")]
    require(caches == [result_of(write, 1), result_of(write, 2)], "attention reads other caches than those written")
    require(attending.pop("causal"), "attention is not causal")
    attended, *caches = emit.unpack(emit(ops.decode_attention, **attending | operands(write)))
    _replace_later_results(emit, write, caches)
    return attended


@rule(Call(operator.getitem, _foreign_attention, 0), stage=Stage.JOIN, only_for=ops.qkv_rope)
def qkv_rope(emit: Emit, call: Node, **found: Any) -> Node:
    query, *key_and_value = emit.unpack(emit(ops.qkv_rope, **_prolog(emit, operands(call), **found)))
    _replace_later_results(emit, call, key_and_value)
    return query


def _replace_later_results(emit: Emit, call: Node, results: list[Node]) -> None:
    for index, new in enumerate(results, 1):
        if old := result_of(call, index):
            emit.replace(old, new)


def _prolog(
    emit: Emit, attending: dict[str, Any], cos: Node, sin: Node, rope_style: int, **found: Any
) -> dict[str, Any]:
    """The operands of `qkv_rope`. The query, the key and the value are taken out of `attending`."""
    rank = tensor(found["query_rope"]).dim()
    order, shapes = list(found["query_order"] or range(rank)), {}
    require(found["query_order"] == found["key_order"], "the query and the key are rotated in different layouts")
    require(order[-1] == rank - 1 == tensor(found["key_rope"]).dim() - 1, "the channels are moved after RoPE")
    prolog = {"value": attending.pop("value")}
    norm_settings = set()
    for part in ("query", "key"):
        rotation, norm, bias = (found[f"{part}_{each}"] for each in ("rope", "norm", "bias"))
        heads, wanted = operands(norm or rotation)["x"], tensor(attending.pop(part))
        shapes[part] = [tensor(rotation).shape[dim] for dim in order]
        by_head = emit.sizes.equal(shapes[part][-2:], wanted.shape[1:])
        require(by_head, f"the {part} is not rotated head by head, with its tokens first")
        require(tensor(heads).dtype == tensor(rotation).dtype == wanted.dtype, f"the {part} is cast on its way")
        weight = norm and operands(norm)["weight"]
        if norm:
            require(weight, f"the {part}'s norm has no weight")
            require(emit.sizes.equal(tensor(weight).shape, wanted.shape[2:]), "a norm is not over one head's channels")
            require(emit.sizes.holds(tensor(heads).numel() == wanted.numel()), "a norm's result broadcasts")
            norm_settings.add((operands(norm)["eps"], operands(norm)["weight_offset"]))
        require(bias is None or emit.sizes.equal(tensor(bias).shape, wanted.shape[2:]), "a bias is not by channel")
        heads = emit.permute(emit.reshape(heads, tensor(rotation).shape), order)
        prolog |= {part: emit.reshape(heads, wanted.shape), f"{part}_norm": weight, f"{part}_bias": bias}
    require(len(norm_settings) < 2, "the query's norm and the key's differ in eps or in their offset")
    token_shapes = [shape[:-2] for shape in shapes.values()]
    require(emit.sizes.equal(*token_shapes), "the query's tokens and the key's are grouped differently")

    def by_token(table: Node) -> Node:
        table = emit.permute(emit.reshape(table, [*[1] * (rank - tensor(table).dim()), *tensor(table).shape]), order)
        require(is_one(tensor(table).shape[-2]), "each head has angles of its own")
        rotary_dim = tensor(table).shape[-1]
        spread = emit(aten.expand.default, table, [*token_shapes[0], 1, rotary_dim])
        return emit.reshape(spread, (tensor(prolog["query"]).shape[0], rotary_dim))

    eps, weight_offset = next(iter(norm_settings), (0.0, 0.0))
    angles = {"cos": by_token(cos), "sin": by_token(sin), "rope_style": rope_style}
    return prolog | angles | {"eps": eps, "weight_offset": weight_offset}
