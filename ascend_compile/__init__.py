"""The `torch.compile` backend "ascend": fused, captured graphs for Ascend NPUs and for CPUs."""

from collections.abc import Callable, Mapping
from typing import Any

from ascend_compile.diagnostics.counters import stats
from ascend_compile.diagnostics.report import Report

__all__ = ["Report", "explain", "stats"]


def explain(model: Callable[..., Any], options: Mapping[str, Any] | None = None) -> Callable[..., Report]:
    """Wrap `model` so that a call runs it once and returns what the backend did with its graphs."""
    # vLLM imports this package in every process for its plugins, so torch's compiler loads only on demand.
    from ascend_compile.backend import explainer

    return explainer(model, options)
