"""Our CPU platform as a host: one graph serves every step."""

from torch import Tensor

from ascend_compile.integrations.vllm.cpu.attention import Impl, split_cache
from ascend_compile.integrations.vllm.cpu.latent_attention import LatentImpl
from ascend_compile.integrations.vllm.host import Host
from ascend_compile.integrations.vllm.layers import AttentionLayer


class CpuLayer(AttentionLayer):
    def obstacle(self) -> str | None:
        if type(self.module.impl) is not Impl:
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

    def scalars(self) -> tuple[float, bool, int, float]:
        return self.module.impl.scalars(self.metadata)


class CpuLatentLayer(CpuLayer):
    @property
    def cache_owner(self) -> str:
        return self.module.kv_sharing_target_layer_name or self.name

    def obstacle(self) -> str | None:
        return None if self.cache_owner == self.name else "it shares another layer's latent cache"

    def cache(self, index: int) -> Tensor:
        """A key is a latent with its rotary channels. The values are part of it, so their own cache is empty."""
        keys = self.module.kv_cache[:, :, None]
        return keys[..., :0] if index else keys


class CpuHost(Host):
    def layer(self, name: str) -> AttentionLayer:
        layer = CpuLayer(name)
        return CpuLatentLayer(name) if isinstance(layer.module.impl, LatentImpl) else layer
