"""The first start tries each kernel as it will be served, and drops those that fail."""

import contextlib
import re
from unittest import mock

import pytest
import torch

from ascend_compile import emulator
from ascend_compile.errors import FallbackError
from tests.npu.engines import TOLERANCE, engine, generate, in_a_process, model_of, worst_error
from tests.npu.test_engine_expert_block import deepseek_v3
from tests.npu.test_engine_experts import FOR_GPT_OSS, gpt_oss, qwen3_moe
from tests.npu.test_engine_routes import assert_keeps_the_platform_s_attention
from tests.npu.test_engine_steps import model_and_drafts
from tests.vllm import w8a8

sweep = pytest.mark.sweep
# A prompt too long for any graph, a mixed step, and decodes.
ROUNDS = [[(9, 4), (70, 3)], [(20, 2)]]
SMALL = {"max_num_seqs": 2, "max_model_len": 256, "compilation": {"max_cudagraph_capture_size": 32}}


def binary(name, operands):
    """What Triton compiles a kernel for. Our kernels' numbers in lower case are not specialised."""
    pointers = {key: (each.dtype, each.data_ptr() % 16) for key, each in operands.items() if torch.is_tensor(each)}
    constants = {key: each for key, each in operands.items() if key.isupper() or each is None}
    return frozenset({"name": name, **pointers, **constants}.items())


def binaries(launched):
    return {each for each in launched if isinstance(each, frozenset)}


@contextlib.contextmanager
def launches():
    """Gives the sets of all that trials launch, and of all else, with each kernel of ours as its binary."""
    from ascend_compile.emulator import costs, graphs
    from ascend_compile.integrations.vllm.ascend import verdicts

    tried, others, cost_of, launch, watched = set(), set(), costs.cost_of, graphs.launch, verdicts.watched
    into = [others]

    def note_a_binary(name, operands, *args, our_cores=0, **kwargs):
        if our_cores:
            built = binary(name, operands)
            assert into[-1] is tried or built in tried, min((built ^ each for each in binaries(tried)), key=len)
            into[-1].add(built)
        return cost_of(name, operands, *args, our_cores=our_cores, **kwargs)

    def note(name, *args, **kwargs):
        into[-1].add(name)
        return launch(name, *args, **kwargs)

    def as_a_trial(trial):
        def run():
            into.append(tried)
            try:
                return watched(trial)()
            finally:
                into.pop()

        return run

    costs.cost_of, graphs.launch, verdicts.watched = note_a_binary, note, as_a_trial
    yield tried, others


@in_a_process
def launched_by(backend, kind, folder):
    makers, settings = {"qwen3_moe": qwen3_moe, "deepseek_v3": deepseek_v3, "gpt_oss": gpt_oss}, dict(SMALL)
    if kind in makers:
        model = makers[kind]()
        settings |= FOR_GPT_OSS if kind == "gpt_oss" else {}
    elif kind in ("dynamic", "static"):
        w8a8.quantise(model := model_of("qwen3"), folder / "model", static=kind == "static")
    else:
        model, settings["speculative_config"] = model_and_drafts(kind, folder)
    settings["compilation"] = SMALL["compilation"] | {"backend": backend}
    with launches() as (tried, others), engine(model, folder, **settings) as llm:
        with emulator.recording() as events:
            generate(llm, ROUNDS)
        assert not backend or llm.collective_rpc("ascend_report")[0]["fallbacks"] == []
    return tried, others, {each.name for each in events}


def test_no_binary_of_ours_is_launched_before_its_trial(tmp_path):
    tried, others, served = launched_by("ascend", "qwen3", tmp_path)
    assert (
        len(binaries(others)) >= 5
        and binaries(others) <= tried
        and {"triton::attend_tiles", "triton::rope_and_cache"} <= served
    )


@sweep
@pytest.mark.parametrize(
    "kind", ["llama", "gemma3_text", "dynamic", "static", "qwen3_moe", "deepseek_v3", "gpt_oss", "eagle"]
)
def test_all_that_is_served_was_tried_or_is_stock_s(tmp_path, kind):
    (tried, _, served), (_, stock_s, _) = (launched_by(each, kind, tmp_path) for each in ("ascend", ""))
    # This one is vLLM's, and writes what the host has sent.
    untried = {each for each in served - tried - stock_s if "::" in each and not each.startswith("aten::")}
    assert untried <= {"triton::_apply_write_kernel"}, untried


def wrong(attend):
    return lambda query, *rest, **named: attend(query, *rest, **named) * 1.2


