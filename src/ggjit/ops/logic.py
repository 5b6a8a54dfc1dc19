"""`where`, and the logical and bitwise functions."""

from __future__ import annotations

import operator
from typing import Any

from ggjit import dtypes, lang
from ggjit.dtypes import Scalar
from ggjit.errors import ArgumentError, DTypeError
from ggjit.kernels.core.expressions import FUNCTIONS
from ggjit.ops.core.checks import check_tensors, real
from ggjit.ops.core.creation import as_tensor, as_tensors, first_tensor
from ggjit.ops.core.define import sum_to_shape, with_gradient
from ggjit.ops.core.elementwise import BinaryFunction, as_operand, binary_op, common_type, is_number, mixed
from ggjit.ops.core.replay import replay
from ggjit.ops.core.tensor import Operand, Tensor
from ggjit.ops.elementary import isfinite, isnan


def truth(value: Any, like: Tensor) -> Tensor:
    x = as_tensor(value, like)
    return x if x._ref.node.dtype is dtypes.BOOL else x != 0


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where the condition holds and `b` elsewhere. All three broadcast, and `a` and `b` may be numbers."""
    like = condition if isinstance(condition, Tensor) else first_tensor("where", condition, a, b)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        given = [x if is_number(x) else as_tensor(x, like) for x in (a, b)]
        dtype = common_type(*given)
        a, b = (x if isinstance(x, Tensor) else as_operand("where's operand", x, like, dtype) for x in given)
    return replay("where", _where, (truth(condition, like), a, b), varying=True)


def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    dtype = common_type(a, b)
    result = mixed("where", lambda c, a, b: lang.select(c.eq(0), b, a), dtype, dtype, condition, a, b)
    rules = [
        (a, lambda g: sum_to_shape(where(condition, g, 0.0), a.shape)),
        (b, lambda g: sum_to_shape(where(condition, 0.0, g), b.shape)),
    ]
    return with_gradient("where", result, *((x, rule) for x, rule in rules if isinstance(x, Tensor)))


def _integers(dtype: Scalar) -> Scalar:
    if dtype.is_float:
        raise DTypeError(f"bitwise ops take integers and bools, not {dtype}; put each comparison in parentheses")
    return dtype


AND, OR, XOR = (
    BinaryFunction(f.__name__.rstrip("_"), f, None, _integers) for f in (operator.and_, operator.or_, operator.xor)
)
LEFT, RIGHT = (BinaryFunction(name, FUNCTIONS[name], None, _integers) for name in ("lshift", "rshift"))


def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """a & b."""
    return binary_op(AND, a, b)


def bitwise_or(a: Operand, b: Operand) -> Tensor:
    """a | b."""
    return binary_op(OR, a, b)


def bitwise_xor(a: Operand, b: Operand) -> Tensor:
    """a ^ b."""
    return binary_op(XOR, a, b)


def bitwise_left_shift(a: Operand, b: Operand) -> Tensor:
    """a << b."""
    return binary_op(LEFT, a, b)


def bitwise_right_shift(a: Operand, b: Operand) -> Tensor:
    """a >> b, which keeps the sign."""
    return binary_op(RIGHT, a, b)


def bitwise_invert(x: Tensor) -> Tensor:
    """~x."""
    check_tensors("bitwise_invert", x)
    return x == 0 if x.dtype is dtypes.BOOL else binary_op(XOR, x, -1)


def _logical(function: BinaryFunction, a: Any, b: Any) -> Tensor:
    like = first_tensor(f"logical_{function.name}", a, b)
    return binary_op(function, truth(a, like), truth(b, like))


def logical_and(a: Operand, b: Operand) -> Tensor:
    """True where neither is 0."""
    return _logical(AND, a, b)


def logical_or(a: Operand, b: Operand) -> Tensor:
    """True where either is not 0."""
    return _logical(OR, a, b)


def logical_xor(a: Operand, b: Operand) -> Tensor:
    """True where exactly one is not 0."""
    return _logical(XOR, a, b)


def logical_not(x: Tensor) -> Tensor:
    """True where x is 0."""
    check_tensors("logical_not", x)
    return x == 0


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """True where |a - b| <= atol + rtol * |b|, or the two are the same infinity."""
    if min(rtol := real("rtol", rtol), atol := real("atol", atol)) < 0:
        raise ArgumentError(f"isclose: rtol and atol cannot be negative, as {rtol} or {atol} is")
    x, y = (each * 1.0 for each in as_tensors("isclose", a, b))
    close = (abs(x - y) <= abs(y) * rtol + atol) & isfinite(y) | (x == y)
    return close | isnan(x) & isnan(y) if equal_nan is True else close


def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere, as a tensor of no axes."""
    return isclose(a, b, rtol, atol, equal_nan).all()
