import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.support import assert_as_accurate_as_eager, compiled, run

LENGTH = 12


def repeat_kv(x):
    batch, heads, tokens, size = x.shape
    return x[:, :, None].expand(batch, heads, 2, tokens, size).reshape(batch, 2 * heads, tokens, size)


def written_out(q, k, v, mask):
    scores = q @ repeat_kv(k).transpose(2, 3) * 0.25
    weights = F.softmax(scores.masked_fill(~mask, -torch.inf), dim=-1, dtype=torch.float32).to(q.dtype)
    return weights @ repeat_kv(v)


ATTEND = {
    "grouped": lambda q, k, v, mask: sdpa(q, k, v, mask, enable_gqa=True),
    "repeat_kv": lambda q, k, v, mask: sdpa(q, repeat_kv(k), repeat_kv(v), attn_mask=mask, scale=0.3),
    "repeat_interleave": lambda q, k, v, mask: sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask),
    "written out": written_out,
}
WRITE = {
    "index_copy": lambda cache, positions, new: cache.index_copy_(2, positions, new),
    "setitem": lambda cache, positions, new: cache.__setitem__((slice(None), slice(None), positions), new),
    "slice": lambda cache, positions, new: cache[:, :, 4:7].copy_(new),
}


def operands(dtype=torch.float32):
    q, k, v = (torch.randn(2, heads, 3, 16, dtype=dtype) for heads in (4, 2, 2))
    return (
        q,
        k,
        v,
        torch.randn(2, 2, LENGTH, 16, dtype=dtype),
        torch.randn(2, 2, LENGTH, 16, dtype=dtype),
        torch.arange(4, 7),
    )


def step_with(write, attend):
    def step(q, k, v, keys, values, positions):
        write(keys, positions, k)
        write(values, positions, v)
        attended = attend(q, keys, values, torch.arange(LENGTH) <= positions[:, None])
        return attended.transpose(1, 2).flatten(2)

    return step


def assert_writes_like_eager(step, args):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    function = compiled(step, strict=True)
    for _ in range(2):
        function(*ours), step(*theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(("write", "attend"), zip([*WRITE, "index_copy"], ATTEND, strict=True))
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)])
def test_the_cache_write_joins_attention_and_nothing_is_copied(write, attend, dtype, dynamic):
    step, args = step_with(WRITE[write], ATTEND[attend]), operands(dtype)
    result = run(step, *args, dynamic=dynamic)
    assert result.fused["attention_kv_write"] == 1
    assert result.report["routes"] == {"attention_kv_write": 1}
    assert not any("copy" in name for name in result.ops)
    assert result.ops.get("aten.clone.default", 0) <= 1  # of the result, for its strides
    assert_as_accurate_as_eager(result.output, step, *args)
    assert_writes_like_eager(step, args)


def test_a_token_major_cache_is_written_in_place():
    def step(q, k, v, keys, values, positions):
        keys[:, positions], values[:, positions] = k.transpose(1, 2), v.transpose(1, 2)
        return sdpa(q, keys.transpose(1, 2), values.transpose(1, 2), enable_gqa=True).sum(1)

    q, k, v, keys, values, positions = operands()
    args = q, k, v, keys.transpose(1, 2).contiguous(), values.transpose(1, 2).contiguous(), positions
    result = run(step, *args)
    assert result.fused == {"attention_kv_write": 1}
    assert not any("copy" in name for name in result.ops)
    assert_as_accurate_as_eager(result.output, step, *args)
    assert_writes_like_eager(step, args)


def test_heads_tiled_in_another_order_are_not_taken_for_groups():
    def attend(q, k, v):
        return sdpa(q, k.repeat(1, 2, 1, 1), v[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2))

    args = operands()[:3]
    assert_as_accurate_as_eager(run(attend, *args).output, attend, *args)


def test_different_positions_for_keys_and_values_are_refused():
    def step(q, k, v, keys, values, positions):
        keys[:, :, positions], values[:, :, positions + 1] = k, v
        return sdpa(q, keys, values, enable_gqa=True)

    args = operands()
    result = run(step, *args)
    assert result.refusals("attention_kv_write") == ["keys and values are written at different positions"]
    assert result.ops["aten.index_put_.default"] == 2
    assert_as_accurate_as_eager(result.output, step, *args)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"is_causal": True},
        {"attn_mask": torch.randn(3, LENGTH)},
        {"attn_mask": torch.tensor([True, False, True])[:, None].expand(2, 1, 3, LENGTH)},
    ],
    ids=["unmasked", "causal", "additive", "a row that sees nothing"],
)
def test_attention_without_a_cache(arguments):
    q, _, _, k, v, _ = operands()
    result = run(lambda q, k, v: sdpa(q, k, v, enable_gqa=True, **arguments), q, k, v)
    assert result.report["routes"] == {"attention": 1}
    torch.testing.assert_close(result.output, sdpa(q, k, v, enable_gqa=True, **arguments), check_stride=True)


def test_dropout_is_refused():
    q = operands()[0]
    assert run(lambda q: sdpa(q, q, q, dropout_p=0.5), q).refusals("attention") == ["it has dropout"]


def test_a_position_beyond_the_cache_raises_in_replay_and_writes_nothing():
    step, (*args, positions) = compiled(step_with(WRITE["setitem"], ATTEND["grouped"])), operands()
    expected = step(*args, positions)
    before = copy.deepcopy(args)
    with pytest.raises(IndexError, match="cache position 12 is out of range"):
        step(*args, positions + 6)
    torch.testing.assert_close(args, before, rtol=0, atol=0)
    assert torch.equal(step(*args, positions), expected)
