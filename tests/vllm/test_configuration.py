import os
from unittest import mock

import pytest
import transformers

from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations.vllm import plugins
from tests.models import tiny
from tests.vllm.engines import saved
from tests.vllm.quick_start import starting_quickly


@pytest.fixture(autouse=True)
def _quick_inspection():
    with starting_quickly():
        yield


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    from vllm.engine.arg_utils import EngineArgs

    folder = str(saved(tiny("llama"), tmp_path_factory.mktemp("llama")))
    return lambda settings=(), **compilation: EngineArgs(
        folder, skip_tokenizer_init=True, compilation_config=compilation, **dict(settings)
    ).create_engine_config()


def test_the_backend_s_name_alone_gives_full_decode_graphs(configure):
    compilation = configure(backend="ascend").compilation_config
    assert (compilation.mode.name, compilation.cudagraph_mode.name, compilation.splitting_ops) == (
        "VLLM_COMPILE",
        "FULL_DECODE_ONLY",
        [],
    )


def test_no_name_gives_vllm_s_usual_default(configure):
    assert configure().compilation_config.backend == "inductor"


@pytest.mark.parametrize("name", ["asend", "Ascend", "tvm"])
def test_a_misspelt_backend_is_an_error(configure, name):
    with pytest.raises(ValueError, match=f"Unknown compilation backend '{name}'"):
        configure(backend=name)


def test_options_are_checked_before_the_model_loads(configure):
    with pytest.raises(ValueError, match="Did you mean 'strict'"):
        configure(backend="ascend", inductor_compile_config={"ascend": {"strikt": True}})


def test_what_the_platform_lacks_is_named_before_the_model_loads(configure):
    with pytest.raises(ValueError, match="this model uses fp8"):
        configure({"quantization": "fp8"}, backend="ascend")


@pytest.mark.parametrize(
    ("settings", "compilation", "environment", "cause"),
    [
        ({"enforce_eager": True}, {}, {}, "enforce_eager is set"),
        ({"optimization_level": 0}, {}, {}, "the optimization level is 0"),
        ({}, {"mode": 0}, {}, "the compilation mode is NONE"),
        ({}, {}, {"TORCH_COMPILE_DISABLE": "1"}, "TORCH_COMPILE_DISABLE is set"),
    ],
)
def test_a_setting_that_skips_the_compiler_is_named(configure, monkeypatch, settings, compilation, environment, cause):
    monkeypatch.setattr("ascend_compile.integrations.vllm.config.logger", logger := mock.Mock())
    with mock.patch.dict(os.environ, environment):
        configure(settings, backend="ascend", **compilation)
    assert cause in logger.warning.call_args.args[1]


def test_capture_sizes_are_sorted_and_two_options_that_disagree_are_both_named(configure):
    assert configure(
        backend="ascend", cudagraph_capture_sizes=[8, 2, 2, 4]
    ).compilation_config.cudagraph_capture_sizes == [2, 4, 8]
    with pytest.raises(ValueError, match=r"(?s)cudagraph_capture_sizes.*cudagraph_capture_sizes"):
        configure({"cudagraph_capture_sizes": [4]}, backend="ascend", cudagraph_capture_sizes=[1, 2, 8])


def test_other_recurrent_layers_are_refused_before_the_model_loads(tmp_path):
    from vllm.engine.arg_utils import EngineArgs

    transformers.Mamba2Config(architectures=["Mamba2ForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no recurrent layers"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()


def test_batch_invariance_is_refused_since_no_kernel_here_has_it(configure, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT is set"):
        configure(backend="ascend")


def test_eager_graph_mode_captures_nothing(configure):
    compilation = configure(
        backend="ascend", inductor_compile_config={"ascend": {"graph_mode": "eager"}}
    ).compilation_config
    assert (compilation.mode.name, compilation.cudagraph_mode.name) == ("VLLM_COMPILE", "NONE")


@pytest.mark.parametrize("platform", ["cuda", "rocm", "cpu"])
def test_our_platform_stays_inactive_beside_one_of_vllm_s(monkeypatch, platform):
    from vllm.platforms import builtin_platform_plugins

    assert plugins.cpu_platform() is not None
    monkeypatch.setitem(builtin_platform_plugins, platform, lambda: "some.Platform")
    assert plugins.cpu_platform() is None


def test_on_a_platform_that_we_do_not_serve_only_our_name_is_an_error(configure, monkeypatch):
    import vllm.platforms

    class Cuda(vllm.platforms.Platform):
        @classmethod
        def apply_config_platform_defaults(cls, vllm_config):
            applied.append(vllm_config.compilation_config.backend)

    config, applied = configure(backend="inductor"), []
    monkeypatch.setattr(vllm.platforms, "_current_platform", Cuda())
    plugins.register()
    for name in ("inductor", "someone.elses.backend"):
        config.compilation_config.backend = name
        Cuda.apply_config_platform_defaults(config)
    assert applied == ["inductor", "someone.elses.backend"]
    config.compilation_config.backend = "ascend"
    with pytest.raises(AscendCompileError, match="does not serve vLLM's platform Cuda"):
        Cuda.apply_config_platform_defaults(config)
    config.compilation_config.backend = "asend"
    with pytest.raises(ValueError, match="Did you mean 'ascend'"):
        Cuda.apply_config_platform_defaults(config)


def test_beside_an_old_vllm_only_our_name_is_an_error(configure, monkeypatch):
    import vllm.platforms

    class Old:
        check_and_update_config = classmethod(lambda _, config: checked.append(config))

    config, checked = configure(backend="inductor"), []
    monkeypatch.setattr(vllm.platforms, "_current_platform", Old())
    monkeypatch.setattr("ascend_compile.integrations.vllm.fit.version", lambda _: "0.9.2")
    plugins.register()
    Old.check_and_update_config(config)
    assert checked == [config]
    config.compilation_config.backend = "ascend"
    with pytest.raises(
        AscendCompileError, match=r"(?s)This is vllm 0\.9\.2.*tested with vllm 0\.35\.0 or 0\.36\.0.*apply_config"
    ):
        Old.check_and_update_config(config)


def test_a_connector_with_no_work_at_each_layer_keeps_full_graphs(configure):
    from vllm.config import KVTransferConfig

    settings = {"kv_transfer_config": KVTransferConfig(kv_connector="DecodeBenchConnector", kv_role="kv_both")}
    assert configure(settings, backend="ascend").compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"
