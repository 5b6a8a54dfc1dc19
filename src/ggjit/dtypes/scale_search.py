"""Searches for the scales that leave a block the least weighted squared error.

For fixed codes the best step (and offset) is a least-squares fit, and for a fixed step the best codes are the nearest.
So a search rounds a group in several ways, fits each, and keeps the best. A vector's lanes are those candidates: they
share each element, and nothing is summed across lanes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ggjit import lang
from ggjit.dtypes.encoding import LARGEST_HALF, Run, lanes_for, reciprocal
from ggjit.lang import F32, I32, U32, Value, Var

# About the rounding error of a fit's sums. A candidate must beat the plain one by this much, so that groups which
# many steps fit exactly all choose alike, and can share a scale.
TIE_MARGIN = 5e-7


@dataclass(frozen=True)
class Levels:
    """The multiples of a step that codes 0, 1, ... stand for: here, every whole number in a range."""

    lowest: int
    highest: int

    def nearest(self, x: Value) -> Value:
        return lang.rint(lang.clamp(x, float(self.lowest), float(self.highest)))

    def code(self, x: Value) -> Value:
        return self.nearest(x) - float(self.lowest)

    def targets(self) -> Sequence[float]:
        """Candidate levels for a group's largest element: the end further from zero first, then points near it."""
        end = self.lowest or self.highest
        return [end, *np.linspace(abs(end) + 0.9, max(abs(end) * 0.92 - 0.6, abs(end) - 4), 15) * np.sign(end)]

    def lanes(self, count: int) -> int:
        """How many of `count` candidates to try at once."""
        return lanes_for(count) if lang.capabilities().lanes > 1 else 1


@dataclass(frozen=True)
class NonlinearLevels(Levels):
    table: tuple[int, ...]  # 16 of them, rising

    @property
    def _borders(self) -> list[float]:
        return [(a + b) / 2 for a, b in itertools.pairwise(self.table)]

    def nearest(self, x: Value) -> Value:
        """A polynomial replaces 15 comparisons, so very near a border the level on its other side may be chosen."""
        position = np.polynomial.polynomial.polyfit(self._borders, range(1, 16), 5).tolist()
        code = lang.polynomial(lang.clamp(x, float(self.lowest), float(self.highest)), position).cast(I32).bitcast(U32)
        return lang.byte(lang.lookup(self.table, code), 0, signed=True).cast(F32)

    def code(self, x: Value) -> Value:
        return count_above(x, self._borders)

    def targets(self) -> Sequence[float]:
        return [self.lowest, *np.linspace(1.12, 0.86, 9) * self.lowest, *np.linspace(0.9, 1.12, 6) * self.highest]

    def lanes(self, count: int) -> int:
        """A byte shuffle takes exactly one register."""
        return min(count, lang.capabilities().lanes)


def count_above(x: Value, borders: Sequence[Value | float]) -> Value:
    """How many of the borders `x` is above."""
    return sum((lang.select(x > border, lang.const(1, I32), 0) for border in borders), lang.const(0, I32))


@dataclass(frozen=True)
class Weighted:
    """Elements, with the weight of each one's squared error."""

    x: Run
    weights: Run

    def part(self, number: Value, size: int) -> Weighted:
        return Weighted(self.x.part(number, size), self.weights.part(number, size))

    def sums(self, lanes: int, terms: Callable[[Value, Value], Sequence[Value]], count: int) -> list[Value]:
        """The sum over the elements of each of the `count` values of `terms(x, weight)`."""
        totals = [Var(lang.const(0.0, F32.vector(lanes))) for _ in range(count)]
        with lang.rolled(self.x.size) as at:
            for total, term in zip(totals, terms(self.x[at], self.weights[at]), strict=True):
                total.value += term
        return [total.value for total in totals]


def weigh(x: Run, importance: Run | None, power: Literal[0, 1, 2] = 1) -> Weighted:
    """Weighs each element by its importance times a power of its size, since errors in large ones hurt a model more.

    The weights are about 1 at most, so that no sum overflows.
    """
    unit = reciprocal(x.magnitude())
    mean = x.sum(lambda each: (each * unit) * (each * unit)) / float(x.size) + 1e-6
    share = reciprocal(importance.magnitude()) if importance else 1.0

    def weight(at: Value) -> Value:
        square = (x[at] * unit) * (x[at] * unit)
        size = (lang.const(1.0, F32), lang.sqrt(square + mean * 2.0), square + mean * 0.5)[power]
        # Elements of no importance at all are still fitted, where nothing else in their group matters.
        return size * lang.maximum(importance[at] * share, 1e-12) if importance else size

    return Weighted(x, Run.empty(x.size).fill(weight))


