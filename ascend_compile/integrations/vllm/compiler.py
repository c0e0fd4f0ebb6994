"""Our pipeline as one of vLLM's compilers."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from vllm.compilation.compiler_interface import CompilerInterface
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.logger import init_logger

from ascend_compile.compiler.pipeline import compile_graph
from ascend_compile.compiler.request import Request
from ascend_compile.compiler.runner import forbid_if_strict
from ascend_compile.diagnostics.report import LayerPlan, Report
from ascend_compile.integrations.vllm import BACKEND
from ascend_compile.integrations.vllm.adapter import PlatformAdapter, Variant
from ascend_compile.integrations.vllm.layers import attention_names
from ascend_compile.integrations.vllm.lift import Lifter, has_attention
from ascend_compile.integrations.vllm.rehearsal import kernels_of, served_calls
from ascend_compile.rewrite.nodes import example
from ascend_compile.targets.selection import require_device

logger = init_logger(f"vllm.{__name__}")


class Compiler(CompilerInterface):
    """Each platform has a subclass, which names its adapter."""

    name = BACKEND
    adapter_class: type[PlatformAdapter]
    lifter_class = Lifter

    def __init__(self) -> None:
        self.graphs: dict[GraphModule, DeferredGraph] = {}

    def compile_factors(self, vllm_config: VllmConfig) -> dict[str, Any]:
        # vLLM calls this before `compile`, which is given no configuration. What vLLM stores is Dynamo's
        # graph alone, so none of our options belongs in its key.
        self.adapter = self.adapter_class(vllm_config)
        return {}

    def initialize_cache(self, cache_dir: str, disable_cache: bool = False, prefix: str = "") -> None:
        # The prefix is all that vLLM tells a compiler about which of its models this is.
        self.adapter = self.adapter_class(self.adapter.config, is_main_model=prefix == "backbone")

    def compile(self, graph: GraphModule, example_inputs: list[Any], *_: Any, **__: Any) -> tuple[Any, None]:
        # One symbolic graph serves every range of sizes.
        return self.graphs.setdefault(graph, DeferredGraph(graph, self)), None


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

    def __init__(self, module: GraphModule, compiler: Compiler, variants: Sequence[Variant] = ()) -> None:
        self._module, self._adapter, self._lifter_class = module, compiler.adapter, compiler.lifter_class
        self._has_attention = has_attention(module)
        self._variants = variants or self._adapter.variants()[0 if self._has_attention else -1 :]
        self.is_reported = True
        self.is_counted: Callable[[], bool] = lambda: True
        """Asked once, as it is reported. A graph that is not counted adds only its fallbacks and notes."""
        self._compiled: dict[Variant, Callable[[Sequence[Any]], Any]] = {}
        self._kernels: dict[Variant, set[str]] = {}
        self._counts: bool | None = None

    def __call__(self, *args: Any) -> Any:
        if (variant := self._variant_of_this_step()) is None:
            return self._module(*args)
        # A step with metadata compiles every variant, so that none is compiled while serving.
        variant, engine = self._adapter.in_place_of(variant), self._adapter.engine
        for each in [variant] if self._lacks_metadata() else [*self._variants, variant]:
            if each not in self._compiled or not self._kernels[each].isdisjoint(engine.dropped_routes):
                self._compiled[each] = self._compile(
                    each, args, reported=self.is_reported and each is self._variants[0]
                )
        return self._module(*args) if engine.rehearsal else self._compiled[variant](args)

    def is_proved_for(self, args: Sequence[Any]) -> bool:
        """Limits are proved on the assumption that no symbolic size exceeds the variant's most tokens."""
        variant = self._variant_of_this_step()
        return variant is None or all(each <= variant.most_tokens for each in args if isinstance(each, int))

    def _lacks_metadata(self) -> bool:
        return self._has_attention and not (is_forward_context_available() and get_forward_context().attn_metadata)

    def _variant_of_this_step(self) -> Variant | None:
        if self._lacks_metadata():
            return self._adapter.variant_without_metadata()
        return self._adapter.variant_of_this_step() if len(self._variants) > 1 else self._variants[0]

    @torch.compiler.disable
    def _compile(self, variant: Variant, args: Sequence[Any], *, reported: bool) -> Callable[[Sequence[Any]], Any]:
        module = GraphModule(self._module, copy.deepcopy(self._module.graph))
        output = module.graph.output_node()
        single = isinstance(output.args[0], Node)
        output.args = ((output.args[0],) if single else tuple(output.args[0]),)  # type: ignore[arg-type]
        require_device(target := self._adapter.target(variant), args)
        lifted = self._lifter_class(module, args, self._adapter, variant).lift()
        forbid_if_strict(variant.options, lifted.report.fallbacks)
        if reported and self._counts is None:
            self._counts = self.is_counted()
        counts = reported and bool(self._counts)
        request = Request(
            dataclasses.replace(target, largest_sizes=lifted.largest_sizes, planned_routes=lifted.planned_routes),
            caller_captures=True,
            prepare=self._adapter.prepare,
            expected_ops=lifted.expected_ops,
            counts=counts,
            lists_calls=target.device_type == "npu",
        )
        with torch.inference_mode(False), torch.no_grad():
            compilation = compile_graph(request, module, example(module.graph.find_nodes(op="placeholder")))
        report = Report(plan=lifted.report.plan)
        if reported:
            for part in (lifted.report, compilation.report, self._adapter.report_of_kept(lifted.kept_layers, target)):
                report.absorb(part)
        else:
            report.follow(lifted.report)
            report.follow(compilation.report)
        requests = min(self._adapter.config.scheduler_config.max_num_seqs, variant.most_tokens)
        calls = served_calls(compilation, request.target, requests)
        publish = partial(self._publish, report, variant, is_counted=counts, from_cache=compilation.from_cache)
        self._kernels[variant] = kernels_of(calls) - self._adapter.engine.dropped_routes.keys()
        if rehearsal := self._adapter.engine.rehearsal:
            rehearsal.untried += calls
            rehearsal.reports[self, variant] = publish
        elif not variant.is_rival:
            publish()
        compiled, arrange = compilation.run, lifted.arrange

        def run(args: Sequence[Any]) -> Any:
            results = compiled(*arrange(args))
            return results[0] if single else tuple(results)

        return run

    def _publish(self, report: Report, variant: Variant, *, is_counted: bool, from_cache: bool) -> None:
        adapter, whole = self._adapter, self._adapter.engine.report
        if is_counted:
            # A graph that loses a kernel later on is compiled again, and counts once.
            self._counts = False
        # A layer that no graph of ours holds keeps the platform's attention.
        for key in itertools.product(attention_names(adapter.config), [each.label for each in adapter.variants()]):
            whole.plan.setdefault(key, LayerPlan(*key))
        whole.absorb(report if is_counted else Report(notes=report.notes, plan=report.plan))
        whole.follow(report)
        for line in report.plan_lines():
            logger.info_once("ascend_compile's plan for %s", line)
        if self._has_attention and is_counted:
            origin = "loaded from the cache" if from_cache else "compiled"
            logger.info("ascend_compile %s for %s, %s: %s", origin, report.target, variant.label, report.summary())
        for fallback in report.fallbacks:
            logger.info_once("ascend_compile falls back for %s: %s", fallback.op, fallback.reason)
        for note in report.notes:
            logger.info_once("ascend_compile: %s", note)
