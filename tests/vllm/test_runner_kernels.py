"""Our forms of the model runner's Triton kernels, against the originals in Triton's interpreter."""

import torch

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
    masks = torch.randint(-(2**31), 2**31, (4, 3), dtype=torch.int32)
    yield (
        "structured_outputs._apply_grammar_bitmask_kernel",
        (4, 1),
        (logits, 70, ints(2, 3, 0, 1), ints(0, 2, 3), masks, 3, 70),
        {"MASK_STRIDE": 2},
    )
    yield "input_batch._post_update_num_computed_tokens_kernel", (2,), (ints(2, 0), ints(5, 6, 7), ints(0, 3, 4)), {}
    yield from draft_calls()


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
