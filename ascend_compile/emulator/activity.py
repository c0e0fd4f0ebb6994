"""What the card of this process has been asked to do."""

import contextlib
import functools
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TextIO, get_args

RECORD_VARIABLE = "ASCEND_COMPILE_EMULATOR_RECORD"
SHAPES_ONLY_VARIABLE = "ASCEND_COMPILE_EMULATOR_SHAPES_ONLY"

Kind = Literal["launch", "capture", "replay", "replayed_launch", "host_update"]


class Traffic(NamedTuple):
    bytes_moved: int = 0
    bytes_per_position: int = 0
    """What attention also reads for each cached position, of which only the card knows the number."""


class Event(NamedTuple):
    kind: Kind
    name: str
    """The operator or Triton kernel, if the event has one."""
    traffic: Traffic | None = None
    """Of a launch on a card that keeps shapes only."""


_counts: Counter[str] = Counter()
_recordings: dict[int, list[Event]] = {}


def counts() -> dict[str, int]:
    """How many events of each kind this process has had."""
    return {kind: _counts[kind] for kind in get_args(Kind)}


@contextlib.contextmanager
def recording() -> Iterator[list[Event]]:
    """Gives a list that receives this process's events, in order, until the block ends."""
    events: list[Event] = []
    _recordings[id(events)] = events
    try:
        yield events
    finally:
        del _recordings[id(events)]


def note(kind: Kind, name: str = "", traffic: Traffic | None = None) -> None:
    _counts[kind] += 1
    for events in _recordings.values():
        events.append(Event(kind, name, traffic))
    if file := _record_file():
        file.write(json.dumps({"pid": os.getpid(), "kind": kind, "name": name}) + "\n")


@functools.cache
def _record_file() -> TextIO | None:
    """All processes append to one file, a whole line at a time."""
    path = os.environ.get(RECORD_VARIABLE)
    return Path(path).open("a", buffering=1, encoding="utf-8") if path else None
