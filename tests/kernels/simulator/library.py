"""Stand-ins for the routines that the IR calls, found by name.

Each follows its source in AscendNPU-IR v1.2.0, under bishengir/lib/Template, in what it reads and writes, on which
pipe, and what it pads. That source is not run: the arithmetic is NumPy's in float32, and a routine is one instruction.
"""

import operator
import re
from functools import partial

import numpy as np

from tests.kernels.simulator.errors import KernelError, UnsupportedError
from tests.kernels.simulator.memory import BITS, BLOCK_BYTES, FLOATS, STORED_AS, View, round_up

_TYPE = "(?:float|half|bfloat16_t|bool|int(?:8|16|32|64)_t)"
_RANK = "[123]d"
_FRACTAL_ROWS = 16
_NO_EVENT = -1
_PAD_WITH_ZERO, _PAD_WITH_VALUE = 0, 2

_ROUTINES = {}


def _routine(pattern):
    """The pattern's named groups become keyword arguments."""
    return lambda function: _ROUTINES.setdefault(pattern, function)


def routine(name):
    for pattern, function in _ROUTINES.items():
        if found := re.fullmatch(pattern, name):
            return partial(function, **found.groupdict())
    raise UnsupportedError(f"the library routine {name}")


def _require(is_known, what):
    if not is_known:
        raise UnsupportedError(what)


def _on_vector_unit(core, compute, inputs, out, scratch=()):
    if 0 in out.sizes:
        return
    pipe = core.pipes.issue("V")
    result = compute(*(each.read(pipe) if isinstance(each, View) else each for each in inputs))
    for each in scratch:
        each.poison(pipe, core.poison)
    out.write(pipe, result)


# Vector/Elementwise and Vector/CmpSel. An axis of size 1 is broadcast.

_UNARY = {
    "abs": np.abs,
    "exp": np.exp,
    "ln": np.log,
    "not": np.invert,
    "rec": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}
_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}


@_routine(rf"v(?P<name>{'|'.join(_UNARY)})_{_RANK}_{_TYPE}")
def _unary(core, source, out, *scratch, name):
    _on_vector_unit(core, _UNARY[name], [source], out, scratch)


@_routine(rf"v(?P<name>{'|'.join(_BINARY)})(?:s?_vs|_sv)?_{_RANK}_{_TYPE}")
def _binary(core, left, right, out, *scratch, name):
    _on_vector_unit(core, _BINARY[name], [left, right], out, scratch)


@_routine(rf"vcmps?_(?P<name>eq|ne|lt|le|gt|ge)_1d_{_TYPE}")
def _compare(core, left, right, out, *, name):
    _on_vector_unit(core, getattr(operator, name), [left, right], out)


@_routine(rf"vsel_(?:vv_1d_bool|(?:vs|sv|ss)_1d)_{_TYPE}")
def _select(core, condition, chosen, other, out, *scratch):
    # The routine itself waits for the vector unit, so the calls of a loop share their scratch with no barrier.
    core.pipes.barrier("V")
    _on_vector_unit(core, np.where, [condition, chosen, other], out, scratch)


# Vector/Cast. The modes are those of `RoundMode` in HIVMAttrs.td.

_TO_NEAREST_EVEN = 0
_ROUNDINGS = {
    _TO_NEAREST_EVEN: np.rint,
    1: lambda x: np.trunc(x.astype(np.float64) + np.copysign(0.5, x)),
    2: np.floor,
    3: np.ceil,
    4: np.trunc,
}


def _converted(values, source, target, mode):
    if source in FLOATS and (target == source or target not in FLOATS):
        _require(mode in _ROUNDINGS, f"a cast from {source} to {target} in mode {mode}")
        values = _ROUNDINGS[mode](values)
    elif target in FLOATS and BITS[target] <= BITS[source]:
        _require(mode == _TO_NEAREST_EVEN, f"a cast from {source} to {target} in mode {mode}")
    if target in FLOATS:
        return values
    limits = np.iinfo(STORED_AS[target])
    return np.clip(np.nan_to_num(values.astype(np.longdouble)), limits.min, limits.max)


@_routine(rf"vcast_{_TYPE}_to_{_TYPE}_{_RANK}_with_(?:mode|temp)")
def _cast(core, source, out, *rest):
    *scratch, mode = rest
    _on_vector_unit(core, lambda values: _converted(values, source.element, out.element, mode), [source], out, scratch)


