"""Multi-head latent attention, in its absorbed form.

A cached token is a latent of C channels, which is both key and value of every head, and R rotary channels of key.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_compile.ops.dense_attention import attention, dense_write
from ascend_compile.ops.definition import like_input, op, run_fake, run_reference
from ascend_compile.ops.matmul import head_linear, linear
from ascend_compile.ops.norm import rms_norm
from ascend_compile.ops.paged import kv_write, paged_attention, real_tokens, sample_step
from ascend_compile.ops.rotary import NEIGHBOURS, NEIGHBOURS_TO_HALVES, rope

# About how many multiplications take as long as writing one value to memory and reading it back.
_COST_OF_A_TEMPORARY = 32


def absorbing_pays(tokens: Any, length: Any, rank: int, own: int, rotary: int, value: int) -> Any:
    """Whether `tokens` queries reach `length` keys more cheaply as latents than expanded. Counted for one head."""
    absorbed = tokens * (rank * (own + value) + length * (2 * rank + rotary) + _COST_OF_A_TEMPORARY * 2 * rank)
    width = own + rotary + value
    expanded = length * (rank * (own + value) + tokens * width + _COST_OF_A_TEMPORARY * width)
    return absorbed < expanded


def _dense_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    for tokens in (1, 3):
        shapes = [(2, heads, count, width) for heads, count in ((4, tokens), (1, 110)) for width in (48, 16)]
        seen = torch.arange(110) < torch.tensor([110, 7]).view(2, 1, 1, 1)
        yield *(torch.randn(shape, dtype=dtype) for shape in shapes), seen, 0.125, False


@op(
    fake=lambda query, rotary_query, latents, *_: attention.fake(query, latents, latents),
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
    fake=like_input,
    samples=_paged_samples,
    real_rows=lambda *args: real_tokens(*args[5:7]),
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


def absorbed_queries(run: Callable[..., Any], x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """The query's part of `mla_prolog`'s steps."""
    query_down, query_norm, query_up, key_up, _, _, cos, sin, _, _, _, query_eps, _, pairing, _ = args
    if query_down is not None:
        x = run(rms_norm, run(linear, x, query_down, None), query_norm, query_eps, 0.0)
    heads, own, _ = key_up.shape
    query = run(linear, x, query_up, None).unflatten(-1, (heads, own + cos.shape[-1]))
    rotary = run(rope, query[..., own:], cos.unsqueeze(-2), sin.unsqueeze(-2), pairing)
    return run(head_linear, query[..., :own], key_up), rotary


def _prolog_steps(run: Callable[..., Any], x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, kv_down, kv_norm, cos, sin, latent_cache, rotary_cache, places, _, kv_eps, pairing, _ = args
    both, rank = run(linear, x, kv_down, None).unsqueeze(-2), kv_norm.shape[0]
    latent = run(rms_norm, both[..., :rank], kv_norm, kv_eps, 0.0)
    rotary_key = run(rope, both[..., rank:], cos.unsqueeze(-2), sin.unsqueeze(-2), pairing)
    if x.dim() == 2:
        run(kv_write, latent, rotary_key, latent_cache, rotary_cache, places)
    else:
        run(dense_write, latent.transpose(1, 2), rotary_key.transpose(1, 2), latent_cache, rotary_cache, places)
    return absorbed_queries(run, x, *args)


def _prolog_samples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype) / (shape[-1] ** 0.5 if len(shape) > 1 else 1)

    paged, dense = ((3,), (2, 16, 1), torch.tensor([20, -1, 3])), ((2, 3), (2, 1, 16), torch.arange(4, 7))
    real, small = (1024, 1536, 128, 512, 64, NEIGHBOURS_TO_HALVES), (40, 0, 16, 32, 8, NEIGHBOURS)
    for width, query_rank, own, rank, turned, pairing in (small, real):
        lowered = (random(query_rank, width), random(query_rank)) if query_rank else (None, None)
        up = random(2 * (own + turned), query_rank or width), random(2, own, rank)
        weights = (*lowered, *up, random(rank + turned, width), random(rank))
        for tokens, cache, places in (paged, dense):
            x, angles = torch.randn(*tokens, width, dtype=dtype), torch.randn(*tokens, turned, dtype=dtype)
            caches = random(*cache, rank), random(*cache, turned)
            yield x, *weights, angles.cos(), angles.sin(), *caches, places, 0.1, 1e-6, pairing, True


@op(
    fake=partial(absorbed_queries, run_fake),
    samples=_prolog_samples,
    steps=_prolog_steps,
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
    places: Tensor,
    query_eps: float,
    kv_eps: float,
    pairing: int,
    frozen: bool,
) -> tuple[Tensor, Tensor]:
    """Project, norm and rotate x; cache its latent and its rotary key; give each head's two parts of the query.

    x is [token, channel] with paged caches and slots, or [batch, token, channel] with dense caches and positions.
    cos and sin have a row for each of x's. A target may copy `frozen` weights.
    """
    weights = query_down, query_norm, query_up, key_up, kv_down, kv_norm
    caches = latent_cache, rotary_cache, places
    return _prolog_steps(run_reference, x, *weights, cos, sin, *caches, query_eps, kv_eps, pairing, frozen)
