"""The scalar unit's arithmetic. An integer of any width is a signed Python int, so that an i1 is 0 or -1."""

import operator
import re

import numpy as np

from tests.kernels.simulator.errors import KernelError
from tests.kernels.simulator.memory import BITS, FLOATS, STORED_AS, decode, encode


def converter(element):
    """A function that wraps an integer, or rounds a float, to this type."""
    if element in FLOATS:
        return lambda value: decode(encode(value, element), element)[()]
    half = 1 << (BITS[element] - 1)
    return lambda value: (int(value) + half) % (2 * half) - half


def _quotient(left, right):
    if not right:
        raise KernelError("an integer is divided by zero")
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _same(value):
    return value


_SIGNED = {
    **dict.fromkeys(("arith.addi", "arith.addf"), operator.add),
    **dict.fromkeys(("arith.subi", "arith.subf"), operator.sub),
    **dict.fromkeys(("arith.muli", "arith.mulf"), operator.mul),
    **{f"arith.{name}": _same for name in ("index_cast", "extsi", "trunci", "sitofp", "fptosi", "extf", "truncf")},
    "arith.divsi": _quotient,
    "arith.remsi": lambda left, right: left - right * _quotient(left, right),
    "arith.maxsi": max,
    "arith.minsi": min,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.divf": operator.truediv,
    "arith.negf": operator.neg,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "math.absi": abs,
    "math.absf": abs,
    "math.sqrt": np.sqrt,
}
_UNSIGNED = {
    **{f"arith.{name}": _same for name in ("index_castui", "extui", "uitofp")},
    "arith.divui": _quotient,
    "arith.remui": lambda left, right: left - right * _quotient(left, right),
    "arith.shrui": operator.rshift,
}
_ORDERS = operator.lt, operator.le, operator.gt, operator.ge


def _unsigned(function, operation):
    modulus = 1 << BITS[operation.operand_types[0]]
    return lambda *values: function(*(each % modulus for each in values))


def _compare_integers(operation):
    # MLIR numbers the predicates eq, ne, the signed orders, and then the unsigned ones.
    (predicate,) = operation.integers("predicate")
    compare = (operator.eq, operator.ne, *_ORDERS, *_ORDERS)[predicate]
    return compare if predicate < 6 else _unsigned(compare, operation)


def _compare_floats(operation):
    # After "false" come seven predicates that a NaN fails, and then those that it passes.
    (predicate,) = operation.integers("predicate")
    relations = operator.eq, *_ORDERS[2:], *_ORDERS[:2], operator.ne
    compare = (lambda *_: False, *relations, lambda *_: True, *relations, lambda *_: False, lambda *_: True)[predicate]
    return lambda left, right: predicate > 7 if np.isnan(left) or np.isnan(right) else compare(left, right)


def _from_bits(bits, element):
    return decode(np.array([bits % (1 << BITS[element])], np.uint64).view(STORED_AS[element])[:1], element)[0]


def _constant(operation):
    (element,), text = operation.result_types, operation.attributes["value"].partition(" : ")[0]
    if element not in FLOATS:
        value = text == "true" if element == "i1" else int(text)
    else:
        value = _from_bits(int(text, 16), element) if text.startswith("0x") else float(text)
    return lambda: value


def _bitcast(operation):
    (source,), (target,) = operation.operand_types, operation.result_types
    return lambda value: _from_bits(int.from_bytes(encode(value, source).tobytes(), "little"), target)


def _affine(combine):
    def prepare(operation):
        variables, _, results = operation.keyword("map").partition(" -> ")
        results = re.sub(r"ceildiv (\w+)", r"// -\1 * -1", results).replace("floordiv", "//").replace("mod", "%")
        evaluate = eval(f"lambda {', '.join(re.findall('[ds][0-9]+', variables))}: [{results[1:-1]}]")
        return lambda *values: combine(evaluate(*values))

    return prepare


_PREPARED = {
    "arith.constant": _constant,
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.bitcast": _bitcast,
    "affine.apply": _affine(operator.itemgetter(0)),
    "affine.min": _affine(min),
    "affine.max": _affine(max),
}
NAMES = {*_SIGNED, *_UNSIGNED, *_PREPARED}


def prepare(operation):
    if operation.name in _SIGNED:
        compute = _SIGNED[operation.name]
    elif operation.name in _UNSIGNED:
        compute = _unsigned(_UNSIGNED[operation.name], operation)
    else:
        compute = _PREPARED[operation.name](operation)
    convert = converter(operation.result_types[0])
    return lambda core, *values: convert(compute(*values))
