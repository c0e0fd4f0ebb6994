"""Draw how inputs lie in memory, and how that and their sizes change from call to call."""

import dataclasses

from tests.programs.program import Input

ROWS = "rows"
"""Stands in a shape for the one size that may change between calls."""

VARIANTS = 3
"""A program is called with this many choices of its sizes and scalars. The third shows what the second froze."""

_LAYOUTS = ("contiguous",) * 10 + (
    "offset",
    "offset",
    "padded rows",
    "transposed",
    "every other",
    "expanded",
    "windows",
)


def concrete(shape, rows):
    return tuple(rows if size == ROWS else size for size in shape)


def _strides(shape, layout):
    order = list(range(len(shape)))
    if layout == "transposed":
        order[-2:] = order[-2:][::-1]
    strides, step = [0] * len(shape), 2 if layout == "every other" else 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1) + (3 if layout == "padded rows" and dim == order[-1] else 0)
    if len(shape) > 1 and layout in ("expanded", "windows"):
        strides[0] = int(layout == "windows")
    return tuple(strides)


def draw_input(writer, name, shape, dtype, **details):
    """One input, in each variant."""
    layout = writer.pick(*_LAYOUTS)
    offset = writer.pick(1, 4) if layout in ("offset", "padded rows") else 0
    if writer.marking:
        details[writer.marking] = tuple(dim for dim, size in enumerate(shape) if size == ROWS)
    shapes = [concrete(shape, rows) for rows in writer.rows]
    return [Input(name, dtype, each, _strides(each, layout), offset, **details) for each in shapes]


def _tensors(call):
    return [name for name, each in call.items() if isinstance(each, Input) and not each.limit]


def _shared(writer, calls):
    """The same calls, with one input in the storage of another."""
    first = calls[0]
    names = _tensors(first)
    pairs = [(a, b) for at, a in enumerate(names) for b in names[at + 1 :] if first[a].dtype == first[b].dtype]
    if not pairs:
        return calls
    # Aliasing changes a result only through a write.
    written = [pair for pair in pairs if any(map(writer.is_written, pair))]
    owner, guest = writer.pick(*written or pairs)
    how = writer.pick("overlapping", "overlapping", "shifted", "adjacent", "identical")
    alike = all(call[owner].shape == call[guest].shape for call in calls)
    if how == "identical" and alike and first[owner].role == first[guest].role == "argument":
        return [{**call, guest: owner} for call in calls]

    def moved(call):
        offset = {"shifted": call[owner].offset + 2, "adjacent": call[owner].end}.get(how, call[guest].offset)
        return dataclasses.replace(call[guest], storage=call[owner].storage, offset=offset)

    return [{**call, guest: moved(call)} for call in calls]


def _shifted(writer, calls):
    """The same calls, with one input further into its storage."""
    if not (names := _tensors(calls[0])):
        return calls
    name, shift = writer.pick(*names), writer.pick(1, 8)
    return [{**call, name: dataclasses.replace(call[name], offset=call[name].offset + shift)} for call in calls]


def draw_runs(writer, calls):
    """Two runs, made of the variants of a call. Each repeats a call often enough for it to be replayed."""
    first = _shared(writer, calls) if writer.chance(12) else calls
    later = writer.pick(*[lambda *_: first] * 6, _shared, _shared, _shared, _shifted)(writer, calls)
    # Dynamo does not guard on all aliasing, so within a run it is mostly the offsets that change.
    last = writer.pick(*[lambda *_: first] * 11, *[_shifted] * 4, _shared)(writer, first)
    if calls.count(calls[0]) == VARIANTS:
        warm_up = (first[0],) * (3 if writer.dynamic or writer.marking else 2)
        return (*warm_up, last[0]), (later[0],) * 2
    if writer.dynamic or writer.marking:
        return (first[0], first[0], first[0], last[1]), (later[2], later[2], later[2], later[0])
    # Dynamo makes a size or a scalar symbolic when it first changes, so both runs start alike.
    return (first[0], first[1], first[1], first[1], last[2]), (later[0], later[2])
