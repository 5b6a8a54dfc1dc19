"""Convolutions of one, two and three axes, and their transposes.

Kernels are (OC, IC / groups, *window) and inputs (N, IC, *sizes), or (IC, *sizes) alone. `stride`, `padding` and
`dilation` are one integer, or one for each axis of the window. As in PyTorch, the kernel is not flipped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ggjit import dtypes
from ggjit.dtypes import BlockFormat, DType
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.graph import Read, Schedule
from ggjit.kernels.conv import implicit_gemm
from ggjit.kernels.conv.im2col import CHANNEL_VECTORS, depthwise, depthwise_channels_last
from ggjit.ops.core.checks import as_shape, check_fixed, check_tensors, whole_number
from ggjit.ops.core.conv_geometry import (
    Axis,
    PerAxis,
    along_rows,
    apply_windowed,
    fold,
    geometry,
    places_of,
    stage_input,
    taps_of,
    unfold,
)
from ggjit.ops.core.define import apply, element_type, float_type, with_gradient
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.ops.views import transpose

CONVOLVE = Schedule("convolve", implicit_gemm.convolve, has_epilogue=True)
MAX_DEPTHWISE_OUTPUTS = 4  # for one input channel: up to here most of a tile of CONVOLVE would be wasted


def im2col_type(kernel: Tensor) -> DType:
    """The type that a convolution rounds its input to. Only a kernel that is f16 itself may narrow it."""
    return dtypes.F16 if kernel.dtype is dtypes.F16 else dtypes.F32


def im2col(
    kernel: Tensor,
    x: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dtype: str | DType | None = None,
) -> Tensor:
    """(OC, IC, *window), (N, IC, *sizes) -> (N, *places, IC * prod(window)): the input under each window.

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
    patches = unfold(batch, geometry("im2col", batch.shape[2:], kernel.shape[2:], stride, padding, dilation), kind)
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


def conv_transpose_1d(
    kernel: Tensor, x: Tensor, stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1
) -> Tensor:
    """(IC, OC, K), (N, IC, L) -> (N, OC, (L - 1) * stride + (K - 1) * dilation + 1 - 2 * padding) in f32.

    x[n, i, l] * kernel[i, o, k] is added to result[n, o, l * stride + k * dilation - padding]. As in ggml, the input
    is not rounded, whatever the kernel's type.
    """
    return _transposed("conv_transpose_1d", 1, kernel, x, stride, padding, dilation)


def conv_transpose_2d(
    kernel: Tensor, x: Tensor, stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1
) -> Tensor:
    """(IC, OC, KH, KW), (N, IC, H, W) -> (N, OC, OH, OW) in f32: `conv_transpose_1d` along both axes."""
    return _transposed("conv_transpose_2d", 2, kernel, x, stride, padding, dilation)


