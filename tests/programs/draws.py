"""Run a test on a seeded draw of programs."""

import hypothesis
from hypothesis import HealthCheck, Phase

from tests.programs.strategy import programs

# From its tenth example on, Hypothesis spends five examples in six on changing one choice of an earlier one, which
# seldom changes a program. So programs are drawn in batches that end before then.
BATCH = 9


def for_each_program(test, batches, *, rule=None, shrink=True):
    for_each(programs(rule), test, batches, shrink=shrink)


def for_each(strategy, test, batches, *, shrink=True):
    """Call `test` on BATCH programs for each seed in `batches`. A failure is shrunk, and printed as a script."""
    settings = hypothesis.settings(
        max_examples=BATCH,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.large_base_example, HealthCheck.filter_too_much],
    )
    for seed in batches:

        @hypothesis.seed(seed)
        @settings
        @hypothesis.given(strategy)
        def batch(program):
            test(program)

        batch()
