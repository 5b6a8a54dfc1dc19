"""NumPy's functions of one element that ggml lacks. Types are as in unary.py: most compute in f32."""

from __future__ import annotations

import math
from collections.abc import Callable

from ggjit import dtypes, lang
from ggjit.lang import Value
from ggjit.ops.comparisons import as_flag
from ggjit.ops.core.checks import check_tensors
from ggjit.ops.core.define import element_type, elementwise
from ggjit.ops.core.elementwise import UnaryFunction, exact_unary_op, unary_op
from ggjit.ops.core.replay import replay
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.unary import sgn, sqrt

HUGE = 1e9  # beyond it x² + 1 is x² in f32, and x² has not yet overflowed


def bits_of(x: Value) -> Value:
    """As a signed integer. GPU compilers assume that floats are finite, so such tests look at bits."""
    return lang.opaque(x).bitcast(lang.I32) if x.type.bits == 32 else x.bitcast(lang.I64)


def _beyond_infinity(x: Value) -> Value:
    """Negative for a finite number, 0 for an infinity, and positive for a NaN."""
    return (bits_of(x) & (1 << x.type.bits - 1) - 1) - (0x7F800000 if x.type.bits == 32 else 0x7FF << 52)


def is_infinite(x: Value) -> Value:
    return _beyond_infinity(x).eq(0)


def _test(name: str, holds: Callable[[Value], Value], x: Tensor) -> Tensor:
    def body(value: Value) -> Value:
        return as_flag(holds(value if value.type.kind == "float" else value.cast(lang.F32)))

    check_tensors(name, x)
    return replay(name, lambda x: elementwise(name, body, dtypes.BOOL, x), [x])


def isnan(x: Tensor) -> Tensor:
    """True where x is a NaN."""
    return _test("isnan", lang.is_nan, x)


def isinf(x: Tensor) -> Tensor:
    """True where x is an infinity."""
    return _test("isinf", is_infinite, x)


def isfinite(x: Tensor) -> Tensor:
    """True where x is neither a NaN nor an infinity."""
    return _test("isfinite", lambda x: _beyond_infinity(x) < 0, x)


def signbit(x: Tensor) -> Tensor:
    """True where x is negative, or is -0."""
    return _test("signbit", lambda x: bits_of(x) < 0, x)


def sign(x: Tensor) -> Tensor:
    """`sgn`, except that NaN stays NaN."""

    def value(x: Value) -> Value:
        return lang.select(lang.is_nan(x), x, lang.select(x.eq(0.0), 0.0, lang.copysign(lang.const(1, x.type), x)))

    check_tensors("sign", x)
    return exact_unary_op("sign", UnaryFunction(value, lambda _: 0.0), x) if element_type(x).is_float else sgn(x)


def rint(x: Tensor) -> Tensor:
    """The nearest whole number, in the type of `x`. Halves go to the even one."""
    check_tensors("rint", x)
    return exact_unary_op("rint", UnaryFunction(lang.rint, lambda _: 0.0), x) if element_type(x).is_float else x


def positive(x: Tensor) -> Tensor:
    """x."""
    check_tensors("positive", x)
    return x


def reciprocal(x: Tensor) -> Tensor:
    """1 / x."""
    check_tensors("reciprocal", x)
    return 1.0 / x


def rsqrt(x: Tensor) -> Tensor:
    """1 / sqrt(x)."""
    return 1.0 / sqrt(x)


def log1p(x: Tensor) -> Tensor:
    """log(1 + x), accurate near 0 too."""
    return unary_op("log1p", UnaryFunction(lang.log1p, lambda x: 1.0 / (x + 1.0)), x)


def _logarithm(base: int) -> UnaryFunction:
    def value(x: Value) -> Value:
        """A result within rounding error of a whole number is that number, so that powers of the base are exact."""
        found = lang.log(x) * (1 / math.log(base))
        return lang.select(abs(found - lang.rint(found)) < abs(found) * 2e-7, lang.rint(found), found)

    return UnaryFunction(value, lambda x: (1 / math.log(base)) / x)


def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return unary_op("log2", _logarithm(2), x)


def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return unary_op("log10", _logarithm(10), x)


