"""The kernels with which vLLM forces a token: to end a model's reasoning, or to replay a trace."""

from typing import Any

import numpy as np
from torch import Tensor

from ascend_compile.integrations.vllm.cpu_platform.launcher import Array, replaces

_FORCING_LOGIT = 1e9


def _last_copy(marker: Array, text: Array, begin: int, otherwise: int) -> int:
    """Where the last copy of `marker` starts, from `begin` on."""
    starts = np.arange(max(begin, 0), len(text) - len(marker) + 1)
    for offset, token in enumerate(marker):
        starts = starts[text[starts + offset] == token]
    return int(starts[-1] if len(starts) else otherwise)


@replaces("sample.thinking_budget._update_committed_marker_cache_kernel")
def find_reasoning_markers(
    grid: Any,
    states: Array,
    budgets: Array,
    tokens: Array,
    _stride: int,
    totals: Array,
    last_starts: Array,
    last_ends: Array,
    scanned: Array,
    start_marker: Array,
    end_marker: Array,
    max_len: int,
    **_: Any,
) -> None:
    for state in states[: grid[0]][budgets[states[: grid[0]]] >= 0]:
        text = tokens[state, : totals[state]]
        if scanned[state] > len(text):
            scanned[state], last_starts[state], last_ends[state] = 0, -1, -1
        last_starts[state] = _last_copy(start_marker, text, scanned[state], last_starts[state])
        last_ends[state] = _last_copy(end_marker, text, scanned[state], last_ends[state])
        scanned[state] = max(len(text) - max_len + 1, 0)


@replaces("sample.thinking_budget._thinking_budget_kernel")
def end_reasoning(
    grid: Any,
    logits: Tensor,
    _stride: int,
    states: Array,
    budgets: Array,
    tokens: Array,
    _tokens_stride: int,
    totals: Array,
    inputs: Array,
    drafted: Array,
    last_starts: Array,
    last_ends: Array,
    start_marker: Array,
    end_marker: Array,
    forced: Array,
    **_: Any,
) -> None:
    for row in np.flatnonzero(budgets[states[: grid[0]]] >= 0):
        state, total = states[row], totals[states[row]]
        text = np.concatenate((tokens[state, :total], inputs[row - drafted[row] + 1 : row + 1]))
        start = _last_copy(start_marker, text, total - len(start_marker) + 1, last_starts[state])
        end = _last_copy(end_marker, text, total - len(end_marker) + 1, last_ends[state])
        if start > max(end, -1) and len(text) - start - len(start_marker) >= budgets[state]:
            written = (count for count in range(1, len(forced)) if np.array_equal(text[-count:], forced[:count]))
            logits[row, forced[max(written, default=0)]] = _FORCING_LOGIT


def _left_of_trace(state: int, traces: Array, _stride: int, lengths: Array, totals: Array, prompts: Array) -> Array:
    step = totals[state] - prompts[state]
    return traces[state, step : max(lengths[state], 0)] if state >= 0 and step >= 0 else traces[0, :0]


@replaces("sample.trace_replay._trace_replay_kernel")
def replay_trace(grid: Any, sampled: Array, states: Array, *traces: Any) -> None:
    for row, state in enumerate(states[: grid[0]]):
        if len(left := _left_of_trace(state, *traces)):
            sampled[row] = left[0]


@replaces("sample.trace_replay._trace_replay_verified_kernel")
def verify_against_trace(
    grid: Any,
    sampled: Array,
    _stride: int,
    counts: Array,
    inputs: Array,
    starts: Array,
    states: Array,
    *traces: Any,
    **_: Any,
) -> None:
    for request, state in enumerate(states[: grid[0]]):
        drafts = inputs[starts[request] + 1 : starts[request + 1]]
        if len(left := _left_of_trace(state, *traces)[: len(drafts) + 1]):
            counts[request] = count = 1 + np.cumprod(drafts[: len(left) - 1] == left[:-1]).sum()
            sampled[request, :count] = left[:count]
