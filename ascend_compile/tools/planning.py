"""Plan the decode step of a transformers model from its configuration alone."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from ascend_compile._torch.distributed import all_reduce, fake_process_group
from ascend_compile.backend import explainer
from ascend_compile.diagnostics.report import Report
from ascend_compile.errors import AscendCompileError

_SHARDED = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size")


def explain_decode(
    name: str, options: Mapping[str, Any], *, batch: int, context: int, dtype: torch.dtype, ranks: int = 1
) -> Report:
    """`name` is a hub name or a folder. No weight is read or allocated."""
    try:
        import transformers
    except ImportError as error:
        raise AscendCompileError("Explaining a model by name needs transformers: pip install transformers") from error
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _shard(config.get_text_config(), ranks)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise AscendCompileError(
            f"{name} is not a causal language model that transformers can read: {cause}"
        ) from error
    cache = transformers.StaticCache(config=model.config, max_cache_len=context)
    tokens = torch.zeros(batch, 1, dtype=torch.int64, device="meta")
    with torch.no_grad(), fake_process_group(ranks) if ranks > 1 else contextlib.nullcontext() as group:
        # The cache allocates its tensors in its first step.
        model(tokens, cache=cache)
        if group is not None:
            _sum_blocks_over_ranks(model, group)
        report = explainer(model, options)(tokens, cache=cache)
    if getattr(config, "quantization_config", None):
        report.note(f"The checkpoint is quantised, but this plan is for weights in {dtype}.")
    if ranks > 1:
        report.note(f"This is one of {ranks} ranks. Attention and MLPs are split, and the embeddings are whole.")
    return report


def _shard(config: Any, ranks: int) -> None:
    """Leave one rank's heads and MLP channels, as vLLM splits them."""
    if ranks == 1:
        return
    if getattr(config, "head_dim", None) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    for name in _SHARDED:
        if isinstance(size := getattr(config, name, None), int):
            repeated = name == "num_key_value_heads" and ranks % size == 0
            if size % ranks and not repeated:
                raise AscendCompileError(f"The model's {name} is {size}, which {ranks} ranks cannot share")
            setattr(config, name, max(1, size // ranks))


def _sum_blocks_over_ranks(model: torch.nn.Module, group: str) -> None:
    def summed(module: torch.nn.Module, args: Any, result: Any) -> Any:
        return (all_reduce(result[0], group), *result[1:]) if isinstance(result, tuple) else all_reduce(result, group)

    blocks = {
        kind: [each for name, each in model.named_modules() if name.endswith(kind)] for kind in (".self_attn", ".mlp")
    }
    if not all(blocks.values()):
        raise AscendCompileError("Planning one rank needs layers made of a self_attn and an mlp")
    for block in (each for kind in blocks.values() for each in kind):
        block.register_forward_hook(summed)
