"""The kernels with which vLLM's model runner lays out a step, and books its results.

Parameters have upstream's names. A `state` is a request's row in the runner's tables, which `idx_mapping` gives.
"""

from typing import Any

import numpy as np
from torch import Tensor

from ascend_compile.integrations.vllm.cpu_platform.launcher import Array, table_row


def apply_writes(
    grid: Any,
    output: Any,
    output_stride: Any,
    write_indices: Array,
    write_starts: Array,
    write_contents: Any,
    write_cu_lens: Array,
    write_group_ids: Any,
) -> None:
    begin = 0
    target: Any
    for write, end in enumerate(write_cu_lens[: grid[0]].tolist()):
        row, start = int(write_indices[write]), int(write_starts[write])
        if write_group_ids is not None:
            target = table_row(output[write_group_ids[write]], output_stride[write_group_ids[write]], row)
        else:
            target, start = (
                output.view(-1) if isinstance(output, Tensor) else output.reshape(-1),
                row * output_stride + start,
            )
        target[start : start + end - begin] = write_contents[begin:end]
        begin = end


def gather_prompt_tokens(
    grid: Any,
    input_ids: Array,
    next_prefill_tokens: Array,
    num_lookahead: int,
    idx_mapping: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    prefill_lens: Array,
    num_computed_tokens: Array,
) -> None:
    for request, state in enumerate(idx_mapping.tolist()):
        remaining = all_token_ids[state, num_computed_tokens[state] :]
        if (left := prefill_lens[state] - num_computed_tokens[state]) > 0:
            begin, end = query_start_loc[request : request + 2]
            input_ids[begin:end] = remaining[: end - begin]
            upcoming = remaining[end - begin : left][:num_lookahead]
            next_prefill_tokens[:, state] = 0
            next_prefill_tokens[: len(upcoming), state] = upcoming


def number_positions(
    grid: Any, pos: Array, seq_lens: Array, idx_mapping: Array, query_start_loc: Array, num_computed_tokens: Array
) -> None:
    starts, known = query_start_loc[: len(idx_mapping) + 1], num_computed_tokens[idx_mapping]
    counts = starts[1:] - starts[:-1]
    seq_lens[: len(idx_mapping)] = known + counts
    seq_lens[len(idx_mapping) :] = 0
    pos[starts[0] : starts[-1]] = np.arange(starts[0], starts[-1]) + (known - starts[:-1]).repeat(counts)


def place_sampled_and_draft_tokens(
    grid: Any,
    input_ids: Array,
    idx_mapping: Array,
    last_sampled_tokens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_len: Array,
    draft_tokens: Array,
    cu_num_logits: Array,
    logits_indices: Array,
    num_new_sampled_tokens: int,
) -> None:
    ends, bounds = query_start_loc[1:].tolist(), cu_num_logits.tolist()
    for request, state in enumerate(idx_mapping.tolist()):
        end, count = ends[request], bounds[request + 1] - bounds[request]
        logits_indices[bounds[request] : bounds[request + 1]] = range(end - count, end)
        generated = seq_lens[request] - prefill_len[state]
        if generated > 0 and num_new_sampled_tokens and generated >= count:
            input_ids[end - count] = last_sampled_tokens.flat[state]
        if generated > 0 and (drafted := count - num_new_sampled_tokens) > 0:
            input_ids[end - drafted : end] = draft_tokens[state, :drafted]


def count_rejected(
    grid: Any,
    num_sampled: Array,
    num_rejected: Array,
    seq_lens: Array,
    cu_num_logits: Array,
    idx_mapping: Array,
    prefill_len: Array,
    is_single_token: bool,
) -> None:
    count = len(idx_mapping)
    prefilled = seq_lens[:count] >= prefill_len[idx_mapping]
    num_sampled[:count] = prefilled if is_single_token else num_sampled[:count] * prefilled
    num_rejected[:count] = (cu_num_logits[1 : count + 1] - cu_num_logits[:count] - num_sampled[:count]) * prefilled


