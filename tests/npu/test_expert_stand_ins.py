"""The stand-ins for the experts' operators against formulas in float64, and just past their limits."""

import resource

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_npu

from ascend_compile import emulator
from ascend_compile.emulator.activity import SHAPES_ONLY_VARIABLE
from ascend_compile.emulator.errors import CardError
from ascend_compile.options import EMULATED_CHIP_VARIABLE
from ascend_compile.targets.npu.runtime.device import is_emulated
from tests.npu.support import on_card
from tests.npu.test_emulator import captured

pytestmark = pytest.mark.skipif(not is_emulated(), reason="a real card has the operators themselves")

EXPERTS, HELD, CHOICES, CHANNELS = 6, 3, 2, 1024


def routed(tokens, seed):
    """Rows, their experts and those experts' weights."""
    torch.manual_seed(seed)
    shares, ids = torch.rand(tokens, EXPERTS).topk(CHOICES)
    return torch.randn(tokens, CHANNELS).bfloat16(), ids.int(), shares


def assert_close(found, expected, share=0.01):
    assert (found.cpu().double() - expected).abs().max() < share * expected.abs().max()


def round_trip(group, rank, x, ids, shares, mask=None, quant_mode=0, comm_quant_mode=0, **options):
    """Expert e multiplies by e + 1."""
    place, options = (group, 2, rank, EXPERTS), {"x_active_mask": mask, **options}
    rows, scales, assist, ends, received, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
        x, ids, *place, quant_mode=quant_mode, expert_token_nums_type=0, **options
    )
    factors = 1 + rank * HELD + (torch.arange(len(rows), device="npu")[:, None] >= ends).sum(1, keepdim=True)
    rows = ((rows * scales[:, None] if quant_mode else rows.float()) * factors).bfloat16()
    return torch_npu.npu_moe_distribute_combine_v2(
        rows, ids, assist, received, shares, *place, comm_quant_mode=comm_quant_mode, **options
    )


def scaled_by_experts(x, ids, shares):
    return x.double() * ((ids + 1) * shares).sum(1, keepdim=True)


def check_a_replay_follows_its_inputs(group, rank):
    operands = on_card([*routed(4, rank), torch.ones(4, dtype=torch.bool)])
    graph, result = captured(lambda: round_trip(group, rank, *operands))
    for active in ((4, 4), (3, 0), (0, 0)):
        values = routed(4, sum(active) + rank)
        for operand, value in zip(operands, (*values, torch.arange(4) < active[rank]), strict=True):
            operand.copy_(value)
        with emulator.recording() as events:
            graph.replay()
        assert sum("moe_distribute" in event.name or "hccl" in event.name for event in events) == 2
        assert result.cpu()[active[rank] :].isnan().all()
        if active[rank]:
            assert_close(result[: active[rank]], scaled_by_experts(*values)[: active[rank]])


def check_int8_and_uneven_ranks(group, rank):
    values = routed(2 + 3 * rank, rank)
    plain = round_trip(group, rank, *on_card(values), global_bs=10)
    for mode in ("quant_mode", "comm_quant_mode"):
        result = round_trip(group, rank, *on_card(values), global_bs=10, **{mode: 2})
        assert_close(result, scaled_by_experts(*values))
        assert not torch.equal(result, plain)
    with pytest.raises(CardError, match="a global_bs of at least 10"):
        round_trip(group, rank, *on_card(values))


def check_the_fused_operator(group, rank, dtype):
    torch.manual_seed(0)
    shapes = ((EXPERTS, CHANNELS, 64), (EXPERTS, 32, CHANNELS))
    codes = [torch.randint(-127, 128, shape) for shape in shapes]
    scales = [(1 + torch.rand(EXPERTS, 1, shape[2])) / 2048 for shape in shapes]
    gate_up, down = ((each * scale).bfloat16().double() for each, scale in zip(codes, scales, strict=True))
    own = slice(rank * HELD, (rank + 1) * HELD)
    weights = [[each[own].to(dtype).npu()] for each in (codes if dtype == torch.int8 else (gate_up, down))]
    bits = [[each[own].flatten().view(torch.int32).long().npu()] for each in scales]
    x, ids, shares = routed(3, rank)
    out, counts = torch.empty_like(x.npu()), torch.zeros(HELD, dtype=torch.int32, device="npu")
    # vllm-ascend passes these on the host.
    biases = [[torch.tensor([])]] * 2
    mask, limit = torch.tensor([True, True, False]).npu(), 2.0
    torch.ops._C_ascend.dispatch_ffn_combine(
        x.npu(), *weights, ids.npu(), *bits, *biases, shares.npu(), group, 64, out, counts, mask, limit, 2
    )
    gate, up = torch.einsum("td,tkdn->tkn", x.double(), gate_up[ids]).chunk(2, -1)
    active = 2 if dtype == torch.int8 else 3
    if dtype == torch.int8:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    expected = torch.einsum("tki,tkid,tk->td", F.silu(gate) * up, down[ids], shares.double())
    assert_close(out[:active], expected[:active], 0.03)
    chosen = torch.cat([routed(3, each)[1][:active] for each in range(2)])
    assert counts.tolist() == chosen.flatten().bincount(minlength=EXPERTS)[own].tolist()


