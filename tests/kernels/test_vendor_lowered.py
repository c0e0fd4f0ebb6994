"""The kernels' values after triton-ascend's pointer and mask analysis."""

import pytest
import torch
from hypothesis import given

from tests.kernels.attention_cases import HUGE_CACHE, steps
from tests.kernels.catalogue import CASES, examples
from tests.kernels.launches import record_launches
from tests.kernels.lowered import run_lowered

pytestmark = pytest.mark.sweep


def assert_agrees_with_reference(case, dtype):
    operands = case.operands(dtype)
    result, launches = record_launches(case.launch, operands)
    for launch in launches:
        run_lowered(launch)
    case.check(operands, result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", [*CASES.values(), HUGE_CACHE], ids=[*CASES, "attention-huge_cache"])
def test_the_lowered_kernels_agree_with_the_reference(case, dtype):
    assert_agrees_with_reference(case, dtype)


@examples(25)
@given(steps())
def test_lowered_attention_agrees_with_the_reference_for_any_step(step):
    assert_agrees_with_reference(step, torch.bfloat16)
