"""Indexing by arrays and masks, and NumPy's functions that pick, sort and search. All gather with `get_rows`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, RangeError, ShapeError
from ggjit.graph import Shape
from ggjit.graph.dims import bound, product
from ggjit.kernels.core.operands import checked
from ggjit.lang import Value
from ggjit.ops.constants import arange, zeros
from ggjit.ops.core.checks import as_axis, check_fixed, check_indices, check_tensors, whole_number
from ggjit.ops.core.creation import as_tensor, plain_array
from ggjit.ops.core.define import broadcast_shapes, broadcast_to, index_map
from ggjit.ops.core.elementwise import own_type
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.elementary import isnan
from ggjit.ops.logic import truth, where
from ggjit.ops.rows import get_rows
from ggjit.ops.shapes import along, flatten, moveaxis
from ggjit.ops.sorting import argsort


def _values(name: str, x: Tensor) -> NDArray[Any]:
    check_tensors(name, x)
    if x._ref.node.traced:
        raise ShapeError(f"{name} gives a shape that depends on values, which a compiled function cannot; use gg.where")
    return x.numpy()


def _as_index(key: Any) -> Any:
    """A slice, None or `...` as it is, and else a tensor of integers, or an array of integers or bools."""
    if key is None or key is ... or isinstance(key, slice):
        return key
    if isinstance(key, Tensor):
        if key.dtype is dtypes.BOOL:
            return _values("indexing by a mask", key)
        check_indices("indexing", key)
        return key
    array = plain_array(key)
    if array.dtype.kind not in "biu" and (array.size or isinstance(key, np.ndarray)):
        raise ArgumentError(f"indices are integers, bools, arrays of those, slices, None and ..., not {array.dtype}")
    return array if array.size or array.dtype == bool else array.astype(np.int32)


def gather(x: Tensor, key: Sequence[Any]) -> Tensor:
    """NumPy's advanced indexing."""
    keys = list(map(_as_index, key))
    masks = [isinstance(each, np.ndarray) and each.dtype == bool for each in keys]
    widths = [k.ndim if mask else int(k is not None and k is not ...) for k, mask in zip(keys, masks, strict=True)]
    if sum(widths) > x.ndim or sum(each is ... for each in keys) > 1:
        raise RangeError(f"too many indices for shape {x.shape}")
    basic: list[Any] = []  # a key that keeps the indexed axes whole
    indices, places, axis = {}, [], 0  # by the axis of the view that `basic` gives; their places in `keys`
    for place, (each, mask, width) in enumerate(zip(keys, masks, widths, strict=True)):
        width = x.ndim - sum(widths) if each is ... else width
        if mask and each.shape != x.shape[axis : axis + width]:
            raise RangeError(f"a mask of shape {each.shape} does not fit axis {axis} on of shape {x.shape}")
        if isinstance(each, Tensor | np.ndarray):
            places.append(place)
            for index in np.nonzero(np.atleast_1d(each)) if mask else [each]:
                indices[len(basic)] = index
                basic.append(slice(None) if width else None)
        else:
            basic += [slice(None)] * width if each is ... else [each]
        axis += width
    view = moveaxis(x[tuple(basic)], list(indices), range(count := len(indices)))
    sizes, rest = view.shape[:count], view.shape[count:]
    ids = _row_numbers([_in_range(*each, x) for each in zip(indices.values(), sizes, strict=True)], sizes)
    rows = get_rows(view.reshape(product(sizes), product(rest)), flatten(ids))
    result = rows.astype(own_type(x)).reshape(*ids.shape, *rest)
    if places[-1] - places[0] >= len(places):  # indices that stand apart put their axes first
        return result
    return moveaxis(result, range(ids.ndim), range(min(indices), min(indices) + ids.ndim))


def _in_range(index: Any, size: Any, x: Tensor) -> Tensor:
    """An index that is already known is checked at once."""
    if isinstance(index, Tensor):
        return index
    for end in (int(index.min()), int(index.max())) if index.size else ():
        if not -bound(size) <= end < bound(size):
            raise RangeError(f"index {end} is out of range for an axis of size {size}")
    return as_tensor(index, x, dtypes.I32 if bound(size) < 1 << 31 else dtypes.I64)


def _row_numbers(indices: list[Tensor], sizes: Shape) -> Tensor:
    shape, count = broadcast_shapes("indexing", *(each.shape for each in indices)), len(indices)

    def body(at: Sequence[Value], *operands: Any) -> Value:
        number = lang.index(0)
        for index, size in zip(operands[:count], operands[count:], strict=True):
            given = lang.saturate(index[at], size.type)
            number = number * size + checked(lang.select((given < 0) & (given >= -size), given + size, given), size)
        return number

    dtype = dtypes.I64 if isinstance(rows := product(sizes), int) and rows >= 1 << 31 else dtypes.I32
    return index_map("index", body, shape, dtype, indices=[broadcast_to(i, shape) for i in indices], scalars=sizes)


