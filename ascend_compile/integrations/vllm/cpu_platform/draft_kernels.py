"""The kernels with which vLLM proposes draft tokens, and prepares the steps of a draft model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ascend_compile.integrations.vllm.cpu_platform.launcher import Array


def earlier_copies(text: Array, longest: int) -> Iterator[tuple[int, Array]]:
    """For each length at which the text's last tokens also stand earlier in it, where those copies end."""
    ends = np.arange(1, len(text))
    for length in range(1, min(longest, len(text)) + 1):
        ends = ends[ends >= length]
        ends = ends[text[ends - length] == text[-length]]
        if not len(ends):
            return
        yield length, ends


def find_ngrams(
    grid: Any,
    token_ids: Array,
    idx_mapping: Array,
    total_len: Array,
    num_sampled: Array,
    scratch: Array,
    l: int,  # noqa: E741 - upstream's name for the longest text
    min_n: int,
    max_n: int,
    block_l: int,
) -> None:
    """For each block of starts, the longest and then the latest earlier copy of the text's end."""
    scratch[: grid[0]] = 0
    for request, state in enumerate(idx_mapping[: grid[0]]):
        text = token_ids[state, : total_len[state] if num_sampled[request] > 0 else 0]
        for length, ends in earlier_copies(text, max_n):
            if length >= min_n:
                starts = ends - length
                np.maximum.at(scratch[request], starts // block_l, length * (l + 1) + starts + 1)


def copy_what_followed(
    grid: Any,
    token_ids: Array,
    idx_mapping: Array,
    total_len: Array,
    num_sampled: Array,
    last_sampled: Array,
    scratch: Array,
    drafts: Array,
    l: int,  # noqa: E741 - upstream's name for the longest text
) -> None:
    for request, state in enumerate(idx_mapping[: grid[0]]):
        drafts[request] = last_sampled[state]
        if (score := scratch[request].max()) and num_sampled[request] > 0:
            followed = token_ids[state, sum(divmod(score - 1, l + 1)) : total_len[state]][: drafts.shape[1]]
            drafts[request, : len(followed)] = followed


def gather_drafts(
    grid: Any,
    draft_sampled: Array,
    pos: Array,
    input_ids: Array,
    positions: Array,
    logits_indices: Array,
    expanded_idx_mapping: Array,
    expanded_local_pos: Array,
    prefill_len: Array,
    num_logits: int,
) -> None:
    pos[:] = positions[logits_indices]
    is_placeholder = (expanded_local_pos[:num_logits] > 0) & (
        pos - expanded_local_pos[:num_logits] < prefill_len[expanded_idx_mapping[:num_logits]]
    )
    draft_sampled[:] = np.where(is_placeholder, -1, input_ids[logits_indices])


def flatten_sampled(grid: Any, flat_sampled: Array, sampled: Array, num_sampled: Array, cu_num_logits: Array) -> None:
    for tokens, count, start in zip(sampled, num_sampled, cu_num_logits[: grid[0]], strict=False):
        flat_sampled[start : start + count] = tokens[:count]


def shift_the_targets_inputs(
    grid: Any,
    last_token_indices: Array,
    draft_current_step: Array,
    draft_input_ids: Array,
    draft_positions: Array,
    draft_query_start_loc: Array,
    draft_seq_lens: Array,
    target_input_ids: Array,
    target_positions: Array,
    idx_mapping: Array,
    last_sampled: Array,
    next_prefill_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array,
    seq_lens: Array,
    max_num_reqs: int,
) -> None:
    (count,) = grid
    for request, state in enumerate(idx_mapping[:count]):
        begin, end = query_start_loc[request], query_start_loc[request + 1] - num_rejected[request]
        draft_input_ids[begin : end - 1] = target_input_ids[begin + 1 : end]
        draft_input_ids[end - 1] = (last_sampled if num_sampled[request] > 0 else next_prefill_tokens).flat[state]
        draft_positions[begin:end], last_token_indices[request] = target_positions[begin:end], end - 1
    draft_query_start_loc[:count], draft_query_start_loc[count : max_num_reqs + 1] = (
        query_start_loc[:count],
        query_start_loc[count],
    )
    draft_seq_lens[:count] = seq_lens[:count]
    draft_current_step[...] = draft_seq_lens[count:max_num_reqs] = last_token_indices[count:max_num_reqs] = 0


def start_drafting(
    grid: Any,
    draft_tokens: Array,
    target_seq_lens: Array,
    num_rejected: Array,
    input_ids: Array,
    positions: Array,
    sample_src_positions: Array,
    query_start_loc: Array,
    seq_lens: Array,
    max_model_len: int,
    max_num_reqs: int,
    advance_draft_positions: bool,
) -> None:
    count = grid[0] - 1
    query_start_loc[: max_num_reqs + 1] = np.arange(max_num_reqs + 1).clip(max=count)
    input_ids[:count] = draft_tokens[:count]
    sample_src_positions[:count] += 1
    seq_lens[:count], seq_lens[count:max_num_reqs] = target_seq_lens[:count] - num_rejected[:count], 0
    if advance_draft_positions:
        _advance(positions[:count], seq_lens[:count], max_model_len)


def _advance(positions: Array, lengths: Array, longest_text: int) -> None:
    np.minimum(positions + 1, longest_text - 1, out=positions)
    np.minimum(lengths + 1, longest_text, out=lengths)


def feed_a_draft_back(
    grid: Any,
    output_draft_tokens: Array,
    next_input_hidden_states: Tensor,
    input_ids: Array,
    positions: Array,
    sample_src_positions: Array,
    seq_lens: Array,
    draft_tokens: Array,
    current_draft_step: Array,
    hidden_states: Tensor,
    hidden_size: int,
    max_model_len: Array,
    num_speculative_steps: int,
    advance_draft_positions: bool,
) -> None:
    (count,) = grid
    output_draft_tokens[:count, current_draft_step.item()] = draft_tokens[:count]
    if current_draft_step.item() < num_speculative_steps - 1:
        sample_src_positions[:count] += 1
        input_ids[:count], next_input_hidden_states[:count, :hidden_size] = (
            draft_tokens[:count],
            hidden_states[:count, :hidden_size],
        )
        if advance_draft_positions:
            _advance(positions[:count], seq_lens[:count], max_model_len.item())


def append_the_sampled_token(
    grid: Any,
    target_input_ids: Array,
    target_positions: Array,
    last_sampled: Array,
    idx_mapping: Array,
    out_input_ids: Array,
    out_positions: Array,
    last_token_indices: Array,
    out_query_start_loc: Array,
    out_seq_lens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    num_rejected: Array,
    max_num_reqs: int,
    max_model_len: int,
) -> None:
    (count,) = grid
    out_query_start_loc[: count + 1] = query_start_loc[: count + 1] + np.arange(count + 1)
    out_query_start_loc[count : max_num_reqs + 1] = out_query_start_loc[count]
    for request, state in enumerate(idx_mapping[:count]):
        kept = target_input_ids[query_start_loc[request] : query_start_loc[request + 1] - num_rejected[request]]
        begin, end = out_query_start_loc[request : request + 2]
        last_token_indices[request] = last = begin + len(kept)
        out_input_ids[begin:last], out_input_ids[last], out_input_ids[last + 1 : end] = (
            kept,
            last_sampled.flat[state],
            0,
        )
        out_positions[begin:end] = np.minimum(
            target_positions[query_start_loc[request]] + np.arange(end - begin), max_model_len - 1
        )
    out_seq_lens[:count] = np.minimum(seq_lens[:count] + 1, max_model_len)
    out_seq_lens[count:max_num_reqs] = last_token_indices[count:max_num_reqs] = 0


def note_accepted_counts(grid: Any, idx_mapping: Array, num_sampled: Array, num_accepted: Array) -> None:
    rows = np.flatnonzero(idx_mapping[: grid[0]] >= 0)
    num_accepted[idx_mapping[rows]] = num_sampled[rows].clip(min=1)


def note_accepted_count(grid: Any, idx_mapping: Array, num_accepted: Array, num_sampled: int) -> None:
    num_accepted[idx_mapping[np.flatnonzero(idx_mapping[: grid[0]] >= 0)]] = num_sampled
