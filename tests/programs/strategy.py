"""Whole programs: statements, perhaps around a rule's formula, with the calls to make."""

import dataclasses

from hypothesis import assume
from hypothesis import strategies as st

from tests.programs import memory, weights
from tests.programs.defined import is_defined
from tests.programs.formulas import FORMULAS
from tests.programs.inputs import draw_runs
from tests.programs.near_misses import Draft
from tests.programs.program import Input, Program, distinct_calls
from tests.programs.statements import STATEMENTS, new_input
from tests.programs.writer import Writer, names_in

_ALL_FORMULAS = [formula for formulas in FORMULAS.values() for formula in formulas]


def _write_statements(writer, *chances):
    """Each statement starts with the choice to have it, so that shrinking can drop it whole."""
    for percent in chances:
        if writer.is_refused or not writer.chance(percent):
            return
        if not writer.variables or writer.chance(10):
            new_input(writer)
        writer.pick(*STATEMENTS)(writer)


def _write_formula(writer, formulas):
    formula = writer.pick(*formulas)
    # Eager rejects many near misses, such as a matmul of two dtypes.
    for _ in range(3):
        variables, draft = list(writer.variables), Draft(writer)
        if draft.finish(*formula(draft)):
            break
        writer.variables = variables
    used = set(names_in("\n".join(writer.lines)))
    writer.variables = [name for name in writer.variables if used.issuperset(names_in(name))]


def _draw_results(writer):
    """Whatever would be dead code otherwise, and some more. To return everything would leave nothing to clean up."""
    read = {name for line in writer.lines for name in names_in(line)[1:]}
    unread = [name for name in writer.variables if name.startswith("v") and name not in read]
    more = [writer.variable() for _ in range(writer.pick(0, 0, 0, 1, 2))] if writer.variables else []
    return (*dict.fromkeys(unread + writer.returned), *more)


def _runs_in_eager(program):
    function = program.function()
    calls = distinct_calls(program.runs)
    return all(is_defined(function, **memory.arguments(call, memory.random_storages(call, seed=0))) for call in calls)


@st.composite
def programs(draw, rule=None, *, alone=False):
    """Programs that eager runs, or refuses for their dtypes.

    Given a rule's name, each holds that rule's formula or a near miss of it. If `alone`, it holds no more.
    """
    writer = Writer(draw)
    if alone:
        _write_formula(writer, FORMULAS[rule])
    elif rule or writer.chance(55):
        _write_statements(writer, 35, 40)
        _write_formula(writer, FORMULAS[rule] if rule else _ALL_FORMULAS)
        if not writer.is_refused and writer.chance(5):
            _write_formula(writer, _ALL_FORMULAS)
        _write_statements(writer, 40, 40)
    else:
        _write_statements(writer, 99, 90, 75, 60, 50, 40)
    assume(writer.lines)
    results = _draw_results(writer)
    used = set(names_in("\n".join([*writer.lines, *results])))
    calls = [{name: given for name, given in call.items() if name in used} for call in writer.calls]
    parameters = tuple(
        name for name, given in calls[0].items() if not isinstance(given, Input) or given.role == "argument"
    )
    has_weights = len(parameters) < len(calls[0])
    program = Program(
        parameters,
        tuple(writer.lines),
        results,
        runs=((calls[0],),),
        dynamic=writer.dynamic,
        near_misses=writer.near_misses,
        change=writer.pick(*weights.CHANGES) if has_weights and not writer.is_refused else None,
        is_refused=writer.is_refused,
    )
    if program.is_refused:
        return program
    # Inputs that overlap can make a write undefined, so there are several tries.
    for _ in range(3):
        program = dataclasses.replace(program, runs=draw_runs(writer, calls))
        if defined := _runs_in_eager(program):
            break
    assume(defined)
    return program
