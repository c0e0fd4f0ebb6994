"""What vllm-ascend needs, beside torch_npu and Triton, to run on the emulated card."""

import ctypes
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ascend_compile import foreign
from ascend_compile.emulator.errors import NotEmulatedError
from ascend_compile.options import EMULATED_CHIP_VARIABLE


def build_for_this_chip(build_info: Any) -> None:
    """Its wheel is built for A2. The chip that it is built for chooses its Python code paths."""
    foreign.replace(build_info, "__device_type__", os.environ[EMULATED_CHIP_VARIABLE])


def allow_batch_invariance(_batch_invariant: ModuleType) -> None:
    """torch_npu asks for CANN's version before it sets a level above 1. Emulated kernels have no levels."""
    native = foreign.read(sys.modules["torch_npu"], "_C")
    foreign.wrap(native, "_npu_set_deterministic_level", lambda set_level, level: set_level(min(level, 1)))


def _memcpy(destination: int, _room: int, source: int, size: int, _direction: int) -> int:
    """Sleep mode copies weights to the host and back with it."""
    ctypes.memmove(destination, source, size)
    return 0


class _Missing(ModuleType):
    """A name of a package that is not here. It can be imported, and without a stand-in raises when it is called."""

    __path__: list[str] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if (self.__name__, name) == ("acl.rt", "memcpy"):
            return _memcpy
        if self.__name__ == "fla_npu.ops.ascendc":
            # Only now, since it needs torch_npu.
            from ascend_compile.emulator import fla_npu

            if name in fla_npu.__all__:
                return getattr(fla_npu, name)
        return _Missing(f"{self.__name__}.{name}")

    def __call__(self, *_: Any, **__: Any) -> None:
        raise NotEmulatedError(f"The emulator has no stand-in for {self.__name__}.")


class _MissingPackages:
    """A finder of these packages, and its own loader."""

    def __init__(self, *packages: str) -> None:
        self._packages = packages

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        missing = name.partition(".")[0] in self._packages
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if missing else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Missing(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def stand_in_for_missing_packages(_vllm_ascend: ModuleType) -> None:
    """vllm-ascend imports them whatever the model, and calls them for few."""
    # Where CANN is installed, the real ones would be found, and would link against the emulator's libraries.
    sys.meta_path.insert(0, _MissingPackages("acl", "fla_npu", "mooncake"))
    if importlib.util.find_spec("transformers"):
        # transformers must find out first that torchvision is missing. It remembers the answer.
        importlib.import_module("transformers.utils").is_torchvision_available()
    sys.meta_path.append(_MissingPackages("torchvision"))


def keep_partial_rotary_factor(_platform: ModuleType) -> None:
    """vllm-ascend sizes its RoPE buffers by it. The transformers that it pins keeps it, and later ones drop it."""
    from transformers.modeling_rope_utils import RotaryEmbeddingConfigMixin

    def convert_and_keep(convert: Callable[..., Any], config: Any, **settings: Any) -> Any:
        kept = {name: value for name, value in settings.items() if name == "partial_rotary_factor"}
        return kept | convert(config, **settings)

    foreign.wrap(RotaryEmbeddingConfigMixin, "convert_rope_params_to_dict", convert_and_keep)


def shorten_start_up(worker_module: Any) -> None:
    from vllm.forward_context import is_forward_context_available
    from vllm_ascend.worker.v2.aclgraph_utils import AscendGraphManagerMixin
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner

    from ascend_compile.emulator import graphs, warm_up

    def with_dummy_steps(start: Callable[[Any], Any], worker: Any) -> Any:
        # That warm-up is there to compile Triton kernels, and the interpreter compiles nothing. V1 has none.
        if hasattr(worker.model_runner, "supports_v2_triton_warmup"):
            foreign.replace(worker.model_runner, "supports_v2_triton_warmup", lambda: False)
        # The verify option of backend "ascend" reads the results of the first step.
        verifies = (worker.compilation_config.inductor_compile_config.get("ascend") or {}).get("verify")
        with warm_up.dummy_steps(lambda: not verifies and bool(capturing or is_forward_context_available())):
            return start(worker)

    def while_capturing(capture: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The warm-up of a whole step also launches kernels outside the model."""
        capturing.append(True)
        try:
            return capture(*args, **kwargs)
        finally:
            capturing.pop()

    def only_timed(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A dummy step at start-up may replay a graph, as our races do."""
        graphs.LEFT_OUT_OF_REPLAYS[:] = [True] * warm_up.is_under_way()
        try:
            return run(*args, **kwargs)
        finally:
            graphs.LEFT_OUT_OF_REPLAYS.clear()

    foreign.wrap(NPUModelRunner, "_dummy_run", only_timed)
    capturing: list[bool] = []
    foreign.wrap(AscendGraphManagerMixin, "_warmup_for_capture", while_capturing)

    for name in ("determine_available_memory", "compile_or_warm_up_model"):
        foreign.wrap(worker_module.NPUWorker, name, with_dummy_steps)
