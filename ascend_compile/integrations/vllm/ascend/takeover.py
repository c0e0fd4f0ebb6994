"""Take the place of vllm-ascend's compiler, for our backend alone. Every process loads this, so it imports little."""

from typing import Any

from ascend_compile.integrations.vllm import BACKEND, PASS_MANAGER, fit, patches
from ascend_compile.integrations.vllm.hooks import Original


def _is_ours() -> bool:
    from vllm.config import get_current_vllm_config_or_none

    from ascend_compile.integrations.vllm.config import chooses_our_compiler

    return chooses_our_compiler(get_current_vllm_config_or_none())


def compiler(ask_platform: Original) -> Any:
    return f"{__package__}.adapter.AscendCompiler" if _is_ours() else ask_platform()


def pass_manager(ask_platform: Original) -> Any:
    return PASS_MANAGER if _is_ours() else ask_platform()


def keep_compiling(update_config: Original, vllm_config: Any) -> None:
    mode = vllm_config.compilation_config.mode
    update_config(vllm_config)
    if vllm_config.compilation_config.backend == BACKEND:
        from ascend_compile.integrations.vllm import config

        config.keep_compiling(vllm_config, mode)


def prepare_worker(load_model: Original, loader: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    if vllm_config.compilation_config.backend == BACKEND:
        from ascend_compile.integrations.vllm.config import uses_ge

        steps = patches.GE if uses_ge(vllm_config) else patches.STEPS
        fit.install({**patches.ASCEND_WORKER, **patches.EXPERTS, **steps})
    return load_model(loader, vllm_config, *args, **kwargs)
