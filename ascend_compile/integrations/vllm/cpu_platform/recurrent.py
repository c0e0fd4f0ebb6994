"""Gated delta networks, the recurrent layers of Qwen3-Next. One kernel serves prefill, decode and drafts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder

from ascend_compile.targets.cpu.graph import launch


@dataclass
class RecurrentMetadata:
    tensors: dict[str, Tensor]
    """By the names that ops/gated_delta_net.cpp has for them. Their addresses never change."""


# The runner tells only this class and its subclasses how many drafts were accepted.
class RecurrentBuilder(GDNAttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        AttentionMetadataBuilder.__init__(self, kv_cache_spec, layer_names, vllm_config, device)
        scheduler = vllm_config.scheduler_config
        self._accepted, self._keeps_steps = torch.ones(
            2, max(scheduler.max_num_seqs, scheduler.max_num_batched_tokens), dtype=torch.int32
        )
        self._steps = 1 + vllm_config.num_speculative_tokens

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> RecurrentMetadata:
        step, drafts = common_attn_metadata, num_decode_draft_tokens_cpu
        self._accepted[: step.num_reqs] = 1 if num_accepted_tokens is None else num_accepted_tokens
        self._keeps_steps[: step.num_reqs] = 0 if drafts is None else drafts >= 0
        pages = {
            "block_table": step.block_table_tensor[:, : self._steps],
            "lengths": step.seq_lens,
            "query_starts": step.query_start_loc,
        }
        return RecurrentMetadata({**pages, "accepted": self._accepted, "keeps_steps": self._keeps_steps})

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> RecurrentMetadata:
        return self.build(0, common_attn_metadata)

    @classmethod
    def get_cudagraph_support(cls, *_: Any) -> AttentionCGSupport:
        return cls._cudagraph_support


class RecurrentBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[RecurrentBuilder]:
        return RecurrentBuilder


@PluggableLayer.register_oot(name="QwenGatedDeltaNetAttention")
class GatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.enable_fused_gdn_spec_decode = False

    def get_attn_backend(self) -> type[RecurrentBackend]:
        return RecurrentBackend

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:
            core_attn_out.zero_()
            return
        history, states = self.kv_cache
        launch(
            "gated_delta_net",
            out=core_attn_out,
            x=mixed_qkv.contiguous(),
            b=b.contiguous(),
            a=a.contiguous(),
            taps=self.conv1d.weight[:, 0],
            tap_bias=self.conv1d.bias,
            log_decay=self.A_log,
            dt_bias=self.dt_bias,
            history=history.mT if is_conv_state_dim_first() else history,
            states=states,
            beta_scale=self.beta_scale,
            **step.tensors,
        )
