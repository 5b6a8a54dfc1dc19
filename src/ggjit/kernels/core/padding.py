"""Padding with zeros, by wrapping around and by reflection. Each output row is a few plain copies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ggjit import lang
from ggjit.kernels.core.grid import RowSlice
from ggjit.kernels.core.maps import rows_of, store_run
from ggjit.kernels.core.operands import Column, Operand, View, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import Index, Value


def zeros_around(output: Source, source: Source, *before: Any) -> None:
    """output[i] = source[i - before] on each axis, and zero where there is no such element."""
    target, operand, (*shifts, left) = View(output, writable=True), Operand(source), map(scalar, before)
    zero = lang.const(0, operand.type.bits)
    with rows_of(target.shape) as mine:
        outer = [i - shift for i, shift in zip(mine.outer, shifts, strict=True)]
        width = operand.shape[-1]
        for i, size in zip(outer, operand.shape, strict=False):
            width = lang.select((i >= 0) & (i < size), width, 0)
        row = operand.row(outer)
        _store_range(target, source, mine, 0, left, lambda _: zero)
        _store_range(target, source, mine, left, left + width, lambda column: row.bits(column - left))
        _store_range(target, source, mine, left + width, None, lambda _: zero)


def wrapped(output: Source, source: Source, *starts: Any) -> None:
    """output[i] = source[(i + start) % size] on each axis. No start is negative."""
    target, operand, (*shifts, first) = View(output, writable=True), Operand(source), map(scalar, starts)
    with rows_of(target.shape) as mine:
        row, width = operand.row(_wrap_indices(mine.outer, shifts, operand.shape)), operand.shape[-1]
        with lang.loop(mine.start - _wrap_indices([mine.start], [first], [width])[0], mine.stop, width) as left:
            _store_range(target, source, mine, left, left + width, lambda column: row.bits(column - left))


def _wrap_indices(at: Sequence[Value], shifts: Sequence[Value], sizes: Sequence[Value]) -> list[Value]:
    def wrap(i: Value, size: Value) -> Value:  # a division costs more than a short row does, and is seldom needed
        return lang.choose(i < size + size, lambda: lang.select(i < size, i, i - size), lambda: i % size)

    return [wrap(i + shift, size) for i, shift, size in zip(at, shifts, sizes, strict=False)]


def mirrored(output: Source, source: Source, before: Any) -> None:
    """Each row, from column `before` on, between its reflections about its first and last elements."""
    target, operand, left = View(output, writable=True), Operand(source), scalar(before)
    with rows_of(target.shape) as mine:
        row = operand.row(mine.outer)
        right = left + row.size
        _store_range(target, source, mine, 0, left, lambda column: row.bits(-column + left))
        _store_range(target, source, mine, left, right, lambda column: row.bits(column - left))
        _store_range(target, source, mine, right, None, lambda column: row.bits(-column + (right + row.size - 2)))


def _store_range(target: View, source: Source, mine: RowSlice, start: Index, stop: Value | None, bits: Column) -> None:
    """Stores those of this thread's columns that lie from `start` to `stop`, or to the end of the row."""
    end = mine.stop if stop is None else lang.minimum(mine.stop, stop)
    part = replace(mine, start=lang.maximum(mine.start, start), stop=end, single=False)
    store_run(target, mine.outer, source, part, bits)
