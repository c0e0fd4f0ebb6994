"""Time a model's graphs with each pass on and off.

The model runs once, on a copy, to learn which graphs it calls and with what. Only those calls are timed.
"""

import copy
import dataclasses
import os
import statistics
import time
import types
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ascend_compile._torch.dynamo import compile_apart, leaving_no_weak_references
from ascend_compile.compiler.pass_list import parse_options
from ascend_compile.compiler.pipeline import Compilation, compile_graph
from ascend_compile.compiler.request import Request
from ascend_compile.diagnostics.pass_times import PassTime, PassTimes
from ascend_compile.diagnostics.units import describe_call, name_of
from ascend_compile.options import EMULATED_CHIP_VARIABLE, Options
from ascend_compile.rewrite.snapshot import Snapshot
from ascend_compile.targets.selection import cards_among, require_device, select_target, tensors_of
from ascend_compile.tools.timing import in_turns, noise_of_ratio

_ROUNDS, _SECONDS_A_TURN, _MOST_CALLS_A_TURN, _CALLS_TO_CAPTURE = 15, 0.02, 100, 3
_LARGEST_RESTORED_BYTES = 1 << 20
_ALL_ON = ""


@dataclass
class _Graph:
    variants: dict[str, Callable[..., Any]]
    """By the pass that is off."""
    fired: Counter[str]
    written: Collection[int] | None
    target: str
    cards: Sequence[torch.device]


@dataclass
class _Call:
    graph: _Graph
    args: Sequence[Any]
    before: list[tuple[Tensor, Tensor]]
    """Each tensor that the call writes, with what it held."""

    def seconds(self, off: str) -> float:
        # A position would soon run past its cache's end. A cache itself is written at the same place each time.
        self.restore(_LARGEST_RESTORED_BYTES)
        run = self.graph.variants.get(off, self.graph.variants[_ALL_ON])
        self._synchronize()
        started = time.perf_counter()
        run(*self.args)
        self._synchronize()
        return time.perf_counter() - started

    def _synchronize(self) -> None:
        for card in self.graph.cards:
            torch.get_device_module(card).synchronize(card)

    def restore(self, most_bytes: float = float("inf")) -> None:
        for tensor, value in self.before:
            if value.nbytes <= most_bytes:
                tensor.data.copy_(value)


@dataclass
class _Recording:
    options: Options
    graphs: list[_Graph] = field(default_factory=list)
    calls: list[_Call] = field(default_factory=list)

    def backend(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        cards = cards_among(tensors_of(module))
        places = [*inputs, *cards]

        def compile_without(*passes: str) -> Compilation:
            options = dataclasses.replace(self.options, disable_passes=(*self.options.disable_passes, *passes))
            require_device(target := select_target(options, places, guarded=True), places)
            return compile_graph(Request(target), Snapshot(module).module, inputs)

        whole = compile_without()
        variants = {_ALL_ON: whole.run, **{name: compile_without(name).run for name in whole.report.fused}}
        self.graphs.append(
            graph := _Graph(variants, whole.report.fused, whole.written_inputs, whole.report.target, cards)
        )
        return partial(self._call, graph)

    def _call(self, graph: _Graph, *args: Any) -> Any:
        may_be_written = args if graph.written is None else [args[index] for index in graph.written]
        before = [(each, each.clone()) for each in may_be_written if isinstance(each, Tensor)]
        self.calls.append(_Call(graph, args, before))
        return graph.variants[_ALL_ON](*args)

    def seconds(self, off: str) -> float:
        return sum(each.seconds(off) for each in self.calls)


class _Copier:
    """Copies a model and its arguments, so that a call's counters, caches and attributes change only in the copy."""

    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}

    def of_model(self, model: Any) -> Any:
        if isinstance(model, types.MethodType):
            return types.MethodType(model.__func__, self.of_value(model.__self__))
        if not isinstance(model, types.FunctionType):
            return self.of_value(model)
        # A function holds its model in a closure, a default or a global.
        cells = tuple(types.CellType(self._of_state(each.cell_contents)) for each in model.__closure__ or ())
        named = {
            name: self._of_state(model.__globals__[name]) for name in model.__code__.co_names & model.__globals__.keys()
        }
        defaults = tuple(map(self._of_state, model.__defaults__ or ()))
        function = types.FunctionType(model.__code__, model.__globals__ | named, model.__name__, defaults, cells)
        function.__kwdefaults__ = model.__kwdefaults__
        return function

    def of_value(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            # Weights are shared, to spare their memory. One that a graph writes is put back afterwards.
            self._memo.update({id(each): each for each in value.parameters()})
        return copy.deepcopy(value.detach() if isinstance(value, Tensor) and not value.is_leaf else value, self._memo)

    def _of_state(self, value: Any) -> Any:
        holds_state = isinstance(value, torch.nn.Module | Tensor | list | dict) or hasattr(value, "layers")
        return self.of_value(value) if holds_state and not isinstance(value, types.ModuleType | type) else value


def benchmarker(model: Callable[..., Any], given: Mapping[str, Any] | None) -> Callable[..., PassTimes]:
    options = dataclasses.replace(parse_options(given), cache_dir=None)

    def benchmark(*args: Any, **kwargs: Any) -> PassTimes:
        recording, copier = _Recording(options), _Copier()
        npu = getattr(torch, "npu", None)
        cards: dict[str, Any] = {"devices": []}
        if npu and npu.is_initialized():
            cards = {"devices": [npu.current_device()], "device_type": "npu"}
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(**cards), leaving_no_weak_references():
            function = compile_apart(copier.of_model(model), backend=recording.backend, dynamic=False)
            try:
                function(*map(copier.of_value, args), **{key: copier.of_value(each) for key, each in kwargs.items()})
                rows = _measure(recording)
            finally:
                for call in reversed(recording.calls):
                    call.restore()
        target = next((each.target for each in recording.graphs), "no target")
        is_emulated = target.startswith("npu") and EMULATED_CHIP_VARIABLE in os.environ
        return PassTimes(f"{name_of(model)}: {describe_call(args, kwargs)}; {target}", rows, _ROUNDS, is_emulated)

    return benchmark


def _measure(recording: _Recording) -> dict[str, PassTime]:
    fired = sum((each.fired for each in recording.graphs), Counter[str]())
    if not fired:
        return {}
    contestants = {name: partial(recording.seconds, name) for name in (_ALL_ON, *fired)}
    slowest = max(in_turns(contestants, 1, _CALLS_TO_CAPTURE).values())[0] / 1e3
    times = in_turns(contestants, _ROUNDS, min(_MOST_CALLS_A_TURN, 1 + int(_SECONDS_A_TURN / slowest)))
    on = times[_ALL_ON]
    return {
        name: PassTime(statistics.median(on), statistics.median(times[name]), count, noise_of_ratio(times[name], on))
        for name, count in fired.items()
    }
