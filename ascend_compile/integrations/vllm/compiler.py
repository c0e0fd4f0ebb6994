"""Our pipeline as one of vLLM's compilers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from vllm.compilation.compiler_interface import CompilerInterface
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.logger import init_logger

from ascend_compile.backend import require_device, select_target
from ascend_compile.integrations.vllm.config import BACKEND, options_of
from ascend_compile.integrations.vllm.lift import Lifter, needs_metadata
from ascend_compile.options import Options
from ascend_compile.passes.retarget import example
from ascend_compile.pipeline import Compilation
from ascend_compile.report import Report

logger = init_logger(f"vllm.{__name__}")

REPORT = Report()
"""Of every graph that vLLM has had compiled in this process."""


class Compiler(CompilerInterface):
    name = BACKEND

    def __init__(self) -> None:
        self._graphs: dict[GraphModule, DeferredGraph] = {}

    def compile_factors(self, vllm_config: VllmConfig) -> dict[str, Any]:
        # vLLM calls this before `compile`, which is given no configuration. What vLLM stores is Dynamo's
        # graph alone, so none of our options belongs in its key.
        self._options = options_of(vllm_config)
        return {}

    def compile(self, graph: GraphModule, example_inputs: list[Any], *_: Any, **__: Any) -> tuple[Any, None]:
        # One symbolic graph serves every range of sizes.
        return self._graphs.setdefault(graph, DeferredGraph(graph, self._options)), None


class DeferredGraph:
    """Compiles at the first call that has attention metadata: the KV caches do not exist before."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        self._module, self._options = module, options
        self._needs_metadata = needs_metadata(module)
        self._compiled: Callable[[Sequence[Any]], Any] | None = None

    def __call__(self, *args: Any) -> Any:
        if self._needs_metadata and not (is_forward_context_available() and get_forward_context().attn_metadata):
            return self._module(*args)
        if self._compiled is None:
            self._compiled = self._compile(args)
        return self._compiled(args)

    @torch.compiler.disable
    def _compile(self, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        module = GraphModule(self._module, copy.deepcopy(self._module.graph))
        output = module.graph.output_node()
        single = isinstance(output.args[0], Node)
        output.args = ((output.args[0],) if single else tuple(output.args[0]),)  # type: ignore[arg-type]
        target = select_target(self._options, args, guarded=False)
        require_device(target, args)
        compilation = Compilation(target, capture=False)
        arrange = Lifter(module, args, compilation).lift()
        with torch.inference_mode(False), torch.no_grad():
            compiled = compilation.compile(module, example(module.graph.find_nodes(op="placeholder")))
        REPORT.absorb(compilation.report)
        if self._needs_metadata:
            logger.info("ascend_compile for %s: %s", target.name, compilation.report.summary())
        for fallback in compilation.report.fallbacks:
            logger.info_once("ascend_compile falls back for %s: %s", fallback.op, fallback.reason)

        def run(args: Sequence[Any]) -> Any:
            results = compiled(*arrange(args))
            return results[0] if single else tuple(results)

        return run
