"""Rules, their registry, and the driver that applies one to a graph."""

import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ascend_compile._torch.dynamo import is_erased
from ascend_compile._torch.operators import PrivateAten
from ascend_compile._torch.symbolic import statically_known_true
from ascend_compile.options import suggestion
from ascend_compile.registration import is_built_in, note_definition, redefines
from ascend_compile.rewrite.emit import Context, Emit, Hindered, Refused, require
from ascend_compile.rewrite.nodes import aliases, holds_exactly, is_aten, is_cast, is_tensor, is_view, packet, tensor
from ascend_compile.rewrite.pattern import DeclaredOp, Match, Pattern, is_scalar

aten = torch.ops.aten

_SELECTIONS = (aten.abs, aten.amax, aten.clamp, aten.clamp_min)


class Stage(enum.Enum):
    """When a rule runs. Each stage builds on the ops that those before it have made."""

    RECOGNISE = enum.auto()
    """One op in place of its formula, such as RMSNorm."""
    FUSE = enum.auto()
    """An op with the ATen calls beside it, such as a norm with its residual add."""
    COMBINE = enum.auto()
    """Two ops as one, such as attention with its KV write."""
    JOIN = enum.auto()
    """Several projections of one input as one."""


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    pattern: Pattern
    rewrite: Callable[..., Node]
    """Takes an Emit and the pattern's bindings by name, and returns the new value."""
    unbound: dict[str, Any]
    """For each of its parameters, the value that it gets where the match does not bind it."""
    stage: Stage | None
    priority: int
    counted: bool
    resembles: Pattern | None
    only_for: DeclaredOp | None

    @property
    def is_built_in(self) -> bool:
        return is_built_in(self.rewrite)


RULES: list[Rule] = []


def rule(
    pattern: Pattern,
    *,
    stage: Stage | None = None,
    priority: int = 0,
    name: str = "",
    counted: bool = True,
    resembles: Pattern | None = None,
    only_for: DeclaredOp | None = None,
) -> Callable[[Callable[..., Node]], Rule]:
    """Register a function that takes an `Emit` and the names that `pattern` binds, and returns the new value.

    - Without a `stage` the rule runs before every stage, and after the last.
    - Within a stage a higher `priority` runs first, and of equals an extension's.
    - `name` is what the report and `disable_passes` call it, by default the function's. Rules may share one.
    - A rule that only tidies up is not `counted` in the report.
    - `resembles` is a looser formula. Where only that matches, its flaws are reported as a near miss.
    - A rule that is `only_for` an op does not run, and reports nothing, on a target that has no lowering of that op.
    """
    if not isinstance(pattern, Pattern):
        raise TypeError(f"A rule needs a pattern, as in @rule(x * sigmoid(x)) with x = Value('x'), not {pattern!r}.")
    if stage is not None and not isinstance(stage, Stage):
        raise TypeError(f"A rule's stage is None or one of {', '.join(map(str, Stage))}, not {stage!r}.")

    def register(rewrite: Callable[..., Node]) -> Rule:
        unbound = _parameters(rewrite, pattern)
        made = Rule(name or rewrite.__name__, pattern, rewrite, unbound, stage, priority, counted, resembles, only_for)
        RULES[:] = [*(each for each in RULES if not redefines(rewrite, each.rewrite)), made]
        note_definition("rule", made.name, rewrite, pattern, stage, priority, counted, repr(only_for))
        return made

    return register


def _parameters(rewrite: Callable[..., Node], pattern: Pattern) -> dict[str, Any]:
    names, declared = sorted(pattern.bound_names()), list(inspect.signature(rewrite).parameters.values())
    if not declared or declared[0].name in names:
        raise TypeError(f"The rule {rewrite.__name__} must take `emit` first, and then the pattern's names.")
    unbound: dict[str, Any] = {}
    for each in declared[1:]:
        if each.kind is each.VAR_KEYWORD:
            unbound = dict.fromkeys(names) | unbound
        elif each.name in names:
            unbound[each.name] = None if each.default is each.empty else each.default
        else:
            raise TypeError(
                f"The rule {rewrite.__name__} has a parameter {each.name!r}, which its pattern does not bind."
                f"{suggestion(each.name, names)} The pattern binds: {', '.join(names)}."
            )
    return unbound


def rules_of(stage: Stage | None) -> list[Rule]:
    """In the order that they run in, which does not depend on the order of imports."""
    found = [each for each in RULES if each.stage in (stage, None)]
    return sorted(found, key=lambda each: (-each.priority, each.is_built_in, each.rewrite.__module__))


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
    formulas = rule.pattern | rule.resembles if rule.resembles else rule.pattern
    may_end_in = functools.cache(lambda target: target is PrivateAten.to_copy.default or formulas.may_end_in(target))
    for root in reversed([node for node in context.graph.nodes if node.op == "call_function"]):
        if not may_end_in(root.target) or is_erased(root) or not is_tensor(root) or root.meta.get("rule") is rule:
            continue
        tried = []
        for match in sorted(rule.pattern.match(root, Match()), key=lambda each: len(each.flaws)):
            emit = Emit(context, root)
            try:
                _rewrite(rule, match, emit)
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


def _rewrite(rule: Rule, match: Match, emit: Emit) -> None:
    require(not match.flaws, _flaws(match))
    _check_operands(match, emit)
    _check_precision(match, emit.dtype)
    bindings = {name: match.bindings.get(name, unbound) for name, unbound in rule.unbound.items()}
    emit.replace(emit.root, (_new_value if rule.is_built_in else _new_value_of_extension)(rule, emit, bindings))
    _check_inner_users(match, emit)
    for node in emit.created:
        node.meta["rule"] = rule
    emit.commit()


def _new_value(rule: Rule, emit: Emit, bindings: dict[str, Any]) -> Node:
    new = rule.rewrite(emit, **bindings)
    if not is_tensor(new):
        raise TypeError(f"The rule {rule.name} returned {new!r}. It must return one tensor's node, as emit gives it.")
    return new


def _new_value_of_extension(rule: Rule, emit: Emit, bindings: dict[str, Any]) -> Node:
    """A pattern looks through widening casts. A rule that overlooks that must not round what the program did not."""

    def is_narrower(value: Any) -> bool:
        are_floats = is_tensor(value) and tensor(value).is_floating_point() and emit.dtype.is_floating_point
        return are_floats and not holds_exactly(tensor(value).dtype, emit.dtype)

    if is_narrower(new := _new_value(rule, emit, bindings)):
        widened = {name: emit.promoted(each)[0] for name, each in bindings.items() if is_narrower(each)}
        new = _new_value(rule, emit, bindings | widened)
    require(not is_narrower(new), f"the result is {emit.dtype}, and the rule gives {tensor(new).dtype}")
    return new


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
    """Of the steps before a quantisation. One that is an op of ours, or feeds only such ops, keeps its rounding."""
    feeds_aten = any(is_aten(user) and not is_view(user) for each in aliases(node) for user in each.users)
    return is_aten(node) and not is_view(node) and packet(node) not in _SELECTIONS and feeds_aten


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
