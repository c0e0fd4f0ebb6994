"""Which draft tokens the target model accepts, in place of vLLM's `rejection_sample`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.fly import compute_fly_entropy

from ascend_compile.integrations.vllm.cpu_platform.sampling_kernels import gumbel_sample


@dataclass(frozen=True)
class _Drafts:
    """One request's, up to the first placeholder. The target has a row more."""

    tokens: list[int]
    target: Tensor
    draft: Tensor
    """Both are probabilities."""
    uniforms: list[float]

    def of(self, step: int) -> tuple[float, float]:
        return float(self.target[step, self.tokens[step]]), float(self.draft[step, self.tokens[step]])

    def residual(self, step: int, ratio: float = 1.0) -> Tensor:
        return (ratio * self.target[step] - self.draft[step]).clamp_(min=0)

    def token_by_token(self) -> list[bool]:
        """Leviathan et al., 2023."""
        return [
            target > uniform * draft for step, uniform in enumerate(self.uniforms) for target, draft in [self.of(step)]
        ]

    def as_a_block(self) -> tuple[int, float]:
        """Sun et al., 2024. How many are accepted, and the target's share in the residual."""
        ratio, accepted = 1.0, (0, 1.0)
        for step, uniform in enumerate(self.uniforms):
            target, draft = self.of(step)
            chance = ratio = min(ratio * target / draft, 1.0) if draft else float(target > 0 and ratio > 0)
            if step + 1 < len(self.tokens):
                mass = float(self.residual(step + 1, ratio).sum())
                chance = mass / (mass + 1 - ratio) if mass + 1 - ratio > 0 else 1.0
            accepted = (step + 1, ratio) if uniform < chance else accepted
        return accepted


def _accepted_count(accepted: Sequence[bool], may_defer: Sequence[bool] = (), window: int = 0) -> int:
    """FLy forgives a rejection where the target is unsure, if the next `window` tokens are all accepted."""
    count = 0
    while count < len(accepted):
        after = accepted[count + 1 : count + 1 + window]
        if not accepted[count] and not (may_defer and may_defer[count] and len(after) == window and all(after)):
            break
        count += 1
    return count


def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: Any,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None,
    use_fp64: bool,
    use_block_verification: bool,
    fly_window_size: int,
    fly_entropy_threshold: float,
    fly_entropy_top_k: int,
    draft_temperature: Tensor | None,
) -> tuple[Tensor, Tensor]:
    logits, cache, rates = target_logits, draft_logits_cache, synthetic_conditional_rates
    draft_temperature = temperature if draft_temperature is None else draft_temperature

    def draw(scores: Tensor, rows: slice) -> list[int]:
        request = expanded_idx_mapping[rows], temperature, seed, pos[rows]
        return gumbel_sample(scores, *request, False, False, use_fp64=use_fp64).tolist()

    def weigh(state: int, start: int, tokens: list[int]) -> _Drafts:
        target = logits[start : start + len(tokens) + 1].float().softmax(-1)
        if cache is None or not draft_temperature[state]:
            draft = torch.zeros_like(target).scatter_(1, torch.tensor(tokens, dtype=torch.int64)[:, None], 1.0)
        else:
            row = state if cache.row_mapping is None else max(int(cache.row_mapping[state]), 0)
            draft = (cache.values[row, : len(tokens), : target.shape[1]].float() / draft_temperature[state]).softmax(-1)
            # A draft's vocabulary may be the smaller.
            draft = torch.nn.functional.pad(draft, (0, target.shape[1] - draft.shape[1]))
        generator = np.random.default_rng([int(seed[state]) % 2**64, int(pos[start])])
        return _Drafts(tokens, target, draft, generator.random(len(tokens)).tolist())

    def verify(state: int, start: int, tokens: list[int]) -> list[int]:
        own, is_greedy = drawn[start : start + len(tokens) + 1], not temperature[state]
        accepted = [guess == token for guess, token in zip(tokens, own, strict=False)]
        # A draft without probabilities is accepted as often as the target draws it itself. No rule does better,
        # and a seed then gives the same text as without speculation.
        is_matched = is_greedy or cache is None
        if is_matched and rates is None and not fly_window_size:
            return own[: _accepted_count(accepted) + 1]
        drafts, ratio = weigh(state, start, tokens), 1.0
        if rates is not None:
            count = _accepted_count(
                [uniform < rate for uniform, rate in zip(drafts.uniforms, rates.tolist(), strict=False)]
            )
        elif use_block_verification:
            count, ratio = drafts.as_a_block()
        else:
            may_defer = []
            if fly_window_size:
                entropies = compute_fly_entropy(
                    logits[start : start + len(tokens)], fly_entropy_top_k, from_logits=True
                )
                is_possible = (logits[start + step, token] > -torch.inf for step, token in enumerate(tokens))
                may_defer = [
                    bool(each and entropy >= fly_entropy_threshold)
                    for each, entropy in zip(is_possible, entropies, strict=True)
                ]
            count = _accepted_count(accepted if is_matched else drafts.token_by_token(), may_defer, fly_window_size)
        if is_matched or count == len(tokens) or not (residual := drafts.residual(count, ratio)).any():
            return [*tokens[:count], own[count]]
        return [*tokens[:count], *draw(residual.log()[None], slice(start + count, start + count + 1))]

    drawn, inputs = draw(logits, slice(None)), draft_sampled.tolist()
    sampled, counts = np.zeros((len(idx_mapping), num_speculative_steps + 1), np.int64), []
    for request, (start, end) in enumerate(itertools.pairwise(cu_num_logits.tolist())):
        proposed = list(itertools.takewhile(lambda token: token >= 0, inputs[start + 1 : end]))
        tokens = verify(int(idx_mapping[request]), start, proposed)
        sampled[request, : len(tokens)] = tokens
        counts.append(len(tokens))
    return torch.from_numpy(sampled), torch.tensor(counts, dtype=torch.int32)
