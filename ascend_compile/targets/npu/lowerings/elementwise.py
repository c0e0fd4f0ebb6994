"""Lowerings to a Triton kernel that is written for the call: of a fused chain, and of ops that no operator has."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile import ops
from ascend_compile._torch.symbolic import statically_known_true
from ascend_compile.ops.chain import elementwise_results
from ascend_compile.ops.dense_attention import ABSORBING_BIAS
from ascend_compile.ops.row_program import parse
from ascend_compile.rewrite.sizes import is_one
from ascend_compile.runtime.fallbacks import listener_of_running_graph
from ascend_compile.targets.limits import FLOATS, need
from ascend_compile.targets.lowering import lowering
from ascend_compile.targets.npu import vendor
from ascend_compile.targets.npu.lowerings import triton_ops

logger = logging.getLogger(__name__)

_MOST_TENSORS = 24
# Triton's message quotes the kernel's source, and ends with the cause.
_LONGEST_CAUSE = 300
_ANY_DTYPE: dict[str, Any] = triton_ops.DECLARATION | {"dtypes": None}
_ANY_FLOAT: dict[str, Any] = triton_ops.DECLARATION | {"dtypes": FLOATS}
_not_compiled: set[tuple[str, str]] = set()
"""Each program that has no kernel, with the cause."""


def _run(inputs: list[Tensor], program: str, leading: list[int], widths: list[int]) -> list[Tensor]:
    """The start-up check tries only samples, and the vendor's compiler may yet refuse the kernel of a user's chain."""
    from triton.errors import TritonError

    from ascend_compile.targets.npu.kernels.elementwise import run_program

    fall_back, cause = listener_of_running_graph.get(), dict(_not_compiled).get(program)
    if fall_back is None or cause is None:
        results = elementwise_results(inputs, program, leading, widths)
        try:
            run_program(parse(program), inputs, results, vector_cores=triton_ops.vector_cores(inputs[0]))
            return results
        except TritonError as error:
            if fall_back is None:
                raise
            _not_compiled.add((program, cause := " ".join(str(error).split())[-_LONGEST_CAUSE:]))
            logger.warning("Triton refuses the kernel of a fused chain: %s", error)
    fall_back("a fused chain", f"runs as separate operators, since Triton refuses its kernel: {cause}")
    by_reference: list[Tensor] = ops.elementwise.reference(inputs, program, leading, widths)
    return by_reference


_operator = vendor.define("triton_elementwise", elementwise_results, _run)


def _has_dense_rows(call: ops.Call) -> bool:
    tensors = [*call["inputs"], *elementwise_results(*call.args)]
    return all(
        is_one(each.shape[-1]) or (isinstance(each.stride(-1), int) and each.stride(-1) <= 2) for each in tensors
    )


@lowering(
    ops.elementwise,
    needs=[
        need("a stride of at most 2 along each row", _has_dense_rows),
        need("no int64 input", lambda call: all(each.dtype != torch.int64 for each in call["inputs"])),
        need(
            f"at most {_MOST_TENSORS} inputs and results",
            lambda call: len(call["inputs"]) + len(call["widths"]) <= _MOST_TENSORS,
        ),
    ],
    **_ANY_DTYPE,
)
def triton_elementwise(inputs: list[Tensor], program: str, leading: list[int], widths: list[int]) -> list[Tensor]:
    results: list[Tensor] = _operator(inputs, program, leading, widths)
    return results


def _one_result(inputs: list[Tensor], steps: list[str], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The last of `steps`, which follow the loads of the inputs."""
    store = ["store", len(inputs) + len(steps) - 1, str(dtype).removeprefix("torch."), *range(len(shape))]
    program = "; ".join([*(f"load {index}" for index in range(len(inputs))), *steps, " ".join(map(str, store))])
    return triton_elementwise(inputs, program, list(shape[:-1]), [shape[-1]])[0]


def _needs_two_operators(call: ops.Call) -> bool:
    width = call["x"].shape[-1]
    is_small_gelu = call["activation"].startswith("gelu") and statically_known_true((width <= 1024) & (width % 32 == 0))
    return call["up"] is not None or not (call["activation"] == "silu" or is_small_gelu)


