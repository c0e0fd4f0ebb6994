"""Where vllm-ascend's model runner calls us: as it captures, and as it chooses how to run each step."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger

from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend.adapter import AscendAdapter
from ascend_compile.integrations.vllm.ascend.steps import mixed, obstacles
from ascend_compile.integrations.vllm.ascend.steps.capture import bytes_of_logits, managers
from ascend_compile.integrations.vllm.ascend.steps.estimates import Estimates, pairs_of_prompts
from ascend_compile.integrations.vllm.ascend.steps.serving import WholeSteps, is_filtered
from ascend_compile.integrations.vllm.config import chooses_our_compiler, uses_our_compiler
from ascend_compile.integrations.vllm.hooks import Original

logger = init_logger(f"vllm.{__name__}")

_ATTRIBUTE = "ascend_compile_steps"
_FRAGMENTATION = 3


@dataclass
class _State:
    """Of one runner."""

    whole_steps: WholeSteps | None = None
    most_pairs: dict[int, float] = field(default_factory=dict)
    """By the size of each mixed step that we have added."""
    scheduled: Any = None
    batch: Any = None
    """These two are of the step that is being dispatched. A dummy step has no batch."""
    output: Any = None
    host_lacks_lengths: bool = False


class _Replayed(Exception):  # noqa: N818
    """It leaves vLLM's `execute_model` once that has noted the scheduler's changes and agreed with the other ranks."""


def _state(runner: Any) -> _State:
    state: _State = vars(runner).setdefault(_ATTRIBUTE, _State())
    return state


def _captures_steps(runner: Any) -> bool:
    config, has_graphs = runner.vllm_config, runner.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return chooses_our_compiler(config) and uses_our_compiler(config) and has_graphs and not runner.is_pooling_model


def leave_room_for_graphs(measure: Original, worker: Any) -> int:
    """vllm-ascend sizes the KV cache before it captures, and counts nothing for its graphs."""
    available, runner = int(measure(worker)), worker.model_runner
    if not _captures_steps(runner) or worker.cache_config.kv_cache_memory_bytes:
        return available
    if obstacles.of_the_model(runner) or obstacles.of_the_engine(runner):
        return available
    adapter = AscendAdapter(worker.vllm_config)
    tokens = max([adapter.replayed.most_tokens, *_mixed_sizes(runner, adapter)])
    # Graphs of many sizes share one pool, whose blocks they split.
    activations = read(worker, "peak_activation_memory") * min(_FRAGMENTATION * tokens / runner.max_num_tokens, 1)
    worker.ascend_compile_graph_bytes = kept = int(activations) + bytes_of_logits(runner, tokens)
    logger.info("ascend_compile keeps %d MiB from the KV cache for its graphs.", kept >> 20)
    return available - kept


def _mixed_sizes(runner: Any, adapter: AscendAdapter) -> list[int]:
    return mixed.sizes(runner, _estimates(runner, adapter), adapter.mixed.most_tokens) if adapter.mixed else []


def _estimates(runner: Any, adapter: AscendAdapter) -> Estimates:
    return Estimates.of(runner, adapter.target(adapter.replayed).chip)


def capture_model(capture: Original, runner: Any, **kwargs: Any) -> int:
    if not _captures_steps(runner):
        return int(capture(runner, **kwargs))
    adapter, state = AscendAdapter(runner.vllm_config), _state(runner)
    if not (reason := obstacles.of_the_model(runner)):
        # This compiles the graphs of replayed steps, and so shows which layers have our attention.
        read(runner, "_dummy_run")(runner.decode_query_len, uniform_decode=True, skip_eplb=True)
    if not (reason := reason or obstacles.of_the_layers(runner, adapter.replayed.label)):
        _add_mixed_steps(runner, adapter)
    size = capture(runner, **kwargs)
    if reason := reason or obstacles.of_the_engine(runner):
        _note(adapter, f"Inputs and sampling are launched from Python, because {reason}.")
        return int(size)
    free = torch.accelerator.get_memory_info()[0]
    state.whole_steps = state.whole_steps or WholeSteps(runner)
    with torch.inference_mode():
        state.whole_steps.capture(runner)
    torch.accelerator.empty_cache()
    return int(size + free - torch.accelerator.get_memory_info()[0])


def _add_mixed_steps(runner: Any, adapter: AscendAdapter) -> None:
    estimates = _estimates(runner, adapter)
    if not adapter.mixed:
        if advice := mixed.advice(runner, estimates):
            _note(adapter, advice)
    elif reason := obstacles.of_the_layers(runner, adapter.mixed.label):
        _note(adapter, f"Mixed steps are replayed in pieces, because {reason}.")
    elif sizes := _mixed_sizes(runner, adapter):
        for manager in managers(runner)[:2]:
            mixed.replace_pieces(manager, sizes)
        adapter.engine.replays_mixed_steps = True
        _state(runner).most_pairs = {each: estimates.most_pairs(each) for each in sizes}


def _note(adapter: AscendAdapter, text: str) -> None:
    adapter.engine.report.note(text)
    logger.info_once("ascend_compile: %s", text)


def execute_model(execute: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return execute(runner, *args, **kwargs)
    except _Replayed:
        return None
    finally:
        # A step without tokens is not dispatched.
        if steps := _state(runner).whole_steps:
            steps.uploads.send()


def note_the_batch(gather: Original, runner: Any, scheduler_output: Any, dummy_run: bool) -> Any:
    state, gathered = _state(runner), gather(runner, scheduler_output, dummy_run)
    state.scheduled, state.batch = scheduler_output, gathered[0]
    return gathered


def dispatch(choose: Original, manager: Any, *args: Any, need_eager: bool = False, **kwargs: Any) -> Any:
    if (runner := vars(manager).get("model_runner") if manager else None) is None:
        return choose(manager, *args, need_eager=need_eager, **kwargs)
    state = _state(runner)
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
        skips_drafts = agreed and agreed.skip_drafts and runner.speculator
        if batch and not skips_drafts and not obstacles.has_rare_options(runner, state.scheduled, batch):
            shape = dataclasses.replace(shape, is_filtered=is_filtered(runner, batch.idx_mapping_np))
            state.output = steps.replay(runner, state.scheduled, batch, shape)
            state.host_lacks_lengths = runner.speculator is not None
            raise _Replayed
    if steps:
        steps.uploads.send()
    return graph, agreed


def prepare_inputs(prepare: Original, runner: Any, scheduled: Any, batch: Any, graph: Any, loras: int) -> Any:
    state = _state(runner)
    if state.host_lacks_lengths:
        state.host_lacks_lengths = False
        read(runner, "_copy_num_computed_tokens_to_cpu")()
    if state.most_pairs and graph.cg_mode == CUDAGraphMode.FULL and not graph.uniform_token_count:
        # vllm-ascend would give the padding tokens to a request of their own, which only its attention needs.
        graph = dataclasses.replace(graph, cg_mode=CUDAGraphMode.PIECEWISE, num_reqs=None)
    return prepare(runner, scheduled, batch, graph, loras)


def sample_tokens(sample: Original, runner: Any, grammar_output: Any) -> Any:
    state = _state(runner)
    output, state.output = state.output, None
    return output or sample(runner, grammar_output)
