"""IQ1, IQ2 and IQ3: each 4 or 8 elements are stored as the index of a point in a fixed codebook (ggml's grids).

The codebooks were found by search, so no formula gives them: they come from the `gguf` package.
"""

from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Field, bits, half
from ggjit.lang import I32, Value


@cache
def _points(name: str) -> NDArray[Any]:
    """(points, 4 or 8) of int8."""
    from gguf import quants  # slow to import, and only building a kernel for these formats needs it

    format = getattr(quants, name.upper())
    format.init_grid()
    return np.asarray(format.grid, np.int8).reshape(format.grid_shape)


def _nibble_table(levels: NDArray[Any]) -> lang.Array:
    return lang.table((levels[:, :4] | levels[:, 4:] << 4).tobytes())


def _spread_7_signs(signs: Value) -> Value:
    """Bit i of seven in the low nibble of byte i, and bit i + 4 in its high nibble."""
    return (signs & 0x7F) * 0x00204081 & 0x11111111


def _spread_8_signs(signs: Value) -> Value:
    return _spread_7_signs(signs) | signs << 21 & 0x10000000


def _with_parity(signs: Value) -> Value:
    """Seven stored signs, and the eighth that makes the count of negative elements even."""
    return _spread_7_signs(signs) | _spread_7_signs(signs) * 0x11111111 & 0x10000000


def _odd(number: Value) -> Value:
    return (number * 2 + 1).bitcast(I32)


class Codebook(BlockFormat):
    """Decoding has three stages, which a kernel may run separately: `point`, a lookup in `words`, and `codes_from`."""

    quads: ClassVar[int] = 2  # of four elements each, in one point

    def point(self, block: Block, quad: Value) -> Value:
        raise NotImplementedError

    def words(self) -> lang.Array:
        """The codebook, a u32 for each point. A point of eight elements has its second four in the high nibbles."""
        raise NotImplementedError

    def codes_from(self, word: Value, block: Block, quad: Value) -> Value:
        raise NotImplementedError

    def codes(self, block: Block, quad: Value) -> Value:
        return self.codes_from(self.words()[self.point(block, quad)], block, quad)


class Signed(Codebook):
    """The codebook holds magnitudes, and each 8 elements have a byte of signs."""

    D = Field(0, 2)
    SIGNS: ClassVar[Field]
    SUBSCALES: ClassVar[Field]

    def signs(self, block: Block, octet: Value) -> Value:
        """As `_spread_7_signs` lays them out."""
        return _spread_8_signs(bits(block, self.SIGNS, octet, 8))

    def subscale(self, block: Block, group: Value) -> Value:
        return _odd(bits(block, self.SUBSCALES, group, 4))


