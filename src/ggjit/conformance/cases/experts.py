"""Products with experts."""

from collections.abc import Callable, Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, computed, refused, specialized
from ggjit.conformance.cases.products import Product, in_f32, in_int8, on_whole_numbers, whole_numbers
from ggjit.conformance.formats import BLOCKS, Array
from ggjit.conformance.inputs import Input, Shape, cycled, indices
from ggjit.errors import RangeError
from ggjit.ops import Tensor


def _routed(product: Product) -> Callable[..., Near]:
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


def _case(level: Level, experts: Input, tokens: int, rows: int, slots: int) -> Case:
    packed = experts.dtype in BLOCKS
    x = Input((tokens, rows, experts.shape[2]), fill=whole_numbers if packed else None)
    reference = _routed(on_whole_numbers if packed else in_f32)
    return computed("MUL_MAT_ID", level, ops.mul_mat_id, reference, experts, x, _ids((tokens, slots), experts.shape[0]))


def cases() -> Iterator[Case]:
    for dtype in ("f32", "q4_0"):
        # Rows that end inside a group of woven rows, and rows that do not.
        for level, shape, counts in (
            (TINY, (3, 5), (1, 1, 2)),
            (TINY, (3, 5), (0, 1, 2)),
            (TINY, (3, 5), (2, 1, 0)),
            (TINY, (1, 33), (3, 2, 2)),
            (QUICK, (9, 37), (70, 1, 3)),
            (QUICK, (4, 64), (41, 2, 4)),
            (QUICK, (300, 7), (2, 8, 8)),
        ):
            yield _case(level, Input((*shape, 160), dtype), *counts)
        for bad in (3, -2, 2**31 - 1):
            inputs = Input((3, 5, 160), dtype), Input((2, 1, 160)), indices([[0, 1], [bad, 2]])
            yield refused("MUL_MAT_ID", TINY, ops.mul_mat_id, RangeError, *inputs, note=f"id {bad}")
    for dtype in ("f16", "bf16", *(name for name in BLOCKS if name != "q4_0")):
        yield _case(FULL, Input((5, 19, 512), dtype), 20, 1, 2)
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
