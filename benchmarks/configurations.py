"""Folders that hold only the configuration of a well-known model, at its real sizes."""

import json
from pathlib import Path
from typing import Any

import transformers

_QWEN3 = {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960, "tie_word_embeddings": False}
_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "rope_theta": 10000.0}
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, int]]] = {
    "Qwen3-0.6B": (
        "Qwen3",
        {
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            **_QWEN3,
            "tie_word_embeddings": True,
        },
        (16, 8),
    ),
    "Qwen3-1.7B": (
        "Qwen3",
        {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 28,
            **_QWEN3,
            "tie_word_embeddings": True,
        },
        (16, 8),
    ),
    "Qwen2.5-14B": (
        "Qwen2",
        {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48, "vocab_size": 152064},
        (40, 8),
    ),
    "Qwen3-8B": (
        "Qwen3",
        {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, **_QWEN3},
        (32, 8),
    ),
    "Qwen3-32B": (
        "Qwen3",
        {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, **_QWEN3},
        (64, 8),
    ),
    "Qwen3-30B-A3B": (
        "Qwen3Moe",
        {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "norm_topk_prob": True, **_QWEN3},
        (32, 4),
    ),
    "Llama-3.1-8B": (
        "Llama",
        {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "max_position_embeddings": 131072},
        (32, 8),
    ),
    "gpt-oss-120b": ("GptOss", {}, (64, 8)),
    "Mixtral-8x7B": ("Mixtral", {}, (32, 8)),
    "DeepSeek-V3": (
        "DeepseekV3",
        {
            "max_position_embeddings": 163840,
            "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "num_nextn_predict_layers": 1,
        },
        (128, 128),
    ),
}
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}


def write_configuration(folder: Path, name: str, w8a8: str | None = None, **changes: Any) -> str:
    """`w8a8` is "static" or "dynamic", in the compressed-tensors format."""
    family, sizes, (heads, kv_heads) = MODELS[name]
    config = getattr(transformers, f"{family}Config")(
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, **sizes, **changes},
        architectures=[f"{family}ForCausalLM"],
        dtype="bfloat16",
    ).to_diff_dict()
    if w8a8:
        activations = {**_INT8, "strategy": "tensor" if w8a8 == "static" else "token", "dynamic": w8a8 != "static"}
        scheme = {"targets": ["Linear"], "weights": {**_INT8, "strategy": "channel"}, "input_activations": activations}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*kv_b_proj$"],
            "config_groups": {"group_0": scheme},
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
