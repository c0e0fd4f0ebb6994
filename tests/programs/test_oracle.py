"""The oracle sees each sort of fault, allows for rounding, and prints a failure as a script that repeats it."""

import dataclasses
import functools
import itertools

import pytest
import torch

from tests.programs import oracle, weights
from tests.programs.draws import for_each_program
from tests.programs.program import Input

CALL = {name: Input(name, torch.float32, (16, 16), (16, 1)) for name in ("x", "y")}


def aspects(function, stand_in, call=CALL, **settings):
    """How the oracle finds that `stand_in`, given as the compiled function, differs from `function`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda _: stand_in)
        return {each.aspect for each in oracle.differences(function, [[call, call]], **settings)}


def added(model, x, y):
    return [x + y, x.clone()]


def into_one_buffer():
    buffer = torch.empty(16, 16)
    return lambda model, x, y: [buffer.copy_(x + y), x.clone()]


@pytest.mark.parametrize(
    ("stand_in", "aspect"),
    [
        (lambda model, x, y: [(x + y) * (1 + 1e-5), x.clone()], "values"),
        (lambda model, x, y: [x + y, x.nextafter(y)], "values"),
        (lambda model, x, y: [(x + y).fill_diagonal_(torch.nan), x.clone()], "values"),
        (lambda model, x, y: [y.add_(x).clone(), x.clone()], "values"),
        (into_one_buffer(), "values"),
        (lambda model, x, y: [(x + y).double(), x.clone()], "dtype"),
        (lambda model, x, y: [(x + y).mT.contiguous().mT, x.clone()], "strides"),
        (lambda model, x, y: [x + y, x], "aliasing"),
        (lambda model, x, y: [*torch.stack((x + y, x))], "aliasing"),
        (lambda model, x, y: [x + y[:3]], "exception"),
    ],
    ids=[
        "a small error",
        "one bit of a copy",
        "a NaN",
        "a written input",
        "an overwritten result",
        "a dtype",
        "strides",
        "an input returned",
        "results in one storage",
        "an exception",
    ],
)
def test_a_planted_fault_is_found(stand_in, aspect):
    assert aspects(added, stand_in) == {aspect}


def with_inputs(dtype, **fills):
    return {name: dataclasses.replace(each, dtype=dtype, fill=fills.get(name, "normal")) for name, each in CALL.items()}


@pytest.mark.parametrize(
    ("function", "stand_in", "call"),
    [
        (
            lambda model, x, y: [x[:, 1:].std(-1)],
            lambda model, x, y: [(x[:, 1:] - x[:, 1:].mean(-1, keepdim=True)).norm(dim=-1) / 14**0.5],
            with_inputs(torch.float32, x="flat rows"),
        ),
        (
            lambda model, x, y: [x - 0.9],
            lambda model, x, y: [(x.float() - 0.9).bfloat16()],
            with_inputs(torch.bfloat16),
        ),
        (
            lambda model, x, y: [(x + y).softmax(-1)],
            lambda model, x, y: [(x.float() + y).softmax(-1).half()],
            with_inputs(torch.float16, y="masked rows"),
        ),
    ],
    ids=["a flat row's deviation", "a number that is not rounded", "a mask that does not absorb"],
)
def test_what_is_exact_in_eager_must_stay_so(function, stand_in, call):
    assert aspects(function, stand_in, call) == {"values"}


def test_a_lost_error_is_found():
    def refused(model, x, y):
        return [x @ y.half()]

    assert aspects(refused, lambda model, x, y: [x @ y]) == {"no exception"}
    assert aspects(refused, refused) == set()


@pytest.mark.parametrize("change", weights.CHANGES)
def test_a_stale_weight_is_found_after_each_way_to_change_it(change):
    def scaled(model, x):
        return [x * model.y]

    copy_of = functools.cache(lambda model: model.y.clone())
    call = {**CALL, "y": dataclasses.replace(CALL["y"], role="parameter")}
    assert aspects(scaled, scaled, call, change=change) == set()
    assert aspects(scaled, lambda model, x: [x * copy_of(model)], call, change=change) == {"values"}


def test_a_skipped_cast_is_found():
    assert aspects(lambda model, x, y: [x.half().float()], lambda model, x, y: [x.clone()]) == {"values"}


@pytest.mark.parametrize("finish", [lambda x: x, lambda x: (x * 20).round().int(), lambda x: x > 1, lambda x: 1 / x])
def test_fewer_roundings_are_no_fault_even_at_a_step_or_a_pole(finish):
    def stepwise(model, x, y):
        return [finish(x * y - y * y)]

    def fused(model, x, y):
        return [finish((x.float() * y - y.float() * y).to(x.dtype))]

    call = {name: dataclasses.replace(each, dtype=torch.bfloat16) for name, each in CALL.items()}
    assert aspects(stepwise, fused, call) == set()


@pytest.mark.parametrize(("hidden_from", "found"), [(slice(None), set()), (slice(1, None), {"values"})])
def test_a_nan_may_be_lost_only_in_a_key_hidden_from_every_query(hidden_from, found):
    def attend(model, x, y, poison=torch.nan):
        mask = torch.zeros(16, 16)
        mask[hidden_from, 0] = -torch.inf
        key = y.index_fill(0, torch.tensor(0), poison)[None]
        return [(x @ key.mT + mask).softmax(-1) @ key]

    assert aspects(attend, lambda model, x, y: attend(model, x, y, poison=0)) == found


@pytest.mark.parametrize(("hidden_from", "found"), [(slice(None), set()), (slice(1, None), {"values"})])
def test_a_query_of_nan_does_not_change_which_values_are_hidden(hidden_from, found):
    def attend(model, x, y, poison=torch.nan):
        mask, first = torch.zeros(16, 16), torch.tensor(0)
        mask[hidden_from, 0] = -torch.inf
        scores = x.index_fill(0, first, torch.nan) @ y[None].mT
        return [(scores + mask).softmax(-1) @ y.index_fill(0, first, poison)]

    assert aspects(attend, lambda model, x, y: attend(model, x, y, poison=0)) == found


def test_a_failure_shrinks_and_prints_as_a_script_that_repeats_it(monkeypatch):
    scripts, checked = [], []

    def has_no_clone(program):
        if ".clone()" in program.source:
            scripts.append(program.script())
            raise AssertionError("there is a clone")

    with pytest.raises(AssertionError, match="there is a clone") as failure:
        for_each_program(has_no_clone, itertools.count())
    printed = "\n".join(failure.value.__notes__)
    assert all(line in printed for line in scripts[-1].splitlines())
    assert len(scripts[-1]) < len(scripts[0])
    monkeypatch.setattr(oracle, "check", lambda function, runs, **_: checked.append(function.__name__))
    exec(scripts[-1], {})
    assert checked == ["program"]
