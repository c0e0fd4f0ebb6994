"""Follow the graphs that vllm-ascend captures, and prepare each replay."""

from contextvars import ContextVar
from typing import Any

from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.compilation.updatable_graph import UpdatableGraph

from ascend_compile.diagnostics.counters import count
from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend import ge_steps
from ascend_compile.integrations.vllm.config import chooses_our_compiler, uses_ge
from ascend_compile.integrations.vllm.engine import Engine
from ascend_compile.integrations.vllm.hooks import Original
from ascend_compile.targets.npu.runtime import derived

_capturing: ContextVar[Engine] = ContextVar("capturing")
"""A graph does not know its engine."""


def capture(
    as_acl_graphs: Original,
    manager: Any,
    create_forward_fn: Original,
    progress_bar_desc: str = "Capturing graphs",
    stream: Any = None,
) -> None:
    if uses_ge(config := read(manager, "vllm_config")):
        ge_steps.compile_each_size(manager, create_forward_fn)
        return
    token = _capturing.set(engine := Engine.of(config))
    # Whole steps are captured later, and run the model in the same way.
    engine.is_capturing, manager.create_forward = True, create_forward_fn
    try:
        # Graphs share their pool's memory only if they are captured on one stream.
        as_acl_graphs(manager, create_forward_fn, progress_bar_desc, stream or read(manager, "capture_stream"))
    finally:
        engine.is_capturing = False
        _capturing.reset(token)


def end_capture(end: Original, graph: Any) -> None:
    end(graph)
    count("captures")
    if engine := _capturing.get(None):
        engine.most_host_updates = max(engine.most_host_updates, len(read(graph, "tasks")))
        graph.refresh_schedules = engine.schedules.of_the_last_capture()


def replay(launch: Original, graph: Any) -> None:
    """All that must precede a replayed step happens here. Any other step runs our Python, which does the same."""
    # Our own graphs look after themselves.
    if isinstance(graph, UpdatableGraph):
        derived.refresh()
        vars(graph).get("refresh_schedules", lambda: None)()
        count("replays")
    launch(graph)


def count_an_update(begin: Original, *args: Any, **kwargs: Any) -> Any:
    count("host_updates")
    return begin(*args, **kwargs)


def warm_up(without_building: Original, manager: Any, run_a_step: Original) -> None:
    config, wanted = read(manager, "vllm_config"), get_ascend_config().ascend_compilation_config
    if not (chooses_our_compiler(config) and wanted.enable_static_kernel and wanted.enable_npugraph_ex):
        without_building(manager, run_a_step)
        return
    from vllm_ascend.compilation.static_kernel import initialize_static_kernel_runtime, prepare_static_kernels

    initialize_static_kernel_runtime(config)
    prepare_static_kernels(run_a_step, wanted)
