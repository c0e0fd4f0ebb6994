"""Formulas of attention, its cache writes, and MLA."""

import torch

from tests.programs.inputs import ROWS
from tests.programs.layer_formulas import commuted

CACHE_LENGTH = 12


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
        *[lambda: commuted(draft, scores, "+", _mask(draft, tokens, length, "bias", "additive", "bool", "integer"))]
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
