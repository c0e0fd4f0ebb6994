"""`torch.compile(model.npu(), backend="ascend")`, beside the plan that a machine without torch_npu makes."""

import itertools
import json
import subprocess
import sys

import pytest
import torch

from ascend_compile import emulator
from ascend_compile.ops.cost import COSTS
from ascend_compile.targets.npu.lowerings.attention import sdpa
from tests.models import tiny
from tests.npu.support import environment_without_a_card
from tests.support import compiled, counting, with_triton_ascend
from tests.test_models import decode, decode_report

MODELS = {
    "llama": lambda: tiny("llama", torch.bfloat16, initializer_range=0.08),
    "llama, attention written out": lambda: tiny("llama", torch.bfloat16, attention="eager", initializer_range=0.08),
    "gemma3": lambda: tiny("gemma3_text", torch.bfloat16, layer_types=["full_attention"] * 2, initializer_range=0.08),
    "gpt_oss": lambda: tiny(
        "gpt_oss", torch.float16, attention="eager", layer_types=["full_attention"] * 2, initializer_range=0.08
    ),
    "qwen3_moe": lambda: tiny("qwen3_moe", torch.float16, initializer_range=0.08),
    "deepseek_v3": lambda: tiny("deepseek_v3", torch.float16, initializer_range=0.08),
    "deepseek_v2, attention written out": lambda: tiny(
        "deepseek_v2", torch.float16, attention="eager", initializer_range=0.08
    ),
}


def plan(model):
    report = decode_report(model, batch=2, target="npu")
    planned = {key: report[key] for key in ("fused", "routes", "fallbacks", "host_updates")}
    return {**planned, "launches": report["launches"]["after"]}


@pytest.fixture(scope="module")
def plans_without_torch_npu():
    command = [sys.executable, "-m", __name__]
    return json.loads(subprocess.run(command, env=environment_without_a_card(), capture_output=True, check=True).stdout)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_the_card_fuses_as_planned_replays_and_is_right(name, plans_without_torch_npu):
    tokens, model = torch.randint(3, 256, (2, 8)), MODELS[name]()
    expected = decode(model.float(), model, tokens)
    model = MODELS[name]().npu()
    with counting() as counts, emulator.recording() as events:
        actual = decode(compiled(model, strict=True), model, tokens.npu()).cpu()
    assert (counts["replays"], counts["host_updates"]) == (3, 0)
    assert (actual - expected).abs().max() < 0.04 * expected.abs().max()
    assert (planned := plan(model)) == plans_without_torch_npu[name]
    last_replay = max(index for index, event in enumerate(events) if event.kind == "replay")
    assert planned["launches"] == sum(event.kind == "replayed_launch" for event in events[last_replay:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_report_counts_what_torch_npu_s_attention_launches(dtype):
    shapes = [(2, 1, 16), (4, 3, 16), (2, 3, 576)]
    for (kv_heads, tokens, head_size), kind in itertools.product(shapes, ["none", "causal", "bool", "float"]):
        query, keys = (torch.randn(2, *sizes, head_size, dtype=dtype).npu() for sizes in ((4, tokens), (kv_heads, 9)))
        scores = torch.randn(2, 1, tokens, 9, dtype=dtype).npu()
        operands = {
            "query": query,
            "key": keys,
            "value": keys,
            "mask": {"bool": scores > -9, "float": scores}.get(kind),
        }
        operands |= {"scale": 0.25, "causal": kind == "causal"}
        with emulator.recording() as events:
            sdpa(**operands)
        assert COSTS[sdpa].launches(operands) == len(events), (kv_heads, tokens, head_size, kind)


if __name__ == "__main__":
    assert not hasattr(torch, "npu")
    with torch.no_grad(), with_triton_ascend():
        print(json.dumps({name: plan(make()) for name, make in MODELS.items()}))
