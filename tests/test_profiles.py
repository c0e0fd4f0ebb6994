"""A replay under torch.profiler, and `benchmark_passes`."""

import copy
import json

import pytest
import torch
import transformers

import ascend_compile
from tests.models import tiny
from tests.support import compiled, counting


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = torch.nn.RMSNorm(8), torch.nn.Linear(8, 24), torch.nn.Linear(24, 8)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        return self.down(hidden * torch.sigmoid(1.702 * hidden)).cumsum(0).flip(0).roll(1, 0).cumsum(1).flip(1)


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_each_op_of_a_replay_is_an_event_with_its_shapes_and_module(tmp_path):
    model, x = Stack(), torch.randn(5, 8)
    for hits in (0, 1):
        torch.compiler.reset()
        with counting() as counts:
            expected = (function := compiled(model, cache_dir=tmp_path))(x)
            with torch.profiler.profile(record_shapes=True) as profile:
                assert torch.equal(function(x), expected)
        assert (counts["cache_hits"], counts["replays"]) == (hits, 1)
        events = {(each.name, each.cpu_parent.name): each.input_shapes for each in profile.events() if each.cpu_parent}
        for layer in range(3):
            assert [8] in events["ascend::rms_norm", f"layers.{layer}.norm"]
            assert [24, 8] in events["ascend::linear_activation", f"layers.{layer}"]
            assert [5, 24] in events["ascend::linear", f"layers.{layer}.down"]
            assert events["aten::cumsum", f"layers.{layer}"][0] == [5, 8]


def test_each_pass_that_fires_is_timed_on_and_off(tmp_path):
    model, x = Block(), torch.randn(5, 8)
    times = ascend_compile.benchmark_passes(model)(x)
    data = json.loads(json.dumps(times.to_dict()))
    assert {name: each["fired"] for name, each in data.items()} == ascend_compile.explain(model)(x).to_dict()["fused"]
    assert all(each["on_ms"] > 0 and each["off_ms"] > 0 and each["noise"] >= 0 for each in data.values())
    assert "quick_gelu" in data and str(times).startswith("Block: one call with float32[5, 8]; cpu")
    times.plot(tmp_path / "passes.svg")
    assert "rms_norm" in (tmp_path / "passes.svg").read_text()
    assert "rms_norm" not in ascend_compile.benchmark_passes(model, {"disable_passes": ["rms_norm"]})(x).to_dict()
    assert "No pass fires" in str(ascend_compile.benchmark_passes(lambda x: x.cumsum(0))(x))


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.calls, self.total = [], torch.nn.Buffer(torch.zeros(8))

    def forward(self, x):
        self.calls.append(None)
        self.total += x.sum(0)
        torch._dynamo.graph_break()
        self.norm.weight.mul_(1.01)
        return super().forward(x.add_(torch.rand(8)))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model.forward, lambda model: lambda x: model(x)])
def test_timing_leaves_the_model_its_inputs_and_the_random_numbers_as_they_were(wrap):
    model, x = Stateful(), torch.randn(5, 8)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert "rms_norm" in ascend_compile.benchmark_passes(wrap(model))(x).to_dict()
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.calls == []


@pytest.mark.slow
def test_a_decode_step_is_timed_without_filling_its_cache():
    model, tokens = tiny("llama", num_hidden_layers=1), torch.tensor([[5, 6, 7]])
    model(tokens, cache=(cache := transformers.StaticCache(config=model.config, max_cache_len=5)))
    assert ascend_compile.benchmark_passes(model)(tokens[:, :1], cache=cache).to_dict()["attention_kv_write"]["fired"]
    assert cache.get_seq_length() == 3
