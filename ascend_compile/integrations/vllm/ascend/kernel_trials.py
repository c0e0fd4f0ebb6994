"""Try one of our Triton kernels that is no attention route on the card, against its op's reference."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

from ascend_compile import ops
from ascend_compile._torch.tensors import tree_map_only
from ascend_compile.diagnostics.verify_ops import relative_error
from ascend_compile.integrations.vllm.ascend.layers import attention_layers
from ascend_compile.ops.attention_prolog import sample_prolog
from ascend_compile.targets import packages
from ascend_compile.targets.lowering import Lowering, lowerings_of


def kernels_for(config: VllmConfig) -> list[Lowering]:
    """Those that this model's graphs could take."""
    quantising = [ops.quantize, ops.norm_quant, ops.activation_quant] if config.quant_config else []
    writing = [ops.rope_kv_write, ops.kv_write] if attention_layers(config) else []
    shards_mla = config.model_config.use_mla and config.parallel_config.decode_context_parallel_size > 1
    partial = [ops.partial_latent_attention] if shards_mla else []
    found = [each for op in (*writing, *quantising, *partial, ops.elementwise) for each in lowerings_of(op, "npu")]
    return list({each.name: each for each in found if each.package == packages.TRITON}.values())


def head_shapes(config: VllmConfig) -> list[tuple[int, int, int]]:
    """Each kind of layer's query heads, KV heads and head size. A kernel is compiled for them."""
    modules = [each.module for each in attention_layers(config) if each.op is ops.paged_attention]
    return sorted({(each.num_heads, each.num_kv_heads, each.head_size) for each in modules})


def wrong_numbers(kernel: Lowering, config: VllmConfig) -> str | None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        samples = list(_samples(kernel.op, config))
    for sample in samples:
        args = tree_map_only(Tensor, lambda each: each.to(config.device_config.device), sample)
        error, allowed = relative_error(kernel.op, kernel.run, args)[1], ops.Call(kernel.op, args).tolerance
        if not error <= allowed:
            return f"gives wrong numbers: its error is {error:.3g} of the largest value, and {allowed:.3g} is allowed"
    return None


def _samples(op: ops.Op, config: VllmConfig) -> Iterator[tuple[Any, ...]]:
    dtype = config.model_config.dtype
    yield from op.samples(dtype)
    for heads, kv_heads, size in head_shapes(config) if op is ops.rope_kv_write else ():
        for normed in (False, True):
            yield sample_prolog(dtype, (heads, kv_heads), size, size // 2 * 2, normed=normed)
