"""MLA's prolog with weights that are laid out for it already, as vllm-ascend keeps them, in floats or in int8."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.definition import Call, op
from ascend_compile.ops.matmul import head_linear, linear
from ascend_compile.ops.norm import rms_norm
from ascend_compile.ops.operands import FLOAT_OR_INT8, INDEX
from ascend_compile.ops.paged import kv_write
from ascend_compile.ops.quantized import PER_TOKEN, int8_linear, quantize
from ascend_compile.ops.rotary import INTERLEAVED_TO_NEOX, rope

_PROJECTIONS = ("query_down", "query_up", "kv_down")


def _samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """The smallest sizes that the vendor's operator takes."""
    x, angles = torch.randn(3, 1024, dtype=dtype), torch.randn(3, 64, dtype=dtype)
    weights = [torch.randn(shape, dtype=dtype) / 32 for shape in ((1536, 1024), (2 * 192, 1536), (576, 1024))]
    others = torch.randn(2, 128, 512, dtype=dtype) / 11, torch.randn(1536, dtype=dtype), torch.randn(512, dtype=dtype)

    def rest() -> tuple[Any, ...]:
        caches = (torch.randn(2, 16, 1, width, dtype=dtype) for width in (512, 64))
        return *others, angles.cos(), angles.sin(), *caches, torch.tensor([20, -1, 3]), 0.1, 1e-6

    yield x, None, *(each.T.contiguous() for each in weights), None, None, None, *rest()
    steps, scales = zip(*(quantize.reference(each, *PER_TOKEN) for each in weights), strict=True)
    yield *quantize.reference(x, *PER_TOKEN), *(each.T.contiguous() for each in (*steps, *scales)), *rest()


def _result(x: Tensor, key_up: Tensor, cos: Tensor) -> tuple[Tensor, Tensor]:
    heads, _, kv_lora_rank = key_up.shape
    return cos.new_empty(x.shape[0], heads, kv_lora_rank), cos.new_empty(x.shape[0], heads, cos.shape[-1])


def _tolerance(call: Call) -> float | None:
    """With int8 weights the low-rank query is quantised, where a rounding can move a value by a whole step."""
    return None if call["x_scales"] is None else 5e-2


@op(
    fake=_result,
    samples=_samples,
    writes=("latent_cache", "rotary_cache"),
    dtypes={"slot_mapping": INDEX, **dict.fromkeys(("x", *_PROJECTIONS), FLOAT_OR_INT8)},
    tolerance=_tolerance,
    x="rows K",
    query_norm="Q",
    key_up="N D C",
    cos="rows R",
    latent_cache="blocks block H C",
)
def prepared_mla_prolog(
    x: Tensor,
    x_scales: Tensor | None,
    query_down: Tensor,
    query_up: Tensor,
    kv_down: Tensor,
    query_down_scales: Tensor | None,
    query_up_scales: Tensor | None,
    kv_down_scales: Tensor | None,
    key_up: Tensor,
    query_norm: Tensor,
    kv_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    slot_mapping: Tensor,
    query_eps: float,
    kv_eps: float,
) -> tuple[Tensor, Tensor]:
    """`mla_prolog` of a paged cache, with DeepSeek's RoPE. Each projection's weight is [in, out].

    With scales, x and those weights are int8, and the low-rank query is quantised for each token.
    """

    def project(rows: Tensor, row_scales: Tensor | None, weight: Tensor, scales: Tensor | None) -> Any:
        if scales is None:
            return linear.reference(rows, weight.T, None)
        return int8_linear.reference(rows, row_scales, weight.T, scales.flatten(), None, cos.dtype)

    def rotated(heads: Tensor) -> Any:
        return rope.reference(heads, cos[:, None], sin[:, None], INTERLEAVED_TO_NEOX).contiguous()

    heads, qk_nope_head_dim, kv_lora_rank = key_up.shape
    both = project(x, x_scales, kv_down, kv_down_scales)[:, None]
    latent = rms_norm.reference(both[..., :kv_lora_rank], kv_norm, kv_eps, 0.0)
    kv_write.reference(latent, rotated(both[..., kv_lora_rank:]), latent_cache, rotary_cache, slot_mapping)
    low_rank = rms_norm.reference(project(x, x_scales, query_down, query_down_scales), query_norm, query_eps, 0.0)
    rows, row_scales = (low_rank, None) if x_scales is None else quantize.reference(low_rank, *PER_TOKEN)
    query = project(rows, row_scales, query_up, query_up_scales).unflatten(1, (heads, -1))
    return head_linear.reference(query[..., :qk_nope_head_dim], key_up), rotated(query[..., qk_nope_head_dim:])
