"""How the Triton attention kernel divides a step. It needs no Triton, so a report can count launches without it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_HEAD_SIZE = 256

# The cube unit multiplies 16 rows at a time, but the softmax costs by the row. Eight float32s fill a 32-byte UB block.
MIN_ROWS = 8
CUBE_ROWS = 16
# These bounds keep a tile within the 192 KiB of UB on A2 and A3.
MAX_ROWS = 32
MAX_KEYS = 128
MAX_LATENT_KEYS = 32
# A5's compiler crashes on a matmul with 16 keys, so such a tile is padded.
MIN_SLOTS = 32
# With this many tasks for each core, whole tasks fill the cores, and the merge's launch is saved.
TASKS_PER_CORE = 4


class Tile(NamedTuple):
    """What one pair of matmuls takes. The rows hold `heads` query heads of each of `tokens` tokens."""

    rows: int
    tokens: int
    heads: int
    keys: int


def choose_tile(tokens: int, requests: int, group: int, head_size: int, block_size: int) -> Tile:
    """Give one model at most three tiles over all its batch sizes, since each is compiled separately."""
    max_rows = MAX_ROWS if head_size <= MAX_HEAD_SIZE // 2 else CUBE_ROWS
    keys = math.gcd(block_size, MAX_KEYS if head_size <= MAX_HEAD_SIZE else MAX_LATENT_KEYS)
    if tokens <= requests:
        rows = min(max(1 << (group - 1).bit_length(), MIN_ROWS), max_rows)
        return Tile(rows, 1, min(group, rows), keys)
    rows = CUBE_ROWS if tokens * group <= requests * CUBE_ROWS else max_rows
    return Tile(rows, max(rows // group, 1), min(group, rows), keys)


class Plan(NamedTuple):
    tile: Tile
    splits: bool
    """Whether a long request may be split over cores."""


def plan(
    query_shape: Sequence[int],
    value_cache_shape: Sequence[int],
    table_shape: Sequence[int],
    requests: int,
    window: int,
    cores: int,
) -> Plan:
    (tokens, heads, key_size), (_, block_size, kv_heads, value_size) = query_shape, value_cache_shape
    group, max_length = heads // kv_heads, table_shape[1] * block_size
    tile = choose_tile(tokens, requests, group, max(key_size, value_size), block_size)
    query_tiles = max(min(tokens, requests), math.ceil(tokens / tile.tokens))
    tasks = query_tiles * kv_heads * math.ceil(group / tile.heads)
    max_keys = min(max_length, window) if window else max_length
    return Plan(tile, cores > 1 and max_keys > 2 * tile.keys and tasks < TASKS_PER_CORE * cores)
