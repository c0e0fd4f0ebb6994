"""Lowerings of matmuls that end in a collective.

Their operators are opaque, because HCCL's name for a group is known only on a card, and may differ in the next process.
"""

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.distributed import all_reduce, hccl_name
from ascend_compile._torch.symbolic import statically_known_true
from ascend_compile.targets.limits import FLOAT16S, need, one_of, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.lowerings.matmul import as_matrix, matmul

K, N, ranks = size_symbols("K N ranks")

MOST_DECODE_ROWS = 256
"""The vendor advises its fused all-reduce for prefills only. A step with more tokens than this is taken for one."""


def matmul_all_reduce_body(x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
    # One symbolic graph serves steps of every size.
    if x.shape[0] <= MOST_DECODE_ROWS:
        return all_reduce(matmul(x, weight, bias), group)
    return vendor.real(vendor.npu_mm_all_reduce_base)(x, weight.t(), hccl_name(group), bias=bias)


def matmul_reduce_scatter_body(x: Tensor, weight: Tensor, group: str, ranks: int) -> Tensor:
    return vendor.real(vendor.npu_mm_reduce_scatter_base)(x, weight.t(), hccl_name(group), ranks, comm_mode="aiv")


matmul_all_reduce = vendor.define(
    "mm_all_reduce", lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]), matmul_all_reduce_body
)
matmul_reduce_scatter = vendor.define(
    "mm_reduce_scatter", lambda *operands: ops.linear_reduce_scatter.fake(*operands), matmul_reduce_scatter_body
)
torch.fx.node.has_side_effect(matmul_all_reduce)
torch.fx.node.has_side_effect(matmul_reduce_scatter)


@lowering(
    ops.linear_all_reduce,
    chips=["A2"],
    dtypes=FLOAT16S,
    needs=[
        need(
            f"a prefill, of more than {MOST_DECODE_ROWS} tokens",
            lambda call: not statically_known_true(call.sizes()["rows"] <= MOST_DECODE_ROWS),
        )
    ],
    limits=[one_of(ranks, 1, 2, 4, 8), K > 0, N > 0],
    option="fused_all_reduce",
    note="npu_mm_all_reduce_base needs the cards in a full HCCS mesh. Elsewhere, leave fused_all_reduce off.",
    source="op-plugin docs, npu_mm_all_reduce_base",
)
def mm_all_reduce(x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
    return matmul_all_reduce(as_matrix(x).contiguous(), weight, bias, group).view(*x.shape[:-1], weight.shape[0])


@lowering(
    ops.linear_reduce_scatter,
    chips=("A2", "A3"),
    dtypes=FLOAT16S,
    limits=[one_of(ranks, 2, 4, 8), K >= 256, K < 65535],
    source="vllm-ascend's use of npu_mm_reduce_scatter_base",
)
def mm_reduce_scatter(x: Tensor, weight: Tensor, group: str, ranks: int) -> Tensor:
    return matmul_reduce_scatter(x.contiguous(), weight, group, ranks)
