"""Triangular systems of equations."""

from __future__ import annotations

from ggjit import dtypes
from ggjit.errors import ShapeError
from ggjit.graph import Read, Schedule
from ggjit.kernels.core.triangular import substitute
from ggjit.ops.core.define import apply, check_tensors, whole_number
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.views import transpose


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
