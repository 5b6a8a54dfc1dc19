"""`Operand`, `Row` and `View`: how a kernel reads and writes tensors, of any type and through any strides."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat, Scalar, StoredBlock
from ggjit.kernels.core.sources import Arg, Carried, Computed, Source, Stored, reduces
from ggjit.lang import Index, Value

Column = Callable[[Value], Value]

SUM_ELEMENTS = 2048  # summed in one accumulator before it is added to the total, so that long sums stay accurate
CACHED_ELEMENTS = 8192  # f32s that fill a first-level cache


def scalar(number: Any) -> Value:
    """A size, stride or scalar operand as a kernel value: a run-time argument for an `Arg`, and else a constant."""
    index = lang.capabilities().index
    if isinstance(number, Arg):
        return lang.param(number.position, lang.F32 if number.is_float else index, number.multiple)
    return lang.const(number, lang.F32 if isinstance(number, float) else index)


@dataclass(frozen=True)
class Row:
    """The last axis of an operand, at fixed outer indices. A column may be a vector of columns."""

    size: Value
    type: Scalar
    bits: Column
    raw: bool = False

    def __getitem__(self, column: Index) -> Value:
        bits = self.bits(lang.index(column))
        return bits if self.raw else self.type.decode(bits)

    def f32(self, column: Index) -> Value:
        return self[column].cast(lang.F32)

    def reduce(self, term: Column, combine: lang.Combine, neutral: Value) -> Value:
        """Combines `term(column)` over the row. Where threads cooperate, the whole workgroup takes part."""
        return self._reduce_each([term], combine, neutral)[0]

    def _reduce_each(self, terms: Sequence[Column], combine: lang.Combine, neutral: Value) -> list[Value]:
        if lang.capabilities().shared_bytes:
            together = lang.Var(lang.splat(neutral, len(terms)))
            with lang.loop(lang.thread(), self.size, lang.workgroup()) as column:
                together.value = combine(together.value, lang.pack([term(column) for term in terms]))
            results = lang.across_threads(together.value, combine)
            return [results[number] for number in range(len(terms))]
        totals, lanes = [lang.Var(neutral) for _ in terms], lang.capabilities().lanes
        lanes *= 2 if lanes > 1 else 1  # two registers hide the adder's latency
        with lang.loop(0, self.size, SUM_ELEMENTS) as start:
            partial = {count: [lang.Var(lang.splat(neutral, count)) for _ in terms] for count in (1, lanes)}
            values: list[Value] = []

            def compute(column: Value) -> Value:
                values[:] = [lang.splat(term(column), column.lanes) for term in terms]
                return column

            def add(column: Value, _: Value) -> None:
                for each, value in zip(partial[column.lanes], values, strict=True):
                    each.value = combine(each.value, value)

            lang.strips(start, lang.minimum(start + SUM_ELEMENTS, self.size), lanes, compute, add)
            for count, sums in partial.items():
                with lang.when(self.size >= count) if count > 1 else nullcontext():
                    for total, each in zip(totals, sums, strict=True):
                        total.value = combine(total.value, lang.across_lanes(each.value, combine))
        return [total.value for total in totals]

    def sums(self, *terms: Column) -> list[Value]:
        """Several f32 sums in one pass."""
        return self._reduce_each(terms, operator.add, lang.const(0, lang.F32))

    def sum(self, term: Column, type: lang.Type = lang.F32) -> Value:
        return self.reduce(term, operator.add, lang.const(0, type))

    def max(self, term: Column) -> Value:
        return self.reduce(term, lang.maximum, lang.const(LOWEST, lang.F32))

    def sum_keeping(self, term: Column) -> tuple[Value, Column]:
        """The sum of a costly f32 term, and a function that gives the term again, cached on a CPU if it fits."""
        if lang.capabilities().lanes == 1:
            return self.sum(term), term
        cached, fits = lang.array(lang.F32, CACHED_ELEMENTS), self.size <= CACHED_ELEMENTS

        def caching(column: Value) -> Value:
            value = term(column)
            with lang.when(fits):
                cached[column] = value
            return value

        return self.sum(caching), lambda column: lang.choose(fits, lambda: cached[column], lambda: term(column))

    def part(self, start: Value, size: Value) -> Row:
        return Row(size, self.type, lambda column: self.bits(column + start), self.raw)


# Stands for minus infinity where a maximum starts. It is finite, so that subtracting it from itself gives no NaN.
LOWEST = -3.4028234663852886e38


class Operand:
    """A tensor inside a kernel: `x[i, j]` is an element, and `x.row([i])` the row that holds it."""

    def __init__(self, source: Source, raw: bool = False, carried: Column | None = None) -> None:
        self.source, self.raw, self.carried = source, raw, carried
        self.shape = tuple(map(scalar, source.shape))
        self.type = source.dtype if isinstance(source.dtype, Scalar) else dtypes.F32  # of the elements that it yields

    @property
    def reduces(self) -> bool:
        return reduces(self.source)

    def __getitem__(self, at: Index | Sequence[Index]) -> Value:
        *outer, column = at if isinstance(at, Sequence) else (at,)
        return self.row(outer)[column]

    def row(self, outer: Sequence[Index]) -> Row:
        indices, source = tuple(map(lang.index, outer)), self.source
        if isinstance(source, Computed):
            bits = self._computed(source, indices)
        elif isinstance(source, Carried):
            bits = self._encoded(self.carried)
        else:
            bits = self._stored(View(source), indices)
        return Row(self.shape[-1], self.type, bits, self.raw)

    def carrying(self, result: Column) -> Operand:
        """This epilogue, with `result` supplying the row that its `Carried` source stands for."""
        return Operand(self.source, self.raw, result)

    def _encoded(self, values: Column | None) -> Column:
        assert values is not None
        return lambda column: self.type.encode(values(column))

    def _stored(self, view: View, outer: tuple[Value, ...]) -> Column:
        dtype = view.source.dtype

        def element(column: Value) -> Value:
            place = view.place((*outer, column))
            if isinstance(dtype, BlockFormat):
                return dtype.element(view.block(place), place % dtype.block).bitcast(lang.U32)
            return view.buffer.load(self.type.bits, place * dtype.size, dtype.size)

        return element

    def _computed(self, source: Computed, outer: tuple[Value, ...]) -> Column:
        formula, scalars = source.formula, tuple(map(scalar, source.scalars))
        operands = [Operand(operand, formula.moves, self.carried) for operand in source.operands]
        rows = [] if formula.kind == "index" else [operand.row(outer) for operand in operands]

        def element(column: Value) -> Any:
            if formula.kind == "index":
                return formula.body((*outer, column), *operands, *scalars)
            return formula.body(*(row[column] for row in rows), *scalars)

        if formula.by_row:
            values = formula.body(outer, *operands, *scalars)
        else:
            values = formula.body(*rows, *scalars) if formula.kind == "row" else element
        return values if formula.moves else self._encoded(values)


class View:
    """The addresses of a stored tensor, for writing it and for reading whole blocks."""

    def __init__(self, source: Source, writable: bool = False) -> None:
        assert isinstance(source, Stored)
        self.source, self.dtype = source, source.dtype
        self.buffer = lang.argument(source.buffer, constant=not writable)
        self.shape = tuple(map(scalar, source.shape))

    def place(self, at: Sequence[Index]) -> Value:
        """The position of an element in the buffer, counted in elements."""
        steps = (lang.index(i) * scalar(stride) for i, stride in zip(at, self.source.strides, strict=True))
        return sum(steps, scalar(self.source.offset))

    def block(self, place: Value) -> StoredBlock:
        return dtypes.block_at(self.buffer, self.dtype, self.source.layout, place // self.dtype.block)

    def store_bits(self, at: Sequence[Index], bits: Value) -> None:
        self.buffer.store(self.place(at) * self.dtype.size, bits, self.dtype.size)

    def __setitem__(self, at: Sequence[Index], value: Value) -> None:
        assert isinstance(self.dtype, Scalar)
        self.store_bits(at, self.dtype.encode(value))


def narrowed(columns: Value, type: lang.Type = lang.I32) -> Value:
    """Casts a vector of adjacent columns to another integer type, without building the wide vector first."""
    return lang.spread(columns.spread[0].cast(type), columns.spread[1]) if columns.spread else columns.cast(type)


def checked(position: Value, limit: Index) -> Value:
    """Bounds-checks an index that came from data. One outside `range(limit)` is reported, and replaced by 0."""
    return check(position, limit)[0]


def check(position: Value, limit: Index) -> tuple[Value, Value]:
    """`checked`, and whether the index was in range. The caller must skip a write through a bad one."""
    position, limit = lang.saturate(position, lang.capabilities().index), lang.index(limit)
    bad = (position < 0) | (position >= limit)
    for lane in range(position.lanes):
        with lang.when(bad[lane]):
            lang.report_bad_index(position[lane], limit)
    return lang.select(bad, 0, position), ~bad
