"""NumPy's reductions and scans that ggml lacks, `layer_norm`, and softmax along an axis.

`axis` is an axis, a tuple of them, or None for all. With `keepdims`, the axes that are reduced stay, with size 1.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from typing import Any

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph.dims import product
from ggjit.kernels.core.expressions import FUNCTIONS, REDUCTIONS
from ggjit.kernels.core.operands import Column, Row, narrowed
from ggjit.lang import Value
from ggjit.ops.arithmetic import div
from ggjit.ops.constants import full
from ggjit.ops.copies import concat
from ggjit.ops.core.checks import Axes, as_axes, as_axis, check_fixed, check_tensors, real, whole_number
from ggjit.ops.core.creation import as_tensor
from ggjit.ops.core.define import float_type, row_map, with_gradient
from ggjit.ops.core.elementwise import own_type
from ggjit.ops.core.replay import replayed
from ggjit.ops.core.tensor import Tensor, detached, torch_keywords
from ggjit.ops.elementary import isfinite, isnan
from ggjit.ops.logic import truth, where
from ggjit.ops.norms import norm, soft_max, softmax_terms
from ggjit.ops.reductions import cumsum, mean, reduced_shape, sum, sum_rows, sum_type
from ggjit.ops.shapes import along, broadcast_to, flatten, moveaxis
from ggjit.ops.unary import exp, log, sqrt


def _over(name: str, of_rows: Callable[[str, Tensor], Tensor], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Applies a reduction from (..., K) to (..., 1) over any axes."""
    check_tensors(name, x)
    axes = sorted(as_axes(axis, x))
    kept = [at for at in range(x.ndim) if at not in axes]
    rows = x.permute(*kept, *axes).reshape(*(x.shape[at] for at in kept), product(tuple(x.shape[at] for at in axes)))
    return of_rows(name, rows).reshape(reduced_shape(x, axes, keepdims))


def _peak(row: Row, name: str) -> Value:
    combine, neutral = REDUCTIONS[f"row_{name[-3:]}"]
    return row.reduce(row.__getitem__, combine, lang.const(neutral(row.type.register), row.type.register))


def _column(name: str, body: Callable[[Row], Value], dtype: dtypes.DType, rows: Tensor) -> Tensor:
    def formula(row: Row) -> Column:
        value = body(row)
        return lambda _: value

    if rows.shape[-1] == 0 and name != "prod":
        raise ShapeError(f"{name} has no result over an empty axis")
    return row_map(name, formula, (*rows.shape[:-1], 1), dtype, rows, reduces=True)


def _extreme(name: str, rows: Tensor) -> Tensor:
    peak = detached(_column(name, lambda row: _peak(row, name), own_type(rows), rows))

    def rule(g: Tensor) -> Tensor:
        chosen = (rows == peak) | isnan(rows)
        return where(chosen, g / sum_rows(chosen), 0.0)

    return with_gradient(name, peak, (rows, rule))


@replayed
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Equals share the gradient."""
    return _over("max", _extreme, x, axis, keepdims)


@replayed
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Equals share the gradient."""
    return _over("min", _extreme, x, axis, keepdims)


def _first_extreme(name: str, rows: Tensor) -> Tensor:
    def body(row: Row) -> Value:
        peak, none = _peak(row, name), lang.const((1 << 31) - 1, lang.I32)

        def place(j: Value) -> Value:
            found = FUNCTIONS["eq"](row[j], peak)
            return lang.select(found | lang.is_nan(row[j]) if row.type.is_float else found, narrowed(j), none)

        return row.reduce(place, lang.minimum, none)

    if isinstance(rows.shape[-1], int) and rows.shape[-1] >= 1 << 31:
        raise ShapeError(f"{name} gives i32 indices, too few for {rows.shape[-1]} elements")
    return _column(name, body, dtypes.I32, rows)


@replayed
def first_argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The i32 index of the first largest element, or of the first NaN. With no axis it counts in row-major order."""
    return _over("argmax", _first_extreme, x, axis if axis is None else whole_number("an axis", axis), keepdims)


@torch_keywords
@replayed
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The i32 index of the first smallest element, or of the first NaN. With no axis it counts in row-major order."""
    return _over("argmin", _first_extreme, x, axis if axis is None else whole_number("an axis", axis), keepdims)


def _product(name: str, rows: Tensor) -> Tensor:
    def body(row: Row) -> Value:
        return row.reduce(row.__getitem__, operator.mul, lang.const(1, row.type.register))

    def rule(g: Tensor) -> Tensor:
        """The product of the others, which dividing by the element itself would miss at a zero."""
        before, after = (cumulative_prod(each, -1, include_initial=True)[..., :-1] for each in (rows, rows[..., ::-1]))
        return g * before * after[..., ::-1]

    return with_gradient(name, _column(name, body, sum_type(rows), rows), (rows, rule))


def _converted(name: str, x: Tensor, dtype: Any) -> Tensor:
    check_tensors(name, x)
    return x if dtype is None else x.astype(dtype)


