"""What `compare` models for serve commands like those of vllm-ascend's tutorials and nightly tests."""

import json
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ascend_compile.emulator import installation
from ascend_compile.tools.compare import Workload, modelled, text
from benchmarks.configurations import write_configuration


class Deployment(NamedTuple):
    model: str
    w8a8: str | None
    chip: str
    flags: str
    batch: int


_DECODE_ONLY = "-cc.cudagraph_mode=FULL_DECODE_ONLY"
_MTP = f"--speculative-config '{json.dumps({'method': 'mtp', 'num_speculative_tokens': 1})}'"
DEPLOYMENTS = {
    "Qwen3-8B": Deployment("Qwen3-8B", None, "A2", "", 8),
    "Qwen3-32B, TP8": Deployment("Qwen3-32B", None, "A2", f"-tp 8 {_DECODE_ONLY}", 8),
    "Qwen3-32B W8A8, TP4": Deployment("Qwen3-32B", "static", "A3", f"-tp 4 {_DECODE_ONLY}", 32),
    "Qwen3-30B-A3B, TP4 with EP": Deployment("Qwen3-30B-A3B", None, "A2", f"-tp 4 -ep {_DECODE_ONLY}", 16),
    "Qwen3-30B-A3B W8A8, DP2 TP2 with EP": Deployment("Qwen3-30B-A3B", "dynamic", "A3", "-dp 2 -tp 2 -ep", 16),
    "DeepSeek-V3 W8A8, DP4 TP4 with EP and MTP": Deployment(
        "DeepSeek-V3",
        "dynamic",
        "A3",
        f"-dp 4 -tp 4 -ep --max-num-seqs 16 --max-model-len 16384 {_MTP} {_DECODE_ONLY}",
        8,
    ),
}


def measure(names: Iterable[str] = DEPLOYMENTS) -> Iterator[dict[str, Any]]:
    installation.install()
    for name in names:
        model, w8a8, chip, flags, batch = DEPLOYMENTS[name]
        with tempfile.TemporaryDirectory() as folder:
            engine_flags = [write_configuration(Path(folder), model, w8a8), *shlex.split(flags)]
            workload = Workload(engine_flags, batch, more_steps=("mixed", "prefill"))
            # As our start-up advises.
            steps = modelled(workload, chip, our_flags=[each for each in engine_flags if each != _DECODE_ONLY])
        yield from ({"case": f"{name} on {chip}", **_row(sides)} for sides in steps)


def _row(sides: text.Sides) -> dict[str, Any]:
    times = {side: each["modelled_ms"] for side, each in sides.items()}
    return {
        "step": sides["ours"]["step"]["kind"],
        **{f"modelled ms, {side}": each["step"] for side, each in times.items()},
        "error": text.error(sides),
        "ours over best": times["best"]["step"] / times["ours"]["step"],
        **{f"limit, {side}": text.limit(times[side]) for side in ("best", "ours")},
        "best has": ", ".join(sides["best"]["changes"]),
        **{f"launches, {side}": each["launches"] + each["host_launches"] for side, each in sides.items()},
    }
