"""Each op runs where its tensors are."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ascend_compile
from tests.npu.support import Compiled
from tests.support import compiled, counting


def assert_agrees(fast, function, *args):
    """Devices included."""
    for _ in range(3):
        torch.testing.assert_close(fast(*args), function(*args), rtol=0.03, atol=0.03)


def table_from_the_host(x, _):
    return (x * torch.exp(-9.21 * torch.arange(16.0) / 16).to(x)).cos() + 1


def layer_on_the_host(x, host):
    hidden = F.silu(F.linear(F.rms_norm(host, [16]), host[0, 0].repeat(4, 1))) * host
    return x + F.scaled_dot_product_attention(hidden, host, host).to(x.device)


def result_on_the_host(x, _):
    return F.rms_norm((x * 2).tanh().to("cpu", torch.float32), [16]).exp() + 1


def number_on_the_host(x, host):
    return (F.rms_norm(x, [16]) * host.sum().tanh()).exp() + 1


def positions_on_the_host(x, _):
    keys, values, at = x * 2, x * 3, torch.tensor([1])
    keys[:, :, at], values[:, :, at] = x[:, :, :1], x[:, :, 2:3]
    return F.scaled_dot_product_attention(x, keys, values)


MIXED = [table_from_the_host, layer_on_the_host, result_on_the_host, number_on_the_host, positions_on_the_host]


@pytest.mark.parametrize(
    ("function", "graph_mode"), [*((each, "aclgraph") for each in MIXED), (result_on_the_host, "ge")]
)
def test_a_graph_with_tensors_on_the_host(function, graph_mode):
    host, fast = torch.randn(1, 2, 4, 16).bfloat16(), Compiled(function, graph_mode=graph_mode, capture=True)
    assert_agrees(fast, function, host.npu(), host)
    assert [each["op"] for each in fast.report["fallbacks"]] == ["the whole graph"]


def prepare(pixels):
    return (pixels.to("npu") - 0.5) / 0.25


def test_a_host_input_that_is_moved_chooses_the_npu(tmp_path):
    fast, pixels = compiled(prepare), torch.rand(4, 32)
    assert_agrees(fast, prepare, pixels)
    assert ascend_compile.explain(prepare)(pixels).to_dict()["routes"] == {"triton_elementwise": 1}
    fast.aot_compile(((pixels,), {})).save_compiled_function(str(tmp_path / "function"))
    with (tmp_path / "function").open("rb") as file:
        assert_agrees(torch.compiler.load_compiled_function(file), prepare, pixels)


@pytest.fixture
def cards_of_launches(monkeypatch):
    """For each launch of a chain: the card of its tensors, and the current one, on which Triton launches."""
    from ascend_compile.targets.npu.kernels import elementwise as kernels

    def run_program(program, inputs, *args, **kwargs):
        seen.add((inputs[0].device.index, torch.npu.current_device()))
        original(program, inputs, *args, **kwargs)

    seen, original = set(), kernels.run_program
    monkeypatch.setattr(kernels, "run_program", run_program)
    return seen


def block():
    return nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 32), nn.Tanh(), nn.Sigmoid())


@pytest.mark.parametrize("graph_mode", ["aclgraph", "eager"])
def test_models_on_two_cards_while_the_first_is_current(cards_of_launches, graph_mode, tmp_path):
    for index in (1, 0, 1):
        torch.compiler.reset()
        model = block().to(f"npu:{index}")
        fast = compiled(model, graph_mode=graph_mode, strict=True, cache_dir=tmp_path)
        with counting() as counts:
            for x in torch.randn(3, 4, 32).to(f"npu:{index}"):
                torch.testing.assert_close(fast(x), model(x))
        assert counts["replays"] == 2 * (graph_mode == "aclgraph") and torch.npu.current_device() == 0
    assert cards_of_launches == {(0, 0), (1, 1)} and counts["cache_hits"] == 1


def test_one_graph_across_two_cards(cards_of_launches):
    first, second = block().to("npu:1"), block().to("npu:2")

    def pipeline(x):
        return second(first(x).to("npu:2"))

    assert_agrees(fast := Compiled(pipeline, capture=True), pipeline, torch.randn(4, 32).to("npu:1"))
    assert cards_of_launches == {(1, 1), (2, 2)} and "several cards" in fast.report["fallbacks"][0]["reason"]


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "permuted": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "with gaps": lambda x: x.repeat(1, 1, 2)[..., ::2],
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ge_takes_any_strides(layout):
    norm, layer_norm, linear = (each.bfloat16().npu() for each in (nn.RMSNorm(64), nn.LayerNorm(64), nn.Linear(64, 64)))

    def model(x):
        heads = x.unflatten(-1, (2, 32))
        written = F.rms_norm(x, [64])
        written.flatten(0, 1)[1] = 0
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return linear(norm(x)), linear(layer_norm(x + x)), linear(x * torch.sigmoid(1.702 * x)), written, attended

    x = LAYOUTS[layout](torch.randn(2, 16, 64).bfloat16().npu())
    assert_agrees(compiled(model, graph_mode="ge", strict=True), model, x)


def test_dynamo_does_not_trace_into_a_kernel_that_runs_between_two_graphs():
    @torch.compiler.disable(recursive=False)
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def model(x):
        return attend(x * 2).sin()

    x = torch.rand(1, 2, 4, 16).half().npu()
    assert ascend_compile.explain(model)(x).to_dict()["graphs"] == 2
    assert_agrees(compiled(model, fullgraph=False), model, x)
