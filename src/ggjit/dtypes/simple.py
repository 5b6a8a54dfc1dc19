"""Formats of 32 elements under one f16 scale."""

from collections.abc import Mapping

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Elements, Field, bits, extreme, flags, half, nibbles, reciprocal
from ggjit.lang import F32, I32, Value


def pack_nibbles(rounded_up: Value) -> Value:
    codes = lang.clamp(rounded_up, 0.0, 15.0).cast(I32)
    return lang.shuffle(codes, range(16)) | lang.shuffle(codes, range(16, 32)) << 4


class Q4_0(BlockFormat):
    fields = D, QS = Field(0, 2), Field(2, 16)
    lowest, highest, zero = 0, 15, 8

    def codes(self, block: Block, quad: Value) -> Value:
        return nibbles(block, self.QS, quad)

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def encode(self, elements: Elements) -> Mapping[Field, Value]:
        x = elements(lang.ramp(0, 32))
        scale = extreme(x) / -8.0  # the codes reach -8 but only +7, so the extreme goes to the negative end
        return {self.D: lang.to_half(scale), self.QS: pack_nibbles(x * reciprocal(scale) + 8.5)}


class Q4_1(BlockFormat):
    fields = D, M, QS = Field(0, 2), Field(2, 2), Field(4, 16)
    lowest, highest = 0, 15

    def codes(self, block: Block, quad: Value) -> Value:
        return nibbles(block, self.QS, quad)

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def offset(self, block: Block, group: Value) -> Value:
        return half(block, self.M)

    def encode(self, elements: Elements) -> Mapping[Field, Value]:
        x = elements(lang.ramp(0, 32))
        least = lang.across_lanes(x, lang.minimum)
        scale = (lang.across_lanes(x, lang.maximum) - least) / 15.0
        codes = pack_nibbles((x - least) * reciprocal(scale) + 0.5)
        return {self.D: lang.to_half(scale), self.M: lang.to_half(least), self.QS: codes}


class Q5_0(BlockFormat):
    fields = D, HIGH, QS = Field(0, 2), Field(2, 4), Field(6, 16)
    lowest, highest, zero = 0, 31, 16

    def codes(self, block: Block, quad: Value) -> Value:
        return nibbles(block, self.QS, quad) | flags(bits(block, self.HIGH, quad, 4)) << 4

    def scale(self, block: Block) -> Value:
        return half(block, self.D)


class Q5_1(BlockFormat):
    fields = D, M, HIGH, QS = Field(0, 2), Field(2, 2), Field(4, 4), Field(8, 16)
    lowest, highest = 0, 31

    def codes(self, block: Block, quad: Value) -> Value:
        return nibbles(block, self.QS, quad) | flags(bits(block, self.HIGH, quad, 4)) << 4

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def offset(self, block: Block, group: Value) -> Value:
        return half(block, self.M)


class Q8_0(BlockFormat):
    fields = D, QS = Field(0, 2), Field(2, 32)
    lowest, highest = -128, 127

    def codes(self, block: Block, quad: Value) -> Value:
        return block.read(self.QS, quad * 4, 4)

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def encode(self, elements: Elements) -> Mapping[Field, Value]:
        x = elements(lang.ramp(0, 32))
        scale = lang.across_lanes(abs(x), lang.maximum) / 127.0
        scaled = x * reciprocal(scale)
        whole = scaled.cast(I32)
        codes = whole + ((scaled - whole.cast(F32)) * 2.0).cast(I32)  # ggml rounds ties away from zero
        return {self.D: lang.to_half(scale), self.QS: codes}


class Q8_1(BlockFormat):
    fields = D, SUM, QS = Field(0, 2), Field(2, 2), Field(4, 32)  # only ggml's own products use the sum
    lowest, highest = -128, 127

    def codes(self, block: Block, quad: Value) -> Value:
        return block.read(self.QS, quad * 4, 4)

    def scale(self, block: Block) -> Value:
        return half(block, self.D)


SIMPLE = (
    Q4_0("q4_0", 32, 18),
    Q4_1("q4_1", 32, 20),
    Q5_0("q5_0", 32, 22),
    Q5_1("q5_1", 32, 24),
    Q8_0("q8_0", 32, 34),
    Q8_1("q8_1", 32, 36),
)
