"""Positions other than rotary ones: Segment Anything's relative positions, and diffusion models' timesteps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.dtypes import Scalar
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Read, Schedule
from ggjit.kernels.core import relative_positions
from ggjit.kernels.core.operands import Column, Operand, Row
from ggjit.lang import F32, Value
from ggjit.ops.copies import cont
from ggjit.ops.core.checks import as_shape, check_fixed, check_tensors, real, whole_number
from ggjit.ops.core.define import apply, float_type, index_map, row_map, sum_to_shape, with_gradient
from ggjit.ops.core.tensor import Tensor


def get_rel_pos(a: Tensor, qh: int, kh: int) -> Tensor:
    """(2 * kh - 1, C) -> (qh, kh, C): result[i, j] = a[i - j + kh - 1], the row for the distance from key to query.

    `qh` must equal `kh`, as in ggml. The type is kept; a block format becomes f32.
    """
    check_tensors("get_rel_pos", a)
    qh, kh = whole_number("qh", qh), whole_number("kh", kh)
    if qh != kh or a.ndim != 2 or a.shape[0] != 2 * kh - 1:
        raise ShapeError(f"get_rel_pos needs qh = kh and a table of 2 * kh - 1 rows, not {qh}, {kh} and {a.shape}")
    width = a.shape[1]
    # With the table upside down, all of a query's rows are one run of it.
    flat = cont((a if isinstance(a.dtype, Scalar) else a.astype(dtypes.F32))[::-1]).reshape(a.size)

    def run(at: Sequence[Value], flat: Operand, last: Value, width: Value) -> Value:
        return flat[(last - at[0]) * width + at[1]]

    runs = index_map("get_rel_pos", run, (qh, kh * width), flat.dtype, flat, scalars=[kh - 1, width], moves=True)
    return runs.reshape(qh, kh, width)


def add_rel_pos(a: Tensor, pw: Tensor, ph: Tensor) -> Tensor:
    """(..., QH * QW, K * K) plus two (..., QH, QW, K): result[q, i * K + j] = a[q, i * K + j] + ph[q, i] + pw[q, j]."""
    check_tensors("add_rel_pos", a, axes=2)
    check_tensors("add_rel_pos", pw, ph, axes=3)
    check_fixed("add_rel_pos", pw.shape[-1])
    (*batch, rows, columns, side), own = pw.shape, pw.shape
    if pw.shape != ph.shape or a.shape != (*batch, rows * columns, side * side):
        raise ShapeError(f"add_rel_pos: pw {pw.shape} and ph {ph.shape} do not fit scores of shape {a.shape}")
    if 0 in a.shape:
        return a.astype(float_type(a))
    inputs = [(x.reshape(-1, x.shape[-1]), Read.STORED) for x in (a, pw, ph)]
    add = Schedule("add_rel_pos", relative_positions.add, (("side", side),))
    result = apply(add, inputs[0][0].shape, float_type(a), inputs).reshape(a.shape)

    def summed(g: Tensor, *kept: object) -> Tensor:
        squares = g.reshape(-1, side, side)
        return sum_to_shape(squares, as_shape((squares.shape[0], *kept))).reshape(own)

    rules = (a, lambda g: g), (pw, lambda g: summed(g, 1, side)), (ph, lambda g: summed(g, side, 1))
    return with_gradient("add_rel_pos", result, *rules)


def timestep_embedding(timesteps: Tensor, dim: int, max_period: float = 10000) -> Tensor:
    """(...) -> (..., dim) in f32: the cosines, then the sines, of timestep * max_period^(-j / half), for j below half.

    half is dim // 2, and an odd `dim` ends with a zero.
    """
    check_tensors("timestep_embedding", timesteps)
    dim, period = whole_number("dim", dim), real("max_period", max_period)
    if dim < 0 or not period > 0:
        raise ArgumentError(f"timestep_embedding takes a dim from 0 up and a positive max_period, not {dim}, {period}")

    def body(timestep: Row, half: Value, decay: Value) -> Column:
        time = timestep.f32(0)

        def element(j: Value) -> Value:
            j, count = j.cast(lang.I32), half.cast(lang.I32)
            rate = lang.exp(lang.select(j < count, j, j - count).cast(F32) * decay)
            sine, cosine = lang.sin_cos(lang.small_angle(time * rate))
            return lang.select(j < count, cosine, lang.select(j < count * 2, sine, 0.0))

        return element

    shape, scalars = as_shape((*timesteps.shape, dim)), [dim // 2, -math.log(period) / max(dim // 2, 1)]
    return row_map("timestep_embedding", body, shape, dtypes.F32, timesteps[..., None], scalars=scalars)
