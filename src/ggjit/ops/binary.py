"""NumPy's functions of two numbers that ggml lacks. They broadcast, and promote types as arithmetic.py says."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ggjit import dtypes, lang
from ggjit.dtypes import Scalar
from ggjit.errors import ArgumentError, DTypeError
from ggjit.kernels.core.expressions import FUNCTIONS
from ggjit.lang import Value
from ggjit.ops.arithmetic import as_number
from ggjit.ops.core.checks import check_tensors
from ggjit.ops.core.define import element_type
from ggjit.ops.core.elementwise import BinaryFunction, at_least_float, at_most_f32, binary_op, by_derivative
from ggjit.ops.core.tensor import Operand, Tensor
from ggjit.ops.elementary import angle, bits_of, is_infinite
from ggjit.ops.unary import one_where, sqr, sqrt

Pair = Callable[[Value, Value], Value]

EXPONENT_BITS = 7  # a float's whole exponents of up to so many bits are multiplied out, which is exact where it can be


def _function(
    name: str, value: Pair, by_a: Pair, by_b: Pair, computes_in: Callable[[Scalar], Scalar]
) -> BinaryFunction:
    wide = computes_in(dtypes.F64) is dtypes.F64
    return BinaryFunction(name, value, (by_derivative(name, by_a, wide), by_derivative(name, by_b, wide)), computes_in)


def _flat(a: Value, b: Value) -> Value:
    return lang.const(0, a.type.scalar)


def _share(a: Value, b: Value) -> Value:
    """The share of the gradient that goes to `a` as the larger. As in torch, equals get half each."""
    return lang.select(a.eq(b), 0.5, one_where(~(a < b), a))


MAXIMUM = _function("maximum", FUNCTIONS["maximum"], _share, lambda a, b: _share(b, a), lambda common: common)
MINIMUM = _function("minimum", FUNCTIONS["minimum"], lambda a, b: _share(b, a), _share, lambda common: common)
# At a bound itself, the gradient goes to the tensor that is clipped.
AT_LEAST, AT_MOST = (
    replace(function, rules=(by_derivative("clip", keeps), by_derivative("clip", moves)))
    for function, keeps, moves in (
        (MAXIMUM, lambda x, bound: one_where(x >= bound, x), lambda x, bound: one_where(x < bound, x)),
        (MINIMUM, lambda x, bound: one_where(x <= bound, x), lambda x, bound: one_where(x > bound, x)),
    )
)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger at each place, or NaN if either is."""
    return binary_op(MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller at each place, or NaN if either is."""
    return binary_op(MINIMUM, a, b)


def clip(
    x: Tensor, min: Operand | None = None, max: Operand | None = None, *, a_min: Any = None, a_max: Any = None
) -> Tensor:
    """`minimum(maximum(x, min), max)`. Unlike in `clamp`, NaN stays NaN, and a bound may be a tensor or None."""
    check_tensors("clip", x)
    for function, bound in ((AT_LEAST, min), (AT_LEAST, a_min), (AT_MOST, max), (AT_MOST, a_max)):
        if isinstance(bound, int) and not element_type(x).is_float:
            limits = np.iinfo(element_type(x).numpy)
            bound = None if (bound < limits.min if function is AT_LEAST else bound > limits.max) else bound
        x = x if bound is None else binary_op(function, x, bound)
    return x


def _floor_quotient(a: Value, b: Value) -> Value:
    whole = FUNCTIONS["floordiv"](a, b)
    return lang.select(b.eq(0.0), a / b, whole) if a.type.kind == "float" else whole


FLOOR_DIVIDE = _function("floor_divide", _floor_quotient, _flat, _flat, as_number)
REMAINDER = _function(
    "remainder", FUNCTIONS["mod"], lambda a, b: _flat(a, b) + 1.0, lambda a, b: -_floor_quotient(a, b), as_number
)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """a // b. An integer divided by 0 gives 0."""
    return binary_op(FLOOR_DIVIDE, a, b)


def remainder(a: Operand, b: Operand) -> Tensor:
    """a % b, which has the sign of `b`. An integer divided by 0 leaves 0."""
    return binary_op(REMAINDER, a, b)


def _by_squaring(base: Value, exponent: Value, bits: int) -> Value:
    result = lang.const(1, base.type.scalar)
    for bit in range(bits):
        result, base = lang.select((exponent >> bit & 1).eq(1), result * base, result), base * base
    return result


def _power(a: Value, b: Value) -> Value:
    if a.type.kind != "float":  # as in torch, a negative exponent gives the fraction's whole part
        return lang.select((b < 0) & ~(a.eq(1) | a.eq(-1)), 0, _by_squaring(a, b, a.type.bits - 1))
    whole = FUNCTIONS["eq"](lang.floor(b), b)
    short = whole & (abs(b) < float(1 << EXPONENT_BITS))
    exact = _by_squaring(a, lang.select(short, abs(b), 0.0).cast(lang.I32), EXPONENT_BITS)
    exact = lang.select(b < 0.0, 1.0 / exact, exact)
    if a.type.bits == 64:
        return exact
    size = lang.select(FUNCTIONS["eq"](abs(a), lang.const(1, a.type)), 1.0, lang.exp(b * lang.log(abs(a))))
    signed = lang.select(whole & ~lang.floor(b * 0.5).eq(b * 0.5), lang.copysign(size, a), size)
    # The logarithm is a NaN there, for which WGSL has no constant.
    return lang.select(short, exact, lang.select((a < 0.0) & ~whole & ~is_infinite(a), lang.log(a), signed))


def _by_base(a: Value, b: Value) -> Value:
    return lang.select(b.eq(0.0), 0.0, b * _power(a, b - 1.0))


def _by_exponent(a: Value, b: Value) -> Value:
    return lang.select(a.eq(0.0) & (b >= 0.0), 0.0, _power(a, b) * lang.log(a))


POW = _function("pow", _power, _by_base, _by_exponent, lambda t: at_most_f32(t) if t.is_float else as_number(t))
WHOLE_POW = _function("pow", _power, _by_base, _flat, as_number)


def pow(a: Operand, b: Operand) -> Tensor:
    """a ** b. Integers give integers. f64 gives f32, unless `b` is 0.5 or a whole Python number below 127."""
    if isinstance(a, Tensor) and isinstance(b, int | float):
        if b == 0.5 or (b == 2 and (isinstance(b, int) or element_type(a).is_float)):
            return sqr(a) if b == 2 else sqrt(a)
        if isinstance(b, int) and b < 0 and not element_type(a).is_float:
            raise ArgumentError(f"pow: integers have no negative powers; use the exponent {b}.0")
        if a.dtype is dtypes.F64 and abs(b) < (1 << EXPONENT_BITS) - 1 and b == int(b):
            return binary_op(WHOLE_POW, a, b)
    return binary_op(POW, a, b)


def _hypot(a: Value, b: Value) -> Value:
    longer = FUNCTIONS["maximum"](abs(a), abs(b))
    ratio = lang.select(longer.eq(0.0), 0.0, lang.minimum(abs(a), abs(b)) / longer)
    return lang.select(
        is_infinite(a), abs(a), lang.select(is_infinite(b), abs(b), longer * lang.sqrt(1.0 + ratio * ratio))
    )


def _logaddexp(a: Value, b: Value) -> Value:
    return FUNCTIONS["maximum"](a, b) + lang.softplus(lang.select(a.eq(b), 0.0, -abs(a - b)))


def _next_after(a: Value, b: Value) -> Value:
    away = lang.select((a < b) ^ (a < 0.0), bits_of(a) + 1, bits_of(a) - 1).bitcast(a.type)
    least = lang.copysign(lang.const(1, bits_of(a).type).bitcast(a.type), b)
    return lang.select(
        lang.is_nan(a) | lang.is_nan(b), a + b, lang.select(a.eq(b), b, lang.select(a.eq(0.0), least, away))
    )


def _f32_or_f64(dtype: Scalar) -> Scalar:
    if dtype.is_float and dtype.size < 4:
        raise DTypeError(f"nextafter takes f32 or f64, not {dtype}")
    return at_least_float(dtype)


ATAN2 = _function("atan2", angle, lambda y, x: x / (x * x + y * y), lambda y, x: -y / (x * x + y * y), at_most_f32)
HYPOT = _function("hypot", _hypot, lambda a, b: a / _hypot(a, b), lambda a, b: b / _hypot(a, b), at_least_float)
LOGADDEXP = _function(
    "logaddexp", _logaddexp, lambda a, b: lang.sigmoid(a - b), lambda a, b: lang.sigmoid(b - a), at_most_f32
)
COPYSIGN = _function(
    "copysign",
    lambda a, b: lang.copysign(abs(a), b),
    lambda a, b: lang.copysign(one_where(~a.eq(0.0), a), a * b),
    _flat,
    at_least_float,
)
NEXTAFTER = BinaryFunction("nextafter", _next_after, None, _f32_or_f64)


def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y), from -π to π."""
    return binary_op(ATAN2, y, x)


def hypot(a: Operand, b: Operand) -> Tensor:
    """sqrt(a² + b²), without overflow on the way."""
    return binary_op(HYPOT, a, b)


def logaddexp(a: Operand, b: Operand) -> Tensor:
    """log(e^a + e^b), without overflow on the way."""
    return binary_op(LOGADDEXP, a, b)


def copysign(a: Operand, b: Operand) -> Tensor:
    """|a| with the sign of `b`."""
    return binary_op(COPYSIGN, a, b)


def nextafter(a: Any, b: Any) -> Tensor:
    """The f32 or f64 next to `a`, towards `b`."""
    return binary_op(NEXTAFTER, a, b)