def col2im_1d(x: Tensor, stride: int, oc: int, padding: int = 0) -> Tensor:
    """(..., T, oc * K) -> (..., oc, (T - 1) * stride + K - 2 * padding): overlaps and adds the columns of a matmul.

    x[t, c * K + k] is added to result[c, t * stride + k - padding]. f16 and bf16 keep their type; others give f32.
    """
    check_tensors("col2im_1d", x, axes=2)
    check_fixed("col2im_1d", *x.shape[-2:])
    (*lead, places, columns), oc = x.shape, whole_number("oc", oc)
    if oc < 1 or columns % oc:
        raise ShapeError(f"col2im_1d: the rows of shape {x.shape} do not divide into {oc} channels")
    axes = geometry("col2im_1d", [places], [columns // oc], stride, padding, transposed=True)
    return fold(transpose(x).reshape(*lead, oc, columns // oc, places), axes, float_type(x))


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
    (outputs, per_group), channels = kernel.shape[:2], batch.shape[1]
    groups = max(channels // max(per_group, 1), 1) if groups is None else whole_number("groups", groups)
    if groups < 1:
        raise ArgumentError(f"{name} needs at least one group, not {groups}")
    if (per_group * groups != channels and (channels or outputs)) or outputs % groups:
        raise ShapeError(f"{name}: a kernel of shape {kernel.shape} does not fit input {x.shape} in {groups} group(s)")
    axes = geometry(name, batch.shape[2:], kernel.shape[2:], stride, padding, dilation)
    weights = kernel.reshape(outputs, per_group * taps_of(axes))
    result = _differentiable(name, weights, batch, axes, groups, im2col_type(kernel))
    return result if batch is x else result[0]


def _transposed(
    name: str, rank: int, kernel: Tensor, x: Tensor, stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> Tensor:
    batch = _batched(name, rank, kernel, x)
    if kernel.shape[0] != batch.shape[1]:
        raise ShapeError(f"{name}: a kernel of shape {kernel.shape}, (IC, OC, ...), does not fit input {x.shape}")
    axes = geometry(name, batch.shape[2:], kernel.shape[2:], stride, padding, dilation, transposed=True)
    result = _transposed_conv(name, kernel.reshape(kernel.shape[0], math.prod(kernel.shape[1:])), batch, axes, 1)
    return result if batch is x else result[0]


def _transposed_conv(name: str, weights: Tensor, x: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    """The transpose of a convolution: a 1x1 convolution gives each tap's term, and col2im adds the terms up."""
    (outputs, depth), places, taps = weights.shape, places_of(axes), taps_of(axes)
    transposed = transpose(weights.reshape(groups, outputs // groups, depth)).reshape(groups * depth, outputs // groups)
    row = x.reshape(*x.shape[:2], math.prod(places))
    shares = _differentiable(name, transposed, row, [Axis(row.shape[2], row.shape[2])], groups, dtypes.F32)
    return fold(shares.reshape(x.shape[0], groups * depth // taps, taps, *places), axes)


def _differentiable(name: str, weights: Tensor, x: Tensor, axes: Sequence[Axis], groups: int, dtype: DType) -> Tensor:
    """(OC, IC / groups * taps), (N, IC, *sizes) -> (N, OC, *places), with the input rounded to `dtype`."""
    (outputs, depth), columns = weights.shape, x.shape[0] * math.prod(places_of(axes))

    def of_weights(g: Tensor) -> Tensor:
        patches = unfold(x, axes, dtype).reshape(columns, groups, depth).permute(1, 2, 0)
        by_channel = g.permute(1, 0, *range(2, g.ndim)).reshape(groups, outputs // groups, columns)
        return mul_mat_as_stored(patches, by_channel).reshape(outputs, depth)

    def of_x(g: Tensor) -> Tensor:
        return _transposed_conv(name, weights, g, axes, groups)

    return with_gradient(name, _convolved(weights, x, axes, groups, dtype), (weights, of_weights), (x, of_x))


def _convolved(weights: Tensor, x: Tensor, axes: Sequence[Axis], groups: int, dtype: DType) -> Tensor:
    (outputs, depth), images, places = weights.shape, x.shape[0], places_of(axes)
    shape, caps = as_shape((images, outputs, *places)), x._ref.node.device.caps
    if 0 in shape:
        return apply(CONVOLVE, shape, dtypes.F32, [(weights, Read.STORED), (x, Read.STORED)])
    decoded = weights.astype(element_type(weights))
    if groups == x.shape[1] and outputs <= MAX_DEPTHWISE_OUTPUTS * groups:
        return _by_channel(decoded, x, axes, dtype)
    if math.prod(places) == 1:  # no tile would be filled
        patches = unfold(x, axes, dtype).reshape(images, groups, depth).permute(1, 0, 2)
        by_group = mul_mat_as_stored(decoded.reshape(groups, outputs // groups, depth), patches)
        return by_group.permute(1, 0, 2).reshape(shape)
    # A CPU decodes a weight once for many places. The input is never rounded to int8.
    is_packed = isinstance(weights.dtype, BlockFormat) and weights._ref.view.keeps_blocks(weights.dtype.block)
    source = stage_input(x, axes, dtype, groups, adjacent=True)
    inputs = [
        (along_rows(each), Read.STORED) for each in (weights if is_packed and caps.lanes > 1 else decoded, source.rows)
    ]
    return apply(CONVOLVE, shape, dtypes.F32, inputs, source.lengths, indices=[source.offsets])


def _by_channel(weights: Tensor, x: Tensor, axes: Sequence[Axis], dtype: DType) -> Tensor:
    """A depthwise convolution. An input whose channels are adjacent gives such a result, as in ggml."""
    (images, channels), places, inner = x.shape[:2], places_of(axes), range(2, x.ndim)
    enough = CHANNEL_VECTORS * x._ref.node.device.caps.lanes
    if x._ref.view.strides[1] == 1 and weights.shape[0] == channels >= enough:
        xs, shape = [along_rows(transpose(weights)), x.permute(0, *inner, 1).astype(dtype)], (images, *places, channels)
        result = apply_windowed("depthwise", depthwise_channels_last, shape, dtypes.F32, xs, axes)
        return result.permute(0, -1, *(axis - 1 for axis in inner))
    xs, shape = [weights, along_rows(x.astype(dtype))], (images, weights.shape[0], *places)
    return apply_windowed("depthwise", depthwise, shape, dtypes.F32, xs, axes)
