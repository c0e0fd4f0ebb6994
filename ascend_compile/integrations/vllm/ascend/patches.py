"""Every name that we replace under vllm-ascend, each with its reason. With any backend but ours, none is in effect."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from ascend_compile import foreign
from ascend_compile.diagnostics.counters import count
from ascend_compile.integrations.vllm import PASS_MANAGER
from ascend_compile.integrations.vllm.patches import note_a_reload

Original = Callable[..., Any]

COMPILER = f"{__package__}.adapter.AscendCompiler"

_updates_of_captured_graphs: ContextVar[list[int]] = ContextVar("updates_of_captured_graphs")
"""Set while an engine warms up. A graph knows its host updates, and not its engine."""


def take_over_compiling(platform: Any) -> None:
    """vllm-ascend offers no way to choose a compiler."""

    def answer(ours: str, ask_platform: Callable[[], str]) -> str:
        from vllm.config import get_current_vllm_config_or_none

        from ascend_compile.integrations.vllm import config

        return ours if config.chooses_our_compiler(get_current_vllm_config_or_none()) else ask_platform()

    def update_config(update_as_platform: Callable[[Any], None], vllm_config: Any) -> None:
        from ascend_compile.integrations.vllm import config

        mode = vllm_config.compilation_config.mode
        update_as_platform(vllm_config)
        if config.wants_ascend(vllm_config):
            config.keep_compiling(vllm_config, mode)

    # vllm-ascend plans to drop both with its compile path. vLLM would then call those of its base class.
    for name, ours in (("get_compile_backend", COMPILER), ("get_pass_manager_cls", PASS_MANAGER)):
        foreign.wrap_classmethod(platform, name, functools.partial(answer, ours), inherited=True)
    # It turns compiling off wherever it captures no ACL graph, which GE and eager graph modes do not.
    foreign.wrap_classmethod(platform, "check_and_update_config", update_config)


def prepare_worker(config: Any) -> None:
    """Before a model is loaded for backend "ascend"."""
    _patch_worker()
    if _uses_ge(config):
        _allocate_contiguous_caches_for_ge()
        _run_ge_graphs_for_captured_ones()


@functools.cache
def _patch_worker() -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm_ascend.worker.worker import NPUWorker

    from ascend_compile.integrations.vllm.engine_state import ascend_report

    _keep_softcaps()
    _correct_causal_windows()
    _zero_absent_zero_points()
    _spell_out_multimodal_rope()
    _keep_device_metadata()
    _compile_whole_graphs_too()
    _check_routes_at_start_up()
    _build_static_kernels_as_it_warms_up()
    _count_what_it_captures()
    # Weights that are already in the kernels' format are copied in without the model's `load_weights`.
    foreign.wrap(GPUModelRunner, "reload_weights", note_a_reload)
    foreign.add(NPUWorker, "ascend_report", ascend_report)


def _keep_softcaps() -> None:
    from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl

    from ascend_compile.integrations.vllm.ascend.layers import IGNORES_SOFTCAP, SOFTCAP_ATTRIBUTE
    from ascend_compile.integrations.vllm.layers import wrong_results

    signature = inspect.signature(AscendAttentionBackendImpl.__init__)
    if "logits_soft_cap" not in signature.parameters:
        raise foreign.ForeignNameError("AscendAttentionBackendImpl no longer takes an argument 'logits_soft_cap'")

    def initialise_and_keep(initialise: Original, impl: Any, *args: Any, **kwargs: Any) -> None:
        initialise(impl, *args, **kwargs)
        setattr(impl, SOFTCAP_ATTRIBUTE, signature.bind(impl, *args, **kwargs).arguments["logits_soft_cap"])

    def attend_unless_capped(attend: Original, impl: Any, *args: Any, **kwargs: Any) -> Any:
        """Start-up refuses such a layer. This is for a graph that falls back to eager PyTorch later."""
        if vars(impl).get(SOFTCAP_ATTRIBUTE):
            raise wrong_results("a layer", IGNORES_SOFTCAP, "it runs outside our graphs")
        return attend(impl, *args, **kwargs)

    foreign.wrap(AscendAttentionBackendImpl, "__init__", initialise_and_keep)
    foreign.wrap(AscendAttentionBackendImpl, "forward_impl", attend_unless_capped)


def _correct_causal_windows() -> None:
    """vllm-ascend gives its operator a causal window as `pre_tokens`, which does not count the query's own key.

    Its attention would see one key more than the model's, and than ours in the replayed steps of the same request.
    """
    from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl

    def attend(forward: Original, impl: Any, query: Any, key: Any, value: Any, *rest: Any, **kwargs: Any) -> Any:
        window, step = foreign.read(impl, "sliding_window"), rest[1]
        if (window or 0) > 1 and foreign.read(step, "causal") and foreign.read(step, "diffusion_causal") is None:
            impl.sliding_window = window - 1
        try:
            return forward(impl, query, key, value, *rest, **kwargs)
        finally:
            impl.sliding_window = window

    foreign.wrap(AscendAttentionBackendImpl, "forward_impl", attend)


def _zero_absent_zero_points() -> None:
    """A symmetric checkpoint has no zero point, and vllm-ascend would take whatever that memory holds for one."""
    from vllm_ascend.quantization.methods.w8a8.w8a8_static import AscendW8A8LinearMethod

    def zeroed(make: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
        made = make(*args, **kwargs)
        return made | {name: made[name].zero_() for name in ("input_offset", "quant_bias") if name in made}

    for name in ("get_pertensor_param", "get_perchannel_param"):
        foreign.wrap(AscendW8A8LinearMethod, name, zeroed)


def _spell_out_multimodal_rope() -> None:
    """vllm-ascend's kernels for it copy the query and the key."""
    from vllm.config import get_current_vllm_config_or_none
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
    from vllm_ascend.ops.rotary_embedding import AscendMRotaryEmbedding

    from ascend_compile.integrations.vllm.ascend import multimodal_rope
    from ascend_compile.integrations.vllm.config import chooses_our_compiler

    def initialise_and_keep_axes(initialise: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(layer, *args, **kwargs)
        if isinstance(layer, AscendMRotaryEmbedding) and chooses_our_compiler(get_current_vllm_config_or_none()):
            multimodal_rope.keep_axes(layer)

    def rotate(with_its_kernels: Original, layer: Any, positions: Any, query: Any, key: Any = None) -> Any:
        if key is None or not torch.compiler.is_compiling() or not hasattr(layer, "ascend_compile_axes"):
            return with_its_kernels(layer, positions, query, key)
        return multimodal_rope.rotate(layer, positions, query, key)

    foreign.wrap(MRotaryEmbedding, "__init__", initialise_and_keep_axes)
    foreign.wrap(AscendMRotaryEmbedding, "forward_oot", rotate)


def _keep_device_metadata() -> None:
    """A replay runs none of our Python, so the builder is also the one place in a step to prepare what it reads."""
    from vllm_ascend.attention.attention_v1 import AscendAttentionMetadataBuilder
    from vllm_ascend.attention.mla_v1 import AscendMLAMetadataBuilder
    from vllm_ascend.attention.sfa_v1 import AscendSFAMetadataBuilder

    from ascend_compile.integrations.vllm.ascend import metadata
    from ascend_compile.integrations.vllm.ascend.state import AscendState
    from ascend_compile.targets.npu.runtime import derived

    def build_and_keep(
        build: Original, builder: Any, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        built = build(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)
        setattr(built, metadata.ATTRIBUTE, step := metadata.DeviceMetadata.of(common_attn_metadata))
        derived.refresh()
        if not torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
            AscendState.of(foreign.read(builder, "vllm_config")).schedules.refresh(step)
        return built

    for builder in (AscendAttentionMetadataBuilder, AscendMLAMetadataBuilder, AscendSFAMetadataBuilder):
        foreign.wrap(builder, "build", build_and_keep)


def _compile_whole_graphs_too() -> None:
    from vllm.compilation.backends import VllmBackend

    from ascend_compile.integrations.vllm.ascend.lift import note_attention_operands
    from ascend_compile.integrations.vllm.ascend.whole_graph import with_whole_graph
    from ascend_compile.integrations.vllm.compiler import Compiler

    def compile_both(compile_pieces: Original, backend: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        note_attention_operands(graph)
        compiled = compile_pieces(backend, graph, *args, **kwargs)
        if isinstance(compiler := foreign.read(foreign.read(backend, "compiler_manager"), "compiler"), Compiler):
            run = with_whole_graph(foreign.read(compiled, "optimized_call"), graph, compiler)
            foreign.replace(compiled, "optimized_call", run)
        return compiled

    foreign.wrap(VllmBackend, "__call__", compile_both)


def _check_routes_at_start_up() -> None:
    """Every rank measures its memory before its first step, and warms up before its first step with attention."""
    from vllm_ascend.worker.worker import NPUWorker

    from ascend_compile.integrations.vllm.ascend import startup_check
    from ascend_compile.integrations.vllm.config import wants_ascend
    from ascend_compile.integrations.vllm.engine_state import report_of

    def check_and_measure(measure: Original, worker: Any) -> Any:
        if wants_ascend(config := foreign.read(worker, "vllm_config")):
            startup_check.check_uncompiled_model(config)
            startup_check.drop_bad_kernels(config)
        return measure(worker)

    def check_and_warm_up(warm_up: Original, worker: Any) -> Any:
        if not wants_ascend(config := foreign.read(worker, "vllm_config")):
            return warm_up(worker)
        startup_check.drop_bad_routes(config)
        updates: list[int] = []
        token = _updates_of_captured_graphs.set(updates)
        try:
            times = warm_up(worker)
        finally:
            _updates_of_captured_graphs.reset(token)
        # What was really captured also covers attention that we were never shown.
        report_of(config).host_updates = max(updates, default=0)
        return times

    foreign.wrap(NPUWorker, "determine_available_memory", check_and_measure)
    foreign.wrap(NPUWorker, "compile_or_warm_up_model", check_and_warm_up)


def _build_static_kernels_as_it_warms_up() -> None:
    """By default vllm-ascend's compiler builds them, as each captured size first runs. Ours takes its place."""
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.compilation.static_kernel import initialize_static_kernel_runtime, prepare_static_kernels
    from vllm_ascend.worker.v2.aclgraph_utils import AscendGraphManagerMixin

    from ascend_compile.integrations.vllm.config import chooses_our_compiler

    def warm_up_and_build(warm_up: Original, manager: Any, run_a_step: Original) -> None:
        config, wanted = foreign.read(manager, "vllm_config"), get_ascend_config().ascend_compilation_config
        if chooses_our_compiler(config) and wanted.enable_static_kernel and wanted.enable_npugraph_ex:
            initialize_static_kernel_runtime(config)
            prepare_static_kernels(run_a_step, wanted)
        else:
            warm_up(manager, run_a_step)

    foreign.wrap(AscendGraphManagerMixin, "_warmup_for_capture", warm_up_and_build)


def _count_what_it_captures() -> None:
    """vllm-ascend captures, replays and updates the graphs, so `stats()` counts its calls."""
    from vllm_ascend.compilation.updatable_graph import UpdatableGraph

    def counting(counter: str, function: Original, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        count(counter)
        return result

    def end_and_count(end_capture: Original, graph: Any) -> None:
        counting("captures", end_capture, graph)
        _updates_of_captured_graphs.get([]).append(len(foreign.read(graph, "tasks")))

    def replay_and_count(replay: Original, graph: Any) -> None:
        replay(graph)
        # Our own graphs count themselves.
        count("replays", int(isinstance(graph, UpdatableGraph)))

    npu = foreign.read(torch, "npu")
    foreign.wrap(UpdatableGraph, "capture_end", end_and_count)
    foreign.wrap(npu.NPUGraph, "replay", replay_and_count)
    foreign.wrap(npu, "graph_task_update_begin", functools.partial(counting, "host_updates"))


@functools.cache
def _allocate_contiguous_caches_for_ge() -> None:
    """By default keys and values share one allocation, block by block. GE would copy such views at each step."""
    from vllm_ascend.attention import mla_v1
    from vllm_ascend.worker.v2 import attn_utils

    def requires_contiguous(original: Original, layer: Any, config: Any, *rest: Any) -> bool:
        return _uses_ge(config) or bool(original(layer, config, *rest))

    def supports_strided(original: Original, config: Any, *rest: Any) -> bool:
        return not _uses_ge(config) and bool(original(config, *rest))

    foreign.wrap(attn_utils, "requires_contiguous_pa_kv_cache", requires_contiguous)
    for module in (attn_utils, mla_v1):
        foreign.wrap(module, "supports_strided_mla_cache", supports_strided)


@functools.cache
def _run_ge_graphs_for_captured_ones() -> None:
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    from ascend_compile.integrations.vllm.ascend import ge_steps

    def capture(as_acl_graphs: Original, manager: Any, create_forward_fn: Original, *args: Any, **kwargs: Any) -> None:
        if _uses_ge(foreign.read(manager, "vllm_config")):
            ge_steps.compile_each_size(manager, create_forward_fn)
        else:
            as_acl_graphs(manager, create_forward_fn, *args, **kwargs)

    foreign.wrap(CudaGraphManager, "capture", capture)


def _uses_ge(config: Any) -> bool:
    from ascend_compile.integrations.vllm.config import chooses_our_compiler, options_of

    return chooses_our_compiler(config) and options_of(config).graph_mode == "ge"
