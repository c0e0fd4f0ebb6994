"""What an engine under vllm-ascend keeps between its steps."""

from dataclasses import dataclass, field

from ascend_compile.integrations.vllm.ascend.schedules import Schedules
from ascend_compile.integrations.vllm.engine_state import EngineState


@dataclass
class AscendState(EngineState):
    schedules: Schedules = field(default_factory=Schedules)
    dropped_routes: dict[str, str] = field(default_factory=dict)
    """Why the start-up check has dropped each of these routes."""
    is_in_a_ge_step: bool = False
