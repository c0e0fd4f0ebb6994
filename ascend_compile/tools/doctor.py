"""Check this machine's target against the references, and say so in a form fit for a bug report."""

import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.dynamo import compile_apart
from ascend_compile._torch.tensors import tree_map_only
from ascend_compile.backend import ascend
from ascend_compile.diagnostics.counters import stats
from ascend_compile.diagnostics.verify_ops import error_of, relative_error
from ascend_compile.ops.definition import TOLERANCE
from ascend_compile.ops.paged import sample_step
from ascend_compile.registration import EXTENSIONS, load_extensions
from ascend_compile.targets.limits import FLOATS
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu import NpuTarget
from ascend_compile.targets.target import Target
from ascend_compile.targets.trials import typical_calls

_PACKAGES = ("ascend-compile", "torch", "torch-npu", "vllm", "vllm-ascend", "triton-ascend", "transformers")
_DECODE_STEPS = ([(1, 130), (1, 7)], [(1, 131), (1, 8)], [(1, 256), (1, 200)], [(1, 129), (1, 1)], [(1, 140), (0, 0)])

_PLAIN_ATTENTION: dict[str, Any] = {"sinks": None, "scale": 0.09, "causal": True, "window": 0, "softcap": 0.0}


@dataclass(frozen=True)
class Check:
    subject: str
    route: str
    outcome: str
    detail: str

    @property
    def failed(self) -> bool:
        return self.outcome == "FAILED"


def versions() -> dict[str, str]:
    found = {name: [each.version for each in importlib.metadata.distributions(name=name)] for name in _PACKAGES}
    return {
        "python": platform.python_version(),
        **{name: (each or ["not installed"])[0] for name, each in found.items()},
    }


def fit_of_vllm() -> tuple[bool, str]:
    """Whether our patches fit the installed vLLM and vllm-ascend. They change torch, so another process asks."""
    if not importlib.util.find_spec("vllm"):
        return True, "vLLM is not installed"
    command = [sys.executable, "-m", "ascend_compile.integrations.vllm"]
    environment = os.environ | {"VLLM_CONFIGURE_LOGGING": "0", "VLLM_NO_USAGE_STATS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    _, is_answered, verdict = done.stdout.rpartition("Verdict: ")
    last_error = " ".join(done.stderr.strip().splitlines()[-1:])
    return not done.returncode, verdict.strip() if is_answered else f"FAILED. vLLM does not load: {last_error}"


def attention_routes(target: NpuTarget) -> dict[str, str]:
    """Each route of paged attention for this chip and graph mode, best first, and whether it is here."""
    missing: dict[Any, str] = target.missing_packages
    return {each.name: missing.get(each.package, "available") for each in target.routes(ops.paged_attention)}


def extensions() -> str:
    """What is added from outside this package, with the module that each comes from."""
    load_extensions()
    return ", ".join(f"{each.kind} {each.name} ({each.function.__module__})" for each in EXTENSIONS) or "none"


def checks(target: Target, device: str) -> Iterator[Check]:
    for op in ops.all_ops():
        samples = [call for dtype in FLOATS for call in typical_calls(op, target.lowerings(op), dtype, device)]
        served: dict[str, tuple[Lowering, list[ops.Call]]] = {}
        for call in samples:
            for lowering in target.serving(call):
                served.setdefault(lowering.name, (lowering, []))[1].append(call)
        if not samples and not op.is_built_in:
            yield Check(op.name, "any", "not checked", "the op has no samples")
        for name, (lowering, calls) in served.items():
            yield _attempt(op.name, name, _check_lowering, target, lowering, calls)
    if target.options.graph_mode != "eager":
        yield _attempt("capture and replay", target.options.graph_mode, _check_replay, target, device)


def _attempt(subject: str, route: str, check: Any, *args: Any) -> Check:
    try:
        passed, detail = check(*args)
    except Exception as error:
        # The table is where it is reported, and the remaining checks are still worth running.
        passed, detail = False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return Check(subject, route, "ok" if passed else "FAILED", detail)


def _on(device: str, args: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(device, copy=True), args)


def _check_lowering(target: Target, lowering: Lowering, calls: list[ops.Call]) -> tuple[bool, str]:
    shares = [relative_error(call.op, target.standalone(lowering), call.args)[1] / call.tolerance for call in calls]
    return max(shares) <= 1, f"{len(calls)} samples, worst error {max(shares):.0%} of the tolerance"


def _decode_step(*args: Any) -> Any:
    return ops.paged_attention_kv_write(*args, **_PLAIN_ATTENTION)


def _check_replay(target: Target, device: str) -> tuple[bool, str]:
    """One graph, with other lengths, slots and blocks at each step."""
    options = {"target": target.device_type, "chip": target.options.chip, "graph_mode": target.options.graph_mode}
    step = compile_apart(_decode_step, backend=ascend, options={**options, "cache_dir": None}, fullgraph=True)
    buffers, worst, before = None, 0.0, stats()
    for requests in _DECODE_STEPS:
        args = sample_step(torch.float16, requests, padding=sum(not tokens for tokens, _ in requests))
        buffers = buffers or _on(device, args)
        for buffer, value in zip(buffers, args, strict=True):
            buffer.copy_(value)
        actual = step(*buffers)
        expected = ops.paged_attention_kv_write.reference(*args, **_PLAIN_ATTENTION)
        real = slice(sum(tokens for tokens, _ in requests))
        in_caches = (error_of(buffers[index], args[index]) for index in ops.paged_attention_kv_write.written)
        worst = max(worst, error_of(actual, expected, real), *in_caches)
    counts = {name: value - before[name] for name, value in stats().items()}
    replayed = counts["replays"] > 0 or target.options.graph_mode == "ge"
    share = worst / TOLERANCE[torch.float16]
    detail = (
        f"{counts['replays']} replays, {counts['host_updates']} host updates, worst error {share:.0%} of the tolerance"
    )
    return share <= 1 and replayed and not counts["host_updates"], detail
