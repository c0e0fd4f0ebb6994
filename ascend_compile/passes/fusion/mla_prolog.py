"""Fuse what precedes absorbed latent attention: the projections, their norms, RoPE and the write to the cache."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ascend_compile import ops
from ascend_compile._torch import storage_id
from ascend_compile.passes.fusion.cache_writes import operands_of_writes, write_of
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import arguments, base_of, fake, is_cast, is_view, operand, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern, Viewed
from ascend_compile.rewrite.rule import rule
from ascend_compile.rewrite.sizes import is_one, plain

aten = torch.ops.aten

_MIXED_UP = "the projections are not split by head and channel as latent attention splits them"
_HEAD_MAJOR = (0, 2, 1, 3)


def _linear(x: Pattern, name: str) -> Pattern:
    return Viewed(Call(ops.linear.functional, x, ..., None).named(name))


def _normed(x: Pattern, name: str) -> Pattern:
    return Viewed(Call(ops.rms_norm.functional, x, ..., ..., 0.0).named(name))


def _rotated(x: Pattern, name: str) -> Pattern:
    return Call(ops.rope.functional, x, Argument("cos"), Argument("sin"), Argument("pairing")).named(name)


x = Argument("x")
_query = _linear(_normed(_linear(x, "query_down"), "query_norm") | x, "query_up")
_queries = Viewed(Call(ops.head_linear.functional, _query).named("absorbed")), _rotated(_query, "rotary_query")
_fresh = _normed(_linear(x, "kv_down"), "kv_norm"), _rotated(_linear(x, "kv_down"), "rotary_key")
_paged_write = Call(ops.kv_write.functional, *_fresh).named("write")
_dense = Call(ops.latent_attention.functional, *_queries, *map(write_of, _fresh))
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


@rule((_dense | _paged).named("call"))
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
    pairing: int,
) -> Node:
    query, rotary_query, latents, rotary_keys = (operand(call, index) for index in range(4))
    dtype, key_up = tensor(x).dtype, operand(absorbed, 1)
    written = arguments(write) if write else operands_of_writes(emit, latents, rotary_keys, 2, dtype)
    latent, rotary_key, *caches, places = written
    order = (0, 1, 2) if write else _HEAD_MAJOR
    *tokens, heads, turned = (tensor(rotary_query).shape[dim] for dim in order)
    _, own, rank = tensor(key_up).shape

    def start_of(node: Node, source: Node, count: Any, width: Any, head_stride: Any = 0) -> Any:
        view = _selected(emit, node, source)
        with emit.context.fake_mode:
            view = view if node is absorbed.args[0] else view.permute(order)
        return _first_column(emit, view, source, (*tokens, count, width), head_stride)

    def rows_of(projection: Node, start: Any, count: Any) -> Node:
        weight = operand(projection, 1)
        require(emit.sizes.holds(start + count <= tensor(weight).shape[0]), _MIXED_UP)
        return emit(aten.slice.Tensor, weight, 0, start, start + count, 1)

    def require_whole(norm: Node, used: Node) -> None:
        """A part of a norm's result could straddle two of its rows."""
        require(emit.sizes.holds(tensor(norm).numel() == tensor(used).numel()), _MIXED_UP)

    require_whole(kv_norm, latent)
    kv_start = start_of(latent, kv_down, 1, rank)
    found = (
        start_of(query, absorbed, heads, rank, rank),
        start_of(operand(absorbed), query_up, heads, own, own + turned),
        start_of(rotary_query, query_up, heads, turned, own + turned),
        start_of(rotary_key, kv_down, 1, turned),
        *(tensor(each).shape[-1] for each in (query_up, kv_norm, cos, sin)),
    )
    require(
        emit.sizes.equal(found, (0, 0, own, kv_start + rank, heads * (own + turned), rank, turned, turned)), _MIXED_UP
    )
    lowering: list[Any] = [None, None]
    if query_down and query_norm:
        require_whole(query_norm, operand(query_up))
        view, query_rank = _selected(emit, operand(query_up), query_down), tensor(query_norm).shape[-1]
        require(view.dim() > 1 and emit.sizes.holds(view.shape[-1] == query_rank), _MIXED_UP)
        with emit.context.fake_mode:
            start = _first_column(emit, view.unsqueeze(-2), query_down, (*view.shape[:-1], 1, query_rank), 0)
        lowering = [rows_of(query_down, start, query_rank), query_norm.args[1]]
    weights = [*lowering, query_up.args[1], key_up, rows_of(kv_down, kv_start, rank + turned), kv_norm.args[1]]
    require(all(each is None or each.args[1] is not None for each in (query_norm, kv_norm)), "a norm has no weight")
    require(all(tensor(each).dtype == dtype for each in (query, query_up, *caches)), "the dtypes differ")

    def by_token(table: Node) -> Node:
        spread = emit(aten.expand.default, table, list(tensor(rotary_key).shape))
        return emit.reshape(spread, (*tokens, turned))

    inputs = emit.reshape(x, (*tokens, tensor(x).shape[-1])), *weights, by_token(cos), by_token(sin), *caches, places
    scalars = query_norm.args[2] if query_norm else 0.0, kv_norm.args[2], pairing, emit.context.is_frozen(*weights)
    require(base_of(caches[0]) is not base_of(caches[1]), "the two caches are one tensor")
    *queries, new_latents, new_rotary_keys = emit.unpack(emit(ops.mla_prolog, *inputs, *scalars))
    emit.replace(latents, new_latents)
    emit.replace(rotary_keys, new_rotary_keys)
    queries = [emit.permute(each, order) for each in queries]
    return emit(call.target, *queries, new_latents, new_rotary_keys, *call.args[4:])
