"""Configure the engine of a serve command as one rank that has no weights, no tokenizer and no peer."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ascend_compile import foreign
from ascend_compile.emulator.activity import SLOW_KERNELS_VARIABLE
from ascend_compile.tools.compare.flags import engine_arguments, engine_config
from ascend_compile.tools.compare.steps import Step, checked_steps
from ascend_compile.tools.compare.workload import Side, Workload


def config_without_weights(workload: Workload, side: Side, scratch: Path) -> Any:
    # The card that counts is this process's.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from ascend_compile.tools.compare import dummy_weights, lone_rank, quick_start

    arguments = engine_arguments(workload, side, scratch)
    arguments.skip_tokenizer_init = True
    dummy_weights.use_in(arguments)
    # The real machine's cards, cores and memory have no bearing on the emulated card.
    arguments.device_ids, arguments.numa_bind, arguments.kv_cache_memory_bytes = None, False, None
    arguments.numa_bind_nodes = arguments.numa_bind_cpus = None
    arguments.additional_config["enable_cpu_binding"] = False
    _do_without_media(arguments)
    quick_start.leave_out_what_no_step_needs(arguments)
    config = engine_config(arguments)
    lone_rank.stand_for_all(config)
    steps = checked_steps(workload, config)
    if side == "ours":
        _trust_our_kernels()
        quick_start.compile_only_what_serves(steps, config)
    if not config.cache_config.num_gpu_blocks_override:
        _size_the_cache_for(steps)
    return config


def _size_the_cache_for(steps: Sequence[Step]) -> None:
    """The card has room for any model, and a cache that filled it would have millions of blocks."""
    from vllm.v1.engine import core

    def plan_with_enough(plan: Callable[..., Any], config: Any, layers: Any, memory: Any, groups: Any) -> Any:
        def blocks_of_a_request(positions: int) -> int:
            with mock.patch.object(config.model_config, "max_model_len", positions):
                return sum(each.max_allocated_blocks_per_request(config) for each in groups)

        # vLLM refuses a cache that could not hold the longest request.
        blocks = blocks_of_a_request(config.model_config.max_model_len)
        blocks += sum(step.requests * (blocks_of_a_request(step.context) + 2) for step in steps)
        config.cache_config.num_gpu_blocks_override = 4 * blocks
        return plan(config, layers, memory, groups)

    foreign.wrap(core, "get_kv_cache_configs", plan_with_enough)


def _trust_our_kernels() -> None:
    """The start-up check would find every kernel wrong, since none computes."""
    from ascend_compile.integrations.vllm.ascend import startup_check
    from ascend_compile.integrations.vllm.ascend.steps import startup

    foreign.replace(startup_check, "is_checked", lambda _: False)
    # It compiles the model once more, so it is for a card whose kernels of ours were made slow.
    if SLOW_KERNELS_VARIABLE not in os.environ:
        foreign.replace(startup, "race", lambda *_: [])


def _do_without_media(arguments: Any) -> None:
    """A multimodal model keeps its towers and its path for embeddings. Its processor would need a tokenizer."""
    from vllm.multimodal import MULTIMODAL_REGISTRY, encoder_budget
    from vllm.renderers import TokenizeParams

    def no_processor(model_config: Any, **_: Any) -> Any:
        info = MULTIMODAL_REGISTRY.get_processing_info(model_config)
        vars(info)["default_tok_params"] = TokenizeParams(max_total_tokens=model_config.max_model_len)
        return SimpleNamespace(info=info)

    arguments.skip_mm_profiling, arguments.mm_processor_cache_gb = True, 0
    foreign.replace(MULTIMODAL_REGISTRY, "create_processor", no_processor)
    foreign.replace(encoder_budget, "get_mm_max_toks_per_item", lambda *_, mm_counts, **__: dict(mm_counts))
