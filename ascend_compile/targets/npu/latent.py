"""Lowerings of latent attention over a paged cache, and of its prolog."""

import math
from typing import Any

import torch
from sympy import Eq
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch import FakeTensor
from ascend_compile.ops.latent import absorbed_queries
from ascend_compile.runtime.lowering import size_symbols
from ascend_compile.targets.npu import matmul, paged, pointwise, vendor
from ascend_compile.targets.npu.attention import FIA_DOCS, dense_slots
from ascend_compile.targets.npu.derived import from_weights
from ascend_compile.targets.npu.inline import once_a_step
from ascend_compile.targets.npu.registry import HALVES, LARGE_CHIPS, lowering, multiple_of, need, one_of

T, N, C, D, K, Q, R, rows, block, pages, window, pairing = size_symbols("T N C D K Q R rows block pages window pairing")

_CONTIGUOUS = need(
    "contiguous caches", lambda call: call["latent_cache"].is_contiguous() and call["rotary_cache"].is_contiguous()
)
_DEEPSEEK_SIZES = [Eq(C, 512), Eq(R, 64)]
_HEADS = one_of(N, 1, 2, 4, 8, 16, 32, 64, 128)
_PAGES = [*_DEEPSEEK_SIZES, multiple_of(block, 16), block <= 1024, Eq(window, 0)]


def _as_batch(query: Tensor) -> Tensor:
    return query[:, None].contiguous()


def _keys_of_each_token(
    query: Tensor, table: Tensor, lengths: Tensor, starts: Tensor, causal: bool
) -> tuple[Tensor, Tensor]:
    """Its row of the block table, and how many keys it sees."""
    request, position, length = paged.tokens_as_rows(lengths, starts, query.shape[0])
    return paged.table_by_token(table, request), paged.visible_length(position) if causal else length


@lowering(
    ops.paged_latent_attention,
    chips=LARGE_CHIPS,
    modes=["ge"],
    dtypes=HALVES,
    needs=[_CONTIGUOUS],
    limits=[*_PAGES, _HEADS],
    source=f"torchair docs, ops.npu_fused_infer_attention_score_v2; {FIA_DOCS}",
)
def tensor_length_latent_attention(
    query: Tensor, rotary_query: Tensor, latents: Tensor, rotary_keys: Tensor, *rest: Any
) -> Tensor:
    table, lengths, starts, scale, causal, _ = rest
    table, lengths = _keys_of_each_token(query, table, lengths, starts, causal)
    attended = vendor.air_fused_infer_attention_score_v2(
        _as_batch(query),
        latents.flatten(2),
        latents.flatten(2),
        query_rope=_as_batch(rotary_query),
        key_rope=rotary_keys.flatten(2),
        actual_seq_kvlen=lengths,
        block_table=table,
        num_query_heads=int(query.shape[1]),
        num_key_value_heads=1,
        softmax_scale=scale,
        input_layout="BSND",
        block_size=int(latents.shape[1]),
    )
    return attended[0].view(query.shape)


