"""Keep the flash-attention schedules of graphs that a caller captures up to date. A replay cannot make them itself."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_compile.errors import CaptureError
from ascend_compile.targets.npu.lowerings import flash


@dataclass(frozen=True)
class _Schedule:
    args: Sequence[Any]
    buffer: Tensor


class Schedules:
    def __init__(self) -> None:
        self.real_requests = -1
        """Those of the current step that precede the padding. The caller sets it."""
        self._warmed_up: dict[Hashable, _Schedule] = {}
        self._being_captured: dict[Hashable, _Schedule] = {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._warmed_up)

    def of_this_call(self, args: Sequence[Any]) -> Tensor:
        lengths, _, _, *settings = args
        kind = (lengths.data_ptr(), len(lengths), *settings)
        if not torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
            self._warmed_up[kind] = _Schedule(args, self._make(args))
        elif kind not in self._warmed_up:
            raise CaptureError("A step with flash attention is captured without a warm-up that made its schedule.")
        else:
            self._being_captured[kind] = self._warmed_up[kind]
        return self._warmed_up[kind].buffer

    def of_the_last_capture(self) -> Callable[[], None]:
        """Gives what must be called before each replay of that graph."""
        captured, self._being_captured = self._being_captured, {}
        return partial(self._refresh, captured.values())

    def _refresh(self, schedules: Iterable[_Schedule]) -> None:
        for each in schedules:
            each.buffer.copy_(self._make(each.args))

    def _make(self, args: Sequence[Any]) -> Tensor:
        lengths, query_starts, _, *rest = args
        schedule: Tensor = flash.schedule(lengths, query_starts, min(self.real_requests, len(lengths)), *rest)
        return schedule
