"""The entry points through which vLLM finds us. vLLM loads them in every process, so they import little."""

import logging
import os

logger = logging.getLogger(__name__)


def cpu_platform() -> str | None:
    """Our CPU platform, where vLLM has no other: a platform from a plugin would beat vLLM's own."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    for name, detect in {**builtin_platform_plugins, **load_plugins_by_group(PLATFORM_PLUGINS_GROUP)}.items():
        try:
            if detect is not cpu_platform and detect() is not None:
                return None
        except Exception:
            # vLLM calls each of them too, reports the failure, and counts the platform as absent.
            logger.debug("vLLM's platform plugin %s failed", name, exc_info=True)
    # vLLM's model runner is written in Triton. These let it load with no GPU, and must precede `import triton`.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return f"{__package__}.cpu_platform.platform.CpuPlatform"


def register() -> None:
    """Apply the patches that each of vLLM's processes needs on its platform."""
    from vllm.platforms import current_platform

    from ascend_compile import foreign
    from ascend_compile.integrations.vllm import fit, hooks, patches

    if fit.platform_name() == "ascend_compile":
        fit.install(patches.CPU)
        return
    first = {**patches.ANY_OTHER_PLATFORM, **({**patches.LOADING, **patches.ASCEND} if fit.platform_name() else {})}
    if any(fit.misfits(first)):
        foreign.wrap(type(current_platform), "check_and_update_config", hooks.refuse_our_backend)
    else:
        fit.install(first)
