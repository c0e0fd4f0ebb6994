"""A layer that is traced once gives the graph, and the values, of tracing every layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ascend_compile.compiler import steps
from ascend_compile.passes.pre_aot import repeats
from examples.gpt_fast import Decoder, Shape
from tests.models import tiny
from tests.support import compiled, run

LAYERS = 4


@pytest.fixture
def folded(monkeypatch):
    """How many layers were folded in each compile."""
    counts = []

    def unfold(module, traces):
        counts.append(sum("folded_layer" in str(node.target) for node in module.graph.nodes))
        repeats.unfold(module, traces)

    monkeypatch.setattr(steps, "unfold", unfold)
    return counts


@pytest.mark.parametrize(("family", "dynamic"), [("llama", False), ("qwen3_moe", False), ("gpt-fast", True)])
def test_the_report_is_that_of_tracing_every_layer(family, dynamic, folded):
    args = (torch.randint(3, 99, (2, 5)),)
    if family == "gpt-fast":
        model, args = Decoder(Shape(LAYERS, 32, 4, 2, 48, 99), 2, 16), (*args, torch.arange(5))
    else:
        model = tiny(family, num_hidden_layers=LAYERS)
    once = run(model, *args, dynamic=dynamic)
    every = run(model, *args, dynamic=dynamic, disable_passes=["fold_repeats"])
    assert folded[0] >= LAYERS - 1 and folded[-1] == 0
    assert once.report == every.report
    assert torch.equal(once.output[0], every.output[0])


class Layer(nn.Module):
    def __init__(self, index, finish):
        super().__init__()
        self.index, self.finish, self.linear = index, finish, nn.Linear(6, 6)
        self.register_buffer("state", torch.randn(6, 6))

    def forward(self, x):
        for _ in range(3):
            y = F.silu(self.linear(x)) + x
        return self.finish(self, x, y)


class Stack(nn.Module):
    def __init__(self, finish, after):
        super().__init__()
        self.layers, self.after = nn.ModuleList(Layer(index, finish) for index in range(LAYERS)), after

    def forward(self, x):
        x = x + 0
        for layer in self.layers:
            x = self.after(layer, layer(x))
        return x


def keep(layer, y):
    return y


def remember(layer, x, y):
    layer.state.add_(y)
    return y + layer.state


def write_a_view(layer, pair):
    pair[1].mul_(2)
    return pair[0] + 1


CASES = {
    "a write to its own state": (remember, keep, LAYERS),
    "a constant tensor": (lambda _, x, y: y * torch.tensor([1.0, 2, 3, 4, 5, 6]) / 6, keep, LAYERS),
    "a result that the caller writes": (lambda _, x, y: y, lambda _, y: y.mul_(0.5), LAYERS),
    "two kinds of layer": (lambda layer, x, y: y * (1 + layer.index % 2), keep, LAYERS),
    "random numbers": (lambda _, x, y: y + torch.rand_like(y), keep, LAYERS),
    "a constant of its own": (lambda layer, x, y: y / (1 + layer.index), keep, 0),
    "state that the caller reads": (remember, lambda layer, y: y - layer.state, 0),
    "a write to its input": (lambda _, x, y: x.add_(y) * 0.5, keep, 0),
    "results that share memory": (lambda _, x, y: (y, y[:2]), write_a_view, 0),
    "a result whose shape the caller changes": (lambda _, x, y: y, lambda _, y: y.t_(), 0),
}


@pytest.mark.parametrize("case", CASES)
def test_what_a_layer_does_beside_computing_is_kept(case, folded):
    *functions, expected = CASES[case]
    eager = Stack(*functions)
    model = copy.deepcopy(eager)
    function = compiled(model)
    for seed in range(3):
        x = torch.randn(6, 6)
        results = [(torch.manual_seed(seed), each(x))[1] for each in (function, eager)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)
    assert folded == [expected]


def test_layers_that_share_a_state_see_each_other_s_writes(folded):
    model, state = Stack(remember, keep), torch.zeros(7, 6)
    for index, layer in enumerate(model.layers):
        layer.state = state[index % 2 :][:6]
    eager, x = copy.deepcopy(model), torch.randn(6, 6)
    torch.testing.assert_close(compiled(model)(x), eager(x), rtol=1e-4, atol=1e-4)
    assert folded == [0]


def test_autocast_inside_the_model_reaches_its_layers(folded):
    model, x = Stack(lambda _, x, y: y, keep), torch.randn(6, 6)
    function = torch.autocast("cpu")(lambda x: model(x))
    # A fused op would round once where eager rounds twice, and hide whether the layers ran in bfloat16.
    unfused = compiled(lambda x: function(x), disable_passes=["elementwise", "linear_activation", "lora"])
    torch.testing.assert_close(unfused(x), function(x))
    assert folded == [0]
