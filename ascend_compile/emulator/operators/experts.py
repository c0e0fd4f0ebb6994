"""Mixture of experts: the router, the permutation of tokens and the grouped matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile.emulator import shapes_only
from ascend_compile.emulator.errors import CardError
from ascend_compile.emulator.operators.formats import FRACTAL_NZ, format_of
from ascend_compile.emulator.operators.quantization import per_token, unpacked_int4
from ascend_compile.emulator.operators.registry import (
    CARD_CHECKS,
    DTYPE_OF_CODE,
    FLOAT16S,
    covers_only,
    require,
    require_contiguous,
    require_floats,
    stand_in,
)

_FLOAT32 = 6


@stand_in()
def npu_moe_gating_top_k(
    logits: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    require(logits.dim() == 2 and logits.shape[1] <= 2048, "[tokens, experts], with at most 2048 experts")
    require(
        bias is None or (bias.shape, bias.dtype) == (logits.shape[1:], logits.dtype), "a bias that suits the logits"
    )
    group_size, remainder = divmod(logits.shape[1], group_count)
    require(not remainder and -(-group_size // 32) * group_count <= 64, "equal groups that fit 64 runs of 32 experts")
    require(k_group <= group_count and 0 < k <= k_group * group_size, "k experts within the groups that are chosen")
    scores = logits.float().sigmoid() if norm_type else logits.float().softmax(-1)
    groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    group_scores = groups.topk(2).values.sum(-1) if group_select_mode else groups.amax(-1)
    left_out = torch.ones_like(group_scores, dtype=torch.bool).scatter(1, group_scores.topk(k_group).indices, False)
    experts = groups.masked_fill(left_out[..., None], -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, experts)
    if renorm or norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(logits.dtype), experts.int(), scores


@stand_in()
def npu_moe_gating_top_k_softmax_v2(logits: Tensor, *, k: int = 1, renorm: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    require_floats(logits)
    require(logits.dim() in (2, 3) and 0 < k <= min(1024, logits.shape[-1]), "2 or 3 dimensions, and k up to 1024")
    weights, experts = (logits.float() if renorm else logits.float().softmax(-1)).topk(k)
    return (weights.softmax(-1) if renorm else weights).to(logits.dtype), experts.int(), torch.empty(0)


@stand_in()
def npu_moe_init_routing_v2(
    x: Tensor,
    experts: Tensor,
    *,
    expert_num: int,
    scale: Tensor | None = None,
    active_num: int = -1,
    active_expert_range: Sequence[int] = (),
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    x_dtype: int | None = None,
) -> tuple[Tensor, ...]:
    """The rows sorted by expert, where each went, and how many each expert of the active range has."""
    covers_only(active_num in (-1, 0, experts.numel()) and expert_tokens_num_type in (0, 1), "all rows, with counts")
    require_contiguous(x=x, expert_idx=experts)
    require(experts.dtype == torch.int32 and expert_num <= 10240, "int32 ids of at most 10240 experts")
    first, end = active_expert_range or (0, expert_num)
    chosen = experts.flatten()
    active = (chosen >= first) & (chosen < end)
    order = chosen.where(active, expert_num).argsort(stable=True)
    row_indices = order.argsort().int().where(active, -1)
    counts = (chosen[active] - first).bincount(minlength=end - first)
    require(quant_mode in (-1, 1), "no quantisation, or one for each token")
    covers_only(x_dtype is None or DTYPE_OF_CODE.get(x_dtype) == x.dtype, "rows in their tensor's own dtype")
    covers_only(scale is None or quant_mode == -1, "quantisation without smoothing")
    scale = torch.full([len(x)], torch.nan) if scale is None else scale
    require((scale.shape, scale.dtype) == (x.shape[:1], torch.float32), "a float32 scale for each token")
    tokens = order // experts.shape[1]
    rows, scales = per_token(x[tokens].float()) if quant_mode == 1 else (x[tokens], scale[tokens])
    return rows, row_indices, counts if expert_tokens_num_type else counts.cumsum(0), scales


def _dequantised(weight: Tensor, scale: Tensor, offset: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The tables have a row for each expert, or for each expert and each group of its inputs."""
    require(dtype in FLOAT16S and scale.dtype == dtype, "16-bit floats, and scales in the rows' dtype")
    require(offset is not None and (offset.shape, offset.dtype) == (scale.shape, dtype), "offsets like the scales")
    assert offset is not None
    require(weight.dtype == torch.int32 or (weight.dtype, scale.dim()) == (torch.int8, 2), "int4 for groups of inputs")
    codes = unpacked_int4(weight) if weight.dtype == torch.int32 else weight
    require((len(scale), scale.shape[-1]) == (len(codes), codes.shape[2]), "a scale for each expert and column")
    scale, offset = (each.float().reshape(len(codes), -1, 1, codes.shape[2]) for each in (scale, offset))
    require(codes.shape[1] % scale.shape[1] == 0, "equal groups of inputs")
    return ((codes.unflatten(1, (scale.shape[1], -1)) + offset) * scale).flatten(1, 2).to(dtype)


