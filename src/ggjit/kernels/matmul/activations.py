"""Activations as int8, for products with repacked weights.

Each 32 elements of a token become a record: 32 codes, an f32 scale, and for each of the weight format's groups the
f32 sum of the rounded elements, by which a product applies that group's offset. Tokens are taken in panels, and within
a panel the records for the same 32 columns lie side by side, in the order in which a product reads them. Experts
read tokens in any order, so for them a panel is one token.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat, Interleaved, StoredBlock
from ggjit.dtypes.blocks import reciprocal
from ggjit.kernels.core.grid import count, gather, share
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.panels import PANEL, Panel, panels_of
from ggjit.lang import F32, I32, U32, Buffer, Index, Value

CHUNK = 32

Codes = Callable[[StoredBlock, Value], Value]  # in place of a format's own `codes`


@dataclass(frozen=True)
class Records:
    columns: int
    group: int
    align: int
    panel: int

    @property
    def size(self) -> int:
        return -(-(CHUNK + 4 + 4 * (CHUNK // self.group)) // self.align) * self.align

    @property
    def words(self) -> int:
        """Of one token."""
        return self.columns // CHUNK * self.size // 4

    def locate(self, shape: Sequence[Value], at: Sequence[Value]) -> tuple[Value, Value]:
        """The byte at which a token's first record lies, and the bytes from each of its records to the next."""
        tokens, token = count(shape), at[0] if len(at) == 1 else at[0] * shape[1] + at[1]
        start = token // self.panel * self.panel
        width = lang.minimum(tokens - start, self.panel) if self.panel > 1 else lang.index(1)
        return (start * (self.columns // CHUNK) + token % self.panel) * self.size, width * self.size


def records_for(format: BlockFormat, layout: Interleaved, routed: bool) -> Records:
    return Records(layout.columns, format.group, layout.unit, 1 if routed else PANEL)


def quantize(output: Source, source: Source, *, records: Records) -> None:
    """(..., K) of any type to (..., records.words) of i32."""
    buffer, x = View(output, writable=True).buffer, Operand(source)
    with share((*x.shape[:-1], records.columns // CHUNK), x.reduces, run=32) as mine:
        row, (first, pitch) = x.row(mine.outer), records.locate(x.shape[:-1], mine.outer)
        with mine.loop() as chunk:
            values = gather(row.f32, chunk * CHUNK, CHUNK)[lang.ramp(0, CHUNK)]
            # Compared as integers, a NaN is the largest, and so reaches the result.
            scale = lang.across_lanes(abs(values).bitcast(I32), lang.maximum).bitcast(F32) * (1 / 127)
            codes = lang.rint(values * reciprocal(scale))
            at = first + chunk * pitch
            buffer.store(at, codes.cast(I32), 1)
            buffer.store(at + CHUNK, scale)
            for part, lane in enumerate(range(0, CHUNK, records.group)):
                total = lang.across_lanes(lang.shuffle(codes, range(lane, lane + records.group)), operator.add)
                buffer.store(at + CHUNK + 4 + 4 * part, total * scale)


class Weights:
    """32 columns of a block, decoded once and then multiplied with any number of tokens' records."""

    def __init__(self, format: BlockFormat, block: StoredBlock, chunk: Index, codes: Codes | None = None) -> None:
        self.lowest, self.highest, zero = format.lowest, format.highest, format.zero
        quads = [lang.index(chunk) * (CHUNK // 4) + quad for quad in range(CHUNK // 4)]
        self.codes = [(codes or format.codes)(block, quad) for quad in quads]
        if self.lowest < 0 and lang.has("dot_u8"):
            self.codes = [word ^ 0x80808080 for word in self.codes]
            self.lowest, self.highest, zero = self.lowest + 128, self.highest + 128, zero + 128
        self.groups: list[tuple[Value, Value | None]] = []  # element = step * code + offset
        for part in range(CHUNK // format.group):
            group = lang.index(chunk) * (CHUNK // format.group) + part
            step, offset = format.step(block, group), format.offset(block, group)
            if zero:
                offset = step * -zero if offset is None else lang.fma(step, -zero, offset)
            self.groups.append((step, offset))
        # Where it is free, groups are weighted by their subscales as integers, and then share one conversion.
        self._scale, self._subscales = format.scale(block), list[Value]()
        if len(self.groups) > 1 and format.subscale_bits <= 16 and lang.has("dot_times"):
            found = [format.subscale(block, quad // (format.group // 4)) for quad in quads[:: format.group // 4]]
            self._subscales = [each for each in found if each is not None]

    def add_product(self, total: Value, records: Buffer, at: Value) -> Value:
        """`total` plus the product with the record at byte `at`."""
        words = _words(records, at, total.lanes)
        return self._add_scaled(total, self._dots(words), words)

    def dots(self, records: Buffer, at: Value) -> list[Value]:
        """The integer half of `add_product`."""
        return self._dots(_words(records, at, self.codes[0].lanes))

    def add_dots(self, total: Value, dots: Sequence[Value], records: Buffer, at: Value) -> Value:
        """Its other half."""
        return self._add_scaled(total, dots, _words(records, at, total.lanes))

    def add_products(self, totals: Sequence[Value], records: Buffer, ats: Sequence[Value]) -> list[Value]:
        """`add_product` for two tokens at once, with the same bits."""
        a, b = tokens = [_words(records, at, totals[0].lanes) for at in ats]
        dots = []
        for mine in self._parts():
            pairs = [lang.pack([*a[i : i + 2], *b[i : i + 2]]) for i in range(mine.start, mine.stop, 2)]
            dots.append(lang.dot_pair(self.codes[mine], pairs, self.lowest, self.highest))
        return [self._add_scaled(*each) for each in zip(totals, zip(*dots, strict=True), tokens, strict=True)]

    def _parts(self) -> list[slice]:
        """The words of each group."""
        quads = len(self.codes) // len(self.groups)
        return [slice(first, first + quads) for first in range(0, len(self.codes), quads)]

    def _dots(self, words: Sequence[Value]) -> list[Value]:
        if self._subscales:
            first, *rest = (
                lang.dot_times(factor, self.codes[mine], words[mine], self.lowest, self.highest)
                for factor, mine in zip(self._subscales, self._parts(), strict=True)
            )
            return [sum(rest, first)]
        return [lang.dot(self.codes[mine], words[mine], self.lowest, self.highest) for mine in self._parts()]

    def _add_scaled(self, total: Value, dots: Sequence[Value], words: Sequence[Value]) -> Value:
        steps = [self._scale] if self._subscales else [step for step, _ in self.groups]
        for part, (_, offset) in enumerate(self.groups):
            if offset is not None:
                total = lang.fma(offset, words[CHUNK // 4 + 1 + part].bitcast(F32), total)
        for dot, step in zip(dots, steps, strict=True):
            total = lang.fma(dot.cast(F32), step * words[CHUNK // 4].bitcast(F32), total)
        return total


def _words(records: Buffer, at: Value, lanes: int) -> list[Value]:
    """Of the record at byte `at`, as if it had the most groups. Words that are not used are not read."""

    def word(number: int) -> Value:
        # A thread reads 16 bytes at a time, and NEON multiplies by any word of a register. Wider vectors broadcast.
        if lanes == 1 or (lanes == 4 and number < CHUNK // 4):
            return records.load(U32.vector(4), at + number // 4 * 16)[number % 4]
        return records.load(U32, at + 4 * number)

    return [word(number) for number in range(CHUNK // 4 + 1 + CHUNK // 4)]


class PackedProduct:
    """What the schedules for repacked weights share. The rows of all experts are woven as one matrix."""

    def __init__(
        self, output: Source, epilogue: Source, weights: Source, activations: Source, plan: Source | None = None
    ) -> None:
        self.out, self.epilogue, self.w = View(output, writable=True), Operand(epilogue), View(weights)
        format, layout = self.w.dtype, self.w.source.layout
        assert isinstance(format, BlockFormat)
        assert layout is not None
        self.format, self.layout, self._routed = format, layout, plan is not None
        self.x, self._inputs = View(activations).buffer, Operand(activations)
        self.records, self.chunks = records_for(format, layout, self._routed), layout.columns // CHUNK
        self.panels, self.rows = panels_of(self.out, Operand(weights), self._inputs, plan), self.out.shape[-1]
        self.groups = lang.ceil_div(self.rows, layout.rows)  # the most that one matrix has rows in
        if self._routed:
            self.groups += lang.select((self.rows % layout.rows).eq(0), 0, 1)

    def first_row(self, panel: Panel, number: Index) -> Value:
        """Of its matrix's `number`th group of rows. It is negative if that group begins in the matrix before."""
        return lang.index(number) * self.layout.rows - self._rows_before(panel) % self.layout.rows

    def block(self, panel: Panel, number: Index, row: Value, chunk: Value) -> StoredBlock:
        """The block that holds a chunk of a row of that group. The matrix's last group stands in for any beyond."""
        before, size = self._rows_before(panel), self.layout.rows
        group = lang.minimum(before // size + number, (before + self.rows - 1) // size)
        return dtypes.woven_block(
            self.w.buffer, self.format, self.layout, group, row, chunk // (self.format.block // CHUNK)
        )

    def decode(self, block: StoredBlock, chunk: Value) -> Weights:
        return Weights(self.format, block, chunk % (self.format.block // CHUNK))

    def locate(self, panel: Panel, token: Index) -> tuple[Value, Value]:
        """`Records.locate`, for a token of a panel."""
        if self._routed:
            return self.records.locate(self._inputs.shape[:-1], panel.source(token))
        first, pitch = self.records.locate(self._inputs.shape[:-1], panel.source(0))
        return first + lang.index(token) * self.records.size, pitch

    def _rows_before(self, panel: Panel) -> Value:
        return panel.matrix[0] * self.rows if self._routed else lang.index(0)