def erf(x: Tensor) -> Tensor:
    """The error function."""

    def value(x: Value) -> Value:
        series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
        return lang.select(abs(x) < 0.5, x * lang.polynomial(x * x, series), 1.0 - lang.erfc(x))

    return unary_op("erf", UnaryFunction(value, lambda x: lang.exp(-(x * x)) * (2 / math.sqrt(math.pi))), x)


def _tan(x: Value) -> Value:
    sine, cosine = lang.sin_cos(lang.small_angle(x))
    return sine / cosine


def tan(x: Tensor) -> Tensor:
    """The tangent of an angle in radians."""
    return unary_op("tan", UnaryFunction(_tan, lambda x: 1.0 + _tan(x) * _tan(x)), x)


def angle(y: Value, x: Value) -> Value:
    """atan2(y, x), from a series for angles up to π/8."""
    across, up = abs(x), abs(y)
    ratio = lang.minimum(across, up) / lang.maximum(across, up)
    ratio = lang.select(up.eq(0.0), 0.0, lang.select(is_infinite(x) & is_infinite(y), 1.0, ratio))
    folded = ratio > math.tan(math.pi / 8)
    ratio = lang.select(folded, (ratio - 1.0) / (ratio + 1.0), ratio)
    found = ratio * lang.polynomial(ratio * ratio, [(-1) ** n / (2 * n + 1) for n in range(9)])
    found = lang.select(folded, found + math.pi / 4, found)
    found = lang.select(up > across, math.pi / 2 - found, found)
    found = lang.select(bits_of(x) < 0, math.pi - found, found)
    return lang.select(lang.is_nan(x) | lang.is_nan(y), x + y, lang.copysign(found, y))


def _other_leg(x: Value) -> Value:
    return lang.sqrt((1.0 - x) * (1.0 + x))


def asin(x: Tensor) -> Tensor:
    """The inverse sine."""
    return unary_op("asin", UnaryFunction(lambda x: angle(x, _other_leg(x)), lambda x: 1.0 / _other_leg(x)), x)


def acos(x: Tensor) -> Tensor:
    """The inverse cosine."""
    return unary_op("acos", UnaryFunction(lambda x: angle(_other_leg(x), x), lambda x: -1.0 / _other_leg(x)), x)


def atan(x: Tensor) -> Tensor:
    """The inverse tangent."""
    return unary_op("atan", UnaryFunction(lambda x: angle(x, lang.const(1, x.type)), lambda x: 1.0 / (1.0 + x * x)), x)


def _cosh(x: Value) -> Value:
    root = lang.exp(abs(x) * 0.5)  # e^x itself overflows before half of it does
    return lang.opaque(root * 0.5) * root + 0.5 / (root * root)


def _sinh(x: Value) -> Value:
    grown = lang.expm1(abs(x))
    return lang.copysign(lang.select(abs(x) < 20.0, (grown + grown / (grown + 1.0)) * 0.5, _cosh(x)), x)


def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return unary_op("sinh", UnaryFunction(_sinh, _cosh), x)


def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return unary_op("cosh", UnaryFunction(_cosh, _sinh), x)


def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""

    def value(x: Value) -> Value:
        near = lang.log1p(abs(x) + x * x / (1.0 + lang.sqrt(1.0 + x * x)))
        return lang.copysign(lang.select(abs(x) > HUGE, lang.log(abs(x)) + math.log(2), near), x)

    return unary_op("asinh", UnaryFunction(value, lambda x: 1.0 / lang.sqrt(1.0 + x * x)), x)


def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""

    def leg(x: Value) -> Value:
        return lang.sqrt(x - 1.0) * lang.sqrt(x + 1.0)

    def value(x: Value) -> Value:
        return lang.select(x > HUGE, lang.log(x) + math.log(2), lang.log1p(x - 1.0 + leg(x)))

    return unary_op("acosh", UnaryFunction(value, lambda x: 1.0 / leg(x)), x)


def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""

    def value(x: Value) -> Value:
        return lang.copysign(lang.log1p(abs(x) / (1.0 - abs(x)) * 2.0) * 0.5, x)

    return unary_op("atanh", UnaryFunction(value, lambda x: 1.0 / ((1.0 - x) * (1.0 + x))), x)
