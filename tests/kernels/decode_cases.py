"""Decode steps in which attention also applies QK-norm and RoPE and writes the cache. New slots hold poison."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from ascend_compile import ops
from ascend_compile.targets.npu.kernels.paged_attention import Prolog, attend
from tests.kernels.attention_cases import EVERY_OPTION, Step, steps
from tests.kernels.launches import poisoned_allocations


@dataclass(frozen=True)
class DecodeStep(Step):
    longest_query: int = 1
    rotary_dim: int | None = None
    rope_style: int = ops.NEOX
    normed: bool = True
    biased: bool = False
    weight_offset: float = 0.0
    looked_up: bool = True
    lent: tuple[int, int] | None = None
    """A request whose last block this step fills, and one that has all its blocks as a cached prefix."""

    def operands(self, dtype):
        query, key_cache, value_cache, table, lengths, starts, *rest = super().operands(dtype)
        if self.lent:
            lender, borrower = self.lent
            pages = self.requests[lender][1] // self.block_size
            table[borrower, :pages] = table[lender, :pages]
        slots = torch.full([len(query)], -1, dtype=self.index_dtype)
        for request, (count, length) in enumerate(self.requests):
            for token, position in enumerate(range(length - count, length) if count <= length else ()):
                place = table[request, position // self.block_size], position % self.block_size
                slots[starts[request] + token] = place[0] * self.block_size + place[1]
                key_cache[place] = value_cache[place] = torch.nan
        sizes = [self.head_size, self.value_size or self.head_size]
        projected = torch.randn(len(query), self.kv_heads, sum(sizes)).masked_fill(slots[:, None, None] < 0, torch.nan)
        rotary_dim = self.rotary_dim or self.head_size
        # Each channel has an angle of its own, so that a partner's cannot be taken for it.
        angles = torch.randn((9, rotary_dim // 2) if self.looked_up else (len(query), rotary_dim))
        cos, sin = torch.cat((angles.cos(), angles.sin()), 1).to(dtype).chunk(2, dim=1)
        positions = torch.randint(9, [len(query)]) if self.looked_up else None
        norms = [torch.randn(self.head_size) / 4 + (1 - self.weight_offset) for _ in range(2)]
        given = (self.normed,) * 2 + (self.normed and self.biased,) * 2
        vectors = [
            each.to(dtype) if wanted else None
            for each, wanted in zip([*norms, *torch.randn(2, self.head_size) / 4], given, strict=True)
        ]
        rotation = cos, sin, self.rope_style, *vectors, 0.05, self.weight_offset, positions
        prolog = Prolog(*projected.to(dtype).split(sizes, -1), slots, *rotation)
        return query, key_cache, value_cache, table, lengths, starts, *rest, prolog

    def launch(self, operands):
        with poisoned_allocations():
            return attend(*operands[:-1], self.longest_query, **self.card, prolog=operands[-1])

    def check(self, operands, result):
        """Attention is judged by the keys that were cached, since a key may round to either side."""
        query, *caches = operands[:3]
        key, value, *rest = operands[-1]
        expected = self.operands(query.dtype)[1:3]
        rotated = ops.rope_kv_write.reference(query, key, value, *expected, *rest)
        rounding = torch.finfo(query.dtype).eps
        torch.testing.assert_close(caches[0], expected[0], atol=1e-4, rtol=rounding, equal_nan=True)
        torch.testing.assert_close(caches[1], expected[1], atol=0, rtol=0, equal_nan=True)
        super().check((rotated, *operands[1:-1]), result)


@st.composite
def decode_steps(draw):
    step, longest = draw(steps()), draw(st.sampled_from([1, 1, 2, 4]))
    rope_style = draw(st.sampled_from([ops.NEOX, ops.NEOX, ops.INTERLEAVED]))
    requests = tuple((min(count, longest), length) for count, length in step.requests)
    return DecodeStep(
        **vars(step)
        | {"requests": requests, "longest_query": longest, "causal": True, "group": min(step.group, 16 // longest)},
        rotary_dim=32 * draw(st.integers(1, step.head_size // 32)),
        rope_style=rope_style,
        normed=draw(st.booleans()),
        biased=draw(st.booleans()),
        looked_up=rope_style == ops.NEOX and draw(st.booleans()),
    )


# The second request's only new token starts a tile of keys, and the third fills the block that the fourth borrows.
ONE_TOKEN = ((1, 700), (1, 129), (1, 256), (1, 257), (0, 0), (1, 1), (1, 0))
DRAFTS = ((3, 258), (3, 400), (2, 2), (3, 130), (3, 256), (2, 1))

CASES = {
    "qwen3": DecodeStep(ONE_TOKEN, lent=(2, 3), unowned=(1, 1)),
    "drafts": DecodeStep(((3, 259), *DRAFTS[1:]), longest_query=3, lent=(4, 0), normed=False, group=2),
    "interleaved": DecodeStep(ONE_TOKEN, rope_style=ops.INTERLEAVED, rotary_dim=64, looked_up=False, max_length=1),
}
SLOW_CASES = {
    "gemma": DecodeStep(ONE_TOKEN, group=2, head_size=256, weight_offset=1.0, **EVERY_OPTION),
    "partial_with_a_bias": DecodeStep(ONE_TOKEN, group=7, head_size=96, rotary_dim=32, biased=True, block_size=16),
    "mha_head_64": DecodeStep(ONE_TOKEN, group=1, head_size=64, index_dtype=torch.int64, looked_up=False),
    "window_of_one": DecodeStep(ONE_TOKEN, window=1, lent=(2, 3)),
    "four_tokens_of_8_heads": DecodeStep(DRAFTS, longest_query=4, group=8, **EVERY_OPTION),
    "four_tokens_of_wide_heads": DecodeStep(DRAFTS, longest_query=4, head_size=256, kv_heads=1, biased=True),
    "more_tokens_than_the_tile": DecodeStep(DRAFTS, longest_query=2, window=2),
}
