"""Searches a codebook for the points and scales that leave a block the least weighted squared error.

Every point is tried. That is cheap because a point's error is the sum of its halves' errors, its head's and its tail's,
and a half has at most 81 patterns of levels. With those errors in a table, a point costs a load and a minimum. A
vector's lanes are different parts of the block, so all lanes read the same entries and nothing is gathered.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import lang
from ggjit.dtypes.encoding import LARGEST_HALF, Run, lanes_for, reciprocal
from ggjit.dtypes.scale_search import Levels, Weighted, as_half, best, error_of
from ggjit.lang import F32, I32, Index, Value, Var

Element = Callable[[Index], tuple[Value, Value]]  # from a position within a point, to the element there and its weight

POINT_BITS = 11  # above them, a code has a bit that moves the point down
POINT_MASK = (1 << POINT_BITS) - 1
SMALLEST_HALF = 2.0**-24
TAIL_MASK = 127  # holds the number of any pattern
UNROLLED = 4
STRETCHES = np.linspace(1, 1.2, 16).tolist()  # scales tried, over the least whose subscales reach every group's step


class OddLevels(Levels):
    def nearest(self, x: Value) -> Value:
        return lang.clamp(lang.rint(x * 0.5 - 0.5) * 2.0 + 1.0, float(self.lowest), float(self.highest))


@dataclass(frozen=True)
class Grid:
    """A codebook. An element is scale * (2 * subscale + 1) * unit * (point ± shift)."""

    points: NDArray[Any]  # (count, 4 or 8) of int8
    unit: float
    subscales: int  # how many there are
    shift: float = 0.0
    # The search first tries steps that put the top level at these shares of a group's largest element. Then it tries
    # this many subscales around the best. Twice as many trials gain under 1% on real weights.
    reaches: tuple[float, ...] = (0.6, 0.78, 1.0, 1.3)
    nudges: int = 4

    @property
    def size(self) -> int:
        return int(self.points.shape[1])

    @cached_property
    def levels(self) -> list[float]:
        return [float(level) * self.unit for level in np.unique(self.points)]

    def moved(self, down: Value) -> Value:
        return (1 - 2 * down).cast(F32) * (self.shift * self.unit)

    def level(self, code: Value, at: Value) -> Value:
        """Element `at` of a code's point, in steps."""
        at = (code & POINT_MASK) * self.size + at.cast(I32)
        word = lang.table(self.points.tobytes())[at >> 2]
        level = lang.byte(word, (at & 3).bitcast(lang.U32), signed=True).cast(F32) * self.unit
        return level + self.moved(code >> POINT_BITS) if self.shift else level

    def nearest(self, element: Element, step: Value, down: Value | None = None) -> tuple[Value, Value]:
        """The least error in each of `step`'s lanes, and its code. Without `down`, both directions are tried."""
        if not self.shift:
            return self._nearest(element, step)
        error, code = Var(lang.const(3e38, step.type)), Var(lang.const(0, I32.vector(step.lanes)))
        with lang.rolled(2 if down is None else 1) as number:
            way = number.cast(I32) if down is None else down

            def shifted(at: Index) -> tuple[Value, Value]:
                x, weight = element(at)
                return x - step * self.moved(way), weight

            found, point = self._nearest(shifted, step)
            code.value = lang.select(found < error.value, point | way << POINT_BITS, code.value)
            error.value = lang.minimum(found, error.value)
        return error.value, code.value

    def _nearest(self, element: Element, step: Value) -> tuple[Value, Value]:
        base, half, lanes = len(self.levels), self.size // 2, step.lanes
        patterns = base**half
        errors, floor = lang.array(F32, 2 * patterns * lanes), Var(lang.const(0.0, step.type))

        def entry(pattern: Value) -> Value:
            return lang.ramp(pattern * lanes, lanes)

        with lang.rolled(2) as side:
            errors[entry(side * patterns)] = lang.const(0.0, step.type)
            for place in range(half):  # each element multiplies the patterns by its levels
                x, weight = element(side * half + place)
                costs = [weight * (x - step * level) * (x - step * level) for level in self.levels]
                # What no point can avoid is kept apart, or one important element would round the others' errors away.
                least = reduce(lang.minimum, costs)
                floor.value += least
                with lang.rolled(base**place) as known:
                    before = errors[entry(side * patterns + known)]
                    for digit, cost in enumerate(costs):
                        errors[entry(side * patterns + known + digit * base**place)] = before + (cost - least)

        # Floats that are not negative sort as integers do, so a tail's error can carry its number in its low bits.
        keys = lang.Array(errors.buffer, I32)
        with lang.rolled(patterns) as tail:
            keys[entry(tail + patterns)] = keys[entry(tail + patterns)] & ~TAIL_MASK | tail.cast(I32)
        starts, tails, numbers = self._by_head
        bounds, offsets = (lang.table(each.astype("<u4").tobytes()) for each in (starts, (tails + patterns) * lanes))
        lowest, pair = Var(lang.const(0x7F000000, I32.vector(lanes))), Var(lang.const(0, I32.vector(lanes)))
        with lang.rolled(patterns) as head:
            closest = Var(lang.const(0x7F000000, lowest.type))
            with lang.loop(bounds[head], bounds[head + 1], UNROLLED) as first:
                found = [keys[lang.ramp(offsets[first + n], lanes)] for n in range(UNROLLED)]
                closest.value = reduce(lang.minimum, [*found, closest.value])
            error = (errors[entry(head)] + closest.value.bitcast(F32)).bitcast(I32)
            pair.value = lang.select(
                error < lowest.value, (closest.value & TAIL_MASK) + head.cast(I32) * patterns, pair.value
            )
            lowest.value = lang.minimum(error, lowest.value)
        both = lang.table(numbers.tobytes())[pair.value >> 1].bitcast(I32)
        return lowest.value.bitcast(F32) + floor.value, both >> (pair.value & 1) * 16 & POINT_MASK

    @cached_property
    def _by_head(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Where each head's tails start; the tails, repeated to fill whole turns of a loop; and each pair's point."""
        base, half = len(self.levels), self.size // 2
        digits = np.searchsorted(np.unique(self.points), self.points).reshape(-1, 2, half)
        heads, tails = (digits @ base ** np.arange(half)).T
        runs = [
            np.resize(own := tails[heads == head], -(-len(own) // UNROLLED) * UNROLLED) for head in range(base**half)
        ]
        numbers = np.zeros(base**self.size + base % 2, "<u2")
        numbers[heads * base**half + tails] = np.arange(len(heads))
        return np.cumsum([0, *map(len, runs)]), np.concatenate(runs), numbers


def fit_grid(block: Weighted, grid: Grid, group: int, shared_direction: bool) -> tuple[Value, Run, Run]:
    """An f16 scale, a subscale for each `group` elements, and a code for each point."""
    size, count, groups = grid.size, block.x.size // grid.size, block.x.size // group
    share = group // size  # points in a group
    lanes = lanes_for(count) if lang.capabilities().lanes > 1 else 1
    largest = lang.maximum(block.x.magnitude(), SMALLEST_HALF)  # the unit of all sums, so that none overflows
    # Transposed, so that a vector holds the same element of adjacent points.
    x = Run.empty(block.x.size).fill(lambda at: block.x[at % count * size + at // count] / largest)
    weights = Run.empty(block.x.size).fill(lambda at: block.weights[at % count * size + at // count])
    steps, codes = Run.empty(count), Run.empty(count, I32)  # the best so far, for each point
    crosses, squares = Run.empty(count), Run.empty(count)

    def keep_best(trials: int, step_of: Callable[[Value, Value], Value]) -> None:
        """Tries `step_of(trial, group)` for each trial. Each group keeps the step and the codes that err least.

        Then `crosses` and `squares` are each point's sums for a least-squares fit of a factor to its step.
        """
        least = Run.empty(groups).fill(lambda _: lang.const(3e38, F32))
        tried_steps, tried_codes, errors = Run.empty(count), Run.empty(count, I32), Run.empty(count)
        with lang.rolled(trials << shared_direction) as trial:
            tried_steps.fill(lambda at: step_of(trial >> shared_direction, at // share))
            with lang.rolled(0, count, lanes) as first:
                at = lang.ramp(first, lanes)
                errors[at], tried_codes[at] = grid.nearest(
                    lambda place: (x[at + place * count], weights[at + place * count]),
                    tried_steps[at],
                    trial.cast(I32) & 1 if shared_direction else None,
                )
            with lang.rolled(groups) as number, lang.when((error := errors.part(number, share).sum()) < least[number]):
                least[number], own = error, lang.ramp(number * share, share)
                steps[own], codes[own] = tried_steps[own], tried_codes[own]
        with lang.rolled(0, count, lanes) as first:
            at = lang.ramp(first, lanes)
            cross, square = (Var(lang.const(0.0, F32.vector(lanes))) for _ in range(2))
            with lang.rolled(size) as place:
                value, own = grid.level(codes[at], place) * steps[at], at + place * count
                cross.value += weights[own] * value * x[own]
                square.value += weights[own] * value * value
            crosses[at], squares[at] = cross.value, square.value

    # Every codebook has a point that is all its lowest level, but not one that is all its highest.
    is_flat = block.x.fold(lang.minimum, abs) > largest * 0.8
    top = lang.select(is_flat, abs(grid.levels[0]), grid.levels[-1])
    wanted = Weighted(
        Run.empty(groups), Run.empty(groups)
    )  # each group's step were it free, and the cost of missing it
    with lang.rolled(groups) as number:
        wanted.x[number] = block.x.part(number, group).magnitude() / (largest * top)
    reaches = lang.table(np.array(grid.reaches, "<f4").tobytes())
    keep_best(len(grid.reaches), lambda at, number: wanted.x[number] * reaches[at].bitcast(F32))
    with lang.rolled(groups) as number:
        step, (cross, square) = steps[number * share], (each.part(number, share).sum() for each in (crosses, squares))
        wanted.x[number] = step * lang.maximum(cross, 0.0) * reciprocal(square)
        wanted.weights[number] = square * reciprocal(step * step)

    odd, first_guess = OddLevels(1, 2 * grid.subscales - 1), wanted.x.magnitude() / (2.0 * grid.subscales - 1)

    def evaluate(stretch: Value) -> Sequence[Value]:
        return error_of(wanted, odd, first_guess * stretch, 0.0, lang.const(1.0, F32)), first_guess * stretch

    scale = lang.maximum(as_half(best([[each] for each in STRETCHES], odd, evaluate, 1)[0] * largest), SMALLEST_HALF)
    unit = scale / largest

    def nudged(trial: Value, number: Value) -> Value:
        lowest = lang.rint((wanted.x[number] / unit - grid.nudges) * 0.5)
        return ((lang.clamp(lowest, 0.0, float(grid.subscales - grid.nudges)) + trial.cast(F32)) * 2.0 + 1.0) * unit

    keep_best(grid.nudges, nudged)
    subscales = Run.empty(groups, I32).fill(lambda at: (steps[at * share] / unit * 0.5).cast(I32))
    correction = lang.maximum(crosses.sum(), 0.0) * reciprocal(squares.sum())
    # A block out of range keeps the largest scale, which reports it.
    return as_half(scale * lang.select(scale < LARGEST_HALF, correction, 1.0)), subscales, codes
