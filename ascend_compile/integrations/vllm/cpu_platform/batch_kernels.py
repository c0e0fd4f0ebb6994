"""The kernels with which vLLM's model runner lays out a step, and books its results.

A `state` is a request's row in the runner's tables; `states` gives it for each request of the batch.
"""

from typing import Any

import numpy as np
from torch import Tensor

from ascend_compile.integrations.vllm.cpu_platform.launcher import Array, replaces, table_row


@replaces("buffer_utils._apply_write_kernel")
def apply_writes(
    grid: Any, output: Any, stride: Any, rows: Array, starts: Array, contents: Any, ends: Array, groups: Any, **_: Any
) -> None:
    begin = 0
    target: Any
    for write, end in enumerate(ends[: grid[0]].tolist()):
        row, start = int(rows[write]), int(starts[write])
        if groups is not None:
            target = table_row(output[groups[write]], stride[groups[write]], row)
        else:
            target, start = output.view(-1) if isinstance(output, Tensor) else output.reshape(-1), row * stride + start
        target[start : start + end - begin] = contents[begin:end]
        begin = end


@replaces("input_batch._prepare_prefill_inputs_kernel")
def gather_prompt_tokens(
    grid: Any,
    input_ids: Array,
    next_tokens: Array,
    _stride: int,
    lookahead: int,
    states: Array,
    query_starts: Array,
    tokens: Array,
    _tokens_stride: int,
    prefill_lengths: Array,
    computed: Array,
    **_: Any,
) -> None:
    for request, state in enumerate(states.tolist()):
        remaining = tokens[state, computed[state] :]
        if (left := prefill_lengths[state] - computed[state]) > 0:
            begin, end = query_starts[request : request + 2]
            input_ids[begin:end] = remaining[: end - begin]
            upcoming = remaining[end - begin : left][:lookahead]
            next_tokens[:, state] = 0
            next_tokens[: len(upcoming), state] = upcoming


@replaces("input_batch._prepare_pos_seq_lens_kernel")
def number_positions(
    grid: Any, positions: Array, lengths: Array, states: Array, query_starts: Array, computed: Array, *_: Any, **__: Any
) -> None:
    starts, known = query_starts[: len(states) + 1], computed[states]
    counts = starts[1:] - starts[:-1]
    lengths[: len(states)] = known + counts
    lengths[len(states) :] = 0
    positions[starts[0] : starts[-1]] = np.arange(starts[0], starts[-1]) + (known - starts[:-1]).repeat(counts)


@replaces("input_batch._combine_sampled_and_draft_tokens_kernel")
def place_sampled_and_draft_tokens(
    grid: Any,
    input_ids: Array,
    states: Array,
    last_sampled: Array,
    query_starts: Array,
    lengths: Array,
    prefill_lengths: Array,
    drafts: Array,
    _stride: int,
    logit_starts: Array,
    logit_tokens: Array,
    num_new_sampled_tokens: int,
    **_: Any,
) -> None:
    ends, bounds = query_starts[1:].tolist(), logit_starts.tolist()
    for request, state in enumerate(states.tolist()):
        end, count = ends[request], bounds[request + 1] - bounds[request]
        logit_tokens[bounds[request] : bounds[request + 1]] = range(end - count, end)
        generated = lengths[request] - prefill_lengths[state]
        if generated > 0 and num_new_sampled_tokens and generated >= count:
            input_ids[end - count] = last_sampled.flat[state]
        if generated > 0 and (drafted := count - num_new_sampled_tokens) > 0:
            input_ids[end - drafted : end] = drafts[state, :drafted]


@replaces("input_batch._get_num_sampled_and_rejected_kernel")
def count_rejected(
    grid: Any,
    sampled: Array,
    rejected: Array,
    lengths: Array,
    logit_starts: Array,
    states: Array,
    prefill_lengths: Array,
) -> None:
    count = len(states)
    prefilled = lengths[:count] >= prefill_lengths[states]
    sampled[:count] *= prefilled
    rejected[:count] = (logit_starts[1 : count + 1] - logit_starts[:count] - sampled[:count]) * prefilled