def _rows_of_each_group(group_list: Tensor, group_list_type: int) -> Tensor:
    """Type 1 lists counts, and type 0 their running totals."""
    return group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))


def _int8_by_int4(x: Tensor, weight: Tensor, scale: Tensor, correction: Tensor, counts: Tensor) -> Tensor:
    """The kernel multiplies x as two signed nibbles, which takes 8 from it. The caller's correction gives that back."""
    codes = unpacked_int4(weight)
    columns = len(codes), codes.shape[2]
    require(scale.dtype == torch.int64, "the bits of each float32 scale in an int64")
    covers_only(scale.shape in (columns, (len(codes), 1, columns[1])), "a scale for each expert and column")
    require((correction.shape, correction.dtype) == (columns, torch.float32), "a float32 correction for each column")
    scales = scale.int().view(torch.float32).reshape(columns)
    groups = zip(x[: int(counts.sum())].split(counts.tolist()), codes, scales, correction, strict=True)
    result = torch.cat([(rows.double() - 8) @ matrix.double() * factor + more for rows, matrix, factor, more in groups])
    return torch.nn.functional.pad(result, (0, 0, 0, len(x) - len(result))).float()


@stand_in()
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    output_dtype: int | None = None,
) -> list[Tensor]:
    covers_only(len(x) == len(weight) == 1 and split_item in (2, 3) and group_type == 0, "one tensor, grouped by rows")
    require(group_list.dtype == torch.int64 and len(group_list) <= 1024, "an int64 list of at most 1024 groups")
    width = weight[0].shape[1 if weight[0].mT.is_contiguous() else 2]
    require(max(x[0].shape[1], width) < 65536, "last dimensions below 65536")
    if antiquant_scale:
        offset = antiquant_offset[0] if antiquant_offset else None
        weight = [_dequantised(weight[0], antiquant_scale[0], offset, x[0].dtype)]
    counts = _rows_of_each_group(group_list, group_list_type)
    dtype = x[0].dtype if output_dtype is None else DTYPE_OF_CODE[output_dtype]
    if (x[0].dtype, weight[0].dtype) == (torch.int8, torch.int32):
        require(scale and bias and per_token_scale and group_list_type == 1, "for int4: scales, a bias, and counts")
        assert scale and bias and per_token_scale
        return [(_int8_by_int4(x[0], weight[0], scale[0], bias[0], counts) * per_token_scale[0][:, None]).to(dtype)]
    covers_only(weight[0].dtype == x[0].dtype, "weights in the rows' dtype, or with scales that bring them to it")
    grouped = int(counts.sum())
    groups = zip(x[0][:grouped].split(counts.tolist()), weight[0], strict=True)
    result = torch.cat([rows.double() @ matrix.double() for rows, matrix in groups])
    if x[0].dtype == torch.int8 and dtype != torch.int32:
        covers_only(scale and per_token_scale, "int8 with a scale for each channel and each token")
        assert scale and per_token_scale
        require(scale[0].dtype == (dtype if dtype == torch.bfloat16 else torch.float32), "scales that suit the result")
        result = result * scale[0].repeat_interleave(counts, 0) * per_token_scale[0][:grouped, None]
    if bias:
        require(bias[0].dtype == (torch.float32 if dtype == torch.bfloat16 else dtype), "a bias that suits the result")
        result = result + bias[0].repeat_interleave(counts, 0)
    return [torch.nn.functional.pad(result, (0, 0, 0, len(x[0]) - grouped)).to(dtype)]


