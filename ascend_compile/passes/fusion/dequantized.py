"""Read the operand of a matmul as (codes - zero points) * scales + offsets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch.fx import Node

from ascend_compile._torch.operators import PrivateAten
from ascend_compile._torch.symbolic import statically_known_true
from ascend_compile.ops.weight_only import WORD_DTYPES
from ascend_compile.passes.fusion.unpacking import Codes, codes_of, is_constant
from ascend_compile.rewrite.emit import Emit, Refused, require
from ascend_compile.rewrite.nodes import (
    arguments,
    calls,
    is_aten,
    is_cast,
    is_tensor,
    operand,
    packet,
    tensor,
    unwidened,
)
from ascend_compile.rewrite.pattern import Match, Pattern, constant_of
from ascend_compile.rewrite.sizes import plain

aten = torch.ops.aten

_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class Term:
    """The second operand of `step`, which has a value for each group of the weight."""

    step: Node
    value: Any
    by_rows: bool
    """Whether the elements of `step`, in order, are [outputs, channels]. They are [channels, outputs] otherwise."""
    spreading: tuple[Node, ...]
    """The views and copies that repeat `value`, from the last to the first."""


@dataclass(frozen=True)
class Weight:
    outputs: int
    channels: int
    by_rows: bool = False
    codes: Codes | None = None
    zero_points: Term | None = None
    scales: Term | None = None
    offsets: Term | None = None

    def words(self, emit: Emit) -> tuple[Node, int]:
        """As [outputs, words], and how many channels lie between two codes of a word."""
        assert self.codes
        words, run = self.codes.words, self.codes.run
        count = tensor(words).numel() // self.outputs
        is_packed = count < self.channels
        run = run if self.by_rows or not is_packed else run // self.outputs * (run % self.outputs == 0)
        require(
            count * self.outputs == tensor(words).numel() and run and count % run == 0, "a word spans several outputs"
        )
        if self.by_rows:
            return emit.reshape(words, [self.outputs, count]), run
        return emit.permute(emit.reshape(words, [count, self.outputs]), [1, 0]), run

    def table(self, emit: Emit, term: Term, name: str) -> Node:
        """As [outputs, groups]."""
        value, shape = term.value, tensor(term.spreading[-1] if term.spreading else term.step).shape
        if not isinstance(value, Node):
            value = emit(aten.full.default, [], value, dtype=torch.float32, device=tensor(term.step).device)
        require(tensor(value).device == tensor(term.step).device, f"the {name} are on another device")
        misfit = f"the {name} are not one for each output and group of adjacent channels"
        require(tensor(value).numel() < shape.numel(), misfit)
        given = (*[1] * (len(shape) - tensor(value).dim()), *tensor(value).shape)
        dims = [(own != 1, size) for own, size in zip(given, shape, strict=True) if size != 1]
        runs = [(varies, math.prod(size for _, size in run)) for varies, run in groupby(dims, lambda dim: dim[0])]
        if not any(varies for varies, _ in runs):
            return emit(aten.expand.default, emit.reshape(value, [1, 1]), [self.outputs, 1])
        groups, kinds = tensor(value).numel() // self.outputs, [varies for varies, _ in runs]
        if term.by_rows:
            fits = kinds == [True, False] and self.channels % runs[1][1] == 0
        else:
            fits = kinds in ([False, True], [True, False, True]) and runs[-1][1] == self.outputs
        require(fits, misfit)
        if term.by_rows:
            return emit.reshape(value, [self.outputs, groups])
        return emit.permute(emit.reshape(value, [groups, self.outputs]), [1, 0])


@dataclass(frozen=True)
class Dequantized(Pattern):
    """A matrix that is made from integers: [outputs, channels] if `by_rows`, or its transpose. It binds a `Weight`."""

    name: str
    by_rows: bool

    def bound_names(self) -> set[str]:
        return {self.name}

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        if _comes_from_words(subject) and tensor(subject).is_floating_point() and tensor(subject).dim() == 2:
            outputs, channels = tensor(subject).shape[:: 1 if self.by_rows else -1]
            yield from self._read(subject, Weight(plain(outputs), plain(channels), self.by_rows), match)

    def _read(self, node: Node, weight: Weight, match: Match) -> Iterator[Match]:
        shapes = [tensor(each).shape for each in (node, *node.all_input_nodes) if is_tensor(each)]
        if not all(isinstance(plain(size), int) for shape in shapes for size in shape):
            yield from match.flawed("the weight's shape varies between calls")
            return
        if step := _affine_step(node, weight):
            source, weight, term = step
            for each in (node, *(term.spreading if term else ())):
                match = match.through(each)
            yield from self._read(source, weight, match)
            return
        try:
            codes = codes_of(node)
        except Refused as refusal:
            if weight.scales:
                yield from match.flawed(str(refusal))
            return
        for each in sorted(codes.steps):
            match = match.through(each)
        yield from match.bind(self.name, replace(weight, codes=codes))


def _comes_from_words(subject: Any) -> bool:
    """Looks only at operands that are not much smaller, so not at a weight's zero points."""
    nodes = {subject} if is_tensor(subject) else set()
    for _ in range(_LONGEST_CHAIN):
        if any(tensor(node).dtype in WORD_DTYPES for node in nodes):
            return True
        steps = [node for node in nodes if is_aten(node) and packet(node) not in (aten.mm, aten.addmm, aten.bmm)]
        nodes = {each for node in steps for each in node.all_input_nodes if _is_about_as_large(each, node)}
    return False


