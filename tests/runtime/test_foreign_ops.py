"""A replay shares none of its memory with a custom op, which may keep what it gets and return what it has kept."""

import gc

import pytest
import torch
from torch.testing import assert_close

from tests.support import compiled, counting

KEPT = []


@torch.library.custom_op("tests::keep_operand", mutates_args=())
def keep_operand(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x * 2


@torch.library.custom_op("tests::keep_result", mutates_args=())
def keep_result(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x * 2)
    return KEPT[-1]


@torch.library.custom_op("tests::keep_written", mutates_args=["x"])
def keep_written(x: torch.Tensor) -> None:
    KEPT.append(x.mul_(2))


@torch.library.custom_op("tests::look_up", mutates_args=())
def look_up(which: torch.Tensor) -> torch.Tensor:
    return KEPT[int(which)]


@torch.library.custom_op("tests::call_kept", mutates_args=())
def call_kept(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(KEPT[0](x))
    return KEPT[-1] + 1


for each in (keep_operand, keep_result, call_kept):
    each.register_fake(torch.empty_like)
look_up.register_fake(lambda which: torch.empty(3))


@pytest.fixture(autouse=True)
def _nothing_kept():
    KEPT.clear()


def writes_a_temporary(x):
    keep_written(y := x + 1)
    return y + 1


@pytest.mark.parametrize(
    "model",
    [
        lambda x: keep_operand(x) + 1,
        lambda x: keep_operand(x.sin()[1:]).cos().exp(),
        lambda x: keep_result(x.sin()).cos(),
        lambda x: keep_result(x),
        writes_a_temporary,
    ],
    ids=["input", "temporary", "result", "output", "written"],
)
def test_what_an_op_keeps_outlives_later_replays_and_the_graph(model):
    inputs, function = list(torch.randn(5, 4)), compiled(model)
    with counting() as counts:
        actual = [function(x) for x in inputs]
    del function
    torch.compiler.reset()
    expected = [model(x) for x in inputs]
    assert counts["replays"] == 4
    assert_close((actual, KEPT[:5]), (expected, KEPT[5:]))
    assert not any(each.is_inference() for each in KEPT)


def test_a_kept_tensor_that_is_returned_is_never_written():
    KEPT.extend((torch.zeros(3), torch.ones(3)))
    function = compiled(lambda first, second: look_up(first) + 2 * look_up(second))
    with counting() as counts:
        sums = [function(*map(torch.tensor, pair))[0].item() for pair in [(0, 0), (0, 1), (1, 0), (0, 0)]]
    assert sums == [0, 2, 1, 0] and counts["replays"] == 3
    assert_close(KEPT, [torch.zeros(3), torch.ones(3)])


def test_a_kept_weight_is_the_caller_s_own_and_stays_alive():
    weight = torch.nn.Parameter(torch.ones(1 << 16), requires_grad=False)
    function = compiled(lambda weight: keep_operand(weight).sum())
    with counting() as counts:
        function(weight), function(weight)
    assert counts["replays"] == 1 and KEPT[-1].untyped_storage() is weight.untyped_storage()
    del weight, KEPT[0]
    gc.collect()
    assert KEPT[0].sum() == 1 << 16


def test_a_copy_that_an_op_keeps_is_a_copy():
    weight = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    compiled(lambda weight: keep_operand(weight.clone()))(weight)
    weight.zero_()
    assert KEPT[0].all()


def test_kernels_that_an_op_launches_itself_are_not_replayed_twice():
    norm = torch.nn.RMSNorm(4)
    KEPT.append(compiled(norm))
    inputs, function = list(torch.randn(3, 2, 4)), compiled(lambda x: call_kept(x + 1))
    assert_close([function(x) for x in inputs], [norm(x + 1) + 1 for x in inputs])
    assert_close(KEPT[1:], [norm(x + 1) for x in inputs])
