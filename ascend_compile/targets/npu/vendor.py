"""The vendor's operators that lowerings call, each declared with the arguments we use and its results' shapes.

The declarations let a graph be planned where torch_npu is not installed. Tests hold them to the real schemas
and Meta kernels, and a graph that runs calls the real operators in their place.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ascend_compile._torch.operators import OpOverload
from ascend_compile.errors import AscendCompileError
from ascend_compile.ops.cost import COSTS, Cost, expert_reads, paged_reads

LIBRARY = torch.library.Library("ascend_npu", "DEF")
NAMESPACES = ("npu", "atb", "air", "ascend_npu", "_C_ascend")
UNLIMITED = 2**31 - 1
DTYPE_CODES = {torch.float16: 5, torch.qint8: 12, torch.bfloat16: 15}
"""Some operators take a dtype as its number in c10::ScalarType."""

_DTYPES: dict[int | None, torch.dtype] = {code: dtype for dtype, code in DTYPE_CODES.items()}
if TYPE_CHECKING:
    _OptionalTensors = Sequence[Tensor] | None
else:
    # torch infers no schema for an optional list, so `define` turns this into one.
    _OptionalTensors = Sequence[Tensor | None]

REAL_NAMES: dict[OpOverload, tuple[str, str]] = {}


def load_torch_npu() -> Any:
    try:
        return importlib.import_module("torch_npu")
    except ImportError as error:
        raise AscendCompileError(
            f"The NPU target needs CANN and the torch_npu of your torch, and importing it failed: {error}. "
            "See docs/first-day.md. explain() plans for an NPU without either."
        ) from error


@functools.cache
def real(declared: OpOverload) -> OpOverload:
    namespace, name = REAL_NAMES[declared]
    load_torch_npu()
    if namespace == "air":
        # torchair defines each of its operators when that operator's module is first imported.
        importlib.import_module(f"torchair.ops._{name}")
    return cast(OpOverload, getattr(getattr(torch.ops, namespace), name).default)


def define(
    name: str, fake: Callable[..., Any], run: Callable[..., Any], writes: Sequence[str] = (), cost: Cost | None = None
) -> OpOverload:
    """Of `fake` and `run`, the one that has annotations gives the schema."""
    annotated = fake if fake.__annotations__ else run
    LIBRARY.define(name + torch.library.infer_schema(annotated, mutates_args=writes).replace("Tensor?[]", "Tensor[]?"))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ascend_npu::{name}", fake, lib=LIBRARY)
    operator: OpOverload = getattr(torch.ops.ascend_npu, name).default
    COSTS[operator] = cost or Cost()
    return operator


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
def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return _like(x), _like(x, 1, dtype=torch.float32)


@_declare()
def npu_add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, additional_output: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _like(x1), _like(x1, 1, dtype=torch.float32), _like(x1, 1, dtype=torch.float32), _like(x1)


@_declare()
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    return _like(x1), _like(x1, 1, dtype=torch.float32), _like(x1)


@_declare()
def npu_add_rms_norm_cast(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _like(x1, dtype=torch.float32), _like(x1), _like(x1, 1, dtype=torch.float32), _like(x1)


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
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _like(query), query.new_empty(0, dtype=torch.float32)


def _weights_and_ids(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    return _like(x, k), _like(x, k, dtype=torch.int32), x.new_empty(0, dtype=torch.float32)


@_declare()
def npu_moe_gating_top_k_softmax_v2(x: Tensor, *, k: int, renorm: int) -> tuple[Tensor, Tensor, Tensor]:
    return _weights_and_ids(x, k)


@_declare()
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return _weights_and_ids(x, k)


@_declare()
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    active_expert_range: Sequence[int],
    quant_mode: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = expert_idx.numel()
    return (
        x.new_empty(rows, x.shape[1], dtype=torch.int8 if quant_mode == 1 else None),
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
    bias: _OptionalTensors = None,
    scale: _OptionalTensors = None,
    per_token_scale: _OptionalTensors = None,
    output_dtype: int | None = None,
) -> list[Tensor]:
    return [_like(x[0], weight[0].shape[-1], dtype=_DTYPES.get(output_dtype))]


@_declare()
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    group_list_type: int,
) -> tuple[Tensor, Tensor]:
    return _int8_and_scales(x, weight_scale[0].shape[-1] // 2)


@_declare()
def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    return permuted_tokens.new_empty(probs.shape[0], permuted_tokens.shape[1])


@_declare()
def npu_moe_finalize_routing(
    rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor,
    places: Tensor,
    experts: Tensor | None,
    drop_pad_mode: int,
) -> Tensor:
    return rows.new_empty(scales.shape[0], rows.shape[-1])


@_declare()
def npu_apply_rotary_pos_emb(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """It writes both in place, though its schema does not say so."""
    return _like(query), _like(key)


@_declare()
def npu_transpose_batchmatmul(x: Tensor, weight: Tensor, *, perm_x1: Sequence[int], perm_y: Sequence[int]) -> Tensor:
    return _like(x, weight.shape[-1])


@_declare("kv_cache", "kr_cache")
def npu_mla_prolog_v3(
    x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    gamma_cq: Tensor,
    gamma_ckv: Tensor,
    sin: Tensor,
    cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor,
    rmsnorm_epsilon_cq: float,
    rmsnorm_epsilon_ckv: float,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    weight_quant_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    query, rotary = (cos.new_empty(x.shape[0], weight_uk.shape[0], each.shape[-1]) for each in (weight_uk, cos))
    return query, rotary, cos.new_empty(0), cos.new_empty(0), cos.new_empty(0)


@_declare("k_cache", "ckv_cache")
def npu_kv_rmsnorm_rope_cache_v2(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    epsilon: float,
    cache_mode: str,
) -> None:
    pass


@_declare()
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    sparse_block_size: int,
    layout_kv: str,
    attention_mode: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return _like(query), query.new_empty(0), query.new_empty(0)


def _int8_and_scales(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return _like(x, width, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


@_declare()
def npu_dynamic_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    return _int8_and_scales(x, x.shape[-1])


@_declare()
def npu_quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    return _like(x, dtype=torch.int8)


@_declare()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, *, beta: Tensor | None, epsilon: float, output_mask: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    quantized, scales = _int8_and_scales(x1, x1.shape[-1])
    return quantized, quantized.new_empty(0), _like(x1), scales, scales.new_empty(0)


@_declare()
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None,
    *,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return _like(x1, dtype=torch.int8), _like(x1, dtype=torch.int8), _like(x1)


@_declare()
def npu_dequant_swiglu_quant(x: Tensor, *, activate_left: bool, quant_mode: int) -> tuple[Tensor, Tensor]:
    return _int8_and_scales(x, x.shape[-1] // 2)


@_declare()
def npu_quant_matmul(
    x1: Tensor, x2: Tensor, scale: Tensor, *, pertoken_scale: Tensor | None, bias: Tensor | None, output_dtype: int
) -> Tensor:
    return _like(x1, x2.shape[-1], dtype=_DTYPES[output_dtype])


@_declare()
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
) -> Tensor:
    return _like(x, antiquant_scale.shape[-1])


COSTS[npu_grouped_matmul] = Cost(expert_reads(lambda operands: operands["x"][0].shape[0], "weight"))
COSTS[npu_grouped_matmul_swiglu_quant_v2] = Cost(expert_reads(lambda operands: operands["x"].shape[0], "weight"))
for _attention in (npu_fused_infer_attention_score_v2, air_fused_infer_attention_score_v2, npu_sparse_flash_attention):
    COSTS[_attention] = Cost(paged_reads("key", "value", "key_rope"))


@_declare()
def npu_mm_all_reduce_base(x1: Tensor, x2: Tensor, hcom: str, *, bias: Tensor | None) -> Tensor:
    return _like(x1, x2.shape[-1])


@_declare()
def npu_mm_reduce_scatter_base(x1: Tensor, x2: Tensor, hcom: str, world_size: int, *, comm_mode: str) -> Tensor:
    return x1.new_empty(x1.shape[0] // world_size, x2.shape[-1])
