"""Unroll a kernel's Triton IR into the operations that one program executes on given arguments.

Integer scalars are computed here, reading and writing the launch's real tensors, so every loop bound and branch is the
kernel's own. Tensors are not computed.
"""

import itertools
import operator
import re
from dataclasses import dataclass, field

import torch

VALUE = re.compile(r"%\w+(?:#\d+)?")
COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "slt": operator.lt,
    "sle": operator.le,
    "sgt": operator.gt,
    "sge": operator.ge,
}
SCALAR_OPERATIONS = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": lambda a, b: int(a / b),
    "arith.remsi": lambda a, b: a - int(a / b) * b,
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.extsi": int,
    "arith.extui": int,
    "arith.trunci": int,
    "arith.select": lambda condition, a, b: a if condition else b,
    "tt.addptr": lambda pointer, offset: (pointer[0], pointer[1] + offset),
}


@dataclass
class Operation:
    text: str
    regions: list = field(default_factory=list)


def _parse(lines):
    """Read operations up to a closing brace. Return them and the line that closed the region."""
    operations = []
    for line in lines:
        if line.startswith("}"):
            return operations, line
        operation, closer = Operation(line), line
        if line.endswith("({"):
            # A reduction's body is part of its text.
            while not closer.startswith("})"):
                closer = next(lines)
                operation.text += "\n" + closer
        while closer.endswith("{"):
            region, closer = _parse(lines)
            operation.regions.append(region)
        operations.append(operation)
    return operations, ""


def _without_locations(line):
    return re.sub(r" loc\((?:[^()]|\([^()]*\))*\)", "", line).strip()


class _Program:
    def __init__(self, index, count):
        self.grid = {"tt.get_program_id": index, "tt.get_num_programs": count}
        self.executed = []
        self.names = (f"%v{number}_" for number in itertools.count())

    def run(self, region, values):
        """`values` maps each name in the IR to a known scalar, or else to its name in the trace."""
        for operation in region:
            result, name, rest = re.match(r'(?:(%\w+)(?::\d+)? = )?"?([\w.]+)"?(.*)', operation.text).groups()
            operands = VALUE.findall(rest)
            if name in ("scf.yield", "tt.return"):
                return [values[each] for each in operands]
            if name == "scf.for":
                results = self._loop(operation.regions[0], operands, values)
            elif name == "scf.if":
                taken = operation.regions[:1] if values[operands[0]] else operation.regions[1:]
                results = self.run(taken[0], values) if taken else []
            elif re.search(r"tensor<|\bb?f\d+$", operation.text):
                results = [self._emit(operation.text, result, operands, values)]
            else:
                results = [self._scalar(name, rest, [values[each] for each in operands])]
            for index, value in enumerate(results):
                values[f"{result}#{index}" if len(results) > 1 else result] = value
        return []

    def _loop(self, body, operands, values):
        counter, *bounds = operands[:4]
        names, carried = operands[4::2], [values[each] for each in operands[5::2]]
        for index in range(*(values[each] for each in bounds)):
            values.update(zip([counter, *names], [index, *carried], strict=True))
            carried = self.run(body, values)
        return carried

    def _scalar(self, name, rest, operands):
        if name in self.grid:
            return self.grid[name]
        if name == "arith.constant":
            literal = rest.split()[0]
            return int({"true": 1, "false": 0}.get(literal, literal))
        if name == "arith.cmpi":
            return COMPARISONS[rest.split()[0].rstrip(",")](*operands)
        if name in ("tt.load", "tt.store"):
            tensor, offset = operands[0]
            element = tensor.as_strided((), (), tensor.storage_offset() + offset)
            return int(element if name == "tt.load" else element.fill_(operands[1]))
        return SCALAR_OPERATIONS[name](*operands)

    def _emit(self, text, result, operands, values):
        names = {each: values[each] if isinstance(values[each], str) else "%scalar" for each in operands}
        names[result] = next(self.names)
        self.executed.append(VALUE.sub(lambda match: names.get(match[0], match[0]), text))
        return names[result]


def trace_programs(triton_ir, launch):
    """For each program of the launch, list its tensor and floating-point operations as lines of Triton IR."""
    lines = (_without_locations(line) for line in triton_ir.splitlines() if line and not line.startswith("#loc"))
    ((module,), _) = _parse(lines)
    (function,) = module.regions[0]
    arguments = {
        name: (value, 0) if torch.is_tensor(value) else value
        for name, value in zip(VALUE.findall(function.text), launch.runtime_arguments.values(), strict=True)
    }
    programs = [_Program(index, launch.programs) for index in range(launch.programs)]
    for program in programs:
        program.run(function.regions[0], dict(arguments))
    return [program.executed for program in programs]
