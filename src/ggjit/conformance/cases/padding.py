"""Padding, rolling, and cutting an image into windows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, moved, specialized
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input


def _padded(x: Array, padding: list[Any], circular: bool = False) -> Array:
    pairs = [(0, 0)] * (x.ndim - len(padding)) + [each if isinstance(each, tuple) else (0, each) for each in padding]
    grown = np.pad(x, np.maximum(pairs, 0), "wrap" if circular else "constant")
    return grown[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in pairs)]


def _reflected(x: Array, p0: int, p1: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(p0, p1)], "reflect")


def pad_cases() -> Iterator[Case]:
    for circular in (False, True):
        for level, x, padding in (
            (TINY, Input((2, 3, 37)), [(1, 0), (2, 1), (3, 20)]),
            (TINY, Input((2, 3, 5)), [1, 13]),
            (TINY, Input((2, 4, 19)), [(-1, 1), (-2, -1)]),
            (QUICK, Input((2, 3, 4099)), [(4001, 77)]),
            (QUICK, Input((2, 301, 7)), [(1, 1), (1, 1)]),
            (FULL, Input((2, 3, 2, 70), "i16" if circular else "i64", "transposed"), [(1, 1), 2, 0, (5, 1)]),
        ):
            yield moved("PAD", level, ops.pad, _padded, x, padding=padding, circular=circular)
    yield moved("PAD", TINY, ops.pad, _padded, Input((2, 0, 5)), padding=[2, 1])
    yield moved(
        "PAD",
        FULL,
        specialized(lambda x: ops.pad(x, [(3, 2)]), 0),
        lambda x: _padded(x, [(3, 2)]),
        Input((3, 70), "f16"),
    )
    yield differentiated("PAD", FULL, ops.pad, _padded, Input((2, 3, 5)), padding=[(1, 2), (-1, 3)])
    for level, x, p0, p1 in (
        (TINY, Input((3, 37)), 36, 5),
        (TINY, Input((3, 1)), 0, 0),
        (QUICK, Input((2, 5003)), 200, 4100),
        (FULL, Input((2, 3, 150), "f16", "sliced"), 3, 149),
    ):
        yield moved("PAD_REFLECT_1D", level, ops.pad_reflect_1d, _reflected, x, p0=p0, p1=p1)


def roll_cases() -> Iterator[Case]:
    for level, x, shift, axis in (
        (TINY, Input((2, 3, 37)), (1, -2, 20), (0, 1, 2)),
        (TINY, Input((2, 3, 5)), -13, 2),
        (TINY, Input((2, 0, 5)), 1, 1),
        (QUICK, Input((2, 3, 9001)), (4500, 1), (-1, 0)),
        (FULL, Input((5, 70), "i8", "reversed"), (3, 67), (0, 1)),
    ):
        yield moved("ROLL", level, ops.roll, np.roll, x, shift=shift, axis=axis)


def _parted(x: Array, w: int) -> Array:
    padded = np.pad(x, [(0, -x.shape[0] % w), (0, -x.shape[1] % w), (0, 0)])
    return np.stack(
        [tile for band in np.split(padded, len(padded) // w) for tile in np.split(band, band.shape[1] // w, 1)]
    )


def _unparted(x: Array, w0: int, h0: int, w: int) -> Array:
    bands = [np.concatenate(band, 1) for band in np.split(x, -(-h0 // w))]
    return np.concatenate(bands)[:h0, :w0]


def window_cases() -> Iterator[Case]:
    for level, x, w in (
        (TINY, Input((5, 7, 19)), 3),
        (TINY, Input((4, 2, 1)), 2),
        (FULL, Input((5, 7, 3), "f16", "transposed"), 4),
    ):
        yield moved("WIN_PART", level, ops.win_part, _parted, x, w=w)
    for level, x in ((TINY, Input((6, 3, 3, 19))), (FULL, Input((6, 3, 3, 5), "i16", "reversed"))):
        yield moved("WIN_UNPART", level, ops.win_unpart, _unparted, x, w0=7, h0=5, w=3)
    yield differentiated("WIN_PART", FULL, ops.win_part, _parted, Input((3, 5, 2)), w=2)
    yield differentiated("WIN_UNPART", FULL, ops.win_unpart, _unparted, Input((6, 2, 2, 2)), w0=5, h0=3, w=2)
