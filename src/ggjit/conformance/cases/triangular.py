"""`solve_tri`, `tri` and `diag`."""

from collections.abc import Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, moved, specialized, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, Shape


def _dominant(rng: np.random.Generator, shape: Shape) -> Array:
    """Well conditioned, with numbers in both triangles."""
    diagonal = rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)
    return np.where(np.eye(shape[-1], dtype=bool), diagonal, rng.normal(0, 1, shape) / max(shape[-1], 1))


def _solved(a: Array, b: Array, left: bool = True, lower: bool = True, uni: bool = False) -> Near:
    size = a.shape[-1]
    a = np.where(np.eye(size, dtype=bool) & uni, 1, np.tril(a) if lower else np.triu(a))
    inverse = np.linalg.inv(a)
    x = inverse @ b if left else b @ inverse
    # Substitution solves exactly a system whose matrix is off by the rounding of a row's sum.
    spread = np.abs(inverse) @ np.abs(a) @ np.abs(x) if left else np.abs(x) @ np.abs(a) @ np.abs(inverse)
    return Near(x, summed(size, spread) + 4 * U * spread)


def solve_tri_cases() -> Iterator[Case]:
    def square(*shape: int) -> Input:
        return Input((*shape, shape[-1]), fill=_dominant)

    for level, (batch, size, columns) in (
        (TINY, (2, 5, 11)),
        (TINY, (1, 1, 1)),
        (TINY, (2, 0, 3)),
        (QUICK, (3, 70, 301)),
    ):
        yield computed("SOLVE_TRI", level, ops.solve_tri, _solved, square(batch, size), Input((batch, size, columns)))
    yield computed("SOLVE_TRI", FULL, ops.solve_tri, _solved, square(9), Input((9, 43), "f16", "sliced"), lower=False)
    for lower in (False, True):
        inputs = square(2, 3, 9), Input((2, 3, 43, 9))
        yield computed("SOLVE_TRI", FULL, ops.solve_tri, _solved, *inputs, left=False, lower=lower, uni=lower)
    inputs = square(3, 16), Input((3, 16, 32))
    yield computed("SOLVE_TRI", FULL, specialized(ops.solve_tri, 0, 1), _solved, *inputs, uni=True, note="compiled")


def _triangle(x: Array, type: str) -> Array:
    gap = int(not type.endswith("diag"))
    return np.triu(x, gap) if type.startswith("upper") else np.tril(x, -gap)


def _diagonals(x: Array) -> Array:
    return np.where(np.eye(x.shape[-1], dtype=bool), x, np.zeros((), x.dtype))


def tri_and_diag_cases() -> Iterator[Case]:
    for type in ("upper_diag", "upper", "lower_diag", "lower"):
        yield moved("TRI", TINY, ops.tri, _triangle, Input((2, 19, 19)), type=type)
        yield moved("TRI", FULL, ops.tri, _triangle, Input((5, 70), "f16", "transposed"), type=type)
    yield differentiated("TRI", FULL, ops.tri, _triangle, Input((2, 3, 3)), type="upper")
    for level, x in ((TINY, Input((2, 1, 19))), (TINY, Input((2, 1, 0))), (FULL, Input((70,), "i16", "stepped"))):
        yield moved("DIAG", level, ops.diag, _diagonals, x)
