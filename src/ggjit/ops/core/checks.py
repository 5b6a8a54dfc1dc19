"""Checking and converting the arguments of ops. `name` is what the error message calls the op or the argument."""

from __future__ import annotations

import numbers
import operator
import warnings
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from ggjit import dtypes
from ggjit.dtypes import Scalar
from ggjit.errors import ArgumentError, DTypeError, RangeError, ShapeError
from ggjit.graph import Dim, Shape, Size
from ggjit.graph.dims import bound, product
from ggjit.ops.core.scalar_arguments import to_float
from ggjit.ops.core.tensor import Tensor

Axes = int | Sequence[int] | None

MAX_AXES = 6
MAX_LISTED = 64  # numbers in an argument that has one for each axis
MAX_ELEMENTS = 1 << 59  # so that the bytes of any type can be counted in an i64


def check_tensors(name: str, *xs: object, axes: int = 0) -> None:
    for x in xs:
        if not isinstance(x, Tensor):
            raise DTypeError(f"{name} takes tensors, not {type(x).__name__}; make one with gg.tensor")
        if x.ndim < axes:
            raise ShapeError(f"{name} needs tensors of at least {axes} axes, not one of shape {x.shape}")


def check_indices(name: str, *xs: Tensor) -> None:
    check_tensors(name, *xs)
    for x in xs:
        if not isinstance(x.dtype, Scalar) or x.dtype.is_float or x.dtype is dtypes.BOOL:
            raise DTypeError(f"{name} takes integer indices, not {x.dtype}")


def check_fixed(name: str, *sizes: Size) -> None:
    for size in sizes:
        if isinstance(size, Dim):
            raise ShapeError(f"{name} needs a fixed size where this tensor has the varying size {size}")


def real(name: str, number: object) -> float:
    if type(number) is float:
        return number
    number = number[()] if isinstance(number, np.ndarray) else number
    if not isinstance(number, (int, numbers.Real)):
        raise DTypeError(f"{name} must be a number, not {type(number).__name__}")
    try:
        result: float = to_float(number)
    except OverflowError:
        raise RangeError(f"{name} is too large for a float") from None
    return result


def whole_number(name: str, number: Any) -> int:
    try:
        whole = operator.index(number)
    except TypeError:
        raise DTypeError(f"{name} must be an integer, not {number!r:.60}") from None
    if whole.bit_length() > 2048:  # Python refuses to print a few times as many digits
        raise RangeError(f"{name} is far too large: it has {whole.bit_length()} bits")
    return whole


def check_flag(name: str, flag: object) -> None:
    if not isinstance(flag, int | np.bool_):
        raise ArgumentError(f"{name} is True or False, not {flag!r:.60}")


def is_list(given: Any) -> bool:
    return given.ndim > 0 if isinstance(given, Tensor) else np.iterable(given) and not isinstance(given, str)


def listed(name: str, given: Any, times: int = 1) -> list[Any]:
    """The items of a short list, tuple, range or array; or anything else, so many times."""
    items = list(islice(given, MAX_LISTED + 1)) if is_list(given) else [given] * times
    if len(items) > MAX_LISTED:
        raise ArgumentError(f"{name} has over {MAX_LISTED} entries; give at most one for each axis")
    return items


def as_shape(sizes: Any, lowest: int = 0) -> Shape:
    shape = tuple(size if isinstance(size, Dim) else whole_number("a size", size) for size in listed("a shape", sizes))
    if len(shape) > MAX_AXES or any(size < lowest if isinstance(size, int) else size.factor < 0 for size in shape):
        raise ShapeError(f"{shape} is not a shape: it may have up to {MAX_AXES} sizes, none of them negative")
    if bound(product(tuple(size for size in shape if size not in (0, -1)))) > MAX_ELEMENTS:
        raise ShapeError(f"shape {shape} has too many elements")
    return shape


def as_axis(axis: Any, x: Tensor) -> int:
    axis = whole_number("an axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise RangeError(f"a tensor of shape {x.shape} has no axis {axis}")
    return int(axis % x.ndim)


def as_axes(axis: Any, x: Tensor) -> list[int]:
    """An axis or several; None is all."""
    axes = list(range(x.ndim)) if axis is None else [as_axis(each, x) for each in listed("axis", axis)]
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{tuple(axes)} names an axis twice")
    return axes


def warn_of_rows(name: str, x: Tensor, for_rows: str = "axis=-1", for_all: str = "axis=None", depth: int = 4) -> None:
    """For a call with no axis that works on each row in ggml, and on the whole tensor in NumPy."""
    if x.ndim > 1:
        message = f"gg.{name} with no axis works on each row, as in ggml. Say so with {for_rows}; NumPy's is {for_all}."
        warnings.warn(message, stacklevel=depth)
