import sys

import pytest
import torch

from ascend_compile.errors import CaptureError
from ascend_compile.targets.cpu.graph import CpuGraph, Pool, _out_variant, is_capturing, launch_python
from ascend_compile.targets.cpu.lowerings.activation import gated_activation, quick_gelu
from ascend_compile.targets.cpu.lowerings.matmul import linear
from tests.support import poison


def capture(step, pool=None):
    graph = CpuGraph()
    with graph.capturing(pool or Pool()):
        output = step()
    return graph, output


def test_addresses_are_fixed_and_scalars_frozen():
    state = {"x": torch.ones(4), "factor": 2}
    original = state["x"]
    graph, output = capture(lambda: quick_gelu(state["x"] * state["factor"]).cumsum(0))
    state.update(x=torch.zeros(4), factor=5)
    original.fill_(3)
    graph.replay()
    assert torch.equal(output, quick_gelu(torch.full((4,), 6.0)).cumsum(0))


def test_a_replay_is_one_native_call_however_many_kernels():
    x, weight = torch.randn(2, 8), torch.randn(8, 8)

    def python_calls(depth):
        def step():
            y = x
            for _ in range(depth):
                y = linear(y, weight, None).tanh().sort().values
            return y

        graph, calls = capture(step)[0], []
        sys.setprofile(lambda frame, event, _: calls.append(event) if event.endswith("call") else None)
        graph.replay()
        sys.setprofile(None)
        return len(calls)

    assert python_calls(1) == python_calls(20)


def test_graphs_of_one_pool_replay_in_any_order_over_poisoned_scratch():
    pool, weight = Pool(), torch.randn(16, 16)

    def step(x):
        hidden = linear(x, weight, None)
        return torch.cat((quick_gelu(hidden), hidden.T.softmax(0).T), -1).double()

    inputs = {rows: torch.randn(rows, 16) for rows in (1, 4, 8)}
    graphs = {rows: capture(lambda x=x: step(x), pool) for rows, x in inputs.items()}
    for rows in (8, 1, 4, 8):
        inputs[rows].normal_()
        poison(pool)
        graphs[rows][0].replay()
        assert torch.equal(graphs[rows][1], step(inputs[rows]))


@pytest.mark.parametrize(
    ("step", "reason"),
    [(lambda x: x * x.sum().item(), "reads a value on the host"), (lambda x: x[x > 0], "depends on data")],
)
def test_a_host_read_fails_the_capture_and_the_next_one_works(step, reason):
    x = torch.randn(6)
    with pytest.raises(CaptureError, match=reason):
        capture(lambda: step(x))
    with pytest.raises(ZeroDivisionError):
        capture(lambda: x + 1 / 0)
    assert not is_capturing()
    graph, output = capture(lambda: x + 1)
    x.zero_()
    graph.replay()
    assert torch.equal(output, torch.ones(6))


def test_a_python_kernel_runs_again_at_each_replay():
    x = torch.ones(3)
    graph, output = capture(lambda: launch_python(lambda y: torch.from_numpy(y.numpy() ** 2), x + 1) * 10)
    x.fill_(2)
    graph.replay()
    assert output.tolist() == [90] * 3


def test_an_aten_error_in_replay_keeps_its_type_and_the_graph():
    table, ids = torch.randn(5, 3), torch.tensor([1])
    graph, output = capture(lambda: torch.nn.functional.embedding(ids, table))
    ids.fill_(5)
    with pytest.raises(IndexError):
        graph.replay()
    ids.fill_(4)
    graph.replay()
    assert torch.equal(output, table[4:])


def test_every_pointwise_operator_can_be_put_on_a_tape():
    names = [
        name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    ]
    overloads = [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names]
    assert len([out for out in map(_out_variant, overloads) if out is not None]) > 200


def test_32_captured_sizes_need_the_memory_of_the_largest():
    weight, used = torch.randn(256, 64), []
    for sizes in ([32], range(1, 33)):
        pool, graphs = Pool(), []
        for rows in sizes:
            x, out = torch.randn(rows, 64), torch.empty(rows, 128)
            graphs.append(graph := CpuGraph())
            with graph.capturing(pool):
                out.copy_(gated_activation(linear(x, weight, None), None, "silu"))
        used.append(pool.used_bytes)
    assert used[0] == used[1] > 0
