"""Make a tensor's card the current one. Triton launches on the current card, and graphs are captured there."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter

from ascend_compile._torch.tensors import tree_leaves


def call_on_card(card: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    npu: Any = torch.npu  # type: ignore[attr-defined]
    if npu.current_device() == card.index:
        return function(*args, **kwargs)
    with npu.device(card):
        return function(*args, **kwargs)


class _AcrossCards(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
        card = next((each.device for each in tensors if each.device.type == "npu"), None)
        return call_on_card(card, target, *args, **kwargs) if card else target(*args, **kwargs)


def run_across_cards(module: GraphModule, *args: Any) -> Any:
    interpreter = _AcrossCards(module)
    interpreter.extra_traceback = False
    return interpreter.run(*args)
