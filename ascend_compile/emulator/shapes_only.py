"""A card that keeps shapes and no weights, so that a model of any size fits a small host.

Every kernel is still launched, captured and counted. Those that work on integers alone run, since the engine's
bookkeeping depends on them. A model's arithmetic is left out, so its tokens mean nothing.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_compile.emulator import graphs, warm_up
from ascend_compile.emulator.activity import SHAPES_ONLY_VARIABLE

IS_ON = SHAPES_ONLY_VARIABLE in os.environ
_MOST_BYTES = 1 << 18
# These work on integers, but only for the model's values: on caches by address, masks of logits and schedules.
_ONLY_FOR_THE_MODEL = re.compile(r"triton::_(zero_kv_blocks|pack_prompt_bin_mask)_kernel|(_C_ascend|npu)::\w+_metadata")
# The sampler's kernels that search the vocabulary, and how many of their first operands are results.
_SEARCHES = {
    "triton::_categorical_prepare_mass_kernel": 4,
    "triton::_categorical_sample_kernel": 1,
    "triton::_compute_local_logits_stats_kernel": 5,
    "triton::_resample_kernel": 3,
}
_repacking: list[bool] = []


@contextlib.contextmanager
def repacking_weights() -> Iterator[None]:
    """Inside it, large tensors of any dtype are taken for weights, since int4 ones are packed into int32."""
    _repacking.append(True)
    try:
        yield
    finally:
        _repacking.pop()


def is_of_model_values(dtype: torch.dtype) -> bool:
    """Weights and activations are floats, or quantised to a byte or less."""
    return dtype.is_floating_point or (dtype.itemsize == 1 and dtype != torch.bool)


def holds_model_values(tensor: Tensor) -> bool:
    return is_of_model_values(tensor.dtype) or (bool(_repacking) and tensor.nbytes > _MOST_BYTES)


def skips(name: str, operands: Sequence[Tensor], *, is_captured: bool) -> bool:
    if IS_ON and _ONLY_FOR_THE_MODEL.fullmatch(name):
        return True
    values = list(filter(holds_model_values, operands)) if IS_ON else []
    if not values:
        return False
    if is_captured or (warm_up.is_under_way() and not graphs.is_recording()) or _is_in_a_model():
        return True
    # The sampler's Triton kernels also say how many tokens each request has gained.
    return not name.startswith("triton::") and any(each.nbytes > _MOST_BYTES for each in values)


def results_to_clear(name: str, operands: Sequence[Any]) -> list[Tensor]:
    """In place of a search for the best token, which takes the interpreter minutes at a large batch. Token 0 serves."""
    return [each for each in operands[: _SEARCHES.get(name, 0) * IS_ON] if isinstance(each, Tensor)]


def _is_in_a_model() -> bool:
    from vllm.forward_context import is_forward_context_available

    return bool(is_forward_context_available())
