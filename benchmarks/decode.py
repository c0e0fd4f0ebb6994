"""A SmolLM2-135M decode step in bfloat16, with a nearly full static cache, against eager and tuned Inductor."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.timing import interleaved, publish
from examples.gpt_fast import Decoder, Shape

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPILERS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "inductor": {"options": {"freezing": True, "max_autotune": True, "cpp_wrapper": True}},
    "ascend": {"backend": "ascend"},
}

Compile = Callable[[torch.nn.Module], Callable[..., Any]]
Step = Callable[[], Tensor]


def transformers_steps(batch: int, context: int) -> Callable[[Compile], Step]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    filled = transformers.StaticCache(config=model.config, max_cache_len=context)
    model(torch.randint(100, 10_000, (1, context - 6)), cache=filled, logits_to_keep=1)
    token = torch.randint(100, 10_000, (batch, 1))

    def prepare(compile_model: Compile) -> Step:
        cache = copy.deepcopy(filled)
        lengths = [layer.cumulative_length for layer in cache.layers]
        known = [length.clone() for length in lengths]
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.repeat(batch, 1, 1, 1), layer.values.repeat(batch, 1, 1, 1)
            for tensor in (layer.keys, layer.values, layer.cumulative_length):
                torch._dynamo.mark_static_address(tensor)
        forward = compile_model(copy.deepcopy(model))

        def step() -> Tensor:
            torch._foreach_copy_(lengths, known)  # each step decodes the same position
            return forward(token, cache=cache).logits

        return step

    return prepare


def gpt_fast_steps(batch: int, context: int) -> Callable[[Compile], Step]:
    model = Decoder(Shape(), batch, context).bfloat16()
    for block in model.blocks:
        for cache in block.buffers():
            cache.normal_()
    token, position = torch.randint(100, 10_000, (batch, 1)), torch.tensor([context - 6])

    def prepare(compile_model: Compile) -> Step:
        forward = compile_model(copy.deepcopy(model))
        return lambda: forward(token, position)

    return prepare


MODELS = {"transformers": transformers_steps, "gpt-fast": gpt_fast_steps}


def measure(model: str, batch: int, context: int, peers: list[str], rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    prepare, steps, outputs = MODELS[model](batch, context), {}, {}
    for name in (*peers, "ascend"):
        print(f"{model}, batch {batch}: warming up {name}")
        settings = COMPILERS[name]
        steps[name] = prepare(lambda module: module if settings is None else torch.compile(module, **settings))  # noqa: B023
        # Dynamo reads this setting too, and hands Inductor the weights to freeze only if it is on while tracing.
        with torch._inductor.config.patch(freezing=name == "inductor"):
            outputs[name] = [steps[name]() for _ in range(3)][-1].float()
    for name in peers:
        if (error := (outputs["ascend"] - outputs[name]).norm() / outputs[name].norm()) > 0.1:
            raise RuntimeError(f"The logits of ascend and {name} differ by {error:.0%}")
    times = interleaved(steps, rounds)
    return {
        "model": model,
        "batch": batch,
        "context": context,
        **{f"{name} ms": time for name, time in times.items()},
        **{f"speed-up over {name}": times[name] / times["ascend"] for name in peers},
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--peers", nargs="*", choices=["eager", "inductor"], default=["eager", "inductor"])
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    torch.manual_seed(0)
    publish(
        "decode",
        [
            measure(model, batch, given.context, given.peers, given.rounds)
            for model in given.models
            for batch in given.batches
        ],
    )


if __name__ == "__main__":
    main()
