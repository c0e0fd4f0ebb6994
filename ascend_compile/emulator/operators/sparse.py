"""DeepSeek's sparse attention as vllm-ascend calls it: the indexer, and attention to the keys that it chose."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ascend_compile.emulator.operators.attention import attend
from ascend_compile.emulator.operators.kv_cache import read_pages
from ascend_compile.emulator.operators.registry import covers_only, require, require_dense_pages, stand_in

_UNMASKED, _CAUSAL = 0, 3


def _tokens(query_ends: Tensor, lengths: Tensor, sparse_mode: int) -> Iterator[tuple[int, int, int]]:
    """Each token with its request, and the number of keys that it may see."""
    covers_only(sparse_mode in (_UNMASKED, _CAUSAL), "the sparse modes 0 and 3")
    ends = query_ends.tolist()
    for request, (begin, end, length) in enumerate(zip([0, *ends], ends, lengths.tolist(), strict=False)):
        for token in range(begin, end):
            yield token, request, max(0, length - (end - 1 - token) * (sparse_mode == _CAUSAL))


@stand_in()
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = _CAUSAL,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """The best positions first, and -1 where a token has fewer."""
    covers_only((layout_query, layout_key) == ("TND", "PA_BSND"), "a run of tokens over a paged cache")
    require(query.shape[2] == 128 and query.shape[1] <= 64, "at most 64 heads, of 128 channels")
    require_dense_pages(key=key)
    indices = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    values = torch.full(indices.shape, -torch.inf, dtype=query.dtype)
    for token, request, seen in _tokens(actual_seq_lengths_query, actual_seq_lengths_key, sparse_mode):
        keys = read_pages(key, block_table[request], seen)[:, 0].float()
        best = (weights[token].float() @ (query[token].float() @ keys.T).relu()).topk(min(seen, sparse_count))
        values[token, 0, : len(best.values)], indices[token, 0, : len(best.values)] = best
    return indices, values if return_value else torch.empty(0)


@stand_in("_C_ascend::npu_sparse_flash_attention")
def sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale: float,
    *,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = _CAUSAL,
    attention_mode: int = 2,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each softmax's largest score and its sum. Their log-sum-exp is all that a caller can use."""
    covers_only(
        (layout_query, layout_kv, sparse_block_size, attention_mode) == ("TND", "PA_BSND", 1, 2),
        "paged MLA of a run of tokens, with single keys chosen",
    )
    require_dense_pages(key=key, value=value, key_rope=key_rope)
    results, log_sums = torch.zeros_like(query), torch.full((1, *query.shape[:2]), -torch.inf)
    for token, request, seen in _tokens(actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode):
        given = sparse_indices[token, 0].long()
        # The kernel stops at the first -1.
        if len(chosen := given[(given >= 0).cummin(0).values & (given < seen)]):
            keys, rotary_keys, values = (
                read_pages(each, block_table[request], seen)[chosen] for each in (key, key_rope, value)
            )
            whole_query = torch.cat((query[token], query_rope[token]), -1)[None]
            result, log_sum = attend(whole_query, torch.cat((keys, rotary_keys), -1), values, scale)
            results[token], log_sums[0, token] = result[0], log_sum.flatten()
    statistics = (log_sums, torch.ones_like(log_sums)) if return_softmax_lse else (torch.empty(0),) * 2
    return results, *statistics
