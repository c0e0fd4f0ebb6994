"""Just past each limit of a vendor's operator its stand-in raises, and the compiled program takes another route."""

from functools import partial

import pytest
import torch

from ascend_compile import emulator, ops
from ascend_compile.diagnostics.verify_ops import relative_error
from ascend_compile.emulator.errors import CardError
from ascend_compile.ops.paged import sample_step
from ascend_compile.ops.quantized import random_int8
from ascend_compile.ops.weight_only import LOW_FIRST
from ascend_compile.targets.lowering import lowerings_of
from ascend_compile.targets.npu import vendor
from tests.npu.support import Compiled, on_card, target


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "fits"),
    [
        (torch.bfloat16, 64, 8, True),
        (torch.bfloat16, 76, 1, False),
        (torch.bfloat16, 96, 8, False),
        (torch.bfloat16, 40, 40, False),
        (torch.float16, 144, 8, True),
        (torch.float16, 144, 9, False),
    ],
)
def test_a_query_and_a_key_are_rotated_together_only_if_their_heads_fit(dtype, heads, kv_heads, fits):
    def rotate(query, key, cos, sin):
        return [ops.rope.functional(each.flip(0), cos, sin, ops.NEOX) for each in (query, key)]

    args = [torch.randn(3, count, 128, dtype=dtype) for count in (heads, kv_heads, 1, 1)]
    compiled = Compiled(rotate)
    torch.testing.assert_close(compiled(*on_card(args)), rotate(*args), check_device=False)
    assert ("npu_apply_rotary_pos_emb" in compiled.module.code) == fits
    if not fits:
        with pytest.raises(CardError, match="must fit in UB"):
            vendor.npu_apply_rotary_pos_emb(*(each[None] for each in on_card(args)))


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype)


def rope(heads=2, size=8, style=ops.NEOX):
    # YaRN's cosines exceed 1.
    return ops.rope, random(2, heads, size), *(1.4 * random(2, 2, 1, size).cos()), style


def attention(batch=1, heads=1, kv_heads=1, tokens=2, keys=2, size=16, value_size=None):
    query, key = random(batch, heads, tokens, size), random(batch, kv_heads, keys, size)
    return ops.attention, query, key, random(batch, kv_heads, keys, value_size or size), None, 0.1, False


def paged_attention(heads, kv_heads):
    query, _, _, keys, values, _, *pages = sample_step(torch.float16, [(1, 5)], heads=(heads, kv_heads), head_size=128)
    return ops.paged_attention, query, keys, values, *pages, None, 0.1, True, 0, 0.0


def mla(heads=1, kv_heads=1, block_size=16, latent_size=512):
    queries = [random(1, heads, size) for size in (latent_size, 64)]
    caches = [random(1, block_size, kv_heads, size) for size in (latent_size, 64)]
    pages = [torch.tensor(each, dtype=torch.int32) for each in ([[0]], [5], [0, 1])]
    return ops.paged_latent_attention, *queries, *caches, *pages, 0.05, True, 0


def mla_prolog(width=1024, heads=1, size=128, block_size=16, dtype=torch.bfloat16):
    shapes = (1536, width), (1536,), (heads * (size + 64), 1536), (heads, size, 512), (576, width), (512,)
    weights = [random(*shape, dtype=dtype) / 30 for shape in shapes]
    x, *angles = (random(1, each, dtype=dtype) for each in (width, 64, 64))
    caches = [random(1, block_size, 1, each, dtype=dtype) for each in (512, 64)]
    return ops.mla_prolog, x, *weights, *angles, *caches, torch.tensor([3]), 1e-6, 1e-6, ops.INTERLEAVED_TO_NEOX, True


def experts(count=2, choices=1, width=16, inner=16, int8=False):
    weights = [
        random_int8(*shape) if int8 else random(*shape) for shape in ((count, 2 * inner, width), (count, width, inner))
    ]
    scales = [random(*each.shape[:2]).abs() / 100 if int8 else None for each in weights]
    routing = torch.arange(choices)[None] % count, random(1, choices)
    return ops.moe, random(1, width), *weights, *routing, "silu", None, None, *scales


def experts_by_indexing(x, gate_up, down, ids, weights, *_):
    """The reference reads the ids on the host, which cannot be compiled."""
    gate, up = (gate_up[ids].float() @ x.float()[:, None, :, None]).chunk(2, dim=2)
    return ((down[ids].float() @ (gate * gate.sigmoid() * up))[..., 0] * weights[..., None]).sum(1).to(x.dtype)


def distinct(count):
    return torch.randperm(count)[None] / count


