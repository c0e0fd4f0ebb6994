"""A program while it is being drawn. Each statement is run at once in eager, which gives its results' shapes."""

import re

import torch
from hypothesis import strategies as st

from tests.programs import memory
from tests.programs.defined import is_defined, is_refused
from tests.programs.inputs import ROWS, VARIANTS, concrete, draw_input
from tests.programs.program import new_namespace

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def names_in(text):
    return re.findall(r"\b[xsv]\d+\b", text)


class Writer:
    """Inputs are named x0, x1 and so on, scalar arguments s0, and values v0. The first choice is the simplest."""

    def __init__(self, draw):
        self._draw = draw
        self.lines, self.near_misses = [], 0
        self.variables = []
        """The tensors that a statement may use, oldest first."""
        self.inner = set()
        """The values inside formulas. To use one elsewhere is a near miss."""
        self.returned = []
        self.is_refused = False
        """Whether eager raises in the last lines, so that nothing can follow them."""
        self.calls = [{} for _ in range(VARIANTS)]
        self._scopes = [{**new_namespace(), "model": torch.nn.Module()} for _ in range(VARIANTS)]
        self._values = 0
        self.dtype = self.pick(*[torch.float32] * 6, torch.bfloat16, torch.bfloat16, torch.float16)
        self.rows, self.dynamic, self.marking = (self.pick(3, 3, 3, 2, 4, 4, 1),) * VARIANTS, None, None
        if self.chance(9):
            self.rows = self.pick((3, 5, 2), (3, 5, 2), (2, 3, 4), (4, 2, 1), (3, 2, 0))
            self.marking = self.pick(None, "dynamic_dims", "dynamic_dims", "dynamic_dims", "unbacked_dims")
        if self.chance(3):
            self.dynamic = True

    def pick(self, *choices):
        return choices[self._draw(st.integers(0, len(choices) - 1))]

    def chance(self, percent):
        return self._draw(st.integers(0, 99)) >= 100 - percent

    def example(self, name):
        """A variable's value in the first variant."""
        return self._examples(name)[0]

    def _examples(self, name):
        owner, _, attribute = name.rpartition(".")
        return [getattr(scope[owner], attribute) if owner else scope[name] for scope in self._scopes]

    def is_written(self, input_name):
        scope = self._scopes[0]
        return (scope[input_name] if input_name in scope else getattr(scope["model"], input_name))._version > 0

    def shape(self, name):
        """In terms of ROWS, or None if it changes in another way."""
        shapes = [tuple(each.shape) for each in self._examples(name)]
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else ROWS for sizes in zip(*shapes, strict=False))
        return shape if shapes == [concrete(shape, rows) for rows in self.rows] else None

    def variable(self, condition=lambda _: True):
        """A tensor that the program already has, more often a recent one, or None."""
        fitting = [name for name in reversed(self.variables) if condition(name)]
        return self.pick(*fitting[:1] * 2, *fitting) if fitting else None

    def new_input(self, shape, dtype, fill="normal", *, limit=0, role="argument"):
        name = f"x{len(self.calls[0])}"
        variants = draw_input(self, name, shape, dtype, fill=fill, limit=limit, role=role)
        for call, scope, given in zip(self.calls, self._scopes, variants, strict=True):
            call[name] = given
            made = memory.arguments({name: given}, memory.random_storages({name: given}, seed=0))
            if role == "argument":
                scope[name] = made[name]
            else:
                setattr(scope["model"], name, getattr(made["model"], name))
        name = name if role == "argument" else f"model.{name}"
        if not limit:
            # No statement may change indices, which must stay in range.
            self.variables.append(name)
        return name

    def tensor(self, shape, dtype, fill="normal", *, role="argument"):
        """A tensor that the program already has, or a new input."""

        def fits(name):
            shapes = [each.shape for each in self._examples(name)]
            return self.example(name).dtype == dtype and shapes == [concrete(shape, rows) for rows in self.rows]

        reused = self.variable(fits) if fill == "normal" and self.chance(40) else None
        return reused or self.new_input(shape, dtype, fill, role=role)

    def scalar(self, *values):
        """A new argument that takes these values in turn."""
        name = f"s{len(self.calls[0])}"
        for call, scope, value in zip(self.calls, self._scopes, values, strict=True):
            call[name] = scope[name] = value
        return name

    def new_name(self):
        self._values += 1
        return f"v{self._values - 1}"

    def write(self, *lines):
        """Add these lines if eager runs them in every variant, and say whether it does."""
        code = compile("\n".join(lines), "<statement>", "exec")
        if not all(is_defined(exec, code, scope) for scope in self._scopes):
            return False
        self.lines += lines
        assigned = dict.fromkeys(re.findall(r"^(v\d+) = ", "\n".join(lines), re.MULTILINE))
        self.variables += [name for name in assigned if name not in self.inner and name not in self.variables]
        return True

    def write_refused(self, *lines):
        """End the program with these lines if eager raises for them, and say whether it does."""
        self.is_refused = is_refused(exec, "\n".join(lines), self._scopes[0])
        if self.is_refused:
            self.lines += lines
            self.returned += re.findall(r"^(v\d+) = ", "\n".join(lines), re.MULTILINE)[-1:]
        return self.is_refused

    def assign(self, expression):
        name = self.new_name()
        return name if self.write(f"{name} = {expression}") else None
