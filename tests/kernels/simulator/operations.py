"""The operations that do not branch or block. Each is prepared once, as a function of a core and its operands."""

import math
from dataclasses import replace

from tests.kernels.simulator import library, scalars
from tests.kernels.simulator.errors import UnsupportedError
from tests.kernels.simulator.memory import View, dense_strides
from tests.kernels.simulator.parser import MemrefType

# In a list of offsets, sizes or strides, this stands for the next operand.
_DYNAMIC = -(2**63)

_PLAIN = {
    "arith.select": lambda core, condition, chosen, other: chosen if condition else other,
    "memref.cast": lambda core, view: view,
    "memref.dim": lambda core, view, axis: view.sizes[axis],
    "memref.extract_strided_metadata": lambda core, view: (
        view.reshaped((), (), -view.offset),
        view.offset,
        *view.sizes,
        *view.strides,
    ),
    "hivm.hir.get_block_idx": lambda core: core.block,
    "hivm.hir.get_sub_block_idx": lambda core: core.sub_block,
    # These set registers that only the library's own code and the flags between cores read.
    "hivm.hir.set_mask_norm": lambda core: None,
    "hivm.hir.set_ffts_base_addr": lambda core, address: None,
}
_PREPARED = dict.fromkeys(scalars.NAMES, scalars.prepare)


def _prepares(name):
    return lambda function: _PREPARED.setdefault(name, function)


def prepare(operation):
    if operation.name in _PLAIN:
        return _PLAIN[operation.name]
    if operation.name not in _PREPARED:
        raise UnsupportedError(f"the operation {operation.name}")
    return _PREPARED[operation.name](operation)


def pipe_of(operation, attribute):
    return operation.keyword(attribute).removeprefix("PIPE_")


def _result_type(operation):
    return MemrefType.parse(operation.result_types[0])


def _filled(static_lists, operands):
    """The lists, with an operand in place of each entry that is known only at run time."""
    operands = iter(operands)
    return [[next(operands) if each in (None, _DYNAMIC) else each for each in static] for static in static_lists]


def _layout_of(operation):
    return [operation.integers(f"static_{part}") for part in ("offsets", "sizes", "strides")]


def _typed_strides(result, strides):
    """An axis of size 1 could have any stride, and takes the one that its type gives."""
    return [found if typed is None else typed for typed, found in zip(result.strides, strides, strict=True)]


@_prepares("hivm.hir.pointer_cast")
def _planned_buffer(operation):
    result = _result_type(operation)
    if operation.integers("operandSegmentSizes")[0] != 1 or any(result.strides):
        raise UnsupportedError(f"a pointer_cast with several addresses or with strides, on {operation}")
    return lambda core, address, *sizes: View.dense(
        core.memories[result.space], address, result.element, *_filled([result.sizes], sizes)
    )


@_prepares("memref.view")
def _part_of_bytes(operation):
    result = _result_type(operation)

    def run(core, source, shift, *sizes):
        view = View.dense(source.memory, source.address + shift, result.element, *_filled([result.sizes], sizes))
        return replace(view, end=min(view.end, source.end))

    return run


@_prepares("memref.reinterpret_cast")
def _reinterpret_cast(operation):
    layout = _layout_of(operation)

    def run(core, source, *operands):
        (offset,), sizes, strides = _filled(layout, operands)
        return source.reshaped(sizes, strides, offset - source.offset)

    return run


@_prepares("memref.subview")
def _subview(operation):
    layout, result = _layout_of(operation), _result_type(operation)
    # The result may lack some axes of size 1.
    kept = []
    for axis, size in enumerate(layout[1]):
        if result.sizes[len(kept) : len(kept) + 1] == (None if size == _DYNAMIC else size,):
            kept.append(axis)

    def run(core, source, *operands):
        offsets, sizes, steps = _filled(layout, operands)
        strides = _typed_strides(result, [source.strides[axis] * steps[axis] for axis in kept])
        return source.element_at(offsets).reshaped([sizes[axis] for axis in kept], strides)

    return run


def _groups_of(operation):
    groups = operation.attributes["reassociation"][1:-1].split("]")[:-1]
    return [[int(axis) for axis in group.strip(", [").split(",")] for group in groups]


@_prepares("memref.collapse_shape")
def _collapse_shape(operation):
    groups, result = _groups_of(operation), _result_type(operation)

    def run(core, source):
        sizes = [math.prod(source.sizes[axis] for axis in group) for group in groups]
        innermost = [([axis for axis in group if source.sizes[axis] != 1] or group)[-1] for group in groups]
        return source.reshaped(sizes, _typed_strides(result, [source.strides[axis] for axis in innermost]))

    return run


@_prepares("memref.expand_shape")
def _expand_shape(operation):
    groups, result = _groups_of(operation), _result_type(operation)
    static_sizes = operation.integers("static_output_shape")

    def run(core, source, *operands):
        (sizes,) = _filled([static_sizes], operands)
        strides = [
            outer * inner
            for group, outer in zip(groups, source.strides, strict=True)
            for inner in dense_strides([sizes[axis] for axis in group])
        ]
        return source.reshaped(sizes, _typed_strides(result, strides or [1] * len(sizes)))

    return run


@_prepares("hivm.hir.bitcast")
def _bitcast(operation):
    element = _result_type(operation).element
    return lambda core, source: replace(source, element=element)


@_prepares("memref.load")
def _load(operation):
    convert = scalars.converter(operation.result_types[0])
    return lambda core, view, *indices: convert(view.element_at(indices).read(core.pipes.issue("S")))


@_prepares("memref.store")
def _store(operation):
    if MemrefType.parse(operation.operand_types[1]).space == "gm":
        raise UnsupportedError(f"a scalar store to global memory, which goes through the data cache, on {operation}")
    return lambda core, value, view, *indices: view.element_at(indices).write(core.pipes.issue("S"), value)


@_prepares("func.call")
def _call(operation):
    return library.routine(operation.attributes["callee"].removeprefix("@"))


@_prepares("hivm.hir.pipe_barrier")
def _pipe_barrier(operation):
    pipe = pipe_of(operation, "pipe")
    return lambda core: core.pipes.barrier(pipe)


def _flag_of(operation):
    """Its pipes, and its event unless that is an operand."""
    events = [operation.keyword("static_event_id")] if "static_event_id" in operation.attributes else []
    pipes = pipe_of(operation, "set_pipe"), pipe_of(operation, "wait_pipe")
    return *pipes, *(int(each.removeprefix("EVENT_ID")) for each in events)


@_prepares("hivm.hir.set_flag")
def _set_flag(operation):
    flag = _flag_of(operation)
    return lambda core, *event: core.pipes.set_flag(*flag, *event)


@_prepares("hivm.hir.wait_flag")
def _wait_flag(operation):
    flag = _flag_of(operation)
    return lambda core, *event: core.pipes.wait_flag(*flag, *event)


def core_flag_of(operation, operands):
    """The number of a flag between cores."""
    return operation.integers("static_flag_id")[0] if "static_flag_id" in operation.attributes else operands[0]


@_prepares("hivm.hir.sync_block_set")
def _sync_block_set(operation):
    if "INTRA_BLOCK" not in operation.attributes.get("tsync_instr_mode", "INTRA_BLOCK"):
        raise UnsupportedError(f"a flag of mode {operation.keyword('tsync_instr_mode')}, on {operation}")
    pipe = pipe_of(operation, "tpipe")
    return lambda core, *operands: core.signal_peers(pipe, core_flag_of(operation, operands))
