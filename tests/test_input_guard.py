"""What a graph assumes of its inputs' memory is checked at each call, since Dynamo does not."""

import pytest
import torch

from ascend_compile.errors import FallbackError
from tests.against_eager import Watched
from tests.support import counting


def step(state, window):
    state.add_(1)
    return state + window


def apart():
    return torch.randn(6), torch.randn(6)


def shifted(by):
    memory = torch.randn(12)
    return memory[:6], memory[by : by + 6]


@pytest.mark.parametrize("graph_mode", ["aclgraph", "eager"])
@pytest.mark.parametrize("shared_first", [False, True])
def test_inputs_may_overlap_on_any_call_and_after_a_cache_hit(tmp_path, graph_mode, shared_first):
    layouts = [apart, lambda: shifted(0), lambda: shifted(2), lambda: shifted(6), apart]
    for hits in (0, 1):
        function = Watched(step, cache_dir=tmp_path, graph_mode=graph_mode)
        with counting() as counts:
            for layout in layouts[shared_first:]:
                function.check(layout, calls=4)
        assert counts["cache_hits"] == hits and (counts["replays"] > 0) == (graph_mode == "aclgraph")
        (reason,) = function.fallbacks
        assert "state and window share memory" in reason


def test_an_input_may_come_to_overlap_a_cache_that_is_replayed_in_place():
    function, ours, theirs = Watched(step), torch.zeros(6), torch.zeros(6)
    with counting() as counts:
        for _ in range(3):
            torch.testing.assert_close(function(ours, torch.ones(6)), step(theirs, torch.ones(6)))
        torch.testing.assert_close(function(ours, ours[:]), step(theirs, theirs[:]))
    assert counts["replays"] == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_interleaved_caches_are_written_in_place_and_replayed(dynamic):
    def write(keys, values, rows, new):
        keys[rows], values[rows] = new, -new
        return keys[5] @ values[1].T

    function = Watched(write, dynamic=dynamic)
    # All are kept alive. Where the allocator repeats some addresses, five calls can all go to sightings and captures.
    caches = iter([torch.empty(8, 2, 3, 4) for _ in range(10)])
    with counting() as counts:
        function.check(lambda: (*next(caches).normal_().unbind(1), torch.tensor([5, 1]), torch.randn(2, 3, 4)), calls=5)
    assert function.fallbacks == [] and counts["replays"] > 0


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("view", "overlaps"),
    [
        (lambda memory: memory.unfold(0, 4, 2), True),
        (lambda memory: memory.expand(3, -1), True),
        (lambda memory: memory.unfold(0, 3, 4), False),
        (lambda memory: memory.view(3, 4).T[::2], False),
    ],
    ids=["overlapping windows", "expanded", "windows apart", "columns"],
)
def test_a_write_to_one_row_shows_in_the_rows_that_share_its_memory(view, overlaps, dynamic):
    def double_a_row(rows):
        rows[1].mul_(2)
        return rows + 1

    function, ours, theirs = Watched(double_a_row, dynamic=dynamic), torch.arange(12.0), torch.arange(12.0)
    for _ in range(3):
        assert torch.equal(function(view(ours)), double_a_row(view(theirs))) and torch.equal(ours, theirs)
    assert bool(function.fallbacks) == overlaps


def test_inputs_of_two_dtypes_may_overlap():
    def args():
        state = torch.randn(6)
        return state, state.view(torch.int32)

    function = Watched(step)
    function.check(args, calls=2)
    assert "share memory" in function.fallbacks[0]


def test_strict_forbids_the_fallback_before_anything_is_written():
    state = torch.zeros(6)
    with pytest.raises(FallbackError, match="share memory"):
        Watched(step, strict=True)(state, state[:])
    assert not state.any()


def test_as_strided_follows_an_input_s_offset():
    function, memory = Watched(lambda x: x.as_strided((3,), (2,), 1) + x[:3]), torch.randn(16)
    for start in (0, 0, 4, 4, 4, 2):
        torch.testing.assert_close(function(memory[start : start + 6]), function.eager(memory[start : start + 6]))
    assert function.fallbacks == []


def test_as_strided_of_a_written_part_of_a_tensor_falls_back():
    function = Watched(lambda x: x.sin_().as_strided((3,), (1,), 2) + 1)
    function.check(lambda: [torch.randn(6)], calls=2)
    assert function.fallbacks == []
    function.check(lambda: [torch.randn(9)[1:7]], calls=2)
    assert "as_strided is used on x" in function.fallbacks[0]


@torch.library.custom_op("tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


def test_a_custom_op_writes_its_view_wherever_the_input_starts():
    function = Watched(lambda x: double_in_place(x.view(2, 3)[:, 1]))
    for start in (2, 0, 2, 3):
        function.check(lambda start=start: [torch.randn(12)[start : start + 6]], calls=3)
    assert "has storage offset 0, and was traced with 2" in function.fallbacks[1]


def test_a_graph_with_effects_is_guarded_too(capfd):
    def printing(state, window):
        torch.ops.aten._print("stepped")
        return step(state, window)

    function = Watched(printing)
    function.check(apart)
    function.check(lambda: shifted(2))
    assert capfd.readouterr().out.count("stepped") == 4
