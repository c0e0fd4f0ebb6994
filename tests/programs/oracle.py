"""Compare a compiled program with eager at every call: the first, those replayed, and those after a cache hit."""

import contextlib
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.programs import memory
from tests.programs.accuracy import inaccurate_elements, same_values
from tests.support import counting


@dataclass(frozen=True)
class Difference:
    """Two backends differ from eager in the same way if all but the detail is equal."""

    run: int
    call: int
    aspect: str
    subject: str
    detail: str = field(compare=False)

    def __str__(self):
        return f"Run {self.run}, call {self.call}, {self.aspect} of {self.subject}: {self.detail}"


def _named(results, storages):
    return {
        **{f"result {index}": result for index, result in enumerate(results)},
        **{f"storage {name}": storage for name, storage in storages.items()},
    }


def _layouts(tensors):
    """All that a caller can tell of each tensor without reading it."""
    owners, layouts = {}, {}
    for name, tensor in sorted(tensors.items(), key=lambda item: not item[0].startswith("storage")):
        start = tensor.storage_offset() * tensor.itemsize
        owner, owner_start = owners.setdefault(memory.storage_id(tensor), (name, start))
        layouts[name] = {"dtype": tensor.dtype, "shape": tuple(tensor.shape), "strides": None, "aliasing": None}
        if tensor.numel():
            # The stride of a dimension of size 1 addresses nothing.
            strides = [stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
            layouts[name].update(strides=strides, aliasing=f"{start - owner_start} bytes into {owner}")
    return layouts


def _compare(function, call, data, actual):
    """The aspect, subject and detail of each difference in one call."""

    def evaluate(mode):
        storages = memory.copies(data)
        arguments = memory.arguments(call, storages)
        with mode:
            return _named(function(**arguments), storages)

    eager = evaluate(contextlib.nullcontext())
    found = _layouts(actual)
    for name, layout in _layouts(eager).items():
        for aspect, wanted in layout.items():
            if found[name][aspect] != wanted:
                yield aspect, name, f"{found[name][aspect]}, but in eager {wanted}"
                if aspect in ("dtype", "shape"):
                    eager.pop(name, None)
    for name, wrong in inaccurate_elements(actual, eager, evaluate).items():
        ours, theirs = (each[name][wrong][:4].tolist() for each in (actual, eager))
        first = wrong.nonzero()[0].tolist()
        yield "values", name, f"{int(wrong.sum())} of {wrong.numel()}, from {first}, are {ours}, but in eager {theirs}"


def differences(function, runs, **settings):
    """Each way in which `torch.compile(function, **settings)` differs from eager, in the order of the calls."""
    seed = 0
    for run_index, run in enumerate(runs):
        torch.compiler.reset()
        compiled, resident, earlier = torch.compile(function, **settings), {}, []
        for call_index, call in enumerate(run):
            seed += 1
            data = memory.random_storages(call, seed)
            # A graph that writes an input is replayed only for the same address, so fresh data go in the old memory.
            storages = {
                name: resident.setdefault((name, len(values)), torch.empty_like(values)).copy_(values)
                for name, values in data.items()
            }
            try:
                results = compiled(**memory.arguments(call, storages))
            except Exception:
                yield Difference(run_index, call_index, "exception", "the call", traceback.format_exc(limit=-6))
                continue
            for difference in _compare(function, call, data, _named(results, storages)):
                yield Difference(run_index, call_index, *difference)
            for name, result, snapshot in earlier:
                if not same_values(result, snapshot).all():
                    yield Difference(run_index, call_index, "values", name, "a later call has overwritten it")
            inputs = set(map(memory.storage_id, storages.values()))
            earlier += [
                (f"result {index} of call {call_index}", result, result.clone())
                for index, result in enumerate(results)
                if memory.storage_id(result) not in inputs
            ]


@torch.no_grad()
def check(function, runs, dynamic=None):
    """Raise if our backend differs from eager, and return how far `ascend_compile.stats()` moved.

    Returns None if torch's own `aot_eager` backend has every one of the differences too, as they are then not ours.
    """
    with tempfile.TemporaryDirectory() as cache_dir, counting() as counts:
        # A later run is there to meet the cache, and some graphs are never stored.
        useful = (run for index, run in enumerate(runs) if index == 0 or any(Path(cache_dir).iterdir()))
        found = list(differences(function, useful, backend="ascend", dynamic=dynamic, options={"cache_dir": cache_dir}))
    if not found:
        return counts
    torchs = set(differences(function, runs, backend="aot_eager", dynamic=dynamic))
    if ours := [each for each in found if each not in torchs]:
        raise AssertionError(str(ours[0]))
    return None
