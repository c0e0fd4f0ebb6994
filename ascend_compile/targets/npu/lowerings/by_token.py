"""Paged attention with each token as a batch entry of its own, worked out on the device."""

import torch
from torch import Tensor

from ascend_compile.rewrite.inline import once_per_step


@once_per_step
def tokens_as_rows(lengths: Tensor, query_starts: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its request, its position and its request's length. Padding sees one key of the last request.

    Each token is then a batch entry with one query, which serves decode, drafts and mixed batches alike.
    """
    requests, token = lengths.shape[0], torch.arange(tokens, device=lengths.device)
    ends = query_starts[1 : requests + 1].long()
    request = (token[:, None] >= query_starts[None, :requests]).sum(-1).clamp(min=1) - 1
    length = lengths.long().index_select(0, request).clamp(min=1)
    position = torch.minimum(length + token - ends.index_select(0, request), length - 1).clamp(min=0)
    return request, position, length


@once_per_step
def table_by_token(table: Tensor, request: Tensor) -> Tensor:
    return table.int().index_select(0, request)


@once_per_step
def hidden_keys(position: Tensor, length: Tensor, count: int, causal: bool, window: int) -> Tensor:
    """[token, 1, 1, key], true where the key is not seen."""
    keys = torch.arange(count, device=position.device)[None]
    hidden = keys > (position if causal else length - 1)[:, None]
    if window:
        hidden = hidden | ((keys - position[:, None]).abs() >= window)
    return hidden[:, None, None]


@once_per_step
def from_first_visible_page(
    table: Tensor, position: Tensor, length: Tensor, window: int, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The three without the pages that have left the window, whose blocks may be another request's by now."""
    skipped = (position - (window - 1)).clamp(min=0) // block_size
    pages = torch.arange(table.shape[1], device=table.device) + skipped[:, None]
    skipped_keys = skipped * block_size
    return table.gather(1, pages.clamp(max=table.shape[1] - 1)), position - skipped_keys, length - skipped_keys


@once_per_step
def visible_length(position: Tensor) -> Tensor:
    return position + 1


def gather_for_each_token(
    query: Tensor, table: Tensor, lengths: Tensor, query_starts: Tensor, causal: bool, window: int, *caches: Tensor
) -> list[Tensor]:
    """Which keys are hidden, then what each cache holds of each token's request."""
    request, position, length = tokens_as_rows(lengths, query_starts, query.shape[0])
    ids, count = table_by_token(table, request).flatten(), table.shape[1] * caches[0].shape[1]
    gathered = (cache.index_select(0, ids).reshape(query.shape[0], count, *cache.shape[2:]) for cache in caches)
    return [hidden_keys(position, length, count, causal, window), *gathered]


def attend_to_gathered(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    hidden: Tensor,
    scale: float,
    sinks: Tensor | None = None,
    softcap: float = 0,
) -> Tensor:
    (tokens, heads, _), kv_heads = query.shape, keys.shape[2]
    grouped = query.reshape(tokens, kv_heads, heads // kv_heads, -1)
    scores = (grouped.float() @ keys.permute(0, 2, 3, 1).float()) * scale
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float().view(1, kv_heads, -1, 1).expand(tokens, -1, -1, -1)), dim=-1)
    weights = scores.softmax(-1)[..., : hidden.shape[-1]].to(query.dtype)
    # A weight of 0 does not silence a NaN in a slot that was never written.
    return (weights @ values.transpose(1, 2).masked_fill(hidden.transpose(2, 3), 0)).reshape(tokens, heads, -1)
