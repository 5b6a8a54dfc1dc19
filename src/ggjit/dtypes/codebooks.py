"""IQ1, IQ2 and IQ3: each 4 or 8 elements are stored as the index of a point in a fixed codebook (ggml's grids).

The codebooks were found by search, so no formula gives them: they come from the `gguf` package.
"""

from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Field, bits, half, pack, write_half
from ggjit.dtypes.codebook_search import POINT_BITS, Grid, fit_grid
from ggjit.dtypes.encoding import LARGEST_HALF, Run, require
from ggjit.dtypes.scale_search import Weighted, weigh
from ggjit.lang import F32, I32, Index, Value

SIGNS_AT = 2 * POINT_BITS  # an octet's code has its one or two points, and from this bit on its eight signs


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


def _signed(x: Value, signs: Value, at: Value) -> Value:
    return lang.select((signs >> at & 1).eq(0), x, -x)


def _sign_words(codes: Run, subscales: Run) -> Run:
    """For each 32 elements, four times seven signs and then the subscale."""

    def word(at: Value) -> Value:
        return sum(((codes[at * 4 + n] >> SIGNS_AT & 0x7F) << 7 * n for n in range(4)), subscales[at] << 28)

    return Run.empty(subscales.size, I32).fill(word)


def _quad_points(codes: Run) -> Run:
    return Run.empty(2 * codes.size, I32).fill(lambda at: codes[at // 2] >> at % 2 * POINT_BITS)


def _write_each(block: Block, field: Field, numbers: Run, width: int) -> None:
    with lang.rolled(numbers.size) as at:
        block.write(field, at * width, numbers[at], width)


class Codebook(BlockFormat):
    """Decoding has three stages, which a kernel may run separately: `point`, a lookup in `words`, and `codes_from`.

    Encoding is `fit` and `store`. Between them, a caller may replace any octet's code by one from `nearest`.
    """

    quads: ClassVar[int] = 2  # of four elements each, in one point
    shared_direction: ClassVar[bool] = False  # whether a group's points all move one way, which tops its subscale

    def grid(self) -> Grid:
        raise NotImplementedError

    def negated(self, octet: Weighted) -> Value:
        """A bit for each of the eight elements that is stored as the negative of its point's."""
        return lang.const(0, I32)

    def store(self, block: Block, scale: Value, subscales: Run, codes: Run) -> None:
        """Writes every field."""
        raise NotImplementedError

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        self.store(block, *self.fit(x, importance))

    def fit(self, x: Run, importance: Run | None) -> tuple[Value, Run, Run]:
        """The f16 scale, each group's subscale, and each octet's code."""
        weighted, signs = weigh(x, importance), Run.empty(x.size // 8, I32)
        with lang.rolled(signs.size) as octet:
            signs[octet] = self.negated(weighted.part(octet, 8))
        folded = Run.empty(x.size).fill(lambda at: _signed(x[at], signs[at // 8], at % 8))
        weighted = Weighted(folded, weighted.weights)
        scale, subscales, points = fit_grid(weighted, self.grid(), self.group, self.shared_direction)
        if self.shared_direction:
            subscales.fill(lambda at: subscales[at] | points[at * (self.group // 8)] >> POINT_BITS << 3)
        return scale, subscales, signs.fill(lambda at: self._joined(signs[at], points, at))

    def nearest(self, octet: Weighted, scale: Value, subscale: Value, into: Run) -> Value:
        """The code that errs least on eight elements under these scales. What it decodes to is written `into`."""
        grid, signs, points = self.grid(), self.negated(octet), Run.empty(2 // self.quads, I32)
        step, down = scale * _odd(subscale & grid.subscales - 1).cast(F32), subscale >> 3
        with lang.rolled(points.size) as number:

            def element(place: Index) -> tuple[Value, Value]:
                at = number * grid.size + place
                return _signed(octet.x[at], signs, at), octet.weights[at]

            points[number] = grid.nearest(element, step, down if self.shared_direction else None)[1]
        into.fill(lambda at: _signed(grid.level(points[at // grid.size], at % grid.size) * step, signs, at))
        return self._joined(signs, points, lang.index(0))

    def _joined(self, signs: Value, points: Run, octet: Value) -> Value:
        both = points[octet] if self.quads == 2 else points[octet * 2] | points[octet * 2 + 1] << POINT_BITS
        return both | signs << SIGNS_AT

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
    parity: ClassVar[bool] = True  # whether the eighth sign is not stored, but makes the count of negatives even

    def negated(self, octet: Weighted) -> Value:
        """Where the count is odd, the element whose sign costs least gets the wrong one."""
        signs, odd, cheapest = (lang.Var(lang.const(0, I32)) for _ in range(3))
        least = lang.Var(lang.const(3e38, F32))
        with lang.rolled(8) as at:
            negative, cost = lang.select(octet.x[at] < 0.0, lang.const(1, I32), 0), octet.weights[at] * abs(octet.x[at])
            signs.value |= negative << at
            odd.value ^= negative
            cheapest.value = lang.select(cost < least.value, at.cast(I32), cheapest.value)
            least.value = lang.minimum(cost, least.value)
        return signs.value ^ odd.value << cheapest.value if self.parity else signs.value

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

    def grid(self) -> Grid:
        return Grid(_points(self.name), 0.125, 16)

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

    def store(self, block: Block, scale: Value, subscales: Run, codes: Run) -> None:
        write_half(block, self.D, scale)
        words = _sign_words(codes, subscales)
        with lang.rolled(words.size) as group:
            block.write(self.QS, group * 8, codes[lang.ramp(group * 4, 4)], 1)
            block.write(self.QS, group * 8 + 4, words[group], 4)


class IQ2_XS(IQ2):
    """Each 8 elements have nine bits of point and seven signs."""

    fields = _, QS, SUBSCALES = Signed.D, Field(2, 64), Field(66, 8)
    group = 16

    def point(self, block: Block, quad: Value) -> Value:
        return bits(block, self.QS, quad // 2, 16) & 0x1FF

    def signs(self, block: Block, octet: Value) -> Value:
        return _with_parity(bits(block, self.QS, octet, 16) >> 9)

    def store(self, block: Block, scale: Value, subscales: Run, codes: Run) -> None:
        write_half(block, self.D, scale)
        _write_each(block, self.QS, codes.codes(lambda code: code & 0x1FF | code >> SIGNS_AT << 9), 2)
        pack(block, self.SUBSCALES, subscales, 4)


class IQ2_S(IQ2):
    fields = _, LOW, SIGNS, HIGH, SUBSCALES = Signed.D, Field(2, 32), Field(34, 32), Field(66, 8), Field(74, 8)
    group, parity = 16, False

    def point(self, block: Block, quad: Value) -> Value:
        return bits(block, self.LOW, quad // 2, 8) | bits(block, self.HIGH, quad // 2, 2) << 8

    def store(self, block: Block, scale: Value, subscales: Run, codes: Run) -> None:
        write_half(block, self.D, scale)
        pack(block, self.LOW, codes, 8, apart=32)
        pack(block, self.SIGNS, codes, 8, apart=32, shift=SIGNS_AT)
        pack(block, self.HIGH, codes, 2, shift=8)
        pack(block, self.SUBSCALES, subscales, 4)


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

    def grid(self) -> Grid:
        return Grid(_points(self.name), 0.25, 16)

    def store(self, block: Block, scale: Value, subscales: Run, codes: Run) -> None:
        write_half(block, self.D, scale)
        pack(block, self.POINTS, _quad_points(codes), 8, apart=32)
        _write_each(block, self.SIGNS, _sign_words(codes, subscales), 4)


class IQ3_S(IQ3):
    fields = _, LOW, HIGH, SIGNS, SUBSCALES = Signed.D, Field(2, 64), Field(66, 8), Field(74, 32), Field(106, 4)
    lowest, highest, zero, UNIT = 0, 31, 16, 1
    parity = False

    def point(self, block: Block, quad: Value) -> Value:
        return bits(block, self.LOW, quad, 8) | bits(block, self.HIGH, quad, 1) << 8

    def grid(self) -> Grid:
        return Grid(_points(self.name), 1.0, 16)

    def store(self, block: Block, scale: Value, subscales: Run, codes: Run) -> None:
        write_half(block, self.D, scale)
        pack(block, self.LOW, points := _quad_points(codes), 8, apart=32)
        pack(block, self.HIGH, points, 1, shift=8)
        pack(block, self.SIGNS, codes, 8, apart=32, shift=SIGNS_AT)
        pack(block, self.SUBSCALES, subscales, 4)


class IQ1(Codebook):
    """A point is eight of -1, 0 and 1, all moved up or down by an eighth. Codes count eighths."""

    lowest, highest, zero = 0, 18, 9

    def grid(self) -> Grid:
        return Grid(_points(self.name), 1.0, 8, shift=0.125, reaches=(0.45, 0.64, 0.9), nudges=3)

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
    shared_direction = True

    def point(self, block: Block, quad: Value) -> Value:
        high = bits(block, self.HIGH, quad // 8, 16)
        return bits(block, self.LOW, quad // 2, 8) | (high >> quad // 2 % 4 * 3 & 7) << 8

    def down(self, block: Block, quad: Value) -> Value:
        return bits(block, self.HIGH, quad // 8, 16) >> 15

    def scale(self, block: Block) -> Value:
        return half(block, self.D) * 0.125

    def subscale(self, block: Block, group: Value) -> Value:
        return _odd(bits(block, self.HIGH, group, 16) >> 12 & 7)

    def store(self, block: Block, scale: Value, subscales: Run, codes: Run) -> None:
        def high(at: Value) -> Value:
            return sum(((codes[at * 4 + n] >> 8 & 7) << 3 * n for n in range(4)), subscales[at] << 12)

        write_half(block, self.D, scale)
        pack(block, self.LOW, codes, 8, apart=32)
        _write_each(block, self.HIGH, Run.empty(subscales.size, I32).fill(high), 2)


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

    def store(self, block: Block, scale: Value, subscales: Run, codes: Run) -> None:
        def scales(at: Value) -> Value:
            nibble = lang.to_half(scale).bitcast(I32) >> at * 4 << 12
            return sum((subscales[at * 4 + n] << 3 * n for n in range(4)), nibble)

        require(scale < LARGEST_HALF)
        pack(block, self.LOW, codes, 8, apart=32)
        pack(block, self.HIGH, codes, 4, shift=8)
        _write_each(block, self.SCALES, Run.empty(4, I32).fill(scales), 2)


CODEBOOKS = (IQ1_S(256), IQ1_M(256), IQ2_XXS(256), IQ2_XS(256), IQ2_S(256), IQ3_XXS(256), IQ3_S(256))
