"""The native kernels against the references, over odd sizes, strides and thread counts."""

import os

import psutil
import pytest
import torch

from ascend_compile import ops
from ascend_compile.diagnostics.verify_ops import relative_error
from ascend_compile.ops.paged import sample_step
from ascend_compile.ops.quantized import random_int8
from ascend_compile.ops.weight_only import ATEN, HIGH_FIRST, LOW_FIRST, UNPACKED, WORD_DTYPES, random_words
from ascend_compile.options import Options
from ascend_compile.targets.cpu import CpuTarget, native_kernel
from tests.runtime.support import Draw
from tests.support import ALL_OPS, CPU_OPS, DTYPES


def check(op, args):
    error = relative_error(op, CpuTarget(Options(), guarded=True).choose(ops.Call(op, args)).run, args)[1]
    assert error <= max(2e-5, 1.01 * torch.finfo(ops.Call(op, args).dtype).eps), (
        op,
        [getattr(each, "shape", each) for each in args],
    )


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("op", CPU_OPS, ids=repr)
def test_the_samples_of_each_op(op):
    for dtype in DTYPES:
        # Zero points are vllm-ascend's, and the CPU's kernels take none.
        for args in op.samples(dtype):
            if "zero_point" not in op.parameters or not torch.is_tensor(ops.Call(op, args)["zero_point"]):
                check(op, args)


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_each_op_passes_opcheck(op):
    for overload in {op.functional, op.in_place}:
        assert set(torch.library.opcheck(overload, next(op.samples(torch.float32))).values()) == {"SUCCESS"}


def matmuls(draw):
    size, values, dtype = draw.size, draw.values, draw.dtype
    rows, width, columns = (size(3), size(19, least=0)), size(150), size(130)
    x = values(*rows, width)
    yield ops.linear, (x, values(columns, width), draw.maybe(columns))
    yield ops.linear, (x, values(width, columns).T, draw.maybe(columns))
    yield ops.linear_activation, (x, values(columns, width), draw.maybe(columns), draw.choice(["relu", "gelu"]))
    yield ops.add_linear, (values(*rows, columns), x, values(columns, width), 0.5)
    yield ops.joint_linear, (x, values(columns, width), values(size(40), width), None, None, None, None, False)
    matrices = values(rows[1] + 1, width, columns) if draw.random() < 0.5 else values(rows[1] + 1, columns, width).mT
    yield ops.head_linear, (values(size(9), rows[1] + 1, width), matrices)
    steps, weight = random_int8(*rows, width + 2)[..., 1:-1], random_int8(columns, width)
    yield ops.int8_linear, (steps, torch.rand(*rows, 1) / 99, weight, torch.rand(columns) / 99, values(columns), dtype)
    yield ops.adapter_linear, (values(rows[1], width), values(3, columns, width), torch.randint(-1, 3, rows[1:]))
    # Many rows take another kernel, which cuts long rows into parts.
    many, long = size(300, 60), size(700)
    yield ops.linear, (values(many, long), values(2 * columns, long), values(2 * columns))
    yield ops.linear, (values(many, long), values(long, 2 * columns).T, None)
    scales = torch.rand(many, 1) / 99, torch.rand(columns) / 99
    long = size(2500)
    yield ops.int8_linear, (random_int8(many, long), scales[0], random_int8(columns, long), scales[1], None, dtype)
    # With a batch of rows for each thread, the threads share the rows.
    most = size(1300, 1024)
    yield ops.linear_activation, (values(most, width), values(columns, width), values(columns), "gelu")
    scales = torch.rand(most, 1) / 99, scales[1]
    yield ops.int8_linear, (random_int8(most, width), scales[0], random_int8(columns, width), scales[1], None, dtype)


