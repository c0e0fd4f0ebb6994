"""What each core of our attention kernel does. This mirrors flash_decoding.py, and a test holds the two together."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Request = tuple[int, int]
"""The numbers of its queries and of its keys."""


class Tiles(NamedTuple):
    kinds: tuple[tuple[int, int], ...]
    """The tokens and the rows of the narrow tile, and of the wide one if there is one."""
    keys: int
    head_tiles: int
    window: int
    is_causal: bool
    cores: int
    splits: bool

    @classmethod
    def of(cls, arguments: Mapping[str, Any], cores: int) -> "Tiles":
        kinds = (arguments["TILE_TOKENS"], arguments["ROWS"]), (arguments["WIDE_TOKENS"], arguments["WIDE_ROWS"])
        group = arguments["GROUP"]
        head_tiles = arguments["HEADS"] // group * math.ceil(group / arguments["TILE_HEADS"])
        masks, splits = (arguments["WINDOW"], arguments["CAUSAL"]), arguments["partials"] is not None
        return cls(tuple(each for each in kinds if each[0]), arguments["TILE_KEYS"], head_tiles, *masks, cores, splits)


class Shares(NamedTuple):
    keys: np.ndarray
    """How many each core loads."""
    rows: np.ndarray
    """Each core's steps, times the rows of their tiles."""
    partial_rows: int
    """Those that all cores leave for the merge."""


@functools.lru_cache(16)
def shares_of_the_cores(requests: Sequence[Request], tiles: Tiles) -> Shares:
    keys, rows, partial_rows = np.zeros(tiles.cores, int), np.zeros(tiles.cores, int), 0
    narrow_tokens = tiles.kinds[0][0] if len(tiles.kinds) > 1 else math.inf
    for is_wide, (tile_tokens, tile_rows) in enumerate(tiles.kinds):
        of_this_kind = [each for each in requests if each[0] <= each[1] and (each[0] > narrow_tokens) == is_wide]
        if not of_this_kind:
            continue
        first_key, end_key = np.hstack([_visible_keys(*each, tile_tokens, tiles) for each in of_this_kind])
        first_tile = first_key // tiles.keys
        steps = -(-end_key // tiles.keys) - first_tile
        start = steps.cumsum() - steps
        edges = np.arange(tiles.cores + 1)[:, None] * math.ceil(steps.sum() / tiles.cores)
        # Of each task, the steps that fall before each core.
        before = (edges - start).clip(0, steps) if tiles.splits else (start < edges) * steps
        taken, order = np.diff(before, axis=0), slice(None, None, -1 if is_wide else 1)
        keys += np.diff(((first_tile + before) * tiles.keys).clip(first_key, end_key).sum(1))[order]
        rows += taken.sum(1)[order] * tile_rows
        partial_rows += int(((taken > 0) & (taken < steps)).sum()) * tile_rows
    return Shares(keys, rows, partial_rows)


def _visible_keys(queries: int, length: int, tile_tokens: int, tiles: Tiles) -> np.ndarray:
    """Of each of a request's tasks, the first key and the end of the keys."""
    position, reach = np.arange(length - queries, length, tile_tokens), (tiles.window or length) - 1
    end_key = position + tile_tokens + (0 if tiles.is_causal else reach)
    return np.repeat(np.clip([position - reach, end_key], 0, length), tiles.head_tiles, axis=1)
