"""What a launch costs the host and the card. Stock's launches and ours are priced alike, from their operands alone."""

import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_compile._torch.operators import operators_on_stack
from ascend_compile.emulator import expert_work
from ascend_compile.emulator.activity import SHAPES_ONLY_VARIABLE, SLOW_KERNELS_VARIABLE, Origin
from ascend_compile.emulator.attention_work import attention_work, is_attention
from ascend_compile.emulator.host_memory import tensors_in
from ascend_compile.emulator.prices import HOST, Work, card_microseconds
from ascend_compile.emulator.traffic import bytes_moved, bytes_of, operator_of
from ascend_compile.options import EMULATED_CHIP_VARIABLE

_CHIP = os.environ.get(EMULATED_CHIP_VARIABLE, "A2")
_IS_SHAPES_ONLY = SHAPES_ONLY_VARIABLE in os.environ
_SLOWDOWN = float(os.environ.get(SLOW_KERNELS_VARIABLE, 1))

_MATMUL = re.compile(r"(^|_)(add|badd)?b?mm($|_)|matmul|^linear$|bmmV2")
_PROLOG = re.compile("mla_prolog|mla_preprocess")
_COLLECTIVES = {"all_reduce": "all_reduce", "all_gather": "all_gather", "reduce_scatter": "all_gather"}
_SORTING = re.compile("^(arg)?sort|^argm|^topk|cumsum|top_k_top_p|kthvalue|multinomial|unique")

ranks_of: dict[str, int] = {}
"""The size of each communicator, by the name that fused operators are given."""


class Price(NamedTuple):
    microseconds: float
    law: str
    bytes_moved: int


class Cost(NamedTuple):
    price: Callable[[], Price]
    """Of the card. It is asked as the kernel starts, since attention's depends on lengths there."""
    host_microseconds: float = 0.0
    blocks_host: bool = False
    is_counted: bool = True
    origin: Origin = Origin()


def cost_of(
    name: str, operands: Mapping[str, Any], results: Any = (), *, our_cores: int = 0, blocks_host: bool = False
) -> Cost:
    """`our_cores` is the grid of a kernel of ours."""
    library, slowdown = name.partition("::")[0], _SLOWDOWN if our_cores else 1.0
    host = HOST[library if library in ("aten", "triton") else "vendor"]
    if is_attention(name, operands):
        now = attention_work(operands, our_cores)
        return Cost(lambda: _priced(now(), factor=slowdown), host, origin=_origin(operands))
    fixed = _priced(*_works(name, operands, results), factor=slowdown)
    return Cost(lambda: fixed, host, blocks_host, origin=_origin(operands))


def cost_of_collective(law: str, size: int, ranks: int) -> Cost:
    price = _priced(Work(law, size, ranks=ranks))
    return Cost(lambda: price, HOST["collective"], origin=_origin())


def cost_of_implicit_copy(copied: Tensor) -> Cost:
    """CANN launches it inside an operator's own call."""
    price = _priced(Work("vector", 2 * copied.nbytes))
    return Cost(lambda: price, is_counted=_IS_SHAPES_ONLY, origin=_origin())


def _priced(*works: Work, factor: float = 1.0) -> Price:
    """A fused operator is given no credit that a published time does not show: it takes as long as its parts."""
    times = [card_microseconds(each, _CHIP) for each in works]
    law = works[times.index(max(times))].law
    return Price(sum(times) * factor, law, sum(each.bytes_moved for each in works))


def _origin(operands: Any = ()) -> Origin:
    if not _IS_SHAPES_ONLY:
        return Origin()
    blocks = [each for each in operators_on_stack(sys._getframe()) if each.startswith("vllm::")]
    return Origin(
        blocks[-1] if blocks else "", tuple(each.untyped_storage().data_ptr() for each in tensors_in(operands))
    )


def _works(name: str, operands: Mapping[str, Any], results: Any) -> list[Work]:
    library, operator = name.partition("::")[0], operator_of(name)
    if library in ("npu", "_C_ascend") and (of_experts := expert_work.works(operator, operands, results)):
        return of_experts
    moved = bytes_moved(name, operands, results)
    if library in ("triton", "fla_npu"):
        return [Work("triton" if library == "triton" else "fused_vector", moved)]
    if _PROLOG.search(operator):
        return _works_of_a_prolog(operands, moved)
    if _MATMUL.search(operator):
        return _works_of_a_matmul(operator, operands, results, moved)
    if "convolution" in operator and "weight" in operands:
        outputs = sum(each.numel() for each in tensors_in(results))
        return [Work("matmul", moved, 2 * outputs * math.prod(operands["weight"].shape[1:]))]
    if _SORTING.search(operator):
        return [Work("sort", moved)]
    if operator == "copy_" and any(each.is_cpu for each in tensors_in(operands)):
        return [Work("transfer", moved)]
    return [Work("vector" if library == "aten" or "cast" in operator else "fused_vector", moved)]


def _works_of_a_matmul(operator: str, operands: Mapping[str, Any], results: Any, moved: int) -> list[Work]:
    # addmm and baddbmm take what they add first.
    tensors = tensors_in(operands)[int(operator.startswith(("addmm", "addbmm", "baddbmm"))) :]
    x, weight = tensors[:2]
    outputs = sum(each.numel() for each in tensors_in(results)[:1]) or tensors[-1].numel()
    ranks = ranks_of.get(operands.get("hcom", ""), 1)
    # A reduce-scatter leaves each rank only its share of the product.
    outputs *= ranks if "reduce_scatter" in operator else 1
    matmul = Work("matmul", moved, 2 * outputs * x.shape[-1] if x.dim() else 0, x.dtype == weight.dtype == torch.int8)
    sent = bytes_of(x) * ranks if "all_gather" in operator else 2 * outputs
    return [matmul, *(Work(law, sent, ranks=ranks) for part, law in _COLLECTIVES.items() if part in operator)]


def _works_of_a_prolog(operands: Mapping[str, Any], moved: int) -> list[Work]:
    """Each weight has its matmul, and norms and RoPE lie between them."""
    x = tensors_in(operands)[0]
    tokens, is_weight = math.prod(x.shape[:-1]), re.compile("weight_|w[du]").match
    weights = tensors_in([each for key, each in operands.items() if is_weight(key)])
    matmuls = [Work("matmul", each.nbytes, 2 * tokens * each.numel(), each.dtype == torch.int8) for each in weights]
    return [*matmuls, Work("fused_vector", max(moved - sum(each.nbytes for each in weights), 0))]
