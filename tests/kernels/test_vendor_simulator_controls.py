"""Broken kernels, each of which the simulator must refuse for its own reason."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.attention_cases import Step
from tests.kernels.launches import Launch, record_launches
from tests.kernels.norm_cases import Norm
from tests.kernels.simulated import assert_agrees_with_reference, triton_functions
from tests.kernels.simulator.cores import Kernel
from tests.kernels.simulator.errors import BoundsError, DeadlockError, FlagError, RaceError, UnsupportedError
from tests.kernels.toolchain import last_ir

# One core runs several tasks of many tiles, so that every buffer is reused.
ATTENTION = Step(((1, 700), (1, 5)), cores=1, longest_query=1)
NORM = Norm(100)


def replacing(pattern, replacement, count=0):
    def edit(text):
        edited, found = re.subn(pattern, replacement, text, count=count)
        assert found, f"the IR has no {pattern}"
        return edited

    return edit


def without(line, count=0):
    return replacing(rf".*{line}.*", "", count)


def flags(source, target, operation="(set|wait)_flag"):
    return rf"{operation}.*set_pipe = #hivm.pipe<PIPE_{source}>.*wait_pipe = #hivm.pipe<PIPE_{target}>"


def test_the_cases_pass_unbroken():
    assert_agrees_with_reference(ATTENTION)
    assert_agrees_with_reference(NORM)


@pytest.mark.parametrize(
    ("case", "pipes"),
    [
        *((ATTENTION, each) for each in ("MTE2 V", "V MTE2", "V MTE3", "MTE3 V", "M FIX", "FIX M")),
        *((NORM, each) for each in ("V S", "S V")),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_dropping_the_waits_between_two_pipes_gives_a_race(case, pipes):
    # Their flags go too, or a flag that is left set would give the fault away.
    with pytest.raises(RaceError):
        assert_agrees_with_reference(case, edit=without(flags(*pipes.split())))


@pytest.mark.parametrize("pipe", ["FIX", "MTE3"])
def test_dropping_the_waits_between_cube_and_vector_cores_gives_a_race(pipe):
    with pytest.raises(RaceError, match="workspace"):
        assert_agrees_with_reference(ATTENTION, edit=without(f"sync_block_.*tpipe = #hivm.pipe<PIPE_{pipe}>"))


def test_dropping_the_vector_unit_s_barriers_gives_a_race():
    with pytest.raises(RaceError, match=r"V of .* while V of"):
        assert_agrees_with_reference(NORM, edit=without("pipe_barrier.*PIPE_V"))


@pytest.mark.parametrize("case", [NORM, pytest.param(ATTENTION, marks=pytest.mark.sweep)], ids=["norm", "attention"])
def test_any_one_wait_that_is_dropped_fails(case):
    (launch,) = record_launches(case.launch, case.operands(torch.bfloat16))[1]
    lines = last_ir(launch).splitlines()
    waits = [index for index, line in enumerate(lines) if re.search("wait_flag|sync_block_wait", line)]

    def run_with(index, *instead):
        Kernel("\n".join([*lines[:index], *instead, *lines[index + 1 :]])).launch(
            launch.programs, launch.runtime_arguments
        )

    failures = 0
    for index in waits:
        try:
            run_with(index)
        except (RaceError, FlagError):
            failures += 1
        else:
            # Then the wait is in a branch that the case does not take, where a second one does no harm either.
            run_with(index, lines[index], lines[index])
    assert failures > len(waits) / 2


@pytest.mark.parametrize("line", [flags("MTE2", "V", "set_flag"), "sync_block_set.*PIPE_FIX"], ids=["pipes", "cores"])
def test_a_flag_that_is_never_set_gives_a_deadlock(line):
    with pytest.raises(DeadlockError):
        assert_agrees_with_reference(ATTENTION, edit=without(line))


def test_masking_scores_by_addition_gives_nan(monkeypatch):
    for function in triton_functions():
        added = re.sub(r"tl\.where\((.+?), (.+), MASKED\)", r"(\2 + tl.where(\1, 0.0, MASKED))", function.src)
        monkeypatch.setattr(function, "src", added)
    short = Step(((1, 5),), cores=1, longest_query=1)
    # The kernel is right if the last one left zeros in the cube unit, so only the poison shows the fault.
    assert_agrees_with_reference(short, poison=0)
    with pytest.raises(AssertionError, match="Greatest absolute difference: nan"):
        assert_agrees_with_reference(short)


def test_a_tile_whose_tail_is_not_zeroed_gives_nan():
    with pytest.raises(AssertionError, match="Greatest absolute difference: nan"):
        assert_agrees_with_reference(NORM, edit=without("callee = @broadcast_scalar_bfloat16"))


@triton.jit
def _copy(source, out, source_step, out_step):
    column = tl.arange(0, 64)
    values = tl.load(source + tl.program_id(0) * source_step + column)
    tl.store(out + tl.program_id(0) * out_step + column, values)


def copy(source, out, source_step=64, out_step=64, edit=str):
    launch = Launch(_copy, 2, {"source": source, "out": out, "source_step": source_step, "out_step": out_step})
    Kernel(edit(last_ir(launch))).launch(launch.programs, launch.runtime_arguments)
    return out


def test_cores_may_write_side_by_side_or_the_same_values():
    x = torch.randn(128)
    assert torch.equal(copy(x, torch.empty(128)), x)
    assert torch.equal(copy(x, torch.empty(64), source_step=0, out_step=0), x[:64])


@pytest.mark.parametrize("out_step", [0, 63])
def test_cores_that_write_one_element_race(out_step):
    with pytest.raises(RaceError, match=r"block 1 writes .* `out` .* block 0"):
        copy(torch.randn(128), torch.empty(128), out_step=out_step)


def test_a_core_that_reads_what_another_writes_races():
    x = torch.randn(192)
    with pytest.raises(RaceError, match=r"block 1 reads .* block 0"):
        copy(x, x[64:])


def test_one_element_past_a_tensor_is_out_of_bounds():
    with pytest.raises(BoundsError, match="`source`"):
        copy(torch.randn(128)[:127], torch.empty(128))
    with pytest.raises(BoundsError, match="`out`"):
        copy(torch.randn(128), torch.empty(128)[:127])


def test_a_buffer_past_the_end_of_ub_is_out_of_bounds():
    moved = replacing("value = 0 : i64", f"value = {192 * 1024 - 32} : i64")
    with pytest.raises(BoundsError, match="of ub"):
        copy(torch.randn(128), torch.empty(128), edit=moved)


@pytest.mark.parametrize(("known", "unknown"), [("arith.muli", "arith.unheard_of"), ("vadd_1d", "vunheard_of_1d")])
def test_an_unknown_operation_or_routine_is_named(known, unknown):
    with pytest.raises(UnsupportedError, match=unknown):
        assert_agrees_with_reference(NORM, edit=replacing(known, unknown))
