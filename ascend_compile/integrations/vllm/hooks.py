"""What we do in vLLM's place on any platform. Every vLLM process may load this, so it imports little."""

import difflib
from collections.abc import Callable
from typing import Any

from ascend_compile import foreign
from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm import BACKEND, fit, patches

Original = Callable[..., Any]


def refuse_our_backend(update_config: Original, vllm_config: Any) -> None:
    """Where not even our first patches fit. A program that asks for another backend must not notice us."""
    if vllm_config.compilation_config.backend == BACKEND:
        raise fit.misfit_error(patches.ANY_OTHER_PLATFORM)
    update_config(vllm_config)


def apply_defaults(apply_platform_defaults: Original, vllm_config: Any) -> None:
    # On another's platform, only our name and its misspellings are our business.
    if not difflib.get_close_matches(vllm_config.compilation_config.backend.casefold().strip(), [BACKEND], cutoff=0.7):
        apply_platform_defaults(vllm_config)
        return
    from vllm.config import CUDAGraphMode
    from vllm.platforms import current_platform

    from ascend_compile.integrations.vllm import config

    config.check_backend_name(vllm_config)
    if config.wants_ascend(vllm_config) and not fit.platform_name():
        raise AscendCompileError(
            f'Backend "ascend" does not serve vLLM\'s platform {type(current_platform).__name__}, which would run '
            "another compiler in its place. It serves vllm-ascend, and CPUs where vLLM is built with "
            "VLLM_TARGET_DEVICE=empty. Choose another backend, or see ascend_compile's README."
        )
    config.note_what_is_left_to_us(vllm_config)
    apply_platform_defaults(vllm_config)
    if config.wants_ascend(vllm_config):
        # vllm-ascend's own default, which also captures small mixed steps.
        config.apply_defaults(vllm_config, CUDAGraphMode.FULL_AND_PIECEWISE)


def load_model(load: Original, loader: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    model = load(loader, vllm_config, *args, **kwargs)
    if vllm_config.compilation_config.backend == BACKEND:
        # Only now, since they insist on our version of torch.
        from ascend_compile.integrations.vllm import own_tracing, towers

        fit.install(patches.LIFTED)
        towers.compile_towers(model, vllm_config)
        own_tracing.compile_unless_vllm_does(model, vllm_config)
        foreign.wrap(model, "load_weights", note_a_reload)
    return model


def note_a_reload(load: Original, *args: Any, **kwargs: Any) -> Any:
    from ascend_compile.targets.npu.runtime import derived

    derived.STALE.set()
    return load(*args, **kwargs)