@torch_keywords
@replayed
def prod(x: Tensor, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product, in `dtype` or in the type that `sum` gives."""
    return _converted("prod", _over("prod", _product, _converted("prod", x, dtype), axis, keepdims), dtype)


@replayed
def count_nonzero(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not 0."""
    check_tensors("count_nonzero", x)
    return sum(truth(x, x), axis, dtypes.I64 if isinstance(x.size, int) and x.size >= 1 << 31 else None, keepdims)


@torch_keywords
@replayed
def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is not 0."""
    return count_nonzero(x, axis, keepdims) > 0


@torch_keywords
@replayed
def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is 0."""
    check_tensors("all", x)
    return count_nonzero(x == 0, axis, keepdims) == 0


@replayed
def var(x: Tensor, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The sum of squared deviations from the mean, over their count less `correction`, which NumPy calls `ddof`."""
    check_tensors("var", x)
    deviations = x - mean(x, axis, keepdims=True)
    count: Any = product(tuple(x.shape[at] for at in as_axes(axis, x)))
    if lost := real("correction", correction) or real("ddof", ddof):
        check_fixed("var with a correction", count)
        count = builtins.max(count - lost, 0)
    return div(sum(deviations * deviations, axis, keepdims=keepdims), count)


@replayed
def std(x: Tensor, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. As in torch, its gradient is 0 where all elements are equal."""
    variance = var(x, axis, correction=correction, ddof=ddof, keepdims=keepdims)
    return sqrt(where(variance == 0, 0.0, variance))


def _with_initial(x: Tensor, axis: int, number: int) -> Tensor:
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return concat([full(shape, number, x.dtype, x._ref.node.device), x], axis)


def _scanned(name: str, x: Tensor, axis: int | None, dtype: Any) -> tuple[Tensor, int]:
    x = _converted(name, x, dtype)
    return (flatten(x), 0) if axis is None else (x, as_axis(axis, x))


def cumulative_sum(x: Tensor, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """Running sums along an axis, or of the flattened tensor. `include_initial` starts them with 0."""
    x, axis = _scanned("cumulative_sum", x, axis, dtype)
    x = cumsum(x, axis, dtype)
    return _with_initial(x, axis, 0) if include_initial is True else x


def cumulative_prod(x: Tensor, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """Running products along an axis, or of the flattened tensor. `include_initial` starts them with 1."""
    x, axis = _scanned("cumulative_prod", x, axis, dtype)
    check_fixed("cumulative_prod", size := x.shape[axis])
    x = x.astype(sum_type(x))
    for reach in (1 << power for power in range(builtins.max(size - 1, 0).bit_length())):
        head, tail, earlier = (along(x, axis, key) for key in (slice(reach), slice(reach, None), slice(-reach)))
        x = concat([head, tail * earlier], axis)
    return _converted("cumulative_prod", _with_initial(x, axis, 1) if include_initial is True else x, dtype)


def diff(x: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """Each element less the one before it along an axis, `n` times over. `prepend` and `append` are joined on first."""
    check_tensors("diff", x)
    axis = as_axis(axis, x)
    if (n := whole_number("n", n)) < 0:
        raise ArgumentError(f"diff: n cannot be negative, as {n} is")
    parts = [as_tensor(each, x) for each in (prepend, x, append) if each is not None]
    if n and len(parts) > 1:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concat([each if each.ndim else broadcast_to(each, edge) for each in parts], axis)
    check_fixed("diff", x.shape[axis])
    for _ in range(builtins.min(n, x.shape[axis])):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later != earlier if x.dtype is dtypes.BOOL else later - earlier
    return x


@torch_keywords
@replayed
def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) in f32, without overflow on the way."""
    peak = detached(max(x := _converted("logsumexp", x, dtypes.F32), axis, keepdims=True))
    peak = where(isfinite(peak), peak, 0.0)
    return (log(sum(exp(x - peak), axis, keepdims=True)) + peak).reshape(reduced_shape(x, as_axes(axis, x), keepdims))


@replayed
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`norm(x, eps) * weight + bias`, over the last axis."""
    check_tensors("layer_norm(x, weight, bias)", x, *(each for each in (weight, bias) if each is not None))
    scaled = norm(x, eps) if weight is None else norm(x, eps) * weight
    return scaled if bias is None else scaled + bias


@torch_keywords
@replayed
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`soft_max` along any axis."""
    return moveaxis(soft_max(moveaxis(x, axis, -1)), -1, axis)


@torch_keywords
@replayed
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """log(softmax(x)) along an axis, which stays finite where the softmax is too small for a float."""
    rows = moveaxis(x, axis, -1)

    def body(row: Row) -> Column:
        peak = row.max(row.f32)
        log_total = lang.log(row.sum(lambda j: lang.exp(row.f32(j) - peak)))
        return lambda j: lang.opaque(row.f32(j) - peak) - log_total

    def backwards(g: Row, row: Row) -> Column:
        weight, factor = softmax_terms(row, row.f32)
        factor *= g.sum(g.f32)
        return lambda j: g.f32(j) - weight(j) * factor

    def rule(g: Tensor) -> Tensor:
        return row_map("log_softmax_back", backwards, rows.shape, dtypes.F32, g, rows, reduces=True)

    result = row_map("log_softmax", body, rows.shape, float_type(x), rows, reduces=True)
    return moveaxis(with_gradient("log_softmax", result, (rows, rule)), -1, axis)
