"""Every kernel of ours, run as the vendor compiled it, against the references and bounds of the interpreter's tests."""

import pytest
import torch
from hypothesis import given

from tests.kernels import card_cases
from tests.kernels.attention_cases import HUGE_CACHE, latent_steps, steps
from tests.kernels.catalogue import CASES, SLOW_CASES, examples
from tests.kernels.decode_cases import decode_steps
from tests.kernels.prolog_cases import prologs
from tests.kernels.quantization_cases import any_rows
from tests.kernels.simulated import assert_agrees_with_reference, functions_of, triton_functions, triton_modules
from tests.kernels.simulator.cores import HUGE
from tests.kernels.toolchain import A3

ALL_CASES = CASES | {f"whole_card-{name}": case for name, case in card_cases.CASES.items()}


def left_out_of(cases):
    covered = set().union(*map(functions_of, cases))
    modules = {each.__name__ for each in triton_modules()} - {each.fn.__module__ for each in covered}
    return modules | {each.fn.__name__ for each in triton_functions() - covered}


def test_every_triton_function_has_a_case():
    assert left_out_of(CASES.values()) == set(), "add a case to catalogue.py"


def test_a_kernel_with_no_case_is_named():
    others = [case for name, case in CASES.items() if not name.startswith(("norm", "elementwise"))]
    assert left_out_of(others) == {"add_rms_norm_rows", "ascend_compile.targets.npu.kernels.elementwise"}


@pytest.mark.parametrize("name", ALL_CASES)
def test_each_case_agrees_with_the_reference(name):
    assert_agrees_with_reference(ALL_CASES[name])


@pytest.mark.sweep
@pytest.mark.parametrize("name", ALL_CASES)
def test_each_case_agrees_in_float16_on_an_a3_whose_memory_holds_huge_numbers(name):
    assert_agrees_with_reference(ALL_CASES[name], torch.float16, A3, HUGE)


@pytest.mark.sweep
@pytest.mark.parametrize("name", SLOW_CASES)
def test_each_slow_case_agrees_with_the_reference(name):
    assert_agrees_with_reference(SLOW_CASES[name])


@pytest.mark.sweep
def test_a_cache_of_more_than_2_to_the_31_elements():
    assert_agrees_with_reference(HUGE_CACHE)


@pytest.mark.sweep
@pytest.mark.parametrize("cases", [steps, latent_steps, decode_steps, prologs, any_rows, card_cases.chains])
def test_any_sizes_agree_with_the_reference(cases):
    examples(25)(given(cases())(lambda case: assert_agrees_with_reference(case)))()
