"""Write a model's experts as a compressed-tensors checkpoint: W4A16, as Kimi-K2-Thinking has them, or W4A8."""

import json

import safetensors.torch
import torch

GROUP = 32
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True}
W4A16 = {"weights": {**_INT4, "strategy": "group", "group_size": GROUP}}
W4A8 = {
    "weights": {**_INT4, "strategy": "channel"},
    "input_activations": {**_INT4, "num_bits": 8, "strategy": "token", "dynamic": True},
}


def _codes_and_scales(weight, scheme):
    groups = weight.float().unflatten(-1, (-1, scheme["weights"].get("group_size", weight.shape[-1])))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 7).bfloat16()
    return (groups / scales).round().clamp(-8, 7), scales


def settings(scheme):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if scheme is W4A16 else "int-quantized",
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
    }


def quantise(model, folder, scheme=W4A16):
    """`model` becomes that checkpoint's reference."""
    model.save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        codes, scales = _codes_and_scales(weight := tensors.pop(name), scheme)
        tensors[f"{name}_scale"] = scales[..., 0].contiguous()
        if scheme is W4A16:
            words = ((codes.long() + 8).view(len(weight), -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
            tensors |= {f"{name}_packed": words, f"{name}_shape": torch.tensor(weight.shape).int()}
        else:
            tensors[name] = codes.flatten(-2).to(torch.int8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings(scheme)}))
    for name, weight in model.float().named_parameters():
        if ".experts." in name:
            weight.copy_(torch.mul(*_codes_and_scales(weight, scheme)).flatten(-2))
