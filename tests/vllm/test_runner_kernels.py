"""Our forms of the model runner's Triton kernels, against the originals in Triton's interpreter."""

import importlib

import pytest
import torch

from tests.models import tiny
from tests.vllm.engines import engine, saved, serve, workload


def clones(args):
    return [each.clone() if isinstance(each, torch.Tensor) else each for each in args]


def test_each_kernel_writes_what_the_original_writes_in_a_real_run(tmp_path, monkeypatch):
    model = tiny("gemma3_text", sliding_window=16, layer_types=["sliding_attention", "full_attention"])
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    with engine(
        saved(model, tmp_path), enforce_eager=True, max_num_batched_tokens=24, speculative_config=speculation
    ) as llm:
        from vllm.triton_utils.dispatcher import _registry

        from ascend_compile.integrations.vllm.cpu_platform.launcher import Launcher

        runner = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner
        # Some kernels are given these by address.
        tables = [*runner.block_tables.input_block_tables, *(table.gpu for table in runner.block_tables.block_tables)]
        originals = {
            ours: (name, original) for name, (original, ours) in _registry.items() if isinstance(ours, Launcher)
        }
        compared, run_ours = set(), Launcher._run

        def run_both(launcher, grid, *args, **constants):
            name, original = originals[launcher]
            tensors = [each for each in (*args, *tables) if isinstance(each, torch.Tensor)]
            before = clones(tensors)
            original[grid](*args, **constants)
            expected = clones(tensors)
            for tensor, old in zip(tensors, before, strict=True):
                tensor.copy_(old)
            run_ours(launcher, grid, *args, **constants)
            torch.testing.assert_close(tensors, expected, msg=lambda text: f"{name}: {text}", equal_nan=True)
            compared.add(name.rpartition(".")[2])

        monkeypatch.setattr(Launcher, "_run", run_both)
        requests = [(start, prompt + prompt[-3:] * 2, 6) for start, prompt, _ in workload(256, count=3)]
        shaped = {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.1}
        serve(
            llm,
            requests,
            prompt_logprobs=1,
            repetition_penalty=1.2,
            allowed_token_ids=list(range(3, 40)),
            min_tokens=3,
            stop_token_ids=[5],
        )
        serve(llm, requests[:2], **shaped)
    assert compared >= {name.rpartition(".")[2] for name, _ in originals.values()} - DIRECTLY_TESTED


DIRECTLY_TESTED = {
    "_min_p_kernel",
    "_bad_words_kernel",
    "_apply_grammar_bitmask_kernel",
    "_fill_logprob_token_ids_kernel",
    "_post_update_num_computed_tokens_kernel",
}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def direct_calls():
    logits, states = torch.randn(3, 70), ints(1, 1, 0)
    yield "sample.min_p._min_p_kernel", (3,), (logits, 70, states, torch.tensor([0.0, 0.2]), 70), {"BLOCK_SIZE": 128}
    words, offsets, history = (
        ints([4, 0, 0, 0, 0], [7, 8, 9, 8, 5]),
        ints([0, 1, 1], [0, 3, 5]),
        ints([1, 2, 3, 0], [1, 3, 7, 0]),
    )
    arguments = (
        logits,
        70,
        states,
        words,
        5,
        offsets,
        3,
        ints(1, 2),
        history,
        4,
        ints(1, 1),
        ints(3, 3),
        ints(7, 8, 3),
        ints(0, 1, 0),
    )
    yield "sample.bad_words._bad_words_kernel", (3, 2), arguments, {}
    masks = torch.randint(-(2**31), 2**31, (4, 3), dtype=torch.int32)
    yield (
        "structured_outputs._apply_grammar_bitmask_kernel",
        (4, 1),
        (logits, 70, ints(2, 3, 0, 1), ints(0, 2, 3), masks, 3, 70),
        {"MASK_STRIDE": 2},
    )
    outputs = (torch.zeros(3, 4, dtype=torch.int64), 4, torch.zeros(3, 4, dtype=torch.bool), 4)
    arguments = (
        *outputs,
        torch.tensor([9, 8, 7]),
        ints([1, 2], [3, 4], [5, 6]),
        2,
        states,
        ints(0, 3),
        ints([0, 0, 0], [11, 12, 13]),
        3,
    )
    yield "sample.logprob._fill_logprob_token_ids_kernel", (3,), arguments, {"NUM_TOPK": 2, "PADDED_COLS": 4}
    yield "input_batch._post_update_num_computed_tokens_kernel", (2,), (ints(2, 0), ints(5, 6, 7), ints(0, 3, 4)), {}


@pytest.fixture
def registry():
    importlib.import_module("ascend_compile.integrations.vllm.cpu_platform.worker")
    importlib.import_module("ascend_compile.integrations.vllm.cpu_platform.patches").replace_triton_kernels()
    return importlib.import_module("vllm.triton_utils.dispatcher")._registry


def test_the_rarer_kernels_write_what_the_originals_write(registry):
    for name, grid, args, constants in direct_calls():
        original, ours = registry[f"vllm.v1.worker.gpu.{name}"]
        expected, actual = clones(args), clones(args)
        original[grid](*expected, **constants)
        ours[grid](*actual, **constants)
        torch.testing.assert_close(actual, expected, msg=name)
        assert any(
            isinstance(each, torch.Tensor) and not torch.equal(each, old)
            for each, old in zip(actual, args, strict=True)
        )


def test_drawn_tokens_follow_the_distribution(registry):
    draw = registry["vllm.v1.worker.gpu.sample.gumbel.gumbel_sample"][1]
    shares, count = torch.tensor([0.5, 0.3, 0.2, 0.0]), 4000
    request = torch.zeros(count, dtype=torch.int32), torch.tensor([2.0]), torch.tensor([-3]), torch.arange(count)
    drawn = draw(2 * shares.log().expand(count, -1), *request, apply_temperature=True, is_drafting=False)
    torch.testing.assert_close(drawn.bincount(minlength=4) / count, shares, atol=0.03, rtol=0)
