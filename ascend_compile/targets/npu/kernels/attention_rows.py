"""Move the rows of an attention tile between a tensor of [token, head, channel] and the chip.

A tile's rows hold TILE_HEADS heads of TILE_TOKENS tokens, in runs: a token's heads, or a head's tokens if those are
more. A run is one block copy, so the longer kind takes fewer.

Every load and store is two-dimensional at most, with affine addresses and a rectangular mask. The vendor's compiler
turns those into block copies. It fails on a reshaped matmul operand, and a gather there reads outside its mask.
Runs are unrolled, since its mask analysis uses freed memory where a mask's first row is not a constant.
"""

import triton
import triton.language as tl


@triton.jit
def tokens_and_heads(
    ROWS: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's token and head. A2 and A3 compare integers on the scalar unit and floats on the vector unit."""
    RUN: tl.constexpr = TILE_TOKENS if TILE_TOKENS > TILE_HEADS else TILE_HEADS
    row = tl.arange(0, ROWS).to(tl.float32)
    run = tl.floor((row + 0.5) * (1 / RUN))
    if TILE_TOKENS > TILE_HEADS:
        token, head = row - run * RUN, run
    else:
        token, head = run, row - run * RUN
    return token, head


@triton.jit
def load_rows(
    start: tl.tensor, tokens: tl.tensor, heads: tl.tensor, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    FIRST: tl.constexpr, END: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The channels from `FIRST` up to `END`, among zeros."""
    BY_HEAD: tl.constexpr = TILE_TOKENS > TILE_HEADS
    RUN: tl.constexpr = TILE_TOKENS if BY_HEAD else TILE_HEADS
    ROW_STRIDE: tl.constexpr = TOKEN_STRIDE if BY_HEAD else HEAD_STRIDE
    RUN_STRIDE: tl.constexpr = HEAD_STRIDE if BY_HEAD else TOKEN_STRIDE
    runs, count = heads if BY_HEAD else tokens, tokens if BY_HEAD else heads
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets, in_head = row * ROW_STRIDE + channel, channel < END
    if FIRST > 0:
        in_head = in_head & (channel >= FIRST)
    rows = tl.load(start + offsets, mask=(row < count) & in_head, other=0.0)
    if TILE_TOKENS * TILE_HEADS > RUN:
        gathered = rows.to(tl.float32)
        for run in tl.static_range(1, TILE_TOKENS * TILE_HEADS // RUN):
            mask = (row >= run * RUN) & (row < run * RUN + tl.where(run < runs, count, 0)) & in_head
            row_zero = start + run * (RUN_STRIDE - RUN * ROW_STRIDE)
            gathered += tl.load(row_zero + offsets, mask=mask, other=0.0).to(tl.float32)
        rows = gathered.to(start.dtype.element_ty)
    return rows


@triton.jit
def store_rows(
    start: tl.tensor, rows: tl.tensor, tokens: tl.tensor, heads: tl.tensor, channels: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """To a contiguous tensor."""
    BY_HEAD: tl.constexpr = TILE_TOKENS > TILE_HEADS
    RUN: tl.constexpr = TILE_TOKENS if BY_HEAD else TILE_HEADS
    ROW_STRIDE: tl.constexpr = HEADS * SIZE if BY_HEAD else SIZE
    RUN_STRIDE: tl.constexpr = SIZE if BY_HEAD else HEADS * SIZE
    runs, count = heads if BY_HEAD else tokens, tokens if BY_HEAD else heads
    row, channel = tl.arange(0, rows.shape[0])[:, None], tl.arange(0, rows.shape[1])[None, :]
    offsets, in_head = row * ROW_STRIDE + channel, channel < channels
    rounded = rows.to(start.dtype.element_ty)
    tl.store(start + offsets, rounded, mask=(row < count) & in_head)
    for run in tl.static_range(1, TILE_TOKENS * TILE_HEADS // RUN):
        mask = (row >= run * RUN) & (row < run * RUN + tl.where(run < runs, count, 0)) & in_head
        tl.store(start + run * (RUN_STRIDE - RUN * ROW_STRIDE) + offsets, rounded, mask=mask)


@triton.jit
def load_sinks(start: tl.tensor, heads: tl.tensor, row_head: tl.tensor, TILE_TOKENS: tl.constexpr) -> tl.tensor:
    row = tl.arange(0, row_head.shape[0])
    if TILE_TOKENS == 1:
        sinks = tl.load(start + row, mask=row < heads, other=0.0).to(tl.float32)
    else:
        sinks = tl.full(row.shape, 0.0, tl.float32)
        for head in range(heads):
            sinks = tl.where(row_head == 0.0, tl.load(start + head).to(tl.float32), sinks)
            row_head -= 1.0
    return sinks
