"""Read what our attention op needs from one of vLLM's layers and from the current step."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context

from ascend_compile.integrations.vllm.cpu.attention import Impl, split_cache


@dataclass(frozen=True)
class AttentionLayer:
    name: str

    @property
    def _metadata(self) -> Any:
        return get_attention_context(self.name)[0]

    @property
    def _layer(self) -> Any:
        return get_attention_context(self.name)[1]

    def obstacle(self) -> str | None:
        """Why this layer's attention is not plain enough to be our op."""
        if type(self._layer.impl) is not Impl:
            return f"{type(self._layer).__name__} has an attention implementation of its own"
        return None

    @property
    def cache_owner(self) -> str | None:
        """The layer whose cache this one reads, or None if it attends to this step's tokens alone."""
        return (self._layer.kv_sharing_target_layer_name or self.name) if self._layer.impl.cached else None

    def cache(self, index: int) -> Tensor:
        return split_cache(self._layer.kv_cache, self._layer.head_size)[index]

    def slots(self) -> Tensor:
        return get_attention_context(self.name)[3]

    def block_table(self) -> Tensor:
        return self._metadata.block_table

    def lengths(self) -> Tensor:
        return self._metadata.seq_lens

    def query_starts(self) -> Tensor:
        return self._metadata.query_start_loc

    def sinks(self) -> Tensor | None:
        return self._layer.impl.sinks

    def scalars(self) -> tuple[float, bool, int, float]:
        return self._layer.impl.scalars(self._metadata)
