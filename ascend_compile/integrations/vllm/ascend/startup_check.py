"""Try on this card every kernel that the engine's graphs will launch, before any of them does.

A kernel that fails to run or gives wrong numbers is dropped, and its graphs are compiled without it. Speed is for
`steps/race.py`.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm_ascend.ops.activation import AscendSwigluOAIAndMul

from ascend_compile import foreign, ops
from ascend_compile.diagnostics.verify_ops import error_of, wrong_numbers
from ascend_compile.integrations.vllm.ascend import verdicts
from ascend_compile.integrations.vllm.ascend.kernel_trials import wrong_in_a_graph
from ascend_compile.integrations.vllm.ascend.layers import attention_layers
from ascend_compile.integrations.vllm.config import (
    BATCH_INVARIANCE,
    options_of,
    uses_our_compiler,
    wants_ascend,
    why_uncompiled,
)
from ascend_compile.integrations.vllm.engine import STOCK_ATTENTION, Engine, fall_back
from ascend_compile.integrations.vllm.hooks import Original
from ascend_compile.integrations.vllm.layers import wrong_results
from ascend_compile.integrations.vllm.rehearsal import Rehearsal, ServedCall
from ascend_compile.ops.definition import TOLERANCE
from ascend_compile.targets.npu.lowerings.combine import finalize_routing
from ascend_compile.targets.served import PAGED_ATTENTIONS

logger = init_logger(f"vllm.{__name__}")

# vllm-ascend launches these on the same weights.
_STOCK_S_OWN = (ops.linear, ops.int8_linear, ops.prepared_mla_prolog, ops.linear_all_reduce, ops.linear_reduce_scatter)


def is_checked(config: VllmConfig) -> bool:
    return wants_ascend(config) and uses_our_compiler(config)


def check_and_measure(measure: Original, worker: Any) -> Any:
    if wants_ascend(config := foreign.read(worker, "vllm_config")):
        _check_uncompiled_model(config)
    if not is_checked(config):
        return measure(worker)
    _try_operators_of_experts(config)
    available = rehearse(config, partial(measure, worker))
    # A graph derives its weights as it first runs, and the KV cache must leave room for them.
    return measure(worker) if options_of(config).freeze_weights else available


def check_and_warm_up(warm_up: Original, worker: Any) -> Any:
    if is_checked(config := foreign.read(worker, "vllm_config")):
        rehearse(config, partial(reach_every_graph, worker.model_runner))
    times, engine = warm_up(worker), Engine.of(config)
    engine.report.host_updates = engine.most_host_updates
    return times


def _check_uncompiled_model(config: VllmConfig) -> None:
    """It runs as in stock vllm-ascend, which must then compute it rightly."""
    if not (reason := why_uncompiled(config)):
        return
    for layer in attention_layers(config):
        if fault := layer.platform_fault():
            raise wrong_results(layer.name, fault, reason)
    if reason == BATCH_INVARIANCE:
        fall_back(config, "the whole model", f"stays vllm-ascend's own: {reason}")


def reach_every_graph(runner: Any) -> None:
    """Pieces have been compiled already, unless they have lost a kernel since."""
    engine, dummy_step = Engine.of(runner.vllm_config), foreign.read(runner, "_dummy_run")
    for contender in (None, STOCK_ATTENTION) if engine.dropped_routes else (None,):
        with foreign.replaced(engine, contender=contender):
            dummy_step(runner.decode_query_len, uniform_decode=True, skip_eplb=True)


def rehearse(config: VllmConfig, step: Callable[[], Any]) -> Any:
    """Repeat the step until all that it has compiled has passed. Every rank repeats it as often."""
    engine, rehearsal = Engine.of(config), Rehearsal()
    while True:
        with foreign.replaced(engine, rehearsal=rehearsal):
            result = step()
        calls, rehearsal.untried = rehearsal.untried, []
        if not try_calls(config, calls):
            break
        engine.plans.clear()
    for publish in rehearsal.reports.values():
        publish()
    return result


def try_calls(config: VllmConfig, calls: list[ServedCall]) -> bool:
    """Whether a kernel has been dropped."""
    by_kernel: dict[str, dict[str, ServedCall]] = defaultdict(dict)
    for each in filter(_needs_a_trial, calls):
        form = vars(each.target)["longest_query"], each.most_requests
        by_kernel[each.kernel][repr((each.call, form if "block_table" in each.op.parameters else None))] = each
    device = config.device_config.device
    trials = {name: (sorted(own), partial(wrong_in_a_graph, own.values(), device)) for name, own in by_kernel.items()}
    return _drop_failures(config, trials)


def _needs_a_trial(served: ServedCall) -> bool:
    """A user who forces a route takes it as it is. What only GE can run is compiled by GE."""
    op, options = served.op, served.target.options
    is_forced = options.attention_route != "auto" and op in (*PAGED_ATTENTIONS, ops.decode_attention)
    can_launch = any(each.name == served.call.route and "eager" in each.modes for each in served.target.lowerings(op))
    return op.is_built_in and op not in _STOCK_S_OWN and not is_forced and (can_launch or options.graph_mode != "ge")


def _try_operators_of_experts(config: VllmConfig) -> None:
    """A block of experts that stays vllm-ascend's calls these two where no graph shows them."""
    compilation, dtype, device = config.compilation_config, config.model_config.dtype, config.device_config.device
    blocks = [compilation.static_forward_context[name].moe_config for name in compilation.static_all_moe_layers]
    swiglu = AscendSwigluOAIAndMul.swiglu_oai_forward

    def combine() -> str | None:
        samples = (
            [each.to(device) if torch.is_tensor(each) else each for each in args]
            for args in ops.combine_experts.samples(dtype)
        )
        calls = (ops.Call(ops.combine_experts, tuple(args)) for args in samples)
        return next(filter(None, (wrong_numbers(each, finalize_routing) for each in calls)), None)

    def activate() -> str | None:
        x = torch.linspace(-9, 9, 5 * 256).view(5, -1).to(device, dtype)
        is_right = error_of(swiglu(x), inspect.unwrap(swiglu)(x).cpu()) <= TOLERANCE[dtype]
        return None if is_right else "gives wrong numbers"

    trials = {finalize_routing.__name__: (dtype, combine)} if blocks else {}
    if any(each.activation.name == "SWIGLUOAI" for each in blocks):
        trials["npu_clipped_swiglu"] = dtype, activate
    _drop_failures(config, trials)
    if "npu_clipped_swiglu" in Engine.of(config).dropped_routes:
        foreign.replace(AscendSwigluOAIAndMul, "swiglu_oai_forward", inspect.unwrap(swiglu))


def _drop_failures(config: VllmConfig, trials: Mapping[str, tuple[Any, verdicts.Trial]]) -> bool:
    engine, failures = Engine.of(config), verdicts.failures(options_of(config).cache_dir, trials)
    for name, reason in failures.items():
        engine.dropped_routes[name] = f"was dropped at start-up: it {reason}"
        fall_back(config, name, f"{name} {engine.dropped_routes[name]}")
        logger.warning("ascend_compile: %s", message := f"The kernel {name} is not used: it {reason}.")
        engine.report.note(message)
    return bool(failures)
