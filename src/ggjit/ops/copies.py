"""Copy ops (`cont`, `dup`, `concat`, `repeat`), which move raw bits and never convert a value, and `astype`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from types import EllipsisType
from typing import Any

import numpy as np

from ggjit import dtypes, ops
from ggjit.backends import Device
from ggjit.dtypes import BlockFormat, DType, Interleaved, Scalar
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.graph import Read, Schedule, Shape, Size, View
from ggjit.graph.dims import bound, product, quotient
from ggjit.graph.placement import moved
from ggjit.kernels.core import maps
from ggjit.ops.core.checks import as_axis, as_shape, check_tensors
from ggjit.ops.core.creation import check_blocks, listed_tensors
from ggjit.ops.core.define import (
    apply,
    broadcast_shapes,
    broadcast_to,
    elementwise,
    empty,
    full_like,
    overwrite,
    with_gradient,
)
from ggjit.ops.core.elementwise import common_type
from ggjit.ops.core.replay import replayed
from ggjit.ops.core.tensor import Tensor, of_node, with_view

# A thread sums a column of tiles alone if there are this many columns, and no more tiles than one f32 sums accurately.
MIN_COLUMNS, MAX_TILES = 16, 4096

ENCODE = Schedule("encode", maps.encode)
CONCAT_ROWS = Schedule("concat", maps.concat_rows, moves=True)
COPY_BLOCKS = Schedule("copy_blocks", maps.copy_blocks, moves=True)
PLACE = Schedule("place", maps.fill, in_place=True, moves=True)
PLACE_BLOCKS = Schedule("place_blocks", maps.copy_blocks, in_place=True, moves=True)
SUM_TILES = Schedule("sum_tiles", maps.sum_tiles)


def cont(x: Tensor) -> Tensor:
    """`x` in row-major memory of its own. A view that cuts through a format's blocks becomes f32."""
    check_tensors("cont", x)
    return x if x._ref.is_whole else dup(x)


@replayed
def dup(x: Tensor) -> Tensor:
    """A copy of `x` in row-major memory: `cont`, even where `x` is contiguous already."""
    check_tensors("dup", x)
    if isinstance(x.dtype, Scalar):
        result = elementwise("cont", lambda bits: bits, x.dtype, x, moves=True)
    else:
        result = copy_blocks(x) if x._ref.view.keeps_blocks(x.dtype.block) else convert(x, dtypes.F32)
    return with_gradient("cont", result, (x, unchanged))


def unchanged(gradient: Tensor) -> Tensor:
    return gradient


def zeros_for(gradient: Tensor, shape: Shape) -> Tensor:
    """Zeros in the type in which such a gradient is summed."""
    return convert(
        at_run_time(full_like(gradient, 0.0, shape), gradient),
        dtypes.F64 if gradient.dtype is dtypes.F64 else dtypes.F32,
    )


def at_run_time(generated: Tensor, like: Tensor) -> Tensor:
    """If `like` is being traced, has each run compute `generated` anew, which is cheaper than reading a constant."""
    generated._ref.node.traced |= like._ref.node.traced and 0 not in generated.shape
    return generated


def write_into(part: Tensor, x: Tensor) -> Tensor:
    """Writes `x` to the view `part`, of the same type and shape, and returns the whole tensor behind that view."""
    op, read = (PLACE, Read.ROW) if isinstance(x.dtype, Scalar) else (PLACE_BLOCKS, Read.STORED)
    return overwrite(op, part, [(x, read)])


def writable(name: str, x: Tensor) -> Tensor:
    """`x` as the whole of a node in row-major order, so that an op can overwrite it. It is copied if need be."""
    if isinstance(x.dtype, BlockFormat):
        _check_whole_blocks(name, x, x.shape)
    return x if x._ref.is_reshaped_whole else cont(x)


def copy_blocks(x: Tensor, layout: Interleaved | None = None) -> Tensor:
    return apply(COPY_BLOCKS, x.shape, x.dtype, [(x, Read.STORED)], layout=layout)


