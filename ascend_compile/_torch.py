"""Every private name of torch that we use. tests/test_torch_canaries.py checks each."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ascend_compile.errors import AscendCompileError

if not torch.__version__.startswith("2.13."):
    raise AscendCompileError(
        f"ascend_compile needs torch 2.13, and this is {torch.__version__}. Run: pip install 'torch==2.13.*'"
    )

from torch._dynamo import config as dynamo_config
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import AttrSource, ConstantSource, DefaultsSource, FloatTensorSource, GlobalSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as functorch_config
from torch._functorch import predispatch
from torch._functorch._aot_autograd.schemas import MutationType, OutputType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch._inductor import config as inductor_config
from torch._library._out_variant import get_out_arg_names, to_out_variant
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import compute_required_storage_length
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "auto_functionalized_v2",
    "auto_functionalized_v2_dense",
    "compute_required_storage_length",
    "detect_fake_mode",
    "get_out_arg_names",
    "to_out_variant",
    "tree_leaves",
    "tree_map_only",
]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

disable_autocast = torch._C._DisableAutocast
any_autocast_enabled = torch._C._is_any_autocast_enabled
current_dispatch_mode = _get_current_dispatch_mode
outside_dispatch_modes = _disable_current_modes
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether the op is only a sequence of other ops."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def is_traced_through(op: OpOverload) -> bool:
    """Whether tracing would record code that the op's author registered, in place of the op."""
    return is_composite(op) or bool(op.py_kernels or op.python_key_table)


def call_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def call_cpu_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the op's body with dispatch modes still on, so that they see what it calls."""
    return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def compile_apart(model: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`torch.compile`, without using up the recompiles that Dynamo allows the user's own compile of this code."""
    compiled: Callable[..., Any] = torch.compile(model, isolate_recompiles=True, **settings)  # type: ignore[call-overload]
    return compiled


collectives = torch.ops._c10d_functional


def all_reduce(x: torch.Tensor, group: str) -> torch.Tensor:
    total: torch.Tensor = collectives.wait_tensor(collectives.all_reduce(x, "sum", group))
    return total


def process_group(name: Any) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def hccl_name(group: str) -> str:
    """What the vendor's fused collectives call a process group. Asking needs a card."""
    backend: Any = process_group(group)._get_backend(torch.device("npu"))
    return str(backend.get_hccl_comm_name(torch.distributed.get_rank()))


@contextlib.contextmanager
def imagined_ranks(count: int) -> Iterator[str]:
    """A process group that moves no data, for planning one rank. Gives its name."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        yield torch.distributed.group.WORLD.group_name  # type: ignore[union-attr]
    finally:
        torch.distributed.destroy_process_group()


def is_erased(node: Node) -> bool:
    return node._erased


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def revive_storage(weak_pointer: int) -> torch.UntypedStorage | None:
    """The storage behind a StorageWeakRef, if anything still holds it."""
    storage: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(weak_pointer)
    return storage


def borrow_cpu_storage(address: int, size: int) -> torch.UntypedStorage:
    """Memory that someone else owns."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return storage


def new_symbolic_size(fake_mode: Any, name: str, hint: int) -> torch.SymInt:
    """A size for an input that is added after Dynamo has traced."""
    symbol = fake_mode.shape_env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
    size: torch.SymInt = fake_mode.shape_env.create_symintnode(symbol, hint=hint)
    return size


def holds_over_range(condition: Any, shape_env: Any, largest: Mapping[Any, int]) -> bool:
    """Whether a sympy condition holds for every size from 1 up to the largest, where that is known."""
    ranges = {
        size: ValueRanges(1, largest.get(size, shape_env.var_to_range[size].upper)) for size in condition.free_symbols
    }
    return bool(bound_sympy(condition, ranges).lower)


def has_static_address(placeholder: Node) -> bool:
    """Whether Dynamo knows this input as a parameter, a buffer or a tensor marked static."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_weight(placeholder: Node) -> bool:
    """Of Dynamo's graph. A caller that has the real inputs may say so itself."""
    return bool(
        placeholder.meta.get("is_weight", isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter))
    )


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each write that autograd would notice."""
    return 0 if tensor.is_inference() else tensor._version


def input_name(placeholder: Node) -> str:
    """The input as the user's code reaches it, such as `self.layers.0.weight`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    path = re.sub(r"\._(modules|parameters|buffers)|^[LG](?=\[)", "", source.name if source else placeholder.name)
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".")


