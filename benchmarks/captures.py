"""What capturing every graph costs at start-up, ours over stock's, on an emulated card that keeps shapes only."""

import json
import pkgutil
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ascend_compile import foreign
from ascend_compile.emulator import installation
from ascend_compile.tools.compare.workload import Side, Workload
from benchmarks.configurations import write_configuration

CASES = {
    "Qwen3-8B": ("Qwen3-8B", ""),
    "Qwen3-8B, FULL_DECODE_ONLY": ("Qwen3-8B", "-cc.cudagraph_mode=FULL_DECODE_ONLY"),
    "Qwen3-30B-A3B, TP4 with EP": ("Qwen3-30B-A3B", "-tp 4 -ep"),
    "Qwen3-32B, TP4": ("Qwen3-32B", "-tp 4"),
}


def measure(names: Iterable[str] = CASES) -> Iterator[dict[str, Any]]:
    installation.install()
    for name in names:
        model, flags = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            command = [write_configuration(Path(folder), model), *shlex.split(flags)]
            stock, ours = (_in_a_process(side, command, Path(folder)) for side in ("baseline", "ours"))
        ratios = {f"{key}, ours over stock": ours[key] / stock[key] for key in ("launches", "modelled seconds", "MiB")}
        memory = {"MiB, ours": ours["MiB"], "MiB kept from the KV cache": ours["reserved MiB"]}
        yield {"case": name, **ratios, **memory, "modelled seconds of races": ours["seconds of races"]}


def _in_a_process(side: Side, command: list[str], folder: Path) -> dict[str, float]:
    # With a factor for our kernels, the engine races them.
    environment = installation.environment("A2", None, shapes_only=True, slow_kernels=1)
    subprocess.run([sys.executable, "-m", __spec__.name, side, str(folder), *command], env=environment, check=True)
    figures: dict[str, float] = json.loads((folder / "figures.json").read_bytes())
    return figures


def _start_an_engine(side: Any, folder: str, *command: str) -> None:
    from ascend_compile.emulator import graphs
    from ascend_compile.tools.compare.weightless import config_without_weights

    config, figures = (
        config_without_weights(Workload(list(command), 1, step="mixed"), side, Path(folder)),
        dict[str, float](),
    )

    def measured(capture: Callable[..., int], runner: Any) -> int:
        foreign.wrap(graphs, "launch", counted)
        figures.update({"launches": 0, "seconds of races": 0, "modelled seconds": -seconds()})
        size = capture(runner)
        figures["modelled seconds"] += seconds() - figures["seconds of races"]
        # vLLM's own figure has the warm-ups' memory too, which a card frees and the emulator does not.
        pooled = (each for each in vars(torch)["npu"].memory_snapshot() if any(each["segment_pool_id"]))
        figures["MiB"] = sum(each["total_size"] for each in pooled) / 2**20
        return size

    def raced(run: Callable[..., Any], racer: Any) -> Any:
        launches, started = figures["launches"], seconds()
        races = run(racer)
        figures.update({"launches": launches, "seconds of races": seconds() - started})
        return races

    def seconds() -> float:
        return max(graphs.clock().host, graphs.clock().card) / 1e6

    def counted(launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        figures["launches"] += 1
        return launch(*args, **kwargs)

    from vllm import LLMEngine
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner

    foreign.wrap(NPUModelRunner, "capture_model", measured)
    if side == "ours":
        foreign.wrap(pkgutil.resolve_name("ascend_compile.integrations.vllm.ascend.steps.race:Racer"), "run", raced)
    engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
    (kept,) = engine.collective_rpc(lambda worker: getattr(worker, "ascend_compile_graph_bytes", 0))
    figures["reserved MiB"] = kept / 2**20
    Path(folder, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    _start_an_engine(*sys.argv[1:])
