"""The report's counts are what a run really launches: in eager PyTorch before, and in a replay after."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ascend_compile
from ascend_compile.targets.cpu import graph
from benchmarks.subgraphs import SUBGRAPHS
from tests.models import tiny
from tests.support import run
from tests.test_models import decode_report


class EagerLaunches(TorchDispatchMode):
    """An operator launches something if it writes, or gives a tensor with memory that it has filled."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        fills = not op.is_view and "empty" not in op.name() and "_unsafe_view" not in op.name()
        self.count += fills and isinstance(result, torch.Tensor | tuple | list)
        return result


@pytest.fixture
def tape(monkeypatch):
    """Every kernel, operator and callback that a capture puts on a tape."""
    steps, add_step = [], graph._add_step
    monkeypatch.setattr(graph, "_add_step", lambda tape, step, *rest: steps.append(step) or add_step(tape, step, *rest))
    return steps


def under_autocast(x, weight):
    with torch.autocast("cpu"):
        return F.linear(x, weight).softmax(-1)


PROGRAMS = {
    **{name: lambda make=make: make(2) for name, make in SUBGRAPHS.items()},
    "a kernel that copies a strided operand": lambda: (lambda x: F.rms_norm(x.T, [4]) + 1, [torch.randn(4, 8)]),
    "a reshape that copies": lambda: (lambda x: x.T.reshape(-1).sin(), [torch.randn(4, 8)]),
    "a write to a slice": lambda: (
        lambda cache, x: cache[:, 3].copy_(x).sum(),
        [torch.ones(2, 9, 4), torch.ones(2, 4)],
    ),
    "autocast": lambda: (under_autocast, [torch.randn(4, 8), torch.randn(8, 8)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_launches_are_those_of_eager_and_of_the_replay(name, tape):
    function, args = PROGRAMS[name]()
    with EagerLaunches() as eager:
        function(*args)
    report = ascend_compile.explain(function)(*args).to_dict()
    assert report["launches"] == {"before": eager.count, "after": len(tape)}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_a_model_s_launches_are_those_of_its_replay(family, tape):
    assert decode_report(tiny(family, torch.bfloat16), batch=2)["launches"]["after"] == len(tape)


def test_a_small_write_to_a_large_cache_moves_few_bytes():
    def write(cache, positions, x):
        cache.index_copy_(1, positions, x)

    report = run(write, torch.zeros(2, 4096, 64), torch.tensor([5]), torch.ones(2, 1, 64)).report
    assert report["bytes_moved"] == {"before": 2 * 512 + 8, "after": 2 * 512 + 8}


def test_a_matmul_that_is_lowered_is_not_also_left_to_aten():
    report = ascend_compile.explain(lambda x, w: F.linear(x, w).sin(), {"target": "npu"})(
        *torch.randn(2, 4, 4)
    ).to_dict()
    assert (report["routes"], report["aten_ops"]) == ({"matmul": 1}, {"aten.sin.default": 1})
    assert report["launches"]["after"] == 2
