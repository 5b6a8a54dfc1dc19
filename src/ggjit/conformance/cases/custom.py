"""`map_custom` and `custom`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ggjit import kernel as k
from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, refused, specialized, summed
from ggjit.conformance.cases.reductions import SHAPES
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import ODD, Input, cycled, indices
from ggjit.errors import RangeError
from ggjit.ops import Tensor

INTEGERS = (-(2**31), 2**31 - 1, 2**24 + 1, -7, -2, -1, 0, 1, 3, 6, 31, 32)
FLOATS = (-7.5, -2.0, -0.25, 0.5, 1.0, 3.0, 4.75)


def element_cases() -> Iterator[Case]:
    def fn(x: Any, y: Any) -> Any:
        return k.select((x > 0) & (y != 1), x * y, 2 - abs(x) / 4)

    def reference(x: Array, y: Array) -> Near:
        result = np.where((x > 0) & (y != 1), x * y, 2 - abs(x) / 4)
        return Near(result, 4 * U * (np.abs(result) + 2))

    run = partial(ops.map_custom, fn)
    for level, shape in SHAPES:
        yield computed("MAP_CUSTOM", level, run, reference, Input(shape), Input(shape, fill=cycled([1, 0.5, -3])))
    yield computed("MAP_CUSTOM", FULL, run, reference, Input(ODD, "f16", "transposed"), Input((3, 1), "i8"))
    product = partial(ops.map_custom, lambda x, y: x * x * y, grad=lambda g, x, y: (2 * g * x * y, g * x * x))
    yield differentiated("MAP_CUSTOM", FULL, product, lambda x, y: x * x * y, Input((3, 5)), Input((5,)), by=1)


def _each(functions: Callable[..., list[Any]], count: int) -> Callable[..., Tensor]:
    """One kernel with a row of results for each of the functions."""

    def fn(at: Any, a: Any, b: Any) -> Any:
        return sum(k.select(at[0] == n, each, 0) for n, each in enumerate(functions(k, a[at[1]], b[at[2]])))

    return lambda a, b: ops.custom(fn, (count, a.size, b.size), a, b)


def operator_cases() -> Iterator[Case]:
    def whole(lib: Any, a: Any, b: Any) -> list[Any]:
        bits = [a & b, a | b, a ^ ~b, a >> b, (a == b) | ~(a >= b), lib.maximum(a, b), lib.minimum(a, b)]
        return [a // b, a % b, a // 3, a % -4, 7 - a * b, a**3, abs(-a), a << b, *bits]

    def real(lib: Any, a: Any, b: Any) -> list[Any]:
        elementary = [lib.exp(a), lib.log(abs(a)), lib.sqrt(abs(a)), lib.tanh(a), lib.sin(a), lib.cos(a), lib.floor(a)]
        return [a // b, a % b, a / b, a**-2, abs(a) ** b, a ** lib.floor(b), abs(a) ** 0.5, 2**a, *elementary]

    def odd(lib: Any, a: Any, b: Any) -> list[Any]:
        return [a == b, a != b, a < b, a >= b, lib.maximum(a, b) > 0, lib.minimum(a, b) < 9, lib.select(a, 1, 2)]

    def exactly(a: Array, b: Array) -> Near:
        return Near(np.stack(np.broadcast_arrays(*whole(np, a[:, None].astype(np.int32), b.astype(np.int32)))))

    def nearly(a: Array, b: Array) -> Near:
        results = np.stack(np.broadcast_arrays(*real(np, a[:, None], b)))
        return Near(results, 1e-6 + 1e-5 * np.abs(results))  # a power's logarithm is up to 16, and within 4e-7

    def truly(a: Array, b: Array) -> Near:
        a = a[:, None]
        tests = [a == b, a != b, a < b, a >= b, np.maximum(a, b) > 0, np.minimum(a, b) < 9, np.where(a, 1, 2)]
        return Near(np.stack(np.broadcast_arrays(*tests, True, np.nan_to_num(a).clip(-(2**31), 2**31 - 1).astype(int))))

    x = Input((len(INTEGERS),), "i32", fill=cycled(INTEGERS))
    yield computed("CUSTOM", FULL, _each(whole, 15), exactly, x, x, gives="i32", note="integers")
    x = Input((2 * len(FLOATS),), fill=cycled(FLOATS))
    yield computed("CUSTOM", FULL, _each(real, 15), nearly, x, x, note="floats")
    x = Input((9,), fill=cycled([np.nan, np.inf, -np.inf, 0, -2.5, 1, 3e9]))
    run = _each(lambda lib, a, b: [*odd(lib, a, b), lib.sqrt(lib.minimum(-1, 0)) != 0, lib.to_int(a)], 9)
    yield computed("CUSTOM", FULL, run, truly, x, x, gives="i32", note="NaN and infinities")


def row_cases() -> Iterator[Case]:
    def rescaled(x: Any) -> Any:
        return (x - k.row_min(x)) * k.row_mean(abs(x - k.row_max(x)))

    def reference(x: Array) -> Near:
        lowest, highest = x.min(-1, keepdims=True, initial=np.inf), x.max(-1, keepdims=True, initial=-np.inf)
        result = (x - lowest) * np.abs(x - highest).sum(-1, keepdims=True) / x.shape[-1]
        return Near(result, summed(x.shape[-1], result) + 6 * U * result)

    for level, shape in SHAPES:
        yield computed("MAP_CUSTOM", level, partial(ops.map_custom, rescaled), reference, Input(shape), note="rows")
    above = partial(ops.map_custom, lambda x, y: k.row_sum(x > y))
    inputs = Input(ODD, view="transposed"), Input((37,))
    yield computed("MAP_CUSTOM", FULL, above, lambda x, y: Near((x > y).sum(-1, keepdims=True)), *inputs, gives="i32")


def index_cases() -> Iterator[Case]:
    def shifted(x: Tensor, shifts: Tensor) -> Tensor:
        """Nothing guards against a negative column."""

        def fn(at: Any, x: Any, shifts: Any) -> Any:
            i, j = at[0] - 1, at[1] + shifts[at[0]]
            return k.select((i >= 0) & (j < x.shape[1]), x[i, j], -1)

        return ops.custom(fn, x.shape, x, shifts)

    def reference(x: Array, shifts: Array) -> Near:
        result = np.full(x.shape, -1.0)
        for i in range(1, len(x)):
            rest = x[i - 1, shifts[i] :]
            result[i, : len(rest)] = rest
        return Near(result)

    shifts = indices([-99, 5, 2**30])
    yield computed("CUSTOM", TINY, shifted, reference, Input(ODD), shifts)
    yield refused("CUSTOM", TINY, shifted, RangeError, Input(ODD), indices([0, 0, -1]), note="a negative index")
    yield computed("CUSTOM", QUICK, shifted, reference, Input((0, 37)), indices(np.zeros(0, int)))
    yield computed("CUSTOM", FULL, shifted, reference, Input((3, 64), "q4_0"), shifts)
    yield computed("CUSTOM", FULL, specialized(shifted, 0, 1), reference, Input(ODD), shifts, note="compiled")

    def looked_up(table: Tensor, ids: Tensor) -> Tensor:
        return ops.custom(lambda at, table, ids: table[ids[at]], ids.shape, table, ids)

    yield computed("CUSTOM", FULL, looked_up, lambda x, ids: Near(x[ids]), Input((5,)), indices(np.arange(37) % 5))
    for size, bad in ((5, 5), (5, -(2**31)), (0, 0)):
        ids = indices([0] * 11 + [bad] + [0] * 25)
        yield refused("CUSTOM", FULL, looked_up, RangeError, Input((size,)), ids, note=f"index {bad}")
