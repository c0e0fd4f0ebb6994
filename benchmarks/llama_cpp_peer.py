"""A transformers Llama in llama.cpp, in bfloat16 or quantised. docs/cpu.md says how to install it."""

import ctypes
import functools
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from torch import Tensor

from examples.gpt_fast import Shape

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


def _random_llama(shape: Shape) -> Any:
    sizes = {"hidden_size": shape.width, "intermediate_size": shape.hidden, "vocab_size": shape.vocabulary}
    counts = {
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "num_hidden_layers": shape.layers,
    }
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **counts, tie_word_embeddings=True))
    model.bfloat16().to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.copy_(torch.randn(weight.shape[-1]) / 50)
    return model


@functools.lru_cache(maxsize=1)
def _loaded(model: Any, weight_type: str) -> Any:
    """Every matrix has that type, the head too, which llama.cpp would by default keep larger."""
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(_random_llama(model) if isinstance(model, Shape) else model, path := Path(folder, "BF16.gguf"))
        if weight_type != "BF16":
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype, settings.pure = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weight_type}"), True
            if status := llama_cpp.llama_model_quantize(
                bytes(path), bytes(path.with_stem(weight_type)), ctypes.byref(settings)
            ):
                raise RuntimeError(f"llama_model_quantize returned {status}")
        return llama_cpp.llama_model_load_from_file(
            bytes(path.with_stem(weight_type)), llama_cpp.llama_model_default_params()
        )


def steps(model: Any, weight_type: str, prefix: Tensor, tokens: Tensor) -> dict[str, Callable[[], Tensor]]:
    """With flash attention and without. Each request gets its row of `tokens` after the same prefix."""
    llama_cpp.llama_log_set(_QUIET, None)
    llama_cpp.llama_backend_init()
    loaded = _loaded(model, weight_type)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(loaded))
    return {
        f"llama.cpp {label}": _step(loaded, vocabulary, prefix.tolist(), tokens.tolist(), flash)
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

    weakref.finalize(step, llama_cpp.llama_free, context)
    return step
