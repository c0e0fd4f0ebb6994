"""`ascend-compile compare`: one step of vllm-ascend's engine as it is, at its best, and with backend "ascend"."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import takewhile
from typing import Any

from ascend_compile.emulator import installation
from ascend_compile.errors import AscendCompileError
from ascend_compile.tools.compare.process import run
from ascend_compile.tools.compare.steps import Step
from ascend_compile.tools.compare.workload import Figures, Side, Workload

__all__ = ["Figures", "Workload", "compare", "modelled"]


def compare(workload: Workload, chip: str, *, on_card: bool) -> dict[str, Figures]:
    """Counts always come from the emulator, since a card does not tell what a replay launches."""
    if not find_spec("vllm"):
        raise AscendCompileError("compare needs vLLM. The README says how to install it.")
    try:
        (sides,) = modelled(workload, chip)
    except AscendCompileError as error:
        if not on_card:
            raise
        sides = {"baseline": {}, "best": {}, "ours": {"not_modelled": str(error)}}
    if not on_card:
        return sides
    try:
        baseline, ours = (sides[side] | run("time", side, workload, os.environ) for side in ("baseline", "ours"))
    except AscendCompileError as error:
        if "not_modelled" in sides["ours"]:
            raise
        return sides | {"ours": sides["ours"] | {"not_timed": str(error)}}
    answers = zip(baseline["tokens"], ours["tokens"], strict=True)
    ours["same_tokens"] = sum(sum(takewhile(bool, map(operator.eq, *pair))) for pair in answers)
    return sides | {"baseline": baseline, "ours": ours}


def modelled(workload: Workload, chip: str, our_flags: list[str] | None = None) -> list[dict[str, Figures]]:
    """The three sides of the workload's step, and of each further one."""
    emulated = installation.environment(chip, None, shapes_only=True)

    def count(side: Side, **changes: Any) -> list[Figures]:
        figures = run("count", side, dataclasses.replace(workload, **changes), emulated)
        return [figures, *figures.pop("more_steps", ())]

    @functools.cache
    def count_best(mode: str | None) -> list[Figures]:
        steps = [Step(**each["step"]) for each in baselines]
        # A draft's later steps have one token a request.
        sizes = {size for step in steps for size in (step.requests, step.all_tokens)}
        return count("best", graph_mode=mode, capture_sizes=sorted(sizes))

    run("check", "baseline", workload, emulated)
    with ThreadPoolExecutor() as threads:
        with_ours = threads.submit(count, "ours", engine_flags=our_flags or workload.engine_flags)
        baselines = count("baseline")
        bests = [_stock_at_its_best(each, count_best, index) for index, each in enumerate(baselines)]
    return [
        {"baseline": baseline, "best": best, "ours": ours | _what_ours_costs(baseline, ours)}
        for baseline, best, ours in zip(baselines, bests, with_ours.result(), strict=True)
    ]


def _stock_at_its_best(baseline: Figures, count_best: Callable[[str | None], list[Figures]], index: int) -> Figures:
    """The first of the graph modes that starts is tried, with all else that would help."""
    failures = list[str]()
    for mode in _modes_worth_trying(baseline):
        if not (changes := baseline["would_help"] + [f"the graph mode {mode}"] * bool(mode)):
            break
        try:
            tried = count_best(mode)[index]
        except AscendCompileError as error:
            failures.append(f"{' and '.join(changes)}: {error}")
            continue
        if _merit(tried) < _merit(baseline):
            return tried | {"changes": changes, "failed_tries": failures}
        break
    return baseline | {"changes": [], "failed_tries": failures}


def _merit(figures: Figures) -> list[float]:
    """The step's time decides. Where the host sets that, the card's does."""
    return [round(each, 2) for each in figures["modelled_ms"].values()]


def _modes_worth_trying(baseline: Figures) -> list[str | None]:
    """The last is None, for the mode that the flags give. Another can only help where the host is near the limit."""
    times, modes, given = baseline["modelled_ms"], baseline["graph_modes"], baseline["settings"]["cudagraph_mode"]
    if times["host"] < 0.8 * times["card"] and times["card"] > 0.98 * times["step"]:
        return [None]
    if not baseline["replays"]:
        return [*modes, None]
    is_in_pieces = given == "PIECEWISE" or (given == "FULL_AND_PIECEWISE" and baseline["step"]["tokens"])
    return [*modes[:-1], None] if is_in_pieces else [None]


def _what_ours_costs(baseline: Figures, ours: Figures) -> Figures:
    passes = [f"{name}, in whose place our passes run" for name in baseline["passes"]]
    settings = [
        f"{name} is {ours['settings'][name]}, and was {value}"
        for name, value in baseline["settings"].items()
        if ours["settings"][name] != value
    ]
    return {"extra_memory_bytes": ours["memory_bytes"] - baseline["memory_bytes"], "turned_off": passes + settings}
