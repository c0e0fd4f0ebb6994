"""Steps of decoders and of a CLIP tower, against tuned Inductor, llama.cpp and the memory's speed."""

import copy
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.timing import interleaved
from examples.gpt_fast import Decoder, Shape

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = ("eager", "inductor", "llama.cpp")
SHAPES = {"135M": Shape(), "1B": Shape(16, 2048, 32, 8, 8192, 128256)}
_COMPILERS: dict[str, dict[str, Any]] = {
    "eager": {"disable": True},
    "inductor": {"options": {"freezing": True, "max_autotune": True, "cpp_wrapper": True}},
    "ascend": {"backend": "ascend"},
}

Compile = Callable[[torch.nn.Module], Callable[..., Any]]
Step = Callable[[], Tensor]


@dataclass
class Workload:
    prepare: Callable[[Compile], Step]
    bytes_read: int = 0
    """Of weights and caches, in one step."""
    llama_cpp_inputs: tuple[Any, str, Tensor, Tensor] | None = None
    """A model or a shape, the type of its weights, a prefix, and each request's new tokens."""
    same_weights: bool = False
    """As llama.cpp's, so that the results can be compared."""


@functools.cache
def smollm2() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)


def _inputs(batch: int, context: int, tokens: int) -> tuple[Tensor, Tensor]:
    """A prefix that leaves the cache nearly full, and each request's new tokens."""
    return torch.randint(100, 10_000, (max(0, context - tokens - 5),)), torch.randint(100, 10_000, (batch, tokens))


def _bytes_read(model: torch.nn.Module, shape: Shape, batch: int, positions: int) -> int:
    codes = [each for name, each in model.named_buffers() if name.endswith(("words", "scales"))]
    # A model with codes has a head of its own, and reads few rows of its embedding.
    weights = codes or model.parameters()
    return (
        sum(each.nbytes for each in weights) + 4 * batch * positions * shape.layers * shape.kv_heads * shape.head_size
    )


def transformers_steps(batch: int, context: int, tokens: int = 1) -> Workload:
    model, (prefix, new) = smollm2(), _inputs(batch, context, tokens)
    filled = transformers.StaticCache(config=model.config, max_cache_len=context)
    # In float32, whose matmuls are the quicker ones in eager PyTorch on most CPUs.
    copy.deepcopy(model).float()(prefix[None] if len(prefix) else new[:1], cache=filled, logits_to_keep=1)

    def prepare(compile_model: Compile) -> Step:
        cache = copy.deepcopy(filled)
        lengths = [layer.cumulative_length for layer in cache.layers]
        known = [torch.tensor(len(prefix))] * len(lengths)
        for layer in cache.layers:
            layer.keys, layer.values = (each.bfloat16().repeat(batch, 1, 1, 1) for each in (layer.keys, layer.values))
            for tensor in (layer.keys, layer.values, layer.cumulative_length):
                torch._dynamo.mark_static_address(tensor)
        forward = compile_model(copy.deepcopy(model))

        def step() -> Tensor:
            torch._foreach_copy_(lengths, known)  # each step decodes the same position
            return forward(new, cache=cache, logits_to_keep=1).logits[:, -1]

        return step

    return Workload(
        prepare, _bytes_read(model, Shape(), batch, len(prefix)), (model, "BF16", prefix, new), same_weights=True
    )


def filled_decoder(make: Callable[[], Decoder]) -> Decoder:
    model = make().bfloat16()
    for block in model.blocks:
        for cache in block.buffers(recurse=False):
            cache.normal_()
    return model


def decoder_steps(
    model: Decoder, shape: Shape, batch: int, context: int, tokens: int = 1, llama_cpp_type: str = "BF16"
) -> Workload:
    prefix, new = _inputs(batch, context, tokens)
    positions = len(prefix) + torch.arange(tokens)

    def prepare(compile_model: Compile) -> Step:
        forward = compile_model(copy.deepcopy(model))
        return lambda: forward(new, positions)

    return Workload(prepare, _bytes_read(model, shape, batch, len(prefix)), (shape, llama_cpp_type, prefix, new))


def gpt_fast_steps(
    batch: int, context: int, tokens: int = 1, layers: int = 0, shape: Shape = SHAPES["135M"]
) -> Workload:
    shape = replace(shape, layers=layers or shape.layers)
    return decoder_steps(filled_decoder(lambda: Decoder(shape, batch, context)), shape, batch, context, tokens)


def clip_tower() -> Workload:
    """The default configuration is ViT-B/32."""
    tower = transformers.CLIPVisionModel(transformers.CLIPVisionConfig()).bfloat16().eval()
    pixels = torch.randn(1, 3, 224, 224).bfloat16()

    def prepare(compile_model: Compile) -> Step:
        forward = compile_model(copy.deepcopy(tower))
        return lambda: forward(pixels).pooler_output

    return Workload(prepare)


MODELS = {"transformers": transformers_steps, "gpt-fast": gpt_fast_steps}


def _streams(size: int) -> dict[str, Step]:
    """Two ways to read so many bytes once. The quicker stands for the memory's bandwidth."""
    matrix = torch.ones(size // 4096, 1024)
    return {"stream sum": matrix.sum, "stream product": functools.partial(torch.mv, matrix, matrix[0])}


def contestants(workload: Workload, peers: Collection[str]) -> dict[str, Step]:
    """Each is warm, and agrees with the others that have its weights."""
    torch.compiler.reset()
    steps, outputs = {}, {}
    for name, settings in _COMPILERS.items():
        if name == "ascend" or name in peers:
            steps[name] = workload.prepare(functools.partial(torch.compile, **settings))
            # Dynamo reads this setting too, and hands Inductor the weights to freeze only if it is on while tracing.
            with torch._inductor.config.patch(freezing=name == "inductor"):
                outputs[name] = [steps[name]() for _ in range(2)][-1].float()
    if "llama.cpp" in peers and workload.llama_cpp_inputs:
        from benchmarks import llama_cpp_peer

        theirs = llama_cpp_peer.steps(*workload.llama_cpp_inputs)
        outputs |= {name: step().clone() for name, step in theirs.items() if workload.same_weights}
        steps |= theirs
    for name, output in outputs.items():
        if (error := (outputs["ascend"] - output).norm() / output.norm()) > 0.1:
            raise RuntimeError(f"The results of ascend and {name} differ by {error:.0%}")
    return steps


def measure(workload: Workload, peers: Collection[str], rounds: int) -> dict[str, Any]:
    steps = contestants(workload, peers)
    best: dict[str, float] = {}
    for name, time in interleaved(
        steps | (_streams(workload.bytes_read) if workload.bytes_read else {}), rounds
    ).items():
        best[name.split()[0]] = min(time, best.get(name.split()[0], time))
    stream = best.pop("stream", None)
    return {
        **{f"{name} ms": time for name, time in best.items()},
        **{f"over {name}": time / best["ascend"] for name, time in best.items() if name != "ascend"},
        **(
            {"stream GB/s": workload.bytes_read / stream / 1e6, "share of stream": stream / best["ascend"]}
            if stream
            else {}
        ),
    }
