"""Rules, and the driver that applies one to a graph."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ascend_compile._torch import is_erased
from ascend_compile.rewrite.emit import Context, Emit, Hindered, Refused, require
from ascend_compile.rewrite.nodes import holds_exactly, is_aten, is_cast, is_tensor, is_view, packet, tensor
from ascend_compile.rewrite.pattern import Match, Pattern, is_scalar

aten = torch.ops.aten

_SELECTIONS = (aten.abs, aten.amax, aten.clamp, aten.clamp_min)


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: Pattern
    rewrite: Callable[..., Node]
    """Takes an Emit and the pattern's bindings by name, None where unbound, and returns the new value."""
    counted: bool
    resembles: Pattern | None = None
    """A looser formula. Where only this matches, its flaws are reported as a near miss."""


def rule(
    pattern: Pattern, *, name: str = "", counted: bool = True, resembles: Pattern | None = None
) -> Callable[[Callable[..., Node]], Rule]:
    """Make a rule of a function. One that only tidies up is not `counted` in the report."""
    return lambda rewrite: Rule(name or rewrite.__name__, pattern, rewrite, counted, resembles)


@dataclass
class Outcome:
    fired: int = 0
    refused: list[tuple[Node, str]] = field(default_factory=list)


class _Miss(NamedTuple):
    distance: float
    work: set[Node]
    root: Node
    reason: str


def apply_rule(rule: Rule, context: Context) -> Outcome:
    """Rewrite every match. Later nodes go first, so that the largest match of a formula wins."""
    outcome = Outcome()
    misses: list[_Miss] = []
    parameters = list(inspect.signature(rule.rewrite).parameters)[1:]
    for root in reversed(list(context.graph.nodes)):
        if is_erased(root) or root.op != "call_function" or not is_tensor(root):
            continue
        tried = []
        for match in sorted(rule.pattern.match(root, Match()), key=lambda each: len(each.flaws)):
            emit = Emit(context, root)
            try:
                _rewrite(rule, parameters, match, emit)
            except Refused as refusal:
                emit.abandon()
                distance = -1 if isinstance(refusal, Hindered) else len(match.flaws)
                tried.append(_Miss(distance, _work(match), root, str(refusal)))
            else:
                outcome.fired += 1
                break
        else:
            misses += sorted(tried or _resemblance(rule, root), key=lambda miss: miss.distance)[:1]
    # Many roots and spellings can miss one formula. Its closest miss speaks for all, unless part of it fused.
    covered: set[Node] = set()
    for _, work, root, reason in sorted(misses, key=lambda miss: (miss.distance, len(miss.work))):
        if covered.isdisjoint(work) and not any(map(is_erased, work)):
            outcome.refused.append((root, reason))
        covered |= work
    outcome.refused.sort(key=lambda refusal: refusal[0])
    return outcome


def _work(match: Match) -> set[Node]:
    return {node for node in match.inner if not is_view(node) and not is_cast(node)}


def _flaws(match: Match) -> str:
    return "; ".join(dict.fromkeys(match.flaws))


def _resemblance(rule: Rule, root: Node) -> list[_Miss]:
    match = next(rule.resembles.match(root, Match()), None) if rule.resembles else None
    unknown = "it is spelled in a way that the rule does not know"
    return [_Miss(inf, _work(match), root, _flaws(match) or unknown)] if match else []


def _rewrite(rule: Rule, parameters: list[str], match: Match, emit: Emit) -> None:
    require(not match.flaws, _flaws(match))
    _check_operands(match, emit)
    _check_precision(match, emit.dtype)
    emit.replace(emit.root, rule.rewrite(emit, *map(match.bindings.get, parameters)))
    _check_inner_users(match, emit)
    emit.commit()


def _check_operands(match: Match, emit: Emit) -> None:
    """What every rule assumes of the values that it is given."""
    for name, node in (("the result", emit.root), *match.bindings.items()):
        if not isinstance(node, Node):
            continue
        varies = f"{name} varies between calls, and the kernel needs a constant"
        require(not emit.sizes.depends_on_data(node), varies if is_scalar(node) else "a shape depends on data")
        # Rules infer one size from the others and the number of elements, which tells nothing when it is 0.
        is_empty = is_tensor(node) and statically_known_true(tensor(node).numel() == 0)
        require(not is_empty, "a tensor is empty, and the kernel needs at least one element")
    is_float8 = emit.dtype.is_floating_point and emit.dtype.itemsize == 1
    require(not is_float8, f"the result is {emit.dtype}, and the kernel gives floats of 16 bits or more")


def _check_precision(match: Match, result: torch.dtype) -> None:
    """Kernels compute in float32. That may improve on an inner rounding, but not skip one that shows."""
    to_integers = not result.is_floating_point
    result = torch.float32 if to_integers else result
    for node in match.inner:
        if is_tensor(node) and tensor(node).is_floating_point() and (not to_integers or _rounds(node)):
            dtype = tensor(node).dtype
            require(holds_exactly(dtype, result), f"an inner value is rounded to {dtype}, but the result is {result}")
            require(dtype != torch.float64 or result == dtype, "an inner value is float64")


def _rounds(node: Node) -> bool:
    """Of the steps before a quantisation. Our own ops keep their rounding when they are fused with one."""
    return is_aten(node) and not is_view(node) and packet(node) not in _SELECTIONS


def _check_inner_users(match: Match, emit: Emit) -> None:
    """Fusing must not compute a value twice. Views and casts of the operands may stay for their other users."""
    inner = set(match.inner) - emit.replacements.keys()
    gone = {*inner, *emit.replacements}
    for node in sorted(inner, reverse=True):
        if not gone.issuperset(node.users):
            if not is_view(node) and not is_cast(node):
                raise Hindered(f"an inner value, {label(node)}, is needed elsewhere")
            gone.remove(node)


def label(node: Node) -> str:
    """What a reason calls a node."""
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]