def _is_about_as_large(source: Node, node: Node) -> bool:
    if not is_tensor(source):
        return False
    given, made = tensor(source).numel(), tensor(node).numel()
    return statically_known_true(given <= made) and statically_known_true(made <= 8 * given)


def _affine_step(node: Node, weight: Weight) -> tuple[Node, Weight, Term | None] | None:
    """What `node` is made from, and the weight with this step. None where only the unpacking of the codes is left."""
    if calls(node, aten.reshape.default, aten.clone.default) or is_cast(node) or _widens_integers(node):
        return operand(node), weight, None
    shape = (weight.outputs, weight.channels) if weight.by_rows else (weight.channels, weight.outputs)
    if calls(node, aten.permute.default) and tensor(node).shape == shape:
        return operand(node), replace(weight, by_rows=not weight.by_rows), None
    scales = calls(node, aten.mul.Tensor, aten.div.Tensor)
    if not scales and not (calls(node, aten.add.Tensor, aten.sub.Tensor) and arguments(node)[2] == 1):
        return None
    source, other = arguments(node)[:2]
    if calls(node, aten.mul.Tensor, aten.add.Tensor) and not _is_whole(source, node):
        source, other = other, source
    if not _is_whole(source, node) or not (is_tensor(other) or isinstance(other, int | float)):
        return None
    term = _term(node, other, weight.by_rows)
    if scales:
        is_first = not weight.scales and not weight.zero_points and tensor(node).is_floating_point()
        return (source, replace(weight, scales=term), term) if is_first else None
    if not weight.scales and not weight.offsets and not weight.zero_points and _is_scaled(source):
        return source, replace(weight, offsets=term), term
    # Bytes would wrap around.
    if is_constant(other) or weight.zero_points or tensor(node).dtype.itemsize == 1 or node.target is aten.add.Tensor:
        return None
    return source, replace(weight, zero_points=term), term


def _is_whole(source: Any, node: Node) -> bool:
    return _comes_from_words(source) and tensor(source).numel() == tensor(node).numel()


def _is_scaled(node: Node) -> bool:
    while calls(node, aten.reshape.default, aten.permute.default) or is_cast(node):
        node = operand(node)
    return calls(node, aten.mul.Tensor, aten.div.Tensor) and tensor(node).is_floating_point()


def _widens_integers(node: Node) -> bool:
    """Whether it is a cast that changes no integer of its operand."""
    if not calls(node, PrivateAten.to_copy.default) or set(node.kwargs) != {"dtype"}:
        return False
    source, result = tensor(operand(node)).dtype, tensor(node).dtype
    is_wider = result.is_signed and not result.is_complex and result.itemsize > source.itemsize
    return source in WORD_DTYPES and (is_wider or result == torch.float32)


def _term(step: Node, value: Any, by_rows: bool) -> Term:
    if (number := constant_of(value)) is not None:
        return Term(step, number, by_rows, ())
    # `repeat_interleave` is an expansion, a copy and a reshape.
    spreading, source = [], value
    while tensor(source).numel() == tensor(step).numel():
        if not calls(source, aten.reshape.default, aten.clone.default, aten.expand.default) and source is unwidened(
            source
        ):
            break
        spreading.append(source)
        source = operand(source)
    source = operand(source) if _widens_integers(source) and step.target is aten.sub.Tensor else unwidened(source)
    return Term(step, source, by_rows, tuple(spreading))
