"""Random serving steps through replayed graphs, against dense attention over each request's own history."""

import random
from dataclasses import dataclass, field

import pytest
import torch

from ascend_compile import ops
from ascend_compile.targets.cpu.graph import DEVICE
from tests.runtime.support import dense_attention
from tests.support import compiled, counting, poison

BLOCK, BLOCKS, PAGES, REQUESTS, SIZE = 4, 24, 10, 4, 8
CAPTURED_TOKENS = (2, 4, 8, 16)
LAYERS = ((4, 0), (2, 5))
"""Query heads and window."""


def step(queries, keys, values, caches, slots, table, lengths, starts):
    outputs = []
    for (_, window), query, key, value, pair in zip(LAYERS, queries, keys, values, caches, strict=True):
        for cache, written in zip(pair, ops.kv_write.functional(key, value, *pair, slots), strict=True):
            cache.copy_(written)
        outputs.append(
            ops.paged_attention.functional(query, *pair, table, lengths, starts, None, 0.5, True, window, 0.0)
        )
    return outputs


@dataclass(eq=False)
class Request:
    wanted: int
    """Tokens to prefill before it decodes."""
    history: torch.Tensor = field(default_factory=lambda: torch.empty(2, 2, 0, 2, SIZE))
    """[key or value, layer, token, head, channel]"""
    blocks: list = field(default_factory=list)

    def __len__(self):
        return self.history.shape[2]


class Server:
    def __init__(self, seed):
        self.draw, self.running, self.free = random.Random(seed), [], list(range(1, BLOCKS))
        self.caches = [[torch.full((BLOCKS, BLOCK, 2, SIZE), torch.nan) for _ in "kv"] for _ in LAYERS]
        self.expected = torch.full((2, 2, BLOCKS * BLOCK, 2, SIZE), torch.nan)
        self.step, self.events = compiled(step, dynamic=False, strict=True), set()

    def release(self, request, event):
        self.running.remove(request)
        self.free += request.blocks
        self.draw.shuffle(self.free)
        self.events.add(event)

    def schedule(self):
        """Each request that runs, with its new tokens and how many of them are kept."""
        if len(self.running) < REQUESTS and self.draw.random() < 0.3:
            self.running.append(Request(self.draw.randint(1, 14)))
        batch, budget = [], CAPTURED_TOKENS[-1]
        for request in self.draw.sample(self.running, len(self.running)):
            drafts = self.draw.choice([0, 0, 3]) * (len(request) >= request.wanted)
            new = min(budget, max(request.wanted - len(request), 1 + drafts))
            needed = -(-(len(request) + new) // BLOCK) - len(request.blocks)
            if len(request.blocks) + needed > PAGES or self.draw.random() < 0.02:
                self.release(request, "ended")
            elif needed > len(self.free):
                self.release(request, "preempted")
                self.running.append(Request(len(request) or 1))
            elif new:
                request.blocks += [self.free.pop() for _ in range(needed)]
                batch.append((request, new, self.draw.randint(1, new) if drafts else new))
                budget -= new
        return batch

    def run(self):
        batch = self.schedule()
        count = sum(new for _, new, _ in batch)
        tokens, idle = next(size for size in CAPTURED_TOKENS if size >= count), REQUESTS - len(batch)
        queries, fresh = [torch.randn(tokens, heads, SIZE) for heads, _ in LAYERS], torch.randn(2, 2, tokens, 2, SIZE)
        for each in (*queries, fresh.movedim(2, 0)):
            each[count:] = torch.nan
        slots = [
            each.blocks[at // BLOCK] * BLOCK + at % BLOCK
            for each, new, _ in batch
            for at in range(len(each), len(each) + new)
        ]
        table = [each.blocks + [0] * (PAGES - len(each.blocks)) for each, _, _ in batch] + [[0] * PAGES] * idle
        starts = torch.tensor([0, *(new for _, new, _ in batch), *[0] * idle]).cumsum(0)
        lengths = torch.tensor([len(each) + new for each, new, _ in batch] + [0] * idle)
        metadata = torch.tensor(slots + [-1] * (tokens - count)), torch.tensor(table), lengths, starts
        poison(DEVICE.pool)
        outputs = self.step(queries, *([each.clone() for each in part] for part in fresh), self.caches, *metadata)

        self.expected[:, :, slots] = fresh[:, :, :count]
        actual = torch.stack([torch.stack(pair) for pair in self.caches], dim=1).flatten(2, 3)
        assert torch.equal(actual.nan_to_num(1e9), self.expected.nan_to_num(1e9))
        for (request, new, kept), start in zip(batch, starts.tolist(), strict=False):
            history, rows = (
                torch.cat((request.history, fresh[:, :, start : start + new]), dim=2),
                slice(start, start + new),
            )
            for layer, (_, window) in enumerate(LAYERS):
                assert torch.allclose(
                    outputs[layer][rows],
                    dense_attention(queries[layer][rows], *history[:, layer], 0.5, window),
                    atol=1e-5,
                )
            request.history = history[:, :, : len(request) + kept]
            self.events |= {"rejected"} if kept < new else set()
        self.events |= set() if batch else {"idle"}


@pytest.mark.slow
def test_two_thousand_steps_leave_no_difference_and_no_stray_write():
    server = Server(seed=0)
    with counting() as counts:
        for _ in range(2000):
            server.run()
    assert server.events == {"ended", "preempted", "rejected", "idle"}
    assert counts["replays"] == 2000 - len(CAPTURED_TOKENS) == 2000 - counts["captures"]
