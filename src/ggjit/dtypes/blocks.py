"""`BlockFormat`, from which dequantizing, row lookup, int8 matmul and repacking derive, and helpers for its fields.

    element = scale * subscale * (code - zero) + offset

A code is one quantized integer. A decoder returns a *quad* of four codes, as the bytes of a u32. It uses only ordinary
integer operations, so one decoder serves both a GPU thread and a CPU vector whose lanes are rows.
"""

import operator
from dataclasses import dataclass
from typing import ClassVar

from ggjit import lang
from ggjit.dtypes.base import DType
from ggjit.dtypes.encoding import LARGEST_HALF, Run, lanes_for, require
from ggjit.lang import F32, I32, U32, Index, Value


@dataclass(frozen=True)
class Field:
    """A member of ggml's block structure."""

    start: int
    size: int


class Block:
    """One stored block, wherever its layout puts the bytes."""

    def read(self, field: Field, at: Index, width: int) -> Value:
        """The `width` bytes (1, 2 or 4) at byte `at` of a field, as a u32. `width` divides `at`."""
        raise NotImplementedError

    def write(self, field: Field, at: Index, value: Value, width: int) -> None:
        """Stores the lanes of `value` as adjacent `width`-byte numbers."""
        raise NotImplementedError


def half(block: Block, field: Field) -> Value:
    return lang.from_half(block.read(field, 0, 2))


def bits(block: Block, field: Field, number: Value, width: int) -> Value:
    """One of the `width`-bit numbers that fill a field, lowest bits first."""
    size = min(field.size, 4)
    count = 8 * size // width
    return block.read(field, number // count * size, size) >> number % count * width & (1 << width) - 1


def flags(nibble: Value) -> Value:
    """Spreads four bits over four bytes: bit i goes to the lowest bit of byte i."""
    return nibble * 0x00204081 & 0x01010101


def nibbles(block: Block, field: Field, quad: Value, start: Index = 0) -> Value:
    """Of the 16 bytes from `start` on, byte i holds element i in its low half, and element i + 16 in its high half."""
    return block.read(field, quad % 4 * 4 + start, 4) >> quad // 4 * 4 & 0x0F0F0F0F


def bit_pairs(block: Block, field: Field, quad: Value) -> Value:
    """Each 32 bytes hold four runs of 32 elements, the first in their lowest two bits."""
    return block.read(field, quad // 32 * 32 + quad % 8 * 4, 4) >> quad // 8 % 4 * 2 & 0x03030303


def write_half(block: Block, field: Field, value: Value) -> None:
    require(abs(value) < LARGEST_HALF)  # a search that runs out of range ends at the largest
    block.write(field, 0, lang.to_half(value), 2)


def pack(block: Block, field: Field, codes: Run, width: int, apart: int = 1, shift: int = 0, start: int = 0) -> None:
    """Writes `width` bits of each code, from bit `shift` up, at byte `start` of a field.

    The codes that share a byte are `apart` positions apart, the first in its lowest bits.
    """
    share, mask = 8 // width, (1 << width) - 1
    if apart == 1:
        count = min(codes.size, 4 * share)
        places = lang.const(range(0, count * width, width), I32)
        with lang.rolled(codes.size // count) as word:
            parts = (codes[lang.ramp(word * count, count)] >> shift & mask) << places
            block.write(field, word * (count // share) + start, lang.across_lanes(parts, operator.or_), count // share)
    else:
        with lang.rolled(0, codes.size // share, lanes_for(apart)) as byte:
            at = lang.ramp(byte // apart * (apart * share) + byte % apart, lanes_for(apart))
            bits = [(codes[at + n * apart] >> shift & mask) << n * width for n in range(share)]
            block.write(field, byte + start, sum(bits[1:], bits[0]), 1)


class BlockFormat(DType):
    fields: ClassVar[tuple[Field, ...]]
    D: ClassVar[Field]  # the f16 scale, in formats that do not override `scale`
    lowest: ClassVar[int]  # the range of the codes, which are signed bytes if this is negative
    highest: ClassVar[int]
    zero: ClassVar[int] = 0
    group: ClassVar[int] = 32  # adjacent elements that share a subscale and an offset
    subscale_bits: ClassVar[int] = 8  # bits needed for a subscale, including its sign
    # The multiples of a step that `store_codes` can write, unless they are all from lowest - zero to highest - zero.
    # It takes a level plus `zero` for a range, and else a position in the table.
    levels: ClassVar[range | tuple[int, ...] | None] = None

    def __init__(self, block: int) -> None:
        """`block` counts elements. The name is the class's, in lower case, and the size follows from the fields."""
        super().__init__(type(self).__name__.lower(), block, sum(field.size for field in self.fields))

    def codes(self, block: Block, quad: Value) -> Value:
        """The codes of elements 4 * quad to 4 * quad + 3."""
        raise NotImplementedError

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def subscale(self, block: Block, group: Value) -> Value | None:
        """A group's integer factor, in formats with two levels of scale."""
        return None

    def offset(self, block: Block, group: Value) -> Value | None:
        return None

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        """Quantizes the elements `x` into every field. `importance` (an imatrix) weighs errors in a scale search."""
        raise NotImplementedError

    def store_codes(self, block: Block, codes: Run) -> None:
        """Writes the codes alone, so that other ones can be chosen for the scales that `encode` found."""
        raise NotImplementedError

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
        return words.buffer.load((I32 if self.lowest < 0 else U32).vector(at.lanes), 0, 1).bitcast(I32)
