"""Serve a step with one replay, and hand its tokens to vLLM."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager, make_cudagraph_stats
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend.steps.capture import CapturedStep, capture_steps, shapes_of
from ascend_compile.integrations.vllm.ascend.steps.inputs import StepInputs, StepShape
from ascend_compile.integrations.vllm.ascend.steps.program import Results
from ascend_compile.integrations.vllm.ascend.steps.uploads import Uploads
from ascend_compile.integrations.vllm.engine import Engine


class WholeSteps:
    """It keeps no reference to the runner, which owns it."""

    def __init__(self, runner: Any) -> None:
        self.uploads = Uploads(runner.device)
        self.uploads.take_over(runner)
        self._inputs = StepInputs(self.uploads, runner.max_num_reqs, runner.decode_query_len)
        self._query_length = runner.decode_query_len
        self.captured: dict[StepShape, CapturedStep] = {}

    def capture(self, runner: Any, lost: Collection[tuple[int, int]]) -> None:
        self.captured = capture_steps(runner, self._inputs, lost)

    def shape_for(self, graph: BatchExecutionDescriptor, requests: int) -> StepShape | None:
        fitting = (each for each in shapes_of(graph, self._query_length) if each.num_reqs >= requests)
        return next((each for each in fitting if each in self.captured), None)

    def replay(self, runner: Any, scheduled: Any, batch: Any, shape: StepShape) -> AsyncOutput:
        """vLLM has noted what the scheduler sent, and `batch` is its `BatchReqState`."""
        inputs, state, step, requests = self._inputs, runner.req_states, self.captured[shape], len(batch.req_ids)
        inputs.describe(batch, shape)
        self.uploads.send()
        described = SimpleNamespace(
            req_ids=batch.req_ids,
            idx_mapping=inputs.states.gpu[:requests],
            num_tokens=batch.num_tokens,
            has_structured_output_reqs=False,
        )
        if batch.has_prefill:
            input_batch.prepare_prefill_inputs(
                *(runner.input_buffers.input_ids, state.next_prefill_tokens, described.idx_mapping),
                *(inputs.query_starts.gpu, state.all_token_ids.gpu, state.prefill_len.gpu),
                state.num_computed_tokens.gpu,
            )
        if not step.prepares_itself:
            step.program.prepare()
            Engine.of(runner.vllm_config).schedules.real_requests = requests
        runner.kv_connector.pre_forward(scheduled, described)
        CudaGraphManager.run_fullgraph(runner.cudagraph_manager, shape)
        runner.kv_connector.finish_forward()

        output = ModelRunnerOutput(req_ids=batch.req_ids, sampled_token_ids=None, prompt_logprobs_dict={})
        if runner.observability_config.cudagraph_metrics:
            output.cudagraph_stats = make_cudagraph_stats(shape, batch.num_tokens)
        copied = self._copy_to_host(runner, output, batch, step.results)
        output.kv_connector_output = runner.kv_connector.post_forward(scheduled.finished_req_ids)
        if runner.speculator:
            # Only the number of drafts is read.
            width = 0 if scheduled.skip_drafts else runner.num_speculative_steps
            runner.draft_tokens_handler.set_draft_tokens(described, state.draft_tokens[:, :width])
        return copied

    def _copy_to_host(self, runner: Any, output: ModelRunnerOutput, batch: Any, results: Results) -> AsyncOutput:
        requests = len(batch.req_ids)
        tokens, counts = results.tokens[:requests], results.counts[:requests]
        logprobs = self._logprobs(runner, batch.idx_mapping_np, results.logits, tokens, counts)
        if not runner.speculator:
            counts = self._inputs.ends_its_prompt.cpu[:requests].clone()
        of_drafts = [
            each[:requests] for each in results[3:] if each is not None and batch.num_draft_tokens_np is not None
        ]
        sampled = SamplerOutput(tokens, logprobs, num_nans=None, num_sampled=counts, num_rejected=None)
        # The next replay overwrites the results, so they are copied on its stream.
        return AsyncOutput(
            *(output, sampled, counts, runner.main_stream, runner.main_stream, False, None, *of_drafts),
            take_kv_transfer_results=runner.kv_connector.transfer_results_taker(),
        )

    def _logprobs(self, runner: Any, states: np.ndarray, logits: torch.Tensor, tokens: Any, counts: Any) -> Any:
        if (wanted := runner.sampler.get_logprobs_dims(states)) is None:
            return None
        starts = self._inputs.logit_starts.np[: len(states) + 1]
        logits, owners = logits[: starts[-1]], self._inputs.logit_states.gpu[: starts[-1]]
        if runner.speculator:
            on_card = self._inputs.logit_starts.gpu[: len(starts)]
            of_verified = read(runner.rejection_sampler, "_get_logprobs_tensors")
            return of_verified(tokens, counts, logits, on_card, starts, owners, wanted)
        return sampler.compute_topk_scores(
            *(logits, wanted[0], tokens.view(-1), None),
            logprob_token_ids_state=runner.sampler.logprob_token_ids_state,
            expanded_idx_mapping=owners,
            max_per_req_token_ids=wanted[1],
            logits_mode=runner.sampler.logprobs_mode == "raw_logits",
        )


def is_filtered(runner: Any, states: np.ndarray) -> bool:
    """The plain sampler divides by a temperature itself, and verification does not."""
    sampling = runner.sampler
    return bool((sampling.needs_logits_processing if runner.speculator else sampling.may_mask_logits)[states].any())
