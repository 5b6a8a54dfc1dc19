"""K-quants: 256 elements, in groups with integer subscales under one f16 scale."""

from collections.abc import Mapping

from ggjit import lang
from ggjit.dtypes.blocks import (
    Block,
    BlockFormat,
    Elements,
    Field,
    bit_pairs,
    bits,
    extreme,
    half,
    larger_magnitude,
    reciprocal,
)
from ggjit.lang import F32, I32, Value, Var


def best_steps(elements: Elements, groups: int, size: int, reach: int) -> Value:
    """For each group, a lane: the step that codes in -reach..reach-1 fit it best with, large elements counting most.

    Each candidate rounds the group so that its extreme lands near -reach, and takes the least-squares step for those
    codes under the weights x².
    """

    def column(at: Value) -> Value:
        return elements(lang.ramp(0, groups) * size + at)

    zeros = lang.const(0.0, F32.vector(groups))
    largest, best, best_gain = Var(zeros), Var(zeros), Var(zeros)
    with lang.loop(size) as at:
        largest.value = larger_magnitude(largest.value, column(at))
    unit = reciprocal(largest.value)  # the fit works on x / largest, whose fourth power cannot overflow or vanish
    with lang.loop(-9, 10) as nudge:
        stretch = nudge.cast(F32) * -0.1 - float(reach)
        cross, square = Var(zeros), Var(zeros)
        with lang.loop(size) as at:
            x = column(at) * unit
            code = lang.clamp(lang.rint(x * stretch), float(-reach), reach - 1.0)
            cross.value += x * x * code * x
            square.value += x * x * code * code
        step = cross.value * reciprocal(square.value)
        gain = step * cross.value  # how much of the weighted energy the fit explains
        best.value = lang.select(gain > best_gain.value, step, best.value)
        best_gain.value = lang.maximum(gain, best_gain.value)
    return best.value * largest.value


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

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def subscale(self, block: Block, group: Value) -> Value:
        return (bits(block, self.SCALES, group, 8) & 15).bitcast(I32)

    def offset(self, block: Block, group: Value) -> Value:
        return -half(block, self.DMIN) * (bits(block, self.SCALES, group, 8) >> 4).bitcast(I32).cast(F32)


class Q3_K(BlockFormat):
    """SUBSCALES has two words of low nibbles and a word of high bit pairs; byte i of each serves every fourth group."""

    fields = HIGH, LOW, SUBSCALES, D = Field(0, 32), Field(32, 64), Field(96, 12), Field(108, 2)
    lowest, highest, zero, group = 0, 7, 4, 16

    def codes(self, block: Block, quad: Value) -> Value:
        return bit_pairs(block, self.LOW, quad) | bit_planes(block, self.HIGH, quad) << 2

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def subscale(self, block: Block, group: Value) -> Value:
        low = block.read(self.SUBSCALES, group // 4 % 2 * 4, 4) >> group // 8 * 4 & 0x0F0F0F0F
        high = block.read(self.SUBSCALES, 8, 4) >> group // 4 * 2 & 0x03030303
        return lang.byte(low | high << 4, group % 4) - 32


class WithMinimums(BlockFormat):
    """Eight groups, each with a 6-bit subscale and a 6-bit minimum."""

    D, DMIN, SCALES = Field(0, 2), Field(2, 2), Field(4, 12)

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def subscale(self, block: Block, group: Value) -> Value:
        return six_bits(block, self.SCALES, group, 0)

    def offset(self, block: Block, group: Value) -> Value:
        return -half(block, self.DMIN) * six_bits(block, self.SCALES, group, 1).cast(F32)


class Q4_K(WithMinimums):
    QS = Field(16, 128)
    fields = WithMinimums.D, WithMinimums.DMIN, WithMinimums.SCALES, QS
    lowest, highest = 0, 15

    def codes(self, block: Block, quad: Value) -> Value:
        return long_nibbles(block, self.QS, quad)


class Q5_K(WithMinimums):
    HIGH, LOW = Field(16, 32), Field(48, 128)
    fields = WithMinimums.D, WithMinimums.DMIN, WithMinimums.SCALES, HIGH, LOW
    lowest, highest = 0, 31

    def codes(self, block: Block, quad: Value) -> Value:
        return long_nibbles(block, self.LOW, quad) | bit_planes(block, self.HIGH, quad) << 4


class Q6_K(BlockFormat):
    """Each half of the block has 64 bytes of low nibbles and 32 bytes of high bit pairs, for four runs of 32."""

    fields = LOW, HIGH, SUBSCALES, D = Field(0, 128), Field(128, 64), Field(192, 16), Field(208, 2)
    lowest, highest, zero, group = 0, 63, 32, 16

    def codes(self, block: Block, quad: Value) -> Value:
        part, run, at = quad // 32, quad // 8 % 4, quad % 8 * 4
        low = block.read(self.LOW, part * 64 + run % 2 * 32 + at, 4) >> run // 2 * 4 & 0x0F0F0F0F
        high = block.read(self.HIGH, part * 32 + at, 4)
        return low | (high >> run * 2 & 0x03030303) << 4

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def subscale(self, block: Block, group: Value) -> Value:
        return lang.byte(block.read(self.SUBSCALES, group // 4 * 4, 4), group % 4, signed=True)

    def encode(self, elements: Elements) -> Mapping[Field, Value]:
        steps = best_steps(elements, 16, 16, 32)
        scale = extreme(steps) / -128.0
        subscales = lang.minimum(lang.rint(steps * reciprocal(scale)), 127.0)
        inverse = reciprocal(lang.from_half(lang.to_half(scale)) * subscales)

        def codes(positions: list[int]) -> Value:
            scaled = elements(lang.spread(lang.index(0), positions)) * lang.shuffle(
                inverse, [p // 16 for p in positions]
            )
            return lang.clamp(lang.rint(scaled), -32.0, 31.0).cast(I32) + 32

        low = [codes([i // 64 * 128 + i % 64 + 64 * upper for i in range(128)]) & 15 for upper in range(2)]
        high = [codes([i // 32 * 128 + i % 32 + 32 * run for i in range(64)]) >> 4 << 2 * run for run in range(4)]
        return {
            self.LOW: low[0] | low[1] << 4,
            self.HIGH: high[0] | high[1] | high[2] | high[3],
            self.SUBSCALES: subscales.cast(I32),
            self.D: lang.to_half(scale),
        }


class Q8_K(BlockFormat):
    """Its scale is an f32. Only ggml's own products use the sums."""

    fields = D, QS, SUMS = Field(0, 4), Field(4, 256), Field(260, 32)
    lowest, highest = -128, 127

    def codes(self, block: Block, quad: Value) -> Value:
        return block.read(self.QS, quad * 4, 4)

    def scale(self, block: Block) -> Value:
        return block.read(self.D, 0, 4).bitcast(F32)


K_QUANTS = (
    Q2_K("q2_k", 256, 84),
    Q3_K("q3_k", 256, 110),
    Q4_K("q4_k", 256, 144),
    Q5_K("q5_k", 256, 176),
    Q6_K("q6_k", 256, 210),
    Q8_K("q8_k", 256, 292),
)
