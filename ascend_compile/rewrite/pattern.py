"""Patterns that read as formulas.

Sums and products match in any order and grouping, and every call looks through floating-point casts.
A match may have flaws, such as another sign or operand: it is then a near miss, to report and not to rewrite.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import torch
from torch.fx import Node

from ascend_compile._torch.operators import OpOverload, as_overload, outside_dispatch_modes, schema
from ascend_compile.rewrite.nodes import arguments, calls, fake, is_cast, is_tensor, operand, tensor, unwidened

aten = torch.ops.aten

_MOST_FLAWS = 2
_SIGN_DIFFERS = "a sign differs"

LOGICAL_VIEWS = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default)
"""The views that pick elements by index. Others, such as `as_strided`, depend on where the elements lie in memory."""


class DeclaredOp:
    """What patterns and rewrites need of one of our ops. It says which operands it is defined for, on any target."""

    functional: Any

    def bind(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def refusal(self, args: Sequence[Any]) -> str | None:
        raise NotImplementedError


@dataclass(frozen=True)
class Match:
    bindings: dict[str, Any] = field(default_factory=dict)
    inner: tuple[Node, ...] = ()
    flaws: tuple[str, ...] = ()

    def through(self, node: Node) -> "Match":
        return Match(self.bindings, (*self.inner, node), self.flaws)

    def flawed(self, flaw: str) -> Iterator["Match"]:
        if len(self.flaws) < _MOST_FLAWS:
            yield replace(self, flaws=(*self.flaws, flaw))

    def bind(self, name: str, value: Any) -> Iterator["Match"]:
        if name not in self.bindings:
            yield Match({**self.bindings, name: value}, self.inner, self.flaws)
        elif _same(self.bindings[name], value):
            yield self
        elif isinstance(value, Node):
            yield from self.flawed(f"{name} is not the same operand in each place")
        else:
            yield from self.flawed(f"{name} is {self.bindings[name]} in one place and {value} in another")


def _same(first: Any, second: Any) -> bool:
    return first is second or (not isinstance(first, Node) and repr(first) == repr(second))


class Pattern:
    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        raise NotImplementedError

    def may_end_in(self, target: Any) -> bool:
        """False only if no call of this operator, which is no cast, can be the root of a match."""
        return True

    def divisor(self) -> "Pattern | None":
        """What a division must divide by to stand for multiplying by this pattern."""
        return None

    def named(self, name: str) -> "Pattern":
        """Also bind the matched node."""
        return Named(name, self)

    def bound_names(self) -> set[str]:
        """Every name that some match of it binds."""
        fields = [each for value in vars(self).values() for each in (value if isinstance(value, tuple) else [value])]
        own = {self.name} if isinstance(self, Value | Scalar | Argument | Named) else set()
        return own.union(*(each.bound_names() for each in fields if isinstance(each, Pattern)))

    def __or__(self, other: "Pattern") -> "Pattern":
        return Either((self, other))

    def __mul__(self, other: Any) -> "Pattern":
        return Product((*_factors(self), *_factors(as_pattern(other))))

    def __truediv__(self, other: Any) -> "Pattern":
        return self * Inverse(as_pattern(other))

    def __rtruediv__(self, other: Any) -> "Pattern":
        return Inverse(self) if other == 1 else as_pattern(other) / self

    def __pow__(self, exponent: Any) -> "Pattern":
        power = Call(aten.pow.Tensor_Scalar, self, exponent)
        return power | self * self if exponent == 2 else power

    def __add__(self, other: Any) -> "Pattern":
        return Sum(self, as_pattern(other))

    def __sub__(self, other: Any) -> "Pattern":
        return Call(aten.sub.Tensor, self, other, 1) | Sum(self, as_pattern(-other))

    def __rsub__(self, other: Any) -> "Pattern":
        return Call(aten.rsub.Scalar, self, other, 1) | as_pattern(other) - self

    def __neg__(self) -> "Pattern":
        return Negated(self)

    __radd__, __rmul__ = __add__, __mul__


def as_pattern(value: Any) -> Pattern:
    if isinstance(value, Pattern):
        return value
    return Items(tuple(map(as_pattern, value))) if isinstance(value, list) else Literal(value)


def _factors(pattern: Pattern) -> tuple[Pattern, ...]:
    return pattern.factors if isinstance(pattern, Product) else (pattern,)


def _behind_casts(subject: Any, match: Match) -> tuple[Any, Match]:
    while is_cast(subject):
        subject, match = operand(subject), match.through(subject)
    return subject, match


def _match_all(patterns: Sequence[Pattern], subjects: Sequence[Any], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for partial in patterns[0].match(subjects[0], match):
        yield from _match_all(patterns[1:], subjects[1:], partial)


def constant_of(subject: Any) -> int | float | None:
    """The value of a number, or of a constant tensor without dimensions."""
    if isinstance(subject, int | float):
        return subject
    if not is_tensor(subject) or tensor(subject).dim():
        return None
    if calls(subject, aten.lift_fresh_copy.default, aten.scalar_tensor.default, aten.full.default):
        value = constant_of(subject.args[subject.target is aten.full.default])
    elif subject.op == "get_attr":
        with outside_dispatch_modes():
            value = getattr(subject.graph.owning_module, subject.target).item()
    else:
        return None
    with outside_dispatch_modes():
        return torch.tensor(value, dtype=tensor(subject).dtype).item() if isinstance(value, int | float) else None


def is_scalar(subject: Any) -> bool:
    """Whether this is a symbolic number, or a tensor without dimensions, which is how torch traces a float argument."""
    return (
        tensor(subject).dim() == 0 if is_tensor(subject) else isinstance(fake(subject), torch.SymInt | torch.SymFloat)
    )


def fits_float32(number: float) -> bool:
    """Kernels take their scalars as float32. NaN does not fit."""
    return abs(number) <= torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Value(Pattern):
    """A tensor, as it was before any widening cast."""

    name: str

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        if is_tensor(subject):
            yield from match.bind(self.name, unwidened(subject))


@dataclass(frozen=True)
class Scalar(Pattern):
    """A finite constant. Any other number is a flaw."""

    name: str

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        value = constant_of(subject)
        if value is not None and fits_float32(value):
            yield from match.bind(self.name, float(value))
        elif value is not None:
            yield from match.flawed(f"{self.name} is {value}, and the kernel needs a finite float32")
        elif is_scalar(subject):
            yield from match.flawed(f"{self.name} varies between calls, and the kernel needs a constant")


@dataclass(frozen=True)
class Argument(Pattern):
    """Any argument, exactly as it stands."""

    name: str

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        yield from match.bind(self.name, subject)


@dataclass(frozen=True)
class Literal(Pattern):
    value: Any

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        if self.value is ... or (not isinstance(subject, Node | torch.SymInt) and subject == self.value):
            yield match
        elif isinstance(subject, int | float) and isinstance(self.value, int | float):
            yield from match.flawed(f"a constant is {subject}, not {self.value}")


@dataclass(frozen=True)
class Items(Pattern):
    items: tuple[Pattern, ...]

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        if isinstance(subject, list | tuple) and len(subject) == len(self.items):
            yield from _match_all(self.items, subject, match)


class Call(Pattern):
    """A call of `target`. Arguments that are left out, or given as `...`, may be anything."""

    def __init__(
        self, target: Any, /, *args: Any, where: Callable[[Node], str | None] | None = None, **named: Any
    ) -> None:
        """An operator that may not be loaded is given by name. `where` returns the flaw of a call, if it has one."""
        target = target.functional if isinstance(target, DeclaredOp) else as_overload(target)
        if isinstance(target, OpOverload):
            args = _in_order(target, args, named)
        elif named or not (isinstance(target, str) or target is operator.getitem):
            raise TypeError(f"A pattern calls an op, or an overload such as torch.ops.aten.mul.Tensor, not {target!r}.")
        self.target, self.args, self.where = target, tuple(map(as_pattern, args)), where
        self._named = isinstance(target, str)

    def __repr__(self) -> str:
        return f"Call({self.target}, {self.args}, {getattr(self.where, '__qualname__', None)})"

    def may_end_in(self, target: Any) -> bool:
        return bool(self.target == (str(target) if self._named else target))

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        subject, match = _behind_casts(subject, match)
        if calls(subject, self.target) or (self._named and str(getattr(subject, "target", "")) == self.target):
            match = match.through(subject)
            flaw = self.where and self.where(subject)
            for start in match.flawed(flaw) if flaw else [match]:
                yield from _match_all(self.args, arguments(subject), start)
        elif calls(subject, aten.neg.default) and match.inner:
            for flawed in match.through(subject).flawed(_SIGN_DIFFERS):
                yield from self.match(subject.args[0], flawed)


def _in_order(target: OpOverload, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    parameters = [each.name for each in schema(target).arguments]
    if len(args) > len(parameters) or not set(named) <= set(parameters[len(args) :]):
        raise TypeError(f"A pattern's arguments do not fit {target}({', '.join(parameters)}).")
    last = max((parameters.index(name) + 1 for name in named), default=0)
    return (*args, *(named.get(name, ...) for name in parameters[len(args) : last]))


@dataclass(frozen=True)
class Named(Pattern):
    name: str
    pattern: Pattern

    def may_end_in(self, target: Any) -> bool:
        return self.pattern.may_end_in(target)

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        subject, match = _behind_casts(subject, match)
        for matched in self.pattern.match(subject, match):
            yield from matched.bind(self.name, subject)


@dataclass(frozen=True)
class Viewed(Pattern):
    """A pattern behind any number of logical views. The rule must check what they select."""

    pattern: Pattern

    def may_end_in(self, target: Any) -> bool:
        return target in LOGICAL_VIEWS or self.pattern.may_end_in(target)

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        while calls(subject, *LOGICAL_VIEWS) or is_cast(subject):
            subject, match = operand(subject), match.through(subject)
        return self.pattern.match(subject, match)


@dataclass(frozen=True)
class Kept(Pattern):
    """An operand that must look like the pattern, and is no part of what is replaced."""

    pattern: Pattern

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        if any(not each.flaws for each in self.pattern.match(subject, Match())):
            yield match


@dataclass(frozen=True)
class Either(Pattern):
    choices: tuple[Pattern, ...]

    def may_end_in(self, target: Any) -> bool:
        return any(choice.may_end_in(target) for choice in self.choices)

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        for choice in self.choices:
            yield from choice.match(subject, match)

    def divisor(self) -> Pattern | None:
        divisors = tuple(filter(None, (choice.divisor() for choice in self.choices)))
        return Either(divisors) if divisors else None


@dataclass(frozen=True)
class Negated(Pattern):
    pattern: Pattern

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        node, behind = _behind_casts(subject, match)
        if calls(node, aten.neg.default):
            yield from self.pattern.match(node.args[0], behind.through(node))
        else:
            for flawed in match.flawed(_SIGN_DIFFERS):
                yield from self.pattern.match(subject, flawed)


@dataclass(frozen=True)
class Inverse(Pattern):
    pattern: Pattern

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        return Call(aten.reciprocal.default, self.pattern).match(subject, match)

    def divisor(self) -> Pattern:
        return self.pattern


@dataclass(frozen=True)
class Sum(Pattern):
    first: Pattern
    second: Pattern

    def may_end_in(self, target: Any) -> bool:
        return target in (aten.add.Tensor, aten.sub.Tensor)

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        subject, match = _behind_casts(subject, match)
        if not calls(subject, aten.add.Tensor, aten.sub.Tensor):
            return
        *terms, alpha = arguments(subject)
        flaw = _SIGN_DIFFERS if subject.target is aten.sub.Tensor else None
        flaw = flaw if _same(alpha, 1) else f"a term is scaled by {alpha}"
        for start in match.through(subject).flawed(flaw) if flaw else [match.through(subject)]:
            yield from _match_all((self.first, self.second), terms, start)
            yield from _match_all((self.second, self.first), terms, start)


@dataclass(frozen=True)
class Product(Pattern):
    factors: tuple[Pattern, ...]

    def may_end_in(self, target: Any) -> bool:
        return len(self.factors) == 1 or target in (aten.mul.Tensor, aten.div.Tensor)

    def match(self, subject: Any, match: Match) -> Iterator[Match]:
        if len(self.factors) == 1:
            yield from self.factors[0].match(subject, match)
            return
        subject, match = _behind_casts(subject, match)
        dividing = calls(subject, aten.div.Tensor)
        if not dividing and not calls(subject, aten.mul.Tensor):
            return
        indices = range(len(self.factors))
        for count in range(1, 2 if dividing else len(self.factors)):
            for chosen in combinations(indices, count):
                left = Product(tuple(self.factors[index] for index in indices if index not in chosen))
                right = (
                    self.factors[chosen[0]].divisor() if dividing else Product(tuple(self.factors[i] for i in chosen))
                )
                if right is not None:
                    yield from _match_all((left, right), subject.args, match.through(subject))
