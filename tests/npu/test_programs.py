"""Generated programs that mix the host and the card behave as they do in eager."""

import pytest

from tests.programs.devices import check_on_card, placed_programs
from tests.programs.draws import for_each


@pytest.mark.parametrize(
    "batches", [range(2), pytest.param(range(2, 40), marks=pytest.mark.sweep)], ids=["few", "many"]
)
def test_programs_on_two_devices_match_eager(batches):
    for_each(placed_programs(), check_on_card, batches)
