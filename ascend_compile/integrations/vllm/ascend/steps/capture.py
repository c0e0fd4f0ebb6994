"""Capture whole steps beside vLLM's graphs of the model alone, which remain for steps with rare options."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm_ascend.utils import weak_ref_tensor
from vllm_ascend.worker.v2.attn_utils import build_attn_metadata_wrapper

from ascend_compile import foreign
from ascend_compile.integrations.vllm.ascend.steps.inputs import StepInputs, StepShape
from ascend_compile.integrations.vllm.ascend.steps.program import ROWS_FILTERED_AT_ONCE, Results, StepProgram
from ascend_compile.integrations.vllm.engine import Engine

# A graph computes logits and drafts for its padding requests too, so each mixed size has graphs for fewer requests.
_REQUESTS = (16, 64, 128, 256)
# vLLM's largest decode graph has as many. The pool keeps their memory for good.
_MOST_LOGITS = 512


@dataclass(frozen=True)
class CapturedStep:
    program: StepProgram
    results: Results
    """They lie in the graphs' pool, and last until the next replay."""
    prepares_itself: bool


def shapes_of(graph: BatchExecutionDescriptor, query_length: int) -> list[StepShape]:
    """Of the steps that run the model at that size, with the fewest requests first."""
    fewer = () if graph.uniform_token_count else _REQUESTS
    requests = sorted({*(each for each in fewer if each < graph.num_reqs), graph.num_reqs})
    shapes = (StepShape(graph.cg_mode, graph.num_tokens, each, graph.uniform_token_count) for each in requests)
    return [each for each in shapes if each.logits(query_length) <= _MOST_LOGITS]


def managers(runner: Any) -> list[Any]:
    """Those of the model, of a draft's first step and of its later steps, as far as there are any."""
    names = ("prefill_cudagraph_manager", "decode_cudagraph_manager")[: runner.num_speculative_steps]
    return [runner.cudagraph_manager, *filter(None, map(vars(runner.speculator or runner).get, names))]


def bytes_of_logits(runner: Any, most_tokens: int) -> int:
    """The most that a step's graph holds at once. Under tensor parallelism they are gathered, and then transposed."""
    rows = min(min(most_tokens, runner.max_num_reqs) * runner.decode_query_len, _MOST_LOGITS)
    filtered = rows if runner.speculator else min(rows, ROWS_FILTERED_AT_ONCE)
    copies = 1 if runner.parallel_config.tensor_parallel_size == 1 else 3
    return int(runner.vocab_size * (copies * rows * runner.dtype.itemsize + 2 * filtered * torch.float32.itemsize))


@torch.inference_mode()
def capture_steps(runner: Any, inputs: StepInputs, lost: Collection[tuple[int, int]]) -> dict[StepShape, CapturedStep]:
    """For each of vLLM's graphs but those whose tokens and requests have lost their race."""
    model, engine = runner.cudagraph_manager, Engine.of(runner.vllm_config)
    captured: dict[StepShape, CapturedStep] = {}
    won = [each for each in model.graphs if (each.num_tokens, each.num_reqs) not in lost]
    plain = [each for graph in won for each in shapes_of(graph, runner.decode_query_len)]
    shapes = [replace(each, is_filtered=is_filtered) for each in plain for is_filtered in (True, False)]
    # The largest logits come first, so that the others fit in their memory.
    ordered = sorted(shapes, key=lambda each: -each.logits(runner.decode_query_len))
    parts = {shape: found for shape in ordered if (found := _parts(runner, shape))}
    warmed_up = {(manager, graph) for manager in managers(runner) for graph in manager.graphs}
    # The schedule of flash attention is made outside the graph, from the lengths that the step's inputs give.
    prepares_itself = not engine.schedules.is_in_use

    def create_step(shape: StepShape) -> Callable[[CUDAGraphMode], None]:
        with build_attn_metadata_wrapper():
            drafts = [manager.create_forward(graph) for manager, graph in parts[shape][1:]]
        forwards = [model.create_forward(shape.of_the_model), *drafts]
        program = StepProgram(runner, inputs, shape)

        def run_part(number: int, mode: CUDAGraphMode) -> None:
            if mode == CUDAGraphMode.FULL or parts[shape][number] not in warmed_up:
                warmed_up.add(parts[shape][number])
                forwards[number](mode)

        def step(mode: CUDAGraphMode) -> None:
            if prepares_itself or mode != CUDAGraphMode.FULL:
                program.prepare()
            run_part(0, mode)
            results = program.finish(*(partial(run_part, number, mode) for number in range(1, len(forwards))))
            weak = Results._make(each if each is None else weak_ref_tensor(each) for each in results)
            captured[shape] = CapturedStep(program, weak, prepares_itself)

        return step

    inputs.describe_padding()
    # The copy shares the graphs and their pool, so whatever releases vLLM's graphs releases these.
    foreign.replace(of_steps := copy.copy(model), "_capture_descs", {CUDAGraphMode.FULL: list(parts)})
    CudaGraphManager.capture(of_steps, create_step, "Capturing whole steps")
    return captured


def _parts(runner: Any, shape: StepShape) -> list[tuple[Any, BatchExecutionDescriptor]] | None:
    """The size at which each model runs, if vLLM captures it at that size. Other ranks then take the same."""
    model, *drafts = managers(runner)
    requests, graphs = shape.num_reqs, [shape.of_the_model] * 2
    steps = [(requests, shape.num_tokens, shape.uniform_token_count, 0), (requests, requests, 1, 0)]
    chosen = [manager.dispatch(*step) for manager, step in zip(drafts, steps, strict=False)]
    if any(each.cg_mode != CUDAGraphMode.FULL for each in chosen) or len(drafts) < min(runner.num_speculative_steps, 2):
        return None
    if chosen and (chosen[0].num_tokens, chosen[0].uniform_token_count) != steps[0][1:3]:
        return None
    return list(zip([model, *drafts], graphs + chosen[1:], strict=False))
