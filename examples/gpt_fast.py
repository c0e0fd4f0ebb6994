"""A Llama-style decoder with a static KV cache and its decode loop, in plain PyTorch, through backend "ascend"."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ascend_compile


@dataclass(frozen=True)
class Shape:
    """The defaults are those of SmolLM2-135M."""

    layers: int = 30
    width: int = 576
    heads: int = 9
    kv_heads: int = 3
    hidden: int = 1536
    vocabulary: int = 49152

    @property
    def head_size(self) -> int:
        return self.width // self.heads


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


def rotate(x: Tensor, freqs_cis: Tensor) -> Tensor:
    pairs, freqs_cis = x.float().unflatten(-1, (-1, 2)), freqs_cis[None, :, None]
    real = pairs[..., 0] * freqs_cis[..., 0] - pairs[..., 1] * freqs_cis[..., 1]
    imaginary = pairs[..., 1] * freqs_cis[..., 0] + pairs[..., 0] * freqs_cis[..., 1]
    return torch.stack((real, imaginary), dim=-1).flatten(3).type_as(x)


class Block(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, shape: Shape, batch: int, context: int) -> None:
        super().__init__()
        self.shape, self.splits = (
            shape,
            [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)],
        )
        self.attention_norm, self.mlp_norm = RMSNorm(shape.width), RMSNorm(shape.width)
        self.qkv = nn.Linear(shape.width, sum(self.splits), bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        self.gate, self.up = (nn.Linear(shape.width, shape.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(batch, shape.kv_heads, context, shape.head_size))

    def forward(self, x: Tensor, positions: Tensor, freqs_cis: Tensor, mask: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).split(self.splits, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.shape.head_size)) for part in parts)
        self.keys[:, :, positions] = rotate(k, freqs_cis).transpose(1, 2)
        self.values[:, :, positions] = v.transpose(1, 2)
        q = rotate(q, freqs_cis).transpose(1, 2)
        attended = F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    freqs_cis: Tensor
    causal: Tensor

    def __init__(self, shape: Shape, batch: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.blocks = nn.ModuleList(Block(shape, batch, context) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width)
        angles = torch.outer(torch.arange(context), 1e4 ** -(torch.arange(0, shape.head_size, 2) / shape.head_size))
        self.register_buffer("freqs_cis", torch.stack((angles.cos(), angles.sin()), dim=-1))
        self.register_buffer("causal", torch.ones(context, context, dtype=torch.bool).tril())

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The logits that follow the last of `tokens`."""
        x, freqs_cis, mask = self.embedding(tokens), self.freqs_cis[positions], self.causal[None, None, positions]
        for block in self.blocks:
            x = block(x, positions, freqs_cis, mask)
        return self.logits(self.norm(x)[:, -1])

    def logits(self, x: Tensor) -> Tensor:
        return F.linear(x, self.embedding.weight)


@torch.no_grad()
def main() -> None:
    model = Decoder(Shape(layers=2, width=128, heads=4, kv_heads=2, hidden=256, vocabulary=1000), batch=1, context=64)
    tokens = [model(torch.tensor([[1, 2, 3]]), torch.arange(3)).argmax(-1, keepdim=True)]
    step = torch.compile(model, backend="ascend")
    for position in range(3, 20):
        tokens.append(step(tokens[-1], torch.tensor([position])).argmax(-1, keepdim=True))
    print("Tokens:", torch.cat(tokens, dim=1).tolist())
    print(ascend_compile.stats())
    print(ascend_compile.explain(model)(tokens[-1], torch.tensor([20])))


if __name__ == "__main__":
    main()
