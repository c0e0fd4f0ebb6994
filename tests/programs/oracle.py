"""Compare a compiled program with eager at every call: the first, those replayed, and those after a cache hit."""

import contextlib
import functools
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

from tests.programs import memory, weights
from tests.programs.accuracy import inaccurate_elements, same_values
from tests.support import counting

MOST_NODES = 3000
"""A program has some dozens of operations. A pass that makes this many nodes of them takes more than linear time."""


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


def value_differences(actual, eager, evaluate):
    for name, wrong in inaccurate_elements(actual, eager, evaluate).items():
        ours, theirs = (each[name][wrong][:4].tolist() for each in (actual, eager))
        first = wrong.nonzero()[0].tolist()
        yield "values", name, f"{int(wrong.sum())} of {wrong.numel()}, from {first}, are {ours}, but in eager {theirs}"


def _outcome(function):
    """Its result, or the text of what it raises."""
    try:
        return function()
    except Exception:
        return traceback.format_exc(limit=-6)


def _compare(function, call, data, actual):
    """The aspect, subject and detail of each difference in one call."""

    def evaluate(mode):
        storages = memory.copies(data)
        arguments = memory.arguments(call, storages)
        with mode:
            return _named(function(**arguments), storages)

    eager = _outcome(lambda: evaluate(contextlib.nullcontext()))
    if isinstance(actual, str) or isinstance(eager, str):
        if not isinstance(eager, str):
            yield "exception", "the call", actual
        elif not isinstance(actual, str):
            yield "no exception", "the call", f"it gives numbers, but in eager: {eager}"
        return
    found = _layouts(actual)
    for name, layout in _layouts(eager).items():
        for aspect, wanted in layout.items():
            if found[name][aspect] != wanted:
                yield aspect, name, f"{found[name][aspect]}, but in eager {wanted}"
                if aspect in ("dtype", "shape"):
                    eager.pop(name, None)
    yield from value_differences(actual, eager, evaluate)


class _Caller:
    """Makes the calls of one run."""

    def __init__(self, compiled):
        self._compiled, self._resident, self._model, self._call = compiled, {}, None, None

    def __call__(self, call, data, change):
        if change in weights.IN_OTHER_MEMORY:
            self._resident = {}
        # A graph that writes an input is replayed only for the same address, so fresh data go in the old memory.
        storages = {}
        for name, values in data.items():
            storage = storages[name] = self._resident.setdefault((name, len(values)), torch.empty_like(values))
            (storage.data if change else storage).copy_(values)
        arguments = memory.arguments(call, storages)
        if change:
            weights.CHANGES[change](self._model, arguments["model"])
        elif call != self._call:
            self._model, self._call = arguments["model"], call
        return _named(self._compiled(**arguments | {"model": self._model}), storages)


def differences(function, runs, change=None, **settings):
    """Each way in which `torch.compile(function, **settings)` differs from eager, in the order of the calls."""
    seed = 0
    for run_index, run in enumerate(runs):
        torch.compiler.reset()
        caller, earlier = _Caller(torch.compile(function, **settings)), []
        steps = [(call, None) for call in run] + [(run[-1], change)] * bool(change and run_index == 0)
        for call_index, (call, how) in enumerate(steps):
            seed += 1
            data = memory.random_storages(call, seed)
            actual = _outcome(functools.partial(caller, call, data, how))
            for difference in _compare(function, call, data, actual):
                yield Difference(run_index, call_index, *difference)
            if isinstance(actual, str):
                continue
            for name, result, snapshot in earlier:
                if not same_values(result, snapshot).all():
                    yield Difference(run_index, call_index, "values", name, "a later call has overwritten it")
            inputs = {memory.storage_id(each) for name, each in actual.items() if name.startswith("storage")}
            earlier += [
                (f"{name} of call {call_index}", result, result.clone())
                for name, result in actual.items()
                if memory.storage_id(result) not in inputs
            ]


def _small_graphs_only():
    create_node = torch.fx.Graph.create_node

    def bounded(graph, *args, **kwargs):
        assert len(graph.nodes) < MOST_NODES, f"a graph has grown to {MOST_NODES} nodes"
        return create_node(graph, *args, **kwargs)

    return mock.patch.object(torch.fx.Graph, "create_node", bounded)


@torch.no_grad()
def check(function, runs, dynamic=None, change=None):
    """Raise if our backend differs from eager, and return how far `ascend_compile.stats()` moved.

    Returns None if torch's own `aot_eager` backend has every one of the differences too, as they are then not ours.
    """
    with tempfile.TemporaryDirectory() as cache_dir, counting() as counts, _small_graphs_only():
        # A later run is there to meet the cache, and some graphs are never stored.
        useful = (run for index, run in enumerate(runs) if index == 0 or any(Path(cache_dir).iterdir()))
        found = list(
            differences(function, useful, change, backend="ascend", dynamic=dynamic, options={"cache_dir": cache_dir})
        )
    if not found:
        return counts
    torchs = set(differences(function, runs, change, backend="aot_eager", dynamic=dynamic))
    if ours := [each for each in found if each not in torchs]:
        raise AssertionError(str(ours[0]))
    return None
