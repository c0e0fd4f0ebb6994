"""The formulas of each rule. A formula is a function that writes one spelling into a draft, and gives its results."""

from tests.programs.attention_formulas import attention, attention_kv_write, grouped_heads, mla_absorb, mla_prolog
from tests.programs.layer_formulas import (
    add_layer_norm,
    add_rms_norm,
    chain,
    gated_activation,
    gelu,
    joint_linear,
    layer_norm,
    linear,
    linear_activation,
    lora,
    moe,
    patch_embedding,
    qk_norm_rope,
    quick_gelu,
    rms_norm,
    rope,
)
from tests.programs.quantized_formulas import activation_quant, int8_linear, norm_quant, quantize, weight_only_linear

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
