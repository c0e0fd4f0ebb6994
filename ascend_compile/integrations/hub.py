"""Plan the decode step of a transformers model from its configuration alone."""

from collections.abc import Mapping
from typing import Any

import torch

from ascend_compile.backend import explainer
from ascend_compile.errors import AscendCompileError
from ascend_compile.report import Report


def explain_decode(name: str, options: Mapping[str, Any], *, batch: int, context: int, dtype: torch.dtype) -> Report:
    """`name` is a hub name or a folder. No weight is read or allocated."""
    try:
        import transformers
    except ImportError as error:
        raise AscendCompileError("Explaining a model by name needs transformers: pip install transformers") from error
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise AscendCompileError(
            f"{name} is not a causal language model that transformers can read: {cause}"
        ) from error
    cache = transformers.StaticCache(config=model.config, max_cache_len=context)
    tokens = torch.zeros(batch, 1, dtype=torch.int64, device="meta")
    with torch.no_grad():
        # The cache allocates its tensors in its first step.
        model(tokens, cache=cache)
        report = explainer(model, options)(tokens, cache=cache)
    if getattr(config, "quantization_config", None):
        report.note(f"The checkpoint is quantised, but this plan is for weights in {dtype}.")
    return report
