"""The real vLLM and vllm-ascend on the emulated card. Each engine has a process of its own, as vllm-ascend needs."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import random
import sys
from collections import Counter
from pathlib import Path

import cloudpickle
import torch

import ascend_compile
from ascend_compile import emulator
from tests.models import tiny
from tests.npu.ties import RANKED_TOKENS, ranked_prompt, without_ties
from tests.vllm.engines import errors
from tests.vllm.quick_start import collecting_quickly, starting_quickly

FLASH_PACKAGE = str(Path(__file__).with_name("flash_package"))
# Wrong attention moves a log-probability by several times this, as the controls show.
TOLERANCE = 0.1

_SIZES = {"head_dim": 128, "initializer_range": 0.08, "max_position_embeddings": 32768}
# The smallest that npu_mla_prolog_v3 takes.
_MLA_SIZES = {
    "hidden_size": 1024,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "first_k_dense_replace": 2,
    "head_dim": 64,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "initializer_range": 0.03,
}
_SPARSE_SIZES = _MLA_SIZES | {
    "index_topk": 64,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "vocab_size": RANKED_TOKENS.stop,
}
_processes = multiprocessing.get_context("forkserver")
# Imports are half of a start-up, so one process makes them for all.
_processes.set_forkserver_preload(["tests.npu.preloaded"])


def model_of(family, **sizes):
    own = {"deepseek_v3": _MLA_SIZES, "deepseek_v32": _SPARSE_SIZES, "glm_moe_dsa": _SPARSE_SIZES}.get(family, {})
    model = tiny(family, torch.bfloat16, **_SIZES | own | sizes)
    return without_ties(model) if own else model


def in_a_process(function):
    """The function gives what can be pickled, or fails by an assertion."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        call = cloudpickle.dumps((function.__module__, function.__name__, args, kwargs))
        with concurrent.futures.ProcessPoolExecutor(1, _processes) as executor:
            return executor.submit(_call, call).result()

    return run


def _call(call):
    module, name, args, kwargs = cloudpickle.loads(call)
    __import__(module)
    torch.set_num_threads(1)
    with torch.no_grad():
        return getattr(sys.modules[module], name).__wrapped__(*args, **kwargs)


@contextlib.contextmanager
def engine(model, folder, *, options=None, compilation=None, **settings):
    """vllm-ascend allocates the caches as it does by default. `model` becomes float32, to judge the answers."""
    from vllm import LLM

    if not (folder / "model").exists():
        model.save_pretrained(folder / "model")
    model.float()
    # vllm-ascend writes files where it runs.
    os.chdir(folder)
    # The race has its own tests, and its host updates would be in the card's record.
    options = {"cache_dir": str(folder / "cache"), "race": False, **(options or {})}
    defaults = {
        "skip_tokenizer_init": True,
        "max_model_len": 32768,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 160,
        "disable_log_stats": False,
        "compilation_config": {
            "backend": "ascend",
            "inductor_compile_config": {"ascend": options},
            **(compilation or {}),
        },
    }
    if FLASH_PACKAGE in sys.path:
        # That package's offsets are 32-bit, and a model of two layers would get a larger cache for each.
        defaults["num_gpu_blocks_override"] = 2048
    with starting_quickly():
        llm = LLM(str(folder / "model"), **defaults | settings)
    try:
        yield llm
    finally:
        with collecting_quickly():
            llm.llm_engine.engine_core.shutdown()


# (prompt, answer) lengths. The batch shrinks through padded sizes, prompts are cut in two, an answer crosses a page,
# and the second round's long prompt has a cached prefix.
ROUNDS = [[(9, 10), (1, 8), (124, 7), (270, 5), (30, 3)], [(270, 3), (1, 3)]]


def random_prompt(size):
    return random.Random(size).choices(range(3, 256), k=size)


def generate(llm, rounds=ROUNDS, prompt_of=None):
    """Each request's (prompt, completion)."""
    from vllm import SamplingParams

    prompt_of = prompt_of or (
        ranked_prompt if hasattr(llm.model_config.hf_text_config, "index_topk") else random_prompt
    )
    served = []
    for requests in rounds:
        prompts = [prompt_of(size) for size, _ in requests]
        settings = [SamplingParams(temperature=0, max_tokens=size, ignore_eos=True, logprobs=3) for _, size in requests]
        outputs = llm.generate([{"prompt_token_ids": each} for each in prompts], settings, use_tqdm=False)
        served += [(prompt, output.outputs[0]) for prompt, output in zip(prompts, outputs, strict=True)]
    return served


def worst_error(served, model):
    return float(errors(served, model).nan_to_num(torch.inf).max())


@contextlib.contextmanager
def counted():
    """Gives a counter of the card's events, and of each kernel that it replayed. `stats()` must agree with it."""
    seen, before = Counter(), ascend_compile.stats()
    with emulator.recording() as events:
        yield seen
    seen.update(event.kind for event in events)
    seen.update(event.name for event in events if event.kind == "replayed_launch")
    moved = {name: count - before[name] for name, count in ascend_compile.stats().items()}
    assert (moved["replays"], moved["host_updates"]) == (seen["replay"], seen["host_update"])
    assert moved["compiles"] == moved["captures"] == seen["capture"] == 0


def launches_of_a_layer(llm):
    """What a replayed decode step launches from the first layer's attention to the second's."""
    with emulator.recording() as events:
        generate(llm, [[(3, 3)]])
    last_replay = max(index for index, event in enumerate(events) if event.kind == "replay")
    names = [event.name for event in events[last_replay:] if event.kind == "replayed_launch"]
    first, second = (index for index, name in enumerate(names) if name == "triton::attend_tiles")
    return names[first:second]


def mla_block(layer):
    """Of `launches_of_a_layer`, those from one norm to the next that hold attention."""
    first_norm, second_norm = (index for index, name in enumerate(layer) if "add_rms_norm" in name)
    return layer[second_norm + 1 :] + layer[:first_norm]


def assert_decodes_with_no_host_update(llm, model, route="triton_attention", **workload):
    """Gives the report and the card's events."""
    with counted() as seen:
        served = generate(llm, **workload)
    (report,) = llm.collective_rpc("ascend_report")
    assert (error := worst_error(served, model)) < TOLERANCE, error
    assert seen["host_update"] == report["host_updates"] == 0 and seen["replay"] >= 5, report
    assert route is None or any(name.endswith(route) for name in report["routes"]), report["routes"]
    assert report["fallbacks"] == [], report["fallbacks"]
    return report, seen
