"""Lowerings of MLA's prolog."""

from typing import Any

import torch
from sympy import Eq
from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.mla import absorbed_queries
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.targets.limits import FLOAT16S, multiple_of, need, one_of, size_symbols
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import LARGE_CHIPS, dense_pages
from ascend_compile.targets.npu.lowerings import matmul, norm, rotary
from ascend_compile.targets.npu.lowerings.dense_write import checked_positions, dense_slots
from ascend_compile.targets.npu.lowerings.mla import CONTIGUOUS, DEEPSEEK_SIZES, HEADS
from ascend_compile.targets.npu.runtime import formats

D, K, N, Q, block, rows, rope_style = size_symbols("D K N Q block rows rope_style")


@once_per_step
def _in_shape(metadata: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return metadata.to(dtype).reshape(shape).contiguous()


def _has_small_blocks(call: ops.Call) -> bool:
    size = call["latent_cache"].shape[call["x"].dim() - 1]
    return bool(size % 16 == 0 and (call["x"].dim() == 3 or size <= 1024))


_PROLOG_LIMITS = [*DEEPSEEK_SIZES, Eq(rope_style, ops.INTERLEAVED_TO_NEOX), rows > 0]
_WEIGHTS = ("query_down", "query_norm", "query_up", "key_up", "kv_down", "kv_norm")
_ONE_DTYPE = need(
    "weights of the input's dtype",
    lambda call: all(call[name] is None or call[name].dtype == call.dtype for name in _WEIGHTS),
)
_DENSE_PAGES = dense_pages("latent_cache", "rotary_cache")
_PAGED_OR_CONTIGUOUS = need(
    "contiguous caches, or paged ones with contiguous blocks",
    lambda call: not (_DENSE_PAGES if call["x"].dim() == 2 else CONTIGUOUS)(call),
)
_V3_SIZES = [
    one_of(K, 1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192),
    one_of(Q, 1536, 2048),
    one_of(D, 128, 192),
    HEADS,
]
_V3_SOURCE = "op-plugin docs, npu_mla_prolog_v3. They forbid slot -1, which vllm-ascend passes for padding"
_PROLOG_V3: dict[str, Any] = {"chips": LARGE_CHIPS, "limits": [*_PROLOG_LIMITS, *_V3_SIZES], "source": _V3_SOURCE}
_V3_NEEDS = [
    matmul.FROZEN,
    need("bfloat16", lambda call: call.dtype == torch.bfloat16),
    _ONE_DTYPE,
    need("blocks of a multiple of 16 slots, up to 1024", _has_small_blocks),
]


@lowering(ops.mla_prolog, modes=("aclgraph", "eager"), needs=[*_V3_NEEDS, _PAGED_OR_CONTIGUOUS], **_PROLOG_V3)
@lowering(
    ops.mla_prolog,
    modes=["ge"],
    needs=[*_V3_NEEDS, CONTIGUOUS, need("a paged cache", lambda call: call["x"].dim() == 2)],
    **_PROLOG_V3,
)
def mla_prolog_v3(
    x: Tensor,
    query_down: Tensor,
    query_norm: Tensor,
    query_up: Tensor,
    key_up: Tensor,
    kv_down: Tensor,
    kv_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    slot_mapping: Tensor,
    query_eps: float,
    kv_eps: float,
) -> tuple[Tensor, Tensor]:
    caches = [latent_cache, rotary_cache]
    flat = matmul.as_matrix(x).contiguous()
    if x.dim() == 3:
        slot_mapping = dense_slots(slot_mapping, x.shape[0], caches[0].shape[2])
        caches = [each.view(-1, 16, 1, each.shape[-1]) for each in caches]
    query, rotated, *_ = vendor.npu_mla_prolog_v3(
        flat,
        formats.transposed_to_nz(query_down),
        formats.transposed_to_nz(query_up),
        matmul.contiguous_weight(key_up),
        formats.transposed_to_nz(kv_down),
        matmul.contiguous_weight(query_norm),
        matmul.contiguous_weight(kv_norm),
        *(_in_shape(each, [flat.shape[0], 64], x.dtype) for each in (sin, cos)),
        *caches,
        cache_index=_in_shape(slot_mapping, [flat.shape[0]], torch.int64),
        rmsnorm_epsilon_cq=query_eps,
        rmsnorm_epsilon_ckv=kv_eps,
    )
    return query.view(*x.shape[:-1], *query.shape[1:]), rotated.view(*x.shape[:-1], *rotated.shape[1:])


@lowering(
    ops.prepared_mla_prolog,
    chips=LARGE_CHIPS,
    modes=("aclgraph", "eager"),
    dtypes=(torch.bfloat16, torch.int8),
    needs=[need("a bfloat16 cache", lambda call: call["latent_cache"].dtype == torch.bfloat16), _DENSE_PAGES],
    limits=[*DEEPSEEK_SIZES, *_V3_SIZES, multiple_of(block, 16), block <= 1024, rows > 0],
    source=_V3_SOURCE,
)
def prepared_mla_prolog_v3(x: Tensor, x_scales: Tensor | None, **operands: Any) -> tuple[Tensor, Tensor]:
    """A graph must be given weights that are in the NZ format."""
    query_down, query_up, kv_down = (formats.to_nz(operands[name]) for name in ("query_down", "query_up", "kv_down"))
    query, rotated, *_ = vendor.npu_mla_prolog_v3(
        *(x.contiguous(), query_down, query_up, operands["key_up"].contiguous(), kv_down),
        *(operands[name].contiguous() for name in ("query_norm", "kv_norm", "sin", "cos")),
        *(operands["latent_cache"], operands["rotary_cache"]),
        cache_index=_in_shape(operands["slot_mapping"], [x.shape[0]], torch.int64),
        rmsnorm_epsilon_cq=operands["query_eps"],
        rmsnorm_epsilon_ckv=operands["kv_eps"],
        dequant_scale_x=x_scales,
        dequant_scale_w_dq=operands["query_down_scales"],
        dequant_scale_w_uq_qr=operands["query_up_scales"],
        dequant_scale_w_dkv_kr=operands["kv_down_scales"],
        weight_quant_mode=0 if x_scales is None else 2,
    )
    return query, rotated


_QUERY_ROUTES: dict[ops.Op, Any] = {
    ops.linear: matmul.matmul,
    ops.rms_norm: norm.rms_norm,
    ops.rope: rotary.rotary_mul,
    ops.head_linear: matmul.batch_matmul,
}


@lowering(
    ops.mla_prolog,
    chips=("A2", "A3"),
    dtypes=FLOAT16S,
    needs=[_ONE_DTYPE, CONTIGUOUS],
    source="op-plugin docs, npu_kv_rmsnorm_rope_cache. Its second version declares its writes. They ask for a block "
    "for each token, which vllm-ascend's prefills do not have",
    # The queries take npu_rotary_mul.
    limits=[*_PROLOG_LIMITS, N < 1000],
)
def kv_rmsnorm_rope_cache(
    x: Tensor,
    kv_down: Tensor,
    kv_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    slot_mapping: Tensor,
    kv_eps: float,
    **operands: Any,
) -> tuple[Tensor, Tensor]:
    is_paged = x.dim() == 2
    batch, tokens = (x.shape[0], 1) if is_paged else x.shape[:2]
    if not is_paged:
        slot_mapping = checked_positions(slot_mapping, latent_cache.shape[2]).expand(batch, tokens)
    vendor.npu_kv_rmsnorm_rope_cache_v2(
        matmul.matmul(x, kv_down, None).view(batch, 1, tokens, 576),
        kv_norm,
        *(_in_shape(each, [batch, 1, tokens, 64], x.dtype) for each in (cos, sin)),
        _in_shape(slot_mapping, list(slot_mapping.shape), torch.int64),
        rotary_cache,
        latent_cache,
        epsilon=kv_eps,
        cache_mode="PA" if is_paged else "Norm",
    )
    return absorbed_queries(lambda op, *args: _QUERY_ROUTES[op](*args), x, cos=cos, sin=sin, **operands)
