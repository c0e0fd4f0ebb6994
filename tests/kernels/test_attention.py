"""Paged attention in stock Triton's interpreter."""

import numpy as np
import pytest
import torch
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from ascend_compile.targets.npu.kernels.paged_attention import attend
from tests.kernels.attention_cases import DECODE, HUGE_CACHE, SPECULATION, Step, latent_steps, steps
from tests.kernels.catalogue import examples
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
@given(steps() | latent_steps())
def test_many_more_steps_agree_with_the_reference(step):
    assert_agrees_with_reference(step)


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


def test_a_prefill_of_more_than_2_to_the_31_steps_is_shared_evenly(monkeypatch):
    tokens, block_size = 2**18, 16
    query, cache = torch.ones(1, 32, 64, dtype=DTYPE), torch.full((1, block_size, 1, 64), 3.0, dtype=DTYPE)
    metadata = torch.zeros(1, tokens // block_size).int(), torch.tensor([tokens]), torch.tensor([0, tokens])
    operands = query.expand(tokens, -1, -1), cache, cache, *metadata, None, 1.0, True, 0, 0.0
    result, (launch,) = record_launches(attend, *operands, cores=1, vector_cores=1)
    # With a core for each token, the first four cores give the first four rows.
    cores = TensorHandle(np.array([tokens], dtype=np.int32), tl.int32)
    monkeypatch.setattr(interpreter_builder, "create_get_num_programs", lambda _: cores)
    result[:5] = 0
    launch.kernel[(4,)](**launch.arguments)
    assert result[:5].flatten(1).mean(1).tolist() == [3, 3, 3, 3, 0]


def test_a_window_costs_its_own_length():
    step = Step(((1, 9000),), kv_heads=1, window=200)
    (attention,) = assert_agrees_with_reference(step)
    assert sum(attention) < 1.02 * 2 * step.window * step.head_size


@pytest.mark.parametrize(
    ("step", "kernels"),
    [
        (Step(DECODE, cores=24), ["attend_tiles", "merge_splits"]),
        (Step(((1, 5),) * 48, cores=24), ["attend_tiles"]),
        (Step(((1, 5),), cores=24, max_length=256), ["attend_tiles"]),
        (Step(((0, 0),), cores=24), []),
    ],
    ids=["few tasks", "many tasks", "short context", "no tokens"],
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
