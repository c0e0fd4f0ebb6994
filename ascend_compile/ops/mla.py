"""Multi-head latent attention (MLA), in its absorbed form.

A cached token is a latent of C channels, which is both key and value of every head, and R rotary channels of key.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.cost import Cost, paged_reads
from ascend_compile.ops.definition import like_input, op, run_reference
from ascend_compile.ops.dense_attention import attention, attention_result, dense_write
from ascend_compile.ops.matmul import head_linear, linear
from ascend_compile.ops.norm import rms_norm
from ascend_compile.ops.operands import INDEX, MASK
from ascend_compile.ops.paged import METADATA_DTYPES, kv_write, paged_attention, real_tokens, sample_step
from ascend_compile.ops.rotary import INTERLEAVED, INTERLEAVED_TO_NEOX, rope

# About how many multiplications take as long as writing one value to memory and reading it back.
_COST_OF_A_TEMPORARY = 32


def absorption_is_cheaper(
    tokens: Any, length: Any, kv_lora_rank: int, qk_nope_head_dim: int, rotary_dim: int, v_head_dim: int
) -> Any:
    """Whether `tokens` queries reach `length` keys more cheaply as latents than expanded. Counted for one head."""
    up_projection = kv_lora_rank * (qk_nope_head_dim + v_head_dim)
    absorbed = tokens * (
        up_projection + length * (2 * kv_lora_rank + rotary_dim) + _COST_OF_A_TEMPORARY * 2 * kv_lora_rank
    )
    width = qk_nope_head_dim + rotary_dim + v_head_dim
    expanded = length * (up_projection + tokens * width + _COST_OF_A_TEMPORARY * width)
    return absorbed < expanded


def _dense_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for tokens in (1, 3):
        shapes = [(2, heads, count, width) for heads, count in ((4, tokens), (1, 110)) for width in (48, 16)]
        seen = torch.arange(110) < torch.tensor([110, 7]).view(2, 1, 1, 1)
        yield *(torch.randn(shape, dtype=dtype) for shape in shapes), seen, 0.125, False


@op(
    fake=lambda query, latents: attention_result(query, latents),
    dtypes={"mask": MASK},
    samples=_dense_samples,
    query="B N S C",
    rotary_keys="B H L R",
)
def latent_attention(
    query: Tensor,
    rotary_query: Tensor,
    latents: Tensor,
    rotary_keys: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    plain_softmax: bool = False,
) -> Tensor:
    """`attention`, with queries and keys that come in two parts."""
    joined = torch.cat((query, rotary_query), dim=-1), torch.cat((latents, rotary_keys), dim=-1)
    return attention.reference(*joined, latents, mask, scale, causal, plain_softmax)


def _paged_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for requests, window in (([(1, 130), (1, 7), (0, 0)], 0), ([(1, 200), (6, 131)], 0), ([(2, 9)], 5)):
        query, _, _, keys, _, _, *pages = sample_step(dtype, requests, padding=1, heads=(4, 1), head_size=576)
        parts = [part.contiguous() for each in (query, keys) for part in each.split(512, dim=-1)]
        yield *parts, *pages, 0.05, True, window


@op(
    fake=lambda query: like_input(query),
    samples=_paged_samples,
    real_rows=real_tokens,
    dtypes=METADATA_DTYPES,
    cost=Cost(paged_reads("latent_cache", "rotary_cache")),
    query="T N C",
    rotary_cache="blocks block H R",
    block_table="requests pages",
)
def paged_latent_attention(
    query: Tensor,
    rotary_query: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    """`paged_attention`, with queries and keys that come in two parts."""
    joined = torch.cat((query, rotary_query), dim=-1), torch.cat((latent_cache, rotary_cache), dim=-1)
    return paged_attention.reference(
        *joined, latent_cache, block_table, lengths, query_starts, None, scale, causal, window, 0.0
    )


def absorbed_queries(
    run: Callable[..., Any],
    x: Tensor,
    query_down: Tensor | None,
    query_norm: Tensor | None,
    query_up: Tensor,
    key_up: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_eps: float,
    rope_style: int,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The query's part of `mla_prolog`'s decomposition."""
    if query_down is not None:
        x = run(rms_norm, run(linear, x, query_down, None), query_norm, query_eps, 0.0)
    heads, qk_nope_head_dim = key_up.shape[:2]
    query = run(linear, x, query_up, None).unflatten(-1, (heads, qk_nope_head_dim + cos.shape[-1]))
    rotary = run(rope, query[..., qk_nope_head_dim:], cos.unsqueeze(-2), sin.unsqueeze(-2), rope_style)
    return run(head_linear, query[..., :qk_nope_head_dim], key_up), rotary


