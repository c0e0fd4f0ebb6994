"""What an attention kernel reads and multiplies. That depends on lengths, which may be known only when it runs."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from ascend_compile.emulator.attention_schedule import Request, Tiles, shares_of_the_cores
from ascend_compile.emulator.host_memory import host_view, on_host, tensors_in
from ascend_compile.emulator.prices import Work
from ascend_compile.emulator.traffic import CACHES_OF_ATTENTION, bytes_of, bytes_of_a_slot

_KEY_LENGTHS = (
    *("actual_seq_kvlen", "actual_seq_lengths_kv", "actual_seq_lengths_key"),
    *("context_lens", "lengths", "seq_len"),
)
_QUERY_ENDS = ("actual_seq_qlen", "actual_seq_lengths", "actual_seq_lengths_query")
_ATTENTIONS = re.compile("^triton::attend_tiles$|^(?!triton::).*(attention|lightning_indexer)")
_BAND = 4
_LATENT_WIDTH = 512

_work_of_the_merge: list[Callable[[], Work]] = []
"""For the last launch of our attention, which the launch of its merge follows."""


def is_attention(name: str, operands: Mapping[str, Any]) -> bool:
    has_keys = isinstance(_first(operands, "key", "key_cache"), Tensor)
    attends = isinstance(operands.get("query"), Tensor) and has_keys and bool(_ATTENTIONS.search(name))
    return attends or name == "triton::merge_splits"


def attention_work(operands: Mapping[str, Any], cores: int | None = None) -> Callable[[], Work]:
    """Gives the work by the lengths of that moment. `cores` is for our own kernel."""
    if "query" not in operands:
        return _work_of_the_merge.pop()
    query, rotary = operands["query"], _first(operands, "query_rope", "rotary_query")
    entries, entry_tokens = _entries(query, operands)
    tokens = max(entries * entry_tokens, 1)
    requests = _requests(operands, entries, entry_tokens)
    caches = {each.data_ptr(): each for key, each in operands.items() if key in CACHES_OF_ATTENTION and _has(each)}
    is_paged = operands.get("block_table") is not None
    slot = sum(bytes_of_a_slot(each, operands) for each in caches.values()) if is_paged else 0
    fixed = 2 * bytes_of(query) + sum(map(bytes_of, () if is_paged else caches.values()))
    # An indexer only scores the keys, and has no values to average.
    matmuls = 1 if "weights" in operands else 2
    width = (matmuls * query.numel() + (0 if rotary is None else rotary.numel())) / tokens
    law = "mla" if rotary is not None and query.shape[-1] == _LATENT_WIDTH else "attention"
    window, is_causal, chosen = _window(operands), _is_causal(operands), _chosen_keys(operands)
    if cores:
        return _our_work(operands, cores, requests, Work(law, fixed), slot, width)

    def work() -> Work:
        found = requests()
        pairs = sum(_pairs(*each, min(window, chosen), is_causal) for each in found)
        # Each token of sparse attention gathers its own keys.
        read = pairs if chosen < math.inf else sum(min(keys, window + queries - 1) for queries, keys in found)
        return Work(law, int(fixed + read * slot), 2 * pairs * width)

    return work


def _our_work(
    operands: Mapping[str, Any],
    cores: int,
    requests: Callable[[], Sequence[Request]],
    fixed: Work,
    slot: int,
    width: float,
) -> Callable[[], Work]:
    """Every core is charged as the busiest is: for each key that it loads, and for the arithmetic of whole tiles."""
    tiles, heads, element = Tiles.of(operands, cores), operands["HEADS"], operands["query"].itemsize
    bytes_of_a_key, flops_of_a_row = slot * operands["GROUP"] / heads, 2 * operands["SLOTS"] * width / heads
    # Each part of a split task loads the queries again, and leaves its rows in float32.
    bytes_of_a_part = operands["KEY_SIZE"] * element + operands["VALUE_COLUMNS"] * 4
    bytes_to_merge = operands["VALUE_COLUMNS"] * 4 + operands["VALUE_SIZE"] * element / 2

    bytes_of_the_prolog = _bytes_of_the_prolog(operands, tiles)

    def work() -> Work:
        shares = shares_of_the_cores(requests(), tiles)
        moved = (
            fixed.bytes_moved
            + bytes_of_the_prolog
            + cores * shares.keys.max() * bytes_of_a_key
            + shares.partial_rows * bytes_of_a_part
        )
        return Work(fixed.law, int(moved), float(cores * shares.rows.max() * flops_of_a_row))

    def merge() -> Work:
        return Work("triton", int(shares_of_the_cores(requests(), tiles).partial_rows * bytes_to_merge))

    _work_of_the_merge[:] = [merge] * tiles.splits
    return work


def _bytes_of_the_prolog(operands: Mapping[str, Any], tiles: Tiles) -> int:
    """What the kernel moves beside attention where it also applies QK-norm and RoPE and writes the cache."""
    if operands["new_keys"] is None:
        return 0
    tokens, element = operands["tokens"], operands["query"].itemsize
    # RoPE loads each channel again as its partner's. Each tile of heads makes its own copy of a new key.
    vectors = tensors_in([operands[name] for name in ("query_norm", "key_norm", "query_bias", "key_bias")])
    # The query and the key each load a cos and a sin for both channels of each pair.
    angles = 2 * 2 * 2 * operands["PAIRS"] * operands["cos"].itemsize
    by_task = (2 * operands["KEY_SIZE"] + operands["VALUE_SIZE"]) * element + 2 * sum(map(bytes_of, vectors)) + angles
    written = bytes_of(operands["new_keys"]) + bytes_of(operands["new_values"])
    return int(bytes_of(operands["query"]) + tokens * tiles.head_tiles * by_task + written)


def _has(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.numel() > 0


def _first(operands: Mapping[str, Any], *names: str) -> Any:
    return next((operands[name] for name in names if operands.get(name) is not None), None)


def _layout(operands: Mapping[str, Any]) -> str:
    # Only the fused operators of torch_npu call their keys so, and they take batches by default.
    is_batched = "key" in operands and "seq_len" not in operands
    return str(_first(operands, "input_layout", "layout_query") or ("BSH" if is_batched else "TND")).partition("_")[0]


def _entries(query: Tensor, operands: Mapping[str, Any]) -> tuple[int, int]:
    """The batch entries and the tokens of each. A run of tokens is one entry."""
    layout = _layout(operands)
    if "T" in layout:
        return 1, query.shape[layout.index("T")]
    return query.shape[layout.index("B")], query.shape[layout.index("S")]


def _reader(lengths: Tensor | Sequence[int]) -> Callable[[], list[int]]:
    if not isinstance(lengths, Tensor):
        return functools.partial(list, tuple(lengths))
    with on_host():
        view: Tensor = host_view(lengths)
    return on_host()(lambda: view.tolist())


def _requests(operands: Mapping[str, Any], entries: int, entry_tokens: int) -> Callable[[], tuple[Request, ...]]:
    layout, table, key = _layout(operands), operands.get("block_table"), _first(operands, "key", "key_cache")
    is_a_run = "T" in layout
    if table is None:
        most = key.shape[layout.index("T" if is_a_run else "S")]
    else:
        most = table.shape[-1] * (operands.get("block_size") or key.shape[1])
    given = _first(operands, *_KEY_LENGTHS)
    key_lengths = _reader([most] * entries if given is None else given)
    starts, ends = operands.get("query_starts"), _first(operands, *_QUERY_ENDS)
    with on_host():
        bounds = _reader(host_view(starts)[1:] if starts is not None else () if ends is None else ends)
    # A captured kernel keeps no tensor of the card alive, so neither does this closure.
    is_paged, has_own_keys = table is not None, "seq_len" in operands

    def requests() -> tuple[Request, ...]:
        keys = key_lengths()
        if not is_a_run:
            queries, keys = [entry_tokens] * entries, keys * (entries if len(keys) == 1 else 1)
        elif edges := bounds():
            queries = _differences([min(max(each, 0), entry_tokens) for each in edges])
            keys = keys if is_paged else _differences(keys)
        else:
            queries = keys if has_own_keys else [1] * len(keys)
        # Padding requests may hold stale values.
        pairs = zip(queries, keys, strict=False)
        return tuple((count, min(length, most)) for count, length in pairs if count > 0 and length > 0)

    return requests


def _differences(ends: Sequence[int]) -> list[int]:
    return [end - start for start, end in pairwise([0, *ends])]


def _window(operands: Mapping[str, Any]) -> float:
    if operands.get("sparse_mode") == _BAND:
        return float(operands.get("pre_tokens", math.inf) + 1)
    return math.inf


def _is_causal(operands: Mapping[str, Any]) -> bool:
    is_by_default = "sparse_indices" in operands or "weights" in operands
    return bool(operands.get("sparse_mode", is_by_default))


def _chosen_keys(operands: Mapping[str, Any]) -> float:
    indices = operands.get("sparse_indices")
    return math.inf if indices is None else float(indices.shape[-1] * operands.get("sparse_block_size", 1))


def _pairs(queries: int, keys: int, most: float, is_causal: bool) -> float:
    """Of a query and a key that it sees, if no query sees more than `most`."""
    if not is_causal:
        return queries * min(keys, most)
    return float(np.arange(keys - queries + 1, keys + 1).clip(0, min(most, keys)).sum())
