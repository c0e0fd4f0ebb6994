"""Estimate by the clock's constants whether the host or the card limits a step with a prompt. It is rough."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ascend_compile import ops
from ascend_compile.emulator.prices import HOST, Work, card_microseconds
from ascend_compile.integrations.vllm.ascend.layers import attention_layers
from ascend_compile.targets.npu.kernels import tiling

# What a layer launches when it is not replayed, beside its collectives.
_LAUNCHES_OF_A_LAYER, _MORE_WITH_EXPERTS = 10, 8
_ROWS_OF_A_TILE = {"attention": tiling.MAX_ROWS, "mla": tiling.LATENT_ROWS}
"""Our kernel loads each key once for so many pairs of a token and a head."""
_NEGLIGIBLE = 0.05


@dataclass(frozen=True)
class Estimates:
    """All times are microseconds of one rank, for the whole model."""

    chip: str
    host: float
    """To launch a step that is not replayed."""
    weights: list[tuple[int, float, bool]]
    """The bytes of each, the multiply-adds that a token makes with it, and whether they are of int8."""
    reductions: int
    ranks: int
    bytes_of_a_token: int
    bytes_of_the_head: int
    attention_widths: dict[str, int]
    """The multiply-adds of one query with one key, under each law."""

    @classmethod
    def of(cls, runner: Any, chip: str) -> "Estimates":
        model, parallel, layers = runner.model_config, runner.parallel_config, attention_layers(runner.vllm_config)
        # Under data parallelism, a rank's experts serve the tokens of all replicas.
        chosen = vars(model.hf_text_config).get("num_experts_per_tok", 1) * parallel.data_parallel_size
        shares = {2: 1.0, 3: chosen / max(model.get_num_experts(), 1)}
        modules = (each for each in runner.model.modules() if not isinstance(each, VocabParallelEmbedding))
        weights = [
            (each.nbytes, each.numel() * shares[each.dim()], each.dtype == torch.int8)
            for module in modules
            for each in module.parameters(recurse=False)
            if each.dim() in shares and min(each.shape) > 1
        ]
        ranks, widths = parallel.tensor_parallel_size, {"attention": 0, "mla": 0}
        for layer in layers:
            widths["attention" if layer.op is ops.paged_attention else "mla"] += (
                2 * layer.module.num_heads * layer.module.head_size
            )
        reductions, launches = 2 * len(layers) * (ranks > 1), _LAUNCHES_OF_A_LAYER + _MORE_WITH_EXPERTS * model.is_moe
        host = len(layers) * launches * HOST["vendor"] + reductions * HOST["collective"]
        token = model.get_hidden_size() * model.dtype.itemsize
        return cls(chip, host, weights, reductions, ranks, token, token * runner.vocab_size // ranks, widths)

    def card(self, tokens: int) -> float:
        """Without attention."""
        matmuls = (Work("matmul", size, 2 * tokens * each, is_int8) for size, each, is_int8 in self.weights)
        reduction = card_microseconds(Work("all_reduce", tokens * self.bytes_of_a_token, ranks=self.ranks), self.chip)
        return sum(card_microseconds(each, self.chip) for each in matmuls) + self.reductions * reduction

    def logits(self, requests: int) -> float:
        work = Work("matmul", self.bytes_of_the_head, self.bytes_of_the_head * requests)
        return card_microseconds(work, self.chip)

    def most_pairs(self, tokens: int) -> float:
        """Of a prompt's token and a key, for which our attention takes no more than a replay saves."""
        card, many = self.card(tokens), 10**9
        works = (
            Work(law, 2 * many * each // _ROWS_OF_A_TILE[law], 2 * many * each)
            for law, each in self.attention_widths.items()
        )
        a_pair = sum(card_microseconds(each, self.chip) for each in works) / many
        return max(self.host - card, _NEGLIGIBLE * card) / a_pair


def pairs_of_prompts(batch: Any) -> float:
    tokens = batch.num_scheduled_tokens * batch.is_prefilling_np
    return float(np.dot(tokens, batch.num_computed_prefill_tokens_np + tokens / 2))
