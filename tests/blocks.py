"""Blocks that no rule names whole, each with its inputs."""

import math
import random

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.models import randomise_norms
from tests.programs.layer_formulas import CHAIN_STEPS

WIDTH, HEADS, BATCH, TOKENS = 64, 4, 2, 9


class NanoGptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def attend(self, x, causal):
        heads = [each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in self.qkv(x).split(WIDTH, dim=2)]
        attended = F.scaled_dot_product_attention(*heads, is_causal=causal)
        return self.out(attended.transpose(1, 2).contiguous().view(x.shape))

    def feed_forward(self, x):
        x = self.up(x)
        return self.down(0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))))

    def forward(self, x):
        x = x + self.attend(self.norm_1(x), causal=True)
        return x + self.feed_forward(self.norm_2(x))


class DitBlock(NanoGptBlock):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False, eps=1e-6)
        self.ada_ln = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))

    def forward(self, x, condition):
        shift_1, scale_1, gate_1, shift_2, scale_2, gate_2 = self.ada_ln(condition).chunk(6, dim=1)
        x = x + gate_1[:, None] * self.attend(self.norm(x) * (1 + scale_1[:, None]) + shift_1[:, None], causal=False)
        return x + gate_2[:, None] * self.feed_forward(self.norm(x) * (1 + scale_2[:, None]) + shift_2[:, None])


def _layer(family, pick, **sizes):
    config = transformers.AutoConfig.for_model(family, **sizes)
    return pick(transformers.AutoModel.from_config(config))


_SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": 128, "num_hidden_layers": 1}
_T5_SIZES = {"d_model": WIDTH, "num_heads": HEADS, "d_kv": 16, "d_ff": 128, "num_layers": 2, "vocab_size": 8}
_MODULES = {
    "DiT": DitBlock,
    "nanoGPT": NanoGptBlock,
    "BERT": lambda: _layer("bert", lambda model: model.encoder.layer[0], vocab_size=8, **_SIZES),
    "T5": lambda: _layer("t5", lambda model: model.encoder.block[1], feed_forward_proj="gated-gelu", **_T5_SIZES),
    "ViT": lambda: _layer(
        "vit", lambda model: next(each for each in model.modules() if isinstance(each, nn.ModuleList))[0], **_SIZES
    ),
}
BLOCKS = list(_MODULES)
RANDOM_BLOCKS = [f"random {seed}" for seed in range(6)]


def _random_block(seed, dtype):
    """The program generator's chains, before, between and after two matmuls. They may read any earlier value."""
    draw, lines, values = random.Random(seed), [], ["x", "gate"]
    for matmul in ("F.linear({}, weight)", "F.linear({}, weight, gate[0, 0])", "{}"):
        latest = values[-1] if lines else "x"
        for _ in range(draw.randint(2, 5)):
            lines.append(f"v{len(lines)} = {draw.choice(CHAIN_STEPS).format(a=latest, b=draw.choice(values))}")
            values.append(latest := f"v{len(lines) - 1}")
        lines.append(f"v{len(lines)} = {matmul.format(f'{latest}.tanh()')}")
        values.append(f"v{len(lines) - 1}")
    scope = {"torch": torch, "F": F}
    exec("\n    ".join(["def forward(self, x, gate, weight):", *lines, f"return {values[-1]}"]), scope)
    shapes = (BATCH, TOKENS, WIDTH), (BATCH, 1, WIDTH), (WIDTH, WIDTH)
    args = [torch.randn(shape, dtype=dtype) / (8 if len(shape) == 2 else 1) for shape in shapes]
    return type("RandomBlock", (nn.Module,), {"forward": scope["forward"]})(), args


def block(name, dtype):
    if name in RANDOM_BLOCKS:
        return _random_block(RANDOM_BLOCKS.index(name), dtype)
    args = [torch.randn(BATCH, TOKENS, WIDTH, dtype=dtype)]
    if name == "DiT":
        args.append(torch.randn(BATCH, WIDTH, dtype=dtype))
    if name == "T5":
        args += [None, torch.randn(1, HEADS, TOKENS, TOKENS, dtype=dtype)]
    return randomise_norms(_MODULES[name]()).to(dtype).eval(), args


def is_heavy(launch):
    return any(word in launch for word in ("linear", "matmul", "mm", "attention"))


def assert_at_most_one_launch_between_heavy_ones(launches):
    light = [not is_heavy(each) for each in launches]
    assert not any(map(min, light, light[1:])) and not all(light), launches
