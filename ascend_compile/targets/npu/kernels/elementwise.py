"""Write a row program as a Triton kernel for the vector cores, and launch it.

A task is a tile of rows, or one tile of their columns if nothing is reduced. Each reduction and each width of results
is a loop over the columns, which computes the values that it needs again. Addresses are affine in a tile, so that the
vendor's compiler moves whole blocks.
"""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ascend_compile.ops.row_program import REDUCTIONS, RowProgram

# With all its float32 values and double buffering, a tile stays within the 192 KiB of UB on A2 and A3.
_UB_FLOATS, _MOST_TILE_ELEMENTS, _MIN_COLUMNS = 16384, 2048, 32
_FLOATS_PER_BLOCK, _TILES_OF_GAPS = 8, 3

_SIGMOID = "(1.0 / (1.0 + tl.exp(-({}))))"
_TANH_SERIES = "{0} * (1.0 + {0} * {0} * (-1 / 3 + {0} * {0} * (2 / 15 - {0} * {0} * (17 / 315))))"
_FORMULAS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/"))},
    **{name: f"tl.{name}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)" for name in ("maximum", "minimum")},
    **{
        name: f"tl.where({{0}} {sign} {{1}}, 1.0, 0.0)"
        for name, sign in (("less", "<"), ("less_equal", "<="), ("equal", "=="))
    },
    "where": "tl.where({0} != 0.0, {1}, {2})",
    "mul_add": "{0} * {1} + {2}",
    "neg": "{0} * -1.0",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "floor", "exp", "log", "sin", "cos", "erf")},
    # Near 0 the difference would lose its digits, and the series does not.
    "tanh": f"tl.where(tl.abs({{0}}) < 0.2, {_TANH_SERIES}, 2.0 * {_SIGMOID.format('2.0 * {0}')} - 1.0)",
    "sigmoid": _SIGMOID.format("{0}"),
    "gelu": "0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))",
    "gelu_tanh": "{0} * " + _SIGMOID.format("{0} * (1.5957691216057308 + 0.07135481627260025 * {0} * {0})"),
    **{name: f"{{0}}.to(tl.{name}).to(tl.float32)" for name in ("bfloat16", "float16")},
}
_NEUTRAL = {"add": "0.0", "maximum": 'float("-inf")', "minimum": 'float("inf")'}
_OF_ONE_VALUE = {
    "width": "tl.full([1, 1], 1.0, tl.float32)",
    **dict.fromkeys(("variance", "deviation"), "({0} - {1}) / {2}"),
}
_MEAN = f"""\
highest_{{i}}, lowest_{{i}} = tl.max(high_{{i}}, 1)[:, None], tl.min(low_{{i}}, 1)[:, None]
v{{i}} = tl.sum(total_{{i}}, 1)[:, None] / {{width}}
v{{i}} = tl.where(tl.abs(v{{i}}) < float("inf"), v{{i}}, tl.sum(shrunk_{{i}}, 1)[:, None] / {{width}} * {2.0**32})
v{{i}} = tl.where(v{{i}} > highest_{{i}}, highest_{{i}}, tl.where(v{{i}} < lowest_{{i}}, lowest_{{i}}, v{{i}}))"""
_UNIT = f"""\
reach_{{i}} = tl.maximum(tl.abs(highest_{{mean}}), tl.abs(lowest_{{mean}}))
unit_{{i}} = tl.where(reach_{{i}} > {2.0**44}, {2.0**-80}, tl.where(reach_{{i}} < {2.0**-36}, {2.0**84}, 1.0))
centre_{{i}} = v{{mean}} * unit_{{i}}"""
# The distances' own sum corrects for the rounding of the mean.
_SPREAD = """\
drift_{i} = tl.sum(total_{i}, 1)[:, None]
scaled_{i} = tl.sum(squares_{i}, 1)[:, None] - drift_{i} / {width} * drift_{i}
scaled_{i} = tl.where(scaled_{i} < 0.0, 0.0, scaled_{i}) / v{divisor}"""
# These keep several totals, and the terms of each.
_MORE_TILES = {"mean": 4, "variance": 3, "deviation": 3}


class _Layout(NamedTuple):
    """What is compiled into a kernel. Sizes and the strides of rows are not."""

    outer_rank: int
    width_classes: tuple[int | None, ...]
    """For each input and then each result, which of the distinct widths it has. None is a width of 1."""
    column_strides: tuple[int, ...]
    are_bools: tuple[bool, ...]
    shares_rows: tuple[bool, ...]
    """For each tensor, whether all rows of a tile are one."""
    rows: int
    columns: int


