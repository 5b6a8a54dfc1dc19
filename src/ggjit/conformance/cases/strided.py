"""`view`, `set`, `acc` and `cpy`, and copies that transpose."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, moved, specialized
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, Shape, eighths


def _places(shape: Shape, strides: Shape, offset: int) -> Array:
    return np.asarray(offset + np.tensordot(strides, np.indices(shape), 1))


def _viewed(x: Array, shape: Shape, strides: Shape, offset: int) -> Array:
    return np.asarray(x.reshape(-1)[_places(shape, strides, offset)])


def _set(a: Array, b: Array, strides: Shape, offset: int) -> Array:
    flat = a.flatten()
    flat[_places(b.shape, strides, offset)] = b
    return flat.reshape(a.shape)


def _acc(a: Array, b: Array, strides: Shape, offset: int) -> Near:
    flat, magnitude, places = a.flatten(), np.abs(a).flatten(), _places(b.shape, strides, offset)
    np.add.at(flat, places, b)
    np.add.at(magnitude, places, np.abs(b))
    return Near(flat.reshape(a.shape), 3 * U * magnitude.reshape(a.shape))


def view_cases() -> Iterator[Case]:
    for x, shape, strides, offset in (
        (Input((5, 37)), (4, 19), (40, 1), 3),
        (Input((5, 37)), (9, 20), (2, 1), 149),
        (Input((5, 37)), (3, 5), (0, -7), 184),
        (Input((5, 37), view="transposed"), (4, 19), (40, 1), 3),
        (Input((5, 37)), (0, 3), (99, 99), 0),
    ):
        yield moved("VIEW", TINY, ops.view, _viewed, x, shape=shape, strides=strides, offset=offset)
    yield moved("VIEW", FULL, ops.view, _viewed, Input((3, 96), "q4_0"), shape=(2, 64), strides=(128, 1), offset=32)


def write_cases() -> Iterator[Case]:
    for level, a, b, strides, offset in (
        (TINY, Input((5, 37)), Input((3, 19)), (40, 1), 3),
        (TINY, Input((5, 37)), Input((0, 19)), (40, 1), 3),
        (QUICK, Input((9, 5000)), Input((7, 4099)), (-5000, 1), 40001),
        (FULL, Input((5, 37), "i32", "transposed"), Input((2, 3, 4), "i32", "sliced"), (1, 50, 3), 7),
    ):
        yield moved("SET", level, ops.set, _set, a, b, strides=strides, offset=offset)
        yield computed("ACC", level, ops.acc, _acc, a, b, gives=a.dtype, strides=strides, offset=offset)
    a, b = Input((5, 37), "f16"), Input((3, 19), view="transposed")
    yield computed("ACC", FULL, ops.acc, _acc, a, b, gives="f16", strides=(37, 1), offset=5)
    yield computed(
        "ACC", FULL, ops.acc, _acc, Input((30,)), Input((4, 9)), strides=(4, 1), offset=2, note="overlapping"
    )

    a, b = Input((3, 96), "q8_0"), Input((2, 64), fill=eighths(32))
    yield computed("SET", FULL, ops.set, _set, a, b, gives="q8_0", strides=(96, 1), offset=128)


def _copied(a: Array, b: Array, key: Any = ...) -> Array:
    result = b.copy()
    result[key] = a.reshape(result[key].shape)
    return result


def cpy_cases() -> Iterator[Case]:
    yield computed("CPY", TINY, ops.cpy, _copied, Input((3, 38)), Input((2, 57), "f16"), gives="f16")
    a, b = Input((70, 19)), Input((21, 90), "f16")
    yield computed(
        "CPY",
        FULL,
        lambda a, b, key: ops.cpy(a.T, b, key),
        lambda a, b, key: _copied(a.T, b, key=key),
        a,
        b,
        gives="f16",
        key=np.s_[1:20, 7:77],
    )
    yield moved("CPY", FULL, ops.cpy, _copied, Input((2, 64), "q4_0", "sliced"), Input((4, 32), "q4_0"))
    for level, x in (
        (TINY, Input((17, 19), view="transposed")),
        (QUICK, Input((133, 70), view="transposed")),
        (FULL, Input((33, 3, 65), "i64", "transposed")),
    ):
        yield moved("CONT", level, ops.cont, np.asarray, x)
    for rows in (3, 40):
        turned = specialized(lambda x: ops.cont(x.T), 0)
        yield moved("CONT", FULL, turned, np.transpose, Input((rows, 35), "f16"), note="transposed, compiled")


def gradient_cases() -> Iterator[Case]:
    x, small = Input((3, 5)), Input((2, 3))
    for strides in ((5, 1), (1, 1)):
        yield differentiated("VIEW", FULL, ops.view, _viewed, x, shape=(2, 3), strides=strides, offset=6)
    for by in range(2):
        yield differentiated("SET", FULL, ops.set, _set, x, small, by=by, strides=(5, 1), offset=6)
        yield differentiated("ACC", FULL, ops.acc, _acc, x, small, by=by, strides=(5, 1), offset=6)
    yield differentiated("CPY", FULL, ops.cpy, _copied, x, Input((5, 3)))
