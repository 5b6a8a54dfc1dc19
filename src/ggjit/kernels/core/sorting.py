"""A stable merge sort of each row's integer keys, for argsort and top-k. It can keep only the least `top_k`.

A row of `size` keys is cut into spans, and a *run* is the `top_k` least keys of one span, in order. A row's runs lie
end to end in a tensor of shape (2, rows, width): the keys, then the columns that they came from.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ggjit import lang
from ggjit.kernels.core.grid import is_gpu, per_thread
from ggjit.kernels.core.operands import Operand, Row, View, narrowed, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import I32, Type, Value

TILE = 256  # up to about here, comparing every pair is faster than merging
MAX_K = 128  # the most keys that `least` keeps
UNCHECKED_ROUNDS = 6  # of merging with no test for the runs' ends; each does about half of what is left


def largest(type: Type) -> Value:
    return lang.const((1 << type.bits - 1) - 1, type.scalar)


def key(value: Value, flip: Value) -> Value:
    """An integer that sorts as the number does, or in reverse if `flip` is -1. NaN sorts last either way."""
    type = Type("int", value.type.bits)
    if value.type.kind != "float":
        return value ^ flip.cast(type)
    bits = value.bitcast(type)
    magnitude, sign = bits & largest(type), bits >> type.bits - 1 ^ flip.cast(type)
    return lang.select(lang.is_nan(value), largest(type), (magnitude ^ sign) - sign)  # so that -0 is 0


def _one(condition: Value, type: Type) -> Value:
    return lang.select(condition, lang.const(1, type), 0)


def rank(output: Source, source: Source, top_k: Any) -> None:
    """The first runs, from spans of TILE keys. A key's place is the count of those before it, so nothing branches."""
    schedule = _rank_by_threads if is_gpu() else _rank_by_lanes
    schedule(View(output, writable=True), Operand(source), scalar(top_k))


def _rank_by_threads(target: View, keys: Operand, top_k: Value) -> None:
    with per_thread(keys.shape) as (row, column):
        tile, own, place = column // TILE, keys[row, column], lang.Var(lang.index(0))
        with lang.loop(tile * TILE, lang.minimum(tile * TILE + TILE, keys.shape[1])) as at:
            other = keys[row, at]
            place.value += _one((other < own) | (other.eq(own) & (at < column)), column.type)
        with lang.when(place.value < top_k):
            at = tile * lang.minimum(top_k, TILE) + place.value
            target[0, row, at], target[1, row, at] = own, column


