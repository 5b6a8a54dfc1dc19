"""Elementwise arithmetic, with NumPy's broadcasting.

The result has the wider of the operands' types, any float counting as wider than any integer. A Python number takes the
tensor's type, f16 with bf16 gives f32, and so does dividing integers.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ggjit import dtypes, lang, ops
from ggjit.dtypes import DType, Scalar
from ggjit.errors import ShapeError
from ggjit.graph import Dim, Shape
from ggjit.lang import Value
from ggjit.ops.copies import unchanged
from ggjit.ops.core.autograd_history import Rule
from ggjit.ops.core.checks import check_indices, check_tensors, real
from ggjit.ops.core.creation import as_tensor
from ggjit.ops.core.define import element_type, elementwise, float_type, sum_to_shape, with_gradient
from ggjit.ops.core.elementwise import as_element, with_scalars
from ggjit.ops.core.tensor import Operand, Tensor


def _promote(a: Scalar, b: Scalar) -> Scalar:
    if {a, b} == {dtypes.F16, dtypes.BF16}:
        return dtypes.F32
    return max(a, b, key=lambda each: (each.is_float, each.size))


def _binary(
    name: str, combine: Callable[[Value, Value], Value], a: Operand, b: Operand, least: Scalar = dtypes.I8
) -> Tensor:
    flipped = not isinstance(a, Tensor)
    x, other = (b, a) if flipped else (a, b)
    check_tensors(name, x)
    assert isinstance(x, Tensor)
    dtype = _promote(element_type(x), least)
    if not isinstance(other, numbers.Real | Dim):
        other = as_tensor(other, x)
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
    return with_scalars(name, body, dtype, [x], [as_element(f"{name}'s operand", other, dtype)])


def compare(name: str, x: Tensor, other: Any) -> Tensor:
    """A tensor of bools. `name` is that of one of Python's comparisons in `operator`."""
    if not isinstance(other, Tensor | numbers.Real | np.ndarray | np.generic | list | tuple):
        return NotImplemented  # type: ignore[no-any-return]
    own = element_type(x)
    # As in NumPy, a Python number is first rounded to a float tensor's type.
    weak = own.is_float and isinstance(other, int | float) and not isinstance(other, np.generic)
    other = as_tensor(other, x, own if weak else None)
    dtype = _promote(own, element_type(other))
    if dtype.is_float and dtypes.I64 in (own, other.dtype):
        dtype = dtypes.F64

    def body(a: Value, b: Value) -> Value:
        a, b = a.cast(dtype.register), b.cast(dtype.register)
        holds = a.eq(b) if name in ("eq", "ne") else getattr(operator, name)(a, b)
        return lang.select(holds, lang.const(int(name != "ne"), lang.I32), lang.const(int(name == "ne"), lang.I32))

    return elementwise(name, body, dtypes.BOOL, x, other)


def _with_rules(name: str, result: Tensor, *operands: tuple[Operand, Rule]) -> Tensor:
    """`with_gradient` for rules that give a gradient in the result's shape, which is summed to the operand's."""

    def narrowed(rule: Rule, shape: Shape) -> Rule:
        return lambda g: sum_to_shape(rule(g), shape)

    return with_gradient(name, result, *((x, narrowed(rule, x.shape)) for x, rule in operands if isinstance(x, Tensor)))


def add(a: Operand, b: Operand, dtype: str | DType | None = None) -> Tensor:
    """a + b. With `dtype` the sum is rounded or quantized to that type, once, as by ggml's `add_cast`."""
    if dtype is None:
        result = _binary("add", operator.add, a, b)
    else:
        wanted = dtypes.dtype(dtype)
        wide = wanted if isinstance(wanted, Scalar) and (wanted.size == 8 or not wanted.is_float) else dtypes.F32
        result = _binary("add", operator.add, a, b, wide).astype(wanted)
    return _with_rules("add", result, (a, unchanged), (b, unchanged))


def add_id(a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    """(..., K), (E, K), (...) -> (..., K): a + b[ids], such as each chosen expert's bias.

    An id outside `b` is an error when the result is read.
    """
    check_tensors("add_id", a, b)
    check_indices("add_id", ids)
    if b.ndim != 2 or a.shape != (*ids.shape, b.shape[1]):
        raise ShapeError(f"add_id takes shapes (..., K), (E, K) and (...), not {a.shape}, {b.shape} and {ids.shape}")
    return a + ops.get_rows(b, ids).astype(element_type(b))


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
