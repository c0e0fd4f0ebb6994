"""Capture a model's graphs again with less of ours in them: to race them, and to serve the sizes that ours has lost."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch_npu
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm_ascend.compilation import acl_graph

from ascend_compile import foreign
from ascend_compile.diagnostics.report import Race
from ascend_compile.integrations.vllm.ascend.steps.capture import managers
from ascend_compile.integrations.vllm.ascend.steps.mixed import FULL, PIECEWISE, Pieces, by_mode
from ascend_compile.integrations.vllm.engine import OURS, STOCK_ATTENTION, STOCK_KERNELS, Engine

DECODE, MIXED, LAUNCHED = "a decode step", "a mixed step", "a launched step"

Graphs = dict[Any, dict[BatchExecutionDescriptor, Any]]
"""By graph manager."""


class Contenders:
    def __init__(self, runner: Any, capture: Callable[[], Any], pieces: Sequence[Pieces], mixed: list[int]) -> None:
        """`capture` is vLLM's, and `mixed` has the sizes that we have put in place of its pieces."""
        self.runner, self.pieces, self.mixed = runner, pieces, mixed
        self._capture, self._engine = capture, Engine.of(runner.vllm_config)

    def decodes(self) -> list[BatchExecutionDescriptor]:
        """vLLM's own whole graphs, which hold mixed steps too in the mode FULL."""
        graphs = foreign.read(self.runner.cudagraph_manager, "_capture_descs").get(FULL, [])
        return [each for each in reversed(graphs) if each.uniform_token_count or not self.mixed]

    def whole_graphs(self, contender: str, steps: Iterable[BatchExecutionDescriptor]) -> Graphs:
        """With those that a draft takes after them."""
        model, *drafts = managers(self.runner)
        wanted = {model: list(steps)}
        for manager, is_first in zip(drafts, (True, False), strict=False):
            chosen = (
                manager.dispatch(
                    each.num_reqs, *((each.num_tokens, each.uniform_token_count) if is_first else (each.num_reqs, 1)), 0
                )
                for each in wanted[model]
            )
            wanted[manager] = [each for each in chosen if each.cg_mode == FULL]
        return self._captured(contender, wanted)

    def capture_pieces(self, contender: str, wanted: dict[Any, Iterable[BatchExecutionDescriptor]]) -> None:
        """In place of all that there are. vLLM keeps one graph for each piece and size."""
        for piece in foreign.read(acl_graph, "_acl_graph_wrappers"):
            if piece.compilation_config is self.runner.compilation_config:
                foreign.read(piece, "concrete_aclgraph_entries").clear()
        # Pieces share the pool's memory with our graphs only if they are captured on the same stream.
        stream = self.runner.cudagraph_manager.capture_stream
        foreign.replace(torch_npu.npu.graph, "default_capture_stream", stream)
        self._captured(contender, wanted)

    def _captured(self, contender: str, wanted: dict[Any, Any]) -> Graphs:
        graphs: Graphs = {each: {} for each in managers(self.runner)}
        with self.running(contender), ExitStack() as stack:
            for manager, own in graphs.items():
                stack.enter_context(
                    foreign.replaced(manager, graphs=own, _capture_descs=by_mode(wanted.get(manager, ())))
                )
            self._capture()
        return graphs

    @contextmanager
    def running(self, contender: str, graphs: Graphs | None = None) -> Iterator[None]:
        with foreign.replaced(self._engine, contender=contender), ExitStack() as stack:
            for manager, own in (graphs or {}).items():
                stack.enter_context(foreign.replaced(manager, graphs=manager.graphs | own))
            yield

    def serve_the_winners(self, races: Sequence[Race]) -> set[tuple[int, int]]:
        """Gives the tokens and requests of each of vLLM's graphs that ours has lost."""
        kept = {(each.tokens, each.requests): each.kept for each in races if each.step == DECODE and each.kept != OURS}
        for contender in (STOCK_ATTENTION, STOCK_KERNELS):
            if steps := [each for each in self.decodes() if kept.get((each.num_tokens, each.num_reqs)) == contender]:
                for manager, graphs in self.whole_graphs(contender, steps).items():
                    manager.graphs.update(graphs)

        lost = [each.tokens for each in races if each.step == MIXED and each.kept != OURS]
        self._engine.mixed_sizes -= set(lost)
        for pieces in self.pieces:
            pieces.replace(self.mixed, lost)
            for graph in [
                each for each in pieces.manager.graphs if each.num_tokens in lost and not each.uniform_token_count
            ]:
                del pieces.manager.graphs[graph]
        if self.mixed or contender_of_pieces(races) == STOCK_KERNELS:
            wanted = {each: foreign.read(each, "_capture_descs").get(PIECEWISE, ()) for each in managers(self.runner)}
            self.capture_pieces(contender_of_pieces(races), wanted)

        launched = {each.tokens: each.kept for each in races if each.step == LAUNCHED}
        if launched and (kept or STOCK_KERNELS in launched.values()):
            self._engine.launched_contenders = launched | {self.runner.max_num_tokens: launched[max(launched)]}
        return set(kept)


def contender_of_pieces(races: Sequence[Race]) -> str:
    """Pieces have stock's attention between them. They take our other kernels if those have won in decode steps."""
    decodes = [each.milliseconds for each in races if each.step == DECODE]
    ours, stock = (sum(sum(each[name]) for each in decodes) for name in (STOCK_ATTENTION, STOCK_KERNELS))
    return STOCK_KERNELS if stock < ours else STOCK_ATTENTION
