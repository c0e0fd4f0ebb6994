"""Our hooks into vllm-ascend: which configurations they act on, and that each fails closed after an upstream rename."""

import inspect
import os
import re
import textwrap
from unittest import mock

import pytest

from ascend_compile.errors import AscendCompileError
from tests.npu.engines import TOLERANCE, engine, generate, in_a_process, model_of, worst_error
from tests.vllm.quick_start import starting_quickly

DENSE_NAMES = ("alibi_slopes", "use_bnsd_kv_cache", "enable_c8_quant", "use_pcp", "scale", "sinks")
MLA_NAMES = (
    *("fa_quant_layer", "enable_kv_nz", "enable_mlapo", "use_flashmla", "use_pcp", "use_dcp"),
    *("use_output_gate", "use_mla_rope", "scale", "sliding_window"),
)


def configure(folder, backend="ascend", **options):
    from vllm.engine.arg_utils import EngineArgs

    compilation = {"backend": backend, "inductor_compile_config": {"ascend": options}}
    with starting_quickly():
        return EngineArgs(str(folder), compilation_config=compilation, skip_tokenizer_init=True).create_engine_config()


def compiler_for(config):
    from vllm.compilation.backends import make_compiler
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(config):
        return type(make_compiler(config.compilation_config, use_aot_compile=False)).__module__


@in_a_process
def test_what_each_configuration_selects(tmp_path):
    from ascend_compile.integrations.vllm import config, fit

    os.chdir(tmp_path)
    model_of("qwen3").save_pretrained(tmp_path)
    ours = configure(tmp_path)
    assert compiler_for(ours) == "ascend_compile.integrations.vllm.ascend.adapter"
    assert ours.compilation_config.cudagraph_mode.name == "FULL_AND_PIECEWISE"
    assert ours.parallel_config.worker_cls.startswith("vllm_ascend.")
    assert compiler_for(configure(tmp_path, backend="")) == "vllm_ascend.compilation.compiler_interface"
    assert not compiler_for(configure(tmp_path, backend="eager")).startswith("ascend_compile")

    compilation = configure(tmp_path, graph_mode="ge").compilation_config
    assert (compilation.mode.name, compilation.cudagraph_mode.name) == ("VLLM_COMPILE", "FULL_DECODE_ONLY")

    fit.version = lambda package: "0.36.0" if package == "vllm-ascend" else "0.35.0"
    config.logger = mock.Mock()
    configure(tmp_path)
    assert re.search("vllm-ascend 0.36.0.*tested with.*vllm-ascend 0.35.0rc1", config.logger.warning.call_args.args[0])


def renamed(owner, name):
    """Takes the attribute from the object, or from the class that gives it. The result can undo that."""
    holders = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
    patch = pytest.MonkeyPatch()
    # A base class often has a default of the same name, which must not be patched in its place.
    patch.delattr(next(each for each in holders if name in vars(each)), name)
    return patch


def assert_each_read_fails_closed(llm, names):
    from ascend_compile.integrations.vllm.ascend.layers import attention_layers

    layer = attention_layers(llm.llm_engine.vllm_config)[0]
    assert layer.refusal() is None
    for name in names:
        patch = renamed(layer.module.impl, name)
        assert f"has no attribute {name!r}" in layer.refusal()
        patch.undo()
    with mock.patch.object(layer.module.impl, "use_pcp", True):
        assert layer.refusal() == "it is context-parallel"


@in_a_process
def test_after_a_rename_a_layer_keeps_the_platform_s_attention(tmp_path):
    from ascend_compile.integrations.vllm.ascend import metadata

    steps, keep = [], metadata.DeviceMetadata.of
    metadata.DeviceMetadata.of = lambda common: steps.append(common) or keep(common)
    with engine(model_of("qwen3"), tmp_path, enforce_eager=True) as llm:
        generate(llm, [[(3, 1)]])
        assert_each_read_fails_closed(llm, (*DENSE_NAMES, "ascend_compile_softcap", "ascend_compile_window"))

    for name in ("seq_lens", "block_table_tensor", "query_start_loc", "query_start_loc_cpu", "num_reqs"):
        patch = renamed(steps[-1], name)
        with pytest.raises(AscendCompileError, match=f"has no attribute {name!r}"):
            keep(steps[-1])
        patch.undo()


@in_a_process
def test_start_up_stops_with_one_message_that_names_every_patch_that_does_not_fit(tmp_path):
    model = model_of("qwen3")
    model.save_pretrained(tmp_path / "model")
    os.chdir(tmp_path)
    configure(tmp_path / "model")
    from vllm_ascend.attention import attention_v1, mla_v1
    from vllm_ascend.worker.v2 import attn_utils

    attention_v1.AscendAttentionBackendImpl.forward_impl = lambda self, query, key, value, positions: None
    renamed(mla_v1.AscendMLAMetadataBuilder, "build")
    # Only GE needs this one.
    attn_utils.requires_contiguous_pa_kv_cache = lambda layer: False
    with pytest.raises(AscendCompileError) as raised, engine(model, tmp_path):
        pass
    heading, *misfits = str(raised.value).splitlines()
    assert "tested with vllm 0.35.0 or 0.36.0, and vllm-ascend 0.35.0rc1" in heading
    assert "forward_impl: it takes (self, query, key, value, positions), and we expect (self, query," in misfits[0]
    assert "has no attribute 'build'" in misfits[1] and "requires_contiguous_pa_kv_cache" in misfits[2]
    assert len(misfits) == 3


@pytest.mark.parametrize(
    "fix",
    ["where it is used", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("where it is given", "nowhere"))],
)
@in_a_process
def test_once_vllm_ascend_has_fixed_its_window_our_correction_ends(tmp_path, fix):
    """With a window of two keys, one too few changes much."""
    model = model_of("mistral", sliding_window=2)
    model.save_pretrained(tmp_path / "model")
    os.chdir(tmp_path)
    configure(tmp_path / "model")
    from vllm_ascend.attention import attention_v1

    name, fault, fixed = {
        "where it is used": ("_get_fia_mask_params", "self.sliding_window or SWA_INT_MAX", "self.sliding_window - 1"),
        "where it is given": ("__init__", "self.sliding_window = sliding_window", "self.sliding_window = 1"),
        "nowhere": ("_get_fia_mask_params", "SWA_INT_MAX", "SWA_INT_MAX"),
    }[fix]
    source, defined = textwrap.dedent(inspect.getsource(getattr(attention_v1.AscendAttentionBackendImpl, name))), {}
    assert fault in source
    exec(source.replace(fault, fixed), vars(attention_v1), defined)
    setattr(attention_v1.AscendAttentionBackendImpl, name, defined[name])
    with engine(model, tmp_path, max_num_seqs=1) as llm:
        assert worst_error(generate(llm, [[(9, 4)]]), model) < TOLERANCE


@in_a_process
def test_after_a_rename_an_mla_layer_keeps_the_platform_s_attention(tmp_path):
    with engine(model_of("deepseek_v3"), tmp_path, enforce_eager=True) as llm:
        assert_each_read_fails_closed(llm, MLA_NAMES)
