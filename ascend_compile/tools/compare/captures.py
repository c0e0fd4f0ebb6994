"""Capture only the graphs that a step replays. Capturing them all takes minutes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ascend_compile import foreign
from ascend_compile.tools.compare.steps import Step


def capture_only_what_serves(steps: Sequence[Step], *, drafts_vary: bool) -> list[Any]:
    """The sizes stay the engine's own, so a step is padded as it would be.

    Gives a list that receives each graph which the engine wanted and did not have.
    """
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    missed: list[Any] = []

    def capture_fewer(capture: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
        # Our whole steps come second, at the sizes that were kept.
        if manager.graphs:
            capture(manager, *args, **kwargs)
            return
        foreign.replace(manager, "_graphs_captured", True)
        wanted = [manager.dispatch(*each) for step in steps for each in _batches(step, drafts_vary)]
        for sizes in foreign.read(manager, "_capture_descs").values():
            sizes[:] = [each for each in sizes if each in wanted]
        foreign.replace(manager, "_graphs_captured", False)
        capture(manager, *args, **kwargs)

        def among_captured(dispatch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            chosen = dispatch(*args, **kwargs)
            if chosen in wanted or not chosen.cg_mode:
                return chosen
            missed.append(chosen)
            return _uncaptured(manager, dispatch, *args, **kwargs)

        foreign.wrap(manager, "dispatch", among_captured)

    foreign.wrap(CudaGraphManager, "capture", capture_fewer)
    return missed


def _batches(step: Step, drafts_vary: bool) -> Iterator[tuple[int, int, int | None, int, int]]:
    """Each is the requests, their tokens, the tokens of each if all have as many, the LoRAs and the longest query."""
    # A draft model's later steps have one token a request.
    yield step.requests, step.requests, 1, 0, 1
    for each in range(1 if drafts_vary else step.query_length, step.query_length + 1):
        yield step.requests, step.batch * each + step.tokens, None if step.tokens else each, 0, step.tokens or each


def _uncaptured(manager: Any, dispatch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    foreign.replace(manager, "_graphs_captured", False)
    try:
        return dispatch(*args, **kwargs)
    finally:
        foreign.replace(manager, "_graphs_captured", True)