def grouped_topk(count=64, groups=2, bias=torch.float32):
    return ops.grouped_topk, distinct(count), torch.zeros(count, dtype=bias), 2, groups, groups, 1.0, 1e-20


def gelu(rows=1, width=32):
    return ops.gated_activation, random(rows, width), None, "gelu"


def add_norm(op, shape=(2, 32), residual=torch.bfloat16, dtype=torch.bfloat16):
    x, weight = random(*shape, dtype=dtype), random(shape[-1], dtype=dtype)
    rest = {
        ops.add_rms_norm: (1e-6, 0.0),
        ops.add_layer_norm: (weight, 1e-5),
        ops.norm_quant: (1e-6, 0.0, None, -128, 0.0),
    }
    return op, x, random(*shape, dtype=residual), weight, *rest[op]


def static_norm(dtype=torch.bfloat16, scale=torch.bfloat16):
    x, residual, weight = (random(*shape, dtype=dtype) for shape in ((2, 32), (2, 32), (32,)))
    return ops.norm_quant, x, residual, weight, 1e-6, 0.0, torch.full((32,), 0.05, dtype=scale), -128, 0.0


def int8_linear(inputs=8, outputs=8, transposed=False):
    weight = random_int8(inputs, outputs).T if transposed else random_int8(outputs, inputs)
    return ops.int8_linear, random_int8(2, inputs), torch.rand(2, 1), weight, torch.rand(outputs), None, torch.bfloat16


