"""Fuse what precedes absorbed MLA: the projections, their norms, RoPE and the write to the cache."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch.tensors import storage_id
from ascend_compile.passes.fusion.cache_writes import operands_of_writes, write_of
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import base_of, fake, is_cast, is_view, operand, operands, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern, Viewed
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.rewrite.sizes import is_one, plain

aten = torch.ops.aten

_MIXED_UP = "the projections are not split by head and channel as MLA splits them"
_HEAD_MAJOR = (0, 2, 1, 3)


def _linear(x: Pattern, name: str) -> Pattern:
    return Viewed(Call(ops.linear, x, bias=None).named(name))


def _normed(x: Pattern, name: str) -> Pattern:
    return Viewed(Call(ops.rms_norm, x, weight_offset=0.0).named(name))


def _rotated(x: Pattern, name: str) -> Pattern:
    return Call(ops.rope, x, Argument("cos"), Argument("sin"), Argument("rope_style")).named(name)


x = Argument("x")
_query = _linear(_normed(_linear(x, "query_down"), "query_norm") | x, "query_up")
_queries = Viewed(Call(ops.head_linear, _query).named("absorbed")), _rotated(_query, "rotary_query")
_fresh = _normed(_linear(x, "kv_down"), "kv_norm"), _rotated(_linear(x, "kv_down"), "rotary_key")
_paged_write = Call(ops.kv_write, *_fresh).named("write")
_dense = Call(ops.latent_attention, *_queries, *map(write_of, _fresh))
_paged = Call(
    ops.paged_latent_attention.functional, *_queries, *(Call(operator.getitem, _paged_write, i) for i in (0, 1))
)


def _selected(emit: Emit, node: Node, source: Node) -> Tensor:
    """The view of `source` whose elements end up as those of `node`. Casts, norms and RoPE move none."""
    with emit.context.fake_mode:
        if node is source:
            return tensor(source).new_empty(tensor(source).shape)
        before = _selected(emit, operand(node), source)
        if not is_view(node):
            rows_intact = is_cast(node) or emit.sizes.holds(before.stride(-1) == 1)
            require(rows_intact, _MIXED_UP)
            return before
        view: Tensor = node.target(before, *fake(node.args[1:]))  # type: ignore[operator]
    require(storage_id(view) == storage_id(before), _MIXED_UP)
    return view


def _first_column(emit: Emit, view: Tensor, source: Node, shape: Sequence[Any], head_stride: Any) -> Any:
    """Of a view that must be [..., head, channel], with the source's tokens in their order."""
    *tokens, _, _ = shape
    width = math.prod(tensor(source).shape[-2 if source.target is ops.head_linear.functional else -1 :])
    strides = [*(math.prod(tokens[dim + 1 :]) * width for dim in range(len(tokens))), head_stride, 1]
    require(emit.sizes.equal((*view.shape, math.prod(tokens) * width), (*shape, tensor(source).numel())), _MIXED_UP)
    pairs = zip(shape, view.stride(), strides, strict=True)
    require(all(is_one(size) or emit.sizes.holds(found == wanted) for size, found, wanted in pairs), _MIXED_UP)
    return plain(view.storage_offset())


