"""Generated programs behave as they do in eager."""

from collections import Counter

import pytest
from hypothesis import assume

from tests.programs.draws import BATCH, for_each_program
from tests.programs.oracle import check

CI_BATCHES = 18
SHARDS, SHARD_BATCHES = 20, 28


def assert_programs_match_eager(batches):
    tally, sources = Counter(), set()

    def matches_eager(program):
        counts = check(program.function(), program.runs, program.dynamic, program.change)
        tally["torch's own faults"] += counts is None
        assume(counts is not None)
        tally.update(
            passed=1, ran=not program.is_refused, replayed=counts["replays"] > 0, loaded=counts["cache_hits"] > 0
        )
        sources.add(program.source)

    for_each_program(matches_eager, batches)
    total = BATCH * len(batches)
    assert tally["passed"] == total and len(sources) > 0.95 * total, tally
    assert tally["torch's own faults"] < 0.06 * total, tally
    # A graph is not cached if it returns a view of an input, nor captured if a shape depends on data.
    assert tally["replayed"] > 0.8 * tally["ran"] and tally["loaded"] > 0.4 * tally["ran"], tally
    assert tally["ran"] > 0.85 * total, tally


@pytest.mark.slow
def test_a_seeded_draw_of_programs_matches_eager():
    assert_programs_match_eager(range(CI_BATCHES))


@pytest.mark.sweep
@pytest.mark.parametrize("shard", range(SHARDS))
def test_five_thousand_programs_match_eager(shard):
    first = CI_BATCHES + shard * SHARD_BATCHES
    assert_programs_match_eager(range(first, first + SHARD_BATCHES))
