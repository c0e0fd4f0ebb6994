"""int8 quantisation of activations, its fusions, and the matmul with int8 weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.activation import gated_activation, gated_result
from ascend_compile.ops.definition import op, run_reference
from ascend_compile.ops.norm import add_rms_norm, rms_norm
from ascend_compile.ops.operands import FLOAT_OR_INT8

PER_TOKEN = (None, -128, 0.0)
"""The last arguments of `quantize` and its fusions, for plain dynamic quantisation."""
_STATIC_SAMPLE = 0.03


def _schemes() -> list[tuple[Any, ...]]:
    return [PER_TOKEN, (torch.tensor([_STATIC_SAMPLE]), -128, 0.0)]


def _by_channel(width: int, dtype: torch.dtype) -> tuple[Any, ...]:
    """A scheme as vllm-ascend keeps it: scales and zero points for each channel, in the model's dtype."""
    scales, zero_points = (1 + torch.rand(width)) * _STATIC_SAMPLE, torch.randint(-9, 9, (width,))
    return scales.to(dtype), -128, 0.0, zero_points.to(dtype)


def quantize_result(x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    scales = (*x.shape[:-1], 1) if scale is None else (0,)
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(scales, dtype=torch.float32)


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for scheme in (*_schemes(), (None, -127, 0.02), (torch.tensor([0.01]), -127, 0.0), _by_channel(70, dtype)):
        yield torch.randn(2, 3, 70, dtype=dtype), *scheme


@op(fake=quantize_result, samples=_samples, x="... D")
def quantize(
    x: Tensor, scale: Tensor | None, quant_min: int, min_scale: float, zero_point: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """round(x / scale + zero_point) between `quant_min` and 127. Both have one value, or one for each channel.

    Without a scale, each row gets the one that takes its largest magnitude to 127, and those are the second result.
    """
    found = quantize_result(x, scale)[1]
    if scale is None:
        scale = found.copy_((x.float().abs().amax(-1, keepdim=True) / 127).clamp(min=min_scale))
    steps = x.float() / scale if zero_point is None else x.float() / scale + zero_point
    return steps.round().clamp(quant_min, 127).nan_to_num().to(torch.int8).contiguous(), found


def _norm_then_quantize(
    run: Callable[..., Any],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    bias: Tensor | None,
    **scheme: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    if residual is None:
        normed, total = run(rms_norm, x, weight, eps, weight_offset), x.new_empty(0)
    else:
        normed, total = run(add_rms_norm, x, residual, weight, eps, weight_offset)
    quantized, scales = run(quantize, normed if bias is None else (normed + bias).to(x.dtype), **scheme)
    return quantized, scales, total


def norm_quant_result(x: Tensor, residual: Tensor | None, scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return *quantize_result(x, scale), x.new_empty(0 if residual is None else x.shape)


def _norm_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    x, residual, weight = (
        torch.randn(5, 128, dtype=dtype),
        torch.randn(5, 128, dtype=dtype),
        torch.randn(128, dtype=dtype),
    )
    for scheme in _schemes():
        yield x, residual, weight, 1e-6, 0.0, *scheme
        yield x, None, weight, 1e-2, 1.0, *scheme
    for summand in (residual, None):
        yield x, summand, weight, 1e-6, 0.0, *_by_channel(128, dtype), torch.randn(128, dtype=dtype)


@op(fake=norm_quant_result, samples=_norm_samples, decomposition=_norm_then_quantize, x="... D")
def norm_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    scale: Tensor | None,
    quant_min: int,
    min_scale: float,
    zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`quantize` of `rms_norm`, or of `add_rms_norm`, whose sum is then the third result. The norm may have a bias."""
    return _norm_then_quantize(run_reference, **locals())


def _activate_then_quantize(
    run: Callable[..., Any], x: Tensor, up: Tensor | None, activation: str, **scheme: Any
) -> Any:
    return run(quantize, run(gated_activation, x, up, activation), **scheme)


def _activation_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for scheme in _schemes():
        yield torch.randn(5, 256, dtype=dtype), None, "silu", *scheme
        yield torch.randn(2, 3, 40, dtype=dtype), torch.randn(2, 3, 40, dtype=dtype), "gelu_tanh", *scheme
    yield torch.randn(3, 256, dtype=dtype), None, "silu", *_by_channel(128, dtype)


@op(
    fake=lambda x, up, scale: quantize_result(gated_result(x, up), scale),
    samples=_activation_samples,
    decomposition=_activate_then_quantize,
    x="... D",
)
def activation_quant(
    x: Tensor,
    up: Tensor | None,
    activation: str,
    scale: Tensor | None,
    quant_min: int,
    min_scale: float,
    zero_point: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize` of `gated_activation`."""
    return quantize.reference(gated_activation.reference(x, up, activation), scale, quant_min, min_scale, zero_point)


def random_int8(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _linear_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    yield random_int8(2, 5, 70), torch.rand(2, 5, 1) / 99, random_int8(53, 70), torch.rand(53) / 99, None, dtype
    bias = torch.randn(32, dtype=dtype)
    yield random_int8(3, 128), torch.tensor([0.01]), random_int8(32, 128), torch.tensor([0.002]), bias, dtype


@op(
    fake=lambda x, weight, dtype: x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype),
    samples=_linear_samples,
    dtypes={"x": FLOAT_OR_INT8, "weight": FLOAT_OR_INT8},
    x="... K",
    weight="N K",
)
def int8_linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """x @ weight.T * x_scales * weight_scales + bias. Either has one scale, or one for each of its rows."""
    result = (x.double() @ weight.double().T).float() * x_scales * weight_scales
    return (result if bias is None else result + bias).to(dtype).contiguous()
