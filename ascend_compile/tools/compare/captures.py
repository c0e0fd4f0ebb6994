"""Capture only the graphs that a step replays. Capturing them all takes minutes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ascend_compile import foreign
from ascend_compile.tools.compare.steps import Step

_Batch = tuple[int, int, int | None, int, int]
"""The requests, their tokens, the tokens of each if all have as many, the LoRAs and the longest query."""


def capture_only_what_serves(steps: Sequence[Step], *, drafts_vary: bool) -> list[Any]:
    """The sizes stay the engine's own, so a step is padded as it would be.

    Gives a list that receives each graph which the engine wanted and did not have.
    """
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    missed: list[Any] = []
    of_drafts: list[_Batch] = []
    wanted_of: dict[Any, list[Any]] = {}

    def capture_fewer(capture: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
        # Our whole steps come second, at the sizes that were kept.
        if manager.graphs:
            _keep_the_fewest_requests(manager, steps)
        # A race captures some of those sizes again, and the pieces that would take a mixed step's place.
        if vars(manager).get("_graphs_captured"):
            if pieces := foreign.read(manager, "_capture_descs").get(CUDAGraphMode.PIECEWISE):
                tokens = [*(each.num_tokens for each in wanted_of[manager]), *(each.all_tokens for each in steps)]
                sizes = {min((each.num_tokens for each in pieces if each.num_tokens >= n), default=0) for n in tokens}
                pieces[:] = [each for each in pieces if each.num_tokens in sizes]
                wanted_of[manager] += pieces
            capture(manager, *args, **kwargs)
            return
        foreign.replace(manager, "_graphs_captured", True)
        batches = [*(each for step in steps for each in _batches(step, drafts_vary)), *of_drafts]
        wanted = wanted_of[manager] = [manager.dispatch(*each) for each in batches]
        if not of_drafts:
            of_drafts.extend(_padded_drafts(wanted, steps))
        for graphs in foreign.read(manager, "_capture_descs").values():
            graphs[:] = [each for each in graphs if each in wanted]
        foreign.replace(manager, "_graphs_captured", False)
        capture(manager, *args, **kwargs)

        def among_captured(dispatch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            chosen = dispatch(*args, **kwargs)
            if chosen in wanted or not chosen.cg_mode:
                return chosen
            missed.append(chosen)
            with foreign.replaced(manager, _graphs_captured=False):
                return dispatch(*args, **kwargs)

        foreign.wrap(manager, "dispatch", among_captured)

    foreign.wrap(CudaGraphManager, "capture", capture_fewer)
    return missed


def _batches(step: Step, drafts_vary: bool) -> Iterator[_Batch]:
    # A draft model's later steps have one token a request.
    yield step.requests, step.requests, 1, 0, 1
    for each in range(1 if drafts_vary else step.query_length, step.query_length + 1):
        yield step.requests, step.batch * each + step.tokens, None if step.tokens else each, 0, step.tokens or each


def _padded_drafts(graphs: Sequence[Any], steps: Sequence[Step]) -> Iterator[_Batch]:
    """Our graph of a whole step drafts for its padding requests too."""
    from ascend_compile.integrations.vllm.ascend.steps.capture import shapes_of

    for graph, step in itertools.product((each for each in graphs if each.cg_mode.name == "FULL"), steps):
        sizes = [each.num_reqs for each in shapes_of(graph, step.query_length) if each.num_reqs >= step.requests]
        yield from ((each, each, 1, 0, 1) for each in sizes[:1])


def _keep_the_fewest_requests(manager: Any, steps: Sequence[Step]) -> None:
    """Of our whole steps, those that would serve. Every request here is greedy."""
    (shapes,), kept = foreign.read(manager, "_capture_descs").values(), dict[Any, Any]()
    for step, shape in itertools.product(steps, sorted(shapes, key=lambda each: each.num_reqs)):
        if shape.num_reqs >= step.requests and not shape.is_filtered:
            kept.setdefault((step, shape.num_tokens, shape.uniform_token_count), shape)
    shapes[:] = dict.fromkeys(kept.values())
