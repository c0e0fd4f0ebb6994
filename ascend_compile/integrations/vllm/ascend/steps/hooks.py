"""Where vllm-ascend's model runner calls us: as it chooses how to run each step."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import CUDAGraphMode

from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend.steps import obstacles
from ascend_compile.integrations.vllm.ascend.steps.estimates import pairs_of_prompts
from ascend_compile.integrations.vllm.ascend.steps.mixed import Pieces
from ascend_compile.integrations.vllm.ascend.steps.serving import WholeSteps, is_filtered
from ascend_compile.integrations.vllm.hooks import Original

_ATTRIBUTE = "ascend_compile_steps"


@dataclass
class State:
    """Of one runner."""

    whole_steps: WholeSteps | None = None
    pieces: list[Pieces] = field(default_factory=list)
    most_pairs: dict[int, float] = field(default_factory=dict)
    """By the size of each mixed step that we have added."""
    scheduled: Any = None
    batch: Any = None
    """These two are of the step that is being dispatched. A dummy step has no batch."""
    output: Any = None
    host_lacks_lengths: bool = False


class _Replayed(Exception):  # noqa: N818
    """It leaves vLLM's `execute_model` once that has noted the scheduler's changes and agreed with the other ranks."""


def state_of(runner: Any) -> State:
    state: State = vars(runner).setdefault(_ATTRIBUTE, State())
    return state


def execute_model(execute: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return execute(runner, *args, **kwargs)
    except _Replayed:
        return None
    finally:
        # A step without tokens is not dispatched.
        if steps := state_of(runner).whole_steps:
            steps.uploads.send()


def note_the_batch(gather: Original, runner: Any, scheduler_output: Any, dummy_run: bool) -> Any:
    state, gathered = state_of(runner), gather(runner, scheduler_output, dummy_run)
    state.scheduled, state.batch = scheduler_output, gathered[0]
    return gathered


def dispatch(choose: Original, manager: Any, *args: Any, need_eager: bool = False, **kwargs: Any) -> Any:
    if (runner := vars(manager).get("model_runner") if manager else None) is None:
        return choose(manager, *args, need_eager=need_eager, **kwargs)
    state = state_of(runner)
    batch, steps = state.batch, state.whole_steps
    if batch and not batch.decode_graph_eligible:
        # Behind a long context, the vendor's attention gains more than a replay would.
        most_pairs = next((each for size, each in state.most_pairs.items() if size >= batch.num_tokens), torch.inf)
        need_eager |= pairs_of_prompts(batch) > most_pairs
    graph, agreed = choose(manager, *args, need_eager=need_eager, **kwargs)
    requests = agreed.num_reqs if agreed else args[0]
    if steps and graph.cg_mode == CUDAGraphMode.FULL and (shape := steps.shape_for(graph, requests)):
        # Ranks that take vLLM's own graphs must draft for as many requests as those that take ours.
        agreed = agreed and dataclasses.replace(agreed, num_reqs=shape.num_reqs)
        # Ranks that agree to skip the drafts still run the first, for its KV cache.
        skips_drafts = agreed and agreed.skip_drafts and runner.num_speculative_steps > 1
        if batch and not skips_drafts and not obstacles.has_rare_options(runner, state.scheduled, batch):
            shape = dataclasses.replace(shape, is_filtered=is_filtered(runner, batch.idx_mapping_np))
            state.output = steps.replay(runner, state.scheduled, batch, shape)
            state.host_lacks_lengths = runner.speculator is not None
            raise _Replayed
    if steps:
        steps.uploads.send()
    return graph, agreed


def prepare_inputs(prepare: Original, runner: Any, scheduled: Any, batch: Any, graph: Any, loras: int) -> Any:
    state = state_of(runner)
    if state.host_lacks_lengths:
        state.host_lacks_lengths = False
        read(runner, "_copy_num_computed_tokens_to_cpu")()
    if state.most_pairs and graph.cg_mode == CUDAGraphMode.FULL and not graph.uniform_token_count:
        # vllm-ascend would give the padding tokens to a request of their own, which only its attention needs.
        graph = dataclasses.replace(graph, cg_mode=CUDAGraphMode.PIECEWISE, num_reqs=None)
    return prepare(runner, scheduled, batch, graph, loras)


def sample_tokens(sample: Original, runner: Any, grammar_output: Any) -> Any:
    state = state_of(runner)
    output, state.output = state.output, None
    return output or sample(runner, grammar_output)
