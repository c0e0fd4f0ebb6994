"""Chains, and the attention that they complete, on the emulated card."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from ascend_compile import emulator
from tests.blocks import BLOCKS, RANDOM_BLOCKS, assert_at_most_one_launch_between_heavy_ones, block
from tests.exact_cases import EXACT_CASES, assert_exact
from tests.npu.support import Compiled, on_card
from tests.passes.test_chains import CHAINS
from tests.support import assert_as_accurate_as_eager, compiled


@pytest.mark.parametrize("name", [*BLOCKS, *RANDOM_BLOCKS])
def test_a_block_has_at_most_one_launch_between_its_matmuls_and_attentions(name):
    model, args = block(name, torch.bfloat16)
    function = compiled(copy.deepcopy(model).npu(), chip="A3", strict=True)
    function(*on_card(args))
    with emulator.recording() as events:
        actual = function(*on_card(args))
    assert_as_accurate_as_eager(tree_map_only(torch.Tensor, torch.Tensor.cpu, actual), model, *args)
    assert_at_most_one_launch_between_heavy_ones([each.name for each in events if each.kind == "replayed_launch"])


@pytest.mark.parametrize("name", [each for each in CHAINS if each not in ("a bool result", "a transposed result")])
def test_a_chain_is_one_triton_launch(name):
    function, args = Compiled(CHAINS[name]), torch.randn(2, 2, 3, 70, dtype=torch.bfloat16).unbind()
    results = function(*on_card(args))
    assert function.report["routes"] == {"triton_elementwise": 1} and function.report["launches"]["after"] == 1
    assert_as_accurate_as_eager(torch.utils._pytree.tree_map(torch.Tensor.cpu, results), CHAINS[name], *args)


@pytest.mark.parametrize("name", EXACT_CASES)
def test_a_generated_kernel_keeps_what_is_exact_in_eager(name):
    model, args = EXACT_CASES[name]()
    function = Compiled(model)
    results = function(*on_card(args))
    assert set(function.report["routes"]) == {"triton_elementwise"}
    assert_exact(tree_map_only(torch.Tensor, torch.Tensor.cpu, results), model, args)


def test_ge_keeps_the_operators_as_they_are():
    function = Compiled(lambda x: (x * 2).tanh() + x, graph_mode="ge")
    torch.testing.assert_close(function((x := torch.randn(3, 8)).npu()).cpu(), (x * 2).tanh() + x)
    assert "elementwise" not in function.report["fused"]


def test_a_kernel_that_the_compiler_refuses_runs_as_operators_with_a_warning(monkeypatch):
    from unittest import mock

    from triton.errors import TritonError

    from ascend_compile.targets.npu.kernels import elementwise as kernels
    from ascend_compile.targets.npu.lowerings import elementwise

    monkeypatch.setattr(kernels, "run_program", mock.Mock(side_effect=TritonError("ub overflow")))
    monkeypatch.setattr(elementwise, "_not_compiled", set())
    monkeypatch.setattr(elementwise, "logger", logger := mock.Mock())
    function, x = compiled(lambda x: (x * 3).tanh() + x), torch.randn(3, 8)
    for _ in range(3):
        torch.testing.assert_close(function(x.npu()).cpu(), (x * 3).tanh() + x)
    assert logger.warning.call_count == 1
