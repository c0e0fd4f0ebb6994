"""Our forms of the model runner's Triton kernels, against the originals in Triton's interpreter."""

import torch

from ascend_compile.integrations.vllm.cpu_platform import suffix_kernels
from ascend_compile.integrations.vllm.cpu_platform.launcher import Launcher
from tests.models import tiny
from tests.vllm.engines import engine, saved, serve, workload

PREFIX = "vllm.v1.worker.gpu."
# The interpreter cannot run the original.
COUNT_NANS = f"{PREFIX}metrics.logits._num_nans_kernel"
ZERO_BLOCKS = "vllm.v1.worker.utils._zero_kv_blocks_kernel"


def clones(args):
    return [each.clone() if isinstance(each, torch.Tensor) else each for each in args]


def test_each_kernel_writes_what_the_original_writes_in_a_real_run(tmp_path, monkeypatch):
    elsewhere = {COUNT_NANS, ZERO_BLOCKS, *(PREFIX + call[0] for call in direct_calls())}
    model = tiny("gemma3_text", sliding_window=16, layer_types=["sliding_attention", "full_attention"])
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    with engine(
        saved(model, tmp_path), enforce_eager=True, max_num_batched_tokens=24, speculative_config=speculation
    ) as llm:
        from vllm.triton_utils.dispatcher import _registry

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
            compared.add(name)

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
    assert compared | elsewhere >= {name for name, _ in originals.values()}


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
    yield from draft_calls()
    yield from forcing_calls()
    yield from suffix_calls()
    kept = logits.masked_fill(logits < 1, -torch.inf)
    outputs = noise(4, 5), 5, torch.zeros(4, 9, dtype=torch.uint8), 9, noise(4), 70, 5
    sizes = {"ROWS_PER_REQUEST": 2, "BLOCK_SIZE": 64}
    yield "sample.output._compact_sampling_mask_kernel", (4,), (kept, 70, 1, ints(0, 2, 3), ints(2, 1), *outputs), sizes


def noise(*shape):
    return torch.randint(1, 9, shape, dtype=torch.int32)


def draft_calls():
    states, starts, rejected, block = ints(2, 0), ints(0, 4, 7), ints(2, 0), {"BLOCK_SIZE": 4}
    target, drafting = "spec_decode.target_dependent_ar.speculator.", {**block, "ADVANCE_DRAFT_POSITIONS": True}
    outputs = noise(4), noise(), noise(9), noise(9), noise(5), noise(4)
    inputs = noise(7), noise(7), states, noise(4, 1), noise(1, 4), ints(1, 0), rejected, starts, noise(2), 4
    yield f"{target}_prepare_prefill_inputs_kernel", (2,), (*outputs, *inputs), block
    buffers = noise(9), noise(9), noise(4)
    arguments = noise(2, 3)[:, 0].contiguous(), 1, noise(2) + 2, rejected, *buffers, noise(5), noise(4), 6, 4
    yield f"{target}_prepare_decode_inputs_kernel", (3,), arguments, drafting
    for step in (1, 2):
        outputs = noise(4, 3), 3, torch.randn(4, 6), 6, *buffers, noise(4)
        inputs = noise(2) + 9, torch.tensor(step), torch.randn(2, 6), 6, 6, ints(6), 3
        yield f"{target}_update_draft_inputs_kernel", (2,), (*outputs, *inputs), drafting
    outputs = noise(12), noise(12), noise(4), noise(5), noise(4)
    arguments = noise(7), noise(7), noise(4, 1), states, *outputs, starts, noise(2), rejected, 4, 7
    yield "spec_decode.standalone_ar.speculator._prepare_prefill_inputs_kernel", (2,), arguments, block
    yield "model_states.mamba_hybrid._scatter_num_accepted_kernel", (3,), (ints(2, -1, 0), ints(0, 5, 12), noise(4)), {}
    yield "model_states.mamba_hybrid._fill_num_accepted_kernel", (3,), (ints(2, -1, 0), noise(4), 12), {}


