"""Import the operators that torch_npu users and the layers of vLLM and vllm-ascend call, to fuse like any other."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from ascend_compile import ops
from ascend_compile.passes.fusion.matching import result_of
from ascend_compile.passes.fusion.rope import for_both_of_a_pair
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.nodes import arguments, fake, tensor
from ascend_compile.rewrite.pattern import Argument, Call, Pattern
from ascend_compile.rewrite.rule import Stage, rule
from ascend_compile.rewrite.sizes import is_one

aten = torch.ops.aten


def _first_result(name: str, *args: Any) -> Pattern:
    return Call(operator.getitem, Call(name, *args).named("call"), 0)


def _require_vector(emit: Emit, x: Node, weight: Node) -> None:
    require(emit.sizes.equal(tensor(weight).shape, tensor(x).shape[-1:]), "the norm is over more than one dimension")


x, residual, weight, eps = map(Argument, ("x", "residual", "weight", "eps"))


@rule(
    Call("vllm.unquantized_gemm.default", x, weight, Argument("bias")),
    name="linear",
    counted=False,
    stage=Stage.RECOGNISE,
)
def gemm(emit: Emit, x: Node, weight: Node, bias: Node | None) -> Node:
    require(tensor(weight).dim() == 2, "the weight is not a matrix")
    require(bias is None or emit.sizes.equal(tensor(bias).shape, tensor(weight).shape[:1]), "the bias broadcasts")
    return emit(ops.linear, x, weight, bias)


@rule(Call("npu.npu_fast_gelu.default", x), name="quick_gelu", stage=Stage.RECOGNISE)
def fast_gelu(emit: Emit, x: Node) -> Node:
    return emit(ops.quick_gelu, x)


@rule(Call("npu.npu_swiglu.default", x, -1), name="gated_activation", stage=Stage.RECOGNISE)
def swiglu(emit: Emit, x: Node) -> Node:
    return emit(ops.gated_activation, x, None, "silu")


@rule(
    _first_result("npu.npu_rms_norm.default", x, weight, eps)
    | _first_result("npu.npu_gemma_rms_norm.default", x, weight, eps)
    | _first_result("_C_ascend.npu_gemma_rms_norm.default", x, weight, eps),
    name="rms_norm",
    stage=Stage.RECOGNISE,
)
def rms_norm(emit: Emit, call: Node, x: Node, weight: Node, eps: float) -> Node:
    _require_vector(emit, x, weight)
    return emit(ops.rms_norm, x, weight, eps, float("gemma" in str(call.target)))


@rule(
    _first_result("npu.npu_add_rms_norm.default", x, residual, weight, eps)
    | _first_result("_C_ascend.npu_add_rms_norm_bias.default", x, residual, weight, None, eps),
    name="add_rms_norm",
    stage=Stage.RECOGNISE,
)
def add_rms_norm(emit: Emit, call: Node, x: Node, residual: Node, weight: Node, eps: float) -> Node:
    _require_vector(emit, x, weight)
    normed, total = emit.unpack(emit(ops.add_rms_norm, x, residual, weight, eps, 0.0))
    if old_total := result_of(call, 2):
        emit.replace(old_total, total)
    return normed


@rule(_first_result("vllm.npu_rotary_embedding.default"), name="rope", stage=Stage.RECOGNISE)
def rotary_embedding(emit: Emit, call: Node) -> Node:
    positions, query, key, angles, head_size, rotary_dim, is_neox_style, *others = arguments(call)
    require(not any(others) and tensor(positions).dim() == 1, "it has offsets, several position axes or another dtype")
    looked_up = emit.reshape(
        emit(aten.index_select.default, angles, 0, positions), (fake(positions).shape[0], 1, rotary_dim)
    )
    cos, sin = (
        for_both_of_a_pair(
            emit,
            emit(aten.slice.Tensor, looked_up, 2, start, start + rotary_dim // 2, 1),
            interleaved=not is_neox_style,
        )
        for start in (0, rotary_dim // 2)
    )

    def rotated(heads: Node) -> Node:
        shape = tensor(heads).shape
        by_head = emit.reshape(heads, (shape[0], shape[1:].numel() // head_size, head_size))
        return emit.reshape(emit(ops.rope, by_head, cos, sin, ops.NEOX if is_neox_style else ops.INTERLEAVED), shape)

    if old_key := result_of(call, 1):
        emit.replace(old_key, rotated(key))
    return rotated(query)


@rule(
    _first_result("npu.npu_dynamic_quant.default", x, None, None, Argument("kind"), "pertoken"),
    name="quantize",
    stage=Stage.RECOGNISE,
)
def dynamic_quant(emit: Emit, call: Node, x: Node) -> Node:
    require(emit.dtype == torch.int8, "the result is not int8")
    quantized, scales = emit.unpack(emit(ops.quantize, x, *ops.PER_TOKEN))
    if old_scales := result_of(call, 1):
        emit.replace(old_scales, emit.reshape(scales, tensor(old_scales).shape))
    return quantized


@rule(
    Call("vllm.quantize.default", x, Argument("scale"), ..., Argument("zero_point")),
    name="quantize",
    stage=Stage.RECOGNISE,
)
def static_quant(emit: Emit, x: Node, scale: Node, zero_point: Node) -> Node:
    """vllm-ascend also passes the scale's reciprocal, which has been rounded to the model's dtype."""
    shapes = [tensor(each).shape for each in (scale, zero_point)]
    require(all(emit.sizes.equal(each, tensor(x).shape[-1:]) for each in shapes), "the scales are not by channel")
    return emit.unpack(emit(ops.quantize, x, scale, -128, 0.0, zero_point))[0]


@rule(Call("vllm.torch_sdpa_wrapper.default").named("call"), name="attention", counted=False, stage=Stage.RECOGNISE)
def tower_attention(emit: Emit, call: Node) -> Node:
    """vLLM's vision towers attend within each image, whose bounds its own op reads on the host."""
    *heads, scale, starts, _ = arguments(call)
    query, key, value = heads
    scale = 1 / math.sqrt(int(tensor(query).shape[-1])) if scale is None else scale
    if starts is None:
        attended = emit(ops.attention, *(emit.permute(each, (0, 2, 1, 3)) for each in heads), None, scale, False)
        return emit.permute(attended, (0, 2, 1, 3))
    require(is_one(tensor(query).shape[0]), "the images are not side by side")
    # Without a block table, a length only tells a request from padding.
    ends = emit(aten.slice.Tensor, starts, 0, 1, tensor(starts).shape[0], 1)
    query = emit(aten.select.int, query, 0, 0)
    attended = emit(
        ops.paged_attention,
        query,
        key,
        value,
        block_table=None,
        lengths=ends,
        query_starts=starts,
        sinks=None,
        scale=scale,
        causal=False,
        window=0,
        softcap=0.0,
    )
    return emit.reshape(attended, tensor(emit.root).shape)
