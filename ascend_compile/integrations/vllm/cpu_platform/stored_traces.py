"""Let a warm start load Dynamo's trace of a model that vLLM takes from transformers, as it does for its own models."""

import functools
import sys
from types import FunctionType
from typing import Any

from transformers import PreTrainedModel

from ascend_compile.integrations.vllm.config import uses_our_compiler, wants_ascend
from ascend_compile.integrations.vllm.hooks import Original


def allow(prepare_compiling: Original, model: Any, compile_prefix: str = "", is_encoder: bool = False) -> None:
    config = vars(model).get("vllm_config")
    if isinstance(model, PreTrainedModel) and not is_encoder and wants_ascend(config) and uses_our_compiler(config):
        vars(model)["_allow_aot_compile"] = True
    prepare_compiling(model, compile_prefix, is_encoder)


def through_decorators(reduce: Original, pickler: Any, value: Any) -> Any:
    """pickle finds a function by its name, which leads to the outermost of its decorators."""
    if isinstance(value, FunctionType):
        path, module = value.__qualname__.split("."), sys.modules.get(value.__module__)
        outer: Any = functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)
        while outer is not value and (inner := getattr(outer, "__wrapped__", None)):
            if inner is value:
                return getattr, (outer, "__wrapped__")
            outer = inner
    return reduce(pickler, value)
