"""The example extension, in a spawned worker, which only its entry point can reach."""

from tests.extensions import example_installed
from tests.models import tiny
from tests.vllm.engines import assert_matches, engine, report, saved, serve, workload


def test_an_installed_extension_fires_in_a_worker_process(tmp_path):
    folder = saved(model := tiny("arcee"), tmp_path / "model")
    with example_installed(tmp_path / "site"), engine(folder, distributed_executor_backend="mp") as llm:
        served, found = serve(llm, workload(256, 2)), report(llm)
    assert_matches(served, model)
    assert found["fused"]["squared_relu"] == 2 and found["stats"]["replays"] > 15 and found["fallbacks"] == []
