"""The ops through which an opened block of experts talks to other ranks.

vllm-ascend chooses how at each step, by the tokens that every data-parallel rank has. So these ops call its code when
a step runs or is captured, and the ranks agree whichever graph each of them runs.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import MoECommType
from vllm_ascend.ops.fused_moe.dataclass.shared_experts import PreparedSharedExpertInput, RoutedMoEMilestones
from vllm_ascend.ops.fused_moe.moe_comm_method import get_moe_comm_method
from vllm_ascend.quantization.quant_type import QuantType

from ascend_compile.foreign import read, replaced
from ascend_compile.integrations.vllm.hooks import Original
from ascend_compile.targets.npu.runtime import side_stream

NAMES: list[str] = []
DISPATCHER = "ascend_compile_dispatcher"
"""Of a block that stays one op. It sorts and sums the tokens in those steps that gather them."""


def _op(fake: Callable[..., Any], *writes: str) -> Callable[[Callable[..., Any]], Any]:
    """In vLLM's namespace, since what it runs is as opaque to passes as vLLM's own ops are."""

    def register(function: Callable[..., Any]) -> Any:
        name = f"ascend_compile_{function.__name__}"
        direct_register_custom_op(name, function, list(writes), fake)
        NAMES.append(f"vllm::{name}")
        return getattr(torch.ops.vllm, name).default

    return register


def runner_named(layer: str) -> Any:
    return get_forward_context().no_compile_layers[layer]


@_op(lambda x: None, "x")
def all_reduce_(x: Tensor) -> None:
    """Over the tensor-parallel ranks. vLLM's own op sums a copy."""
    from vllm_ascend.ops import register_custom_ops

    read(register_custom_ops, "_tensor_model_parallel_all_reduce_inplace")(x)


def sum_a_projection(sum_a_copy: Original, parts: Tensor) -> Tensor:
    """Where the layer runs by itself. One that is traced keeps vLLM's op, which the lifter knows."""
    if torch.compiler.is_compiling() or type(parts) is not Tensor or not parts.is_contiguous() or quantises_sums():
        total: Tensor = sum_a_copy(parts)
        return total
    all_reduce_(parts)
    return parts


def quantises_sums() -> bool:
    return bool(get_ascend_config().quantized_all_reduce_config.enable)


def all_gather_method(runner: Any) -> Any:
    return get_moe_comm_method(MoECommType.ALLGATHER, runner.moe_config)


def gathers_int8(runner: Any) -> bool:
    return bool(runner.moe_config.is_sequence_parallel and runner.routed_experts.quant_type == QuantType.W8A8)


def gathered_tokens(runner: Any) -> int:
    """How many rows `gather_tokens` gives in this step."""
    context = get_forward_context()
    if not runner.moe_config.is_sequence_parallel:
        return int(context.additional_kwargs["max_tokens_across_dp"] * runner.moe_config.dp_size)
    with read(runner, "_sequence_parallel_context")() as sizes:
        assert len(sizes) == get_ep_group().world_size
        return int(sum(sizes))


def _gathered(x: Tensor, logits: Tensor, rows: int, layer: str) -> list[Tensor]:
    is_int8 = gathers_int8(runner_named(layer))
    scales = [x.new_empty(rows, dtype=torch.float32)] * is_int8
    rows_of_x = x.new_empty(rows, x.shape[1], dtype=torch.int8 if is_int8 else None)
    return [rows_of_x, logits.new_empty(rows, logits.shape[1]), *scales]


@_op(_gathered)
def gather_tokens(x: Tensor, logits: Tensor, rows: int, layer: str) -> list[Tensor]:
    """The tokens and logits of all the ranks that share these experts, and the tokens' scales if they are int8."""
    runner = runner_named(layer)
    with read(runner, "_sequence_parallel_context")():
        is_split, kind = runner.moe_config.is_sequence_parallel, runner.routed_experts.quant_type
        found = all_gather_method(runner).prepare(x, logits, is_split, kind)
    assert len(found.hidden_states) == rows
    return [each for each in (found.hidden_states, found.router_logits, found.pertoken_scale) if each is not None]


@_op(lambda results, rows, layer: results.new_empty(rows, results.shape[1]))
def scatter_tokens(results: Tensor, rows: int, layer: str) -> Tensor:
    """This rank's rows of the sum of the ranks' results."""
    runner = runner_named(layer)
    with read(runner, "_sequence_parallel_context")():
        own: Tensor = all_gather_method(runner).finalize(results, True)
    return own


@_op(lambda x, _: x.new_empty(x.shape))
def shared_experts(x: Tensor, layer: str) -> Tensor:
    """With the collectives that share their tokens or their weights among the tensor-parallel ranks."""
    shared = runner_named(layer).ascend_shared_experts
    results: Tensor = shared.forward(PreparedSharedExpertInput(x), RoutedMoEMilestones())
    return results


class _Share(NamedTuple):
    """The results of the tokens that this tensor-parallel rank has dispatched."""

    rows: Tensor
    start: int


_keeps_its_share = ContextVar("keeps_its_share", default=False)


def finalize(gather_by_copies: Original, method: Any, rows: Tensor, reduces: bool, shape: Sequence[int]) -> Any:
    """vllm-ascend gathers into a list of views, which costs a copy for each rank."""
    ranks, rank = method.tp_size, method.tp_rank
    if method.replace_allreduce or ranks == 1:
        return gather_by_copies(method, rows, reduces, shape)
    least, longer = divmod(shape[0], ranks)
    if _keeps_its_share.get():
        return _Share(rows, rank * least + min(rank, longer))
    if longer:
        return gather_by_copies(method, rows, reduces, shape)
    return method.moe_config.tp_group.all_gather(rows, 0)[: method.num_tokens]


def _routed(x: Tensor, logits: Tensor, token_ids: Tensor | None, layer: str) -> Any:
    runner, method = runner_named(layer), all_gather_method(runner_named(layer))
    dispatcher = vars(runner).get(DISPATCHER, method.token_dispatcher)
    with read(runner, "_sequence_parallel_context")(), replaced(method, token_dispatcher=dispatcher):
        found = runner.routed_experts.forward_impl(hidden_states=x, router_logits=logits, input_ids=token_ids)
    return found[0] if runner.routed_experts.return_with_event else found


@_op(lambda x, *_: x.new_empty(x.shape))
def routed_experts(x: Tensor, logits: Tensor, token_ids: Tensor | None, layer: str) -> Tensor:
    """The choice of experts, the dispatch, the experts' matmuls and the combine."""
    results: Tensor = _routed(x, logits, token_ids, layer)
    return results


@_op(lambda *_: None, "total")
def add_routed_experts_(
    total: Tensor, scale: float, x: Tensor, logits: Tensor, token_ids: Tensor | None, layer: str
) -> None:
    """Add this rank's part of `routed_experts` to its part of a sum. One all-reduce then completes both."""
    token = _keeps_its_share.set(True)
    try:
        found = _routed(x, logits, token_ids, layer)
    finally:
        _keeps_its_share.reset(token)
    rows, start = found if isinstance(found, _Share) else (found, 0)
    # A share may end in padding, or hold nothing else.
    own = total[start : start + len(rows)]
    side_stream.wait_now()
    if not len(own):
        return
    # The add rounds its factor to the tensors' dtype.
    if torch.tensor(scale, dtype=total.dtype, device="cpu").item() == scale:
        own.add_(rows[: len(own)], alpha=scale)
    else:
        own.add_(rows[: len(own)] * scale)


side_stream.WAIT_BY_THEMSELVES.add(add_routed_experts_)