def weight_only_matmuls(draw):
    size = draw.size
    for packing in (UNPACKED, LOW_FIRST, HIGH_FIRST, ATEN):
        dtype = torch.uint8 if packing == ATEN else draw.choice(WORD_DTYPES[: 2 if packing == UNPACKED else 3])
        fields = 1 if packing == UNPACKED else 2 * dtype.itemsize
        groups, group_size = size(12), 32 if packing == ATEN else draw.choice([8 * size(9), 32 * size(3)])
        outputs, depth = 64 * size(3) if packing == ATEN else 15 + size(600), groups * group_size
        words = random_words(dtype, outputs, depth // fields)
        by_columns = packing != ATEN and draw.random() < 0.4
        runs = [1, group_size // fields, *([depth // fields] if groups % fields == 0 and not by_columns else [])]
        scales = draw.choice([draw.values(outputs, groups), draw.values(groups, outputs).T]) / 99
        zero_points = draw.choice([None, torch.randint(16, scales.shape), draw.values(*scales.shape)])
        x = draw.values(size(2), draw.choice([1, size(9, least=0), 140]), depth)
        scheme = (packing, False, 8.0, 1)
        if packing != ATEN:
            scheme = packing, draw.random() < 0.5, draw.choice([0.0, 8.0]), draw.choice(runs) if fields > 1 else 1
        words = words.T.contiguous().T if by_columns else words
        tables = scales, zero_points, draw.maybe(outputs, groups)
        yield ops.weight_only_linear, (x, words, *tables, draw.maybe(outputs), *scheme)


def experts(draw):
    tokens, count, width, inner = draw.choice([0, 1, draw.size(20), 150]), draw.size(5), draw.size(90), draw.size(70)
    shares, chosen = torch.randn(tokens, count).softmax(-1).topk(draw.size(count))
    weights = draw.values(count, 2 * inner, width).div_(8), draw.values(count, width, inner)
    biases = draw.maybe(count, 2 * inner), draw.maybe(count, width)
    yield ops.moe, (draw.values(tokens, width), *weights, chosen, shares, draw.choice(ops.GATES), *biases, None, None)


def row_by_row(draw):
    size, values = draw.size, draw.values
    rows, width = (size(3), size(19, least=0)), size(150)
    x, scheme = values(*rows, width), draw.choice([ops.PER_TOKEN, (torch.tensor([0.02]), -127, 0.0)])
    yield ops.quick_gelu, (values(*rows, size(600)).transpose(draw.choice([0, 2]), 1),)
    yield ops.gated_activation, (values(*rows, 2 * width), None, draw.choice(list(ops.ACTIVATIONS)))
    yield ops.rms_norm, (x, draw.choice([None, values(width), torch.randn(width)]), 1e-5, draw.choice([0.0, 1.0]))
    yield ops.add_rms_norm, (x, values(*rows, width), values(width), 1e-5, 0.0)
    yield ops.quantize, (x, *scheme)
    yield ops.norm_quant, (x, draw.maybe(*rows, width), values(width), 1e-5, 0.0, *scheme)
    yield ops.activation_quant, (x, values(*rows, width), "silu", *scheme)
    # Threads split a single long row, and agree on its scale.
    yield ops.activation_quant, (values(1, 2 * size(12_000, 4000)), None, "silu", *scheme)
    rotary_dim = 2 * size(width)
    rotation = values(*rows, 2 * width), values(rows[1], rotary_dim), values(rows[1], rotary_dim), size(2, 0)
    yield ops.rope, rotation
    yield ops.norm_rope, (*rotation, draw.maybe(2 * width), 1e-5, 0.0)


def attentions(draw):
    size, values = draw.size, draw.values
    batch, kv_heads, tokens, length, rotary_dim = size(2), size(3), size(40, least=0), size(300), size(40)
    heads, depth = kv_heads * size(5), size(draw.choice([80, 80, 300]))
    query, keys = values(batch, heads, tokens, depth), values(batch, kv_heads, length, depth)
    mask = draw.choice([None, torch.rand(batch, 1, tokens, length) < 0.3, values(1, heads, 1, length)])
    rest, cached = (mask, 0.2, mask is None and draw.random() < 0.5), values(batch, kv_heads, length, size(70))
    yield ops.attention, (query, keys, cached, *rest)
    rotary = values(batch, heads, tokens, rotary_dim), values(batch, kv_heads, length, rotary_dim)
    yield ops.latent_attention, (query, rotary[0], keys, rotary[1], *rest)
    positions = torch.randperm(length)[:tokens]
    new = [values(batch, kv_heads, len(positions), each.shape[-1]) for each in (keys, cached)]
    yield ops.attention_kv_write, (query, *new, keys, cached, positions, *rest)

    requests = [(new := draw.choice([0, 1, 1, size(40)]), new and new + size(260, 0)) for _ in range(size(4))]
    sizes = {"padding": size(2, 0), "heads": (heads, kv_heads), "head_size": depth, "block_size": size(33)}
    step, window = sample_step(draw.dtype, requests, **sizes), draw.choice([0, size(100)])
    yield ops.paged_attention_kv_write, (*step, draw.maybe(heads), 0.2, True, window, draw.choice([0.0, 1.5]))
    query, latents = step[0], step[3]
    parts = query, values(*query.shape[:-1], rotary_dim), latents, values(*latents.shape[:-1], rotary_dim)
    yield ops.paged_latent_attention, (*parts, *step[6:], 0.2, True, window)


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.sweep)], ids=["few", "many"]
)
@pytest.mark.parametrize("calls", [matmuls, weight_only_matmuls, experts, row_by_row, attentions])
def test_random_shapes_strides_and_thread_counts(calls, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        torch.set_num_threads(1 + seed % 4)
        for op, args in calls(Draw(seed)):
            check(op, args)


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("rows", [3, 70])
def test_int8_matmuls_are_exact_at_the_ends_of_the_range(rows):
    ends = torch.tensor([-128, 0, 127], dtype=torch.int8)
    x, weight = ends[torch.arange(rows) % 3, None].repeat(1, 1040), ends[:, None].repeat(1, 1040)
    one = torch.ones(1)
    result = native_kernel(ops.int8_linear)(x, one, weight, one, None, torch.float32)
    assert torch.equal(result.long(), x.long() @ weight.long().T)


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_weight_only_matmuls_keep_small_inputs_beside_an_outlier(rows, size):
    x, words = (size * torch.randn(rows, 128)).bfloat16(), random_words(torch.int8, 48, 128)
    x[:, 5], words[:, 5] = 200 * size, 0
    check(
        ops.weight_only_linear, (x, words, torch.rand(48, 4).bfloat16() / 99, None, None, None, UNPACKED, True, 0.0, 1)
    )


@pytest.mark.usefixtures("_instruction_set")
def test_weight_only_matmuls_give_infinity_and_nan_where_their_reference_does():
    for x, *others in ops.weight_only_linear.samples(torch.bfloat16):
        x[..., 0, 3] = torch.inf
        found = native_kernel(ops.weight_only_linear)(x, *others)
        torch.testing.assert_close(
            found, ops.weight_only_linear.reference(x, *others), equal_nan=True, atol=1e-2, rtol=1e-2
        )


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("tokens", [2, 70])
def test_a_plain_softmax_gives_nan_where_its_reference_does(threads, tokens):
    torch.set_num_threads(threads)
    query, keys, values = (torch.randn(1, heads, count, 20) for heads, count in ((2, tokens), (1, 300), (1, 300)))
    keys[..., 0, 0], values[..., 299, 1] = torch.nan, torch.inf
    seen = torch.rand(1, 1, tokens, 300) < 0.5
    seen[..., [0, 299]] = False
    seen[..., 0, :], seen[..., -1, 299] = False, True
    hidden = torch.zeros(seen.shape).masked_fill(~seen, -1e4)
    for mask, keys_read in ((seen, keys), (hidden.half(), keys.nan_to_num()), (hidden.mT.contiguous().mT, keys)):
        args = query, keys_read, values, mask, 0.2, False, True
        torch.testing.assert_close(native_kernel(ops.attention)(*args), ops.attention.reference(*args), equal_nan=True)


def test_threads_that_take_each_other_s_work_and_sleep_change_no_result_and_keep_their_cores():
    x, weight, cores = torch.randn(2, 512), torch.randn(8192, 512), os.sched_getaffinity(0)

    def project(threads):
        torch.set_num_threads(threads)
        return native_kernel(ops.linear)(x, weight, None)

    expected = project(1)
    assert all(torch.equal(project(threads), expected) for threads in (2, 3, 7) * 3)
    step = torch.compile(lambda x: (x @ weight.T).relu() @ weight, backend="ascend")
    torch.testing.assert_close([step(x) for _ in range(5)][-1], expected.relu() @ weight, rtol=1e-3, atol=0.1)
    assert all(os.sched_getaffinity(thread.id) == cores for thread in psutil.Process().threads())


def test_a_matmul_is_the_same_whether_threads_share_its_rows_or_its_weight():
    x, weight, results = torch.randn(1030, 300), torch.randn(200, 300), []
    for threads in (1, 7, 3, 2):
        torch.set_num_threads(threads)
        results.append(native_kernel(ops.linear)(x, weight, None))
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_activations_over_the_whole_range(activation):
    x = torch.cat((torch.linspace(-120, 120, 4001), torch.tensor([0.0, 1e-30, 1e30, -1e10, torch.nan])))
    args = (x, torch.ones_like(x), activation)
    expected = ops.ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(
        native_kernel(ops.gated_activation)(*args), expected, rtol=2e-6, atol=1e-6, equal_nan=True
    )


def test_gelu_gives_the_next_matmul_no_subnormal():
    result = native_kernel(ops.linear_activation)(torch.linspace(-20, -1, 999)[:, None], torch.ones(1, 1), None, "gelu")
    assert ((result == 0) | (result < -torch.finfo(torch.float32).tiny)).all() and result[-1] < -0.15
