"""Write a rule's formula, either exactly or with a departure or two from what the rule matches."""

import re

import torch

from tests.programs import statements
from tests.programs.inputs import ROWS
from tests.programs.writer import FLOATS


class Draft:
    """The lines of a formula. Each place where it could depart holds a marker until `finish` has chosen."""

    def __init__(self, writer):
        self.writer, self.pick, self.chance, self.dtype = writer, writer.pick, writer.chance, writer.dtype
        self._lines, self._values, self._operands, self._kept = [], [], [], []
        self._exact, self._mixes_dtypes = [], False
        self._departures = {"detail": [], "operand": [], "data": [], "inner value": []}

    def _marker(self, exact, **departures):
        """Each departure is a function that gives the text to put in place of `exact`."""
        for family, departure in departures.items():
            self._departures[family.replace("_", " ")].append((len(self._exact), departure))
        self._exact.append(str(exact))
        return f"@{len(self._exact) - 1}@"

    def detail(self, exact, *others):
        """A dimension, a sign, an operand or the like, and what a near miss has in its place."""
        return self._marker(exact, detail=lambda: self.pick(*others))

    def constant(self, exact, *others):
        """A number, which in a near miss is another, or an argument that changes between calls."""

        def other():
            value = self.pick(*others)
            return self.writer.scalar(exact, value, 2 * exact) if self.chance(40) else value

        return self._marker(exact, detail=other)

    def size(self, *usual):
        """One of these, or rarely 1 or 0."""
        size = self.pick(*usual) if not self.chance(4) else self.pick(0, 1)
        self.writer.near_misses += size == 0
        return size

    def operand(self, shape, dtype=None, fill="normal", *, role="argument"):
        dtype = dtype or self.dtype
        return self._operand(self.writer.tensor(shape, dtype, fill, role=role), shape, dtype, fill)

    def weight(self, *shape):
        return self.operand(shape, fill="weight", role=self.pick("argument", "parameter"))

    def activation(self, *fills):
        """Rows of an even number of floats, made by earlier statements or by one of `fills`, and their shape."""

        def fits(name):
            shape = self.writer.shape(name)
            return shape and shape[-1] in (4, 8, 16) and self.writer.example(name).dtype == self.dtype

        fill = self.pick(*fills) if fills and self.chance(45) else "normal"
        name = self.writer.variable(fits) if fill == "normal" and self.chance(75) else None
        if name is None:
            # The sum of 8 or 16 equal values is exact, and would hide a rounded mean.
            widths = (8, 8, 16, 34) if fill == "normal" else (34, 14)
            shape = (*self.pick((), (), (2,)), self.size(ROWS), self.size(*widths))
            return self.operand(shape, fill=fill), shape
        shape = self.writer.shape(name)
        return self._operand(name, shape, self.dtype, "normal"), shape

    def indices(self, shape, limit, fill="distinct indices"):
        return self.writer.new_input(shape, torch.int64, fill, limit=limit)

    def _operand(self, name, shape, dtype, fill):
        new = self.writer.new_input

        def of_another_dtype():
            self._mixes_dtypes = True
            other = self.pick(*[each for each in (*FLOATS, torch.bool, torch.bool, torch.int32) if each != dtype])
            return new(shape, other, fill if other.is_floating_point else "normal")

        def broadcast():
            narrowed = [(*shape[:dim], 1, *shape[dim + 1 :]) for dim in range(len(shape))]
            return new(
                self.pick(*narrowed, shape[1:], (), (1, *shape), (2, *shape), (2, *[1] * len(shape))), dtype, fill
            )

        departures = {"operand": lambda: self.pick(of_another_dtype, broadcast)()}
        if dtype.is_floating_point:
            departures["data"] = lambda: new(
                shape, dtype, self.pick("nonfinite", "nonfinite", "zero row", "large", "flat rows")
            )
        self._operands.append(name)
        return self._marker(name, **departures)

    def let(self, expression):
        """Name an inner value. A near miss returns it, writes it or an operand, rounds it, or breaks the graph."""
        name = self.writer.new_name()
        operands = list(self._operands)

        def interference():
            if self.chance(35):
                self._kept.append(name)
                return ""
            return (
                "\n"
                + self.pick(
                    lambda: f"{name}.{self.pick('mul_(2)', 'add_(1)', 'neg_()')}",
                    lambda: f"{name}[..., 0] = 1",
                    lambda: statements.in_place(self.writer, self.pick(*operands)),
                    lambda: statements.in_place(self.writer, self.pick(*operands)),
                    lambda: f"{name} = {name}.to({self.pick(*FLOATS)}).to({name}.dtype)",
                    lambda: f"{name} = {name}.to({self.pick(*FLOATS)})",
                    lambda: f"{name} = {name}.{self.pick('clone()', 'mT', 'mT.contiguous().mT')}",
                    lambda: "torch._dynamo.graph_break()",
                )()
            )

        self._values.append(name)
        self.do(f"{name} = {expression}{self._marker('', inner_value=interference)}")
        return name

    def do(self, statement):
        self._lines.append(statement)

    def finish(self, *results):
        """Add the formula to the program, unless eager rejects it, and say whether it was added."""
        lines = [*self._lines, *(f"{self.writer.new_name()} = {each}" for each in results if each not in self._values)]
        self.writer.inner |= set(self._values) - set(results)
        families = [family for family in ("detail", *self._departures) if self._departures[family]]
        texts, count = list(self._exact), self.pick(0, 0, 1, 1, 1, 1, 2)
        for _ in range(count):
            index, departure = self.pick(*self._departures[self.pick(*families)])
            texts[index] = str(departure())
        source = "\n".join(lines)
        while re.search(r"@\d+@", source):
            source = re.sub(r"@(\d+)@", lambda marker: texts[int(marker[1])], source)
        self.writer.inner -= set(self._kept)
        if written := self.writer.write(*source.splitlines()):
            self.writer.near_misses += count
            self.writer.returned += self._kept
        return written or (self._mixes_dtypes and self.writer.write_refused(*source.splitlines()))