def best(
    candidates: Sequence[Sequence[float]], levels: Levels, evaluate: Callable[..., Sequence[Value]], results: int
) -> list[Value]:
    """`evaluate(*candidate)` returns an error and then `results` values. Returns the values with the least error."""
    count, lanes = len(candidates), levels.lanes(len(candidates))
    table = lang.table(np.array(candidates, "<f4").T.tobytes())
    winners = [Var(lang.const(3e38 if n == 0 else 0.0, F32.vector(lanes))) for n in range(1 + results)]

    def better(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        return [lang.select(b[0] < a[0], new, old) for old, new in zip(a, b, strict=True)]

    with lang.rolled(0, count, lanes) as first:
        tried = evaluate(*(table[lang.ramp(first + n * count, lanes)].bitcast(F32) for n in range(len(candidates[0]))))
        for variable, value in zip(winners, better([each.value for each in winners], tried), strict=True):
            variable.value = value
    values = [each.value for each in winners]
    while lanes := lanes // 2:
        values = better(*([lang.shuffle(each, range(at, at + lanes)) for each in values] for at in (0, lanes)))
    return values[1:]


def fit_step(group: Weighted, levels: Levels) -> Value:
    """The step for which step * level fits a group best."""
    extreme, targets = group.x.extreme(), levels.targets()
    unit = reciprocal(extreme)

    def evaluate(target: Value) -> Sequence[Value]:
        def terms(x: Value, weight: Value) -> Sequence[Value]:
            level = levels.nearest(x * (unit * target))
            return weight * level * (x * unit), weight * level * level

        cross, square = group.sums(target.lanes, terms, 2)
        step = cross * reciprocal(square)
        explained = step * cross  # the error is the group's energy less this
        return explained * (lang.select(target.eq(float(targets[0])), 0.0, TIE_MARGIN) - 1.0), step

    return best([[each] for each in targets], levels, evaluate, 1)[0] * extreme


def fit_line(group: Weighted, levels: Levels, any_offset: bool) -> tuple[Value, Value]:
    """The step and offset for which step * level + offset fits best. Without `any_offset`, that is at most 0."""
    least = group.x.fold(lang.minimum)
    least = least if any_offset else lang.minimum(least, 0.0)
    span = group.x.fold(lang.maximum) - least
    unit = reciprocal(span)
    # The fit is to (x - least) / span, which runs from 0 to 1.
    scaled = Weighted(Run.empty(group.x.size).fill(lambda at: (group.x[at] - least) * unit), group.weights)
    total = group.weights.sum()
    mean = Run.empty(group.x.size).fill(lambda at: scaled.x[at] * group.weights[at]).sum() / total
    ceiling = 1.0 if any_offset else -least * unit

    def evaluate(bottom: Value, top: Value) -> Sequence[Value]:
        """`bottom` and `top` are the levels to which the least and the largest element are mapped."""
        stretch, shift = Var(top - bottom), Var(bottom)
        results = [Var(bottom) for _ in range(3)]
        with lang.rolled(2):  # the second round takes the codes that the first one's fit implies
            factor, addend = stretch.value, shift.value

            def terms(x: Value, weight: Value) -> Sequence[Value]:
                level = levels.nearest(lang.fma(x, factor, addend))
                return weight * level, weight * level * level, weight * level * x

            first, square, cross = (each / total for each in scaled.sums(bottom.lanes, terms, 3))
            variance, covariance = square - first * first, cross - first * mean
            # Where nearly all the weight is on one level, rounding would decide the slope.
            step = lang.select(variance > square * 1e-4, covariance * reciprocal(variance), reciprocal(factor))
            offset = mean - step * first
            step = lang.select(offset > ceiling, (cross - first * ceiling) * reciprocal(square), step)
            offset = lang.minimum(offset, ceiling)
            bias = step * first + offset - mean
            error = step * (step * variance - covariance * 2.0) + bias * bias  # less the elements' variance
            for result, value in zip(results, (error, step, offset), strict=True):
                result.value = value
            stretch.value, shift.value = reciprocal(step), -offset * reciprocal(step)
        plain = bottom.eq(0.0) & top.eq(float(levels.highest))
        return results[0].value + lang.select(plain, 0.0, TIE_MARGIN), results[1].value, results[2].value

    ends = [(low, levels.highest + high) for low in (0, 0.35, -0.35, -0.7) for high in (0, 0.5, -0.4, -0.9)]
    step, offset = best(ends, levels, evaluate, 2)
    return step * span, offset * span + least


def as_half(x: Value) -> Value:
    """The nearest finite f16."""
    return lang.from_half(lang.to_half(lang.clamp(x, -LARGEST_HALF, LARGEST_HALF)))


def nearest_codes(x: Run, levels: Levels, step: Value, offset: Value | float = 0.0, into: Run | None = None) -> Run:
    inverse = reciprocal(step)
    return x.codes(lambda each: levels.code((each - offset) * inverse), into)


def error_of(group: Weighted, levels: Levels, step: Value, offset: Value | float, unit: Value) -> Value:
    """The weighted squared error, in units of 1 / `unit`, that the nearest codes leave."""
    inverse = reciprocal(step)

    def terms(x: Value, weight: Value) -> Sequence[Value]:
        rest = x - offset
        miss = lang.fma(levels.nearest(rest * inverse), -step, rest) * unit
        return [weight * miss * miss]

    return group.sums(step.lanes, terms, 1)[0]


def fit_subscales(block: Weighted, size: int, levels: Levels, limit: int) -> tuple[Value, Run, Run]:
    """An f16 scale, a subscale in -limit..limit-1 for each `size` elements, and the codes."""
    groups, unit = block.x.size // size, reciprocal(block.x.magnitude())
    steps, subscales, codes = Run.empty(groups), Run.empty(groups, I32), Run.empty(block.x.size, I32)
    with lang.rolled(groups) as number:
        steps[number] = fit_step(block.part(number, size), levels)
    scale = _common_unit(steps, _group_weights(block, size), Levels(-limit, limit - 1))
    with lang.rolled(groups) as number:
        group, near = block.part(number, size), lang.rint(steps[number] * reciprocal(scale))

        def evaluate(nudge: Value) -> Sequence[Value]:
            subscale = lang.clamp(near + nudge, float(-limit), limit - 1.0)
            return error_of(group, levels, scale * subscale, 0.0, unit), subscale

        (subscale,) = best([[0], [1], [-1], [2], [-2], [3], [-3], [4]], levels, evaluate, 1)
        subscales[number] = subscale.cast(I32)
        nearest_codes(group.x, levels, scale * subscale, into=codes.part(number, size))
    return scale, subscales, codes


def fit_minimums(block: Weighted, size: int, levels: Levels, top: int) -> tuple[Value, Value, Run, Run, Run]:
    """Two f16 scales, a subscale and a minimum in 0..top for each `size` elements, and the codes.

    An element is scale * subscale * code - dmin * minimum.
    """
    groups, unit = block.x.size // size, reciprocal(block.x.magnitude())
    steps, depths = Run.empty(groups), Run.empty(groups)
    subscales, minimums, codes = Run.empty(groups, I32), Run.empty(groups, I32), Run.empty(block.x.size, I32)
    with lang.rolled(groups) as number:
        step, offset = fit_line(block.part(number, size), levels, any_offset=False)
        steps[number], depths[number] = step, -offset
    weights = _group_weights(block, size)
    scale, dmin = (_common_unit(each, weights, Levels(0, top)) for each in (steps, depths))
    with lang.rolled(groups) as number:
        group = block.part(number, size)
        step, depth = steps[number] * reciprocal(scale), depths[number] * reciprocal(dmin)

        def evaluate(step_nudge: Value, depth_nudge: Value) -> Sequence[Value]:
            subscale, minimum = (Levels(0, top).nearest(each) for each in (step + step_nudge, depth + depth_nudge))
            return error_of(group, levels, scale * subscale, -dmin * minimum, unit), subscale, minimum

        nudges = (-0.49, 0.51, -1.49, 1.51)  # to the two whole numbers on each side
        subscale, minimum = best(list(itertools.product(nudges, nudges)), levels, evaluate, 2)
        subscales[number], minimums[number] = subscale.cast(I32), minimum.cast(I32)
        nearest_codes(group.x, levels, scale * subscale, -dmin * minimum, codes.part(number, size))
    return scale, dmin, subscales, minimums, codes


def _group_weights(block: Weighted, size: int) -> Run:
    totals = Run.empty(block.x.size // size)
    with lang.rolled(totals.size) as number:
        totals[number] = block.weights.part(number, size).sum()
    return totals


def _common_unit(numbers: Run, weights: Run, multiples: Levels) -> Value:
    """The f16 scale whose `multiples` best fit the numbers. The smallest f16s are coarse, so there it rounds up."""
    exact = fit_step(Weighted(numbers, weights), multiples)
    small = (abs(exact) < 2.0**-18) & (abs(exact) > 2.0**-32)
    return as_half(exact + lang.select(small, lang.select(exact < 0.0, -(2.0**-25), 2.0**-25), 0.0))
