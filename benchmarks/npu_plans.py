"""What can be counted without an NPU, for one decode step of three large models on A3."""

import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ascend_compile.integrations.hub import explain_decode

_MODELS = {
    "Llama-3.1-8B": lambda: transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256),
    "Qwen3-32B": lambda: transformers.Qwen3Config(
        hidden_size=5120, intermediate_size=25600, num_hidden_layers=64, num_attention_heads=64, num_key_value_heads=8
    ),
    "DeepSeek-V3": transformers.DeepseekV3Config,
}


def measure() -> Iterator[dict[str, Any]]:
    options = {"target": "npu", "chip": "A3", "freeze_weights": True}
    for name, configure in _MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            (config := configure()).save_pretrained(folder)
            report = explain_decode(folder, options, batch=1, context=2048, dtype=torch.bfloat16).to_dict()
        yield {
            "model": name,
            **{f"launches {when}": count for when, count in report["launches"].items()},
            **{f"GB {when}": count / 1e9 for when, count in report["bytes_moved"].items()},
            # vllm-ascend updates each attention layer's task before a replay.
            "host updates before": config.num_hidden_layers,
            "host updates after": report["host_updates"],
        }
