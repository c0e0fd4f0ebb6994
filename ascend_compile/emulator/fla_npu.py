"""Stand-ins for the gated delta network's kernels in fla_npu, which does not install without CANN.

They are written from vllm-ascend's calls and the paper's recurrence, and do not cover speculation.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_compile.emulator import graphs, shapes_only, warm_up
from ascend_compile.emulator.errors import NotEmulatedError
from ascend_compile.emulator.host_memory import each_operand, host_view, on_host, tensors_in
from ascend_compile.emulator.traffic import traffic_of

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "chunk_gated_delta_rule_fwd", "recurrent_gated_delta_rule"]


def _covers_only(holds: bool, cases: str) -> None:
    if not holds:
        raise NotEmulatedError(f"The stand-ins for fla_npu cover only {cases}.")


def _launch(name: str, compute: Callable[..., None], **operands: Any) -> None:
    name, tensors = f"fla_npu::{name}", tensors_in(operands)
    skipped = warm_up.skips(name) or shapes_only.skips(name, tensors, is_captured=graphs.is_recording())
    with on_host():
        views = each_operand(host_view, operands)

    def run() -> None:
        with on_host():
            compute(**views)

    # A request touches one slot of the states.
    touched = operands | {"states": operands["states"][: len(operands["slots"])]}
    graphs.launch(name, (lambda: None) if skipped else run, tensors, traffic_of(name, touched))


def _convolve(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    has_state: Tensor | None,
    is_activated: bool,
    null_slot: int,
) -> None:
    kept = len(weight) - 1
    for request, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start == end or (slot := int(slots[request])) < 0 or slot == null_slot:
            continue
        state = states[slot, :kept]
        if has_state is not None and not has_state[request]:
            state.zero_()
        inputs = torch.cat((state, x[start:end]))
        summed = (inputs.float().unfold(0, kept + 1, 1) * weight.float().T).sum(-1) + (0 if bias is None else bias)
        out[start:end] = (F.silu(summed) if is_activated else summed).view(out[start:end].shape)
        state.copy_(inputs[-kept:])


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None,
    activation: str | None,
    pad_slot_id: int,
    null_block_id: int,
    head_num: int = 0,
) -> Tensor:
    _covers_only(pad_slot_id < 0, "negative padding slots")
    result = x.new_empty(head_num, len(x), x.shape[1] // head_num) if head_num else x.new_empty(x.shape)
    has_state = torch.zeros_like(cache_indices) if has_initial_state is None else has_initial_state
    _launch(
        "causal_conv1d_fn",
        _convolve,
        out=result.transpose(0, 1) if head_num else result,
        x=x,
        weight=weight,
        bias=bias,
        states=conv_states,
        slots=cache_indices,
        starts=query_start_loc,
        has_state=has_state,
        is_activated=bool(activation),
        null_slot=null_block_id,
    )
    return result


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
    query_start_loc: Tensor,
    max_query_len: int,
    null_block_id: int,
    out: Tensor,
    num_accepted_tokens: Tensor | None = None,
) -> Tensor:
    _covers_only(num_accepted_tokens is None and max_query_len == 1, "steps without speculation")
    _launch(
        "causal_conv1d_update",
        _convolve,
        out=out,
        x=x,
        weight=weight,
        bias=bias,
        has_state=None,
        states=conv_state,
        slots=conv_state_indices,
        starts=query_start_loc,
        is_activated=bool(activation),
        null_slot=null_block_id,
    )
    return out


def _delta_rule(out: Tensor, state: Tensor, by_token: Sequence[Tensor], tokens: slice, scale: float) -> None:
    """For one request's tokens. The state is [heads, value channels, key channels]."""
    out, query, key, value, log_decay, beta = (each[tokens] for each in (out, *by_token))
    query, key = (each.float().repeat_interleave(value.shape[1] // key.shape[1], dim=1) for each in (query, key))
    wide = state.float()
    for token in range(len(query)):
        wide = wide * log_decay[token, :, None, None].exp()
        error = value[token] - torch.einsum("hvk,hk->hv", wide, key[token])
        wide = wide + torch.einsum("h,hv,hk->hvk", beta[token].float(), error, key[token])
        out[token] = torch.einsum("hvk,hk->hv", wide, query[token]) * scale
    state.copy_(wide)


def _unit(heads: Tensor) -> Tensor:
    return heads.float() * torch.rsqrt(heads.float().square().sum(-1, keepdim=True) + 1e-6)


def chunk_gated_delta_rule_fwd(
    *operands: Tensor, initial_state: Tensor, cu_seqlens: Sequence[int], scale: float, layout: str, **settings: Any
) -> tuple[Tensor, Tensor]:
    known = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": False, "state_v_first": True}
    _covers_only(settings.items() >= known.items(), f"prefills with {known}")
    query, key, value = (each[0].transpose(0, 1) if layout == "BNSD" else each[0] for each in operands[:3])
    result, final_state = value.new_empty(1, *value.shape), initial_state.clone()

    def compute(out: Tensor, states: Tensor, slots: range, tokens: list[Tensor]) -> None:
        by_token = _unit(tokens[0]), _unit(tokens[1]), *tokens[2:]
        for slot, (start, end) in zip(slots, itertools.pairwise(cu_seqlens), strict=True):
            _delta_rule(out, states[slot], by_token, slice(start, end), scale)

    tokens = [query, key, value, operands[3][0], operands[4][0]]
    slots = range(len(final_state))
    _launch("chunk_gated_delta_rule_fwd", compute, out=result[0], states=final_state, slots=slots, tokens=tokens)
    return result, final_state


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    A_log: Tensor | None = None,  # noqa: N803 - the package's name
    dt_bias: Tensor | None = None,
) -> Tensor:
    """The first of the lengths is the number of tokens to skip."""

    def compute(out: Tensor, states: Tensor, slots: Tensor, lengths: Tensor, tokens: list[Tensor], gate: Any) -> None:
        query, key, value, g, beta = tokens
        by_token = (
            *((_unit(query), _unit(key)) if use_qk_l2norm_in_kernel else (query, key)),
            value,
            -gate[0].float().exp() * F.softplus(g.float() + gate[1]) if use_gate_in_kernel else g.float(),
            beta.float().sigmoid() if use_beta_sigmoid_in_kernel else beta,
        )
        for start, end in itertools.pairwise(lengths.cumsum(0).tolist()):
            if start < min(end, len(slots)) and slots[start] >= 0:
                _delta_rule(out, states[int(slots[start])], by_token, slice(start, end), scale)

    result = value.new_empty(value.shape)
    _launch(
        "recurrent_gated_delta_rule",
        compute,
        out=result,
        states=state,
        slots=ssm_state_indices,
        lengths=actual_seq_lengths,
        tokens=[query, key, value, g, beta],
        gate=[A_log, dt_bias],
    )
    return result
