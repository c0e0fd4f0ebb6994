"""Write a model with 4- or 8-bit weights in each format that vLLM reads. Weights are rounded to the nearest code."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

FORMATS = ("gptq", "awq", "compressed-tensors")
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _round(weight: Tensor, bits: int, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Unsigned codes as [outputs, groups, channels], with their scales and zero points."""
    groups, largest = weight.float().unflatten(1, (-1, group_size if group_size > 0 else weight.shape[1])), 2**bits - 1
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    span = 2 * torch.maximum(high, -low) if symmetric else high - low
    scales = (span / largest).clamp(min=1e-4).bfloat16().float()
    zero_points = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, largest)
    return (groups / scales + zero_points).round().clamp(0, largest), scales, zero_points


def _packed(codes: Tensor, bits: int, order: Any = slice(None)) -> Tensor:
    """Along the last dimension, from the low end of an int32."""
    fields = codes.int().unflatten(-1, (-1, 32 // bits))[..., order]
    return (fields << torch.arange(0, 32, bits, dtype=torch.int32)).sum(-1, dtype=torch.int32)


def _tensors(kind: str, bits: int, symmetric: bool, codes: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Tensor]:
    if kind == "awq":
        words = {name: _packed(each.T, bits, _AWQ_ORDER) for name, each in (("qweight", codes), ("qzeros", zeros))}
        return {**words, "scales": scales.T}
    if kind == "gptq":
        groups = torch.arange(codes.shape[1], dtype=torch.int32) // (codes.shape[1] // scales.shape[1])
        words = {"qweight": _packed(codes, bits).T, "qzeros": _packed(zeros.T - 1, bits)}
        return {**words, "scales": scales.T, "g_idx": groups}
    tensors = {"weight_packed": _packed(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    return tensors if symmetric else {**tensors, "weight_zero_point": _packed(zeros.T, bits).T}


def _settings(kind: str, bits: int, group_size: int, symmetric: bool, with_head: bool) -> dict[str, Any]:
    if kind != "compressed-tensors":
        own = {"sym": symmetric, "desc_act": False} if kind == "gptq" else {"zero_point": True, "version": "gemm"}
        return {"bits": bits, "group_size": group_size, "lm_head": with_head, **own}
    grouping = {"strategy": "group", "group_size": group_size} if group_size > 0 else {"strategy": "channel"}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, **grouping}
    scheme = {"targets": ["Linear", *["re:.*lm_head"] * with_head], "weights": weights}
    return {"format": "pack-quantized", "ignore": ["lm_head"] * (not with_head), "config_groups": {"group_0": scheme}}


@torch.no_grad()
def save_quantised(
    model: Any, folder: Path, kind: str, bits: int, group_size: int, *, symmetric: bool = True, with_head: bool = False
) -> Path:
    """Also puts the dequantised weights into `model`. A `group_size` of -1 is one group for each output."""
    if with_head:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.config.tie_word_embeddings = False
    tensors = {name: each.data for name, each in model.named_parameters()}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and (with_head or module is not model.lm_head):
            codes, scales, zeros = _round(tensors.pop(f"{name}.weight"), bits, group_size, symmetric)
            module.weight.copy_(((codes - zeros) * scales).flatten(1))
            stored = _tensors(kind, bits, symmetric, codes.flatten(1), scales[..., 0].to(model.dtype), zeros[..., 0])
            tensors |= {f"{name}.{part}": each.contiguous() for part, each in stored.items()}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    quantisation = {"quant_method": kind, **_settings(kind, bits, group_size, symmetric, with_head)}
    config = {**model.config.to_dict(), "architectures": [type(model).__name__], "quantization_config": quantisation}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
