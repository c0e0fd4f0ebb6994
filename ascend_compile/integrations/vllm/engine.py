"""What the graphs of one engine share in a worker. vLLM hands a compiler no worker, only a configuration."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

from ascend_compile.compiler.runner import forbid_if_strict
from ascend_compile.diagnostics.counters import stats
from ascend_compile.diagnostics.report import Fallback, LayerPlan, Report
from ascend_compile.integrations.vllm.config import options_of
from ascend_compile.integrations.vllm.rehearsal import Rehearsal
from ascend_compile.targets.npu.runtime.schedules import Schedules

logger = init_logger(f"vllm.{__name__}")

OURS, STOCK_ATTENTION, STOCK_KERNELS = "ours", "stock's attention", "stock's attention and kernels"
"""The contenders of the start-up race. Each has less of ours than the one before."""

_engines: dict[int, "Engine"] = {}


@dataclass
class Engine:
    """It lives as long as its configuration."""

    report: Report = field(default_factory=Report)
    plans: dict[Hashable, LayerPlan] = field(default_factory=dict)
    dropped_routes: dict[str, str] = field(default_factory=dict)
    """Why the start-up check has dropped each of these routes."""
    rehearsal: Rehearsal | None = None
    schedules: Schedules = field(default_factory=Schedules)
    most_host_updates: int = 0
    """Of any graph that was really captured, which also covers attention that we were never shown."""
    is_in_a_ge_step: bool = False
    mixed_sizes: set[int] = field(default_factory=set)
    """Those that our graphs replay whole."""
    contender: str | None = None
    """The way in which steps run while they are raced, or captured for a size that ours has lost."""
    launched_contenders: dict[int, str] = field(default_factory=dict)
    """For the steps that no graph replays, by the most tokens that each verdict stands for, smallest first."""
    is_capturing: bool = False
    """A capture's warm-up is a part of it."""

    @staticmethod
    def of(config: VllmConfig) -> "Engine":
        # A draft model's configuration is a copy that shares this part, and the part cannot be hashed.
        if (key := id(config.compilation_config)) not in _engines:
            _engines[key] = Engine()
            weakref.finalize(config.compilation_config, _engines.pop, key)
        return _engines[key]


def fall_back(config: VllmConfig, op: str, reason: str) -> None:
    """For what is found outside the compilation of a graph."""
    forbid_if_strict(options_of(config), [Fallback(op, reason)])
    Engine.of(config).report.fall_back(op, reason)
    logger.info_once("ascend_compile falls back for %s: %s", op, reason)


def ascend_report(worker: Any) -> dict[str, Any]:
    """For `LLM.collective_rpc("ascend_report")`: this worker's report, with its process's counters under `stats`."""
    config = worker.vllm_config
    heading = {"model": config.model_config.model, "workload": "one decode step of one token"}
    return {**Engine.of(config).report.to_dict(), **heading, "stats": stats()}
