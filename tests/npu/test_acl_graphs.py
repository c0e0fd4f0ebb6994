"""The ACL graph runtime, on torch_npu's own streams, pools and graphs."""

import gc

import pytest
import torch

from ascend_compile import emulator
from ascend_compile.errors import CaptureError
from tests.npu.support import Compiled
from tests.paged_llama import PagedLlama
from tests.support import counting


@pytest.fixture(autouse=True)
def _on_the_card():
    gc.collect()
    with torch.device("npu"):
        yield


@pytest.fixture
def calls(monkeypatch):
    """The graphs' and streams' calls, in order."""
    log = []

    def watch(owner, name, describe):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: log.append(describe(*a, **k)) or original(*a, **k))

    def name(stream=None):
        return "default" if (stream or torch.npu.current_stream()) == torch.npu.default_stream() else "side"

    watch(torch.npu.Stream, "wait_stream", lambda stream, other: f"{name(stream)} waits for {name(other)}")
    watch(torch.npu.NPUGraph, "capture_begin", lambda _, pool, **__: (f"capture on {name()}", pool))
    watch(torch.npu.NPUGraph, "replay", lambda _: f"replay on {name()}")
    watch(torch.Tensor, "record_stream", lambda _, stream: f"result kept for {name(stream)}")
    return log


def fail_captures(monkeypatch, failure):
    end = torch.npu.NPUGraph.capture_end

    def end_and_fail(graph):
        end(graph)
        raise failure

    monkeypatch.setattr(torch.npu.NPUGraph, "capture_end", end_and_fail)


def counter_step(x, steps):
    steps.add_(1)
    return x * torch.sigmoid(1.702 * x) + steps


def expected(x, steps):
    return x * torch.sigmoid(1.702 * x) + steps


def test_warm_up_then_capture_on_a_side_stream_and_side_effects_once(calls):
    step, steps, inputs = Compiled(counter_step, capture=True), torch.zeros(1), torch.randn(3, 8)
    outputs = [step(x.clone(), steps) for x in inputs]
    assert calls[:3] == ["side waits for default", "default waits for side", "result kept for default"]
    assert calls[-3][0] == "capture on side" and calls[-2:] == ["replay on default"] * 2
    torch.testing.assert_close(outputs, [expected(x, index + 1) for index, x in enumerate(inputs)])


def test_graphs_share_one_pool_while_any_lives(calls):
    step = Compiled(counter_step, capture=True)
    step(torch.randn(8), torch.zeros(1)), step(torch.randn(4), torch.zeros(1))
    del step
    torch.compiler.reset()
    gc.collect()
    Compiled(counter_step, capture=True)(torch.randn(8), torch.zeros(1))
    first, second, third = (each[1] for each in calls if isinstance(each, tuple))
    assert first == second != third


def test_a_replay_on_another_stream_waits_for_the_pool(calls):
    step, steps = Compiled(counter_step, capture=True), torch.zeros(1)
    step(torch.randn(8), steps)
    with torch.npu.stream(torch.npu.Stream()):
        step(torch.randn(8), steps)
    assert calls[-2:] == ["side waits for default", "replay on side"]
    step(torch.randn(8), steps)
    assert calls[-2:] == ["default waits for side", "replay on default"]


@pytest.mark.parametrize(
    ("failure", "resource"),
    [
        (RuntimeError("capture_begin: error code is 207008"), "streams"),
        (RuntimeError("Alloc sq cq fail"), "streams"),
        (torch.OutOfMemoryError("NPU out of memory. Tried to allocate 2 GiB"), "memory"),
    ],
)
def test_running_out_is_a_clear_error_and_a_smaller_retry_works(calls, failure, resource):
    step, steps, x = Compiled(counter_step, capture=True), torch.zeros(1), torch.randn(2)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(CaptureError, match=f"ran out of {resource} while capturing"),
    ):
        fail_captures(patch, failure)
        step(torch.randn(64), steps)
    assert int(steps) == 1
    for count in (2, 3):
        torch.testing.assert_close(step(x, steps), expected(x, count))
    assert calls[-1] == "replay on default"


@pytest.mark.parametrize("cause", ["operator", "setting"])
def test_any_other_failed_capture_falls_back_and_says_why(calls, monkeypatch, cause):
    if cause == "operator":
        fail_captures(monkeypatch, RuntimeError("Cannot run aclop operators during NPU graph capture.\nmore"))
    else:
        monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    step, steps, x = Compiled(counter_step, capture=True), torch.zeros(1), torch.randn(8)
    for count in (1, 2, 3):
        torch.testing.assert_close(step(x, steps), expected(x, count))
    assert "replay on default" not in calls
    assert {"operator": "aclop", "setting": "ASCEND_LAUNCH_BLOCKING=1"}[cause] in step.report["fallbacks"][0]["reason"]


@pytest.mark.parametrize("route", ["triton_attention", "constant_length_attention", "flash_attn_with_kvcache"])
@pytest.mark.usefixtures("flash_package")
def test_one_graph_decodes_at_every_length(route):
    with torch.device("cpu"):
        model, new_tokens, with_flash = PagedLlama(device="npu"), {0: 1, 1: 1}, route.startswith("flash")
        Compiled(model, graph_mode="eager")(*model.inputs({0: 126, 1: 3}))
        step = Compiled(model, capture=True, attention_route=route)
        with counting() as counts, emulator.recording() as events:
            for _ in range(5):
                assert model.error(step(*model.inputs(new_tokens, padding=1)), new_tokens) < 0.01
    assert (counts["captures"], counts["replays"], counts["host_updates"]) == (1, 4 - with_flash, 0)
    assert "host_update" not in [each.kind for each in events]
    assert [each.name for each in events].count("flash::schedule") == 5 * with_flash
