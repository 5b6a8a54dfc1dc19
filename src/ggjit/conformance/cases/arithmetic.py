"""`add`, `sub`, `mul`, `div`, `add_id` and `scale`."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed, refused, specialized
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import ODD, Input, indices, integers
from ggjit.errors import RangeError


def binary_cases() -> Iterator[Case]:
    # The roundings that each may cost: GPU languages allow a quotient 2.5 units in the last place.
    for name, combine, roundings in (
        ("ADD", operator.add, 1),
        ("SUB", operator.sub, 1),
        ("MUL", operator.mul, 1),
        ("DIV", operator.truediv, 6),
    ):
        yield from _combined(name, combine, roundings)

    def chain(a: Any, b: Any, c: Any) -> Any:
        return (a * b - c) * 0.5 + a

    def chained(a: Array, b: Array, c: Array) -> Near:
        return Near(chain(a, b, c), 4 * U * (np.abs(a * b) + np.abs(c) + np.abs(a)))

    inputs = Input(ODD), Input(ODD[1:]), Input(ODD, view="reversed")
    yield computed("ADD", QUICK, chain, chained, *inputs, note="fused")
    yield computed("ADD", FULL, specialized(chain, 0, 2), chained, *inputs, note="compiled")
    # Past 65,535 workgroups of 256 threads, which is all that one axis of a grid may have.
    yield computed(
        "ADD", FULL, ops.add, lambda a, b: Near(a + b), Input((4099, 1), "i8"), Input((4099,), "i8"), gives="i8"
    )


def _combined(name: str, combine: Callable[[Any, Any], Any], roundings: int) -> Iterator[Case]:
    op = getattr(ops, name.lower())

    def case(level: Level, a: Input, b: Input, gives: str) -> Case:
        unit = 2.0**-53 if gives == "f64" else U

        def reference(a: Array, b: Array) -> Near:
            return Near(np.asarray(combine(a, b)), roundings * unit * np.abs(combine(a, b)))

        return computed(name, level, op, reference, a, b, gives=gives)

    def with_number(level: Level, x: Input, number: float, first: bool) -> Case:
        def run(x: Any, number: float, first: bool) -> Any:
            return combine(number, x) if first else combine(x, number)

        def reference(x: Array, number: float, first: bool) -> Near:
            return Near(run(x, number, first), roundings * U * np.abs(run(x, number, first)))

        gives = "f32" if name == "DIV" else x.dtype
        return computed(name, level, run, reference, x, gives=gives, number=number, first=first)

    for level, shape in ((TINY, ODD), (TINY, ()), (TINY, (0, 5)), (QUICK, (7, 10007))):
        yield case(level, Input(shape), Input(shape), "f32")
    yield case(FULL, Input((2, 3, 37)), Input((3, 1)), "f32")
    yield case(FULL, Input(ODD, view="transposed"), Input(ODD, view="sliced"), "f32")
    for a, b, gives in (("f16", "f16", "f16"), ("bf16", "bf16", "bf16"), ("f16", "f32", "f32"), ("f64", "f64", "f64")):
        yield case(FULL, Input(ODD, a), Input(ODD, b), gives)
    yield with_number(FULL, Input(ODD), 1.75, first=name in ("SUB", "DIV"))
    for by in range(2):
        yield differentiated(name, FULL, op, combine, Input((3, 1)), Input((5,), fill=integers(1, 4)), by=by)
    if name == "DIV":
        yield case(FULL, Input(ODD, "i32"), Input(ODD, "i16", fill=integers(1, 99)), "f32")
        return
    large = integers(-(2**30), 2**30)
    yield case(QUICK if name == "MUL" else FULL, Input(ODD, "i32", fill=large), Input(ODD, "i32", fill=large), "i32")
    yield case(FULL, Input(ODD, "i64", fill=integers(-(2**62), 2**62)), Input(ODD, "i8"), "i64")
    if name == "ADD":
        yield with_number(FULL, Input(ODD, "i32", fill=large), -(2**24) - 1, first=False)
        yield case(FULL, Input((3, 64), "q4_0"), Input((64,)), "f32")
        yield case(FULL, Input(ODD, "f16"), Input(ODD, "bf16"), "f32")
        yield case(FULL, Input((2, 1, 3, 1, 2, 5)), Input((3, 1, 2, 1, 5), view="broadcast"), "f32")


def sum_cases() -> Iterator[Case]:
    def biased(a: Array, b: Array, ids: Array) -> Near:
        return Near(a + b[ids], U * np.abs(a + b[ids]))

    a, b, ids = Input((2, 3, 37)), Input((5, 37)), [[4, 0, 4], [1, 2, 0]]
    yield computed("ADD_ID", TINY, ops.add_id, biased, a, b, indices(ids, view="sliced"))
    yield computed("ADD_ID", TINY, ops.add_id, biased, Input((0, 3, 37)), b, indices(np.zeros((0, 3))))
    yield refused("ADD_ID", TINY, ops.add_id, RangeError, a, b, indices([[4, 0, 5], [1, 2, 0]]), note="id 5")
    inputs = Input((2, 3, 37), view="transposed"), Input((5, 37), "f16"), indices(ids)
    yield computed("ADD_ID", FULL, specialized(ops.add_id, 0, 2), biased, *inputs, note="compiled")

    def cast(a: Array, b: Array, dtype: str) -> Near:
        """q8_0 moves an element by half a step, and by what rounding the step to f16 does to 127 of them."""
        peaks = np.abs(a + b).reshape(3, -1, 32).max(-1).repeat(32, -1)
        return Near(a + b, peaks * (0.5 / 127 + 2.0**-10) if dtype == "q8_0" else U * np.abs(a + b))

    for first, second, dtype in (("q8_0", "f32", "q8_0"), ("f16", "f16", "f32")):
        yield computed(
            "ADD", FULL, ops.add, cast, Input((3, 64), first), Input((64,), second), gives=dtype, dtype=dtype
        )


def scale_cases() -> Iterator[Case]:
    def scaled(x: Array, factor: float, bias: float = 0.0) -> Near:
        return Near(x * factor + bias, 3 * U * (np.abs(x * factor) + abs(bias)))

    for level, x in (
        (TINY, Input(ODD)),
        (TINY, Input((2, 0))),
        (FULL, Input(ODD, "f16", "stepped")),
        (FULL, Input(ODD, "bf16")),
    ):
        yield computed("SCALE", level, ops.scale, scaled, x, gives=x.dtype, factor=-0.3)
        yield computed("SCALE", level, ops.scale, scaled, x, gives=x.dtype, factor=2.0, bias=0.7)
    yield differentiated("SCALE", FULL, ops.scale, scaled, Input((3, 5)), factor=-0.3, bias=0.7)
