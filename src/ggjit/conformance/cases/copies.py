"""Views, copies, `repeat` and `concat`. These only move data, so their inputs are random bits, NaNs among them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, moved
from ggjit.conformance.formats import COMMON, SCALARS, Array, block_of
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, Shape, View, cycled
from ggjit.ops import Tensor

WIDTHS = {"i8": TINY, "i16": TINY, "f32": TINY, "i64": QUICK}  # one type of each size, and its level
STRIDED: tuple[View, ...] = ("transposed", "reversed", "stepped")


def view_cases() -> Iterator[Case]:
    def subscript(x: Any, key: Any) -> Any:
        return x[key]

    for x in (Input((3, 4, 5)), Input((3, 4, 5), view="transposed"), Input((3, 4, 5), view="sliced")):
        for shape in ((60,), (12, 5), (3, -1)):
            yield moved("RESHAPE", QUICK, ops.reshape, np.reshape, x, shape=shape)
        for key in (np.s_[1], np.s_[:, 1:3], np.s_[::-1, None, 2, ::-2], np.s_[2, 3, 4], np.s_[:, 2:2]):
            yield moved("VIEW", QUICK, subscript, lambda x, key: np.asarray(x[key]), x, key=key)
        yield moved("PERMUTE", QUICK, ops.permute, np.transpose, x, axes=(1, 2, 0))
        yield moved("TRANSPOSE", QUICK, ops.transpose, lambda x: x.swapaxes(-1, -2), x)
    yield moved("PERMUTE", FULL, ops.permute, np.transpose, Input((2, 3, 2, 3, 2, 5), "f16"), axes=(5, 0, 3, 1, 4, 2))
    yield moved("RESHAPE", TINY, ops.reshape, np.reshape, Input((4, 0)), shape=(0, 7))
    for op, run in (("CONT", ops.cont), ("DUP", ops.dup)):
        for dtype in SCALARS:
            level = WIDTHS.get(dtype, FULL)
            for view in STRIDED:
                yield moved(op, level, run, np.asarray, Input((5, 7), dtype, view))
            yield moved(op, FULL, run, np.asarray, Input((5, 37), dtype, "sliced"))
    yield moved("CONT", FULL, ops.cont, np.asarray, Input((5, 37), "i16", "broadcast"))
    yield moved("CONT", QUICK, ops.cont, np.asarray, Input((301, 4099), "i8", "transposed"))
    for dtype in COMMON:
        level, width = QUICK if dtype == "q4_0" else FULL, 3 * block_of(dtype)
        for view in ("sliced", "upside down"):
            yield moved("CONT", level, ops.cont, np.asarray, Input((5, width), dtype, view))
        yield moved("VIEW", TINY, subscript, subscript, Input((5, width), dtype), key=np.s_[1:4])
        yield moved("RESHAPE", TINY, ops.reshape, np.reshape, Input((2, width), dtype), shape=(-1, 3))


def _tiled(x: Array, shape: Shape) -> Array:
    if 0 in shape:
        return np.empty(shape, x.dtype)
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return np.tile(x, [size // part for size, part in zip(shape, own, strict=True)])


def repeat_cases() -> Iterator[Case]:
    for dtype in SCALARS:
        level = WIDTHS.get(dtype, FULL)
        yield moved("REPEAT", level, ops.repeat, _tiled, Input((3, 5), dtype), shape=(3, 15))
        yield moved("REPEAT", level, ops.repeat, _tiled, Input((7,), dtype, "stepped"), shape=(3, 7))
        yield moved("REPEAT", FULL, ops.repeat, _tiled, Input((3, 5), dtype, "transposed"), shape=(6, 15))
        if SCALARS[dtype].itemsize == 2:
            every = Input((65536,), dtype, fill=cycled(np.arange(65536, dtype=np.uint16).view(SCALARS[dtype])))
            yield moved("REPEAT", max(level, QUICK), ops.repeat, _tiled, every, shape=(2, 65536), note="every pattern")
    yield moved("REPEAT", FULL, ops.repeat, _tiled, Input((), "i32"), shape=(3, 33))
    yield moved("REPEAT", FULL, ops.repeat, _tiled, Input((9, 1), "i8"), shape=(9, 4099))
    yield moved("REPEAT", FULL, ops.repeat, _tiled, Input((2, 64), "q8_0"), shape=(6, 128))
    yield moved("REPEAT", TINY, ops.repeat, lambda x, like: _tiled(x, like.shape), Input((3, 5)), Input((3, 10)))

    def in_ggml_order(x: Tensor, ne: Shape) -> Tensor:
        return ops.repeat_4d(x, *ne)

    for level, x, ne in (
        (QUICK, Input((2, 1, 3, 5), "i16"), (10, 3, 4, 2)),
        (FULL, Input((2, 3, 2, 3)), (6, 4, 9, 4)),
        (FULL, Input((3, 5), "f16", "reversed"), (5, 6, 2, 1)),
        (TINY, Input((1, 0, 5)), (5, 0, 4, 1)),
        (TINY, Input((0, 3)), (7, 2, 0, 5)),
        (TINY, Input((2, 3)), (3, 0, 1, 1)),
    ):
        yield moved("REPEAT_4D", level, in_ggml_order, lambda x, ne: _tiled(x, ne[::-1]), x, ne=ne)


def concat_cases() -> Iterator[Case]:
    def concat(level: Any, axis: int, *inputs: Input) -> Case:
        def run(*xs: Tensor, axis: int) -> Tensor:
            return ops.concat(xs, axis)

        return moved("CONCAT", level, run, lambda *xs, axis: np.concatenate(xs, axis), *inputs, axis=axis)

    def along(axis: int, size: int) -> Shape:
        return tuple(size if each == axis else other for each, other in enumerate((2, 3, 5)))

    for dtype in SCALARS:
        level = WIDTHS.get(dtype, FULL)
        for axis in range(3):
            yield concat(level, axis, *(Input(along(axis, size), dtype) for size in (3, 0, 1, 7)))
            views: tuple[View, ...] = (*STRIDED, "sliced")
            yield concat(
                QUICK if dtype == "i8" else FULL, axis, *(Input(along(axis, 3), dtype, view) for view in views)
            )
    yield concat(TINY, 0, Input((0, 4)), Input((0, 4)))
    yield concat(FULL, -1, Input((70001,), "i8"), Input((3,), "i8"), Input((4097,), "i8"))
    yield concat(FULL, 1, *(Input((2, size, 3, 5), "f16") for size in (1, 2)))
    for dtype in COMMON:
        level, block = QUICK if dtype == "q8_0" else FULL, block_of(dtype)
        yield concat(level, 0, Input((3, block), dtype), Input((0, block), dtype), Input((2, block), dtype, "sliced"))
        yield concat(level, 1, Input((3, block), dtype), Input((3, 2 * block), dtype, "upside down"))


def gradient_cases() -> Iterator[Case]:
    x = Input((3, 5))
    yield differentiated("REPEAT_BACK", QUICK, ops.repeat, _tiled, Input((147,)), shape=(5, 147))
    yield differentiated("REPEAT_BACK", FULL, ops.repeat, _tiled, Input((3, 5), view="transposed"), shape=(2, 6, 15))
    yield differentiated("DUP", FULL, ops.dup, np.asarray, x)
    yield differentiated("CONT", FULL, lambda x: ops.cont(x.T), np.transpose, x)
    yield differentiated(
        "CONCAT", FULL, lambda *xs: ops.concat(xs, 1), lambda *xs: np.hstack(xs), x, Input((3, 2)), by=1
    )
    for name, move in (
        ("RESHAPE", lambda x: x.T.reshape(3, 5)),
        ("VIEW", lambda x: x[1:, 1:4]),
        ("TRANSPOSE", lambda x: x.T),
    ):
        yield differentiated(name, FULL, move, move, x)
    yield differentiated("PERMUTE", FULL, ops.permute, np.transpose, Input((2, 3, 4)), axes=(1, 2, 0))
