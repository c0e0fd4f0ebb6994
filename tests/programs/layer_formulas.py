"""Formulas of projections, activations, norms, RoPE, experts and chains."""

import torch

from tests.programs.inputs import ROWS

EXTREME_ROWS = ("flat rows", "flat rows", "huge", "tiny")


def commuted(draft, left, sign, right):
    return draft.pick(f"{left} {sign} {right}", f"{right} {sign} {left}")


def linear(draft):
    (x, shape), width = draft.activation(), draft.size(8, 5)
    weight, bias = draft.weight(width, shape[-1]), draft.weight(width)
    transposed = draft.detail(f"{weight}.t()", f"{weight}.view({shape[-1]}, {width})")
    scaling = draft.detail("", ", beta=2", ", alpha=0.5", ", beta=0")
    return [
        draft.pick(
            f"F.linear({x}, {weight}, {bias})",
            f"F.linear({x}, {weight})",
            f"{x} @ {transposed}",
            f"torch.addmm({bias}, {x}.flatten(0, -2), {transposed}{scaling})",
            f"torch.vmap(lambda row: F.linear(row, {weight}, {bias}))({x})",
        )
    ]


def patch_embedding(draft):
    image, weight = draft.operand((ROWS, 2, 4, draft.pick(6, 6, 7))), draft.weight(4, 2, 2, 3)
    settings = draft.detail("stride=(2, 3)", "stride=2", "stride=(2, 3), padding=1", "stride=(2, 3), dilation=(2, 1)")
    return [f"F.conv2d({image}, {weight}, {draft.pick('None', draft.weight(4))}, {settings})"]


def joint_linear(draft):
    (x, shape), biased = draft.activation(), draft.chance(40)

    def projection(source):
        bias = draft.detail(draft.weight(8), "None") if biased else "None"
        return draft.let(f"F.linear({source}, {draft.weight(8, shape[-1])}, {bias})")

    gate, up = projection(x), projection(draft.detail(x, f"{x}.flip(0)"))
    return [f"F.silu({gate}) * {up}"]


def quick_gelu(draft):
    x, shape = draft.activation()
    slope, again = draft.constant(1.702, 1.7, -1.702, 1), draft.detail(x, draft.operand(shape))
    scaled = draft.let(commuted(draft, slope, "*", again))
    return [
        draft.pick(
            lambda: commuted(draft, x, "*", draft.let(f"torch.sigmoid({scaled})")),
            lambda: f"F.silu({scaled}) / {draft.detail(slope, 1.7)}",
            lambda: f"{x} * (1 / ({draft.constant(1, 2)} + torch.exp({draft.detail('-', '')}{scaled})))",
        )()
    ]


def gated_activation(draft):
    x, shape = draft.activation()
    half = shape[-1] // 2
    halves = f"{x}[..., :{half}]", f"{x}[..., {half}:]"
    gate, up = draft.pick((x, draft.operand(shape)), halves, halves[::-1], (f"{x}[..., ::2]", f"{x}[..., 1::2]"))
    spelled = f"{gate} * torch.sigmoid({draft.detail(gate, up)})"
    activated = draft.let(
        draft.pick(f"F.silu({gate})", f"F.gelu({gate})", f"F.gelu({gate}, approximate='tanh')", spelled)
    )
    return [commuted(draft, activated, draft.detail("*", "+"), up)]


def rms_normed(draft, x, width):
    weight, eps = draft.weight(width), draft.constant(draft.pick(1e-6, 1e-2), 0.5, 0.0, -0.25)
    if draft.chance(35):
        return f"F.rms_norm({x}, [{width}], {draft.detail(weight, 'None')}, {eps})"
    wide = draft.let(f"{x}.float()") if draft.chance(50) else x
    square = draft.pick(f"{wide}.pow({draft.constant(2, 4)})", f"({wide} * {wide})")
    reduction = f"{draft.detail(-1, 0, -2, (-2, -1))}, keepdim={draft.detail(True, False)}"
    count = draft.pick(draft.constant(width, width + 1), f"{x}.shape[{draft.detail(-1, 0)}]")
    mean = draft.let(draft.pick(f"{square}.mean({reduction})", f"{square}.sum({reduction}) / {count}"))
    variance = draft.pick(f"{mean} + {eps}", f"{mean} + {eps}", f"{eps} + {mean}", mean)
    scaled = draft.pick(
        f"{wide} * torch.rsqrt({variance})",
        f"{wide} * ({variance}).pow({draft.constant(-0.5, -1, 0.5)})",
        f"{wide} / ({variance}).sqrt()",
    )
    normed = draft.let(f"({scaled}).to({x}.dtype)")
    return draft.pick(f"{normed} * {weight}", f"({draft.constant(1.0, 2.0)} + {weight}) * {normed}", normed)