def check_all_gathers_into_a_list(rank):
    """Tensor-parallel ranks gather their shares of a prompt after its experts."""
    for tokens, channels, paddings in ((3, 2, 0), (2, 128, 0), (2, 129, 3)):
        whole = torch.empty(tokens, channels, device="npu")
        parts = list(whole.tensor_split(2))
        with emulator.recording() as events:
            dist.all_gather(parts, torch.full_like(parts[rank], rank + 1))
        assert whole.tolist() == [[1] * channels] * (tokens - 1) + [[2] * channels]
        names = [event.name for event in events]
        assert [names.count(f"aten::{each}") for each in ("constant_pad_nd", "copy_")] == [paddings, 2], names


def check_on_a_rank(rank, folder):
    import vllm_ascend.vllm_ascend_C  # noqa: F401 - it defines the fused operator

    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", world_size=2, rank=rank)
    group = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    check_a_replay_follows_its_inputs(group, rank)
    check_int8_and_uneven_ranks(group, rank)
    for dtype in (torch.int8, torch.bfloat16):
        check_the_fused_operator(group, rank, dtype)
    check_all_gathers_into_a_list(rank)
    dist.destroy_process_group()


def test_two_ranks_exchange_their_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv(EMULATED_CHIP_VARIABLE, "A3")
    torch.multiprocessing.spawn(check_on_a_rank, (tmp_path,), nprocs=2)


@pytest.mark.parametrize(
    ("chip", "change", "limit"),
    [
        ("A3", {"channels": 992}, "1024 to 8192 channels"),
        ("A3", {"channels": 8224}, "1024 to 8192 channels"),
        ("A2", {"channels": 7200}, "up to 7168"),
        ("A3", {"ids": [[0]] * 513}, "1 to 512 tokens"),
        ("A2", {"ids": [[0]] * 257}, "1 to 256 tokens"),
        ("A3", {"ids": [list(range(17))]}, "1 to 16 experts for each token"),
        ("A3", {"ids": [[3, 3]]}, "different experts"),
        ("A3", {"ids": [[0, 18]]}, "ids below 18"),
        ("A3", {"ranks": 4}, "share equally"),
        ("A2", {"ranks": 9}, "a number of ranks among"),
        ("A3", {"mask": [False, True]}, "active tokens before the others"),
    ],
)
def test_dispatch_refuses_what_its_manual_does(monkeypatch, chip, change, limit):
    monkeypatch.setenv(EMULATED_CHIP_VARIABLE, chip)
    ids = torch.tensor(change.get("ids", [[0], [1]]), dtype=torch.int32)
    x, mask = torch.zeros(len(ids), change.get("channels", CHANNELS)).half(), change.get("mask", [True] * len(ids))
    with pytest.raises(CardError, match=limit):
        torch_npu.npu_moe_distribute_dispatch_v2(
            x.npu(), ids.npu(), "group", change.get("ranks", 2), 0, 18, x_active_mask=torch.tensor(mask).npu()
        )


def test_permuted_rows_are_sorted_by_expert_and_come_back_weighted():
    x, ids, shares = routed(5, 0)
    rows, places = torch_npu.npu_moe_token_permute(x.npu(), ids.npu(), ids.numel())
    assert torch.equal(rows.cpu(), torch.cat([x[(ids == expert).any(1)] for expert in range(EXPERTS)]))
    restored = torch_npu.npu_moe_token_unpermute(rows, places, shares.npu(), restore_shape=x.shape)
    assert_close(restored, x.double() * shares.sum(1, keepdim=True))


def grouped_matmul(x, weight, counts, **options):
    groups = {"group_list": torch.tensor(counts).npu(), "group_list_type": 1, "group_type": 0, "split_item": 2}
    return torch_npu.npu_grouped_matmul([x.npu()], [weight.npu()], **groups, **on_card(options))[0]


def test_int8_rows_by_int4_weights_need_their_correction():
    x, codes = torch.randint(-128, 128, (3, 64), dtype=torch.int8), torch.randint(-8, 8, (2, 64, 16), dtype=torch.int32)
    scales, owners = torch.rand(2, 1, 16), [0, 1, 1]
    words = torch_npu.npu_convert_weight_to_int4pack(codes.flatten(0, 1).npu()).view(2, 64, 2)

    def product(correction):
        operands = {"scale": scales.view(torch.int32).long(), "bias": correction, "per_token_scale": torch.ones(3)}
        listed = {name: [each.npu()] for name, each in operands.items()}
        groups = {"group_list": torch.tensor([1, 2]).npu(), "group_list_type": 1, "group_type": 0, "split_item": 2}
        return torch_npu.npu_grouped_matmul([x.npu()], [words], **listed, **groups, output_dtype=torch.bfloat16)[
            0
        ].cpu()

    expected = torch.einsum("tk,tkn->tn", x.float(), (codes * scales)[owners]).bfloat16()
    torch.testing.assert_close(product(8 * (codes * scales).sum(1)), expected)
    assert not torch.allclose(product(torch.zeros(2, 16)), expected, rtol=0.05)


