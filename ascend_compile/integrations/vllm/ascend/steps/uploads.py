"""Send all that a step changes in the runner's state to the card with one copy and one kernel.

vLLM makes a copy or more for each of some thirty arrays, into buffers that take turns. A graph needs fixed addresses.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor, UvaBackedTensor

from ascend_compile import foreign

_WORD = 4
_WORDS_OF_A_PROGRAM = 1024
# Triton compiles a kernel again for a pointer that is not so aligned, and vLLM's kernel assumes it of each destination.
_ALIGNMENT = 16


class Uploads:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._writes: list[tuple[int, np.ndarray]] = []
        """Each is an address and the words to put there."""
        self._destinations: set[int] = set()

    def write(self, destination: Tensor, first: int, values: np.ndarray) -> None:
        """From element `first` of a contiguous tensor on. The writes of one `send` must not overlap."""
        if destination.itemsize < _WORD:
            async_tensor_h2d(values, out=destination.view(-1)[first : first + len(values)])
            return
        address, words = destination.data_ptr() + int(first) * destination.itemsize, values.view(np.int32)
        self._destinations.add(id(destination))
        for start in range(0, len(words), _WORDS_OF_A_PROGRAM):
            self._writes.append((address + start * _WORD, words[start : start + _WORDS_OF_A_PROGRAM]))

    def settled(self, destination: Tensor) -> Tensor:
        """It holds all that was written to it, by the time that a later launch reads it."""
        if id(destination) in self._destinations:
            self.send()
        return destination

    def send(self) -> None:
        if not self._writes:
            return
        addresses, contents = zip(*self._writes, strict=True)
        self._writes.clear()
        self._destinations.clear()
        count, offsets = len(addresses), np.array(addresses) % _ALIGNMENT
        sections = [
            (addresses - offsets).view(np.int32),
            offsets // _WORD,
            np.zeros(count),
            np.arange(count),
            np.cumsum([len(each) for each in contents]),
            np.concatenate(contents),
        ]
        padded = [np.append(each, [0] * (-len(each) % (_ALIGNMENT // _WORD))).astype(np.int32) for each in sections]
        on_card = async_tensor_h2d(np.concatenate(padded), device=self.device).split([len(each) for each in padded])
        pointers, starts, zeros, numbers, ends, words = on_card
        # vLLM's kernel for the block tables of several cache groups. Here each write is a group with one row.
        foreign.read(buffer_utils, "_apply_write_kernel")[(count, 1)](
            *(pointers.view(torch.int64), zeros, zeros, starts, words, ends, numbers),
            BLOCK_SIZE=_WORDS_OF_A_PROGRAM,
            MULTI_GROUP=True,
        )

    def mirror(self, size: int, dtype: torch.dtype) -> "Mirrored":
        made = UvaBackedTensor(size, dtype)
        self._adopt(made)
        assert isinstance(made, Mirrored)
        return made

    def take_over(self, runner: Any) -> None:
        """From now on, the state of its requests, block tables and sampler is sent by this object."""
        sampler, tables = runner.sampler, runner.block_tables
        for owner in (runner.req_states, tables, *_among(vars(sampler).values())):
            for each in _among(getattr(owner, "__dict__", {}).values()):
                self._adopt(each)
        foreign.replace(tables, "fused_writer", SimpleNamespace(apply=_apply_each))
        foreign.wrap(runner.req_states, "add_request", lambda add, **new: self._add(runner.req_states, add, **new))

    def _adopt(self, state: Any) -> None:
        if kind := {UvaBackedTensor: Mirrored, StagedWriteTensor: Staged}.get(type(state)):
            # vllm-ascend gives one of them a method that skips an idle copy, as ours does.
            vars(state).pop("copy_to_uva", None)
            vars(state).update(uploads=self, on_card=vars(state).pop("gpu"))
            state.__class__ = kind
        if kind is Mirrored:
            state.on_card, state.sent = state.cpu.to(self.device), state.np.copy()

    def _add(self, states: Any, add: Any, **request: Any) -> None:
        """vLLM would clear the request's drafts with a launch of its own."""
        with foreign.replaced(states, num_speculative_steps=0):
            add(**request)
        drafts = states.num_speculative_steps
        self.write(states.draft_tokens, states.req_id_to_index[request["req_id"]] * drafts, np.zeros(drafts, np.int64))


class _Uploaded:
    uploads: Uploads
    on_card: Tensor

    @property
    def gpu(self) -> Tensor:
        return self.uploads.settled(self.on_card)


class Mirrored(_Uploaded, UvaBackedTensor):
    """An array on the host, and its copy on the card."""

    sent: np.ndarray

    def copy_to_uva(self, n: int | None = None) -> None:
        if len(changed := np.flatnonzero(self.np != self.sent)):
            self.sent = self.np.copy()
            self.uploads.write(self.gpu, changed[0], self.sent.reshape(-1)[changed[0] : changed[-1] + 1])

    def fill(self, values: np.ndarray, size: int, padding: Any) -> None:
        self.np[: len(values)], self.np[len(values) : size] = values, padding
        self.copy_to_uva()


class Staged(_Uploaded, StagedWriteTensor):
    """A tensor on the card alone, to whose rows the host writes."""

    def apply_write(self) -> None:
        if not self._staged_write_indices:
            return
        destination = self.gpu
        contents = np.concatenate(self._staged_chunks(), dtype=self._typecode, casting="unsafe")
        spans = pairwise([0, *self._staged_write_cu_lens])
        for row, column, span in zip(self._staged_write_indices, self._staged_write_starts, spans, strict=True):
            self.uploads.write(destination, row * destination.stride(0) + int(column), contents[slice(*span)])
        self.clear_staged_writes()


def _apply_each(tables: Iterable[Staged], *_: Any) -> None:
    for each in tables:
        each.apply_write()


def _among(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list) else [value]
