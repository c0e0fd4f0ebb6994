"""How attention's work falls on the cores, counted from the running kernel, and the emulated clock's model of that."""

from collections import Counter
from inspect import signature
from itertools import accumulate
from types import FunctionType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton.language as tl
from hypothesis import given
from triton.runtime.jit import KernelInterface

from ascend_compile.emulator.attention_schedule import Tiles, shares_of_the_cores
from ascend_compile.targets.npu.kernels import flash_decoding
from ascend_compile.targets.npu.kernels.paged_attention import attend
from tests.kernels.attention_cases import latent_steps, steps
from tests.kernels.catalogue import examples
from tests.kernels.interpreter import DTYPE, interpret
from tests.kernels.launches import record_launches

CORES = 24
LENGTHS = np.random.default_rng(0).lognormal(np.log(1500), 1, 128).astype(int) + 1
MIXES = {
    "one of 100k among 63 of 512": [(1, 100_000), *[(1, 512)] * 63],
    "one of 100k among 95 of 512": [*[(1, 512)] * 95, (1, 100_000)],
    "128 log-normal lengths": [(1, int(each)) for each in LENGTHS],
    "a prefill of 16k": [(16384, 16384)],
    "a prefill of 2k with 63 decodes of 4k": [*[(1, 4096)] * 63, (2048, 2048)],
    "a prompt of 448 with 63 decodes of 2k": [*[(1, 2000)] * 63, (448, 448), *[(0, 0)] * 192],
    "a chunk behind 100k": [(512, 100_000), *[(0, 0)] * 255],
    "drafts": [(4, int(each) + 3) for each in LENGTHS],
}
LAYERS = {"8 KV heads": (32, 8, 128), "2 KV heads": (16, 2, 128), "1 KV head": (8, 1, 128), "MLA": (16, 1, 512)}


class Pointer(NamedTuple):
    tensor: torch.Tensor
    offset: int = 0

    def __add__(self, more):
        return Pointer(self.tensor, self.offset + more)


def parts_of_each_core(launch):
    """Run the kernel's own source on NumPy's integers, which is far quicker than Triton's interpreter.

    Only the schedule runs. The arguments with which it would start each part of a task are recorded.
    """
    parts, names = [], list(signature(flash_decoding.attend_task.fn).parameters)
    scope = {name: each.value for name, each in vars(flash_decoding).items() if isinstance(each, tl.constexpr)}
    for name, each in vars(flash_decoding).items():
        if isinstance(each, KernelInterface):
            scope[name] = FunctionType(each.fn.__code__, scope)
    scope["attend_task"] = lambda *args: parts[-1].append(dict(zip(names, args, strict=True)))
    scope["_zero_tokens"] = lambda *_: None
    scope["tl"] = SimpleNamespace(
        int32=np.int32,
        int64=np.int64,
        minimum=min,
        maximum=max,
        static_range=range,
        cast=lambda value, dtype: dtype(value),
        where=lambda condition, first, second: first if condition else second,
        load=lambda pointer: pointer.tensor.numpy()[pointer.offset],
        store=lambda *_: None,
        program_id=lambda _: np.int32(len(parts) - 1),
        num_programs=lambda _: np.int32(launch.programs),
    )
    arguments = {name: Pointer(each) if torch.is_tensor(each) else each for name, each in launch.arguments.items()}
    with np.errstate(over="raise"):
        for _ in range(launch.programs):
            parts.append([])
            scope["attend_tiles"](**arguments)
    return parts


