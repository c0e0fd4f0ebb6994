"""Every pass, in the order that they run in. Rules register themselves, and take their places by stage."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Node

import ascend_compile.passes.fusion  # noqa: F401 - it registers our rules
from ascend_compile.compiler import lower
from ascend_compile.compiler.driver import Pass, Phase, State
from ascend_compile.compiler.request import Request
from ascend_compile.diagnostics.report import Refusal
from ascend_compile.ops import Call, Op, elementwise
from ascend_compile.options import Options
from ascend_compile.passes import addressed
from ascend_compile.passes.canonical import canonicalise
from ascend_compile.passes.chains import fuse_chains
from ascend_compile.passes.late import reinplace, scalars
from ascend_compile.passes.late.counters import batch_counters
from ascend_compile.passes.pre_aot.hyperparameters import specialise_hyperparameters
from ascend_compile.passes.pre_aot.repeats import fold_repeats
from ascend_compile.passes.pre_aot.retarget import retarget
from ascend_compile.registration import load_extensions
from ascend_compile.rewrite.nodes import calls, operands, source_line
from ascend_compile.rewrite.rule import RULES, Rule, Stage, apply_rule, rules_of
from ascend_compile.rewrite.sizes import materialise
from ascend_compile.runtime.hoist import hoist
from ascend_compile.targets.cpu import CpuTarget
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu import NpuTarget, attention_routes
from ascend_compile.targets.target import Place, Target, TargetPass

PRE_AOT, FUSION, LATE = Phase


def pass_list() -> list[Pass]:
    load_extensions()
    required = partial(Pass, optional=False)
    return [
        Pass("specialise_hyperparameters", PRE_AOT, lambda state: specialise_hyperparameters(state.graph)),
        Pass("retarget", PRE_AOT, _retarget),
        Pass("fold_repeats", PRE_AOT, _fold_repeats),
        required("write_inputs_last", FUSION, _write_inputs_last),
        required("copy_addressed_values", FUSION, _copy_addressed_values),
        required("inline_sizes", FUSION, lambda state: state.context.sizes.inline(state.graph)),
        # Sharing equal values can hide a formula, whose inner value is then another's too, or reveal one, whose
        # operand was computed twice. So single ops are sought both before and after.
        required("canonicalise", FUSION, lambda state: canonicalise(state.context, share_arithmetic=False)),
        *_rules(Stage.RECOGNISE, is_last_try=False),
        *_rules(Stage.RECOGNISE),
        *_rules(Stage.FUSE),
        *_rules(Stage.COMBINE),
        *_rules(Stage.JOIN),
        *_rules(None),
        *_of_targets(Place.BEFORE_CHAINS, FUSION),
        Pass("elementwise", FUSION, _fuse_chains, applies=lambda request: request.target.has_lowering(elementwise)),
        Pass("reinplace", LATE, _reinplace),
        required("write_to_copies", LATE, lambda state: reinplace.write_to_copies(state.graph)),
        *_of_targets(Place.BEFORE_LOWERING, LATE),
        required("decompose", LATE, lambda state: lower.decompose(state.context, state.request.target, state.report)),
        required("lower", LATE, lower.lower),
        *_of_targets(Place.AFTER_LOWERING, LATE),
        Pass("drop_idle_copies", LATE, lambda state: addressed.drop_idle_copies(state.addressed_copies)),
        Pass("batch_counters", LATE, lambda state: batch_counters(state.context), applies=_is_not_for_ge),
        Pass(
            "integers_as_tensors",
            LATE,
            lambda state: scalars.read_from_tensors(state.context),
            applies=lambda request: request.captures,
        ),
        required("materialise_sizes", LATE, lambda state: materialise(state.graph)),
        required("hoist", LATE, _hoist),
    ]


def rule_names() -> list[str]:
    load_extensions()
    return list(dict.fromkeys(each.name for each in RULES))


def parse_options(given: Mapping[str, Any] | None) -> Options:
    """The names that options may hold depend on the extensions, so those are loaded first."""
    optional = dict.fromkeys(each.name for each in pass_list() if each.optional)
    return Options.parse(given, optional, attention_routes())


def _rules(stage: Stage | None, *, is_last_try: bool = True) -> Iterator[Pass]:
    """A stage's rules, and then the tidying up. A rule's near misses are reported from its last run alone."""
    rules = rules_of(stage)
    for rule in rules:
        run = partial(_apply, rule, reports_misses=is_last_try and rule.stage is stage)
        yield Pass(rule.name, FUSION, run, applies=partial(_has_a_use, rule))
    if rules:
        yield Pass(
            "canonicalise", FUSION, lambda state: canonicalise(state.context, share_arithmetic=True), optional=False
        )


def _of_targets(place: Place, phase: Phase) -> Iterator[Pass]:
    for kind in (CpuTarget, NpuTarget):
        for own in (each for each in kind.passes if each.place is place):
            yield Pass(own.name, phase, partial(_run_for_target, own), own.optional, partial(_is_for_target, own, kind))


def _run_for_target(own: TargetPass, state: State) -> bool | None:
    return own.run(state.context, state.request.target)


def _is_for_target(own: TargetPass, kind: type[Target], request: Request) -> bool:
    return isinstance(request.target, kind) and own.applies(request.target)


def _has_a_use(rule: Rule, request: Request) -> bool:
    return not isinstance(rule.only_for, Op) or request.target.has_lowering(rule.only_for)


def _apply(rule: Rule, state: State, *, reports_misses: bool) -> bool:
    outcome = apply_rule(rule, state.context)
    if rule.counted:
        state.report.fused.update([rule.name] * outcome.fired)
    if rule.counted and reports_misses:
        state.report.refused += [Refusal(rule.name, reason, source_line(node)) for node, reason in outcome.refused]
    return outcome.fired > 0


def _retarget(state: State) -> None:
    state.report.refused += retarget(state.module, state.request.target.refusal, state.request.options.disable_passes)


def _fold_repeats(state: State) -> bool:
    state.traces = fold_repeats(state.module, state.request.target.aten_decompositions())
    return bool(state.traces)


def _write_inputs_last(state: State) -> None:
    reinplace.write_inputs_last(state.context, state.convention.aliasing_outputs)


def _copy_addressed_values(state: State) -> bool:
    state.addressed_copies = addressed.copy_addressed_values(state.graph)
    return bool(state.addressed_copies)


def _fuse_chains(state: State) -> bool:
    def is_kept(node: Node) -> bool:
        """An extension's kernel for one of our ops stays in use."""
        route = (call := Call.of(node)) and state.request.target.choose(call)
        return node in state.addressed_copies or (isinstance(route, Lowering) and not route.is_built_in)

    def goes_alone(node: Node) -> bool:
        """With AVX-512, ATen's exact GELU makes NaN of infinity, which the formula that it has replaced does not."""
        is_exact_gelu = calls(node, torch.ops.aten.gelu.default) and operands(node)["approximate"] == "none"
        return is_exact_gelu and isinstance(state.request.target, CpuTarget)

    fused, refused = fuse_chains(state.context, is_kept, goes_alone)
    state.report.fused.update(["elementwise"] * fused)
    state.report.refused += [Refusal("elementwise", reason, source_line(node)) for node, reason in refused]
    return fused > 0


def _reinplace(state: State) -> None:
    for each in reinplace.reinplace(state.context, state.request.expected_ops):
        state.report.fall_back(each.op, each.reason)


def _hoist(state: State) -> None:
    target, request = state.request.target, state.request
    uncapturable = target.outside_graph if request.options.graph_mode == "aclgraph" else ()
    integers = scalars.computed_on_the_host(state.graph) if request.captures else []
    state.hoisted = hoist(state.graph, target.derivations, uncapturable, integers)


def _is_not_for_ge(request: Request) -> bool:
    """GE finds such savings by itself."""
    return request.options.graph_mode != "ge"
