"""Compile the vision towers that use QuickGELU, which vLLM leaves to eager PyTorch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.activation import QuickGELU
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from ascend_compile.compiler.pipeline import compile_graph
from ascend_compile.compiler.request import Request
from ascend_compile.integrations.vllm.config import options_of, why_uncompiled
from ascend_compile.integrations.vllm.engine import Engine
from ascend_compile.integrations.vllm.lift import COLLECTIVES
from ascend_compile.integrations.vllm.rehearsal import kernels_of, served_calls
from ascend_compile.rewrite.snapshot import Snapshot
from ascend_compile.targets.selection import select_target

logger = init_logger(f"vllm.{__name__}")


def _blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The repeated blocks that have a QuickGELU and no KV cache, outside what vLLM compiles."""
    if not getattr(module, "do_not_compile", True):
        return
    for child in module.children():
        kinds = {kind for each in child.modules() for kind in (QuickGELU, AttentionLayerBase) if isinstance(each, kind)}
        if isinstance(module, torch.nn.ModuleList) and kinds == {QuickGELU}:
            yield child
        elif QuickGELU in kinds:
            yield from _blocks(child)


def compile_towers(model: torch.nn.Module, config: VllmConfig) -> None:
    """Block by block, so that all share one graph. Images vary in size, so it runs fused and uncaptured."""
    if why_uncompiled(config):
        return
    options = options_of(config)
    options = dataclasses.replace(options, graph_mode="eager")

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        engine, eager = Engine.of(config), Snapshot(module)
        target = dataclasses.replace(select_target(options, inputs, guarded=True), withheld=dict(engine.dropped_routes))
        request = Request(target, expected_ops=COLLECTIVES, counts=True, lists_calls=target.device_type == "npu")
        compilation = compile_graph(request, module, inputs)
        engine.report.absorb(compilation.report)
        logger.info("ascend_compile compiled a block of the vision tower: %s", compilation.report.summary())
        kernels = kernels_of(calls := served_calls(compilation, target, 1))
        if engine.rehearsal:
            engine.rehearsal.untried += calls

        def run(*args: Any) -> Any:
            is_safe = not engine.rehearsal and kernels.isdisjoint(engine.dropped_routes)
            return (compilation.run if is_safe else eager)(*args)

        return run

    for block in _blocks(model):
        block.forward = torch.compile(block.forward, backend=backend, dynamic=True)
