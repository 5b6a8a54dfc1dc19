"""Sorting and picking."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, computed, specialized
from ggjit.conformance.formats import Array
from ggjit.conformance.inputs import ODD, Fill, Input, Shape, cycled, integers
from ggjit.ops.sorting import last_argmax


def _chosen_from(*values: float) -> Fill:
    return lambda rng, shape: rng.choice(values, shape)


TIES = integers(-20, 20)
AWKWARD = _chosen_from(np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1)
LIMITS = _chosen_from(-(2**31), 2**31 - 1, 2**30, 2**30 + 1, -1, 0)  # the middle two are one number to an f32


def _order(x: Array, order: str = "asc") -> Near:
    return Near(np.argsort(x if order == "asc" else -x, -1, kind="stable"))


def argmax_cases() -> Iterator[Case]:
    def reference(x: Array) -> Near:
        last = x.shape[-1] - 1 - _order(x[..., ::-1], "desc").values[..., 0]
        return Near(np.where(np.isnan(x).all(-1), 0, last))

    for level, x in (
        (TINY, Input(ODD)),
        (TINY, Input((2, 1))),
        (TINY, Input((0, 5))),
        (TINY, Input((9, 3), fill=AWKWARD)),
        (TINY, Input((2, 37), fill=cycled([np.nan] * 50 + [-np.inf]))),
        (QUICK, Input((70, 257), fill=TIES)),
        (QUICK, Input((2, 150001))),
        (FULL, Input((2, *ODD), "f16", "transposed", AWKWARD)),
        (FULL, Input((9, 5), "i32", fill=LIMITS)),
        (FULL, Input(ODD, "i64", fill=integers(2**60, 2**60 + 99))),
    ):
        yield computed("ARGMAX", level, last_argmax, reference, x, gives="i32")


def argsort_cases() -> Iterator[Case]:
    for order in ("asc", "desc"):
        for level, x in (
            (TINY, Input(ODD, fill=AWKWARD)),
            (TINY, Input((2, 1))),
            (TINY, Input((2, 0))),
            (QUICK, Input((5, 256), fill=TIES)),
            (QUICK, Input((2, 1283), fill=AWKWARD)),
            (QUICK, Input((2, 5003), fill=TIES)),
            (FULL, Input((2, 3, 300), "f16", "transposed")),
            (FULL, Input((3, 600), "i32", fill=LIMITS)),
            (FULL, Input((3, 300), "f64", fill=lambda rng, shape: 1 + 1e-12 * rng.normal(size=shape))),
        ):
            yield computed("ARGSORT", level, ops.argsort, _order, x, gives="i32", order=order)
    yield computed("ARGSORT", FULL, ops.argsort, _order, Input((1, 70001)), gives="i32")
    yield computed("ARGSORT", FULL, specialized(ops.argsort, 0), _order, Input((5, 60)), gives="i32", note="compiled")


def top_k_cases() -> Iterator[Case]:
    def reference(x: Array, k: int) -> Near:
        return Near(_order(x, "desc").values[..., :k])

    for level, x, k in (
        (TINY, Input(ODD, fill=AWKWARD), 30),
        (TINY, Input(ODD), 0),
        (TINY, Input(ODD), 37),
        (QUICK, Input((70, 128), fill=TIES), 8),
        (QUICK, Input((2, 5003), fill=TIES), 128),
        (QUICK, Input((2, 5003), fill=TIES), 1),
        (QUICK, Input((2, 1283)), 129),
        (QUICK, Input((2, 5003), fill=TIES), 700),
        (QUICK, Input((2, 300), fill=cycled([np.nan] * 59 + [-np.inf])), 9),
        (QUICK, Input((1, 1283), fill=cycled(np.arange(1283))), 40),
        (FULL, Input((1, 131101)), 40),
        (FULL, Input((2, 3, 300), "f16", "transposed"), 5),
        (FULL, Input((3, 300), "i32", fill=LIMITS), 100),
    ):
        yield computed("TOP_K", level, ops.top_k, reference, x, gives="i32", k=k)


def _kept(mask: Array, picks: Array, score: Any = None, blocks: Any = None, extra: Any = None) -> Near:
    result = np.full((*picks.shape[:-1], mask.shape[-1]), -np.inf)
    for at in np.ndindex(picks.shape[:-1]):
        row = mask[tuple(i % size for i, size in zip(at[picks.ndim - mask.ndim :], mask.shape, strict=False))]
        limit = len(blocks) if blocks is not None else len(row) if score is None else score.shape[-1]
        live = [p for p in picks[at] if 0 <= p < limit and (score is None or score[at][p] > -np.inf)]
        cells = [*(live if blocks is None else blocks[live].ravel()), *([] if extra is None else extra[at])]
        inside = [cell for cell in cells if 0 <= cell < len(row)]
        result[at][inside] = row[inside]
    return Near(result)


def top_k_mask_cases() -> Iterator[Case]:
    def ids(shape: Shape, limit: int, dtype: str = "i32") -> Input:
        """Some are out of range, and some come twice."""
        return Input(shape, dtype, fill=integers(-2, limit + 1), is_index=True)

    for level, mask, picks in (
        (TINY, ODD, (3, 9)),
        (TINY, ODD, (3, 0)),
        (TINY, (1, 37), (0, 9)),
        (QUICK, (2, 1001), (6, 300)),
    ):
        yield computed("TOP_K_MASK", level, ops.top_k_mask, _kept, Input(mask), ids(picks, mask[-1]))
    score = Input((4, 3, 10), fill=_chosen_from(-np.inf, np.nan, -1, 2))
    inputs = Input((2, *ODD), "f16", "sliced"), ids((4, 3, 9), 10), score, ids((10, 4), 37), ids((4, 3, 2), 37, "i64")
    yield computed("TOP_K_MASK", FULL, ops.top_k_mask, _kept, *inputs, gives="f16")
    yield computed("TOP_K_MASK", FULL, ops.top_k_mask, _kept, Input(ODD, view="transposed"), ids((4, 3, 9), 10), score)
