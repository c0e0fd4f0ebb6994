"""RMSNorm and LayerNorm."""

import torch
from torch import Tensor

from ascend_compile.emulator.operators.registry import FLOAT16S, require, require_floats, stand_in


def normalised(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result in float32, and the reciprocal of each row's root mean square."""
    require(gamma.shape == x.shape[-1:], "a gamma as long as the last dimension")
    reciprocal = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return x.float() * reciprocal * gamma, reciprocal


@stand_in()
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    require_floats(x, 2)
    require(gamma.dtype in (x.dtype, torch.float32), "a gamma of the input's dtype or float32")
    result, reciprocal = normalised(x, gamma, epsilon)
    return result.to(x.dtype), reciprocal


@stand_in("npu::npu_gemma_rms_norm", "_C_ascend::npu_gemma_rms_norm")
def gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    require_floats(x)
    require(gamma.dtype == x.dtype, "a gamma of the input's dtype")
    result, reciprocal = normalised(x, 1 + gamma.float(), epsilon)
    return result.to(x.dtype), reciprocal


@stand_in("_C_ascend::npu_add_rms_norm_bias")
def add_rms_norm_bias(
    x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    require_floats(x)
    require(x.dtype == residual.dtype == gamma.dtype, "operands of one dtype")
    require(x.shape == residual.shape and x.numel(), "two summands of one shape that are not empty")
    result, reciprocal = normalised(x.float() + residual, gamma, epsilon)
    return (result if beta is None else result + beta).to(x.dtype), reciprocal, x + residual


@stand_in()
def npu_add_rms_norm(x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    return add_rms_norm_bias(x, residual, gamma, None, epsilon)


@stand_in()
def npu_add_rms_norm_cast(x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    require(x.dtype in FLOAT16S, "float16 or bfloat16")
    results = add_rms_norm_bias(x, residual, gamma, None, epsilon)
    return results[0].float(), *results


@stand_in()
def npu_add_layer_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, epsilon: float = 1e-5, additional_output: bool = False
) -> tuple[Tensor, ...]:
    """Without `additional_output`, the sum is left unwritten."""
    require_floats(x)
    require(x.dtype == residual.dtype == gamma.dtype == beta.dtype, "operands of one dtype")
    require(beta.shape == gamma.shape, "a beta in the shape of gamma")
    require(x.shape == residual.shape and x.numel(), "two summands of one shape that are not empty")
    total = x.float() + residual
    mean = total.mean(-1, keepdim=True)
    result, reciprocal = normalised(total - mean, gamma, epsilon)
    return (
        (result + beta).to(x.dtype),
        mean,
        reciprocal,
        (total if additional_output else total * torch.nan).to(x.dtype),
    )
