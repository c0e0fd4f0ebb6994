"""For each pass, the subgraph that it rewrites, as models spell it and at a real model's sizes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile import ops

Subgraph = tuple[Callable[..., Tensor], list[Tensor]]

SUBGRAPHS: dict[str, Callable[[int], Subgraph]] = {}
"""By rule name. Each takes the number of new tokens."""


def _listed(make: Callable[..., Subgraph]) -> Callable[..., Subgraph]:
    SUBGRAPHS[make.__name__] = make
    return make


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


@_listed
def quick_gelu(tokens: int) -> Subgraph:
    return lambda x: x * torch.sigmoid(1.702 * x), _random((tokens, 3072))


@_listed
def rms_norm(tokens: int) -> Subgraph:
    return _norm, _random((tokens, 4096), (4096,))


@_listed
def add_rms_norm(tokens: int) -> Subgraph:
    return lambda x, residual, weight: _norm(x + residual, weight), _random((tokens, 4096), (tokens, 4096), (4096,))


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


@_listed
def layer_norm(tokens: int) -> Subgraph:
    return _layer_norm, _random((tokens, 4096), (4096,), (4096,))


@_listed
def add_layer_norm(tokens: int) -> Subgraph:
    return lambda x, residual, *rest: _layer_norm(x + residual, *rest), _random((tokens, 4096)) + layer_norm(tokens)[1]


@_listed
def linear_activation(tokens: int) -> Subgraph:
    return lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)), _random((tokens, 384), (1536, 384), (1536,))


@_listed
def lora(tokens: int) -> Subgraph:
    def adapt(base: Tensor, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return base + F.linear(F.linear(x, down), up) * 2.0

    return adapt, _random((tokens, 4096), (tokens, 4096), (16, 4096), (4096, 16))


@_listed
def elementwise(tokens: int) -> Subgraph:
    """A diffusion transformer's gated residual, and the modulated norm after it."""

    def modulate(x: Tensor, update: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(x + gate * update, gate.shape) * (1 + scale) + shift

    return modulate, _random((tokens, 1152), (tokens, 1152), (1152,), (1152,), (1152,))


@_listed
def gated_activation(tokens: int) -> Subgraph:
    return lambda x: F.silu(x[:, :14336]) * x[:, 14336:], _random((tokens, 2 * 14336))


@_listed
def rope(tokens: int) -> Subgraph:
    return _rotate, _random((tokens, 32, 128), (tokens, 1, 128), (tokens, 1, 128))


@_listed
def qk_norm_rope(tokens: int) -> Subgraph:
    return lambda x, cos, sin, weight: _rotate(_norm(x, weight), cos, sin), rope(tokens)[1] + _random((128,))


@_listed
def attention_kv_write(tokens: int) -> Subgraph:
    def attend(
        query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, at: Tensor, mask: Tensor
    ) -> Tensor:
        keys.index_copy_(2, at, key), values.index_copy_(2, at, value)
        return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)

    positions, new, cache = torch.arange(512 - tokens, 512), (1, 8, tokens, 128), (1, 8, 512, 128)
    return attend, [
        *_random((1, 32, tokens, 128), new, new, cache, cache),
        positions,
        torch.arange(512) <= positions[:, None],
    ]


@_listed
def mla_absorb(tokens: int, context: int = 2048) -> Subgraph:
    """DeepSeek-V2-Lite."""

    def attend(query: Tensor, latent: Tensor, rotary_key: Tensor, up: Tensor) -> Tensor:
        key_nope, value = F.linear(latent, up).view(1, -1, 16, 256).transpose(1, 2).split(128, dim=-1)
        key = torch.cat((key_nope, rotary_key.expand(-1, 16, -1, -1)), dim=-1)
        return F.scaled_dot_product_attention(query, key, value)

    *operands, up = _random((1, 16, tokens, 192), (1, context, 512), (1, 1, context, 64), (16 * 256, 512))
    return attend, [*operands, up / 24]


