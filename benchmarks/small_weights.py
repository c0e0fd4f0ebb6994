"""Weights of 8 and 4 bits in plain PyTorch: a linear layer against bfloat16, and decode steps against llama.cpp."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ascend_compile.ops.weight_only import random_words
from benchmarks import decode
from benchmarks.timing import interleaved
from examples.gpt_fast import Decoder, Shape

_LLAMA_CPP_TYPES = {8: "Q8_0", 4: "Q4_0"}


class QuantisedLinear(nn.Module):
    """Random symmetric codes in groups of 32, as llama.cpp's are."""

    words: Tensor
    scales: Tensor

    def __init__(self, channels: int, outputs: int, bits: int) -> None:
        super().__init__()
        self.register_buffer("words", random_words(torch.int32, outputs, channels * bits // 32).view(torch.int8))
        self.register_buffer("scales", torch.full((outputs, channels // 32, 1), 2**-bits / channels**0.5).bfloat16())
        self.bits = bits

    def forward(self, x: Tensor) -> Tensor:
        codes = self.words if self.bits == 8 else torch.stack((self.words << 4 >> 4, self.words >> 4), -1)
        return F.linear(x, (codes.view(len(self.words), -1, 32).to(x.dtype) * self.scales).flatten(1))


class _QuantisedDecoder(Decoder):
    def __init__(self, shape: Shape, batch: int, context: int, bits: int) -> None:
        super().__init__(shape, batch, context)
        for block in self.blocks:
            for name, layer in list(block.named_children()):
                if isinstance(layer, nn.Linear):
                    setattr(block, name, QuantisedLinear(layer.in_features, layer.out_features, bits))
        self.head = QuantisedLinear(shape.width, shape.vocabulary, bits)

    def logits(self, x: Tensor) -> Any:
        return self.head(x)


def _linear_layers(rounds: int) -> Iterator[dict[str, Any]]:
    """Together the layers are far larger than the cache."""
    width, count = 2048, 48
    kinds: dict[int, Any] = {bits: functools.partial(QuantisedLinear, width, width, bits) for bits in (8, 4)}
    kinds[16] = functools.partial(nn.Linear, width, width, bias=False, dtype=torch.bfloat16)
    stacks = {bits: [make() for _ in range(count)] for bits, make in kinds.items()}
    for rows in (1, 8, 256):
        torch.compiler.reset()
        each_layer = torch.compile(lambda layers, xs: [f(x) for f, x in zip(layers, xs, strict=True)], backend="ascend")
        inputs = [torch.randn(rows, width).bfloat16() for _ in range(count if rows < 256 else 4)]
        steps = {
            str(bits): functools.partial(each_layer, stack[: len(inputs)], inputs) for bits, stack in stacks.items()
        }
        times = interleaved(steps, rounds)
        for bits in ("8", "4"):
            yield {
                "case": f"int{bits} linear, {rows} rows",
                "ascend ms": times[bits],
                "over bfloat16": times["16"] / times[bits],
            }


def _steps(shape: Shape, bits: int, batch: int) -> decode.Workload:
    model = decode.filled_decoder(lambda: _QuantisedDecoder(shape, batch, 256, bits))
    return decode.decoder_steps(model, shape, batch, 256, llama_cpp_type=_LLAMA_CPP_TYPES[bits])


def measure(peers: Collection[str], rounds: int) -> Iterator[dict[str, Any]]:
    yield from _linear_layers(rounds)
    for name, shape in decode.SHAPES.items():
        for bits in _LLAMA_CPP_TYPES:
            for batch in (1, 8):
                found = decode.measure(_steps(shape, bits, batch), {"llama.cpp"} & set(peers), rounds)
                yield {"case": f"{name}, int{bits}, batch {batch}", **found}
