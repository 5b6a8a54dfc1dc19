"""`sum`, `sum_rows`, `mean`, `cumsum` and `count_equal`. Types under 32 bits are summed in, and become, f32 or i32."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from ggjit import dtypes, lang
from ggjit.dtypes import Scalar
from ggjit.errors import ShapeError
from ggjit.graph import Read, Schedule, Shape
from ggjit.graph.dims import bound, product
from ggjit.kernels.core import sums
from ggjit.kernels.core.operands import Column, Operand, Row
from ggjit.lang import Value
from ggjit.ops.core.checks import Axes, as_axes, as_axis, check_flag, check_tensors, warn_of_rows
from ggjit.ops.core.define import (
    apply,
    broadcast_to,
    element_type,
    elementwise,
    index_map,
    row_map,
    sum_to_shape,
    with_gradient,
)
from ggjit.ops.core.replay import replayed
from ggjit.ops.core.tensor import Tensor, torch_keywords

SUM_TYPES = {each.register: each for each in (dtypes.F32, dtypes.F64, dtypes.I32, dtypes.I64)}

SUM_PIECES = Schedule("sum_pieces", sums.sum_pieces)
SUM_COLUMNS = Schedule("sum_columns", sums.sum_columns)
SCAN = Schedule("cumsum", sums.scan)

LONG_ROW, PIECE = 32768, 8192  # a longer row is worth a second kernel, and is cut into pieces of about this length
COLUMN_PIECE = 64  # rows whose sum is one task's, in a sum down columns
SHORT_ROW = 64  # a shorter one leaves most lanes or threads idle


def sum_type(x: Tensor) -> Scalar:
    return SUM_TYPES[element_type(x).register]


def _is_long(x: Tensor) -> bool:
    return bound(x.shape[-1]) > LONG_ROW


def _summed_pieces(x: Tensor) -> Tensor:
    return apply(SUM_PIECES, (*x.shape[:-1], -(-bound(x.shape[-1]) // PIECE)), sum_type(x), [(x, Read.ROW)])


def _summed_columns(x: Tensor) -> Tensor:
    """(..., K, C) -> (..., 1, C)."""
    pieces = max(bound(x.shape[-2]) // COLUMN_PIECE, 1)
    x = apply(SUM_COLUMNS, (*x.shape[:-2], pieces, x.shape[-1]), sum_type(x), [(x, Read.STORED)])
    return x if pieces == 1 else _summed_columns(x)


def _summed_rows(x: Tensor) -> Tensor:
    strides = x._ref.view.strides
    adjacent = [axis for axis in range(x.ndim - 1) if strides[axis] == 1 and x.shape[axis] != 1]
    if adjacent and strides[-1] not in (0, 1, -1):
        order = [*(axis for axis in range(x.ndim) if axis != adjacent[-1]), adjacent[-1]]
        return _summed_columns(x.permute(order)).permute(np.argsort(order))

    def body(row: Row) -> Column:
        total = row.sum(row.__getitem__, row.type.register)
        return lambda _: total

    x = _summed_pieces(x) if _is_long(x) else x
    return row_map("sum_rows", body, (*x.shape[:-1], 1), sum_type(x), x, reduces=True)


@replayed
def sum_rows(x: Tensor) -> Tensor:
    """(..., K) -> (..., 1). Types narrower than 32 bits are summed in, and become, f32 or i32."""
    check_tensors("sum_rows", x, axes=1)
    shape = x.shape
    return with_gradient("sum_rows", _summed_rows(x), (x, lambda g: broadcast_to(g, shape)))


def reduced_shape(x: Tensor, axes: Sequence[int], keepdims: bool) -> Shape:
    check_flag("keepdims", keepdims)
    return tuple(1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes)


@torch_keywords
@replayed
def sum(x: Tensor, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over an axis or a tuple of them, or of all elements. With `dtype`, `x` is converted first."""
    check_tensors("sum", x)
    if dtype is not None:
        return sum(x.astype(dtype), axis, None, keepdims).astype(dtype)
    shape = reduced_shape(x, axes := as_axes(axis, x), keepdims)
    if len(axes) < x.ndim:
        return sum_to_shape(x, reduced_shape(x, axes, True)).astype(sum_type(x)).reshape(shape)
    as_one_row = bound(x.size) > LONG_ROW and bound(x.shape[-1]) < SHORT_ROW and x._ref.view.is_contiguous
    if x.ndim > 1 and not as_one_row:  # summing the rows first lets the op that makes `x` fuse in
        x = sum_rows(x)
    return sum_rows(x.reshape(x.size)).reshape(shape)


