"""Formulas of quantisation, and of matmuls with integer weights."""

import torch

from tests.programs.inputs import ROWS
from tests.programs.layer_formulas import add_rms_norm, commuted, gated_activation, rms_norm


def _quantized(draft, x):
    """The int8 values, and the scales if they are computed."""
    wide, scales = draft.detail(f"{x}.float()", x), []
    if draft.chance(55):
        dim = draft.detail(-1, 0)
        largest = draft.pick(f"{wide}.abs().amax({dim}, keepdim=True)", f"{wide}.abs().max({dim}, keepdim=True).values")
        floor, levels = f".clamp(min={draft.constant(1e-5, 2.0)})", draft.constant(127, 128, 120)
        scale = draft.let(
            draft.pick(f"{largest} / {levels}", f"{largest}{floor} / {levels}", f"({largest} / {levels}){floor}")
        )
        scales = [scale]
    else:
        scale = draft.pick(
            draft.constant(0.02, 0.5, -0.02), draft.operand(draft.pick((), (1,)), torch.float32, "scale")
        )
    ratio = draft.let(f"{wide} / {scale}")
    clamp = f".clamp({draft.constant(draft.pick(-128, -127), -8, 0)}, {draft.detail(127, 7, 126.5)})"
    rounding = draft.detail(".round()", ".floor()", "", ".round(decimals=-1)")
    steps = draft.pick(f"{ratio}{rounding}{clamp}", f"{ratio}{clamp}{rounding}")
    return [f"{steps}.to({draft.detail(torch.int8, torch.int16, torch.float32)})", *scales]


def quantize(draft):
    return _quantized(draft, draft.activation()[0])


def norm_quant(draft):
    normed, *total = draft.pick(rms_norm, add_rms_norm)(draft)
    return [*_quantized(draft, draft.let(normed)), *total]


def activation_quant(draft):
    return _quantized(draft, draft.let(*gated_activation(draft)))


def int8_linear(draft):
    tokens, depth, width = draft.size(ROWS), draft.size(8, 16), draft.size(8, 3)
    x, weight = draft.operand((tokens, depth), torch.int8), draft.operand((width, depth), torch.int8)
    wide = draft.detail("int()", "long()", "float()", "short()")
    sums = draft.let(draft.pick(f"torch._int_mm({x}, {weight}.T)", f"{x}.{wide} @ {weight}.{wide}.T"))
    by_row, by_column = (
        draft.operand(draft.pick(shape, (1,)), torch.float32, "scale") for shape in ((tokens, 1), (width,))
    )
    floats = sums + draft.detail(draft.pick(".float()", ""), ".half()", ".bfloat16()", ".to(torch.int8)")
    scaled = draft.let(commuted(draft, draft.let(f"{floats} * {by_row}"), "*", by_column))
    bias = draft.pick("", f" {draft.detail('+', '-')} {draft.operand((width,), torch.float32)}")
    return [f"({scaled}{bias}).to({draft.dtype})"]


def zero_points(draft):
    """The first channel and the first output have weights of exactly 0."""
    tokens, depth, width = draft.size(ROWS), draft.size(32, 64), draft.size(8, 32)
    x = draft.operand((tokens, depth), fill=draft.pick("outliers", "outliers", "large"))
    codes, zeros = draft.operand((width, depth), torch.int8, "codes"), draft.operand((width, 1), fill="zero points")
    weight = draft.let(f"({codes}.to({x}.dtype) - {zeros}) * {draft.operand((width, 1), fill='scale')}")
    return [f"F.linear({x}, {weight})"]


def weight_only_linear(draft):
    (x, shape), width = draft.activation(), draft.size(8, 16)
    depth, group = shape[-1], draft.pick(*(size for size in (shape[-1], 8, 4) if size and shape[-1] % size == 0), 1)
    codes = draft.operand((width, depth), torch.int8)
    if draft.chance(60):
        words = draft.operand((width, depth // 2), torch.int8)
        low, high = f"{words} & {draft.detail(15, 7)}", f"{words} >> {draft.detail(4, 3)} & 15"
        fields = draft.pick(f"{low}, {high}", f"{high}, {low}", f"{words} << 4 >> 4, {words} >> 4")
        joined = draft.pick(f"torch.stack(({fields}), {draft.detail(-1, 0, 1)})", f"torch.cat(({fields}), -1)")
        codes = draft.let(f"{joined}.reshape({width}, -1){draft.pick('', ' - 8')}")
    if draft.chance(25):
        return [
            f"F.linear({x}, {codes}.to({x}.dtype)) * {draft.operand((width,), fill='scale')}{draft.pick('', ' + 1')}"
        ]

    def table():
        shapes = (width, depth // group, 1), (width, 1, group), (1,)
        return draft.detail(*(draft.operand(each, fill="scale") for each in shapes))

    values = f"{codes}.view({width}, -1, {group}).to({x}.dtype)"
    values = draft.let(draft.pick(values, f"{values} {draft.detail('-', '+')} {table()}"))
    scaled = draft.let(commuted(draft, values, "*", table()) + draft.pick("", f" + {table()}"))
    return [f"F.linear({x}, {scaled}.flatten(1), {draft.pick('None', draft.weight(width))})"]
