"""Matmuls. Those of 16-bit floats are computed in float32, as the cube unit does and as every CPU is quick at."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile.emulator import collectives
from ascend_compile.emulator.operators.registry import FLOAT16S, covers_only, is_chip, require, require_floats, stand_in


def _in_float32(matmul: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def widened(*operands: Tensor, **factors: Any) -> Tensor:
        dtype = operands[0].dtype
        if dtype not in FLOAT16S or any(each.dtype != dtype for each in operands):
            return matmul(*operands, **factors)
        return matmul(*(each.float() for each in operands), **factors).to(dtype)

    return widened


for _name in ("mm", "addmm", "bmm", "matmul"):
    stand_in(f"aten::{_name}")(_in_float32(getattr(torch, _name)))


@stand_in("aten::mm.dtype", "aten::bmm.dtype")
def widening_matmul(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.float() @ weight.float()).to(dtype)


@stand_in()
def npu_transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    *,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
) -> Tensor:
    require_floats(x)
    require(x.dim() == weight.dim() == 3 and x.dtype == weight.dtype, "operands of 3 dimensions and one dtype")
    require(list(perm_y or ()) == [1, 0, 2], "perm_y to be [1, 0, 2]")
    x, weight = x.permute(list(perm_x1 or range(3))), weight.permute(list(perm_x2 or range(3)))
    require(weight.shape[1] % 16 == weight.shape[2] % 16 == 0, "a weight whose sides are multiples of 16")
    # The docs also bound heads times channels. The newest CANN does not, and vllm-ascend relies on that.
    require(0 < min(weight.shape) <= max(weight.shape) < 65536, "a weight whose sizes are 1 to 65535")
    return (x.float() @ weight.float()).transpose(0, 1).to(x.dtype)


@stand_in()
def npu_mm_all_reduce_base(x: Tensor, weight: Tensor, communicator: str, *, bias: Tensor | None = None) -> Tensor:
    covers_only(x.dtype in FLOAT16S, "float16 and bfloat16")
    require(is_chip("A2"), "an A2")
    _require_matmul_for_ranks(x, weight)
    require(bias is None or (bias.shape, bias.dtype) == (weight.shape[1:], x.dtype), "a bias that suits the result")
    result = x.float() @ weight.float()
    parts = collectives.gather(communicator, result if bias is None else result + bias)
    require(len(parts) in (1, 2, 4, 8), "1, 2, 4 or 8 ranks")
    return parts.sum(0).to(x.dtype)


def _require_matmul_for_ranks(x: Tensor, weight: Tensor) -> None:
    require(x.dim() in (2, 3) and weight.dim() == 2 and x.dtype == weight.dtype, "matrices of one dtype")
    require(x.numel() and weight.numel(), "matrices that are not empty")
    require(x.stride(-1) == 1 or x.shape[-1] == 1, "an input that is not transposed")


@stand_in()
def npu_mm_reduce_scatter_base(x: Tensor, weight: Tensor, communicator: str, ranks: int, **options: Any) -> Tensor:
    covers_only(options.keys() <= {"reduce_op", "comm_mode"} and x.dtype in FLOAT16S, "a plain sum of 16-bit floats")
    require(ranks in ((2, 4, 8) if is_chip("A2") else (2, 4, 8, 16, 32)), "2, 4 or 8 ranks, or beyond A2 16 or 32")
    _require_matmul_for_ranks(x, weight)
    require(len(x) % ranks == 0 and 256 <= x.shape[1] < 65535, "rows that the ranks share, of 256 to 65534 channels")
    total = collectives.gather(communicator, x.float() @ weight.float()).sum(0)
    return total.chunk(ranks)[collectives.rank_in(communicator)].to(x.dtype)


@stand_in("atb::_npu_matmul_add_fp32")
def matmul_add(x: Tensor, weight: Tensor, total: Tensor) -> None:
    """vllm-ascend calls it once, to load the library that holds it."""
    total += x.float().T @ weight.float()
