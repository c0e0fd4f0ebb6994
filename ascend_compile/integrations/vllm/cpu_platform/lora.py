"""LoRA. Each token's adapter is read from one buffer at each replay, so adapters mix and change freely."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

from ascend_compile import ops
from ascend_compile.integrations.vllm.cpu_platform.layer_kernels import call


def _through(x: Tensor, stacked: Tensor, adapters: Tensor) -> Tensor:
    """vLLM stacks weights as [adapter, 1, out, in]."""
    rows = x.reshape(-1, x.shape[-1]).to(stacked.dtype)
    return call(ops.adapter_linear, rows, stacked[:, 0], adapters[: rows.shape[0]])


def _add(y: Tensor, delta: Tensor, start: int = 0) -> None:
    margins = (start, y.shape[-1] - start - delta.shape[-1])
    y.add_((F.pad(delta, margins) if any(margins) else delta).view_as(y))


class Adapters(PunicaWrapperBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Padding tokens read entries that no step has written.
        self._token_lora_indices.fill_(-1), self._sampler_indices.fill_(-1), self._embeddings_indices.zero_()

    def _update_prefill_metadata(self, token_lora_tensor: Tensor) -> None:
        """Our kernel needs no runs of tokens with one adapter."""

    def add_shrink(self, y: Tensor, x: Tensor, lora_a_stacked: Sequence[Tensor], scale: float, **_: Any) -> None:
        y.copy_(scale * torch.stack([_through(x, each, self._token_lora_indices) for each in lora_a_stacked]))

    def add_expand(
        self,
        y: Tensor,
        x: Any,
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: Any,
    ) -> None:
        parts = [_through(rows, each, self._token_lora_indices) for rows, each in zip(x, lora_b_stacked, strict=True)]
        _add(y if add_inputs else y.zero_(), torch.cat(parts, dim=-1), offset_start)

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **_: Any
    ) -> None:
        self.add_expand(y, [x], [lora_b_stacked], (), add_inputs=add_inputs)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **kwargs: Any,
    ) -> None:
        shrunk = [scale * _through(x, each, self._token_lora_indices) for each in lora_a_stacked]
        self.add_expand(y, shrunk, lora_b_stacked, output_slices, add_inputs=kwargs.get("add_inputs", True))

    def add_lora_logits(
        self, y: Tensor, x: Tensor, lora_a_stacked: Tensor, lora_b_stacked: Tensor, scale: float, **_: Any
    ) -> None:
        _add(
            y,
            _through(scale * _through(x, lora_a_stacked, self._sampler_indices), lora_b_stacked, self._sampler_indices),
        )

    def apply_lora_full_linear(self, y: Tensor, x: Tensor, weight_stacked: Tensor, *rest: Tensor) -> None:
        y.copy_(self._select_full_linear_output(y, _through(x, weight_stacked, self._sampler_indices).float(), *rest))