def _matmul_swiglu_quant(
    x: Tensor, weight: Tensor, weight_scale: Tensor, x_scale: Tensor, group_list: Tensor, group_list_type: int
) -> tuple[Tensor, Tensor]:
    require(x.dtype == weight.dtype == torch.int8, "int8 rows and weights")
    require(weight_scale.dtype == x_scale.dtype == torch.float32, "float32 scales")
    require(x.shape[1] < 65536 and weight.shape[2] <= 10240, "fewer than 65536 inputs, and at most 10240 outputs")
    groups: dict[str, Any] = {
        "group_list": group_list,
        "group_list_type": group_list_type,
        "split_item": 2,
        "group_type": 0,
    }
    (both,) = npu_grouped_matmul(
        [x], [weight], scale=[weight_scale], per_token_scale=[x_scale], output_dtype=_FLOAT32, **groups
    )
    return _swiglu_quant(both)


def _swiglu_quant(both: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = both.chunk(2, -1)
    return per_token(gate * gate.sigmoid() * up)


@stand_in()
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    group_list_type: int = 0,
) -> tuple[Tensor, Tensor]:
    require(len(weight) == len(weight_scale) == 1, "one tensor of weights")
    return _matmul_swiglu_quant(x, weight[0], weight_scale[0], x_scale, group_list, group_list_type)


