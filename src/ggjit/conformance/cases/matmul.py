"""`mul_mat`, `mul_mat_id` and `out_prod`, and reading back a matrix that a matmul has repacked."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import (
    FULL,
    QUICK,
    TINY,
    Case,
    Level,
    Near,
    U,
    computed,
    moved,
    refused,
    specialized,
    summed,
)
from ggjit.conformance.formats import BLOCKS, COMMON, Array, block_of
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, Shape, cycled, indices
from ggjit.errors import RangeError
from ggjit.ops import Tensor

Matmul = Callable[[Array, Array], Near]


def _times(w: Array, x: Array) -> Array:
    if x.ndim == 1:
        return _times(w, x[None])[..., 0, :]
    w, x = (each[(None,) * (max(w.ndim, x.ndim) - each.ndim)] for each in (w, x))
    for axis, (m, n) in enumerate(zip(w.shape[:-2], x.shape[:-2], strict=True)):
        w, x = np.repeat(w, max(n // m, 1), axis), np.repeat(x, max(m // n, 1), axis)
    product: Array = x @ w.swapaxes(-1, -2)
    return product


def in_f32(w: Array, x: Array) -> Near:
    return Near(_times(w, x), summed(w.shape[-1], _times(np.abs(w), np.abs(x))))


def on_whole_numbers(w: Array, x: Array) -> Near:
    """Codes are multiplied before their offset is taken off, so a term may be twice the row's largest weight."""
    largest = np.broadcast_to(2 * np.abs(w).max(-1, keepdims=True), w.shape)
    return Near(_times(w, x), summed(w.shape[-1] // 16, _times(largest, np.abs(x))))


def in_int8(w: Array, x: Array) -> Near:
    """Each 32 elements of `x` move by at most half a step, and a step is 1/127 of the largest of them."""
    steps = np.abs(x).reshape(*x.shape[:-1], x.shape[-1] // 32, 32).max(-1).repeat(32, -1) / 127
    exact = on_whole_numbers(w, x)
    return Near(exact.values, exact.slack + _times(np.abs(w), steps / 2))


def whole_numbers(rng: np.random.Generator, shape: Shape) -> Array:
    """Activations that int8 holds exactly, under a scale that differs from block to block."""
    codes = rng.integers(-127, 128, (*shape[:-1], shape[-1] // 32, 32))
    np.put_along_axis(codes, rng.integers(0, 32, (*codes.shape[:-1], 1)), rng.choice([-127, 127]), -1)
    scaled: Array = codes * 2.0 ** rng.integers(-8, -5, (*codes.shape[:-1], 1))
    return scaled.reshape(shape)


def dense_cases() -> Iterator[Case]:
    for dtype, level in (("f32", TINY), ("f16", QUICK), ("bf16", FULL)):
        for own, (rows, tokens, depth) in (
            (level, (5, 1, 37)),
            (level, (19, 4, 9)),
            (level, (1, 1, 1)),
            (max(level, QUICK), (45, 70, 131)),
            (max(level, QUICK), (130, 1, 4099)),
        ):
            yield computed("MUL_MAT", own, ops.mul_mat, in_f32, Input((rows, depth), dtype), Input((tokens, depth)))
    for level, w, x in (
        (TINY, Input((5, 0)), Input((3, 0))),
        (TINY, Input((5, 8)), Input((0, 8))),
        (TINY, Input((0, 8)), Input((3, 8))),
        (TINY, Input((5, 37)), Input((37,))),
        (QUICK, Input((19, 37), view="transposed"), Input((4, 37), view="sliced")),
        (QUICK, Input((19, 37), view="upside down"), Input((4, 37), view="reversed")),
        (QUICK, Input((2, 2, 19, 37)), Input((2, 6, 5, 37))),
        (QUICK, Input((3, 4, 19, 37), view="sliced"), Input((2, 5, 37))),
        (FULL, Input((19, 37)), Input((3, 5, 37))),
        (FULL, Input((19, 64), "f16", fill=cycled([200])), Input((4, 64), "f16", fill=cycled([100, 50, 25]))),
        (FULL, Input((19, 37), "bf16"), Input((4, 37), "bf16")),
        (FULL, Input((19, 37), "f8_e4m3"), Input((4, 37))),
        (FULL, Input((19, 37), "i8"), Input((4, 37), "f64")),
        (FULL, Input((2, 19, 64), "q4_0"), Input((4, 3, 64))),
        (FULL, Input((19, 41), "q8_0", "cut"), Input((4, 41))),
    ):
        yield computed("MUL_MAT", level, ops.mul_mat, in_f32, w, x)


def _repacking(then: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(w: Tensor, *rest: Tensor) -> Tensor:
        ops.mul_mat(w, ops.tensor(np.ones((1, w.shape[1]), np.float32), device=w._ref.node.device))
        return then(w, *rest)

    return run


def packed_cases() -> Iterator[Case]:
    for dtype in COMMON:
        yield from _packed(dtype)


def _packed(dtype: str) -> Iterator[Case]:
    level, depth = TINY if dtype == "q4_0" else QUICK, max(96, 2 * block_of(dtype))  # a kernel is built for one depth
    for own, rows, tokens in ((level, 5, 1), (level, 37, 3), (QUICK, 32, 8), (QUICK, 131, 1), (QUICK, 77, 70)):
        w = Input((rows, depth), dtype)
        exact = Input((tokens, depth), fill=whole_numbers)
        yield computed("MUL_MAT", own, ops.mul_mat, on_whole_numbers, w, exact, note="exact in int8")
        yield computed("MUL_MAT", own, ops.mul_mat, in_int8, w, Input((tokens, depth)))
    w = Input((37, depth), dtype)
    yield computed("MUL_MAT", level, ops.mul_mat, in_int8, w, Input((2, depth), fill=cycled([0])), note="zeros")
    yield computed("MUL_MAT", QUICK, ops.mul_mat, in_int8, w, Input((2, 3, depth)))
    yield computed("MUL_MAT", TINY, ops.mul_mat, in_int8, w, Input((0, depth)))
    yield computed("MUL_MAT", QUICK, ops.mul_mat, in_int8, Input((37, depth), dtype, "sliced"), Input((3, depth)))
    yield computed("MUL_MAT", FULL, ops.mul_mat, in_int8, w, Input((3, depth), "f16", "transposed"))
    for tokens in (1, 33):
        long = Input((45, 4352), dtype), Input((tokens, 4352), fill=whole_numbers)
        yield computed("MUL_MAT", FULL, ops.mul_mat, on_whole_numbers, *long, note="exact in int8")

    level = QUICK if dtype == "q4_0" else FULL
    yield moved("CONT", level, _repacking(ops.cont), np.asarray, w, note="repacked")
    picked = indices([36, 0, 17, 32, 31])
    yield computed("GET_ROWS", level, _repacking(ops.get_rows), lambda w, ids: w[ids], w, picked, note="repacked")
    if dtype == "q4_0":
        yield moved("VIEW", QUICK, _repacking(lambda w: w[3:35]), lambda w: w[3:35], w, note="repacked")
        part, x = _repacking(lambda w, x: ops.mul_mat(w[3:35], x)), Input((3, depth))
        yield computed("MUL_MAT", FULL, part, lambda w, x: in_int8(w[3:35], x), w, x, note="rows of a repacked matrix")


def fused_cases() -> Iterator[Case]:
    def finish(y: Any, bias: Any, residual: Any) -> Any:
        return (y + bias) * 0.5 + residual

    def run(w: Tensor, x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        result: Tensor = finish(ops.mul_mat(w, x), bias, residual)
        return result

    def finished(product: Matmul) -> Callable[..., Near]:
        def reference(w: Array, x: Array, bias: Array, residual: Array) -> Near:
            y = product(w, x)
            return Near(
                finish(y.values, bias, residual), y.slack + 3 * U * finish(*map(np.abs, (y.values, bias, residual)))
            )

        return reference

    def as_in_a_model(w: Tensor, x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return specialized(lambda x, residual: run(w, x, bias, residual), 0, 1)(x, residual)

    for tokens in (1, 3, 70):
        for dtype, product, level in (("q4_0", on_whole_numbers, QUICK), ("f16", in_f32, FULL)):
            x = Input((tokens, 96), fill=whole_numbers)
            inputs = Input((45, 96), dtype), x, Input((45,)), Input((tokens, 45))
            yield computed("MUL_MAT", level, run, finished(product), *inputs, note="with an epilogue")
            yield computed("MUL_MAT", FULL, as_in_a_model, finished(product), *inputs, note="compiled")
            yield computed(
                "MUL_MAT", FULL, lambda w, x: ops.mul_mat(w, x).astype("f16"), product, *inputs[:2], gives="f16"
            )

    def normed(w: Array, x: Array) -> Near:
        return in_int8(w, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5))

    inputs_of_norm = Input((45, 96), "q8_0"), Input((3, 96))
    yield computed(
        "MUL_MAT", QUICK, lambda w, x: ops.mul_mat(w, ops.rms_norm(x, 1e-5)), normed, *inputs_of_norm, note="of a norm"
    )


def outer_cases() -> Iterator[Case]:
    def reference(a: Array, b: Array) -> Near:
        return in_f32(a.swapaxes(-1, -2), b.swapaxes(-1, -2))

    for level, (depth, rows, tokens) in (
        (TINY, (5, 19, 7)),
        (TINY, (1, 9, 3)),
        (TINY, (0, 9, 3)),
        (TINY, (4, 9, 0)),
        (QUICK, (300, 131, 101)),
        (QUICK, (129, 64, 1)),
    ):
        yield computed("OUT_PROD", level, ops.out_prod, reference, Input((depth, rows)), Input((depth, tokens)))
    for a, b in (
        (Input((2, 2, 37, 19), view="sliced"), Input((2, 6, 37, 8), view="transposed")),
        (Input((37, 96), "q4_0"), Input((37, 8))),
        (Input((64, 19), "f16", fill=cycled([200])), Input((64, 7), "f16", fill=cycled([100, 50, 25]))),
    ):
        yield computed("OUT_PROD", FULL, ops.out_prod, reference, a, b)


def gradient_cases() -> Iterator[Case]:
    for by in (0, 1):
        yield differentiated("MUL_MAT", FULL, ops.mul_mat, _times, Input((3, 7)), Input((5, 7)), by=by)
        yield differentiated("MUL_MAT", FULL, ops.mul_mat, _times, Input((2, 3, 7)), Input((4, 5, 7)), by=by)
    yield differentiated("MUL_MAT", FULL, ops.mul_mat, _times, Input((5, 96), "q4_0"), Input((2, 96)), by=1)


def _routed(product: Matmul) -> Callable[..., Near]:
    def reference(experts: Array, x: Array, ids: Array) -> Near:
        values, slack = np.zeros((2, *ids.shape, experts.shape[1]))
        rows = x[:, None] if x.ndim == 2 else x
        for expert in np.unique(ids[ids >= 0]):
            tokens, slots = np.nonzero(ids == expert)
            part = product(experts[expert], rows[tokens, slots % rows.shape[1]])
            values[tokens, slots], slack[tokens, slots] = part.values, part.slack
        return Near(values, slack)

    return reference


def _ids(shape: Shape, experts: int) -> Input:
    """Uneven, so that some experts have several panels and some none. A few slots are skipped."""
    drawn = np.random.default_rng(0).geometric(0.45, shape)
    return indices(np.where(drawn == 4, -1, experts - 1 - drawn % experts))


def _routed_case(level: Level, experts: Input, tokens: int, rows: int, slots: int) -> Case:
    packed = experts.dtype in BLOCKS
    x = Input((tokens, rows, experts.shape[2]), fill=whole_numbers if packed else None)
    reference = _routed(on_whole_numbers if packed else in_f32)
    return computed("MUL_MAT_ID", level, ops.mul_mat_id, reference, experts, x, _ids((tokens, slots), experts.shape[0]))


def mul_mat_id_cases() -> Iterator[Case]:
    for dtype in ("f32", "q4_0"):
        # Rows that end inside a group of interleaved rows, and rows that do not.
        for level, shape, counts in (
            (TINY, (3, 5), (1, 1, 2)),
            (TINY, (3, 5), (0, 1, 2)),
            (TINY, (3, 5), (2, 1, 0)),
            (TINY, (1, 33), (3, 2, 2)),
            (QUICK, (9, 37), (70, 1, 3)),
            (QUICK, (4, 64), (41, 2, 4)),
            (QUICK, (300, 7), (2, 8, 8)),
        ):
            yield _routed_case(level, Input((*shape, 160), dtype), *counts)
        for bad in (3, -2, 2**31 - 1):
            inputs = Input((3, 5, 160), dtype), Input((2, 1, 160)), indices([[0, 1], [bad, 2]])
            yield refused("MUL_MAT_ID", TINY, ops.mul_mat_id, RangeError, *inputs, note=f"id {bad}")
    for dtype in ("f16", "bf16", *(name for name in BLOCKS if name != "q4_0")):
        yield _routed_case(FULL, Input((5, 19, 512), dtype), 20, 1, 2)
    inputs = Input((3, 5, 160)), Input((2, 1, 160)), indices([[0, 1], [2**32, 2]], "i64")
    yield refused("MUL_MAT_ID", FULL, ops.mul_mat_id, RangeError, *inputs, note="an id whose low bits are good")
    large = Input((2, 19, 64), "f16", fill=cycled([200])), Input((4, 64), "f16", fill=cycled([100, 50, 25]))
    yield computed(
        "MUL_MAT_ID", FULL, ops.mul_mat_id, _routed(in_f32), *large, _ids((4, 2), 2), note="past f16's range"
    )
    views = Input((4, 19, 37), view="transposed"), Input((9, 2, 37), view="sliced")
    picked = Input((9, 2), "i32", "reversed", cycled([3, 0, 1, -1, 2]), is_index=True)
    yield computed("MUL_MAT_ID", FULL, ops.mul_mat_id, _routed(in_f32), *views, picked)

    def as_in_a_model(experts: Tensor, x: Tensor, ids: Tensor) -> Tensor:
        return specialized(lambda w, x, ids: -ops.mul_mat_id(w, x, ids), 1, 2)(experts, -x, ids)

    for dtype, tokens in (("f32", 0), ("q4_k", 1), ("q4_k", 45)):
        inputs = Input((6, 32, 256), dtype), Input((tokens, 256)), _ids((tokens, 2), 6)
        yield computed("MUL_MAT_ID", FULL, as_in_a_model, _routed(in_int8), *inputs, note="compiled")
