"""What sampling and speculation cost in the vLLM engine, as time a token over plain greedy decoding."""

import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from ascend_compile.tools.timing import in_turns
from benchmarks.decode import MODEL
from benchmarks.engine import start_engine

_NUCLEUS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 0}
_SAMPLING: dict[str, dict[str, Any]] = {
    "top-k and top-p": _NUCLEUS,
    "top-p alone": {"temperature": 1.0, "top_p": 0.95, "seed": 0},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1},
    "5 log-probabilities": {"logprobs": 5},
    "a grammar": {"regex": "[a-z ]{400,}"},
}
_SENTENCES = "The harbour lights went out one by one, and the last ferry turned slowly towards the open sea. "
_TEXTS = {
    "repeating text": _SENTENCES * 6 + "The harbour",
    "other text": "A short history of the printing press begins in",
}
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
_ENGINES: list[Any] = []


def _start(threads: int, settings: dict[str, Any]) -> None:
    _ENGINES.append(start_engine(MODEL, "ascend", max_num_seqs=32, **settings))
    torch.set_num_threads(threads)


def _seconds_a_token(prompt: str, batch: int, tokens: int, regex: str | None = None, **settings: Any) -> float:
    """From each request's first token to its last."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    (core,), name = _ENGINES, time.monotonic_ns()
    settings = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, **settings}
    for index in range(batch):
        grammar = regex and StructuredOutputsParams(regex=regex)
        sampling = SamplingParams(structured_outputs=grammar, output_kind=RequestOutputKind.DELTA, **settings)
        core.add_request(f"{name}-{index}", prompt, sampling)
    begun: set[str] = set()
    while len(begun) < batch:
        begun.update(output.request_id for output in core.step())
    started, made = time.perf_counter(), 0
    while core.has_unfinished_requests():
        made += sum(len(output.outputs[0].token_ids) for output in core.step())
    return (time.perf_counter() - started) * batch / made


@contextlib.contextmanager
def _engine(**settings: Any) -> Iterator[Callable[..., float]]:
    """In a process of its own, since an engine changes torch."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _start, (torch.get_num_threads(), settings)) as pool:
        yield lambda *args, **kwargs: pool.submit(_seconds_a_token, *args, **kwargs).result()


def _rows(label: str, contestants: dict[str, Any], rounds: int) -> Iterator[dict[str, Any]]:
    times = in_turns(contestants, rounds, 1)
    greedy = times.pop("greedy")
    for name, found in times.items():
        ratio = statistics.median(ours / plain for ours, plain in zip(found, greedy, strict=True))
        yield {"case": f"{name}, {label}", "ms": statistics.median(found), "time over greedy": ratio}


def measure(rounds: int) -> Iterator[dict[str, Any]]:
    with _engine() as plain, _engine(speculative_config=_NGRAM) as speculating:
        for batch, tokens in ((1, 24), (32, 8)):
            settings = {"greedy": {}, **_SAMPLING}
            contestants = {
                name: functools.partial(plain, "Once", batch, tokens, **each) for name, each in settings.items()
            }
            yield from _rows(f"batch {batch}", contestants, rounds)
        for label, text in _TEXTS.items():
            contestants = {
                "greedy": functools.partial(plain, text, 1, 40),
                "ngram": functools.partial(speculating, text, 1, 40),
                "ngram with top-k and top-p": functools.partial(speculating, text, 1, 40, **_NUCLEUS),
            }
            yield from _rows(label, contestants, rounds)
