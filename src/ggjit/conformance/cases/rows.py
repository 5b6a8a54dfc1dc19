"""`get_rows` and `set_rows`."""

from collections.abc import Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, computed, moved, refused, specialized
from ggjit.conformance.formats import COMMON, Array, block_of
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, eighths, indices
from ggjit.errors import RangeError


def _picked(table: Array, ids: Array) -> Array:
    batch = np.indices(ids.shape)[: table.ndim - 2]
    return np.asarray(table[(*batch, ids)])


def _replaced(table: Array, rows: Array, ids: Array) -> Array:
    result = table.copy()
    for at in np.ndindex(table.shape[:-2]):
        own = tuple(i % size for i, size in zip(at[len(at) + 1 - ids.ndim :], ids.shape, strict=False))
        result[at][ids[own]] = rows[at]
    return result


def get_rows_cases() -> Iterator[Case]:
    ids = indices([6, 0, 3, 3, 1])
    for dtype in ("f32", "i8", "i32", "i64", "f64"):
        yield moved("GET_ROWS", TINY if dtype == "f32" else FULL, ops.get_rows, _picked, Input((7, 37), dtype), ids)
    for dtype in ("f16", "bf16", "f8_e4m3", *COMMON):
        level = TINY if dtype == "q4_0" else FULL
        yield computed("GET_ROWS", level, ops.get_rows, _picked, Input((7, 2 * max(block_of(dtype), 19)), dtype), ids)
    yield computed("GET_ROWS", FULL, ops.get_rows, _picked, Input((7, 41), "q8_0", "cut"), ids)
    yield computed(
        "GET_ROWS", FULL, specialized(ops.get_rows, 1), _picked, Input((7, 512), "q6_k"), ids, note="compiled"
    )
    yield moved("GET_ROWS", FULL, ops.get_rows, _picked, Input((7, 37), view="transposed"), ids)
    yield moved("GET_ROWS", QUICK, ops.get_rows, _picked, Input((7, 37)), indices([[1, 2, 6], [0, 0, 5]], "i64"))
    yield moved("GET_ROWS", FULL, ops.get_rows, _picked, Input((7, 37)), indices([1, 2, 6], "i8", "reversed"))
    yield moved("GET_ROWS", QUICK, ops.get_rows, _picked, Input((300, 4099)), indices(np.arange(70) * 97 % 300))
    yield moved("GET_ROWS", TINY, ops.get_rows, _picked, Input((7, 37)), indices([]))
    for bad in (7, -1, 2**31 - 1):
        yield refused("GET_ROWS", TINY, ops.get_rows, RangeError, Input((7, 37)), indices([0, bad]), note=f"id {bad}")
    for bad in (2**32, -(2**32)):  # its low 32 bits are a good id
        wide = indices([[0, bad]], "i64")
        yield refused("GET_ROWS", QUICK, ops.get_rows, RangeError, Input((7, 37)), wide, note=f"id {bad}")
    yield differentiated("GET_ROWS_BACK", QUICK, ops.get_rows, _picked, Input((35, 3)), indices([1, 34, 1, 33, 2, 1]))
    yield differentiated(
        "GET_ROWS_BACK", FULL, ops.get_rows, _picked, Input((2, 3, 19)), indices([[2, 2], [0, 1]], "i64")
    )


def set_rows_cases() -> Iterator[Case]:
    ids = indices([6, 0, 3])
    for dtype in ("f32", "i8", "f16", "i64"):
        level = {"f32": TINY, "i8": QUICK}.get(dtype, FULL)
        yield moved("SET_ROWS", level, ops.set_rows, _replaced, Input((7, 37), dtype), Input((3, 37), dtype), ids)
    for table, rows in (("f16", "f32"), ("bf16", "f32"), ("f32", "f16"), ("f32", "bf16")):
        inputs = Input((7, 37), table), Input((3, 37), rows), ids
        yield computed("SET_ROWS", FULL, ops.set_rows, _replaced, *inputs, gives=table)
    strided = Input((7, 37), view="transposed"), Input((3, 37), view="reversed"), indices([2, 5, 4], "i64")
    yield moved("SET_ROWS", FULL, ops.set_rows, _replaced, *strided)
    yield moved(
        "SET_ROWS",
        QUICK,
        ops.set_rows,
        _replaced,
        Input((90, 4099)),
        Input((70, 4099)),
        indices(np.arange(70) * 7 % 90),
    )
    yield moved("SET_ROWS", TINY, ops.set_rows, _replaced, Input((7, 37)), Input((0, 37)), indices([]))
    for bad in (7, -1):
        inputs = Input((7, 37)), Input((2, 37)), indices([1, bad])
        yield refused("SET_ROWS", TINY, ops.set_rows, RangeError, *inputs, note=f"id {bad}")


def batched_cases() -> Iterator[Case]:
    ids = indices([[[6, 0, 3], [1, 2, 5]]], "i64")
    yield moved("GET_ROWS", FULL, ops.get_rows, _picked, Input((1, 2, 7, 37), view="sliced"), ids)
    inputs = Input((3, 4, 7, 37), "f16"), Input((3, 4, 3, 37), view="transposed"), ids
    yield computed("SET_ROWS", FULL, ops.set_rows, _replaced, *inputs, gives="f16")
    table, ids = Input((2, 7, 64), "q8_0"), indices([6, 0, 3])
    yield computed(
        "SET_ROWS", QUICK, ops.set_rows, _replaced, table, Input((2, 3, 64), fill=eighths(32)), ids, gives="q8_0"
    )
    yield refused("SET_ROWS", QUICK, ops.set_rows, RangeError, table, Input((2, 2, 64)), indices([1, 7]), note="id 7")
    yield moved(
        "SET_ROWS", FULL, ops.set_rows, _replaced, Input((7, 256), "iq2_s"), Input((3, 256), "iq2_s", "sliced"), ids
    )
