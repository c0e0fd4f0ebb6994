"""The Triton kernels of paged attention: flash-decoding, with a stream-K schedule that is made on the device.

A task is one tile of a request's tokens and query heads, and it takes one step for each tile of keys. The steps of
all tasks are laid end to end, and each core takes an equal run of them. A task that falls on several cores leaves a
partial result on each, and `merge_splits` combines them.
"""

import triton
import triton.language as tl

# A running maximum starts far above a masked score, so that a row with no visible key yet gives every key weight 0.
NO_MAXIMUM = tl.constexpr(-1e30)
MASKED = tl.constexpr(-1e32)
# A core's record for the merge has four int32 fields, and a 64-byte cache line to itself.
RECORD_SIZE = tl.constexpr(16)
ZEROS_PER_STORE = tl.constexpr(4096)


@triton.jit
def _read_request(
    lengths: tl.tensor, query_starts: tl.tensor, request: tl.tensor, begin: tl.tensor, tokens: tl.tensor,
    max_length: tl.tensor,
    HEAD_TILES: tl.constexpr, WINDOW: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return a request's end token, length, task count, first key tile and steps a task. Padding has no tasks."""
    # Padding requests may hold stale values, so both are clamped to what the tensors hold.
    end = tl.minimum(tl.maximum(tl.load(query_starts + request + 1).to(tl.int32), begin), tokens)
    length = tl.minimum(tl.load(lengths + request).to(tl.int32), max_length)
    count = end - begin
    tasks = tl.where(count <= length, (count + (TILE_TOKENS - 1)) // TILE_TOKENS * HEAD_TILES, 0)
    first_tile = 0
    if WINDOW:
        first_tile = tl.maximum(length - count - (WINDOW - 1), 0) // TILE_KEYS
    steps = tl.maximum((length + (TILE_KEYS - 1)) // TILE_KEYS - first_tile, 1)
    return end, length, tasks, first_tile, steps


@triton.jit
def _zero_tokens(out: tl.tensor, begin: tl.tensor, end: tl.tensor, TOKEN_SIZE: tl.constexpr) -> None:
    """Write this core's part of the zeros for the tokens from `begin` up to `end`."""
    first, stop = begin * TOKEN_SIZE + tl.program_id(0) * ZEROS_PER_STORE, end * TOKEN_SIZE
    for start in range(first, stop, tl.num_programs(0) * ZEROS_PER_STORE):
        index = tl.arange(0, ZEROS_PER_STORE)
        tl.store(out + start + index, tl.full([ZEROS_PER_STORE], 0, out.dtype.element_ty), mask=index < stop - start)


@triton.jit
def _query_tile(
    start: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the pointers and mask of a task's queries or results.

    Tokens and heads get an axis each, because the vendor's compiler makes a block copy only of affine addresses.
    """
    head, channel = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, TILE_SIZE)[None, :]
    offsets, mask = head * HEAD_STRIDE + channel, head < heads
    if SIZE < TILE_SIZE:
        mask = mask & (channel < SIZE)
    if TILE_TOKENS > 1:
        token = tl.arange(0, TILE_TOKENS)[:, None, None]
        offsets, mask = token * TOKEN_STRIDE + offsets[None, :, :], (token < tokens) & mask[None, :, :]
    return start + offsets, mask


@triton.jit
def _store_result(
    start: tl.tensor, result: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_VALUE: tl.constexpr,
) -> None:  # fmt: skip
    pointers, mask = _query_tile(
        start, tokens, heads, HEADS * VALUE_SIZE, VALUE_SIZE, VALUE_SIZE, TILE_TOKENS, TILE_HEADS, TILE_VALUE
    )
    tl.store(pointers, result.to(start.dtype.element_ty).reshape(pointers.shape), mask=mask)


@triton.jit(do_not_specialize=["tokens", "requests", "blocks", "max_length", "table_stride"])
def attend_tiles(
    query: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor, block_table: tl.tensor, lengths: tl.tensor,
    query_starts: tl.tensor, sinks: tl.tensor, out: tl.tensor, partials: tl.tensor, log_sums: tl.tensor,
    records: tl.tensor,
    tokens: tl.tensor, requests: tl.tensor, blocks: tl.tensor, max_length: tl.tensor, table_stride: tl.tensor,
    scale: tl.tensor,
    QUERY_TOKEN_STRIDE: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr,
    KEY_BLOCK_STRIDE: tl.constexpr, KEY_SLOT_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr,
    VALUE_BLOCK_STRIDE: tl.constexpr, VALUE_SLOT_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_KEY: tl.constexpr, TILE_VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """Run this core's steps. Without `partials`, a task runs whole on the core that has its first step."""
    ROWS: tl.constexpr = TILE_TOKENS * TILE_HEADS
    GROUP_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    HEAD_TILES: tl.constexpr = HEADS // GROUP * GROUP_TILES
    core, cores = tl.program_id(0), tl.num_programs(0)

    first_token = tl.minimum(tl.maximum(tl.load(query_starts).to(tl.int32), 0), tokens)
    begin, written, all_steps = first_token, 0, 0
    for request in range(requests):
        end, _, tasks, _, steps = _read_request(
            lengths, query_starts, request, begin, tokens, max_length, HEAD_TILES, WINDOW, TILE_TOKENS, TILE_KEYS
        )
        if tasks > 0:
            if written < begin:
                _zero_tokens(out, written, begin, HEADS * VALUE_SIZE)
            written = end
            all_steps += tasks * steps
        begin = end
    _zero_tokens(out, written, tokens, HEADS * VALUE_SIZE)

    slot = tl.arange(0, TILE_KEYS)[:, None]
    key_channel, value_channel = tl.arange(0, TILE_KEY)[None, :], tl.arange(0, TILE_VALUE)[None, :]
    key_offsets, value_offsets = slot * KEY_SLOT_STRIDE + key_channel, slot * VALUE_SLOT_STRIDE + value_channel
    # A2 and A3 compare integers on the scalar unit and floats on the vector unit, so scores are masked by floats.
    column = tl.arange(0, TILE_KEYS).to(tl.float32)[None, :]
    row = tl.arange(0, ROWS)
    if TILE_TOKENS > 1:
        row_token = tl.floor(row.to(tl.float32) * (1 / TILE_HEADS))

    share = tl.maximum((all_steps + cores - 1) // cores, 1)
    # This core's steps run from `low` up to `low + share`, counted from the current request's first step.
    low, begin = core * share, first_token
    later_parts, split_offset, split_tokens, split_heads = 0, 0, 0, 0
    for request in range(requests):
        end, length, tasks, first_tile, steps = _read_request(
            lengths, query_starts, request, begin, tokens, max_length, HEAD_TILES, WINDOW, TILE_TOKENS, TILE_KEYS
        )
        first_task = tl.maximum(low if partials is not None else low + steps - 1, 0) // steps
        end_task = tl.minimum((low + share + steps - 1) // steps, tasks)
        for task in range(first_task, end_task):
            # Token tiles vary fastest, so that each core gets early and late ones of a causal prefill.
            token_tiles = tasks // HEAD_TILES
            token, head_tile = begin + task % token_tiles * TILE_TOKENS, task // token_tiles
            kv_head, in_group = head_tile // GROUP_TILES, head_tile % GROUP_TILES * TILE_HEADS
            head = kv_head * GROUP + in_group
            task_tokens, task_heads = tl.minimum(end - token, TILE_TOKENS), tl.minimum(GROUP - in_group, TILE_HEADS)

            position = length - (end - token)
            first_key, end_key = 0, length
            if WINDOW:
                first_key = tl.maximum(position - (WINDOW - 1), 0)
            if CAUSAL:
                end_key = position + task_tokens
            elif WINDOW:
                end_key = tl.minimum(position + task_tokens + (WINDOW - 1), length)
            first_step = 0
            if partials is not None:
                first_step = low - task * steps
                end_step = first_step + share
                first_key = tl.maximum(first_key, (first_tile + first_step) * TILE_KEYS)
                end_key = tl.minimum(end_key, (first_tile + tl.minimum(end_step, steps)) * TILE_KEYS)

            pointers, mask = _query_tile(
                query + (token * QUERY_TOKEN_STRIDE + head * QUERY_HEAD_STRIDE), task_tokens, task_heads,
                QUERY_TOKEN_STRIDE, QUERY_HEAD_STRIDE, KEY_SIZE, TILE_TOKENS, TILE_HEADS, TILE_KEY,
            )  # fmt: skip
            queries = tl.load(pointers, mask=mask, other=0.0).reshape(ROWS, TILE_KEY)
            # The softmax starts from one key with no value. That is the sink, or else a key that any other outweighs.
            maximum = tl.full([ROWS], NO_MAXIMUM, tl.float32)
            if sinks is not None:
                in_tile = tl.arange(0, TILE_HEADS)
                sink = tl.load(sinks + head + in_tile, mask=in_tile < task_heads, other=0.0).to(tl.float32)
                sink = sink[None, :].broadcast_to(TILE_TOKENS, TILE_HEADS).reshape(ROWS)
                # Only the first part of a split task counts the sink.
                maximum = tl.maximum(maximum, sink + tl.where(first_step > 0, MASKED, 0.0))
            total = tl.full([ROWS], 1.0, tl.float32)
            weighted = tl.full([ROWS, TILE_VALUE], 0.0, tl.float32)

            pages = block_table + request * table_stride
            keys_of_head = key_cache + kv_head.to(tl.int64) * KEY_HEAD_STRIDE
            values_of_head = value_cache + kv_head.to(tl.int64) * VALUE_HEAD_STRIDE
            for tile in range(first_key // TILE_KEYS, (end_key + (TILE_KEYS - 1)) // TILE_KEYS):
                # Only slots that this task can see are read, since a weight of 0 would not cancel a NaN.
                start = tile * TILE_KEYS
                count = tl.minimum(end_key - start, TILE_KEYS)
                if WINDOW:
                    skipped = tl.maximum(first_key - start, 0)
                    start, count = start + skipped, count - skipped
                block = tl.minimum(tl.maximum(tl.load(pages + start // BLOCK_SIZE).to(tl.int32), 0), blocks - 1)
                block, in_block = block.to(tl.int64), start % BLOCK_SIZE
                key_mask = slot < count
                value_mask = key_mask
                if KEY_SIZE < TILE_KEY:
                    key_mask = key_mask & (key_channel < KEY_SIZE)
                if VALUE_SIZE < TILE_VALUE:
                    value_mask = value_mask & (value_channel < VALUE_SIZE)
                key_start = keys_of_head + (block * KEY_BLOCK_STRIDE + in_block * KEY_SLOT_STRIDE)
                value_start = values_of_head + (block * VALUE_BLOCK_STRIDE + in_block * VALUE_SLOT_STRIDE)
                keys = tl.load(key_start + key_offsets, mask=key_mask, other=0.0)
                values = tl.load(value_start + value_offsets, mask=value_mask, other=0.0)

                scores = tl.dot(queries, tl.trans(keys))
                if SOFTCAP:
                    # This is SOFTCAP * tanh(scaled / SOFTCAP). Stock Triton has no portable tanh.
                    scores = SOFTCAP - 2 * SOFTCAP / (tl.exp(scores * (scale * (2 / SOFTCAP))) + 1.0)
                else:
                    scores = scores * scale
                scores = tl.where(column < count.to(tl.float32), scores, MASKED)
                if TILE_TOKENS > 1:
                    ahead = column - (row_token + (position - start).to(tl.float32))[:, None]
                    if CAUSAL:
                        scores = tl.where(ahead <= 0.0, scores, MASKED)
                    if WINDOW:
                        scores = tl.where(tl.abs(ahead) < WINDOW * 1.0, scores, MASKED)

                new_maximum = tl.maximum(maximum, tl.max(scores, 1))
                weights = tl.exp(scores - new_maximum[:, None])
                rescale = tl.exp(maximum - new_maximum)
                total = total * rescale + tl.sum(weights, 1)
                weighted = weighted * rescale[:, None] + tl.dot(weights.to(values.dtype), values)
                maximum = new_maximum

            result = weighted / total[:, None]
            offset = (token * HEADS + head) * VALUE_SIZE
            if partials is not None:
                is_whole = (first_step <= 0) & (end_step >= steps)
                if not is_whole:
                    part = (core * 2 + tl.where(first_step > 0, 0, 1)) * ROWS
                    tl.store(partials + part * TILE_VALUE + (row[:, None] * TILE_VALUE + value_channel), result)
                    tl.store(log_sums + part + row, maximum + tl.log(total))
                else:
                    _store_result(
                        out + offset, result, task_tokens, task_heads,
                        HEADS, VALUE_SIZE, TILE_TOKENS, TILE_HEADS, TILE_VALUE,
                    )  # fmt: skip
                # Only a core's last task can go on in later cores, so the last of these assignments is the one.
                later_parts = tl.where(first_step > 0, 0, (tl.maximum(steps - end_step, 0) + share - 1) // share)
                split_offset, split_tokens, split_heads = offset, task_tokens, task_heads
            else:
                _store_result(
                    out + offset, result, task_tokens, task_heads,
                    HEADS, VALUE_SIZE, TILE_TOKENS, TILE_HEADS, TILE_VALUE,
                )  # fmt: skip
        low -= tasks * steps
        begin = end

    if partials is not None:
        record = records + core * RECORD_SIZE
        tl.store(record, later_parts)
        tl.store(record + 1, split_offset)
        tl.store(record + 2, split_tokens)
        tl.store(record + 3, split_heads)


@triton.jit(do_not_specialize=["cores"])
def merge_splits(
    partials: tl.tensor, log_sums: tl.tensor, records: tl.tensor, out: tl.tensor, cores: tl.tensor,
    HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """For each core that started a task and did not finish it, average the parts by their softmax denominators."""
    ROWS: tl.constexpr = TILE_TOKENS * TILE_HEADS
    for core in range(tl.program_id(0), cores, tl.num_programs(0)):
        record = records + core * RECORD_SIZE
        later_parts = tl.load(record)
        if later_parts > 0:
            row = tl.arange(0, ROWS)
            offsets = row[:, None] * TILE_VALUE + tl.arange(0, TILE_VALUE)[None, :]
            first_part = (core * 2 + 1) * ROWS
            weighted = tl.load(partials + first_part * TILE_VALUE + offsets)
            maximum = tl.load(log_sums + first_part + row)
            total = tl.full([ROWS], 1.0, tl.float32)
            for later in range(later_parts):
                part = (core + 1 + later) * (2 * ROWS)
                log_sum = tl.load(log_sums + part + row)
                new_maximum = tl.maximum(maximum, log_sum)
                rescale, weight = tl.exp(maximum - new_maximum), tl.exp(log_sum - new_maximum)
                partial = tl.load(partials + part * TILE_VALUE + offsets)
                weighted = weighted * rescale[:, None] + partial * weight[:, None]
                total = total * rescale + weight
                maximum = new_maximum
            _store_result(
                out + tl.load(record + 1), weighted / total[:, None], tl.load(record + 2), tl.load(record + 3),
                HEADS, VALUE_SIZE, TILE_TOKENS, TILE_HEADS, TILE_VALUE,
            )  # fmt: skip
