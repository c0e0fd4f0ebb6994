"""GE is not emulated. The real torchair converts a graph for it, and the graph that torchair was given then runs."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


def attach(fx_compiler: Any) -> None:
    get_backend = fx_compiler.get_npu_backend

    @functools.wraps(get_backend)
    def get_converting_backend(*, compiler_config: Any = None, **options: Any) -> Callable[..., Any]:
        backend: Callable[..., Any] = get_backend(compiler_config=compiler_config, **options)
        if compiler_config is not None and compiler_config.mode.value != "max-autotune":
            return backend
        # Both ask CANN, which is not here.
        converter: Any = importlib.import_module("torchair._ge_concrete_graph.fx2ge_converter")
        versions: Any = importlib.import_module("torchair._ge_concrete_graph.compat_ir")
        converter.initialize_graph_engine, versions.is_cann_compat = lambda *_, **__: None, lambda *_, **__: ""

        def convert(module: Any, inputs: Any, **settings: Any) -> Any:
            backend(module, inputs, **settings)
            return module.forward

        return convert

    fx_compiler.get_npu_backend = get_converting_backend
