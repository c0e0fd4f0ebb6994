"""Run a case in stock Triton's interpreter, checking every address that its kernels touch."""

from collections import Counter, deque
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import interpreter_builder

from tests.kernels.launches import record_launches

# The interpreter holds bfloat16 as integers, and multiplies those.
DTYPE = torch.float16


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _run(launch, counted):
    spans = [_span(each) for each in launch.arguments.values() if torch.is_tensor(each) and each.numel()]
    loaded, latest_loads = Counter(), deque(maxlen=3)
    storage = None if counted is None else counted.untyped_storage()
    first, end = (0, 2**63) if storage is None else (storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def checked(name, mask_position):
        access = getattr(interpreter_builder, name)

        def call(pointers, *rest):
            mask = np.broadcast_to(rest[mask_position].data, pointers.data.shape)
            addresses = pointers.data[mask]
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                assert any(first <= low and high <= last for first, last in spans), f"{name} is out of bounds"
            result = access(pointers, *rest)
            if name == "create_masked_load":
                loaded[interpreter_builder.grid_idx[0]] += int(((first <= addresses) & (addresses < end)).sum())
                latest_loads.append((result.data, mask))
            return result

        return mock.patch.object(interpreter_builder, name, call)

    def narrowed_dot(left, right, *rest, dot=interpreter_builder.create_dot):
        """The vendor's compiler multiplies only the keys that were loaded. The other columns hold what they held."""
        product = dot(left, right, *rest)
        for keys, mask in latest_loads:
            if np.may_share_memory(keys, right.data) and right.data.strides != keys.strides:
                product.data[:, ~mask.any(1)] = np.nan
        return product

    with (
        checked("create_masked_load", 0),
        checked("create_masked_store", 1),
        mock.patch.object(interpreter_builder, "create_dot", narrowed_dot),
        np.errstate(over="ignore"),
    ):
        launch.kernel[(launch.programs,)](**launch.arguments)
    return [loaded[program] for program in range(launch.programs)]


def interpret(case, operands, counted=None):
    """Return the result, and for each launch the number of elements that each program loaded.

    With `counted`, only the loads from that tensor's storage count.
    """
    result, launches = record_launches(case.launch, operands)
    return result, [_run(launch, counted) for launch in launches]


def assert_agrees_with_reference(case):
    operands = case.operands(DTYPE)
    result, loads = interpret(case, operands)
    case.check(operands, result)
    return loads
