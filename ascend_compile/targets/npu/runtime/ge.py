"""Hand a lowered graph to torchair, which compiles it for the graph engine (GE)."""

import copy
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch.operators import PrivateAten
from ascend_compile.ops.library import BODIES
from ascend_compile.rewrite.nodes import base_of, written_operands
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.lowerings import attention, collectives

aten = torch.ops.aten

_VIEWS = (aten.view.default, PrivateAten.unsafe_view.default)
_BODIES_ON_CARD: dict[Any, Any] = {
    collectives.matmul_all_reduce: collectives.matmul_all_reduce_body,
    collectives.matmul_reduce_scatter: collectives.matmul_reduce_scatter_body,
    attention.sdpa: attention.sdpa_as_matmuls,
}


class GeGraphs:
    """Attention takes its lengths as a tensor only with static shapes, so each shape is a GE graph of its own."""

    def __init__(self, module: GraphModule, dump_dir: Path | None) -> None:
        vendor.load_torch_npu()
        torchair = importlib.import_module("torchair")
        config = torchair.CompilerConfig()
        config.experimental_config.tiling_schedule_optimize = True
        if dump_dir is not None:
            dump_dir.mkdir(parents=True, exist_ok=True)
            config.debug.graph_dump.type, config.debug.graph_dump.path = "pbtxt", str(dump_dir)
        self._backend = torchair.get_npu_backend(compiler_config=config, custom_decompositions=_CONVERTIBLE_FORMS)
        self._module = module
        self._graphs: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        signature = tuple([(each.shape, each.stride()) if isinstance(each, Tensor) else each for each in args])
        tensors = [each for each in args if isinstance(each, Tensor)]
        if signature not in self._graphs:
            self._graphs[signature] = self._backend(self._specialised(args), tensors)
        return self._graphs[signature](*tensors)

    def _specialised(self, args: Sequence[Any]) -> GraphModule:
        """A function of the tensors alone."""
        graph = copy.deepcopy(self._module.graph)
        for node, value in zip(graph.find_nodes(op="placeholder"), args, strict=True):
            if not isinstance(value, Tensor):
                node.replace_all_uses_with(value)
                graph.erase_node(node)
        written = {base_of(each) for node in graph.nodes for each in written_operands(node)}
        for node in graph.nodes:
            node.meta.clear()
            # torchair traces again with the vendor's Meta kernels, whose results may have other strides than a card's.
            if node.target in _VIEWS and base_of(node) not in written:
                node.target = aten.reshape.default
            node.target = _BODIES_ON_CARD.get(node.target) or BODIES.get(node.target, node.target)
        return GraphModule(self._module, graph)


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    rows = torch.ops.npu.npu_scatter_nd_update(x.movedim(dim, 0), index[:, None], source.movedim(dim, 0))
    return rows.movedim(0, dim)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if accumulate or len(given) != 1 or given[0][1].dim() != 1 or given[0][1].dtype.itemsize == 1:
        return NotImplemented
    ((dim, index),) = given
    shape = (*x.shape[:dim], len(index), *x.shape[dim + 1 :])
    return _index_copy(x, dim, torch.where(index < 0, index + x.shape[dim], index), values.expand(shape))


def _xor(x: Tensor, bits: int) -> Tensor:
    other = torch.full_like(x, bits)
    return (x | other) & ~(x & other)


# Our own ops reach torchair as the vendor's operators, which have converters. These have none.
_CONVERTIBLE_FORMS = {
    aten.index_copy.default: _index_copy,
    aten.index_put.default: _index_put,
    aten.bitwise_xor.Scalar: _xor,
    aten.mm.dtype: lambda x, weight, dtype: x.to(dtype) @ weight.to(dtype),
    aten.all.dim: lambda x, dim, keepdim=False: x.logical_not().any(dim, keepdim).logical_not(),
}
