"""No route reads what a request does not own, writes where it was not told to, or loses eager's exact cases."""

import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from ascend_compile.ops.paged import sample_step
from ascend_compile.options import GRAPH_MODES
from tests.npu.support import Compiled, on_card, target


def routes_of(op, args):
    found = (each for mode in GRAPH_MODES for each in target("A2", mode).serving(ops.Call(op, args)))
    return {each.name: each for each in found}


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("token_major", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(tokens, kv_heads, token_major):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    heads = [torch.randn(2, *sizes, 16).half() for sizes in ((4, tokens), (kv_heads, 9), (kv_heads, 9))]
    heads = [each.transpose(1, 2).contiguous().transpose(1, 2) if token_major else each for each in heads]
    mask = torch.arange(9) < torch.tensor([0, 5]).view(2, 1, 1, 1)
    compiled = Compiled(attend)
    result = compiled(*on_card([*heads, mask])).cpu()
    assert compiled.report["routes"] == {"fused_infer_attention": 1}
    assert not result[0].any()
    torch.testing.assert_close(result, attend(*heads, mask), rtol=0, atol=2e-3)


def dense_writes():
    """Each call has caches of 16 positions, and writes one."""
    yield ops.dense_write, [*torch.randn(2, 2, 2, 1, 64).half(), *torch.randn(2, 2, 2, 16, 64).half(), None]
    *_, (x, *prolog) = ops.mla_prolog.samples(torch.bfloat16)
    yield (
        ops.mla_prolog,
        [x[:, :1], *prolog[:6], *(each[:, :1] for each in prolog[6:8]), *prolog[8:10], None, *prolog[11:]],
    )


@pytest.mark.parametrize("position", [-1, 16])
def test_a_write_outside_a_dense_cache_is_an_error_and_lands_nowhere(position):
    tried = set()
    for op, operands in dense_writes():
        args = [torch.tensor([position]) if each is None else each for each in operands]
        for name, route in routes_of(op, args).items():
            given = on_card(args)
            with pytest.raises((IndexError, RuntimeError), match=r"out of (range|(DATA )?bounds)"):
                route.run(*given)
            assert all(torch.equal(given[index].cpu(), args[index]) for index in op.written), name
            tried.add(name)
    assert tried >= {
        "scatter_pa_kv_cache",
        "scatter_update",
        "scatter_nd_update",
        "mla_prolog_v3",
        "kv_rmsnorm_rope_cache",
    }


@pytest.mark.parametrize("window", [0, 20])
def test_no_route_of_paged_attention_needs_a_finite_cache(window):
    requests, block_size = [(1, 300), (2, 9), (1, 140)], 128
    query, _, _, *caches, _, table, lengths, starts = sample_step(torch.float16, requests, head_size=128)
    # Only pages that a request can see are its own, and of those only the slots that it has written.
    poisoned = [torch.full((4 * len(each), *each.shape[1:]), torch.nan, dtype=each.dtype) for each in caches]
    for row, (count, length) in zip(table, requests, strict=True):
        first_page = max(length - count - window + 1, 0) // block_size if window else 0
        positions = torch.arange(first_page * block_size, length)
        for cache in poisoned:
            cache[row[positions // block_size], positions % block_size] = torch.randn(
                len(positions), *cache.shape[2:]
            ).half()
    args = query, *poisoned, table, lengths, starts, None, 0.1, True, window, 0.0
    routes = routes_of(ops.paged_attention, args)
    assert routes.keys() >= {"constant_length_attention", "tensor_length_attention", "host_length_attention"}
    expected = ops.paged_attention.reference(query, *(each.nan_to_num() for each in poisoned), *args[3:])
    for name, route in routes.items():
        result = route.run(*on_card(args)).cpu()
        torch.testing.assert_close(result, expected, rtol=0, atol=5e-3, msg=lambda error, name=name: f"{name}: {error}")
