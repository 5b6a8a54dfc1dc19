"""Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and Q8_1: blocks of 32 elements with one f16 scale."""

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Field, bits, flags, half, nibbles, pack, write_half
from ggjit.dtypes.encoding import Run, reciprocal, rounded_codes
from ggjit.dtypes.scale_search import Levels, as_half, fit_line, fit_step, nearest_codes, weigh
from ggjit.lang import F32, Value


def quantize_symmetric(x: Run, importance: Run | None, zero: int) -> tuple[Value, Run]:
    """The scale, and codes below 2 * zero. With no importance it is ggml's plain rounding."""
    if importance:
        levels = Levels(-zero, zero - 1)
        scale = as_half(fit_step(weigh(x, importance), levels))
        return scale, nearest_codes(x, levels, scale)
    scale = x.extreme() / float(-zero)  # there is one more code below zero than above, so the extreme goes there
    inverse = reciprocal(scale)
    return scale, x.codes(lambda each: lang.clamp(each * inverse + (zero + 0.5), 0.0, 2 * zero - 1.0))


def quantize_with_min(x: Run, importance: Run | None, highest: int) -> tuple[Value, Value, Run]:
    """The scale, the offset, and codes up to `highest`. With no importance it is ggml's plain rounding."""
    if importance:
        levels = Levels(0, highest)
        scale, least = map(as_half, fit_line(weigh(x, importance), levels, any_offset=True))
        return scale, least, nearest_codes(x, levels, scale, least)
    least = x.fold(lang.minimum)
    scale = (x.fold(lang.maximum) - least) / float(highest)
    inverse = reciprocal(scale)
    return scale, least, x.codes(lambda each: lang.clamp((each - least) * inverse + 0.5, 0.0, float(highest)))


class Q4_0(BlockFormat):
    fields = D, QS = Field(0, 2), Field(2, 16)
    lowest, highest, zero = 0, 15, 8

    def codes(self, block: Block, quad: Value) -> Value:
        return nibbles(block, self.QS, quad)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale, codes = quantize_symmetric(x, importance, self.zero)
        write_half(block, self.D, scale)
        self.store_codes(block, codes)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 4, apart=16)


class Q4_1(BlockFormat):
    fields = D, M, QS = Field(0, 2), Field(2, 2), Field(4, 16)
    lowest, highest = 0, 15

    def codes(self, block: Block, quad: Value) -> Value:
        return nibbles(block, self.QS, quad)

    def offset(self, block: Block, group: Value) -> Value:
        return half(block, self.M)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale, least, codes = quantize_with_min(x, importance, self.highest)
        write_half(block, self.D, scale)
        write_half(block, self.M, least)
        self.store_codes(block, codes)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 4, apart=16)


class Q5_0(BlockFormat):
    fields = D, HIGH, QS = Field(0, 2), Field(2, 4), Field(6, 16)
    lowest, highest, zero = 0, 31, 16

    def codes(self, block: Block, quad: Value) -> Value:
        return nibbles(block, self.QS, quad) | flags(bits(block, self.HIGH, quad, 4)) << 4

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale, codes = quantize_symmetric(x, importance, self.zero)
        write_half(block, self.D, scale)
        self.store_codes(block, codes)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.HIGH, codes, 1, shift=4)
        pack(block, self.QS, codes, 4, apart=16)


class Q5_1(BlockFormat):
    fields = D, M, HIGH, QS = Field(0, 2), Field(2, 2), Field(4, 4), Field(8, 16)
    lowest, highest = 0, 31

    def codes(self, block: Block, quad: Value) -> Value:
        return nibbles(block, self.QS, quad) | flags(bits(block, self.HIGH, quad, 4)) << 4

    def offset(self, block: Block, group: Value) -> Value:
        return half(block, self.M)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale, least, codes = quantize_with_min(x, importance, self.highest)
        write_half(block, self.D, scale)
        write_half(block, self.M, least)
        self.store_codes(block, codes)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.HIGH, codes, 1, shift=4)
        pack(block, self.QS, codes, 4, apart=16)


class Q8_0(BlockFormat):
    fields = D, QS = Field(0, 2), Field(2, 32)
    lowest, highest = -128, 127
    levels = range(-127, 128)  # ggml's kernels may negate a code

    def codes(self, block: Block, quad: Value) -> Value:
        return block.read(self.QS, quad * 4, 4)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale = x.magnitude() / 127.0
        write_half(block, self.D, scale)
        self.store_codes(block, rounded_codes(x, scale))

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 8, apart=32)


class Q8_1(BlockFormat):
    fields = D, SUM, QS = Field(0, 2), Field(2, 2), Field(4, 32)  # only ggml's own matmuls use the sum
    lowest, highest = -128, 127

    def codes(self, block: Block, quad: Value) -> Value:
        return block.read(self.QS, quad * 4, 4)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale = x.magnitude() / 127.0
        codes = rounded_codes(x, scale)
        write_half(block, self.D, scale)
        block.write(self.SUM, 0, lang.to_half(codes.sum().cast(F32) * scale), 2)  # which decoding does not read
        pack(block, self.QS, codes, 8, apart=32)


SIMPLE = (Q4_0(32), Q4_1(32), Q5_0(32), Q5_1(32), Q8_0(32), Q8_1(32))
