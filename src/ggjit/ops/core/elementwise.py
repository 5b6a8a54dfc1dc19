"""What functions of one element share: numbers as operands, and a gradient that follows from a slope."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ggjit import dtypes
from ggjit.dtypes import DType, Scalar
from ggjit.errors import RangeError
from ggjit.lang import F32, Value
from ggjit.ops.core.checks import check_tensors, real, whole_number
from ggjit.ops.core.creation import beside
from ggjit.ops.core.define import Body, element_type, elementwise, float_type, with_gradient
from ggjit.ops.core.tensor import Tensor


@dataclass(frozen=True)
class Curve:
    """A function of an element and of an op's numbers, and its derivative by the element."""

    value: Callable[..., Value]
    slope: Callable[..., Value]


def element(name: str, number: object, dtype: Scalar) -> float:
    """A Python number that `dtype` can hold, if it is a type of integers."""
    if dtype.is_float:
        return real(name, number)
    whole, limits = whole_number(name, number), np.iinfo(dtype.numpy)
    if not limits.min <= whole <= limits.max:
        raise RangeError(f"{name}: {dtype} cannot hold {whole}")
    return whole


def with_numbers(name: str, body: Body, dtype: DType, xs: Sequence[Tensor], numbers: Sequence[float]) -> Tensor:
    """`body(*elements, *numbers)`. A kernel's scalar arguments have 32 bits, so wider numbers go as tensors."""
    if dtype.size == 8:
        return elementwise(name, body, dtype, *xs, *(beside(number, xs[0], dtype) for number in numbers))
    return elementwise(name, body, dtype, *xs, scalars=numbers)


def mapped(name: str, curve: Curve, x: Tensor, *numbers: float, dtype: Scalar | None = None) -> Tensor:
    """The curve at each element, computed and returned in `dtype`; with none, in f32, and returned as `float_type`."""
    check_tensors(name, x)
    register, value, slope = dtype.register if dtype else F32, curve.value, curve.slope

    def forwards(*values: Value) -> Value:
        return value(*(each.cast(register) for each in values))

    def backwards(g: Value, *values: Value) -> Value:
        return g.cast(register) * slope(*(each.cast(register) for each in values))

    def rule(g: Tensor) -> Tensor:
        return with_numbers(
            f"{name}_back", backwards, dtypes.F64 if register.bits == 64 else dtypes.F32, [g, x], numbers
        )

    return with_gradient(name, with_numbers(name, forwards, dtype or float_type(x), [x], numbers), (x, rule))


def mapped_exactly(name: str, curve: Curve, x: Tensor) -> Tensor:
    """`mapped` in the tensor's own type."""
    check_tensors(name, x)
    return mapped(name, curve, x, dtype=element_type(x))
