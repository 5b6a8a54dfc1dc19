"""`gg.kernel`: what the function of a `gg.map_custom` or a `gg.custom` may call, besides Python's operators and `abs`.

Each takes kernel values and Python's numbers. Floats are f32. Integers have 32 bits and wrap, unless they come from an
i64 tensor. The two mix as in Python, `//` and `%` round down as Python's do, and an integer's `// 0` and `% 0` give 0.
Comparisons give truth values, which `& | ^ ~` combine and which count as 0 and 1.
"""

from __future__ import annotations

from ggjit.lang import BOOL, F32, I32
from ggjit.ops.core.custom_values import Number, Value, applied, converted, tape, type_of, widened

__all__ = [
    "cos",
    "exp",
    "floor",
    "log",
    "maximum",
    "minimum",
    "row_max",
    "row_mean",
    "row_min",
    "row_sum",
    "select",
    "sin",
    "sqrt",
    "tanh",
    "to_int",
]


def select(condition: Number, a: Number, b: Number) -> Value:
    """`a if condition else b`. An index that is out of range on the side not taken is no error."""
    truth = converted(condition if type_of(condition) == BOOL else condition != 0, BOOL)
    a, b = widened(a, b, least=BOOL)
    return tape().add("select", type_of(a), truth, a, b)


def minimum(a: Number, b: Number) -> Value:
    """The smaller; NaN if either is."""
    return applied("minimum", a, b)


def maximum(a: Number, b: Number) -> Value:
    """The larger; NaN if either is."""
    return applied("maximum", a, b)


def floor(x: Number) -> Value:
    """Rounds down. A float stays a float."""
    return applied("floor", x) if type_of(x) == F32 else widened(x)[0]


def to_int(x: Number) -> Value:
    """Drops a float's fraction. One that is too large becomes the nearest i32, and NaN becomes 0."""
    return converted(x, I32) if type_of(x) == F32 else widened(x)[0]


def sqrt(x: Number) -> Value:
    """The square root."""
    return applied("sqrt", x, least=F32)


def exp(x: Number) -> Value:
    """e to the power of x."""
    return applied("exp", x, least=F32)


def log(x: Number) -> Value:
    """The natural logarithm."""
    return applied("log", x, least=F32)


def tanh(x: Number) -> Value:
    """The hyperbolic tangent."""
    return applied("tanh", x, least=F32)


def sin(x: Number) -> Value:
    """The sine of an angle in radians."""
    return applied("sin", x, least=F32)


def cos(x: Number) -> Value:
    """The cosine of an angle in radians."""
    return applied("cos", x, least=F32)


def row_sum(x: Number) -> Value:
    """In `gg.map_custom`, the sum of `x` over the last axis. `row_sum(1)` is that axis's size."""
    return applied("row_sum", x)


def row_mean(x: Number) -> Value:
    """In `gg.map_custom`, the mean of `x` over the last axis."""
    return applied("row_sum", x, least=F32) / row_sum(1)


def row_max(x: Number) -> Value:
    """In `gg.map_custom`, the largest `x` over the last axis; NaN if any is."""
    return applied("row_max", x)


def row_min(x: Number) -> Value:
    """In `gg.map_custom`, the smallest `x` over the last axis; NaN if any is."""
    return applied("row_min", x)
