"""Every name of vLLM, torch or Triton that we replace, each with its reason."""

import contextlib
import functools
import types
from typing import Any

import torch

from ascend_compile.errors import AscendCompileError


def watch_backend_name(platform: Any) -> None:
    """vLLM ignores the backend's name and asks the platform, which would silently run another compiler."""
    apply_platform_defaults = platform.apply_config_platform_defaults

    def apply_defaults(cls: Any, vllm_config: Any) -> None:
        from ascend_compile.integrations.vllm import config

        config.check_backend_name(vllm_config, any_unknown=False)
        if config.wants_ascend(vllm_config):
            raise AscendCompileError(
                f'Backend "ascend" does not serve vLLM\'s platform {platform.__name__}, which would run another '
                "compiler in its place. It serves vllm-ascend, and CPUs where vLLM is built with "
                "VLLM_TARGET_DEVICE=empty. Choose another backend, or see ascend_compile's README."
            )
        apply_platform_defaults(vllm_config)

    platform.apply_config_platform_defaults = classmethod(apply_defaults)


@functools.cache
def prepare_cpu_worker() -> None:
    """Let vLLM's GPU model runner, the only one with graph dispatch and speculation, run on a CPU."""
    # vLLM's own stand-ins for streams, events and pinned memory. They must precede its GPU modules.
    import vllm.v1.worker.cpu.shm  # noqa: F401

    # Raises without an accelerator, and vLLM calls it at shutdown.
    torch.accelerator.empty_host_cache = lambda: None
    _use_cpu_graphs()
    _mend_triton_interpreter()

    from vllm.v1.sample.ops import topk_topp_sampler

    # Selects vLLM's PyTorch twin of a kernel that the interpreter cannot run.
    topk_topp_sampler.HAS_TRITON = False


def _use_cpu_graphs() -> None:
    from vllm.utils import torch_utils
    from vllm.v1.worker.gpu import cudagraph_utils

    from ascend_compile.targets.cpu.graph import CpuGraph, shared_pool

    # The runner calls these by name, and offers platforms no way in. vLLM's own ops find their layer
    # through a context that is gone at replay, so what they launch is recorded in their place.
    torch.cuda.CUDAGraph = functools.partial(CpuGraph, opens=lambda op: op.namespace == "vllm")  # type: ignore[misc, assignment]
    torch.cuda.graph = lambda graph, pool=None, **_: graph.capturing(shared_pool(pool))  # type: ignore[misc, assignment]
    # Insists on a CUDA communicator.
    cudagraph_utils.graph_capture = lambda *_, **__: contextlib.nullcontext(types.SimpleNamespace(stream=None))
    # Needs vLLM's compiled extension. A piecewise graph's outputs keep their own memory instead.
    torch_utils.weak_ref_tensor = lambda tensor: tensor


def _mend_triton_interpreter() -> None:
    from triton.runtime import interpreter

    from ascend_compile.targets.cpu.graph import launch_python

    load, run = interpreter.InterpreterBuilder.create_masked_load, interpreter.InterpretedFunction.run

    def load_with_bool_mask(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        return load(builder, pointers, interpreter.TensorHandle(mask.data.astype(bool), mask.dtype), *rest)

    # `vector & scalar` gives a mask of integers, which the interpreter's own load then rejects.
    interpreter.InterpreterBuilder.create_masked_load = load_with_bool_mask
    # The interpreter writes memory behind torch's back, so a capture would miss its kernels.
    interpreter.InterpretedFunction.run = lambda *args, **kwargs: launch_python(run, *args, **kwargs)


@functools.cache
def replace_triton_kernels() -> None:
    """Interpreted, these take several times as long as the model's whole step."""
    from vllm.triton_utils.dispatcher import register_kernels

    from ascend_compile.integrations.vllm.cpu import batch_kernels, sampling_kernels  # noqa: F401
    from ascend_compile.integrations.vllm.cpu.launcher import REPLACEMENTS

    register_kernels(REPLACEMENTS)
