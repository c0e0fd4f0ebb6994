"""KV caches of one byte a value. Attention widens each key as it reads it."""

from typing import Any

import torch
from torch import Tensor

from ascend_compile.targets.cpu.lowerings import paged

DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_per_token_head": torch.float8_e4m3fn,
    "int8_per_token_head": torch.int8,
}
SCALE_BYTES = 4
"""Where each token and head has a scale of its own, that float32 follows its key, and another its value."""


class QuantizedCache:
    def __init__(self, kv_cache_dtype: str, head_size: int) -> None:
        self._dtype, self._has_own_scales = DTYPES[kv_cache_dtype], kv_cache_dtype.endswith("per_token_head")
        self._largest = 127 if self._dtype == torch.int8 else torch.finfo(self._dtype).max
        self._key_bytes = head_size + SCALE_BYTES * self._has_own_scales
        self._byte_values = torch.arange(256, dtype=torch.uint8, device="cpu").view(self._dtype).float()

    def _halves(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        return kv_cache.view(torch.int8).transpose(1, 2).tensor_split([self._key_bytes], dim=-1)

    def _as_bytes(self, x: Tensor, scale: Tensor) -> Tensor:
        if self._has_own_scales:
            scale = (x.abs().amax(-1, keepdim=True).float() / self._largest).clamp(min=1e-12)
        steps = (x.float() / scale).clamp(-self._largest, self._largest)
        values = (steps.round() if self._dtype == torch.int8 else steps).to(self._dtype).view(torch.int8)
        return torch.cat((values, scale.view(torch.int8)), dim=-1) if self._has_own_scales else values

    def write(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        keys, values = self._halves(kv_cache)
        paged.kv_write(self._as_bytes(key, layer._k_scale), self._as_bytes(value, layer._v_scale), keys, values, slots)

    def operands(self, layer: Any, kv_cache: Tensor) -> dict[str, Tensor]:
        """Of the attention kernel."""
        operands = {"byte_values": self._byte_values}
        for name, half, scale in zip(
            ("key", "value"), self._halves(kv_cache), (layer._k_scale, layer._v_scale), strict=True
        ):
            if self._has_own_scales:
                half, scale = half[..., :-SCALE_BYTES], half[..., -SCALE_BYTES:].view(torch.float32)[..., 0]
            operands |= {f"{name}_cache": half, f"{name}_scales": scale.expand(half.shape[:3])}
        return operands
