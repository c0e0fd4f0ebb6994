"""The kernels with which vLLM's sampler shapes logits, draws tokens and reports log-probabilities.

Parameters have upstream's names. `expanded_idx_mapping` gives each row's request, as a row of the sampler's tables.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_compile.integrations.vllm.cpu_platform.launcher import Array, launch_native
from ascend_compile.targets.cpu.graph import launch, launch_python
from ascend_compile.targets.cpu.operands import dense_rows

_DRAFT_SALT = 1 << 30
"""Added to a draft's position, as vLLM does, so that its noise is not the target's."""


def apply_temperature(grid: Any, logits: Tensor, expanded_idx_mapping: Array, temperature: Tensor) -> None:
    for row, each in zip(logits, temperature[expanded_idx_mapping].tolist(), strict=False):
        if each not in (0, 1):
            row /= each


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


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    if k is not None or p is not None:
        launch("keep_likeliest", logits=(logits := dense_rows(logits)), top_k=k, top_p=p)
    return logits


def apply_min_p(grid: Any, logits: Tensor, expanded_idx_mapping: Array, min_p: Tensor) -> None:
    logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + min_p[expanded_idx_mapping, None].log(), -torch.inf)


def apply_bias(
    grid: Any,
    logits: Tensor,
    expanded_idx_mapping: Array,
    num_allowed_token_ids: Array,
    allowed_token_ids: Array,
    num_logit_bias: Array,
    bias_token_ids: Array,
    bias: Tensor,
    pos: Array,
    min_lens: Array,
    num_stop_token_ids: Array,
    restore_when_all_masked: Array,
    stop_token_ids: Array,
    check_all_masked_rows: bool,
) -> None:
    for row, state, position in zip(logits, expanded_idx_mapping, pos, strict=False):
        if count := num_allowed_token_ids[state]:
            kept = row[allowed_token_ids[state, :count]]
            row.fill_(-torch.inf)[allowed_token_ids[state, :count]] = kept
        if count := num_logit_bias[state]:
            row[bias_token_ids[state, :count]] += bias[state, :count]
        if (count := num_stop_token_ids[state]) and position + 1 < min_lens[state]:
            before = row[stop_token_ids[state, :count]]
            row[stop_token_ids[state, :count]] = -torch.inf
            if check_all_masked_rows and restore_when_all_masked[state] and row.max() == -torch.inf:
                row[stop_token_ids[state, :count]] = before.where(before.isfinite(), -torch.inf)


def count_tokens(
    grid: Any,
    expanded_idx_mapping: Array,
    all_token_ids: Array,
    prompt_len: Array,
    prefill_len: Array,
    prompt_bin_mask: Array,
    output_bin_counts: Array,
) -> None:
    for state in expanded_idx_mapping:
        prompt = all_token_ids[state, : prompt_len[state]]
        np.bitwise_or.at(prompt_bin_mask[state], prompt // 32, np.int32(1) << prompt % 32)
        np.add.at(output_bin_counts[state], all_token_ids[state, prompt_len[state] : prefill_len[state]], 1)


def apply_penalties(
    grid: Any,
    logits: Tensor,
    expanded_idx_mapping: Array,
    token_ids: Array,
    expanded_local_pos: Array,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Array,
    output_bin_counts: Array,
) -> None:
    penalties = {"repetition": repetition_penalty, "frequency": frequency_penalty, "presence": presence_penalty}
    history = {
        "inputs": token_ids,
        "drafted": expanded_local_pos,
        "in_prompt": prompt_bin_mask,
        "output_counts": output_bin_counts,
    }
    launch_native("apply_penalties", logits=logits, states=expanded_idx_mapping, **penalties, **history)


def apply_grammar(
    grid: Any, logits: Tensor, logits_indices: Array, cu_num_logits: Array, bitmask: Array, mask_stride: int
) -> None:
    requests, positions = np.divmod(logits_indices, mask_stride)
    rows = cu_num_logits[requests] + positions
    launch_native(
        "keep_allowed", logits=logits, masks=bitmask, rows=np.where(rows < cu_num_logits[requests + 1], rows, -1)
    )


def gather_logprobs(grid: Any, output: Tensor, logits: Tensor, topk_ids: Array) -> None:
    launch_native("gather_logprobs", out=output, logits=logits, tokens=topk_ids)


def rank_tokens(grid: Any, output: Array, logits: Tensor, token_ids: Array) -> None:
    launch_native("rank_tokens", out=output, logits=logits, tokens=token_ids.reshape(-1))


def gather_next_prompt_tokens(
    grid: Any,
    prompt_logprobs_token_ids: Array,
    query_start_loc: Array,
    idx_mapping: Array,
    num_computed_tokens: Array,
    all_token_ids: Array,
) -> None:
    for request, state in enumerate(idx_mapping):
        begin, end = query_start_loc[request : request + 2]
        # The row after the model's last position has no next token, and is never reported.
        following = num_computed_tokens[state] + 1 + np.arange(end - begin)
        prompt_logprobs_token_ids[begin:end] = all_token_ids[state].take(following, mode="clip")


def count_nans(grid: Any, logits: Tensor, num_nans: Array) -> None:
    num_nans[:] = logits.isnan().sum(-1).numpy()
