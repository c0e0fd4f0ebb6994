"""Keep the flash-attention schedule of each captured graph up to date. A replay cannot make it itself."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile.errors import CaptureError
from ascend_compile.integrations.vllm.ascend import metadata
from ascend_compile.targets.npu.lowerings import flash


@dataclass(frozen=True)
class _Schedule:
    args: Sequence[Any]
    buffer: Tensor


class Schedules:
    """A graph is told from the others by the buffer that holds its lengths and by its number of tokens."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, _Schedule] = {}
        self._captured: dict[tuple[int, int], dict[Hashable, _Schedule]] = {}

    def of_this_call(self, args: Sequence[Any]) -> Tensor:
        lengths, _, _, tokens, *settings = args
        graph, kind = (lengths.data_ptr(), tokens), (len(lengths), *settings)
        if not torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
            step = metadata.of_this_step()
            schedule = _make(args, step.real_requests if step else -1)
            self._latest[graph, kind] = _Schedule(args, schedule)
            return schedule
        captured = self._captured.setdefault(graph, {})
        if kind not in captured:
            if (graph, kind) not in self._latest:
                raise CaptureError("A step with flash attention is captured without a warm-up that made its schedule.")
            captured[kind] = self._latest.pop((graph, kind))
        return captured[kind].buffer

    def refresh(self, step: metadata.DeviceMetadata) -> None:
        for schedule in self._captured.get((step.lengths.data_ptr(), step.padded_tokens), {}).values():
            schedule.buffer.copy_(_make(schedule.args, step.real_requests))


def _make(args: Sequence[Any], requests: int) -> Tensor:
    lengths, query_starts, _, *rest = args
    schedule: Tensor = flash.schedule(lengths, query_starts, min(requests, len(lengths)), *rest)
    return schedule
