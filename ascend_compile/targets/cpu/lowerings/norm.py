"""RMSNorm."""

from torch import Tensor

from ascend_compile import ops
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.operands import dense_rows, native_lowering


@native_lowering(ops.rms_norm)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch("rms_norm", out=out, x=dense_rows(x), weight=dense_rows(weight), eps=eps, weight_offset=weight_offset)
    return out


@native_lowering(ops.add_rms_norm)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    x, residual, weight = map(dense_rows, (x, residual, weight))
    launch(
        "rms_norm", out=out, total=total, x=x, residual=residual, weight=weight, eps=eps, weight_offset=weight_offset
    )
    return out, total