def launch_of(requests, heads, kv_heads, size, window=0, block_size=128, cores=CORES):
    counts, lengths = zip(*requests, strict=True)
    query, cache, table = (
        torch.empty(shape, device="meta")
        for shape in ((sum(counts), heads, size), (1, block_size, kv_heads, size), (len(counts), 2**21 // block_size))
    )
    metadata = table, torch.tensor(lengths).int(), torch.tensor([0, *accumulate(counts)]).int()
    rotary = (query[..., :64], cache[..., :64]) if size == 512 else None
    operands = query, cache, cache, *metadata, None, 1.0, True, window, 0.0, max(counts)
    return record_launches(attend, *operands, cores=cores, vector_cores=2 * cores, rotary=rotary)[1][0]


def steps_of(part):
    return int(-(-part["end_key"] // part["TILE_KEYS"]) - part["first_key"] // part["TILE_KEYS"])


def by_core(parts, measure):
    return np.array([sum(map(measure, each)) for each in parts])


def keys_and_rows(parts):
    keys = by_core(parts, lambda part: int(part["end_key"] - part["first_key"]))
    return keys, by_core(parts, lambda part: steps_of(part) * part["ROWS"])


def assert_the_clock_has_these_shares(parts, launch, requests):
    real = tuple(each for each in requests if each[0])
    modelled = shares_of_the_cores(real, Tiles.of(launch.arguments, launch.programs))
    partial_rows = by_core(parts, lambda part: 0 if part["is_first"] and part["is_last"] else part["ROWS"]).sum()
    np.testing.assert_equal(tuple(modelled), (*keys_and_rows(parts), partial_rows))


@pytest.mark.parametrize("window", [0, 4096])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("mix", MIXES)
def test_the_busiest_core_has_little_more_than_the_mean(mix, layer, window):
    launch = launch_of(MIXES[mix], *LAYERS[layer], window)
    parts = parts_of_each_core(launch)
    for work in (by_core(parts, steps_of), *keys_and_rows(parts)):
        assert work.max() <= 1.15 * work.mean()
    assert_the_clock_has_these_shares(parts, launch, MIXES[mix])


@pytest.mark.parametrize("mix", MIXES)
def test_whole_tasks_in_a_short_window_leave_a_core_under_ten_steps_more_than_the_mean(mix):
    launch = launch_of(MIXES[mix], *LAYERS["2 KV heads"], window=1024)
    parts = parts_of_each_core(launch)
    work = by_core(parts, steps_of)
    assert launch.arguments["partials"] is None and work.max() < work.mean() + 10
    assert_the_clock_has_these_shares(parts, launch, MIXES[mix])


def test_a_chunk_of_more_than_2_to_the_31_steps_is_shared_evenly():
    work = by_core(parts_of_each_core(launch_of([(18000, 2**21)], 128, 1, 64, block_size=16, cores=2)), steps_of)
    assert work.sum() > 2**31 and work.max() - work.min() <= 1


@pytest.mark.parametrize(
    ("requests", "layer", "most_loads"),
    [([(2048, 2048)], (32, 8, 128), 33), ([(1, 2048)], (128, 1, 512), 2), ([(2, 2048)], (32, 1, 512), 1)],
    ids=["a prefill of 2k", "MLA with 128 heads", "MLA with 32 heads and a draft"],
)
def test_a_key_is_loaded_few_times(requests, layer, most_loads):
    keys, _ = keys_and_rows(parts_of_each_core(launch_of(requests, *layer)))
    assert keys.sum() <= most_loads * 2048 * layer[1]


def test_a_decode_beside_a_prompt_takes_the_narrow_tile():
    parts = parts_of_each_core(launch_of([(1, 100), (4, 100), (64, 64)], 4, 1, 128))
    assert Counter((part["tokens"], part["ROWS"]) for each in parts for part in each) == {
        (1, 16): 1,
        (4, 16): 1,
        (32, 128): 2,
    }


@examples(12)
@given(steps() | latent_steps())
def test_the_recorded_keys_are_those_that_the_interpreted_kernel_loads(step):
    operands = step.operands(DTYPE)
    if launches := record_launches(step.launch, operands)[1]:
        parts = parts_of_each_core(launches[0])
        loaded = interpret(step, operands, counted=operands[1])[1][0]
        width = step.head_size + (step.value_size or step.head_size)
        assert loaded == (keys_and_rows(parts)[0] * width).tolist()
        assert_the_clock_has_these_shares(parts, launches[0], step.requests)
