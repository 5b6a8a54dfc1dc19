"""K-quants: 256 elements, in groups with integer subscales under one f16 scale."""

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Field, bit_pairs, bits, half, pack, write_half
from ggjit.dtypes.encoding import Run, reciprocal
from ggjit.dtypes.scale_search import Levels, fit_minimums, fit_subscales, weigh
from ggjit.lang import F32, I32, U32, Value


def bit_planes(block: Block, field: Field, quad: Value) -> Value:
    """Bit r of byte i belongs to element 32 * r + i."""
    return block.read(field, quad % 8 * 4, 4) >> quad // 8 & 0x01010101


def long_nibbles(block: Block, field: Field, quad: Value) -> Value:
    """Each 32 bytes hold a run of 32 elements in their low halves, and the next run in their high halves."""
    return block.read(field, quad // 16 * 32 + quad % 8 * 4, 4) >> quad // 8 % 2 * 4 & 0x0F0F0F0F


def six_bits(block: Block, field: Field, group: Value, which: int) -> Value:
    """A group's subscale (`which` is 0) or minimum (1), from three words.

    Word `which` has the first four groups' numbers, under the top two bits of the other four's. The last word has
    the low nibbles of those.
    """
    own, last = block.read(field, 4 * which, 4), block.read(field, 8, 4)
    four = lang.select(group < 4, own & 0x3F3F3F3F, last >> 4 * which & 0x0F0F0F0F | own >> 2 & 0x30303030)
    return lang.byte(four, group % 4)


class Q2_K(BlockFormat):
    """A byte of SCALES holds a group's subscale, and above it the group's minimum."""

    fields = SCALES, QS, D, DMIN = Field(0, 16), Field(16, 64), Field(80, 2), Field(82, 2)
    lowest, highest, group = 0, 3, 16

    def codes(self, block: Block, quad: Value) -> Value:
        return bit_pairs(block, self.QS, quad)

    def subscale(self, block: Block, group: Value) -> Value:
        return (bits(block, self.SCALES, group, 8) & 15).bitcast(I32)

    def offset(self, block: Block, group: Value) -> Value:
        return -half(block, self.DMIN) * (bits(block, self.SCALES, group, 8) >> 4).bitcast(I32).cast(F32)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale, dmin, subscales, minimums, codes = fit_minimums(weigh(x, importance), self.group, Levels(0, 3), 15)
        pack(block, self.SCALES, subscales.fill(lambda at: subscales[at] | minimums[at] << 4), 8, apart=16)
        self.store_codes(block, codes)
        write_half(block, self.D, scale)
        write_half(block, self.DMIN, dmin)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 2, apart=32)


class Q3_K(BlockFormat):
    """SUBSCALES has two words of low nibbles and a word of high bit pairs; byte i of each serves every fourth group."""

    fields = HIGH, LOW, SUBSCALES, D = Field(0, 32), Field(32, 64), Field(96, 12), Field(108, 2)
    lowest, highest, zero, group = 0, 7, 4, 16

    def codes(self, block: Block, quad: Value) -> Value:
        return bit_pairs(block, self.LOW, quad) | bit_planes(block, self.HIGH, quad) << 2

    def subscale(self, block: Block, group: Value) -> Value:
        low = block.read(self.SUBSCALES, group // 4 % 2 * 4, 4) >> group // 8 * 4 & 0x0F0F0F0F
        high = block.read(self.SUBSCALES, 8, 4) >> group // 4 * 2 & 0x03030303
        return lang.byte(low | high << 4, group % 4) - 32

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale, subscales, codes = fit_subscales(weigh(x, importance), self.group, Levels(-4, 3), 32)
        self.store_codes(block, codes)
        raised = subscales.codes(lambda each: each + 32)
        pack(block, self.SUBSCALES, raised, 4, apart=8)
        pack(block, self.SUBSCALES, raised, 2, apart=4, shift=4, start=8)
        write_half(block, self.D, scale)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.HIGH, codes, 1, apart=32, shift=2)
        pack(block, self.LOW, codes, 2, apart=32)