def traced_transfer(x: Tensor, device: Device) -> Tensor:
    """A traced tensor on another device. Only its own elements cross, unless its view cuts through blocks."""
    view = View.of(x.shape)
    if isinstance(x.dtype, Scalar):
        whole = writable("to", x)
    elif x._ref.view.keeps_blocks(x.dtype.block):
        whole = copy_blocks(x)  # since a matmul may yet repack it for the device that it is leaving
    else:
        whole, view = copy_blocks(of_node(x._ref.node)), x._ref.view
    return with_view(of_node(moved(whole._ref.node, device)), view)


def in_ggml_layout(x: Tensor) -> Tensor:
    """`x` as one run of bytes in ggml's layout, somewhere in a node."""
    view = x._ref.view
    if isinstance(x.dtype, Scalar):
        return x if view.is_contiguous else cont(x)
    if view.is_contiguous:  # rows of any length will do, as long as the whole is blocks
        x = with_view(x, View.of((x.size,), view.offset))
    _check_whole_blocks("tobytes", x, view.shape)
    return x if view.is_contiguous and not x._ref.node.layout else copy_blocks(x)


def _check_whole_blocks(name: str, x: Tensor, shape: object) -> None:
    if not x._ref.view.is_empty and not x._ref.view.keeps_blocks(x.dtype.block):
        raise ShapeError(
            f"{name}: a view of shape {shape} cuts through {x.dtype}'s blocks of {x.dtype.block}; "
            'convert it with .astype("f32") first'
        )


@replayed
def convert(x: Tensor, dtype: DType, importance: Tensor | None = None) -> Tensor:
    """`Tensor.astype`."""
    if importance is not None and broadcast_shapes("astype", x.shape, importance.shape) != x.shape:
        raise ShapeError(f"astype: an importance of shape {importance.shape} does not broadcast to {x.shape}")
    if x.dtype is dtype:
        return x
    if isinstance(dtype, Scalar):
        return with_gradient("astype", elementwise("cast", lambda value: value, dtype, x), (x, unchanged))
    check_blocks(dtype, x.shape)
    weights = [] if importance is None else [(broadcast_to(importance, x.shape), Read.STORED)]
    encoded = apply(ENCODE, x.shape, dtype, [(x, Read.ROW), *weights])
    return with_gradient(f"astype to {dtype}", encoded, (x, None), *((each, None) for each, _ in weights))


def concat(tensors: Sequence[Tensor], axis: int | None = 0) -> Tensor:
    """Joins tensors of one type along an axis, bit for bit. Block formats join on block boundaries.

    Different scalar types are promoted first, and with an axis of None the tensors are flattened.
    """
    if not isinstance(tensors, Sequence) or not tensors:
        raise ArgumentError("concat takes a list of at least one tensor")
    for x in (tensors := listed_tensors("concat", tensors)):
        check_tensors("concat", x, axes=int(axis is not None))
    if len({x.dtype.name for x in tensors}) > 1 and all(isinstance(x.dtype, Scalar) for x in tensors):
        common = common_type(*tensors)
        tensors = [convert(x, common) for x in tensors]
    if axis is None:
        return concatenate([x.reshape(x.size) for x in tensors], 0)
    return concatenate(tensors, as_axis(axis, tensors[0]))


def concatenate(tensors: Sequence[Tensor], axis: int, layout: Interleaved | None = None) -> Tensor:
    """`concat`, with the result in `layout`."""
    first = tensors[0]
    for x in tensors:
        if x.dtype is not first.dtype:
            raise DTypeError(f"concat takes tensors of one type, not {first.dtype} and {x.dtype}")
        if x.ndim != first.ndim or any(x.shape[i] != first.shape[i] for i in range(x.ndim) if i != axis):
            raise ShapeError(f"concat: shapes {first.shape} and {x.shape} differ outside axis {axis}")
        if isinstance(x.dtype, BlockFormat):
            _check_whole_blocks("concat", x, x.shape)
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in tensors), *first.shape[axis + 1 :])
    parts = list(zip(tensors, accumulate((x.shape[axis] for x in tensors), initial=0), strict=False))
    if len(tensors) == 2 and 0 < axis == first.ndim - 1 and all(map(_has_short_rows, tensors)):
        result = apply(CONCAT_ROWS, shape, first.dtype, [(x, Read.STORED) for x in tensors])
    else:
        result = empty(first._ref.node.device, first.dtype, shape, layout)
        for x, start in parts:
            result = write_into(with_view(result, View.of(shape).narrow(axis, start, x.shape[axis])), x)
    return with_gradient("concat", result, *((x, partial(_narrowed, axis, at, x.shape[axis])) for x, at in parts))


