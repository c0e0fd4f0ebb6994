"""Spawned workers and `vllm serve` on the emulated card. Their card's events are read from the record."""

import json
import os
import random
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.generated_docs import ROOT
from tests.npu.engines import TOLERANCE, model_of
from tests.vllm.engines import word_tokenizer
from tests.vllm.test_serve import server


def events_of_each_process(record, start=0):
    counts = {}
    for line in record.read_text().splitlines()[start:]:
        event = json.loads(line)
        counts.setdefault(event["pid"], Counter()).update((event["kind"], event["name"]))
    return list(counts.values())


def test_vllm_serve_on_two_spawned_ranks_decodes_with_no_host_update(tmp_path, monkeypatch):
    model, record = model_of("qwen3"), tmp_path / "record.jsonl"
    model.save_pretrained(tmp_path), word_tokenizer().save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    environment = {**os.environ, "ASCEND_COMPILE_EMULATOR_RECORD": str(record), "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
    prompts = [random.Random(size).choices(range(3, 256), k=size) for size in (9, 126)]
    with server(tmp_path, tmp_path / "log", "--tensor-parallel-size=2", environment=environment) as client:
        start = len(record.read_text().splitlines())
        settings = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
        choices = client.post("/v1/completions", json={"prompt": prompts, **settings}).json()["choices"]
    model.float()
    for prompt, choice in zip(prompts, choices, strict=True):
        expected = model(torch.tensor([prompt + choice["token_ids"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        chosen = expected[range(6), choice["token_ids"]]
        assert (chosen - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().max() < TOLERANCE
    ranks = events_of_each_process(record, start)
    assert len(ranks) == 2
    for seen in ranks:
        assert seen["host_update"] == 0 and seen["triton::attend_tiles"] == 2 * seen["replay"] >= 10


_ONE_RANK_DISAGREES = """
import sys
from pathlib import Path
from ascend_compile.targets.npu.kernels import paged_attention
from tests.npu import engines

attend = paged_attention.attend
paged_attention.attend = lambda query, *rest, **cores: attend(query, *rest, **cores) * (1 + query.device.index)

if __name__ == "__main__":
    model, settings = engines.model_of("qwen3"), {"tensor_parallel_size": 2, "options": {"cache_dir": None}}
    with engines.engine(model, Path(sys.argv[1]), **settings) as llm:
        assert engines.worst_error(engines.generate(llm, [[(9, 4)]]), model) < engines.TOLERANCE
        for report in llm.collective_rpc("ascend_report"):
            assert report["host_updates"] == 2 and "wrong numbers" in report["notes"][0], report
"""


@pytest.mark.sweep
def test_a_kernel_that_is_wrong_on_one_rank_is_dropped_by_both(tmp_path):
    on_two_ranks(_ONE_RANK_DISAGREES, tmp_path)


_STATIC_KERNELS_IN_A_PIPELINE = """
import sys
from pathlib import Path
from tests.npu import engines, test_engine_routes

test_engine_routes.stand_in_for_the_static_kernel_compiler()

if __name__ == "__main__":
    settings = {"pipeline_parallel_size": 2, "additional_config": test_engine_routes.STATIC_KERNELS, "max_num_seqs": 2}
    with engines.engine(model := engines.model_of("qwen3"), Path(sys.argv[1]), **settings) as llm:
        assert engines.worst_error(engines.generate(llm, [[(9, 4)]]), model) < engines.TOLERANCE
"""


@pytest.mark.sweep
def test_static_kernels_with_pipeline_parallelism(tmp_path):
    assert len(on_two_ranks(_STATIC_KERNELS_IN_A_PIPELINE, tmp_path)) == 2


def on_two_ranks(program, folder, *arguments):
    """Gives each rank's events. The workers are forks, as by vLLM's default, and so make no imports again."""
    (script := folder / "ranks.py").write_text(program)
    environment = {**os.environ, "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    environment["ASCEND_COMPILE_EMULATOR_RECORD"] = str(record := folder / "record.jsonl")
    environment["PYTHONPATH"] += os.pathsep + str(ROOT)
    subprocess.run([sys.executable, script, folder, *arguments], env=environment, check=True)
    return [each for each in events_of_each_process(record) if each["replay"]]


_WITH_SETTINGS = """
import json, sys, torch
from pathlib import Path
from tests.npu import engines
from tests.npu.test_engine_speculation import with_mtp

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    folder, (family, drafts, settings) = Path(sys.argv[1]), json.loads(sys.argv[2])
    sizes = settings.pop("sizes", {})
    model, drafting = with_mtp(family, folder) if drafts else (engines.model_of(family, **sizes), None)
    settings = {"tensor_parallel_size": 2, "max_num_seqs": 2, "speculative_config": drafting, **settings}
    with engines.engine(model, folder, **settings) as llm:
        error = engines.worst_error(engines.generate(llm, [[(1, 8), (290, 8)]]), model)
        fallbacks = [report["fallbacks"] for report in llm.collective_rpc("ascend_report")]
    assert error < engines.TOLERANCE and fallbacks == [[], []], (error, fallbacks)
"""
_SEQUENCE_PARALLEL = {"enable_expert_parallel": True, "additional_config": {"enable_flashcomm1": True}}
# Only a layer with experts scatters its attention's result, and the operator needs 256 channels on each rank.
_WITH_EXPERTS = {"first_k_dense_replace": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
_LAUNCHED_PREFILL = {"max_num_batched_tokens": 320, "compilation": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
_FUSED_ALL_REDUCE = {**_LAUNCHED_PREFILL, "options": {"fused_all_reduce": True}}
_QUANTISED_ALL_REDUCE = {"quantized_all_reduce_config": {"enable": True, "min_numel": 4096}}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "settings", "launched"),
    [
        ("qwen3", _LAUNCHED_PREFILL, None),
        ("qwen3", _FUSED_ALL_REDUCE, "npu::npu_mm_all_reduce_base"),
        ("qwen3", {**_FUSED_ALL_REDUCE, "additional_config": _QUANTISED_ALL_REDUCE}, None),
        ("qwen3_moe", {"enable_expert_parallel": True}, None),
        ("deepseek_v3", {**_SEQUENCE_PARALLEL, "sizes": _WITH_EXPERTS}, "npu::npu_mm_reduce_scatter_base"),
    ],
    ids=["default", "asked for", "quantised all-reduce", "expert parallelism", "sequence parallelism"],
)
def test_which_collectives_are_fused_with_a_matmul(tmp_path, family, settings, launched):
    for seen in (ranks := on_two_ranks(_WITH_SETTINGS, tmp_path, json.dumps([family, False, settings]))):
        assert {name for name in seen if "npu_mm_" in name} == {launched} - {None} and seen["host_update"] == 0
    assert len(ranks) == 2


_DCP = {"decode_context_parallel_size": 2}
_PCP = {"prefill_context_parallel_size": 2, "tensor_parallel_size": 1}


@pytest.mark.parametrize(
    ("family", "drafts", "settings"),
    [
        pytest.param("deepseek_v3", True, _DCP, id="decode, with MTP"),
        pytest.param("deepseek_v32", True, _DCP, id="decode, sparse, with MTP", marks=pytest.mark.sweep),
        pytest.param("deepseek_v32", False, _PCP, id="prefill, sparse", marks=pytest.mark.sweep),
    ],
)
def test_context_parallelism_makes_no_host_update(tmp_path, family, drafts, settings):
    ranks = on_two_ranks(_WITH_SETTINGS, tmp_path, json.dumps([family, drafts, settings]))
    assert [(seen["replay"] >= 5, seen["host_update"]) for seen in ranks] == [(True, 0)] * 2