def rms_norm(draft):
    x, shape = draft.activation("flat rows")
    return [rms_normed(draft, x, shape[-1])]


def add_rms_norm(draft):
    x, shape = draft.activation()
    residual = draft.operand(shape)
    total = draft.let(
        draft.detail(f"{x} + {residual}", f"{x} - {residual}", f"torch.add({x}, {residual}, alpha=2)", f"{x} + 1")
    )
    normed = rms_normed(draft, total, shape[-1])
    return draft.pick([normed], [normed, total])


def _layer_normed(draft, x, width):
    weight, bias, eps = draft.weight(width), draft.weight(width), draft.constant(draft.pick(1e-5, 1e-12), 0.5, 0.0)
    if draft.chance(40):
        return f"F.layer_norm({x}, [{width}], {draft.pick(weight, 'None')}, {draft.pick(bias, 'None')}, {eps})"
    over = f"{draft.detail(-1, 0, -2)}, keepdim=True"
    centred = draft.let(f"{x} {draft.detail('-', '+')} {x}.mean({over})")
    variance = draft.pick(f"{x}.var({over}, correction={draft.detail(0, 1)})", f"{centred}.pow(2).mean({over})")
    normed = draft.pick(f"{centred} / ({variance} + {eps}).sqrt()", f"{centred} * torch.rsqrt({variance} + {eps})")
    return draft.pick(f"({normed}) * {weight} + {bias}", f"{weight} * ({normed})", normed)


def layer_norm(draft):
    x, shape = draft.activation(*EXTREME_ROWS)
    return [_layer_normed(draft, x, shape[-1])]


def add_layer_norm(draft):
    x, shape = draft.activation(*EXTREME_ROWS)
    total = draft.let(f"{x} {draft.detail('+', '-')} {draft.operand(shape)}")
    normed = _layer_normed(draft, total, shape[-1])
    return draft.pick([normed], [normed, total])


def gelu(draft):
    x, _ = draft.activation()
    cubic, slope = draft.constant(0.044715, 0.04), draft.constant(0.7978845608, 0.8)
    inner = draft.pick(
        lambda: f"torch.erf({x} / {draft.constant(2**0.5, 1.4)})",
        lambda: f"torch.tanh({slope} * ({x} + {cubic} * {x}.pow({draft.constant(3, 2)})))",
        lambda: f"torch.tanh({x} * {slope} * (1 + {cubic} * {x} * {x}))",
    )()
    return [
        commuted(draft, f"({draft.constant(0.5, 0.4)} * {x})", "*", draft.let(f"1 {draft.detail('+', '-')} {inner}"))
    ]


def linear_activation(draft):
    (x, shape), width = draft.activation(), draft.size(8, 5)
    product = draft.pick(f"F.linear({x}, {draft.weight(width, shape[-1])})", f"{x} @ {draft.weight(shape[-1], width)}")
    biased = draft.let(product + draft.pick("", f" + {draft.weight(width)}"))
    return [f"{draft.detail(draft.pick('F.gelu', 'F.relu', 'F.silu'), 'torch.tanh')}({biased})"]


def lora(draft):
    x, shape = draft.activation()
    base, down = (draft.let(f"F.linear({x}, {draft.weight(width, shape[-1])})") for width in (8, 2))
    up = draft.let(f"F.linear({down}, {draft.weight(8, 2)})")
    return [f"{base} {draft.detail('+', '-', '*')} {up} * {draft.constant(2.0, 0.0)}"]


