"""Generated kernels of strided operands, in stock Triton's interpreter."""

import pytest

from tests.kernels.card_cases import STRIDED
from tests.kernels.interpreter import assert_agrees_with_reference


@pytest.mark.parametrize("name", STRIDED)
def test_each_case_agrees_with_the_reference(name):
    assert_agrees_with_reference(STRIDED[name])
