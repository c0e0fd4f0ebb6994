"""Read MLIR's generic form, in which every operation has the same syntax."""

import re
from dataclasses import dataclass, field

from tests.kernels.simulator.errors import UnsupportedError

_OPERATION = re.compile(r'(?:(?P<results>%.*?) = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)(?P<rest>.*)')
_VALUE = re.compile(r"%[\w#]+")
_MEMREF = re.compile(
    r"memref<(?P<sizes>(?:[\d?]+x)*)(?P<element>\w+)(?:, strided<\[(?P<strides>.*?)\].*?>)?"
    r", #hivm.address_space<(?P<space>\w+)>>"
)


@dataclass
class Region:
    arguments: list[str] = field(default_factory=list)
    argument_types: list[str] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    line: int
    name: str
    results: list[str]
    operands: list[str]
    attributes: dict[str, str] = field(default_factory=dict)
    operand_types: list[str] = field(default_factory=list)
    result_types: list[str] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)

    def __str__(self):
        return f"line {self.line}, {self.attributes.get('callee', self.name)}"

    def integers(self, attribute):
        """The numbers of an attribute such as `array<i64: 4, 128>` or `3 : i64`."""
        return [int(each) for each in re.findall(r"(?<!\w)-?\d+", self.attributes[attribute])]

    def keyword(self, attribute):
        """The case of an attribute such as `#hivm.pipe<PIPE_V>`."""
        return self.attributes[attribute].partition("<")[2].removesuffix(">")


@dataclass(frozen=True)
class MemrefType:
    """A size or a stride that is known only at run time is None."""

    sizes: tuple[int | None, ...]
    element: str
    strides: tuple[int | None, ...]
    space: str

    @classmethod
    def parse(cls, text):
        if not (found := _MEMREF.fullmatch(text)):
            raise UnsupportedError(f"the type {text}")
        sizes, strides = (
            tuple(None if each == "?" else int(each) for each in re.findall(r"-?\d+|\?", found[part] or ""))
            for part in ("sizes", "strides")
        )
        return cls(sizes, found["element"], strides or (None,) * len(sizes), found["space"])


def _split(text, separator=", "):
    """Split at the separators that no bracket encloses."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"{separator}|->|[<(\[{{}}\])>]", text):
        if token[0] == separator and not depth:
            parts.append(text[start : token.start()])
            start = token.end()
        depth += (token[0] in "<([{") - (token[0] in ">)]}")
    return [*parts, text[start:]] if text else []


def _types(text):
    return _split(text[1:-1]) if text.startswith("(") else [text]


def _read_details(operation, text):
    """Take in what stands before or after the regions: dictionaries of attributes, and at the very end the types."""
    dictionaries, *signature = _split(f" {text}", " : ")
    for dictionary in _split(dictionaries.strip(), " "):
        entries = _split(dictionary[2:-2] if dictionary.startswith("<") else dictionary[1:-1])
        operation.attributes |= {name: value for name, _, value in (each.partition(" = ") for each in entries)}
    if signature:
        operation.operand_types, operation.result_types = map(_types, _split(signature[0], " -> "))


def _results(text):
    """`%5:2` defines `%5#0` and `%5#1`."""
    name, _, count = text.partition(":")
    return [f"{name}#{index}" for index in range(int(count))] if count else _VALUE.findall(text)


def parse(text):
    """Return the operations of the module's body."""
    file = Operation(0, "file", [], [], regions=[Region()])
    unclosed = [file]
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        region = unclosed[-1].regions[-1]
        if found := _OPERATION.fullmatch(line):
            operation = Operation(
                number, found["name"], _results(found["results"] or ""), _VALUE.findall(found["operands"])
            )
            region.operations.append(operation)
            _read_details(operation, found["rest"].removesuffix(" ({"))
            if line.endswith("({"):
                operation.regions.append(Region())
                unclosed.append(operation)
        elif line.startswith("^bb0"):
            for name, _, kind in (each.partition(": ") for each in _split(line[len("^bb0(") : -len("):")])):
                region.arguments.append(name)
                region.argument_types.append(kind)
        elif line == "}, {":
            unclosed[-1].regions.append(Region())
        elif line.startswith("})"):
            _read_details(unclosed.pop(), line.removeprefix("})"))
        elif line:
            raise UnsupportedError(f"the syntax of line {number}: {line}")
    (module,) = file.regions[0].operations
    return module.regions[0].operations