def _decomposed_prolog(
    run: Callable[..., Any],
    x: Tensor,
    kv_down: Tensor,
    kv_norm: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    slot_mapping: Tensor,
    kv_eps: float,
    **operands: Any,
) -> tuple[Tensor, Tensor]:
    both, kv_lora_rank = run(linear, x, kv_down, None).unsqueeze(-2), kv_norm.shape[0]
    latent = run(rms_norm, both[..., :kv_lora_rank], kv_norm, kv_eps, 0.0)
    cos, sin = operands["cos"].unsqueeze(-2), operands["sin"].unsqueeze(-2)
    rotary_key = run(rope, both[..., kv_lora_rank:], cos, sin, operands["rope_style"])
    if x.dim() == 2:
        run(kv_write, latent, rotary_key, latent_cache, rotary_cache, slot_mapping)
    else:
        run(dense_write, latent.transpose(1, 2), rotary_key.transpose(1, 2), latent_cache, rotary_cache, slot_mapping)
    return absorbed_queries(run, x, **operands)


def _prolog_result(x: Tensor, key_up: Tensor, cos: Tensor) -> tuple[Tensor, Tensor]:
    heads, _, kv_lora_rank = key_up.shape
    return x.new_empty(*x.shape[:-1], heads, kv_lora_rank), x.new_empty(*x.shape[:-1], heads, cos.shape[-1])


def _prolog_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype) / (shape[-1] ** 0.5 if len(shape) > 1 else 1)

    paged, dense = ((3,), (2, 16, 1), torch.tensor([20, -1, 3])), ((2, 3), (2, 1, 16), torch.arange(4, 7))
    real, small = (1024, 1536, 128, 512, 64, INTERLEAVED_TO_NEOX), (40, 0, 16, 32, 8, INTERLEAVED)
    for width, q_lora_rank, qk_nope_head_dim, kv_lora_rank, rotary_dim, rope_style in (small, real):
        lowered = (random(q_lora_rank, width), random(q_lora_rank)) if q_lora_rank else (None, None)
        up = (
            random(2 * (qk_nope_head_dim + rotary_dim), q_lora_rank or width),
            random(2, qk_nope_head_dim, kv_lora_rank),
        )
        weights = (*lowered, *up, random(kv_lora_rank + rotary_dim, width), random(kv_lora_rank))
        for tokens, cache, slot_mapping in (paged, dense):
            x, angles = torch.randn(*tokens, width, dtype=dtype), torch.randn(*tokens, rotary_dim, dtype=dtype)
            caches = random(*cache, kv_lora_rank), random(*cache, rotary_dim)
            yield x, *weights, angles.cos(), angles.sin(), *caches, slot_mapping, 0.1, 1e-6, rope_style, True


@op(
    fake=_prolog_result,
    samples=_prolog_samples,
    decomposition=_decomposed_prolog,
    dtypes={"slot_mapping": INDEX},
    writes=("latent_cache", "rotary_cache"),
    x="... K",
    query_norm="Q",
    key_up="N D C",
    cos="... R",
)
def mla_prolog(
    x: Tensor,
    query_down: Tensor | None,
    query_norm: Tensor | None,
    query_up: Tensor,
    key_up: Tensor,
    kv_down: Tensor,
    kv_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    latent_cache: Tensor,
    rotary_cache: Tensor,
    slot_mapping: Tensor,
    query_eps: float,
    kv_eps: float,
    rope_style: int,
    frozen: bool,
) -> tuple[Tensor, Tensor]:
    """Project, norm and rotate x; cache its latent and its rotary key; give each head's two parts of the query.

    x is [token, channel] with paged caches, or [batch, token, channel] with dense caches, whose `slot_mapping`
    holds positions. cos and sin have a row for each of x's. A target may copy `frozen` weights.
    """
    operands = locals()
    return _decomposed_prolog(run_reference, **operands)
