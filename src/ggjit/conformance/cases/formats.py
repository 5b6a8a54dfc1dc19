"""Decoding and encoding the block formats other than the common four, and encoding with an importance.

They differ from the common four only in their decoders and encoders, so each needs few kernels.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, Case, Near, U, computed, moved
from ggjit.conformance.cases.matmul import on_whole_numbers, whole_numbers
from ggjit.conformance.formats import OTHER_FORMATS, Array, block_of, rounded
from ggjit.conformance.inputs import Input, Shape, indices
from ggjit.ops import Tensor

QUICK_DECODERS = ("q4_k", "iq4_nl", "iq2_xxs")  # one of plain bits, one with a lookup and one with a codebook
QUICK_ENCODERS = ("q5_0", "q4_k", "iq4_nl")  # one that is rounded, one that is searched for, and one with a lookup

_FLOATS = np.array([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
_UNEVEN = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# The elements that share a step, and the levels. Where those start at 0 there is an offset too.
ROUNDED = {
    "q1_0": (128, np.array([-1, 1])),
    "q2_0": (64, np.arange(-1, 2)),
    "q5_0": (32, np.arange(-16, 16)),
    "q5_1": (32, np.arange(32)),
    "q8_1": (32, np.arange(-127, 128)),
    "q8_k": (256, np.arange(-127, 128)),
    "tq1_0": (256, np.arange(-1, 2)),
    "tq2_0": (256, np.arange(-1, 2)),
    "mxfp4": (32, _FLOATS),
    "nvfp4": (16, _FLOATS),
}
SEARCHED = {
    "q2_k": (16, np.arange(4)),
    "q3_k": (16, np.arange(-4, 4)),
    "q4_k": (32, np.arange(16)),
    "q5_k": (32, np.arange(32)),
    "iq4_nl": (32, _UNEVEN),
    "iq4_xs": (32, _UNEVEN),
}
# The error that llama.cpp's encoder leaves in normal numbers, over their root mean square.
CODEBOOKS = {
    **{"iq1_s": 0.482, "iq1_m": 0.581, "iq2_xxs": 0.342, "iq2_xs": 0.299, "iq2_s": 0.265},
    **{"iq3_xxs": 0.215, "iq3_s": 0.166},
}
_WEIGHTED = {"q4_0": (32, np.arange(-8, 8)), "q5_1": ROUNDED["q5_1"]}


def decoder_cases() -> Iterator[Case]:
    for dtype in OTHER_FORMATS:
        level, block = QUICK if dtype in QUICK_DECODERS else FULL, block_of(dtype)
        w = Input((37, 768), dtype)
        yield computed("CPY", level, lambda w: w.astype("f32"), Near, w)
        yield computed("GET_ROWS", FULL, ops.get_rows, lambda w, ids: w[ids], w, indices([36, 0, 17, 17]))
        for tokens in (1, 40):
            x = Input((tokens, 768), fill=whole_numbers)
            yield computed("MUL_MAT", level, ops.mul_mat, on_whole_numbers, w, x, note="exact in int8")
        parts = Input((3, 2 * block), dtype), Input((2, 2 * block), dtype)
        yield moved("CONCAT", FULL, lambda *xs: ops.concat(xs), lambda *xs: np.concatenate(xs), *parts)


def encoder_cases() -> Iterator[Case]:
    for dtype in ROUNDED | SEARCHED:
        level, block = QUICK if dtype in QUICK_ENCODERS else FULL, block_of(dtype)
        encode = partial(Tensor.astype, dtype=dtype)
        reference = partial(_as_ggml_rounds if dtype in ROUNDED else _no_worse_than_rounding, dtype)
        for x in (Input((3, 3 * block)), Input((4, 4 * block), fill=_mixed), Input((2, 67 * block))):
            yield computed("CPY", level, encode, reference, x, gives=dtype)
    for dtype, error in CODEBOOKS.items():
        encode, reference = partial(Tensor.astype, dtype=dtype), partial(_within, error)
        for x in (Input((2, 67 * 256)), Input((4, 1024), fill=_mixed)):
            yield computed("CPY", FULL, encode, reference, x, gives=dtype)
    for dtype in _WEIGHTED:
        inputs = Input((2, 9, 96)), Input((2, 1, 96), fill=_two_columns)
        run = partial(lambda dtype, x, importance: x.astype(dtype, importance), dtype)
        yield computed("CPY", FULL, run, partial(_favoured, dtype), *inputs, gives=dtype, note="with importance")


def _mixed(rng: np.random.Generator, shape: Shape) -> Array:
    """Rows of zeros, of one value, of one sign, and of both."""
    rows: Array = rng.normal(size=shape)
    rows[0], rows[1], rows[2] = 0, -2.5, np.abs(rows[2])
    return rows


def _two_columns(rng: np.random.Generator, shape: Shape) -> Array:
    """In each 32 columns, only two matter."""
    ranks = rng.random((np.prod(shape) // 32, 32)).argsort(-1)
    return (ranks < 2).astype(np.float64).reshape(shape)


def _errors(dtype: str, x: Array, nudge: float = 0.0) -> Array:
    """What plain rounding leaves, in the shape of `x`. `nudge` moves the step, which decides ties either way."""
    size, levels = (ROUNDED | SEARCHED | _WEIGHTED)[dtype]
    groups = x.reshape(-1, size)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(-1)[:, None], -1)
    least = groups.min(-1, keepdims=True) * (levels[0] == 0)
    least = np.minimum(least, 0) if dtype in SEARCHED else least
    step = (groups.max(-1, keepdims=True) - least) / levels[-1] if levels[0] == 0 else extreme / levels[0]
    step = (np.abs(groups).mean(-1, keepdims=True) if dtype == "q1_0" else step) * (1 + nudge)
    stored = step if dtype == "q8_k" else rounded(step, "f16")
    if dtype == "mxfp4":
        step = stored = 2 ** (np.floor(np.log2(np.abs(extreme) + 1e-300)) - 2)
    elif dtype == "nvfp4":
        step = stored = rounded(step, "f8_e4m3")
    nearest = levels[np.abs((groups - least)[..., None] - step[..., None] * levels).argmin(-1)]
    errors: Array = np.abs(nearest * stored + rounded(least, "f16") - groups).reshape(x.shape)
    return errors


def _as_ggml_rounds(dtype: str, x: Array) -> Near:
    worst = np.max([_errors(dtype, x, nudge) for nudge in (-16 * U, 16 * U)], 0)
    return Near(x, worst + 8 * U * np.abs(x).max(-1, keepdims=True))


def _no_worse_than_rounding(dtype: str, x: Array) -> Near:
    """A search must beat rounding with exact steps, though its own are coarse. For that it may clip an element."""
    errors = _errors(dtype, x)
    slack = 3 * errors.max(-1, keepdims=True) + 2.0**-9 * np.abs(x)
    return Near(x, slack, float(np.sqrt(np.mean(errors**2))))


def _within(error: float, x: Array) -> Near:
    return Near(x, np.abs(x).max(-1, keepdims=True) + 0 * x, error * float(np.sqrt(np.mean(x**2))))


def _favoured(dtype: str, x: Array, importance: Array) -> Near:
    """The elements that matter are together no further off than rounding leaves them. The rest may be clipped."""
    blocks, matters = x.reshape(-1, 32), np.broadcast_to(importance, x.shape).reshape(-1, 32) > 0
    largest = np.abs(blocks).max(-1, keepdims=True)
    # Their weights differ by at most sqrt(17), with their sizes; and the scale and the offset are rounded to f16.
    together = np.linalg.norm(_errors(dtype, blocks) * matters, axis=-1, keepdims=True)
    return Near(x, np.where(matters, 17**0.25 * together + 2.0**-9 * largest, 2 * largest).reshape(x.shape))
