"""Generate text in vllm-ascend, as it is and with backend "ascend", and count what the card does in each decode step.

Run it on the emulated card: ascend-compile emulate -- python examples/vllm_ascend_chat.py
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

ENGINES = {"vllm-ascend": {}, 'backend "ascend"': {"compilation_config": {"backend": "ascend"}}}


def generate(model: str, prompt: str, tokens: int, settings: dict[str, Any], log: Path) -> dict[str, Any]:
    """In a process of its own. The engine stays in that process, whose card does the counting."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.chdir(log.parent)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())

    from vllm import LLM, SamplingParams

    from ascend_compile import emulator

    llm = LLM(model, **settings)
    with emulator.recording() as events:
        sampling = SamplingParams(temperature=0, max_tokens=tokens, min_tokens=2, logprobs=5)
        (reply,) = llm.chat([{"role": "user", "content": prompt}], sampling, use_tqdm=False)
    # Each decode step is one replay. The last is like all that follow the prefill.
    last_replay = max(index for index, event in enumerate(events) if event.kind == "replay")
    step = Counter(event.kind for event in events[last_replay:])
    return {
        "text": reply.outputs[0].text,
        "host updates a step": step["host_update"],
        "host updates in all": sum(event.kind == "host_update" for event in events),
        "launches in the graph": step["replayed_launch"],
        **log_probability_errors(model, reply),
    }


def log_probability_errors(model: str, reply: Any) -> dict[str, float]:
    """Of each step's five likeliest tokens, against transformers in float32 on the CPU."""
    import torch
    import transformers

    prompt, (completion,) = reply.prompt_token_ids, reply.outputs
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        logits = reference(torch.tensor([[*prompt, *completion.token_ids]])).logits[0, len(prompt) - 1 : -1]
    steps = zip(completion.logprobs, logits.log_softmax(-1), strict=True)
    errors = [abs(each.logprob - float(row[token])) for given, row in steps for token, each in given.items()]
    return {"mean log-probability error": sum(errors) / len(errors), "worst log-probability error": max(errors)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Explain in one sentence why the sky is blue.")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--json", action="store_true", help="end with the figures as JSON")
    arguments = parser.parse_args()
    model = str(Path(arguments.model).absolute()) if Path(arguments.model).is_dir() else arguments.model

    log, runs = Path(tempfile.mkdtemp(prefix="ascend-compile-demo-"), "engines.log"), {}
    print(f"The engines write their log to {log}")
    for name, settings in ENGINES.items():
        print(f"Starting {name} and generating, which takes the emulator a few minutes...", flush=True)
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(generate, model, arguments.prompt, arguments.tokens, settings, log).result()

    print(f"\n> {arguments.prompt}")
    for name, run in runs.items():
        print(f"{name}: {run['text']}")
    print(f"\n{'':30}" + "".join(f"{name:>18}" for name in runs))
    for figure in list(runs["vllm-ascend"])[1:]:
        print(f"{figure:30}" + "".join(f"{round(run[figure], 3):>18}" for run in runs.values()))
    print("\nThat is vllm-ascend with its defaults. It can launch far fewer: the README compares with it at its best.")
    if arguments.json:
        print(json.dumps([{"engine": name, **run} for name, run in runs.items()]))


if __name__ == "__main__":
    main()
