"""Graphs on which a search that revisits shared values never ends, or one that recurses runs out of stack."""

import torch
import torch.nn.functional as F

from tests.support import planned_for_npu


def shared_at_each_step(value, steps=30):
    for _ in range(steps):
        value = value * 0.25 + value * 0.75
    return value


def fusions(model, *args):
    result = planned_for_npu(model, *args)
    torch.testing.assert_close(result.output, model(*args), rtol=1e-3, atol=1e-3)
    return result


def test_a_scale_of_attention_with_many_shared_terms():
    def model(x):
        return (x @ x.mT * shared_at_each_step(torch.full((), 0.5))).softmax(-1) @ x

    assert "needs a constant" in fusions(model, torch.randn(2, 4, 16)).refusals("attention")[0]


def test_a_zero_point_with_many_shared_terms():
    def model(x, codes, scales):
        return F.linear(x, (codes.float() - shared_at_each_step(torch.full((1,), 3.0))) * scales)

    fusions(model, torch.randn(2, 32), torch.randint(16, (16, 32), dtype=torch.uint8), torch.rand(16, 1))


def test_a_residual_that_a_long_computation_reads_before_its_norm():
    def model(x, residual):
        side = total = x + residual
        for _ in range(400):
            side = side.sin()
        return F.rms_norm(total, [16]), side

    assert fusions(model, torch.randn(2, 16), torch.randn(2, 16)).fused["add_rms_norm"] == 1


def test_a_long_run_of_views_before_a_lowered_op():
    def model(x):
        for _ in range(400):
            x = x[1:]
        return F.rms_norm(x, [16])

    assert fusions(model, torch.randn(402, 16)).ops == {"rms_norm": 1}
