"""Long use, interruptions and forks."""

import gc
import multiprocessing

import psutil
import pytest
import torch

from ascend_compile.runtime.replay import MOST_GRAPHS
from tests.support import compiled, counting, live_graphs


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Embedding(9, 256), torch.nn.RMSNorm(256), torch.nn.Linear(256, 256))


def resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


@pytest.mark.sweep
def test_ten_thousand_replays_and_a_thousand_shapes_leave_memory_flat(model):
    function, tokens = compiled(model, dynamic=True), torch.randint(9, (50, 50))
    shapes = [(rows, columns) for rows in range(34, 1, -1) for columns in range(36, 4, -1)]

    def use(shapes, calls):
        for rows, columns in shapes:
            given = tokens[:rows, :columns].contiguous()
            for _ in range(calls):
                function(given)

    resident_megabytes()
    others = live_graphs()
    use(shapes[:56], 9)
    before = resident_megabytes()
    with counting() as counts:
        use(shapes[56:], 9)
        use([(2, 5)], 10_000)
    assert counts["replays"] > 10_000 and counts["captures"] >= 999
    assert resident_megabytes() - before < 15 and live_graphs() - others <= MOST_GRAPHS


def test_a_token_out_of_range_raises_in_replay_and_the_next_call_works(model):
    function, good = compiled(model), torch.tensor([1, 8])
    function(good)
    with pytest.raises(IndexError):
        function(torch.tensor([1, 9]))
    with counting() as counts:
        torch.testing.assert_close(function(good), model(good))
    assert counts["replays"] == 1


@pytest.mark.parametrize(
    "where",
    [
        "compiler.pass_list.apply_rule",
        "compiler.cache._trim",
        "targets.cpu.recorder.Recorder.add_kernel",
        "targets.cpu.graph.plan",
    ],
)
def test_after_ctrl_c_the_next_call_compiles_captures_and_replays(model, monkeypatch, tmp_path, where):
    def interrupt(*_):
        raise KeyboardInterrupt

    function, tokens = compiled(model, cache_dir=tmp_path), torch.tensor([1, 8])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"ascend_compile.{where}", interrupt)
        function(tokens)
    with counting() as counts:
        for _ in range(4):
            torch.testing.assert_close(function(tokens), model(tokens))
    assert counts["replays"] >= 2


def test_a_forked_child_replays_without_its_parent_s_threads():
    layer, x = torch.nn.Linear(256, 256), torch.randn(8, 256)
    function = compiled(layer)
    expected = [function(x) for _ in range(2)][-1].tolist()

    def child():
        assert function(x).tolist() == expected

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