@once_a_step
def _every_run(lengths: Tensor, positions: int, run: int) -> tuple[Tensor, Tensor]:
    """The lengths, and for each the runs of keys that it reaches, followed by -1."""
    runs = torch.arange(positions // run, device=lengths.device, dtype=torch.int32)
    return lengths.int(), torch.where(runs * run < lengths[:, None], runs, -1)[:, None, None]


def _sparse_attention(
    run: int, query: Tensor, rotary_query: Tensor, latents: Tensor, rotary_keys: Tensor, *rest: Any
) -> Tensor:
    table, lengths, starts, scale, causal, _ = rest
    table, lengths = _keys_of_each_token(query, table, lengths, starts, causal)
    lengths, chosen = _every_run(lengths, table.shape[1] * latents.shape[1], run)
    attended = vendor.npu_sparse_flash_attention(
        _as_batch(query),
        latents,
        latents,
        chosen,
        scale,
        block_table=table,
        actual_seq_lengths_kv=lengths,
        query_rope=_as_batch(rotary_query),
        key_rope=rotary_keys,
        sparse_block_size=run,
        layout_kv="PA_BSND",
        attention_mode=2,
    )
    return attended[0].view(query.shape)


_SPARSE: dict[str, Any] = {
    "modes": ("aclgraph", "eager"),
    "dtypes": HALVES,
    "needs": [_CONTIGUOUS],
    "note": "Latent attention is the sparse operator with every key chosen, which reads its lengths from the device.",
    "source": "op-plugin docs, npu_sparse_flash_attention. No use of it as dense attention is known",
}


@lowering(ops.paged_latent_attention, chips=("A2", "A3"), limits=[*_PAGES, _HEADS], **_SPARSE)
def sparse_attention_to_every_block(query: Tensor, rotary_query: Tensor, latents: Tensor, *rest: Any) -> Tensor:
    return _sparse_attention(math.gcd(int(latents.shape[1]), 128), query, rotary_query, latents, *rest)


@lowering(ops.paged_latent_attention, chips=["A5"], limits=[*_PAGES, N <= 128], **_SPARSE)
def sparse_attention_to_every_key(*args: Any) -> Tensor:
    return _sparse_attention(1, *args)


@lowering(
    ops.paged_latent_attention,
    limits=[T * pages * block * C <= 2**28],
    last_resort=True,
    note=paged.GATHERING_NOTE,
    source="ATen",
)
def gathered_latent_attention(
    query: Tensor, rotary_query: Tensor, latents: Tensor, rotary_keys: Tensor, *rest: Any
) -> Tensor:
    table, lengths, starts, scale, causal, window = rest
    hidden, *keys = paged.gather_for_each_token(query, table, lengths, starts, causal, window, latents, rotary_keys)
    return paged.attend_to_gathered(torch.cat((query, rotary_query), -1), torch.cat(keys, -1), keys[0], hidden, scale)


@from_weights
def _transposed_to_nz(weight: Tensor) -> Tensor:
    columns = weight.t().contiguous()
    # The format changes neither shape nor values, and only a card has it.
    on_card = columns.device.type == "npu" and not isinstance(columns, FakeTensor)
    return vendor.load_torch_npu().npu_format_cast(columns, vendor.FRACTAL_NZ) if on_card else columns


@once_a_step
def _in_shape(metadata: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return metadata.to(dtype).reshape(shape).contiguous()


def _has_small_blocks(call: ops.Call) -> bool:
    size = call["latent_cache"].shape[call["x"].dim() - 1]
    return bool(size % 16 == 0 and (call["x"].dim() == 3 or size <= 1024))


_PROLOG: dict[str, Any] = {"limits": [*_DEEPSEEK_SIZES, Eq(pairing, ops.NEIGHBOURS_TO_HALVES), rows > 0]}
_ONE_DTYPE = need(
    "weights of the input's dtype",
    lambda call: all(each is None or each.dtype == call.dtype for each in call.args[1:7]),
)
_PROLOG_V3: dict[str, Any] = {
    "chips": LARGE_CHIPS,
    "limits": [
        *_PROLOG["limits"],
        one_of(K, 1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192),
        one_of(Q, 1536, 2048),
        one_of(D, 128, 192),
        _HEADS,
    ],
    "source": "op-plugin docs, npu_mla_prolog_v3. They forbid slot -1, which vllm-ascend passes for padding",
}
_V3_NEEDS = [
    matmul.FROZEN,
    need("bfloat16", lambda call: call.dtype == torch.bfloat16),
    _ONE_DTYPE,
    _CONTIGUOUS,
    need("blocks of a multiple of 16 slots, up to 1024", _has_small_blocks),
]


@lowering(ops.mla_prolog, modes=("aclgraph", "eager"), needs=_V3_NEEDS, **_PROLOG_V3)
@lowering(
    ops.mla_prolog,
    modes=["ge"],
    needs=[*_V3_NEEDS, need("a paged cache", lambda call: call["x"].dim() == 2)],
    **_PROLOG_V3,
)
def mla_prolog_v3(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    query_down, query_norm, query_up, key_up, kv_down, kv_norm, cos, sin, *caches, places, query_eps, kv_eps, _, _ = (
        args
    )
    flat = matmul.as_matrix(x).contiguous()
    if x.dim() == 3:
        places = dense_slots(places, x.shape[0], caches[0].shape[2])
        caches = [each.view(-1, 16, 1, each.shape[-1]) for each in caches]
    query, rotary, *_ = vendor.npu_mla_prolog_v3(
        flat,
        _transposed_to_nz(query_down),
        _transposed_to_nz(query_up),
        matmul.contiguous_weight(key_up),
        _transposed_to_nz(kv_down),
        query_norm,
        kv_norm,
        *(_in_shape(each, [flat.shape[0], 64], x.dtype) for each in (sin, cos)),
        *caches,
        cache_index=_in_shape(places, [flat.shape[0]], torch.int64),
        rmsnorm_epsilon_cq=query_eps,
        rmsnorm_epsilon_ckv=kv_eps,
    )
    return query.view(*x.shape[:-1], *query.shape[1:]), rotary.view(*x.shape[:-1], *rotary.shape[1:])


_QUERY_ROUTES = {
    ops.linear: matmul.matmul,
    ops.rms_norm: pointwise.rms_norm,
    ops.rope: pointwise.rotary_mul,
    ops.head_linear: matmul.batch_matmul,
}


@lowering(
    ops.mla_prolog,
    chips=("A2", "A3"),
    dtypes=HALVES,
    needs=[_ONE_DTYPE, _CONTIGUOUS],
    source="op-plugin docs, npu_kv_rmsnorm_rope_cache. Its second version declares its writes",
    **_PROLOG,
)
def kv_rmsnorm_rope_cache(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, kv_down, kv_norm, cos, sin, latents, rotary_keys, places, _, kv_eps, _, _ = args
    is_paged = x.dim() == 2
    batch, tokens = (x.shape[0], 1) if is_paged else x.shape[:2]
    vendor.npu_kv_rmsnorm_rope_cache_v2(
        matmul.matmul(x, kv_down, None).view(batch, 1, tokens, 576),
        kv_norm,
        *(_in_shape(each, [batch, 1, tokens, 64], x.dtype) for each in (cos, sin)),
        _in_shape(places, [batch], torch.int64)
        if is_paged
        else _in_shape(places.expand(batch, tokens), [batch, tokens], torch.int64),
        rotary_keys,
        latents,
        epsilon=kv_eps,
        cache_mode="PA" if is_paged else "Norm",
    )
    return absorbed_queries(lambda op, *operands: _QUERY_ROUTES[op](*operands), x, *args)  # type: ignore[operator]
