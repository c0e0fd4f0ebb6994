"""Stock vllm-ascend at its best: what a user could do for it without our backend."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from itertools import pairwise
from typing import Any

from ascend_compile import foreign
from ascend_compile.tools.compare.steps import Step
from ascend_compile.tools.compare.workload import Workload

_PASS_OPTIONS = ("fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add")
_FLASH_PACKAGE = "flash_attn_npu_3"
# vLLM takes the first from transformers, whose RoPE stock leaves unfused. The second is its own code for that model.
_SAME_MODELS = {"LlamaForCausalLM": "MistralForCausalLM"}


@dataclass
class Observed:
    passes: list[str] = field(default_factory=list)
    looks_for_flash: bool = False
    graph_support: str = "NEVER"
    """The steps whose attention a graph can hold, as vLLM names them."""


def observe() -> Observed:
    """It is filled in as the engine starts."""
    from vllm.config import CompilationConfig
    from vllm_ascend import platform
    from vllm_ascend.compilation.graph_fusion_pass_manager import GraphFusionPassManager

    observed = Observed()

    def note_passes(configure: Callable[..., None], manager: Any, config: Any) -> None:
        configure(manager, config)
        observed.passes[:] = [type(each).__module__.rpartition(".")[2] for each in foreign.read(manager, "passes")]

    def note_flash(validate: Callable[..., bool], *args: Any) -> bool:
        observed.looks_for_flash = True
        return validate(*args)

    def note_support(resolve: Callable[..., Any], compilation: Any, support: Any, *args: Any, **kwargs: Any) -> Any:
        observed.graph_support = support.name
        return resolve(compilation, support, *args, **kwargs)

    foreign.wrap(CompilationConfig, "resolve_cudagraph_mode_and_sizes", note_support)
    foreign.wrap(GraphFusionPassManager, "configure", note_passes)
    foreign.wrap(platform, "_validate_fa3_common_constraints", note_flash)
    return observed


def what_would_help(config: Any, observed: Observed, layer: Sequence[str]) -> list[str]:
    """Of the things that `help_it` does, those that may change this engine's step."""
    from vllm_ascend.ascend_config import get_ascend_config

    passes = get_ascend_config().ascend_compilation_config
    operators = [each for each in layer if not each.startswith("cann::")]
    has_lone_norms = ("npu::npu_rms_norm",) * 2 in pairwise(operators)
    same = _SAME_MODELS.get(next(iter(config.model_config.architectures), ""))
    helps = {
        "its QK-norm pass matching": has_lone_norms,
        "all its passes": not all(getattr(passes, each) for each in _PASS_OPTIONS),
        "its shared experts on a second stream": _has_shared_experts(config.model_config.hf_text_config)
        and not get_ascend_config().multistream_overlap_shared_expert,
        "flash-attn-npu installed": observed.looks_for_flash,
        f"the architecture {same}": same and _is_plain(config.model_config.hf_config),
    }
    return [name for name, applies in helps.items() if applies]


def graph_modes(step: Step, observed: Observed) -> list[str]:
    """Those that can replay the step, best first. A piece costs the host more than an update does."""
    holds_the_step = {
        "ALWAYS": True,
        "UNIFORM_BATCH": not step.tokens,
        "UNIFORM_SINGLE_TOKEN_DECODE": not step.tokens and step.query_length == 1,
    }
    whole = ["FULL" if step.tokens else "FULL_DECODE_ONLY"] if holds_the_step.get(observed.graph_support) else []
    return [*whole, "PIECEWISE"]


def help_it(workload: Workload) -> None:
    from vllm import EngineArgs
    from vllm.config import CUDAGraphMode
    from vllm.transformers_utils.config import get_config
    from vllm_ascend.compilation.compiler_interface import AscendCompiler

    from ascend_compile.emulator import flash_attn_npu

    def configure(create: Callable[..., Any], arguments: Any, *usage: Any) -> Any:
        arguments.additional_config.setdefault("ascend_compilation_config", {}).update(
            dict.fromkeys(_PASS_OPTIONS, True)
        )
        arguments.additional_config["multistream_overlap_shared_expert"] = True
        described = get_config(
            arguments.hf_config_path or arguments.model, arguments.trust_remote_code, arguments.revision
        )
        if (same := _SAME_MODELS.get(next(iter(described.architectures or ()), ""))) and _is_plain(described):
            arguments.hf_overrides = {"architectures": [same], **arguments.hf_overrides}
        if not workload.graph_mode:
            return create(arguments, *usage)
        arguments.enforce_eager, compilation = False, arguments.compilation_config
        compilation.mode, compilation.cudagraph_mode = None, CUDAGraphMode[workload.graph_mode]
        # One size then fits the step exactly, even beyond vLLM's largest.
        compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size = workload.capture_sizes, None
        arguments.cudagraph_capture_sizes = arguments.max_cudagraph_capture_size = None
        return create(arguments, *usage)

    foreign.wrap(EngineArgs, "create_engine_config", configure)
    foreign.wrap(AscendCompiler, "compile", _with_sizes_written_out)
    flash_attn_npu.__spec__ = ModuleSpec(_FLASH_PACKAGE, None)
    sys.modules[_FLASH_PACKAGE] = flash_attn_npu


def _has_shared_experts(described: Any) -> bool:
    return any(value and "shared_expert" in name for name, value in described.to_dict().items())


def _is_plain(described: Any) -> bool:
    return not getattr(described, "attention_bias", False) and not getattr(described, "mlp_bias", False)


def _with_sizes_written_out(compile_graph: Callable[..., Any], compiler: Any, module: Any, *args: Any) -> Any:
    """Its QK-norm pattern spells out the number of heads, where vLLM's models write -1."""
    for node in module.graph.nodes:
        if node.op == "call_method" and node.target in ("view", "reshape") and -1 in node.args[1:]:
            position = node.args.index(-1)
            if isinstance(size := node.meta["example_value"].shape[position - 1], int):
                node.update_arg(position, size)
    module.recompile()
    return compile_graph(compiler, module, *args)
