"""`vllm serve` and the demo, as a user starts them."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import transformers

from tests.models import tiny
from tests.vllm.engines import saved

ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name not in ("VLLM_ENABLE_V1_MULTIPROCESSING", "TRITON_INTERPRET")
}
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny("qwen3", vocab_size=len(tokenizer), max_position_embeddings=1024)
    folder = saved(model, tmp_path_factory.mktemp("chat"))
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


@contextlib.contextmanager
def server(folder, log, *flags, environment=ENVIRONMENT):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        folder,
        "-cc.backend=ascend",
        *(flags or ["--dtype=float32"]),
        "--max-num-seqs=2",
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={port}"], stdout=output, stderr=output, env=environment
        )
    try:
        deadline = time.monotonic() + 400
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            yield client
    finally:
        process.terminate()
        process.wait(60)


def test_a_streamed_chat_is_answered_and_a_second_start_uses_the_caches(chat_model, tmp_path):
    folder, model, tokenizer = chat_model
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :])
    for start, origin in enumerate(["compiled", "loaded from the cache"]):
        with server(folder, log := tmp_path / f"{start}.log") as client:
            request = {"messages": CHAT, "temperature": 0, "max_tokens": 8, "stream": True}
            with client.stream("POST", "/v1/chat/completions", json=request) as response:
                events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
            metrics = dict(
                re.findall(r'^ascend_compile_(\w+)_total{worker="0"} (.*)', client.get("/metrics").text, re.M)
            )
        assert float(metrics["replays"]) >= 7 and metrics["host_updates"] == metrics["fallbacks"] == "0.0"
        assert len(events) > 1
        assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == expected
        assert f"ascend_compile {origin} for cpu, every step: fused" in log.read_text()


def test_the_demo(chat_model):
    command = [sys.executable, "examples/vllm_chat.py", "--model", chat_model[0]]
    finished = subprocess.run(
        command, capture_output=True, text=True, env={**ENVIRONMENT, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    )
    assert finished.returncode == 0, finished.stderr
    for text in ("attention_kv_write x2", "host updates: 0", "tokens a second"):
        assert text in finished.stdout
    assert finished.stderr == "" and "INFO" not in finished.stdout
    assert "INFO" in Path(finished.stdout.splitlines()[0].partition(" log to ")[2]).read_text()
