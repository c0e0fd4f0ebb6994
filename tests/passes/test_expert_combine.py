"""The combine is fused on the NPU alone. These plan for it, and run the ops of the plan as their references."""

import pytest
import torch

from ascend_compile import ops
from tests.support import planned_for_npu

TAILS = {
    "scaled and shared": (lambda routed, shared: routed * 2.5 + shared, 2.5, 1),
    "shared first": (lambda routed, shared: shared + routed, 1, 1),
    "scaled": (lambda routed, _: 0.3 * routed, 0.3, 0),
}


def block(tail):
    return lambda rows, places, weights, shared: tail(
        ops.combine_experts(rows, places, weights, True, 1.0, None), shared
    )


def operands():
    places = torch.randperm(15, dtype=torch.int32)
    return torch.randn(15, 64), places.where(places < 9, -1), torch.rand(5, 3), torch.randn(5, 64)


@pytest.mark.parametrize("tail", TAILS)
def test_the_scale_and_the_addend_join_the_combine(tail):
    function, scale, addends = TAILS[tail]
    rows, places, weights, shared = args = operands()
    result = planned_for_npu(block(function), *args)
    assert result.fused == {"expert_combine": 1} and result.ops == {"finalize_routing": 1}
    terms = zip(places.view(5, 3).tolist(), weights, strict=True)
    sums = [
        sum((weight * rows[at] for at, weight in zip(*each, strict=True) if at >= 0), torch.zeros(64)) for each in terms
    ]
    torch.testing.assert_close(result.output, scale * torch.stack(sums) + addends * shared)


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (lambda routed, shared: routed + shared[0], "the addend broadcasts"),
        (lambda routed, shared: routed - shared, "a sign differs"),
        (lambda routed, shared: (routed + shared, routed), "an inner value, combine_experts, is needed elsewhere"),
    ],
)
def test_what_the_combine_cannot_add_is_refused(tail, reason):
    args = operands()
    result = planned_for_npu(block(tail), *args)
    assert result.refusals("expert_combine") == [reason]
    torch.testing.assert_close(result.output, block(tail)(*args))
