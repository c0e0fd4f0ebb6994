"""How the Triton attention kernel divides a step. It needs no Triton, so a report can count launches without it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# The cube unit multiplies 16 rows at a time, but the softmax costs by the row. Eight float32s fill a 32-byte UB block.
MIN_ROWS = 8
CUBE_ROWS = 16
# These bounds keep a tile within the on-chip memory of A2 and A3. The last is for its rows times its channels.
MAX_ROWS = 128
MAX_KEYS = 128
MAX_TILE_SIZE = 128 * 128
# Only MLA has wider heads. Its tile is twice as large, and is worked on in halves.
MAX_HEAD_SIZE = 256
LATENT_ROWS = 64
LATENT_KEYS = 64
# With QK-norm and RoPE in the kernel, the queries take more of UB.
MAX_FUSED_ROWS = 32
# A5's compiler crashes on a matmul with 16 keys, so such a tile is padded.
MIN_SLOTS = 32
# A step in which no request has more tokens than this is taken for a decode step, with or without drafts.
MAX_DECODE_TOKENS = 8
# One core reads this many elements of the caches in less time than the merge's launch takes.
MAX_UNSPLIT_SIZE = 1024 * 2 * 128


class Tile(NamedTuple):
    """The query rows of one pair of matmuls. They hold the plan's `heads` for each of `tokens` tokens."""

    rows: int
    tokens: int


class Plan(NamedTuple):
    narrow: Tile
    """For a request whose tokens all fit it, as a decode's do."""
    wide: Tile | None
    """For the other requests. Without one, they take several narrow tiles."""
    heads: int
    keys: int
    splits: bool
    """Whether a task may be split over cores."""


def plan(
    query_shape: Sequence[int],
    value_cache_shape: Sequence[int],
    table_shape: Sequence[int],
    window: int,
    longest_query: int | None,
    cores: int,
    shares_rows: bool = True,
) -> Plan:
    """It does not depend on the numbers of tokens and requests, which say little of a padded step's mix.

    On A2 and A3 the compiler `shares_rows` between two vector cores. On A5 it does not, so a tile has half as many.
    """
    (_, heads, key_size), (_, block_size, kv_heads, value_size) = query_shape, value_cache_shape
    columns = _power_of_2(max(key_size, value_size))
    max_rows = LATENT_ROWS if columns > MAX_HEAD_SIZE else min(MAX_TILE_SIZE // columns, MAX_ROWS)
    max_rows //= 1 if shares_rows else 2
    tile_heads = min(heads // kv_heads, max_rows)

    def tile_for(tokens: int) -> Tile:
        return Tile(max(_power_of_2(tokens * tile_heads), MIN_ROWS), tokens)

    widest = tile_for(max_rows // tile_heads)
    if longest_query and longest_query <= min(widest.tokens, MAX_DECODE_TOKENS):
        narrow, wide = tile_for(longest_query), None
    elif columns > MAX_HEAD_SIZE and not shares_rows:
        # A5's UB does not hold the buffers of two MLA tiles.
        narrow, wide = widest, None
    else:
        narrow = tile_for(max(CUBE_ROWS // tile_heads, 1))
        wide = widest if widest.tokens > narrow.tokens else None
    keys = LATENT_KEYS if columns > MAX_HEAD_SIZE and (wide or narrow).rows == max_rows else MAX_KEYS
    max_keys = min(table_shape[1] * block_size, window or math.inf)
    splits = cores > 1 and max_keys * (key_size + value_size) > MAX_UNSPLIT_SIZE
    return Plan(narrow, wide, tile_heads, math.gcd(block_size, keys), splits)


def most_fused_rows(head_size: int) -> int:
    """The most that a request's tokens times a KV head's query heads may be, where attention takes in its KV write."""
    return MAX_FUSED_ROWS if head_size <= MAX_HEAD_SIZE // 2 else MAX_FUSED_ROWS // 2


def head_strides(heads: Tensor) -> tuple[int, int]:
    """Between tokens, and between heads. A lone token's may be any number, and each would be another binary."""
    return heads.stride(0) if len(heads) > 1 else heads.shape[1] * heads.stride(1), heads.stride(1)


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()
