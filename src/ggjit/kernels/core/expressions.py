"""A custom op's traced expression, and the kernel code for it. No operation here can trap or read out of bounds.

An expression holds only op names and numbers, never user code, so equal ones share a kernel that is safe to cache.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ggjit import lang
from ggjit.kernels.core.grid import count
from ggjit.kernels.core.operands import Column, Operand, Row, narrowed
from ggjit.lang import BOOL, I32, Type, Value
from ggjit.lang.builder import custom_code


@dataclass(frozen=True, slots=True)
class Term:
    """One operation, on earlier terms. An expression is a tuple of terms, and its last is its value.

    Besides FUNCTIONS and REDUCTIONS, `op` may be "cast", "select", or one with a `number`: a "constant"; the "scalar"
    or the "element" of that operand; the "index" along that axis; or a "load" from that operand at the indices `args`.
    """

    op: str
    type: Type
    args: tuple[int, ...] = ()
    number: int = 0
    varies: bool = False  # along a row


Expression = tuple[Term, ...]


def _either_nan(a: Value, b: Value) -> Value:
    return lang.is_nan(a) | lang.is_nan(b)


def _comparison(compare: lang.Combine) -> lang.Combine:
    """GPU compilers assume that there is no NaN."""
    return lambda a, b: compare(a, b) & ~_either_nan(a, b) if a.type.kind == "float" else compare(a, b)


def _extreme(pick: lang.Combine) -> lang.Combine:
    return lambda a, b: lang.select(_either_nan(a, b), a + b, pick(a, b)) if a.type.kind == "float" else pick(a, b)


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's, except that integers give zeros for a divisor of 0."""
    if a.type.kind == "float":
        whole, rest = lang.const(0, a.type), a
        for _ in range(2):  # the second takes off what rounding a large quotient has left
            more = lang.floor(rest / b)
            whole, rest = whole + more, lang.select(more.eq(0.0), rest, lang.fma(-more, b, rest))
        past = (rest < 0.0) & (b > 0.0) | (rest > 0.0) & (b < 0.0)  # the quotient was rounded up to a whole number
        return lang.select(past, whole - 1.0, whole), lang.select(past, rest + b, rest)
    unsigned = Type("uint", a.type.bits)
    magnitude = (abs(a).bitcast(unsigned) // lang.maximum(abs(b).bitcast(unsigned), 1)).bitcast(a.type)
    negative = (a < 0) ^ (b < 0)
    whole = lang.select(negative, -magnitude, magnitude)
    whole = lang.select(negative & ~(a - whole * b).eq(0), whole - 1, whole)
    return lang.select(b.eq(0), 0, whole), lang.select(b.eq(0), 0, a - whole * b)


def _shift_amount(b: Value) -> tuple[Value, Value]:
    fits = (b >= 0) & (b < b.type.bits)
    return lang.select(fits, b, b.type.bits - 1), fits


def _shift_left(a: Value, b: Value) -> Value:
    amount, fits = _shift_amount(b)
    return lang.select(fits, a << amount, 0)


def _power(a: Value, b: Value) -> Value:
    magnitude = lang.exp(b * lang.log(abs(a)))
    signed = lang.select(lang.floor(b * 0.5).eq(b * 0.5), magnitude, -magnitude)
    negative = lang.select(lang.floor(b).eq(b), signed, lang.log(a))  # NaN, for which WGSL has no constant
    return lang.select(b.eq(0.0) | a.eq(1.0), 1.0, lang.select(a < 0.0, negative, magnitude))


def _cast(x: Value, type: Type) -> Value:
    """A float that does not fit an integer becomes the nearest that does, and NaN becomes 0."""
    if x.known is not None and type.kind == "float":
        return x.cast(type) + 0.0  # no longer a constant, whose root or reciprocal WGSL might refuse
    if x.type.kind == "bool":
        return lang.select(x, lang.const(1, type), 0)
    if x.type.kind != "float" or type.kind == "float":
        return narrowed(x, type) if type.is_integer and _is_short(x) else x.cast(type)
    limit = 1 << type.bits - 1
    fitting = lang.select(lang.is_nan(x) | (x >= float(limit)), 0.0, lang.maximum(float(-limit), x))
    return lang.select((x >= float(limit)) & ~lang.is_nan(x), limit - 1, fitting.cast(type))


def _is_short(x: Value) -> bool:
    """Whether its lanes are one scalar plus small constants, which then mean the same in any integer type."""
    return x.spread is not None and max(map(abs, x.spread[1])) < 1 << 16


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "abs", "invert")},
    **{name: getattr(operator, name) for name in ("and_", "or_", "xor")},
    "floordiv": lambda a, b: _divmod(a, b)[0],
    "mod": lambda a, b: _divmod(a, b)[1],
    "lshift": _shift_left,
    "rshift": lambda a, b: a >> _shift_amount(b)[0],
    "pow": _power,
    "lt": _comparison(operator.lt),
    "le": _comparison(operator.le),
    "eq": _comparison(Value.eq),
    "minimum": _extreme(lang.minimum),
    "maximum": _extreme(lang.maximum),
    "floor": lang.floor,
    "exp": lang.exp,
    "log": lang.log,
    "sqrt": lang.sqrt,
    "tanh": lang.tanh,
    "sin": lambda x: lang.sin_cos(lang.small_angle(x))[0],
    "cos": lambda x: lang.sin_cos(lang.small_angle(x))[1],
}
# How each combines two values, and what it starts from in a type.
REDUCTIONS: dict[str, tuple[lang.Combine, Callable[[Type], float]]] = {
    "row_sum": (operator.add, lambda _: 0),
    "row_max": (FUNCTIONS["maximum"], lambda type: -(1 << type.bits - 1) if type.is_integer else -float("inf")),
    "row_min": (FUNCTIONS["minimum"], lambda type: (1 << type.bits - 1) - 1 if type.is_integer else float("inf")),
}


