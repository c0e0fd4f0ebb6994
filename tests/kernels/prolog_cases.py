"""Calls of the kernel for QK-norm, RoPE and the cache write, on operands laid out as vllm-ascend has them."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from ascend_compile import ops
from ascend_compile.ops.rotary import ROPE_STYLES
from ascend_compile.targets.npu.kernels.attention_prolog import qkv_rope, rope_kv_write
from tests.kernels.launches import poisoned_allocations

BLOCKS = 3


@dataclass(frozen=True)
class Prolog:
    """Without a `rotary_dim`, there is no query, and the kernel only writes the cache."""

    slots: tuple[int, ...] = (37, -1, 2, 16)
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    value_size: int | None = None
    rotary_dim: int = 128
    rope_style: int = ops.NEOX
    normed: bool = False
    biased: bool = False
    weight_offset: float = 0.0
    block_size: int = 16
    slot_dtype: torch.dtype = torch.int32
    looked_up: bool = False
    cached: bool = True
    cores: int = 5

    def operands(self, dtype):
        torch.manual_seed(0)
        sizes = self.head_size, self.head_size, self.value_size or self.head_size
        counts = self.heads, self.kv_heads, self.kv_heads
        widths = [count * size for count, size in zip(counts, sizes, strict=True)]
        parts = torch.randn(len(self.slots), sum(widths)).to(dtype).split(widths, dim=1)
        parts = [part.unflatten(1, (count, -1)) for part, count in zip(parts, counts, strict=True)]
        page_sizes = [self.block_size * width for width in widths[1:]]
        pages = torch.randn(BLOCKS, sum(page_sizes)).to(dtype).split(page_sizes, dim=1)
        caches = [each.unflatten(1, (self.block_size, self.kv_heads, -1)) for each in pages]
        written = *parts, *caches, torch.tensor(self.slots, dtype=self.slot_dtype)
        if not self.rotary_dim:
            return None, *written[1:]
        # Each channel has an angle of its own, so that a partner's cannot be taken for it.
        table = (9, self.rotary_dim) if self.looked_up else (len(self.slots), 2 * self.rotary_dim)
        cos, sin = torch.randn(table).to(dtype).chunk(2, dim=1)
        positions = torch.randint(9, [len(self.slots)]) if self.looked_up else None
        given = (self.normed,) * 2 + (self.normed and self.biased,) * 2
        vectors = [torch.randn(self.head_size).to(dtype) if each else None for each in given]
        return (
            *(written if self.cached else parts),
            cos,
            sin,
            self.rope_style,
            *vectors,
            0.05,
            self.weight_offset,
            positions,
        )

    def launch(self, operands):
        with poisoned_allocations():
            return (rope_kv_write if self.cached else qkv_rope)(*operands, vector_cores=self.cores)

    def check(self, operands, result):
        rounding = torch.finfo(operands[1].dtype).eps
        if not self.cached:
            torch.testing.assert_close(result, ops.qkv_rope.reference(*operands), atol=1e-4, rtol=rounding)
            return
        query, key, value, key_cache, value_cache, *rest = operands
        fresh = self.operands(key.dtype)[3:5]
        op, first = (ops.rope_kv_write, [query]) if self.rotary_dim else (ops.kv_write, [])
        expected = op.reference(*first, key, value, *fresh, *rest)
        torch.testing.assert_close((result, key_cache), (expected, fresh[0]), atol=1e-4, rtol=rounding)
        assert torch.equal(value_cache, fresh[1])


CASES = {
    "qwen3": Prolog(normed=True, looked_up=True),
    "no_cache": Prolog(heads=96, normed=True, looked_up=True, cached=False),
    "no_cache_and_no_norm": Prolog(heads=9, kv_heads=3, head_size=64, rotary_dim=64, cached=False),
    "interleaved_and_looked_up": Prolog(heads=4, kv_heads=2, rotary_dim=64, rope_style=ops.INTERLEAVED, looked_up=True),
    "no_norm_and_int64_slots": Prolog(heads=9, kv_heads=3, head_size=64, rotary_dim=64, slot_dtype=torch.int64),
    "gemma": Prolog(heads=8, kv_heads=4, head_size=256, rotary_dim=256, normed=True, weight_offset=1.0),
    "partial_with_a_bias": Prolog(heads=5, kv_heads=5, head_size=80, rotary_dim=20, normed=True, biased=True),
    "interleaved": Prolog(heads=4, kv_heads=2, rotary_dim=64, rope_style=ops.INTERLEAVED, normed=True),
    "interleaved_to_neox": Prolog(heads=2, kv_heads=1, head_size=64, rotary_dim=64, rope_style=ops.INTERLEAVED_TO_NEOX),
    "widest": Prolog(heads=3, kv_heads=3, head_size=1024, value_size=512, rotary_dim=516, normed=True, biased=True),
    "write_alone": Prolog(kv_heads=20, head_size=96, value_size=128, rotary_dim=0),
}


@st.composite
def prologs(draw):
    head_size, block_size = draw(st.integers(2, 300)), draw(st.sampled_from([1, 16, 24]))
    slots = draw(st.lists(st.integers(0, BLOCKS * block_size - 1), min_size=1, max_size=3, unique=True))
    rotary_dim = 2 * draw(st.integers(0, head_size // 2))
    return Prolog(
        slots=tuple(draw(st.permutations(slots + [-1] * draw(st.integers(0, 2))))),
        heads=draw(st.integers(1, 20)),
        kv_heads=draw(st.integers(1, 10)),
        head_size=head_size,
        value_size=draw(st.none() | st.integers(1, 300)),
        rotary_dim=rotary_dim,
        looked_up=draw(st.booleans()),
        cached=not rotary_dim or draw(st.booleans()),
        rope_style=draw(st.sampled_from(ROPE_STYLES)),
        normed=draw(st.booleans()),
        biased=draw(st.booleans()),
        block_size=block_size,
        cores=draw(st.integers(1, 7)),
    )
