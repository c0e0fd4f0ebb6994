"""Trace a part of vllm-ascend's Python that its own graph hides inside a custom op."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch.aot import make_fx
from ascend_compile._torch.foreign_tracing import symbolic_fake_mode
from ascend_compile._torch.operators import TorchDispatchMode, outside_dispatch_modes
from ascend_compile._torch.symbolic import expression_of, holds_over_range, new_symbolic_size, shape_env_of
from ascend_compile._torch.tensors import FakeTensor, FakeTensorMode, tree_map_only, without_logging_fake_errors
from ascend_compile.rewrite.emit import Refused, require
from ascend_compile.rewrite.nodes import base_of, written_operands

# Tracing takes a size that happens to equal another to do so always, so it is one that no model has.
_ROWS_HINT = 37


class _FakeWeights(TorchDispatchMode):
    """Puts a plain fake in place of each real tensor. torch's tracer takes none of vLLM's classes of parameters."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self._mode, self._fakes = mode, dict[int, Tensor]()
        self.real: dict[int, Tensor] = {}
        """By the id of its fake."""

    def _fake(self, value: Tensor) -> Tensor:
        if not isinstance(value, FakeTensor) and id(value) not in self._fakes:
            with outside_dispatch_modes(), self._mode:
                fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
            self._fakes[id(value)], self.real[id(fake)] = fake, value
        return self._fakes.get(id(value), value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs or {}))
        return op(*args, **kwargs)


def trace(function: Callable[..., Tensor], operands: Sequence[Tensor], most_rows: int) -> GraphModule:
    """For any number of rows up to the most, which all operands share. The weights that it reads are attributes.

    Refuses code that reads a value or an address, as a Triton launch does, or that branches on the number of rows.
    """
    mode = symbolic_fake_mode()
    rows, weights = new_symbolic_size(mode, "rows", _ROWS_HINT), _FakeWeights(mode)

    def on_fakes(*fakes: Tensor) -> Tensor:
        with weights:
            return function(*fakes)

    with mode, torch.inference_mode(False), torch.no_grad(), without_logging_fake_errors():
        fakes = [torch.empty(rows, *each.shape[1:], dtype=each.dtype, device=each.device) for each in operands]
        try:
            module: GraphModule = make_fx(on_fakes)(*fakes)
        except Exception as error:
            # Another package's code raises errors of many classes. The caller reports this one.
            cause = " ".join(str(error).split())[:200]
            raise Refused(f"the code cannot be traced ({type(error).__name__}: {cause})") from error
    sizes, largest = shape_env_of(rows), {expression_of(rows): most_rows}
    for condition in (each.expr for each in sizes.guards):
        holds = holds_over_range(condition, sizes, largest)
        require(holds, f"the code depends on the number of tokens ({condition})")
    for node in list(module.graph.nodes):
        # vllm-ascend frees a tensor early by emptying it. A graph frees each after its last use.
        if node.target is torch.ops.aten.set_.source_Tensor and not node.users:
            module.graph.erase_node(node)
        elif node.op == "get_attr":
            require(id(getattr(module, node.target)) in weights.real, "the code passes an operator what is no weight")
        else:
            written = map(base_of, written_operands(node))
            require(all(each.op == "call_function" for each in written), "the code writes to an operand or a weight")
    module.graph.eliminate_dead_code()
    for name in {node.target for node in module.graph.find_nodes(op="get_attr", sort=False)}:
        vars(module)[name] = weights.real[id(getattr(module, name))]
    return module


@contextlib.contextmanager
def restoring(*states: dict[str, Any]) -> Iterator[None]:
    """Undo what is assigned in these, so that no object keeps a fake tensor or a setting that was for a trace."""
    saved = [dict(each) for each in states]
    try:
        yield
    finally:
        for state, before in zip(states, saved, strict=True):
            state.clear()
            state.update(before)
