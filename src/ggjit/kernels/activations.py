"""Activations as int8, for products with repacked weights.

Each 32 elements of a token become a record: 32 codes, an f32 scale, and for each of the weight format's groups the
f32 sum of the rounded elements, by which a product applies that group's offset. Tokens are taken in panels, and within
a panel the records for the same 32 columns lie side by side, in the order in which a product reads them.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass

from ggjit import lang
from ggjit.dtypes import BlockFormat, Interleaved, StoredBlock
from ggjit.dtypes.blocks import reciprocal
from ggjit.kernels.grid import gather, share
from ggjit.kernels.operands import Operand, View
from ggjit.kernels.sources import Source
from ggjit.lang import F32, I32, U32, Buffer, Index, Value

CHUNK = 32
PANEL = 32  # tokens: their records for a row of 8,192 stay within a 512 KiB cache


@dataclass(frozen=True)
class Records:
    columns: int
    group: int
    align: int

    @property
    def size(self) -> int:
        return -(-(CHUNK + 4 + 4 * (CHUNK // self.group)) // self.align) * self.align

    @property
    def words(self) -> int:
        """Of one token."""
        return self.columns // CHUNK * self.size // 4

    def address(self, panel_start: Value, panel_width: Index, chunk: Index, token: Index) -> Value:
        """`token` counts from the start of its panel."""
        return (panel_start * (self.columns // CHUNK) + lang.index(panel_width) * chunk + token) * self.size

    def locate(self, tokens: Value, token: Value, chunk: Index) -> Value:
        start = token // PANEL * PANEL
        return self.address(start, lang.minimum(tokens - start, PANEL), chunk, token % PANEL)


def records_for(format: BlockFormat, layout: Interleaved) -> Records:
    return Records(layout.columns, format.group, layout.unit)


def quantize(output: Source, source: Source, *, records: Records) -> None:
    """(N, K) of any type to (N, records.words) of i32."""
    buffer, x = View(output, writable=True).buffer, Operand(source)
    with share((x.shape[0], records.columns // CHUNK), x.reduces, run=32) as mine:
        row = x.row(mine.outer)
        with mine.loop() as chunk:
            values = gather(row.f32, chunk * CHUNK, CHUNK)[lang.ramp(0, CHUNK)]
            # Compared as integers, a NaN is the largest, and so reaches the result.
            scale = lang.across_lanes(abs(values).bitcast(I32), lang.maximum).bitcast(F32) * (1 / 127)
            codes = lang.rint(values * reciprocal(scale))
            at = records.locate(x.shape[0], mine.outer[0], chunk)
            buffer.store(at, codes.cast(I32), 1)
            buffer.store(at + CHUNK, scale)
            for part, first in enumerate(range(0, CHUNK, records.group)):
                total = lang.across_lanes(lang.shuffle(codes, range(first, first + records.group)), operator.add)
                buffer.store(at + CHUNK + 4 + 4 * part, total * scale)


class Weights:
    """32 columns of a block, decoded once and then multiplied with any number of tokens' records."""

    def __init__(self, format: BlockFormat, block: StoredBlock, chunk: Index) -> None:
        self.lowest, self.highest, zero = format.lowest, format.highest, format.zero
        self.codes = [format.codes(block, lang.index(chunk) * (CHUNK // 4) + quad) for quad in range(CHUNK // 4)]
        if self.lowest < 0 and lang.has("dot_u8"):
            self.codes = [codes ^ 0x80808080 for codes in self.codes]
            self.lowest, self.highest, zero = self.lowest + 128, self.highest + 128, zero + 128
        self.groups: list[tuple[Value, Value | None]] = []  # element = step * code + offset
        for part in range(CHUNK // format.group):
            group = lang.index(chunk) * (CHUNK // format.group) + part
            step, offset = format.step(block, group), format.offset(block, group)
            if zero:
                offset = step * -zero if offset is None else lang.fma(step, -zero, offset)
            self.groups.append((step, offset))

    def add_product(self, total: Value, records: Buffer, at: Value) -> Value:
        """`total` plus the product with the record at byte `at`."""

        def word(number: int) -> Value:
            if total.lanes == 1:  # a thread reads 16 bytes at a time, where a vector broadcasts single words
                return records.load(U32.vector(4), at + number // 4 * 16)[number % 4]
            return records.load(U32, at + 4 * number)

        quads = len(self.codes) // len(self.groups)
        for part, (step, offset) in enumerate(self.groups):
            mine = range(part * quads, (part + 1) * quads)
            dot = lang.dot(
                [self.codes[quad] for quad in mine], [word(quad) for quad in mine], self.lowest, self.highest
            )
            if offset is not None:
                total = lang.fma(offset, word(CHUNK // 4 + 1 + part).bitcast(F32), total)
            total = lang.fma(dot.cast(F32), step * word(CHUNK // 4).bitcast(F32), total)
        return total
