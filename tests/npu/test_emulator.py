"""The emulated card is as strict as a real one, and records what it does."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu
import triton
import triton.language as tl

from ascend_compile import emulator
from ascend_compile.emulator.implicit_kernels import implicit_kernels
from ascend_compile.targets.npu.runtime.device import is_emulated
from tests.npu.support import environment_without_a_card

pytestmark = pytest.mark.skipif(not is_emulated(), reason="a real card would hang or crash in some of these")


def captured(step):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = step()
    return graph, result


@triton.jit
def double(source, result):
    tl.store(result + tl.arange(0, 3), 2 * tl.load(source + tl.arange(0, 3)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + x.to("npu:1"),
        lambda x: torch_npu.npu_rms_norm(x[None], torch.ones(3)),
        lambda x: torch_npu.npu_swiglu(torch.ones(2, 4)),
        lambda x: double[(1,)](x.cpu(), x),
    ],
)
def test_a_tensor_on_the_wrong_device_fails(call):
    with pytest.raises(RuntimeError, match=r"same device|'CPU' backend|on the CPU"):
        call(torch.ones(3, device="npu"))


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: x[x > 0],
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
    ],
)
def test_waiting_for_the_card_during_a_capture_fails(wait):
    x = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="captur"):
        captured(lambda: wait(x + 1))
    assert x.sum() == 3


def test_a_capture_runs_nothing_and_a_replay_has_frozen_scalars_and_reads_new_values():
    x, step = torch.ones(3, device="npu", dtype=torch.bfloat16), 1
    with emulator.recording() as events:
        graph, result = captured(lambda: (double[(1,)](x, x), x + step)[1])
        assert x.tolist() == [1, 1, 1]
        x[0], step = 5, 2
        graph.replay()
    assert result.tolist() == [11, 3, 3]
    replayed = [("replay", ""), ("replayed_launch", "triton::double"), ("replayed_launch", "aten::add.Tensor")]
    assert [(each.kind, each.name) for each in events[-3:]] == replayed


def test_a_copy_of_a_contiguous_tensor_onto_itself_is_no_launch():
    x = torch.ones(4, 4, device="npu")
    with emulator.recording() as events:
        x[:2] = x[:2]
        graph, _ = captured(lambda: (x[:3].copy_(x[:3]), x[:2].copy_(x[2:])))
        graph.replay()
    assert [each.kind for each in events if each.name == "aten::copy_"] == ["replayed_launch"]


def test_what_cann_launches_inside_an_operator():
    def kernels(name, written=(), /, **operands):
        return [kernel.removeprefix("cann::") for kernel, _ in implicit_kernels(name, operands, written)]

    x = torch.ones(4, 4, device="npu")
    assert kernels("aten::cat", tensors=[x[:, :2], x[:, 2:], x]) == ["Contiguous"] * 2
    assert kernels("aten::matmul", self=x, other=x.t()) == kernels("aten::clone", self=x[:, :2]) == []
    assert kernels("aten::add.out", ["out"], self=x.t(), other=x, out=x.t()) == ["Contiguous", "ViewCopy"]
    assert kernels("aten::copy_", self=x, src=x.half()) == [] != kernels("aten::copy_", self=x, src=x.half().t())
    assert kernels("npu::npu_scatter_pa_kv_cache", key=x, key_cache=x[::2]) == []
    assert kernels("npu::npu_quantize", self=x.half(), scales=x[0]) == ["Cast"]


def test_a_stale_address_fails():
    x = torch.ones(3000, device="npu")
    graph, _ = captured(lambda: x * 2)
    graph.replay()
    x = None
    with pytest.raises(RuntimeError, match=r"aten::mul\.Tensor uses a stale address"):
        graph.replay()


@pytest.mark.parametrize("next_call", [lambda x: x + 1, lambda x: torch.npu.synchronize()])
def test_a_missing_host_update_fails(next_call):
    x, event, graph = torch.ones(3, device="npu"), torch.npu.ExternalEvent(), torch.npu.NPUGraph()
    result, side = torch.zeros_like(x), torch.npu.Stream()
    with torch.npu.graph(graph):
        stream = torch.npu.current_stream()
        event.wait(stream), event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.mul(x, x, out=result)
        task = torch.npu.graph_task_group_end(stream)
    before = emulator.counts()["host_update"]
    graph.replay()
    with torch.npu.stream(side):
        torch.npu.graph_task_update_begin(side, task)
        torch.add(x, x, out=result)
        torch.npu.graph_task_update_end(side)
        event.record(side)
    assert result.tolist() == [2, 2, 2] and emulator.counts()["host_update"] == before + 1
    graph.replay()
    with pytest.raises(RuntimeError, match="host update that was never made"):
        next_call(x)


def test_stand_ins_hold_their_operators_to_the_documented_limits_and_strides():
    keys, slots = torch.ones(2, 2, 16, device="npu"), torch.arange(2, device="npu")
    cache = torch.zeros(4, 2, 16, 2, 16, device="npu")
    torch_npu.npu_scatter_pa_kv_cache(keys, keys, cache[:, 0], cache[:, 1], slots, cache_mode="Norm")
    with pytest.raises(RuntimeError, match="npu_scatter_pa_kv_cache needs a contiguous key"):
        torch_npu.npu_scatter_pa_kv_cache(
            keys.transpose(0, 1), keys, cache[:, 0], cache[:, 1], slots, cache_mode="Norm"
        )
    with pytest.raises(RuntimeError, match="needs contiguous pages in key_cache"):
        torch_npu.npu_scatter_pa_kv_cache(keys, keys, cache[..., 0, :], cache[:, 1], slots, cache_mode="Norm")
    with pytest.raises(RuntimeError, match="npu_rotary_mul needs an even head size below 896"):
        torch_npu.npu_rotary_mul(*torch.ones(3, 1, 1, 1, 1024, device="npu"))


def test_what_it_lacks_raises_by_name():
    x = torch.ones(2, 4, device="npu")
    with pytest.raises(NotImplementedError, match="no stand-in for the operator npu::npu_geglu"):
        torch_npu.npu_geglu(x)
    with pytest.raises(NotImplementedError, match=r"npu::npu_dynamic_quant does not cover this call.*smooth_scales"):
        torch_npu.npu_dynamic_quant(x.half(), smooth_scales=x[0].half())


def test_fresh_memory_is_nan_and_a_huge_cache_costs_the_host_nothing():
    torch.npu.empty_cache()
    assert torch.empty(1 << 26, device="npu")[-4:].isnan().all()
    cache = torch.zeros(50 << 30, dtype=torch.int8, device="npu")
    assert not cache[-4:].any()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(cache)
    del cache
    torch.npu.empty_cache()


@triton.jit
def scaled(source, result, length, fill, factor: tl.constexpr, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(result + index, tl.load(source + index, index < length, other=fill) * factor)


def test_a_triton_operation_follows_each_call_s_types_constants_and_data():
    """The emulator plans an operation once for calls that look alike."""
    factors = (1, 1.0, True, 0.0, -0.0, 3)
    for dtype, size, factor, fill in itertools.product((torch.int32, torch.float32), (3, 5), factors, (0, 7)):
        # Only an integer product keeps the last bit of these.
        source, result = (torch.arange(size) + 2**24 + 1).to(dtype), torch.empty(size, dtype=torch.int64, device="npu")
        signs = torch.empty(size, device="npu")
        for each in (result, signs):
            scaled[(1,)](source.npu(), each, size - 1, fill, factor, size)
        source[-1] = fill
        assert result.tolist() == (source * factor).long().tolist(), (dtype, size, factor, fill)
        assert signs.cpu().signbit().tolist() == (source * factor).signbit().tolist(), (dtype, size, factor, fill)


def test_the_card_s_seed_decides_its_random_numbers():
    def draw(seed):
        torch.npu.manual_seed(seed)
        return torch.rand(4, device="npu").tolist(), torch.rand(4, device="npu").tolist()

    state = torch.get_rng_state()
    assert draw(1) == draw(1) != draw(2) and len(set(map(tuple, draw(1)))) == 2
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("chip", "card"), [("A3", "Ascend910_93"), ("A5", "Ascend950")])
def test_the_command_runs_a_program_on_the_chip_and_passes_its_exit_status_on(tmp_path, chip, card):
    program = "import torch, sys; print(torch.npu.get_device_name(), torch.ones(2).npu().neg().tolist()); sys.exit(3)"
    result = run_outside(
        ["emulate", "--chip", chip, "--record", tmp_path / "events", "--", sys.executable, "-c", program]
    )
    first, *_, last = result.stdout.splitlines()
    assert "emulation" in first and "No time on it is a card's" in first
    assert last.startswith(card) and last.endswith("[-1.0, -1.0]") and result.returncode == 3
    assert "aten::neg" in [json.loads(line)["name"] for line in (tmp_path / "events").read_text().splitlines()]


def test_the_command_names_what_is_missing(tmp_path):
    for arguments, changes, reason in (
        (["--", "true"], {"XDG_CACHE_HOME": str(tmp_path)}, "Run: ascend-compile emulate --install"),
        (["--", "no-such-program"], {}, "'no-such-program' was not found"),
        ([], {}, "needs --install or a command"),
    ):
        result = run_outside(["emulate", *arguments], **changes)
        assert result.returncode == 2 and reason in result.stderr and "Traceback" not in result.stderr


def run_outside(arguments, **changes):
    wheels = Path(torch_npu.__file__).parents[1]
    environment = {**environment_without_a_card(), "XDG_CACHE_HOME": str(wheels.parents[2]), **changes}
    command = Path(sys.executable).with_name("ascend-compile")
    return subprocess.run([command, *arguments], env=environment, capture_output=True, text=True, check=False)
