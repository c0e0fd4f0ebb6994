import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from tests.support import assert_as_accurate, assert_like_eager, compiled, run

EXPERTS, CHOICES = 6, 2


def grouped(
    x,
    gate_up,
    down,
    experts,
    shares,
    *,
    restore=True,
    bins=EXPERTS,
    keep_hidden=False,
    activation=F.silu,
    count_in=torch.float32,
):
    ids, order = experts.flatten().sort()
    ends = torch.histc(ids.float().to(count_in).float(), bins=EXPERTS, min=0, max=bins - 1).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // CHOICES], gate_up.mT, offs=ends).chunk(2, -1)
    hidden = activation(gate) * up
    rows = F.grouped_mm(hidden, down.mT, offs=ends) * shares.flatten()[order][:, None]
    back = torch.empty_like(order)
    back[order] = torch.arange(len(order), device=order.device)
    total = rows[back if restore else order].view(len(x), CHOICES, -1).sum(1).to(x.dtype)
    return (total, hidden) if keep_hidden else total


def operands(tokens=5):
    shares, experts = torch.randn(tokens, EXPERTS).softmax(-1).topk(CHOICES)
    weights = [torch.randn(EXPERTS, *shape).div(6).bfloat16() for shape in ((48, 32), (32, 24))]
    return torch.randn(tokens, 32).bfloat16(), *weights, experts, shares


@pytest.mark.parametrize("dynamic", [False, True])
def test_sorting_grouped_matmuls_and_the_sum_become_one_op(dynamic):
    args = operands()
    result = run(grouped, *args, dynamic=dynamic)
    assert result.fused["moe"] == result.ops["moe"] == 1
    assert not any("sort" in op or "grouped" in op for op in result.ops)
    exact = ops.moe.reference(
        *(each.double() if each.is_floating_point() else each for each in args), "silu", *ops.PLAIN_EXPERTS
    )
    assert_as_accurate(result.output, grouped(*args), exact)


@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        ({"restore": False}, []),
        ({"bins": 2 * EXPERTS}, ["the groups are not experts"]),
        ({"keep_hidden": True}, ["an inner value, gated_activation, is needed elsewhere"]),
    ],
)
def test_a_look_alike_keeps_its_values(change, reasons):
    args = operands()
    result = run(lambda *args: grouped(*args, **change), *args)
    assert "moe" not in result.fused and result.refusals("moe") == reasons
    torch.testing.assert_close(result.output, grouped(*args, **change), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"activation": F.relu}, "between the experts' two matmuls there is slice, relu, mul, and the rule needs"),
        ({"count_in": torch.bfloat16}, "the experts are counted in torch.bfloat16, and exact counts need 32 bits"),
    ],
)
def test_experts_that_compute_something_else_are_refused(change, reason):
    result = assert_like_eager(lambda *args: grouped(*args, **change), *operands())
    (found,) = result.refusals("moe")
    assert found.startswith(reason) and "moe" not in result.fused


def test_a_replay_follows_the_routing_reads_only_chosen_experts_and_checks_their_numbers():
    function = compiled(lambda *args: ops.moe.functional(*args, "silu", *ops.PLAIN_EXPERTS))
    x, gate_up, down, _, shares = operands()
    gate_up[0] = down[0] = torch.nan
    for _ in range(3):
        args = (x, gate_up, down, torch.randint(1, EXPERTS, shares.shape), shares)
        torch.testing.assert_close(
            function(*args), ops.moe.reference(*args, "silu", *ops.PLAIN_EXPERTS), atol=0.03, rtol=0.03
        )
        with pytest.raises(IndexError, match="expert 6 is out of range"):
            function(x, gate_up, down, torch.full(shares.shape, EXPERTS), shares)
