"""The two flash-attention packages, which need CANN to install.

SIGNATURES READ, NOT RUN: those of flash_attn_npu_3 are from its source at version 0.3.0, and those of
cann_ops_transformer from its API document. Parameters that we never pass are left out.
As on a device, attention here follows its schedule, so a stale schedule gives wrong numbers.
"""

import importlib.machinery
import sys
import types

import torch

from tests.npu.stand_ins import UNLIMITED, assert_compressed_causal, band, paged, softmax_attention


def _attend_by_schedule(q, k_cache, v_cache, table, starts, lengths, scale, left, right, **variants):
    out = torch.full_like(q, torch.nan)
    for request, length in enumerate(lengths):
        rows = slice(starts[request], starts[request + 1])
        k, v = (paged(cache, table[request], length, cache.shape[2]) for cache in (k_cache, v_cache))
        out[rows] = softmax_attention(q[rows], k, v, scale, band(len(q[rows]), length, left, right), **variants)
    return out


def _int32(*tensors):
    assert all(each.dtype == torch.int32 for each in tensors)


def get_scheduler_metadata(
    batch_size,
    max_seqlen_q,
    max_seqlen_k,
    num_heads_q,
    num_heads_kv,
    headdim,
    cache_seqlens,
    qkv_dtype=torch.bfloat16,
    *,
    cu_seqlens_q=None,
    page_size=None,
    causal=False,
    window_size=(-1, -1),
    has_softcap=False,
    num_splits=0,
):
    _int32(cache_seqlens, cu_seqlens_q)
    assert len(cache_seqlens) == batch_size == len(cu_seqlens_q) - 1 and cu_seqlens_q.diff().max() <= max_seqlen_q
    assert cache_seqlens.max() <= max_seqlen_k
    CALLS.append("schedule")
    header = [batch_size, num_heads_q, num_heads_kv, headdim, page_size, causal, *window_size, has_softcap]
    return torch.cat((torch.tensor(header, dtype=torch.int32), cache_seqlens)).view(torch.uint8)


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens=None,
    page_table=None,
    cu_seqlens_q=None,
    max_seqlen_q=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    scheduler_metadata=None,
    num_splits=0,
):
    _int32(cache_seqlens, page_table, cu_seqlens_q)
    CALLS.append("attention")
    batch, *plan = scheduler_metadata.view(torch.int32).tolist()
    assert plan[:8] == [q.shape[1], *k_cache.shape[2:], k_cache.shape[1], causal, *window_size, softcap > 0]
    left, right = (UNLIMITED if side < 0 else side for side in window_size)
    arguments = (page_table, cu_seqlens_q.tolist(), plan[8 : 8 + batch], softmax_scale, left, 0 if causal else right)
    return _attend_by_schedule(q, k_cache, v_cache, *arguments, softcap=softcap)


def flash_attn_metadata(
    num_heads_q,
    num_heads_kv,
    head_dim,
    *,
    cu_seqlens_q,
    seqused_kv,
    mask_mode,
    win_left,
    win_right,
    layout_q,
    layout_kv,
    layout_out,
):
    _int32(cu_seqlens_q, seqused_kv)
    assert (layout_q, layout_kv, layout_out) == ("TND", "PA_BBND", "TND") and (seqused_kv > 0).all()
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in (cu_seqlens_q, seqused_kv))
    CALLS.append("schedule")
    return torch.cat(
        (
            torch.tensor([num_heads_q, num_heads_kv, head_dim, mask_mode, win_left, win_right], dtype=torch.int32),
            seqused_kv,
        )
    )


def flash_attn(
    q,
    k,
    v,
    block_table=None,
    cu_seqlens_q=None,
    *,
    seqused_kv=None,
    sinks=None,
    metadata=None,
    softmax_scale=1.0,
    mask_mode=0,
    attn_mask=None,
    win_left=-1,
    win_right=-1,
    layout_q="BSND",
    layout_kv="BSND",
    layout_out="BSND",
):
    _int32(block_table, cu_seqlens_q, seqused_kv, metadata)
    assert (layout_q, layout_kv, layout_out) == ("TND", "PA_BBND", "TND") and (
        sinks is None or sinks.dtype == torch.float32
    )
    assert metadata[:6].tolist() == [q.shape[1], *k.shape[2:], mask_mode, win_left, win_right]
    CALLS.append("attention")
    if mask_mode:
        assert attn_mask.dtype == torch.int8
        assert_compressed_causal(attn_mask)
    sides = {0: (UNLIMITED, UNLIMITED), 3: (UNLIMITED, 0), 4: (win_left, win_right)}[mask_mode]
    arguments = (block_table, cu_seqlens_q.tolist(), metadata[6 : 6 + len(seqused_kv)].tolist(), softmax_scale, *sides)
    return _attend_by_schedule(q, k, v, *arguments, sinks=sinks), torch.zeros(1)


CALLS = []
_PACKAGES = {
    "flash_attn_npu_3": (get_scheduler_metadata, flash_attn_with_kvcache),
    "cann_ops_transformer": (),
    "cann_ops_transformer.ops": (flash_attn_metadata, flash_attn),
}


def install(monkeypatch):
    """Returns the list to which each call is added."""
    for name, functions in _PACKAGES.items():
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        vars(module).update({function.__name__: function for function in functions})
        monkeypatch.setitem(sys.modules, name, module)
    CALLS.clear()
    return CALLS
