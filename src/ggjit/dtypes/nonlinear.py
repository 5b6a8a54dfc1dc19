"""IQ4_NL, IQ4_XS, MXFP4 and NVFP4: formats whose 4-bit codes index a table of 16 unevenly spaced levels."""

import itertools
import math
from typing import Literal

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Field, bits, nibbles, pack, write_half
from ggjit.dtypes.encoding import LARGEST_HALF, Run, require
from ggjit.dtypes.scale_search import (
    NonlinearLevels,
    as_half,
    count_above,
    fit_step,
    fit_subscales,
    nearest_codes,
    weigh,
)
from ggjit.lang import F32, I32, U32, Value

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of a 4-bit float (E2M1), raised by 12: unsigned codes are the faster to multiply on x86.
E2M1 = tuple(12 + sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12))
LEVELS = NonlinearLevels(min(NONLINEAR), max(NONLINEAR), NONLINEAR)
# Large elements must count for much here: with milder weights the squared error falls, but a model predicts worse.
POWER: Literal[2] = 2


def float_codes(x: Run, step: Value, into: Run | None = None) -> Run:
    """The nearest 4-bit floats, where `step` is the smallest above zero. A tie goes towards zero."""
    borders = [step * ((a + b) / 2 - 12) for a, b in itertools.pairwise(E2M1[:8])]

    def code(value: Value) -> Value:
        size = lang.select(step > 0.0, count_above(abs(value), borders), 0)
        return lang.select((value < 0.0) & (size > 0), size + 8, size)

    return x.codes(code, into)


def half_power(exponent: Value) -> Value:
    """2^(exponent - 128), of which the two smallest are subnormal."""
    return lang.select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23).bitcast(F32)


class IQ4_NL(BlockFormat):
    fields = D, QS = Field(0, 2), Field(2, 16)
    lowest, highest, levels = min(NONLINEAR), max(NONLINEAR), NONLINEAR

    def codes(self, block: Block, quad: Value) -> Value:
        return lang.lookup(NONLINEAR, nibbles(block, self.QS, quad))

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale = as_half(fit_step(weigh(x, importance, 1 if importance else POWER), LEVELS))
        write_half(block, self.D, scale)
        self.store_codes(block, nearest_codes(x, LEVELS, scale))

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 4, apart=16)


class IQ4_XS(BlockFormat):
    """Eight runs of IQ4_NL's codes, with 6-bit subscales."""

    fields = D, HIGH, LOW, QS = Field(0, 2), Field(2, 2), Field(4, 4), Field(8, 128)
    lowest, highest, levels = min(NONLINEAR), max(NONLINEAR), NONLINEAR

    def codes(self, block: Block, quad: Value) -> Value:
        return lang.lookup(NONLINEAR, nibbles(block, self.QS, quad % 8, quad // 8 * 16))

    def subscale(self, block: Block, group: Value) -> Value:
        return (bits(block, self.LOW, group, 4) | bits(block, self.HIGH, group, 2) << 4).bitcast(I32) - 32

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        weighted = weigh(x, importance, 1 if importance else POWER)
        scale, subscales, codes = fit_subscales(weighted, self.group, LEVELS, 32)
        raised = subscales.codes(lambda each: each + 32)
        write_half(block, self.D, scale)
        pack(block, self.HIGH, raised, 2, shift=4)
        pack(block, self.LOW, raised, 4)
        self.store_codes(block, codes)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 4, apart=16)


class MXFP4(BlockFormat):
    """4-bit floats (E2M1) with a scale that is a power of two."""

    fields = EXPONENT, QS = Field(0, 1), Field(1, 16)
    lowest, highest, zero = 0, 24, 12
    levels = tuple(each - 12 for each in E2M1)

    def codes(self, block: Block, quad: Value) -> Value:
        return lang.lookup(E2M1, nibbles(block, self.QS, quad))

    def scale(self, block: Block) -> Value:
        return half_power(block.read(self.EXPONENT, 0, 1))

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        largest = x.magnitude().bitcast(I32)
        # ggml floors an f32 logarithm, which just below a power of two has been rounded up to a whole number.
        above, gap = (largest >> 23) - 126, (1 << 23) - (largest & 0x7FFFFF)
        logarithm = above.cast(F32) - gap.cast(F32) * (2.0**-24 / math.log(2))
        exponent = lang.maximum(lang.select(logarithm < above.cast(F32), above + 124, above + 125), 0)
        block.write(self.EXPONENT, 0, exponent, 1)
        self.store_codes(block, float_codes(x, half_power(exponent)))

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 4, apart=16)


class NVFP4(BlockFormat):
    """4-bit floats. Each 16 have an unsigned 8-bit float (E4M3) as scale, which is a whole multiple of 2^-9."""

    fields = SUBSCALES, QS = Field(0, 4), Field(4, 32)
    lowest, highest, zero, group = 0, 24, 12, 16
    subscale_bits, levels = 19, MXFP4.levels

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

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        codes = Run.empty(x.size, I32)
        with lang.rolled(x.size // self.group) as number:
            group = x.part(number, self.group)
            require((largest := group.magnitude()) <= LARGEST_HALF)
            wanted = lang.minimum(largest / 6.0, 448.0)  # E4M3 saturates, so ggml's bytes clip an outlier to 2,688
            # As ggml rounds it: ties go up, a subnormal never carries, and from 256 on all become 448.
            subnormal = lang.minimum((wanted * 512.0 + 0.5).cast(I32), 7)
            normal = (wanted.bitcast(I32) + (1 << 19) >> 20) - (120 << 3)
            stored = lang.select(wanted < 2.0**-6, subnormal, lang.select(normal < 15 << 3, normal, 0x7E))
            step = lang.select(stored < 8, stored.cast(F32) * 2.0**-10, (stored + (119 << 3) << 20).bitcast(F32))
            block.write(self.SUBSCALES, number, stored, 1)
            float_codes(group, step, codes.part(number, self.group))
        self.store_codes(block, codes)

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 4, apart=8)


LOOKUPS = (IQ4_NL(32), IQ4_XS(256), MXFP4(32), NVFP4(64))
