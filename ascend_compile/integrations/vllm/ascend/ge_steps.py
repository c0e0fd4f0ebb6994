"""In GE mode, vLLM pads and dispatches steps as it does for ACL graphs, and each size's graph is a GE graph.

vLLM's way to capture a step is a function that runs it on buffers whose addresses never change. Calling that function
again runs the step, as a replay would. Its first call, at start-up, compiles that size.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import CUDAGraphMode

from ascend_compile import foreign
from ascend_compile.integrations.vllm.ascend.state import AscendState


class GeStep:
    """What vllm-ascend asks of a captured graph."""

    tasks = ()
    """The operators that the host must update."""

    def __init__(self, forward: Callable[[CUDAGraphMode], None], state: AscendState) -> None:
        self._forward, self._state = forward, state

    @torch.inference_mode()
    def replay(self) -> None:
        self._state.is_in_a_ge_step = True
        try:
            self._forward(CUDAGraphMode.NONE)
        finally:
            self._state.is_in_a_ge_step = False


@torch.inference_mode()
def compile_each_size(manager: Any, create_forward: Callable[[Any], Callable[[CUDAGraphMode], None]]) -> None:
    state = AscendState.of(foreign.read(manager, "vllm_config"))
    for size in foreign.read(manager, "_capture_descs").get(CUDAGraphMode.FULL, ()):
        foreign.read(manager, "graphs")[size] = step = GeStep(create_forward(size), state)
        step.replay()
    foreign.replace(manager, "_graphs_captured", True)
