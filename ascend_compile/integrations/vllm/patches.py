"""The names of vLLM that we replace on any platform, each with its reason. Each platform has more of its own."""

import difflib
import functools
from collections.abc import Callable
from typing import Any

from ascend_compile import foreign
from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm import BACKEND
from ascend_compile.integrations.vllm.versions import mismatch


def refuse_in_an_old_vllm(platform: Any) -> None:
    """It lacks the hooks that we need. A program that asks for another backend must not notice us."""

    def update_config(update_as_platform: Callable[[Any], None], vllm_config: Any) -> None:
        if vllm_config.compilation_config.backend == BACKEND:
            raise AscendCompileError(f'This vLLM is too old for backend "ascend". {mismatch("vllm")}')
        update_as_platform(vllm_config)

    foreign.wrap_classmethod(platform, "check_and_update_config", update_config, inherited=True)


def watch_backend_name(platform: Any, *, served: bool) -> None:
    """vLLM ignores the backend's name and asks the platform, which would silently run another compiler."""

    def apply_defaults(apply_platform_defaults: Callable[[Any], None], vllm_config: Any) -> None:
        # On another's platform, only our name and its misspellings are our business.
        if not difflib.get_close_matches(
            vllm_config.compilation_config.backend.casefold().strip(), [BACKEND], cutoff=0.7
        ):
            apply_platform_defaults(vllm_config)
            return
        from vllm.config import CUDAGraphMode

        from ascend_compile.integrations.vllm import config

        config.check_backend_name(vllm_config)
        if config.wants_ascend(vllm_config) and not served:
            raise AscendCompileError(
                f'Backend "ascend" does not serve vLLM\'s platform {platform.__name__}, which would run another '
                "compiler in its place. It serves vllm-ascend, and CPUs where vLLM is built with "
                "VLLM_TARGET_DEVICE=empty. Choose another backend, or see ascend_compile's README."
            )
        apply_platform_defaults(vllm_config)
        if config.wants_ascend(vllm_config):
            config.warn_if_untested("vllm-ascend")
            # vllm-ascend's own default, which also captures small mixed steps.
            config.apply_defaults(vllm_config, CUDAGraphMode.FULL_AND_PIECEWISE)

    foreign.wrap_classmethod(platform, "apply_config_platform_defaults", apply_defaults, inherited=True)


@functools.cache
def around_loading_a_model(compiler_class: str, before: Callable[[Any], None] | None = None) -> None:
    """vLLM tells a compiler of no model, but only of the graphs of those parts that it compiles itself.

    With backend "ascend", `before` is called with vLLM's configuration in each worker, before its layers are made.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    def load_and_adopt(load_model: Callable[..., Any], loader: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_compile.integrations.vllm import config

        if not config.wants_ascend(vllm_config):
            return load_model(loader, vllm_config, *args, **kwargs)
        from vllm.compilation import backends
        from vllm.utils.import_utils import resolve_obj_by_qualname
        from vllm.v1.worker.gpu.cudagraph_utils import has_compiled_submodule

        # Only now, since they insist on our version of torch.
        from ascend_compile.integrations.vllm import own_tracing, towers

        if before is not None:
            before(vllm_config)
        model = load_model(loader, vllm_config, *args, **kwargs)
        towers.compile_towers(model, vllm_config)
        if config.uses_our_compiler(vllm_config) and not has_compiled_submodule(model):
            compiler = resolve_obj_by_qualname(compiler_class)()
            compiler.compile_factors(vllm_config)
            compiler.initialize_cache("", prefix=foreign.read(backends, "model_tag"))
            own_tracing.compile_forward(model, compiler)
        foreign.wrap(model, "load_weights", note_a_reload)
        return model

    foreign.wrap(BaseModelLoader, "load_model", load_and_adopt)


def note_a_reload(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from ascend_compile.targets.npu.runtime import derived

    derived.STALE.set()
    return load(*args, **kwargs)
