"""An extension: fuse the squared ReLU of Nemotron and Arcee into one op, with a private Triton kernel for the NPU.

Importing this file is enough. To have it loaded in every process, vLLM's workers too, install it in a package with:

    [project.entry-points."ascend_compile.extensions"]
    squared_relu = "squared_relu"
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ascend_compile.extend import Emit, Value, lowering, op, relu, require, rule, size_symbols

BLOCK = 1024
# The most programs that a launch on Ascend may have.
MOST_PROGRAMS = 65535


def samples(dtype: torch.dtype) -> Iterator[tuple[Tensor]]:
    """`ascend-compile doctor` checks each lowering on these."""
    yield (torch.randn(3, 1500, dtype=dtype),)
    yield (torch.randn(7, 5, dtype=dtype).T,)


@op(x="... D", samples=samples)
def squared_relu(x: Tensor) -> Tensor:
    """The reference says what the op means. On the CPU, which has no lowering of it, this is also what runs."""
    return torch.relu(x.float()).square().to(x.dtype)


@rule(relu(Value("x")) ** 2, name="squared_relu")
def fuse_squared_relu(emit: Emit, x: Node) -> Node:
    is_served = emit.dtype in (torch.float32, torch.bfloat16, torch.float16)
    require(is_served, f"the result is {emit.dtype}, and the op computes in float32")
    return emit(squared_relu, x)


rows, D = size_symbols("rows D")


@lowering(
    squared_relu, target="npu", modes=["aclgraph", "eager"], limits=[rows * D <= MOST_PROGRAMS * BLOCK], capturable=True
)
def triton_squared_relu(x: Tensor) -> Tensor:
    """It only launches a kernel, so an ACL graph may replay it."""
    out = x.new_empty(x.shape)
    kernel()[(-(-x.numel() // BLOCK),)](x.contiguous(), out, x.numel(), BLOCK)
    return out


@functools.cache
def kernel() -> Any:
    """Triton is imported at the first launch, so that a machine without it can load this file."""
    import triton
    import triton.language as tl

    @triton.jit
    def squared_relu_kernel(x, out, count, block: tl.constexpr):  # type: ignore[no-untyped-def]
        offsets = tl.program_id(0) * block + tl.arange(0, block)
        values = tl.load(x + offsets, mask=offsets < count).to(tl.float32)
        positive = tl.where(values < 0, 0.0, values)
        tl.store(out + offsets, (positive * positive).to(out.dtype.element_ty), mask=offsets < count)

    return squared_relu_kernel
