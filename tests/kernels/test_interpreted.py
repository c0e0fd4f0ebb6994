import pytest
import torch
from hypothesis import given

from tests.kernels.catalogue import CASES, examples
from tests.kernels.interpreter import DTYPE, assert_agrees_with_reference, interpret
from tests.kernels.prolog_cases import prologs
from tests.kernels.quantization_cases import Rows, any_rows


@pytest.mark.parametrize("name", CASES)
def test_each_case_agrees_with_the_reference(name):
    assert_agrees_with_reference(CASES[name])


@examples(40)
@given(prologs() | any_rows())
def test_the_vector_kernels_agree_with_their_references_for_any_sizes(case):
    assert_agrees_with_reference(case)


def test_quantising_rounds_halves_to_even_and_saturates():
    case = Rows("identity", 8, "tensor", rows=1)
    x, *rest = case.operands(DTYPE)
    x[:] = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, 300, -torch.inf, torch.nan])
    rest[3].fill_(1), rest[4].zero_()
    assert interpret(case, (x, *rest))[0][0].tolist() == [[0, 2, 2, 0, -2, 127, -128, 0]]


def test_a_row_with_a_nan_gets_a_scale_of_nan_and_a_row_of_zeros_the_least_scale():
    case = Rows("silu", 3000)
    x, *rest = case.operands(DTYPE)
    x[0, 7], x[1] = torch.nan, 0
    (steps, scales, _), _ = interpret(case, (x, *rest))
    assert scales[0].isnan() and scales[1] == 1e-3 and scales[2] > 1e-3 and not steps[:2].any()
