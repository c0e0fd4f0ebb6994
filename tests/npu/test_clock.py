"""The emulated card's clock, as `torch.npu.Event` shows it."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from ascend_compile import emulator
from ascend_compile.emulator.prices import GAP, HOST, Work, card_microseconds
from ascend_compile.options import Options
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.npu.kernels.paged_attention import attend
from ascend_compile.tools import calibration
from benchmarks.attention import rivals
from benchmarks.clock_fit import KERNELS
from tests.kernels.decode_cases import DecodeStep
from tests.npu.support import environment_of_a_user, on_card

SIZE = 2048
# A row of this many bytes keeps the card busy for far longer than its launch takes the host.
LARGE = 1 << 28


def microseconds(run):
    torch.npu.synchronize()
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    torch.npu.synchronize()
    return 1000 * start.elapsed_time(end)


def captured(run):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        run()
    return graph


def kernels_of(run):
    with emulator.recording() as events:
        run()
    return [each for each in events if each.card]


@pytest.fixture
def large():
    return torch.empty(LARGE, dtype=torch.uint8, device="npu")


def test_a_matmul_costs_its_launch_and_its_shapes_whenever_it_runs():
    x, weight = (torch.ones(rows, SIZE, device="npu", dtype=torch.bfloat16) for rows in (4, 512))
    work = Work("matmul", 2 * (4 * SIZE + 512 * SIZE + 4 * 512), 2 * 4 * SIZE * 512)
    times = [microseconds(lambda: x @ weight.T) for _ in range(2)]
    assert times == pytest.approx([HOST["aten"] + card_microseconds(work, "A2")] * 2)


def test_the_host_limits_small_kernels_and_a_replay_frees_them():
    x = torch.ones(8, device="npu")
    kernel = card_microseconds(Work("vector", x.nbytes), "A2")

    def run():
        for _ in range(50):
            x.add_(1)

    assert microseconds(run) == pytest.approx(50 * HOST["aten"] + kernel)
    assert microseconds(captured(run).replay) == pytest.approx(HOST["replay"] + 50 * kernel)


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_two_streams_overlap_until_one_waits_for_the_other(large, in_a_graph):
    side, kernel = torch.npu.Stream(), card_microseconds(Work("vector", LARGE), "A2")

    def run(*, waits):
        side.wait_stream(torch.npu.current_stream())
        large.zero_()
        if waits:
            side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            large.zero_()
        torch.npu.current_stream().wait_stream(side)

    steps = [lambda: run(waits=False), lambda: run(waits=True)]
    overlapped, in_turn = (microseconds(captured(each).replay if in_a_graph else each) for each in steps)
    launches = (HOST["replay"],) * 2 if in_a_graph else (2 * HOST["aten"], HOST["aten"])
    assert (overlapped, in_turn) == pytest.approx((launches[0] + kernel, launches[1] + 2 * kernel))


@pytest.mark.parametrize(
    ("read", "blocks"),
    [
        (lambda x: x.item(), True),
        (lambda x: x.cpu(), True),
        (lambda x: x.nonzero(), True),
        (lambda x: torch.empty(1).pin_memory().copy_(x, non_blocking=True), False),
    ],
)
def test_the_host_waits_for_the_card_only_where_it_must(large, read, blocks):
    x = torch.ones(1, device="npu")
    large.zero_()
    first, *_, last = kernels_of(lambda: (large.zero_(), read(x), x.add_(1)))
    assert (last.host.start >= first.card.end) == blocks


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_host_update_hides_behind_the_replay_if_the_card_is_busy(large, is_hidden):
    x, event, updates, handles = torch.ones(8, device="npu"), torch.npu.ExternalEvent(), torch.npu.Stream(), []

    def run():
        stream = torch.npu.current_stream()
        for _ in range(2 * is_hidden):
            large.zero_()
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        x.add_(1)
        handles.append(torch.npu.graph_task_group_end(stream))

    def replay_and_update():
        graph.replay()
        with torch.npu.stream(updates):
            torch.npu.graph_task_update_begin(updates, handles[0])
            x.add_(2)
            torch.npu.graph_task_update_end(updates)
            event.record(updates)

    graph, (busy, small) = captured(run), (card_microseconds(Work("vector", each), "A2") for each in (LARGE, x.nbytes))
    before = 2 * busy if is_hidden else HOST["update"]
    assert microseconds(replay_and_update) == pytest.approx(HOST["replay"] + before + small)


def attention_steps(requests):
    return rivals(requests, heads=8, kv_heads=1, cores=4)


def attention_microseconds(run):
    (kernel,) = (each for each in kernels_of(run) if each.law == "attention")
    return kernel.card.length


@pytest.mark.parametrize(
    ("requests", "least", "most"),
    [
        ([(1, 2048)] * 2, 1, 1.01),
        # The cores have equal numbers of steps, but those of the long request load more keys.
        ([(1, 2048), *[(1, 1)] * 15], 1.03, 1.1),
        # In a short table tasks stay whole, so the long request is left to one of the four cores.
        ([(1, 1024), (1, 1)], 1.05, 1.1),
        # Each tile of 16 tokens loads the keys again.
        ([(128, 2048)], 1.1, 1.3),
    ],
)
def test_our_attention_is_priced_as_the_vendor_s_times_what_its_schedule_wastes(requests, least, most):
    vendor_s, ours, _ = attention_steps(requests)
    keys = sum(length for _, length in requests)
    assert attention_microseconds(vendor_s) >= 20 + keys * 512 / 0.87e6
    assert least <= attention_microseconds(ours) / attention_microseconds(vendor_s) + 1e-9 <= most


def test_the_merge_is_priced_by_the_parts_that_it_finds():
    # Four cores share one task of 16 steps, and then have a task each.
    split, whole = (kernels_of(attention_steps([(1, 2048)] * count).ours)[-1] for count in (1, 4))
    assert (split.law, split.bytes_moved, whole.bytes_moved) == ("triton", 4 * 8 * 128 * (4 + 1), 0)


def test_attention_is_charged_for_the_prolog_that_it_takes_in():
    step = DecodeStep(((1, 300),) * 3, cores=2)
    *operands, prolog = on_card(step.operands(torch.bfloat16))
    alone, fused = (
        kernels_of(partial(attend, *operands, 1, cores=2, vector_cores=4, prolog=each))[0] for each in (None, prolog)
    )
    # New keys and values are read and written. Each token has a row of cos and of sin.
    least = 2 * (prolog.key.nbytes + prolog.value.nbytes) + 3 * 2 * prolog.cos[0].nbytes
    assert fused.bytes_moved - alone.bytes_moved > least and fused.card.length > alone.card.length


def test_a_replay_prices_attention_by_the_lengths_that_it_finds():
    _, ours, lengths = attention_steps([(1, 2048)] * 2)
    graph, at_first = captured(ours), attention_microseconds(ours)
    assert attention_microseconds(graph.replay) == pytest.approx(at_first)
    lengths.fill_(256)
    assert attention_microseconds(graph.replay) == pytest.approx(attention_microseconds(ours))
    assert attention_microseconds(graph.replay) < at_first - 2


def print_attention_times():
    print(*map(attention_microseconds, attention_steps([(1, 256)])[:2]))


def test_slow_kernels_slows_ours_alone():
    emulate = [Path(sys.executable).with_name("ascend-compile"), "emulate", "--slow-kernels", "3", "--", sys.executable]
    program = f"from {__name__} import print_attention_times; print_attention_times()"
    output = subprocess.check_output([*emulate, "-c", program], env=environment_of_a_user(), text=True)
    vendor_s, ours = map(attention_microseconds, attention_steps([(1, 256)])[:2])
    assert list(map(float, output.split()[-2:])) == pytest.approx([vendor_s, 3 * ours])


def test_experts_cost_the_weights_that_an_even_router_would_touch():
    import torch_npu

    x, weights = (torch.ones(shape, device="npu", dtype=torch.bfloat16) for shape in ((1, 256), (16, 256, 256)))
    chosen = torch.arange(8, device="npu", dtype=torch.int32)[None]
    rows, _, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x, chosen, expert_num=64, active_expert_range=[0, 16], expert_tokens_num_type=1, expert_tokens_num_flag=True
    )
    groups = {"group_list": counts, "split_item": 2, "group_type": 0, "group_list_type": 1}
    (kernel,) = kernels_of(lambda: torch_npu.npu_grouped_matmul([rows], [weights], **groups))
    # This rank has a quarter of the experts, and so two of the token's eight.
    assert kernel.law == "grouped_matmul" and kernel.bytes_moved == pytest.approx(2 * weights[0].nbytes, rel=0.05)


def test_the_rows_that_a_card_would_measure_fit_the_clock_s_table():
    target = NpuTarget(Options(), guarded=True, longest_query=1)
    with mock.patch.multiple(calibration, _COLD_BYTES=1, _LAUNCHES=3, _CONTEXT=256):
        rows = list(calibration.rows(target, [2]))
    assert ",".join(calibration.Row._fields) == KERNELS.read_text().partition("\n")[0]
    assert [each.law for each in rows] == ["matmul", "matmul", "fused_vector", "fused_vector", "triton", "attention"]
    for row in rows[:2]:
        work = Work(row.law, row.bytes, row.flops, bool(row.is_int8))
        assert row.microseconds == pytest.approx(card_microseconds(work, row.chip) - GAP, rel=0.05), row
