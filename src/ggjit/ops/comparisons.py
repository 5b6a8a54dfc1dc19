"""Comparisons, which broadcast and give bools. Nothing is equal to, less than or greater than a NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ggjit import dtypes, lang
from ggjit.kernels.core.expressions import FUNCTIONS
from ggjit.lang import Value
from ggjit.ops.core.checks import check_tensors
from ggjit.ops.core.creation import as_tensor
from ggjit.ops.core.elementwise import BinaryFunction, binary_op, common_type, is_number, own_type
from ggjit.ops.core.tensor import Operand, Tensor


def as_flag(condition: Value) -> Value:
    return lang.select(condition, lang.const(1, lang.I32), 0)


def _comparison(name: str, holds: Callable[[Value, Value], Value]) -> BinaryFunction:
    return BinaryFunction(name, lambda a, b: as_flag(holds(a, b)), gives=dtypes.BOOL)


EQUAL, LESS, LESS_EQUAL = (_comparison(name, FUNCTIONS[name]) for name in ("eq", "lt", "le"))
NOT_EQUAL = _comparison("ne", lambda a, b: ~FUNCTIONS["eq"](a, b))


def _comparable(value: Any, x: Tensor) -> Any:
    own = own_type(x)
    if type(value) is int and not own.is_float and not -128 <= value < 128:  # it need not fit the tensor's type
        return value if own.size >= 4 and abs(value) < 1 << 31 else as_tensor(value, x)
    if isinstance(value, np.generic) or not is_number(value):
        return as_tensor(value, x)
    # As in NumPy, a Python number is first rounded to a float tensor's type.
    return as_tensor(value, x, own) if own.is_float and own.size < 4 else value


def _compare(function: BinaryFunction, a: Any, b: Any) -> Tensor:
    if not isinstance(b, Tensor):
        check_tensors(function.name, a)
        b = _comparable(b, a)
    elif not isinstance(a, Tensor):
        a = _comparable(a, b)
    if any(isinstance(x, Tensor) and x.dtype is dtypes.I64 for x in (a, b)) and common_type(a, b).is_float:
        a, b = (x.astype(dtypes.F64) if isinstance(x, Tensor) else x for x in (a, b))
    return binary_op(function, a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    """a == b."""
    return _compare(EQUAL, a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    """a != b."""
    return _compare(NOT_EQUAL, a, b)


def less(a: Operand, b: Operand) -> Tensor:
    """a < b."""
    return _compare(LESS, a, b)


def less_equal(a: Operand, b: Operand) -> Tensor:
    """a <= b."""
    return _compare(LESS_EQUAL, a, b)


def greater(a: Operand, b: Operand) -> Tensor:
    """a > b."""
    return _compare(LESS, b, a)


def greater_equal(a: Operand, b: Operand) -> Tensor:
    """a >= b."""
    return _compare(LESS_EQUAL, b, a)
