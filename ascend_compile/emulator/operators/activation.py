"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.emulator.operators.registry import require, stand_in


@stand_in()
def npu_fast_gelu(x: Tensor) -> Tensor:
    require(x.dim() <= 8, "at most 8 dimensions")
    return (x.float() / (1 + torch.exp(-1.702 * x.float()))).to(x.dtype)


@stand_in()
def npu_gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x.float(), approximate=approximate).to(x.dtype)


@stand_in()
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    require(x.shape[dim] % 2 == 0, "an even number of channels")
    gate, up = x.float().chunk(2, dim)
    return (gate * torch.sigmoid(gate) * up).to(x.dtype)


@stand_in()
def npu_gelu_mul(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(2 <= x.dim() <= 8 and x.shape[-1] <= 1024, "2 to 8 dimensions and at most 1024 channels")
    gate, up = x.float().chunk(2, -1)
    return (F.gelu(gate, approximate=approximate) * up).to(x.dtype)
