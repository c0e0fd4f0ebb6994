"""The `torch.compile` backend "ascend": fused, captured graphs for Ascend NPUs and for CPUs."""

from collections.abc import Callable, Mapping
from typing import Any

from ascend_compile.diagnostics.counters import stats
from ascend_compile.diagnostics.pass_times import PassTimes
from ascend_compile.diagnostics.report import Report

__all__ = ["Report", "benchmark_passes", "explain", "stats"]


def explain(model: Callable[..., Any], options: Mapping[str, Any] | None = None) -> Callable[..., Report]:
    """Wrap `model` so that a call runs it once and returns what the backend did with its graphs."""
    # vLLM imports this package in every process for its plugins, so torch's compiler loads only on demand.
    from ascend_compile.backend import explainer

    return explainer(model, options)


def benchmark_passes(model: Callable[..., Any], options: Mapping[str, Any] | None = None) -> Callable[..., PassTimes]:
    """Wrap `model` so that a call times each pass that fires on it, on against off. The model is left as it was."""
    from ascend_compile.tools.pass_benchmark import benchmarker

    return benchmarker(model, options)
