"""vllm-ascend's attention layers, as our attention ops see them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backend import AttentionType
from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl
from vllm_ascend.attention.context_parallel.mla_cp import AscendMlaDCPImpl
from vllm_ascend.attention.mla_v1 import AscendMLAImpl
from vllm_ascend.attention.sfa_v1 import AscendSFAImpl

from ascend_compile import ops
from ascend_compile.diagnostics.report import LayerPlan
from ascend_compile.foreign import ForeignNameError, read
from ascend_compile.integrations.vllm.ascend import metadata
from ascend_compile.integrations.vllm.config import options_of
from ascend_compile.integrations.vllm.layers import AttentionLayer, attention_names
from ascend_compile.targets.limits import FLOATS
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu import attention_routes
from ascend_compile.targets.npu.lowerings import paged_attention as paged
from ascend_compile.targets.target import Target

SOFTCAP_ATTRIBUTE = "ascend_compile_softcap"
WINDOW_ATTRIBUTE = "ascend_compile_window"
"""Both are of vllm-ascend's attention, and hold what the model has given it."""
IGNORES_SOFTCAP = "vllm-ascend ignores the softcap of attention's scores"
_PREPARED_WEIGHTS = {
    "query_down": "weight_dq",
    "query_up": "weight_uq_qr",
    "key_up": "weight_uk",
    "kv_down": "weight_dkv_kr",
    "query_down_scales": "dequant_scale_w_dq",
    "query_up_scales": "dequant_scale_w_uq_qr",
    "kv_down_scales": "dequant_scale_w_dkv_kr",
}
"""vllm-ascend's name for each of these operands of `prepared_mla_prolog`."""


def attention_layers(config: VllmConfig) -> list["AscendLayer"]:
    return [layer_named(name, config) for name in attention_names(config)]


def layer_named(name: str, config: VllmConfig) -> "AscendLayer":
    is_mla = isinstance(config.compilation_config.static_forward_context[name], MLAAttention)
    return (AscendMlaLayer if is_mla else AscendLayer)(name, config)


class AscendLayer(AttentionLayer):
    implementations: ClassVar[tuple[type, ...]] = (AscendAttentionBackendImpl,)

    def step_refusal(self) -> str | None:
        return _first_reason(self._step_features)

    def refusal(self) -> str | None:
        if type(self.module.impl) not in self.implementations:
            return f"its implementation is {type(self.module.impl).__name__}"
        return _first_reason(self._features)

    def _features(self) -> dict[str, Any]:
        impl = self.module.impl
        self.scalars(causal=True), self.sinks()
        return {
            "it has ALiBi": read(impl, "alibi_slopes") is not None,
            "it is cross-attention": read(self.module, "attn_type") == AttentionType.ENCODER_DECODER,
            "its cache is head-major": read(impl, "use_bnsd_kv_cache"),
            "its cache is quantised": read(impl, "enable_c8_quant"),
            "it is context-parallel": read(impl, "use_pcp"),
        }

    def _step_features(self) -> dict[str, Any]:
        self.step_scalars(), self._step
        return {"it is causal for some requests only": read(self.metadata, "diffusion_causal") is not None}

    def forced_route(self) -> str | None:
        name = options_of(self.config).attention_route
        return name if name in attention_routes(super().op) else None

    def platform_fault(self) -> str | None:
        return IGNORES_SOFTCAP if vars(self.module.impl).get(SOFTCAP_ATTRIBUTE) else None

    def reason_against(self, route: Lowering) -> str | None:
        if (
            route.function is paged.host_length_attention
            and self.config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        ):
            return "no route of ours that fits can be captured"
        if route.last_resort and not (self.platform_fault() or self.forced_route()):
            return "no fast route of ours fits"
        return None

    @property
    def _step(self) -> metadata.DeviceMetadata:
        step: metadata.DeviceMetadata = read(self.metadata, metadata.ATTRIBUTE)
        return step

    def cache(self, index: int) -> Tensor:
        return self.module.kv_cache[index]

    def block_table(self) -> Tensor:
        return self._step.block_table

    def lengths(self) -> Tensor:
        return self._step.lengths

    def query_starts(self) -> Tensor:
        return self._step.query_starts

    def positions(self) -> Tensor:
        return self._step.positions[: len(self.slots())]

    def scalars(self, *, causal: bool) -> tuple[float, bool, int, float]:
        impl, is_decoder = self.module.impl, self.module.attn_type == AttentionType.DECODER
        softcap = float(read(impl, SOFTCAP_ATTRIBUTE) or 0)
        return read(impl, "scale"), causal and is_decoder, read(impl, WINDOW_ATTRIBUTE) or 0, softcap


