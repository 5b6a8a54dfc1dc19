"""Helpers for elementwise ops: Python numbers as operands, and a gradient from a function's derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ggjit import dtypes
from ggjit.dtypes import DType, Scalar
from ggjit.errors import RangeError
from ggjit.lang import F32, Value
from ggjit.ops.core.checks import check_tensors, real, whole_number
from ggjit.ops.core.creation import as_tensor
from ggjit.ops.core.define import Body, element_type, elementwise, float_type, with_gradient
from ggjit.ops.core.tensor import Tensor


@dataclass(frozen=True)
class UnaryFunction:
    """A function of an element and of the op's scalar arguments, and its derivative with respect to the element."""

    value: Callable[..., Value]
    derivative: Callable[..., Value]


def as_element(name: str, number: object, dtype: Scalar) -> float:
    """`number` as a float, or for an integer type as an integer that is checked to fit it."""
    if dtype.is_float:
        return real(name, number)
    whole, limits = whole_number(name, number), np.iinfo(dtype.numpy)
    if not limits.min <= whole <= limits.max:
        raise RangeError(f"{name}: {dtype} cannot hold {whole}")
    return whole


def with_scalars(name: str, body: Body, dtype: DType, xs: Sequence[Tensor], numbers: Sequence[float]) -> Tensor:
    """`body(*elements, *numbers)`. A kernel's scalar arguments have 32 bits, so wider numbers go as tensors."""
    if dtype.size == 8:
        return elementwise(name, body, dtype, *xs, *(as_tensor(number, xs[0], dtype) for number in numbers))
    return elementwise(name, body, dtype, *xs, scalars=numbers)


def unary_op(name: str, function: UnaryFunction, x: Tensor, *numbers: float, dtype: Scalar | None = None) -> Tensor:
    """Applies `function` to each element, in `dtype`. By default it computes in f32 and returns `float_type(x)`."""
    check_tensors(name, x)
    register, value, derivative = dtype.register if dtype else F32, function.value, function.derivative

    def forwards(*values: Value) -> Value:
        return value(*(each.cast(register) for each in values))

    def backwards(g: Value, *values: Value) -> Value:
        return g.cast(register) * derivative(*(each.cast(register) for each in values))

    def rule(g: Tensor) -> Tensor:
        return with_scalars(
            f"{name}_back", backwards, dtypes.F64 if register.bits == 64 else dtypes.F32, [g, x], numbers
        )

    return with_gradient(name, with_scalars(name, forwards, dtype or float_type(x), [x], numbers), (x, rule))


def exact_unary_op(name: str, function: UnaryFunction, x: Tensor) -> Tensor:
    """`unary_op` in the tensor's own type."""
    check_tensors(name, x)
    return unary_op(name, function, x, dtype=element_type(x))