@lowering(
    ops.gated_activation,
    priority=1,
    needs=[need("a gate that would take two of the vendor's operators", _needs_two_operators)],
    **_ANY_FLOAT,
)
def triton_gate(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    half, slope = x.shape[-1] // 2, 1.0 if activation == "silu" else ops.QUICK_GELU_SLOPE
    gate, up = (x[..., :half], x[..., half:]) if up is None else (x, up)
    steps = (
        [f"{activation} 0"]
        if activation in ("gelu", "gelu_tanh")
        else [f"constant {slope}", "mul 0 2", "sigmoid 3", "mul 0 4"]
    )
    return _one_result([gate, up], [*steps, f"mul {1 + len(steps)} 1"], gate.shape, x.dtype)


def _has_a_bias_or_variant(call: ops.Call) -> bool:
    has_bias = call["mask"] is not None and call["mask"].is_floating_point()
    return has_bias or call["sinks"] is not None or bool(call["softcap"])


@lowering(
    ops.attention,
    priority=1,
    needs=[
        need("a float mask, sinks or a softcap", _has_a_bias_or_variant),
        need("no `is_causal`", lambda call: not call["causal"]),
    ],
    **_ANY_FLOAT,
)
def matmuls_and_softmax(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    plain_softmax: bool,
    sinks: Tensor | None,
    softcap: float,
) -> Tensor:
    """The vendor's fused operators take none of those, and torch_npu's own form is some twenty launches."""
    (batch, heads, tokens, _), (_, kv_heads, length, _) = query.shape, key.shape
    # Heads that share a KV head become its tokens, so that no key is repeated.
    by_kv_head = batch * kv_heads, heads // kv_heads * tokens
    queries, keys = query.reshape(*by_kv_head, -1), key.reshape(batch * kv_heads, length, -1).mT
    scores = torch.bmm(queries, keys) if query.dtype == torch.float32 else torch.bmm(queries, keys, torch.float32)
    given = {
        "scores": scores.view(batch, heads, tokens, length),
        "mask": mask,
        "sinks": None if sinks is None else sinks[:, None, None],
    }
    inputs = {name: each for name, each in given.items() if each is not None}
    steps = _softmax_steps(list(inputs), None if mask is None else mask.dtype, scale, softcap, plain_softmax)
    weights = _one_result(list(inputs.values()), steps, (batch, heads, tokens, length), value.dtype)
    attended = torch.bmm(weights.view(*by_kv_head, length), value.reshape(batch * kv_heads, length, -1))
    return attended.view(batch, heads, tokens, -1).transpose(1, 2).contiguous().transpose(1, 2)


def _softmax_steps(
    inputs: list[str], mask: torch.dtype | None, scale: float, softcap: float, is_plain: bool
) -> list[str]:
    """Attention's weights, as `ops.attention` defines them."""
    steps: list[str] = []

    def step(name: str, *operands: int | float) -> int:
        """An operand is an earlier step's number, or a float."""
        places = [
            step("constant", each) if isinstance(each, float) and name != "constant" else each for each in operands
        ]
        steps.append(" ".join(map(str, (name, *places))))
        return len(inputs) + len(steps) - 1

    scores = step("mul", 0, scale / (softcap or 1))
    if softcap:
        scores = step("mul", step("tanh", scores), float(softcap))
    if mask == torch.bool:
        scores = step("where", 1, scores, -math.inf)
    elif mask:
        scores = step("add", scores, 1)
        if is_plain and mask != torch.float32:
            is_absorbed = step("less", float(ABSORBING_BIAS), step("abs", 1))
            scores = step("where", is_absorbed, step(str(mask).removeprefix("torch."), scores), scores)
    sinks = inputs.index("sinks") if "sinks" in inputs else None
    largest = step("max", scores) if sinks is None else step("maximum", step("max", scores), sinks)
    weights = step("exp", step("sub", scores, largest))
    total = (
        step("sum", weights)
        if sinks is None
        else step("add", step("sum", weights), step("exp", step("sub", sinks, largest)))
    )
    weights = step("div", weights, total)
    if not is_plain:
        step("where", step("equal", largest, -math.inf), 0.0, weights)
    return steps
