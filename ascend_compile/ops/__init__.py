"""What each op means, whatever the target."""

from ascend_compile.ops.activation import ACTIVATIONS, QUICK_GELU_SLOPE, gated_activation, quick_gelu
from ascend_compile.ops.attention import attention, attention_kv_write
from ascend_compile.ops.definition import OPS, Call, Op, results_of
from ascend_compile.ops.experts import moe
from ascend_compile.ops.matmul import linear
from ascend_compile.ops.norm import add_rms_norm, rms_norm
from ascend_compile.ops.paged import kv_write, paged_attention, paged_attention_kv_write
from ascend_compile.ops.rotary import norm_rope, rope

__all__ = [
    "ACTIVATIONS",
    "OPS",
    "QUICK_GELU_SLOPE",
    "Call",
    "Op",
    "add_rms_norm",
    "attention",
    "attention_kv_write",
    "gated_activation",
    "kv_write",
    "linear",
    "moe",
    "norm_rope",
    "paged_attention",
    "paged_attention_kv_write",
    "quick_gelu",
    "results_of",
    "rms_norm",
    "rope",
]