def book_step(
    grid: Any,
    idx_mapping: Array,
    num_computed_tokens: Array,
    last_sampled_tokens: Array,
    output_bin_counts: Array | None,
    sampled_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array | None,
    all_token_ids: Array,
    total_len: Array,
    draft_tokens: Array | None,
    draft_tokens_out: Array,
) -> None:
    for request, state in enumerate(idx_mapping.tolist()):
        if state < 0:
            continue
        if draft_tokens is not None:
            draft_tokens_out[state] = draft_tokens[request]
        for token in sampled_tokens[request, : num_sampled[request]].tolist():
            # A request that has reached the model's last position still samples, and then ends.
            if total_len[state] < all_token_ids.shape[1]:
                all_token_ids[state, total_len[state]] = token
            last_sampled_tokens.flat[state] = token
            total_len[state] += 1
            if output_bin_counts is not None:
                output_bin_counts[state, token] += 1
        fed = 0 if query_start_loc is None else query_start_loc[request + 1] - query_start_loc[request]
        num_computed_tokens[state] += fed - num_rejected[request]


def book_computed_tokens(grid: Any, idx_mapping: Array, num_computed_tokens: Array, query_start_loc: Array) -> None:
    num_computed_tokens[idx_mapping] += np.diff(query_start_loc[: len(idx_mapping) + 1])


def states_by_logit(
    grid: Any, idx_mapping: Array, expanded_idx_mapping: Array, expanded_local_pos: Array, cu_num_logits: Array
) -> None:
    starts = cu_num_logits[: len(idx_mapping) + 1]
    expanded_idx_mapping[: starts[-1]] = idx_mapping.repeat(np.diff(starts))
    expanded_local_pos[: starts[-1]] = np.arange(starts[-1]) - starts[:-1].repeat(np.diff(starts))


def gather_block_tables(
    grid: Any,
    batch_idx_to_req_idx: Array,
    src_block_table_ptrs: Array,
    dst_block_table_ptrs: Array,
    block_table_strides: Array,
    num_blocks: Array,
    num_reqs: int,
    num_computed_tokens: Array,
    sliding_window_reach: Array,
    block_sizes: Array,
    mask_sliding_window: bool,
) -> None:
    for group in range(grid[0]):
        for request in range(grid[1]):
            row = table_row(dst_block_table_ptrs[group], block_table_strides[group], request)
            if request >= num_reqs:
                row[:] = 0
                continue
            state = batch_idx_to_req_idx[request]
            count = num_blocks[group, state]
            row[:count] = table_row(src_block_table_ptrs[group], block_table_strides[group], state)[:count]
            if mask_sliding_window and sliding_window_reach[group] > 0:
                row[
                    : min(count, max(num_computed_tokens[state] - sliding_window_reach[group], 0) // block_sizes[group])
                ] = 0


def compute_slots(
    grid: Any,
    idx_mapping: Array,
    query_start_loc: Array,
    pos: Array,
    block_table_ptrs: Array,
    block_table_strides: Array,
    block_sizes: Array,
    slot_mapping_enabled: Array,
    dcp_sharded: Array,
    slot_mappings: Array,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    pad_id: int,
) -> None:
    starts = query_start_loc[: len(idx_mapping) + 1].tolist()
    slot_mappings[: grid[0], starts[0] :] = pad_id
    for group in np.flatnonzero(slot_mapping_enabled[: grid[0]]):
        size = int(block_sizes[group])
        for request, state in enumerate(idx_mapping.tolist()):
            if state < 0:
                continue
            tokens = slice(starts[request], starts[request + 1])
            local, ours = pos[tokens], ...
            if cp_size > 1 and dcp_sharded[group]:
                # Ranks take turns at runs of `cp_interleave` positions.
                ours = local % (size * cp_size) // cp_interleave % cp_size == cp_rank
                local = (local // (cp_interleave * cp_size) * cp_interleave + local % cp_interleave)[ours]
            blocks = table_row(block_table_ptrs[group], block_table_strides[group], state)[local // size]
            slot_mappings[group, tokens][ours] = blocks.astype(np.int64) * size + local % size


def zero_blocks(grid: Any, seg_addrs: Array, seg_block_strides: Array, seg_page_sizes: Array, block_ids: Array) -> None:
    for address, stride, size in zip(seg_addrs, seg_block_strides, seg_page_sizes, strict=True):
        for block in block_ids:
            table_row(address, stride, block)[:size] = 0