@_routine(rf"vcast_uint8_t_to_half_{_RANK}_with_mode")
def _cast_unsigned(core, source, out, _mode):
    _on_vector_unit(core, lambda values: values.view(np.uint8), [source], out)


@_routine(rf"vcast_int\d+_t_to_int\d+_t_{_RANK}_with_overflow(?:_no_size_align)?")
def _keep_low_bits(core, source, out, scratch, _mode):
    _on_vector_unit(core, np.asarray, [source], out, [scratch])


# Vector/Reduction. In a name, "r" is the axis that is reduced and "a" one that is kept.

_REDUCTIONS = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}


@_routine(rf"(?:enablevcg?_)?reduce_(?P<name>{'|'.join(_REDUCTIONS)})_(?P<axes>a*ra?)_{_TYPE}")
def _reduce(core, source, out, scratch, _neutral, *, name, axes):
    _on_vector_unit(core, partial(_REDUCTIONS[name], axis=axes.index("r"), keepdims=True), [source], out, [scratch])


# The other folders of Vector.


@_routine(rf"broadcast_(?:scalar_{_TYPE}_to_{_RANK}|(?:(?:first|middle|last)_axis_\w*align_)?{_RANK}_{_TYPE})")
def _broadcast(core, source, out, *scratch):
    _on_vector_unit(core, np.asarray, [source], out, scratch)


@_routine(rf"arange_{_RANK}_{_TYPE}")
def _arange(core, out, first, *steps):
    _on_vector_unit(core, lambda: first + np.tensordot(steps, np.indices(out.sizes), 1), [], out)


@_routine(rf"interleave_1d_{_TYPE}")
def _interleave(core, even, odd, out, scratch):
    _on_vector_unit(core, lambda *both: np.stack(both, -1).ravel(), [even, odd], out, [scratch])


@_routine(rf"deinterleave_channel_(?P<channel>[01])_from_2_channels_1d_{_TYPE}")
def _deinterleave(core, source, out, *, channel):
    _on_vector_unit(core, lambda values: values[int(channel) :: 2], [source], out)


@_routine(rf"deinterleave_channel_0_from_n_channels_[12]d_{_TYPE}")
def _compact(core, source, out):
    """The source's last stride skips the other channels. Rows are written with their padding."""
    step, sizes = source.strides[-1], out.sizes
    strides = f"the strides {source.strides} to {out.strides}"
    _require(step * BITS[source.element] % (8 * BLOCK_BYTES) == 0, f"a deinterleave from {strides}")
    if len(sizes) == 2:
        if source.strides[0] != out.strides[0] * step:
            raise KernelError(f"the vendor's routine does nothing for a deinterleave from {strides}")
        sizes = sizes[0], out.strides[0]
    _on_vector_unit(core, np.asarray, [source.reshaped(sizes, source.strides)], out.reshaped(sizes, out.strides))


@_routine(rf"transpose_2d_with_last_axis_{_TYPE}")
def _transpose(core, source, out, *scratch):
    _on_vector_unit(core, np.transpose, [source], out, scratch)


# DMA/Ubuf.


@_routine(rf"copy_ubuf_to_ubuf_{_RANK}_{_TYPE}")
def _copy(core, source, out, _pad_mode, _pad_value):
    _on_vector_unit(core, np.asarray, [source], out)


def _right_padding(source, out):
    """A block copy fills each row's last block. Rows that it cannot take are copied by element, with no padding."""
    width, per_block = out.sizes[-1], 8 * BLOCK_BYTES // BITS[out.element]
    rows_are_aligned = all(
        size == 1 or stride % per_block == 0 for size, stride in zip(out.sizes[:-1], out.strides[:-1], strict=True)
    )
    before_first_block = -out.offset % per_block
    if source.strides[-1] == out.strides[-1] == 1 and rows_are_aligned and width > before_first_block:
        return -(out.offset + width) % per_block
    return 0


