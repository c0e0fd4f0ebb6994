"""RoPE, alone and after a norm of each head."""

from typing import Any

from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.rotary import rope_result
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.operands import dense_rows, native_lowering


def _apply_rope(x: Tensor, cos: Tensor, sin: Tensor, rope_style: int, **norm: Any) -> Tensor:
    out = rope_result(x)
    cos, sin = (dense_rows(each).expand(*x.shape[:-1], cos.shape[-1]) for each in (cos, sin))
    launch("rope", out=out, x=dense_rows(x), cos=cos, sin=sin, rope_style=rope_style, **norm)
    return out


@native_lowering(ops.rope)
def rope(x: Tensor, cos: Tensor, sin: Tensor, rope_style: int) -> Tensor:
    return _apply_rope(x, cos, sin, rope_style)


@native_lowering(ops.norm_rope)
def norm_rope(
    x: Tensor, cos: Tensor, sin: Tensor, rope_style: int, weight: Tensor | None, eps: float, weight_offset: float
) -> Tensor:
    return _apply_rope(
        x, cos, sin, rope_style, normed=True, weight=dense_rows(weight), eps=eps, weight_offset=weight_offset
    )
