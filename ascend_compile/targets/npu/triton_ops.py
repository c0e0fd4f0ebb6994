"""Our Triton kernels as operators. Triton is imported at the first launch, so a graph can be planned without it."""

import functools
from typing import Any

from torch import Tensor

from ascend_compile.targets.npu.vendor import define


@functools.cache
def _core_counts(device_index: int) -> dict[str, int]:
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


def _attention(query: Tensor, *rest: Any) -> Tensor:
    from ascend_compile.targets.npu.kernels import paged_attention

    return paged_attention.attend(query, *rest, **_core_counts(query.device.index))


paged_attention = define("triton_paged_attention", _attention_result, _attention)
