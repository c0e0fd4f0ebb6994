"""Time each kind and size of step on this card, with our plan and with stock's own calls, on the loaded model.

vLLM's dummy steps replay the real graphs, with their host updates and drafts. They leave out the scheduler, the inputs'
preparation and the logits. Those are added by the clock's constants, since they decide whether the host is the limit.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch_npu
from vllm.logger import init_logger
from vllm_ascend.attention.attention_v1 import AscendAttentionState

from ascend_compile import foreign
from ascend_compile.diagnostics.report import Race
from ascend_compile.emulator.prices import HOST
from ascend_compile.integrations.vllm.ascend.steps.capture import managers
from ascend_compile.integrations.vllm.ascend.steps.contenders import (
    DECODE,
    LAUNCHED,
    MIXED,
    Contenders,
    contender_of_pieces,
)
from ascend_compile.integrations.vllm.ascend.steps.estimates import Estimates
from ascend_compile.integrations.vllm.engine import OURS, STOCK_ATTENTION, STOCK_KERNELS

logger = init_logger(f"vllm.{__name__}")

_SHORT_CONTEXT, _LONG_CONTEXT = 256, 16384
_MOST_KEYS = 1 << 18
"""Of all the requests of a step, which bounds the time that a large batch takes."""
_LAUNCHED_TOKENS = (256, 2048)
_REPEATS = 2
# What vLLM launches around the model in a decode step, and what a new request adds.
_AROUND_THE_MODEL = 8 * HOST["triton"] + 19 * HOST["aten"]
_OF_A_NEW_REQUEST = 5 * HOST["triton"] + 36 * HOST["aten"]
# A replay also frees the host, which is busier in serving than here. So it may take the card this much longer.
_WORTH_OF_A_REPLAY = 1.02
_npu: Any = torch_npu.npu


class _Step(NamedTuple):
    kind: str
    tokens: int
    requests: int
    context: int = 0


class Racer:
    def __init__(self, contenders: Contenders, estimates: Estimates, *, has_whole_steps: bool) -> None:
        self._contenders, self._runner, self._estimates = contenders, contenders.runner, estimates
        self._has_whole_steps = has_whole_steps
        # Nothing else is given to it, so an event there has the host's time.
        self._idle_stream = _npu.Stream()

    def run(self) -> list[Race]:
        races = list(self._decodes())
        return [*races, *self._mixed_steps(contender_of_pieces(races)), *self._launched_steps()]

    def _decodes(self) -> Iterator[Race]:
        runner, lengths = self._runner, (None, 1, self._runner.decode_query_len)
        graphs = [each for each in self._contenders.decodes() if each.uniform_token_count in lengths]
        steps = {}
        for graph in graphs:
            longest = min(_LONG_CONTEXT, runner.max_model_len, _MOST_KEYS // graph.num_reqs)
            contexts = sorted({min(_SHORT_CONTEXT, longest), longest})
            steps[graph] = [_Step(DECODE, graph.num_tokens, graph.num_reqs, each) for each in contexts]
        times: dict[Any, dict[str, list[float]]] = {each: {} for each in graphs}
        for contender in (OURS, STOCK_ATTENTION, STOCK_KERNELS):
            logger.info("ascend_compile times %d sizes of decode step with %s.", len(graphs), contender)
            captured = None if contender == OURS else self._contenders.whole_graphs(contender, graphs)
            with self._contenders.running(contender, captured):
                for graph in graphs:
                    times[graph][contender] = [self._milliseconds(each, contender) for each in steps[graph]]
        yield from (_decided(steps[each], times[each]) for each in graphs)

    def _mixed_steps(self, rival: str) -> Iterator[Race]:
        """The rival is stock's pieces, or its launches where it has no piece so large."""
        contenders, longest = self._contenders, self._runner.max_model_len
        if not (sizes := contenders.mixed):
            return
        logger.info("ascend_compile times %d sizes of mixed step, as one graph and in pieces.", len(sizes))
        wanted = {
            each.manager: [graph for size in sizes for graph in each.by_tokens.get((size, 0), ())]
            for each in contenders.pieces
        }
        contenders.capture_pieces(rival, dict(wanted))
        for size in sizes:
            step = _Step(MIXED, size, -(-size // longest))
            times = {OURS: [self._milliseconds(step, OURS)]}
            with contenders.running(rival), ExitStack() as stack:
                for pieces in contenders.pieces:
                    stack.enter_context(foreign.replaced(pieces.manager, _candidates=pieces.by_tokens))
                times[rival] = [self._milliseconds(step, rival)]
            yield _decided([step], times, _WORTH_OF_A_REPLAY)

    def _launched_steps(self) -> Iterator[Race]:
        runner = self._runner
        logger.info("ascend_compile times the steps that no graph replays.")
        for size in sorted({min(each, runner.max_num_tokens, runner.max_model_len) for each in _LAUNCHED_TOKENS}):
            step, times = _Step(LAUNCHED, size, 1), {}
            for contender in (STOCK_ATTENTION, STOCK_KERNELS):
                with self._contenders.running(contender), ExitStack() as stack:
                    for manager in managers(runner):
                        stack.enter_context(foreign.replaced(manager, _graphs_captured=False))
                    times[contender] = [self._milliseconds(step, contender)]
            yield _decided([step], times)

    def _milliseconds(self, step: _Step, contender: str) -> float:
        """In a steady stream of such steps, which the busier of the card and the host sets."""
        card, host = (min(each) for each in zip(*(self._timed(step) for _ in range(_REPEATS)), strict=True))
        if contender == OURS and self._has_whole_steps:
            host = HOST["replay"] / 1000
        else:
            host += (_AROUND_THE_MODEL + _OF_A_NEW_REQUEST * (step.kind != DECODE)) / 1000
        scheduler = HOST["step"] + step.requests * HOST["request"]
        return round(max(card + self._estimates.logits(step.requests) / 1000, host + scheduler / 1000), 4)

    def _timed(self, step: _Step) -> tuple[float, float]:
        """From the model's first launch until the card is done, and until the host is."""
        runner, streams = self._runner, (_npu.current_stream(), self._idle_stream)
        starts, ends = ([_npu.Event(enable_timing=True) for _ in streams] for _ in range(2))

        def record(events: list[Any]) -> None:
            for event, stream in zip(events, streams, strict=True):
                event.record(stream)

        is_decode = step.kind == DECODE and step.tokens == step.requests * runner.decode_query_len
        with (
            foreign.replaced(runner.step_timing, forward_start=lambda: record(starts)),
            foreign.replaced(runner.model_state, prepare_attn=_for(step, runner.model_state.prepare_attn)),
            # A dummy step divides its tokens among as many requests as it may have.
            foreign.replaced(runner, max_num_reqs=step.requests),
        ):
            dummy_step = foreign.read(runner, "_dummy_run")
            dummy_step(step.tokens, uniform_decode=is_decode, context_len=step.context, skip_eplb=True)
        record(ends)
        _npu.synchronize()
        card, host = (start.elapsed_time(end) for start, end in zip(starts, ends, strict=True))
        return card, host


def _for(step: _Step, prepare_attention: Callable[..., Any]) -> Callable[..., Any]:
    """vllm-ascend's attention reads the host's lengths, which a dummy step leaves without their context."""

    def prepare(batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch.seq_lens_np[:] = batch.seq_lens_cpu_upper_bound.numpy()
        if step.kind != DECODE:
            batch.attn_state, batch.is_prefilling_np[:] = AscendAttentionState.ChunkedPrefill, True
        return prepare_attention(batch, *args, **kwargs)

    return prepare


def _decided(steps: list[_Step], times: dict[str, list[float]], allowance: float = 1.0) -> Race:
    """The contender that is least behind at its worst context. A tie goes to the one with less of ours."""
    best = [min(each) for each in zip(*times.values(), strict=True)]
    behind = {name: max(ms / least for ms, least in zip(each, best, strict=True)) for name, each in times.items()}
    kept = min(reversed(behind), key=lambda name: behind[name] / (allowance if name == OURS else 1))
    return Race(*steps[0][:3], [each.context for each in steps], times, kept)
