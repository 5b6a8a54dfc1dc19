"""Elementwise arithmetic, with NumPy's broadcasting.

The result has the wider of the operands' types, any float counting as wider than any integer. A Python number takes the
tensor's type, f16 with bf16 gives f32, and so does dividing integers.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable

import numpy as np

from ggjit import dtypes, lang
from ggjit.dtypes import Scalar
from ggjit.errors import RangeError
from ggjit.graph import Dim, Shape
from ggjit.lang import Value
from ggjit.ops.core import Operand, Tensor
from ggjit.ops.creation import beside
from ggjit.ops.define import (
    check_tensors,
    element_type,
    elementwise,
    float_type,
    real,
    summed_to,
    whole_number,
    with_gradient,
)
from ggjit.ops.history import Rule
from ggjit.ops.moves import unchanged


def _promote(a: Scalar, b: Scalar) -> Scalar:
    if {a, b} == {dtypes.F16, dtypes.BF16}:
        return dtypes.F32
    return max(a, b, key=lambda each: (each.is_float, each.size))


def _binary(name: str, combine: Callable[[Value, Value], Value], a: Operand, b: Operand) -> Tensor:
    flipped = not isinstance(a, Tensor)
    x, other = (b, a) if flipped else (a, b)
    check_tensors(name, x)
    assert isinstance(x, Tensor)
    dtype = element_type(x)
    if not isinstance(other, numbers.Real | Dim):
        other = beside(other, x)
        dtype = _promote(dtype, element_type(other))
    if not dtype.is_float and (combine is operator.truediv or not isinstance(other, Tensor | numbers.Integral | Dim)):
        dtype = dtypes.F32
    register = dtype.register

    def body(first: Value, second: Value) -> Value:
        first, second = first.cast(register), second.cast(register)
        return combine(second, first) if flipped else combine(first, second)

    if isinstance(other, Tensor):
        return elementwise(name, body, dtype, x, other)
    if isinstance(other, Dim):
        return elementwise(name, body, dtype, x, scalars=[other])
    number = real(f"{name}'s operand", other) if dtype.is_float else whole_number(f"{name}'s operand", other)
    if not dtype.is_float and not np.iinfo(dtype.numpy).min <= number <= np.iinfo(dtype.numpy).max:
        raise RangeError(f"{name}: {dtype} cannot hold {number}")
    if register.bits == 64:  # a kernel's scalar arguments have 32 bits
        return elementwise(name, body, dtype, x, beside(number, x, dtype))
    return elementwise(name, body, dtype, x, scalars=[number])


def _with_rules(name: str, result: Tensor, *operands: tuple[Operand, Rule]) -> Tensor:
    """Each rule gives a gradient in the result's shape."""

    def narrowed(rule: Rule, shape: Shape) -> Rule:
        return lambda g: summed_to(rule(g), shape)

    return with_gradient(name, result, *((x, narrowed(rule, x.shape)) for x, rule in operands if isinstance(x, Tensor)))


def add(a: Operand, b: Operand) -> Tensor:
    """a + b."""
    return _with_rules("add", _binary("add", operator.add, a, b), (a, unchanged), (b, unchanged))


def sub(a: Operand, b: Operand) -> Tensor:
    """a - b."""
    return _with_rules("sub", _binary("sub", operator.sub, a, b), (a, unchanged), (b, neg))


def mul(a: Operand, b: Operand) -> Tensor:
    """a * b."""
    return _with_rules("mul", _binary("mul", operator.mul, a, b), (a, lambda g: g * b), (b, lambda g: g * a))


def div(a: Operand, b: Operand) -> Tensor:
    """a / b. Integers give f32."""
    result = _binary("div", operator.truediv, a, b)
    return _with_rules("div", result, (a, lambda g: g / b), (b, lambda g: -(g / b) * a / b))


def neg(x: Tensor) -> Tensor:
    """-x."""
    check_tensors("neg", x)
    return with_gradient("neg", elementwise("neg", lambda value: -value, element_type(x), x), (x, neg))


def scale(x: Tensor, factor: float, bias: float = 0.0) -> Tensor:
    """x * factor + bias, computed in f32."""
    check_tensors("scale", x)
    scalars = [real("factor", factor), real("bias", bias)]
    result = elementwise("scale", lambda x, a, b: x.cast(lang.F32) * a + b, float_type(x), x, scalars=scalars)
    return with_gradient("scale", result, (x, lambda g: g * factor))