def test_int4_experts_are_packed_and_scaled_by_groups_of_inputs():
    x, codes = torch.randn(5, 64).bfloat16(), torch.randint(-8, 8, (3, 64, 16), dtype=torch.int32)
    codes[0, 0, :8] = torch.tensor([1, 2, 3, 4, 5, 6, 7, -8])
    words = torch_npu.npu_convert_weight_to_int4pack(codes.flatten(0, 1).npu()).view(3, 64, 2)
    assert int(words[0, 0, 0]) == 0x87654321 - 2**32
    scale, offset = torch.randn(2, 3, 2, 16).bfloat16()
    result = grouped_matmul(x, words, [2, 0, 3], antiquant_scale=[scale], antiquant_offset=[offset])
    weight = (codes + offset.double().repeat_interleave(32, 1)) * scale.repeat_interleave(32, 1)
    assert_close(result, torch.einsum("td,tdn->tn", x.double(), weight[[0, 0, 2, 2, 2]]))
    with pytest.raises(CardError, match="int4 for groups of inputs"):
        grouped_matmul(x, codes.to(torch.int8), [2, 0, 3], antiquant_scale=[scale], antiquant_offset=[offset])
    with pytest.raises(CardError, match="whole runs of 8 codes"):
        torch_npu.npu_convert_weight_to_int4pack(codes[0, :, :12].contiguous().npu())


def test_the_int32_sums_of_int8_experts_are_scaled_activated_and_quantised():
    import vllm_ascend.vllm_ascend_C  # noqa: F401 - it defines the operator

    x, weight = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((3, 32), (2, 32, 64)))
    row_scales, column_scales = torch.rand(3) / 100, torch.rand(2, 64) / 100
    sums = grouped_matmul(x, weight, [1, 2], output_dtype=torch.int32)
    tables = {"weight_scale": column_scales, "activation_scale": row_scales, "group_index": torch.tensor([1, 2])}
    steps, scales = torch.ops._C_ascend.npu_dequant_swiglu_quant(sums, quant_mode=1, **on_card(tables))
    matrices = (weight * column_scales[:, None].double())[[0, 1, 1]]
    gate, up = torch.einsum("td,tdn->tn", x * row_scales[:, None].double(), matrices).chunk(2, -1)
    assert_close(steps * scales[:, None], F.silu(gate) * up)
    with pytest.raises(CardError, match="a multiple of 64 channels"):
        torch.ops._C_ascend.npu_dequant_swiglu_quant(sums[:, :32], quant_mode=1, **on_card(tables))


def test_vllm_ascend_s_triton_swiglu_saturates_and_slices_past_the_end():
    from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton

    init_device_properties_triton()
    from vllm_ascend.ops.triton.activation.swiglu_quant import swiglu_quant

    x = torch.randn(3, 64).bfloat16()
    steps, scales = swiglu_quant(x.npu(), torch.tensor([1, 2]).npu(), 1)
    gate, up = x.double().chunk(2, -1)
    assert_close(steps * scales[:, None], F.silu(gate) * up, 0.02)


def check_real_sizes_without_weights(_rank):
    """A rank of Kimi-K2 among 16."""
    import vllm.forward_context  # noqa: F401 - the card imports it, and its memory must not count below
    import vllm_ascend.vllm_ascend_C  # noqa: F401

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="npu")

    x, ids, shares = empty(4, 7168), empty(4, 8, dtype=torch.int32), empty(4, 8, dtype=torch.float32)
    before, place = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, ("group", 16, 0, 384)
    words = torch_npu.npu_convert_weight_to_int4pack(empty(24 * 7168, 7168, dtype=torch.int32)).view(24, 7168, -1)
    tables = {name: [empty(24, 224, 7168)] for name in ("antiquant_scale", "antiquant_offset")}
    weights = [[empty(24, *shape, dtype=torch.int8)] for shape in ((7168, 4096), (2048, 7168))]

    def step():
        rows, _, assist, counts, received, *_ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, *place)
        groups = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
        (rows,) = torch_npu.npu_grouped_matmul([rows], [words], **tables, **groups)
        result = torch_npu.npu_moe_distribute_combine_v2(rows, ids, assist, received, shares, *place)
        outs = torch.empty_like(x), empty(24, dtype=torch.int32)
        torch.ops._C_ascend.dispatch_ffn_combine(
            result, *weights, ids, *[[torch.tensor([])]] * 4, shares, "group", 64, *outs
        )
        return rows.shape, result.shape

    graph, shapes = captured(step)
    with emulator.recording() as events:
        graph.replay()
    assert shapes == ((4 * 16 * 8, 7168), x.shape) and sum(event.kind == "replayed_launch" for event in events) == 4
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 64 * 1024
    # These counts size a prefill's all-to-all.
    assert torch.histc(ids.zero_(), 16, 0, 16).tolist() == [2] * 16


def test_the_card_of_shapes_launches_each_once_and_touches_no_weight(monkeypatch):
    monkeypatch.setenv(SHAPES_ONLY_VARIABLE, "1")
    torch.multiprocessing.spawn(check_real_sizes_without_weights)
