"""`ascend-compile compare` takes a serve command as it is pasted, and says whose fault a failure is."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from ascend_compile.errors import AscendCompileError
from ascend_compile.options import require_chip
from ascend_compile.tools.compare import Workload, blame
from benchmarks.configurations import write_configuration
from tests.npu import int4_experts
from tests.npu.support import counted, environment_of_a_user

SMALL = {"num_hidden_layers": 2, "vocab_size": 256, "max_position_embeddings": 4096}
DECODE_ONLY = "-cc.cudagraph_mode=FULL_DECODE_ONLY"
sweep = pytest.mark.sweep


def flag(name, **settings):
    return f"--{name}={json.dumps(settings)}"


def check(*flags, **workload):
    return counted("baseline", Workload([*map(str, flags)], **workload), "A3", task="check")


@pytest.fixture
def dense(tmp_path):
    return write_configuration(tmp_path / "model", "Qwen3-8B", **SMALL)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["{folder}/missing"], "missing is no folder"),
        (["{folder}"], "has no config.json"),
        (["vllm", "serve", "--port", "8000"], "compare needs a model"),
        (["{model}", "--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["{model}", "--port", "eighty"], "invalid int value: 'eighty'"),
        (["{model}", "-cc.cudagraph_mode"], "-cc.cudagraph_mode needs a value"),
        (["{model}", "--config", "{folder}/missing.yaml"], "missing.yaml"),
        (["{model}", "--additional-config", "[1]"], "additional-config"),
        (["{model}", "--kv-transfer-config", '{{"kv_connector":"Typo","kv_role":"kv_both"}}'], "connector Typo"),
        (["{model}", "-tp", "3"], "Stock vllm-ascend cannot serve this, and refuses it: .* must be divisible"),
        (["{model}", "--additional-config.typo=1"], "Stock vllm-ascend .* has no option typo"),
    ],
)
def test_a_bad_command_is_refused_in_one_line_before_any_engine_starts(tmp_path, dense, flags, cause):
    with pytest.raises(AscendCompileError, match=cause) as refusal:
        check(*(each.format(folder=tmp_path, model=dense) for each in flags))
    assert "\n" not in str(refusal.value)


def test_a_step_beyond_the_flags_is_refused_however_they_are_spelled(tmp_path, dense):
    (settings := tmp_path / "serve.yaml").write_text(f"model: {dense}\nmax-model-len: 100\nport: 8113\n")
    for flags in (["--config", settings], ["vllm", "serve", "--max_model_len=100", "--model", dense]):
        with pytest.raises(AscendCompileError, match="--context 101 is more than the model's length, 100"):
            check(*flags, context=101)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "compare needs a model"), pytest.param(["/missing", "-tp", "2"], "/missing is no folder", marks=sweep)],
)
def test_the_command_prints_a_refusal_and_nothing_else(arguments, cause):
    command = [Path(sys.executable).with_name("ascend-compile"), "compare", *arguments]
    finished = subprocess.run(command, env=environment_of_a_user(), capture_output=True, text=True)
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 2 and cause in line and not finished.stdout


def test_a_decode_node_runs_alone_and_contacts_none_of_its_addresses(tmp_path, monkeypatch):
    model = write_configuration(tmp_path, "DeepSeek-V3", "dynamic", **SMALL, first_k_dense_replace=1)
    with socket.create_server(("127.0.0.1", 0)) as peer:
        host, port = peer.getsockname()
        for name in ("VLLM_PORT", "VLLM_DP_MASTER_PORT", "MASTER_PORT"):
            monkeypatch.setenv(name, str(port))
        peers = {"prefill": {"dp_size": 2, "tp_size": 8}, "decode": {"dp_size": 16, "tp_size": 2}}
        transfer = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer", "kv_port": port}
        flags = [
            *f"vllm serve {model} --host {host} --port {port} --headless -dp 16 -tp 2 -ep {DECODE_ONLY}".split(),
            *f"--data-parallel-address {host} --data-parallel-rpc-port {port} --data-parallel-start-rank 8".split(),
            *f"--data-parallel-size-local 8 --otlp-traces-endpoint grpc://{host}:{port}".split(),
            *("--distributed_executor_backend=ray", "--reasoning-parser=deepseek_r1"),
            *("--max-num-seqs=8", "--max-num-batched-tokens=64"),
            flag("kv-events-config", enable_kv_cache_events=True, endpoint=f"tcp://{host}:{port}"),
            flag("kv-transfer-config", **transfer, kv_connector_extra_config=peers),
            flag("additional-config", recompute_scheduler_enable=True, multistream_overlap_shared_expert=True),
        ]
        figures = counted("baseline", Workload(flags, batch=4), "A3")
        peer.setblocking(False)
        with pytest.raises(BlockingIOError):
            peer.accept()
    # Only a decode node takes the first, and only experts on several ranks the second.
    assert {"npu::npu_mla_prolog_v3", "npu::npu_moe_distribute_dispatch_v2"} <= set(figures["layer"])
    assert figures["replays"] == 1


@sweep
def test_a_pipeline_is_counted_by_its_last_stage(tmp_path):
    model = write_configuration(tmp_path, "Qwen3-8B", **SMALL | {"num_hidden_layers": 6})
    whole, stage = (counted("ours", Workload([model, "-pp", each, "-dp", "2"], batch=2)) for each in "13")
    assert stage["layer"] == whole["layer"] and stage["launches"] // len(stage["layer"]) == 2
    # A stage's graph holds the model alone, so its inputs and its sampling are launched from Python.
    assert stage["host_launches"] > whole["host_launches"]


@sweep
def test_a_hybrid_model_has_room_for_many_long_contexts(tmp_path):
    sizes = SMALL | {"num_hidden_layers": 4, "max_position_embeddings": 32768}
    config = transformers.Qwen3NextConfig(**sizes, architectures=["Qwen3NextForCausalLM"], dtype="bfloat16")
    config.save_pretrained(tmp_path)
    figures = counted("ours", Workload([str(tmp_path), DECODE_ONLY], batch=48, context=30000, step="mixed"))
    by_part = figures["modelled_ms_by_part"]["blocks"]
    # A recurrent layer touches one state for each request, however many the cache holds.
    assert by_part["vllm::qwen_gdn_attention_core_norm_with_output"] < 5
    assert not any("gdn" in each["op"] for each in figures["report"]["fallbacks"])


@sweep
def test_static_kernels_need_no_compiler(dense):
    static = flag("additional-config", ascend_compilation_config={"enable_static_kernel": True})
    figures = counted("ours", Workload([dense, static]))
    assert figures["settings"]["enable_static_kernel"] and figures["replays"] == 1


@sweep
def test_an_eager_engine_is_the_same_on_both_sides(dense):
    baseline, ours = (counted(side, Workload([dense, "--enforce-eager"])) for side in ("baseline", "ours"))
    assert baseline["replays"] == 0 and baseline["modelled_ms"] == ours["modelled_ms"]


@sweep
@pytest.mark.parametrize(("flags", "step"), [([], "decode"), (["--runner", "pooling"], "prefill")])
def test_a_multimodal_model_needs_no_tokenizer(tmp_path, flags, step):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    config = transformers.Qwen3VLConfig(
        text_config=SMALL | {"rope_parameters": rope},
        vision_config={"depth": 2, "deepstack_visual_indexes": [0], "out_hidden_size": 4096},
        architectures=["Qwen3VLForConditionalGeneration"],
        dtype="bfloat16",
    )
    config.save_pretrained(tmp_path)
    figures = counted("ours", Workload([str(tmp_path), "--mm_processor_cache_type", "shm", *flags]))
    assert figures["step"]["kind"] == step and figures["modelled_ms"]["card"] > 0


@sweep
def test_an_int8_cache_takes_its_scales_shapes_from_the_configuration(dense):
    linears = [*(f"self_attn.{each}" for each in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    description = {f"model.layers.{layer}.{each}_proj.weight": "FLOAT" for layer in range(2) for each in linears}
    description |= {f"model.layers.{layer}.self_attn.k_proj.kv_cache_scale": "C8" for layer in range(2)}
    Path(dense, "quant_model_description.json").write_text(json.dumps(description | {"kv_cache_type": "C8"}))
    workload = Workload([dense, "--quantization", "ascend"], batch=64, context=4000)
    # Two layers' weights, and a byte for each channel of their keys and values.
    assert counted("baseline", workload)["bytes_moved"] == pytest.approx(2 * (386e6 + 64 * 4000 * 2048), rel=0.1)


@sweep
def test_int4_experts_are_counted_at_half_a_byte(tmp_path):
    quantization = int4_experts.settings(int4_experts.W4A16)
    model = write_configuration(tmp_path, "Qwen3-30B-A3B", **SMALL, quantization_config=quantization)
    experts = 2 * 128 * 3 * 2048 * 768
    assert experts / 2 < counted("baseline", Workload([model]))["memory_bytes"] < experts


@sweep
def test_a_partial_rotary_factor_reaches_vllm_ascend(tmp_path):
    sizes = SMALL | {"head_dim": 128, "num_attention_heads": 32, "n_routed_experts": 16}
    config = transformers.Glm4MoeConfig(**sizes, architectures=["Glm4MoeForCausalLM"], dtype="bfloat16")
    (tmp_path / "config.json").write_text(json.dumps(config.to_diff_dict() | {"partial_rotary_factor": 0.5}))
    assert counted("baseline", Workload([str(tmp_path)]))["replays"] == 1


def fail_in_vllm():
    from vllm.utils.math_utils import cdiv

    cdiv(1, 0)


def fail_in_the_emulator():
    from ascend_compile.emulator import collectives

    collectives.rank_in(-1)


def lack_a_stand_in():
    from ascend_compile.emulator.vllm_ascend import _Missing

    _Missing("acl.rt.reset")()


def mix_devices():
    torch.ones(2, device="npu") + torch.ones(2)


@pytest.mark.parametrize(
    ("fail", "side", "verdict"),
    [
        (fail_in_vllm, "baseline", "Stock vllm-ascend cannot serve this: ZeroDivisionError"),
        (fail_in_vllm, "ours", 'Our backend "ascend" cannot serve this: ZeroDivisionError'),
        (lambda: require_chip("Z9"), "baseline", 'Our backend "ascend" failed: ValueError'),
        (fail_in_the_emulator, "ours", "The emulator failed: KeyError"),
        (lack_a_stand_in, "baseline", "The emulator cannot run this"),
        (mix_devices, "ours", 'Our backend "ascend" asks for what a card would refuse'),
        (lambda: blame.of_an_exit(None, "ours", is_emulated=True), "baseline", "compare itself failed: TypeError"),
    ],
)
def test_a_failure_says_whose_it_is(fail, side, verdict):
    with pytest.raises(Exception) as failure:
        fail()
    assert blame.of_an_error(failure.value, side, is_emulated=True).startswith(verdict)


def test_the_stand_ins_win_over_the_packages_of_a_real_cann(tmp_path):
    names = ("acl", "fla_npu", "cann_ops_transformer")
    for name in names:
        (tmp_path / f"{name}.py").write_text("raise ImportError('undefined symbol')")
    environment = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{tmp_path}"}
    program = f"import vllm_ascend, acl.rt, {', '.join(names)}; print(acl.rt.memcpy.__module__)"
    finished = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert finished.stdout.endswith("ascend_compile.emulator.vllm_ascend\n"), finished.stderr