@stand_in("_C_ascend::grouped_matmul_swiglu_quant_weight_nz")
def grouped_matmul_swiglu_quant(
    x: Tensor, weight: Tensor, weight_scale: Tensor, x_scale: Tensor, group_list: Tensor, *, swiglu_limit: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    covers_only(not swiglu_limit, "SwiGLU with no limit")
    return *_matmul_swiglu_quant(x, weight, weight_scale, x_scale, group_list, 0), torch.empty(0)


@stand_in("_C_ascend::grouped_matmul_swiglu_quant_v2")
def int4_matmul_swiglu_quant(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    smoothing: Tensor | None = None,
    correction: list[Tensor] | None = None,
    bias: Tensor | None = None,
    dequant_mode: int = 0,
    dequant_dtype: int = 0,
    quant_mode: int = 0,
    quant_dtype: int = 0,
    is_transposed: bool = False,
    group_list_type: int = 0,
    _tuning: Sequence[int] = (),
    swiglu_limit: float = 0.0,
) -> tuple[Tensor, Tensor]:
    covers_only(len(weight) == 1 and weight[0].dtype == torch.int32 and not is_transposed, "one tensor of int4 weights")
    covers_only(smoothing is None and bias is None and not swiglu_limit, "no smoothing, bias or limit")
    covers_only(not (dequant_mode or dequant_dtype or quant_mode or quant_dtype), "the default kinds of quantisation")
    require(x.dtype == torch.int8 and correction, "int8 rows, and a correction for the weights")
    assert correction
    counts = _rows_of_each_group(group_list, group_list_type)
    return _swiglu_quant(_int8_by_int4(x, weight[0], weight_scale[0], correction[0], counts) * x_scale[:, None])


def _require_nz_weights(x: Tensor, weight: list[Tensor], *rest: Any, **options: Any) -> None:
    if format_of(weight[0]) != FRACTAL_NZ:
        raise CardError("npu::npu_grouped_matmul_swiglu_quant_v2 needs its weights in the NZ format.")


CARD_CHECKS["npu::npu_grouped_matmul_swiglu_quant_v2"] = _require_nz_weights


@stand_in()
def npu_moe_token_permute(x: Tensor, experts: Tensor, rows: int | None = None) -> tuple[Tensor, Tensor]:
    """The rows sorted by expert, and where each went."""
    covers_only(rows in (None, 0, experts.numel()), "all rows")
    require(x.dim() == 2 and experts.dim() in (1, 2) and len(experts) == len(x), "experts for each row of a matrix")
    require(experts.dtype in (torch.int32, torch.int64), "int32 or int64 ids")
    order = experts.flatten().argsort(stable=True)
    return x[order // experts.shape[1:].numel()], order.argsort().int()


@stand_in()
def npu_moe_token_unpermute(
    rows: Tensor,
    row_indices: Tensor,
    weights: Tensor | None = None,
    is_padded: bool = False,
    restored_shape: Sequence[int] | None = None,
) -> Tensor:
    require(not is_padded, "rows without padding")
    require(row_indices.dtype == torch.int32, "int32 indices")
    require(weights is None or weights.shape[1] <= 512, "at most 512 choices for each token")
    restored = rows[row_indices.long()]
    if weights is None:
        return restored
    # The kernel does not read a row whose weight is 0.
    terms = restored.unflatten(0, weights.shape).float() * weights[..., None]
    return terms.masked_fill(weights[..., None] == 0, 0).sum(1).to(rows.dtype)


@stand_in()
def npu_moe_finalize_routing(
    rows: Tensor,
    addend: Tensor | None,
    second_addend: Tensor | None,
    bias: Tensor | None,
    weights: Tensor | None,
    places: Tensor,
    _experts: Tensor | None,
    mode: int = 0,
) -> Tensor:
    covers_only(mode in (2, 3) and weights is not None, "weights, with places that are listed token by token")
    covers_only(second_addend is None and bias is None, "one addend and no bias")
    assert weights is not None
    drops = mode == 3
    require_floats(rows)
    require(rows.dim() == 2 + drops, "a matrix of rows, or in a dropping mode one for each expert")
    require(not drops or len(rows) >= weights.shape[1], "no fewer experts than a token chooses")
    is_mixed = (rows.dtype, weights.dtype) == (torch.bfloat16, torch.float32)
    require(is_mixed or weights.dtype == rows.dtype, "weights in the rows' dtype, or float32 beside bfloat16")
    require((places.shape, places.dtype) == ((weights.numel(),), torch.int32), "an int32 place for each weight")
    rows = rows.flatten(0, -2)
    require(((places >= -int(drops)) & (places < len(rows))).all(), "places among the rows, or -1 in a dropping mode")
    chosen = rows[places.long()].float().masked_fill(places[:, None] < 0, 0)
    total = (chosen.unflatten(0, weights.shape) * weights[..., None]).sum(1)
    require(addend is None or (addend.shape, addend.dtype) == (total.shape, rows.dtype), "an addend like the result")
    return (total if addend is None else total + addend).to(rows.dtype)


@stand_in("npu::_npu_moe_token_unpermute")
def unpermute_for_autograd(*args: Any) -> tuple[Tensor, Tensor]:
    """What torch_npu calls outside inference mode. Its second result serves the backward pass."""
    return npu_moe_token_unpermute(*args), torch.empty(0)


@stand_in("aten::histc")
def histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Models count each expert's tokens with it. The card's takes integers, and the CPU's does not."""
    if shapes_only.IS_ON:
        # No router has run there, and these counts size an all-to-all, so the experts share the tokens evenly.
        return (torch.arange(bins + 1) * x.numel() // bins).diff().to(x.dtype)
    return torch.histc(x.double(), bins, low, high).to(x.dtype)
