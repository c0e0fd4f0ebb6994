"""Replace each kernel that torch_npu and vllm-ascend register for the card by one that runs on the CPU.

Allocation and views stay torch_npu's. An ATen operator that torch_npu lacks takes its real fallback to the CPU.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_compile._torch.operators import never_traced, operators_with_kernel_for
from ascend_compile._torch.operators import schema as schema_of
from ascend_compile.emulator import graphs, shapes_only, warm_up
from ascend_compile.emulator.costs import cost_of, cost_of_implicit_copy
from ascend_compile.emulator.errors import CardError, NotEmulatedError
from ascend_compile.emulator.host_memory import each_operand, host_view, is_on_card, on_host, tensors_in
from ascend_compile.emulator.implicit_kernels import implicit_kernels, is_idle_copy
from ascend_compile.emulator.operators import CARD_CHECKS, HOST_FUNCTIONS, HOST_STEPS, RETURNED_OPERANDS, STAND_INS

_NAMESPACES = ("aten", "npu", "atb", "air", "_C_ascend")
_LAUNCH_NOTHING = {
    *("empty", "empty_like", "empty_strided", "empty_with_format", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "set_", "is_set_to", "as_strided_", "squeeze_", "unsqueeze_", "_unsafe_view"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_to_copy", "_copy_from"),
    *("_copy_from_and_resize", "get_npu_format", "get_storage_size", "_has_compatible_shallow_copy_type"),
}
_COPIES = {"aten::copy_", "aten::_foreach_copy_"}
_TAKE_HOST_INDICES = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}

_libraries: dict[str, torch.library.Library] = {}
_replaced: set[str] = set()


def replace_kernels(_module: Any) -> None:
    """Call it again after a library has registered more."""
    registered = operators_with_kernel_for("PrivateUse1")
    for name in sorted({*registered, *HOST_FUNCTIONS} - _replaced):
        namespace, _, local_name = name.partition("::")
        packet, _, overload = local_name.partition(".")
        if namespace not in _NAMESPACES or packet in _LAUNCH_NOTHING:
            continue
        # torch_npu registers kernels for a few operators that nothing defines.
        op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
        if op is None or op.is_view:
            continue
        if namespace not in _libraries:
            _libraries[namespace] = torch.library.Library(namespace, "IMPL")
        with warnings.catch_warnings(action="ignore"):
            kernel = HOST_FUNCTIONS.get(name) or _Kernel(op, name)
            _libraries[namespace].impl(local_name, kernel, "PrivateUse1", allow_override=True)
        _replaced.add(name)


class _Kernel:
    def __init__(self, op: Any, name: str) -> None:
        self._op, self._name, self._packet = op, name, name.partition(".")[0]

    @functools.cached_property
    def _parameters(self) -> list[str]:
        return [each.name for each in schema_of(self._op).arguments]

    @functools.cached_property
    def _outs(self) -> list[str]:
        arguments = schema_of(self._op).arguments
        return [each.name for each in arguments if each.is_out or (each.kwarg_only and each.name == "out")]

    @functools.cached_property
    def _written(self) -> list[str]:
        return [each.name for each in schema_of(self._op).arguments if each.is_write]

    @functools.cached_property
    def _only_writes(self) -> bool:
        schema = schema_of(self._op)
        return bool(self._outs) or not schema.returns or bool(schema.is_mutable and schema.returns[0].alias_info)

    @never_traced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = HOST_STEPS[self._name](*args) if self._name in HOST_STEPS else args
        operands = tensors_in((args, kwargs))
        device = self._device(args, kwargs, operands)
        if self._packet == "aten::copy_" and is_idle_copy(*args[:2]):
            return args[0]
        if check := CARD_CHECKS.get(self._name):
            check(*args, **kwargs)
        for out in self._outs:
            if isinstance(kwargs[out], Tensor) and not kwargs[out].numel():
                kwargs[out].resize_(self._on_meta(args, kwargs)[1][out].shape)
        by_name = dict(zip(self._parameters, args, strict=False)) | kwargs
        for name, copied in implicit_kernels(self._name, by_name, self._written):
            graphs.launch(name, lambda: None, cost_of_implicit_copy(copied))
        recording = graphs.is_recording()
        is_left_out = shapes_only.skips(self._name, operands, is_captured=recording)
        skipped = is_left_out or warm_up.skips(self._name)
        run = (lambda: None) if skipped else self._bound(args, kwargs, device)
        on_card = list(filter(is_on_card, operands))
        cost = functools.partial(cost_of, self._name, by_name, blocks_host=self._blocks_host(args, kwargs, operands))
        if self._only_writes:
            graphs.launch(self._name, run, cost(), on_card)
            written = tensors_in([kwargs[out] for out in self._outs] or args[0])[: len(schema_of(self._op).returns)]
            return written[0] if len(written) == 1 else tuple(written) or None

        # Not every operator has a Meta kernel, so one that runs now does so before it is priced.
        values = self._result_shapes(args, kwargs) if recording or skipped else run()
        if not recording:
            graphs.launch(self._name, lambda: None, cost(values))
        # Results are contiguous, as those of the vendor's operators are.
        results = each_operand(functools.partial(_allocate, device), values)
        with on_host():
            places = tensors_in(each_operand(host_view, results))
        if is_left_out:
            places = [each for each in places if not shapes_only.holds_model_values(each)]
        if recording:
            graphs.launch(self._name, lambda: _store(places, run()), cost(values), [*on_card, *tensors_in(results)])
        else:
            _store(places, None if skipped else values)
        caches = [by_name[each] for each in RETURNED_OPERANDS.get(self._name, ())]
        return (*caches, *results[len(caches) :]) if caches else results

    def _is_asynchronous(self, args: Any, kwargs: dict[str, Any], on_cpu: list[Tensor]) -> bool:
        is_asked = self._packet in _COPIES and (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
        return bool(is_asked) and all(each.is_pinned() for each in on_cpu)

    def _blocks_host(self, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> bool:
        """The host waits for a copy that is not asynchronous, and for the size of a result that depends on values."""
        if self._packet in _TAKE_HOST_INDICES:
            return any(each.is_cpu or each.dtype == torch.bool for each in tensors_in(args[1]))
        if self._packet in _COPIES and (on_cpu := [each for each in operands if each.is_cpu]):
            return not self._is_asynchronous(args, kwargs, on_cpu)
        return torch.Tag.dynamic_output_shape in self._op.tags and kwargs.get("output_size") is None

    def _device(self, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> torch.device:
        """The one card that the operands must be on."""
        cards = {each.device for each in operands if not each.is_cpu}
        on_cpu = [each for each in operands if each.is_cpu and each.dim()]
        if self._packet in _COPIES:
            on_cpu = [each for each in operands if each.is_cpu]
        elif len(cards) > 1 or (on_cpu and not self._are_indices(on_cpu, args)):
            devices = " and ".join(sorted({str(each.device) for each in operands}))
            raise CardError(f"Expected all tensors to be on the same device, but {self._name} was given {devices}.")
        if on_cpu and graphs.is_recording() and not self._is_asynchronous(args, kwargs, on_cpu):
            raise CardError(f"{self._name} makes the host wait for the card, which it cannot during a capture.")
        return next(iter(cards), None) or kwargs.get("device") or torch.device("npu")

    def _are_indices(self, on_cpu: list[Tensor], args: Any) -> bool:
        indices = tensors_in(args[1]) if self._packet in _TAKE_HOST_INDICES else []
        return all(any(each is index for index in indices) for each in on_cpu)

    def _result_shapes(self, args: Any, kwargs: dict[str, Any]) -> Any:
        results, unread = self._on_meta(args, kwargs)[0], len(RETURNED_OPERANDS.get(self._name, ()))
        return (*(each.new_empty(0) for each in results[:unread]), *results[unread:]) if unread else results

    def _on_meta(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The results' shapes, by the operator's own Meta kernel."""
        with on_host():
            args, kwargs = each_operand(_as_meta, (args, kwargs))
            try:
                return self._op(*args, **kwargs), kwargs
            except NotImplementedError as error:
                raise CardError(f"{self._name} cannot be captured, since no shape is known for its result.") from error

    def _bound(self, args: Any, kwargs: dict[str, Any], device: torch.device) -> Callable[[], Any]:
        """The call, on the memory that its operands have now."""
        function = STAND_INS.get(self._name) or (self._op if self._name.startswith("aten::") else None)
        if function is None:
            raise NotEmulatedError(f"The emulator has no stand-in for the operator {self._name}.")
        if torch.Tag.nondeterministic_seeded in self._op.tags:
            function = _seeded(function, kwargs.get("generator"), device)
        with on_host():
            args, kwargs = each_operand(_as_host, (args, kwargs))

        def run() -> Any:
            with on_host():
                return function(*args, **kwargs)

        return run


def _as_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else host_view(value)


def _as_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    if isinstance(value, Tensor) and (value.dim() or not value.is_cpu):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return None if isinstance(value, torch.Generator) else value


def _allocate(device: torch.device, like: Any) -> Any:
    return torch.empty(like.shape, dtype=like.dtype, device=device) if isinstance(like, Tensor) else like


def _store(places: list[Tensor], values: Any) -> None:
    """Without values, the results are zeros."""
    with on_host():
        if values is None:
            for place in places:
                place.zero_()
        else:
            for place, value in zip(places, tensors_in(values), strict=True):
                # A stand-in gives an empty tensor for a result that the call has not asked for.
                if value.numel():
                    place.copy_(value)


def _seeded(function: Callable[..., Any], given: torch.Generator | None, device: torch.device) -> Callable[..., Any]:
    """Draws by the seed and offset of the card's generator, and leaves the CPU's as it was."""
    npu: Any = torch.npu  # type: ignore[attr-defined]
    generator = given or npu.default_generators[npu.current_device() if device.index is None else device.index]

    def draw(*args: Any, **kwargs: Any) -> Any:
        state, offset = torch.get_rng_state(), generator.get_offset()
        generator.set_offset(offset + 4)
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_rng_state(state)

    return draw
