"""Judge values against float64, element by element.

A program cannot simply be run on float64 inputs: a cast that copied would alias, and `view(dtype)` would read other
bits. So it runs as written, and each storage has a float64 shadow on which every op is repeated.

Eager's own error at one element may be small by luck. So the shadow is also run with a rounding error of random size
at each op that rounds. That spreads widely after a cancellation or at a step of a quantiser, and not at all for a value
that was only moved.
"""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.programs.hidden_keys import HiddenKeysUnread
from tests.programs.memory import storage_id

aten = torch.ops.aten

MOST_SAMPLES = 40

_ELEMENTWISE = {
    *("add", "sub", "rsub", "mul", "div", "reciprocal", "pow", "sqrt", "rsqrt", "exp", "sigmoid", "tanh", "silu"),
    *("gelu", "leaky_relu", "index_add", "accumulate", "doubled", "erf", "softplus", "sin", "log1p", "lerp"),
}
# Their terms may cancel, so their error is in proportion to their operands and not to their result.
_SUMMING = {
    *("sum", "mean", "cumsum", "mm", "bmm", "addmm", "mv", "addmv", "dot", "convolution", "_grouped_mm"),
    *("_softmax", "_safe_softmax", "_scaled_dot_product_flash_attention_for_cpu"),
    *("native_layer_norm", "var", "std", "var_mean", "_log_softmax", "linalg_vector_norm"),
}
# Their terms cancel exactly where a row's values are all equal.
_CENTRING = {"native_layer_norm", "var", "std", "var_mean", "_softmax", "_log_softmax"}
_ADDING = {"add", "sub", "rsub"}
_CASTS = {"_to_copy": 0, "copy": 1}
"""With the position of the source."""


def _is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def _wide(dtype):
    return torch.promote_types(dtype, torch.float64) if _is_inexact(dtype) else dtype


def _rounding_error(dtype):
    """Half a unit in the last place for 16 bits. In float32, the kernels' exp and long sums lose a little more."""
    return torch.finfo(dtype).eps * (0.5 if dtype.itemsize == 2 else 2)


def _grouped_mm(rows, weights, ends):
    """ATen has none for float64."""
    experts = torch.searchsorted(ends, torch.arange(len(rows)), right=True).clamp(max=len(weights) - 1)
    return torch.einsum("tk,tkn->tn", rows, weights[experts])


def _promoted(operand, wide_operand, dtype):
    """Eager rounds a number or an integer tensor to the dtype of the sum that it enters."""
    if not dtype.is_floating_point or (isinstance(operand, Tensor) and _is_inexact(operand.dtype)):
        return wide_operand
    if isinstance(operand, Tensor):
        return wide_operand.to(dtype).double()
    return torch.tensor(operand, dtype=torch.float64).to(dtype).item() if dtype.itemsize == 2 else operand


def _is_absorbed(total, terms):
    """Where a mask of the dtype's lowest value has left nothing of the other term."""
    is_lowest = total == torch.finfo(total.dtype).min
    return is_lowest & ((total == terms[0]) | (total == terms[1]))


