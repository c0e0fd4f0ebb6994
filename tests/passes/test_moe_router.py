"""The router is fused on the NPU alone. These plan for it, and run the ops of the plan as their references."""

import pytest
import torch

from ascend_compile import ops
from tests.models import tiny
from tests.passes.test_moe import CHOICES, EXPERTS, grouped, operands
from tests.support import assert_as_accurate, planned_for_npu


def softmax_then_topk(logits):
    return logits.softmax(-1, torch.float32).topk(CHOICES)


def renormalized(logits, dim=-1):
    topk_weights, topk_ids = softmax_then_topk(logits)
    return topk_weights / topk_weights.sum(dim, keepdim=True), topk_ids


def topk_then_softmax(logits):
    chosen, topk_ids = logits.topk(CHOICES, sorted=False)
    return 2.5 * chosen.softmax(1), topk_ids


def with_router(router, keep_ids=False):
    def model(x, gate_up, down, logits):
        topk_weights, topk_ids = router(logits)
        return grouped(x, gate_up, down, topk_ids, topk_weights), topk_ids + 1 if keep_ids else x

    return model, (*operands()[:3], (torch.rand(5, EXPERTS).argsort() / 2).bfloat16())


@pytest.mark.parametrize("router", [softmax_then_topk, renormalized, topk_then_softmax])
def test_each_spelling_of_a_softmax_router_becomes_one_op(router):
    model, args = with_router(router)
    result = planned_for_npu(model, *args)
    assert result.fused["moe_router"] == result.ops["gating_top_k_softmax"] == 1
    assert not any("topk" in op or "_softmax.default" in op for op in result.ops)
    weights, ids = router(args[3].double())
    exact = ops.moe.reference(*(each.double() for each in args[:3]), ids, weights, "silu", *ops.PLAIN_EXPERTS)
    assert_as_accurate(result.output[0], model(*args)[0], exact)


@pytest.mark.parametrize(
    ("router", "keep_ids", "reason"),
    [
        (lambda logits: renormalized(logits, 0), False, "a step is over dimension [0], not the last"),
        (lambda logits: logits.softmax(0).topk(CHOICES), False, "the softmax is over dimension 0, not the last"),
        (lambda logits: logits.softmax(1).topk(CHOICES, largest=False), False, "a constant is False, not True"),
        (softmax_then_topk, True, "an inner value, getitem, is needed elsewhere"),
    ],
)
def test_another_router_is_refused_and_keeps_its_values(router, keep_ids, reason):
    model, args = with_router(router, keep_ids)
    result = planned_for_npu(model, *args)
    assert result.refusals("moe_router") == [reason] and "moe_router" not in result.fused
    torch.testing.assert_close(result.output, model(*args), atol=0.03, rtol=0.03)


def test_deepseek_v3_s_router_becomes_one_op():
    block = tiny("deepseek_v3", torch.bfloat16).model.layers[1].mlp
    block.gate.weight.normal_(0, 0.2), block.gate.e_score_correction_bias.normal_(0, 0.2)
    result = planned_for_npu(block, x := torch.randn(1, 9, 64).bfloat16())
    assert result.fused["moe_router"] == result.ops["gating_top_k"] == 1
    assert not any("topk" in op or "sigmoid" in op for op in result.ops)
    assert (result.output - block(x)).abs().max() < 0.02 * block(x).abs().max()
