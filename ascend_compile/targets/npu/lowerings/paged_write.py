"""Lowerings of the write to a paged cache."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile.rewrite.inline import once_per_step
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.limits import CONTIGUOUS_CACHES, DENSE_PAGES, LARGE_CHIPS

_SCATTER: dict[str, Any] = {
    "chips": LARGE_CHIPS,
    "source": "op-plugin docs, npu_scatter_pa_kv_cache. "
    "vllm-ascend passes slot -1 and strided caches, which they forbid",
}


@lowering(ops.kv_write, modes=("aclgraph", "eager"), needs=[DENSE_PAGES], **_SCATTER)
@lowering(ops.kv_write, modes=["ge"], needs=[CONTIGUOUS_CACHES], **_SCATTER)
def scatter_pa_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    # The default mode is for caches in the NZ format.
    vendor.npu_scatter_pa_kv_cache(
        key.contiguous(), value.contiguous(), key_cache, value_cache, slot_mapping.contiguous(), cache_mode="Norm"
    )


@once_per_step
def _without_padding(slots: Tensor, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: which token's values it writes, the [block, slot] it writes them to, and whether that is real.

    A padding token repeats a real token's write.
    """
    sources = torch.where(slots >= 0, torch.arange(slots.shape[0], device=slots.device), slots.argmax())
    chosen = slots.index_select(0, sources)
    indices = chosen.clamp(min=0)
    return sources, torch.stack((indices // block_size, indices % block_size), dim=-1), (chosen >= 0)[:, None, None]


@lowering(ops.kv_write, source="op-plugin docs, npu_scatter_nd_update_, which takes no index out of range")
def scatter_nd_update(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> None:
    sources, indices, real = _without_padding(slot_mapping, key_cache.shape[1])
    for fresh, cache in ((key, key_cache), (value, value_cache)):
        # In an idle step no token is real, and each writes back what the first slot holds.
        vendor.npu_scatter_nd_update_(cache, indices, torch.where(real, fresh.index_select(0, sources), cache[0, 0]))
