"""Our Triton kernels as operators. Triton is imported at the first launch, so a graph can be planned without it."""

import functools
from typing import Any

from torch import Tensor

from ascend_compile.targets.npu.vendor import define


@functools.cache
def _core_counts(device_index: int) -> dict[str, Any]:
    from triton.runtime import driver

    properties = driver.active.utils.get_device_properties(device_index)
    return {"cores": properties["num_aicore"], "vector_cores": properties["num_vectorcore"]}


def _attention_result(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
) -> Tensor:
    return query.new_empty((*query.shape[:2], value_cache.shape[-1]))


def _attention(*args: Any, **rotary: Any) -> Tensor:
    from ascend_compile.targets.npu.kernels import paged_attention

    return paged_attention.attend(*args, **rotary, **_core_counts(args[0].device.index))


def _latent_attention_result(
    query: Tensor,
    rotary_query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    return query.new_empty(query.shape)


def _latent_attention(query: Tensor, rotary_query: Tensor, latents: Tensor, rotary_cache: Tensor, *rest: Any) -> Tensor:
    *metadata, scale, causal, window = rest
    rotary = rotary_query, rotary_cache
    return _attention(query, latents, latents, *metadata, None, scale, causal, window, 0.0, rotary=rotary)


def with_dense_rows(x: Any) -> Any:
    """The kernels take any strides but the last."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


paged_attention = define("triton_paged_attention", _attention_result, _attention)
paged_latent_attention = define("triton_paged_latent_attention", _latent_attention_result, _latent_attention)
