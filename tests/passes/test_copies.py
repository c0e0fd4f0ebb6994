"""No clean-up takes a copy for the original, where anything could tell them apart."""

import pytest
import torch
import torch.nn.functional as F

from tests.against_eager import Watched
from tests.support import counting


def clone_resets_the_offset(x, y):
    return x[1:].clone().as_strided((4, 3), (1, 1), 0) + 1


def arithmetic_resets_the_offset(x, y):
    return (x * 1).as_strided((4, 3), (1, 1), 0) + 1


def offset_passes_through_a_write(x, y):
    copy = x[1:].clone()
    copy[0] = y[0]
    return copy.as_strided((5,), (2,), 1) + 1, copy


def slice_of_a_join_sees_its_neighbour(x, y):
    return torch.cat((x.sin(), y.cos()))[:4].as_strided((8,), (1,), 12) + 1


def clone_aligns_a_wider_dtype(x, y):
    return x.flatten()[1:9].clone().view(torch.int64) + 1


def input_aligns_a_wider_dtype(x, y):
    return x.flatten()[1:9].view(torch.int64) + 1


def clone_resolves_a_conjugate(x, y):
    return torch.view_as_real(torch.complex(x, y).conj().clone()) + 1


def complex_infinity_times_one(x, y):
    return torch.view_as_real(torch.complex(x / 0, y) * 1).isnan()


def join_with_an_empty_vector(x, y):
    return torch.cat((torch.empty(0, dtype=torch.int32), x.sin(), y.cos()))[4:] + 1


def edited_snapshot(x, y):
    snapshot = x.clone()
    x.mul_(2)
    snapshot[0] = y[0]
    return snapshot[None], snapshot.T


def outputs_share_memory(x, y):
    updated = x.index_fill(0, torch.tensor([1]), 5.0)
    x.copy_(updated)
    return updated.detach(), updated[1:].T


def sum_is_stored_and_returned(x, y):
    total = x + y
    x.copy_(total)
    return total[::2]


def old_values_go_to_another_input(x, y):
    y[1:3] = x[:2]
    x.sin_()
    x[0] = y[3]


def transposed_onto_itself(x, y):
    x.copy_(x.T.clone())


def update_of_overlapping_windows(x, y):
    windows = x.view(-1).unfold(0, 4, 2).index_add(0, torch.tensor([0, 1]), y[:2])
    x.copy_(y)
    return windows.sum(0)


def view_of_a_written_input(x, y):
    x.sin_()
    return x[1 : x.shape[0] - 1], x.T


def strides_of_written_out_attention(x, y):
    q, k = x.view(1, 2, 2, 4), y.view(1, 2, 2, 4)
    return (q @ k.mT / 2).softmax(-1) @ k


def strides_after_a_dropped_copy(x, y):
    rows = x.T.contiguous()[1:]
    return rows @ y, rows.clone(memory_format=torch.contiguous_format).sin()


PROGRAMS = [
    clone_resets_the_offset,
    arithmetic_resets_the_offset,
    offset_passes_through_a_write,
    slice_of_a_join_sees_its_neighbour,
    clone_aligns_a_wider_dtype,
    input_aligns_a_wider_dtype,
    clone_resolves_a_conjugate,
    complex_infinity_times_one,
    join_with_an_empty_vector,
    edited_snapshot,
    outputs_share_memory,
    sum_is_stored_and_returned,
    old_values_go_to_another_input,
    transposed_onto_itself,
    update_of_overlapping_windows,
    view_of_a_written_input,
    strides_of_written_out_attention,
    strides_after_a_dropped_copy,
]


def at_an_offset():
    return [torch.randn(20)[3:19].view(4, 4) for _ in range(2)]


@pytest.mark.parametrize("program", PROGRAMS)
def test_results_inputs_strides_and_aliasing_are_eager_s(program):
    function = Watched(program)
    function.check(at_an_offset, calls=4)
    assert not any("eager PyTorch" in reason for reason in function.fallbacks)


def test_a_view_of_a_written_input_keeps_its_offset_when_sizes_vary():
    Watched(view_of_a_written_input, dynamic=True).check(at_an_offset, calls=3)


def test_a_copy_that_nothing_can_tell_is_still_dropped():
    function = Watched(lambda x, y: (x[1:].clone() * 1).sin())
    function.check(at_an_offset)
    assert function.report["aten_ops"] == {"aten.sin.default": 1}


def test_a_snapshot_lets_the_write_stay_in_place():
    def step(cache, rows):
        old = cache.clone()
        cache.index_fill_(0, rows, 1.0)
        return old + cache

    function = Watched(step)
    function.check(lambda: (torch.randn(8, 4), torch.tensor([2])), calls=2)
    assert function.fallbacks == [] and "aten.index_fill_.int_Scalar" in function.report["aten_ops"]


def test_a_fused_result_is_addressed_as_the_one_it_replaces():
    def step(x, first, second):
        windows = F.linear(x, second).as_strided((4, 4), (4, 1), 0)
        return F.silu(F.linear(x, first)) * windows

    function = Watched(step)
    function.check(lambda: torch.randn(3, 4, 4).clone().unbind(), calls=2)
    assert function.report["fused"] == {"gated_activation": 1}


def test_a_write_that_cannot_be_functionalised_falls_back():
    def step(x):
        x.unbind(0)[1].fill_(5)
        return x + 1

    def expanded():
        return [torch.randn(4).expand(3, 4)]

    function = Watched(step)
    function.check(expanded, calls=2)
    assert "AOTAutograd cannot trace it" in function.fallbacks[0]


def test_a_write_to_a_float64_scalar_is_kept_when_a_float_argument_is_specialised():
    def accumulate(total, x, limit):
        total.add_(x.clamp(max=limit).sum())

    function = Watched(accumulate)
    for limit in (0.5, 1.5, 2.5):
        function.check(lambda limit=limit: (torch.randn((), dtype=torch.float64), torch.randn(4), limit), calls=2)
    assert function.fallbacks == []


@pytest.mark.slow
def test_a_long_chain_of_views():
    def consume(stream):
        for _ in range(1050):
            stream = stream[1:]
        return stream + 1

    with counting() as counts:
        Watched(consume).check(lambda: [torch.randn(1060)], calls=2)
    assert counts["replays"] == 1