def _has_short_rows(x: Tensor) -> bool:
    """Whether `x` is already stored, has short contiguous rows, and is on a device whose threads take whole rows."""
    node, plain = x._ref.node, isinstance(x.dtype, Scalar) and x._ref.view.strides[-1] == 1
    return plain and node.op is None and node.device.caps.lanes > 1 and 0 < bound(x.shape[-1]) <= maps.BUNDLE


def _narrowed(axis: int, start: Size, size: Size, x: Tensor) -> Tensor:
    whole = cont(x)  # an offset of its own could not be added to one that varies
    return with_view(whole, whole._ref.view.narrow(axis, start, size))


def repeat(x: Tensor, shape: Any = None, axis: int | EllipsisType | None = ..., *, repeats: Any = None) -> Tensor:
    """Tiles `x` until it has `shape` (or another tensor's shape), each of whose sizes its own must divide. With one
    integer, `repeats` or `axis`, it is NumPy's, which repeats each element."""
    check_tensors("repeat", x)
    if axis is not ... or repeats is not None or isinstance(shape, int | np.integer):
        return x.repeat(shape if repeats is None else repeats, None if axis is ... else axis)
    target = as_shape(shape.shape if isinstance(shape, Tensor) else shape)
    axes = max(x.ndim, len(target))
    own, wanted = ((1,) * (axes - len(each)) + tuple(each) for each in (x.shape, target))
    if 0 in own and 0 in wanted:
        return empty(x._ref.node.device, x.dtype, target)
    counts = [quotient(size, part) for size, part in zip(wanted, own, strict=True)]
    if None in counts or (axes > len(target) and set(own[: axes - len(target)]) != {1}):
        raise ShapeError(f"repeat: shape {x.shape} does not divide shape {target}")
    if isinstance(x.dtype, BlockFormat):
        _check_whole_blocks("repeat", x, x.shape)
    # Each axis becomes two: the copies, with a stride of 0, and the axis itself.
    view = x._ref.view.broadcast(own)
    pairs = [pair for n, size, step in zip(counts, own, view.strides, strict=True) for pair in ((n, 0), (size, step))]
    pairs = [pair for pair in pairs if pair[0] != 1] or [(1, 1)]
    tiled = View(tuple(size or 0 for size, _ in pairs), tuple(step for _, step in pairs), view.offset)
    result = with_view(cont(with_view(x, tiled)), View.of(target))
    return with_gradient("repeat", result, (x, lambda g: repeat_back(g.reshape(wanted), own).reshape(x.shape)))


def repeat_back(x: Tensor, shape: Shape) -> Tensor:
    """The sum of the tiles of `shape` that `x` is made of. Both have as many axes."""
    if 0 in x.shape or 0 in shape:
        return full_like(x, 0.0, shape)
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            before, after = x.shape[:axis], (size, *x.shape[axis + 1 :])
            tiles = x.reshape(product(before), quotient(x.shape[axis], size), product(after))
            x = _sum_middle(tiles).reshape(*before, *after)
    return x


def _sum_middle(x: Tensor) -> Tensor:
    """(A, N, K) -> (A, K), or the same with an axis of 1."""
    if bound(x.shape[2]) < MIN_COLUMNS or bound(x.shape[1]) > MAX_TILES:
        return ops.sum_rows(x.permute(0, 2, 1))
    dtype = dtypes.F64 if x.dtype is dtypes.F64 else dtypes.F32
    return apply(SUM_TILES, (x.shape[0], x.shape[2]), dtype, [(x, Read.STORED)])


def repeat_4d(x: Tensor, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
    """`repeat` with ggml's signature: the result's shape is (ne3, ne2, ne1, ne0)."""
    return repeat(x, (ne3, ne2, ne1, ne0))
