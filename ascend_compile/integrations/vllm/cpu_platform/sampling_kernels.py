"""The kernels with which vLLM's sampler shapes logits, draws tokens and reports log-probabilities.

`states` gives, for each row of logits, its request's row in the sampler's tables.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample as interpreted_gumbel_sample

from ascend_compile.integrations.vllm.cpu_platform.launcher import REPLACEMENTS, Array, replaces, unpack_bits
from ascend_compile.targets.cpu.graph import launch_python


@replaces("sample.gumbel._temperature_kernel")
def apply_temperature(
    grid: Any, logits: Tensor, _stride: int, states: Array, temperatures: Tensor, *_: Any, **__: Any
) -> None:
    for row, temperature in zip(logits, temperatures[states].tolist(), strict=False):
        if temperature not in (0, 1):
            row /= temperature


def _draw(
    logits: Tensor,
    states: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    scale: bool,
    drafting: bool,
    dtype: Any,
) -> Tensor:
    """The Gumbel-max trick. The noise depends on the request's seed and position alone, whatever the batch."""
    scores, drawn = logits.float().numpy(), []
    for row, state, position in zip(scores, states.tolist(), positions.tolist(), strict=False):
        if state >= 0 and (temperature := float(temperatures[state])):
            generator = np.random.default_rng([int(seeds[state]) % 2**64, position % 2**64, drafting])
            waits = np.maximum(generator.standard_exponential(len(row), dtype), np.finfo(dtype).tiny)
            row = (row / temperature if scale else row) - np.log(waits)
        drawn.append(row.argmax())
    return torch.tensor(drawn, dtype=torch.int64)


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
    bias: Tensor | None = None,
    **cache_options: Any,
) -> Tensor:
    request = (expanded_idx_mapping, temperature, seed, pos, apply_temperature, is_drafting)
    if logits_cache is not None:
        # Probabilistic drafts must use the noise that vLLM's rejection sampler expects.
        return interpreted_gumbel_sample(
            logits, *request, logits_cache, logits_cache_col, use_fp64, bias=bias, **cache_options
        )
    return launch_python(
        _draw, logits if bias is None else logits + bias, *request, np.float64 if use_fp64 else np.float32
    )


REPLACEMENTS["vllm.v1.worker.gpu.sample.gumbel.gumbel_sample"] = gumbel_sample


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
    for index, (row, state) in enumerate(zip(logits, states, strict=False)):
        if (repetition[state], frequency[state], presence[state]) == (1, 0, 0):
            continue
        counts = output_counts[state, : len(row)].copy()
        np.add.at(counts, inputs[index - drafted[index] + 1 : index + 1], 1)
        seen = np.flatnonzero(unpack_bits(prompt_bits[state], len(row)) | (counts > 0))
        scores, times = row[seen].float(), torch.from_numpy(counts[seen])
        scores = torch.where(scores > 0, scores / repetition[state], scores * repetition[state])
        row[seen] = (scores - frequency[state] * times - presence[state] * (times > 0)).to(row.dtype)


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
    for owner, mask in zip(owners, masks, strict=True):
        request, position = divmod(owner, mask_stride)
        if (row := logit_starts[request] + position) < logit_starts[request + 1]:
            logits[row].masked_fill_(torch.from_numpy(~unpack_bits(mask, logits.shape[1])), -torch.inf)


@replaces("sample.logprob._topk_log_softmax_kernel")
def gather_logprobs(grid: Any, out: Tensor, logits: Tensor, _stride: int, tokens: Array, *_: Any, **__: Any) -> None:
    torch.gather(logits.log_softmax(-1, dtype=torch.float32), 1, torch.from_numpy(tokens), out=out)


@replaces("sample.logprob._ranks_kernel")
def rank_tokens(grid: Any, ranks: Array, logits: Tensor, _stride: int, tokens: Array, *_: Any, **__: Any) -> None:
    ranks[:] = (logits >= logits.gather(1, torch.from_numpy(tokens).long().view(-1, 1))).sum(-1).numpy()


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