class AscendMlaLayer(AscendLayer):
    implementations = (AscendMLAImpl, AscendMlaDCPImpl)

    @property
    def op(self) -> ops.Op:
        is_partial = isinstance(self.module.impl, AscendMlaDCPImpl) and self.shards_its_context()
        return ops.partial_latent_attention if is_partial else ops.paged_latent_attention

    def heads(self) -> int:
        return super().heads() * (get_dcp_group().world_size if self.shards_its_context() else 1)

    def is_captured_as_it_is(self) -> bool:
        """The vendor's indexer and sparse attention read their lengths on the device."""
        return isinstance(self.module.impl, AscendSFAImpl)

    def shards_its_context(self) -> bool:
        return bool(read(self.module.impl, "use_dcp"))

    @property
    def cache_owner(self) -> str:
        return self.name

    def _features(self) -> dict[str, Any]:
        def has(*names: str) -> bool:
            return any([read(self.module.impl, name) for name in names])  # noqa: C419 - each name must exist

        self.scalars(causal=True)
        self._prepared_weights()
        return {
            "its cache is quantised, in the NZ format or one tensor": has("fa_quant_layer", "enable_kv_nz")
            or isinstance(self.module.kv_cache, Tensor),
            "vllm-ascend has repacked its weights for a kernel of its own": has("enable_mlapo", "use_flashmla"),
            "it is context-parallel": has("use_pcp"),
            "its context is sharded, with a window or replicated queries": self.shards_its_context()
            and (has("sliding_window") or read(self.module, "dcp_q_replicate")),
            "it has an output gate, or no rotary channels": has("use_output_gate") or not has("use_mla_rope"),
            "it has LoRA": self.config.lora_config is not None,
        }

    def has_quantised_projections(self) -> bool:
        """Of those before attention."""
        projections = [read(self.module.impl, name) for name in ("fused_qkv_a_proj", "kv_a_proj_with_mqa", "q_proj")]
        return any(read(each, "weight").dtype not in FLOATS for each in projections if each is not None)

    def _prepared_weights(self) -> dict[str, Any] | None:
        """Those that vllm-ascend made for npu_mla_prolog_v3 as it loaded the model, and refills at each reload."""
        read(self.module.impl, "_prepare_prolog_v3_weights")
        prepared: dict[str, Any] | None = vars(self.module.impl).get("_prolog_v3_weights")
        return prepared if prepared and prepared["num_heads"] == self.module.num_heads else None

    def prolog_constants(self, fetch: Callable[[str, Callable[[], Any]], Any]) -> dict[str, Any]:
        """The operands of `prepared_mla_prolog` that no step changes. `fetch` gets each tensor's name and getter."""
        impl, prepared = self.module.impl, self._prepared_weights() or {}
        getters = {
            operand: partial(prepared.get, name) for operand, name in _PREPARED_WEIGHTS.items() if name in prepared
        }
        norms = {"query": impl.q_a_layernorm, "kv": impl.kv_a_layernorm}
        getters |= {f"{part}_norm": partial(getattr, norm, "weight") for part, norm in norms.items()}
        numbers = {f"{part}_eps": norm.variance_epsilon for part, norm in norms.items()}
        return dict.fromkeys(_PREPARED_WEIGHTS) | numbers | {name: fetch(name, each) for name, each in getters.items()}

    def with_prolog(self, plan: LayerPlan, target: Target, tokens: int) -> LayerPlan:
        if not isinstance(prolog := self._prepared_prolog(target, tokens), str):
            return dataclasses.replace(plan, prolog=prolog.name)
        reason = f"its projections are quantised, and {prolog}"
        return LayerPlan(plan.layer, plan.step, reason=reason) if self.has_quantised_projections() else plan

    def _prepared_prolog(self, target: Target, tokens: int) -> Lowering | str:
        impl, is_quantised = self.module.impl, self.has_quantised_projections()
        if self._prepared_weights() is None:
            return "vllm-ascend has prepared no weights for npu_mla_prolog_v3"
        if "mla_prolog" in target.options.disable_passes:
            return "mla_prolog is disabled"
        if read(impl.q_a_layernorm, "bias_loaded") or read(impl.kv_a_layernorm, "bias_loaded"):
            return "npu_mla_prolog_v3 takes no bias of a norm"
        operands, rows = self.prolog_constants(lambda _, getter: getter()), torch.empty(tokens, 1, device="meta")
        x = rows.to(operands["query_down"].dtype).expand(-1, len(operands["query_down"]))
        angles = rows.to(self.cache(1).dtype).expand(-1, self.cache(1).shape[-1])
        operands |= {"x": x, "x_scales": rows if is_quantised else None, "cos": angles, "sin": angles}
        operands |= {"slot_mapping": rows[:, 0].long(), "latent_cache": self.cache(0), "rotary_cache": self.cache(1)}
        return target.choose(ops.Call(ops.prepared_mla_prolog, ops.prepared_mla_prolog.bind(**operands)))

    def _step_features(self) -> dict[str, Any]:
        (_, causal, *_), _ = self.step_scalars(), self._step
        return {"its context is sharded, and it is not causal": self.shards_its_context() and not causal}

    def scalars(self, *, causal: bool) -> tuple[float, bool, int, float]:
        return read(self.module.impl, "scale"), causal, read(self.module.impl, "sliding_window") or 0, 0.0


def _first_reason(features: Any) -> str | None:
    """A layer of which something cannot be read keeps vllm-ascend's attention."""
    try:
        return next((reason for reason, applies in features().items() if applies), None)
    except ForeignNameError as error:
        return str(error)