@_listed
def mla_prolog(tokens: int) -> Subgraph:
    """DeepSeek-V2-Lite, from the layer's input to its attention over a short cache."""
    attend, (_, latents, rotary_keys, up) = mla_absorb(tokens, context=256)

    def block(
        x: Tensor, to_query: Tensor, to_kv: Tensor, gains: Tensor, cos: Tensor, sin: Tensor, *rest: Tensor
    ) -> Tensor:
        def rotate(x: Tensor) -> Tensor:
            even, odd = x[..., ::2], x[..., 1::2]
            return torch.cat((even * cos - odd * sin, odd * cos + even * sin), dim=-1)

        latents, rotary_keys, at, up = rest
        query_nope, rotary = F.linear(x, to_query).view(1, -1, 16, 192).transpose(1, 2).split([128, 64], dim=-1)
        latent, rotary_key = F.linear(x, to_kv)[:, None].split([512, 64], dim=-1)
        latents.index_copy_(2, at, _norm(latent, gains)), rotary_keys.index_copy_(2, at, rotate(rotary_key))
        return attend(torch.cat((query_nope, rotate(rotary)), dim=-1), latents, rotary_keys, up)

    x, *rest = _random((1, tokens, 2048), (16 * 192, 2048), (576, 2048), (512,), (tokens, 32), (tokens, 32))
    return block, [x / 200, *rest, latents[:, None].clone(), rotary_keys, torch.arange(256 - tokens, 256), up]


def _quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return (x / scales).round().clamp(-128, 127).to(torch.int8), scales


@_listed
def quantize(tokens: int) -> Subgraph:
    return lambda x: _quantized(x)[0], _random((tokens, 4096))


@_listed
def norm_quant(tokens: int) -> Subgraph:
    norm, args = add_rms_norm(tokens)
    return lambda *args: _quantized(norm(*args))[0], args


@_listed
def activation_quant(tokens: int) -> Subgraph:
    gate, args = gated_activation(tokens)
    return lambda x: _quantized(gate(x))[0], args


@_listed
def int8_linear(tokens: int) -> Subgraph:
    def multiply(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return (torch._int_mm(x, weight.T) * x_scales * scales).bfloat16()

    x, weight = (torch.randint(-128, 128, (rows, 1024), dtype=torch.int8) for rows in (tokens, 1024))
    return multiply, [x, torch.rand(tokens, 1), weight, torch.rand(1024)]


@_listed
def weight_only_linear(tokens: int) -> Subgraph:
    """4-bit codes in groups of 128."""

    def multiply(x: Tensor, words: Tensor, scales: Tensor) -> Tensor:
        codes = torch.stack((words & 15, words >> 4), -1).view(2048, 16, 128)
        return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))

    x, scales = _random((tokens, 2048), (2048, 16, 1))
    return multiply, [x, torch.randint(256, (2048, 1024), dtype=torch.uint8), scales / 64]


@_listed
def moe(tokens: int) -> Subgraph:
    """Four of 16 experts, each of Qwen3-30B-A3B's size."""

    def mix(x: Tensor, gate_up: Tensor, down: Tensor, topk_weights: Tensor, experts: Tensor) -> Tensor:
        ids, order = experts.flatten().sort()
        ends = torch.histc(ids.float(), 16, 0, 15).cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(x[order // 4], gate_up.mT, offs=ends).chunk(2, dim=-1)
        rows = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends) * topk_weights.flatten()[order][:, None]
        back = torch.empty_like(order)
        back[order] = torch.arange(len(order), device=order.device)
        return rows[back].view(len(x), 4, -1).sum(1).to(x.dtype)

    x, gate_up, down = _random((tokens, 2048), (16, 2 * 768, 2048), (16, 2048, 768))
    return mix, [x, gate_up / 45, down / 28, *torch.randn(tokens, 16).softmax(-1).topk(4)]


@_listed
def expert_combine(tokens: int) -> Subgraph:
    """At DeepSeek-V3's sizes. Only the NPU has a lowering."""

    def add_shared(rows: Tensor, shared: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        total: Tensor = ops.combine_experts(rows, places, weights, False, 1.0, None) * 2.5 + shared
        return total

    routing = torch.randperm(8 * tokens, dtype=torch.int32), torch.rand(tokens, 8)
    return add_shared, [*_random((8 * tokens, 7168), (tokens, 7168)), *routing]
