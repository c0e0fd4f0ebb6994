"""Read what our attention op needs from one of vLLM's layers and from the current step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.attention.backend import AttentionType

from ascend_compile import ops
from ascend_compile.diagnostics.report import LayerPlan
from ascend_compile.errors import AscendCompileError
from ascend_compile.foreign import read
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.served import PagedLayer, largest_uncached_call
from ascend_compile.targets.target import Target


def attention_names(config: VllmConfig) -> list[str]:
    modules = config.compilation_config.static_forward_context
    return [name for name, each in modules.items() if isinstance(each, Attention | MLAAttention)]


def wrong_results(layer_name: str, fault: str, why_not_ours: str) -> AscendCompileError:
    return AscendCompileError(
        f"This model cannot be served rightly: {fault}, and {layer_name} cannot take our attention: {why_not_ours}."
    )


@dataclass(frozen=True)
class AttentionLayer(ABC):
    """Each platform's attention backend keeps these in places of its own."""

    name: str
    config: VllmConfig

    @property
    def op(self) -> ops.Op:
        return ops.paged_latent_attention if isinstance(self.module, MLAAttention) else ops.paged_attention

    @property
    def metadata(self) -> Any:
        return get_attention_context(self.name)[0]

    @property
    def module(self) -> Any:
        return self.config.compilation_config.static_forward_context[self.name]

    @property
    def cache_owner(self) -> str | None:
        """The layer whose cache this one reads, or None if it attends to this step's tokens alone."""
        if self.module.attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY):
            return None
        return self.module.kv_sharing_target_layer_name or self.name

    def slots(self) -> Tensor:
        return get_attention_context(self.name)[3]

    def sinks(self) -> Tensor | None:
        return read(self.module.impl, "sinks")

    def step_scalars(self) -> tuple[float, bool, int, float]:
        return self.scalars(causal=bool(read(self.metadata, "causal")))

    def heads(self) -> int:
        return int(self.module.num_heads)

    def kind(self, *, in_this_step: bool = False) -> PagedLayer:
        """Outside a step it is taken to be causal, with a block table that just holds the longest request."""
        caches, longest = [self.cache(0), self.cache(1)], int(self.config.model_config.max_model_len)
        layouts = tuple((tuple(each.shape[1:]), each.stride()) for each in caches)
        scalars = self.step_scalars() if in_this_step else self.scalars(causal=True)
        longest = self.block_table().shape[1] * caches[0].shape[1] if in_this_step else longest
        has_sinks = self.op is ops.paged_attention and self.sinks() is not None
        return PagedLayer(self.op, caches[0].dtype, self.heads(), layouts, scalars, has_sinks, longest)

    def most_requests(self, tokens: int) -> int:
        """Padding may add one."""
        return min(tokens, int(self.config.scheduler_config.max_num_seqs)) + 1

    def largest_call(self, tokens: int, *, in_this_step: bool = False) -> ops.Call:
        requests, module = self.most_requests(tokens), self.module
        if self.cache_owner is not None:
            return self.kind(in_this_step=in_this_step).largest_call([self.cache(0), self.cache(1)], tokens, requests)
        sizes = tokens, requests, module.num_heads, module.num_kv_heads, module.head_size
        return largest_uncached_call(self.config.model_config.dtype, *sizes, self.sinks(), self.scalars(causal=False))

    def with_prolog(self, plan: LayerPlan, target: Target, tokens: int) -> LayerPlan:
        """Where the platform hides what precedes attention in its op, the plan also says how that is computed."""
        return plan

    def step_refusal(self) -> str | None:
        """Like `refusal`, for what only a step's metadata shows."""
        return None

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
    def scalars(self, *, causal: bool) -> tuple[float, bool, int, float]:
        """The scale, whether it is causal, the window and the softcap."""
