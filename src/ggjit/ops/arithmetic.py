"""Elementwise arithmetic, with NumPy's broadcasting.

The result has the wider of the operands' types, any float counting as wider than any integer. A Python number takes the
tensor's type, f16 with bf16 gives f32, and so does dividing integers.
"""

from __future__ import annotations

import operator
from typing import Any

from ggjit import dtypes, lang, ops
from ggjit.dtypes import DType, Scalar
from ggjit.errors import ShapeError
from ggjit.ops.core.checks import check_indices, check_tensors, real
from ggjit.ops.core.define import element_type, elementwise, float_type, with_gradient
from ggjit.ops.core.elementwise import BinaryFunction, at_least_float, binary_op, own_type, promote
from ggjit.ops.core.replay import replay, replayed
from ggjit.ops.core.tensor import Operand, Tensor


def as_number(dtype: Scalar) -> Scalar:
    return dtypes.I8 if dtype is dtypes.BOOL else dtype


ADD = BinaryFunction("add", operator.add, (lambda g, a, b: g, lambda g, a, b: g), is_linear=True)
SUB = BinaryFunction("sub", operator.sub, (lambda g, a, b: g, lambda g, a, b: -g), as_number, is_linear=True)
MUL = BinaryFunction("mul", operator.mul, (lambda g, a, b: g * b, lambda g, a, b: g * a))
DIV = BinaryFunction("div", operator.truediv, (lambda g, a, b: g / b, lambda g, a, b: -(g / b) * a / b), at_least_float)


def add(a: Operand, b: Operand, dtype: str | DType | None = None) -> Tensor:
    """a + b. With `dtype` the sum is rounded or quantized to that type, once, as by ggml's `add_cast`."""
    if dtype is None:
        return binary_op(ADD, a, b)
    wanted = dtypes.dtype(dtype)
    wide = wanted if isinstance(wanted, Scalar) and (wanted.size == 8 or not wanted.is_float) else dtypes.F32
    x, other = (a, b) if isinstance(a, Tensor) else (b, a)
    check_tensors("add", x)
    assert isinstance(x, Tensor)
    total = binary_op(ADD, x.astype(promote(own_type(x), wide)), other)
    return with_gradient("add", total.astype(wanted), (total, lambda g: g))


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
    return binary_op(SUB, a, b)


def mul(a: Operand, b: Operand) -> Tensor:
    """a * b."""
    return binary_op(MUL, a, b)


def div(a: Operand, b: Operand) -> Tensor:
    """a / b. Integers give f32."""
    return binary_op(DIV, a, b)


@replayed
def neg(x: Tensor) -> Tensor:
    """-x."""
    check_tensors("neg", x)
    return with_gradient("neg", elementwise("neg", lambda value: -value, element_type(x), x), (x, neg))


def scale(x: Tensor, factor: float, bias: float = 0.0) -> Tensor:
    """x * factor + bias, computed in f32."""
    return replay("scale", _scale, (x, real("factor", factor), real("bias", bias)), varying=True)


def _scale(x: Tensor, *scalars: Any) -> Tensor:
    check_tensors("scale", x)
    result = elementwise("scale", lambda x, a, b: x.cast(lang.F32) * a + b, float_type(x), x, scalars=scalars)
    return with_gradient("scale", result, (x, lambda g: g * scalars[0]))
