"""Decode context parallelism: ranks take turns at holding runs of a request's keys. Nothing here reads on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group


def attend_to_own_keys(
    attend: Callable[..., Tensor], query: Tensor, step: Any, run_length: int
) -> tuple[Tensor, Tensor]:
    """This rank's part of causal attention, and its log-sum-exp. Each token is a request of its own."""
    group, tokens = get_dcp_group(), torch.arange(len(query) + 1, dtype=torch.int32)
    ends = step.query_start_loc[1 : len(step.seq_lens) + 1]
    request = torch.searchsorted(ends, tokens[:-1], right=True).clamp(max=len(ends) - 1)
    later = ends.index_select(0, request) - tokens[1:]
    seen = (step.seq_lens.index_select(0, request) - later).clamp(min=0) * (later >= 0)
    cycle = run_length * group.world_size
    local_lengths = seen // cycle * run_length + (seen % cycle - group.rank_in_group * run_length).clamp(0, run_length)
    log_sums = torch.empty(query.shape[:2], dtype=torch.float32)
    return attend(step.block_table.index_select(0, request), local_lengths, tokens, log_sums=log_sums[None]), log_sums


def merge(attended: Tensor, log_sums: Tensor) -> Tensor:
    """The whole attention of this rank's own heads."""
    group = get_dcp_group()
    parts = group.all_gather(torch.cat((attended.float(), log_sums[..., None]), dim=-1)[None], dim=0)
    parts = parts.chunk(group.world_size, dim=2)[group.rank_in_group]
    # No rank has a key for a padding token.
    return (parts[..., :-1] * parts[..., -1:].softmax(0).nan_to_num()).sum(0)
