"""What the graphs of one vllm-ascend worker share. A worker is a process, and vLLM hands a compiler none."""

from dataclasses import dataclass, field

from ascend_compile.integrations.vllm.ascend.schedules import Schedules


@dataclass
class WorkerState:
    schedules: Schedules = field(default_factory=Schedules)
    dropped_routes: dict[str, str] = field(default_factory=dict)
    """Why the start-up check has dropped each of these attention routes."""
    most_host_updates: int = 0
    """Of any graph that has been captured."""

    def reset(self) -> None:
        """For the next engine in this process."""
        vars(self).update(vars(WorkerState()))


WORKER = WorkerState()