class _Writer:
    def __init__(self, program: RowProgram, layout: _Layout) -> None:
        self._program, self._layout, self._lines = program, layout, list[str]()
        self._classes: list[int | None] = []
        for name, operands, literal in program.instructions:
            classes = [layout.width_classes[int(literal)]] if name == "load" else [self._classes[i] for i in operands]
            wide = next((each for each in classes if each is not None), None)
            self._classes.append(None if name in REDUCTIONS else wide)

    def source(self) -> str:
        layout, tensors = self._layout, range(len(self._layout.width_classes))
        outer = range(layout.outer_rank)
        numbers = [
            *("tasks", "parts", "row_tiles", "row_count"),
            *(f"size_{dim}" for dim in outer),
            *(f"width_{each}" for each in dict.fromkeys(layout.width_classes) if each is not None),
            *(f"stride_{tensor}_{dim}" for tensor in tensors for dim in (*outer, "row")),
        ]
        self._find_the_task_s_rows()
        for index, each in enumerate(self._classes):
            if each is None:
                self._compute_single(index)
        self._store_results()
        parameters = ", ".join([*(f"tensor_{each}" for each in tensors), *numbers])
        header = [
            f"@triton.jit(do_not_specialize={numbers})",
            f"def elementwise({parameters}):",
            "    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):",
        ]
        return "\n".join([*header, *(f"        {line}" for line in self._lines), ""])

    def _find_the_task_s_rows(self) -> None:
        layout = self._layout
        self._lines += [
            f"first_column = task % parts * {layout.columns}",
            f"first_row = task // parts % row_tiles * {layout.rows}",
            f"row = tl.arange(0, {layout.rows})[:, None]",
            f"column = tl.arange(0, {layout.columns})[None, :]",
            "is_row = row < row_count - first_row",
            "rest = task // parts // row_tiles",
        ]
        for dim in reversed(range(layout.outer_rank)):
            self._lines += [f"index_{dim} = tl.cast(rest % size_{dim}, tl.int64)", f"rest = rest // size_{dim}"]
        for tensor in range(len(layout.width_classes)):
            offsets = "".join(f" + index_{dim} * stride_{tensor}_{dim}" for dim in range(layout.outer_rank))
            self._lines.append(
                f"start_{tensor} = tensor_{tensor} + (tl.cast(first_row, tl.int64) * stride_{tensor}_row{offsets})"
            )

    def _place(self, tensor: int, *, with_gaps: bool = False) -> tuple[str, str | None]:
        """The addresses of its part of a tile, and their mask. The gaps are those that a stride of 2 skips."""
        layout, terms, masks = self._layout, [f"start_{tensor}"], []
        if with_gaps:
            offset = f"tl.arange(0, {2 * layout.columns})[None, :]"
            terms += ["at * 2", offset]
            masks.append(f"({offset} < (width_{layout.width_classes[tensor]} - at) * 2 - 1)")
        elif stride := layout.column_strides[tensor]:
            terms += [f"at * {stride}", f"column * {stride}"]
            masks.append("is_column")
        if not layout.shares_rows[tensor]:
            terms.append(f"row * stride_{tensor}_row")
            masks.append("is_row")
        return " + ".join(terms if masks else [*terms, "tl.arange(0, 1)[:, None]"]), " & ".join(masks) or None

    def _formula(self, index: int, suffix: str) -> str:
        name, operands, literal = self._program.instructions[index]
        if name == "constant":
            return f'tl.full([1, 1], float("{literal!r}"), tl.float32)'
        if name == "load":
            return self._load(int(literal))
        return _FORMULAS[name].format(*(self._name(each, suffix) for each in operands))

    def _load(self, tensor: int) -> str:
        layout = self._layout
        # The vendor's compiler can lose the values of a strided load, so the gaps are loaded too and then dropped.
        with_gaps = layout.column_strides[tensor] == 2
        addresses, mask = self._place(tensor, with_gaps=with_gaps)
        loaded = f"tl.load({addresses}{f', mask={mask}, other=0' if mask else ''}).to(tl.float32)"
        if with_gaps:
            pairs = [1 if layout.shares_rows[tensor] else layout.rows, layout.columns, 2]
            loaded = f"tl.split(tl.reshape({loaded}, {pairs}))[0]"
        # Bytes that are viewed as bools may hold any value.
        return f"tl.where({loaded} != 0.0, 1.0, 0.0)" if layout.are_bools[tensor] else loaded

    def _name(self, index: int, suffix: str) -> str:
        """Triton would take a name that two loops assign for a value that they carry."""
        return f"v{index}" if self._classes[index] is None else f"v{index}_{suffix}"

    def _loop(self, width_class: int, wanted: Sequence[int], suffix: str, *, whole: bool) -> None:
        needed = set(wanted)
        for index in reversed(range(len(self._classes))):
            if index in needed and self._classes[index] is not None:
                needed.update(self._program.instructions[index].operands)
        first, step = ("0", self._layout.columns) if whole else ("first_column", f"parts * {self._layout.columns}")
        self._lines += [
            f"for at in range({first}, width_{width_class}, {step}):",
            f"    is_column = column < width_{width_class} - at",
            *(
                f"    {self._name(index, suffix)} = {self._formula(index, suffix)}"
                for index in sorted(needed)
                if self._classes[index] is not None
            ),
        ]

    def _compute_single(self, index: int) -> None:
        name, operands, _ = self._program.instructions[index]
        if name not in REDUCTIONS:
            self._lines.append(f"v{index} = {self._formula(index, '')}")
        elif self._classes[operands[0]] is None:
            self._lines.append(f"v{index} = " + _OF_ONE_VALUE.get(name, "{0}").format(*(f"v{i}" for i in operands)))
        elif name == "width":
            self._lines.append(f"v{index} = tl.full([1, 1], 0.0, tl.float32) + width_{self._classes[operands[0]]}")
        elif name == "mean":
            self._mean(index, operands[0])
        elif name in ("variance", "deviation"):
            self._spread(index, name, *operands)
        else:
            self._reduce(index, name, operands[0])

    def _accumulate(self, index: int, operand: int, **totals: tuple[str, str]) -> None:
        """One loop over a row. Each total has a reduction and a formula of the row, and leaves a tile of its name."""
        width_class, tile = self._classes[operand], [self._layout.rows, self._layout.columns]
        assert width_class is not None
        self._lines += [
            f"{each}_{index} = tl.full({tile}, {_NEUTRAL[how]}, tl.float32)" for each, (how, _) in totals.items()
        ]
        self._loop(width_class, [operand], str(index), whole=True)
        for each, (how, term) in totals.items():
            part = f"tl.where(is_column, {term.format(self._name(operand, str(index)))}, {_NEUTRAL[how]})"
            self._lines.append(f"    {each}_{index} = {_FORMULAS[how].format(f'{each}_{index}', part)}")

    def _reduce(self, index: int, name: str, operand: int) -> None:
        self._accumulate(index, operand, total=("add" if name == "sum" else "maximum", "{0}"))
        total = f"total_{index}"
        self._lines.append(f"v{index} = tl.{name}({total}, 1)[:, None]")
        if name == "max":
            # tl.max may drop a NaN, and a sum keeps it.
            self._lines += [
                f"nan_{index} = tl.sum(tl.where({total} == {total}, 0.0, {total}), 1)[:, None]",
                f"v{index} = tl.where(nan_{index} == 0.0, v{index}, nan_{index})",
            ]

    def _mean(self, index: int, operand: int) -> None:
        """The mean of equal values is exact because it is kept within the row's range."""
        sums = {"total": ("add", "{0}"), "shrunk": ("add", f"{{0}} * {2.0**-32}")}
        self._accumulate(index, operand, **sums, high=("maximum", "{0}"), low=("minimum", "{0}"))
        self._lines += _MEAN.format(i=index, width=f"width_{self._classes[operand]}").splitlines()

    def _spread(self, index: int, name: str, operand: int, mean: int, divisor: int) -> None:
        """The row is scaled by a power of two, so that no square overflows or vanishes."""
        self._lines += _UNIT.format(i=index, mean=mean).splitlines()
        distance = f"({{0}} * unit_{index} - centre_{index})"
        self._accumulate(index, operand, total=("add", distance), squares=("add", f"{distance} * {distance}"))
        self._lines += _SPREAD.format(i=index, width=f"width_{self._classes[operand]}", divisor=divisor).splitlines()
        scaled = f"scaled_{index} / unit_{index}" if name == "variance" else f"tl.sqrt(scaled_{index})"
        self._lines.append(f"v{index} = {scaled} / unit_{index}")

    def _store_results(self) -> None:
        layout, stores = self._layout, self._program.stores
        by_tensor = dict(enumerate(stores, len(layout.width_classes) - len(stores)))
        for width_class in dict.fromkeys(layout.width_classes[tensor] for tensor in by_tensor):
            chosen = {tensor: each for tensor, each in by_tensor.items() if layout.width_classes[tensor] == width_class}
            suffix, shape = f"stored_{width_class}", [layout.rows, 1 if width_class is None else layout.columns]
            if width_class is None:
                self._lines.append("if first_column == 0:")
            else:
                self._loop(width_class, [each.value for each in chosen.values()], suffix, whole=False)
            for tensor, store in chosen.items():
                value, (addresses, mask) = (
                    f"tl.broadcast_to({self._name(store.value, suffix)}, {shape})",
                    self._place(tensor),
                )
                # The vector unit casts to int8 from float16.
                cast = ".to(tl.float16)" * (store.dtype == torch.bool) + f".to(tensor_{tensor}.dtype.element_ty)"
                self._lines.append(f"    tl.store({addresses}, {value}{cast}, mask={mask})")


