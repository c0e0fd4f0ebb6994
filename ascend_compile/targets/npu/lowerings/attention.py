"""Lowerings of attention over dense keys and values. What is seen is a mask, which is on the device already."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from sympy import Eq
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import is_contiguous_or_false
from ascend_compile.ops.cost import Cost, Operands
from ascend_compile.ops.dense_attention import attention_result
from ascend_compile.options import CHIPS
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.rewrite.sizes import is_one
from ascend_compile.targets.limits import FLOAT16S, FLOATS, multiple_of, need, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import LARGE_CHIPS

B, N, H, S, D, Dv, L = size_symbols("B N H S D Dv L")

FIA_DOCS = "op-plugin docs, npu_fused_infer_attention_score_v2; on A5, vllm-ascend's use of it"
_SHARED_BOOL_MASK = need(
    "a bool mask that all heads share, or none",
    lambda call: call["mask"] is None or (call["mask"].dtype == torch.bool and is_one(call["mask"].shape[1])),
)
_PLAIN_SCORES = need("no sinks and no softcap", lambda call: call["sinks"] is None and not call["softcap"])
_FIA: dict[str, Any] = {
    "chips": LARGE_CHIPS,
    "dtypes": FLOAT16S,
    "needs": [_PLAIN_SCORES, _SHARED_BOOL_MASK],
    "limits": [B <= 65536, N <= 256, N <= 64 * H, S <= 20971520, D <= 512, multiple_of(D, 16), Eq(Dv, D), L <= 262144],
    "source": FIA_DOCS,
}
_SDPA: dict[str, Any] = {
    "chips": CHIPS,
    "dtypes": FLOATS,
    "needs": [_PLAIN_SCORES],
    "limits": [],
    "source": "torch_npu's own scaled_dot_product_attention",
}


@once_per_step
def compressed_causal_mask(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The fixed 2048 x 2048 mask that the operators' causal and band modes ask for."""
    positions = torch.arange(2048, device=device)
    return (positions[None] > positions[:, None]).to(dtype)


