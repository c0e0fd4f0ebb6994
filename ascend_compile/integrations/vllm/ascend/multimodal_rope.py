"""Multimodal RoPE as plain RoPE with a table of one row for each token, which our passes fuse like any other."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.rotary_embedding.mrope import apply_interleaved_rope
from vllm_ascend.ops.rotary_embedding import AscendMRotaryEmbedding

from ascend_compile.integrations.vllm.config import chooses_our_compiler
from ascend_compile.integrations.vllm.hooks import Original


def keep_axes(initialise: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    """For each column of the layer's table, which of a token's positions chooses its row."""
    initialise(layer, *args, **kwargs)
    if not isinstance(layer, AscendMRotaryEmbedding) or not chooses_our_compiler(get_current_vllm_config_or_none()):
        return
    sections = layer.mrope_section or [layer.rotary_dim // 2]
    if layer.mrope_interleaved:
        axes = apply_interleaved_rope(torch.arange(3)[:, None].expand(3, sum(sections)), sections)
    else:
        axes = torch.tensor([axis for axis, width in enumerate(sections) for _ in range(width)])
    layer.register_buffer("ascend_compile_axes", axes.repeat(2), persistent=False)


def rotate(with_its_kernels: Original, layer: Any, positions: Tensor, query: Tensor, key: Any = None) -> Any:
    if key is None or not torch.compiler.is_compiling() or not hasattr(layer, "ascend_compile_axes"):
        return with_its_kernels(layer, positions, query, key)
    table = layer.cos_sin_cache.to(query.dtype)
    if positions.dim() == 2:
        table = table.gather(0, positions.t().index_select(1, layer.ascend_compile_axes))
        positions = torch.arange(table.shape[0], device=table.device)
    sizes = layer.head_size, layer.rotary_dim
    return torch.ops.vllm.npu_rotary_embedding(positions, query, key, table, *sizes, layer.is_neox_style)
