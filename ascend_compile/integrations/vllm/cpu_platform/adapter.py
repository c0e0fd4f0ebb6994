"""Our CPU platform as the pipeline sees it: one graph serves every step, but for MLA's prefills."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionType

from ascend_compile.integrations.vllm.adapter import PlatformAdapter, Variant
from ascend_compile.integrations.vllm.compiler import Compiler
from ascend_compile.integrations.vllm.config import has_sparse_attention
from ascend_compile.integrations.vllm.cpu_platform.attention import Impl, chunk_size, split_cache
from ascend_compile.integrations.vllm.cpu_platform.mla import MlaImpl
from ascend_compile.integrations.vllm.cpu_platform.platform import INDEXER_OP
from ascend_compile.integrations.vllm.layers import AttentionLayer
from ascend_compile.targets.selection import select_target
from ascend_compile.targets.target import Target


class CpuLayer(AttentionLayer):
    def is_captured_as_it_is(self) -> bool:
        impl = self.module.impl
        if not isinstance(impl, Impl):
            return False
        return bool(
            impl.dcp_world_size > 1 or impl.alibi_slopes is not None or impl.quantized or chunk_size(self.module)
        )

    def refusal(self) -> str | None:
        crosses = self.module.attn_type == AttentionType.ENCODER_DECODER
        if Impl is not (type(self.module.impl).__base__ if crosses else type(self.module.impl)):
            return f"{type(self.module).__name__} has an attention implementation of its own"
        return None

    def cache(self, index: int) -> Tensor:
        return split_cache(self.module.kv_cache, self.module.head_size)[index]

    def block_table(self) -> Tensor:
        return self.metadata.block_table

    def lengths(self) -> Tensor:
        return self.metadata.seq_lens

    def query_starts(self) -> Tensor:
        return self.metadata.query_start_loc

    def scalars(self, *, causal: bool) -> tuple[float, bool, int, float]:
        given = self.module.impl.scalars(causal)
        return given["scale"], given["causal"], given["window"], given.get("softcap", 0.0)


class CpuMlaLayer(CpuLayer):
    @property
    def cache_owner(self) -> str:
        return self.module.kv_sharing_target_layer_name or self.name

    def is_captured_as_it_is(self) -> bool:
        impl = self.module.impl
        return bool(impl.is_sparse or max(impl.dcp_world_size, impl.pcp_world_size) > 1)

    def refusal(self) -> str | None:
        if hasattr(self.module.kv_b_proj, "base_layer"):
            return "its up-projection has LoRA"
        return None if self.cache_owner == self.name else "it shares another layer's latent cache"

    def cache(self, index: int) -> Tensor:
        return self.module.impl.split_cache(self.module.kv_cache)[index]


class CpuAdapter(PlatformAdapter):
    expected_ops = ("vllm::qwen_gdn_attention_core", "vllm::moe_forward", "vllm::moe_forward_shared", INDEXER_OP)

    def __init__(self, config: VllmConfig, *, is_main_model: bool = True) -> None:
        super().__init__(config, is_main_model=is_main_model)
        self._absorbing = dataclasses.replace(self.every_step, label="decode steps")
        self._expanding = Variant("prefills", self.options, self.every_step.most_tokens, keeps_platform_mla=True)

    def variants(self) -> Sequence[Variant]:
        may_expand = self.config.model_config.use_mla and not has_sparse_attention(self.config)
        return [self._absorbing, self._expanding] if may_expand else [self.every_step]

    def variant_of_this_step(self) -> Variant:
        expands = any(getattr(each, "num_prefills", 0) for each in get_forward_context().attn_metadata.values())
        return self._expanding if expands else self._absorbing

    def target(self, variant: Variant) -> Target:
        withheld = {"moe": "is disabled"} if "moe" in self.options.disable_passes else {}
        return dataclasses.replace(select_target(variant.options, (), guarded=False), withheld=withheld)

    def layer(self, name: str) -> AttentionLayer:
        layer = CpuLayer(name, self.config)
        return CpuMlaLayer(name, self.config) if isinstance(layer.module.impl, MlaImpl) else layer


class CpuCompiler(Compiler):
    adapter_class = CpuAdapter
