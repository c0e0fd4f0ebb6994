"""Paged attention in stock Triton's interpreter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_compile.targets.npu.kernels.paged_attention import attend
from tests.kernels.attention_cases import DECODE, HUGE_CACHE, SPECULATION, Step, latent_steps, steps
from tests.kernels.catalogue import SLOW_CASES, examples
from tests.kernels.decode_cases import decode_steps
from tests.kernels.interpreter import DTYPE, assert_agrees_with_reference, interpret
from tests.kernels.launches import record_launches


@examples(60)
@given(steps())
def test_any_step_agrees_with_the_reference(step):
    assert_agrees_with_reference(step)


@examples(15)
@given(latent_steps())
def test_any_mla_step_agrees_with_the_reference(step):
    assert_agrees_with_reference(step)


@pytest.mark.sweep
@examples(300)
@given(steps() | latent_steps() | decode_steps())
def test_many_more_steps_agree_with_the_reference(step):
    assert_agrees_with_reference(step)


@pytest.mark.parametrize("name", SLOW_CASES)
def test_each_case_that_is_slow_to_compile_agrees_with_the_reference(name):
    assert_agrees_with_reference(SLOW_CASES[name])


def test_a_cache_of_more_than_2_to_the_31_elements():
    assert_agrees_with_reference(HUGE_CACHE)


@examples(20)
@given(st.lists(st.integers(-3, 200), min_size=3, max_size=3), st.lists(st.integers(-1, 12), min_size=4, max_size=4))
def test_stale_metadata_stays_in_bounds_and_gives_finite_rows(lengths, starts):
    step = Step(((3, 40), (2, 20), (3, 3)), kv_heads=1, block_size=16, max_length=64, cores=3)
    query, key_cache, value_cache, table, _, _, *rest = step.operands(DTYPE)
    finite = (each.nan_to_num() for each in (query, key_cache, value_cache))
    table[1] = -7
    result, _ = interpret(step, (*finite, table, torch.tensor(lengths), torch.tensor(starts), *rest))
    assert result.isfinite().all()


@pytest.mark.parametrize("sink", [-torch.inf, 1e4])
def test_an_extreme_sink_takes_no_weight_or_all(sink):
    step = Step(SPECULATION, sinks=torch.float32)
    operands = step.operands(DTYPE)
    operands[6][::3] = sink
    step.check(operands, interpret(step, operands)[0])


def test_a_long_request_among_short_ones_is_shared_evenly_and_read_once():
    step = Step(((1, 128), (1, 4096), (1, 128), (1, 256)), kv_heads=1, cores=6)
    attention, _ = assert_agrees_with_reference(step)
    even_share = 2 * 4608 * step.head_size / step.cores
    assert even_share <= min(attention) <= max(attention) < 1.02 * even_share


def test_scores_past_the_last_key_may_hold_nan():
    # The interpreter puts NaN there, as an int8 matmul that ran before does on a card.
    assert_agrees_with_reference(Step(((1, 5),), kv_heads=1))


def test_a_window_costs_its_own_length():
    step = Step(((1, 9000),), kv_heads=1, window=200)
    (attention,) = assert_agrees_with_reference(step)
    assert sum(attention) < 1.02 * 2 * step.window * step.head_size


@pytest.mark.parametrize(
    ("step", "kernels"),
    [
        (Step(DECODE, cores=24), ["attend_tiles", "merge_splits"]),
        (Step(((1, 5),) * 200, cores=24), ["attend_tiles", "merge_splits"]),
        (Step(DECODE, cores=24, window=1024), ["attend_tiles"]),
        (Step(((1, 5),), cores=24, max_length=1024), ["attend_tiles"]),
        (Step(((0, 0),), cores=24), []),
    ],
    ids=["few tasks", "many tasks, of which one may be long", "short window", "short context", "no tokens"],
)
def test_the_merge_is_launched_only_where_it_can_help(step, kernels):
    _, launches = record_launches(step.launch, step.operands(DTYPE))
    assert [launch.name for launch in launches] == kernels


def test_the_launcher_only_allocates():
    called = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function)
            return function(*args, **(kwargs or {}))

    # Meta tensors have no values to read.
    step = Step(SPECULATION, sinks=torch.float32)
    operands = [each.to("meta") if torch.is_tensor(each) else each for each in step.operands(DTYPE)]
    with Watch():
        record_launches(attend, *operands, cores=24, vector_cores=48)
    assert called == {torch.ops.aten.new_empty.default}
