"""The vendor's operators that lowerings call, each declared with the arguments we use and its results' shapes.

The declarations let a graph be planned where torch_npu is not installed. Tests hold them to the real schemas
and Meta kernels, and a graph that runs calls the real operators in their place.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ascend_compile._torch import OpOverload
from ascend_compile.errors import AscendCompileError

LIBRARY = torch.library.Library("ascend_npu", "DEF")
UNLIMITED = 2**31 - 1

REAL_NAMES: dict[OpOverload, tuple[str, str]] = {}


def load_torch_npu() -> Any:
    try:
        return importlib.import_module("torch_npu")
    except ImportError as error:
        raise AscendCompileError(
            f"The NPU target needs torch_npu 2.13 and CANN, and importing it failed: {error}. "
            "See docs/npu.md. explain() plans for an NPU without either."
        ) from error


@functools.cache
def real(declared: OpOverload) -> OpOverload:
    namespace, name = REAL_NAMES[declared]
    load_torch_npu()
    if namespace == "air":
        # torchair defines each of its operators when that operator's module is first imported.
        importlib.import_module(f"torchair.ops._{name}")
    return cast(OpOverload, getattr(getattr(torch.ops, namespace), name).default)


def define(name: str, fake: Callable[..., Any], run: Callable[..., Any], writes: Sequence[str] = ()) -> OpOverload:
    LIBRARY.define(name + torch.library.infer_schema(fake, mutates_args=writes))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ascend_npu::{name}", fake, lib=LIBRARY)
    return cast(OpOverload, getattr(torch.ops.ascend_npu, name).default)


def _declare(*writes: str, real_name: tuple[str, str] | None = None) -> Callable[[Callable[..., Any]], OpOverload]:
    def declare(fake: Callable[..., Any]) -> OpOverload:
        def run(*args: Any, **kwargs: Any) -> Any:
            results = real(declared)(*args, **kwargs)
            return None if fake.__annotations__["return"] is None else results

        declared = define(fake.__name__, fake, run, writes)
        REAL_NAMES[declared] = real_name or ("npu", fake.__name__)
        return declared

    return declare


def _like(x: Tensor, *last: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty((*x.shape[: x.dim() - len(last)], *last), dtype=dtype)


@_declare()
def npu_fast_gelu(x: Tensor) -> Tensor:
    return _like(x)


@_declare()
def npu_swiglu(x: Tensor, dim: int) -> Tensor:
    return _like(x, x.shape[-1] // 2)


@_declare()
def npu_gelu_mul(x: Tensor, *, approximate: str) -> Tensor:
    return _like(x, x.shape[-1] // 2)


@_declare()
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return _like(x), _like(x, 1, dtype=torch.float32)


@_declare()
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    return _like(x1), _like(x1, 1, dtype=torch.float32), _like(x1)


@_declare()
def npu_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> Tensor:
    return _like(x)


@_declare("key_cache", "value_cache")
def npu_scatter_pa_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, *, cache_mode: str
) -> None:
    pass


@_declare("data")
def npu_scatter_nd_update_(data: Tensor, indices: Tensor, updates: Tensor) -> None:
    pass


@_declare("data")
def scatter_update_(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> None:
    pass


@_declare()
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    num_query_heads: int,
    num_key_value_heads: int,
    softmax_scale: float,
    input_layout: str,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    sparse_mode: int = 0,
    block_size: int = 0,
    inner_precise: int = 0,
) -> tuple[Tensor, Tensor]:
    return _like(query.transpose(1, 2) if input_layout == "BNSD_BSND" else query), query.new_empty(
        0, dtype=torch.float32
    )


@_declare(real_name=("air", "npu_fused_infer_attention_score_v2"))
def air_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_kvlen: Tensor,
    block_table: Tensor,
    num_query_heads: int,
    num_key_value_heads: int,
    softmax_scale: float,
    input_layout: str,
    block_size: int,
    atten_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _like(query), query.new_empty(0, dtype=torch.float32)


@_declare()
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    active_expert_range: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = expert_idx.numel()
    return (
        x.new_empty(rows, x.shape[1]),
        expert_idx.new_empty(rows),
        x.new_empty(expert_num, dtype=torch.int64),
        x.new_empty(rows, dtype=torch.float32),
    )


@_declare()
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    group_list: Tensor,
    split_item: int,
    group_type: int,
    group_list_type: int,
) -> list[Tensor]:
    return [_like(x[0], weight[0].shape[-1])]
