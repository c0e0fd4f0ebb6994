"""What no rule names is one launch between two matmuls."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ascend_compile import ops
from ascend_compile.ops.row_builder import Builder
from ascend_compile.targets.cpu import graph
from tests.blocks import BLOCKS, RANDOM_BLOCKS, assert_at_most_one_launch_between_heavy_ones, block
from tests.exact_cases import EXACT_CASES, assert_exact
from tests.support import DTYPES, assert_as_accurate_as_eager, assert_like_eager, compiled, counting, run, with_value


def fuse(model, *args, **options):
    return assert_like_eager(model, *args, chains=True, **options)


@pytest.fixture
def recorded(monkeypatch):
    """The launches of the last captured graph."""
    launches, add_step = [], graph._add_step

    def note(tape, step, tensor_at):
        launches.append(str(step.target))
        add_step(tape, step, tensor_at)

    monkeypatch.setattr(graph, "_add_step", note)
    return launches


@pytest.mark.parametrize("name", [*BLOCKS, *RANDOM_BLOCKS])
def test_a_block_has_at_most_one_launch_between_its_matmuls_and_attentions(name, recorded):
    model, args = block(name, torch.float32)
    torch.testing.assert_close(compiled(model, strict=True)(*args), model(*args), rtol=1e-4, atol=1e-4)
    assert_at_most_one_launch_between_heavy_ones(recorded)


CHAINS = {
    "activations": lambda x, y: F.mish(x) + F.elu(y, 0.7) * F.hardswish(x) - F.softplus(y, 2) + F.leaky_relu(x),
    "functions": lambda x, y: x.sin() * y.cos() + x.erf() + y.abs().log1p() - x.expm1() / (1 + y**2).sqrt(),
    "masks": lambda x, y: torch.where((x > y) & ~(y <= 0.1), x, -y).masked_fill(x == y, 3),
    "a bool result": lambda x, y: (x * y).floor() >= x.clamp(-1, 1),
    "halves": lambda x, y: torch.mul(*F.layer_norm(x + y, [70]).chunk(2, -1)),
    "a dropped dimension": lambda x, y: (x * y).sum(-1) / (x.norm(dim=-1) * y.norm(dim=-1)),
    "softmax": lambda x, y: (x * 0.3 + y).softmax(-1) - x.log_softmax(-1) + y.logsumexp(-1, keepdim=True),
    "several results": lambda x, y: (total := x + y, total.var(-1, keepdim=True), total.amin(-1), total.float()),
    "regrouped rows": lambda x, y: F.normalize((x + y).unflatten(-1, (7, 10)), dim=-1).transpose(0, 1) * 2,
    "a broadcast row": lambda x, y: x * (1 + y[:, 0].tanh())[:, None] + (y[0, 0] * 2),
    "a transposed result": lambda x, y: (x.mT * 2 + 1).relu(),
    "a named norm": lambda x, y: F.rms_norm(x, [70], y[0, 0]) * (1 + y) + x,
}


@pytest.mark.parametrize(("name", "dtype"), [(name, DTYPES[index % 3]) for index, name in enumerate(CHAINS)])
def test_a_chain_is_one_launch(name, dtype):
    model, args = CHAINS[name], torch.randn(2, 2, 3, 70, dtype=dtype).unbind()
    result = run(model, *args, chains=True)
    assert result.report["launches"]["after"] == 1 and result.ops == {"elementwise": 1}
    if name == "a bool result":
        assert torch.equal(result.output, model(*args))
    else:
        assert_as_accurate_as_eager(result.output, model, *args)


@pytest.mark.parametrize("name", ["activations", "functions", "masks", "softmax", "several results"])
@pytest.mark.parametrize("value", [torch.nan, pytest.param(torch.inf, marks=pytest.mark.sweep), -torch.inf])
def test_nan_and_infinities_spread_as_in_eager(name, value):
    x, y = torch.randn(2, 2, 3, 70)
    fuse(CHAINS[name], with_value(x, (0, 1, 69), value), with_value(y, (1, 2, 3), value))


def test_a_rounding_that_shows_is_kept():
    def model(x, y):
        return (x * y).float() - x.float() * y.float(), (x * y + x) > y

    x, y = torch.randn(2, 40, 50).bfloat16()
    result = run(model, x, y, chains=True)
    torch.testing.assert_close(result.output, model(x, y), rtol=0, atol=0)
    assert result.ops == {"elementwise": 1}


@pytest.mark.parametrize("name", EXACT_CASES)
def test_a_chain_keeps_what_is_exact_in_eager(name):
    model, args = EXACT_CASES[name]()
    result = run(model, *args, chains=True)
    assert "elementwise" in result.ops and not result.report["aten_ops"]
    assert_exact(result.output, model, args)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: (x.half() * 2).masked_fill(x > 0, -1e9).softmax(-1), "overflow"),
        (lambda x: (1.0 - (x > 0)) * x, "Subtraction"),
        (lambda x: (x & (x > 0)) * 2, "not implemented"),
        (lambda x: F.batch_norm(x, x[0].bfloat16(), x[1].bfloat16()).relu(), "scalar type|mixed dtype"),
    ],
)
def test_what_eager_refuses_is_still_an_error(model, message):
    for function in (model, compiled(model)):
        with pytest.raises(RuntimeError, match=message):
            function(torch.randn(3, 8))


def smoothed(x, steps):
    for _ in range(steps):
        x = (x[1:] + x[:-1]) * 0.5
    return x


def halved(x, steps):
    for _ in range(steps):
        gate, up = x.tanh().chunk(2, -1)
        x = F.silu(gate) * up + 1
    return x


@pytest.mark.parametrize("model", [smoothed, halved, lambda x, steps: torch.diff(x, n=steps)])
def test_the_work_of_writing_chains_is_linear_in_shifted_slices(model):
    x, counts = torch.randn(16, 1 << 12), []
    for steps in (6, 12):
        with mock.patch.object(Builder, "apply", autospec=True, side_effect=Builder.apply) as apply:
            result = run(lambda x, steps=steps: model(x, steps), x, chains=True)
        torch.testing.assert_close(result.output, model(x, steps))
        assert result.report["launches"]["after"] <= math.ceil(steps / 2)
        counts.append(apply.call_count)
    assert counts[1] < 4 * counts[0]


def test_a_guard_keeps_a_row_that_is_too_long_from_the_kernel():
    function = compiled(model := lambda x: (x * 2 + 1).softmax(-1), dynamic=True)
    for width, compiles in ((100, 1), (200, 0), (300_000, 1)):
        with counting() as counts:
            torch.testing.assert_close(function(x := torch.randn(width)), model(x))
        assert counts["compiles"] == compiles


def test_one_graph_serves_any_number_of_rows_and_columns():
    function = compiled(model := CHAINS["softmax"], dynamic=True)
    for shape in ((5, 3), (2, 2500), (300, 17)):
        x, y = torch.randn(2, *shape)
        torch.testing.assert_close(function(x, y), model(x, y))


def test_batch_norm_joins_its_sum_and_activation_in_either_memory_format():
    norm = torch.nn.BatchNorm2d(6).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.weight.normal_(), norm.bias.normal_()
    for form in (torch.contiguous_format, torch.channels_last):
        x, y = (each.contiguous(memory_format=form) for each in torch.randn(2, 2, 6, 5, 7))
        result = fuse(lambda x, y: (norm(x) + y).relu(), x, y)
        assert result.ops == {"elementwise": 1} and result.output.stride() == x.stride()


def test_a_read_of_a_cache_is_not_moved_past_its_write():
    def model(cache, x, weight):
        old = cache[:2] * 2
        cache.index_copy_(0, torch.tensor([1]), x[:1] @ weight)
        return old + x @ weight

    assert fuse(model, torch.randn(9, 4), torch.randn(2, 4), torch.randn(4, 4)).report["fallbacks"] == []


def test_integers_and_float64_stay_with_aten():
    big = torch.tensor([2**40 + 1, 5])
    result = fuse(lambda big, x: ((big + 1) * 3, big * 2 > 7, (x * 2).exp()), big, torch.randn(3).double())
    assert "elementwise" not in result.ops


def test_the_kernel_refuses_a_program_that_does_not_fit_its_operands():
    from ascend_compile.targets.cpu import native_kernel

    with pytest.raises(IndexError, match="operand"):
        native_kernel(ops.elementwise)([torch.ones(2)], "load 0; add 0 5; store 1 float32 0", [], [2])
    with pytest.raises(ValueError, match="widths differ"):
        native_kernel(ops.elementwise)([torch.ones(3)], "load 0; store 0 float32 0", [], [2])


def test_a_chain_over_strided_rows_whose_count_is_unbacked():
    def model(x):
        return torch.tanh(x * x) + x

    x = torch.randn(2, 8, 3).mT
    torch._dynamo.decorators.mark_unbacked(x, 1)
    found = torch.compile(model, backend="ascend", fullgraph=True)(x)
    torch.testing.assert_close(found, model(x), check_stride=True)


def long_chain(x, y, bias):
    """It holds each operand of a step in the registers in turn, reads values twice, and has results of three kinds."""
    product = x * y
    chosen = torch.where(product < bias, y - product, 2 - x)
    for _ in range(12):
        chosen = torch.where(x < 0, chosen, bias).abs().minimum(product * product) + x
    return product, (chosen - chosen.amax(-1, keepdim=True)).float(), chosen.neg() / y, chosen <= x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [128, 176, 1152, 1160])
def test_values_that_stay_in_registers_are_eager_s(dtype, width):
    # Small integers make every result exact, whichever products are fused with a sum.
    x, y, bias = (torch.randint(-4, 5, shape).to(dtype) for shape in ((5, width), (5, 2 * width), (width,)))
    for function in (long_chain, lambda x, y, bias: (x * y + bias, (bias - x).abs() * 3)):
        result = run(function, x, y[:, :width], bias, chains=True)
        assert set(result.ops) == {"elementwise"}
        torch.testing.assert_close(result.output, function(x, y[:, :width], bias), rtol=0, atol=0, equal_nan=True)