CHAIN_STEPS = (
    *("{a} + {b}", "{a} * {b}", "{a} - 0.5 * {b}", "{a} / (1.5 + {b}.abs())", "torch.maximum({a}, {b})"),
    *("torch.where({b} > 0, {a}, -{b})", "{a}.masked_fill({b} < -0.5, 2.0)", "torch.lerp({a}, {a} * {b}, 0.3)"),
    *("torch.tanh({a})", "F.silu({a})", "F.gelu({a})", "F.leaky_relu({a})", "F.softplus({a})", "{a}.sin()"),
    *("{a}.clamp(-1, 1)", "{a}.float().square().to({a}.dtype)", "{a}.softmax(-1)", "{a}.log_softmax(-1)"),
    *("{a} - {a}.amax(-1, keepdim=True)", "{a} * {a}.mean(-1).unsqueeze(-1)", "{a} + {b}.sum(-1, keepdim=True)"),
    *("{a} * {a}.norm(dim=-1).sigmoid()[..., None]", "F.layer_norm({a}, {a}.shape[-1:])"),
    *(
        "{a} * ({a} + 1)[..., :1]",
        "{a} + ({a} * 2)[:1]",
        "({a} * 2).mT.mT + {b}",
        "{a} + ({a} - 1).select(-1, 0)[..., None]",
    ),
    "(({a} + 1).unflatten(-1, (2, -1)) * 3).flatten(-2)",
)
_ONE_ELEMENT_STEPS = ("{a} * ({a} - 1).flatten()[0].view(1)", "{a} + ({a} * 2).flatten()[-1][None, None]")


def chain(draft):
    """Elementwise ops, casts, broadcasts, views and reductions over the last dimension, which no rule names."""
    x, shape = draft.activation()
    values = [x]
    for _ in range(draft.pick(2, 3, 5)):
        other = draft.pick(lambda: draft.pick(*values), lambda: draft.operand(shape), lambda: draft.weight(shape[-1]))()
        values.append(draft.let(draft.pick(*CHAIN_STEPS, *_ONE_ELEMENT_STEPS).format(a=values[-1], b=other)))
    return draft.pick(values[-1:], values[-2:])


def moments(draft):
    x, _ = draft.activation(*EXTREME_ROWS)
    correction = f"correction={draft.pick(0, 1)}"
    spelling = draft.pick(
        f"{x} / {x}.std(-1, keepdim=True, {correction})",
        f"{x}.std(-1, {correction}) * 2",
        f"{x}.var(-1, {correction}).sqrt()",
        f"torch.add(*torch.var_mean({x}, -1, {correction}))",
        f"F.layer_norm({x}, {x}.shape[-1:], eps=1e-12).tanh()",
        f"1 / {x}.relu().amin(-1)",
    )
    return [draft.let(spelling)]


def mixed_chain(draft):
    """A chain, mostly of 16 bits, that takes in a number, integers, a mask or bytes."""
    draft.dtype = draft.pick(torch.float16, torch.bfloat16, draft.dtype)
    x, shape = draft.activation()

    def with_integers():
        positions = draft.operand(shape, torch.int32, "positions")
        return f"{positions} - ({positions} + 1).to({x}.dtype)"

    joined = draft.pick(
        lambda: draft.pick(f"{x} - 0.9", f"0.3 + {x}", f"1.1 - {x}", f"{x} / 0.9"),
        with_integers,
        lambda: f"({x} + {draft.operand(shape, fill='masked rows')}).{draft.pick('softmax', 'log_softmax')}(-1)",
        lambda: f"{x} * {draft.operand(shape, torch.int8)}.view(torch.bool)",
    )()
    return [draft.pick("{} * 2", "{}.abs().sqrt()", "{}.tanh()").format(draft.let(joined))]


def shifted_slices(draft):
    """Each step reads the one before it twice."""
    (x, _), steps = draft.activation(), draft.pick(2, 12)
    x = draft.let(f"F.pad({x}, (0, {steps}))")
    if draft.chance(50):
        return [f"torch.diff({x}, n={steps})"]
    for _ in range(steps):
        x = draft.let(f"{x}[..., 1:] + {x}[..., :-1]")
    return [x]


