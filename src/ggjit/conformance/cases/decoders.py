"""Reading the formats beyond the common four. Only their decoders differ from those, so each has few kernels."""

from collections.abc import Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, Case, Near, computed, moved
from ggjit.conformance.cases.products import on_whole_numbers, whole_numbers
from ggjit.conformance.formats import FURTHER, block_of
from ggjit.conformance.inputs import Input, indices

QUICK_FORMATS = ("q4_k", "iq4_nl", "iq2_xxs")  # one of plain bits, one with a lookup and one with a codebook


def cases() -> Iterator[Case]:
    for dtype in FURTHER:
        level, block = QUICK if dtype in QUICK_FORMATS else FULL, block_of(dtype)
        w = Input((37, 768), dtype)
        yield computed("CPY", level, lambda w: w.astype("f32"), Near, w)
        yield computed("GET_ROWS", FULL, ops.get_rows, lambda w, ids: Near(w[ids]), w, indices([36, 0, 17, 17]))
        for tokens in (1, 40):
            x = Input((tokens, 768), fill=whole_numbers)
            yield computed("MUL_MAT", level, ops.mul_mat, on_whole_numbers, w, x, note="exact in int8")
        parts = Input((3, 2 * block), dtype), Input((2, 2 * block), dtype)
        yield moved("CONCAT", FULL, lambda *xs: ops.concat(xs), lambda *xs: np.concatenate(xs), *parts)
