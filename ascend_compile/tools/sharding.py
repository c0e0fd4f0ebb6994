"""Make one tensor-parallel rank of a transformers model, split as vLLM splits it."""

from typing import Any

import torch

from ascend_compile._torch.distributed import all_reduce
from ascend_compile.errors import AscendCompileError

_SHARDED = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
_ATTENTIONS, _MLPS = ("self_attn", "linear_attn"), ("mlp", "feed_forward", "block_sparse_moe")


def shard(config: Any, ranks: int) -> None:
    """Leave one rank's heads and MLP channels."""
    if not isinstance(getattr(config, "num_attention_heads", None), int):
        raise AscendCompileError(f"A {config.model_type} model has no attention heads for {ranks} ranks to share")
    if getattr(config, "head_dim", None) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    for name in _SHARDED:
        if isinstance(size := getattr(config, name, None), int):
            repeated = name == "num_key_value_heads" and ranks % size == 0
            if size % ranks and not repeated:
                raise AscendCompileError(f"The model's {name} is {size}, which {ranks} ranks cannot share")
            setattr(config, name, max(1, size // ranks))


def blocks_to_sum(model: torch.nn.Module, config: Any) -> list[torch.nn.Module]:
    """Each layer's attention and MLP, whose results are partial sums on a rank."""
    attentions, mlps = (
        [each for name, each in model.named_modules() if name.rpartition(".")[2] in kinds]
        for kinds in (_ATTENTIONS, _MLPS)
    )
    if not len(attentions) == len(mlps) == config.num_hidden_layers:
        raise AscendCompileError(
            f"Planning one rank needs an attention module and an MLP module in each layer, which {config.model_type} "
            "does not have. Leave out --tensor-parallel-size, or use compare"
        )
    widths = {each.head_dim for each in attentions if hasattr(each, "head_dim")}
    if widths and config.head_dim not in widths:
        raise AscendCompileError(
            f"A {config.model_type} model takes its head size from its number of heads, so one rank of it cannot be "
            "planned. Leave out --tensor-parallel-size, or use compare"
        )
    return attentions + mlps


def sum_over_ranks(block: torch.nn.Module, group: str) -> None:
    def summed(module: torch.nn.Module, args: Any, result: Any) -> Any:
        return (all_reduce(result[0], group), *result[1:]) if isinstance(result, tuple) else all_reduce(result, group)

    block.register_forward_hook(summed)
