"""The time that a vLLM engine's start spends on tracing and on our compiler, with empty caches and with full ones."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from ascend_compile import foreign
from benchmarks.decode import MODEL
from benchmarks.engine import ENVIRONMENT, start_engine
from benchmarks.startup import in_a_fresh_process


def _start(model: str, cache: str) -> dict[str, float]:
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=cache)
    started, spent = time.perf_counter(), {}
    from ascend_compile.integrations.vllm.compiler import DeferredGraph
    from ascend_compile.integrations.vllm.cpu_platform.worker import CpuWorker

    def timed(column: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = function(*args, **kwargs)
        spent[column] = time.perf_counter() - began
        return result

    # The first traces the model or loads its trace, and runs it once.
    foreign.wrap(CpuWorker, "determine_available_memory", functools.partial(timed, "tracing s"))
    foreign.wrap(DeferredGraph, "_compile", functools.partial(timed, "our compiler s"))
    compilation = {"inductor_compile_config": {"ascend": {"cache_dir": cache}}}
    start_engine(model, "ascend", compilation, load_format="dummy", skip_tokenizer_init=True, max_num_seqs=8)
    return {**spent, "whole start s": time.perf_counter() - started}


def measure() -> Iterator[dict[str, Any]]:
    """vLLM has a Qwen3 of its own. It runs transformers' Llama, and for such models it stores no trace."""
    llama = transformers.AutoConfig.from_pretrained(MODEL)
    sizes = {
        name: value for name, value in llama.to_dict().items() if name.endswith(("_size", "_heads", "_layers", "_dim"))
    }
    qwen3 = transformers.Qwen3Config(**sizes, tie_word_embeddings=True, architectures=["Qwen3ForCausalLM"])
    with tempfile.TemporaryDirectory() as folder:
        qwen3.save_pretrained(folder)
        for name, model in (("Qwen3 of SmolLM2's sizes", folder), ("SmolLM2", MODEL)):
            for caches in ("cold", "warm"):
                yield {"case": f"{name}, {caches}", **in_a_fresh_process(_start, model, folder)}
