"""Sums that need their own kernels to be fast: sums of long rows in pieces, sums down columns, and prefix sums."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from ggjit import lang
from ggjit.kernels.core.grid import RowSlice, is_gpu, row_slices
from ggjit.kernels.core.operands import Operand, Row, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import Index, Value

COLUMNS = 1024  # in one CPU task, whose sums stay in the L1 cache
ROWS_AT_ONCE = 4  # that it adds between loading and storing a sum


def _piece(size: Value, number: Value, count: Index) -> tuple[Value, Value]:
    """The start and the end of one of `count` nearly equal pieces of a range."""
    length = lang.ceil_div(size, count)
    return lang.minimum(number * length, size), lang.minimum(number * length + length, size)


@contextmanager
def _pieces(operand: Operand, count: Index) -> Iterator[tuple[Sequence[Value], Value, Value, Row]]:
    """Declares a task for each piece of each row. Yields the row's indices, and its number, start and elements."""
    together = operand.reduces  # then a task is a whole row, or each piece would reduce it again
    with row_slices((*operand.shape[:-1], 1 if together else count, 1), whole_rows=True) as mine:
        *outer, first = mine.outer
        row = operand.row(outer)
        with lang.loop(count) if together else nullcontext(first) as number:
            start, stop = _piece(row.size, number, count)
            yield outer, number, start, row.part(start, stop - start)
            if together and lang.capabilities().shared_bytes:
                lang.barrier()  # PoCL needs one after a divergent branch in a loop that has others


def sum_pieces(output: Source, source: Source) -> None:
    """(..., K) -> (..., P): the sum of each of P pieces of each row."""
    target = View(output, writable=True)
    with _pieces(Operand(source), target.shape[-1]) as (outer, number, _, piece):
        total = piece.sum(piece.__getitem__, piece.type.register)
        with lang.when(lang.thread().eq(0)) if lang.capabilities().shared_bytes else nullcontext():
            target[(*outer, number)] = total


def sum_columns(output: Source, source: Source) -> None:
    """(..., K, C) -> (..., P, C): the sum of each of P pieces of each column. Lanes or threads lie along the rows."""
    target, operand = View(output, writable=True), Operand(source)
    with row_slices(target.shape, run=COLUMNS) as mine:
        *outer, number = mine.outer
        start, stop = _piece(operand.shape[-2], number, target.shape[-2])
        if is_gpu():
            total = lang.Var(lang.const(0, operand.type.register))
            with lang.loop(start, stop) as row:
                total.value += operand[(*outer, row, mine.start)]
            target[(*mine.outer, mine.start)] = total.value
        else:
            _sum_columns_cpu(target, operand, mine, start, stop)


def _sum_columns_cpu(target: View, operand: Operand, mine: RowSlice, start: Value, stop: Value) -> None:
    totals = lang.array(operand.type.register, COLUMNS)

    def keep(column: Value, total: Value) -> None:
        totals[column - mine.start] = total

    def add(first: Value, count: int) -> None:
        rows = [operand.row((*mine.outer[:-1], first + step)) for step in range(count)]
        mine.each(lambda column: sum((row[column] for row in rows), totals[column - mine.start]), keep)

    mine.each(lambda _: lang.const(0, totals.type), keep)
    rest = stop - (stop - start) % ROWS_AT_ONCE
    with lang.loop(start, rest, ROWS_AT_ONCE) as row:
        add(row, ROWS_AT_ONCE)
    with lang.loop(rest, stop) as row:
        add(row, 1)
    mine.each(lambda at: totals[at - mine.start], lambda at, total: target.__setitem__((*mine.outer, at), total))


def scan(output: Source, source: Source, sums: Source | None = None) -> None:
    """Running sums along each row. With `sums`, from `sum_pieces`, the pieces of a row are done side by side."""
    target, operand = View(output, writable=True), Operand(source)
    register = operand.type.register
    with _pieces(operand, Operand(sums).shape[-1] if sums else 1) as (outer, number, start, piece):
        carry = lang.Var(lang.const(0, register))
        if sums:
            earlier = Operand(sums).row(outer).part(lang.index(0), number)
            carry.value = earlier.sum(earlier.__getitem__, register)
        first, last = lang.index(0), piece.size
        if lang.capabilities().shared_bytes:  # each thread takes a run of the piece
            first, last = _piece(piece.size, lang.thread(), lang.workgroup())
            own = lang.Var(lang.const(0, register))
            with lang.loop(first, last) as column:
                own.value += piece[column]
            carry.value += _sum_of_earlier_threads(own.value)

        def store(column: Value, values: Value) -> None:
            running = _scan_lanes(values)
            target[(*outer, column + start)] = running + carry.value
            carry.value += running[running.lanes - 1]

        lang.strips(first, last, lang.capabilities().lanes, piece.__getitem__, store)


def _scan_lanes(values: Value) -> Value:
    lanes = range(values.lanes)
    for step in (1 << power for power in range(values.lanes.bit_length() - 1)):
        reached = lang.const([lane >= step for lane in lanes], lang.BOOL)
        values += lang.select(reached, lang.shuffle(values, [max(lane - step, 0) for lane in lanes]), 0)
    return values


def _sum_of_earlier_threads(value: Value) -> Value:
    me, partial = lang.thread(), lang.array(value.type, lang.workgroup(), "shared")

    def behind(mine: Value, step: int) -> Value:
        lang.barrier()
        partial[me] = mine
        lang.barrier()
        return lang.select(me >= step, partial[lang.maximum(me - step, 0)], 0)

    for power in range(lang.workgroup().bit_length() - 1):
        value += behind(value, 1 << power)
    return behind(value, 1)
