"""Statements that no rule looks for: views, copies, casts, writes, arithmetic, graph breaks and custom ops."""

import torch

from tests.programs.inputs import ROWS
from tests.programs.writer import FLOATS

_DTYPES = (*FLOATS, torch.int64, torch.int32, torch.bool)
_FLOAT_VARIANTS = (0.25, 0.5, 1.5), (2.0, 1.0, 0.0), (1.0, -0.5, 3.0)


def new_input(writer):
    shape = writer.pick((ROWS, 8), (ROWS, 8), (ROWS, 8), (8,), (4, 4), (2, ROWS, 8), (2, 2, ROWS, 8), ())
    dtype = writer.pick(*[writer.dtype] * 12, torch.int64, torch.int64, *_DTYPES)
    return writer.new_input(shape, dtype, role=writer.pick("argument", "argument", "argument", "buffer"))


def _dim(writer, x):
    return writer.pick(*range(max(writer.example(x).dim(), 1)))


def _number(writer, x):
    """A constant, or now and then an argument that changes."""
    floats = writer.example(x).is_floating_point()
    if writer.chance(15):
        integers = (2, 3, 5), (3, 2, 1), (1, 0, -2), (True, False, True)
        return writer.scalar(*writer.pick(*_FLOAT_VARIANTS * floats, *integers))
    return writer.pick(2, 1, 0, -3, *[0.5, 1.0] * floats)


def _position(writer):
    return (
        writer.scalar(*writer.pick((0, 1, 2), (2, 3, 1), (1, -1, 0))) if writer.chance(8) else writer.pick(1, 0, 2, -1)
    )


def _like(writer, x):
    """A tensor of x's shape, as source."""
    if (shape := writer.shape(x)) is None:
        return f"{x}.flip(0)"
    return writer.tensor(shape, writer.pick(*[writer.example(x).dtype] * 9, torch.bfloat16))


def _subscript(writer, x):
    start = _position(writer)
    index = writer.pick(f"{start}:", f"{start}", f":{start}", f"{start}:{start} + 1", "::2", "1::2", "1:3", ":")
    return f"[{':, ' * _dim(writer, x)}{index}]"


def _as_strided(writer, x):
    geometry = writer.pick("(2,), (1,)", "(2, 3), (1, 1)", "(2, 2), (4, 1)", "(3,), (2,)", f"{x}.shape, {x}.stride()")
    return f"{x}.as_strided({geometry}{writer.pick('', ', 0', ', 0', ', 1')})"


def view(writer, x):
    return writer.pick(
        *[lambda: f"{x}{_subscript(writer, x)}"] * 6,
        *[lambda: _as_strided(writer, x)] * 2,
        *[lambda: f"{x}.transpose({_dim(writer, x)}, -1)"] * 2,
        *[lambda: writer.pick(f"{x}[None]", f"{x}.detach()", f"{x}.view({x}.shape)", f"{x}.squeeze()", f"{x}[...]")]
        * 2,
        lambda: writer.pick(f"{x}.view(-1)", f"{x}.reshape(-1, 2)", f"{x}.flatten()", f"{x}.unflatten(-1, (2, -1))"),
        lambda: writer.pick(f"{x}.expand(2, *{x}.shape)", f"{x}.expand_as({x})", f"{x}[..., :1].expand_as({x})"),
        lambda: f"{x}.{writer.pick('chunk(2, ', 'split(2, ', 'unbind(')}{_dim(writer, x)})[{writer.pick(0, 1)}]",
        lambda: writer.pick(f"{x}.diagonal()", f"{x}.unfold(-1, 2, 2)", f"{x}.movedim(0, -1)"),
        lambda: f"{x}.view({writer.pick(torch.int32, torch.int16, torch.int8, writer.example(x).dtype)})",
    )()


def copy(writer, x):
    """A new tensor with x's values, which a clean-up may be tempted to take for x."""
    dtype = writer.example(x).dtype
    return writer.pick(
        *[f"{x}.clone()"] * 8,
        f"{x}.contiguous()",
        f"{x}.contiguous()",
        f"{x}.clone(memory_format=torch.contiguous_format)",
        f"{x} * 1",
        f"{x} * 1",
        f"{x} + 0",
        f"{x} / 1",
        f"{x}.to({dtype}, copy=True)",
        f"{x}.double().to({dtype})",
        f"torch.cat([{x}])",
        f"torch.cat([{x}, {x}[:0]])",
        f"torch.cat([{x}, -{x}])[: len({x})]",
        f"torch.empty_like({x}).copy_({x})",
        f"{x}.new_zeros({x}.shape).copy_({x})",
    )


def cast(writer, x):
    round_trip = f"{x}.to({writer.pick(*FLOATS)}).to({writer.example(x).dtype})"
    # What a float out of range becomes as an integer is not defined.
    integers = f"{x}.nan_to_num().clamp(-99, 99).to({writer.pick(torch.int64, torch.int32, torch.int8)})"
    return writer.pick(*[f"{x}.to({writer.pick(*FLOATS, torch.bool)})"] * 2, round_trip, integers)


