"""Fuse QuickGELU, the activation of the CLIP and Qwen2-VL vision towers."""

import math

from torch.fx import Node

from ascend_compile import ops
from ascend_compile.rewrite.emit import Emit, require
from ascend_compile.rewrite.formulas import exp, sigmoid, silu
from ascend_compile.rewrite.pattern import Scalar, Value
from ascend_compile.rewrite.rule import Stage, rule

x, k, minus_k = Value("x"), Scalar("k"), Scalar("minus_k")


@rule(x * sigmoid(k * x) | silu(k * x) / k | x / (1 + exp(minus_k * x | k * -x)), stage=Stage.RECOGNISE)
def quick_gelu(emit: Emit, x: Node, k: float | None, minus_k: float) -> Node:
    slope = -minus_k if k is None else k
    # The kernels fix the slope. The tolerance admits only a 1.702 that has been through float32.
    require(math.isclose(slope, ops.QUICK_GELU_SLOPE, rel_tol=1e-6), f"slope is {slope}, not {ops.QUICK_GELU_SLOPE}")
    return emit(ops.quick_gelu, *emit.promoted(x))
