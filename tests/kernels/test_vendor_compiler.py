"""The vendor's compiler takes each kernel, for each chip."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given

from tests.kernels.attention_cases import DECODE, Step, latent_steps, steps
from tests.kernels.catalogue import CASES, SLOW_CASES, examples
from tests.kernels.decode_cases import DecodeStep, decode_steps
from tests.kernels.launches import record_launches
from tests.kernels.toolchain import A2, CHIPS, CompilerError, linalg_ir, planned_ub_bytes

each_chip = pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)


def launches_of(case, dtype=torch.bfloat16, chip=A2):
    if isinstance(case, DecodeStep) and chip.is_a5:
        pytest.skip("its lowering is not for A5")
    if isinstance(case, Step):
        case = replace(case, shares_rows=not chip.is_a5)
    return record_launches(case.launch, case.operands(dtype))[1]


@each_chip
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.sweep)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_each_kernel_fits_on_chip(name, dtype, chip):
    sizes = [planned_ub_bytes(launch, chip) for launch in launches_of(CASES[name], dtype, chip)]
    assert 0 < min(sizes) <= max(sizes) <= chip.ub_bytes


@pytest.mark.sweep
@each_chip
@pytest.mark.parametrize("name", SLOW_CASES)
def test_each_slow_case_fits_on_chip(name, chip):
    launches = launches_of(SLOW_CASES[name], chip=chip)
    assert all(planned_ub_bytes(launch, chip) <= chip.ub_bytes for launch in launches)


@pytest.mark.sweep
@examples(25)
@given(steps() | latent_steps() | decode_steps())
def test_attention_fits_on_chip_for_any_step(step):
    for chip in (each for each in CHIPS if not (each.is_a5 and isinstance(step, DecodeStep))):
        assert all(planned_ub_bytes(launch, chip) <= chip.ub_bytes for launch in launches_of(step, chip=chip))


@pytest.mark.parametrize("name", CASES)
def test_every_load_and_store_is_a_block_copy(name):
    # The compiler's fallback for other accesses is slow, and it reads outside the mask.
    assert [launch.name for launch in launches_of(CASES[name]) if "Discrete" in linalg_ir(launch)] == []


@each_chip
def test_an_oversized_tile_is_refused(chip):
    launch = launches_of(Step(DECODE, longest_query=1))[0]
    with pytest.raises(CompilerError, match="ub overflow"):
        planned_ub_bytes(replace(launch, arguments={**launch.arguments, "ROWS": 256}), chip)


def test_attention_compiles_one_variant_for_a_lone_token_and_one_for_all_other_batches():
    batches = [
        Step(((count, 16),) * requests, cores=24) for requests in (1, 2, 3, 7, 16, 48, 64) for count in (1, 2, 3, 5, 16)
    ]
    launches = [launch for step in batches for launch in launches_of(step) if launch.name == "attend_tiles"]
    lone, *others = (launch.constants for launch in launches)
    assert all(each == others[0] for each in others)
    # A view of one token may have any stride between tokens, so the kernel is always given the dense one.
    assert {name for name in lone if lone[name] != others[0][name]} == {"QUERY_TOKEN_STRIDE"}
