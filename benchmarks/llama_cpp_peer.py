"""A transformers Llama in llama.cpp, with bfloat16 weights. docs/performance.md says how to install it."""

import ctypes
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def _write_gguf(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp's RoPE is interleaved, and transformers' is NeoX-style.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = names.get_name(name, try_suffixes=(".weight",))
        if weight.dim() == 1:
            writer.add_tensor(stored, weight.detach().float().numpy())
        else:
            writer.add_tensor(
                stored, weight.detach().view(torch.int16).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def steps(model: Any, prefix: Tensor, tokens: Tensor) -> dict[str, Callable[[], Tensor]]:
    """With flash attention and without. Each request gets its row of `tokens` after the same prefix."""
    llama_cpp.llama_log_set(_QUIET, None)
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, path := Path(folder, "model.gguf"))
        loaded = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    return {
        f"llama.cpp {label}": _step(loaded, model.config.vocab_size, prefix.tolist(), tokens.tolist(), flash)
        for flash, label in enumerate(("plain", "flash"))
    }


def _step(model: Any, vocabulary: int, prefix: list[int], rows: list[list[int]], flash: int) -> Callable[[], Tensor]:
    settings, length = llama_cpp.llama_context_default_params(), len(prefix) + len(rows[0])
    settings.n_seq_max, settings.n_ctx, settings.n_batch = len(rows), len(rows) * length, max(length, 512)
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    settings.flash_attn_type = flash
    context = llama_cpp.llama_init_from_model(model, settings)
    memory = llama_cpp.llama_get_memory(context)

    def batch_of(rows: list[list[int]], first: int) -> Any:
        batch = llama_cpp.llama_batch_init(sum(map(len, rows)), 0, 1)
        for request, row in enumerate(rows):
            for offset, token in enumerate(row):
                at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[at], batch.pos[at], batch.logits[at] = token, first + offset, offset == len(row) - 1
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, request
        return batch

    def decode(batch: Any) -> None:
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    if prefix:
        decode(batch_of([prefix], 0))
        for request in range(1, len(rows)):
            llama_cpp.llama_memory_seq_cp(memory, 0, request, -1, -1)
    batch = batch_of(rows, len(prefix))

    def step() -> Tensor:
        llama_cpp.llama_memory_seq_rm(memory, -1, len(prefix), -1)
        decode(batch)
        logits = ctypes.cast(llama_cpp.llama_get_logits(context), ctypes.POINTER(ctypes.c_float))
        return torch.from_numpy(np.ctypeslib.as_array(logits, (len(rows), vocabulary)))

    return step
