"""A replay copies little, its graphs do not evict each other, and its memory goes back."""

import ctypes
import gc

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ascend_compile.runtime.replay import MOST_GRAPHS
from ascend_compile.runtime.staging import InputBuffer
from ascend_compile.targets.cpu.graph import CpuGraph, Pool
from tests.against_eager import Watched
from tests.support import compiled, counting, live_graphs

VIEWS = {
    "columns": lambda x: x[:, 3:5],
    "transposed": lambda x: x[:, 1:9:2].T,
    "expanded": lambda x: x[:, None, 7].expand(-1, 5),
    "windows": lambda x: x[:, :6].unfold(1, 3, 1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_small_view_of_a_large_tensor_needs_a_small_buffer(name):
    view = VIEWS[name](torch.randn(8, 100_000))
    buffer = InputBuffer(view, same_strides=False)
    buffer.load(view)
    assert torch.equal(buffer.tensor, view) and buffer.tensor.untyped_storage().nbytes() <= view.nbytes


@pytest.mark.parametrize("name", VIEWS)
def test_a_staged_view_gives_eager_s_results(name):
    for model in (lambda x: x.sin(), lambda x: (x[1:], x + 1)):
        with counting() as counts:
            Watched(model).check(lambda: [VIEWS[name](torch.randn(8, 1000))], calls=3)
        assert counts["replays"] == 2


class Block(nn.Linear):
    def forward(self, x):
        return x + F.silu(F.linear(x, self.weight))


def test_each_of_a_hundred_like_blocks_replays_and_its_graph_goes_with_it():
    blocks, x, before = [Block(8, 8) for _ in range(100)], torch.randn(2, 8), live_graphs()
    functions = [compiled(block) for block in blocks]
    for function in functions * 2:
        function(x)
    with counting() as counts:
        assert_close([function(x) for function in functions], [block(x) for block in blocks])
    assert (counts["captures"], counts["replays"]) == (0, 100)
    for block in blocks[10:]:
        block.weight.data = torch.randn(8, 8)
    assert live_graphs() - before == 10


def test_more_shapes_than_places_do_not_evict_each_other():
    function, inputs = (
        compiled(lambda x: x + 1, dynamic=True),
        [torch.ones(rows) for rows in range(2, MOST_GRAPHS + 10)],
    )
    for x in inputs * 3:
        function(x)
    with counting() as counts:
        assert all(function(x).sum() == 2 * len(x) for x in inputs * 20)
    assert (counts["captures"], counts["replays"]) == (0, 20 * MOST_GRAPHS)


def append(cache, position, value):
    cache.index_copy_(0, position, value)
    return cache[:8].sum(0)


# A cache that was freed could give its address to a later one, which would then find a graph ready.
_every_cache = []


def decode(function, rows, steps, reorder):
    """Like beam search, `reorder` makes a new cache after each step."""
    ours, theirs = torch.zeros(rows, 4), torch.zeros(rows, 4)
    with counting() as counts:
        for position in torch.arange(steps)[:, None] % 8:
            value = torch.randn(1, 4)
            assert_close((function(ours, position, value), ours), (append(theirs, position, value), theirs))
            if reorder:
                _every_cache.append(ours)
                ours, theirs = ours.flip(1), theirs.flip(1)
    return counts["captures"], counts["replays"]


def test_a_small_cache_that_moves_is_copied_and_one_that_rests_is_not():
    function = Watched(append)
    assert decode(function, 8, 20, reorder=True) == (2, 17)
    assert decode(function, 8, 20, reorder=False) == (1, 19)


def test_a_large_cache_that_moves_is_not_copied():
    function = Watched(append)
    assert decode(function, 100_000, 5, reorder=True) == (1, 0)
    assert "inputs move between calls" in function.report["notes"][0] and function.fallbacks == []


def test_a_large_output_of_little_work_is_not_copied():
    function = Watched(lambda x: x.repeat(1 << 18))
    with counting() as counts:
        function.check(lambda: [torch.randn(4)], calls=3)
    assert counts["replays"] == 0 and "large outputs" in function.report["notes"][0]


def test_the_pool_shrinks_to_its_largest_live_graph():
    def resident_megabytes():
        ctypes.CDLL(None).malloc_trim(0)
        return psutil.Process().memory_info().rss / 1e6

    pool, x, totals, graphs = Pool(), torch.ones(1), torch.zeros(2), [CpuGraph(), CpuGraph()]
    for graph, size, total in zip(graphs, (1 << 10, 1 << 24), totals, strict=True):
        with graph.capturing(pool):
            total.copy_((x.expand(size) + 1).sum())
        graph.replay()
    gc.collect()
    before = resident_megabytes()
    graphs[1].reset()
    assert before - resident_megabytes() > 60
    x.fill_(2)
    graphs[0].replay()
    assert totals[0] == 3 << 10
