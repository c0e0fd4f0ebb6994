"""Our pipeline as one of vLLM's compilers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from vllm.compilation.compiler_interface import CompilerInterface
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ascend_compile.backend import require_device, select_target
from ascend_compile.diagnostics.counters import stats
from ascend_compile.integrations.vllm import BACKEND
from ascend_compile.integrations.vllm.adapter import Host, Variant
from ascend_compile.integrations.vllm.lift import Lifter, has_attention
from ascend_compile.compiler.pipeline import Compilation
from ascend_compile.diagnostics.report import Report
from ascend_compile.rewrite.nodes import example

logger = init_logger(f"vllm.{__name__}")

REPORT = Report()
"""Of every graph that vLLM has had compiled in this process."""


def worker_report() -> dict[str, Any]:
    """For `LLM.collective_rpc("ascend_report")`: this worker's report, with its counters under `stats`."""
    return {**REPORT.to_dict(), "stats": stats()}


class Compiler(CompilerInterface):
    name = BACKEND

    def __init__(self) -> None:
        self.graphs: dict[GraphModule, DeferredGraph] = {}

    def compile_factors(self, vllm_config: VllmConfig) -> dict[str, Any]:
        # vLLM calls this before `compile`, which is given no configuration. What vLLM stores is Dynamo's
        # graph alone, so none of our options belongs in its key.
        self.host = _host(vllm_config)
        return {}

    def initialize_cache(self, cache_dir: str, disable_cache: bool = False, prefix: str = "") -> None:
        # The prefix is all that vLLM tells a compiler about which of its models this is.
        self.host.is_main_model = prefix == "backbone"

    def compile(self, graph: GraphModule, example_inputs: list[Any], *_: Any, **__: Any) -> tuple[Any, None]:
        # One symbolic graph serves every range of sizes.
        return self.graphs.setdefault(graph, DeferredGraph(graph, self.host)), None


def _host(config: VllmConfig) -> Host:
    if current_platform.device_type == "npu":
        from ascend_compile.integrations.vllm.ascend.adapter import NpuHost

        return NpuHost(config)
    from ascend_compile.integrations.vllm.cpu_platform.adapter import CpuHost

    return CpuHost(config)


class NoPasses(InductorPass):
    """In place of a platform's pass manager, whose passes need that platform's own kernels."""

    def configure(self, config: VllmConfig) -> None:
        pass

    def add(self, custom_pass: InductorPass) -> None:
        raise ValueError("Custom Inductor passes are not run on this platform with this backend")

    def __call__(self, graph: Any) -> None:
        pass


class DeferredGraph:
    """Compiles at the first call that has attention metadata: the KV caches do not exist before."""

    def __init__(self, module: GraphModule, host: Host) -> None:
        self._module, self._host = module, host
        self._has_attention = has_attention(module)
        self.is_reported = True
        self._compiled: dict[Variant, Callable[[Sequence[Any]], Any]] = {}

    def __call__(self, *args: Any) -> Any:
        if self._has_attention and not (is_forward_context_available() and get_forward_context().attn_metadata):
            return self._module(*args)
        variants = self._host.variants() if self._has_attention else self._host.variants()[-1:]
        if not self._compiled:
            self._compiled = {
                each: self._compile(each, args, reported=self.is_reported and each is variants[0]) for each in variants
            }
        return self._compiled[self._host.variant_of_this_step() if len(variants) > 1 else variants[0]](args)

    @torch.compiler.disable
    def _compile(self, variant: Variant, args: Sequence[Any], *, reported: bool) -> Callable[[Sequence[Any]], Any]:
        module = GraphModule(self._module, copy.deepcopy(self._module.graph))
        output = module.graph.output_node()
        single = isinstance(output.args[0], Node)
        output.args = ((output.args[0],) if single else tuple(output.args[0]),)  # type: ignore[arg-type]
        target = select_target(variant.options, args, guarded=False)
        require_device(target, args)
        self._host.configure(target, variant)
        compilation = Compilation(target, capture=False, prepare=self._host.prepare)
        lifter = Lifter(module, args, compilation, self._host, variant)
        arrange = lifter.lift()
        with torch.inference_mode(False), torch.no_grad():
            compiled = compilation.compile(module, example(module.graph.find_nodes(op="placeholder")))
        if reported:
            self._host.kept(lifter.kept_layers, target, compilation.report)
            self._publish(compilation, variant)

        def run(args: Sequence[Any]) -> Any:
            results = compiled(*arrange(args))
            return results[0] if single else tuple(results)

        return run

    def _publish(self, compilation: Compilation, variant: Variant) -> None:
        report = compilation.report
        REPORT.absorb(report)
        if self._has_attention:
            origin = "loaded from the cache" if compilation.from_cache else "compiled"
            logger.info("ascend_compile %s for %s, %s: %s", origin, report.target, variant.label, report.summary())
        for fallback in report.fallbacks:
            logger.info_once("ascend_compile falls back for %s: %s", fallback.op, fallback.reason)
        for note in report.notes:
            logger.info_once("ascend_compile: %s", note)
