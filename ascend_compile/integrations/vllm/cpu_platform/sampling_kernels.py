"""The kernels with which vLLM's sampler shapes logits, draws tokens and reports log-probabilities.

`states` gives, for each row of logits, its request's row in the sampler's tables.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_compile.integrations.vllm.cpu_platform.launcher import REPLACEMENTS, Array, launch_native, replaces
from ascend_compile.targets.cpu.graph import launch, launch_python
from ascend_compile.targets.cpu.operands import dense_rows

_DRAFT_SALT = 1 << 30
"""Added to a draft's position, as vLLM does, so that its noise is not the target's."""


@replaces("sample.gumbel._temperature_kernel")
def apply_temperature(
    grid: Any, logits: Tensor, _stride: int, states: Array, temperatures: Tensor, *_: Any, **__: Any
) -> None:
    for row, temperature in zip(logits, temperatures[states].tolist(), strict=False):
        if temperature not in (0, 1):
            row /= temperature


def _keep_logits(logits: Tensor, cache: Tensor, states: Tensor, steps: Tensor, cache_rows: Tensor | None) -> None:
    for scores, state, step in zip(logits, states.tolist(), steps.tolist(), strict=False):
        if (row := state if state < 0 or cache_rows is None else int(cache_rows[state])) >= 0:
            cache[row, step, : len(scores)] = scores


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,
    logits_cache_col: Tensor | None = None,
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The noise depends on the request's seed and position alone, whatever the batch."""
    logits, steps = logits if bias is None else logits + bias, None
    if logits_cache is not None and logits_cache_col is not None:
        steps = logits_cache_col if logits_cache_col.dim() else logits_cache_col.expand(len(logits))
        kept = logits if logits_cache_source is None else logits_cache_source
        launch_python(_keep_logits, kept, logits_cache, expanded_idx_mapping, steps, logits_cache_row_mapping)
    drawn = logits.new_empty(len(logits), dtype=torch.int64)
    launch(
        "draw_tokens",
        out=drawn,
        logits=dense_rows(logits),
        states=expanded_idx_mapping,
        positions=pos,
        temperatures=temperature,
        seeds=seed,
        draft_steps=steps,
        scales=apply_temperature,
        in_doubles=use_fp64,
        salt=_DRAFT_SALT * is_drafting,
    )
    return drawn


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True) -> Tensor:
    if k is not None or p is not None:
        launch("keep_likeliest", logits=(logits := dense_rows(logits)), top_k=k, top_p=p)
    return logits


REPLACEMENTS["vllm.v1.worker.gpu.sample.gumbel.gumbel_sample"] = gumbel_sample
REPLACEMENTS["vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p"] = apply_top_k_top_p


@replaces("sample.min_p._min_p_kernel")
def apply_min_p(grid: Any, logits: Tensor, _stride: int, states: Array, min_p: Tensor, *_: Any, **__: Any) -> None:
    logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + min_p[states, None].log(), -torch.inf)


@replaces("sample.logit_bias._bias_kernel")
def apply_bias(
    grid: Any,
    logits: Tensor,
    _stride: int,
    _vocabulary: int,
    states: Array,
    allowed_counts: Array,
    allowed: Array,
    _allowed_stride: int,
    bias_counts: Array,
    biased: Array,
    _biased_stride: int,
    biases: Tensor,
    _biases_stride: int,
    positions: Array,
    least_lengths: Array,
    stop_counts: Array,
    may_restore: Array,
    stops: Array,
    _stops_stride: int,
    check_all_masked_rows: bool,
    **_: Any,
) -> None:
    for row, state, position in zip(logits, states, positions, strict=False):
        if count := allowed_counts[state]:
            kept = row[allowed[state, :count]]
            row.fill_(-torch.inf)[allowed[state, :count]] = kept
        if count := bias_counts[state]:
            row[biased[state, :count]] += biases[state, :count]
        if (count := stop_counts[state]) and position + 1 < least_lengths[state]:
            before = row[stops[state, :count]]
            row[stops[state, :count]] = -torch.inf
            if check_all_masked_rows and may_restore[state] and row.max() == -torch.inf:
                row[stops[state, :count]] = before.where(before.isfinite(), -torch.inf)


