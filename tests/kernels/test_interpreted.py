import pytest

from tests.kernels.catalogue import CASES
from tests.kernels.interpreter import assert_agrees_with_reference


@pytest.mark.parametrize("name", CASES)
def test_each_case_agrees_with_the_reference(name):
    assert_agrees_with_reference(CASES[name])
