"""Read what our attention op needs from one of vLLM's layers and from the current step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.attention.backend import AttentionType

from ascend_compile.errors import AscendCompileError
from ascend_compile.targets.lowering import Lowering


def wrong_results(layer_name: str, fault: str, why_not_ours: str) -> AscendCompileError:
    return AscendCompileError(
        f"This model cannot be served rightly: {fault}, and {layer_name} cannot take our attention: {why_not_ours}."
    )


@dataclass(frozen=True)
class AttentionLayer(ABC):
    """Each platform's attention backend keeps these in places of its own."""

    name: str

    @property
    def metadata(self) -> Any:
        return get_attention_context(self.name)[0]

    @property
    def module(self) -> Any:
        return get_attention_context(self.name)[1]

    @property
    def cache_owner(self) -> str | None:
        """The layer whose cache this one reads, or None if it attends to this step's tokens alone."""
        if self.module.attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY):
            return None
        return self.module.kv_sharing_target_layer_name or self.name

    def slots(self) -> Tensor:
        return get_attention_context(self.name)[3]

    def positions(self) -> Tensor:
        """Needed only where the platform hides RoPE inside its op for MLA."""
        raise NotImplementedError

    def sinks(self) -> Tensor | None:
        return self.module.impl.sinks

    def reason_against(self, route: Lowering) -> str | None:
        """Why the platform's own attention is better than this route of ours."""
        return None

    def forced_route(self) -> str | None:
        """The route that the user has chosen for this kind of attention."""
        return None

    def is_captured_as_it_is(self) -> bool:
        """Whether the platform's attention has a feature that our op lacks, and reads its lengths on the device."""
        return False

    def platform_fault(self) -> str | None:
        """What the platform's own attention gets wrong for this layer."""
        return None

    @abstractmethod
    def refusal(self) -> str | None:
        """Why this layer's attention is not plain enough to be our op."""

    @abstractmethod
    def cache(self, index: int) -> Tensor:
        """The keys at 0, and the values at 1."""

    @abstractmethod
    def block_table(self) -> Tensor: ...

    @abstractmethod
    def lengths(self) -> Tensor: ...

    @abstractmethod
    def query_starts(self) -> Tensor: ...

    @abstractmethod
    def scalars(self) -> tuple[float, bool, int, float]:
        """The scale, whether it is causal, the window and the softcap."""
