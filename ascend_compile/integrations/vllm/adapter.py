"""What differs between the vLLM platforms that we serve."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig

from ascend_compile.diagnostics.report import Report
from ascend_compile.integrations.vllm.config import options_of
from ascend_compile.integrations.vllm.engine import Engine
from ascend_compile.integrations.vllm.layers import AttentionLayer
from ascend_compile.options import Options
from ascend_compile.runtime.prologue import call_now
from ascend_compile.targets.target import Target


@dataclass(frozen=True)
class Variant:
    """One compilation of a model's graph, for some kind of step."""

    label: str
    options: Options
    most_tokens: int
    keeps_platform_mla: bool = False
    """Whether MLA stays the platform's, which expands the keys of a prefill. Ours is always absorbed."""
    keeps_platform_attention: bool = False
    """Whether other attention stays the platform's too, wherever that computes it rightly."""
    is_rival: bool = False
    """It has none of our kernels on purpose, so nothing that it lacks is reported."""


class PlatformAdapter(ABC):
    prepare = staticmethod(call_now)
    expected_ops: Sequence[str] = ()
    """vLLM's ops that are meant to stay in a graph on this platform."""

    def __init__(self, config: VllmConfig, *, is_main_model: bool = True) -> None:
        self.config, self.options, self.engine = config, options_of(config), Engine.of(config)
        self.is_main_model = is_main_model
        """False for a draft model, say."""
        self.every_step = Variant("every step", self.options, config.scheduler_config.max_num_batched_tokens)

    def variants(self) -> Sequence[Variant]:
        """The first is the one that the report is about."""
        return [self.every_step]

    def variant_of_this_step(self) -> Variant:
        return self.every_step

    def in_place_of(self, variant: Variant) -> Variant:
        """A rival is compiled only once a step takes it."""
        return variant

    def variant_without_metadata(self) -> Variant | None:
        """For the step by which vLLM sizes the KV cache, if any can be compiled before there is a cache."""
        return None

    def report_of_kept(self, layers: Sequence[AttentionLayer], target: Target) -> Report:
        """What follows from these layers keeping the platform's own attention in the first variant."""
        return Report()

    @abstractmethod
    def target(self, variant: Variant) -> Target:
        """With all that this platform knows about the steps that the variant serves."""

    @abstractmethod
    def layer(self, name: str) -> AttentionLayer: ...
