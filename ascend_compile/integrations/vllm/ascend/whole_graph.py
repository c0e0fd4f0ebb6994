"""In a piecewise mode, vLLM cuts attention out of a model's graph, also for the steps that it captures whole.

vllm-ascend's attention would then be captured, and updated from the host at each replay. So those steps run the graph
as it was before the cuts.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend import metadata
from ascend_compile.integrations.vllm.ascend.adapter import AscendAdapter
from ascend_compile.integrations.vllm.ascend.layers import attention_layers
from ascend_compile.integrations.vllm.ascend.lift import note_attention_operands
from ascend_compile.integrations.vllm.compiler import Compiler, DeferredGraph
from ascend_compile.integrations.vllm.hooks import Original
from ascend_compile.integrations.vllm.lift import has_attention


def compile_both(compile_pieces: Original, backend: Any, graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
    note_attention_operands(graph)
    compiled = compile_pieces(backend, graph, *args, **kwargs)
    if isinstance(compiler := read(read(backend, "compiler_manager"), "compiler"), Compiler):
        compiled.optimized_call = _with_whole_graph(read(compiled, "optimized_call"), graph, compiler)
    return compiled


def _with_whole_graph(run_pieces: Callable[..., Any], graph: GraphModule, compiler: Compiler) -> Callable[..., Any]:
    adapter = compiler.adapter
    assert isinstance(adapter, AscendAdapter)
    if not has_attention(graph) or any(map(has_attention, compiler.graphs)):
        return run_pieces
    fault = next(filter(None, (layer.platform_fault() for layer in attention_layers(adapter.config))), None)
    if fault:
        adapter.engine.report.note(f"No step is replayed piecewise, because {fault}.")
    elif not adapter.replayed.most_tokens:
        return run_pieces
    whole = DeferredGraph(graph, compiler, adapter.variants() if fault else adapter.replayed_variants())
    for piece in compiler.graphs.values():
        piece.is_reported = False

    def run(*args: Any) -> Any:
        if metadata.of_this_step() is None:
            return run_pieces(*args)
        replayed = adapter.variant_of_this_step() in adapter.replayed_variants()
        return (whole if replayed or fault else run_pieces)(*args)

    return run
