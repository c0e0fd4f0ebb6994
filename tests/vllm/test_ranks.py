"""Two ranks on loopback, judged by transformers on one. A hang ends at the time-out."""

import os
import signal
import time
from functools import partial

import pytest
import torch

from tests.models import tiny
from tests.support import counting
from tests.vllm.engines import ASCEND, assert_matches, engine, errors, metric, report, saved, serve, workload
from tests.vllm.test_speculation import deepseek_mtp, eagle
from tests.vllm.w8a8 import assert_has_the_same_roundings, quantise

pytestmark = pytest.mark.timeout(400)


def assert_every_rank_replayed(llm):
    reports = llm.collective_rpc("ascend_report")
    assert [(each["stats"]["replays"] > 20, each["stats"]["host_updates"]) for each in reports] == [(True, 0)] * 2
    return reports


def test_tensor_and_expert_parallelism_and_then_a_worker_dies(tmp_path):
    from vllm import SamplingParams

    model = tiny("qwen3_moe")
    with engine(saved(model, tmp_path), tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert_matches(serve(llm, workload(256, 4)), model)
        assert [
            (each["fused"]["matmul_all_reduce"], each["fallbacks"]) for each in assert_every_rank_replayed(llm)
        ] == [(2, [])] * 2

        core = llm.llm_engine
        core.add_request("doomed", {"prompt_token_ids": [5]}, SamplingParams(max_tokens=99, ignore_eos=True))
        core.step(), core.step()
        os.kill(core.model_executor.workers[1].proc.pid, signal.SIGKILL)
        started = time.monotonic()
        with pytest.raises(RuntimeError):
            while core.has_unfinished_requests():
                core.step()
        assert time.monotonic() - started < 60


@pytest.mark.sweep
def test_a_quantised_deepseek_under_tensor_parallelism(tmp_path):
    model = tiny("deepseek_v3", initializer_range=0.08)
    with engine(quantise(model, tmp_path, ranks=2), tensor_parallel_size=2) as llm:
        served = serve(llm, workload(256, 4))
        assert_every_rank_replayed(llm)
    assert_has_the_same_roundings(served, model, tiny("deepseek_v3", initializer_range=0.08))


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "settings"), [("qwen3", {"num_key_value_heads": 1}), ("deepseek_v3", {})])
def test_decode_context_parallelism(family, settings, tmp_path):
    model = tiny(family, **settings)
    with engine(saved(model, tmp_path), tensor_parallel_size=2, decode_context_parallel_size=2) as llm:
        assert_matches(serve(llm, workload(256, 4)), model)
        assert_every_rank_replayed(llm)


@pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(partial(deepseek_mtp, family="deepseek_v32"), id="sparse attention with MTP"),
        pytest.param(deepseek_mtp, id="MTP", marks=pytest.mark.sweep),
        pytest.param(partial(eagle, num_key_value_heads=1), id="EAGLE", marks=pytest.mark.sweep),
    ],
)
def test_decode_context_parallelism_with_drafts(prepare, tmp_path):
    model, drafting = prepare(tmp_path)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    with engine(tmp_path, speculative_config={**drafting, "num_speculative_tokens": 2}, **ranks) as llm:
        assert_matches(serve(llm, workload(256, 3)), model)
        assert [each["fallbacks"] for each in assert_every_rank_replayed(llm)] == [[], []]
        assert 0 < metric(llm, "spec_decode_num_accepted_tokens") < metric(llm, "spec_decode_num_draft_tokens")


@pytest.mark.parametrize("family", ["deepseek_v32", pytest.param("deepseek_v3", marks=pytest.mark.sweep)])
def test_prefill_context_parallelism(family, tmp_path):
    with engine(saved(model := tiny(family), tmp_path), prefill_context_parallel_size=2) as llm:
        # vLLM looks for a graph by all ranks' requests and one rank's tokens, so only a lone request finds one.
        # A longer one would come to a step where two keys tie for the indexer's last place.
        alone = [*serve(llm, [(0, list(range(5, 40)), 13)]), *serve(llm, [(0, list(range(50, 56)), 9)])]
        assert_matches(serve(llm, workload(256, 3)) + alone, model)
        assert_every_rank_replayed(llm)


@pytest.fixture
def local_ray():
    import ray

    assert ray.util.get_node_ip_address() == "127.0.0.1"
    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    yield
    ray.shutdown()


@pytest.mark.usefixtures("local_ray")
def test_pipeline_parallelism_under_ray_with_options_on_every_worker(tmp_path):
    model, graphs = tiny("qwen3"), {**ASCEND, "inductor_compile_config": {"ascend": {"disable_passes": ["rope"]}}}
    with engine(
        saved(model, tmp_path), pipeline_parallel_size=2, distributed_executor_backend="ray", compilation_config=graphs
    ) as llm:
        assert_matches(serve(llm, workload(256, 4)), model)
        fused = [each["fused"] for each in assert_every_rank_replayed(llm)]
    assert [("rope" in each, each["attention_kv_write"]) for each in fused] == [(False, 1)] * 2


def data_parallel_rank(rank, folder, port):
    from vllm import SamplingParams

    ranks = {"RANK": rank, "RANK_LOCAL": rank, "SIZE": 2, "MASTER_IP": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({f"VLLM_DP_{name}": str(value) for name, value in ranks.items()}, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    with torch.no_grad(), engine(folder, enable_expert_parallel=True) as llm:
        # First one rank has five tokens and the other none; then they have different numbers.
        for prompts in ([[5, 6, 7, 8, 9]] * (1 - rank), [[9, 4]] * 2 if rank else [[3]]):
            outputs = llm.generate(
                [{"prompt_token_ids": each} for each in prompts],
                SamplingParams(max_tokens=15, logprobs=3, ignore_eos=True),
                use_tqdm=False,
            )
            assert (
                not prompts
                or errors([(each.prompt_token_ids, each.outputs[0]) for each in outputs], tiny("qwen3_moe")).max()
                < 2e-3
            )
        counts = report(llm)["stats"]
    assert counts["replays"] >= 28 and counts["host_updates"] == 0


def test_data_parallelism_with_an_idle_rank(tmp_path):
    from vllm.utils.network_utils import get_open_port

    torch.multiprocessing.spawn(data_parallel_rank, (saved(tiny("qwen3_moe"), tmp_path), get_open_port()), nprocs=2)


@pytest.mark.parametrize("family", ["qwen3", pytest.param("deepseek_v3", marks=pytest.mark.sweep)])
def test_a_layerwise_connector_keeps_its_calls_in_piecewise_graphs(family, tmp_path):
    from vllm.config import KVTransferConfig

    model, store = tiny(family), tmp_path / "store"
    connector = KVTransferConfig(
        kv_connector="ExampleConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"shared_storage_path": str(store)},
    )
    with engine(saved(model, tmp_path), kv_transfer_config=connector, enable_prefix_caching=False) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name == "PIECEWISE"
        for loaded in (0, 32):
            with counting() as counts:
                assert_matches(serve(llm, [(0, list(range(5, 40)), 8)]), model)
            assert metric(llm, "external_prefix_cache_hits") == loaded and counts["replays"] == 8 * 3
    assert len(list(store.rglob("*.safetensors"))) == 2
