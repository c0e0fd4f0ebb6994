"""Mixture of experts: the router, the permutation of tokens and the grouped matmul."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_compile.emulator.operators.registry import (
    DTYPE_OF_CODE,
    covers_only,
    require,
    require_contiguous,
    stand_in,
)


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
def npu_moe_init_routing_v2(
    x: Tensor,
    experts: Tensor,
    *,
    expert_num: int,
    active_num: int = -1,
    active_expert_range: Sequence[int] = (),
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
) -> tuple[Tensor, ...]:
    """The rows sorted by expert, where each went, and how many each expert of the active range has."""
    covers_only(active_num in (-1, 0, experts.numel()) and expert_tokens_num_type in (0, 1), "all rows, with counts")
    require_contiguous(x=x, expert_idx=experts)
    require(experts.dtype == torch.int32, "int32 expert ids")
    first, end = active_expert_range or (0, expert_num)
    chosen = experts.flatten()
    active = (chosen >= first) & (chosen < end)
    order = chosen.where(active, expert_num).argsort(stable=True)
    row_indices = order.argsort().int().where(active, -1)
    counts = (chosen[active] - first).bincount(minlength=end - first)
    scales = torch.full([len(order)], torch.nan)
    return x[order // experts.shape[1]], row_indices, counts if expert_tokens_num_type else counts.cumsum(0), scales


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
    per_token_scale: list[Tensor] | None = None,
    output_dtype: int | None = None,
) -> list[Tensor]:
    covers_only(len(x) == len(weight) == 1 and split_item in (2, 3) and group_type == 0, "one tensor, grouped by rows")
    require(group_list.dtype == torch.int64, "an int64 group list")
    counts = group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))
    dtype = x[0].dtype if output_dtype is None else DTYPE_OF_CODE[output_dtype]
    grouped = int(counts.sum())
    groups = zip(x[0][:grouped].split(counts.tolist()), weight[0], strict=True)
    result = torch.cat([rows.double() @ matrix.double() for rows, matrix in groups])
    if x[0].dtype == torch.int8:
        covers_only(scale and per_token_scale, "int8 with a scale for each channel and each token")
        assert scale and per_token_scale
        require(scale[0].dtype == (dtype if dtype == torch.bfloat16 else torch.float32), "scales that suit the result")
        result = result * scale[0].repeat_interleave(counts, 0) * per_token_scale[0][:grouped, None]
    if bias:
        require(bias[0].dtype == (torch.float32 if dtype == torch.bfloat16 else dtype), "a bias that suits the result")
        result = result + bias[0].repeat_interleave(counts, 0)
    return [torch.nn.functional.pad(result, (0, 0, 0, len(x[0]) - grouped)).to(dtype)]


@stand_in()
def npu_moe_token_unpermute(rows: Tensor, row_indices: Tensor, weights: Tensor | None = None) -> Tensor:
    restored = rows[row_indices.long()]
    if weights is None:
        return restored
    return (restored.unflatten(0, weights.shape).float() * weights[..., None]).sum(1).to(rows.dtype)


@stand_in("aten::histc")
def histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Models count each expert's tokens with it. The card's takes integers, and the CPU's does not."""
    return torch.histc(x.double(), bins, low, high).to(x.dtype)
