"""A stable merge sort of each row's integer keys, which can drop all but the least few as it goes.

A row of `size` keys is cut into spans, and a *run* is the `kept` least keys of one span, in order. A row's runs lie
end to end in a tensor of shape (2, rows, width): the keys, then the columns that they came from.
"""

from __future__ import annotations

import operator
from typing import Any

from ggjit import lang
from ggjit.kernels.grid import alone, has_workgroups
from ggjit.kernels.operands import Operand, View, narrowed, scalar
from ggjit.kernels.sources import Source
from ggjit.lang import I32, Type, Value

TILE = 256  # up to about here, comparing every pair is faster than merging
FEW = 128  # the most keys that `least` keeps


def largest(type: Type) -> Value:
    return lang.const((1 << type.bits - 1) - 1, type.scalar)


def is_nan(value: Value) -> Value:
    type = Type("int", value.type.bits)
    return value.bitcast(type) & largest(type) > (0x7F800000 if type.bits == 32 else 0x7FF << 52)


def key(value: Value, flip: Value) -> Value:
    """An integer in the number's order, or if `flip` is -1 in the opposite one. NaN is last in both."""
    type = Type("int", value.type.bits)
    if value.type.kind != "float":
        return value ^ flip.cast(type)
    bits = value.bitcast(type)
    magnitude, sign = bits & largest(type), bits >> type.bits - 1 ^ flip.cast(type)
    return lang.select(is_nan(value), largest(type), (magnitude ^ sign) - sign)  # so that -0 is 0


def _one(condition: Value, type: Type) -> Value:
    return lang.select(condition, lang.const(1, type), 0)


def rank(output: Source, source: Source, kept: Any) -> None:
    """The runs of spans of TILE keys. A key's place is the count of those that go before it, which takes no branch."""
    (_rank_by_threads if has_workgroups() else _rank_by_lanes)(
        View(output, writable=True), Operand(source), scalar(kept)
    )


def _rank_by_threads(target: View, keys: Operand, kept: Value) -> None:
    with alone(keys.shape) as (row, column):
        tile, own, place = column // TILE, keys[row, column], lang.Var(lang.index(0))
        with lang.loop(tile * TILE, lang.minimum(tile * TILE + TILE, keys.shape[1])) as at:
            other = keys[row, at]
            place.value += _one((other < own) | (other.eq(own) & (at < column)), column.type)
        with lang.when(place.value < kept):
            at = tile * lang.minimum(kept, TILE) + place.value
            target[0, row, at], target[1, row, at] = own, column


