"""In GE mode, vLLM pads and dispatches steps as it does for ACL graphs, and each size's graph is a GE graph.

vLLM's way to capture a step is a function that runs it on buffers whose addresses never change. Calling that function
again runs the step, as a replay would. Its first call, at start-up, compiles that size.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import CUDAGraphMode

from ascend_compile import foreign
from ascend_compile.integrations.vllm.config import uses_ge
from ascend_compile.integrations.vllm.engine import Engine
from ascend_compile.integrations.vllm.hooks import Original


class GeStep:
    """What vllm-ascend asks of a captured graph."""

    tasks = ()
    """The operators that the host must update."""

    def __init__(self, forward: Callable[[CUDAGraphMode], None], engine: Engine) -> None:
        self._forward, self._engine = forward, engine

    @torch.inference_mode()
    def replay(self) -> None:
        self._engine.is_in_a_ge_step = True
        try:
            self._forward(CUDAGraphMode.NONE)
        finally:
            self._engine.is_in_a_ge_step = False


@torch.inference_mode()
def compile_each_size(manager: Any, create_forward: Callable[[Any], Callable[[CUDAGraphMode], None]]) -> None:
    engine = Engine.of(foreign.read(manager, "vllm_config"))
    for size in foreign.read(manager, "_capture_descs").get(CUDAGraphMode.FULL, ()):
        foreign.read(manager, "graphs")[size] = step = GeStep(create_forward(size), engine)
        step.replay()
    foreign.replace(manager, "_graphs_captured", True)


def requires_contiguous(original: Original, layer: Any, config: Any, *rest: Any) -> bool:
    return uses_ge(config) or bool(original(layer, config, *rest))


def supports_strided(original: Original, config: Any, *rest: Any) -> bool:
    return not uses_ge(config) and bool(original(config, *rest))
