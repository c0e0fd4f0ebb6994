"""Where vllm-ascend's worker calls us as it starts: to size the KV cache, and to capture."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from vllm.config.utils import hash_config
from vllm.logger import init_logger

from ascend_compile import foreign
from ascend_compile.diagnostics.counters import count, stats
from ascend_compile.diagnostics.report import Race
from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend import verdicts
from ascend_compile.integrations.vllm.ascend.adapter import AscendAdapter
from ascend_compile.integrations.vllm.ascend.steps import gathering, mixed, obstacles
from ascend_compile.integrations.vllm.ascend.steps.capture import bytes_of_logits, managers
from ascend_compile.integrations.vllm.ascend.steps.contenders import Contenders
from ascend_compile.integrations.vllm.ascend.steps.estimates import Estimates
from ascend_compile.integrations.vllm.ascend.steps.hooks import state_of
from ascend_compile.integrations.vllm.ascend.steps.race import Racer
from ascend_compile.integrations.vllm.ascend.steps.serving import WholeSteps
from ascend_compile.integrations.vllm.config import chooses_our_compiler, uses_our_compiler
from ascend_compile.integrations.vllm.engine import STOCK_KERNELS
from ascend_compile.integrations.vllm.hooks import Original

logger = init_logger(f"vllm.{__name__}")

_FRAGMENTATION = 3


def _captures_steps(runner: Any) -> bool:
    config, has_graphs = runner.vllm_config, runner.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return chooses_our_compiler(config) and uses_our_compiler(config) and has_graphs and not runner.is_pooling_model


def leave_room_for_graphs(measure: Original, worker: Any) -> int:
    """vllm-ascend sizes the KV cache before it captures, and counts nothing for its graphs."""
    available, runner = int(measure(worker)), worker.model_runner
    if not _captures_steps(runner) or worker.cache_config.kv_cache_memory_bytes:
        return available
    if obstacles.of_the_model(runner):
        return available
    adapter = AscendAdapter(worker.vllm_config)
    tokens = max([adapter.replayed.most_tokens, *_mixed_sizes(runner, adapter)])
    # Graphs of many sizes share one pool, whose blocks they split.
    activations = read(worker, "peak_activation_memory") * min(_FRAGMENTATION * tokens / runner.max_num_tokens, 1)
    logits = 0 if obstacles.of_the_engine(runner) else bytes_of_logits(runner, tokens)
    worker.ascend_compile_graph_bytes = kept = (
        int(activations) + logits + gathering.bytes_of_rows(worker.vllm_config, tokens)
    )
    logger.info("ascend_compile keeps %d MiB from the KV cache for its graphs.", kept >> 20)
    return available - kept


def _mixed_sizes(runner: Any, adapter: AscendAdapter) -> list[int]:
    return mixed.sizes(runner, _estimates(runner, adapter), adapter.mixed.most_tokens) if adapter.mixed else []


def _estimates(runner: Any, adapter: AscendAdapter) -> Estimates:
    return Estimates.of(runner, adapter.target(adapter.replayed).chip)


def capture_model(capture: Original, runner: Any, **kwargs: Any) -> int:
    if not _captures_steps(runner):
        return int(capture(runner, **kwargs))
    adapter, state = AscendAdapter(runner.vllm_config), state_of(runner)
    estimates, free = _estimates(runner, adapter), _free_bytes()
    if not (reason := obstacles.of_the_model(runner)):
        # This compiles the graphs of replayed steps, and so shows which layers have our attention.
        read(runner, "_dummy_run")(runner.decode_query_len, uniform_decode=True, skip_eplb=True)
    reason = reason or obstacles.of_the_layers(runner, adapter.replayed.label)
    sizes = [] if reason else _sizes_in_place_of_pieces(runner, adapter, estimates)
    # After a sleep, vLLM captures again.
    state.pieces = state.pieces or [mixed.Pieces(each) for each in managers(runner)[:2]]
    for each in state.pieces:
        each.replace(sizes)
    adapter.engine.mixed_sizes, adapter.engine.launched_contenders = set(sizes), {}
    capture(runner, **kwargs)

    reason = reason or obstacles.of_the_engine(runner)
    contenders = Contenders(runner, partial(capture, runner, **kwargs), state.pieces, sizes)
    races = adapter.engine.report.races or race(
        adapter, Racer(contenders, estimates, has_whole_steps=not reason), runner
    )
    lost = _serve_the_winners(adapter, contenders, races) if races else set()
    won = adapter.engine.mixed_sizes
    state.most_pairs = {each: estimates.most_pairs(each) if each in won else torch.inf for each in sizes}
    if reason:
        _note(adapter, f"Inputs and sampling are launched from Python, because {reason}.")
    else:
        state.whole_steps = state.whole_steps or WholeSteps(runner)
        state.whole_steps.capture(runner, lost)
    return free - _free_bytes()


def _free_bytes() -> int:
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info()[0]


def _sizes_in_place_of_pieces(runner: Any, adapter: AscendAdapter, estimates: Estimates) -> list[int]:
    if not adapter.mixed:
        if advice := mixed.advice(runner, estimates):
            _note(adapter, advice)
    elif reason := obstacles.of_the_layers(runner, adapter.mixed.label):
        _note(adapter, f"Mixed steps are replayed in pieces, because {reason}.")
        return []
    return _mixed_sizes(runner, adapter)


def race(adapter: AscendAdapter, racer: Racer, runner: Any) -> list[Race]:
    """At a first start. A user who has chosen a route has chosen not to race."""
    config, engine, before = adapter.config, adapter.engine, stats()
    if not adapter.options.race or adapter.options.attention_route != "auto":
        return []
    if reason := obstacles.of_the_race(runner):
        _note(adapter, f"Our plan is served without a race against stock's, because {reason}.")
        return []
    graphs = sorted(map(repr, runner.cudagraph_manager.graphs))
    sizes = hash_config(config), graphs, repr(adapter.options), sorted(engine.dropped_routes), runner.max_model_len
    with foreign.replaced(engine, most_host_updates=0):
        found = verdicts.verdict_of_the_first_rank(
            adapter.options.cache_dir, "its plan against stock's", sizes, lambda: list(map(asdict, racer.run()))
        )
    # A server's metrics are of the steps that it serves.
    for name in ("replays", "host_updates"):
        count(name, before[name] - stats()[name])
    if isinstance(found, str):
        # Our kernels have passed their own trials, so this may be stock's fault.
        _note(adapter, f"Our plan is served without a race against stock's, because the race {found}.")
        return []
    engine.report.races = [Race(**each) for each in found]
    logger.info("ascend_compile's races:\n%s", "\n".join(map(str, engine.report.races)))
    return engine.report.races


def _serve_the_winners(adapter: AscendAdapter, contenders: Contenders, races: list[Race]) -> set[tuple[int, int]]:
    lost = contenders.serve_the_winners(races)
    # No graph is compiled while serving.
    if STOCK_KERNELS in adapter.engine.launched_contenders.values():
        with (
            contenders.running(STOCK_KERNELS),
            foreign.replaced(contenders.runner.cudagraph_manager, _graphs_captured=False),
        ):
            read(contenders.runner, "_dummy_run")(
                contenders.runner.decode_query_len, uniform_decode=True, skip_eplb=True
            )
    if count_lost := sum(each.kept != next(iter(each.milliseconds)) for each in races):
        _note(adapter, f"Stock's own calls won or tied {count_lost} of {len(races)} races, and serve those steps.")
    return lost


def _note(adapter: AscendAdapter, text: str) -> None:
    adapter.engine.report.note(text)
    logger.info_once("ascend_compile: %s", text)
