"""What this process has done so far."""

import os
import threading

_counts = dict.fromkeys(("compiles", "cache_hits", "captures", "replays", "host_updates"), 0)
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


def stats() -> dict[str, int]:
    """This process's counters: compiles, cache_hits, captures, replays and host_updates."""
    return dict(_counts)
