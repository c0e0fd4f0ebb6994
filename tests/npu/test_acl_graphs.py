"""The ACL graph runtime, driven through a recording stand-in that has the real classes' signatures."""

import contextlib
import gc
import inspect
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend_compile.errors import CaptureError
from ascend_compile.targets import npu as npu_target
from ascend_compile.targets.npu.device import NpuDevice
from tests.npu.support import Compiled
from tests.paged_llama import PagedLlama
from tests.support import counting


def like(real):
    """Calls must also bind to the real function's signature."""

    def decorate(function):
        def checked(*args, **kwargs):
            inspect.signature(real).bind(*args, **kwargs)
            return function(*args, **kwargs)

        return checked

    return decorate


class Tape(TorchDispatchMode):
    """As on a device, a capture writes nothing that exists, and a replay runs the same calls on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        writes_only = op._schema.is_mutable and all(each.alias_info for each in op._schema.returns)
        if writes_only:
            result = args[0] if op._schema.returns else None
        else:
            # What it writes goes to copies, since a capture changes nothing.
            result = op(*(tree_map_only(torch.Tensor, torch.clone, args) if op._schema.is_mutable else args), **kwargs)
        if not op.is_view:
            self.calls.append((op, args, kwargs, None if writes_only else result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            fresh = op(*args, **kwargs)
            for place, value in zip(tree_leaves(result), tree_leaves(fresh), strict=True) if result is not None else ():
                place.copy_(value)


class Npu:
    """Stands in for `torch.npu`."""

    def __init__(self):
        npu, self.log, self.failure, self.capturing, self._pools = self, [], None, False, itertools.count(1)

        class Stream:
            def __init__(self, name="side"):
                self.name = name

            @like(torch.npu.Stream.wait_stream)
            def wait_stream(self, stream):
                npu.log.append(f"{self.name} waits for {stream.name}")

        class NPUGraph:
            @like(torch.npu.NPUGraph.replay)
            def replay(self):
                npu.log.append(f"replay on {npu.current.name}")
                self.tape.replay()

            @like(torch.npu.NPUGraph.reset)
            def reset(self):
                npu.log.append("reset")

        self.Stream, self.NPUGraph, self.current = Stream, NPUGraph, Stream("default")

    def current_stream(self):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing

    def graph_pool_handle(self):
        return next(self._pools)

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        self.log.append(f"run on {stream.name}")
        yield
        self.current = previous

    @like(torch.npu.graph.__init__)
    @contextlib.contextmanager
    def graph(self, npu_graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"):
        assert not auto_dispatch_capture, "that mode exists to update tasks from the host"
        self.log.append(f"capture on {stream.name} into pool {pool}")
        npu_graph.tape, self.capturing = Tape(), True
        with npu_graph.tape:
            yield
        self.capturing = False
        if self.failure:
            raise self.failure


@pytest.fixture
def npu(monkeypatch):
    stand_in = Npu()
    device = NpuDevice(stand_in)
    monkeypatch.setattr(npu_target, "_device", lambda index: device)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, stream: stand_in.log.append(f"result kept for {stream.name}")
    )
    return stand_in


def counter_step(x, steps):
    steps.add_(1)
    return x * torch.sigmoid(1.702 * x) + steps


def expected(x, steps):
    return x * torch.sigmoid(1.702 * x) + steps


FIRST_CALL = ["side waits for default", "run on side", "default waits for side", "result kept for default"]


def test_warm_up_then_capture_on_a_side_stream_and_side_effects_once(npu):
    step, steps, inputs = Compiled(counter_step, capture=True), torch.zeros(1), torch.randn(3, 8)
    outputs = [step(x.clone(), steps) for x in inputs]
    assert npu.log == [*FIRST_CALL, "capture on side into pool 1", "replay on default", "replay on default"]
    torch.testing.assert_close(outputs, [expected(x, index + 1) for index, x in enumerate(inputs)])


def test_graphs_share_one_pool_while_any_lives(npu):
    def pools():
        return [entry[-1] for entry in npu.log if entry.startswith("capture")]

    step = Compiled(counter_step, capture=True)
    step(torch.randn(8), torch.zeros(1)), step(torch.randn(4), torch.zeros(1))
    assert pools() == ["1", "1"]
    del step
    torch.compiler.reset()
    gc.collect()
    Compiled(counter_step, capture=True)(torch.randn(8), torch.zeros(1))
    assert pools() == ["1", "1", "2"]


def test_a_replay_on_another_stream_waits_for_the_pool(npu):
    step, steps = Compiled(counter_step, capture=True), torch.zeros(1)
    step(torch.randn(8), steps)
    with npu.stream(npu.Stream("other")):
        step(torch.randn(8), steps)
    assert npu.log[-2:] == ["other waits for default", "replay on other"]


@pytest.mark.parametrize(
    ("failure", "resource"),
    [
        (RuntimeError("capture_begin: error code is 207008"), "streams"),
        (RuntimeError("Alloc sq cq fail"), "streams"),
        (torch.OutOfMemoryError("NPU out of memory. Tried to allocate 2 GiB"), "memory"),
    ],
)
def test_running_out_is_a_clear_error_and_a_smaller_retry_works(npu, failure, resource):
    step, steps, npu.failure = Compiled(counter_step, capture=True), torch.zeros(1), failure
    with pytest.raises(CaptureError, match=f"ran out of {resource} while capturing"):
        step(torch.randn(64), steps)
    assert npu.log[-1] == "reset" and int(steps) == 1
    npu.failure, x = None, torch.randn(2)
    for count in (2, 3):
        torch.testing.assert_close(step(x, steps), expected(x, count))
    assert npu.log[-1] == "replay on default"


@pytest.mark.parametrize("cause", ["operator", "setting"])
def test_any_other_failed_capture_falls_back_and_says_why(npu, monkeypatch, cause):
    if cause == "operator":
        npu.failure = RuntimeError("Cannot run aclop operators during NPU graph capture.\nmore")
    else:
        monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    step, steps, x = Compiled(counter_step, capture=True), torch.zeros(1), torch.randn(8)
    for count in (1, 2, 3):
        torch.testing.assert_close(step(x, steps), expected(x, count))
    assert "replay on default" not in npu.log
    assert {"operator": "aclop", "setting": "ASCEND_LAUNCH_BLOCKING=1"}[cause] in step.report["fallbacks"][0]["reason"]


@pytest.mark.parametrize(("chip", "with_flash"), [("A2", False), ("A2", True), ("A5", True)])
def test_one_graph_decodes_at_every_length(request, npu, chip, with_flash):
    calls = request.getfixturevalue("flash_packages") if with_flash else []
    model, new_tokens = PagedLlama(), {0: 1, 1: 1}
    model(*model.inputs({0: 126, 1: 3}))
    step = Compiled(model, chip, capture=True)
    with counting() as counts:
        for _ in range(5):
            assert model.error(step(*model.inputs(new_tokens, padding=1)), new_tokens) < 0.01
    assert (counts["captures"], counts["replays"], counts["host_updates"]) == (1, 4 - with_flash, 0)
    assert calls.count("schedule") == 5 * with_flash


def test_nothing_of_ours_updates_a_task():
    from pathlib import Path

    sources = Path(npu_target.__file__).parents[2].rglob("*.py")
    assert [path.name for path in sources if "graph_task_update" in path.read_text()] == []
