"""Generate text in vLLM through backend "ascend", and show what the backend did."""

import argparse
import functools
import os
import sys
import tempfile
import time
from typing import TextIO

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def send_output_to_a_log() -> TextIO:
    """The engine's processes inherit the log. Returns the terminal, where Python's own errors still appear."""
    terminal = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    errors = os.fdopen(os.dup(sys.stderr.fileno()), "w", buffering=1)
    descriptor, path = tempfile.mkstemp(prefix="ascend-compile-demo-", suffix=".log")
    print(f"The engine writes its log to {path}", flush=True)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    sys.excepthook = lambda kind, error, _: print(f"The demo failed. {kind.__name__}: {error}\nSee {path}", file=errors)
    return terminal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Explain in a few sentences why the sky is blue.")
    arguments = parser.parse_args()

    show = functools.partial(print, file=send_output_to_a_log())
    show(f"Starting vLLM with {arguments.model}. The first start downloads it and builds the CPU kernels...")

    from vllm import LLM, SamplingParams

    llm = LLM(arguments.model, max_model_len=1024, max_num_seqs=4, compilation_config={"backend": "ascend"})
    show("Generating...")
    started = time.perf_counter()
    (reply,) = llm.chat(
        [{"role": "user", "content": arguments.prompt}], SamplingParams(temperature=0, max_tokens=128), use_tqdm=False
    )
    seconds = time.perf_counter() - started
    (report,) = llm.collective_rpc("ascend_report")

    show(f"\n> {arguments.prompt}\n{reply.outputs[0].text}\n")
    show("Fused:", ", ".join(f"{rule} x{times}" for rule, times in report["fused"].items()))
    show("Launches a step: {before} before, {after} after".format(**report["launches"]))
    show("Graphs captured: {captures}, replays: {replays}, host updates: {host_updates}".format(**report["stats"]))
    show(f"Speed: {len(reply.outputs[0].token_ids) / seconds:.0f} tokens a second, on target {report['target']}")


if __name__ == "__main__":
    main()
