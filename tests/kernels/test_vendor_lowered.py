"""The kernels' values after triton-ascend's pointer and mask analysis."""

import pytest
import torch

from tests.kernels.attention_cases import HUGE_CACHE
from tests.kernels.catalogue import CASES
from tests.kernels.launches import record_launches
from tests.kernels.lowered import run_lowered

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", [*CASES.values(), HUGE_CACHE], ids=[*CASES, "attention-huge_cache"])
def test_the_lowered_kernels_agree_with_the_reference(case, dtype):
    operands = case.operands(dtype)
    result, launches = record_launches(case.launch, operands)
    for launch in launches:
        run_lowered(launch)
    case.check(operands, result)
