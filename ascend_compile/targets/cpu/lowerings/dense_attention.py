"""Attention over dense keys and values, and the write to a dense cache."""

from typing import Any

from torch import Tensor

from ascend_compile import ops
from ascend_compile.ops.dense_attention import attention_result
from ascend_compile.targets.cpu.graph import launch
from ascend_compile.targets.cpu.operands import dense_rows, native_lowering, never_copied
from ascend_compile.targets.limits import need

_HAS_HEADS = need("at least one head", lambda call: call["query"].shape[1] != 0)
_CACHES = never_copied("key_cache", "value_cache")


def _token_major(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: each.transpose(1, 2) for name, each in tensors.items() if each is not None}


def _attend(
    mask: Tensor | None,
    scale: float,
    causal: bool,
    plain_softmax: bool,
    positions: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float = 0.0,
    **heads: Tensor,
) -> Tensor:
    """`heads` are the kernel's queries, keys and values, each [batch, head, token, channel]."""
    query, heads = heads["query"], {name: dense_rows(each) for name, each in heads.items()}
    out = attention_result(query, heads["value_cache"])
    mask = None if mask is None else mask.expand(*query.shape[:3], heads["key_cache"].shape[2])
    tensors = _token_major(out=out, mask=mask, **heads)
    scores = {"scale": scale, "causal": causal, "plain_softmax": plain_softmax, "softcap": softcap}
    launch("attention", **tensors, positions=positions, sinks=dense_rows(sinks), **scores)
    return out


@native_lowering(ops.attention, _HAS_HEADS)
def attention(key: Tensor, value: Tensor, **operands: Any) -> Tensor:
    return _attend(key_cache=key, value_cache=value, **operands)


@native_lowering(ops.latent_attention, _HAS_HEADS)
def latent_attention(latents: Tensor, **operands: Any) -> Tensor:
    return _attend(key_cache=latents, value_cache=latents, **operands)


@native_lowering(ops.attention_kv_write, _HAS_HEADS, _CACHES)
def attention_kv_write(**operands: Any) -> Tensor:
    return _attend(**operands)


@native_lowering(ops.dense_write, _CACHES)
def dense_write(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, positions: Tensor) -> None:
    tensors = _token_major(key=dense_rows(key), value=dense_rows(value), key_cache=key_cache, value_cache=value_cache)
    launch("dense_write", **tensors, positions=positions)
