"""What the graphs of one engine share in a worker. vLLM hands a compiler no worker, only a configuration."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Self

from vllm.config import VllmConfig
from vllm.logger import init_logger

from ascend_compile.compiler.pipeline import forbid_if_strict
from ascend_compile.diagnostics.counters import stats
from ascend_compile.diagnostics.report import Fallback, Report
from ascend_compile.integrations.vllm.config import options_of

logger = init_logger(f"vllm.{__name__}")

_states: dict[tuple[int, type], Any] = {}


class EngineState:
    """An engine has one object of each subclass, for as long as its configuration lives."""

    @classmethod
    def of(cls, config: VllmConfig) -> Self:
        # A draft model's configuration is a copy that shares this part, and the part cannot be hashed.
        owner = config.compilation_config
        if (key := (id(owner), cls)) not in _states:
            _states[key] = cls()
            weakref.finalize(owner, _states.pop, key)
        state: Self = _states[key]
        return state


@dataclass
class EngineReport(EngineState):
    report: Report = field(default_factory=Report)
    """Of every graph that has been compiled for the engine."""


def report_of(config: VllmConfig) -> Report:
    return EngineReport.of(config).report


def fall_back(config: VllmConfig, op: str, reason: str) -> None:
    """For what is found outside the compilation of a graph."""
    forbid_if_strict(options_of(config), [Fallback(op, reason)])
    report_of(config).fall_back(op, reason)
    logger.info_once("ascend_compile falls back for %s: %s", op, reason)


def ascend_report(worker: Any) -> dict[str, Any]:
    """For `LLM.collective_rpc("ascend_report")`: this worker's report, with its process's counters under `stats`."""
    config = worker.vllm_config
    heading = {"model": config.model_config.model, "workload": "one decode step of one token"}
    return {**report_of(config).to_dict(), **heading, "stats": stats()}
