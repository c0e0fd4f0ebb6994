"""The NPU's passes for a block of experts, the second stream, and the tracer of vllm-ascend's code."""

import pytest
import torch
import torch_npu

from ascend_compile import emulator, ops
from ascend_compile.integrations.vllm.ascend.tracing import trace
from ascend_compile.rewrite.emit import Refused
from ascend_compile.targets.npu.runtime import side_stream
from benchmarks import expert_passes
from tests.npu.support import Compiled, on_card


def routed(x, logits, bias, *, keeps_weights):
    """Experts that change nothing, of which this rank holds the second half."""
    weights, ids, _ = torch_npu.npu_moe_gating_top_k(logits, 2, bias=bias, norm_type=1, routed_scaling_factor=1.5)
    sorting = {"expert_num": 8, "active_expert_range": [4, 8], "expert_tokens_num_type": 1}
    rows, places, *_ = torch_npu.npu_moe_init_routing_v2(x, ids, expert_tokens_num_flag=True, **sorting)
    total = ops.combine_experts(rows, places, weights, True, 1.0, None) * 2.5 + x
    return total, weights if keeps_weights else ids


def launched(run, *args):
    with emulator.recording() as events:
        results = run(*args)
    return results, [each for each in events if each.card]


@pytest.mark.parametrize(("keeps", "more"), [(False, []), (True, ["mul"])])
def test_the_router_scales_its_weights_unless_something_else_reads_them(keeps, more):
    args = torch.randn(5, 64), torch.randn(5, 8), torch.randn(8)
    compiled = Compiled(lambda *args: routed(*args, keeps_weights=keeps))
    compiled(*(args := on_card(args)))
    results, events = launched(compiled, *args)
    assert [each.name[6:].split(".")[0] for each in events if each.name.startswith("aten::")] == more
    torch.testing.assert_close(
        *([each.cpu() for each in found] for found in (results, routed(*args, keeps_weights=keeps)))
    )


def normed_for_a_router(x, residual, gains, router):
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, gains, 1e-6)
    return torch.nn.functional.linear(normed.float(), router), normed, total


def test_the_norm_gives_the_router_its_float32_input():
    args = on_card([*torch.randn(2, 5, 64).bfloat16(), torch.randn(64).bfloat16(), torch.randn(8, 64)])
    (compiled := Compiled(normed_for_a_router))(*args)
    results, events = launched(compiled, *args)
    assert [each.name for each in events if each.law != "matmul"] == ["npu::npu_add_rms_norm_cast"]
    torch.testing.assert_close(*([each.cpu() for each in found] for found in (results, normed_for_a_router(*args))))


def two_branches(x, first, second):
    x = x.tanh()
    aside = side_stream.independent((x @ first).relu() @ first)
    return x @ second + aside


@pytest.mark.parametrize(("disabled", "overlaps"), [([], True), (["side_stream"], False)])
def test_an_independent_branch_runs_beside_the_rest_of_a_replay(disabled, overlaps):
    compiled, weights = Compiled(two_branches, capture=True, disable_passes=disabled), torch.randn(2, 256, 256) / 16
    on_the_card = on_card(list(weights))
    for x in torch.randn(4, 3, 256):
        result, events = launched(compiled, x.npu(), *on_the_card)
        torch.testing.assert_close(result.cpu(), two_branches(x, *weights))
    replayed = [each for each in events if each.kind == "replayed_launch"]
    first, second, main = (each.card for each in replayed if each.law == "matmul")
    assert (main.start < first.end) == overlaps
    assert replayed[0].card.end <= first.start and max(second.end, main.end) <= replayed[-1].card.start


def test_a_trace_serves_every_number_of_rows_and_reads_the_weights_where_they_lie():
    class Weight(torch.nn.Parameter):
        pass

    weight = Weight(torch.randn(8, 4), requires_grad=False)
    traced = trace(lambda x: (x @ weight.t()).view(2 * x.shape[0], 4), [torch.empty(3, 4)], 512)
    weight.mul_(2)
    torch.testing.assert_close(traced(x := torch.randn(5, 4)), (x @ weight.t()).view(10, 4))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + 1 if x.shape[0] < 100 else x - 1, "depends on the number of tokens"),
        (lambda x: x * x.shape[:1].numel(), "depends on the number of tokens"),
        (lambda x: x * x.sum().item(), "cannot be traced"),
        (lambda x: x + x.data_ptr(), "cannot be traced"),
        (lambda x: x.add_(1), "writes to an operand"),
    ],
)
def test_code_that_one_graph_cannot_stand_for_is_refused(function, reason):
    with pytest.raises(Refused, match=reason):
        trace(function, [torch.empty(3, 4)], 512)


@pytest.mark.sweep
@pytest.mark.parametrize("name", expert_passes.CASES)
def test_each_pass_shortens_its_benchmark_s_replay(name):
    (off, slow), (on, quick) = (expert_passes.replayed(name, is_on=each) for each in (False, True))
    assert on <= off and quick < slow
