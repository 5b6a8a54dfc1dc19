"""Addresses of a block's bytes in a buffer, in ggml's own layout or in the repacked one."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ggjit import lang
from ggjit.dtypes.base import DType
from ggjit.dtypes.blocks import Block, BlockFormat, Field
from ggjit.lang import U32, Buffer, Index, Value


@dataclass(frozen=True)
class Interleaved:
    """A matrix repacked for matmul, like ggml's block_q4_0x8: `rows` adjacent rows interleave `unit` bytes at a time.

    One load then fetches the same word of many rows: a vector on a CPU, a coalesced access on a GPU. Repacking only
    permutes bytes, field by field, so it works for every format and is lossless. The last group of rows is padded.
    The smallest fields go first. Scales are read before codes, and a step backwards throws a CPU's prefetcher off.
    """

    columns: int
    rows: int
    unit: int

    def nbytes(self, dtype: DType, count: int) -> int:
        return -(-count // (self.columns * self.rows)) * self.rows * dtype.nbytes(self.columns)


@dataclass(frozen=True)
class StoredBlock(Block):
    """A block in a buffer. In ggml's own layout it is a group of one row."""

    buffer: Buffer
    start: Value  # the byte at which its group of blocks begins
    row: Value  # within the group
    layout: Interleaved | None
    fields: tuple[Field, ...] = ()  # of the format, if there is a layout

    def unit(self, field: Field) -> int:
        """How many of a field's bytes lie side by side."""
        return math.gcd(field.size, self.layout.unit) if self.layout else field.size

    def address(self, field: Field, at: Index) -> Value:
        if self.layout is None:
            return self.start + field.start + at
        at, unit = lang.index(at), self.unit(field)
        start = sum(each.size for each in self.fields if (each.size, each.start) < (field.size, field.start))
        return self.start + (at // unit * unit + start) * self.layout.rows + self.row * unit + at % unit

    def read(self, field: Field, at: Index, width: int) -> Value:
        at = lang.index(at)
        if self.layout and self.unit(field) == 16 and width == 4 and (within := (at % 16).known) is not None:
            # Equal loads merge, so the four words of a unit cost one wide load.
            return self.buffer.load(U32.vector(4), self.address(field, at // 16 * 16))[within // 4]
        return self.buffer.load(U32, self.address(field, at), width)

    def write(self, field: Field, at: Index, value: Value, width: int) -> None:
        self.buffer.store(self.address(field, lang.ramp(0, value.lanes) * width + at), value, width)


def block_at(buffer: Buffer, dtype: DType, layout: Interleaved | None, number: Value) -> StoredBlock:
    """The block with index `number` in ggml's row-major order."""
    if layout is None:
        return StoredBlock(buffer, number * dtype.size, lang.index(0), None)
    per_row = layout.columns // dtype.block
    row = number // per_row
    return interleaved_block(buffer, dtype, layout, row // layout.rows, row % layout.rows, number % per_row)


def interleaved_block(
    buffer: Buffer, dtype: DType, layout: Interleaved, group: Value, row: Value, block: Value
) -> StoredBlock:
    """Block number `block` of one row, or of a vector of rows, within a group of rows."""
    start = (group * (layout.columns // dtype.block) + block) * (dtype.size * layout.rows)
    assert isinstance(dtype, BlockFormat)
    return StoredBlock(buffer, start, row, layout, dtype.fields)
