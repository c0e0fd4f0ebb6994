"""Pretrained models of several kinds, compiled with default options, against eager PyTorch."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import ascend_compile
from benchmarks.decode import MODEL
from benchmarks.timing import interleaved

_NEW_TOKENS = 16
_FORWARD_INPUTS: dict[str, Callable[[], dict[str, torch.Tensor]]] = {
    "sentence-transformers/all-MiniLM-L6-v2": lambda: {"input_ids": torch.randint(999, 9999, (8, 64))},
    "google/vit-base-patch16-224": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "microsoft/resnet-50": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "openai/whisper-tiny": lambda: {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": torch.tensor([[50258, 50259]]),
    },
}


def _row(case: str, model: Any, use: Callable[[Any], Any], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    ours = copy.deepcopy(model)
    ours.forward = torch.compile(ours.forward, backend="ascend")
    for _ in range(3):
        use(ours)
    before = ascend_compile.stats()["replays"]
    use(ours)
    replays = ascend_compile.stats()["replays"] - before
    times = interleaved({"eager": functools.partial(use, model), "ascend": functools.partial(use, ours)}, rounds, 1)
    return {
        "case": case,
        **{f"{name} ms": time for name, time in times.items()},
        "over eager": times["eager"] / times["ascend"],
        "replays a call": replays,
    }


def _generate(model: Any, cache: str) -> Any:
    lengths = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
    return model.generate(torch.arange(100, 108)[None], do_sample=False, cache_implementation=cache, **lengths)


def _forward(model: Any, inputs: dict[str, torch.Tensor]) -> Any:
    return model(**inputs)


def measure(rounds: int) -> Iterator[dict[str, Any]]:
    for name, inputs in _FORWARD_INPUTS.items():
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        yield _row(name, model, functools.partial(_forward, inputs=inputs()), rounds)
    for name in ("openai-community/gpt2", MODEL):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for cache in ("static", "dynamic"):
            yield _row(f"{name}, {cache} cache", model, functools.partial(_generate, cache=cache), rounds)