def take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    """The elements at these indices along an axis, or of the flattened tensor."""
    check_tensors("take", x)
    check_indices("take", indices := as_tensor(_as_index(indices), x))
    return flatten(x)[indices] if axis is None else along(x, as_axis(axis, x), indices)


def take_along_axis(x: Tensor, indices: Any, axis: int | None = -1) -> Tensor:
    """Picks from each line along `axis` by the same line of `indices`. The other axes broadcast."""
    check_tensors("take_along_axis", x)
    x, axis = (flatten(x), 0) if axis is None else (x, as_axis(axis, x))
    check_indices("take_along_axis", indices := as_tensor(indices, x))
    if indices.ndim != x.ndim:
        raise ShapeError(f"take_along_axis: shapes {x.shape} and {indices.shape} have different numbers of axes")
    lines = [
        arange(size, device=x._ref.node.device)[(..., *[None] * (x.ndim - 1 - at))] for at, size in enumerate(x.shape)
    ]
    return x[(*lines[:axis], indices, *lines[axis + 1 :])]


def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements (i, i + offset) of two axes, along a new last axis."""
    x, offset = moveaxis(x, (axis1, axis2), (-2, -1)), whole_number("offset", offset)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    return x[..., (line := np.arange(min(x.shape[-2:]))), line]


def sort(
    x: Tensor, axis: int | None = -1, *, descending: bool = False, stable: bool = True, kind: object = None
) -> Tensor:
    """The values in order along an axis. Equals always stay in order, and NaN is last."""
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis)


def searchsorted(a: Tensor, v: Any, side: Literal["left", "right"] = "left", sorter: Any = None) -> Tensor:
    """Where each of `v` would go in the sorted vector `a`: before its equals, or on the "right" after them."""
    check_tensors("searchsorted", a)
    if a.ndim != 1 or not isinstance(side, str) or side not in ("left", "right"):
        raise ArgumentError(f'searchsorted takes a vector and "left" or "right", not shape {a.shape} and {side!r}')
    a, v = a if sorter is None else take(a, sorter), as_tensor(v, a)
    check_fixed("searchsorted", size := a.shape[0])

    def before(first: Tensor, second: Tensor) -> Tensor:
        return (first < second) | isnan(second) & ~isnan(first)

    count = zeros(v.shape, dtype=dtypes.I32, device=a._ref.node.device)
    for bit in reversed(range(size.bit_length())):
        more = (count + (1 << bit)).clip(max=size)
        count = where(before(a[more - 1], v) if side == "left" else ~before(v, a[more - 1]), more, count)
    return count


def isin(x: Tensor, candidates: Any, invert: bool = False) -> Tensor:
    """True where an element equals one of `candidates`, or with `invert` where it equals none."""
    check_tensors("isin", x)
    found = (flatten(x)[:, None] == flatten(as_tensor(candidates, x))).any(-1).reshape(x.shape)
    return ~found if invert is True else found


def _indices(array: NDArray[Any], x: Tensor) -> Tensor:
    return as_tensor(array, x, dtypes.I32 if x.size < 1 << 31 else dtypes.I64)


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not 0. It reads `x`."""
    check_tensors("nonzero", x, axes=1)
    return tuple(_indices(each, x) for each in np.nonzero(_values("nonzero", truth(x, x))))


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Tensor) -> UniqueAll:
    """The distinct values in order, where each first is, which each element is, and their counts. It reads `x`."""
    values = _values("unique", x)
    plain = values if values.dtype.isbuiltin == 1 else values.astype(np.float32)
    _, first, inverse, counts = np.unique(plain, True, True, True, equal_nan=False)
    return UniqueAll(flatten(x)[first], *(_indices(each, x) for each in (first, inverse, counts)))


def unique_counts(x: Tensor) -> UniqueCounts:
    """The `values` and `counts` of `unique_all`."""
    return UniqueCounts((found := unique_all(x)).values, found.counts)


def unique_inverse(x: Tensor) -> UniqueInverse:
    """The `values` and `inverse_indices` of `unique_all`."""
    return UniqueInverse((found := unique_all(x)).values, found.inverse_indices)


def unique_values(x: Tensor) -> Tensor:
    """The `values` of `unique_all`. Each NaN is distinct."""
    return unique_all(x).values