def with_rope(draft, x, tokens, width):
    half, last = width // 2, draft.detail(-1, 0, -2)
    halves, interleaved = (f"{x}[..., :{half}]", f"{x}[..., {half}:]"), (f"{x}[..., ::2]", f"{x}[..., 1::2]")
    (first, second), neox = draft.pick((halves, True), (interleaved, False))
    first, second = draft.detail(first, second), draft.detail(second, first, *halves, *interleaved)

    def joined(left, right):
        if neox:
            return f"torch.cat(({left}, {right}), {last})"
        return f"torch.stack(({left}, {right}), {last}).flatten(-2)"

    spelling = draft.pick("whole heads", "whole heads", "halves", "halves", "complex")
    if spelling == "complex":
        angles = draft.operand((*tokens, half), torch.complex64)
        pairs = draft.let(f"torch.view_as_complex({x}.float().unflatten(-1, ({half}, 2)))")
        product = draft.let(f"{pairs} * {draft.detail(angles, f'{angles}.conj()', f'{angles}.real', 2)}")
        return f"torch.view_as_real({product}).flatten(-2).to({x}.dtype)"
    cos, sin = (draft.operand((*tokens, half if spelling == "halves" else width)) for _ in range(2))
    if spelling == "halves":
        left = draft.let(f"{first} * {cos} {draft.detail('-', '+')} {second} * {sin}")
        return joined(left, draft.let(f"{second} * {draft.detail(cos, sin)} + {first} * {sin}"))
    partners = draft.let(joined(f"{draft.detail('-', '')}{second}", first))
    return f"{draft.detail(x, f'{x}.flip(-1)')} * {cos} {draft.detail('+', '-')} {partners} * {sin}"


def rope(draft):
    x, shape = draft.activation()
    if not draft.chance(30):
        return [with_rope(draft, x, shape[-2:-1], shape[-1])]
    rotated = draft.let(with_rope(draft, draft.let(f"{x}[..., :4]"), shape[-2:-1], 4))
    return [f"torch.cat(({rotated}, {x}[..., {draft.detail('4:', '3:', '4:6', '4::2', ':4')}]), -1)"]


def qk_norm_rope(draft):
    tokens, head_size = draft.size(ROWS), draft.size(8)
    normed = draft.let(rms_normed(draft, draft.operand((tokens, 2, head_size)), head_size))
    if draft.chance(50):
        return [with_rope(draft, normed, (tokens, 1), head_size)]
    by_head = draft.detail(f"{normed}.transpose(0, 1)", f"{normed}.view(2, -1, {head_size})")
    return [with_rope(draft, draft.let(by_head), (tokens,), head_size)]


def moe(draft):
    # Dynamo traces a grouped matmul in no other dtype.
    draft.dtype = torch.bfloat16
    tokens, top_k = draft.size(ROWS), draft.pick(2, 1)
    x, gate_up, down = draft.operand((tokens, 8)), draft.weight(4, 16, 8), draft.weight(4, 8, 8)
    topk_weights = draft.operand((tokens, top_k), draft.pick(draft.dtype, torch.float32))
    topk_ids = draft.pick(
        lambda: draft.indices((tokens, top_k), 4, "indices"),
        lambda: f"{draft.operand((tokens, 4), torch.float32)}.topk({top_k}).indices",
    )()
    routing = draft.writer.new_name()
    draft.do(f"{routing}_ids, {routing}_order = {topk_ids}.flatten().sort()")
    order = f"{routing}_order"
    counts = f"torch.histc({routing}_ids.float(), bins=4, min=0, max={draft.detail(3, 7)})"
    # The indices are no inner values: a near miss that wrote them would leave rows uninitialised.
    draft.do(f"{routing}_ends = {counts}.cumsum(0, dtype=torch.int32)")
    rows = draft.let(f"{x}[{order} {draft.detail(f'// {top_k}', f'% len({x})', '// 3')}]")
    both = draft.let(f"F.grouped_mm({rows}, {gate_up}.mT, offs={routing}_ends)")
    gate, up = draft.detail(":8", "8:", "::2"), draft.detail("8:", ":8", "1::2")
    hidden = draft.let(f"F.{draft.pick('silu', 'gelu')}({both}[:, {gate}]) * {both}[:, {up}]")
    weights = f"{topk_weights}.flatten()[{draft.detail(order, ':')}][:, None]"
    weighted = draft.let(f"F.grouped_mm({hidden}, {down}{draft.detail('.mT', '')}, offs={routing}_ends) * {weights}")
    draft.do(f"{routing}_back = torch.empty_like({order})")
    draft.do(f"{routing}_back[{order}] = torch.arange(len({order})){draft.detail('', '.flip(0)')}")
    grouping = draft.detail(f"-1, {top_k}, 8", f"{top_k}, -1, 8")
    by_token = draft.let(f"{weighted}[{draft.detail(f'{routing}_back', order)}].view({grouping})")
    return [f"{by_token}.{draft.detail('sum(1)', 'sum(0)', 'mean(1)', 'sum(1, keepdim=True)')}.to({x}.dtype)"]
