"""The gated delta network's kernel, step by step on paged states, against its formula over each whole sequence."""

import pytest
import torch
import torch.nn.functional as F

from ascend_compile.targets.cpu.graph import launch
from tests.runtime.support import Draw

REQUESTS, STEPS = 3, 4


class Layer:
    """Request r owns the blocks from 1 + r * STEPS. All that no step has written is NaN."""

    def __init__(self, draw):
        self.draw, self.key_heads, self.depth, self.width = draw, draw.size(3), draw.size(40), draw.size(40)
        self.heads, taps = self.key_heads * draw.size(3), draw.size(5, least=2)
        self.channels = 2 * self.key_heads * self.depth + self.heads * self.width
        rates = draw.values(self.heads), draw.values(self.heads)
        self.weights = draw.values(self.channels, taps), draw.maybe(self.channels), *rates
        blocks = 1 + REQUESTS * STEPS
        self.history = torch.full((blocks, taps - 2 + STEPS, self.channels), torch.nan, dtype=draw.dtype)
        self.states = torch.full((blocks, self.heads, self.width, self.depth), torch.nan)
        self.table = torch.arange(1, blocks).view(REQUESTS, STEPS)

    def inputs(self, tokens):
        return [self.draw.values(tokens, width) for width in (self.channels, self.heads, self.heads)]

    def step(self, inputs, *metadata):
        out = torch.full((len(inputs[0]), self.heads, self.width), torch.nan, dtype=self.draw.dtype)
        names = [
            "x",
            "b",
            "a",
            "taps",
            "tap_bias",
            "log_decay",
            "dt_bias",
            "lengths",
            "query_starts",
            "accepted",
            "keeps_steps",
        ]
        operands = dict(zip(names, (*inputs, *self.weights, *map(torch.tensor, metadata)), strict=True))
        caches = {"history": self.history, "states": self.states, "block_table": self.table}
        launch("gated_delta_net", out=out, **operands, **caches, beta_scale=1.0)
        return out

    def formula(self, *inputs):
        x, b, a, taps, bias, log_decay, dt_bias = (
            None if each is None else each.double() for each in (*inputs, *self.weights)
        )
        mixed = F.silu(F.conv1d(F.pad(x.T, (taps.shape[1] - 1, 0)), taps[:, None], bias, groups=self.channels)).T
        *keyed, values = mixed.split([self.key_heads * self.depth] * 2 + [self.heads * self.width], -1)
        keyed = [
            each.unflatten(1, (-1, self.depth)).repeat_interleave(self.heads // self.key_heads, 1) for each in keyed
        ]
        queries, keys = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in keyed)
        decays, state, outputs = torch.exp(-log_decay.exp() * F.softplus(a + dt_bias)), 0 * keys[0, :, None], []
        for query, key, value, beta, decay in zip(queries, keys, values, b.sigmoid(), decays, strict=True):
            state = state * decay[:, None, None]
            surprise = value.view(self.heads, -1) - (state * key[:, None]).sum(-1)
            state = state + (beta[:, None] * surprise)[..., None] * key[:, None]
            outputs.append((state * query[:, None]).sum(-1) / self.depth**0.5)
        return torch.stack(outputs)


@pytest.mark.usefixtures("_instruction_set")
def test_prefills_decodes_and_rejected_drafts_follow_the_formula():
    for seed in range(12):
        torch.set_num_threads(1 + seed % 4)
        layer = Layer(draw := Draw(seed))
        known, accepted = [layer.inputs(0)] * REQUESTS, [1] * REQUESTS
        for _ in range(5):
            drafting = [len(each[0]) > 0 and draw.random() < 0.5 for each in known]
            counts = [draw.size(STEPS) if drafts else draw.choice([0, 1, draw.size(9)]) for drafts in drafting]
            inputs, starts = layer.inputs(sum(counts) + draw.size(2, 0)), torch.tensor([0, *counts]).cumsum(0).tolist()
            lengths = [count and count + len(each[0]) for count, each in zip(counts, known, strict=True)]
            out = layer.step(inputs, lengths, starts, accepted, [int(each) for each in drafting])
            assert not out[starts[-1] :].any()
            for request in (each for each in range(REQUESTS) if counts[each]):
                rows = slice(*starts[request : request + 2])
                whole = [torch.cat((old, new[rows])) for old, new in zip(known[request], inputs, strict=True)]
                expected = layer.formula(*whole)[-counts[request] :]
                rounding = max(1e-4, torch.finfo(draw.dtype).eps)
                torch.testing.assert_close(out[rows].double(), expected, rtol=rounding, atol=1e-4)
                accepted[request] = draw.size(counts[request]) if drafting[request] else 1
                rejected = counts[request] - accepted[request] if drafting[request] else 0
                known[request] = [each[: len(each) - rejected] for each in whole]
        assert layer.states[0].isnan().all() and layer.history[0].isnan().all()


@pytest.mark.parametrize(
    ("block", "tokens", "accepted", "message"),
    [(99, 1, 1, "block id 99"), (1, 9, 1, "query offset 9"), (1, 1, 9, "accepted draft 8"), (1, 5, 1, "draft 4")],
)
def test_metadata_out_of_range_raises_before_any_write(block, tokens, accepted, message):
    layer = Layer(Draw(0))
    layer.table[0, 0] = block
    with pytest.raises(IndexError, match=f"{message} is out of range"):
        layer.step(layer.inputs(6), [20], [0, tokens], [accepted], [1])
    assert layer.states.isnan().all() and layer.history.isnan().all()
