"""Get the graph of a model that vLLM does not compile: one with breakable graphs, or with no compile decorator.

Such a model was not written to be one graph. So, unlike vLLM, we let Dynamo break the graph and keep its guards: what
cannot be traced runs as Python between our graphs, and a branch on a size gets a graph for each of its sides.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from vllm.compilation import backends
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.sequence import IntermediateTensors
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import LayerName
from vllm.v1.worker.gpu.cudagraph_utils import has_compiled_submodule

from ascend_compile._torch import dynamo
from ascend_compile._torch.aot import TracingError
from ascend_compile._torch.symbolic import free_symbols, hint_of
from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.compiler import Compiler, DeferredGraph
from ascend_compile.integrations.vllm.config import uses_our_compiler
from ascend_compile.integrations.vllm.engine import fall_back
from ascend_compile.rewrite.nodes import example
from ascend_compile.rewrite.verify import FixedSizeError


def compile_unless_vllm_does(model: torch.nn.Module, config: VllmConfig) -> None:
    if not uses_our_compiler(config) or has_compiled_submodule(model):
        return
    with set_current_vllm_config(config):
        compiler = resolve_obj_by_qualname(current_platform.get_compile_backend())()
    compiler.compile_factors(config)
    compiler.initialize_cache("", prefix=read(backends, "model_tag"))
    adapter, compilation = compiler.adapter, config.compilation_config
    # A piecewise graph breaks at the platform's attention op, so every layer must keep that.
    if compilation.cudagraph_mode.has_piecewise_cudagraphs() and adapter.variant_without_metadata() is None:
        compilation.cudagraph_mode = compilation.cudagraph_mode.without_piecewise()
        adapter.engine.report.note("vLLM does not compile this model, so steps with prefills are not captured.")
    backend = _Backend(compiler)
    compiled = dynamo.compile_apart(model.forward, backend=backend)

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        for tensor, dim in _token_dimensions([*args, *kwargs.values()]):
            dynamo.prefer_dynamic(tensor, dim)
        with dynamo.tracing_whatever_it_can() as graph_breaks:
            results = compiled(*args, **kwargs)
        for reason in graph_breaks:
            fall_back(adapter.config, "a graph break", reason)
        return results

    model.forward = forward


def _token_dimensions(arguments: Sequence[Any]) -> Iterator[tuple[Tensor, int]]:
    """Tokens come first, except in the positions of multimodal RoPE. A wrong guess costs only another trace."""
    for each in arguments:
        if isinstance(each, IntermediateTensors):
            yield from _token_dimensions(list(each.tensors.values()))
        elif isinstance(each, Tensor) and each.dim():
            yield each, 0 if each.is_floating_point() else each.dim() - 1


def _fix_sizes(module: GraphModule) -> None:
    """We compile after Dynamo has made its guards, so each symbolic size that a kernel would fix is fixed now."""
    inputs = [node for node in module.graph.find_nodes(op="placeholder") if not dynamo.is_weight(node)]
    tensors = [each for each in example(inputs) if isinstance(each, Tensor) and each.dim()]
    widths = [each.shape[-1] for each in tensors if each.is_floating_point() and each.dim() > 1]
    counts = [
        size for each in tensors for size in each.shape[: -1 if each.is_floating_point() and each.dim() > 1 else None]
    ]
    # Layers of two widths may share a function, and Dynamo then lets the width vary.
    for width in widths:
        if free_symbols(counts).isdisjoint(free_symbols(width)):
            int(width)
    # After a graph break, a tensor's number of tokens is fixed until Dynamo has seen a second one.
    fixed = {each.shape[0] for each in tensors if isinstance(each.shape[0], int)}
    for count in counts:
        if isinstance(count, torch.SymInt) and hint_of(count) in fixed:
            int(count)


class _Backend:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._adapter = compiler, compiler.adapter
        self._reported: set[Hashable] = set()

    def __call__(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        place = dynamo.place_being_compiled()
        _fix_sizes(module)

        # Layers may share one of Dynamo's graphs, and ours holds the caches of the layers that it names.
        @functools.cache
        def for_layers(names: tuple[str, ...]) -> DeferredGraph:
            graph = DeferredGraph(module, self._compiler, self._adapter.variants())
            graph.is_counted = functools.partial(self._is_first, (place, names))
            return graph

        untraceable = False

        def run(*args: Any) -> Any:
            nonlocal untraceable
            graph = for_layers(tuple(each.value for each in args if isinstance(each, LayerName)))
            if untraceable:
                return module(*args)
            if not graph.is_proved_for(args):
                fall_back(
                    self._adapter.config, "a graph", "runs unfused in a step where a size exceeds the number of tokens"
                )
                return module(*args)
            try:
                return graph(*args)
            except (TracingError, FixedSizeError) as error:
                untraceable = True
                fall_back(self._adapter.config, "a graph", f"runs in eager PyTorch: {error}")
                return module(*args)

        return run

    def _is_first(self, code: Hashable) -> bool:
        """The same code is traced again for other sizes, and its fusions count once."""
        is_first = code not in self._reported
        self._reported.add(code)
        return is_first
