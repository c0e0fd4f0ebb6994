"""Copy inputs into a captured graph's own buffers, and its results out of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascend_compile._torch.tensors import storage_id
from ascend_compile.runtime.spans import span_bytes, span_length

# A view with another dtype needs an offset that is a multiple of its element's size.
_LARGEST_ELEMENT_BYTES = 16


def _without_broadcasts(tensor: Tensor) -> Tensor:
    if 0 not in (strides := tensor.stride()):
        return tensor
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def staged_bytes(tensor: Tensor) -> int:
    """What a copy into an `InputBuffer` moves."""
    return tensor.nbytes if tensor.is_contiguous() else _without_broadcasts(tensor).nbytes


class InputBuffer:
    """Stands for an input in a graph. Only the input's elements are copied, never the gaps between them."""

    def __init__(self, like: Tensor, *, same_strides: bool) -> None:
        """Without `same_strides` the gaps are closed, and only the order of the strides is kept."""
        distinct = _without_broadcasts(like)
        self._broadcasts, self.span_bytes = distinct is not like, span_bytes(like)
        with torch.inference_mode(False), torch.no_grad():
            if same_strides or span_length(like) <= distinct.numel():
                offset = int(like.storage_offset()) % (_LARGEST_ELEMENT_BYTES // like.element_size())
                memory = like.new_empty(offset + span_length(like))
                self._elements = memory.as_strided(distinct.shape, like.stride(), offset)
            else:
                self._elements = torch.empty_like(distinct)
            self.tensor = self._elements.expand(like.shape) if self._broadcasts else self._elements

    def load(self, source: Tensor) -> None:
        self._elements.copy_(_without_broadcasts(source) if self._broadcasts else source)

    def store(self, destination: Tensor) -> None:
        _without_broadcasts(destination).copy_(self._elements)


@dataclass(frozen=True)
class InputView:
    """An output that shares an input's memory."""

    index: int
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    offset_bytes: int

    def of(self, args: Sequence[Any]) -> Tensor:
        base: Tensor = args[self.index]
        offset = (_offset_bytes(base) + self.offset_bytes) // self.dtype.itemsize
        if base.dtype == self.dtype:
            return base.as_strided(self.shape, self.strides, offset)
        return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), offset, self.shape, self.strides)


@dataclass(frozen=True)
class InputNumber:
    index: int

    def of(self, args: Sequence[Any]) -> Any:
        return args[self.index]


def as_input_view(result: Any, owners: dict[int, int], args: Sequence[Any]) -> InputView | None:
    if not isinstance(result, Tensor) or result.layout != torch.strided or storage_id(result) not in owners:
        return None
    index = owners[storage_id(result)]
    offset_bytes = _offset_bytes(result) - _offset_bytes(args[index])
    return InputView(index, result.shape, result.stride(), result.dtype, offset_bytes)


def _offset_bytes(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def are_plain(outputs: Sequence[Any]) -> bool:
    whole = [each for each in outputs if isinstance(each, Tensor) and each.is_contiguous()]
    return len({storage_id(each) for each in whole if each.nbytes == each.untyped_storage().nbytes()}) == len(outputs)


def own_copy(output: Any, args: Sequence[Any], copies: dict[int, torch.UntypedStorage]) -> Any:
    """A result that no later replay overwrites. Outputs that share memory still do."""
    if isinstance(output, InputView | InputNumber):
        return output.of(args)
    if not isinstance(output, Tensor):
        return output
    if (owner := storage_id(output)) not in copies:
        copies[owner] = output.untyped_storage().clone()
    return output.new_empty(0).set_(copies[owner], output.storage_offset(), output.shape, output.stride())
