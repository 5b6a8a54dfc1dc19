"""`ggjit.numpy`: the array API namespace. It has all of `gg`'s ops, but a name that ggml also has means NumPy's.

Those are the functions from `arange` to `tri` below. `gg` takes the rest of this file's names from here.
"""

# ruff: noqa: F403, F405
# mypy: disable-error-code="no-redef, assignment"
from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggjit import dtypes, ops
from ggjit import random as random
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.ops import *
from ggjit.ops.core.checks import Axes, check_tensors, listed, whole_number
from ggjit.ops.core.elementwise import common_type, is_number, promote, with_number
from ggjit.ops.products import matmul as matmul
from ggjit.ops.shapes import repeat_elements
from ggjit.ops.statistics import first_argmax

__array_api_version__ = "2024.12"

e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None
float16, bfloat16, float32, float64 = dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64
int8, int16, int32, int64, bool = dtypes.I8, dtypes.I16, dtypes.I32, dtypes.I64, dtypes.BOOL

argmax, cumsum = first_argmax, cumulative_sum


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, device: Any = None) -> Tensor:
    """From `start`, or from 0, up to `stop`. Integers give i32, and anything else f32."""
    start, stop = (0, start) if stop is None else (start, stop)
    natural = common_type(start, stop, step, 0)
    if builtins.all(isinstance(n, int | float | np.number) for n in (start, stop, step)) and natural.is_float and step:
        ops.arange(start, stop, step)  # for its checks. NumPy counts in f64, where ggml counts in f32.
        return tensor(np.arange(start, stop, step), dtype or natural, device)
    return ops.arange(start, stop, step, natural, device).astype(dtype or natural)


def diag(x: Tensor, k: int = 0) -> Tensor:
    """Diagonal number `k` of a matrix, or the matrix that has a vector there and zeros elsewhere."""
    check_tensors("diag", x, axes=1)
    if x.ndim > 2:
        raise ShapeError(f"diag takes a vector or a matrix, not {x.shape}")
    up, down = builtins.max(k := whole_number("k", k), 0), builtins.max(-k, 0)
    return diagonal(x, k) if x.ndim == 2 else ops.pad(ops.diag(x), [(down, up), (up, down)])


def mean(x: Tensor, axis: Axes = None, dtype: Any = None, keepdims: builtins.bool = False) -> Tensor:
    """The mean over these axes, or over all."""
    return ops.mean(x, axis, dtype, keepdims)


def pad(x: Tensor, pad_width: Any) -> Tensor:
    """Adds zeros on both sides of every axis: one number, one pair (before, after), or a pair for each axis."""
    check_tensors("pad", x, axes=1)
    try:
        pairs = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(f"pad takes a number, a pair or {x.ndim} pairs, not {pad_width!r}") from None
    return ops.pad(x, [tuple(pair) for pair in pairs])


def repeat(x: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element so many times in a row, along an axis or in the flattened tensor."""
    check_tensors("repeat", x)
    return repeat_elements(x, repeats, axis)


def roll(x: Tensor, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Moves elements on along these axes, or in the flattened tensor, and wraps them around."""
    if axis is None:
        total = builtins.sum(whole_number("a shift", each) for each in listed("shift", shift))
        return ops.roll(flatten(x), total, 0).reshape(x.shape)
    return ops.roll(x, shift, axis)


def round(x: Tensor, decimals: int = 0) -> Tensor:
    """Rounds to so many decimal places. Halves go to the even digit."""
    check_tensors("round", x)
    if (decimals := whole_number("decimals", decimals)) == 0 or (decimals > 0 and not common_type(x).is_float):
        return rint(x)
    unit: int = 10 ** builtins.min(builtins.abs(decimals), 400)
    wide = x.astype(float64 if x.dtype is float64 or not common_type(x).is_float else float32)
    return (rint(wide * unit) / unit if decimals > 0 else rint(wide / unit) * unit).astype(common_type(x))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Puts the axes in this order, or reverses them."""
    check_tensors("transpose", x)
    return x.T if axes is None else permute(x, axes)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None, device: Any = None) -> Tensor:
    """An N by M matrix with ones up to diagonal number `k`, and zeros above."""
    return tril(ones((N, N if M is None else M), dtype=dtype, device=device), k)


def _scalar_type(given: Any) -> dtypes.Scalar:
    found = given.dtype if isinstance(given, Tensor) else dtypes.dtype(given)
    return found if isinstance(found, dtypes.Scalar) else float32


def result_type(*operands: Any) -> dtypes.Scalar:
    """The type of a sum of these tensors, types and Python numbers."""
    result = bool
    for each in sorted(operands, key=is_number):
        result = with_number(result, each) if is_number(each) else promote(result, _scalar_type(each))
    return result


def can_cast(source: Any, target: Any) -> builtins.bool:
    """Whether `target` holds every value of `source`, by NumPy's rule."""
    return np.can_cast(_scalar_type(source).numpy, _scalar_type(target).numpy)


def finfo(dtype: Any) -> Any:
    """The limits of a float type, or of a tensor's: `eps`, `max`, `min`, `smallest_normal` and `bits`."""
    import ml_dtypes  # slow to import

    if not (found := _scalar_type(dtype)).is_float:
        raise DTypeError(f"finfo takes a float type, not {found}; use iinfo")
    return ml_dtypes.finfo(found.numpy)  # type: ignore[no-untyped-call]


def iinfo(dtype: Any) -> Any:
    """The limits of an integer type, or of a tensor's: `max`, `min` and `bits`."""
    if (found := _scalar_type(dtype)).is_float or found is bool:
        raise DTypeError(f"iinfo takes an integer type, not {found}")
    return np.iinfo(found.numpy)


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether a type is `kind`: a type, a name such as "real floating" or "integral", or one of a tuple of those."""
    if isinstance(kind, tuple):
        return builtins.any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtypes.dtype(dtype) is dtypes.dtype(kind)
    try:
        return np.isdtype(np.float32 if (found := _scalar_type(dtype)).is_float else found.numpy, kind)
    except ValueError as error:
        raise ArgumentError(f"isdtype: {error}") from None
