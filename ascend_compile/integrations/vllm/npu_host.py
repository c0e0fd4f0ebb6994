"""vllm-ascend as a host. It keeps the device, the worker, its attention backend and its metadata builder."""

import bisect
import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionType

from ascend_compile._torch import OpOverload
from ascend_compile.counters import count
from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm.host import Host, Variant
from ascend_compile.integrations.vllm.layers import AttentionLayer
from ascend_compile.integrations.vllm.patches import after_ascend_metadata_is_built, watch_reloads
from ascend_compile.report import Report
from ascend_compile.runtime.lowering import Lowering
from ascend_compile.runtime.prologue import call_now
from ascend_compile.runtime.target import Target
from ascend_compile.targets.npu import NpuTarget, derived, paged

_PLAIN_IMPLEMENTATION, _LATENT_IMPLEMENTATION = "AscendAttentionBackendImpl", "AscendMLAImpl"


@dataclass(frozen=True)
class AscendLayer(AttentionLayer):
    config: VllmConfig

    def obstacle(self) -> str | None:
        impl, metadata = self.module.impl, self.metadata
        reasons = {
            f"its implementation is {type(impl).__name__}": type(impl).__name__ != _PLAIN_IMPLEMENTATION,
            "it has ALiBi": getattr(impl, "alibi_slopes", None) is not None,
            "it is cross-attention": self.module.attn_type == AttentionType.ENCODER_DECODER,
            "its cache is head-major": getattr(impl, "use_bnsd_kv_cache", False),
            "it is context-parallel": getattr(impl, "use_pcp", False),
            "it is causal for some requests only": getattr(metadata, "diffusion_causal", None) is not None,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def objection(self, route: Lowering) -> str | None:
        if _needs_finite_cache(route) and self.config.model_config.is_hybrid:
            return "recurrent layers share the cache's memory, which a constant length needs to be finite"
        # vllm-ascend's own attention ignores a softcap.
        if route.last_resort and not self.scalars()[3]:
            return "no fast route of ours fits"
        return None

    def adopt(self, route: Lowering) -> None:
        # This is the warm-up, so the cache holds nothing yet.
        if _needs_finite_cache(route):
            self.cache(0).zero_(), self.cache(1).zero_()

    def cache(self, index: int) -> Tensor:
        return self.module.kv_cache[index]

    def block_table(self) -> Tensor:
        return self.metadata.block_tables

    def lengths(self) -> Tensor:
        # `seq_lens` is the host's copy.
        return self.metadata.seq_lens_gpu[: len(self.metadata.query_start_loc) - 1]

    def query_starts(self) -> Tensor:
        return self.metadata.query_start_loc

    def scalars(self) -> tuple[float, bool, int, float]:
        impl = self.module.impl
        # vllm-ascend's layer does not keep the softcap that it was given.
        softcap = getattr(self.config.model_config.hf_text_config, "attn_logit_softcapping", None)
        causal = self.module.attn_type == AttentionType.DECODER and bool(self.metadata.causal)
        return impl.scale, causal, impl.sliding_window or 0, float(softcap or 0)


class AscendLatentLayer(AscendLayer):
    @property
    def cache_owner(self) -> str:
        return self.name

    def obstacle(self) -> str | None:
        impl = self.module.impl
        if type(impl).__name__ != _LATENT_IMPLEMENTATION:
            return f"its implementation is {type(impl).__name__}"
        reasons = {
            "its cache is quantised, in the NZ format or one tensor": impl.fa_quant_layer
            or impl.enable_kv_nz
            or isinstance(self.module.kv_cache, Tensor),
            "vllm-ascend has repacked its weights for a kernel of its own": impl.enable_mlapo or impl.use_flashmla,
            "it is context-parallel": impl.use_pcp or impl.use_dcp,
            "it has an output gate, or no rotary channels": impl.use_output_gate or not impl.use_mla_rope,
            "it has LoRA": self.config.lora_config is not None,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def block_table(self) -> Tensor:
        return self.metadata.block_table_tensor

    def scalars(self) -> tuple[float, bool, int, float]:
        return self.module.impl.scale, bool(self.metadata.causal), self.module.impl.sliding_window or 0, 0.0


def _needs_finite_cache(route: Lowering) -> bool:
    return route.run is paged.constant_length_attention


@dataclass
class _Schedule:
    op: OpOverload
    args: Sequence[Any]
    buffer: Tensor
    captured: Tensor
    """The start of the buffer, as long as the schedule of the captured step."""

    def refresh(self, requests: int) -> None:
        lengths, query_starts, _, *sizes = self.args
        fresh = self.op(lengths, query_starts, requests, *sizes)
        if fresh.numel() > self.buffer.numel():
            raise AscendCompileError("The attention schedule has outgrown the buffer that the captured graph reads")
        self.buffer[: fresh.numel()].copy_(fresh.flatten())


class NpuHost(Host):
    """Steps that vllm-ascend replays read their lengths on the device. The others may read them on the host."""

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        compilation, self._query_length = config.compilation_config, config.uniform_decode_query_len
        self._captures_mixed = compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        most = compilation.max_cudagraph_capture_size if compilation.cudagraph_mode.has_full_cudagraphs() else 0
        if self.options.graph_mode == "ge":
            most = config.scheduler_config.max_num_seqs * self._query_length
        eager = dataclasses.replace(self.options, graph_mode="eager")
        self._replayed = Variant("replayed steps", self.options, most)
        self._others = Variant("other steps", eager, self.every_step.most_tokens, absorbs=False)
        self._schedules: dict[Hashable, _Schedule] = {}
        self._updated_layers = 0
        after_ascend_metadata_is_built(self._start_step)
        watch_reloads()

    def layer(self, name: str) -> AttentionLayer:
        layer = AscendLayer(name, self.config)
        return AscendLatentLayer(name, self.config) if hasattr(layer.module, "kv_lora_rank") else layer

    def variants(self) -> Sequence[Variant]:
        return [self._replayed, self._others] if self._replayed.most_tokens else [self._others]

    def variant_of_this_step(self) -> Variant:
        layers = get_forward_context().attn_metadata
        steps = (layers[0] if isinstance(layers, list) else layers).values()
        step = next((each for each in steps if hasattr(each, "seq_lens_gpu")), None)
        return self._replayed if step is not None and self._is_replayed(step) else self._others

    def _is_replayed(self, metadata: Any) -> bool:
        tokens = max(metadata.num_actual_tokens, *metadata.actual_seq_lengths_q[-1:])
        return tokens <= self._replayed.most_tokens and (
            self._captures_mixed or metadata.max_query_len <= self._query_length
        )

    def kept(self, layers: Sequence[AttentionLayer], target: Target, report: Report) -> None:
        assert isinstance(target, NpuTarget)
        # On 310P, vllm-ascend's attention reads its lengths from the device.
        if layers and target.options.graph_mode == "aclgraph" and target.chip != "310P":
            self._updated_layers += len(layers)
            report.host_updates += len(layers)
            report.note(target.advice() or "vllm-ascend updates its attention from the host at each replay.")

    def prepare(self, op: OpOverload, args: Sequence[Any]) -> Tensor:
        """The schedule of this step, in the buffer that every replay of this size reads."""
        if op is derived.derive:
            return call_now(op, args)
        lengths, _, _, *sizes = args
        key = (lengths.data_ptr(), len(lengths), *sizes)
        if key not in self._schedules:
            first = op(*args)
            # A schedule grows by a length for each request that is not padding.
            buffer = first.new_zeros(first.numel() + lengths.nbytes)
            self._schedules[key] = _Schedule(op, args, buffer, buffer[: first.numel()].view(first.shape).copy_(first))
        return self._schedules[key].captured

    def _start_step(self, metadata: Any, common: Any) -> None:
        derived.refresh()
        if not hasattr(metadata, "seq_lens_gpu"):
            # Latent attention's builder keeps only the host's lengths, and pads copies of the rest.
            metadata.seq_lens_gpu, metadata.positions = common.seq_lens, common.positions
            metadata.block_table_tensor, metadata.max_query_len = common.block_table_tensor, common.max_query_len
            metadata.actual_seq_lengths_q = common.query_start_loc_cpu[1:].tolist()
        if not self._is_replayed(metadata):
            return
        count("host_updates", self._updated_layers)
        place = (metadata.seq_lens_gpu.data_ptr(), len(metadata.query_start_loc) - 1)
        real_requests = min(place[1], 1 + bisect.bisect_left(metadata.actual_seq_lengths_q, metadata.num_actual_tokens))
        for key, schedule in self._schedules.items():
            if key[:2] == place:  # type: ignore[index]
                schedule.refresh(real_requests)
