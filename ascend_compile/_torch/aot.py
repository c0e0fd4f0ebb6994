"""AOTAutograd, which traces Dynamo's graph to functional ATen."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import CallMethodItemSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.schemas import MutationType, OutputType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch._higher_order_ops.effects import with_effects
from torch._inductor import config as inductor_config
from torch._ops import OpOverload
from torch._prims_common import compute_required_storage_length
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import extract_val, make_fx

from ascend_compile._torch.dynamo import has_static_address, input_name, is_weight
from ascend_compile._torch.tensors import inside_transform, intercepts_ops, is_plain, storage_id
from ascend_compile.errors import AscendCompileError

__all__ = [
    "Convention",
    "Decompositions",
    "TracingError",
    "apart_from_tracing",
    "auto_functionalized_v2",
    "auto_functionalized_v2_dense",
    "extract_val",
    "functionalise",
    "has_effects",
    "make_fx",
    "tracing_settings",
    "view_offsets",
    "with_separate_storages",
]


def tracing_settings() -> Any:
    """The global switches that decide which ATen operators a call is traced to."""
    attention = (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_overrideable_sdp_enabled(),
        torch._C._get_math_sdp_allow_fp16_bf16_reduction(),
    )
    einsum = torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy
    return attention, einsum, torch._C._get_mkldnn_enabled(), functorch_config.decompose_custom_triton_ops


@contextlib.contextmanager
def apart_from_tracing() -> Iterator[None]:
    """Calls in this block are dispatched as in eager PyTorch, though a graph is being compiled around them."""
    with tracing(None), no_python_dispatcher():
        yield


def has_effects(graph: torch.fx.Graph) -> bool:
    """Whether a functional graph calls an operator with ordered side effects, such as a print."""
    return bool(graph.find_nodes(op="call_function", target=with_effects))


def view_offsets(node: Node) -> list[Any]:
    """The storage offsets at which a functionalised custom op finds the views that it writes."""
    is_custom_write = node.target in (auto_functionalized_v2, auto_functionalized_v2_dense)
    return [each for name, each in node.kwargs.items() if name.endswith("_storage_offset")] if is_custom_write else []


@dataclass(frozen=True)
class Convention:
    """How a functional graph's inputs and outputs relate to its caller's."""

    direct: bool
    """The graph can be called in the original's place, with none of AOTAutograd's wrappers."""
    same_inputs: bool
    """The graph takes the original's inputs, in their order."""
    static_inputs: frozenset[int]
    aliasing_outputs: frozenset[int]
    """Outputs that the wrappers rebuild as views of an input."""
    written_by_wrappers: frozenset[int]
    """The graph's inputs whose new values it returns, for the wrappers to copy back."""


Decompositions = dict[OpOverload, Callable[..., Any]]


class TracingError(AscendCompileError):
    """AOTAutograd cannot make a functional graph of one that Dynamo has traced."""


def functionalise(
    module: GraphModule,
    inputs: Sequence[Any],
    compiler: Callable[[GraphModule, Convention], Callable[..., Any]],
    decompositions: Decompositions | None = None,
) -> Callable[..., Any]:
    """Give `compiler` the functional ATen form of an inference graph. Input mutations stay, as final copies."""

    traced = False

    def compile_functional(functional: GraphModule, functional_inputs: Sequence[Any]) -> Callable[..., Any]:
        nonlocal traced
        traced = True
        metadata = TracingContext.get().fw_metadata
        assert metadata is not None
        same_inputs = len(functional_inputs) == len(inputs) and not metadata.tokens
        direct = (
            same_inputs
            and not any(isinstance(each, torch.Tensor) and intercepts_ops(each) for each in inputs)
            and all(info.mutation_type != MutationType.MUTATED_OUT_GRAPH for info in metadata.input_info)
            and all(info.output_type == OutputType.non_alias for info in metadata.output_info)
            and metadata.grad_enabled_mutation is None
        )
        first_output = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
        aliasing = {
            first_output + index
            for index, info in enumerate(metadata.output_info)
            if info.output_type in (OutputType.is_input, OutputType.alias_of_input)
        }
        placeholders = module.graph.find_nodes(op="placeholder") if same_inputs else []
        static = {index for index, node in enumerate(placeholders) if has_static_address(node)}
        for original, placeholder in zip(placeholders, functional.graph.find_nodes(op="placeholder"), strict=False):
            placeholder.meta.update(input_name=input_name(original), is_weight=is_weight(original))
        written = {len(metadata.tokens) + index for index in metadata.mutated_inp_runtime_indices}
        compiled = compiler(
            functional, Convention(direct, same_inputs, frozenset(static), frozenset(aliasing), frozenset(written))
        )

        def boxed(args: list[Any]) -> Any:
            return compiled(*args)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    context = TracingContext.try_get() or TracingContext(detect_fake_mode(inputs))
    # vLLM turns the second form of auto-functionalisation off, and only that one can be undone without a copy.
    with tracing(context), inductor_config.patch(enable_auto_functionalized_v2=True), _keeping_float_tensors(module):
        try:
            return aot_module_simplified(
                module,
                inputs,
                fw_compiler=compile_functional,  # type: ignore[arg-type]
                decompositions=decompositions,
                keep_inference_input_mutations=True,
            )
        except (RuntimeError, AssertionError) as error:
            # A failure inside a transform leaves that transform open, and nothing could run after it.
            if traced or isinstance(error, RestartAnalysis) or inside_transform():
                raise
            raise TracingError(f"AOTAutograd cannot trace it: {error!s}".splitlines()[0]) from error


@contextlib.contextmanager
def _keeping_float_tensors(module: GraphModule) -> Iterator[None]:
    """Keep AOTAutograd from taking a float64 scalar tensor for a Python float that it must specialise.

    It would have Dynamo trace again, and Dynamo would then drop the writes to that tensor. It asks only for symbols
    that are not yet marked as specialised, so these are marked while it runs.
    """
    arguments = [node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder")]
    items = {
        CallMethodItemSource(each.source) for each in arguments if each and each.source and not each.pass_arg_as_tensor
    }
    shape_env = getattr(TracingContext.get().fake_mode, "shape_env", None)
    sources = shape_env.var_to_sources if shape_env else {}
    floats = {str(symbol) for symbol, found in sources.items() if not symbol.is_integer and not items.isdisjoint(found)}
    names = floats - TensorifyState.force_specializations
    TensorifyState.force_specializations |= names
    try:
        yield
    finally:
        TensorifyState.force_specializations -= names


def with_separate_storages(inputs: Sequence[Any]) -> list[Any]:
    """For `functionalise`: the inputs, with fakes that share no memory in place of those that do.

    AOTAutograd would merge such inputs into one, and assume without a guard that every later call shares alike.
    """
    context = TracingContext.try_get()
    separate, seen = list(inputs), set()
    for index, each in enumerate(inputs):
        if not is_plain(each) or context is None or (fake_mode := context.fake_mode) is None:
            continue
        if storage_id(each) in seen:
            symbolic = context.tensor_to_context.get(each)
            source = getattr(symbolic, "tensor_source", None)
            like = fake_mode.from_tensor(each, symbolic_context=symbolic, source=source)
            with fake_mode, torch.no_grad():
                length = like.storage_offset() + compute_required_storage_length(like.shape, like.stride(), 0)
                twin = like.new_empty(length).as_strided(like.shape, like.stride(), like.storage_offset()).detach()
            torch._C._set_conj(twin, like.is_conj())
            torch._C._set_neg(twin, like.is_neg())
            separate[index] = twin
        seen.add(storage_id(each))
    return separate
