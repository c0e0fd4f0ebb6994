"""What a step's graph does around the model. It launches vLLM's own kernels, so a seed gives the tokens of stock."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample import sampler, states
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as drafting
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states
from vllm_ascend.worker.v2.aclgraph_utils import model_capture_wrapper
from vllm_ascend.worker.v2.attn_utils import build_attn_metadata_wrapper

from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend.steps.inputs import StepInputs, StepShape

Forward = Callable[[], None]
ROWS_FILTERED_AT_ONCE = 64
"""Filtering makes two float32 copies of the logits, which the graphs' pool keeps for good."""


class Results(NamedTuple):
    logits: Tensor
    tokens: Tensor
    counts: Tensor
    """Of each request's new tokens."""
    drafted: Tensor | None = None
    verified: Tensor | None = None


class StepProgram:
    def __init__(self, runner: Any, inputs: StepInputs, shape: StepShape) -> None:
        self._runner, self._shape, self._states = runner, shape, runner.req_states
        buffers, requests, tokens = runner.input_buffers, shape.num_reqs, shape.num_tokens
        logits = shape.logits(runner.decode_query_len)
        self._written_states, self._rows = inputs.written_states.gpu[:requests], inputs.rows.gpu[:requests]
        self._is_real, self._ends_its_prompt = inputs.is_real.gpu[:requests], inputs.ends_its_prompt.gpu[:requests]
        self._given_starts = inputs.query_starts.gpu[: requests + 1]
        self._token_numbers = torch.arange(tokens, dtype=torch.int32, device=runner.device)
        self._none_rejected = torch.zeros_like(self._is_real)
        # It has the fields of vLLM's `InputBatch` that its functions read here.
        self._batch = SimpleNamespace(
            num_reqs=requests,
            num_draft_tokens_per_req=(),
            idx_mapping=inputs.states.gpu[:requests],
            query_start_loc=buffers.query_start_loc[: requests + 1],
            seq_lens=buffers.seq_lens[:requests],
            input_ids=buffers.input_ids[:tokens],
            positions=buffers.positions[:tokens],
            is_padding=buffers.is_padding[:tokens],
            cu_num_logits=inputs.logit_starts.gpu[: requests + 1],
            logits_indices=inputs.logit_tokens.gpu[:logits],
            expanded_idx_mapping=inputs.logit_states.gpu[:logits],
            expanded_local_pos=inputs.logit_places.gpu[:logits],
        )

    def prepare(self) -> None:
        """Fill the buffers that the model reads. A prompt's tokens are there already."""
        batch, state, tables = self._batch, self._states, self._runner.block_tables
        indices, starts, computed = batch.idx_mapping, batch.query_start_loc, state.num_computed_tokens.gpu
        starts.copy_(self._given_starts)
        input_batch.prepare_pos_seq_lens(indices, starts, computed, batch.positions, batch.seq_lens)
        # Only a graph of one request's decode never has padding.
        if batch.num_reqs > 1 or not self._shape.uniform_token_count:
            batch.seq_lens.mul_(self._is_real)
            batch.input_ids.masked_fill_(torch.ge(self._token_numbers, starts[-1:], out=batch.is_padding), 0)
            batch.positions.masked_fill_(batch.is_padding, 0)
        else:
            batch.is_padding.zero_()
        input_batch.combine_sampled_and_draft_tokens(
            *(batch.input_ids, indices, state.last_sampled_tokens, starts, batch.seq_lens, state.prefill_len.gpu),
            *(state.draft_tokens, batch.cu_num_logits, len(batch.logits_indices)),
        )
        gathered = tables.gather_block_tables(indices, batch.num_reqs, num_computed_tokens=computed)
        for group in (group for groups in self._runner.attn_groups for group in groups):
            group.map_to_kernel_block_table(gathered[group.kv_cache_group_id])
        tables.compute_slot_mappings(indices, starts, batch.positions, len(batch.positions))

    def finish(self, draft_prefill: Forward | None = None, draft_decodes: Forward | None = None) -> Results:
        """After the model, whose hidden states are in vLLM's buffers."""
        runner, batch = self._runner, self._batch
        hidden = runner.cudagraph_manager.hidden_states[: self._shape.num_tokens]
        logits = runner.model_state.compute_sample_logits(hidden[batch.logits_indices])
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, -torch.inf)
        if draft_prefill is None:
            results, rejected = Results(logits, self._sampled(logits), self._ends_its_prompt), self._none_rejected
        else:
            tokens, counts, rejected = self._verified(self._filtered(logits, batch.expanded_idx_mapping))
            results = Results(logits, tokens, counts, *read(runner, "_get_num_drafted_and_verified")(batch))
        # vllm-ascend's own method also copies the lengths to the host, for its attention.
        GPUModelRunner.postprocess_sampled(
            runner, self._written_states, results.tokens, results.counts, rejected, batch.query_start_loc
        )
        if draft_prefill:
            with runner.draft_context(), build_attn_metadata_wrapper():
                self._draft(hidden, results.counts, rejected, draft_prefill, draft_decodes)
        return results

    def _filtered(self, logits: Tensor, indices: Tensor) -> Tensor:
        if not self._shape.is_filtered:
            return logits
        given = self._runner.sampler.sampling_states
        states.apply_temperature(scaled := logits.to(torch.float32, copy=True), indices, given.temperature.gpu)
        filtered: Tensor = states.apply_top_k_top_p(scaled, given.top_k.gpu[indices], given.top_p.gpu[indices])
        return filtered

    def _sampled(self, logits: Tensor) -> Tensor:
        batch, given = self._batch, self._runner.sampler.sampling_states
        rows = ROWS_FILTERED_AT_ONCE if self._shape.is_filtered else len(logits)
        by_row = logits, batch.idx_mapping, batch.positions[batch.logits_indices]
        tokens = [
            sampler.gumbel_sample(
                *(self._filtered(some, indices), indices, given.temperature.gpu, given.seeds.gpu, positions),
                apply_temperature=not self._shape.is_filtered,
                is_drafting=False,
            )
            for some, indices, positions in zip(*(each.split(rows) for each in by_row), strict=True)
        ]
        return (torch.cat(tokens) if tokens[1:] else tokens[0]).view(-1, 1)

    def _verified(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For a request without drafts this draws the number that the plain sampler would."""
        batch, runner, prompts = self._batch, self._runner, self._states.prefill_len.gpu
        of_logits = batch.expanded_idx_mapping, batch.expanded_local_pos
        drafts, positions = rejection_sampler.gather_draft_sampled(
            batch.input_ids, batch.positions, batch.logits_indices, *of_logits, prompts
        )
        # Told of no request on the host, it processes the logits no further.
        nobody = np.zeros(0, np.intp)
        _, tokens, counts = read(runner.rejection_sampler, "_verify")(
            *(logits, runner.speculator.draft_logits, drafts, positions, batch.cu_num_logits, batch.idx_mapping),
            *(nobody, *of_logits, nobody),
        )
        counts, rejected = input_batch.get_num_sampled_and_rejected(
            counts, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prompts
        )
        return tokens, counts, rejected

    def _draft(
        self, hidden: Tensor, counts: Tensor, rejected: Tensor, prefill: Forward, decodes: Forward | None
    ) -> None:
        runner, batch, state, tokens = self._runner, self._batch, self._states, self._shape.num_tokens
        speculator, given, requests = runner.speculator, runner.sampler.sampling_states, batch.num_reqs
        if layers := runner.cudagraph_manager.aux_hidden_states:
            hidden = speculator.model.combine_hidden_states(torch.cat([each[:tokens] for each in layers], dim=-1))
        else:
            hidden = get_drafter_hidden_states(runner.model, hidden)
        speculator.hidden_states[:tokens].copy_(hidden)
        read(speculator, "_copy_request_inputs")(requests, self._written_states, given.temperature.gpu, given.seeds.gpu)
        # A padding request writes to the last real one's token, so it is given that one's counts and writes the same.
        drafting.prepare_prefill_inputs(
            *(speculator.last_token_indices, speculator.current_draft_step, speculator.input_buffers, batch),
            *(counts[self._rows], rejected[self._rows], state.last_sampled_tokens, state.next_prefill_tokens),
            speculator.max_num_reqs,
        )
        speculator.on_prefill_begin(requests)
        with model_capture_wrapper(speculator, is_draft_model_prefill=True):
            prefill()
        speculator.on_prefill_end(requests)
        if decodes:
            read(speculator, "_prepare_decode_inputs")(batch, rejected, requests, False, None)
            speculator.on_multi_step_decode_begin(requests)
            with model_capture_wrapper(speculator, is_draft_model_prefill=False):
                decodes()
            speculator.on_multi_step_decode_end(requests)
        state.draft_tokens[batch.idx_mapping] = speculator.draft_tokens[self._rows]
