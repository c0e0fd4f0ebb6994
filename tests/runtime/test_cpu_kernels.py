"""The native kernels against the references, over odd sizes, strides and thread counts."""

import random
from pathlib import Path

import pytest
import torch

from ascend_compile import ops
from ascend_compile.ops.paged import sample_step
from ascend_compile.ops.quantized import random_int8
from ascend_compile.runtime.verify import relative_error
from ascend_compile.targets.cpu import build, graph
from ascend_compile.targets.cpu.kernels import LOWERINGS
from tests.support import ALL_OPS, DTYPES

_NAMES = list(build.INSTRUCTION_SETS)
OTHER_SETS = {name: build.INSTRUCTION_SETS[name] for name in _NAMES[: _NAMES.index(build.instruction_set())]}
OTHER_SETS["emulated avx512_bf16"] = [
    *(f"-D__{feature}__" for feature in ("AVX2", "AVX512F", "AVX512BF16")),
    f"-I{Path(__file__).parent / 'emulated_avx512'}",
]


@pytest.fixture(params=["native", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_SETS)])
def _instruction_set(request, monkeypatch):
    if request.param != "native":
        module = build.load(OTHER_SETS[request.param])
        monkeypatch.setattr(graph, "native", lambda: module)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def check(op, args):
    error = relative_error(op, LOWERINGS[op].run, args)[1]
    assert error <= max(2e-5, 1.01 * torch.finfo(ops.Call(op, args).dtype).eps), (
        op,
        [getattr(each, "shape", each) for each in args],
    )


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_the_samples_of_each_op(op):
    for dtype in DTYPES:
        for args in op.samples(dtype):
            check(op, args)


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_each_op_passes_opcheck(op):
    for overload in {op.functional, op.in_place}:
        assert set(torch.library.opcheck(overload, next(op.samples(torch.float32))).values()) == {"SUCCESS"}


def random_calls(draw):
    dtype = draw.choice(DTYPES)

    def size(most, least=1):
        return draw.randint(least, most)

    def values(*shape):
        """A view into a larger tensor of NaN, so that a read beyond it shows."""
        whole = torch.full([length + 2 for length in shape], torch.nan, dtype=dtype)
        return whole[(slice(1, -1),) * len(shape)].normal_() if draw.random() < 0.6 else torch.randn(shape, dtype=dtype)

    rows, width = (size(3), size(19, least=0)), size(150)
    x, columns = values(*rows, width), size(130)
    yield ops.linear, (x, values(columns, width), draw.choice([None, values(columns)]))
    # Many rows take another kernel, which cuts long rows into parts.
    many, long = size(300, 60), size(700)
    yield ops.linear, (values(many, long), values(2 * columns, long), values(2 * columns))
    scales = torch.rand(many, 1) / 99, torch.rand(columns) / 99
    yield ops.int8_linear, (random_int8(many, long), scales[0], random_int8(columns, long), scales[1], None, dtype)
    yield ops.quick_gelu, (values(*rows, size(600)).transpose(draw.choice([0, 2]), 1),)
    yield ops.gated_activation, (values(*rows, 2 * width), None, draw.choice(list(ops.ACTIVATIONS)))
    yield ops.rms_norm, (x, draw.choice([None, values(width), torch.randn(width)]), 1e-5, draw.choice([0.0, 1.0]))
    yield ops.add_rms_norm, (x, values(*rows, width), values(width), 1e-5, 0.0)
    yield ops.joint_linear, (x, values(columns, width), values(size(40), width), None, None, None, None, False)
    matrices = values(rows[1] + 1, width, columns) if draw.random() < 0.5 else values(rows[1] + 1, columns, width).mT
    yield ops.head_linear, (values(size(9), rows[1] + 1, width), matrices)
    scheme = draw.choice([ops.PER_TOKEN, (torch.tensor([0.02]), -127, 0.0)])
    yield ops.norm_quant, (x, draw.choice([None, values(*rows, width)]), values(width), 1e-5, 0.0, *scheme)
    yield ops.activation_quant, (x, values(*rows, width), "silu", *scheme)
    steps, weight = random_int8(*rows, width + 2)[..., 1:-1], random_int8(columns, width)
    yield ops.int8_linear, (steps, torch.rand(*rows, 1) / 99, weight, torch.rand(columns) / 99, values(columns), dtype)
    yield ops.adapter_linear, (values(rows[1], width), values(3, columns, width), torch.randint(-1, 3, rows[1:]))
    turned = 2 * size(width)
    yield ops.rope, (values(*rows, 2 * width), values(rows[1], turned), values(rows[1], turned), size(2, 0))

    batch, kv_heads, group, tokens, length, depth = (
        size(2),
        size(3),
        size(5),
        size(40),
        size(300),
        size(draw.choice([80, 80, 300])),
    )
    query, keys = values(batch, kv_heads * group, tokens, depth), values(batch, kv_heads, length, depth)
    mask = draw.choice([None, torch.rand(batch, 1, tokens, length) < 0.3, values(1, kv_heads * group, 1, length)])
    causal = mask is None and draw.random() < 0.5
    yield ops.attention, (query, keys, values(batch, kv_heads, length, size(70)), mask, 0.2, causal)

    requests = [(new := draw.choice([0, 1, 1, size(40)]), new and new + size(260, 0)) for _ in range(size(4))]
    step = sample_step(
        dtype, requests, padding=size(2, 0), heads=(kv_heads * group, kv_heads), head_size=depth, block_size=size(33)
    )
    variants = (
        draw.choice([None, values(kv_heads * group)]),
        0.2,
        True,
        draw.choice([0, size(100)]),
        draw.choice([0.0, 1.5]),
    )
    yield ops.paged_attention_kv_write, (*step, *variants)


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.sweep)], ids=["few", "many"]
)
def test_random_shapes_strides_and_thread_counts(seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        torch.set_num_threads(1 + seed % 4)
        for op, args in random_calls(random.Random(seed)):
            check(op, args)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_activations_over_the_whole_range(activation):
    x = torch.cat((torch.linspace(-120, 120, 4001), torch.tensor([0.0, 1e-30, 1e30, -1e10, torch.nan])))
    args = (x, torch.ones_like(x), activation)
    expected = ops.ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(
        LOWERINGS[ops.gated_activation].run(*args), expected, rtol=2e-6, atol=1e-6, equal_nan=True
    )
