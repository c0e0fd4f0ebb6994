import pytest
import transformers

from ascend_compile.errors import AscendCompileError
from ascend_compile.integrations import vllm as plugin
from tests.models import tiny
from tests.vllm.engines import saved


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


@pytest.mark.parametrize(
    ("settings", "cause"), [({"enable_lora": True}, "has no LoRA"), ({"quantization": "fp8"}, "no quantised weights")]
)
def test_what_the_platform_lacks_is_named_before_the_model_loads(configure, settings, cause):
    with pytest.raises(ValueError, match=cause):
        configure(settings, backend="ascend")


def test_recurrent_layers_are_refused_before_the_model_loads(tmp_path):
    from vllm.engine.arg_utils import EngineArgs

    transformers.Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no recurrent layers"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()


def test_eager_graph_mode_captures_nothing(configure):
    compilation = configure(
        backend="ascend", inductor_compile_config={"ascend": {"graph_mode": "eager"}}
    ).compilation_config
    assert (compilation.mode.name, compilation.cudagraph_mode.name) == ("VLLM_COMPILE", "NONE")


@pytest.mark.parametrize("platform", ["cuda", "rocm", "cpu"])
def test_our_platform_stays_inactive_beside_one_of_vllm_s(monkeypatch, platform):
    from vllm.platforms import builtin_platform_plugins

    assert plugin.cpu_platform() is not None
    monkeypatch.setitem(builtin_platform_plugins, platform, lambda: "some.Platform")
    assert plugin.cpu_platform() is None


def test_on_a_platform_that_we_do_not_serve_only_our_name_is_an_error(configure, monkeypatch):
    import vllm.platforms

    class Cuda(vllm.platforms.Platform):
        @classmethod
        def apply_config_platform_defaults(cls, config):
            applied.append(config.compilation_config.backend)

    config, applied = configure(backend="inductor"), []
    monkeypatch.setattr(vllm.platforms, "_current_platform", Cuda())
    plugin.register()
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
