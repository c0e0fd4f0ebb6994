"""Pretrained models of several kinds, compiled with default options, against eager PyTorch and tuned Inductor."""

import copy
import functools
import itertools
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ascend_compile
from benchmarks.decode import MODEL
from benchmarks.timing import interleaved

_NEW_TOKENS = 16
DIT = "diffusers DiT block"
FORWARD_INPUTS: dict[str, Callable[[], dict[str, torch.Tensor]]] = {
    "sentence-transformers/all-MiniLM-L6-v2": lambda: {"input_ids": torch.randint(999, 9999, (8, 64))},
    "google/vit-base-patch16-224": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "google-t5/t5-small": lambda: {
        "input_ids": torch.randint(99, 9999, (1, 128)),
        "decoder_input_ids": torch.randint(99, 9999, (1, 32)),
    },
    "openai/whisper-tiny": lambda: {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": torch.tensor([[50258, 50259]]),
    },
    "openai-community/gpt2": lambda: {"input_ids": torch.randint(99, 9999, (1, 128))},
    DIT: lambda: {
        "hidden_states": torch.randn(1, 256, 1152),
        "timestep": torch.tensor([500]),
        "class_labels": torch.tensor([7]),
    },
    "microsoft/resnet-50": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
}


def load(name: str, dtype: torch.dtype) -> tuple[Any, dict[str, torch.Tensor]]:
    inputs = {key: each.to(dtype) if each.is_floating_point() else each for key, each in FORWARD_INPUTS[name]().items()}
    if name != DIT:
        model = transformers.AutoModel.from_pretrained(name, dtype=dtype)
        model.config.use_cache = False
        return model, inputs
    from diffusers.models.attention import BasicTransformerBlock

    # DiT-XL's block.
    settings = {"activation_fn": "gelu-approximate", "attention_bias": True, "norm_elementwise_affine": False}
    block = BasicTransformerBlock(1152, 16, 72, norm_type="ada_norm_zero", num_embeds_ada_norm=1000, **settings)
    return block.to(dtype).eval(), inputs


def against_inductor(case: str, function: Any, inputs: dict[str, Any], rounds: int, *, tuned: bool) -> dict[str, Any]:
    """Without `tuned`, eager PyTorch is the only peer."""
    torch.compiler.reset()
    compile_apart = functools.partial(torch.compile, function, isolate_recompiles=True)
    functions = {"eager": function, "ascend": compile_apart(backend="ascend", options={"cache_dir": None})}
    if tuned:
        functions["inductor"] = compile_apart(options={"max_autotune": True, "cpp_wrapper": True})
    contestants = {name: functools.partial(each, **inputs) for name, each in functions.items()}
    first_calls = {}
    for name, run in contestants.items():
        # Dynamo must see this setting too, so it cannot be one of Inductor's options.
        with torch._inductor.config.patch(freezing=name == "inductor"), torch._inductor.utils.fresh_cache(delete=False):
            first_calls[name] = timeit.timeit(run, number=1)
    times = interleaved(contestants, rounds, 1)
    return {
        "case": case,
        **{f"{name} ms": time for name, time in times.items()},
        **{f"over {name}": time / times["ascend"] for name, time in times.items() if name != "ascend"},
        **{f"first call s, {name}": seconds for name, seconds in first_calls.items() if name != "eager"},
    }


def sliding_window(rounds: int, tokens: int = 1024, window: int = 256) -> dict[str, Any]:
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < window), None, None, tokens, tokens, device="cpu")
    inputs = dict(zip(("query", "key", "value"), torch.randn(3, 1, 8, tokens, 64), strict=True), block_mask=mask)
    return against_inductor(f"flex_attention, window {window} of {tokens}", flex_attention, inputs, rounds, tuned=True)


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


def measure(rounds: int) -> Iterator[dict[str, Any]]:
    for name, dtype in itertools.product(FORWARD_INPUTS, (torch.float32, torch.bfloat16)):
        # Our convolutions are ATen's, so a ResNet is held only to eager's time.
        yield against_inductor(f"{name}, {dtype}", *load(name, dtype), rounds, tuned="resnet" not in name)
    yield sliding_window(rounds)
    for name in ("openai-community/gpt2", MODEL):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for cache in ("static", "dynamic"):
            yield _row(f"{name}, {cache} cache", model, functools.partial(_generate, cache=cache), rounds)
