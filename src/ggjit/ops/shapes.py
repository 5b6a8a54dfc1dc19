"""NumPy's ways of rearranging a tensor. Most are views; those that join or repeat make one copy."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Shape
from ggjit.graph.dims import bound, product
from ggjit.graph.memory_plan import check_room
from ggjit.ops.copies import concat, repeat
from ggjit.ops.core import define
from ggjit.ops.core.checks import as_axes, as_axis, as_shape, check_fixed, check_tensors, is_list, listed, whole_number
from ggjit.ops.core.creation import listed_tensors, plain_array
from ggjit.ops.core.tensor import Tensor, torch_keywords


def along(x: Tensor, axis: int, key: Any) -> Tensor:
    """`x` indexed by `key` on one axis, which is not negative."""
    return x[(*[slice(None)] * axis, key)]


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges all axes into one or, as in torch, those from `start_dim` to `end_dim`."""
    check_tensors("flatten", x)
    x = x if x.ndim else x[None]
    first, last = as_axis(start_dim, x), as_axis(end_dim, x) + 1
    if first >= last:
        raise ArgumentError(f"flatten: axis {start_dim} comes after axis {end_dim}")
    return x.reshape(*x.shape[:first], product(x.shape[first:last]), *x.shape[last:])


def expand_dims(x: Tensor, axis: int | Sequence[int] = 0) -> Tensor:
    """Inserts an axis of size 1 at each of these places in the result."""
    check_tensors("expand_dims", x)
    rank = x.ndim + len(given := listed("axis", axis))
    axes, sizes = as_axes(given, x[(None,) * len(given)]), iter(x.shape)
    return x.reshape([1 if at in axes else next(sizes) for at in range(rank)])


def squeeze(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """Removes these axes, which must have size 1, or all that have."""
    check_tensors("squeeze", x)
    axes = [at for at in as_axes(axis, x) if axis is not None or x.shape[at] == 1]
    if any(x.shape[at] != 1 for at in axes):
        raise ShapeError(f"squeeze: axis {axis} of shape {x.shape} does not have size 1")
    return x.reshape([size for at, size in enumerate(x.shape) if at not in axes])


def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Moves axes to new places. The others keep their order."""
    check_tensors("moveaxis", x)
    old, new = as_axes(listed("source", source), x), as_axes(listed("destination", destination), x)
    if len(old) != len(new):
        raise ArgumentError(f"moveaxis has {len(old)} sources for {len(new)} destinations")
    moved, others = dict(zip(new, old, strict=True)), (at for at in range(x.ndim) if at not in old)
    return x.permute(tuple(moved[at] if at in moved else next(others) for at in range(x.ndim)))


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """Exchanges two axes."""
    check_tensors("swapaxes", x)
    first, second = as_axis(axis1, x), as_axis(axis2, x)
    return x.permute(tuple({first: second, second: first}.get(at, at) for at in range(x.ndim)))


def flip(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """Reverses these axes, or all."""
    check_tensors("flip", x)
    axes = as_axes(axis, x)
    return x[tuple(slice(None, None, -1 if at in axes else None) for at in range(x.ndim))]


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    return define.broadcast_shapes("broadcast_shapes", (), *map(as_shape, shapes))


def broadcast_to(x: Tensor, shape: Any) -> Tensor:
    """A view that repeats `x` along new leading axes, and along its axes of size 1."""
    check_tensors("broadcast_to", x)
    if define.broadcast_shapes("broadcast_to", x.shape, shape := as_shape(shape)) != shape:
        raise ShapeError(f"broadcast_to: shape {x.shape} does not broadcast to {shape}")
    return define.broadcast_to(x, shape)


def broadcast_arrays(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor, broadcast to the shape that they have together."""
    check_tensors("broadcast_arrays", *tensors)
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(define.broadcast_to(x, shape) for x in tensors)


def meshgrid(*tensors: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids. With "ij" tensor i runs along axis i, and "xy" exchanges the first two axes."""
    if not isinstance(indexing, str) or indexing not in ("xy", "ij"):
        raise ArgumentError(f'meshgrid: indexing is "xy" or "ij", not {indexing!r}')
    grids = broadcast_arrays(*(flatten(x)[(..., *[None] * (len(tensors) - 1 - at))] for at, x in enumerate(tensors)))
    return tuple(swapaxes(x, 0, 1) for x in grids) if indexing == "xy" and len(grids) > 1 else grids


@torch_keywords
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    if not isinstance(tensors, Sequence) or not tensors:
        raise ArgumentError("stack takes a list of at least one tensor")
    tensors = listed_tensors("stack", tensors)
    if len(shapes := dict.fromkeys(x.shape for x in tensors)) > 1:
        raise ShapeError(f"stack takes tensors of one shape, not {' and '.join(map(str, list(shapes)[:2]))}")
    axis = whole_number("an axis", axis)
    return concat([expand_dims(x, axis) for x in tensors], axis)


def unstack(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis, each without that axis."""
    return tuple(moveaxis(x, axis, 0))


def array_split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`split`, in which the first parts are one longer where the count does not divide the axis."""
    check_tensors("split", x)
    axis = as_axis(axis, x)
    check_fixed("split", size := x.shape[axis])
    cuts: Any = indices_or_sections
    if not is_list(cuts):
        if not 0 < (count := whole_number("split's count", cuts)) <= max(size, 1 << 16):
            raise ArgumentError(f"split cannot make {count} parts")
        cuts = accumulate(size // count + (at < size % count) for at in range(count - 1))
    return [along(x, axis, slice(*ends)) for ends in pairwise([0, *cuts, size])]


def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Views of so many equal parts of an axis, or of the parts between these indices. These are not torch's sizes."""
    parts = array_split(x, indices_or_sections, axis)
    if not is_list(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ShapeError(f"split: axis {axis} of shape {x.shape} has no {len(parts)} equal parts; use array_split")
    return parts


def tile(x: Tensor, repetitions: int | Sequence[int]) -> Tensor:
    """`x` as a whole, so many times along each of the last axes."""
    check_tensors("tile", x)
    counts = as_shape(repetitions)
    own, counts = ((1,) * (max(x.ndim, len(counts)) - len(each)) + each for each in (x.shape, counts))
    return repeat(x, [size * count for size, count in zip(own, counts, strict=True)])


def repeat_elements(x: Tensor, repeats: Any, axis: int | None) -> Tensor:
    """NumPy's `repeat`."""
    x, axis = (flatten(x), 0) if axis is None else (x, as_axis(axis, x))
    check_fixed("repeat", size := x.shape[axis])
    counts = plain_array(repeats)
    if (counts.size and counts.dtype.kind not in "iu") or counts.shape not in ((), (1,), (size,)) or (counts < 0).any():
        raise ArgumentError(f"repeat takes a count, or one for each of {size} elements, and none that is negative")
    check_room(8 * bound(size) * int(counts.max(initial=0)) if counts.size == 1 else 8 * sum(counts.tolist()), "repeat")
    return along(x, axis, np.repeat(np.arange(size), counts.astype(np.int64)))
