"""Padding and stale metadata, through a compiled and replayed graph with NaN wherever nothing may be read."""

import pytest
import torch

from ascend_compile import ops
from ascend_compile.targets.cpu.graph import DEVICE
from tests.runtime.support import dense_attention
from tests.support import compiled, counting, poison, run

BLOCK, SIZE = 4, 8
SENTINEL = 7.0


def step(query, key, value, keys, values, slots, table, lengths, starts, window, softcap):
    new_keys, new_values = ops.kv_write.functional(key, value, keys, values, slots)
    keys.copy_(new_keys), values.copy_(new_values)
    return ops.paged_attention.functional(query, keys, values, table, lengths, starts, None, 1.0, True, window, softcap)


class Cache:
    """64 slots of NaN between sentinels, and a step of fixed size that has been captured already."""

    def __init__(self, tokens, requests=4, heads=(2, 2), window=0, softcap=0.0):
        self.whole = [torch.full((18, BLOCK, heads[1], SIZE), SENTINEL) for _ in range(2)]
        self.keys, self.values = (part[1:-1].fill_(torch.nan) for part in self.whole)
        self.tokens, self.requests, self.heads, self.variant = tokens, requests, heads, (window, softcap)
        self.step = compiled(step, strict=True)
        self.run([], [], [], [], replayed=False)

    def run(self, slots, tables, lengths, counts, fill=lambda q, k, v: None, replayed=True):
        query, key, value = (torch.randn(self.tokens, heads, SIZE) for heads in (self.heads[0], *self.heads[1:] * 2))
        fill(query, key, value)
        for tensor in (query, key, value):
            tensor[sum(counts) :] = torch.nan
        idle = self.requests - len(lengths)
        metadata = (
            torch.tensor(slots + [-1] * (self.tokens - len(slots))),
            torch.tensor([row + [0] * (4 - len(row)) for row in tables + [[]] * idle], dtype=torch.int32),
            torch.tensor(lengths + [0] * idle, dtype=torch.int32),
            torch.tensor([0, *counts] + [0] * idle).cumsum(0).int(),
        )
        poison(DEVICE.pool)
        with counting() as counted:
            out = self.step(query, key, value, self.keys, self.values, *metadata, *self.variant)
        assert counted["replays"] == replayed
        assert out.isfinite().all()
        return out, query, key, value

    def written(self):
        assert torch.equal(self.keys.isnan(), self.values.isnan())
        return (~self.keys.flatten(0, 1).isnan().all(-1).all(-1)).nonzero().flatten().tolist()


