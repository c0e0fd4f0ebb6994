"""Time per token in the vLLM engine, with our backend and with Inductor, beside our bare step."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.decode import MODEL, transformers_steps
from benchmarks.timing import interleaved

BATCHES = (1, 8)
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
_CALLS, _STEPS_A_CALL, _FIRST_LENGTH = 1, 4, 200


def start_engine(model: str, backend: str, compilation: dict[str, Any] | None = None, **settings: Any) -> Any:
    """In this process, which it changes for good."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM

    settings = {"dtype": "bfloat16", "max_model_len": 1024, "enable_prefix_caching": False, **settings}
    return LLM(model, compilation_config={"backend": backend, **(compilation or {})}, **settings).llm_engine


def _serve(backend: str, threads: int, commands: Connection) -> None:
    """A batch size starts requests; None decodes."""
    running: list[str] = []
    core = start_engine(MODEL, backend, max_num_seqs=max(BATCHES))
    from vllm import SamplingParams

    torch.set_num_threads(threads)
    sampling = SamplingParams(temperature=0, max_tokens=800, ignore_eos=True)
    while (batch := commands.recv()) != 0:
        if batch:
            core.abort_request(running)
            running = [f"{batch}-{index}" for index in range(batch)]
            for name in running:
                core.add_request(
                    name, {"prompt_token_ids": torch.randint(100, 10_000, (_FIRST_LENGTH,)).tolist()}, sampling
                )
        for _ in range(_STEPS_A_CALL):
            core.step()
        commands.send(None)


@contextlib.contextmanager
def _engine(backend: str) -> Iterator[Callable[..., None]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(backend, torch.get_num_threads(), theirs))
    process.start()
    theirs.close()

    def ask(batch: int | None = None) -> None:
        ours.send(batch)
        ours.recv()

    try:
        yield ask
        ours.send(0)
        process.join(60)
    finally:
        process.kill()


def _repeat(step: Callable[[], Any]) -> None:
    for _ in range(_STEPS_A_CALL):
        step()


def measure(rounds: int) -> Iterator[dict[str, Any]]:
    """The context grows from 200 as the rounds pass, by 8 tokens a round."""
    with _engine("ascend") as ascend, _engine("inductor") as inductor:
        for batch in BATCHES:
            torch.compiler.reset()
            bare = transformers_steps(batch, 256).prepare(lambda model: torch.compile(model, backend="ascend"))
            bare(), ascend(batch), inductor(batch)
            contestants: dict[str, Any] = {
                "bare": functools.partial(_repeat, bare),
                "ascend": ascend,
                "inductor": inductor,
            }
            times = {name: time / _STEPS_A_CALL for name, time in interleaved(contestants, rounds, _CALLS).items()}
            yield {
                "batch": batch,
                **{f"{name} ms": time for name, time in times.items()},
                "ms above the bare step": times["ascend"] - times["bare"],
                "over inductor": times["inductor"] / times["ascend"],
            }
