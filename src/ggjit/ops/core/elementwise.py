"""Helpers for elementwise ops: Python numbers as operands, type promotion, and gradients from derivatives."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ggjit import dtypes
from ggjit.dtypes import DType, Scalar
from ggjit.errors import RangeError
from ggjit.graph import Dim, Shape
from ggjit.lang import F32, Value
from ggjit.ops.core.checks import check_tensors, real, whole_number
from ggjit.ops.core.creation import as_tensor, number_tensor
from ggjit.ops.core.define import Body, element_type, elementwise, float_type, sum_to_shape, with_gradient
from ggjit.ops.core.replay import replay
from ggjit.ops.core.tensor import Tensor

BinaryRule = Callable[[Tensor, Any, Any], Tensor]  # from the result's gradient and both operands, in the result's shape


@dataclass(frozen=True)
class UnaryFunction:
    """A function of an element and of the op's scalar arguments, and its derivative with respect to the element."""

    value: Callable[..., Value]
    derivative: Callable[..., Value | float]


@dataclass(frozen=True, eq=False)
class BinaryFunction:
    """A function of two elements. `computes_in` maps the operands' common type to the one that both are cast to."""

    name: str
    value: Callable[[Value, Value], Value]
    rules: tuple[BinaryRule, BinaryRule] | None = None
    computes_in: Callable[[Scalar], Scalar] = lambda common: common
    gives: Scalar | None = None  # by default the type that it computes in
    is_linear: bool = False  # its rules need no operands, so its history does not hold them


def own_type(x: Tensor) -> Scalar:
    dtype = x._ref.node.dtype
    return dtype if isinstance(dtype, Scalar) else dtypes.F32


def promote(a: Scalar, b: Scalar) -> Scalar:
    """The wider type. Any float is wider than any integer, and any integer than bool."""
    if {a, b} == {dtypes.F16, dtypes.BF16}:
        return dtypes.F32
    return max(a, b, key=lambda each: (each.is_float, each.size, each is not dtypes.BOOL))


def with_number(dtype: Scalar, number: object) -> Scalar:
    """A Python number takes the tensor's type, unless it is of a wider kind."""
    if dtype.is_float or isinstance(number, bool):
        return dtype
    if not isinstance(number, int | np.integer | Dim):
        return dtypes.F32
    return dtypes.I32 if dtype is dtypes.BOOL else dtype


def common_type(*operands: Any) -> Scalar:
    """Of tensors and numbers."""
    common: Scalar = dtypes.BOOL
    for x in sorted(operands, key=lambda x: not isinstance(x, Tensor)):
        common = promote(common, own_type(x)) if isinstance(x, Tensor) else with_number(common, x)
    return common


def at_least_float(dtype: Scalar) -> Scalar:
    return dtype if dtype.is_float else dtypes.F32


def at_most_f32(dtype: Scalar) -> Scalar:
    return dtype if dtype in (dtypes.F16, dtypes.BF16) else dtypes.F32


def as_operand(name: str, value: Any, x: Tensor, dtype: Scalar) -> Any:
    """A number that fits `dtype`, as a kernel's scalar or, where one cannot hold it, as a tensor beside `x`."""
    if isinstance(value, Dim):
        return value
    number = value if dtype is dtypes.BOOL else as_element(name, value, dtype)
    return number_tensor(number, dtype, x._ref.node.device) if dtype.size == 8 or dtype is dtypes.BOOL else number


def is_number(value: object) -> bool:
    return isinstance(value, (float, int, Dim, numbers.Real))


def mixed(name: str, body: Body, computes_in: Scalar, dtype: DType, *operands: Any) -> Tensor:
    """`body(*operands)` at each place, for tensors and scalars in any order, all cast to `computes_in`."""
    order = tuple(sorted(range(len(operands)), key=lambda at: not isinstance(operands[at], Tensor)))
    register, count = computes_in.register, sum(isinstance(x, Tensor) for x in operands)

    def in_order(*values: Value) -> Any:
        return body(*(values[order.index(at)].cast(register) for at in range(len(order))))

    given = [operands[at] for at in order]
    return elementwise(name, in_order, dtype, *given[:count], scalars=given[count:])


def binary_op(function: BinaryFunction, a: Any, b: Any) -> Tensor:
    """Applies `function` to a tensor and a tensor, an array or a number, in either order. They broadcast."""
    if not isinstance(b, Tensor):
        b = _beside(function, b, a)
    elif not isinstance(a, Tensor):
        a = _beside(function, a, b)
    return replay(function, partial(_binary, function), (a, b), True)


def _beside(function: BinaryFunction, value: Any, x: Tensor) -> Any:
    if not isinstance(x, Tensor):
        check_tensors(function.name, x)
    if x._ref.node.dtype is dtypes.F32 and (type(value) is float or (type(value) is int and abs(value) < 1 << 64)):
        return float(value)  # the usual case
    if x._ref.node.dtype is dtypes.F64 and type(value) is float and function.computes_in(dtypes.F64) is dtypes.F64:
        return number_tensor(value, dtypes.F64, x._ref.node.device)
    if not is_number(value):
        return as_tensor(value, x)
    return as_operand(f"{function.name}'s operand", value, x, function.computes_in(with_number(own_type(x), value)))


def _binary(function: BinaryFunction, a: Any, b: Any) -> Tensor:
    dtype = function.computes_in(common_type(a, b))
    result = mixed(function.name, function.value, dtype, function.gives or dtype, a, b)
    if not function.rules:
        return result

    kept = (None, None) if function.is_linear else (a, b)

    def summed(rule: BinaryRule, shape: Shape, g: Tensor) -> Tensor:
        return sum_to_shape(rule(g, *kept), shape)

    operands = [(x, rule) for x, rule in zip((a, b), function.rules, strict=True) if isinstance(x, Tensor)]
    return with_gradient(function.name, result, *((x, partial(summed, rule, x.shape)) for x, rule in operands))


def by_derivative(name: str, derivative: Callable[[Value, Value], Value], wide: bool = True) -> BinaryRule:
    """The rule for a partial derivative, which is computed in f32 unless it is `wide` and the gradient is f64."""

    def rule(g: Tensor, a: Any, b: Any) -> Tensor:
        dtype = dtypes.F64 if wide and g.dtype is dtypes.F64 else dtypes.F32
        return mixed(f"{name}_back", lambda g, a, b: g * derivative(a, b), dtype, dtype, g, a, b)

    return rule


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
    """Applies `function` to each element, in `dtype`. By default it computes in f32 and returns `float_type(x)`.

    No two functions may share a `name`.
    """
    return replay((name, dtype and dtype.name), partial(_unary, name, function, dtype), (x, *numbers), varying=True)


def _unary(name: str, function: UnaryFunction, dtype: Scalar | None, x: Tensor, *numbers: float) -> Tensor:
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