def test_the_write_and_the_attention_are_one_op():
    args = next(ops.paged_attention_kv_write.samples(torch.float32))[:9]
    result = run(step, *args, 0, 0.0)
    assert result.ops == {"paged_attention_kv_write": 1}
    torch.testing.assert_close(
        result.output, ops.paged_attention_kv_write.reference(*args, None, 1.0, True, 0, 0.0), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("count", range(1, 10))
def test_a_padded_prefill_writes_exactly_its_slots(count):
    cache = Cache(tokens=8 if count <= 8 else 9)
    slots = list(range(8, 8 + count))
    out, query, key, value = cache.run(slots, [[2, 3, 4]], [count], [count])
    torch.testing.assert_close(out[:count], dense_attention(query[:count], key[:count], value[:count]))
    assert cache.written() == slots


def test_slot_minus_one_does_not_wrap_or_stray():
    cache = Cache(tokens=4)

    def first_of_their_requests(query, key, value):
        cache.keys[15, :3], cache.keys[1, :2], cache.keys[2, :1] = 0, 0, 0
        cache.values[15, :3], cache.values[1, :2], cache.values[2, :1] = 0, 0, 0

    _, _, key, value = cache.run([63, 6, 9], [[15], [1], [2]], [4, 3, 2], [1, 1, 1], first_of_their_requests)
    assert torch.equal(cache.keys[15, 3], key[0]) and torch.equal(cache.values[15, 3], value[0])
    assert cache.written() == [4, 5, 6, 8, 9, 60, 61, 62, 63]
    assert all((part[[0, -1]] == SENTINEL).all() for part in cache.whole)


def test_requests_of_length_zero_leave_finite_rows():
    cache = Cache(tokens=8)
    _, _, key, value = cache.run(list(range(4, 10)), [[1, 2]], [6], [6])
    out, query, new_key, new_value = cache.run([10], [[1, 2], [], [], []], [7, 0, 0, 0], [1, 0, 0, 0])
    torch.testing.assert_close(
        out[:1], dense_attention(query[:1], torch.cat((key[:6], new_key[:1])), torch.cat((value[:6], new_value[:1])))
    )
    assert not out[1:].any()


def test_fewer_requests_of_several_tokens_after_more():
    cache = Cache(tokens=20, requests=5, heads=(4, 2))
    _, _, old_key, old_value = cache.run(list(range(4, 24)), [[block] for block in range(1, 6)], [4] * 5, [4] * 5)
    out, query, key, value = cache.run(list(range(24, 36)), [[1, 6], [2, 7], [3, 8]], [8] * 3, [4] * 3)
    for rows in (slice(0, 4), slice(4, 8), slice(8, 12)):
        expected = dense_attention(
            query[rows], torch.cat((old_key[rows], key[rows])), torch.cat((old_value[rows], value[rows]))
        )
        torch.testing.assert_close(out[rows], expected)


def test_a_smaller_step_and_an_idle_one_leave_earlier_slots_alone():
    cache = Cache(tokens=4)
    tables = [[1], [2], [3], [4]]
    cache.run([4, 8, 12, 16], tables, [1] * 4, [1] * 4)
    _, _, key, _ = cache.run([5, 9, 13, 17], tables, [2] * 4, [1] * 4)
    cache.run([6, 10, 14], tables[:3], [3] * 3, [1] * 3)
    assert torch.equal(cache.keys[4, 1], key[3])
    before = cache.keys.clone(), cache.values.clone()
    cache.run([], [], [], [])
    torch.testing.assert_close((cache.keys, cache.values), before, rtol=0, atol=0, equal_nan=True)
    assert cache.written() == [4, 5, 6, 8, 9, 10, 12, 13, 14, 16, 17]


def test_unwritten_slots_and_block_zero_are_never_read():
    cache = Cache(tokens=5)
    out, query, key, value = cache.run([8, 9, 10, 11, 12], [[2, 3, 0, 0]], [5], [5])
    torch.testing.assert_close(out, dense_attention(query, key, value))


def test_a_window_of_four_averages_four_positions():
    def positions(query, key, value):
        key.zero_(), value.copy_(torch.arange(10.0)[:, None, None])

    out, *_ = Cache(tokens=10, window=4).run(list(range(4, 14)), [[1, 2, 3]], [10], [10], positions)
    assert out[9].unique().tolist() == [7.5]


def test_softcap_squashes_the_scores():
    def scores(query, key, value):
        query.zero_()[..., 0] = 1
        key[0], key[1], value[0], value[1] = 4, 2, 1, 0

    out, *_ = Cache(tokens=2, softcap=2.0).run([4, 5], [[1]], [2], [2], scores)
    assert out[1, 0, 0].item() == pytest.approx(0.600, abs=1e-3)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (([64], [[1]], [1], [1]), "slot 64 is out of range"),
        (([-2], [[1]], [1], [1]), "slot -2 is out of range"),
        (([4], [[16]], [1], [1]), "block id 16 is out of range"),
        (([4], [[1]], [17], [1]), "sequence length 17 is out of range"),
        (([4], [[1]], [5], [5]), "query offset 5 is out of range"),
    ],
)
def test_metadata_out_of_range_raises_in_replay_and_the_next_step_works(metadata, message):
    cache = Cache(tokens=4)
    with pytest.raises(IndexError, match=message):
        cache.run(*metadata)
    assert cache.written() == []
    out, _, _, value = cache.run([4], [[1]], [1], [1])
    torch.testing.assert_close(out[0], value[0])