# It goes before `joint_linear`, which would take its projections.
@rule((_dense | _paged).named("call"), stage=Stage.JOIN, priority=1)
def mla_prolog(
    emit: Emit,
    call: Node,
    write: Node | None,
    x: Node,
    query_down: Node | None,
    query_norm: Node | None,
    query_up: Node,
    absorbed: Node,
    kv_down: Node,
    kv_norm: Node,
    cos: Node,
    sin: Node,
    rope_style: int,
) -> Node:
    attending = operands(call)
    cache_names = ("latent_cache", "rotary_cache") if write else ("latents", "rotary_keys")
    query, rotary_query, latents, rotary_keys = (attending[name] for name in ("query", "rotary_query", *cache_names))
    dtype, key_up = tensor(x).dtype, operands(absorbed)["weights"]
    written = operands(write) if write else operands_of_writes(emit, latents, rotary_keys, 2, dtype)
    latent, rotary_key, *caches = (written[name] for name in ("key", "value", "key_cache", "value_cache"))
    order = (0, 1, 2) if write else _HEAD_MAJOR
    *tokens, heads, rotary_dim = (tensor(rotary_query).shape[dim] for dim in order)
    _, nope_dim, kv_lora_rank = tensor(key_up).shape

    def start_of(node: Node, source: Node, count: Any, width: Any, head_stride: Any = 0) -> Any:
        view = _selected(emit, node, source)
        with emit.context.fake_mode:
            view = view if node is absorbed.args[0] else view.permute(order)
        return _first_column(emit, view, source, (*tokens, count, width), head_stride)

    def rows_of(projection: Node, start: Any, count: Any) -> Node:
        weight = operands(projection)["weight"]
        require(emit.sizes.holds(start + count <= tensor(weight).shape[0]), _MIXED_UP)
        return emit(aten.slice.Tensor, weight, 0, start, start + count, 1)

    def require_whole(norm: Node, used: Node) -> None:
        """A part of a norm's result could straddle two of its rows."""
        require(emit.sizes.holds(tensor(norm).numel() == tensor(used).numel()), _MIXED_UP)

    require_whole(kv_norm, latent)
    kv_start = start_of(latent, kv_down, 1, kv_lora_rank)
    found = (
        start_of(query, absorbed, heads, kv_lora_rank, kv_lora_rank),
        start_of(operand(absorbed), query_up, heads, nope_dim, nope_dim + rotary_dim),
        start_of(rotary_query, query_up, heads, rotary_dim, nope_dim + rotary_dim),
        start_of(rotary_key, kv_down, 1, rotary_dim),
        *(tensor(each).shape[-1] for each in (query_up, kv_norm, cos, sin)),
    )
    require(
        emit.sizes.equal(
            found,
            (
                0,
                0,
                nope_dim,
                kv_start + kv_lora_rank,
                heads * (nope_dim + rotary_dim),
                kv_lora_rank,
                rotary_dim,
                rotary_dim,
            ),
        ),
        _MIXED_UP,
    )
    weights: dict[str, Node | None] = {"query_down": None, "query_norm": None}
    if query_down and query_norm:
        require_whole(query_norm, operand(query_up))
        view, q_lora_rank = _selected(emit, operand(query_up), query_down), tensor(query_norm).shape[-1]
        require(view.dim() > 1 and emit.sizes.holds(view.shape[-1] == q_lora_rank), _MIXED_UP)
        with emit.context.fake_mode:
            start = _first_column(emit, view.unsqueeze(-2), query_down, (*view.shape[:-1], 1, q_lora_rank), 0)
        weights.update(query_down=rows_of(query_down, start, q_lora_rank), query_norm=operands(query_norm)["weight"])
    weights.update(query_up=operands(query_up)["weight"], key_up=key_up)
    weights.update(kv_down=rows_of(kv_down, kv_start, kv_lora_rank + rotary_dim), kv_norm=operands(kv_norm)["weight"])
    require(all(each is None or operands(each)["weight"] for each in (query_norm, kv_norm)), "a norm has no weight")
    require(all(tensor(each).dtype == dtype for each in (query, query_up, *caches)), "the dtypes differ")

    def by_token(table: Node) -> Node:
        spread = emit(aten.expand.default, table, list(tensor(rotary_key).shape))
        return emit.reshape(spread, (*tokens, rotary_dim))

    require(base_of(caches[0]) is not base_of(caches[1]), "the two caches are one tensor")
    prolog = emit(
        ops.mla_prolog,
        x=emit.reshape(x, (*tokens, tensor(x).shape[-1])),
        **weights,
        cos=by_token(cos),
        sin=by_token(sin),
        latent_cache=caches[0],
        rotary_cache=caches[1],
        slot_mapping=written["slot_mapping" if write else "positions"],
        query_eps=operands(query_norm)["eps"] if query_norm else 0.0,
        kv_eps=operands(kv_norm)["eps"],
        rope_style=rope_style,
        frozen=emit.context.is_frozen(*weights.values()),
    )
    query, rotary_query, *new_caches = emit.unpack(prolog)
    for name, new in zip(cache_names, new_caches, strict=True):
        emit.replace(attending[name], new)
        attending[name] = new
    attending.update(query=emit.permute(query, order), rotary_query=emit.permute(rotary_query, order))
    return emit(ops.OPS[call.target], **attending)