@functools.cache
def _mask_of_card(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return compressed_causal_mask(torch.bool, device)


def _causal_mask_on(device: torch.device) -> Tensor:
    return _mask_of_card(device)


kept_causal_mask = vendor.define(
    "causal_mask", lambda device: torch.empty(2048, 2048, dtype=torch.bool, device=device), _causal_mask_on
)
"""It is made once for each card, and enters a graph as an input."""


@once_per_step
def _causal_mask(device: torch.device) -> Tensor:
    mask: Tensor = kept_causal_mask(device)
    return mask


@once_per_step
def _hidden(mask: Tensor, shape: list[int]) -> Tensor:
    """The vendor's masks are true where a key is *not* seen."""
    return mask.expand(shape).logical_not().contiguous()


@once_per_step
def _sees_no_key(mask: Tensor) -> Tensor:
    return (mask == -torch.inf if mask.is_floating_point() else mask.logical_not()).all(-1, keepdim=True)


def _finished(attended: Tensor, mask: Tensor | None, plain_softmax: bool, has_zeros: bool = True) -> Tensor:
    """A row whose keys are all hidden gives zeros, or NaN after a plain softmax."""
    if mask is None or (has_zeros and not plain_softmax):
        return attended
    return torch.where(_sees_no_key(mask), torch.nan if plain_softmax else 0.0, attended)


def is_token_major(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether to give the operator [batch, tokens, heads, channels]. It takes either layout, without gaps."""

    def copies(*heads: Tensor) -> list[bool]:
        return [not is_contiguous_or_false(each) for each in heads]

    # Keys and values are the larger, where they differ from the query.
    return copies(*(each.transpose(1, 2) for each in (key, value, query))) < copies(key, value, query) or all(
        copies(key, value)
    )


@lowering(ops.attention, **_FIA)
def fused_infer_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    plain_softmax: bool = False,
) -> Tensor:
    batch, heads, tokens, _ = query.shape
    one_token, masking = is_one(tokens), {}
    if causal and one_token:
        # With one query the operator ignores its causal modes, and that query sees the first key alone.
        key, value = key[:, :, :1], value[:, :, :1]
    by_token = is_token_major(query, key, value)
    if causal and not one_token:
        masking = {"atten_mask": _causal_mask(query.device), "sparse_mode": 2}
    elif mask is not None and not causal:
        # Precision mode 2 gives zeros for a row that sees nothing, and only several queries may ask for it. Heads
        # that share a KV head therefore become its queries, where that takes no copy.
        if one_token and not by_token and not plain_softmax:
            query = query.reshape(batch, key.shape[1], heads // key.shape[1], query.shape[-1])
        masking = {
            "atten_mask": _hidden(mask, [batch, 1, query.shape[2], key.shape[2]]),
            "inner_precise": 0 if is_one(query.shape[2]) else 2,
        }
    attended = vendor.npu_fused_infer_attention_score_v2(
        *((each.transpose(1, 2) if by_token else each).contiguous() for each in (query, key, value)),
        num_query_heads=int(query.shape[1]),
        num_key_value_heads=int(key.shape[1]),
        softmax_scale=scale,
        input_layout="BSND" if by_token else "BNSD" if one_token else "BNSD_BSND",
        **masking,
    )[0]
    attended = attended.view(batch, heads, 1, value.shape[-1]) if one_token else attended.transpose(1, 2)
    return _finished(attended, mask, plain_softmax, has_zeros=not is_one(query.shape[2]))


def _sdpa_result(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    return attention_result(query, value)


def sdpa_body(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    attended = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, is_causal=causal, enable_gqa=True)
    return attended.transpose(1, 2).contiguous().transpose(1, 2)


def sdpa_as_matmuls(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    """For GE, since torchair has no converter for the fused kernel that torch_npu's own would take."""
    queries = query.float().unflatten(1, (key.shape[1], -1))
    scores = (queries @ key.float().mT[:, :, None]).flatten(1, 2) * scale
    if causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        mask = columns <= rows[:, None]
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    weights = scores.softmax(-1) if mask is None else scores.softmax(-1).masked_fill(_sees_no_key(mask), 0)
    attended = (weights.unflatten(1, queries.shape[1:3]) @ value.float()[:, :, None]).flatten(1, 2)
    return attended.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _sdpa_launches(operands: Operands) -> int:
    """torch_npu has a fused kernel for a bool mask or none, and heads of up to 512. Else it runs ATen's math form."""
    query, mask, causal = operands["query"], operands["mask"], operands["causal"]
    _, heads, tokens, head_size = query.shape
    has_bool_mask = mask is not None and mask.dtype == torch.bool
    layout_copy = heads > 1 and tokens > 1
    if (mask is None or has_bool_mask) and head_size <= 512:
        return int(1 + has_bool_mask + 2 * causal + layout_copy)
    casts, repeats = 5 * (query.dtype != torch.float32), 2 * (operands["key"].shape[1] != heads)
    masking = 6 if causal else 4 if has_bool_mask else int(mask is not None)
    return int(9 + casts + repeats + masking + layout_copy)


# Opaque, because which kernels it takes is torch_npu's choice, and a plan made on a CPU would show the CPU's.
sdpa = vendor.define("scaled_dot_product_attention", _sdpa_result, sdpa_body, cost=Cost(launches=_sdpa_launches))


@once_per_step
def _in_dtype(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A finite mask value stays finite, since a row of them is not a row that sees nothing."""
    if mask.dtype == dtype:
        return mask
    return torch.where(mask.isinf(), mask, mask.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)).to(dtype)


@lowering(ops.attention, **_SDPA)
def torch_npu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    plain_softmax: bool = False,
) -> Tensor:
    given = mask
    if mask is not None and mask.is_floating_point():
        mask = _in_dtype(mask, query.dtype)
    batch, heads, tokens, _ = query.shape
    if is_one(tokens) and not causal and (mask is None or is_one(mask.shape[1])):
        # Heads that share a KV head become its tokens, so that no key is repeated. MLA needs that.
        grouped = sdpa(query.reshape(batch, key.shape[1], heads // key.shape[1], -1), key, value, mask, scale, causal)
        return _finished(grouped.reshape(batch, heads, 1, value.shape[-1]), given, plain_softmax)
    return _finished(sdpa(query, key, value, mask, scale, causal), given, plain_softmax)


@lowering(ops.latent_attention, source=f"{_SDPA['source']}, after a copy that joins the cache's two parts")
def joined_latent_attention(
    query: Tensor, rotary_query: Tensor, latents: Tensor, rotary_keys: Tensor, **masking: Any
) -> Tensor:
    return torch_npu_attention(
        torch.cat((query, rotary_query), -1), torch.cat((latents, rotary_keys), -1), latents, **masking
    )
