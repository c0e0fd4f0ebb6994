"""What each op means, whatever the target."""

from ascend_compile.ops.activation import (
    ACTIVATIONS,
    CLAMPED_SWIGLU,
    GATES,
    QUICK_GELU_SLOPE,
    gated_activation,
    quick_gelu,
)
from ascend_compile.ops.dense_attention import attention, attention_kv_write, dense_write
from ascend_compile.ops.collectives import linear_all_reduce
from ascend_compile.ops.definition import OPS, Call, Op, results_of
from ascend_compile.ops.experts import PLAIN_EXPERTS, adapter_linear, moe
from ascend_compile.ops.mla import absorbing_pays, latent_attention, mla_prolog, paged_latent_attention
from ascend_compile.ops.matmul import head_linear, joint_linear, linear
from ascend_compile.ops.norm import add_rms_norm, rms_norm
from ascend_compile.ops.paged import kv_write, paged_attention, paged_attention_kv_write
from ascend_compile.ops.quantized import PER_TOKEN, activation_quant, int8_linear, norm_quant, quantize
from ascend_compile.ops.rotary import HALVES, NEIGHBOURS, NEIGHBOURS_TO_HALVES, norm_rope, rope

__all__ = [
    "ACTIVATIONS",
    "CLAMPED_SWIGLU",
    "GATES",
    "HALVES",
    "NEIGHBOURS",
    "NEIGHBOURS_TO_HALVES",
    "OPS",
    "PER_TOKEN",
    "PLAIN_EXPERTS",
    "QUICK_GELU_SLOPE",
    "Call",
    "Op",
    "absorbing_pays",
    "activation_quant",
    "adapter_linear",
    "add_rms_norm",
    "attention",
    "attention_kv_write",
    "dense_write",
    "gated_activation",
    "head_linear",
    "int8_linear",
    "joint_linear",
    "kv_write",
    "latent_attention",
    "linear",
    "linear_all_reduce",
    "mla_prolog",
    "moe",
    "norm_quant",
    "norm_rope",
    "paged_attention",
    "paged_attention_kv_write",
    "paged_latent_attention",
    "quantize",
    "quick_gelu",
    "results_of",
    "rms_norm",
    "rope",
]