@replaces("input_batch._post_update_kernel")
def book_step(
    grid: Any,
    states: Array,
    computed: Array,
    last_sampled: Array,
    token_counts: Array | None,
    _counts_stride: int,
    sampled: Array,
    _sampled_stride: int,
    sampled_counts: Array,
    rejected_counts: Array,
    query_starts: Array | None,
    tokens: Array,
    _tokens_stride: int,
    totals: Array,
    drafts: Array | None,
    kept_drafts: Array,
    *_: Any,
    **__: Any,
) -> None:
    for request, state in enumerate(states.tolist()):
        if state < 0:
            continue
        if drafts is not None:
            kept_drafts[state] = drafts[request]
        for token in sampled[request, : sampled_counts[request]].tolist():
            # A request that has reached the model's last position still samples, and then ends.
            if totals[state] < tokens.shape[1]:
                tokens[state, totals[state]] = token
            last_sampled.flat[state] = token
            totals[state] += 1
            if token_counts is not None:
                token_counts[state, token] += 1
        fed = 0 if query_starts is None else query_starts[request + 1] - query_starts[request]
        computed[state] += fed - rejected_counts[request]


@replaces("input_batch._post_update_num_computed_tokens_kernel")
def book_computed_tokens(grid: Any, states: Array, computed: Array, query_starts: Array) -> None:
    computed[states] += np.diff(query_starts[: len(states) + 1])


@replaces("input_batch._expand_idx_mapping_kernel")
def states_by_logit(grid: Any, states: Array, expanded: Array, local: Array, logit_starts: Array, **_: Any) -> None:
    starts = logit_starts[: len(states) + 1]
    expanded[: starts[-1]] = states.repeat(np.diff(starts))
    local[: starts[-1]] = np.arange(starts[-1]) - starts[:-1].repeat(np.diff(starts))


@replaces("block_table._gather_block_tables_kernel")
def gather_block_tables(
    grid: Any,
    states: Array,
    sources: Array,
    targets: Array,
    strides: Array,
    block_counts: Array,
    _counts_stride: int,
    requests: int,
    computed: Array,
    window_reach: Array,
    block_sizes: Array,
    mask_sliding_window: bool,
    **_: Any,
) -> None:
    for group in range(grid[0]):
        for request in range(grid[1]):
            row = table_row(targets[group], strides[group], request)
            if request >= requests:
                row[:] = 0
                continue
            state = states[request]
            count = block_counts[group, state]
            row[:count] = table_row(sources[group], strides[group], state)[:count]
            if mask_sliding_window and window_reach[group] > 0:
                row[: min(count, max(computed[state] - window_reach[group], 0) // block_sizes[group])] = 0


@replaces("block_table._compute_slot_mappings_kernel")
def compute_slots(
    grid: Any,
    _most_tokens: int,
    states: Array,
    query_starts: Array,
    positions: Array,
    tables: Array,
    strides: Array,
    block_sizes: Array,
    enabled: Array,
    sharded: Array,
    slots: Array,
    _slots_stride: int,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    pad_id: int,
    **_: Any,
) -> None:
    starts = query_starts[: len(states) + 1].tolist()
    slots[: grid[0], starts[0] :] = pad_id
    for group in np.flatnonzero(enabled[: grid[0]]):
        size = int(block_sizes[group])
        for request, state in enumerate(states.tolist()):
            if state < 0:
                continue
            tokens = slice(starts[request], starts[request + 1])
            local, ours = positions[tokens], ...
            if cp_size > 1 and sharded[group]:
                # Ranks take turns at runs of `cp_interleave` positions.
                ours = local % (size * cp_size) // cp_interleave % cp_size == cp_rank
                local = (local // (cp_interleave * cp_size) * cp_interleave + local % cp_interleave)[ours]
            blocks = table_row(tables[group], strides[group], state)[local // size]
            slots[group, tokens][ours] = blocks.astype(np.int64) * size + local % size


@replaces("utils._zero_kv_blocks_kernel", package="vllm.v1.worker")
def zero_blocks(grid: Any, addresses: Array, strides: Array, page_sizes: Array, blocks: Array, **_: Any) -> None:
    for address, stride, size in zip(addresses, strides, page_sizes, strict=True):
        for block in blocks:
            table_row(address, stride, block)[:size] = 0
