"""`reshape`, `permute`, `transpose` and indexing. They copy nothing where strides can express the result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ggjit.errors import ArgumentError, RangeError, ShapeError
from ggjit.graph import Dim, Size, View
from ggjit.graph.dims import product, quotient
from ggjit.ops.copies import cont, write_into, zeros_for
from ggjit.ops.core.checks import as_axis, as_shape, check_tensors, is_list, listed, whole_number
from ggjit.ops.core.define import with_gradient
from ggjit.ops.core.replay import replayed
from ggjit.ops.core.tensor import Tensor, with_view


@replayed
def reshape(x: Tensor, shape: Any, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order. One size may be -1.

    With `copy=False` it is an error if no view has that shape.
    """
    check_tensors("reshape", x)
    asked = shape = as_shape(shape, lowest=-1)
    if shape.count(-1) == 1:
        missing = quotient(x.size, product(tuple(size for size in shape if size != -1)))
        shape = tuple(missing if size == -1 and missing is not None else size for size in shape)
    if -1 in shape or product(shape) != x.size:
        raise ShapeError(f"cannot reshape {x.shape} to {asked}")
    view, own = x._ref.view.reshape(shape), x.shape
    if view is None and copy is False:
        raise ArgumentError(f"reshaping this view of shape {own} to {shape} takes a copy")
    result = with_view(cont(x), View.of(shape)) if view is None else with_view(x, view)
    return with_gradient("reshape", result, (x, lambda g: reshape(g, own)))


@replayed
def permute(x: Tensor, axes: Iterable[int]) -> Tensor:
    """Axis i of the result is axis `axes[i]` of `x`, as in NumPy's `transpose`."""
    check_tensors("permute", x)
    order = [as_axis(axis, x) for axis in listed("permute", axes)]
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"permute: {tuple(order)} does not name each axis of shape {x.shape} once")
    return with_gradient(
        "permute", with_view(x, x._ref.view.permute(order)), (x, lambda g: permute(g, np.argsort(order)))
    )


@replayed
def transpose(x: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """(..., A, B) -> (..., B, A). With `axes` it is `permute`."""
    if axes is not None:
        if not is_list(axes):
            raise ArgumentError("transpose takes the order of all axes; to exchange two, use swapaxes")
        return permute(x, axes)
    check_tensors("transpose", x, axes=2)
    return permute(x, (*range(x.ndim - 2), -1, -2))


def subscript(x: Tensor, key: Any) -> Tensor:
    """NumPy's indexing."""
    keys = key if isinstance(key, tuple) else (key,)
    for each in keys:
        if not (each is None or each is ... or isinstance(each, slice) or _is_integer(each)):
            from ggjit.ops.indexing import gather  # which is made of the ops in this file

            return gather(x, keys)
    return _sliced(x, keys)


@replayed
def _sliced(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """Basic indexing: integers, slices, `None` and `...`."""
    keys = list(key)
    spare = x.ndim - sum(each is not None and each is not ... for each in keys)
    if spare < 0 or keys.count(...) > 1:
        raise RangeError(f"too many indices for shape {x.shape}")
    gap = keys.index(...) if ... in keys else len(keys)
    keys[gap : gap + 1] = [slice(None)] * spare
    view, axis = x._ref.view, 0
    shape: list[Size] = []
    for each in keys:
        if each is None:
            shape.append(1)
            continue
        if not _picks_all([each]):
            view = view.narrow(axis, *_span(each, x.shape[axis], axis))
        if isinstance(each, slice):
            shape.append(view.shape[axis])
        axis += 1
    own = x.shape

    def backwards(g: Tensor) -> Tensor:
        zeros = zeros_for(g, own)
        return reshape(g, own) if _picks_all(keys) else write_into(subscript(zeros, key), g.astype(zeros.dtype))

    return with_gradient("a slice", reshape(with_view(x, view), shape), (x, backwards))


def _picks_all(keys: list[Any]) -> bool:
    return all(key is None or (isinstance(key, slice) and key.start is key.stop is key.step is None) for key in keys)


def _is_integer(key: Any) -> bool:
    """NumPy takes a bool for a mask, and an array with axes for a list of rows."""
    number = key[()] if isinstance(key, np.ndarray) else key
    return isinstance(number, int | np.integer) and not isinstance(number, bool)


def _span(key: Any, size: int | Dim, axis: int) -> tuple[int, int, int]:
    if isinstance(size, Dim):
        raise ShapeError(f"axis {axis} has the varying size {size}, so it cannot be sliced; use get_rows")
    if not isinstance(key, slice):
        if not -size <= whole_number("an index", key) < size:
            raise RangeError(f"index {key} is out of range for axis {axis} of size {size}")
        return int(key) % size, 1, 1
    ends = [end if end is None else whole_number("a slice's bound", end) for end in (key.start, key.stop, key.step)]
    if ends[2] == 0:
        raise ArgumentError("a slice's step cannot be 0")
    picked = range(size)[slice(*ends)]
    return picked.start, len(picked), picked.step if len(picked) > 1 else 1
