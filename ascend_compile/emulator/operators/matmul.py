"""Matmuls. Those of 16-bit floats are computed in float32, as the cube unit does and as every CPU is quick at."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile.emulator import collectives
from ascend_compile.emulator.operators.registry import FLOAT16S, covers_only, require, stand_in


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
    require(list(perm_y or ()) == [1, 0, 2], "perm_y to be [1, 0, 2]")
    x, weight = x.permute(list(perm_x1 or range(3))), weight.permute(list(perm_x2 or range(3)))
    require(weight.shape[1] % 16 == weight.shape[2] % 16 == 0, "a weight whose sides are multiples of 16")
    return (x.float() @ weight.float()).transpose(0, 1).to(x.dtype)


@stand_in()
def npu_mm_all_reduce_base(x: Tensor, weight: Tensor, communicator: str, *, bias: Tensor | None = None) -> Tensor:
    covers_only(x.dtype in FLOAT16S, "float16 and bfloat16")
    result = x.float() @ weight.float()
    return collectives.gather(communicator, result if bias is None else result + bias).sum(0).to(x.dtype)


@stand_in()
def npu_mm_reduce_scatter_base(x: Tensor, weight: Tensor, communicator: str, ranks: int, **options: Any) -> Tensor:
    covers_only(options.keys() <= {"reduce_op", "comm_mode"} and x.dtype in FLOAT16S, "a plain sum of 16-bit floats")
    require(len(x) % ranks == 0 and 256 <= x.shape[1] < 65535, "rows that the ranks share, of 256 to 65534 channels")
    total = collectives.gather(communicator, x.float() @ weight.float()).sum(0)
    return total.chunk(ranks)[collectives.rank_in(communicator)].to(x.dtype)


@stand_in("atb::_npu_matmul_add_fp32")
def matmul_add(x: Tensor, weight: Tensor, total: Tensor) -> None:
    """vllm-ascend calls it once, to load the library that holds it."""
    total += x.float().T @ weight.float()
