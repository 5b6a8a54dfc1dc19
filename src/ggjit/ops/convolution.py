"""Convolutions of one, two and three axes. Each is `im2col` and then a matrix product.

Kernels are (OC, IC / groups, *window) and inputs (N, IC, *sizes), or (IC, *sizes) alone. `stride`, `padding` and
`dilation` are one integer, or one for each axis of the window. As in PyTorch, the kernel is not flipped.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ggjit import dtypes, lang
from ggjit.dtypes import DType
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.kernels.grid import unravel
from ggjit.kernels.operands import Operand
from ggjit.lang import F32, Value
from ggjit.ops.core import Tensor
from ggjit.ops.define import check_fixed, check_tensors, element_type, generated, index_map, whole_number
from ggjit.ops.products import product

PerAxis: TypeAlias = int | Sequence[int]

LIMIT = 1 << 31  # a padded axis is indexed by an i32


def im2col_type(kernel: Tensor) -> DType:
    """The type that every convolution rounds its input to. Only a kernel that is f16 itself may narrow it."""
    return dtypes.F16 if kernel.dtype is dtypes.F16 else dtypes.F32


def im2col(
    kernel: Tensor,
    x: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dtype: str | DType | None = None,
) -> Tensor:
    """(OC, IC, *window), (N, IC, *sizes) -> (N, *places, IC * prod(window)): what the window sees at each place.

    Only the kernel's shape and type are used. The result is f16 if the kernel is, and else f32, unless `dtype` says.
    """
    check_tensors("im2col", kernel)
    if not 3 <= kernel.ndim <= 5:
        raise ShapeError(f"im2col takes a kernel of shape (OC, IC) and then 1 to 3 sizes, not {kernel.shape}")
    batch = _batched("im2col", kernel.ndim - 2, kernel, x)
    if kernel.shape[1] != batch.shape[1]:
        raise ShapeError(f"im2col: a kernel of shape {kernel.shape} and an input of shape {x.shape} differ in channels")
    kind = im2col_type(kernel) if dtype is None else dtypes.dtype(dtype)
    if kind not in (dtypes.F32, dtypes.F16, dtypes.BF16):
        raise DTypeError(f"im2col makes f32, f16 or bf16, not {kind}")
    patches = _patches("im2col", batch, kernel.shape[2:], stride, padding, dilation, kind)
    return patches if batch is x else patches[0]


def im2col_3d(
    kernel: Tensor,
    x: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dtype: str | DType | None = None,
) -> Tensor:
    """(OC, IC, KD, KH, KW), (N, IC, D, H, W) -> (N, OD, OH, OW, IC * KD * KH * KW), typed as by `im2col`."""
    _batched("im2col_3d", 3, kernel, x)
    return im2col(kernel, x, stride, padding, dilation, dtype)


def conv_1d(
    kernel: Tensor, x: Tensor, stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1
) -> Tensor:
    """(OC, IC / groups, K), (N, IC, L) -> (N, OC, OL) in f32."""
    return _convolve("conv_1d", 1, kernel, x, stride, padding, dilation, groups)


def conv_1d_grouped(
    kernel: Tensor,
    x: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
) -> Tensor:
    """`conv_1d` with as many groups as the shapes imply, unless `groups` says."""
    return _convolve("conv_1d_grouped", 1, kernel, x, stride, padding, dilation, groups)


def conv_1d_dw(
    kernel: Tensor,
    x: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
) -> Tensor:
    """(C * M, 1, K), (N, C, L) -> (N, C * M, OL) in f32: each channel is a group, with M kernels of its own."""
    return _convolve("conv_1d_dw", 1, _depthwise("conv_1d_dw", kernel), x, stride, padding, dilation, groups)


def conv_2d(
    kernel: Tensor, x: Tensor, stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1
) -> Tensor:
    """(OC, IC / groups, KH, KW), (N, IC, H, W) -> (N, OC, OH, OW) in f32."""
    return _convolve("conv_2d", 2, kernel, x, stride, padding, dilation, groups)


def conv_2d_dw(
    kernel: Tensor,
    x: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
) -> Tensor:
    """(C * M, 1, KH, KW), (N, C, H, W) -> (N, C * M, OH, OW) in f32: each channel is a group."""
    return _convolve("conv_2d_dw", 2, _depthwise("conv_2d_dw", kernel), x, stride, padding, dilation, groups)


def conv_3d(
    kernel: Tensor, x: Tensor, stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1
) -> Tensor:
    """(OC, IC / groups, KD, KH, KW), (N, IC, D, H, W) -> (N, OC, OD, OH, OW) in f32."""
    return _convolve("conv_3d", 3, kernel, x, stride, padding, dilation, groups)


def _depthwise(name: str, kernel: Tensor) -> Tensor:
    check_tensors(name, kernel, axes=2)
    if kernel.shape[1] != 1:
        raise ShapeError(f"{name} takes a kernel with one input channel, (OC, 1, ...), not {kernel.shape}")
    return kernel


def _batched(name: str, rank: int, kernel: Tensor, x: Tensor) -> Tensor:
    check_tensors(name, kernel, x)
    if kernel.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(f"{name} takes a kernel and an input of {rank + 2} axes, not {kernel.shape} and {x.shape}")
    check_fixed(name, *kernel.shape, *x.shape[-rank - 1 :])
    return x if x.ndim == kernel.ndim else x[None]


def _convolve(
    name: str,
    rank: int,
    kernel: Tensor,
    x: Tensor,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    groups: int | None,
) -> Tensor:
    batch = _batched(name, rank, kernel, x)
    (outputs, per_group), (images, channels) = kernel.shape[:2], batch.shape[:2]
    groups = max(channels // max(per_group, 1), 1) if groups is None else whole_number("groups", groups)
    if groups < 1:
        raise ArgumentError(f"{name} needs at least one group, not {groups}")
    if (per_group * groups != channels and (channels or outputs)) or outputs % groups:
        raise ShapeError(f"{name}: a kernel of shape {kernel.shape} does not fit input {x.shape} in {groups} group(s)")
    patches = _patches(name, batch, kernel.shape[2:], stride, padding, dilation, im2col_type(kernel))
    places, depth = patches.shape[1:-1], patches.shape[-1] // groups
    patches = patches.reshape(images, math.prod(places), groups, depth).permute(0, 2, 1, 3)
    # Decoded once, a quantized kernel may have any shape, and the input is not rounded to int8.
    weights = kernel.astype(element_type(kernel)).reshape(groups, outputs // groups, depth)
    result = product(patches, weights).reshape(images, outputs, *places)  # from (N, groups, OC / groups, places)
    return result if batch is x else result[0]


def _per_axis(name: str, option: str, given: PerAxis, rank: int, lowest: int) -> list[int]:
    listed: Any = given if np.iterable(given) and not isinstance(given, str) else [given] * rank
    numbers = [whole_number(option, each) for each in listed]
    if len(numbers) != rank or not all(lowest <= number < LIMIT for number in numbers):
        raise ArgumentError(f"{name}: {option} must be one integer or {rank}, from {lowest} to 2^31, not {given}")
    return numbers


def _patches(
    name: str, x: Tensor, window: Sequence[int], stride: PerAxis, padding: PerAxis, dilation: PerAxis, dtype: DType
) -> Tensor:
    rank, (images, channels, *sizes) = len(window), x.shape
    strides, gaps = _per_axis(name, "stride", stride, rank, 1), _per_axis(name, "dilation", dilation, rank, 1)
    pads, places = _per_axis(name, "padding", padding, rank, 0), []
    for size, taps, step, pad, gap in zip(sizes, window, strides, pads, gaps, strict=True):
        if not taps or (size and not gap * (taps - 1) < size + 2 * pad < LIMIT):
            raise ShapeError(
                f"{name}: a window of {tuple(window)} with dilation {tuple(gaps)} does not fit sizes {tuple(sizes)} "
                f"with padding {tuple(pads)}"
            )
        places.append((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 if size else 0)
    columns = channels * math.prod(window)
    table = generated("taps", _tap, (rank + 1, columns), dtypes.I32, x._ref.node.device, [*window, *gaps, *pads])
    return index_map("im2col", _seen, (images, *places, columns), dtype, x, indices=[table], scalars=strides)


def _tap(at: Sequence[Value], *options: Value) -> Value:
    """Each column's channel, then its offset along each axis. Dividing once here spares doing it at every place."""
    (which, column), rank = at, len(options) // 3
    window, gaps, pads = options[:rank], options[rank:-rank], options[-rank:]
    found, *taps = unravel(column, (0, *window))
    for axis, (tap, gap, pad) in enumerate(zip(taps, gaps, pads, strict=True)):
        found = lang.select(which.eq(axis + 1), tap * gap - pad, found)
    return found


def _seen(at: Sequence[Value], x: Operand, table: Operand, *strides: Value) -> Value:
    image, *place, column = at
    channel, *offsets = (lang.index(table[row, column]) for row in range(len(at) - 1))
    points = [i * step + offset for i, step, offset in zip(place, strides, offsets, strict=True)]
    bounds = [(point >= 0) & (point < size) for point, size in zip(points, x.shape[2:], strict=True)]
    inside = functools.reduce(operator.and_, bounds)
    return lang.select(inside, x[image, channel, *(lang.select(inside, point, 0) for point in points)].cast(F32), 0.0)
