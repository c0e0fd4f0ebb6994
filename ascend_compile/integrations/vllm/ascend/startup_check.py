"""Never be worse than vllm-ascend: try each attention route and Triton kernel on this card before a graph takes it.

A route that fails to run, gives wrong numbers or is slower is dropped, and the next one is tried. Verdicts are kept in
the compile cache's folder. A route that one rank drops is dropped by all.
"""

import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.logger import init_logger

from ascend_compile.compiler.cache import own_sources
from ascend_compile.integrations.vllm.ascend import kernel_trials, route_trials
from ascend_compile.integrations.vllm.ascend.adapter import AscendAdapter
from ascend_compile.integrations.vllm.ascend.layers import AscendLayer, attention_layers
from ascend_compile.integrations.vllm.ascend.state import AscendState
from ascend_compile.integrations.vllm.config import BATCH_INVARIANCE, uses_our_compiler, why_uncompiled
from ascend_compile.integrations.vllm.engine_state import fall_back, report_of
from ascend_compile.integrations.vllm.layers import wrong_results
from ascend_compile.registration import extensions_key
from ascend_compile.targets import packages
from ascend_compile.targets.lowering import Lowering
from ascend_compile.targets.npu.lowerings import flash
from ascend_compile.targets.npu.runtime.device import card_name, is_emulated

logger = init_logger(f"vllm.{__name__}")


def check_uncompiled_model(config: VllmConfig) -> None:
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
    adapter = AscendAdapter(config)
    if not uses_our_compiler(config) or packages.TRITON.why_unusable():
        return
    sizes = config.model_config.dtype, kernel_trials.head_shapes(config)
    verdicts = {
        forms[0].name: _cached_verdict(adapter, forms[0], sizes, partial(kernel_trials.wrong_numbers, forms, config))
        for forms in kernel_trials.kernels_for(config)
    }
    for name, reason in _of_all_ranks(verdicts).items():
        _drop(config, name, reason, f"The kernel {name} is not used: it {reason}.")


def drop_bad_routes(config: VllmConfig) -> None:
    adapter = AscendAdapter(config)
    if not uses_our_compiler(config) or adapter.options.attention_route != "auto":
        return
    layers = [each for each in attention_layers(config) if each.cache_owner and not each.lasting_refusal()]
    verdicts: dict[str, str | None] = {}
    dropped = AscendState.of(config).dropped_routes
    while True:
        for route, served in _chosen_routes(config, layers).values():
            if route.name not in verdicts:
                sizes = sorted(Counter(map(route_trials.describe, served)).items()), route_trials.timed_sizes(config)
                verdicts[route.name] = _cached_verdict(
                    adapter, route, sizes, partial(route_trials.judge, route, served, config)
                )
        newly_dropped = {name: why for name, why in _of_all_ranks(verdicts).items() if name not in dropped}
        if not newly_dropped:
            return
        for name, reason in newly_dropped.items():
            message = f"The attention route {name} is not used: it {reason}. The option attention_route can force it."
            _drop(config, name, reason, message)


def _drop(config: VllmConfig, name: str, reason: str, message: str) -> None:
    AscendState.of(config).dropped_routes[name] = f"was dropped at start-up: it {reason}"
    fall_back(config, name, f"{name} was dropped at start-up: it {reason}")
    logger.warning("ascend_compile: %s", message)
    report_of(config).note(message)


def _chosen_routes(config: VllmConfig, layers: list[AscendLayer]) -> dict[str, tuple[Lowering, list[AscendLayer]]]:
    """Each route that some variant would take, given those that are dropped so far, with the layers that take it."""
    chosen: dict[str, tuple[Lowering, list[AscendLayer]]] = {}
    # A draft model's routes may differ from the main model's, and nothing here tells their layers apart.
    for is_main_model in (False, True) if config.speculative_config else (True,):
        adapter = AscendAdapter(config, is_main_model=is_main_model)
        for variant in (each for each in adapter.variants() if each.options.graph_mode != "ge"):
            target = adapter.target(variant)
            for layer in layers:
                if variant.keeps_platform_attention and not layer.platform_fault():
                    continue
                route = target.choose(route_trials.largest_call(layer, variant.most_tokens))
                if not isinstance(route, str) and not layer.reason_against(route):
                    served = chosen.setdefault(route.name, (route, []))[1]
                    served += [layer] * all(layer is not each for each in served)
    return chosen


def _of_all_ranks(verdicts: dict[str, str | None]) -> dict[str, str]:
    world = get_world_group()
    gathered = [verdicts] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(gathered, verdicts, group=world.cpu_group)
    return {name: reason for rank in reversed(gathered) for name, reason in rank.items() if reason}


def _cached_verdict(adapter: AscendAdapter, route: Lowering, sizes: Any, trial: Callable[[], str | None]) -> str | None:
    """Why the route must be dropped, if it must. `sizes` is all of the model that the trial depends on."""
    versions = [each.installed_version() for each in (packages.TORCH_NPU, packages.TRITON, flash.PACKAGE)]
    key = repr((own_sources(), extensions_key(), card_name(), is_emulated(), versions, route.name, sizes))
    folder = None if extensions_key() is None else adapter.options.cache_dir
    path = folder and folder / "attention_routes" / hashlib.sha256(key.encode()).hexdigest()
    try:
        if path and path.exists():
            verdict: str | None = json.loads(path.read_bytes())
            return verdict
    except (OSError, ValueError) as error:
        logger.warning("ascend_compile checks %s again, since its verdict cannot be read: %s", route.name, error)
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
