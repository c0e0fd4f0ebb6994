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

    from ascend_compile.integrations.vllm import patches

    platform = type(current_platform)
    if not hasattr(platform, "apply_config_platform_defaults"):
        patches.refuse_in_an_old_vllm(platform)
        return
    if platform.__module__.startswith(__package__):
        from ascend_compile.integrations.vllm.cpu_platform.patches import allow_shutdown_on_cpu

        allow_shutdown_on_cpu()
        return
    npu_platforms = [each for each in platform.__mro__ if each.__module__.startswith("vllm_ascend.")]
    patches.watch_backend_name(platform, served=bool(npu_platforms))
    if npu_platforms:
        from ascend_compile.integrations.vllm.ascend.patches import COMPILER, prepare_worker, take_over_compiling

        take_over_compiling(npu_platforms[-1])
        patches.around_loading_a_model(COMPILER, prepare_worker)
