"""Generate text in vLLM through backend "ascend", and show what the backend did."""

import argparse
import os
import time

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Explain in a few sentences why the sky is blue.")
    arguments = parser.parse_args()

    from vllm import LLM, SamplingParams

    llm = LLM(arguments.model, max_model_len=1024, max_num_seqs=4, compilation_config={"backend": "ascend"})
    started = time.perf_counter()
    (reply,) = llm.chat(
        [{"role": "user", "content": arguments.prompt}], SamplingParams(temperature=0, max_tokens=128), use_tqdm=False
    )
    seconds = time.perf_counter() - started
    (report,) = llm.collective_rpc("ascend_report")

    print(f"\n> {arguments.prompt}\n{reply.outputs[0].text}\n")
    print("Fused:", ", ".join(f"{rule} x{times}" for rule, times in report["fused"].items()))
    print("Launches a step: {before} before, {after} after".format(**report["launches"]))
    print("Graphs captured: {captures}, replays: {replays}, host updates: {host_updates}".format(**report["stats"]))
    print(f"Speed: {len(reply.outputs[0].token_ids) / seconds:.0f} tokens a second, on target {report['target']}")


if __name__ == "__main__":
    main()