def suffix_calls():
    """Texts of three words match often. The corpus is too small for all of them."""
    name, texts, totals = "spec_decode.suffix.speculator._suffix_{}_kernel".format, noise(8, 30) % 3, noise(8) * 3
    corpus, table, one = torch.full((70,), -1, dtype=torch.int32), torch.full((2, 16, 4), -1), torch.tensor([1])
    hashing = {"HASH_MUL": 0x9E3779B97F4A7C15 - 2**64, "NUM_BUCKETS": 16, "SLOTS": 4}
    answers = torch.stack((torch.arange(8), noise(8) // 4), 1)
    ingest = texts, 30, answers, 8, totals, corpus, 70, one * 5, one * 3, one * 0, one * 0, table
    yield name("ingest"), (8, 2), ingest, {**hashing, "BLOCK": 16}
    Launcher(suffix_kernels.add_to_corpus)[8, 2](*ingest, **hashing)
    requests, scores = (noise(8, 30) % 3, 30, torch.arange(8).flip(0), totals, noise(8) - 1), torch.ones(8, 2).long()
    yield name("local_scan"), (8, 2), (*requests, scores, 2, 31), {"MAX_DEPTH": 6, "BLOCK": 16}
    Launcher(suffix_kernels.find_suffixes)[8, 2](*requests, scores, 2, 31, MAX_DEPTH=6, BLOCK=16)
    history, steps = (noise(18, 3, 2).long(), noise(8) - 2, noise(8) % 4), {"K": 3, "K_PO2": 4}
    outputs = noise(8, 3).long(), noise(8), *history, torch.ones(8, 3)
    sizes = {"HAS_CORPUS": True, "ADAPTIVE": True, "MAX_DEPTH": 6, "DEPTH_PO2": 8, "NB_PO2": 2, **hashing, **steps}
    yield name("finalize"), (8,), (*requests, noise(8).long(), scores, 2, 2, 31, corpus, 70, table, *outputs), sizes
    yield name("observe"), (8,), (requests[2], noise(8) % 4, noise(8) % 2, *history), steps


def forcing_calls():
    texts, totals, budgets = (
        ints([1, 2, 5, 5, 5, 3], [1, 2, 3, 4, 1, 2], [1, 2, 5, 3, 4, 5]),
        ints(6, 6, 5),
        ints(2, 1, 0),
    )
    markers, lengths = (ints(1, 2), ints(3, 4)), {"START_LEN": 2, "NATURAL_END_LEN": 2}
    arguments = ints(2, 0, 1), budgets, texts, 6, totals, ints(-1, 0, 3), ints(-1, -1, 3), ints(0, 2, 9), *markers
    sizes = {**lengths, "MAX_LEN": 2, "BLOCK": 8}
    yield "sample.thinking_budget._update_committed_marker_cache_kernel", (3,), arguments, sizes
    rows = (
        torch.randn(5, 9),
        9,
        ints(0, 0, 1, 1, 2),
        budgets,
        texts,
        6,
        totals,
        ints(3, 4, 2, 7, 4),
        ints(0, 1, 0, 1, 0),
    )
    arguments = *rows, ints(0, 4, 0), ints(-1, 2, 3), *markers, ints(3, 4)
    yield "sample.thinking_budget._thinking_budget_kernel", (5,), arguments, {**lengths, "END_LEN": 2}
    traces = texts, 6, ints(6, 0, 3), ints(4, 4, 4), ints(3, 3, 2)
    yield "sample.trace_replay._trace_replay_kernel", (3,), (noise(3).long() + 9, ints(2, 1, 0), *traces), {}
    batch = noise(3, 3).long(), 3, noise(3), ints(0, 5, 5, 0, 0, 2, 7), ints(0, 3, 4, 7), ints(2, 1, 0)
    yield "sample.trace_replay._trace_replay_verified_kernel", (3,), (*batch, *traces), {}


def test_the_rarer_kernels_write_what_the_originals_write(kernel_registry):
    for name, grid, args, constants in direct_calls():
        original, ours = kernel_registry[PREFIX + name]
        expected, actual = clones(args), clones(args)
        original[grid](*expected, **constants)
        ours[grid](*actual, **constants)
        torch.testing.assert_close(actual, expected, msg=name)
        assert any(
            isinstance(each, torch.Tensor) and not torch.equal(each, old)
            for each, old in zip(actual, args, strict=True)
        )


def test_nans_are_counted(kernel_registry):
    counts = noise(2)
    kernel_registry[COUNT_NANS][1][(2,)](torch.tensor([[0, torch.inf], [torch.nan, 1]]), 2, counts, 2, BLOCK_SIZE=8)
    assert counts.tolist() == [0, 1]


def test_the_same_blocks_are_zeroed(kernel_registry):
    caches = torch.ones(2, 2, 4, 12)
    for kernel, pair in zip(kernel_registry[ZERO_BLOCKS], caches, strict=True):
        layout = [each.data_ptr() for each in pair], [12, 12], [12, 7], [3, 1]
        kernel[(2, 2, 2)](*map(torch.tensor, layout), BLOCK_SIZE=8)
    assert torch.equal(*caches) and caches[1].eq(0).sum() == 38
