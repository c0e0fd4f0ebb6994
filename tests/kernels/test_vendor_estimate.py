import pytest

from tests.kernels.attention_estimate import STEPS, estimate_step


@pytest.mark.parametrize("name", STEPS)
def test_attention_is_estimated_within_twice_the_time_of_its_reads(name):
    result = estimate_step(STEPS[name])
    assert len(result.launch_us) == 2 and min(result.launch_us) > 0
    # A model that missed some of the steps would give a flattering time.
    assert 1 <= result.modelled_bytes / result.cache_bytes < 1.05
    assert 1 < result.ratio <= 2
