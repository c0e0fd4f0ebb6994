"""The kernels of vLLM's suffix decoding, which drafts what followed the text's end before: in it, or in past answers.

The corpus is a ring of answers with -1 between them. The table lists places in it by the hash of the 4, and of the 2,
tokens before. An entry is an answer's number in its high half and a place in its low half.
"""

from collections import Counter
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ascend_compile.integrations.vllm.cpu_platform.draft_kernels import earlier_copies
from ascend_compile.integrations.vllm.cpu_platform.launcher import Array, replaces

_KEY_LENGTHS = (4, 2)
_LENGTH_CLASSES = (2, 3, 4, 5, 6, 7, 11, 21)
"""Acceptance is counted for each class of match lengths. These start all but the first."""


class _Candidate(NamedTuple):
    entry: int
    length: int
    followed: list[int]


def _buckets(text: Array, ends: Array, length: int, multiplier: int, count: int) -> Array:
    hashes = np.zeros(len(ends), np.int64)
    for back in range(1, length + 1):
        hashes = (hashes ^ text[ends - back]) * multiplier
    return (hashes >> 29 ^ hashes) % count


def _candidates(text: Array, corpus: Array, table: Array, multiplier: int, depth: int, steps: int) -> list[_Candidate]:
    found: dict[int, _Candidate] = {}
    for buckets, key_length in zip(table, _KEY_LENGTHS, strict=True):
        if len(text) < key_length:
            continue
        (entries,) = buckets[_buckets(text, np.array([len(text)]), key_length, multiplier, len(buckets))]
        for entry in entries[entries >= 0].tolist():
            place = entry % 2**32
            reach = min(depth, place, len(text))
            length = int(np.cumprod(corpus[place - reach : place][::-1] == text[::-1][:reach]).sum())
            followed = corpus[place : place + steps]
            if length >= key_length and len(followed) and followed[0] >= 0:
                found.setdefault(place, _Candidate(entry, length, followed[np.cumprod(followed >= 0) > 0].tolist()))
    return sorted(found.values(), reverse=True)


def _vote(candidates: list[_Candidate], length: int) -> tuple[Fraction, int, list[int]]:
    """The expected number of accepted tokens, and the likeliest ones. Of equals, the newest candidate's wins."""
    voters = [each.followed for each in candidates if each.length >= length]
    count, votes, tokens = len(voters), 0, list[int]()
    while voters := [each for each in voters if len(each) > len(tokens) and each[: len(tokens)] == tokens]:
        ((token, most),) = Counter(each[len(tokens)] for each in voters).most_common(1)
        tokens, votes = [*tokens, token], votes + most
    return Fraction(votes, count), length, tokens


@replaces("spec_decode.suffix.speculator._suffix_local_scan_kernel")
def find_suffixes(
    grid: Any,
    tokens: Array,
    _stride: int,
    states: Array,
    totals: Array,
    sampled_counts: Array,
    scores: Array,
    _scores_stride: int,
    radix: int,
    max_depth: int,
    block: int,
    **_: Any,
) -> None:
    scores[: grid[0]] = 0
    for request, state in enumerate(states[: grid[0]]):
        text = tokens[state, : totals[state] if sampled_counts[request] > 0 else 0]
        for length, ends in earlier_copies(text, max_depth):
            np.maximum.at(scores[request], ends // block, length * radix + ends)


@replaces("spec_decode.suffix.speculator._suffix_finalize_kernel")
def draft_what_followed(
    grid: Any,
    tokens: Array,
    _stride: int,
    states: Array,
    totals: Array,
    sampled_counts: Array,
    last_sampled: Array,
    scores: Array,
    _scores_stride: int,
    _blocks: int,
    radix: int,
    corpus: Array,
    _corpus_length: int,
    table: Array,
    drafts: Array,
    counts: Array,
    history: Array,
    last_classes: Array,
    last_counts: Array,
    confidences: Tensor,
    has_corpus: bool,
    adaptive: bool,
    hash_mul: int,
    slots: int,
    max_depth: int,
    k: int,
    **_: Any,
) -> None:
    for request, state in enumerate(states[: grid[0]]):
        text, (length, end) = tokens[state, : totals[state]], divmod(scores[request].max(), radix)
        draft, is_from_corpus = text[end : end + k].tolist() if length else [], False
        if has_corpus and (found := _candidates(text, corpus, table.reshape(2, -1, slots), hash_mul, max_depth, k)):
            longest, voted = max(_vote(found, each) for each in {each.length for each in found})[1:]
            if is_from_corpus := longest > length:
                length, draft = longest, voted
        counts[request] = count = len(draft) if sampled_counts[request] > 0 else 0
        drafts[request, :count], drafts[request, count:] = draft[:count], last_sampled[state]
        if adaptive:
            kind = is_from_corpus * (len(_LENGTH_CLASSES) + 1) + np.searchsorted(_LENGTH_CLASSES, length, "right")
            accepted, observed = history[kind].T
            confidences.numpy()[request] = (accepted + 1) / (observed + 2) * (np.arange(k) < count)
            last_classes[state], last_counts[state] = kind if count else -1, count


@replaces("spec_decode.suffix.speculator._suffix_observe_kernel")
def count_acceptances(
    grid: Any,
    states: Array,
    sampled_counts: Array,
    rejected_counts: Array,
    history: Array,
    last_classes: Array,
    last_counts: Array,
    **_: Any,
) -> None:
    for request, state in enumerate(states[: grid[0]]):
        if last_classes[state] >= 0 and (accepted := sampled_counts[request] - 1) >= 0:
            observed = history[
                last_classes[state], : min(accepted + min(rejected_counts[request], 1), last_counts[state])
            ]
            observed[:accepted, 0] += 1
            observed[:, 1] += 1
            last_classes[state] = -1


@replaces("spec_decode.suffix.speculator._suffix_ingest_kernel")
def add_to_corpus(
    grid: Any,
    tokens: Array,
    _stride: int,
    answers: Array,
    count: int,
    totals: Array,
    corpus: Array,
    capacity: int,
    head: Array,
    number: Array,
    new_head: Array,
    new_number: Array,
    table: Array,
    hash_mul: int,
    slots: int,
    **_: Any,
) -> None:
    place = head.item()
    for serial, (state, start) in enumerate(answers.reshape(-1, 2)[:count], number.item()):
        text = tokens[state, max(start, totals[state] - capacity + 1) : totals[state]]
        place = place if place + len(text) < capacity else 0
        corpus[place : place + len(text) + 1] = [*text, -1]
        for buckets, key_length in zip(table.reshape(2, -1, slots), _KEY_LENGTHS, strict=True):
            ends = np.arange(key_length, len(text))
            rows = _buckets(text, ends, key_length, hash_mul, len(buckets))
            np.maximum.at(buckets[:, serial % slots], rows, serial << 32 | place + ends)
        place += len(text) + 1
    new_head[...], new_number[...] = place, number.item() + count
