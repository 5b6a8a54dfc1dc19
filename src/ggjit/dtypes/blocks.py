"""What a block format is. Dequantizing, row lookup, int8 products and repacking all derive from this.

    element = scale * subscale * (code - zero) + offset

A decoder yields codes four at a time, as the bytes of a u32. Those are ordinary integer operations, so one decoder
serves a GPU thread, and a CPU vector whose lanes are rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

from ggjit import lang
from ggjit.dtypes.base import DType
from ggjit.lang import F32, U32, Index, Value

if TYPE_CHECKING:
    from ggjit.dtypes.encoding import Run


@dataclass(frozen=True)
class Field:
    """A member of ggml's block structure."""

    start: int
    size: int


class Block(Protocol):
    """One stored block, wherever its layout puts the bytes."""

    def read(self, field: Field, at: Index, width: int) -> Value:
        """The `width` bytes (1, 2 or 4) at byte `at` of a field, as a u32. `width` divides `at`."""

    def write(self, field: Field, at: Index, value: Value, width: int) -> None:
        """Stores the lanes of `value` as adjacent `width`-byte numbers."""


def half(block: Block, field: Field) -> Value:
    return lang.from_half(block.read(field, 0, 2))


def bits(block: Block, field: Field, number: Value, width: int) -> Value:
    """One of the `width`-bit numbers that fill a field, lowest bits first."""
    size = min(field.size, 4)
    count = 8 * size // width
    return block.read(field, number // count * size, size) >> number % count * width & (1 << width) - 1


def flags(nibble: Value) -> Value:
    """Bit i of a number below 16, in byte i."""
    return nibble * 0x00204081 & 0x01010101


def nibbles(block: Block, field: Field, quad: Value, start: Index = 0) -> Value:
    """Of the 16 bytes from `start` on, byte i holds element i in its low half, and element i + 16 in its high half."""
    return block.read(field, quad % 4 * 4 + start, 4) >> quad // 4 * 4 & 0x0F0F0F0F


def bit_pairs(block: Block, field: Field, quad: Value) -> Value:
    """Each 32 bytes hold four runs of 32 elements, the first in their lowest two bits."""
    return block.read(field, quad // 32 * 32 + quad % 8 * 4, 4) >> quad // 8 % 4 * 2 & 0x03030303


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat(DType):
    fields: ClassVar[tuple[Field, ...]]
    lowest: ClassVar[int]  # the range of the codes, which are signed bytes if this is negative
    highest: ClassVar[int]
    zero: ClassVar[int] = 0
    group: ClassVar[int] = 32  # adjacent elements that share a subscale and an offset
    subscale_bits: ClassVar[int] = 8  # that hold any subscale, with its sign

    def codes(self, block: Block, quad: Value) -> Value:
        """The codes of elements 4 * quad to 4 * quad + 3."""
        raise NotImplementedError

    def scale(self, block: Block) -> Value:
        raise NotImplementedError

    def subscale(self, block: Block, group: Value) -> Value | None:
        """A group's integer factor, in formats with two levels of scale."""
        return None

    def offset(self, block: Block, group: Value) -> Value | None:
        return None

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        """Writes every field, from the block's elements. A format that searches for its scales heeds `importance`."""
        raise NotImplementedError

    @property
    def writable(self) -> bool:
        return type(self).encode is not BlockFormat.encode

    def step(self, block: Block, group: Value) -> Value:
        """The distance between the values of adjacent codes."""
        subscale = self.subscale(block, group)
        return self.scale(block) if subscale is None else self.scale(block) * subscale.cast(F32)

    def element(self, block: Block, at: Value) -> Value:
        value = self.step(block, at // self.group) * (self._code(block, at) - self.zero).cast(F32)
        offset = self.offset(block, at // self.group)
        return value if offset is None else value + offset

    def _code(self, block: Block, at: Value) -> Value:
        first, offsets = at.spread or (at, ())
        whole = at.lanes % 4 == first.multiple % 4 == 0 and offsets == tuple(range(at.lanes))
        if not whole or lang.capabilities().lanes == 1:
            return lang.byte(self.codes(block, at // 4), (at % 4).cast(U32), self.lowest < 0)
        # Whole quads: each word is decoded once, and widening loads spread its bytes over the lanes.
        quads = lang.ramp(0, at.lanes // 4)
        words = lang.array(U32, quads.lanes)
        words[quads] = self.codes(block, quads + first // 4)
        return words.buffer.load((lang.I32 if self.lowest < 0 else U32).vector(at.lanes), 0, 1).bitcast(lang.I32)


def reciprocal(x: Value) -> Value:
    """1 / x, or 0 where that would overflow: a block that small is stored as zeros."""
    return lang.select(abs(x) > 1e-37, 1.0 / x, 0.0)
