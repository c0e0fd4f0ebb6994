"""What the host tells a step's graph about its requests. A graph has a fixed number of them, so the rest is padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from ascend_compile.integrations.vllm.ascend.steps.uploads import Uploads


@dataclass(frozen=True)
class StepShape(BatchExecutionDescriptor):
    """The key of a whole step's graph, among those of vLLM's graphs of the model alone."""

    num_reqs: int
    is_filtered: bool = False
    """Whether it holds top-k and top-p, which sort the vocabulary."""

    @property
    def of_the_model(self) -> BatchExecutionDescriptor:
        return BatchExecutionDescriptor(self.cg_mode, self.num_tokens, self.num_reqs, self.uniform_token_count)

    def logits(self, query_length: int) -> int:
        """A request has at most a decode's, and each padding request has one."""
        return min(self.num_reqs * query_length, self.num_tokens + self.num_reqs)


class StepInputs:
    """A padding request has no token. It repeats the last real one where it is read, and is -1 where it would write."""

    def __init__(self, uploads: Uploads, requests: int, query_length: int) -> None:
        self._query_length = query_length
        self.states, self.written_states, self.rows = (uploads.mirror(requests, torch.int64) for _ in range(3))
        """Each request's place in the runner's state, and in this batch."""
        self.is_real, self.ends_its_prompt = (uploads.mirror(requests, torch.int32) for _ in range(2))
        self.query_starts, self.logit_starts = (uploads.mirror(requests + 1, torch.int32) for _ in range(2))
        self.logit_tokens, self.logit_states = (uploads.mirror(requests * query_length, torch.int64) for _ in range(2))
        self.logit_places = uploads.mirror(requests * query_length, torch.int32)
        """Among the logits of the same request."""

    def describe(self, batch: Any, shape: StepShape) -> None:
        """From vLLM's `BatchReqState`. Only what differs from the last step is sent, which in a decode is seldom."""
        states, tokens, size = batch.idx_mapping_np, batch.num_scheduled_tokens, shape.num_reqs
        real, ends = np.arange(len(states)), tokens.cumsum()
        self.states.fill(states, size, states[-1])
        self.written_states.fill(states, size, -1)
        self.rows.fill(real, size, real[-1])
        self.is_real.fill(np.ones_like(real), size, 0)
        self.ends_its_prompt.fill(batch.num_computed_prefill_tokens_np + tokens >= batch.prefill_len_np, size, 0)
        self.query_starts.fill(np.append(0, ends), size + 1, ends[-1])

        logits = np.ones(size, int)
        logits[real] += 0 if batch.num_draft_tokens_np is None else batch.num_draft_tokens_np
        starts, owners, size = (
            np.append(0, logits.cumsum()),
            real.repeat(logits[real]),
            shape.logits(self._query_length),
        )
        places = np.arange(len(owners)) - starts[owners]
        self.logit_starts.fill(starts, 0, 0)
        self.logit_tokens.fill((ends - logits[real])[owners] + places, size, 0)
        self.logit_states.fill(states[owners], size, states[-1])
        self.logit_places.fill(places, size, 0)

    def describe_padding(self) -> None:
        """For a warm-up, which must change no request. A draft reads the token before the end of each query."""
        nothing, size = np.zeros(0), len(self.states.np)
        for each in (self.states, self.rows, self.is_real, self.logit_tokens, self.logit_states, self.logit_places):
            each.fill(nothing, len(each.np), 0)
        self.written_states.fill(nothing, size, -1)
        self.query_starts.fill(nothing, size + 1, 1)
        self.logit_starts.fill(np.arange(size + 1), 0, 0)
