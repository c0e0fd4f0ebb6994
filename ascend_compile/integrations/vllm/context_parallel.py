"""Decode context parallelism: ranks take turns at holding runs of a request's keys. Nothing here reads on the host."""

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group


def own_keys_by_token(
    block_table: Tensor, lengths: Tensor, query_starts: Tensor, tokens: int, run_length: int
) -> tuple[Tensor, Tensor]:
    """For each token as a request of its own: its row of the table, and how many of this rank's keys it sees."""
    group, after = get_dcp_group(), torch.arange(1, tokens + 1, dtype=torch.int32, device=lengths.device)
    ends = query_starts[1 : lengths.shape[0] + 1]
    request = (after[:, None] > ends).sum(-1).clamp(max=lengths.shape[0] - 1)
    later = ends.index_select(0, request) - after
    seen = (lengths.index_select(0, request) - later).clamp(min=0) * (later >= 0)
    cycle = run_length * group.world_size
    own = seen // cycle * run_length + (seen % cycle - group.rank_in_group * run_length).clamp(0, run_length)
    return block_table.index_select(0, request), own


def merge(attended: Tensor, log_sums: Tensor) -> Tensor:
    """From each rank's attention of all heads to its own keys, the whole attention of this rank's own heads."""
    group = get_dcp_group()
    parts = group.all_gather(torch.cat((attended.float(), log_sums[..., None]), dim=-1)[None], dim=0)
    parts = parts.chunk(group.world_size, dim=2)[group.rank_in_group]
    # No rank has a key for a padding token.
    return (parts[..., :-1] * parts[..., -1:].softmax(0).nan_to_num()).sum(0).to(attended.dtype)
