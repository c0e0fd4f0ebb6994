"""The Triton kernels of paged attention: flash-decoding, with a stream-K schedule that is made on the device.

A task is one tile of a request's tokens and of one KV head's query heads. It takes one step for each tile of keys that
it can see. The steps of all tasks are laid end to end, and each core takes an equal run of them. A task that falls on
several cores leaves a partial result on each, for `merge_splits`.

A request whose tokens fit the narrow tile takes that, and any other takes the wide one. Each kind is shared out by
itself, so the cores are even whatever a wide step costs beside a narrow one.
"""

import triton
import triton.language as tl

from ascend_compile.targets.npu.kernels.attention_rows import store_rows
from ascend_compile.targets.npu.kernels.attention_task import attend_task

# A core's record for the merge has four int32 fields, and a 64-byte cache line to itself.
RECORD_SIZE = tl.constexpr(16)
ZEROS_PER_STORE = tl.constexpr(4096)
MERGED_AT_ONCE = tl.constexpr(4096)


@triton.jit
def _clamped(count: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Steps are counted in int64, since a long prefill has more than 2^31. Within a tile, int32 holds them."""
    return tl.cast(tl.minimum(tl.maximum(count, least), most), tl.int32)


@triton.jit
def _read_request(
    lengths: tl.tensor, query_starts: tl.tensor, request: tl.tensor, begin: tl.tensor, tokens: tl.tensor,
    max_length: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return a request's end token, its length, and its number of tokens, which is 0 for padding."""
    # Padding requests may hold stale values, so both are clamped to what the tensors hold.
    end = _clamped(tl.cast(tl.load(query_starts + request + 1), tl.int32), begin, tokens)
    length = tl.minimum(tl.cast(tl.load(lengths + request), tl.int32), max_length)
    return end, length, tl.where(end - begin <= length, end - begin, 0)


@triton.jit
def _visible_keys(
    position: tl.tensor, tokens: tl.tensor, length: tl.tensor, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the first key that these tokens see, the end of those keys, and the steps that they take."""
    first_key, end_key = 0, length
    if WINDOW > 0:
        first_key = tl.maximum(position - (WINDOW - 1), 0)
    if CAUSAL:
        end_key = position + tokens
    elif WINDOW > 0:
        end_key = tl.minimum(position + tokens + (WINDOW - 1), length)
    return first_key, end_key, (end_key + (TILE_KEYS - 1)) // TILE_KEYS - first_key // TILE_KEYS


@triton.jit
def _steps_of(
    count: tl.tensor, length: tl.tensor, tile_tokens: tl.tensor, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of a request's tokens, for one tile of heads."""
    total = tl.cast(0, tl.int64)
    for position in range(length - count, length, tile_tokens):
        tokens = tl.minimum(length - position, tile_tokens)
        _, _, steps = _visible_keys(position, tokens, length, CAUSAL, WINDOW, TILE_KEYS)
        total += steps
    return total


@triton.jit
def _zero_tokens(out: tl.tensor, begin: tl.tensor, end: tl.tensor, TOKEN_SIZE: tl.constexpr) -> None:
    """Write this core's part of the zeros for the tokens from `begin` up to `end`."""
    first, stop = begin * TOKEN_SIZE + tl.program_id(0) * ZEROS_PER_STORE, end * TOKEN_SIZE
    for start in range(first, stop, tl.num_programs(0) * ZEROS_PER_STORE):
        index = tl.arange(0, ZEROS_PER_STORE)
        tl.store(out + start + index, tl.full([ZEROS_PER_STORE], 0, out.dtype.element_ty), mask=index < stop - start)


@triton.jit(do_not_specialize=["tokens", "requests", "blocks", "max_length", "table_stride"])
def attend_tiles(
    query: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor, block_table: tl.tensor, lengths: tl.tensor,
    query_starts: tl.tensor, sinks: tl.tensor, rotary_query: tl.tensor, rotary_cache: tl.tensor, out: tl.tensor,
    out_log_sums: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, records: tl.tensor,
    tokens: tl.tensor, requests: tl.tensor, blocks: tl.tensor, max_length: tl.tensor, table_stride: tl.tensor,
    scale: tl.tensor,
    new_keys: tl.tensor, new_values: tl.tensor, slot_mapping: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    positions: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, query_bias: tl.tensor, key_bias: tl.tensor,
    eps: tl.tensor, weight_offset: tl.tensor, written_keys: tl.tensor, written_values: tl.tensor,
    QUERY_TOKEN_STRIDE: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr,
    KEY_BLOCK_STRIDE: tl.constexpr, KEY_SLOT_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr,
    VALUE_BLOCK_STRIDE: tl.constexpr, VALUE_SLOT_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    ROTARY_TOKEN_STRIDE: tl.constexpr, ROTARY_HEAD_STRIDE: tl.constexpr,
    ROTARY_BLOCK_STRIDE: tl.constexpr, ROTARY_SLOT_STRIDE: tl.constexpr, ROTARY_SIZE: tl.constexpr,
    NEW_KEY_TOKEN_STRIDE: tl.constexpr, NEW_KEY_HEAD_STRIDE: tl.constexpr, NEW_VALUE_TOKEN_STRIDE: tl.constexpr,
    NEW_VALUE_HEAD_STRIDE: tl.constexpr, COS_STRIDE: tl.constexpr, SIN_STRIDE: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr, SLOTS: tl.constexpr, KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr, TILE_TOKENS: tl.constexpr, ROWS: tl.constexpr, WIDE_TOKENS: tl.constexpr,
    WIDE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Run this core's steps. Without `partials`, a task runs whole on the core that has its first step."""
    SPLIT: tl.constexpr = partials is not None
    GROUP_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    HEAD_TILES: tl.constexpr = HEADS // GROUP * GROUP_TILES
    cores = tl.num_programs(0)

    # The first pass over the requests counts the steps, and zeroes the padding between the real tokens.
    first_token = _clamped(tl.cast(tl.load(query_starts), tl.int32), 0, tokens)
    begin, last_real_end, narrow_requests, wide_requests = first_token, 0, 0, 0
    narrow_steps, wide_steps = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    for request in range(requests):
        end, length, count = _read_request(lengths, query_starts, request, begin, tokens, max_length)
        if count > 0:
            if last_real_end < begin:
                _zero_tokens(out, last_real_end, begin, HEADS * VALUE_SIZE)
            last_real_end = end
            is_wide = count > (TILE_TOKENS if WIDE_TOKENS else tokens)
            its_steps = _steps_of(count, length, tl.where(is_wide, WIDE_TOKENS, TILE_TOKENS), CAUSAL, WINDOW, TILE_KEYS)
            if is_wide:
                wide_steps, wide_requests = wide_steps + its_steps * HEAD_TILES, request + 1
            else:
                narrow_steps, narrow_requests = narrow_steps + its_steps * HEAD_TILES, request + 1
        begin = end
    _zero_tokens(out, last_real_end, tokens, HEADS * VALUE_SIZE)

    for wide in tl.static_range(2 if WIDE_TOKENS else 1):
        # The last cores get the shorter runs, so the two kinds count the cores from opposite ends.
        core = cores - 1 - tl.program_id(0) if wide else tl.program_id(0)
        # This core's steps run from `low` up to `low + share`, counted from the current tokens' first step.
        share = tl.maximum(((wide_steps if wide else narrow_steps) + cores - 1) // cores, 1)
        low, begin, tile_tokens = core * share, first_token, WIDE_TOKENS if wide else TILE_TOKENS
        first_part = cores * (2 * ROWS) + core * (2 * WIDE_ROWS) if wide else core * (2 * ROWS)
        later_parts, split_row, split_tokens, split_heads = 0, 0, 0, 0
        for request in range(wide_requests if wide else narrow_requests):
            end, length, count = _read_request(lengths, query_starts, request, begin, tokens, max_length)
            if WIDE_TOKENS > 0:
                count = tl.where(count > TILE_TOKENS if wide else count <= TILE_TOKENS, count, 0)
            for done in range(0, count, tile_tokens):
                token, position, task_tokens = (
                    begin + done,
                    length - count + done,
                    tl.minimum(count - done, tile_tokens),
                )
                first_key, end_key, steps = _visible_keys(position, task_tokens, length, CAUSAL, WINDOW, TILE_KEYS)
                first, last = _clamped(low, 0, steps * HEAD_TILES), _clamped(low + share, 0, steps * HEAD_TILES)
                for task in range((first if SPLIT else first + steps - 1) // steps, (last + steps - 1) // steps):
                    in_group = tl.cast(task, tl.int32) % GROUP_TILES * TILE_HEADS
                    head, task_heads = task // GROUP_TILES * GROUP + in_group, tl.minimum(GROUP - in_group, TILE_HEADS)
                    before, after = 0, 0
                    if SPLIT:
                        # These many of the task's steps fall on earlier cores and on later ones.
                        before, after = tl.maximum(first - task * steps, 0), tl.maximum((task + 1) * steps - last, 0)
                        # Only a core's last task can go on in later cores, so the last of these values are kept.
                        later_parts = tl.where(before > 0, 0, tl.cast((after + share - 1) // share, tl.int32))
                        split_row, split_tokens, split_heads = token * HEADS + head, task_tokens, task_heads
                    first_tile = first_key // TILE_KEYS
                    attend_task(
                        query, key_cache, value_cache, block_table + request * table_stride, sinks, rotary_query,
                        rotary_cache, out, out_log_sums, partials, log_sums, blocks, scale, tokens,
                        new_keys, new_values, slot_mapping, cos, sin, positions, query_norm, key_norm, query_bias,
                        key_bias, eps, weight_offset, written_keys, written_values, done,
                        token, task_tokens, head, task_heads, position,
                        tl.maximum(first_key, (first_tile + before) * TILE_KEYS),
                        tl.minimum(end_key, (first_tile + steps - after) * TILE_KEYS),
                        before == 0, after == 0, first_part + tl.where(before > 0, 0, WIDE_ROWS if wide else ROWS),
                        QUERY_TOKEN_STRIDE, QUERY_HEAD_STRIDE, KEY_BLOCK_STRIDE, KEY_SLOT_STRIDE, KEY_HEAD_STRIDE,
                        VALUE_BLOCK_STRIDE, VALUE_SLOT_STRIDE, VALUE_HEAD_STRIDE, ROTARY_TOKEN_STRIDE,
                        ROTARY_HEAD_STRIDE, ROTARY_BLOCK_STRIDE, ROTARY_SLOT_STRIDE, ROTARY_SIZE,
                        NEW_KEY_TOKEN_STRIDE, NEW_KEY_HEAD_STRIDE, NEW_VALUE_TOKEN_STRIDE, NEW_VALUE_HEAD_STRIDE,
                        COS_STRIDE, SIN_STRIDE, PAIRS, INTERLEAVED, HEADS, GROUP,
                        KEY_SIZE, VALUE_SIZE, BLOCK_SIZE, CAUSAL, WINDOW, SOFTCAP, TILE_HEADS, TILE_KEYS, SLOTS,
                        KEY_COLUMNS, VALUE_COLUMNS, WIDE_TOKENS if wide else TILE_TOKENS, WIDE_ROWS if wide else ROWS,
                    )  # fmt: skip
                low -= steps * HEAD_TILES
            begin = end

        if SPLIT:
            record = records + (wide * cores + core) * RECORD_SIZE
            tl.store(record, later_parts)
            tl.store(record + 1, split_row)
            tl.store(record + 2, split_tokens)
            tl.store(record + 3, split_heads)


@triton.jit
def _merge_tasks(
    partials: tl.tensor, log_sums: tl.tensor, records: tl.tensor, out: tl.tensor, out_log_sums: tl.tensor,
    cores: tl.tensor, HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, TILE_HEADS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr, TILE_TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = VALUE_COLUMNS if ROWS * VALUE_COLUMNS <= MERGED_AT_ONCE else MERGED_AT_ONCE // ROWS
    PIECES: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    # The last core starts no task that another finishes.
    for piece in range(tl.program_id(0), (cores - 1) * PIECES, tl.num_programs(0)):
        core = tl.cast(piece, tl.int32) // PIECES
        channel = (piece - core * PIECES) * COLUMNS
        record = records + core * RECORD_SIZE
        later_parts = tl.load(record)
        if later_parts > 0:
            row = tl.arange(0, ROWS)
            offsets = row[:, None] * VALUE_COLUMNS + tl.arange(0, COLUMNS)[None, :]
            first_part = (core * 2 + 1) * ROWS
            weighted = tl.load(partials + (first_part * VALUE_COLUMNS + channel) + offsets)
            maximum = tl.load(log_sums + first_part + row)
            total = tl.full([ROWS], 1.0, tl.float32)
            for later in range(later_parts):
                part = (core + 1 + later) * (2 * ROWS)
                partial = tl.load(partials + (part * VALUE_COLUMNS + channel) + offsets)
                log_sum = tl.load(log_sums + part + row)
                new_maximum = tl.maximum(maximum, log_sum)
                rescale, weight = tl.exp(maximum - new_maximum), tl.exp(log_sum - new_maximum)
                weighted = weighted * rescale[:, None] + partial * weight[:, None]
                total = total * rescale + weight
                maximum = new_maximum
            first_row, tokens, heads = tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
            store_rows(
                out + (first_row * VALUE_SIZE + channel), weighted / total[:, None], tokens, heads,
                VALUE_SIZE - channel, HEADS, VALUE_SIZE, TILE_TOKENS, TILE_HEADS,
            )  # fmt: skip
            if out_log_sums is not None:  # noqa: SIM102 - Triton decides only the outer test as it compiles
                if channel == 0:
                    tl.store(out_log_sums + first_row + row, maximum + tl.log(total), mask=row < heads)


@triton.jit(do_not_specialize=["cores"])
def merge_splits(
    partials: tl.tensor, log_sums: tl.tensor, records: tl.tensor, out: tl.tensor, out_log_sums: tl.tensor,
    cores: tl.tensor, HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, TILE_HEADS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr, TILE_TOKENS: tl.constexpr, ROWS: tl.constexpr, WIDE_TOKENS: tl.constexpr,
    WIDE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """For each core that started a task and did not finish it, average the parts by their softmax denominators."""
    _merge_tasks(
        partials, log_sums, records, out, out_log_sums, cores, HEADS, VALUE_SIZE, TILE_HEADS, VALUE_COLUMNS,
        TILE_TOKENS, ROWS,
    )  # fmt: skip
    if WIDE_TOKENS > 0:
        first_part = cores * (2 * ROWS)
        _merge_tasks(
            partials + first_part * VALUE_COLUMNS, log_sums + first_part, records + cores * RECORD_SIZE, out,
            out_log_sums, cores, HEADS, VALUE_SIZE, TILE_HEADS, VALUE_COLUMNS, WIDE_TOKENS, WIDE_ROWS,
        )  # fmt: skip
