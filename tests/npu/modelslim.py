"""Write a model as a ModelSlim W8A8 checkpoint, and turn it into that checkpoint's reference."""

import json

import safetensors.torch
import torch

from tests.vllm.w8a8 import by_row

SCALE, ZERO_POINT = 0.0625, -9
IN_MLA_S_PROLOG = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")
"""npu_mla_prolog_v3 finds a scale for each token whatever the checkpoint says, in stock vllm-ascend too."""


def _rounded(x, static):
    if not static:
        return torch.mul(*by_row(x))
    return ((x / SCALE + ZERO_POINT).round().clamp(-128, 127) - ZERO_POINT) * SCALE


def _linear_tensors(steps, scales, static, dtype):
    tensors = {"weight": steps.to(torch.int8), "weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
    if static:
        deq_scale = SCALE * scales.float().flatten()
        tensors |= {
            "input_scale": torch.tensor([SCALE], dtype=dtype),
            "input_offset": torch.tensor([ZERO_POINT], dtype=torch.int8),
            "quant_bias": (-ZERO_POINT * steps.float().sum(-1)).int(),
            # For float16 the operator takes a float32's bits in an int64.
            "deq_scale": deq_scale if dtype == torch.bfloat16 else deq_scale.view(torch.int32).long(),
        }
    return tensors


def quantise(model, folder, is_static=lambda name: True, *, norm_biases=False):
    """Static layers have a zero point. With `norm_biases`, each norm has the bias of ModelSlim's outlier removal."""
    model.save_pretrained(folder)
    tensors, dtype = safetensors.torch.load_file(folder / "model.safetensors"), model.dtype
    description = dict.fromkeys(tensors, "FLOAT")
    for name, module in model.float().named_modules():
        if isinstance(module, torch.nn.Linear) and "_proj" in name and not name.endswith("kv_b_proj"):
            steps, scales = by_row(module.weight.to(dtype))
            steps, static = steps.clamp(-127, 127), is_static(name)
            made = {f"{name}.{key}": each for key, each in _linear_tensors(steps, scales, static, dtype).items()}
            tensors |= made
            description |= dict.fromkeys(made, "W8A8" if static else "W8A8_DYNAMIC")
            module.weight.copy_(steps.float() * scales)
            static &= not name.endswith(IN_MLA_S_PROLOG)
            module.register_forward_pre_hook(lambda _, args, static=static: _rounded(args[0], static))
        elif norm_biases and name.endswith("norm"):
            tensors[f"{name}.bias"] = bias = (0.3 * torch.randn_like(module.weight)).to(dtype)
            description[f"{name}.bias"] = "FLOAT"
            module.register_forward_hook(lambda _, __, normed, bias=bias: normed + bias)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(description))
