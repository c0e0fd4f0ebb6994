"""Keep out of every fusion a call that eager PyTorch rejects, so that it still raises.

Fake tensors skip many checks of dtypes and numbers that real kernels make, and our kernels would cast the operands.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ascend_compile._torch.aot import apart_from_tracing
from ascend_compile._torch.operators import OpOverload, PrivateAten, disable_autocast, outside_dispatch_modes
from ascend_compile._torch.symbolic import hint_of
from ascend_compile._torch.tensors import is_plain
from ascend_compile.diagnostics.report import Refusal
from ascend_compile.rewrite.nodes import fake, has_tag, is_aten, packet, source_line

aten = torch.ops.aten

# Beside pointwise ops, those that fusions absorb and that run on operands of one element.
_TRIED = {
    *(aten.mm, aten.bmm, aten.addmm, PrivateAten.int8_mm, aten.index_copy),
    *(aten.native_layer_norm, PrivateAten.batch_norm_for_inference, PrivateAten.softmax, PrivateAten.log_softmax),
}


def call_as_it_is(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """No pass knows this function."""
    return op(*args, **kwargs)


def hide_invalid_calls(graph: Graph) -> list[Refusal]:
    """Of the functional graph. A card may take what the CPU rejects, so the call itself decides whether it raises."""
    errors: dict[str, str | None] = {}
    refused = []
    for node in filter(_is_tried, graph.nodes):
        args, kwargs = fake((node.args, node.kwargs))
        if (key := repr((node.target, list(map(_kind, (*args, *kwargs.values()))), list(kwargs)))) not in errors:
            errors[key] = _error_of(node, args, kwargs)
        if error := errors[key]:
            refused.append(Refusal("every rule", f"PyTorch rejects {node.target}: {error}", source_line(node)))
            node.target, node.args = call_as_it_is, (node.target, *node.args)
    return refused


def _is_tried(node: Node) -> bool:
    # The CPU has no matmul with a wider result, as a router's is, so it cannot judge one.
    if not is_aten(node) or has_tag(node, torch.Tag.nondeterministic_seeded) or node.target is aten.mm.dtype:
        return False
    is_known = has_tag(node, torch.Tag.pointwise) or packet(node) in _TRIED
    return is_known and all(is_plain(each) for each in fake(node.all_input_nodes) if isinstance(each, Tensor))


def _kind(operand: Any) -> Any:
    return (operand.dtype, operand.dim()) if isinstance(operand, Tensor) else operand


def _error_of(node: Node, args: Any, kwargs: Any) -> str | None:
    def small(operand: Any) -> Any:
        if isinstance(operand, Tensor):
            # An index must be in range, and a divisor must not be 0.
            value = int(packet(node) is not aten.index_copy)
            return torch.full([1] * operand.dim(), value, dtype=operand.dtype, device="cpu")
        if isinstance(operand, list):
            return [1] * len(operand)
        return 1 if operand is not None and hint_of(operand) is None else hint_of(operand)

    with outside_dispatch_modes(), apart_from_tracing(), disable_autocast():
        try:
            node.target(*map(small, args), **{name: small(each) for name, each in kwargs.items()})  # type: ignore[operator]
        except (RuntimeError, IndexError) as error:
            return str(error).partition("\n")[0]
    return None
