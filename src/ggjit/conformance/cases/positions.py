"""Relative positions and timestep embeddings."""

import math
from collections.abc import Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, moved
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, integers, normal


def _distances(a: Array, qh: int, kh: int) -> Array:
    return np.array([[a[i - j + kh - 1] for j in range(kh)] for i in range(qh)], a.dtype)


def _added(a: Array, pw: Array, ph: Array) -> Near:
    terms = ph.repeat(pw.shape[-1], -1).reshape(a.shape), np.tile(pw, pw.shape[-1]).reshape(a.shape), a
    return Near(np.sum(terms, 0), 2 * U * np.abs(terms).sum(0))


def relative_cases() -> Iterator[Case]:
    for level, side, width in ((TINY, 3, 5), (QUICK, 14, 64), (TINY, 2, 0)):
        table = Input((2 * side - 1, width), "f16")
        yield moved("GET_REL_POS", level, ops.get_rel_pos, _distances, table, qh=side, kh=side)
    yield moved("GET_REL_POS", FULL, ops.get_rel_pos, _distances, Input((9, 11), view="transposed"), qh=5, kh=5)

    def squares(batch: int, rows: int, side: int) -> list[Input]:
        return [Input((batch, rows * 2, side * side)), *[Input((batch, rows, 2, side))] * 2]

    for level, batch, rows in ((TINY, 1, 1), (QUICK, 3, 7), (TINY, 0, 2)):
        yield computed("ADD_REL_POS", level, ops.add_rel_pos, _added, *squares(batch, rows, 5))
    viewed = Input((6, 37 * 37), "f16", "transposed"), Input((2, 3, 37), view="sliced"), Input((2, 3, 37), "bf16")
    yield computed("ADD_REL_POS", FULL, ops.add_rel_pos, _added, *viewed, gives="f16")
    for by in (1, 2):
        yield differentiated("ADD_REL_POS", FULL, ops.add_rel_pos, _added, *squares(2, 1, 5), by=by)


def _embedded(timesteps: Array, dim: int, max_period: float = 10000) -> Near:
    exponents = -math.log(max_period) * np.arange(dim // 2) / max(dim // 2, 1)
    angles, zero = timesteps[..., None] * np.exp(exponents), np.zeros((*timesteps.shape, dim % 2))
    # An exponent's two roundings are a relative error in the angle, beside that of exp and of the product.
    slack = np.abs(angles) * (2 * U * np.abs(exponents) + 3e-7 + U) + 1e-6
    return Near(np.concatenate([np.cos(angles), np.sin(angles), zero], -1), np.concatenate([slack, slack, zero], -1))


def timestep_cases() -> Iterator[Case]:
    run = ops.timestep_embedding
    for level, count, dim in ((TINY, 2, 7), (TINY, 0, 4), (TINY, 2, 1), (QUICK, 5, 321)):
        yield computed("TIMESTEP_EMBEDDING", level, run, _embedded, Input((count,), fill=normal(300)), dim=dim)
    steps = Input((2, 3), "i32", "transposed", integers(0, 999))
    yield computed("TIMESTEP_EMBEDDING", FULL, run, _embedded, steps, dim=20, max_period=100)
