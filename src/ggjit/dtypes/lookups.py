"""Formats whose nibbles pick one of 16 unevenly spaced levels."""

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Field, bits, half, nibbles
from ggjit.lang import F32, I32, U32, Value

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of a 4-bit float (E2M1), raised by 12: unsigned codes are the faster to multiply on x86.
E2M1 = tuple(12 + sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12))


class IQ4_NL(BlockFormat):
    fields = D, QS = Field(0, 2), Field(2, 16)
    lowest, highest = min(NONLINEAR), max(NONLINEAR)

    def codes(self, block: Block, quad: Value) -> Value:
        return lang.lookup(NONLINEAR, nibbles(block, self.QS, quad))

    def scale(self, block: Block) -> Value:
        return half(block, self.D)


class IQ4_XS(BlockFormat):
    """Eight runs of IQ4_NL's codes, with 6-bit subscales."""

    fields = D, HIGH, LOW, QS = Field(0, 2), Field(2, 2), Field(4, 4), Field(8, 128)
    lowest, highest = min(NONLINEAR), max(NONLINEAR)

    def codes(self, block: Block, quad: Value) -> Value:
        return lang.lookup(NONLINEAR, nibbles(block, self.QS, quad % 8, quad // 8 * 16))

    def scale(self, block: Block) -> Value:
        return half(block, self.D)

    def subscale(self, block: Block, group: Value) -> Value:
        return (bits(block, self.LOW, group, 4) | bits(block, self.HIGH, group, 2) << 4).bitcast(I32) - 32


class MXFP4(BlockFormat):
    """4-bit floats under a power of two."""

    fields = EXPONENT, QS = Field(0, 1), Field(1, 16)
    lowest, highest, zero = 0, 24, 12

    def codes(self, block: Block, quad: Value) -> Value:
        return lang.lookup(E2M1, nibbles(block, self.QS, quad))

    def scale(self, block: Block) -> Value:
        """2^(exponent - 128), of which the two smallest are subnormal."""
        exponent = block.read(self.EXPONENT, 0, 1)
        return lang.select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23).bitcast(F32)


class NVFP4(BlockFormat):
    """4-bit floats, each 16 under an unsigned 8-bit float (E4M3), which is a whole multiple of 2^-9."""

    fields = SUBSCALES, QS = Field(0, 4), Field(4, 32)
    lowest, highest, zero, group = 0, 24, 12, 16

    def codes(self, block: Block, quad: Value) -> Value:
        word = block.read(self.QS, quad // 4 * 8 + quad % 2 * 4, 4)
        return lang.lookup(E2M1, word >> quad // 2 % 2 * 4 & 0x0F0F0F0F)

    def scale(self, block: Block) -> Value:
        return lang.const(2.0**-10, F32)

    def subscale(self, block: Block, group: Value) -> Value:
        stored = bits(block, self.SUBSCALES, group, 8)
        exponent, mantissa = stored >> 3 & 15, stored & 7
        units = lang.select(exponent.eq(0), mantissa, (mantissa | 8) << exponent >> 1)
        return lang.select(stored.eq(0x7F), lang.const(0, U32), units).bitcast(I32)  # ggml reads the NaN as zero


LOOKUPS = (IQ4_NL("iq4_nl", 32, 18), IQ4_XS("iq4_xs", 256, 136), MXFP4("mxfp4", 32, 17), NVFP4("nvfp4", 64, 36))
