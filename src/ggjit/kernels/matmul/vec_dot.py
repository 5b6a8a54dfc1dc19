"""The innermost step of a quantized matmul, like ggml's vec_dot: 32 columns of weights times one Q8 block.

It is the same for every format and device. Each value is a vector with a lane for each row on a CPU, and a scalar of
one row on a GPU. The integer work is `lang.dot`, which a backend renders as its int8 instruction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ggjit import lang
from ggjit.dtypes import BlockFormat
from ggjit.dtypes.blocks import Block
from ggjit.kernels.matmul.activations import CHUNK, code_bias, group_and_zero
from ggjit.lang import F32, I32, U32, Buffer, Index, Value
from ggjit.lang.ir import Op

QUADS = CHUNK // 4  # words of codes in a chunk. In a Q8 block the scale follows them, and then the sums.


@dataclass(frozen=True)
class WeightChunk:
    """32 columns of a weight block: in each group, `element = step * factor * (code - the Q8 layout's zero) + offset`.

    Where pmaddwd multiplies for free, subscales are integer `factors` under one step.
    """

    format: BlockFormat
    codes: Callable[[int], Value]  # by quad
    steps: Sequence[Value]
    offsets: Sequence[Value]
    factors: Sequence[Value]

    def accumulate(self, total: Value, x: Buffer, at: Value) -> Value:
        """`total` plus the dot product with the Q8 block at byte `at` of `x`."""
        return self.add_scaled(total, int_dots([self], x, [at])[0][0], x, at)

    def add_scaled(self, total: Value, dots: Sequence[Value], x: Buffer, at: Value) -> Value:
        """The float half: `total + offset * x_sum + dot * step * x_scale` for each group."""
        for number, offset in enumerate(self.offsets):
            total = lang.fma(offset, q8_word(x, at, QUADS + 1 + number).bitcast(F32), total)
        for dot, step in zip(dots, self.steps, strict=True):
            total = lang.fma(dot.cast(F32), step * q8_word(x, at, QUADS).bitcast(F32), total)
        return total


def decode_chunk(
    format: BlockFormat, block: Block, chunk: Index, codes: Callable[[int], Value] | None = None
) -> WeightChunk:
    """`chunk` counts from the start of the row, and `block` is the one that holds it. `codes` may replace its own."""
    chunk, (size, zero) = lang.index(chunk) % (format.block // CHUNK), group_and_zero(format, lang.capabilities())
    codes = codes or [format.codes(block, chunk * QUADS + quad) for quad in range(QUADS)].__getitem__
    groups = [chunk * (CHUNK // format.group) + column // format.group for column in range(0, CHUNK, size)]
    steps, factors = [format.step(block, each) for each in groups], []
    offsets = [each for group in groups if (each := format.offset(block, group)) is not None]
    if format.zero and not zero:
        offsets = [step * -format.zero for step in steps]
    if format.subscale_bits <= 16 and format.lowest >= 0 and lang.has(Op.DOT_SHORT):
        steps, found = [format.scale(block)], [format.subscale(block, each) for each in groups]
        factors = [each for each in found if each is not None]
    return WeightChunk(format, codes, steps, offsets, factors)


def int_dots(chunks: Sequence[WeightChunk], x: Buffer, ats: Sequence[Value]) -> list[list[list[Value]]]:
    """The integer half, by token and chunk: an i32 dot product for each of the chunk's steps.

    A CPU goes through the whole tile a quad at a time, so that it needs few registers beyond the sums, and no sum has
    to wait for the one before.
    """
    format, caps = chunks[0].format, lang.capabilities()
    bias, (size, zero) = code_bias(format, caps), group_and_zero(format, caps)
    lowest, highest, group = format.lowest + bias, format.highest + bias, size // 4
    short = lang.has(Op.DOT_SHORT) and lowest >= 0
    span = min(group, 32767 // (2 * highest * 127)) if short and not zero else group  # quads in one sum
    paired = lang.has(Op.DOT_PAIR) and len(ats) % 2 == 0
    stride = span if caps.lanes == 1 or paired or (lowest < 0 and lang.has(Op.DOT_SHORT)) else 1
    tile = [(t, c) for c in range(len(chunks)) for t in range(len(ats))]
    results: list[list[list[Value]]] = [[[] for _ in chunks] for _ in ats]
    for first in range(0, QUADS, span):
        starts = [q8_word(x, at, QUADS + 1 + first // group).bitcast(I32) if zero else None for at in ats]
        sums = {(t, c): starts[t] for t, c in tile}
        for quads in (range(quad, quad + stride) for quad in range(first, first + span, stride)):
            for c, chunk in enumerate(chunks):
                codes = [chunk.codes(quad) ^ bias * 0x01010101 for quad in quads]
                for t, at in enumerate(ats):
                    words, start = [q8_word(x, at, quad) for quad in quads], sums[t, c]
                    if paired:
                        both = [[q8_word(x, each, quad) for quad in quads] for each in ats[t - t % 2 :][:2]]
                        pairs = [lang.pack([*both[0][i : i + 2], *both[1][i : i + 2]]) for i in range(0, span, 2)]
                        dot = lang.dot_pair(codes, pairs, lowest, highest)[t % 2]
                        sums[t, c] = dot if start is None else dot + start
                    elif short:
                        sums[t, c] = lang.in_order(lang.dot_short(codes, words, start))
                    else:
                        sums[t, c] = lang.in_order(lang.dot(codes, words, lowest, highest, start))
        for (t, c), total in sums.items():
            assert total is not None
            dot, factors, dots = total, chunks[c].factors, results[t][c]
            if short:
                dot = lang.widen(dot, factors[first // group] if factors else lang.const(1, I32))
            if first % (QUADS // len(chunks[c].steps)):
                dot += dots.pop()
            dots.append(dot)
    return results


def q8_word(x: Buffer, at: Value, number: int) -> Value:
    """A word of the Q8 block at byte `at`. Equal loads are merged."""
    lanes = lang.capabilities().lanes
    # A GPU thread reads 16 bytes at a time, and NEON multiplies by any word of a register. AVX broadcasts.
    if lanes == 1 or (lanes == 4 and number < QUADS):
        return x.load(U32.vector(4), at + number // 4 * 16)[number % 4]
    return x.load(U32, at + 4 * number)
