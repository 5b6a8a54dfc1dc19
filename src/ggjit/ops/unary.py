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
from ggjit.ops.core.elementwise import UnaryFunction, as_element, exact_unary_op, unary_op
from ggjit.ops.core.tensor import Tensor


def one_where(condition: Value, like: Value) -> Value:
    return lang.select(condition, lang.const(1, like.type.scalar), 0)


def _sign(x: Value) -> Value:
    return lang.select(x < 0, -1, one_where(x > 0, x))


def _zero(x: Value) -> Value:
    return lang.const(0, x.type.scalar)


def _sin_cos(x: Value) -> tuple[Value, Value]:
    return lang.sin_cos(lang.small_angle(x))


def abs(x: Tensor) -> Tensor:
    """|x|, in the type of `x`."""
    return exact_unary_op("abs", UnaryFunction(lambda x: builtins.abs(x), _sign), x)


def sgn(x: Tensor) -> Tensor:
    """1 where x > 0, -1 where x < 0, and 0 elsewhere, in the type of `x`."""
    return exact_unary_op("sgn", UnaryFunction(_sign, _zero), x)


def step(x: Tensor) -> Tensor:
    """1 where x > 0, and 0 elsewhere, in the type of `x`."""
    return exact_unary_op("step", UnaryFunction(lambda x: one_where(x > 0, x), _zero), x)


def sqr(x: Tensor) -> Tensor:
    """x * x, in the type of `x`."""
    return exact_unary_op("sqr", UnaryFunction(lambda x: x * x, lambda x: x + x), x)


def sqrt(x: Tensor) -> Tensor:
    """The square root. f64 keeps its type."""
    check_tensors("sqrt", x)
    function = UnaryFunction(lang.sqrt, lambda x: 0.5 / lang.sqrt(x))
    return unary_op("sqrt", function, x, dtype=dtypes.F64 if x.dtype is dtypes.F64 else None)


def exp(x: Tensor) -> Tensor:
    """e^x. A result below 2^-125 is 0."""
    return unary_op("exp", UnaryFunction(lang.exp, lang.exp), x)


def expm1(x: Tensor) -> Tensor:
    """e^x - 1, accurate near 0 too."""
    return unary_op("expm1", UnaryFunction(lang.expm1, lang.exp), x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return unary_op("log", UnaryFunction(lang.log, lambda x: 1.0 / x), x)


def sin(x: Tensor) -> Tensor:
    """The sine of an angle in radians, within 1e-6 however large the angle."""
    return unary_op("sin", UnaryFunction(lambda x: _sin_cos(x)[0], lambda x: _sin_cos(x)[1]), x)


def cos(x: Tensor) -> Tensor:
    """The cosine of an angle in radians, within 1e-6 however large the angle."""
    return unary_op("cos", UnaryFunction(lambda x: _sin_cos(x)[1], lambda x: -_sin_cos(x)[0]), x)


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
    function = UnaryFunction(
        lambda x, lowest, highest: lang.maximum(lang.minimum(x, highest), lowest),
        lambda x, lowest, highest: one_where((lowest <= x) & (x <= highest), x),
    )
    return unary_op("clamp", function, x, *(as_element("clamp's bound", bound, dtype) for bound in bounds), dtype=dtype)


def _rounding(name: str, function: Callable[[Value], Value], x: Tensor) -> Tensor:
    check_tensors(name, x)
    return exact_unary_op(name, UnaryFunction(function, _zero), x) if element_type(x).is_float else x


def floor(x: Tensor) -> Tensor:
    """The largest whole number that is not above x, in the type of `x`."""
    return _rounding("floor", lang.floor, x)


def ceil(x: Tensor) -> Tensor:
    """The smallest whole number that is not below x, in the type of `x`."""
    return _rounding("ceil", lambda x: -lang.floor(-x), x)


def trunc(x: Tensor) -> Tensor:
    """x without its fraction, in the type of `x`."""
    return _rounding("trunc", lambda x: lang.copysign(lang.floor(builtins.abs(x)), x), x)


def round(x: Tensor, decimals: int | None = None) -> Tensor:
    """The nearest whole number, in the type of `x`. Halves go away from zero, as in ggml and unlike NumPy. With
    `decimals`, even 0, it is NumPy's."""
    if decimals is not None:
        check_tensors("round", x)
        return x.round(decimals)

    def nearest(x: Value) -> Value:
        size = builtins.abs(x)
        even = lang.rint(size)
        return lang.copysign(lang.select((size - even).eq(0.5), even + 1.0, even), x)

    return _rounding("round", nearest, x)
