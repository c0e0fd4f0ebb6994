"""Try each attention route and Triton kernel on this card before a graph takes it.

A route that fails to run or gives wrong numbers is dropped, and the next one is tried. Speed is for `steps/race.py`.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

from ascend_compile import ops
from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend import verdicts
from ascend_compile.integrations.vllm.ascend.adapter import AscendAdapter
from ascend_compile.integrations.vllm.ascend.kernel_trials import wrong_in_a_graph
from ascend_compile.integrations.vllm.ascend.layers import AscendLayer, attention_layers
from ascend_compile.integrations.vllm.config import (
    BATCH_INVARIANCE,
    options_of,
    uses_our_compiler,
    wants_ascend,
    why_uncompiled,
)
from ascend_compile.integrations.vllm.engine import Engine, fall_back
from ascend_compile.integrations.vllm.hooks import Original
from ascend_compile.integrations.vllm.layers import wrong_results
from ascend_compile.integrations.vllm.plan import plan_of
from ascend_compile.targets import packages
from ascend_compile.targets.lowering import LOWERINGS, Lowering
from ascend_compile.targets.npu.lowerings.combine import finalize_routing
from ascend_compile.targets.served import PAGED_ATTENTIONS, ServedModel

logger = init_logger(f"vllm.{__name__}")

_NEED_CACHES = (*PAGED_ATTENTIONS, ops.decode_attention)


def check_and_measure(measure: Original, worker: Any) -> Any:
    if wants_ascend(config := read(worker, "vllm_config")):
        _check_uncompiled_model(config)
        drop_bad_kernels(config)
    return measure(worker)


def check_and_warm_up(warm_up: Original, worker: Any) -> Any:
    if wants_ascend(config := read(worker, "vllm_config")):
        drop_bad_routes(config)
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


def drop_bad_kernels(config: VllmConfig) -> None:
    """Those that are not attention. They need no KV cache, and graphs without attention are compiled first."""
    if not uses_our_compiler(config) or packages.TRITON.why_unusable():
        return
    model, kernels = _served(config, ()), defaultdict(list)
    for each in (each for each in LOWERINGS if each.package == packages.TRITON and each.op not in _NEED_CACHES):
        kernels[each.name].append(each)
    # vllm-ascend does not call this operator, so nothing else vouches for it.
    if config.compilation_config.static_all_moe_layers:
        kernels[finalize_routing.__name__] = [each for each in LOWERINGS if each.function is finalize_routing]
    for name, reason in _failures(config, {name: (forms, model) for name, forms in kernels.items()}).items():
        _drop(config, name, reason, f"The kernel {name} is not used: it {reason}.")


def drop_bad_routes(config: VllmConfig) -> None:
    """Plan every layer, and plan again without each route that fails, until all that the plan names have passed."""
    if not uses_our_compiler(config) or options_of(config).attention_route != "auto":
        return
    engine, tried = Engine.of(config), set[str]()
    while True:
        engine.plans.clear()
        routes, failed = _planned_routes(config), dict[str, str]()
        # A route's other forms are worth trying only once its first has passed.
        for is_first in (True, False):
            trials = {
                name: ([form], _served(config, layers.values()))
                for route, (forms, layers) in routes.items()
                for name, form in forms.items()
                if (name == route) == is_first and name not in tried and route not in failed
            }
            tried |= trials.keys()
            failed |= _failures(config, trials)
        if not failed:
            break
        for name, reason in failed.items():
            message = f"The attention route {name} is not used: it {reason}. The option attention_route can force it."
            _drop(config, name, reason, message)
    _drop_bad_fusion(config)


def _drop_bad_fusion(config: VllmConfig) -> None:
    """If attention fails with the KV write inside it, the two stay apart."""
    op, adapter, trials = ops.decode_attention, AscendAdapter(config), {}
    target = adapter.target(adapter.replayed)
    if target.has_lowering(op) and op.name not in target.options.disable_passes:
        form = target.lowerings(op)[0]
        model = _served(config, _planned_routes(config).get(form.name, ({}, {}))[1].values())
        trials[op.name] = [form], model
    for name, reason in _failures(config, trials).items():
        _drop(config, name, reason, f"Attention and its KV write stay two kernels: as one, it {reason}.")


def _served(config: VllmConfig, layers: Iterable[AscendLayer]) -> ServedModel:
    modules = [each.module for each in attention_layers(config) if each.op is ops.paged_attention]
    heads = tuple(sorted({(each.num_heads, each.num_kv_heads, each.head_size) for each in modules}))
    kinds, device = tuple(dict.fromkeys(each.kind() for each in layers)), str(config.device_config.device)
    settings = bool(config.quant_config), config.uniform_decode_query_len, config.scheduler_config.max_num_seqs
    return ServedModel(config.model_config.dtype, device, heads, kinds, *settings)


def _drop(config: VllmConfig, name: str, reason: str, message: str) -> None:
    Engine.of(config).dropped_routes[name] = f"was dropped at start-up: it {reason}"
    fall_back(config, name, f"{name} was dropped at start-up: it {reason}")
    logger.warning("ascend_compile: %s", message)
    Engine.of(config).report.note(message)


def _planned_routes(config: VllmConfig) -> dict[str, tuple[dict[str, Lowering], dict[str, AscendLayer]]]:
    """Each with its forms by name, of which the first has the route's, and the layers that take it in some step."""
    routes: dict[str, tuple[dict[str, Lowering], dict[str, AscendLayer]]] = {}
    # A draft model's routes may differ from the main model's, and nothing here tells their layers apart.
    for is_main_model in (False, True) if config.speculative_config else (True,):
        adapter = AscendAdapter(config, is_main_model=is_main_model)
        for variant, layer in itertools.product(adapter.variants(), attention_layers(config)):
            if (
                layer.cache_owner
                and variant.options.graph_mode != "ge"
                and (plan := plan_of(adapter, variant, layer)).is_ours
            ):
                target = adapter.target(variant)
                form = next(each for each in target.lowerings(layer.op) if each.name == plan.route)
                forms, layers = routes.setdefault(plan.route, ({plan.route: form}, {}))
                layers[layer.name] = layer
                if form.trial is not forms[plan.route].trial:
                    forms.setdefault(target.name_of_form(plan.route), form)
    return routes


def _failures(config: VllmConfig, trials: Mapping[str, tuple[list[Lowering], ServedModel]]) -> dict[str, str]:
    runs = {}
    for name, (forms, model) in trials.items():
        kinds = [getattr(each.trial, "__name__", None) for each in forms]
        runs[name] = (model, kinds), partial(wrong_in_a_graph, forms, model)
    return verdicts.failures(options_of(config).cache_dir, runs)
