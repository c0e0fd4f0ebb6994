"""vllm-ascend's LoRA kernels, as its csrc/kernels has them. A token whose adapter is negative is left as it is."""

import torch
from torch import Tensor

from ascend_compile.emulator.operators.registry import FLOAT16S, require, require_contiguous, stand_in


def _through_adapters(x: Tensor, weights: Tensor, adapters: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that have an adapter, and their products with it."""
    require_contiguous(x=x, weight=weights)
    require(weights.dtype in FLOAT16S and adapters.dtype == torch.int64, "16-bit weights and int64 indices")
    (tokens,) = torch.where(adapters[: len(x)] >= 0)
    chosen = weights.flatten(1, -2)[adapters[tokens]]
    return tokens, torch.einsum("ti,toi->to", x[tokens].float(), chosen.float())


@stand_in("_C_ascend::bgmv_shrink")
def shrink(x: Tensor, weights: Tensor, adapters: Tensor, out: Tensor, scale: float) -> None:
    require(out.dtype == torch.float32, "a float32 result")
    tokens, products = _through_adapters(x, weights, adapters)
    out[tokens] = products * scale


@stand_in("_C_ascend::bgmv_expand")
def expand(x: Tensor, weights: Tensor, adapters: Tensor, out: Tensor, start: int, width: int) -> None:
    require(x.dtype == torch.float32 and x.shape[1] <= width, "a float32 input that is no wider than the result")
    tokens, products = _through_adapters(x, weights, adapters)
    part = out[:, start : start + width]
    part[tokens] = (part[tokens] + products).to(out.dtype)


@stand_in("_C_ascend::sgmv_shrink")
def shrink_runs(x: Tensor, weights: Tensor, adapters: Tensor, lengths: Tensor, out: Tensor, scale: float) -> None:
    shrink(x, weights, adapters.repeat_interleave(lengths), out, scale)


@stand_in("_C_ascend::sgmv_expand")
def expand_runs(
    x: Tensor, weights: Tensor, adapters: Tensor, lengths: Tensor, out: Tensor, start: int, width: int
) -> None:
    expand(x, weights, adapters.repeat_interleave(lengths), out, start, width)
