"""Triangular systems."""

from collections.abc import Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, specialized, summed
from ggjit.conformance.formats import Array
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


def cases() -> Iterator[Case]:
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
