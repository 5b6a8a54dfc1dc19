"""Diagonal and triangular matrices: `diag`, `tri` and `solve_tri`."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Read, Schedule
from ggjit.kernels.core.operands import Column, Operand
from ggjit.kernels.core.triangular import substitute
from ggjit.lang import Value
from ggjit.ops.constants import arange
from ggjit.ops.core.checks import as_shape, check_tensors, whole_number
from ggjit.ops.core.define import apply, element_type, index_map, with_gradient
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.logic import where
from ggjit.ops.views import transpose

# In the order of ggml's enum: which side of the diagonal is kept, and how far from it that begins.
TRIANGLES = {"upper_diag": (1, 0), "upper": (1, 1), "lower_diag": (-1, 0), "lower": (-1, 1)}


def diag(x: Tensor) -> Tensor:
    """(..., 1, N) or (N,) -> (..., N, N): matrices with each row of `x` on the diagonal, and zeros elsewhere."""
    check_tensors("diag", x, axes=1)
    if x.ndim > 1 and x.shape[-2] != 1:
        raise ShapeError(f"diag takes a shape (..., 1, N) or (N,), not {x.shape}")
    own, shape = x.shape, as_shape((*x.shape[:-2], x.shape[-1], x.shape[-1]))

    def row(outer: Sequence[Value], x: Operand) -> Column:
        bits = x[(*outer[:-1], 0, outer[-1])]
        return lambda column: lang.select(column.eq(outer[-1]), bits, 0)

    def diagonal(at: Sequence[Value], g: Operand) -> Value:
        return g[(*at[:-2], at[-1], at[-1])]

    rows = x.reshape(*own[:-2], 1, own[-1])
    result, flat = index_map("diag", row, shape, element_type(x), rows, moves=True, by_row=True), rows.shape
    return with_gradient(
        "diag", result, (rows, lambda g: index_map("diagonal", diagonal, flat, element_type(g), g, moves=True))
    )


def tri(x: Tensor, type: str = "lower_diag") -> Tensor:
    """(..., M, N) -> (..., M, N): one triangle of each matrix, and zeros elsewhere.

    "lower" keeps the elements with column < row and "upper" those with column > row. "lower_diag" and "upper_diag" keep
    the diagonal too.
    """
    check_tensors("tri", x, axes=2)
    if not isinstance(type, str) or type not in TRIANGLES:
        raise ArgumentError(f"tri's type is one of {', '.join(TRIANGLES)}, not {type!r}")

    def row(outer: Sequence[Value], x: Operand, side: Value, gap: Value) -> Column:
        values = x.row(outer)
        first = lang.select(side > 0, outer[-1] + gap, 0)
        stop = lang.select(side > 0, values.size, outer[-1] + 1 - gap)
        return lambda column: lang.select((column >= first) & (column < stop), values[column], 0)

    result = index_map("tri", row, x.shape, element_type(x), x, scalars=TRIANGLES[type], moves=True, by_row=True)
    return with_gradient("tri", result, (x, lambda g: tri(g, type)))


def _triangle(name: str, x: Tensor, k: int, side: int) -> Tensor:
    check_tensors(name, x, axes=2)
    rows, columns = (arange(size, device=x._ref.node.device) for size in x.shape[-2:])
    return where((columns - rows[:, None]) * side >= whole_number("k", k) * side, x, False)


def tril(x: Tensor, k: int = 0) -> Tensor:
    """Each matrix with zeros above its diagonal number `k`, which counts upwards from the main one."""
    return _triangle("tril", x, k, -1)


def triu(x: Tensor, k: int = 0) -> Tensor:
    """Each matrix with zeros below its diagonal number `k`, which counts upwards from the main one."""
    return _triangle("triu", x, k, 1)


def solve_tri(a: Tensor, b: Tensor, left: bool = True, lower: bool = True, uni: bool = False) -> Tensor:
    """(..., N, N), (..., N, M) -> the f32 x (..., N, M) with a @ x = b. Unless `left`: b (..., M, N), and x @ a = b.

    Only the lower triangle of `a` is read, or the upper one unless `lower`. With `uni` its diagonal is taken as ones.
    """
    check_tensors("solve_tri", a, b, axes=2)
    left, lower, uni = (bool(whole_number(*each)) for each in (("left", left), ("lower", lower), ("uni", uni)))
    size = b.shape[-2 if left else -1]
    if a.shape != (*b.shape[:-2], size, size):
        wanted = "(..., N, M)" if left else "(..., M, N)"
        raise ShapeError(f"solve_tri takes shapes (..., N, N) and {wanted}, not {a.shape} and {b.shape}")
    if not left:
        return transpose(solve_tri(transpose(a), transpose(b), True, not lower, uni))
    op = Schedule("solve_tri", substitute, (("lower", lower), ("unit", uni)))
    return apply(op, b.shape, dtypes.F32, [(a, Read.STORED), (b, Read.STORED)])
