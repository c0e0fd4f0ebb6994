"""LoRA adapters and weight reloads, with graphs captured before either."""

import copy
import json

import safetensors.torch
import torch

from tests.models import tiny
from tests.support import counting
from tests.vllm.engines import assert_matches, assert_replays_and_matches, engine, report, saved, serve, workload


def adapter(model, folder, number, targets):
    """A request for a random adapter, and the model with that adapter merged in."""
    from vllm.lora.request import LoRARequest

    merged, tensors, rank = copy.deepcopy(model), {}, 4 * (1 + number % 3)
    for name, layer in merged.named_modules():
        if name.endswith(targets):
            down, up = torch.randn(rank, layer.in_features) / 8, torch.randn(layer.out_features, rank) / 16
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            layer.weight += 2 * up @ down
    (folder := folder / f"adapter{number}").mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"r": rank, "lora_alpha": 2 * rank, "target_modules": targets})
    )
    return LoRARequest(folder.name, number, str(folder)), merged


def test_adapters_share_a_batch_are_swapped_and_outlive_a_reload(tmp_path):
    model = tiny("qwen3")
    every = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head")

    def check(model, folder, first_id):
        torch.manual_seed(1)
        choices = [
            (None, model),
            *(adapter(model, folder, *each) for each in enumerate((every, ("v_proj",), every), first_id)),
        ]
        requests, models = zip(*choices * 2, strict=True)
        with counting() as counts:
            served = serve(llm, workload(256), adapters=requests)
        for each, merged in zip(served, models, strict=True):
            assert_matches([each], merged)
        assert counts["replays"] > 30 and counts["compiles"] == counts["captures"] == counts["host_updates"] == 0

    with engine(
        saved(model, tmp_path / "old"),
        enable_lora=True,
        max_loras=2,
        max_cpu_loras=3,
        enable_lora_embedding_modules=True,
    ) as llm:
        check(model, tmp_path / "old", 1)
        assert report(llm)["fallbacks"] == []
        reload(llm, model := tiny("qwen3", seed=1), tmp_path / "new")
        check(model, tmp_path / "new", 4)


def reload(llm, model, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(saved(model, folder))})
    assert llm.reset_prefix_cache()


def test_absorbed_weights_follow_a_reload(tmp_path):
    with engine(saved(tiny("deepseek_v3"), tmp_path / "old")) as llm:
        serve(llm, workload(256, 1))
        reload(llm, model := tiny("deepseek_v3", seed=1), tmp_path / "new")
        assert_replays_and_matches(llm, model)
        # Trainers also hand weights straight to the model.
        weights = safetensors.torch.load_file(tmp_path / "old/model.safetensors")
        llm.apply_model(lambda served: served.load_weights(weights.items()))
        assert llm.reset_prefix_cache()
        assert_replays_and_matches(llm, tiny("deepseek_v3"))