class Float64Shadow(TorchDispatchMode):
    """With a seed, each op that rounds errs at random by as much as its dtype's rounding can."""

    def __init__(self, seed=None):
        super().__init__()
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._shadows = {}
        self.multiplied_infinities = False

    def of(self, tensor):
        key = storage_id(tensor)
        if key not in self._shadows:
            flat = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._shadows[key] = flat, flat.to(_wide(flat.dtype), copy=True)
        flat, shadow = self._shadows[key]
        if flat.dtype != tensor.dtype:
            bits = shadow.to(flat.dtype).untyped_storage()
            flat = tensor.new_empty(0).set_(tensor.untyped_storage())
            shadow = tensor.new_empty(0).set_(bits).to(_wide(flat.dtype))
            self._shadows[key] = flat, shadow
        view = shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else view

    def _perturbed(self, value, dtype, magnitude=None):
        if self._generator is None or not (_is_inexact(dtype) and _is_inexact(value.dtype)):
            return value
        middle = 0.5 + 0.5j if value.is_complex() else 0.5
        noise = torch.rand(value.shape, dtype=value.dtype, generator=self._generator) - middle
        magnitude = (value if magnitude is None else magnitude).abs().nan_to_num(0, 0, 0)
        return value + noise * magnitude * (2 * _rounding_error(dtype))

    def _widened(self, value):
        if isinstance(value, Tensor):
            return self.of(value)
        return _wide(value) if isinstance(value, torch.dtype) else value

    def _cast(self, source, wide_source, result, wide_result):
        """A cast of an exact value has one right answer. After arithmetic, a kernel may skip it."""
        if result.dtype != source.dtype and result.itemsize <= source.itemsize:
            wide_result = self._perturbed(wide_result, result.dtype)
        return torch.where(wide_source == source, result, wide_result)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        name = op._opname.rstrip("_")
        wide_args, wide_kwargs = tree_map(self._widened, (args, kwargs))
        results = op(*args, **kwargs)
        if name in ("mm", "bmm", "addmm"):
            self.multiplied_infinities |= any(bool(each.isinf().any()) for each in args)
        if name in _ADDING:
            wide_args = [
                *(_promoted(*pair, results.dtype) for pair in zip(args[:2], wide_args, strict=False)),
                *wide_args[2:],
            ]
        # A term that `alpha` scales is rounded before the sum, except where the processor fuses the two.
        if name in _SUMMING or kwargs.get("alpha", 1) != 1:
            dtype, rows = tree_leaves(results)[0].dtype, wide_args[0]
            wide_args = list(tree_map_only(Tensor, lambda each: self._perturbed(each, dtype), wide_args))
            if name in _CENTRING and rows.dim():
                wide_args[0] = torch.where((rows == rows[..., :1]).all(-1, keepdim=True), rows, wide_args[0])
        wide_results = (_grouped_mm if name == "_grouped_mm" else op)(*wide_args, **wide_kwargs)
        pairs = list(zip(tree_leaves(results), tree_leaves(wide_results), strict=True))
        if op._schema.is_mutable and results is not args[0]:
            pairs.append((args[0], wide_args[0].clone()))
        for result, value in pairs:
            if not isinstance(result, Tensor):
                continue
            if name in _CASTS and _is_inexact(result.dtype):
                value = self._cast(args[_CASTS[name]], wide_args[_CASTS[name]], result, value)
            elif name in _ELEMENTWISE or name in _SUMMING:
                value = self._perturbed(value, result.dtype)
            if op is aten.add.Tensor and result.is_floating_point():
                value = torch.where(_is_absorbed(result, args), result, value)
            if name == "gelu":
                # Its negative tail is a cancellation inside the op.
                value = self._perturbed(value, torch.promote_types(result.dtype, torch.float32), wide_args[0])
            self.of(result).copy_(value)
        return results


def same_values(first, second):
    """Elementwise, with NaN equal to NaN."""
    return (first == second) | (first.isnan() & second.isnan())


def _distance(first, second):
    """NaN and each infinity are infinitely far from anything else."""
    dtype = torch.promote_types(second.dtype, torch.float64)
    distance = (first.to(dtype) - second.to(dtype)).abs().nan_to_num(torch.inf, torch.inf)
    return distance.masked_fill(same_values(first, second), 0)


def _are_bits_of_opposite_nans(first, second):
    """The sign of a NaN that arithmetic gives is unspecified, and `view(torch.int32)` shows it."""
    if first.dtype != torch.int32:
        return False
    return (first ^ second == torch.iinfo(torch.int32).min) & first.view(torch.float32).isnan()


def inaccurate_elements(actual, eager, evaluate):
    """For each tensor by name, a mask of the elements that err by more than twice what eager does or could.

    `evaluate` runs the program under a mode and gives its tensors by the same names.
    """
    wrong = {
        name: ~(same_values(actual[name], each) | _are_bits_of_opposite_nans(actual[name], each))
        for name, each in eager.items()
    }
    wrong = {name: mask for name, mask in wrong.items() if mask.any()}

    def shadowed(mode):
        with HiddenKeysUnread():
            tensors = evaluate(mode)
        return {name: mode.of(tensors[name]) for name in wrong}

    reference = Float64Shadow()
    exact = shadowed(reference) if wrong else {}
    errors = {name: _distance(actual[name], exact[name]) for name in wrong}
    if reference.multiplied_infinities:
        # Whether infinities cancel to NaN depends on the order of matmuls, which absorbing MLA's weights changes.
        for name, error in errors.items():
            either_is_nan = actual[name].isnan() | exact[name].isnan()
            error.masked_fill_(either_is_nan & ~actual[name].isfinite() & ~exact[name].isfinite(), 0)
    for sample in range(MOST_SAMPLES + 1):
        if not wrong:
            break
        other = shadowed(Float64Shadow(sample)) if sample else eager
        wrong = {name: mask & (errors[name] > 2 * _distance(other[name], exact[name])) for name, mask in wrong.items()}
        wrong = {name: mask for name, mask in wrong.items() if mask.any()}
    return wrong
