"""How much a decode step slows down beside as many busy processes as it has threads."""

import contextlib
import statistics
import sys
import timeit
from collections.abc import Collection, Iterator
from typing import Any

import psutil
import torch

from benchmarks import decode

_STEPS = 20


@contextlib.contextmanager
def _busy_processes() -> Iterator[None]:
    processes = [psutil.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(torch.get_num_threads())]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def measure(peers: Collection[str], rounds: int) -> Iterator[dict[str, Any]]:
    for batch in (1, 8):
        steps = decode.contestants(decode.gpt_fast_steps(batch, 256), {"llama.cpp"} & set(peers))
        times: dict[tuple[str, bool], list[float]] = {}
        for is_busy in [False, True] * rounds:
            with _busy_processes() if is_busy else contextlib.nullcontext():
                for name, step in steps.items():
                    timeit.timeit(step, number=3)
                    times.setdefault((name, is_busy), []).append(1e3 * timeit.timeit(step, number=_STEPS) / _STEPS)
        for name in steps:
            alone, beside = (statistics.median(times[name, is_busy]) for is_busy in (False, True))
            yield {"case": f"{name}, batch {batch}", "alone ms": alone, "busy ms": beside, "slow-down": beside / alone}
