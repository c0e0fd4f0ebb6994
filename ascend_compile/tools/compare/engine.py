"""Start the engine that vLLM's flags describe, and decode with it."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ascend_compile.tools.compare import Figures, Side, Workload

_DEFAULT_CONTEXT, _TIMED_TOKENS = 2048, 64


class BadInputError(Exception):
    """The command line is at fault, so no engine's log would help."""


def engine_arguments(workload: Workload, side: Side, scratch: Path) -> Any:
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise BadInputError(f"vLLM's flags: {message}")

    parser = EngineArgs.add_cli_args(Parser())
    parser.add_argument("model_name", metavar="MODEL")
    given = parser.parse_args(list(workload.engine_flags))
    given.model = model = given.model_name
    if Path(model).is_dir() and not any(Path(model, name).is_file() for name in ("config.json", "params.json")):
        raise BadInputError(f"The folder {model} has no config.json.")
    if not Path(model).is_dir() and (Path(model).exists() or model.startswith(("/", ".", "~"))):
        raise BadInputError(f"{model} is no folder. Give the folder of a config.json, or a model's name on the hub.")
    arguments = EngineArgs.from_cli_args(given)
    if arguments.enforce_eager:
        raise BadInputError("With --enforce-eager nothing is compiled, so both sides would be the same.")
    arguments.compilation_config.backend = "ascend" if side == "ours" else ""
    arguments.skip_tokenizer_init = arguments.disable_log_stats = True
    # vllm-ascend would write this file into the working directory.
    runtime_config = {"runtime_config_path": str(scratch / "runtime_config.json")}
    arguments.additional_config = runtime_config | (arguments.additional_config or {})
    return arguments


def checked_context(workload: Workload, config: Any) -> int:
    """The positions of each request, if the engine can serve the workload."""
    model, most_requests = config.model_config, config.scheduler_config.max_num_seqs
    if model.runner_type != "generate":
        raise BadInputError(f"{model.model} is served for {model.runner_type}, which has no decode step.")
    if workload.batch > most_requests:
        raise BadInputError(f"--batch {workload.batch} is more than the engine's --max-num-seqs, {most_requests}.")
    if (workload.context or 0) > model.max_model_len:
        raise BadInputError(f"--context {workload.context} is more than the model's length, {model.max_model_len}.")
    return int(workload.context or min(_DEFAULT_CONTEXT, model.max_model_len))


def decode_steps(engine: Any, batch: int, prompt_length: int, tokens: int) -> Iterator[list[list[int]]]:
    """Run the prefills. Then run a step for each item, which holds the tokens of every request so far."""
    from vllm import SamplingParams

    vocabulary = range(engine.vllm_config.model_config.get_vocab_size())
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    for request in range(batch):
        prompt = random.Random(request).choices(vocabulary, k=prompt_length)
        engine.add_request(str(request), {"prompt_token_ids": prompt}, sampling)
    answers: list[list[int]] = [[] for _ in range(batch)]
    while engine.has_unfinished_requests():
        for output in engine.step():
            answers[int(output.request_id)] = list(output.outputs[0].token_ids)
        if all(answers):
            yield answers


def time_decoding(workload: Workload, side: Side, scratch: Path) -> Figures:
    from vllm import LLMEngine

    config = engine_arguments(workload, side, scratch).create_engine_config()
    context = checked_context(workload, config)
    engine, longest = LLMEngine.from_vllm_config(config, disable_log_stats=True), config.model_config.max_model_len
    try:
        prompt_length = max(1, min(context, longest - _TIMED_TOKENS))
        steps = decode_steps(engine, workload.batch, prompt_length, _TIMED_TOKENS)
        answers = next(steps)
        started, before = time.perf_counter(), sum(map(len, answers))
        *_, answers = steps
        seconds, tokens = time.perf_counter() - started, sum(map(len, answers)) - before
    finally:
        engine.engine_core.shutdown()
    return {"ms_per_token": 1e3 * seconds * workload.batch / tokens, "tokens": answers}