def _rank_by_lanes(target: View, keys: Operand, kept: Value) -> None:
    (rows, size), type, lanes = keys.shape, keys.type.register, 4 * lang.capabilities().lanes
    own, places, order = lang.array(type, TILE + lanes), lang.array(type, TILE), lang.array(I32, TILE)
    with alone((rows, lang.ceil_div(size, TILE))) as (row, tile):
        count = lang.minimum(size - tile * TILE, TILE)
        lang.strips(0, count, lanes // 4, keys.row([row]).part(tile * TILE, count).__getitem__, own.__setitem__)
        own[lang.ramp(count, lanes)] = largest(type)
        with lang.loop(0, count, lanes) as first:
            columns, stop = lang.ramp(first, lanes), lang.minimum(first + lanes, count)
            mine, place = own[columns], lang.Var(lang.splat(first.cast(type), lanes))
            with lang.loop(first) as at:
                place.value -= _one(own[at] > mine, type)
            with lang.loop(first, stop) as at:
                tied = own[at].eq(mine) & (at.cast(type) < narrowed(columns, type))
                place.value += _one((own[at] < mine) | tied, type)
            with lang.loop(stop, count) as at:
                place.value += _one(own[at] < mine, type)
            places[columns] = place.value
        with lang.loop(count) as at:
            order[places[at]] = at.cast(I32)
        start = tile * lang.minimum(kept, TILE)
        with lang.loop(lang.minimum(kept, count)) as at:
            column = lang.index(order[at])
            target[0, row, start + at], target[1, row, start + at] = own[column], tile * TILE + column


def least(output: Source, source: Source, span: Any, kept: Any) -> None:
    """Runs of a FEW keys from spans of at least that many, on a CPU. Most keys meet only the run's last."""
    target, keys, span, kept = View(output, writable=True), Operand(source), scalar(span), scalar(kept)
    (rows, size), type, lanes = keys.shape, keys.type.register, lang.capabilities().lanes
    # The run starts at `lanes`, so that each of its vectors has a neighbour before it.
    best, columns, strip = lang.array(type, lanes + FEW), lang.array(type, lanes + FEW), lang.array(type, 2 * lanes)
    vectors = lang.ceil_div(kept, lanes)

    def insert(new: Value, column: Value, goes_before: lang.Combine) -> None:
        with lang.loop(vectors) as step:
            at = lang.ramp((vectors - step) * lanes, lanes)
            stays, follows = goes_before(best[at], new), goes_before(best[at - 1], new) | narrowed(at).eq(lanes)
            for array, item in ((best, new), (columns, column.cast(type))):
                array[at] = lang.select(stays, array[at], lang.select(follows, item, array[at - 1]))

    with alone((rows, lang.ceil_div(size, span))) as (row, number):
        start, its = number * span, keys.row([row])
        with lang.loop(vectors + 1) as step:
            best[lang.ramp(step * lanes, lanes)] = columns[lang.ramp(step * lanes, lanes)] = largest(type)
        with lang.loop(kept) as step:  # backwards and ahead of their equals, so that even the largest key gets in
            insert(its[start + kept - 1 - step], start + kept - 1 - step, operator.lt)
        last = lang.Var(best[kept + (lanes - 1)])

        def offer(at: Value, values: Value) -> None:
            with lang.when(lang.any_lane(values < last.value)):
                strip[0] = values
                with lang.loop(values.lanes) as lane, lang.when(strip[lane] < last.value):
                    insert(strip[lane], at[0] + lane, operator.le)
                    last.value = best[kept + (lanes - 1)]

        lang.strips(start + kept, lang.minimum(start + span, size), 2 * lanes, its.__getitem__, offer)
        with lang.loop(kept) as at:
            target[0, row, number * kept + at] = best[at + lanes]
            target[1, row, number * kept + at] = columns[at + lanes]


def merge(output: Source, source: Source, size: Any, span: Any, kept: Any, steps: Any) -> None:
    """Joins runs two by two. A thread finds where its stretch of the result starts in each, in `steps` bisections."""
    target, runs = View(output, writable=True), Operand(source)
    size, span, kept, steps = map(scalar, (size, span, kept, steps))
    old, new, stretch = lang.minimum(span, kept), lang.minimum(2 * span, kept), 8 if has_workgroups() else 2048
    with alone((runs.shape[1], lang.ceil_div(size, 2 * span), lang.ceil_div(new, stretch))) as (row, pair, part):
        keys, columns, rest = runs.row([0, row]), runs.row([1, row]), size - pair * 2 * span
        left, done = pair * 2 * old, part * stretch
        right = left + lang.minimum(old, rest)
        end = right + lang.clamp(rest - span, 0, old)
        stop = lang.minimum(lang.minimum(end - left, new), done + stretch)

        def bisected(done: Value) -> Value:
            """Where the left run has got to, once `done` keys are merged."""
            low, high = lang.Var(lang.maximum(done - (end - right), 0)), lang.Var(lang.minimum(done, right - left))
            with lang.loop(steps), lang.when(low.value < high.value):
                middle = (low.value + high.value) // 2
                more = keys[left + middle] <= keys[right + done - 1 - middle]
                low.value, high.value = lang.select(more, middle + 1, low.value), lang.select(more, high.value, middle)
            return left + low.value

        def advanced(i: Value, at: Value) -> Value:
            # Arithmetic in place of selects, which a compiler may turn into branches that cannot be predicted.
            j = right + left + at - i
            ahead = keys[lang.minimum(i, right - 1)] <= keys[lang.minimum(j, end - 1)]
            from_left = _one((j >= end) | ((i < right) & ahead), i.type)
            taken = j + (i - j & -from_left)
            target[0, row, pair * new + at], target[1, row, pair * new + at] = keys[taken], columns[taken]
            return i + from_left

        with lang.when(done < stop):
            # Each key waits for the comparison before it, so a CPU merges both halves of its stretch side by side.
            count = stop - done if has_workgroups() else (stop - done + 1) // 2
            starts = [done] if has_workgroups() else [done, stop - count]
            cursors = [lang.Var(bisected(start)) for start in starts]
            with lang.loop(count) as step:
                for start, cursor in zip(starts, cursors, strict=True):
                    cursor.value = advanced(cursor.value, start + step)
