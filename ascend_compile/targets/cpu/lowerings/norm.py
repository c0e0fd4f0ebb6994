"""RMSNorm and LayerNorm."""

from torch import Tensor

from ascend_compile import ops
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.operands import dense_rows, for_first_result_of, native_lowering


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


@for_first_result_of(add_rms_norm)
def rms_norm_of_sum(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> list[Tensor]:
    out, (x, residual, weight) = x.new_empty(x.shape), map(dense_rows, (x, residual, weight))
    launch("rms_norm", out=out, x=x, residual=residual, weight=weight, eps=eps, weight_offset=weight_offset)
    return [out]


@native_lowering(ops.layer_norm)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **residual: Tensor) -> Tensor:
    out, affine = x.new_empty(x.shape), {"weight": dense_rows(weight), "bias": dense_rows(bias)}
    launch("rms_norm", out=out, x=dense_rows(x), centred=True, eps=eps, weight_offset=0, **affine, **residual)
    return out


@native_lowering(ops.add_layer_norm)
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return layer_norm(x, weight, bias, eps, residual=dense_rows(residual), total=total), total


@for_first_result_of(add_layer_norm)
def layer_norm_of_sum(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    return [layer_norm(x, weight, bias, eps, residual=dense_rows(residual))]
