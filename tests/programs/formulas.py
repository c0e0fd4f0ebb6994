"""The formula of each rule, in several spellings. Each function writes one into a draft and gives its results."""

import torch

from tests.programs.inputs import ROWS

CACHE_LENGTH = 12


def _commuted(draft, left, sign, right):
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
    scaled = draft.let(_commuted(draft, slope, "*", again))
    return [
        draft.pick(
            lambda: _commuted(draft, x, "*", draft.let(f"torch.sigmoid({scaled})")),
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
    return [_commuted(draft, activated, draft.detail("*", "+"), up)]


def _normed(draft, x, width):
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
    x, shape = draft.activation()
    return [_normed(draft, x, shape[-1])]


def add_rms_norm(draft):
    x, shape = draft.activation()
    residual = draft.operand(shape)
    total = draft.let(
        draft.detail(f"{x} + {residual}", f"{x} - {residual}", f"torch.add({x}, {residual}, alpha=2)", f"{x} + 1")
    )
    normed = _normed(draft, total, shape[-1])
    return draft.pick([normed], [normed, total])


def _layer_normed(draft, x, width):
    weight, bias, eps = draft.weight(width), draft.weight(width), draft.constant(1e-5, 0.5, 0.0)
    if draft.chance(40):
        return f"F.layer_norm({x}, [{width}], {draft.pick(weight, 'None')}, {draft.pick(bias, 'None')}, {eps})"
    over = f"{draft.detail(-1, 0, -2)}, keepdim=True"
    centred = draft.let(f"{x} {draft.detail('-', '+')} {x}.mean({over})")
    variance = draft.pick(f"{x}.var({over}, correction={draft.detail(0, 1)})", f"{centred}.pow(2).mean({over})")
    normed = draft.pick(f"{centred} / ({variance} + {eps}).sqrt()", f"{centred} * torch.rsqrt({variance} + {eps})")
    return draft.pick(f"({normed}) * {weight} + {bias}", f"{weight} * ({normed})", normed)


def layer_norm(draft):
    x, shape = draft.activation()
    return [_layer_normed(draft, x, shape[-1])]


def add_layer_norm(draft):
    x, shape = draft.activation()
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
        _commuted(draft, f"({draft.constant(0.5, 0.4)} * {x})", "*", draft.let(f"1 {draft.detail('+', '-')} {inner}"))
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


def chain(draft):
    """Elementwise ops, casts, broadcasts, views and reductions over the last dimension, which no rule names."""
    x, shape = draft.activation()
    values = [x]
    for _ in range(draft.pick(2, 3, 5)):
        other = draft.pick(lambda: draft.pick(*values), lambda: draft.operand(shape), lambda: draft.weight(shape[-1]))()
        values.append(draft.let(draft.pick(*CHAIN_STEPS).format(a=values[-1], b=other)))
    return draft.pick(values[-1:], values[-2:])


def _rotated(draft, x, tokens, width):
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
        return [_rotated(draft, x, shape[-2:-1], shape[-1])]
    rotated = draft.let(_rotated(draft, draft.let(f"{x}[..., :4]"), shape[-2:-1], 4))
    return [f"torch.cat(({rotated}, {x}[..., {draft.detail('4:', '3:', '4:6', '4::2', ':4')}]), -1)"]


def qk_norm_rope(draft):
    tokens, head_size = draft.size(ROWS), draft.size(8)
    normed = draft.let(_normed(draft, draft.operand((tokens, 2, head_size)), head_size))
    if draft.chance(50):
        return [_rotated(draft, normed, (tokens, 1), head_size)]
    by_head = draft.detail(f"{normed}.transpose(0, 1)", f"{normed}.view(2, -1, {head_size})")
    return [_rotated(draft, draft.let(by_head), (tokens,), head_size)]


def _mask(draft, tokens, length, *kinds):
    """A mask of one of these kinds, as source. Some hide every key from a query."""
    shape = draft.pick((tokens, length), (tokens, length), (1, 1, tokens, length), (1, length), (tokens, 1))
    return {
        "bool": lambda: draft.operand(shape, torch.bool),
        "integer": lambda: draft.operand(shape, torch.int64),
        "bias": lambda: draft.operand(shape),
        "additive": lambda: draft.operand(shape, fill=draft.pick("additive mask", "additive mask", "finite mask")),
    }[draft.pick(*kinds)]()


def _sdpa(draft, query, key, value, tokens, length, settings=""):
    settings += draft.pick(
        lambda: "",
        lambda: f", attn_mask={_mask(draft, tokens, length, 'bool', 'bool', 'bias', 'additive')}",
        lambda: ", is_causal=True",
    )()
    settings += draft.pick("", f", scale={draft.constant(0.25, 0.5, -1.0, 0.0)}")
    return f"F.scaled_dot_product_attention({query}, {key}, {value}{settings})"


def _written_out(draft, query, key, value, tokens, length):
    scale = draft.constant(4.0, 2, -1.0, 0.0)
    scaling = draft.pick(f" / {scale}", f" * (1 / {scale})", f" / {query}.shape[-1] ** 0.5", "")
    scores = draft.let(f"{query} @ {key}.mT{scaling}")
    masked = draft.pick(
        lambda: scores,
        *[lambda: _commuted(draft, scores, "+", _mask(draft, tokens, length, "bias", "additive", "bool", "integer"))]
        * 2,
        lambda: (
            f"{scores}.masked_fill({_mask(draft, tokens, length, 'bool')}, "
            f"{draft.detail('-torch.inf', -1e4, 'torch.inf', 0)})"
        ),
    )()
    dim = draft.detail(-1, -2, 0)
    weights = draft.pick(f"({masked}).softmax({dim})", f"({masked}).softmax({dim}, torch.float32).to({value}.dtype)")
    return f"{draft.let(weights)} @ {value}"


def _heads(draft, query_heads, kv_heads):
    batch, tokens, head_size = draft.size(1, 2), draft.size(ROWS), draft.size(8)
    length = draft.size(5, tokens, 19)
    shapes = (query_heads, tokens, head_size), (kv_heads, length, head_size), (kv_heads, length, draft.size(8, 8, 4))
    return *(draft.operand((batch, *shape)) for shape in shapes), tokens, length


def attention(draft):
    heads = draft.size(2)
    query, key, value, *sizes = _heads(draft, heads, heads)
    if draft.chance(20):
        query, key, value = (f"{each}[0]" for each in (query, key, value))
    return [draft.pick(_written_out, _written_out, _sdpa)(draft, query, key, value, *sizes)]


def grouped_heads(draft):
    query, key, value, *sizes = _heads(draft, 4, 2)

    def repeated(x):
        exact = draft.pick(f"{x}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)", f"{x}.repeat_interleave(2, 1)")
        tiled = f"{x}[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)"
        return draft.let(draft.detail(exact, tiled, f"{x}.repeat(1, 2, 1, 1)", f"{x}[:, :1].expand(-1, 4, -1, -1)"))

    return [draft.pick(_sdpa, _written_out)(draft, query, repeated(key), repeated(value), *sizes)]


def _write_caches(draft, tokens, *caches_and_values):
    positions, start = draft.indices((tokens,), CACHE_LENGTH), draft.constant(2, 3, 0)
    spelling = draft.pick("index_copy", "setitem", "slice")
    for cache, new in caches_and_values:
        where = draft.detail(positions, f"{positions}.flip(0)", f"{positions} - {CACHE_LENGTH}")
        begin = draft.detail(start, 1)
        statement = {
            "index_copy": f"{cache}.{draft.detail('index_copy_', 'index_add_')}(2, {where}, {new})",
            "setitem": f"{cache}[:, :, {where}] {draft.detail('=', '+=')} {new}",
            "slice": f"{cache}[:, :, {begin} : {begin} + {new}.shape[2]] = {new}",
        }
        draft.do(statement[spelling])


def _cache(draft, *shape):
    return draft.operand(shape, role=draft.pick("argument", "buffer"))


def attention_kv_write(draft):
    batch, tokens, kv_heads = draft.size(1, 2), draft.size(ROWS, 1), draft.pick(2, 1)
    query, key, value = (draft.operand((batch, heads, tokens, 8)) for heads in (2, kv_heads, kv_heads))
    keys, values = (_cache(draft, batch, kv_heads, CACHE_LENGTH, 8) for _ in range(2))
    old = draft.let(f"{keys}.clone()")
    _write_caches(draft, tokens, (keys, key), (draft.detail(values, keys), draft.detail(value, key)))
    read = draft.detail(keys, old, values)
    return [draft.let(_sdpa(draft, query, read, values, tokens, CACHE_LENGTH, ", enable_gqa=True"))]


def _latent_attention(draft, query, latents, rotary_keys, tokens):
    """Two heads with qk_nope_head_dim 8, qk_rope_head_dim 4 and v_head_dim 8, over latents of rank 8."""
    expanded = f"F.linear({latents}, {draft.weight(32, 8)}{draft.detail('', ', ' + draft.weight(32))})"
    heads = draft.let(f"{expanded}.unflatten(-1, (2, 16)).transpose(1, 2)")
    k_nope = f"{heads}[..., {draft.detail(':8', '8:', '::2')}]"
    value = draft.let(f"{heads}[..., {draft.detail('8:', ':8', '4:12', '8:12')}]")
    k_pe = f"{rotary_keys}.expand(-1, 2, -1, -1)"
    key = draft.let(f"torch.cat(({draft.detail(f'{k_nope}, {k_pe}', f'{k_pe}, {k_nope}')}), -1)")
    return _sdpa(draft, query, key, value, tokens, CACHE_LENGTH)


def mla_absorb(draft):
    batch, tokens = draft.size(1, 2), draft.size(1, ROWS, 1, 40)
    shapes = (batch, 2, tokens, 12), (batch, CACHE_LENGTH, 8), (batch, 1, CACHE_LENGTH, 4)
    return [_latent_attention(draft, *map(draft.operand, shapes), tokens)]


def mla_prolog(draft):
    batch, tokens = draft.size(1, 2), draft.size(1, 2)
    x, cos, sin = draft.operand((batch, tokens, 8)), draft.operand((tokens, 2)), draft.operand((tokens, 2))

    def normed(rows):
        return f"F.rms_norm({rows}, [8], {draft.detail(draft.weight(8), 'None')}, {draft.constant(1e-3, 0.5)})"

    def rotated(part):
        even, odd, table = f"{part}[..., ::2]", f"{part}[..., 1::2]", draft.detail(cos, sin)
        return f"torch.cat(({even} * {table} - {odd} * {sin}, {odd} * {table} + {even} * {sin}), -1)"

    compressed = draft.let(normed(f"F.linear({x}, {draft.weight(8, 8)})")) if draft.chance(40) else x
    query = draft.let(f"F.linear({compressed}, {draft.weight(24, 8)}).unflatten(-1, (2, 12)).transpose(1, 2)")
    kv = draft.let(f"F.linear({draft.detail(x, f'{x}.flip(-1)')}, {draft.weight(12, 8)})[:, None]")
    q_pe, k_pe = (draft.let(f"{each}[..., {draft.detail('8:', ':4', '6:10')}]") for each in (query, kv))
    latents, rotary_keys = (_cache(draft, batch, 1, CACHE_LENGTH, width) for width in (8, 4))
    latent = draft.let(normed(f"{kv}[..., {draft.detail(':8', '4:')}]"))
    _write_caches(draft, tokens, (latents, latent), (rotary_keys, draft.let(rotated(k_pe))))
    query = draft.let(f"torch.cat(({query}[..., {draft.detail(':8', '4:')}], {rotated(q_pe)}), -1)")
    return [_latent_attention(draft, query, f"{latents}[:, 0]", rotary_keys, tokens)]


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
    scaled = draft.let(_commuted(draft, draft.let(f"{floats} * {by_row}"), "*", by_column))
    bias = draft.pick("", f" {draft.detail('+', '-')} {draft.operand((width,), torch.float32)}")
    return [f"({scaled}{bias}).to({draft.dtype})"]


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
    scaled = draft.let(_commuted(draft, values, "*", table()) + draft.pick("", f" + {table()}"))
    return [f"F.linear({x}, {scaled}.flatten(1), {draft.pick('None', draft.weight(width))})"]


FORMULAS = {
    "linear": (linear, linear, patch_embedding),
    "quick_gelu": (quick_gelu,),
    "rms_norm": (rms_norm, rms_norm),
    "gated_activation": (gated_activation, gated_activation),
    "add_rms_norm": (add_rms_norm, add_rms_norm),
    "rope": (rope, rope, rope),
    "attention": (attention,) * 5,
    "grouped_heads": (grouped_heads,),
    "quantize": (quantize, quantize),
    "int8_linear": (int8_linear, int8_linear),
    "weight_only_linear": (weight_only_linear,),
    "qk_norm_rope": (qk_norm_rope,),
    "attention_kv_write": (attention_kv_write, attention_kv_write),
    "mla_absorb": (mla_absorb,),
    "moe": (moe,),
    "norm_quant": (norm_quant,),
    "activation_quant": (activation_quant,),
    "mla_prolog": (mla_prolog,),
    "joint_linear": (joint_linear,),
    "layer_norm": (layer_norm,),
    "add_layer_norm": (add_layer_norm,),
    "gelu": (gelu,),
    "linear_activation": (linear_activation,),
    "lora": (lora,),
    "elementwise": (chain,) * 4,
}
"""By the name of the rule or pass. A formula is listed as often as it should be drawn."""
