"""Sums, norms and softmax: a reduction over each row, then a function of the row's elements."""

from __future__ import annotations

from ggjit import dtypes, lang
from ggjit.errors import ShapeError
from ggjit.kernels.operands import Column, Row
from ggjit.lang import F32, Value
from ggjit.ops.core import Tensor
from ggjit.ops.define import (
    broadcast_shapes,
    check_tensors,
    element_type,
    float_type,
    real,
    row_map,
    spread,
    with_gradient,
)

SUM_TYPES = {each.register: each for each in (dtypes.F32, dtypes.F64, dtypes.I32, dtypes.I64)}


def sum_rows(x: Tensor) -> Tensor:
    """(..., K) -> (..., 1). Types narrower than 32 bits are summed in, and become, f32 or i32."""
    check_tensors("sum_rows", x, axes=1)
    register = element_type(x).register

    def body(row: Row) -> Column:
        total = row.sum(row.__getitem__, register)
        return lambda _: total

    shape = x.shape
    result = row_map("sum_rows", body, (*shape[:-1], 1), SUM_TYPES[register], x, reduces=True)
    return with_gradient("sum_rows", result, (x, lambda g: spread(g, shape)))


def sum(x: Tensor) -> Tensor:
    """The sum of all elements, as a tensor of no axes."""
    check_tensors("sum", x)
    rows = sum_rows(x) if x.ndim > 1 else x
    return sum_rows(rows.reshape(rows.size)).reshape(())


def _sum_of_squares(row: Row) -> Value:
    return row.sum(lambda j: row.f32(j) * row.f32(j))


def rms_norm(x: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x²) + eps), over the last axis."""
    check_tensors("rms_norm", x, axes=1)

    def body(row: Row, eps: Value) -> Column:
        factor = 1.0 / lang.sqrt(_sum_of_squares(row) / row.size.cast(F32) + eps)
        return lambda j: row.f32(j) * factor

    return row_map("rms_norm", body, x.shape, float_type(x), x, scalars=[real("eps", eps)], reduces=True)


def l2_norm(x: Tensor, eps: float) -> Tensor:
    """x / max(sqrt(sum(x²)), eps), over the last axis."""
    check_tensors("l2_norm", x, axes=1)

    def body(row: Row, eps: Value) -> Column:
        factor = 1.0 / lang.maximum(eps, lang.sqrt(_sum_of_squares(row)))
        return lambda j: row.f32(j) * factor

    return row_map("l2_norm", body, x.shape, float_type(x), x, scalars=[real("eps", eps)], reduces=True)


def soft_max(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """softmax(x * scale + mask) over the last axis. `mask` broadcasts to `x`. A wholly masked row gives zeros."""
    masks = [] if mask is None else [mask]
    check_tensors("soft_max", x, *masks, axes=1)
    if mask is not None and broadcast_shapes("soft_max", x.shape, mask.shape) != x.shape:
        raise ShapeError(f"soft_max: a mask of shape {mask.shape} does not broadcast to {x.shape}")

    def body(row: Row, *rest: Row | Value) -> Column:
        *masks, scale = rest

        def score(j: Value) -> Value:
            assert isinstance(scale, Value)
            scaled = row.f32(j) * scale
            return scaled + masks[0].f32(j) if masks and isinstance(masks[0], Row) else scaled

        peak = row.max(score)
        total = row.sum(lambda j: lang.exp(score(j) - peak))
        factor = lang.select(total.eq(0.0), 0.0, 1.0 / total)
        return lambda j: lang.exp(score(j) - peak) * factor

    operands = [x, *(spread(each, x.shape) for each in masks)]
    return row_map("soft_max", body, x.shape, float_type(x), *operands, scalars=[real("scale", scale)], reduces=True)
