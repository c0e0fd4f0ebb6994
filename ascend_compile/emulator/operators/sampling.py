"""Sampling."""

import torch
from torch import Tensor

from ascend_compile.emulator.operators.registry import stand_in


@stand_in()
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    ranked, order = logits.float().sort(-1, descending=True)
    if k is not None:
        ranked = ranked.masked_fill(torch.arange(ranked.shape[1]) >= k[:, None], -torch.inf)
    if p is not None:
        probabilities = ranked.softmax(-1)
        ranked = ranked.masked_fill(probabilities.cumsum(-1) - probabilities >= p[:, None], -torch.inf)
    return ranked.scatter(-1, order, ranked).to(logits.dtype)
