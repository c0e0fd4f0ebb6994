"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.emulator.operators.registry import require, require_contiguous, require_floats, stand_in


@stand_in()
def npu_fast_gelu(x: Tensor) -> Tensor:
    require_floats(x, 0)
    return (x.float() / (1 + torch.exp(-1.702 * x.float()))).to(x.dtype)


@stand_in()
def npu_gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x.float(), approximate=approximate).to(x.dtype)


@stand_in()
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    require_floats(x)
    require(x.shape[dim] % 2 == 0, "an even number of channels")
    gate, up = x.float().chunk(2, dim)
    return (gate * torch.sigmoid(gate) * up).to(x.dtype)


@stand_in()
def npu_gelu_mul(x: Tensor, *, approximate: str = "none") -> Tensor:
    require_floats(x, 2)
    require(x.shape[-1] % 2 == 0 and x.shape[-1] <= 1024, "an even number of channels, up to 1024")
    require(x.shape[:-1].numel() <= 200_000, "at most 200,000 rows")
    gate, up = x.float().chunk(2, -1)
    return (F.gelu(gate, approximate=approximate) * up).to(x.dtype)


def clipped_swiglu(gate: Tensor, up: Tensor, limit: float, slope: float = 1.0, bias: float = 0.0) -> Tensor:
    """A limit of 0 is none."""
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(slope * gate) * (up + bias)


@stand_in()
def npu_clipped_swiglu(
    x: Tensor, *, alpha: float = 1.702, limit: float = 7.0, bias: float = 1.0, interleaved: bool = True
) -> Tensor:
    require_floats(x, 2)
    require_contiguous(x=x)
    require(x.shape[-1] % 2 == 0 and limit > 0, "an even number of channels, and a positive limit")
    gate, up = x.float().unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.float().chunk(2, -1)
    return clipped_swiglu(gate, up, limit, alpha, bias).to(x.dtype)
