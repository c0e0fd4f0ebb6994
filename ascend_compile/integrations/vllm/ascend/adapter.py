"""vllm-ascend as the pipeline sees it: which steps get which graph, and what each step needs before it runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context

from ascend_compile import ops
from ascend_compile._torch.operators import OpOverload
from ascend_compile.diagnostics.report import Report
from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm.adapter import PlatformAdapter, Variant
from ascend_compile.integrations.vllm.ascend import metadata
from ascend_compile.integrations.vllm.ascend.layers import attention_layers, layer_named
from ascend_compile.integrations.vllm.ascend.lift import AscendLifter
from ascend_compile.integrations.vllm.compiler import Compiler
from ascend_compile.integrations.vllm.config import has_sparse_attention, left_to_us
from ascend_compile.integrations.vllm.engine import OURS, STOCK_KERNELS
from ascend_compile.integrations.vllm.layers import AttentionLayer
from ascend_compile.runtime.prologue import call_now
from ascend_compile.targets import packages
from ascend_compile.targets.lowering import LOWERINGS
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.npu.lowerings import collectives, flash
from ascend_compile.targets.npu.lowerings import paged_attention as paged
from ascend_compile.targets.target import Target

MIXED_SIZES = (*range(32, 513, 32), 528, 544, 576, 640, 768, 896, 1024, 1280, 1536, 2048)


class AscendAdapter(PlatformAdapter):
    """Steps that are replayed read their lengths on the device. The others keep vllm-ascend's attention."""

    # Its block of experts, with its streams and fused collectives, and the steps around it.
    expected_ops = (
        *("vllm::moe_forward", "vllm::moe_forward_shared", "vllm::ascend_moe_forward_shared_sp", "vllm::muls_add"),
        *("vllm::maybe_all_reduce_tensor_model_parallel", "vllm::maybe_all_reduce_shared_expert"),
        *("vllm::maybe_all_gather_and_maybe_unpad", "vllm::maybe_pad_and_reduce", "vllm::sequence_parallel_chunk_impl"),
        # Its recurrent layers.
        *("vllm::ascend_fused_gdn_prepare", "vllm::qwen_gdn_attention_core_norm_with_output"),
    )

    def __init__(self, config: VllmConfig, *, is_main_model: bool = True) -> None:
        super().__init__(config, is_main_model=is_main_model)
        compilation, route = config.compilation_config, self.options.attention_route
        most_tokens = compilation.max_cudagraph_capture_size if compilation.cudagraph_mode.has_full_cudagraphs() else 0
        if self.options.graph_mode == "ge":
            # Limits are proved for the largest step, and vLLM's sizes go beyond the largest that decodes.
            most_tokens = min(most_tokens, config.scheduler_config.max_num_seqs * config.uniform_decode_query_len)
        captures_prefills = compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        self._longest_query = most_tokens if captures_prefills else config.uniform_decode_query_len
        self.replayed = Variant("replayed steps", self.options, most_tokens, route == "platform", route == "platform")
        self.mixed = self._variant_of_mixed_steps()
        # A forced route is for the replayed steps, unless there are none.
        forced = route not in ("auto", "platform") and not most_tokens
        other_route = route if forced or route == "platform" else "auto"
        eager = dataclasses.replace(self.options, graph_mode="eager", attention_route=other_route)
        self._others = Variant("other steps", eager, self.every_step.most_tokens, True, not forced)
        lenient = dataclasses.replace(eager, strict=False)
        self._rival = dataclasses.replace(self._others, label=STOCK_KERNELS, options=lenient, is_rival=True)

    def _variant_of_mixed_steps(self) -> Variant | None:
        """They are replayed whole in place of vllm-ascend's pieces, unless the user has chosen a mode."""
        config, compilation = self.config, self.config.compilation_config
        has_graphs = self.options.graph_mode == "aclgraph" and self.replayed.most_tokens
        cannot = self.replayed.keeps_platform_attention or config.model_config.is_hybrid or config.lora_config
        if "mode" not in left_to_us(config) or not has_graphs or cannot or has_sparse_attention(config):
            return None
        given = max(compilation.prefill_cudagraph_capture_token_sizes or [0])
        largest = MIXED_SIZES[-1] if "largest size" in left_to_us(config) else given
        fitting = config.scheduler_config.max_num_seqs * config.model_config.max_model_len
        return Variant("replayed mixed steps", self.options, min(largest, fitting, self.every_step.most_tokens))

    def layer(self, name: str) -> AttentionLayer:
        return layer_named(name, self.config)

    def variants(self) -> Sequence[Variant]:
        return [*self.replayed_variants(), self._others]

    def replayed_variants(self) -> list[Variant]:
        return [each for each in (self.replayed, self.mixed) if each and each.most_tokens]

    def variant_of_this_step(self) -> Variant:
        """A warm-up takes the variant of the capture that follows it."""
        if self.options.graph_mode == "ge":
            return self.replayed if self.engine.is_in_a_ge_step else self._others
        is_in_pieces = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        if is_in_pieces or self.engine.contender not in (None, OURS):
            return self._others
        step = metadata.of_this_step()
        fits = step and step.padded_tokens <= self.replayed.most_tokens and step.longest_query <= self._longest_query
        if self.mixed and self.engine.mixed_sizes and self.engine.is_capturing and not fits:
            return self.mixed
        if torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
            return self.variants()[0]
        has_lost = self.engine.launched_contenders and not self.engine.is_capturing
        return self.replayed if fits and not has_lost else self._others

    def in_place_of(self, variant: Variant) -> Variant:
        contender, by_size = self.engine.contender, self.engine.launched_contenders
        if variant is self._others and by_size and not contender and (step := metadata.of_this_step()):
            contender = next(each for size, each in by_size.items() if step.padded_tokens <= size)
        return self._rival if variant is self._others and contender == STOCK_KERNELS else variant

    def variant_without_metadata(self) -> Variant | None:
        """Its derived weights are then in memory when that is measured, and the other variant shares them."""
        has_faults = any(each.platform_fault() for each in attention_layers(self.config))
        return self._others if self._others.keeps_platform_attention and not has_faults else None

    def target(self, variant: Variant) -> NpuTarget:
        if variant.options.target == "cpu":
            raise AscendCompileError('The option target is "cpu", and under vllm-ascend the model is on the NPU.')
        withheld = dict(self.engine.dropped_routes)
        if variant.is_rival:
            withheld |= {each.name: "is ours" for each in LOWERINGS if each.package == packages.TRITON}
        if not self.is_main_model:
            reason = "makes its schedule outside the graph, and a draft model takes several steps in one graph"
            withheld.setdefault(paged.flash_attn_with_kvcache.__name__, reason)
        if variant.is_rival or variant in self.replayed_variants():
            withheld[collectives.mm_all_reduce.__name__] = "is for our own prefills that are not replayed"
        elif self.config.parallel_config.enable_expert_parallel:
            withheld[collectives.mm_all_reduce.__name__] = "must share its group with the experts' fused collectives"
        longest_query = {
            self.replayed.label: self._longest_query,
            self._others.label: None,
            self._rival.label: None,
        }.get(variant.label, variant.most_tokens)
        return NpuTarget(variant.options, guarded=False, withheld=withheld, longest_query=longest_query)

    def report_of_kept(self, layers: Sequence[AttentionLayer], target: Target) -> Report:
        assert isinstance(target, NpuTarget)
        # On 310P, vllm-ascend's attention reads its lengths from the device.
        if not layers or target.options.graph_mode != "aclgraph" or target.chip == "310P":
            return Report()
        note = target.advice(ops.paged_attention) or "vllm-ascend updates its attention from the host at each replay."
        return Report(host_updates=len(layers), notes=[note])

    def prepare(self, op: OpOverload, args: Sequence[Any]) -> Tensor:
        return self.engine.schedules.of_this_call(args) if op is flash.schedule else call_now(op, args)


class AscendCompiler(Compiler):
    adapter_class = AscendAdapter
    lifter_class = AscendLifter