class WithMinimums(BlockFormat):
    """Eight groups, each with a 6-bit subscale and a 6-bit minimum."""

    D, DMIN, SCALES = Field(0, 2), Field(2, 2), Field(4, 12)

    def subscale(self, block: Block, group: Value) -> Value:
        return six_bits(block, self.SCALES, group, 0)

    def offset(self, block: Block, group: Value) -> Value:
        return -half(block, self.DMIN) * six_bits(block, self.SCALES, group, 1).cast(F32)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale, dmin, *both, codes = fit_minimums(weigh(x, importance), self.group, Levels(0, self.highest), 63)
        write_half(block, self.D, scale)
        write_half(block, self.DMIN, dmin)
        early, late = lang.ramp(0, 4), lang.ramp(4, 4)
        for which, numbers in enumerate(both):
            block.write(self.SCALES, 4 * which, numbers[early] | numbers[late] >> 4 << 6, 1)
        block.write(self.SCALES, 8, both[0][late] & 15 | (both[1][late] & 15) << 4, 1)
        self.store_codes(block, codes)


class Q4_K(WithMinimums):
    QS = Field(16, 128)
    fields = WithMinimums.D, WithMinimums.DMIN, WithMinimums.SCALES, QS
    lowest, highest = 0, 15

    def codes(self, block: Block, quad: Value) -> Value:
        return long_nibbles(block, self.QS, quad)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 4, apart=32)


class Q5_K(WithMinimums):
    HIGH, LOW = Field(16, 32), Field(48, 128)
    fields = WithMinimums.D, WithMinimums.DMIN, WithMinimums.SCALES, HIGH, LOW
    lowest, highest = 0, 31

    def codes(self, block: Block, quad: Value) -> Value:
        return long_nibbles(block, self.LOW, quad) | bit_planes(block, self.HIGH, quad) << 4

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.HIGH, codes, 1, apart=32, shift=4)
        pack(block, self.LOW, codes, 4, apart=32)


class Q6_K(BlockFormat):
    """Each half of the block has 64 bytes of low nibbles and 32 bytes of high bit pairs, for four runs of 32."""

    fields = LOW, HIGH, SUBSCALES, D = Field(0, 128), Field(128, 64), Field(192, 16), Field(208, 2)
    lowest, highest, zero, group = 0, 63, 32, 16

    def codes(self, block: Block, quad: Value) -> Value:
        part, run, at = quad // 32, quad // 8 % 4, quad % 8 * 4
        low = block.read(self.LOW, part * 64 + run % 2 * 32 + at, 4) >> run // 2 * 4 & 0x0F0F0F0F
        high = block.read(self.HIGH, part * 32 + at, 4)
        return low | (high >> run * 2 & 0x03030303) << 4

    def subscale(self, block: Block, group: Value) -> Value:
        return lang.byte(block.read(self.SUBSCALES, group // 4 * 4, 4), group % 4, signed=True)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        weighted = weigh(x, importance, 0 if importance else 1)  # as llama.cpp does, for this format alone
        scale, subscales, codes = fit_subscales(weighted, self.group, Levels(-32, 31), 128)
        self.store_codes(block, codes)
        pack(block, self.SUBSCALES, subscales, 8, apart=16)
        write_half(block, self.D, scale)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.LOW, codes, 4, apart=64)
        pack(block, self.HIGH, codes, 2, apart=32, shift=4)


class Q8_K(BlockFormat):
    """Its scale is an f32. Only ggml's own matmuls use the sums."""

    fields = D, QS, SUMS = Field(0, 4), Field(4, 256), Field(260, 32)
    lowest, highest = -128, 127

    def codes(self, block: Block, quad: Value) -> Value:
        return block.read(self.QS, quad * 4, 4)

    def scale(self, block: Block) -> Value:
        return block.read(self.D, 0, 4).bitcast(F32)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        extreme = x.extreme()
        inverse = lang.select(abs(extreme) > 1e-34, -127.0 / extreme, 0.0)
        codes = x.codes(lambda each: lang.rint(each * inverse))
        block.write(self.D, 0, reciprocal(inverse).bitcast(U32), 4)
        pack(block, self.QS, codes, 8, apart=32)
        with lang.rolled(16) as part:
            block.write(self.SUMS, part * 2, codes.part(part, 16).sum(), 2)


K_QUANTS = (Q2_K(256), Q3_K(256), Q4_K(256), Q5_K(256), Q6_K(256), Q8_K(256))
