"""Write a model as a compressed-tensors W8A8 checkpoint, and turn it into that checkpoint's reference."""

import json

import safetensors.torch
import torch
import torch.nn.functional as F

from tests.vllm.engines import errors

STATIC_SCALE = 0.06


def by_row(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (x / scales).round(), scales


def _rounded(x, static=False, ranks=1):
    """Each rank finds the scales of its own channels."""
    if ranks > 1:
        return torch.cat([_rounded(part, static) for part in x.chunk(ranks, -1)], -1)
    return (x / STATIC_SCALE).round().clamp(-128, 127) * STATIC_SCALE if static else torch.mul(*by_row(x))


def _quantised_experts(experts, ranks):
    def forward(x, chosen, shares):
        gate, up = torch.einsum("td,tknd->tkn", _rounded(x), experts.gate_up_proj[chosen]).chunk(2, -1)
        return torch.einsum(
            "tki,tkdi,tk->td", _rounded(F.silu(gate) * up, ranks=ranks), experts.down_proj[chosen], shares
        )

    return forward


@torch.no_grad()
def quantise(model, folder, *, static=False, ranks=1):
    model.save_pretrained(folder)
    model.float()
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in tensors if "_proj" in name and name.endswith(".weight")]:
        steps, scales = by_row(tensors[f"{name}.weight"].float())
        tensors |= {f"{name}.weight": steps.to(torch.int8), f"{name}.weight_scale": scales}
        tensors |= {f"{name}.input_scale": torch.tensor([STATIC_SCALE])} if static else {}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": {**int8, "strategy": "channel"},
        "input_activations": {**int8, "strategy": "tensor" if static else "token", "dynamic": not static},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {"group_0": scheme},
    }
    (folder / "config.json").write_text(json.dumps(config))

    for name, weight in model.named_parameters():
        if "_proj" in name and weight.dim() > 1:
            weight.copy_(_rounded(weight))
    for name, module in model.named_modules():
        # Absorbed attention multiplies by kv_b_proj's weight, and never runs that projection.
        if "_proj" in name and isinstance(module, torch.nn.Linear) and not name.endswith("kv_b_proj"):
            parts = ranks if name.endswith(("o_proj", "down_proj")) else 1
            module.register_forward_pre_hook(lambda _, args, parts=parts: _rounded(args[0], static, parts))
        if hasattr(module, "gate_up_proj"):
            module.forward = _quantised_experts(module, ranks)
    return folder


def assert_has_the_same_roundings(served, reference, unquantised):
    """A value that rounds the other way changes all that follows, so the typical error counts."""
    assert errors(served, reference).median() < 0.2 * errors(served, unquantised).median()
    assert errors(served, reference).mean() < 0.05
