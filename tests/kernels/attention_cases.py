"""Steps of paged attention laid out as vllm-ascend does, with poison wherever the kernel must not read."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from hypothesis import strategies as st

from ascend_compile import ops
from ascend_compile.targets.npu.kernels.paged_attention import attend
from tests.kernels.launches import poisoned_allocations

FAR_OUTSIDE = 2**30


@dataclass(frozen=True)
class Step:
    """One call of `attend`. A request is (tokens, length), and is padding if it has more tokens than its length."""

    requests: tuple[tuple[int, int], ...]
    unowned: tuple[int, int] = (0, 0)
    kv_heads: int = 2
    group: int = 4
    head_size: int = 128
    value_size: int | None = None
    block_size: int = 128
    max_length: int = 32768
    page_padding: int = 0
    first_block: int = 1
    causal: bool = True
    window: int = 0
    softcap: float = 0.0
    sinks: torch.dtype | None = None
    index_dtype: torch.dtype = torch.int32
    longest_query: int | None = None
    cores: int = 5
    shares_rows: bool = True
    seed: int = 0

    def operands(self, dtype):
        torch.manual_seed(self.seed)
        counts, lengths = [count for count, _ in self.requests], [length for _, length in self.requests]
        starts = list(accumulate(counts, initial=self.unowned[0]))
        heads = self.kv_heads * self.group
        qkv = torch.full((starts[-1] + self.unowned[1], heads + 2 * self.kv_heads, self.head_size), torch.nan)
        used = [-(-length // self.block_size) for length in lengths]
        caches = self._caches(sum(used), dtype)
        free = (self.first_block + torch.randperm(sum(used))).tolist()
        pages = max([-(-self.max_length // self.block_size), *used])
        table = torch.full((len(lengths), pages + 3), FAR_OUTSIDE, dtype=self.index_dtype)[:, :pages]
        for request, (count, length) in enumerate(self.requests):
            if not 0 < count <= length:
                continue
            qkv[starts[request] : starts[request + 1], :heads].normal_()
            first_key = max(0, length - count - self.window + 1) if self.window else 0
            first_page = first_key // self.block_size
            # vLLM puts the null block in place of pages that have left the window.
            table[request, : used[request]] = torch.tensor(
                [0] * first_page + [free.pop() for _ in range(first_page, used[request])]
            )
            positions = torch.arange(first_key, length)
            for cache in caches:
                place = table[request, positions // self.block_size].long(), positions % self.block_size
                cache[place] = torch.randn(len(positions), *cache.shape[2:]).to(dtype)
        return (
            qkv.to(dtype)[:, :heads],
            *caches,
            table,
            torch.tensor(lengths, dtype=self.index_dtype),
            torch.tensor(starts, dtype=self.index_dtype),
            None if self.sinks is None else (3 * torch.randn(heads)).to(self.sinks),
            # Twice the usual scale makes a few keys dominate, so that a lost one shows.
            2 * self.head_size**-0.5,
            self.causal,
            self.window,
            self.softcap,
        )

    def _caches(self, used_blocks, dtype):
        """Key and value pages alternate in one allocation. Blocks that are skipped take no memory."""
        sizes = self.head_size, self.value_size or self.head_size
        page_sizes = [self.block_size * self.kv_heads * size for size in sizes]
        pool = torch.empty(self.first_block + used_blocks, sum(page_sizes) + self.page_padding, dtype=dtype)
        pool[0] = pool[self.first_block :] = torch.nan
        pages = pool.split([*page_sizes, self.page_padding], dim=1)[:2]
        return [each.unflatten(1, (self.block_size, self.kv_heads, -1)) for each in pages]

    @property
    def card(self):
        return {"cores": self.cores, "vector_cores": 2 * self.cores, "shares_rows": self.shares_rows}

    def launch(self, operands):
        with poisoned_allocations():
            return attend(*operands, self.longest_query, **self.card)

    def check(self, operands, result):
        query, key_cache, value_cache, table, lengths, starts, *rest = operands
        is_real = starts.diff() <= lengths
        if self.window and not self.causal:
            # The reference reads the keys before a non-causal window too, and then masks them.
            key_cache, value_cache = key_cache.nan_to_num(), value_cache.nan_to_num()
        expected = ops.paged_attention.reference(query, key_cache, value_cache, table, lengths * is_real, starts, *rest)
        assert result.is_contiguous()
        # The weights are rounded to the caches' dtype before the second matmul, and so is the result.
        rounding = torch.finfo(result.dtype).eps
        torch.testing.assert_close(result, expected, atol=rounding, rtol=rounding)
        assert not result[~expected.any(-1)].any(), "padding must be exactly zero"


@dataclass(frozen=True)
class LatentStep(Step):
    """One call for MLA. Each page of latents is followed by its page of rotary keys, as vllm-ascend has them."""

    kv_heads: int = 1
    head_size: int = 512
    value_size: int = 64
    """Of the rotary part, which takes the place of the values in the pool."""

    def operands(self, dtype):
        query, *rest = super().operands(dtype)
        rotary_query = torch.randn(*query.shape[:2], 2 * self.value_size).to(dtype)[..., : self.value_size]
        return query, *rest, rotary_query.masked_fill(query[..., :1].isnan(), torch.nan)

    def launch(self, operands):
        query, latents, rotary_cache, *rest, rotary_query = operands
        with poisoned_allocations():
            return attend(
                query, latents, latents, *rest, self.longest_query, **self.card, rotary=(rotary_query, rotary_cache)
            )

    def check(self, operands, result):
        query, latents, rotary_cache, *rest, rotary_query = operands
        joined = torch.cat((query, rotary_query), -1), torch.cat((latents, rotary_cache), -1)
        super().check((*joined, latents, *rest), result)


@dataclass(frozen=True)
class PartialStep(LatentStep):
    """One token a request, with the log-sum-exp by which context-parallel ranks merge their parts."""

    def launch(self, operands):
        query, latents, rotary_cache, *rest, rotary_query = operands
        log_sums = torch.full((*query.shape[:2], 1), -torch.inf)
        with poisoned_allocations():
            extras = {"rotary": (rotary_query, rotary_cache), "out_log_sums": log_sums}
            return attend(query, latents, latents, *rest, 1, **self.card, **extras), log_sums

    def check(self, operands, result):
        query, latents, rotary_cache, table, lengths, _, _, scale, *_, rotary_query = operands
        super().check(operands, result[0])
        expected = ops.partial_latent_attention.reference(
            query, rotary_query, latents, rotary_cache, table, lengths, scale
        )
        torch.testing.assert_close(result[1], expected[1], rtol=0, atol=0.02)


@st.composite
def latent_steps(draw):
    sizes = {"head_size": draw(st.sampled_from([512, 256, 80])), "value_size": draw(st.sampled_from([64, 32, 16]))}
    return LatentStep(**vars(draw(steps())) | sizes | {"kv_heads": 1, "softcap": 0.0, "sinks": None})


@st.composite
def steps(draw):
    block_size = draw(st.sampled_from([16, 32, 48, 128, 1024]))
    tile = min(block_size, 128)
    near_an_edge = st.builds(lambda tiles, off: max(0, tiles * tile + off), st.integers(0, 4), st.integers(-1, 2))
    lengths = near_an_edge | st.integers(0, 4 * tile)
    group = draw(st.sampled_from([1, 2, 3, 4, 7, 8, 20, 71]))
    counts = st.integers(0, draw(st.sampled_from([1, 3, max(2, 40 // group)])))
    head_sizes = st.integers(4, 16).map(lambda multiple: 16 * multiple)
    return Step(
        tuple(draw(st.lists(st.tuples(counts, lengths), min_size=1, max_size=4))),
        unowned=draw(st.sampled_from([(0, 0), (0, 0), (0, 3), (2, 1)])),
        kv_heads=draw(st.integers(1, 3 if group < 20 else 1)),
        group=group,
        head_size=draw(head_sizes),
        value_size=draw(st.none() | head_sizes),
        block_size=block_size,
        max_length=draw(st.sampled_from([32768, 1])),
        page_padding=draw(st.sampled_from([0, 80])),
        causal=draw(st.booleans()),
        window=draw(st.just(0) | st.integers(1, 8) | lengths),
        softcap=draw(st.sampled_from([0.0, 2.0, 50.0])),
        sinks=draw(st.sampled_from([None, torch.float32, torch.float16])),
        index_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        longest_query=draw(st.sampled_from([None, 1, 3])),
        cores=draw(st.sampled_from([5, 2, 3, 8, 1])),
        seed=draw(st.integers(0, 2**16)),
    )


DECODE = ((1, 700), (1, 129), (0, 0), (1, 1), (1, 0))
SPECULATION = ((3, 400), (1, 130), (2, 2), (2, 1))
MIXED = ((1, 500), (37, 300), (2, 130), (9, 9), (5, 0), (1, 3))
EVERY_OPTION = {"window": 290, "softcap": 3.0, "sinks": torch.bfloat16}

DECODING, SPECULATING = {"longest_query": 1}, {"longest_query": 3}

CASES = {
    "decode": Step(DECODE, **DECODING),
    "decode_unsplit": Step(DECODE, cores=2, max_length=1, unowned=(1, 1), sinks=torch.float32, **DECODING),
    "decode_mha_head_64": Step(DECODE, group=1, head_size=64, block_size=16, index_dtype=torch.int64, **DECODING),
    "decode_group_71": Step(DECODE, kv_heads=1, group=71, head_size=96, **EVERY_OPTION, **DECODING),
    "decode_head_256": Step(DECODE, group=16, head_size=256, block_size=1024, **EVERY_OPTION, **DECODING),
    "speculation": Step(SPECULATION, unowned=(0, 2), page_padding=64, **SPECULATING),
    "speculation_mha": Step(SPECULATION, group=1, head_size=80, block_size=48, sinks=torch.float32, **SPECULATING),
    "speculation_not_causal": Step(SPECULATION, group=3, value_size=192, causal=False, window=20, **SPECULATING),
    "mixed_group_7": Step(MIXED, group=7, cores=7),
    "mla_decode": LatentStep(DECODE, group=20, **DECODING),
    "mla_decode_72_heads": LatentStep(DECODE, group=72, **DECODING),
    "mla_speculation": LatentStep(SPECULATION, group=4, unowned=(0, 2), window=290, **SPECULATING),
    "mla_partial": PartialStep(((1, 700), (1, 0), (1, 3)), group=4),
    "mla_partial_unsplit": PartialStep(((1, 100), (1, 0), (1, 3)), group=4, max_length=128),
}

# The vendor's compiler takes many seconds over each of these, since their wide tiles fill UB.
SLOW_CASES = {
    "every_option": Step(MIXED, cores=24, **EVERY_OPTION),
    "long_window": Step(((1, 1500), (37, 1300)), group=8, window=1100, sinks=torch.float32),
    "mha_head_64": Step(MIXED, group=1, head_size=64, block_size=16, sinks=torch.float32),
    "group_16": Step(MIXED, kv_heads=1, group=16),
    "head_256": Step(MIXED, group=2, head_size=256, cores=24, **EVERY_OPTION),
    "not_causal": Step(MIXED, group=3, head_size=192, value_size=128, causal=False, window=20, cores=2),
    "mla_16_heads": LatentStep(MIXED, group=16),
    "mla_32_heads_and_a_draft": LatentStep(SPECULATION, group=32, longest_query=2),
}

# The pool of this step spans more than 2^31 elements, and only its last blocks are touched.
HUGE_CACHE = Step(DECODE, first_block=2**15, **DECODING)
