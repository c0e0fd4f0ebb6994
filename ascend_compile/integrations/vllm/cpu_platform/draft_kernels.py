"""The kernels with which vLLM proposes draft tokens, and prepares the steps of a draft model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ascend_compile.integrations.vllm.cpu_platform.launcher import Array, replaces


def earlier_copies(text: Array, longest: int) -> Iterator[tuple[int, Array]]:
    """For each length at which the text's last tokens also stand earlier in it, where those copies end."""
    ends = np.arange(1, len(text))
    for length in range(1, min(longest, len(text)) + 1):
        ends = ends[ends >= length]
        ends = ends[text[ends - length] == text[-length]]
        if not len(ends):
            return
        yield length, ends


@replaces("spec_decode.ngram.speculator._ngram_scan_kernel")
def find_ngrams(
    grid: Any,
    tokens: Array,
    _stride: int,
    states: Array,
    totals: Array,
    sampled_counts: Array,
    scores: Array,
    _scores_stride: int,
    longest_text: int,
    shortest: int,
    longest: int,
    _padded: int,
    block: int,
    **_: Any,
) -> None:
    """For each block of starts, the longest and then the latest earlier copy of the text's end."""
    scores[: grid[0]] = 0
    for request, state in enumerate(states[: grid[0]]):
        text = tokens[state, : totals[state] if sampled_counts[request] > 0 else 0]
        for length, ends in earlier_copies(text, longest):
            if length >= shortest:
                starts = ends - length
                np.maximum.at(scores[request], starts // block, length * (longest_text + 1) + starts + 1)


@replaces("spec_decode.ngram.speculator._ngram_finalize_kernel")
def copy_what_followed(
    grid: Any,
    tokens: Array,
    _stride: int,
    states: Array,
    totals: Array,
    sampled_counts: Array,
    last_sampled: Array,
    scores: Array,
    _scores_stride: int,
    drafts: Array,
    longest_text: int,
    *_: Any,
    **__: Any,
) -> None:
    for request, state in enumerate(states[: grid[0]]):
        drafts[request] = last_sampled[state]
        if (score := scores[request].max()) and sampled_counts[request] > 0:
            followed = tokens[state, sum(divmod(score - 1, longest_text + 1)) : totals[state]][: drafts.shape[1]]
            drafts[request, : len(followed)] = followed


@replaces("spec_decode.rejection_sampler._gather_draft_sampled_kernel")
def gather_drafts(
    grid: Any,
    drafts: Array,
    draft_positions: Array,
    inputs: Array,
    positions: Array,
    rows: Array,
    states: Array,
    drafted: Array,
    prefill_lengths: Array,
    count: int,
    **_: Any,
) -> None:
    draft_positions[:] = positions[rows]
    is_placeholder = (drafted[:count] > 0) & (draft_positions - drafted[:count] < prefill_lengths[states[:count]])
    drafts[:] = np.where(is_placeholder, -1, inputs[rows])


@replaces("spec_decode.rejection_sampler._flatten_sampled_kernel")
def flatten_sampled(
    grid: Any, flat: Array, sampled: Array, _stride: int, counts: Array, starts: Array, **_: Any
) -> None:
    for tokens, count, start in zip(sampled, counts, starts[: grid[0]], strict=False):
        flat[start : start + count] = tokens[:count]


@replaces("spec_decode.target_dependent_ar.speculator._prepare_prefill_inputs_kernel")
def shift_the_targets_inputs(
    grid: Any,
    last_rows: Array,
    step: Array,
    draft_inputs: Array,
    draft_positions: Array,
    draft_starts: Array,
    draft_lengths: Array,
    inputs: Array,
    positions: Array,
    states: Array,
    last_sampled: Array,
    next_prefill_tokens: Array,
    sampled_counts: Array,
    rejected_counts: Array,
    starts: Array,
    lengths: Array,
    most_requests: int,
    **_: Any,
) -> None:
    (count,) = grid
    for request, state in enumerate(states[:count]):
        begin, end = starts[request], starts[request + 1] - rejected_counts[request]
        draft_inputs[begin : end - 1] = inputs[begin + 1 : end]
        draft_inputs[end - 1] = (last_sampled if sampled_counts[request] > 0 else next_prefill_tokens).flat[state]
        draft_positions[begin:end], last_rows[request] = positions[begin:end], end - 1
    draft_starts[:count], draft_starts[count : most_requests + 1] = starts[:count], starts[count]
    draft_lengths[:count] = lengths[:count]
    step[...] = draft_lengths[count:most_requests] = last_rows[count:most_requests] = 0


@replaces("spec_decode.target_dependent_ar.speculator._prepare_decode_inputs_kernel")
def start_drafting(
    grid: Any,
    drafts: Array,
    _stride: int,
    target_lengths: Array,
    rejected_counts: Array,
    inputs: Array,
    positions: Array,
    noise_positions: Array,
    starts: Array,
    lengths: Array,
    longest_text: int,
    most_requests: int,
    advance_draft_positions: bool,
    **_: Any,
) -> None:
    count = grid[0] - 1
    starts[: most_requests + 1] = np.arange(most_requests + 1).clip(max=count)
    inputs[:count] = drafts[:count]
    noise_positions[:count] += 1
    lengths[:count], lengths[count:most_requests] = target_lengths[:count] - rejected_counts[:count], 0
    if advance_draft_positions:
        _advance(positions[:count], lengths[:count], longest_text)


def _advance(positions: Array, lengths: Array, longest_text: int) -> None:
    np.minimum(positions + 1, longest_text - 1, out=positions)
    np.minimum(lengths + 1, longest_text, out=lengths)


@replaces("spec_decode.target_dependent_ar.speculator._update_draft_inputs_kernel")
def feed_a_draft_back(
    grid: Any,
    all_drafts: Array,
    _stride: int,
    next_hidden: Tensor,
    _next_stride: int,
    inputs: Array,
    positions: Array,
    noise_positions: Array,
    lengths: Array,
    drafts: Array,
    step: Array,
    hidden: Tensor,
    _hidden_stride: int,
    width: int,
    longest_text: Array,
    steps: int,
    advance_draft_positions: bool,
    **_: Any,
) -> None:
    (count,) = grid
    all_drafts[:count, step.item()] = drafts[:count]
    if step.item() < steps - 1:
        noise_positions[:count] += 1
        inputs[:count], next_hidden[:count, :width] = drafts[:count], hidden[:count, :width]
        if advance_draft_positions:
            _advance(positions[:count], lengths[:count], longest_text.item())


@replaces("spec_decode.standalone_ar.speculator._prepare_prefill_inputs_kernel")
def append_the_sampled_token(
    grid: Any,
    inputs: Array,
    positions: Array,
    last_sampled: Array,
    states: Array,
    draft_inputs: Array,
    draft_positions: Array,
    last_rows: Array,
    draft_starts: Array,
    draft_lengths: Array,
    starts: Array,
    lengths: Array,
    rejected_counts: Array,
    most_requests: int,
    longest_text: int,
    **_: Any,
) -> None:
    (count,) = grid
    draft_starts[: count + 1] = starts[: count + 1] + np.arange(count + 1)
    draft_starts[count : most_requests + 1] = draft_starts[count]
    for request, state in enumerate(states[:count]):
        kept = inputs[starts[request] : starts[request + 1] - rejected_counts[request]]
        begin, end = draft_starts[request : request + 2]
        last_rows[request] = last = begin + len(kept)
        draft_inputs[begin:last], draft_inputs[last], draft_inputs[last + 1 : end] = kept, last_sampled.flat[state], 0
        draft_positions[begin:end] = np.minimum(positions[starts[request]] + np.arange(end - begin), longest_text - 1)
    draft_lengths[:count] = np.minimum(lengths[:count] + 1, longest_text)
    draft_lengths[count:most_requests] = last_rows[count:most_requests] = 0


@replaces("model_states.mamba_hybrid._scatter_num_accepted_kernel")
def note_accepted_counts(grid: Any, states: Array, counts: Array, accepted: Array) -> None:
    rows = np.flatnonzero(states[: grid[0]] >= 0)
    accepted[states[rows]] = counts[rows].clip(min=1)


@replaces("model_states.mamba_hybrid._fill_num_accepted_kernel")
def note_accepted_count(grid: Any, states: Array, accepted: Array, count: int) -> None:
    accepted[states[np.flatnonzero(states[: grid[0]] >= 0)]] = count