def _rank_by_lanes(target: View, keys: Operand, top_k: Value) -> None:
    (rows, size), type, lanes = keys.shape, keys.type.register, 4 * lang.capabilities().lanes
    own, smaller, ties, order = lang.array(type, TILE + lanes), *(lang.array(each, TILE) for each in (type, type, I32))
    with per_thread((rows, lang.ceil_div(size, TILE))) as (row, tile):
        count = lang.minimum(size - tile * TILE, TILE)
        lang.strips(0, count, lanes // 4, keys.row([row]).part(tile * TILE, count).__getitem__, own.__setitem__)
        own[lang.ramp(count, lanes)] = largest(type)
        with lang.loop(0, count, lanes) as first:
            columns, zeros = lang.ramp(first, lanes), lang.const([0] * lanes, type)
            mine, total = own[columns], lang.Var(zeros)
            with lang.loop(count) as at:
                total.value += _one(own[at] < mine, type)
            smaller[columns], ties[columns] = total.value, zeros
        with lang.loop(count) as at:  # equal keys take the places after their first, in order
            place = smaller[at]
            earlier = ties[place]
            order[place + earlier], ties[place] = at.cast(I32), earlier + 1
        start = tile * lang.minimum(top_k, TILE)
        with lang.loop(lang.minimum(top_k, count)) as at:
            column = lang.index(order[at])
            target[0, row, start + at], target[1, row, start + at] = own[column], tile * TILE + column


def least(output: Source, source: Source, span: Any, top_k: Any) -> None:
    """Top-k by insertion on a CPU, for k up to MAX_K and `span`. Most keys are compared only with the k-th."""
    target, keys, span, top_k = View(output, writable=True), Operand(source), scalar(span), scalar(top_k)
    (rows, size), type, lanes = keys.shape, keys.type.register, lang.capabilities().lanes
    # The run starts at `lanes`, so that each of its vectors has a neighbour before it.
    best, columns, strip = (
        lang.array(type, lanes + MAX_K),
        lang.array(type, lanes + MAX_K),
        lang.array(type, 2 * lanes),
    )
    vectors = lang.ceil_div(top_k, lanes)

    def insert(new: Value, column: Value, goes_before: lang.Combine) -> None:
        with lang.loop(vectors) as step:
            at = lang.ramp((vectors - step) * lanes, lanes)
            stays, follows = goes_before(best[at], new), goes_before(best[at - 1], new) | narrowed(at).eq(lanes)
            for array, item in ((best, new), (columns, column.cast(type))):
                array[at] = lang.select(stays, array[at], lang.select(follows, item, array[at - 1]))

    with per_thread((rows, lang.ceil_div(size, span))) as (row, number):
        start, row_keys = number * span, keys.row([row])
        with lang.loop(vectors + 1) as step:
            best[lang.ramp(step * lanes, lanes)] = columns[lang.ramp(step * lanes, lanes)] = largest(type)
        with lang.loop(top_k) as step:  # backwards and ahead of their equals, so that even the largest key gets in
            insert(row_keys[start + top_k - 1 - step], start + top_k - 1 - step, operator.lt)
        last = lang.Var(best[top_k + (lanes - 1)])

        def offer(at: Value, values: Value) -> None:
            with lang.when(lang.any_lane(values < last.value)):
                strip[0] = values
                with lang.loop(values.lanes) as lane, lang.when(strip[lane] < last.value):
                    insert(strip[lane], at[0] + lane, operator.le)
                    last.value = best[top_k + (lanes - 1)]

        lang.strips(start + top_k, lang.minimum(start + span, size), 2 * lanes, row_keys.__getitem__, offer)
        with lang.loop(top_k) as at:
            target[0, row, number * top_k + at] = best[at + lanes]
            target[1, row, number * top_k + at] = columns[at + lanes]


@dataclass(frozen=True)
class _Pair:
    """Two adjacent runs. A merge's state is `i`, its place in the left one, and `done`, the count of keys taken."""

    keys: Row
    columns: Row
    left: Value
    right: Value
    end: Value

    def other(self, i: Value, done: Value) -> Value:
        return self.right + self.left + done - i

    def bisected(self, done: Value, steps: Value) -> Value:
        """`i`, once `done` keys are taken."""
        low = lang.Var(self.left + lang.maximum(done - (self.end - self.right), 0))
        high = lang.Var(lang.minimum(self.left + done, self.right))
        with lang.loop(steps), lang.when(low.value < high.value):
            middle = low.value + (high.value - low.value) // 2
            more = self.keys[middle] <= self.keys[self.other(middle, done) - 1]
            low.value, high.value = lang.select(more, middle + 1, low.value), lang.select(more, high.value, middle)
        return low.value

    def room(self, i: Value, done: Value) -> Value:
        """How many keys can be taken before either run can be used up."""
        return lang.minimum(self.right - i, self.end - self.other(i, done))

    def take(self, i: Value, done: Value, has_room: bool) -> tuple[Value, Value]:
        """Where the next key is, and the next `i`."""
        j, keys = self.other(i, done), self.keys
        if has_room:
            ahead = keys[i] <= keys[j]
        else:
            ahead = keys[lang.minimum(i, self.right - 1)] <= keys[lang.minimum(j, self.end - 1)]
            ahead = (j >= self.end) | (i < self.right) & ahead
        # LLVM makes a select into a branch, which cannot be predicted here. Adding a zero hides that this is one.
        from_left = _one(ahead, i.type) + (self.end >> i.type.bits - 1)
        return j + (i - j & -from_left), i + from_left


def merge(output: Source, source: Source, size: Any, span: Any, top_k: Any, steps: Any) -> None:
    """Joins runs two by two. A thread finds where its stretch of the result starts in each, in `steps` bisections."""
    target, runs = View(output, writable=True), Operand(source)
    size, span, top_k, steps = map(scalar, (size, span, top_k, steps))
    old, new, stretch = lang.minimum(span, top_k), lang.minimum(2 * span, top_k), 8 if is_gpu() else 2048
    with per_thread((runs.shape[1], lang.ceil_div(size, 2 * span), lang.ceil_div(new, stretch))) as (row, number, part):
        left, rest, first = number * 2 * old, size - number * 2 * span, part * stretch
        right = left + lang.minimum(old, rest)
        pair = _Pair(runs.row([0, row]), runs.row([1, row]), left, right, right + lang.clamp(rest - span, 0, old))
        stop = lang.minimum(lang.minimum(pair.end - left, new), first + stretch)

        def store(done: Value, taken: Value) -> None:
            at = number * new + done
            target[0, row, at], target[1, row, at] = pair.keys[taken], pair.columns[taken]

        with lang.when(first < stop):
            _merge_stretch(pair, first, stop, steps, store)


def _merge_stretch(pair: _Pair, first: Value, stop: Value, steps: Value, store: Callable[[Value, Value], None]) -> None:
    # Each key waits for the comparison before it, so a CPU merges both halves of its stretch side by side.
    count = stop - first if is_gpu() else (stop - first + 1) // 2
    starts = [first] if is_gpu() else [first, stop - count]
    halves, merged = [(start, lang.Var(pair.bisected(start, steps))) for start in starts], lang.Var(lang.index(0))

    def merge_until(until: Value, has_room: bool) -> None:
        with lang.loop(merged.value, until) as step:
            for start, cursor in halves:
                taken, cursor.value = pair.take(cursor.value, start + step, has_room)
                store(start + step, taken)
        merged.value = until

    if not is_gpu():
        with lang.loop(UNCHECKED_ROUNDS):
            room = functools.reduce(lang.minimum, (pair.room(i.value, start + merged.value) for start, i in halves))
            merge_until(lang.minimum(merged.value + room, count), has_room=True)
    merge_until(count, has_room=False)
