"""Elementary functions, signs and rounding.

Those that say so keep any scalar type, and are exact in integers and f64. The rest are computed in f32: f16 and bf16
results keep their type, and all others are f32.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable

import numpy as np

from ggjit import dtypes, lang
from ggjit.lang import Value
from ggjit.ops.core.checks import check_tensors, real
from ggjit.ops.core.define import element_type
from ggjit.ops.core.elementwise import Curve, element, mapped, mapped_exactly
from ggjit.ops.core.tensor import Tensor


def one_where(condition: Value, like: Value) -> Value:
    return lang.select(condition, lang.const(1, like.type.scalar), 0)


def _sign(x: Value) -> Value:
    return lang.select(x < 0, -1, one_where(x > 0, x))


def _flat(x: Value) -> Value:
    return lang.const(0, x.type.scalar)


def _sin_cos(x: Value) -> tuple[Value, Value]:
    return lang.sin_cos(lang.small_angle(x))


def abs(x: Tensor) -> Tensor:
    """|x|, in the type of `x`."""
    return mapped_exactly("abs", Curve(lambda x: builtins.abs(x), _sign), x)


def sgn(x: Tensor) -> Tensor:
    """1 where x > 0, -1 where x < 0, and 0 elsewhere, in the type of `x`."""
    return mapped_exactly("sgn", Curve(_sign, _flat), x)


def step(x: Tensor) -> Tensor:
    """1 where x > 0, and 0 elsewhere, in the type of `x`."""
    return mapped_exactly("step", Curve(lambda x: one_where(x > 0, x), _flat), x)


def sqr(x: Tensor) -> Tensor:
    """x * x, in the type of `x`."""
    return mapped_exactly("sqr", Curve(lambda x: x * x, lambda x: x + x), x)


def sqrt(x: Tensor) -> Tensor:
    """The square root. f64 keeps its type."""
    check_tensors("sqrt", x)
    curve = Curve(lang.sqrt, lambda x: 0.5 / lang.sqrt(x))
    return mapped("sqrt", curve, x, dtype=dtypes.F64 if x.dtype is dtypes.F64 else None)


def exp(x: Tensor) -> Tensor:
    """e^x. A result below 2^-125 is 0."""
    return mapped("exp", Curve(lang.exp, lang.exp), x)


def expm1(x: Tensor) -> Tensor:
    """e^x - 1, accurate near 0 too."""
    return mapped("expm1", Curve(lang.expm1, lang.exp), x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return mapped("log", Curve(lang.log, lambda x: 1.0 / x), x)


def sin(x: Tensor) -> Tensor:
    """The sine of an angle in radians, within 1e-6 however large the angle."""
    return mapped("sin", Curve(lambda x: _sin_cos(x)[0], lambda x: _sin_cos(x)[1]), x)


def cos(x: Tensor) -> Tensor:
    """The cosine of an angle in radians, within 1e-6 however large the angle."""
    return mapped("cos", Curve(lambda x: _sin_cos(x)[1], lambda x: -_sin_cos(x)[0]), x)


def clamp(x: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    """max(min(x, `max`), `min`), in the type of `x`. As in ggml, NaN becomes `max`.

    Integers with a finite bound that is a Python float give f32.
    """
    check_tensors("clamp", x)
    dtype, bounds = element_type(x), [min, max]
    finite = [bound for bound in bounds if not math.isinf(real("clamp's bound", bound))]
    if not dtype.is_float and all(isinstance(bound, int | np.integer) for bound in finite):
        limits = np.iinfo(dtype.numpy)
        bounds = [builtins.min(builtins.max(bound, limits.min), limits.max) for bound in bounds]
    elif not dtype.is_float:
        dtype = dtypes.F32
    curve = Curve(
        lambda x, lowest, highest: lang.maximum(lang.minimum(x, highest), lowest),
        lambda x, lowest, highest: one_where((lowest <= x) & (x <= highest), x),
    )
    return mapped("clamp", curve, x, *(element("clamp's bound", bound, dtype) for bound in bounds), dtype=dtype)


def _whole(name: str, function: Callable[[Value], Value], x: Tensor) -> Tensor:
    check_tensors(name, x)
    return mapped_exactly(name, Curve(function, _flat), x) if element_type(x).is_float else x


def floor(x: Tensor) -> Tensor:
    """The largest whole number that is not above x, in the type of `x`."""
    return _whole("floor", lang.floor, x)


def ceil(x: Tensor) -> Tensor:
    """The smallest whole number that is not below x, in the type of `x`."""
    return _whole("ceil", lambda x: -lang.floor(-x), x)


def trunc(x: Tensor) -> Tensor:
    """x without its fraction, in the type of `x`."""
    return _whole("trunc", lambda x: lang.copysign(lang.floor(builtins.abs(x)), x), x)


def round(x: Tensor) -> Tensor:
    """The nearest whole number, in the type of `x`. Halves go away from zero, as in ggml and unlike NumPy."""

    def nearest(x: Value) -> Value:
        size = builtins.abs(x)
        even = lang.rint(size)
        return lang.copysign(lang.select((size - even).eq(0.5), even + 1.0, even), x)

    return _whole("round", nearest, x)