@torch_keywords
def mean(x: Tensor, axis: Axes | EllipsisType = ..., dtype: Any = None, keepdims: bool = False) -> Tensor:
    """(..., K) -> (..., 1): the mean of each row, in f32 (in f64 for f64). With `axis`, even None, it is NumPy's."""
    if axis is ...:
        check_tensors("mean", x, axes=1)
        warn_of_rows("mean", x, "axis=-1, keepdims=True")
        axis, keepdims = -1, True
    return _mean(x, axis, dtype, keepdims)


@replayed
def _mean(x: Tensor, axis: Axes, dtype: Any, keepdims: bool) -> Tensor:
    check_tensors("mean", x)
    if dtype is not None:
        return _mean(x.astype(dtype), axis, None, keepdims).astype(dtype)
    x, axes = x if element_type(x).is_float else x.astype(dtypes.F32), as_axes(axis, x)
    total = sum_rows(x) if keepdims is True and axes == [x.ndim - 1] else sum(x, axes, None, keepdims)
    return total / product(tuple(x.shape[at] for at in axes))  # type: ignore[operator]


def _mirrored(x: Tensor) -> Tensor:
    """`x[..., ::-1]`, as a copy, since a view cannot reverse an axis of varying size."""

    def body(at: Sequence[Value], x: Operand) -> Value:
        return x[(*at[:-1], -at[-1] + (x.shape[-1] - 1))]

    return index_map("mirror", body, x.shape, sum_type(x), x)


@torch_keywords
def cumsum(x: Tensor, axis: int | EllipsisType | None = ..., dtype: Any = None) -> Tensor:
    """(..., K) -> (..., K): y[..., j] = x[..., 0] + ... + x[..., j], in the type that `sum_rows` gives. With `axis`,
    even None, it is NumPy's."""
    check_tensors("cumsum", x, axes=int(axis is ...))
    if axis is ...:
        warn_of_rows("cumsum", x)
    x = x if dtype is None else x.astype(dtype)
    x = x.reshape(x.size) if axis is None else x
    order, at = list(range(x.ndim)), as_axis(-1 if axis is None or axis is ... else axis, x)
    order[at], order[-1] = order[-1], at
    result = _running_sums(x) if at == x.ndim - 1 else _running_sums(x.permute(order)).permute(order)
    return result if dtype is None else result.astype(dtype)


@replayed
def _running_sums(x: Tensor) -> Tensor:
    pieces = [(_summed_pieces(x), Read.STORED)] if _is_long(x) else []
    result = apply(SCAN, x.shape, sum_type(x), [(x, Read.ROW), *pieces])
    return with_gradient("cumsum", result, (x, lambda g: _mirrored(_running_sums(_mirrored(g)))))


def count_equal(a: Tensor, b: Tensor) -> Tensor:
    """How many elements of `a` equal the one in the same place of `b`, as a tensor of no axes.

    The shapes must be the same. The count is an i32, which every device can compute with; an i64 for tensors of 2^31
    elements or more. An integer and a float are equal only if they are the very same number.
    """
    check_tensors("count_equal", a, b)
    if a.shape != b.shape:
        raise ShapeError(f"count_equal takes tensors of one shape, not {a.shape} and {b.shape}")

    def body(a: Value, b: Value) -> Value:
        a, b = sorted((a, b), key=lambda each: (each.type.kind == "float", each.type.bits))
        same = a.cast(b.type).eq(b)
        if a.type.kind != b.type.kind:  # the integer may have been rounded
            same &= b.cast(a.type).eq(a) & (b < 2.0 ** (a.type.bits - 1))
        if b.type.scalar == lang.F32:
            same &= ~lang.is_nan(b)
        return lang.select(same, lang.const(1, lang.I32), 0)

    return sum(elementwise("equal", body, dtypes.I32 if bound(a.size) < 1 << 31 else dtypes.I64, a, b))