@functools.cache
def _kernel(program: RowProgram, layout: _Layout) -> Any:
    source = _Writer(program, layout).source()
    # Triton reads a kernel's source through `inspect`.
    file = f"<elementwise {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"triton": triton, "tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return scope["elementwise"]


def _merged(leading: Sequence[int], tensors: Sequence[Tensor]) -> list[tuple[int, list[int]]]:
    """Each leading dimension's size and strides, after joining those that every tensor has side by side."""
    strides = [each.expand(*leading, each.shape[-1]).stride() for each in tensors]
    merged: list[tuple[int, list[int]]] = []
    for dim, size in enumerate(leading):
        own = [each[dim] for each in strides]
        if size > 1:
            joins = merged and merged[-1][1] == [stride * size for stride in own]
            merged.append((merged.pop()[0] * size if joins else size, own))
    return merged or [(1, [0] * len(tensors))]


def _column_stride(tensor: Tensor) -> int:
    return tensor.stride(-1) if tensor.shape[-1] > 1 else 0


def run_program(program: RowProgram, inputs: Sequence[Tensor], results: Sequence[Tensor], *, vector_cores: int) -> None:
    # For a strided store the vendor's compiler gives each element a block of UB, and then loses any strided input.
    if has_strided_store := any(_column_stride(each) > 1 for each in results):
        inputs = [each.contiguous() if _column_stride(each) > 1 else each for each in inputs]
    tensors = [each.view(torch.int8) if each.dtype == torch.bool else each for each in (*inputs, *results)]
    if not all(each.numel() for each in tensors):
        return
    *outer, (row_count, row_strides) = _merged(results[0].shape[:-1], tensors)
    widths = list(dict.fromkeys(each.shape[-1] for each in tensors if each.shape[-1] != 1))
    tiles = len(tensors) + sum(1 + _MORE_TILES.get(each.name, 0) for each in program.instructions)
    tiles += _TILES_OF_GAPS * [*map(_column_stride, inputs)].count(2)
    tiles *= _FLOATS_PER_BLOCK if has_strided_store else 1
    elements = min(_MOST_TILE_ELEMENTS, triton.next_power_of_2(_UB_FLOATS // tiles + 1) // 2)
    columns = max(_MIN_COLUMNS, min(elements, triton.next_power_of_2(max(widths, default=1))))
    layout = _Layout(
        outer_rank=len(outer),
        width_classes=tuple(None if each.shape[-1] == 1 else widths.index(each.shape[-1]) for each in tensors),
        column_strides=tuple(map(_column_stride, tensors)),
        are_bools=tuple(each.dtype == torch.bool for each in inputs),
        # One row has no stride to tell by, and a kernel that depended on it would be compiled again for more.
        shares_rows=(
            *(
                each.dim() == 1 or (row_count > 1 and not stride)
                for each, stride in zip(inputs, row_strides, strict=False)
            ),
            *[False] * len(results),
        ),
        rows=max(1, elements // columns),
        columns=columns,
    )
    parts = 1 if program.has_reductions else triton.cdiv(max(widths, default=1), columns)
    row_tiles = triton.cdiv(row_count, layout.rows)
    tasks = math.prod(size for size, _ in outer) * row_tiles * parts
    strides = [each[tensor] for tensor in range(len(tensors)) for each in (*(own for _, own in outer), row_strides)]
    _kernel(program, layout)[(min(tasks, vector_cores),)](
        *tensors, tasks, parts, row_tiles, row_count, *(size for size, _ in outer), *widths, *strides
    )