@_routine(rf"load_gm_to_ubuf_{_RANK}_{_TYPE}")
def _load(core, source, out, pad_mode, pad_value, left_padding):
    """The vendor writes whole blocks of left padding on the vector unit. Here they count as part of the copy."""
    _require(pad_mode in (_PAD_WITH_ZERO, _PAD_WITH_VALUE), f"a load in pad mode {pad_mode}")
    if 0 in source.sizes:
        return
    pipe = core.pipes.issue("MTE2")
    values = source.read(pipe)
    *rows, width = source.sizes
    if padding := left_padding + _right_padding(source, out):
        padded = out.reshaped((*rows, width + padding), out.strides, -left_padding * out.strides[-1])
        padded.write(pipe, pad_value if pad_mode == _PAD_WITH_VALUE else 0)
    out.write(pipe, values)


@_routine(rf"store_ubuf_to_gm_{_RANK}_{_TYPE}")
def _store(core, source, out, atomic_kind):
    _require(not atomic_kind, f"an atomic store of kind {atomic_kind}")
    if 0 not in source.sizes:
        pipe = core.pipes.issue("MTE3")
        out.write(pipe, source.read(pipe))


# DMA/Cbuf, Cube and Fixpipe. The cube unit holds a matrix as [strip of columns, block of rows, row, column].


def _strips(matrix, rows, columns):
    """The matrix's first rows and columns, in whole strips, as [row, strip, column]."""
    width = matrix.sizes[3]
    return matrix.reshaped((rows, -(-columns // width), width), (matrix.strides[2], matrix.strides[0], 1))


def _read_matrix(pipe, matrix, rows, columns):
    return _strips(matrix, rows, columns).read(pipe).reshape(rows, -1)[:, :columns]


def _write_matrix(pipe, matrix, values):
    """The last strip is filled with zeros."""
    strips = _strips(matrix, *values.shape)
    filled = np.zeros(strips.sizes, values.dtype)
    filled.reshape(len(values), -1)[:, : values.shape[1]] = values
    strips.write(pipe, filled)


@_routine(rf"set_l1_2d_{_TYPE}")
def _fill_l1(core, value, out):
    out.write(core.pipes.issue("MTE2"), value)


@_routine(rf"nd2nz_{_TYPE}")
def _load_matrix(core, source, out):
    if 0 not in source.sizes:
        pipe = core.pipes.issue("MTE2")
        _write_matrix(pipe, out, source.read(pipe))


@_routine(rf"fixpipe_nz2nd_{_TYPE}_to_{_TYPE}_4d_to_2d")
def _store_matrix(core, source, out, _conversion, relu, splits_channels, unit_flag):
    _require(not (relu or splits_channels or unit_flag), "a fixpipe with a ReLU, split channels or a unit flag")
    _require(source.element == "f32", f"a fixpipe of {source.element}")
    if 0 not in out.sizes:
        pipe = core.pipes.issue("FIX")
        out.write(pipe, _read_matrix(pipe, source, *out.sizes))


@_routine(r"mma_tile_(?:half|bfloat16_t|float)_to_float(?P<left_transposed>_ta)?(?P<right_transposed>_tb)?")
def _matmul(core, left, right, starts_afresh, m, k, n, out, *events, left_transposed, right_transposed):
    """It writes all the rows of `out`, but only the strips that hold `n` columns. The others keep what they held."""
    left_ready, right_ready, left_free, right_free, _buffer_parity, *buffer_events, unit_flag = events
    _require(buffer_events == [_NO_EVENT] * 2 and not unit_flag, "a matmul with events for L0 or a unit flag")
    pipes, is_empty = core.pipes, 0 in (m, k, n)
    rows, columns = out.sizes[1] * out.sizes[2], round_up(n, _FRACTAL_ROWS)

    def load(matrix, shape, is_transposed, ready, free):
        if ready != _NO_EVENT:
            pipes.wait_flag("MTE2", "MTE1", ready)
        values = None
        if not is_empty:
            values = _read_matrix(pipes.issue("MTE1"), matrix, *(reversed(shape) if is_transposed else shape))
            values = values.T if is_transposed else values
        if free != _NO_EVENT:
            pipes.set_flag("MTE1", "MTE2", free)
        return values

    left = load(left, (rows, k), left_transposed, left_ready, left_free)
    right = load(right, (k, columns), right_transposed, right_ready, right_free)
    if is_empty:
        return
    pipes.order("MTE1", "M")
    pipe = pipes.issue("M")
    _write_matrix(pipe, out, left @ right + (0 if starts_afresh else _read_matrix(pipe, out, rows, columns)))
    pipes.order("M", "MTE1")
