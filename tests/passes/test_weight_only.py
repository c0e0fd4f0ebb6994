import pytest
import torch
import torch.nn.functional as F

from ascend_compile import explain
from ascend_compile.ops.weight_only import random_words
from tests.support import assert_as_accurate_as_eager, assert_like_eager, run

OUTPUTS, CHANNELS, GROUP = 64, 128, 32
SMALL_STEPS = [f"aten.{name}.default" for name in ("full", "neg", "reciprocal", "_to_copy")]
INT8, UINT8, INT32 = torch.int8, torch.uint8, torch.int32


def grouped(codes, scales):
    return (codes.reshape(OUTPUTS, -1, GROUP) * scales[..., None]).reshape(OUTPUTS, -1)


def interleaved(low, high):
    return torch.stack((low, high), -1).flatten(1)


def scattered(words):
    codes = torch.empty(OUTPUTS, CHANNELS, dtype=INT8, device=words.device)
    codes[:, 0::2], codes[:, 1::2] = words & 15, words >> 4
    return codes - 8


def sign_extended(words):
    codes = interleaved(words % 16, words // 16).to(INT8)
    return torch.where(codes > 7, codes - 16, codes)


def shifts(words):
    return torch.arange(0, 32, 4, dtype=INT32, device=words.device)


UNPACKINGS = {
    "int8": (INT8, lambda words: words),
    "uint8 around 128": (UINT8, lambda words: words.to(torch.int16) - 128),
    "low first": (UINT8, lambda words: interleaved(words & 15, words >> 4).to(INT8) - 8),
    "high first": (UINT8, lambda words: interleaved(words >> 4, words & 0xF).int() - 8),
    "halves": (UINT8, lambda words: torch.cat((words & 15, words >> 4), 1).to(INT8) - 8),
    "arithmetic shifts": (INT8, lambda words: interleaved(words << 4 >> 4, words >> 4)),
    "scattered": (UINT8, scattered),
    "sign extended": (UINT8, sign_extended),
    "int32": (INT32, lambda words: ((words[..., None] >> shifts(words) & 15) - 8).flatten(1)),
}


def operands(name, dtype=torch.bfloat16):
    word_dtype, unpack = UNPACKINGS[name]
    count = CHANNELS if "int8" in name else CHANNELS // (2 * word_dtype.itemsize)
    scales = (torch.rand(OUTPUTS, CHANNELS // GROUP) / 50).to(dtype)
    return unpack, torch.randn(2, 3, CHANNELS, dtype=dtype), random_words(word_dtype, OUTPUTS, count), scales


def assert_fuses(model, *args, **options):
    result = run(model, *args, **options)
    assert result.ops["weight_only_linear"] == 1
    assert set(result.ops) <= {"weight_only_linear", *SMALL_STEPS}
    assert_as_accurate_as_eager(result.output, model, *args)


@pytest.mark.parametrize("name", UNPACKINGS)
def test_each_way_to_unpack_codes(name):
    unpack, *args = operands(name)

    def model(x, words, scales):
        return F.linear(x, grouped(unpack(words).to(x.dtype), scales))

    assert_fuses(model, *args)
    plan = explain(model, {"target": "npu"})(*args)
    assert "1 x weight_quant_batchmatmul" in str(plan)


SPELLINGS = {
    "scales after": lambda x, w, s, z, b: F.linear(x, w.to(x.dtype)) * s[:, 0] + b,
    "one scale": lambda x, w, s, z, b: x @ (w.t().to(x.dtype) * 0.01),
    "promotion": lambda x, w, s, z, b: F.linear(x, s[:, :1] * w, b),
    "divided": lambda x, w, s, z, b: F.linear(x, (w.float() / s[:, :1]).to(x.dtype)),
    "repeated": lambda x, w, s, z, b: F.linear(
        x, (w.to(x.dtype) - z.repeat_interleave(GROUP, 1)) * s.repeat_interleave(GROUP, 1), b
    ),
    "a row for each group": lambda x, w, s, z, b: F.linear(
        x, ((w.view(-1, GROUP).int() - z.view(-1, 1)) * s.view(-1, 1)).view(w.shape)
    ),
    "offsets": lambda x, w, s, z, b: F.linear(x, (w.view(OUTPUTS, -1, GROUP) * s[..., None] - s[..., None]).flatten(1)),
    "zero points for whole rows": lambda x, w, s, z, b: F.linear(x, grouped(w.to(x.dtype) - z[:, :1], s)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_way_to_scale_codes(spelling, dynamic):
    _, x, words, scales = operands("int8")
    args = x, words, scales, torch.randint(-9, 9, scales.shape, dtype=INT8), torch.randn(OUTPUTS, dtype=x.dtype)
    for weight in args[1:]:
        torch._dynamo.mark_static(weight)
    assert_fuses(SPELLINGS[spelling], *args, dynamic=dynamic)


def test_gptqs_layout_with_a_row_for_eight_channels():
    def model(x, words, scales, zero_points):
        codes = words.unsqueeze(1).expand(-1, 8, -1) >> shifts(words)[None, :, None] & 15
        return x @ (scales[:, None] * (codes.reshape(-1, GROUP, OUTPUTS) - zero_points[:, None])).flatten(0, 1)

    _, x, words, scales = operands("int32")
    assert_fuses(model, x, words.T.contiguous(), scales.T.contiguous(), torch.randint(16, scales.T.shape, dtype=INT32))


def test_atens_packed_matmuls():
    _, x, words, scales = operands("int8")
    packed = torch._convert_weight_to_int4pack_for_cpu(words.int() & 15, 1)
    table = torch.stack((scales.T, -scales.T), -1)
    for model, args in (
        (torch._weight_int8pack_mm, (x[0], words, scales[:, 0].contiguous())),
        (lambda x, words, table: torch._weight_int4pack_mm_for_cpu(x, words, GROUP, table), (x[0], packed, table)),
    ):
        assert assert_like_eager(model, *args).ops == {"weight_only_linear": 1}


@pytest.mark.parametrize(
    ("weight", "reason"),
    [
        (lambda w, s: grouped(interleaved(w & 7, w >> 4), s), "not the 4- or 8-bit fields"),
        (lambda w, s: grouped(interleaved(w & 15, w >> 4) - 8, s), "not the 4- or 8-bit fields"),
        (lambda w, s: grouped(torch.cat((w & 15, w >> 4)).view(OUTPUTS, -1), s), "spans several outputs"),
        (lambda w, s: interleaved(w & 15, w >> 4) * s.flatten()[:CHANNELS], "for each output and group"),
        (lambda w, s: interleaved(w & 15, w >> 4) * s.repeat(1, GROUP), "for each output and group"),
    ],
    ids=["3 bits", "wraps around", "packed along the outputs", "scales by channel", "tiled scales"],
)
def test_near_misses_stay_and_are_reported(weight, reason):
    _, *args = operands("low first", torch.float32)
    result = assert_like_eager(lambda x, words, scales: F.linear(x, weight(words, scales)), *args)
    assert "weight_only_linear" not in result.ops and reason in str(result.report)
