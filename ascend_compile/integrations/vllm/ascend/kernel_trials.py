"""Try one of our Triton kernels that is no attention route on the card, against its op's reference."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from ascend_compile.targets.lowering import LOWERINGS, Lowering


def kernels_for(config: VllmConfig) -> list[list[Lowering]]:
    """The lowerings of each kernel that this model's graphs could take. What is not ruled out here is tried."""
    ruled_out = {ops.paged_attention, ops.paged_latent_attention}
    if not config.quant_config:
        ruled_out |= {ops.quantize, ops.norm_quant, ops.activation_quant}
    if not attention_layers(config):
        ruled_out |= {ops.rope_kv_write, ops.qkv_rope, ops.kv_write}
    if not config.model_config.use_mla or config.parallel_config.decode_context_parallel_size == 1:
        ruled_out.add(ops.partial_latent_attention)
    kernels = defaultdict(list)
    for each in LOWERINGS:
        takes_the_dtype = each.dtypes is None or config.model_config.dtype in each.dtypes
        if each.package == packages.TRITON and each.op not in ruled_out and takes_the_dtype:
            kernels[each.name].append(each)
    return list(kernels.values())


def head_shapes(config: VllmConfig) -> list[tuple[int, int, int]]:
    """Each kind of layer's query heads, KV heads and head size. A kernel is compiled for them."""
    modules = [each.module for each in attention_layers(config) if each.op is ops.paged_attention]
    return sorted({(each.num_heads, each.num_kv_heads, each.head_size) for each in modules})


def wrong_numbers(forms: Sequence[Lowering], config: VllmConfig) -> str | None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        calls = [ops.Call(op, args) for op in dict.fromkeys(each.op for each in forms) for args in _samples(op, config)]
    pairs = [(kernel, call) for call in calls for kernel in forms if kernel.op is call.op]
    # A kernel that is only preferred for rare operands may have no such sample, and computes the others too.
    for kernel, call in [(kernel, call) for kernel, call in pairs if not kernel.refusal(call, None)] or pairs:
        args = tree_map_only(Tensor, lambda each: each.to(config.device_config.device), call.args)
        error, allowed = relative_error(kernel.op, kernel.run, args)[1], ops.Call(kernel.op, args).tolerance
        if not error <= allowed:
            return f"gives wrong numbers: its error is {error:.3g} of the largest value, and {allowed:.3g} is allowed"
    return None


def _samples(op: ops.Op, config: VllmConfig) -> Iterator[tuple[Any, ...]]:
    dtype = config.model_config.dtype
    yield from op.samples(dtype)
    for heads, kv_heads, size in head_shapes(config) if op in (ops.rope_kv_write, ops.qkv_rope) else ():
        for normed, looked_up in itertools.product((False, True), repeat=2):
            form = {"normed": normed, "looked_up": looked_up, "cached": op is ops.rope_kv_write}
            yield sample_prolog(dtype, (heads, kv_heads), size, size // 2 * 2, **form)