def graph_break_reason(module: GraphModule) -> str | None:
    """Why Dynamo ended this graph before the function's end, if it did."""
    ending = getattr(module, "compile_subgraph_reason", None)
    return ending.reason.strip().splitlines()[0] if ending and ending.graph_break else None


def changes_no_setting(node: Node) -> bool:
    """Of Dynamo's graph, where a call that enters autocast or a transform neither takes nor gives a value."""
    values = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
    has_value = any(
        isinstance(each, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool) for each in tree_leaves(values)
    )
    return (
        has_value
        or node.op != "call_function"
        or node.target in (torch._C._log_api_usage_once, torch._C._set_grad_enabled)
    )


def inside_transform() -> bool:
    """Whether the caller is inside a torch.func transform, or may hold dual tensors."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def has_dual_tensors(module: GraphModule) -> bool:
    """Of Dynamo's graph, whose example values do not show a tangent."""
    return bool(module.graph.find_nodes(op="call_function", target=predispatch._enter_dual_level))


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


def symbolic_item(value: Any) -> torch.SymInt | torch.SymFloat | None:
    """The symbol for what a fake input holds, if it is one number. Dynamo passes a float that varies as a tensor."""
    item = value.item_memo if isinstance(value, FakeTensor) else None
    return item if isinstance(item, torch.SymInt | torch.SymFloat) and item.node.hint is not None else None


def symbols_of(number: torch.SymInt | torch.SymFloat) -> set[Any]:
    """Those that it was made of, even if a guard has since replaced them with constants."""
    return set(number.node._expr.free_symbols)


def view_offsets(node: Node) -> list[Any]:
    """The storage offsets at which a functionalised custom op finds the views that it writes."""
    is_custom_write = node.target in (auto_functionalized_v2, auto_functionalized_v2_dense)
    return [each for name, each in node.kwargs.items() if name.endswith("_storage_offset")] if is_custom_write else []


def float_origin(placeholder: Node) -> str | None:
    """For a float that is an input only because of `dynamic=True`: "argument", or "constant" for any other."""
    argument = placeholder.meta.get("grapharg")
    if argument is None or not argument.pass_arg_as_tensor or dynamo_config.assume_static_by_default:
        return None
    source = argument.source.base if isinstance(argument.source, FloatTensorSource) else argument.source
    return "constant" if isinstance(source, AttrSource | DefaultsSource | GlobalSource) else "argument"


@dataclass(frozen=True)
class Convention:
    """How a functional graph's inputs and outputs relate to its caller's."""

    direct: bool
    """The graph can be called in the original's place, with none of AOTAutograd's wrappers."""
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
        compiled = compiler(functional, Convention(direct, frozenset(static), frozenset(aliasing), frozenset(written)))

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
    tensors = [
        node.meta.get("example_value")
        for node in module.graph.find_nodes(op="placeholder")
        if not getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", True)
    ]
    floats = [item for item in map(symbolic_item, tensors) if isinstance(item, torch.SymFloat)]
    names = {str(symbol) for item in floats for symbol in symbols_of(item)} - TensorifyState.force_specializations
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


def is_plain(value: Any) -> bool:
    """Whether this is a dense tensor whose elements lie in a storage of its own, where its strides say."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not (intercepts_ops(value) or value.is_nested or value.is_quantized or is_transformed(value))


def intercepts_ops(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass with operators of its own, which may have no memory to read."""
    own = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return own and not isinstance(tensor, FakeTensor)
