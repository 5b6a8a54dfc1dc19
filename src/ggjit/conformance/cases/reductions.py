"""Sums, norms and softmax."""

from collections.abc import Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed, specialized, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.inputs import Input, Shape, cycled, integers, normal
from ggjit.ops import Tensor

ODD = (3, 37)
# Shorter than a vector, past a workgroup, and past the run that one accumulator takes.
SHAPES: tuple[tuple[Level, Shape], ...] = (
    (TINY, ODD),
    (TINY, (2, 1)),
    (TINY, (0, 5)),
    (TINY, (2, 0)),
    (QUICK, (70, 257)),
    (QUICK, (2, 5003)),
)


def cases() -> Iterator[Case]:
    for family in (_sums, _norms, _soft_max):
        yield from family()


def _sums() -> Iterator[Case]:
    def of_rows(x: Array) -> Near:
        return Near(x.sum(-1, keepdims=True), summed(x.shape[-1], np.abs(x).sum(-1, keepdims=True)))

    def of_all(x: Array) -> Near:
        return Near(np.asarray(x.sum()), summed(x.size, np.abs(x).sum()))

    for name, op, reference in (("SUM_ROWS", ops.sum_rows, of_rows), ("SUM", ops.sum, of_all)):
        for level, shape in SHAPES:
            yield computed(name, level, op, reference, Input(shape))
        for x in (Input(ODD, view="transposed"), Input(ODD, view="sliced"), Input(ODD, view="broadcast")):
            yield computed(name, FULL, op, reference, x)
        for x in (Input(ODD, "bf16"), Input((3, 64), "q4_1"), Input((2, 3, 2, 37), view="reversed")):
            yield computed(name, FULL, op, reference, x)
        yield computed(name, FULL, op, reference, Input(ODD, "f16", fill=cycled([60000])), note="past f16's range")
        yield computed(name, FULL, op, reference, Input(ODD, "i8", fill=integers(100, 127)), gives="i32")
        for dtype, most in (("i32", 2**25), ("i64", 2**55)):
            yield computed(name, FULL, op, reference, Input(ODD, dtype, fill=integers(-most, most)), gives=dtype)
    # Small whole numbers add up exactly in any order, so one that is dropped or counted twice shows.
    for level, x in (
        (QUICK, Input((1000003,), fill=integers(1, 3))),
        (FULL, Input(ODD, "f64", fill=integers(1, 2**40))),
    ):
        yield computed("SUM", level, ops.sum, lambda x: Near(np.asarray(x.sum())), x, gives=x.dtype)
    yield computed("SUM", TINY, ops.sum, of_all, Input(()))
    many = Input((70001, 3), fill=integers(1, 99))  # more rows than one axis of a grid may have
    yield computed("SUM_ROWS", FULL, ops.sum_rows, lambda x: Near(x.sum(-1, keepdims=True)), many)


def _normalized(x: Array, norm: Array) -> Near:
    return Near(x / norm, summed(x.shape[-1], np.abs(x / norm)) + 12 * U * np.abs(x / norm))


def _rms_norm(x: Array, eps: float) -> Near:
    return _normalized(x, np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps))


def _l2_norm(x: Array, eps: float) -> Near:
    return _normalized(x, np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), eps))


def _norms() -> Iterator[Case]:
    for name, op, reference in (("RMS_NORM", ops.rms_norm, _rms_norm), ("L2_NORM", ops.l2_norm, _l2_norm)):
        for level, shape in SHAPES:
            yield computed(name, level, op, reference, Input(shape), eps=1e-6)
        yield computed(name, TINY, op, reference, Input(ODD, fill=normal(0.01)), eps=0.5)
        yield computed(name, TINY, op, reference, Input(ODD, fill=cycled([0])), eps=1e-6, note="zeros")
        for x in (Input((2, 3, 37), view="transposed"), Input(ODD, "f16", fill=normal(1000)), Input(ODD, "bf16")):
            yield computed(name, FULL, op, reference, x, gives=x.dtype, eps=1e-5)

    def weighted(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        return ops.rms_norm(x * residual, 1e-5) * weight

    def reference_weighted(x: Array, residual: Array, weight: Array) -> Near:
        norm = _rms_norm(x * residual, 1e-5)
        return Near(norm.values * weight, norm.slack * np.abs(weight))

    inputs = Input((3, 576)), Input((3, 576)), Input((576,))
    yield computed("RMS_NORM", FULL, weighted, reference_weighted, *inputs, note="fused")
    yield computed("RMS_NORM", QUICK, specialized(weighted, 0, 1), reference_weighted, *inputs, note="compiled")


def _softened(x: Array, mask: Array | float = 0.0, scale: float = 1.0) -> Near:
    scores = x * scale + mask
    seen = np.isfinite(scores)
    peak = np.max(scores, -1, keepdims=True, where=seen, initial=-1e300)
    weights = np.exp(scores - peak)
    result = np.nan_to_num(weights / weights.sum(-1, keepdims=True))
    # An error in a score is a relative error in its weight, and in the sum.
    largest = np.max(np.abs(x * scale) + np.abs(mask), -1, keepdims=True, where=seen, initial=0)
    return Near(result, summed(x.shape[-1], result) + (16 + 6 * largest) * U * result)


def _soft_max() -> Iterator[Case]:
    def causal(rng: np.random.Generator, shape: Shape) -> Array:
        """The first row is wholly masked."""
        return np.where(np.arange(shape[-1]) < 17 * np.arange(shape[-2])[:, None], rng.normal(size=shape), -np.inf)

    for level, shape in SHAPES:
        yield computed("SOFT_MAX", level, ops.soft_max, _softened, Input(shape, fill=normal(3)))
    yield computed("SOFT_MAX", TINY, ops.soft_max, _softened, Input(ODD, fill=normal(100)), scale=-2.5)
    for level, mask in ((TINY, "f32"), (FULL, "f16")):
        inputs = Input((2, *ODD)), Input(ODD, mask, fill=causal)
        yield computed("SOFT_MAX", level, ops.soft_max, _softened, *inputs, scale=0.25)
    yield computed("SOFT_MAX", FULL, ops.soft_max, _softened, Input(ODD, "f16", "transposed"), gives="f16")
    yield computed("SOFT_MAX", FULL, ops.soft_max, _softened, Input(ODD, view="sliced"), Input((3, 1)))
