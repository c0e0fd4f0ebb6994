"""Calls under torch.func transforms and forward derivatives keep ATen's rules for them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tests.against_eager import Watched


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)).requires_grad_(False)


def dual(net, x, direction):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(net(forward_ad.make_dual(x, direction))))


def attend(x):
    heads = x.view(1, 1, -1, 3)
    return F.scaled_dot_product_attention(heads, heads, heads)


TRANSFORMS = {
    "jvp": lambda net, x, direction: torch.func.jvp(lambda point: point + net(point), (x,), (direction,)),
    "dual": dual,
    "vmap": lambda net, x, _: torch.vmap(net)(x),
    "vmap of weights": lambda net, x, weights: torch.vmap(lambda row: F.linear(x, row[None]))(weights),
    "vmap of attention": lambda net, x, _: torch.vmap(attend)(x),
    "jacfwd": lambda net, x, _: torch.func.jacfwd(net)(x[0]),
    "grad": lambda net, x, _: torch.func.grad(lambda point: net(point).sum())(x),
    "jacrev": lambda net, x, _: torch.func.jacrev(net)(x[0]),
    "functionalize": lambda net, x, _: torch.func.functionalize(net)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_inside_the_compiled_function(net, name):
    function = Watched(TRANSFORMS[name], fullgraph=name != "functionalize")
    with sdpa_kernel(SDPBackend.MATH):
        for args in torch.randn(2, 2, 5, 6):
            assert_close(function(net, *args), TRANSFORMS[name](net, *args))


def test_what_tracing_leaves_of_a_transform_is_still_lowered(net):
    function = Watched(TRANSFORMS["vmap"])
    function(net, torch.randn(5, 6), None)
    assert function.report["routes"] == {"linear": 2} and function.fallbacks == []
    assert "torch.func transform" in function.report["refused"][0]["reason"]


@pytest.mark.parametrize("name", ["dual", "jvp", "vmap"])
@pytest.mark.parametrize("warm", [False, True])
def test_a_transform_around_the_compiled_function(net, name, warm):
    function, (x, direction) = Watched(lambda x: net(x), fullgraph=False), torch.randn(2, 5, 6).clone()
    if warm:
        function(x), function(x)
    assert_close(TRANSFORMS[name](function, x, direction), TRANSFORMS[name](net, x, direction))
    assert_close(function(x), net(x))


def test_repeated_layers_under_vmap():
    layers = nn.Sequential(*(nn.Sequential(*[nn.Linear(4, 4), nn.Tanh()] * 4) for _ in range(2))).requires_grad_(False)
    Watched(lambda x: torch.vmap(lambda row: layers(row))(x)).check(lambda: [torch.randn(3, 4)])


@pytest.mark.parametrize("shape", [(1, 0, 3, 8), (0, 2, 3, 8), (1, 2, 0, 8)])
def test_empty_attention_is_left_to_aten(shape):
    function, q = Watched(lambda q: F.scaled_dot_product_attention(q, q, q)), torch.randn(shape)
    assert function(q).shape == shape
    assert function.report["refused"][0]["reason"] == "an operand is empty"
