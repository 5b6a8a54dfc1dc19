"""Views, and ops that only move data. Their inputs are random bits, NaNs among them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, computed, moved, refused, specialized
from ggjit.conformance.formats import COMMON, SCALARS, Array, block_of
from ggjit.conformance.inputs import Input, Shape, View, cycled, indices
from ggjit.errors import RangeError
from ggjit.ops import Tensor

WIDTHS = {"i8": TINY, "i16": TINY, "f32": TINY, "i64": QUICK}  # one type of each size, and its level
STRIDED: tuple[View, ...] = ("transposed", "reversed", "stepped")


def cases() -> Iterator[Case]:
    for family in (_views, _repeats, _concats, _get_rows, _set_rows):
        yield from family()


def _views() -> Iterator[Case]:
    def subscript(x: Any, key: Any) -> Any:
        return x[key]

    for x in (Input((3, 4, 5)), Input((3, 4, 5), view="transposed"), Input((3, 4, 5), view="sliced")):
        for shape in ((60,), (12, 5), (3, -1)):
            yield moved("RESHAPE", QUICK, ops.reshape, lambda x, shape: x.reshape(shape), x, shape=shape)
        for key in (np.s_[1], np.s_[:, 1:3], np.s_[::-1, None, 2, ::-2], np.s_[2, 3, 4], np.s_[:, 2:2]):
            yield moved("VIEW", QUICK, subscript, lambda x, key: np.asarray(x[key]), x, key=key)
        yield moved("PERMUTE", QUICK, ops.permute, np.transpose, x, axes=(1, 2, 0))
        yield moved("TRANSPOSE", QUICK, ops.transpose, lambda x: x.swapaxes(-1, -2), x)
    yield moved("PERMUTE", FULL, ops.permute, np.transpose, Input((2, 3, 2, 3, 2, 5), "f16"), axes=(5, 0, 3, 1, 4, 2))
    yield moved("RESHAPE", TINY, ops.reshape, lambda x, shape: x.reshape(shape), Input((4, 0)), shape=(0, 7))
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
        yield moved(
            "RESHAPE", TINY, ops.reshape, lambda x, shape: x.reshape(shape), Input((2, width), dtype), shape=(-1, 3)
        )


def _tiled(x: Array, shape: Shape) -> Array:
    if 0 in shape:
        return np.empty(shape, x.dtype)
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return np.tile(x, [size // part for size, part in zip(shape, own, strict=True)])


def _repeats() -> Iterator[Case]:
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


def _concats() -> Iterator[Case]:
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


def _get_rows() -> Iterator[Case]:
    def picked(table: Array, ids: Array) -> Near:
        return Near(table[ids])

    ids = indices([6, 0, 3, 3, 1])
    for dtype in ("f32", "i8", "i32", "i64", "f64"):
        yield moved("GET_ROWS", TINY if dtype == "f32" else FULL, ops.get_rows, _rows, Input((7, 37), dtype), ids)
    for dtype in ("f16", "bf16", "f8_e4m3", *COMMON):
        level = TINY if dtype == "q4_0" else FULL
        yield computed("GET_ROWS", level, ops.get_rows, picked, Input((7, 2 * max(block_of(dtype), 19)), dtype), ids)
    yield computed("GET_ROWS", FULL, ops.get_rows, picked, Input((7, 41), "q8_0", "cut"), ids)
    yield computed(
        "GET_ROWS", FULL, specialized(ops.get_rows, 1), picked, Input((7, 512), "q6_k"), ids, note="compiled"
    )
    yield moved("GET_ROWS", FULL, ops.get_rows, _rows, Input((7, 37), view="transposed"), ids)
    yield moved("GET_ROWS", QUICK, ops.get_rows, _rows, Input((7, 37)), indices([[1, 2, 6], [0, 0, 5]], "i64"))
    yield moved("GET_ROWS", FULL, ops.get_rows, _rows, Input((7, 37)), indices([1, 2, 6], "i8", "reversed"))
    yield moved("GET_ROWS", QUICK, ops.get_rows, _rows, Input((300, 4099)), indices(np.arange(70) * 97 % 300))
    yield moved("GET_ROWS", TINY, ops.get_rows, _rows, Input((7, 37)), indices([]))
    for bad in (7, -1, 2**31 - 1):
        yield refused("GET_ROWS", TINY, ops.get_rows, RangeError, Input((7, 37)), indices([0, bad]), note=f"id {bad}")
    for bad in (2**32, -(2**32)):  # its low 32 bits are a good id
        wide = indices([[0, bad]], "i64")
        yield refused("GET_ROWS", QUICK, ops.get_rows, RangeError, Input((7, 37)), wide, note=f"id {bad}")


def _rows(table: Array, ids: Array) -> Array:
    return np.take(table, ids, 0)


def _set_rows() -> Iterator[Case]:
    def written(table: Array, rows: Array, ids: Array) -> Array:
        result = table.copy()
        result[ids] = rows
        return result

    ids = indices([6, 0, 3])
    for dtype in ("f32", "i8", "f16", "i64"):
        level = {"f32": TINY, "i8": QUICK}.get(dtype, FULL)
        yield moved("SET_ROWS", level, ops.set_rows, written, Input((7, 37), dtype), Input((3, 37), dtype), ids)
    for table, rows in (("f16", "f32"), ("bf16", "f32"), ("f32", "f16"), ("f32", "bf16")):
        inputs = Input((7, 37), table), Input((3, 37), rows), ids
        yield computed("SET_ROWS", FULL, ops.set_rows, lambda *xs: Near(written(*xs)), *inputs, gives=table)
    strided = Input((7, 37), view="transposed"), Input((3, 37), view="reversed"), indices([2, 5, 4], "i64")
    yield moved("SET_ROWS", FULL, ops.set_rows, written, *strided)
    yield moved(
        "SET_ROWS", QUICK, ops.set_rows, written, Input((90, 4099)), Input((70, 4099)), indices(np.arange(70) * 7 % 90)
    )
    yield moved("SET_ROWS", TINY, ops.set_rows, written, Input((7, 37)), Input((0, 37)), indices([]))
    for bad in (7, -1):
        inputs = Input((7, 37)), Input((2, 37)), indices([1, bad])
        yield refused("SET_ROWS", TINY, ops.set_rows, RangeError, *inputs, note=f"id {bad}")
