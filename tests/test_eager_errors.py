"""A call that raises in eager PyTorch raises the same when it is compiled, whatever would have fused it."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_like_eager, compiled

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def of(dtype, *shape):
    return torch.randint(1, 4, shape).to(dtype)


def linear_with_autocast_off(x, weight):
    with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
        return F.linear(x, weight)


def linear_under_autocast(x, weight):
    with torch.autocast("cpu"):
        return F.linear(x, weight)


def copy_then_attend(fresh, keys, values, at):
    keys.index_copy_(2, at, fresh), values.index_copy_(2, at, fresh)
    return F.scaled_dot_product_attention(fresh, keys, values)


def assign_then_attend(fresh, keys, values, at):
    keys[:, :, at], values[:, :, at] = fresh, fresh
    return F.scaled_dot_product_attention(fresh, keys, values)


def caches(at, dtype=torch.int64):
    return of(F32, 1, 2, 1, 16), of(F32, 1, 2, 8, 16), of(F32, 1, 2, 8, 16), torch.tensor([at], dtype=dtype)


CALLS = {
    "codes as a weight": (lambda x, w: F.linear(x, w), of(F32, 4, 16), of(torch.int8, 8, 16)),
    "a narrower input": (lambda x, w: F.linear(x, w).relu(), of(BF16, 4, 16), of(F32, 8, 16)),
    "autocast turned off": (linear_with_autocast_off, of(BF16, 4, 16), of(F32, 8, 16)),
    "codes under autocast": (linear_under_autocast, of(F32, 4, 16), of(torch.int8, 8, 16)),
    "float64 under autocast": (linear_under_autocast, of(F32, 4, 16), of(torch.float64, 8, 16)),
    "a narrower bias": (lambda x, w, b: torch.addmm(b, x, w.T), of(F32, 4, 16), of(F32, 8, 16), of(F16, 8)),
    "a dequantised weight": (
        lambda x, codes, scales: x @ (codes.float() * scales).T,
        *(of(BF16, 4, 32), of(torch.int8, 8, 32), of(F32, 8, 1)),
    ),
    "narrower scales": (
        lambda *given: torch._weight_int8pack_mm(*given),
        *(of(F32, 4, 32), of(torch.int8, 8, 32), of(BF16, 8)),
    ),
    "a narrower norm": (lambda x, w: F.layer_norm(x + x, (16,), w), of(F32, 4, 16), of(BF16, 16)),
    "narrower statistics": (lambda x, mean: F.batch_norm(x, mean, mean).relu(), of(F32, 4, 16), of(BF16, 16)),
    "a fill that overflows": (lambda x: (x * 2).masked_fill(x > 2, -1e9).softmax(-1), of(F16, 4, 16)),
    "a difference of bools": (lambda x, mask: (x - mask) * 2, of(F32, 4, 16), of(torch.bool, 4, 16)),
    "int32 positions": (copy_then_attend, *caches(1, torch.int32)),
}


@pytest.mark.parametrize("name", CALLS)
def test_operands_that_eager_rejects(name):
    function, *args = CALLS[name]
    with pytest.raises(RuntimeError) as eager:
        function(*args)
    fast = compiled(function)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=re.escape(str(eager.value)[:20])):
            fast(*args)


def test_autocast_still_reconciles_floats():
    assert assert_like_eager(linear_under_autocast, of(F16, 4, 16), of(F32, 8, 16)).ops["linear"] == 1


@pytest.mark.parametrize(
    ("step", "at"), [(copy_then_attend, -1), (copy_then_attend, 8), (assign_then_attend, -9), (assign_then_attend, 8)]
)
def test_a_position_out_of_range_in_a_replay(step, at):
    fast, (fresh, keys, values, valid) = compiled(step), caches(1)
    for _ in range(2):
        fast(fresh, keys, values, valid)
    before = keys.clone()
    with pytest.raises(IndexError):
        fast(fresh + 1, keys, values, torch.tensor([at]))
    assert torch.equal(keys, before)
    torch.testing.assert_close(fast(fresh, keys, values, valid), step(fresh, keys, values, valid))


def test_a_token_out_of_range_in_a_replay():
    fast = compiled(torch.nn.Sequential(torch.nn.Embedding(8, 16), torch.nn.RMSNorm(16)))
    for _ in range(2):
        fast(torch.tensor([7]))
    with pytest.raises(IndexError):
        fast(torch.tensor([8]))
