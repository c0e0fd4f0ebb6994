"""ACL graphs: capture on torch_npu's NPUGraph, for the replayer that both targets share."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile.diagnostics.counters import count
from ascend_compile.errors import CaptureError
from ascend_compile.options import EMULATED_CHIP_VARIABLE
from ascend_compile.runtime.device import Capture

_OUT_OF_STREAMS = ("207008", "alloc sq cq fail", "stream resources are insufficient")
_FORBIDDEN_SETTINGS = {"ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2"}


def card_name() -> str | None:
    """None where torch_npu is not loaded, or finds no card."""
    npu = getattr(torch, "npu", None)
    return str(npu.get_device_name()) if npu is not None and npu.is_available() else None


def is_emulated() -> bool:
    return EMULATED_CHIP_VARIABLE in os.environ


class _AclGraph:
    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def replay(self) -> None:
        self._graph.replay()
        count("replays")

    def copying(self, outputs: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        def replay_and_copy() -> Sequence[Tensor]:
            self.replay()
            return [each.clone() for each in outputs]

        return replay_and_copy


class _StreamOrderedLock:
    """The host runs ahead of the device, so the pool's next user must also wait for the last one's stream."""

    def __init__(self, npu: Any) -> None:
        self._npu, self._lock, self._stream = npu, threading.Lock(), None

    def acquire(self, blocking: bool) -> bool:
        if not self._lock.acquire(blocking):
            return False
        stream = self._npu.current_stream()
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream
        return True

    def release(self) -> None:
        self._lock.release()


class NpuDevice:
    """One card's graphs. What an operator allocates while it is captured, its workspace too, is the pool's."""

    def __init__(self, npu: Any) -> None:
        self._npu, self.pool_lock = npu, _StreamOrderedLock(npu)
        self._graphs: weakref.WeakSet[_AclGraph] = weakref.WeakSet()
        self._pool = self._side_stream = None

    def is_capturing(self) -> bool:
        return bool(self._npu.is_current_stream_capturing())

    def capture(self, step: Callable[[], Sequence[Any]], borrowed: Sequence[Tensor]) -> Capture:
        for name, value in _FORBIDDEN_SETTINGS.items():
            if os.environ.get(name) == value:
                return Capture(step(), failure=f"torch_npu cannot capture with {name}={value}")
        npu, current = self._npu, self._npu.current_stream()
        side = self._side_stream = self._side_stream or npu.Stream()
        # A capture runs nothing. The warm-up, which loads the kernels, is this call's one real run.
        side.wait_stream(current)
        with npu.stream(side):
            results = step()
        current.wait_stream(side)
        for result in results:
            if isinstance(result, Tensor):
                result.record_stream(current)
        # A pool ends with its last graph.
        self._pool = self._pool if self._graphs else npu.graph_pool_handle()
        graph = npu.NPUGraph()
        try:
            # When a capture fails, torch_npu leaves its stream current. The outer block restores the caller's.
            with npu.stream(side), npu.graph(graph, pool=self._pool, stream=side, capture_error_mode="thread_local"):
                outputs = step()
        except RuntimeError as error:
            graph.reset()
            self._raise_if_exhausted(error)
            return Capture(results, failure=str(error).strip().splitlines()[0])
        self._graphs.add(captured := _AclGraph(graph))
        count("captures")
        return Capture(results, captured, outputs)

    def _raise_if_exhausted(self, error: RuntimeError) -> None:
        text = str(error).lower()
        streams = any(marker in text for marker in _OUT_OF_STREAMS)
        if streams or isinstance(error, torch.OutOfMemoryError) or "out of memory" in text:
            raise CaptureError(
                f"The NPU ran out of {'streams' if streams else 'memory'} while capturing, with {len(self._graphs)} "
                "graphs held. The call itself has run, and those graphs still work. Use fewer or smaller shapes, "
                'or the option graph_mode="eager".'
            ) from error
