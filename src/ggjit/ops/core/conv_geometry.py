"""What convolutions and pooling share: a window's geometry, padding the input in a copy, im2col and col2im."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ggjit import dtypes
from ggjit.dtypes import DType
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Read, Schedule, dims
from ggjit.graph.memory_plan import check_room
from ggjit.kernels.conv import im2col
from ggjit.ops.copies import cont
from ggjit.ops.core.checks import as_shape, listed, whole_number
from ggjit.ops.core.creation import tensor
from ggjit.ops.core.define import apply, empty, with_gradient
from ggjit.ops.core.tensor import Tensor

PerAxis: TypeAlias = int | Sequence[int]

LIMIT = 1 << 31  # a padded axis is indexed by an i32
TABLE_BYTES = 64  # the most memory that NumPy uses, for each entry, while it builds a table of indices

UNFOLD = Schedule("im2col", im2col.unfold, moves=True)


@dataclass(frozen=True)
class Axis:
    """One spatial axis. `size` is the input's length, `places` the output's, and `taps` the window's.

    For output p, tap t of the window reads input `p * stride + t * dilation - padding`.
    """

    size: int
    places: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def per_axis(name: str, option: str, given: Any, rank: int, lowest: int) -> list[int]:
    numbers = [whole_number(option, each) for each in listed(option, given, rank)]
    if len(numbers) != rank or not all(lowest <= number < LIMIT for number in numbers):
        raise ArgumentError(f"{name}: {option} must be one integer or {rank}, from {lowest} to 2^31, not {given}")
    return numbers


def geometry(
    name: str,
    sizes: Sequence[Any],
    window: Sequence[Any],
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis = 1,
    transposed: bool = False,
) -> list[Axis]:
    """Checks a convolution's options. If `transposed`, `sizes` are the `places`, and each `size` is worked out."""
    rank, axes = len(window), []
    strides, gaps = per_axis(name, "stride", stride, rank, 1), per_axis(name, "dilation", dilation, rank, 1)
    pads = per_axis(name, "padding", padding, rank, 0)
    for given, taps, step, pad, gap in zip(sizes, window, strides, pads, gaps, strict=True):
        reach = gap * (taps - 1)
        size = (given - 1) * step + reach + 1 - 2 * pad if transposed and given else given
        if not taps or (given and not (size > 0 and reach < size + 2 * pad < LIMIT)):
            raise ShapeError(
                f"{name}: a window of {tuple(window)} with dilation {tuple(gaps)} does not fit sizes {tuple(sizes)} "
                f"with padding {tuple(pads)}"
            )
        axes.append(Axis(size, (size + 2 * pad - reach - 1) // step + 1 if size else 0, taps, step, pad, gap))
    return axes


def places_of(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.places for axis in axes)


def taps_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.taps for axis in axes)


def apply_windowed(
    name: str,
    template: Any,
    shape: Sequence[Any],
    dtype: DType,
    xs: Sequence[Tensor],
    axes: Sequence[Axis],
    **options: Any,
) -> Tensor:
    """Applies a template of `kernels/conv/im2col.py`."""
    numbers = [number for axis in axes for number in (axis.taps, axis.stride, axis.padding, axis.dilation)]
    schedule = Schedule(name, template, tuple(options.items()), has_epilogue=True)
    return apply(schedule, as_shape(shape), dtype, [(x, Read.STORED) for x in xs], numbers)


def along_rows(x: Tensor) -> Tensor:
    """Windows read an element many times, so gathering a permuted tensor once is cheaper."""
    return x if x._ref.view.strides[-1] == 1 else cont(x)


@dataclass(frozen=True)
class StagedInput:
    """An input with its padding in place. In a group's row, column k sees `offsets[k] + sum(place * pitches)`."""

    rows: Tensor  # (N, groups, elements)
    offsets: Tensor
    lengths: tuple[int, ...]
    pitches: tuple[int, ...]


def _copied(axis: Axis, adjacent: bool) -> tuple[Axis, int]:
    """How to stage an axis, as a window whose taps are the copies of it, and a place's step in a copy.

    Places become adjacent if the taps that are whole strides apart have a copy of every stride-th point.
    """
    period = axis.stride // math.gcd(axis.stride, axis.dilation)
    length = axis.places + (axis.taps - 1) // period * (period * axis.dilation // axis.stride)
    # A wide dilation leaves most of such a copy unread, and then each tap gets its own.
    split = axis if length > 2 * axis.places + 32 else replace(axis, places=length, taps=min(period, axis.taps))
    whole = axis.size + 2 * axis.padding
    if adjacent or whole > 4 * split.places * split.taps:
        return split, 1
    return Axis(axis.size, whole, padding=axis.padding), axis.stride


def stage_input(x: Tensor, axes: Sequence[Axis], dtype: DType, groups: int, adjacent: bool) -> StagedInput:
    """Copies a (N, C, *sizes) input with its padding. If `adjacent`, the copy's pitches are row-major."""
    copies, steps = zip(*(_copied(axis, adjacent) for axis in axes), strict=True)
    lengths, channels = places_of(copies), x.shape[1] // groups
    pitches = [math.prod(lengths[i + 1 :]) for i in range(len(axes))]
    elements = channels * taps_of(copies) * math.prod(lengths)
    if channels * taps_of(axes) >= LIMIT:
        raise ShapeError(f"a window of {taps_of(axes)} taps over {channels} channels has too many elements")
    if all(copy.taps == copy.stride == 1 and copy.padding == 0 and copy.places == copy.size for copy in copies):
        rows = x.astype(dtype)
    else:  # as a volume, so that one kernel serves all ranks
        spare = 3 - len(axes)
        volume, window = x[:, :, *[None] * spare], [*[Axis(1, 1)] * spare, *copies]
        shape = (*x.shape[:2], taps_of(window), *places_of(window))
        rows = apply_windowed("stage", im2col.stage, shape, dtype, [volume], window)
    check_room(TABLE_BYTES * channels * taps_of(axes), "the table of this window's taps")
    numbers, shifts = np.arange(channels), np.zeros(channels, np.int64)
    for axis, copy, pitch in zip(axes, copies, pitches, strict=True):
        taps = np.arange(axis.taps)
        numbers = np.add.outer(numbers * copy.taps, taps % copy.taps)
        shifts = np.add.outer(shifts, (taps - taps % copy.taps) * axis.dilation // copy.stride * pitch)
    offsets = index_table((numbers * math.prod(lengths) + shifts).ravel(), x)
    walks = tuple(pitch * step for pitch, step in zip(pitches, steps, strict=True))
    return StagedInput(rows.reshape(x.shape[0], groups, elements), offsets, lengths, walks)


def index_table(positions: Any, like: Tensor) -> Tensor:
    """Indices that the host has worked out, on the device of `like`."""
    return tensor(
        positions.astype(np.int32 if positions.max(initial=0) < LIMIT else np.int64), None, like._ref.node.device
    )


def unfold(x: Tensor, axes: Sequence[Axis], dtype: DType) -> Tensor:
    """(N, C, *sizes) -> (N, *places, C * taps)."""
    (images, channels), places, taps, spare = x.shape[:2], places_of(axes), taps_of(axes), 3 - len(axes)
    shape = as_shape((images, *places, channels * taps))
    if 0 in shape:
        result = empty(x._ref.node.device, dtype, shape)
    else:
        source, volume = stage_input(x, axes, dtype, 1, adjacent=False), (images, *[1] * spare, *shape[1:])
        inputs, pitches = [(source.rows[:, 0], Read.STORED)], (*[0] * spare, *source.pitches)
        result = apply(UNFOLD, volume, dtype, inputs, pitches, indices=[source.offsets]).reshape(shape)

    def backwards(g: Tensor) -> Tensor:
        return fold(g.reshape(images, *places, channels, taps).permute(0, -2, -1, *range(1, len(axes) + 1)), axes)

    return with_gradient("im2col", result, (x, backwards))


def fold(x: Tensor, axes: Sequence[Axis], dtype: DType = dtypes.F32, winners: Tensor | None = None) -> Tensor:
    """(..., taps, *places) -> (..., *sizes): adds each element to the point that its tap sees, which is col2im."""
    own, lead, rank = x.shape, x.shape[: -len(axes) - 1], len(axes)
    sizes, masks = [axis.size for axis in axes], [] if winners is None else [winners]
    result = apply_windowed("col2im", im2col.fold, (*lead, *sizes), dtype, [x, *masks], axes, masked=bool(masks))

    def backwards(g: Tensor) -> Tensor:
        planes = g.reshape(dims.product(lead), 1, *sizes)
        return unfold(planes, axes, dtypes.F32).permute(0, -1, *range(1, rank + 1)).reshape(own)

    return with_gradient("col2im", result, (x, None if masks else backwards))