class IQ3(Signed):
    """Codes are unsigned, around a zero that is a power of two, because x86 multiplies those in fewer steps."""

    UNIT: ClassVar[int]  # divides every magnitude in the codebook
    quads = 1

    def words(self) -> lang.Array:
        return lang.table((_points(self.name) // self.UNIT + self.zero).tobytes())

    def codes_from(self, word: Value, block: Block, quad: Value) -> Value:
        negative = self.signs(block, quad // 2) >> quad % 2 * 4 & 0x01010101
        return (word ^ negative * self.highest) + negative


class IQ2(Signed):
    MAGNITUDES = (8, 25, 43)
    lowest, highest, zero = 0, 86, 43

    def words(self) -> lang.Array:
        return _nibble_table(np.searchsorted(self.MAGNITUDES, _points(self.name)).astype(np.uint8) << 1)

    def codes_from(self, word: Value, block: Block, quad: Value) -> Value:
        both = word | self.signs(block, quad // 2)
        entries = [self.zero + sign * magnitude for magnitude in self.MAGNITUDES for sign in (1, -1)]
        return lang.lookup([*entries, 0, 0], both >> quad % 2 * 4 & 0x07070707)

    def scale(self, block: Block) -> Value:
        return half(block, self.D) * 0.125


class IQ2_XXS(IQ2):
    """Each 32 elements have a word of four points, and a word of four times seven signs and a subscale."""

    fields = _, QS = Signed.D, Field(2, 64)

    def point(self, block: Block, quad: Value) -> Value:
        return block.read(self.QS, quad // 8 * 8, 4) >> quad // 2 % 4 * 8 & 0xFF

    def signs(self, block: Block, octet: Value) -> Value:
        return _with_parity(block.read(self.QS, octet // 4 * 8 + 4, 4) >> octet % 4 * 7)

    def subscale(self, block: Block, group: Value) -> Value:
        return _odd(block.read(self.QS, group * 8 + 4, 4) >> 28)


class IQ2_XS(IQ2):
    """Each 8 elements have nine bits of point and seven signs."""

    fields = _, QS, SUBSCALES = Signed.D, Field(2, 64), Field(66, 8)
    group = 16

    def point(self, block: Block, quad: Value) -> Value:
        return bits(block, self.QS, quad // 2, 16) & 0x1FF

    def signs(self, block: Block, octet: Value) -> Value:
        return _with_parity(bits(block, self.QS, octet, 16) >> 9)


class IQ2_S(IQ2):
    fields = _, LOW, SIGNS, HIGH, SUBSCALES = Signed.D, Field(2, 32), Field(34, 32), Field(66, 8), Field(74, 8)
    group = 16

    def point(self, block: Block, quad: Value) -> Value:
        return bits(block, self.LOW, quad // 2, 8) | bits(block, self.HIGH, quad // 2, 2) << 8


class IQ3_XXS(IQ3):
    """Each 32 elements have eight points, and a word of signs and subscale like IQ2_XXS's."""

    fields = _, POINTS, SIGNS = Signed.D, Field(2, 64), Field(66, 32)
    lowest, highest, zero, UNIT = 0, 63, 32, 2

    def point(self, block: Block, quad: Value) -> Value:
        return bits(block, self.POINTS, quad, 8)

    def signs(self, block: Block, octet: Value) -> Value:
        return _with_parity(block.read(self.SIGNS, octet // 4 * 4, 4) >> octet % 4 * 7)

    def scale(self, block: Block) -> Value:
        return half(block, self.D) * 0.5

    def subscale(self, block: Block, group: Value) -> Value:
        return _odd(block.read(self.SIGNS, group * 4, 4) >> 28)


class IQ3_S(IQ3):
    fields = _, LOW, HIGH, SIGNS, SUBSCALES = Signed.D, Field(2, 64), Field(66, 8), Field(74, 32), Field(106, 4)
    lowest, highest, zero, UNIT = 0, 31, 16, 1

    def point(self, block: Block, quad: Value) -> Value:
        return bits(block, self.LOW, quad, 8) | bits(block, self.HIGH, quad, 1) << 8


class IQ1(Codebook):
    """A point is eight of -1, 0 and 1, all moved up or down by an eighth. Codes count eighths."""

    lowest, highest, zero = 0, 18, 9

    def words(self) -> lang.Array:
        return _nibble_table(_points(self.name) + 1)

    def down(self, block: Block, quad: Value) -> Value:
        """1 if the point is moved down, 0 if up."""
        raise NotImplementedError

    def codes_from(self, word: Value, block: Block, quad: Value) -> Value:
        eighths = lang.select((quad % 2).eq(0), word << 3, word >> 1) & 0x18181818
        return eighths | (self.down(block, quad) ^ 1) * 0x02020202


class IQ1_S(IQ1):
    """Each 32 elements have 16 bits: three more for each of four points, three of subscale, and the direction."""

    fields = D, LOW, HIGH = Field(0, 2), Field(2, 32), Field(34, 16)

    def point(self, block: Block, quad: Value) -> Value:
        high = bits(block, self.HIGH, quad // 8, 16)
        return bits(block, self.LOW, quad // 2, 8) | (high >> quad // 2 % 4 * 3 & 7) << 8

    def down(self, block: Block, quad: Value) -> Value:
        return bits(block, self.HIGH, quad // 8, 16) >> 15

    def scale(self, block: Block) -> Value:
        return half(block, self.D) * 0.125

    def subscale(self, block: Block, group: Value) -> Value:
        return _odd(bits(block, self.HIGH, group, 16) >> 12 & 7)


class IQ1_M(IQ1):
    """Each point has its own direction. Each 16 bits of SCALES hold four subscales and a nibble of the f16 scale."""

    fields = LOW, HIGH, SCALES = Field(0, 32), Field(32, 16), Field(48, 8)
    group = 16

    def point(self, block: Block, quad: Value) -> Value:
        return bits(block, self.LOW, quad // 2, 8) | (bits(block, self.HIGH, quad // 2, 4) & 7) << 8

    def down(self, block: Block, quad: Value) -> Value:
        return bits(block, self.HIGH, quad // 2, 4) >> 3

    def scale(self, block: Block) -> Value:
        a, b, c, d = (bits(block, self.SCALES, lang.index(4 * part + 3), 4) << 4 * part for part in range(4))
        return lang.from_half(a | b | c | d) * 0.125

    def subscale(self, block: Block, group: Value) -> Value:
        return _odd(bits(block, self.SCALES, group // 4, 16) >> group % 4 * 3 & 7)


CODEBOOKS = (IQ1_S(256), IQ1_M(256), IQ2_XXS(256), IQ2_XS(256), IQ2_S(256), IQ3_XXS(256), IQ3_S(256))
