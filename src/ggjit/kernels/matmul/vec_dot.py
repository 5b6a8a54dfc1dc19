"""The innermost step of a quantized matmul, like ggml's vec_dot: 32 columns of weights times one Q8 block.

It is the same for every format and device. Each value is a vector with a lane for each row on a CPU, and a scalar of
one row on a GPU. The integer work is `lang.dot`, which a backend renders as its int8 instruction.
"""

from collections.abc import Callable, Sequence

from ggjit import lang
from ggjit.dtypes import BlockFormat
from ggjit.dtypes.blocks import Block
from ggjit.kernels.matmul.activations import CHUNK
from ggjit.lang import F32, U32, Buffer, Index, Value

QUADS = CHUNK // 4  # words of codes in a chunk. In a Q8 block the scale follows them, and then the sums.

Codes = Callable[[Block, Value], Value]  # replaces a format's own `codes`


class WeightChunk:
    """32 columns of a weight block, decoded once into registers and then multiplied by any number of tokens."""

    def __init__(self, format: BlockFormat, block: Block, chunk: Index, codes: Codes | None = None) -> None:
        self.lowest, self.highest, zero = format.lowest, format.highest, format.zero
        quads = [lang.index(chunk) * QUADS + quad for quad in range(QUADS)]
        self.codes = [(codes or format.codes)(block, quad) for quad in quads]
        if self.lowest < 0 and lang.has("dot_u8"):  # vpdpbusd takes unsigned weights, so 128 is added to each
            self.codes = [word ^ 0x80808080 for word in self.codes]
            self.lowest, self.highest, zero = self.lowest + 128, self.highest + 128, zero + 128
        self.groups: list[tuple[Value, Value | None]] = []  # element = step * code + offset
        for part in range(CHUNK // format.group):
            group = lang.index(chunk) * (CHUNK // format.group) + part
            step, offset = format.step(block, group), format.offset(block, group)
            if zero:
                offset = step * -zero if offset is None else lang.fma(step, -zero, offset)
            self.groups.append((step, offset))
        self._parts = [slice(first, first + format.group // 4) for first in range(0, QUADS, format.group // 4)]
        # Where it is free, groups are multiplied by their subscales as integers, and share one conversion to f32.
        self._scale, self._subscales = format.scale(block), list[Value]()
        if len(self.groups) > 1 and format.subscale_bits <= 16 and lang.has("dot_times"):
            found = [format.subscale(block, quads[part.start] // (format.group // 4)) for part in self._parts]
            self._subscales = [each for each in found if each is not None]

    def accumulate(self, total: Value, x: Buffer, at: Value) -> Value:
        """`total` plus the dot product with the Q8 block at byte `at` of `x`."""
        return self.add_scaled(total, self.int_dots(x, at), x, at)

    def accumulate_pair(self, totals: Sequence[Value], x: Buffer, ats: Sequence[Value]) -> list[Value]:
        """`accumulate` for two tokens at once (Arm's smmla), with bit-identical results."""
        a, b = (self._q8_words(x, at) for at in ats)
        dots = []
        for part in self._parts:
            pairs = [lang.pack([*a[i : i + 2], *b[i : i + 2]]) for i in range(part.start, part.stop, 2)]
            dots.append(lang.dot_pair(self.codes[part], pairs, self.lowest, self.highest))
        return [self.add_scaled(totals[t], [both[t] for both in dots], x, ats[t]) for t in range(2)]

    def int_dots(self, x: Buffer, at: Value) -> list[Value]:
        """The integer half of `accumulate`: an i32 dot product for each group, or one for all if it has subscales."""
        words = self._q8_words(x, at)
        if self._subscales:
            first, *rest = (
                lang.dot_times(factor, self.codes[part], words[part], self.lowest, self.highest)
                for factor, part in zip(self._subscales, self._parts, strict=True)
            )
            return [sum(rest, first)]
        return [lang.dot(self.codes[part], words[part], self.lowest, self.highest) for part in self._parts]

    def add_scaled(self, total: Value, dots: Sequence[Value], x: Buffer, at: Value) -> Value:
        """The float half: `total + offset * x_sum + dot * step * x_scale` for each group."""
        x_scale, *x_sums = self._q8_words(x, at)[QUADS:]
        steps = [self._scale] if self._subscales else [step for step, _ in self.groups]
        for (_, offset), x_sum in zip(self.groups, x_sums, strict=True):
            if offset is not None:
                total = lang.fma(offset, x_sum.bitcast(F32), total)
        for dot, step in zip(dots, steps, strict=True):
            total = lang.fma(dot.cast(F32), step * x_scale.bitcast(F32), total)
        return total

    def _q8_words(self, x: Buffer, at: Value) -> list[Value]:
        """The words of the Q8 block at byte `at`. Equal loads are merged, and unused ones dropped."""
        lanes = lang.capabilities().lanes

        def word(number: int) -> Value:
            # A GPU thread reads 16 bytes at a time, and NEON multiplies by any word of a register. AVX broadcasts.
            if lanes == 1 or (lanes == 4 and number < QUADS):
                return x.load(U32.vector(4), at + number // 4 * 16)[number % 4]
            return x.load(U32, at + 4 * number)

        return [word(number) for number in range(QUADS + 1 + len(self.groups))]


def decode_chunk(format: BlockFormat, block: Block, chunk: Value) -> WeightChunk:
    """`chunk` counts from the start of the row, and `block` is the one that holds it."""
    return WeightChunk(format, block, chunk % (format.block // CHUNK))
