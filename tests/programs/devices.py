"""Programs whose lines run on the host or on the card, each moving its operands to where it runs."""

import dataclasses
import re
from dataclasses import dataclass

import torch
from hypothesis import assume
from hypothesis import strategies as st

from tests.programs import memory
from tests.programs.oracle import value_differences
from tests.programs.program import Input, Program
from tests.programs.strategy import programs

RULES = ("elementwise", "elementwise", "layer_norm", "add_rms_norm", "gated_activation", "linear", "attention")
_TENSOR = re.compile(r"(model\.)?\b[xv]\d+\b")
_ASSIGNMENT = re.compile(r"(v\d+) = (.*)")


@dataclass(frozen=True, repr=False)
class PlacedProgram:
    program: Program
    """Its source calls the card `model.card`. With "cpu" there, it gives the right values."""
    on_card: frozenset[str]
    """The storages that start on the card."""

    def call(self, function, data, card):
        storages = {name: each.to(card if name in self.on_card else "cpu", copy=True) for name, each in data.items()}
        arguments = memory.arguments(self.program.runs[0][0], storages)
        arguments["model"].card = card
        return lambda: {f"result {index}": each for index, each in enumerate(function(**arguments))}

    def _repr_pretty_(self, printer, cycle):
        printer.text(f"\n{self.program.source}\n{self.program.runs[0][0]}\nOn the card: {sorted(self.on_card)}")


@st.composite
def placed_programs(draw):
    program = draw(programs(draw(st.sampled_from(RULES)), alone=True))
    call = program.runs[0][0]
    inputs = [each for each in call.values() if isinstance(each, Input)]
    # The card has no float64.
    assume(not program.is_refused and "float64" not in program.script() and "double" not in program.source)
    lines, is_on_card = [], draw(st.booleans())
    for line in program.lines:
        assume(assignment := _ASSIGNMENT.fullmatch(line))
        is_on_card ^= draw(st.integers(0, 3)) == 3
        move = r"\g<0>.to(model.card)" if is_on_card else r"\g<0>.cpu()"
        lines.append(f"{assignment[1]} = {_TENSOR.sub(move, assignment[2])}")
    on_card = frozenset(each.storage for each in inputs if draw(st.booleans()))
    assume(on_card or "model.card" in "".join(lines))
    return PlacedProgram(dataclasses.replace(program, lines=tuple(lines)), on_card)


@torch.no_grad()
def check_on_card(placed):
    """Raise if a result has other values than eager's on the CPU, or lies elsewhere than eager's on the card."""
    torch.compiler.reset()
    function = placed.program.function()
    compiled = torch.compile(function, backend="ascend", options={"cache_dir": None})
    for seed in range(3):
        data = memory.random_storages(placed.program.runs[0][0], seed)
        try:
            wanted = placed.call(function, data, "npu")()
        except RuntimeError:
            # The card takes fewer dtypes and layouts than the CPU.
            assume(False)

        def evaluate(mode, data=data):
            run = placed.call(function, data, "cpu")
            with mode:
                return run()

        found = placed.call(compiled, data, "npu")()
        assert [each.device for each in found.values()] == [each.device for each in wanted.values()]
        on_host = {name: each.cpu() for name, each in found.items()}
        assert not list(value_differences(on_host, evaluate(torch.no_grad()), evaluate))