@replaces("sample.penalties._bincount_kernel")
def count_tokens(
    grid: Any,
    states: Array,
    tokens: Array,
    _stride: int,
    prompt_lengths: Array,
    prefill_lengths: Array,
    prompt_bits: Array,
    _bits_stride: int,
    output_counts: Array,
    *_: Any,
    **__: Any,
) -> None:
    for state in states:
        prompt = tokens[state, : prompt_lengths[state]]
        np.bitwise_or.at(prompt_bits[state], prompt // 32, np.int32(1) << prompt % 32)
        np.add.at(output_counts[state], tokens[state, prompt_lengths[state] : prefill_lengths[state]], 1)


@replaces("sample.penalties._penalties_kernel")
def apply_penalties(
    grid: Any,
    logits: Tensor,
    _stride: int,
    states: Array,
    inputs: Array,
    drafted: Array,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    prompt_bits: Array,
    _bits_stride: int,
    output_counts: Array,
    *_: Any,
    **__: Any,
) -> None:
    penalties = {"repetition": repetition, "frequency": frequency, "presence": presence}
    history = {"inputs": inputs, "drafted": drafted, "in_prompt": prompt_bits, "output_counts": output_counts}
    launch_native("apply_penalties", logits=logits, states=states, **penalties, **history)


@replaces("sample.bad_words._bad_words_kernel")
def forbid_bad_words(
    grid: Any,
    logits: Tensor,
    _stride: int,
    states: Array,
    words: Array,
    _words_stride: int,
    offsets: Array,
    _offsets_stride: int,
    word_counts: Array,
    tokens: Array,
    _tokens_stride: int,
    prompt_lengths: Array,
    totals: Array,
    inputs: Array,
    drafted: Array,
) -> None:
    for index, state in enumerate(states):
        output = [
            *tokens[state, prompt_lengths[state] : totals[state]],
            *inputs[index - drafted[index] + 1 : index + 1],
        ]
        for word in range(word_counts[state]):
            *prefix, last = words[state, offsets[state, word] : offsets[state, word + 1]]
            if len(prefix) <= len(output) and output[len(output) - len(prefix) :] == prefix:
                logits[index, last] = -torch.inf


@replaces("structured_outputs._apply_grammar_bitmask_kernel")
def apply_grammar(
    grid: Any, logits: Tensor, _stride: int, owners: Array, logit_starts: Array, masks: Array, *_: Any, mask_stride: int
) -> None:
    requests, positions = np.divmod(owners, mask_stride)
    rows = logit_starts[requests] + positions
    launch_native(
        "keep_allowed", logits=logits, masks=masks, rows=np.where(rows < logit_starts[requests + 1], rows, -1)
    )


@replaces("sample.logprob._topk_log_softmax_kernel")
def gather_logprobs(grid: Any, out: Tensor, logits: Tensor, _stride: int, tokens: Array, *_: Any, **__: Any) -> None:
    launch_native("gather_logprobs", out=out, logits=logits, tokens=tokens)


@replaces("sample.logprob._ranks_kernel")
def rank_tokens(grid: Any, ranks: Array, logits: Tensor, _stride: int, tokens: Array, *_: Any, **__: Any) -> None:
    launch_native("rank_tokens", out=ranks, logits=logits, tokens=tokens.reshape(-1))


@replaces("sample.logprob._fill_logprob_token_ids_kernel")
def choose_reported_tokens(
    grid: Any,
    reported: Array,
    _stride: int,
    valid: Array,
    _valid_stride: int,
    sampled: Array,
    likeliest: Array,
    _likeliest_stride: int,
    states: Array,
    asked_counts: Array,
    asked: Array,
    _asked_stride: int,
    num_topk: int,
    **_: Any,
) -> None:
    for row, state in enumerate(states[: grid[0]]):
        others = (
            asked[state, : asked_counts[state]] if asked_counts[state] else likeliest[row : row + 1, :num_topk].ravel()
        )
        reported[row, : 1 + len(others)] = [sampled[row], *others]
        valid[row, : 1 + len(others)] = True


@replaces("sample.prompt_logprob._prompt_logprobs_token_ids_kernel")
def gather_next_prompt_tokens(
    grid: Any, targets: Array, query_starts: Array, states: Array, computed: Array, tokens: Array, *_: Any, **__: Any
) -> None:
    for request, state in enumerate(states):
        begin, end = query_starts[request : request + 2]
        # The row after the model's last position has no next token, and is never reported.
        targets[begin:end] = tokens[state].take(computed[state] + 1 + np.arange(end - begin), mode="clip")


@replaces("metrics.logits._num_nans_kernel")
def count_nans(grid: Any, logits: Tensor, _stride: int, counts: Array, *_: Any, **__: Any) -> None:
    counts[:] = logits.isnan().sum(-1).numpy()


@replaces("sample.output._compact_sampling_mask_kernel")
def list_kept_tokens(
    grid: Any,
    logits: Tensor,
    _row_stride: int,
    _column_stride: int,
    logit_starts: Array,
    sampled_counts: Array,
    tokens: Array,
    _tokens_stride: int,
    masks: Array,
    _masks_stride: int,
    counts: Array,
    _vocabulary: int,
    most: int,
    rows_per_request: int,
    **_: Any,
) -> None:
    for row in range(grid[0]):
        request, step = divmod(row, rows_per_request)
        counts[row] = 0
        if step < sampled_counts[request]:
            is_kept = logits[logit_starts[request] + step].isfinite().numpy()
            kept = np.flatnonzero(is_kept)
            counts[row], masks[row] = len(kept), np.packbits(is_kept, bitorder="little")
            tokens[row, : min(len(kept), most)] = kept[:most]