@in_a_process
def test_a_kernel_that_is_wrong_or_does_not_compile_is_dropped(tmp_path):
    from ascend_compile.integrations.vllm.ascend import startup_check
    from ascend_compile.integrations.vllm.engine import Engine
    from ascend_compile.targets.npu.kernels import attention_prolog, paged_attention

    attend, logger = paged_attention.attend, mock.Mock()
    paged_attention.attend, startup_check.logger = wrong(attend), logger
    try_calls = startup_check.try_calls = mock.Mock(wraps=startup_check.try_calls)
    with engine(model := model_of("qwen3"), tmp_path, max_num_seqs=2) as llm:
        report = assert_keeps_the_platform_s_attention(llm, model)
        assert report["fused"]["qkv_rope"] == 2 and not any("Triton" in each for each in report["notes"])
        note = next(each for each in report["notes"] if "triton_attention is" in each)
        assert re.search(r"not used: it gives wrong numbers: its error is 0\.[12]", note)
        assert mock.call("ascend_compile: %s", note) in logger.warning.call_args_list
        dropped = ["decode_attention", "triton_attention for prompts", "triton_attention"]
        assert [each["op"] for each in report["fallbacks"]][:3] == dropped
        config, calls = llm.llm_engine.vllm_config, [each for call in try_calls.call_args_list for each in call.args[1]]
        options = config.compilation_config.inductor_compile_config["ascend"]

        def verdict(kernel, name="decode_attention", requests=2):
            paged_attention.attend = kernel
            Engine.of(config).dropped_routes.clear()
            try_calls(config, [each._replace(most_requests=requests) for each in calls if each.kernel == name])
            return Engine.of(config).dropped_routes.get(name)

        def wrong_in_a_full_batch(query, *rest, **named):
            return (wrong(attend) if len(query) > 12 else attend)(query, *rest, **named)

        def wrong_on_replay(query, key_cache, value_cache, table, lengths, *rest, **named):
            if not torch.npu.is_current_stream_capturing():
                wrong_on_replay.lengths = lengths.clone()
            return attend(query, key_cache, value_cache, table, wrong_on_replay.lengths, *rest, **named)

        def reading_too_much(query, key_cache, *rest, **named):
            return attend(query, key_cache, *rest, **named) + 0 * key_cache.sum()

        def wrong_on_a_projection(query, *rest, **named):
            return (attend if query.stride(0) == query[0].numel() else wrong(attend))(query, *rest, **named)

        assert "wrong numbers" in verdict(attend), "the verdict is kept"
        options["cache_dir"] = None
        assert verdict(wrong_in_a_full_batch) is None and "wrong numbers" in verdict(wrong_in_a_full_batch, requests=12)
        assert all(
            "wrong numbers" in verdict(each) for each in (wrong_on_replay, reading_too_much, wrong_on_a_projection)
        )
        uncompilable = mock.Mock(side_effect=RuntimeError("MLIRCompilationError: ub overflow"))
        assert "failed to compile or run (RuntimeError: MLIRCompilationError: ub overflow)" in verdict(uncompilable)
        attention_prolog.rope_kv_write, options["strict"] = uncompilable, True
        with pytest.raises(FallbackError, match="triton_qkv_rope was dropped at start-up"):
            verdict(attend, "triton_qkv_rope")


@sweep
@pytest.mark.parametrize(
    ("is_wrong", "dropped", "attends"),
    [
        (lambda *_, prolog=None, **__: prolog, "decode_attention", {"replayed steps", "replayed mixed steps"}),
        (lambda *args, **_: args[11] > 1, "triton_attention for prompts", {"replayed steps"}),
    ],
    ids=["with its KV write", "for prompts"],
)
@in_a_process
def test_only_the_form_of_attention_that_fails_is_dropped(tmp_path, is_wrong, dropped, attends):
    from ascend_compile.targets.npu.kernels import paged_attention

    attend = paged_attention.attend
    paged_attention.attend = lambda *args, **named: (wrong(attend) if is_wrong(*args, **named) else attend)(
        *args, **named
    )
    with engine(model := model_of("qwen3"), tmp_path, **SMALL) as llm:
        assert worst_error(generate(llm, ROUNDS), model) < TOLERANCE
        (report,) = llm.collective_rpc("ascend_report")
    assert report["fallbacks"][0]["op"] == dropped
    assert {each["step"] for each in report["plan"] if each["route"] == "triton_attention"} == attends


@sweep
@pytest.mark.parametrize(
    ("make", "operator", "dropped", "settings"),
    [
        (deepseek_v3, "npu::npu_moe_finalize_routing", "finalize_routing", {}),
        (gpt_oss, "npu::npu_clipped_swiglu", "npu_clipped_swiglu", FOR_GPT_OSS),
    ],
)
@in_a_process
def test_a_vendor_s_operator_that_is_wrong_on_this_card_is_dropped(tmp_path, make, operator, dropped, settings):
    from ascend_compile.emulator.operators import STAND_INS

    right = STAND_INS[operator]
    STAND_INS[operator] = lambda *args, **named: 2 * right(*args, **named)
    with engine(model := make(), tmp_path, **SMALL | settings) as llm, emulator.recording() as events:
        assert worst_error(generate(llm, ROUNDS), model) < TOLERANCE
        (report,) = llm.collective_rpc("ascend_report")
    assert [each["op"] for each in report["fallbacks"]] == [dropped] and operator not in {each.name for each in events}
