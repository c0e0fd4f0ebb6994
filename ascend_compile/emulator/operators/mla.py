"""The operators of MLA: its prolog, and sparse attention over its cache."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ascend_compile.emulator.errors import CardError
from ascend_compile.emulator.operators.attention import MLA_HEADS, attend
from ascend_compile.emulator.operators.formats import FRACTAL_NZ, format_of
from ascend_compile.emulator.operators.kv_cache import read_pages, write_slots
from ascend_compile.emulator.operators.norm import normalised
from ascend_compile.emulator.operators.registry import (
    CARD_CHECKS,
    FLOAT16S,
    RETURNED_OPERANDS,
    covers_only,
    is_chip,
    require,
    require_contiguous,
    require_dense_pages,
    stand_in,
)
from ascend_compile.emulator.operators.rotary import interleaved_rope_in_neox_order

_KV_LORA_RANK, _ROTARY_DIM = 512, 64


@stand_in("npu::npu_kv_rmsnorm_rope_cache_v2")
def write_latents(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    rotary_cache: Tensor,
    latent_cache: Tensor,
    *,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor]:
    covers_only(cache_mode in ("Norm", "PA", "PA_BNSD"), "caches in the ND format")
    require(kv.shape[1::2] == (1, _KV_LORA_RANK + _ROTARY_DIM), "an input of [batch, 1, tokens, 576]")
    require(cos.shape == sin.shape == (*kv.shape[:3], _ROTARY_DIM), "cos and sin for each token")
    operands = (kv, gamma, cos, sin, rotary_cache, latent_cache)
    require(kv.dtype in FLOAT16S and all(each.dtype == kv.dtype for each in operands), "float16 or bfloat16 throughout")
    require(index.dtype == torch.int64, "int64 slots")
    require_dense_pages(k_cache=rotary_cache, ckv_cache=latent_cache)
    rotary_key = interleaved_rope_in_neox_order(kv[..., _KV_LORA_RANK:], cos, sin).to(kv.dtype)
    latent = normalised(kv[..., :_KV_LORA_RANK], gamma, epsilon)[0].to(kv.dtype)
    for cache, fresh in ((rotary_cache, rotary_key), (latent_cache, latent)):
        if cache_mode == "Norm":
            require(((index >= 0) & (index < cache.shape[2])).all(), "positions inside the cache")
            cache[torch.arange(len(kv))[:, None], 0, index] = fresh[:, 0]
        else:
            require(cache.shape[2] == 1, "paged caches of one head")
            write_slots(cache, index.flatten(), fresh.flatten(0, 2)[:, None])
    return rotary_key, latent


@stand_in()
def npu_kv_rmsnorm_rope_cache(
    *operands: Tensor, epsilon: float = 1e-5, cache_mode: str = "Norm", is_output_kv: bool = False
) -> tuple[Tensor, ...]:
    return torch.empty(0), torch.empty(0), *write_latents(*operands, epsilon=epsilon, cache_mode=cache_mode)


RETURNED_OPERANDS["npu::npu_kv_rmsnorm_rope_cache"] = ("k_cache", "ckv_cache")


@stand_in()
def npu_mla_prolog_v3(
    x: Tensor,
    query_down: Tensor,
    query_up: Tensor,
    key_up: Tensor,
    kv_down: Tensor,
    query_gamma: Tensor,
    kv_gamma: Tensor,
    sin: Tensor,
    cos: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    *,
    cache_index: Tensor,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    weight_quant_mode: int = 0,
) -> tuple[Tensor, ...]:
    covers_only(weight_quant_mode in (0, 2) and x.dim() == 2, "[tokens, channels], with all weights quantised or none")
    dtype = torch.int8 if weight_quant_mode else torch.bfloat16
    require(x.dtype == query_down.dtype == query_up.dtype == kv_down.dtype == dtype, f"{dtype} tokens and weights")

    def project(rows: Tensor, row_scales: Tensor | None, weight: Tensor, scales: Tensor | None) -> Tensor:
        if not weight_quant_mode:
            return rows.float() @ weight.float()
        assert row_scales is not None and scales is not None
        require((row_scales.shape, scales.shape) == ((len(rows), 1), (1, weight.shape[1])), "scales of 2 dimensions")
        require(row_scales.dtype == scales.dtype == torch.float32, "float32 scales")
        return (rows.double() @ weight.double()).float() * row_scales * scales

    require_contiguous(
        token_x=x, weight_uk=key_up, gamma_cq=query_gamma, gamma_ckv=kv_gamma, rope_sin=sin, rope_cos=cos
    )
    require(x.shape[1] in (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192), "one of its listed hidden sizes")
    require(query_down.shape[1] in (1536, 2048), "a query rank of 1536 or 2048")
    require(len(key_up) in MLA_HEADS, "a power of two of heads, up to 128")
    require(key_up.shape[1] in (128, 192), "heads of 128 or 192 channels beside the rotary ones")
    require(key_up.dtype == query_gamma.dtype == cos.dtype == torch.bfloat16, "bfloat16 for all that is not quantised")
    _require_small_blocks(latent_cache)
    low_rank = normalised(project(x, dequant_scale_x, query_down, dequant_scale_w_dq), query_gamma, rmsnorm_epsilon_cq)[
        0
    ]
    low_rank_scales = low_rank.abs().amax(-1, keepdim=True) / 127
    low_rank = (low_rank / low_rank_scales).nan_to_num().round() if weight_quant_mode else low_rank
    heads = project(low_rank, low_rank_scales, query_up, dequant_scale_w_uq_qr).unflatten(1, (len(key_up), -1))
    query = torch.einsum("tnd,ndc->tnc", heads[..., :-_ROTARY_DIM], key_up.float())
    rotary_query = interleaved_rope_in_neox_order(heads[..., -_ROTARY_DIM:], cos[:, None], sin[:, None])
    kv = project(x, dequant_scale_x, kv_down, dequant_scale_w_dkv_kr).to(cos.dtype)
    kv, cos, sin = (each[:, None, None] for each in (kv, cos, sin))
    write_latents(
        kv, kv_gamma, cos, sin, cache_index, rotary_cache, latent_cache, epsilon=rmsnorm_epsilon_ckv, cache_mode="PA"
    )
    return query.to(cos.dtype), rotary_query.to(cos.dtype), *[torch.empty(0)] * 3


def _require_small_blocks(cache: Tensor) -> None:
    require(cache.shape[1] % 16 == 0 and cache.shape[1] <= 1024, "blocks of a multiple of 16 slots, up to 1024")


def _require_nz_weights(
    x: Tensor, query_down: Tensor, query_up: Tensor, _: Tensor, kv_down: Tensor, *rest: Any, **options: Any
) -> None:
    if any(format_of(weight) != FRACTAL_NZ for weight in (query_down, query_up, kv_down)):
        raise CardError("npu::npu_mla_prolog_v3 needs its three projections' weights in the NZ format.")


CARD_CHECKS["npu::npu_mla_prolog_v3"] = _require_nz_weights


@stand_in()
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale: float,
    *,
    block_table: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    sparse_block_size: int = 1,
    layout_kv: str = "BSND",
    attention_mode: int = 0,
) -> tuple[Tensor, ...]:
    covers_only((layout_kv, attention_mode, query.shape[1]) == ("PA_BSND", 2, 1), "paged MLA with one query an entry")
    require_contiguous(
        query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope, sparse_indices=sparse_indices
    )
    require(query.dtype in FLOAT16S and query.dtype == key.dtype == value.dtype, "float16 or bfloat16 throughout")
    require((*key.shape[2:], key_rope.shape[3]) == (1, _KV_LORA_RANK, _ROTARY_DIM), "one KV head of 512 + 64 channels")
    _require_small_blocks(key)
    if is_chip("A5"):
        require(query.shape[2] <= 128 and sparse_block_size == 1, "at most 128 heads, and single keys chosen")
    else:
        require(query.shape[2] in MLA_HEADS, "a power of two of heads, up to 128")
    require(
        128 % sparse_block_size == key.shape[1] % sparse_block_size == 0, "sparse blocks that divide a page and 128"
    )
    require(sparse_indices.dtype == actual_seq_lengths_kv.dtype == torch.int32, "int32 indices and lengths")
    results = []
    for entry, length in enumerate(actual_seq_lengths_kv.tolist()):
        blocks = itertools.takewhile(lambda block: block >= 0, sparse_indices[entry, 0, 0].tolist())
        chosen = [block * sparse_block_size + slot for block in blocks for slot in range(sparse_block_size)]
        chosen = [position for position in chosen if position < length]
        keys, rotary_keys, values = (
            read_pages(each, block_table[entry], length)[chosen] for each in (key, key_rope, value)
        )
        whole_query = torch.cat((query[entry], query_rope[entry]), -1)
        results.append(attend(whole_query, torch.cat((keys, rotary_keys), -1), values, scale)[0])
    return torch.stack(results), torch.empty(0), torch.empty(0)