def int4_linear(inputs=64, outputs=2, groups=1):
    words, scales = random_int8(outputs, inputs // 2).view(torch.int32), random(outputs, groups)
    return ops.weight_only_linear, random(2, inputs), words, scales, None, None, None, LOW_FIRST, True, 0.0, 1


def head_linear(inputs=16, outputs=16):
    return ops.head_linear, random(2, 1, inputs), random(1, inputs, outputs)


def dense_write(batch):
    return ops.dense_write, *random(2, batch, 2, 1, 8), *random(2, batch, 2, 4, 8), torch.tensor([1])


FLOAT32 = {"dtype": torch.float32, "residual": torch.float32}
# A route, a maker of calls, and what makes a call at the limit and just past it.
LIMITS = [
    ("fast_gelu", lambda rank: (ops.quick_gelu, random(*[1] * (rank - 1), 8)), {"rank": 8}, {"rank": 9}),
    ("gelu_mul", gelu, {"width": 1024}, {"width": 1056}),
    ("gelu_mul", gelu, {"rows": 200_000}, {"rows": 200_001}),
    ("add_rms_norm", partial(add_norm, ops.add_rms_norm), {"shape": [1] * 7 + [32]}, {"shape": [1] * 8 + [32]}),
    ("add_rms_norm", partial(add_norm, ops.add_rms_norm), {}, {"residual": torch.float32}),
    ("add_layer_norm", partial(add_norm, ops.add_layer_norm), {"shape": [1] * 7 + [32]}, {"shape": [1] * 8 + [32]}),
    ("add_layer_norm", partial(add_norm, ops.add_layer_norm), {}, {"residual": torch.float16}),
    ("add_rms_norm_dynamic_quant", partial(add_norm, ops.norm_quant), {}, FLOAT32),
    ("add_rms_norm_quant", static_norm, {}, {"scale": torch.float32}),
    ("rotary_mul", rope, {"heads": 999}, {"heads": 1000}),
    ("rotary_mul", partial(rope, style=ops.INTERLEAVED), {"heads": 999}, {"heads": 1000}),
    ("rotary_mul", rope, {"size": 894}, {"size": 896}),
    ("fused_infer_attention", attention, {"heads": 64}, {"heads": 65}),
    ("fused_infer_attention", attention, {"heads": 256, "kv_heads": 4}, {"heads": 260, "kv_heads": 5}),
    ("fused_infer_attention", attention, {"size": 512}, {"size": 528}),
    ("fused_infer_attention", attention, {}, {"size": 24}),
    ("fused_infer_attention", attention, {}, {"value_size": 32}),
    ("fused_infer_attention", partial(attention, tokens=1), {"keys": 262_144}, {"keys": 262_145}),
    ("fused_infer_attention", attention, {}, {"batch": 65_537}),
    ("host_length_attention", paged_attention, {"heads": 64, "kv_heads": 1}, {"heads": 65, "kv_heads": 1}),
    ("tensor_length_attention", paged_attention, {"heads": 64, "kv_heads": 1}, {"heads": 65, "kv_heads": 1}),
    ("tensor_length_latent_attention", mla, {"heads": 128}, {"heads": 96}),
    ("sparse_attention_to_every_block", mla, {"heads": 128}, {"heads": 96}),
    ("sparse_attention_to_every_block", partial(mla, heads=2), {}, {"kv_heads": 2}),
    ("sparse_attention_to_every_block", mla, {"block_size": 1024}, {"block_size": 1040}),
    ("sparse_attention_to_every_block", mla, {}, {"latent_size": 256}),
    ("mla_prolog_v3", mla_prolog, {"block_size": 1024}, {"block_size": 1040}),
    ("mla_prolog_v3", mla_prolog, {"size": 192}, {"size": 64}),
    ("mla_prolog_v3", mla_prolog, {}, {"width": 1040}),
    ("mla_prolog_v3", mla_prolog, {}, {"heads": 3}),
    ("kv_rmsnorm_rope_cache", partial(mla_prolog, 16), {"dtype": torch.float16}, {"dtype": torch.float32}),
    ("gating_top_k_softmax", lambda k: (ops.topk_softmax, distinct(1100), k, True), {"k": 1024}, {"k": 1025}),
    ("gating_top_k", grouped_topk, {"count": 2048}, {"count": 2050}),
    ("gating_top_k", grouped_topk, {"count": 256, "groups": 64}, {"count": 260, "groups": 65}),
    ("gating_top_k", grouped_topk, {}, {"bias": torch.bfloat16}),
    ("grouped_matmul", experts, {"count": 1024}, {"count": 1025}),
    ("grouped_matmul", experts, {"choices": 512}, {"choices": 513}),
    ("grouped_matmul", partial(experts, inner=2), {"width": 65_535}, {"width": 65_536}),
    ("quant_matmul", int8_linear, {"inputs": 65_535}, {"inputs": 65_536}),
    ("quant_matmul", int8_linear, {"outputs": 65_536}, {"outputs": 65_536, "transposed": True}),
    ("weight_quant_batchmatmul", int4_linear, {"inputs": 65_528}, {"inputs": 65_536}),
    ("weight_quant_batchmatmul", int4_linear, {"outputs": 65_535}, {"outputs": 65_536}),
    ("weight_quant_batchmatmul", int4_linear, {"groups": 2}, {"groups": 4}),
    ("weight_quant_batchmatmul", partial(int4_linear, 8), {}, {"outputs": 1}),
    ("transpose_batchmatmul", head_linear, {"outputs": 65_520}, {"outputs": 65_536}),
    ("transpose_batchmatmul", head_linear, {}, {"inputs": 24}),
    ("scatter_update", dense_write, {"batch": 1}, {"batch": 0}),
    (
        "swiglu_quant",
        lambda dtype: (ops.activation_quant, random(2, 128, dtype=dtype), None, "silu", None, -128, 0.0),
        {"dtype": torch.float16},
        {"dtype": torch.float32},
    ),
]


def assert_is_right(op, run, args):
    assert relative_error(op, run, on_card(args))[1] <= ops.Call(op, args).tolerance


@pytest.mark.parametrize(("name", "make", "within", "past"), LIMITS, ids=[f"{each[0]}-{each[3]}" for each in LIMITS])
def test_a_route_serves_up_to_its_operator_s_limit_and_no_further(name, make, within, past):
    op, *args = make(**within)
    route = min((each for each in lowerings_of(op, "npu") if each.name == name), key=lambda each: each.modes[0])
    npu = target("A2", route.modes[0])
    assert route in npu.serving(ops.Call(op, args))
    assert_is_right(op, route.run, args)

    call = ops.Call(op, make(**past)[1:])
    with pytest.raises(CardError):
        route.run(*on_card(call.args))
    assert route not in npu.serving(call)
    # Where no route is left, a rule leaves the model's own formula, for which the op's reference stands.
    other, formula = next(npu.serving(call), None), experts_by_indexing if op is ops.moe else op.reference
    assert_is_right(op, other.run if other else Compiled(formula), call.args)


@pytest.mark.parametrize(
    ("chip", "sizes", "fuses"),
    [("A2", {"inner": 5120}, True), ("A2", {"inner": 5136}, False), ("A2", {"inner": 24}, False), ("A5", {}, False)],
)
def test_int8_experts_fuse_their_swiglu_only_within_the_operator_s_limits(chip, sizes, fuses):
    op, *args = experts(int8=True, **sizes)
    with emulator.recording() as events:
        assert_is_right(op, target(chip).choose(ops.Call(op, args)).run, args)
    assert any("swiglu_quant_v2" in each.name for each in events) == fuses
