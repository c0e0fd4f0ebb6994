"""Every kernel of ours, run as the vendor compiled it, against the references and bounds of the interpreter's tests."""

import pytest
import torch
from hypothesis import given

from ascend_compile import ops
from tests.kernels import card_cases
from tests.kernels.attention_cases import HUGE_CACHE, latent_steps, steps
from tests.kernels.catalogue import CASES, KERNELS, SLOW_CASES, examples
from tests.kernels.decode_cases import decode_steps
from tests.kernels.prolog_cases import Prolog, prologs
from tests.kernels.quantization_cases import Rows, any_rows
from tests.kernels.simulated import (
    assert_agrees_with_reference,
    functions_of,
    simulate,
    triton_functions,
    triton_modules,
)
from tests.kernels.simulator.cores import HUGE
from tests.kernels.toolchain import A3

ALL_CASES = {
    **CASES,
    **{f"slow-{name}": case for name, case in SLOW_CASES.items()},
    **{f"whole_card-{name}": case for name, case in card_cases.CASES.items()},
    **{f"elementwise-{name}": case for name, case in card_cases.STRIDED.items()},
}
# Compiling takes most of the time, so CI runs every third case of each kernel and the sweep runs the rest.
IN_CI = {
    *(f"{kernel}-{name}" for kernel, cases in KERNELS.items() for name in list(cases)[::3]),
    *(f"elementwise-{name}" for name in card_cases.STRIDED),
    "whole_card-decode",
    "whole_card-prolog",
}


def left_out_of(cases):
    covered = set().union(*map(functions_of, cases))
    modules = {each.__name__ for each in triton_modules()} - {each.fn.__module__ for each in covered}
    return modules | {each.fn.__name__ for each in triton_functions() - covered}


def test_every_triton_function_has_a_case():
    assert left_out_of(ALL_CASES[name] for name in IN_CI) == set(), "add a case to catalogue.py, and to IN_CI"


def test_a_kernel_with_no_case_is_named():
    others = [case for name, case in CASES.items() if not name.startswith(("norm", "elementwise"))]
    assert left_out_of(others) == {"add_rms_norm_rows", "ascend_compile.targets.npu.kernels.elementwise"}


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.sweep) for name in ALL_CASES]
)
def test_each_case_agrees_with_the_reference(name):
    assert_agrees_with_reference(ALL_CASES[name])


def test_a_norm_of_interleaved_pairs_that_do_not_fill_their_tile():
    pairs = {"head_size": 96, "rotary_dim": 96, "rope_style": ops.INTERLEAVED}
    assert_agrees_with_reference(Prolog(heads=4, kv_heads=2, normed=True, **pairs))


def test_quantising_keeps_its_ties_its_limits_and_a_nan_s_scale():
    static, dynamic = Rows("identity", 6, "tensor", rows=1), Rows("identity", 6, rows=1)
    x, *rest = static.operands(torch.bfloat16)
    x[:], rest[3][:], rest[4][:] = torch.tensor([0.5, 1.5, -2.5, 300, -torch.inf, torch.nan]), 1, 0
    assert simulate(static, (x, *rest))[0].tolist() == [[0, 2, -2, 127, -128, 0]]
    assert simulate(dynamic, (x, *dynamic.operands(torch.bfloat16)[1:]))[1].isnan().all()


@pytest.mark.sweep
@pytest.mark.parametrize("name", ALL_CASES)
def test_each_case_agrees_in_float16_on_an_a3_whose_memory_holds_huge_numbers(name):
    assert_agrees_with_reference(ALL_CASES[name], torch.float16, A3, HUGE)


@pytest.mark.sweep
def test_a_cache_of_more_than_2_to_the_31_elements():
    assert_agrees_with_reference(HUGE_CACHE)


@pytest.mark.sweep
@pytest.mark.parametrize("cases", [steps, latent_steps, decode_steps, prologs, any_rows, card_cases.chains])
def test_any_sizes_agree_with_the_reference(cases):
    examples(25)(given(cases())(lambda case: assert_agrees_with_reference(case)))()
