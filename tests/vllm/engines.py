"""Start the real engine in this process, and judge what it gives."""

import contextlib
import gc
import random

import tokenizers
import torch
import transformers
from torch.utils._pytree import tree_leaves

from tests.support import counting, poison
from tests.vllm.quick_start import collecting_quickly, starting_quickly

ASCEND = {"backend": "ascend"}


@contextlib.contextmanager
def engine(model, **settings):
    from vllm import LLM

    defaults = {
        "dtype": "float32",
        "max_model_len": 128,
        "max_num_seqs": 4,
        "block_size": 16,
        "skip_tokenizer_init": True,
        "compilation_config": ASCEND,
        "disable_log_stats": False,
    }
    with starting_quickly():
        llm = LLM(str(model), **{**defaults, **settings})
    try:
        poison_caches(llm)
        yield llm
    finally:
        with collecting_quickly():
            llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()


def poison_caches(llm):
    """NaN in every slot and state that no request has written. Only workers in this process are reached."""
    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        for cache in tree_leaves(getattr(layer, "kv_cache", ())):
            with torch.inference_mode():
                cache.fill_(torch.nan) if cache.is_floating_point() else cache.view(torch.uint8).fill_(0xFF)


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def word_tokenizer(*special, words=()):
    """256 words. Those that are not given are named after their token, as in w9."""
    vocabulary = ["w0", "<s>", "</s>", *special, *words]
    vocabulary += [f"w{index}" for index in range(len(vocabulary), 256)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(vocabulary)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    marks = {"pad_token": "</s>", "bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": list(special)}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks)


def report(llm):
    return llm.collective_rpc("ascend_report")[0]


def metric(llm, name):
    (value,) = [each.value for each in llm.get_metrics() if each.name == f"vllm:{name}"]
    return value


def workload(vocabulary, count=8, seed=0):
    """Requests of (first step, prompt, new tokens). Half share a prefix of two blocks."""
    draw = random.Random(seed)
    prefix = [draw.randrange(3, vocabulary) for _ in range(32)]
    prompts = [
        prefix * (index % 2) + [draw.randrange(3, vocabulary) for _ in range(length)]
        for index in range(count)
        for length in [draw.choice([1, 2, 9, 23])]
    ]
    return [(2 * index, prompt, draw.randrange(20, 60)) for index, prompt in enumerate(prompts)]


def serve(llm, requests, adapters=None, **sampling):
    """Each request's (prompt, completion). Steps by hand, with NaN over the graphs' scratch memory each time."""
    from vllm import SamplingParams

    from ascend_compile.targets.cpu.graph import shared_pool

    core, finished, step = llm.llm_engine, {}, 0
    while len(finished) < len(requests):
        for index, (start, prompt, tokens) in enumerate(requests):
            if start == step:
                settings = {"temperature": 0, "max_tokens": tokens, "logprobs": 5, "ignore_eos": True, **sampling}
                core.add_request(
                    str(index),
                    {"prompt_token_ids": prompt},
                    SamplingParams(**settings),
                    lora_request=adapters and adapters[index],
                )
        poison(shared_pool((0, 0)))
        outputs = core.step() if core.has_unfinished_requests() else []
        finished.update((int(output.request_id), output.outputs[0]) for output in outputs if output.finished)
        step += 1
    return [(prompt, finished[index]) for index, (_, prompt, _) in enumerate(requests)]


def logprobs(model, prompt, completion):
    return (
        model(torch.tensor([prompt + list(completion.token_ids)]))
        .logits[0, len(prompt) - 1 : -1]
        .double()
        .log_softmax(-1)
    )


def errors(served, model, other=None):
    """How far each reported log-probability is from `model`'s; or, given `other`, how far that model's are."""
    found = []
    for prompt, completion in served:
        expected = logprobs(model, prompt, completion)
        others = logprobs(other, prompt, completion) if other else None
        for step, reported in enumerate(completion.logprobs):
            found += [
                (others[step, token] if other else entry.logprob) - expected[step, token]
                for token, entry in reported.items()
            ]
    return torch.stack(found).abs()


def assert_matches(served, model, tolerance=2e-3):
    assert errors(served, model).max() < tolerance


def assert_replays_and_matches(llm, model, requests=None):
    """Gives the counters' movement."""
    with counting() as counts:
        served = serve(llm, requests or workload(256, 6))
    assert_matches(served, model)
    assert counts["replays"] > 15
    assert counts["compiles"] == counts["captures"] == counts["host_updates"] == 0
    assert report(llm)["fallbacks"] == []
    return served, counts
