"""Compile times and memory, each in a fresh process, and how they grow with the work."""

import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch

from benchmarks import decode
from benchmarks.timing import interleaved


@torch.no_grad()
def _first_call(backend: str, cache: str, model: str, **sizes: int) -> dict[str, float]:
    from ascend_compile.targets.cpu.build import native

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    native()
    compile_graph, spent = torch._dynamo.lookup_backend(backend), []

    def timed(*args: Any) -> Any:
        started = time.perf_counter()
        compiled = compile_graph(*args, **({"options": {"cache_dir": cache}} if backend == "ascend" else {}))
        spent.append(time.perf_counter() - started)
        return compiled

    step = decode.MODELS[model](**{"batch": 1, "context": 256, **sizes}).prepare(
        lambda each: torch.compile(each, backend=timed)
    )
    gc.collect()
    resident, started = psutil.Process().memory_info().rss, time.perf_counter()
    step()
    return {
        "backend s": sum(spent),
        "Dynamo and first call s": time.perf_counter() - started - sum(spent),
        "added MB": (psutil.Process().memory_info().rss - resident) / 1e6,
        "step ms": interleaved({"step": step}, 9)["step"],
    }


def in_a_fresh_process(function: Callable[..., dict[str, float]], *args: Any, **kwargs: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


@torch.no_grad()
def _capture(sizes: range) -> dict[str, float]:
    from ascend_compile.targets.cpu.graph import DEVICE
    from examples.gpt_fast import Decoder, Shape

    step, spent = torch.compile(Decoder(Shape(layers=3), 1, 256).bfloat16(), backend="ascend", dynamic=True), 0.0
    for size in sizes:
        inputs = torch.zeros(1, size, dtype=torch.int64), torch.arange(size)
        step(*inputs)
        started = time.perf_counter()
        step(*inputs)  # a shape is captured the second time that it is seen
        spent += time.perf_counter() - started
    return {"capture s": spent, "arena MB": DEVICE.pool.used_bytes / 1e6}


def measure() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as cache:
        for case, backend in (("Inductor, cold", "inductor"), ("cold", "ascend"), ("from the cache", "ascend")):
            yield {"case": f"transformers, {case}", **in_a_fresh_process(_first_call, backend, cache, "transformers")}
        for layers, context in ((3, 256), (30, 256), (3, 2560)):
            found = in_a_fresh_process(_first_call, "ascend", cache, "gpt-fast", layers=layers, context=context)
            yield {"case": f"gpt-fast, {layers} layers, context {context}", **found}
    for sizes in (range(33, 34), range(11, 34, 11), range(2, 34)):
        yield {"case": f"{len(sizes)} captured sizes up to 33", **in_a_fresh_process(_capture, sizes)}
