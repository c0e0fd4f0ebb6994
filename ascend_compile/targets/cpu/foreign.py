"""Call an operator that we do not know from a captured graph, without sharing the graph's memory with it.

It may keep its operands, which the next replay would overwrite, or return a tensor that it has kept, which a
replay would write to. So it gets copies of what the graph owns, and the graph gets copies of its results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from ascend_compile._torch.operators import OpOverload, schema
from ascend_compile._torch.tensors import revive_storage, storage_id, tree_leaves, tree_map_only


class ForeignCall:
    """One call in a graph. Its operands lie at other addresses in a replay, but come in the same order."""

    def __init__(self, op: OpOverload, args: Any, kwargs: Any, graph_owns: Callable[[Tensor], bool]) -> None:
        self._op, self._inference_mode = op, torch.is_inference_mode_enabled()
        tensors = _tensors((args, kwargs))
        given = {**dict(zip((each.name for each in schema(op).arguments), args, strict=False)), **kwargs}
        written = _tensors([given.get(each.name) for each in schema(op).arguments if each.is_write])
        storages = list(map(storage_id, tensors))
        self._groups = list(map(storages.index, storages))
        """For each operand, the first that has its storage."""
        self._written = {storages.index(storage_id(each)) for each in written}
        # A replay's own tensors only point at the caller's memory, and would not keep it alive.
        self._callers = {
            group: StorageWeakRef(tensors[group].untyped_storage())
            for group in self._groups
            if not graph_owns(tensors[group])
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors((args, kwargs))
        with torch.inference_mode(self._inference_mode), torch.no_grad():
            storages = {group: self._storage(group, tensors[group]) for group in set(self._groups)}
            operands = (
                torch.empty(0, dtype=each.dtype, device="cpu").set_(
                    storages[group], each.storage_offset(), each.shape, each.stride()
                )
                for each, group in zip(tensors, self._groups, strict=True)
            )
            args, kwargs = tree_map_only(Tensor, lambda _: next(operands), (args, kwargs))
            result = self._op(*args, **kwargs)
            for group in self._written - self._callers.keys():
                tensors[group].untyped_storage().copy_(storages[group])
        return result

    def __str__(self) -> str:
        return str(self._op)

    def _storage(self, group: int, operand: Tensor) -> UntypedStorage:
        if group not in self._callers:
            return operand.untyped_storage().clone()
        storage = revive_storage(self._callers[group].cdata)
        assert storage is not None, "a graph is replayed only with the storages that it was captured with"
        return storage


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]
