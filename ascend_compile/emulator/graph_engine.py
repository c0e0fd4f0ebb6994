"""GE is not emulated. The real torchair converts a graph for it, and the graph that torchair was given then runs."""

import importlib
from collections.abc import Callable
from typing import Any

from ascend_compile import foreign


def attach(fx_compiler: Any) -> None:
    def get_converting_backend(get_backend: Any, *, compiler_config: Any = None, **options: Any) -> Callable[..., Any]:
        backend: Callable[..., Any] = get_backend(compiler_config=compiler_config, **options)
        if compiler_config is not None and compiler_config.mode.value != "max-autotune":
            return backend
        # Both ask CANN, which is not here.
        converter: Any = importlib.import_module("torchair._ge_concrete_graph.fx2ge_converter")
        versions: Any = importlib.import_module("torchair._ge_concrete_graph.compat_ir")
        foreign.replace(converter, "initialize_graph_engine", lambda *_, **__: None)
        foreign.replace(versions, "is_cann_compat", lambda *_, **__: "")

        def convert(module: Any, inputs: Any, **settings: Any) -> Any:
            backend(module, inputs, **settings)
            return module.forward

        return convert

    foreign.wrap(fx_compiler, "get_npu_backend", get_converting_backend)