@custom_code()
def _computed(term: Term, args: Sequence[Value], scalars: Sequence[Value]) -> Value:
    match term.op:
        case "constant":
            return lang.const(term.number, term.type)
        case "scalar":
            return scalars[term.number].cast(term.type)
        case "cast":
            return _cast(args[0], term.type)
        case "select":
            return lang.select(*args)
    return FUNCTIONS[term.op](*args)


def of_elements(terms: Expression, elements: Sequence[Value], scalars: Sequence[Value]) -> Value:
    values: list[Value] = []
    for term in terms:
        args = [values[arg] for arg in term.args]
        values.append(elements[term.number].cast(term.type) if term.op == "element" else _computed(term, args, scalars))
    return values[-1]


def of_rows(terms: Expression, rows: Sequence[Row], scalars: Sequence[Value]) -> Column:
    """Terms that do not vary along the row, such as reductions, are computed once."""
    fixed: dict[int, Value] = {}

    def at_column(wanted: int, column: Value) -> Value:
        values = dict(fixed)
        for number, term in enumerate(terms[: wanted + 1]):
            if term.op == "element":
                values[number] = rows[term.number][column].cast(term.type)
            elif term.varies:
                values[number] = _computed(term, [values[arg] for arg in term.args], scalars)
        return values[wanted]

    for number, term in enumerate(terms):
        if term.op in REDUCTIONS:
            combine, neutral = REDUCTIONS[term.op]
            start = lang.const(neutral(term.type), term.type)
            fixed[number] = rows[0].reduce(functools.partial(at_column, term.args[0]), combine, start)
        elif not term.varies:
            fixed[number] = _computed(term, [fixed[arg] for arg in term.args], scalars)
    return functools.partial(at_column, len(terms) - 1)


# Whether a value came from an out-of-bounds load; if so, the index and the size of its axis.
Fault = tuple[Value, Value, Value]


@custom_code()
def _pick(condition: Value, first: Fault | None, second: Fault | None) -> Fault | None:
    if first is None and second is None:
        return None
    none = lang.const(False, BOOL), lang.const(0, I32), lang.const(0, I32)
    bad, position, limit = (lang.select(condition, a, b) for a, b in zip(first or none, second or none, strict=True))
    return bad, position, limit


def _first(faults: Sequence[Fault | None]) -> Fault | None:
    found = list({id(fault): fault for fault in faults if fault}.values())
    return functools.reduce(lambda a, b: _pick(a[0], a, b) or a, found) if found else None


@custom_code()
def _load(x: Operand, indices: Sequence[Value]) -> tuple[Value, Fault | None]:
    at = [_cast(Value(i.node, spread=i.spread if _is_short(i) else None), lang.capabilities().index) for i in indices]
    faults: list[Fault] = []
    for given, size in zip(indices, x.shape, strict=False):
        # In the index's own type, which may have twice the lanes in a register.
        limit = lang.saturate(size, given.type.scalar)
        faults.append(((given < 0) | (given >= limit), lang.saturate(given, I32), lang.saturate(size, I32)))
    if (fault := _first(faults)) is None:
        return x[0], None

    def partly_inside() -> Any:
        safe = [lang.select(bad, 0, i) for (bad, _, _), i in zip(faults, at, strict=True)]
        return lang.choose(count(x.shape) > 0, lambda: x[safe], lambda: lang.const(0, x.type.register))

    return lang.choose(lang.any_lane(fault[0]), partly_inside, lambda: x[at]), fault


def of_indices(terms: Expression, at: Sequence[Value], operands: Sequence[Operand], scalars: Sequence[Value]) -> Value:
    """A bad index is reported only if the result depends on it, so `select` can guard a load."""
    values: list[Value] = []
    faults: list[Fault | None] = []
    for term in terms:
        args, inherited = [values[arg] for arg in term.args], [faults[arg] for arg in term.args]
        if term.op == "index":
            value = narrowed(at[term.number], term.type)
        elif term.op == "load":
            element, fault = _load(operands[term.number], args)
            value, inherited = element.cast(term.type), [*inherited, fault]
        else:
            value = _computed(term, args, scalars)
        if term.op == "select":
            inherited = [inherited[0], _pick(args[0], inherited[1], inherited[2])]
        values.append(value)
        faults.append(_first(inherited))
    if faults[-1]:
        bad, position, limit = faults[-1]
        with lang.when(lang.any_lane(bad)):
            for lane in range(bad.lanes):
                with lang.when(bad[lane]):
                    lang.report_bad_index(position[lane], limit[lane])
    return values[-1]
