"""Under the real vllm-ascend platform, as far as it goes without a device."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import pytest
import torch
import transformers

from ascend_compile.integrations.vllm import patches
from tests.models import tiny
from tests.npu import stand_ins  # noqa: F401
from tests.npu.test_acl_graphs import Tape
from tests.npu.test_torchair import to_ge  # noqa: F401
from tests.support import counting
from tests.test_models import YARN

pytest.importorskip("vllm_ascend")

BLOCK, BLOCKS = 128, 64


class Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Packages that vllm-ascend imports and that need CANN or another torch. Nothing tested here calls them."""

    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] in ("torchvision", "fla_npu", "acl"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    transformers.utils.is_torchvision_available()  # transformers keeps this answer
    sys.meta_path.append(Placeholders())
    model = tiny("qwen3", torch.float16, head_dim=128, initializer_range=0.08, max_position_embeddings=32768)
    model.save_pretrained(folder := tmp_path_factory.mktemp("qwen3"))
    return str(folder), model


def configure(checkpoint, backend="ascend", max_model_len=256, **options):
    from vllm.engine.arg_utils import EngineArgs

    compilation = {
        "backend": backend,
        "inductor_compile_config": {"ascend": {"target": "npu", "cache_dir": None, **options}},
    }
    settings = {
        "skip_tokenizer_init": True,
        "dtype": checkpoint[1].dtype,
        "max_model_len": max_model_len,
        "max_num_seqs": 4,
    }
    return EngineArgs(checkpoint[0], compilation_config=compilation, **settings).create_engine_config()


def compiler_for(config):
    from vllm.compilation.backends import make_compiler
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(config):
        return type(make_compiler(config.compilation_config, use_aot_compile=False)).__module__


def test_only_our_backend_s_name_selects_our_compiler(checkpoint):
    from vllm.platforms import current_platform

    ours = configure(checkpoint)
    assert type(current_platform).__module__ == "vllm_ascend.platform"
    assert compiler_for(ours) == "ascend_compile.integrations.vllm.compiler"
    assert ours.compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"
    assert ours.parallel_config.worker_cls.startswith("vllm_ascend.")
    assert compiler_for(configure(checkpoint, backend="")) == "vllm_ascend.compilation.compiler_interface"
    assert not compiler_for(configure(checkpoint, backend="eager")).startswith("ascend_compile")


def test_ge_mode_compiles_although_no_acl_graph_is_captured(checkpoint):
    compilation = configure(checkpoint, graph_mode="ge").compilation_config
    assert (compilation.mode.name, compilation.cudagraph_mode.name) == ("VLLM_COMPILE", "NONE")


def test_an_untested_version_gets_a_warning_that_names_the_tested_one(checkpoint, monkeypatch):
    from ascend_compile.integrations.vllm import config, versions

    monkeypatch.setattr(versions, "version", lambda package: "0.36.0" if package == "vllm-ascend" else "0.35.0")
    monkeypatch.setattr(config, "logger", logger := mock.Mock())
    configure(checkpoint)
    assert "tested with vllm-ascend 0.35.0rc1, and this is 0.36.0" in logger.warning.call_args.args[0]


@pytest.fixture(scope="module")
def started(checkpoint):
    """Start-up ends in the worker's constructor, which asks the card for its name. By then its layers are in place."""
    from vllm import LLM

    with pytest.raises(RuntimeError, match="aclInit") as stopped:
        LLM(checkpoint[0], skip_tokenizer_init=True, max_model_len=256, compilation_config={"backend": "ascend"})
    assert "check_ascend_device_type" in [entry.name for entry in stopped.traceback]
    from vllm_ascend.utils import enable_custom_op

    enable_custom_op()  # as the worker would next: its layers must not look for its extension while they are traced
    one_rank = mock.Mock(world_size=1, rank_in_group=0, rank=0, is_first_rank=True, is_last_rank=True)
    with contextlib.ExitStack() as stack:
        for group in ("_TP", "_PP", "_DP"):
            stack.enter_context(
                mock.patch(f"vllm.distributed.parallel_state.{group}", type("Group", (), vars(one_rank)))
            )
        yield


class Runner:
    """What the model runner does around a step, with vllm-ascend's own layers and metadata builder."""

    def __init__(self, checkpoint, config):
        from vllm.config import set_current_vllm_config
        from vllm.utils.torch_utils import set_default_torch_dtype

        from ascend_compile.integrations.vllm.compiler import REPORT

        REPORT.__init__()
        self.config, self.dense, self.report, self.history = config, checkpoint[1], REPORT, {}
        config.device_config.device = torch.device("cpu")
        with set_current_vllm_config(config), set_default_torch_dtype(self.dense.dtype):
            self.build(config)
        self.tokens, self.positions = torch.zeros(64, dtype=torch.int32), torch.zeros(64, dtype=torch.int64)
        self.slots, self.lengths, self.starts = (torch.zeros(size, dtype=torch.int32) for size in (64, 4, 5))
        self.table = torch.zeros(4, config.model_config.max_model_len // BLOCK, dtype=torch.int32)
        self.table[:, 0] = torch.arange(1, 5)

    def build(self, config):
        from vllm.model_executor.model_loader.utils import get_model_cls
        from vllm.v1.kv_cache_interface import AttentionSpec
        from vllm_ascend.attention.attention_v1 import AscendAttentionMetadataBuilder

        self.model = get_model_cls(config.model_config)(vllm_config=config)
        self.model.load_weights(self.dense.state_dict().items())
        self.layers = config.compilation_config.static_forward_context
        spec = AttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=128, dtype=torch.float16)
        self.builder = AscendAttentionMetadataBuilder(spec, list(self.layers), config, torch.device("cpu"))
        for layer in self.layers.values():
            layer.kv_cache = tuple(torch.full((BLOCKS, BLOCK, 2, 128), torch.nan) for _ in range(2))

    def prepare(self, new_tokens, padding=0):
        from vllm_ascend.attention.attention_v1 import AscendAttentionState
        from vllm_ascend.attention.utils import AscendCommonAttentionMetadata

        count, requests = 0, len(new_tokens) + padding
        self.slots.fill_(-1), self.lengths.zero_()
        for request, fresh in enumerate(new_tokens):
            known = self.history.setdefault(request, [])
            rows, positions = slice(count, count := count + fresh), torch.arange(len(known), len(known) + fresh)
            known += torch.randint(3, 256, (fresh,)).tolist()
            self.tokens[rows], self.positions[rows] = torch.tensor(known[-fresh:]), positions
            self.slots[rows], self.lengths[request] = (request + 1) * BLOCK + positions, len(known)
        self.starts[: requests + 1] = torch.tensor([0, *new_tokens, *[1] * padding]).cumsum(0)
        self.size = count + padding
        common = AscendCommonAttentionMetadata(
            query_start_loc=self.starts[: requests + 1],
            query_start_loc_cpu=self.starts[: requests + 1].clone(),
            seq_lens=self.lengths[:requests],
            seq_lens_cpu=self.lengths[:requests].clone(),
            num_reqs=requests,
            num_actual_tokens=count,
            num_input_tokens=self.size,
            max_query_len=max(new_tokens),
            max_seq_len=int(self.lengths.max()),
            block_table_tensor=self.table[:requests],
            slot_mapping=self.slots[: self.size],
            positions=self.positions[: self.size],
            attn_state=AscendAttentionState.ChunkedPrefill,
        )
        self.metadata = self.builder.build(0, common)

    def forward(self):
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import ForwardContext, override_forward_context

        by_layer = [dict.fromkeys(self.layers, each) for each in (self.metadata, self.slots[: self.size])]
        context = ForwardContext(no_compile_layers=self.layers, attn_metadata=by_layer[0], slot_mapping=by_layer[1])
        with set_current_vllm_config(self.config), override_forward_context(context):
            return self.model(self.tokens[: self.size], self.positions[: self.size])

    def error(self, hidden, new_tokens):
        histories = [torch.tensor([self.history[request]]) for request in range(len(new_tokens))]
        expected = torch.cat(
            [
                self.dense.model(ids).last_hidden_state[0, -fresh:]
                for ids, fresh in zip(histories, new_tokens, strict=True)
            ]
        )
        return float((hidden[: len(expected)] - expected).abs().max() / expected.abs().max())


@pytest.fixture
def runner(checkpoint, started, monkeypatch):
    from ascend_compile.integrations.vllm import compiler

    monkeypatch.setenv("VLLM_USE_AOT_COMPILE", "0")
    monkeypatch.setattr(compiler, "require_device", lambda *_: None)
    return lambda kind=Runner, saved=checkpoint, **settings: kind(saved, configure(saved, **settings))


@pytest.mark.parametrize("route", ["constant_length_attention", "flash_attn_with_kvcache"])
def test_a_graph_of_its_own_layers_lowers_and_replays_with_no_host_update(request, runner, route):
    calls = request.getfixturevalue("flash_packages") if route.startswith("flash") else []
    engine = runner()
    engine.prepare([9, 4, 1])
    assert engine.error(engine.forward(), [9, 4, 1]) < 0.01
    report = engine.report.to_dict()
    assert report["fused"] == {
        "rms_norm": 5,
        "add_rms_norm": 4,
        "rope": 2,
        "qk_norm_rope": 4,
        "gated_activation": 2,
        "attention_kv_write": 2,
    }
    assert report["routes"][f"scatter_pa_kv_cache+{route}"] == 2
    assert report["host_updates"] == 0 and report["fallbacks"] == report["refused"] == []

    engine.prepare([1, 1, 1])
    engine.forward()
    with Tape() as graph:
        hidden = engine.forward()
    calls.clear()
    with counting() as counts:
        for new_tokens in ([1, 1, 1], [1, 1], [1, 1, 1]):
            engine.prepare(new_tokens, padding=3 - len(new_tokens))
            graph.replay()
            assert engine.error(hidden, new_tokens) < 0.01
    assert counts["host_updates"] == counts["compiles"] == 0
    assert calls == ["schedule", "attention", "attention"] * 3 * route.startswith("flash")


def test_where_a_constant_length_is_too_dear_its_own_attention_stays_and_is_counted(runner):
    engine = runner(max_model_len=32768)
    for layer in engine.layers.values():
        torch._foreach_zero_(layer.kv_cache)
    engine.prepare([9, 4])
    assert engine.error(engine.forward(), [9, 4]) < 0.01
    report = engine.report.to_dict()
    assert report["host_updates"] == 2
    assert "block*pages <= 8192" in report["fallbacks"][0]["reason"]
    assert "flash_attn_npu_3" in report["notes"][0]
    with counting() as counts:
        engine.prepare([1, 1])
    assert counts["host_updates"] == 2


def test_in_ge_mode_a_decode_step_of_its_own_layers_converts(runner, to_ge):  # noqa: F811
    engine = runner(graph_mode="ge")
    for layer in engine.layers.values():
        torch._foreach_zero_(layer.kv_cache)
    engine.prepare([9, 4])
    assert engine.error(engine.forward(), [9, 4]) < 0.01
    engine.prepare([1, 1])
    kinds = [op.type for op in to_ge(engine.forward).graph.op]
    assert kinds.count("FusedInferAttentionScore") == kinds.count("ScatterPaKvCache") == 2


@pytest.mark.parametrize(("family", "most"), [("mistral", 11), ("qwen3", 13)])
def test_a_dense_layer_needs_few_launches(runner, tmp_path, family, most):
    launches = []
    for layers in (1, 2):
        model = tiny(
            family, torch.float16, head_dim=128, num_hidden_layers=layers, sliding_window=None, initializer_range=0.08
        )
        model.save_pretrained(tmp_path / str(layers))
        torch.compiler.reset()
        engine = runner(saved=(str(tmp_path / str(layers)), model))
        engine.prepare([1, 1])
        assert engine.error(engine.forward(), [1, 1]) < 0.01
        launches.append(engine.report.launches_after)
    assert launches[1] - launches[0] <= most


class LatentRunner(Runner):
    def build(self, config):
        from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
        from vllm_ascend.attention.mla_v1 import AscendMLAMetadataBuilder
        from vllm_ascend.ops.rotary_embedding import set_cos_and_sin

        from ascend_compile.integrations.vllm.npu_host import NpuHost

        set_cos_and_sin(config, 4, 1, self.dense.dtype, "cpu")
        with mock.patch("vllm_ascend.ops.rotary_embedding.NPUPlatform", device_type="cpu"):
            self.model = DeepseekV3ForCausalLM(vllm_config=config)
        if self.dense.device.type == "cpu":
            self.model.load_weights(self.dense.state_dict().items())
        self.layers = config.compilation_config.static_forward_context
        (name,) = (name for name in self.layers if name.endswith(".attn"))
        self.layers[name].kv_cache = tuple(torch.full((BLOCKS, BLOCK, 1, width), torch.nan) for width in (512, 64))
        spec = self.layers[name].get_kv_cache_config(config).spec
        self.builder = AscendMLAMetadataBuilder(spec, [name], config, torch.device("cpu"))
        # The worker's profile run would make one, which hooks into the builder.
        NpuHost(config)

    def step(self, new_tokens):
        self.prepare(new_tokens)
        return self.forward()


def deepseek(folder, **sizes):
    config = transformers.DeepseekV3Config(num_hidden_layers=1, vocab_size=256, rope_parameters=YARN, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.architectures = ["DeepseekV3ForCausalLM"]
    model.config.save_pretrained(folder)
    return str(folder), model


@pytest.mark.parametrize(("query_rank", "prolog"), [(1536, "mla_prolog_v3"), (None, "kv_rmsnorm_rope_cache")])
def test_its_latent_block_is_opened_replays_and_follows_a_reload(runner, tmp_path, query_rank, prolog):
    sizes = {"hidden_size": 1024, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    engine = runner(LatentRunner, deepseek(tmp_path, q_lora_rank=query_rank, initializer_range=0.04, **sizes))
    engine.step([1, 1, 1])
    assert engine.report.routes.keys() >= {prolog, "sparse_attention_to_every_block", "transpose_batchmatmul"}
    assert engine.report.fallbacks == engine.report.refused == [] and engine.report.host_updates == 0
    with Tape() as graph:
        hidden = engine.forward()
    for reloaded in (False, True):
        if reloaded:
            engine.history.clear()
            engine.dense.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.neg_()
            patches._noting_a_reload(engine.model.load_weights)(engine.dense.state_dict().items())
        for new_tokens in ([1, 1, 1], [1, 1, 1], [1, 1], [1, 1, 1]):
            engine.prepare(new_tokens, padding=3 - len(new_tokens))
            graph.replay()
            assert engine.error(hidden, new_tokens) < 0.03


def test_in_ge_mode_a_deepseek_v3_layer_converts_at_its_real_sizes(runner, tmp_path, to_ge):  # noqa: F811
    with torch.device("meta"):
        saved = deepseek(tmp_path)
    engine = runner(LatentRunner, saved, graph_mode="ge", chip="A3")
    kinds = [op.type for op in to_ge(engine.step, [1, 1], chip="A3").graph.op]
    assert kinds.count("MlaPrologV3") == kinds.count("FusedInferAttentionScore") == 1
    assert engine.report.fallbacks == engine.report.refused == []
