"""Quantizes activations to int8, and locates both operands of a matmul with repacked weights.

Each 32 elements of a token become a *Q8 block*, much like ggml's block_q8_1: 32 int8 codes, an f32 scale, and an f32
sum of the rounded elements for each of the weight format's groups. The matmul multiplies that sum by the group's
offset. Within a panel of tokens (see panels.py), the Q8 blocks of the same 32 columns lie side by side, in the order in
which the matmul reads them. Experts read tokens in any order, so for them each token's blocks are contiguous.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat, Interleaved, StoredBlock
from ggjit.dtypes.encoding import reciprocal
from ggjit.kernels.core.grid import count, gather, row_slices
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.panels import PANEL, Panel, panels_of
from ggjit.lang import F32, I32, Capabilities, Index, Value
from ggjit.lang.ir import Op

CHUNK = 32  # columns that share an activation scale, as in ggml's Q8_0. It divides every format's block.


@dataclass(frozen=True)
class Q8Layout:
    """The layout of the Q8 blocks in a buffer."""

    columns: int
    group: int  # columns that share a sum
    align: int  # bytes
    panel: int  # tokens whose blocks are interleaved
    zero: int = 0  # if not 0, each sum is stored as the integer -zero * sum, from which the dot product starts

    @property
    def size(self) -> int:
        """Bytes in a Q8 block."""
        return -(-(CHUNK + 4 + 4 * (CHUNK // self.group)) // self.align) * self.align

    @property
    def words(self) -> int:
        """The 32-bit words that one token takes."""
        return self.columns // CHUNK * self.size // 4

    def locate(self, shape: Sequence[Value], at: Sequence[Value]) -> tuple[Value, Value]:
        """The byte offset of a token's first Q8 block, and the stride in bytes to its next."""
        tokens, token = count(shape), at[0] if len(at) == 1 else at[0] * shape[1] + at[1]
        start = token // self.panel * self.panel
        width = lang.minimum(tokens - start, self.panel) if self.panel > 1 else lang.index(1)
        return (start * (self.columns // CHUNK) + token % self.panel) * self.size, width * self.size


def code_bias(format: BlockFormat, caps: Capabilities) -> int:
    """What is added to each code: vpdpbusd takes only unsigned weights."""
    return 128 if format.lowest < 0 and "dot_u8" in caps.features else 0


def group_and_zero(format: BlockFormat, caps: Capabilities) -> tuple[int, int]:
    """As in `Q8Layout`. A CPU takes the zero off in integers, so 16-bit sums hold more and no offset is added."""
    group, zero = format.group, format.zero + code_bias(format, caps) if caps.lanes > 1 else 0
    if zero and Op.DOT_SHORT in caps.features:  # half of a dot product's terms must fit in 16 bits
        while group // 2 * max(zero - format.lowest, format.highest - zero) * 127 > 32767:
            group //= 2
    return group, zero


def q8_layout_for(format: BlockFormat, layout: Interleaved, routed: bool, caps: Capabilities) -> Q8Layout:
    group, zero = group_and_zero(format, caps)
    return Q8Layout(layout.columns, group, layout.unit, 1 if routed else PANEL, zero)


def quantize(output: Source, source: Source, *, q8: Q8Layout) -> None:
    """(..., K) of any type to (..., q8.words) of i32."""
    buffer, x = View(output, writable=True).buffer, Operand(source)
    with row_slices((*x.shape[:-1], q8.columns // CHUNK), x.reduces, run=32) as mine:
        row, (first, pitch) = x.row(mine.outer), q8.locate(x.shape[:-1], mine.outer)
        with mine.loop() as chunk:
            values = gather(row.f32, chunk * CHUNK, CHUNK)[lang.ramp(0, CHUNK)]
            # The maximum is taken of the bits as integers, so that a NaN wins and reaches the result.
            scale = lang.across_lanes(abs(values).bitcast(I32), lang.maximum).bitcast(F32) * (1 / 127)
            codes = lang.rint(values * reciprocal(scale))
            at = first + chunk * pitch
            buffer.store(at, codes.cast(I32), 1)
            buffer.store(at + CHUNK, scale)
            for part, lane in enumerate(range(0, CHUNK, q8.group)):
                halves = [[lane + i for i in range(q8.group) if i // 2 % 2 == high] for high in (0, 1)]
                low, high = (lang.across_lanes(lang.shuffle(codes, each), operator.add) for each in halves)
                word = (low + high) * scale
                if q8.zero:
                    low, high = ((each * float(-q8.zero)).cast(I32) for each in (low, high))
                    word = low & 0xFFFF | high << 16 if lang.has(Op.DOT_SHORT) else low + high
                buffer.store(at + CHUNK + 4 + 4 * part, word)


class PackedMatmul:
    """The operands of a matmul with repacked weights, for any device. All experts are repacked as one matrix."""

    def __init__(
        self, output: Source, epilogue: Source, weights: Source, activations: Source, plan: Source | None = None
    ) -> None:
        self.out, self.epilogue, self.w = View(output, writable=True), Operand(epilogue), View(weights)
        format, layout = self.w.dtype, self.w.source.layout
        assert isinstance(format, BlockFormat)
        assert layout is not None
        self.format, self.layout, self.routed = format, layout, plan is not None
        self.x, self._inputs = View(activations).buffer, Operand(activations)
        self.q8, self.chunks = q8_layout_for(format, layout, self.routed, lang.capabilities()), layout.columns // CHUNK
        self.panels, self.rows = panels_of(self.out, Operand(weights), self._inputs, plan), self.out.shape[-1]
        self.groups = lang.ceil_div(self.rows, layout.rows)  # row groups in one matrix
        if self.routed:  # an expert may start partway through a group
            self.groups += lang.select((self.rows % layout.rows).eq(0), 0, 1)

    def first_row(self, panel: Panel, number: Index) -> Value:
        """The first row of row group `number` in the panel's matrix. Negative if it starts in the expert before."""
        return lang.index(number) * self.layout.rows - self._rows_before(panel) % self.layout.rows

    def block(self, panel: Panel, number: Index, row: Value, chunk: Value) -> StoredBlock:
        """The weight block that holds `chunk` of `row` in row group `number`, which is clamped to the last group."""
        before, size = self._rows_before(panel), self.layout.rows
        group = lang.minimum(before // size + number, (before + self.rows - 1) // size)
        block = chunk // (self.format.block // CHUNK)
        return dtypes.interleaved_block(self.w.buffer, self.format, self.layout, group, row, block)

    def locate(self, panel: Panel, token: Index) -> tuple[Value, Value]:
        """`Q8Layout.locate`, for a token of a panel."""
        if self.routed:
            return self.q8.locate(self._inputs.shape[:-1], panel.source(token))
        first, pitch = self.q8.locate(self._inputs.shape[:-1], panel.source(0))
        return first + lang.index(token) * self.q8.size, pitch

    def _rows_before(self, panel: Panel) -> Value:
        return panel.matrix[0] * self.rows if self.routed else lang.index(0)
