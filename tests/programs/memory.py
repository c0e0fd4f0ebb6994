"""Turn the description of a call into tensors with data."""

import math

import torch

from tests.programs.program import Input

ZERO_POINT = 3


def element_indices(shape, strides, offset):
    """Where in its storage each element of a view lies, as a flat tensor."""
    indices = torch.tensor(offset)
    for size, stride in zip(shape, strides, strict=True):
        indices = indices[..., None] + torch.arange(size) * stride
    return indices.flatten()


def _normal(count, dtype, generator):
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < 0.6
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(count, generator=generator, dtype=dtype)
    bound = 128 if dtype == torch.int8 else 10
    return torch.randint(-bound, bound, (count,), generator=generator, dtype=dtype)


def _values(given, count, generator):
    values, width = _normal(count, given.dtype, generator), given.shape[-1] if given.shape else 1
    match given.fill:
        case "weight":
            values /= width**0.5
        case "scale":
            values = values.abs() / 50 + 0.01
        case "large":
            values *= 40
        case "zero row":
            values[:width] = 0
        case "nonfinite":
            places = torch.randint(count, (2,), generator=generator)
            values[places] = values.new_tensor([torch.nan, torch.inf, -torch.inf])[places % 3]
        case "additive mask":
            values = torch.zeros_like(values).masked_fill(values < -0.3, -torch.inf)
        case "finite mask":
            values = torch.zeros_like(values).masked_fill(values < -0.3, torch.finfo(given.dtype).min)
        case "indices":
            values = torch.randint(given.limit, (count,), generator=generator, dtype=given.dtype)
        case "distinct indices":
            values = torch.randperm(given.limit, generator=generator, dtype=given.dtype)[
                torch.arange(count) % given.limit
            ]
    return values


def _rows(given, generator):
    """The values of a fill that says something of each row, or None."""
    rows = _normal(math.prod(given.shape), given.dtype, generator).view(-1, given.shape[-1] if given.shape else 1)
    has_few_exponents = given.dtype == torch.float16
    match given.fill:
        case "flat rows":
            levels = rows.new_tensor([0.01, 1, 1000])[torch.arange(len(rows)) % 3, None]
            return (rows[:, :1] * levels).expand_as(rows)
        case "huge":
            return rows * (1e3 if has_few_exponents else 1e20)
        case "tiny":
            return rows * (1e-3 if has_few_exponents else 1e-25)
        case "outliers":
            rows[:, 0] = 2e4
        case "masked rows":
            rows = torch.zeros_like(rows).masked_fill(rows < -0.3, torch.finfo(given.dtype).min)
            rows[0] = torch.finfo(given.dtype).min
        case "positions":
            rows += 3000
        case "codes":
            rows = rows.abs() % 16
            rows[0], rows[:, 0] = ZERO_POINT, ZERO_POINT
        case "zero points":
            rows.fill_(ZERO_POINT)
        case _:
            return None
    return rows


def random_storages(call, seed):
    """The contents of each storage of a call, as flat tensors."""
    generator, storages = torch.Generator().manual_seed(seed), {}
    inputs = [each for each in call.values() if isinstance(each, Input)]
    for each in sorted(inputs, key=lambda each: -each.end):
        if each.storage not in storages:
            storages[each.storage] = _normal(each.end, each.dtype, generator)
        if each.fill != "normal" and 0 not in each.shape:
            places = element_indices(each.shape, each.strides, each.offset)
            if (values := _rows(each, generator)) is None:
                places = places.unique()
                values = _values(each, len(places), generator)
            # Read as another operand, the dtype's lowest value would make overflow depend on the order of arithmetic.
            is_shared = sum(other.storage == each.storage for other in inputs) > 1
            if each.fill in ("finite mask", "masked rows") and is_shared:
                values = values.clamp(min=-30)
            storages[each.storage][places] = values.flatten()
    return storages


def copies(storages):
    return {name: storage.clone() for name, storage in storages.items()}


def arguments(call, storages):
    """The keyword arguments of a call, as views of these storages."""
    model, values = torch.nn.Module(), {}
    owners = [each.storage for each in call.values() if isinstance(each, Input)]
    for name, given in call.items():
        if not isinstance(given, Input):
            values[name] = values[given] if isinstance(given, str) else given
            continue
        tensor = storages[given.storage].as_strided(given.shape, given.strides, given.offset)
        if owners.count(given.storage) == 1 and tensor.numel() == given.end:
            # Dynamo traces a view together with its base, and an ordinary input has none.
            tensor = tensor.detach()
        for dim in given.dynamic_dims:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        for dim in given.unbacked_dims:
            torch._dynamo.decorators.mark_unbacked(tensor, dim)
        if given.role == "parameter":
            model.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        elif given.role == "buffer":
            model.register_buffer(name, tensor)
        else:
            values[name] = tensor
    return {"model": model, **values}


def storage_id(tensor):
    return tensor.untyped_storage()._cdata