def arithmetic(writer, x):
    return writer.pick(
        *[lambda: f"{x} {writer.pick('+', '*', '-')} {_like(writer, x)}"] * 4,
        *[lambda: f"{x} {writer.pick('+', '*', '-', '/', '>')} {_number(writer, x)}"] * 3,
        lambda: f"{x}.clamp({writer.pick('max', 'min')}={_number(writer, x)})",
        lambda: f"torch.add({x}, {_like(writer, x)}, alpha={_number(writer, x)})",
        lambda: f"{writer.pick('torch.full_like', 'F.leaky_relu', 'torch.fill')}({x}, {_number(writer, x)})",
        lambda: writer.pick(f"-{x}", f"{x}.relu()", f"{x}.abs()", f"{x}.tanh()", f"{x}.softmax(-1)", f"{x}.flip(-1)"),
        lambda: f"{x}.{writer.pick('sum', 'amax', 'cumsum', 'argmax')}({_dim(writer, x)})",
        lambda: f"torch.{writer.pick('cat', 'stack')}([{x}, {_like(writer, x)}], {_dim(writer, x)})",
        lambda: f"torch.where({x} > 0, {x}, {_like(writer, x)})",
        lambda: f"{x} + (torch.arange({x}.shape[-1]) + {writer.scalar(2, 3, 7)})",
        lambda: f"{x} * {x}.shape[0]",
        lambda: f"{x} + 1 if {writer.scalar(True, False, True)} else {x}",
        lambda: f"{x}[{x} > 0].sum()",
    )()


def _indexed_write(writer, x):
    if not (shape := writer.shape(x)):
        return f"{x}.zero_()"
    dim = _dim(writer, x)
    size = min(writer.rows) if shape[dim] == ROWS else shape[dim]
    if size == 0:
        return f"{x}.zero_()"
    count = writer.pick(1, min(size, 2))
    index = writer.new_input((count,), torch.int64, "distinct indices", limit=size)
    new = writer.tensor((*shape[:dim], count, *shape[dim + 1 :]), writer.example(x).dtype)
    return writer.pick(
        f"{x}.index_copy_({dim}, {index}, {new})",
        f"{x}[{':, ' * dim}{index}] = {new}",
        f"{x}.index_add_({dim}, {index}, {new})",
        f"{x}.index_fill_({dim}, {index}, 7)",
        f"{x}.scatter_({dim}, {index}.view({[-1 if at == dim else 1 for at in range(len(shape))]}), {new})",
    )


def in_place(writer, x):
    """A statement that writes x."""

    def assignment():
        part = _subscript(writer, x)
        source = writer.pick(_number, _number, lambda *_: f"{_like(writer, x)}{part}", lambda *_: f"{x}{part} * 2")
        return f"{x}{part} {writer.pick('=', '=', '+=')} {source(writer, x)}"

    return writer.pick(
        *[lambda: f"{x}.{writer.pick('add_', 'mul_', 'sub_', 'fill_')}({_number(writer, x)})"] * 4,
        *[assignment] * 5,
        *[lambda: f"{x}.{writer.pick('copy_', 'copy_', 'add_', 'mul_')}({_like(writer, x)})"] * 4,
        *[lambda: _indexed_write(writer, x)] * 3,
        lambda: writer.pick(f"{x}.neg_()", f"{x}.zero_()", f"{x}.relu_()", f"{x}.masked_fill_({x} > 0, 5)"),
        lambda: f"custom_ops.accumulate({x}, {_like(writer, x)})",
    )()


def custom_op(writer, x):
    return writer.pick(
        lambda: f"custom_ops.doubled({x})",
        lambda: f"custom_ops.exchange({x}, {_like(writer, x)})",
        lambda: f"custom_ops.table({writer.new_input((), torch.int64, 'indices', limit=2)}) + {x}",
    )()


def _assigning(expression):
    return lambda writer: writer.assign(expression(writer, writer.variable()))


def _write(writer):
    writer.write(in_place(writer, writer.variable()))


def _chain(writer):
    """Views and copies of each other, whose offsets, extents and strides differ though their values do not."""
    x = writer.variable()
    for step in (view, copy, writer.pick(view, _as_strided, _as_strided)):
        x = writer.assign(step(writer, x)) or x
    if writer.chance(60):
        writer.assign(arithmetic(writer, x))


def _reordered_writes(writer):
    """Writes to a tensor and to its copy, in any order."""
    original = writer.variable()
    both = original, writer.assign(copy(writer, original)) or original
    for _ in range(writer.pick(1, 2, 2, 3)):
        target, other = writer.pick(both, both[::-1])
        writer.write(f"{target}.copy_({other})" if writer.chance(25) else in_place(writer, target))
    if writer.chance(60):
        writer.assign(view(writer, both[1]))


def _changing_float(writer):
    """Tracing turns some uses of a float argument into tensor arithmetic, and freezes its value for others."""
    x, number = writer.variable(), writer.scalar(*writer.pick(*_FLOAT_VARIANTS))
    uses = (
        f"{x} * {number}",
        f"{x}.clamp(max={number})",
        f"{x}.masked_fill({x} < 0, {number})",
        f"{x}.abs() ** {number}",
    )
    writer.assign(writer.pick(*uses) + writer.pick("", f" * {number}", f" + 2 * {number}"))


def _graph_break(writer):
    writer.write("torch._dynamo.graph_break()")


_WEIGHTS = {
    _assigning(arithmetic): 6,
    _assigning(view): 5,
    _assigning(copy): 3,
    _write: 7,
    _assigning(cast): 2,
    _chain: 2,
    _reordered_writes: 2,
    _assigning(custom_op): 2,
    _changing_float: 1,
    _graph_break: 1,
}
STATEMENTS = [statement for statement, weight in _WEIGHTS.items() for _ in range(weight)]
