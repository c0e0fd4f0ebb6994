"""The vendor's attention as it is usually called: with each request's length as a Python integer."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.cost import Cost, paged_reads
from ascend_compile.targets.npu import vendor


def _attend_by_host_lengths(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    table: Tensor | None,
    host_lengths: Tensor,
    host_query_starts: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    starts = host_query_starts.tolist()
    requests = [
        index for index, length in enumerate(host_lengths.tolist()) if length and starts[index + 1] > starts[index]
    ]
    if not requests:
        return torch.zeros_like(query)
    # Tokens of a padding request before the last real one would be taken for the next request's.
    if sum(starts[index + 1] - starts[index] for index in requests) != (tokens := starts[requests[-1] + 1]):
        raise ValueError("Attention by host lengths needs every padding token to follow the real ones")
    ends = [starts[index + 1] for index in requests]
    paging: dict[str, Any]
    if table is None:
        keys = key_cache[0, :tokens].contiguous(), value_cache[0, :tokens].contiguous()
        paging = {"actual_seq_kvlen": ends}
    else:
        keys = key_cache.flatten(2), value_cache.flatten(2)
        rows = table[: len(requests)] if requests[-1] == len(requests) - 1 else table[requests]
        lengths, block_size = host_lengths[requests], key_cache.shape[1]
        first_positions = lengths - host_query_starts.diff()[requests]
        if window and (skipped := (first_positions - (window - 1)).clamp(min=0) // block_size).any():
            # Blocks that have left the window may be another request's by now, and a weight of 0 silences no NaN.
            pages = (torch.arange(rows.shape[1]) + skipped[:, None]).clamp(max=rows.shape[1] - 1)
            rows, lengths = rows.gather(1, pages.to(rows.device)), lengths - skipped * block_size
        paging = {"actual_seq_kvlen": lengths.tolist(), "block_table": rows, "block_size": block_size}
    band = {"pre_tokens": window - 1, "next_tokens": 0 if causal else window - 1} if window else {}
    attended = vendor.npu_fused_infer_attention_score_v2(
        query[:tokens],
        *keys,
        num_query_heads=query.shape[1],
        num_key_value_heads=key_cache.shape[2],
        softmax_scale=scale,
        input_layout="TND",
        actual_seq_qlen=ends,
        atten_mask=mask,
        learnable_sink=sinks,
        sparse_mode=4 if window else 3 if causal else 0,
        **paging,
        **band,
    )[0]
    return attended if tokens == len(query) else torch.cat((attended, torch.zeros_like(query[tokens:])))


by_host_lengths = vendor.define(
    "attention_by_host_lengths",
    lambda query, *_: query.new_empty(query.shape),
    _attend_by_host_lengths,
    cost=Cost(paged_reads("key_cache", "value_cache")),
)
