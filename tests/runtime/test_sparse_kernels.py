"""The indexer, and the forms of paged attention that only vLLM's layers ask for."""

import pytest
import torch

from ascend_compile.targets.cpu.lowerings import paged

BLOCK, LENGTHS = 4, [37, 1, 0, 8]


def pages(*row_shape, dtype=torch.float32):
    """A shuffled cache with NaN past each request's end, its block table, and each request's rows in order."""
    cache, table = torch.full((40, BLOCK, *row_shape), torch.nan, dtype=dtype), torch.randperm(40).view(4, 10).int()
    rows = [torch.randn(length, *row_shape).to(dtype) for length in LENGTHS]
    for blocks, each in zip(table, rows, strict=True):
        cache[blocks[torch.arange(len(each)) // BLOCK], torch.arange(len(each)) % BLOCK] = each
    return cache, table, rows


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "size"), [(24, 16), (29, 70)])
def test_the_indexer_keeps_each_token_s_best_keys_in_order(dtype, heads, size):
    (cache, table, rows), indices = pages(size, dtype=dtype), torch.empty(4, 6, dtype=torch.int32)
    query, weights = torch.randn(4, heads, size).to(dtype), torch.randn(4, heads)
    scores = paged.indexer(indices, query, weights, cache, table, torch.tensor(LENGTHS))
    for token, keys in enumerate(rows):
        expected = weights[token] @ (query[token].float() @ keys.float().T).relu()
        chosen = expected.topk(min(6, len(keys))).indices.sort().values
        assert indices[token].tolist() == chosen.tolist() + [-1] * (6 - len(chosen))
        torch.testing.assert_close(scores[token, : len(chosen)], expected[chosen], rtol=1e-4, atol=1e-3)


def test_the_indexer_refuses_a_block_outside_the_cache():
    (cache, table, _), indices = pages(16), torch.empty(4, 6, dtype=torch.int32)
    with pytest.raises(Exception, match="block id"):
        paged.indexer(indices, torch.randn(4, 2, 16), torch.randn(4, 2), cache, table + 40, torch.tensor(LENGTHS))


SLOPES = torch.tensor([0.5, 0.1, 0.02, 0.0])
CHOSEN = torch.tensor([[0, 5, 6, 20, 36], [0, -1, -1, -1, -1], [-1] * 5, [1, 7, -1, -1, -1]], dtype=torch.int32)
BIASES = {
    "alibi_slopes": (SLOPES, lambda _, keys: SLOPES[:, None] * (keys - keys[-1])),
    "chunk": (16, lambda _, keys: (keys // 16 == keys[-1] // 16).log()),
    "topk_indices": (CHOSEN, lambda request, keys: torch.isin(keys, CHOSEN[request]).log()),
}


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("name", BIASES)
def test_attention_sees_the_keys_that_the_variant_says(name):
    (cache, table, rows), query, (value, bias) = pages(1, 24), torch.randn(4, 4, 24), BIASES[name]
    metadata = table, torch.tensor(LENGTHS), torch.arange(5)
    attended = paged.paged_attention(query, cache, cache, *metadata, None, 0.3, True, 0, 0.0, **{name: value})
    for request in (0, 1, 3):
        keys = rows[request][:, 0]
        scores = 0.3 * query[request] @ keys.T + bias(request, torch.arange(len(keys)))
        torch.testing.assert_close(attended[request], scores.softmax(-1) @ keys, rtol=1e-4, atol=1e-5)
