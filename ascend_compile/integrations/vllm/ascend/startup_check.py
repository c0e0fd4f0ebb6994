"""Never be worse than vllm-ascend: try each attention route and Triton kernel on this card before a graph takes it.

A route that fails to run, gives wrong numbers or is slower is dropped, and the next one is tried. Verdicts are kept in
the compile cache's folder. A route that one rank drops is dropped by all.
"""

import hashlib
import itertools
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.logger import init_logger

from ascend_compile import ops
from ascend_compile.compiler.cache import own_sources
from ascend_compile.diagnostics.verify_ops import wrong_numbers
from ascend_compile.foreign import read
from ascend_compile.integrations.vllm.ascend import race
from ascend_compile.integrations.vllm.ascend.adapter import AscendAdapter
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
from ascend_compile.registration import extensions_key
from ascend_compile.targets import packages
from ascend_compile.targets.lowering import LOWERINGS, Lowering
from ascend_compile.targets.npu.lowerings import flash
from ascend_compile.targets.npu.runtime.device import card_name, is_emulated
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
    verdicts = {name: _verdict(config, name, model, partial(wrong_numbers, kernels[name], model)) for name in kernels}
    for name, reason in _of_all_ranks(verdicts).items():
        _drop(config, name, reason, f"The kernel {name} is not used: it {reason}.")


def drop_bad_routes(config: VllmConfig) -> None:
    """Plan every layer, and plan again without each route that fails, until all that the plan names have passed."""
    if not uses_our_compiler(config) or options_of(config).attention_route != "auto":
        return
    engine, verdicts = Engine.of(config), dict[str, str | None]()
    while True:
        engine.plans.clear()
        for route, (forms, layers) in _planned_routes(config).items():
            for name, form in forms.items():
                if name not in verdicts and not verdicts.get(route):
                    model, races = _served(config, layers.values()), name == route
                    sizes = model, len(layers), race.timed_sizes(config), getattr(form.trial, "__name__", None)
                    judge = (
                        partial(_judge, form, [*layers.values()], config)
                        if races
                        else partial(wrong_numbers, [form], model)
                    )
                    verdicts[name] = _verdict(config, name, sizes, judge)
        failed = {name: why for name, why in _of_all_ranks(verdicts).items() if name not in engine.dropped_routes}
        if not failed:
            break
        for name, reason in failed.items():
            message = f"The attention route {name} is not used: it {reason}. The option attention_route can force it."
            _drop(config, name, reason, message)
    _drop_bad_fusion(config)


def _drop_bad_fusion(config: VllmConfig) -> None:
    """If attention fails with the KV write inside it, the two stay apart."""
    op, adapter, verdicts = ops.decode_attention, AscendAdapter(config), {}
    target = adapter.target(adapter.replayed)
    if target.has_lowering(op) and op.name not in target.options.disable_passes:
        form = target.lowerings(op)[0]
        model = _served(config, _planned_routes(config).get(form.name, ({}, {}))[1].values())
        verdicts[op.name] = _verdict(config, op.name, model, partial(wrong_numbers, [form], model))
    for name, reason in _of_all_ranks(verdicts).items():
        _drop(config, name, reason, f"Attention and its KV write stay two kernels: as one, it {reason}.")


def _served(config: VllmConfig, layers: Iterable[AscendLayer]) -> ServedModel:
    modules = [each.module for each in attention_layers(config) if each.op is ops.paged_attention]
    heads = tuple(sorted({(each.num_heads, each.num_kv_heads, each.head_size) for each in modules}))
    kinds, device = tuple(dict.fromkeys(each.kind() for each in layers)), str(config.device_config.device)
    settings = bool(config.quant_config), config.uniform_decode_query_len
    return ServedModel(config.model_config.dtype, device, heads, kinds, *settings)


def _judge(route: Lowering, layers: list[AscendLayer], config: VllmConfig) -> str | None:
    reason = wrong_numbers([route], _served(config, layers))
    # A wrong result is no rival, and the race has none for a part of the context.
    has_rival = not any(each.platform_fault() or each.op is ops.partial_latent_attention for each in layers)
    return reason or (race.lost_race(route, layers, config) if has_rival and not is_emulated() else None)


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


def _of_all_ranks(verdicts: dict[str, str | None]) -> dict[str, str]:
    world = get_world_group()
    gathered = [verdicts] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(gathered, verdicts, group=world.cpu_group)
    return {name: reason for rank in reversed(gathered) for name, reason in rank.items() if reason}


def _verdict(config: VllmConfig, name: str, sizes: Any, trial: Callable[[], str | None]) -> str | None:
    """Why the route must be dropped, if it must. `sizes` is all of the model that the trial depends on."""
    versions = [each.installed_version() for each in (packages.TORCH_NPU, packages.TRITON, flash.PACKAGE)]
    key = repr((own_sources(), extensions_key(), card_name(), is_emulated(), versions, name, sizes))
    folder = None if extensions_key() is None else options_of(config).cache_dir
    path = folder and folder / "attention_routes" / hashlib.sha256(key.encode()).hexdigest()
    try:
        if path and path.exists():
            verdict: str | None = json.loads(path.read_bytes())
            return verdict
    except (OSError, ValueError) as error:
        logger.warning("ascend_compile checks %s again, since its verdict cannot be read: %s", name, error)
    try:
        with torch.inference_mode():
            verdict = trial()
    except torch.OutOfMemoryError:
        # That says nothing lasting about the route.
        return "could not be checked, because the card's memory is full"
    except Exception as error:
        # Triton's compiler and the card raise errors of many classes. The caller reports this one.
        verdict = f"failed to compile or run ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
    if path:
        _store(path, verdict)
    return verdict


def _store(path: Path, verdict: str | None) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(verdict, file)
        Path(file.name).replace(path)
    except OSError as error:
        logger.warning("ascend_compile will check its kernels again at the next start: %s", error)
