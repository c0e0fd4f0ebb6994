import copy

import pytest
import torch

import ascend_compile
from tests.support import compiled, run


@torch.library.custom_op("tests::write_rows", mutates_args=["cache"])
def write_rows(cache: torch.Tensor, rows: torch.Tensor, new: torch.Tensor) -> None:
    WRITTEN.append(cache.data_ptr())
    cache[rows] = new


WRITTEN = []


def whole(cache, rows, new):
    cache[rows] = new
    return cache.sum(0)


def through_a_reshape(cache, rows, new):
    cache.view(2, -1, 4)[1][rows] = new
    return cache.sum(0)


def stacked(cache, rows, new):
    layers = cache.view(2, 2, -1, 4)
    for layer in range(2):
        layers[layer, 0].index_copy_(0, rows, new)
        layers[layer, 1, rows] = new + layers[layer, 0].sum()
    return layers[1, 1].sum(0)


def a_slice(cache, rows, new):
    cache[3:5] = new
    return cache[:5].sum(0)


def returns_the_cache(cache, rows, new):
    return cache.index_copy_(0, rows, new)


def reads_the_old_contents_later(cache, rows, new):
    old = cache.clone()
    cache[rows] = new
    return old + cache


def returns_a_snapshot(cache, rows, new):
    cache[rows] = new
    snapshot = cache.clone()
    cache[rows + 1] = new
    return snapshot


def writes_from_itself(cache, rows, new):
    cache[rows] = cache[1:3].clone()
    return cache.sum(0)


def swaps_two_inputs(cache, rows, new):
    old = new.clone()
    new.copy_(cache[:2])
    cache[:2] = old
    return rows + 1


def updates_a_copy_then_assigns(cache, rows, new):
    updated = cache.index_put((rows,), new)
    cache.copy_(updated)
    return updated


IN_PLACE = [whole, through_a_reshape, stacked, a_slice, returns_the_cache]
HAZARDS = [
    reads_the_old_contents_later,
    returns_a_snapshot,
    writes_from_itself,
    swaps_two_inputs,
    updates_a_copy_then_assigns,
]


def operands():
    return torch.randn(16, 4), torch.tensor([2, 0]), torch.randn(2, 4)


@pytest.mark.parametrize("step", IN_PLACE)
def test_the_cache_is_never_copied(step):
    result = run(step, *operands())
    assert result.report["fallbacks"] == []
    functional = ("aten.index_put.", "aten.index_copy.", "aten.slice_scatter", "aten.select_scatter", "aten.clone")
    assert not any(name.startswith(functional) for name in result.ops)
    assert result.ops.get("aten.copy_.default", 0) == (step is a_slice)


@pytest.mark.parametrize("step", IN_PLACE + HAZARDS)
def test_results_inputs_and_aliasing_are_eager_s(step):
    ours = operands()
    theirs, function = copy.deepcopy(ours), compiled(step)
    for _ in range(3):
        actual, expected = function(*ours), step(*theirs)
        torch.testing.assert_close((actual, ours), (expected, theirs))
        assert (actual.data_ptr() == ours[0].data_ptr()) == (expected.data_ptr() == theirs[0].data_ptr())
        for args in (ours, theirs):
            args[2].add_(1)


def test_a_copy_that_must_stay_is_reported():
    def step(cache, rows, new):
        updated = cache.index_put((rows,), new)
        change = updated - cache
        cache.copy_(updated)
        return change

    (fallback,) = run(step, *operands()).report["fallbacks"]
    assert fallback["reason"] == "copies all of cache to update it: its old contents are read after the write"


def test_a_custom_op_writes_the_cache_itself():
    def step(cache, rows, new):
        write_rows(cache, rows, new)
        return cache.sum(0)

    (cache, rows, new), function = operands(), compiled(step)
    WRITTEN.clear()
    for _ in range(3):
        new += 1
        torch.testing.assert_close(function(cache, rows, new), cache.sum(0))
        assert torch.equal(cache[rows], new)
    assert [cache.data_ptr()] * 3 == WRITTEN


def test_the_counters_of_all_layers_advance_together():
    def model(counters, rows):
        found = []
        for counter in counters:
            found.append(rows[torch.arange(2) + counter])
            counter.add_(2)
        return found

    counters, rows, function = [torch.tensor(start) for start in (0, 3, 1)], torch.randn(12), compiled(model)
    twins = [each.clone() for each in counters]
    for _ in range(3):
        torch.testing.assert_close((function(counters, rows), counters), (model(twins, rows), twins))
    assert run(model, counters, rows).ops["aten.add.Tensor"] == 2


def test_a_custom_op_s_write_survives_lowering_for_the_npu():
    def step(cache, rows, new):
        write_rows(cache, rows, new)
        return cache * 2

    report = ascend_compile.explain(step, options={"target": "npu"})(*operands()).to_dict()
    assert report["launches"]["after"] == 2 and report["fallbacks"][0]["op"] == "tests.write_rows.default"
