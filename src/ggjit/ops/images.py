"""Pooling and resizing images: `pool_1d`, `pool_2d` and `upscale`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ggjit import dtypes, lang
from ggjit.dtypes import DType
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph.dims import bound
from ggjit.graph.memory_plan import check_room
from ggjit.kernels.conv import im2col
from ggjit.kernels.core.operands import Operand
from ggjit.lang import F32, I32, Value
from ggjit.ops.core.checks import as_shape, check_fixed, check_flag, check_tensors, listed, real
from ggjit.ops.core.conv_geometry import (
    LIMIT,
    TABLE_BYTES,
    Axis,
    PerAxis,
    along_rows,
    apply_windowed,
    fold,
    geometry,
    index_table,
    per_axis,
    places_of,
    taps_of,
)
from ggjit.ops.core.cpu_fallback import device_for
from ggjit.ops.core.creation import tensor
from ggjit.ops.core.define import (
    broadcast_to,
    element_type,
    empty,
    float_type,
    from_indices,
    full_like,
    index_map,
    with_gradient,
)
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.reductions import sum_rows

Array = np.ndarray[Any, Any]

CUBIC = -0.75  # the slope of the bicubic filter at a distance of one pixel, as in PyTorch
MODES = ("nearest", "bilinear", "bicubic")


def pool_1d(x: Tensor, op: str, kernel: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0) -> Tensor:
    """(..., L) -> (..., (L + 2 * padding - kernel) // stride + 1) in f32: the "max" or "avg" of each window.

    `stride` is `kernel` by default. As in ggml, padding takes no part: an average is of the elements that exist. A
    window that has none gives 0, or for "max" the lowest finite f32.
    """
    (axis,) = axes = _windows("pool_1d", 1, x, op, kernel, stride, padding)
    pooled = _pooled("pool_1d", x, op, axes)
    if op == "max" or not axis.padding:
        return pooled if op == "max" else pooled / float(axis.taps)

    def count(at: Sequence[Value], *numbers: Value) -> Value:
        size, taps, stride, padding = (number.cast(I32) for number in numbers)
        first = at[-1].cast(I32) * stride - padding
        return lang.maximum(lang.minimum(first + taps, size) - lang.maximum(first, 0), 1)

    numbers = [axis.size, axis.taps, axis.stride, axis.padding]
    return pooled / from_indices("count", count, pooled.shape, dtypes.F32, x._ref.node.device, numbers)


def pool_2d(
    x: Tensor, op: str, kernel: PerAxis, stride: PerAxis | None = None, padding: float | Sequence[float] = 0
) -> Tensor:
    """(..., H, W) -> (..., OH, OW) in f32: the "max" or "avg" of each window.

    Each option is one number, or one for rows and one for columns. OH is (H + 2 * padding - kernel) // stride + 1, and
    `stride` is `kernel` by default. As in ggml, an average counts padding as zeros, a maximum ignores it, and a padding
    that ends in .5 has its odd element after the image.
    """
    pooled = _pooled("pool_2d", x, op, axes := _windows("pool_2d", 2, x, op, kernel, stride, padding))
    return pooled if op == "max" else pooled / float(taps_of(axes))


def _windows(
    name: str, rank: int, x: Tensor, op: str, kernel: PerAxis, stride: PerAxis | None, padding: Any
) -> list[Axis]:
    check_tensors(name, x, axes=rank)
    check_fixed(name, *x.shape[-rank:])
    if not isinstance(op, str) or op not in ("max", "avg"):
        raise ArgumentError(f'{name}: op must be "max" or "avg", not {op!r}')
    given = listed("padding", padding, rank)
    both = [2 * real("padding", each) for each in given]
    if len(both) != rank or not all(0 <= each < LIMIT for each in both):
        raise ArgumentError(f"{name}: padding must be one number or {rank}, from 0 to 2^30, not {padding}")
    window, sizes = per_axis(name, "kernel", kernel, rank, 1), x.shape[-rank:]
    longer = [size and size + int(each) % 2 for size, each in zip(sizes, both, strict=True)]
    axes = geometry(name, longer, window, window if stride is None else stride, [int(each) // 2 for each in both])
    if taps_of(axes) >= LIMIT:
        raise ShapeError(f"{name}: a window of {tuple(window)} has too many elements")
    return [replace(axis, size=size) for axis, size in zip(axes, sizes, strict=True)]


def _pooled(name: str, x: Tensor, op: str, axes: list[Axis]) -> Tensor:
    """Each window's maximum or sum."""
    lead, places = x.shape[: -len(axes)], places_of(axes)
    if op == "avg" and all(axis.taps == axis.size and axis.places == 1 and not axis.padding for axis in axes):
        return sum_rows(x.reshape(*lead, taps_of(axes)).astype(dtypes.F32)).reshape(*lead, *places)
    if not lead:
        return _pooled(name, x[None], op, axes)[0]
    if x.ndim > 5:  # the gradient needs an axis for the taps
        return _pooled(name, x.reshape(math.prod(lead), *x.shape[len(lead) :]), op, axes).reshape(*lead, *places)
    rows = along_rows(x)

    def of(mode: str, dtype: DType) -> Tensor:
        return apply_windowed(name, im2col.pool, (*lead, *places), dtype, [rows], axes, mode=mode)

    def backwards(g: Tensor) -> Tensor:
        shares = broadcast_to(g.reshape(*lead, 1, *places), (*lead, taps_of(axes), *places))
        return fold(shares, axes, winners=of("winner", dtypes.I32) if op == "max" else None)

    return with_gradient(name, of("max" if op == "max" else "sum", dtypes.F32), (x, backwards))


def upscale(
    x: Tensor,
    scale_factor: float | None = None,
    mode: str = "nearest",
    shape: Sequence[int] | None = None,
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """(..., H, W) -> (..., H * scale_factor, W * scale_factor), or to the last sizes in `shape`, as interpolate.

    `mode` is "nearest", "bilinear" or "bicubic", and applies to the last two axes; any other axis takes the nearest.
    Sizes are rounded down, and may shrink. With r the new size over the old, "nearest" reads point floor(i / r), and
    the others interpolate at (i + 0.5) / r - 0.5, repeating the edges. With `align_corners`, r is (new - 1) / (old - 1)
    and they interpolate at i / r. `antialias`, for "bilinear" only, widens the filter by 1 / r where an axis shrinks.
    "nearest" keeps any scalar type, and the others keep f16 and bf16; all else gives f32.
    """
    check_tensors("upscale", x, axes=2)
    if not isinstance(mode, str) or mode not in MODES:
        raise ArgumentError(f"upscale: mode must be one of {', '.join(MODES)}, not {mode!r}")
    check_flag("upscale: align_corners", align_corners)
    check_flag("upscale: antialias", antialias)
    if antialias and mode != "bilinear":
        raise ArgumentError(f'upscale: antialias needs mode "bilinear", not {mode!r}')
    target, dtype = _target(x, scale_factor, shape), element_type(x) if mode == "nearest" else float_type(x)
    if 0 in target:
        return with_gradient("upscale", empty(x._ref.node.device, dtype, target), (x, lambda g: full_like(x, 0.0)))
    if mode != "nearest":
        device_for("upscale", x._ref.node.device, [x.dtype])  # also where no axis changes
    grows = [old != new and old < new for old, new in zip(x.shape, target, strict=True)]
    # An axis at a time. The last axis is gathered and the others are not, so it goes when the tensor is smallest.
    for axis in sorted(range(x.ndim), key=lambda axis: 1 if axis == x.ndim - 1 else 2 * grows[axis]):
        old, new, is_image = x.shape[axis], target[axis], axis >= x.ndim - 2
        how = "antialias" if antialias and is_image else mode if is_image else "nearest"
        if old != new or (how == "antialias" and align_corners):  # ggml's filter then lies half a pixel back
            x = _resampled(x, axis, *_filter(how, old, new, align_corners and is_image), how == "antialias")
    return x.astype(dtype)


def _target(x: Tensor, scale_factor: float | None, shape: Sequence[int] | None) -> tuple[Any, ...]:
    check_fixed("upscale", *x.shape[-2:])
    if (scale_factor is None) == (shape is None):
        raise ArgumentError("upscale takes either a scale_factor or a shape")
    if shape is None:
        if not 0 < (factor := real("scale_factor", scale_factor)) < LIMIT:
            raise ArgumentError(f"upscale: scale_factor must be above 0 and below 2^31, not {scale_factor}")
        shape = [int(size * factor) for size in x.shape[-2:]]
    last = as_shape(shape)
    if len(last) > x.ndim:
        raise ShapeError(f"upscale: shape {last} has more axes than the tensor's {x.shape}")
    target = as_shape((*x.shape[: x.ndim - len(last)], *last))
    for old, new in zip(x.shape, target, strict=True):
        if old != new:
            check_fixed("upscale", old, new)
            if not old or bound(new) >= LIMIT:
                raise ShapeError(f"upscale cannot make shape {target} of {x.shape}")
    return target


def _filter(how: str, old: int, new: int, align_corners: bool) -> tuple[Array, Array | None]:
    """The (taps, new) points that make each result, and their weights. Positions are rounded to f32 as ggml's are."""
    entries = {"nearest": new, "antialias": 3 * (old + new)}.get(how, 4 * new)
    check_room(TABLE_BYTES * entries, f"upscaling from {old} to {new}")
    f32 = np.float32
    ratio = f32(new - 1) / f32(old - 1) if align_corners and min(old, new) > 1 else f32(new) / f32(old)
    half = f32(0.0 if align_corners else 0.5)
    if how == "nearest":
        return np.minimum((np.arange(new, dtype=f32) / ratio).astype(np.int64), old - 1)[None], None
    centre = (np.arange(new, dtype=f32) + half) / ratio
    if how == "antialias":
        support = max(f32(1), f32(1) / ratio)
        first = np.maximum((centre - support + half).astype(np.int64), 0)
        end = np.minimum((centre + support + half).astype(np.int64), old)
        points = first + np.arange(max((end - first).max(), 1))[:, None]
        weights = np.maximum(1 - np.abs(points - centre + half) / support, 0) * (points < end)
        total = weights.sum(0)
        return np.minimum(points, old - 1), weights / np.where(total > 0, total, 1)
    position = (centre - half).astype(np.float64)
    points = np.floor(position).astype(np.int64) + (np.arange(2) if how == "bilinear" else np.arange(-1, 3))[:, None]
    d = np.abs(points - position)
    cubic = np.where(d <= 1, 1 + d * d * ((CUBIC + 2) * d - CUBIC - 3), CUBIC * (d - 1) * (d - 2) ** 2)
    return np.clip(points, 0, old - 1), 1 - d if how == "bilinear" else cubic


def _transposed_filter(points: Array, weights: Array, old: int) -> tuple[Array, Array]:
    """The transpose of a filter, filled up with weights of zero."""
    order = np.argsort(points, axis=None, kind="stable")
    sources = points.ravel()[order]
    taps = np.arange(sources.size) - np.searchsorted(sources, sources)
    check_room(TABLE_BYTES * (int(taps.max()) + 1) * old, "upscale's gradient")
    new_points, new_weights = (np.zeros((taps.max() + 1, old), kind) for kind in (np.int64, np.float64))
    new_points[taps, sources], new_weights[taps, sources] = order % points.shape[1], weights.ravel()[order]
    return new_points, new_weights


def _resampled(x: Tensor, axis: int, points: Array, weights: Array | None, sparse: bool) -> Tensor:
    """With no weights, it moves the elements at the points. If `sparse`, a weight of zero hides an infinity."""
    shape, old, device = (*x.shape[:axis], points.shape[1], *x.shape[axis + 1 :]), x.shape[axis], x._ref.node.device

    def reader(at: Sequence[Value], x: Operand, points: Operand) -> Callable[[Value], Value]:
        if axis < len(at) - 1:
            return lambda tap: x[*at[:axis], lang.index(points[tap, at[axis]]), *at[axis + 1 :]]
        first, lanes = at[-1].spread or (at[-1], (0,))
        return lambda tap: lang.pack([x[*at[:-1], lang.index(points[tap, first + lane])] for lane in lanes])

    def nearest(at: Sequence[Value], x: Operand, points: Operand) -> Value:
        return reader(at, x, points)(lang.index(0))

    def blended(at: Sequence[Value], x: Operand, weights: Operand, points: Operand) -> Value:
        total = lang.Var(lang.const(0.0, F32.vector(at[-1].lanes)))
        with lang.loop(points.shape[0]) as tap:
            weight, value = weights[tap, at[axis]], reader(at, x, points)(tap).cast(F32)
            total.value = lang.fma(weight, lang.select(weight.eq(0.0), 0.0, value) if sparse else value, total.value)
        return total.value

    if weights is None:
        result = index_map("upscale", nearest, shape, element_type(x), x, indices=[index_table(points, x)], moves=True)
    else:
        factors = tensor(weights.astype(np.float32), None, device)
        result = index_map("upscale", blended, shape, dtypes.F32, x, factors, indices=[index_table(points, x)])

    def backwards(g: Tensor) -> Tensor:
        return _resampled(
            g, axis, *_transposed_filter(points, np.ones(points.shape) if weights is None else weights, old), True
        )

    return with_gradient("upscale", result, (x, backwards))
