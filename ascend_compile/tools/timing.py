"""Time contestants in turns, which gives each the same share of the machine's noise."""

import statistics
from collections.abc import Callable, Mapping, Sequence


def in_turns(contestants: Mapping[str, Callable[[], float]], rounds: int, calls: int) -> dict[str, list[float]]:
    """For each contestant and round, the mean milliseconds of a call. A contestant returns the seconds that it took."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            # This call wakes the threads, and brings the contestant's code back into the caches.
            run()
            times[name].append(1e3 * statistics.fmean(run() for _ in range(calls)))
    return times


def noise_of_ratio(first: Sequence[float], second: Sequence[float]) -> float:
    """Half the spread of the middle half of the rounds' ratios, as a share of their median."""
    low, median, high = statistics.quantiles((a / b for a, b in zip(first, second, strict=True)), n=4)
    return (high - low) / 2 / median
