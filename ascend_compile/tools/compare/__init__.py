"""`ascend-compile compare`: one decode step of vllm-ascend's engine, as it is and with backend "ascend"."""

import dataclasses
import json
import operator
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from ascend_compile.emulator import installation
from ascend_compile.errors import AscendCompileError

Side = Literal["baseline", "baseline_with_qk_norm_pass", "ours"]
Figures = dict[str, Any]

_QK_NORM_PASS = "qknorm_rope_fusion_pass"


@dataclass(frozen=True)
class Workload:
    engine_flags: Sequence[str]
    """vLLM's own, with the model among them."""
    batch: int
    context: int | None
    prompt_tokens: int | None = None
    """If given, a prefill of so many tokens is counted too, under the key "prefill"."""


def compare(workload: Workload, chip: str, *, on_card: bool) -> dict[str, Figures]:
    """Counts always come from the emulator, since a card does not tell what a replay launches."""
    if not find_spec("vllm"):
        raise AscendCompileError("compare needs vLLM. The README says how to install it.")
    emulated = installation.environment(chip, None, shapes_only=True)

    def count_baseline() -> Figures:
        figures = _run("count", "baseline", workload, emulated)
        if _misses_its_qk_norm_pass(figures):
            matched = _run("count", "baseline_with_qk_norm_pass", workload, emulated)
            figures |= {"with_qk_norm_pass": matched} if matched["launches"] < figures["launches"] else {}
        return figures

    with ThreadPoolExecutor() as threads:
        counting = threads.submit(count_baseline), threads.submit(_run, "count", "ours", workload, emulated)
        baseline, ours = (each.result() for each in counting)
    ours["extra_memory_bytes"] = ours["memory_bytes"] - baseline["memory_bytes"]
    ours["turned_off"] = _turned_off(baseline, ours)
    if on_card:
        baseline |= _run("time", "baseline", workload, os.environ)
        ours |= _run("time", "ours", workload, os.environ)
        answers = zip(baseline["tokens"], ours["tokens"], strict=True)
        ours["same_tokens"] = sum(sum(takewhile(bool, map(operator.eq, *pair))) for pair in answers)
    return {"baseline": baseline, "ours": ours}


def _misses_its_qk_norm_pass(baseline: Figures) -> bool:
    return _QK_NORM_PASS in baseline["passes"] and baseline["layer"].count("npu::npu_rms_norm") >= 2


def _turned_off(baseline: Figures, ours: Figures) -> list[str]:
    passes = [f"{name}, in whose place our passes run" for name in baseline["passes"]]
    settings = [
        f"{name} is {ours['settings'][name]}, and was {value}"
        for name, value in baseline["settings"].items()
        if ours["settings"][name] != value
    ]
    return passes + settings


def _run(task: Literal["count", "time"], side: Side, workload: Workload, environment: Mapping[str, str]) -> Figures:
    """Each engine has a process of its own, as vllm-ascend needs. Its log is kept only if it fails."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.NamedTemporaryFile(prefix="ascend-compile-compare-", suffix=".log", delete=False) as log,
    ):
        result = Path(scratch, "figures.json")
        job = json.dumps({"task": task, "side": side, "result": str(result), **dataclasses.asdict(workload)})
        command = [sys.executable, "-m", __name__, job]
        status = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
        figures: Figures = json.loads(result.read_bytes()) if result.exists() else {"failure": f"exit status {status}"}
    if "failure" in figures:
        engine = 'vllm-ascend with backend "ascend"' if side == "ours" else "Stock vllm-ascend"
        raise AscendCompileError(f"{engine} cannot serve this: {figures['failure']} (log: {log.name})")
    Path(log.name).unlink()
    if "bad_input" in figures:
        raise AscendCompileError(figures["bad_input"])
    return figures
