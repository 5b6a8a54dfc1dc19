"""K-quants: 256 elements, in groups with integer subscales under one f16 scale."""

from collections.abc import Mapping

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Elements, Field, extreme, half, larger_magnitude, reciprocal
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


K_QUANTS = (Q6_K("q6_k", 256, 210),)
