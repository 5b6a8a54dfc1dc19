"""Triangular systems, at the shape of a chunked delta rule."""

from collections.abc import Iterator

import numpy as np

import ggjit as gg
from op_cases import Case, random


def cases() -> Iterator[Case]:
    yield Case(
        "SOLVE_TRI",
        "64 x 64, 64 columns, 128 matrices",
        lambda: [random(4, 32, 64, 64, deviation=0.1) + gg.tensor(np.eye(64), "f32"), random(4, 32, 64, 64)],
        gg.solve_tri,
        lambda g, a, b: g.solve_tri(a, b, 1, 1, 0),
    )
