"""Rules, and the driver that applies one to a graph."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from ascend_compile._torch import is_erased
from ascend_compile.rewrite.emit import Context, Emit, Hindered, Refused, require
from ascend_compile.rewrite.nodes import holds_exactly, is_aten, is_cast, is_tensor, is_view, packet, tensor
from ascend_compile.rewrite.pattern import Match, Pattern

aten = torch.ops.aten

_SELECTIONS = (aten.abs, aten.amax, aten.clamp, aten.clamp_min)


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: Pattern
    rewrite: Callable[..., Node]
    """Takes an Emit and the pattern's bindings by name, None where unbound, and returns the new value."""
    counted: bool


def rule(pattern: Pattern, *, name: str = "", counted: bool = True) -> Callable[[Callable[..., Node]], Rule]:
    """Make a rule of a function. One that only tidies up is not `counted` in the report."""
    return lambda rewrite: Rule(name or rewrite.__name__, pattern, rewrite, counted)


@dataclass
class Outcome:
    fired: int = 0
    refused: list[tuple[Node, str]] = field(default_factory=list)


def apply_rule(rule: Rule, context: Context) -> Outcome:
    """Rewrite every match. Later nodes go first, so that the largest match of a formula wins."""
    outcome = Outcome()
    misses: list[tuple[int, set[Node], Node, str]] = []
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
                work = {node for node in match.inner if not is_view(node) and not is_cast(node)}
                distance = -1 if isinstance(refusal, Hindered) else len(match.flaws)
                tried.append((distance, work, root, str(refusal)))
            else:
                outcome.fired += 1
                break
        else:
            misses += sorted(tried, key=lambda miss: miss[0])[:1]
    # Many roots and spellings can miss one formula. Its closest miss speaks for all, unless part of it fused.
    covered: set[Node] = set()
    for _, work, root, reason in sorted(misses, key=lambda miss: (miss[0], len(miss[1]))):
        if covered.isdisjoint(work) and not any(map(is_erased, work)):
            outcome.refused.append((root, reason))
        covered |= work
    outcome.refused.sort(key=lambda refusal: refusal[0])
    return outcome


def _rewrite(rule: Rule, parameters: list[str], match: Match, emit: Emit) -> None:
    require(not match.flaws, "; ".join(dict.fromkeys(match.flaws)))
    bound = [value for value in match.bindings.values() if isinstance(value, Node)]
    require(not any(map(emit.sizes.depends_on_data, [emit.root, *bound])), "a shape depends on data")
    _check_precision(match, emit.dtype)
    emit.replace(emit.root, rule.rewrite(emit, *map(match.bindings.get, parameters)))
    _check_inner_users(match, emit)
    emit.commit()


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
                raise Hindered(f"an inner value, {_label(node)}, is needed elsewhere")
            gone.remove(node)


def _label(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]
