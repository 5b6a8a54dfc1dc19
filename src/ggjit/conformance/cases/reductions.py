"""Sums, means and counts."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, computed, specialized, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import ODD, Input, Shape, cycled, integers, normal

# Shorter than a vector, past a workgroup, and past the run that one accumulator takes.
SHAPES: tuple[tuple[Level, Shape], ...] = (
    (TINY, ODD),
    (TINY, (2, 1)),
    (TINY, (0, 5)),
    (TINY, (2, 0)),
    (QUICK, (70, 257)),
    (QUICK, (2, 5003)),
)

MEAN, CUMSUM = partial(ops.mean, axis=-1, keepdims=True), partial(ops.cumsum, axis=-1)


def _of_rows(x: Array) -> Near:
    return Near(x.sum(-1, keepdims=True), summed(x.shape[-1], np.abs(x).sum(-1, keepdims=True)))


def _exact_rows(x: Array) -> Array:
    return np.asarray(x.sum(-1, keepdims=True))


def sum_cases() -> Iterator[Case]:
    def of_all(x: Array) -> Near:
        return Near(np.asarray(x.sum()), summed(x.size, np.abs(x).sum()))

    for name, op, reference in (("SUM_ROWS", ops.sum_rows, _of_rows), ("SUM", ops.sum, of_all)):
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
        yield computed("SUM", level, ops.sum, np.sum, x, gives=x.dtype)
    yield computed("SUM", TINY, ops.sum, of_all, Input(()))
    many = Input((70001, 3), fill=integers(1, 99))  # more rows than one axis of a grid may have
    yield computed("SUM_ROWS", FULL, ops.sum_rows, _exact_rows, many)


def long_and_leading_cases() -> Iterator[Case]:
    small = integers(1, 9)
    for level, shape in ((TINY, (5, 7)), (QUICK, (1061, 131)), (QUICK, (3, 9001)), (QUICK, (4, 0))):
        yield computed("SUM_ROWS", level, ops.sum_rows, _exact_rows, Input(shape, view="transposed", fill=small))
    yield computed("SUM_ROWS", FULL, ops.sum_rows, _exact_rows, Input((3, 40003), fill=small))
    leading = specialized(lambda x: ops.sum_rows(x.T), 0)
    yield computed("SUM_ROWS", FULL, leading, lambda x: _exact_rows(x.T), Input((70, 37), fill=small), note="compiled")

    def of_norm(x: Array) -> Near:
        return _of_rows(x / np.sqrt((x * x).sum()))

    long = Input((40003,), fill=small)
    yield computed("SUM_ROWS", FULL, lambda x: ops.sum_rows(ops.l2_norm(x, 0)), of_norm, long, note="of a norm")
    yield differentiated("SUM", FULL, ops.sum, np.sum, Input((3, 5)))
    inputs = Input((2, 3, 4, 5)), Input((3, 1, 1))
    yield differentiated("SUM_ROWS", FULL, ops.add, np.add, *inputs, by=1, note="of a bias for each channel")


def mean_cases() -> Iterator[Case]:
    def reference(x: Array) -> Near:
        total = _of_rows(x)
        return Near(total.values / x.shape[-1], 2 * total.slack / x.shape[-1])

    for level, shape in SHAPES:
        if shape[-1]:
            yield computed("MEAN", level, MEAN, reference, Input(shape))
    yield computed("MEAN", FULL, MEAN, reference, Input(ODD, "f16", "transposed", cycled([60000, 50000])))
    yield computed("MEAN", FULL, MEAN, reference, Input(ODD, "i32", fill=integers(2**30, 2**31 - 1)))
    yield differentiated("MEAN", FULL, MEAN, reference, Input((3, 5)))


def running_sum_cases() -> Iterator[Case]:
    def reference(x: Array) -> Near:
        return Near(x.cumsum(-1), summed(x.shape[-1], np.abs(x).cumsum(-1)))

    for level, shape in SHAPES:
        yield computed("CUMSUM", level, CUMSUM, reference, Input(shape))
    yield computed("CUMSUM", TINY, CUMSUM, reference, Input(ODD, fill=cycled([1] * 20 + [np.inf])), note="infinite")
    yield computed("CUMSUM", QUICK, CUMSUM, lambda x: Near(x.cumsum(-1)), Input((2, 70001), fill=integers(1, 9)))
    yield computed("CUMSUM", FULL, CUMSUM, reference, Input((2, *ODD), "f16", "transposed", normal(20000)))
    large = Input(ODD, "i32", fill=integers(2**24, 2**25))
    yield computed("CUMSUM", FULL, specialized(CUMSUM, 0), reference, large, gives="i32", note="compiled")
    yield differentiated("CUMSUM", FULL, CUMSUM, reference, Input((2, 19)))


def count_cases() -> Iterator[Case]:
    def counted(level: Level, a: Input, b: Input) -> Case:
        return computed("COUNT_EQUAL", level, ops.count_equal, lambda a, b: Near(np.sum(a == b)), a, b, gives="i32")

    near = integers(2**30, 2**30 + 2)  # all one number to an f32
    for level, size in ((TINY, 37), (TINY, 0), (QUICK, 5003), (FULL, 70001)):
        yield counted(level, Input((size,), "i32", fill=near), Input((size,), "i32", fill=near))
    floats = Input((3, 70), fill=cycled([2**30, np.nan, 0.5, 2**30]))
    yield counted(FULL, Input((3, 70), "i32", "transposed", near), floats)
