"""Matmul of many tokens on a GPU without matrix tiles, like ggml's MMQ.

A workgroup takes a block of rows and tokens, and stages a few columns of both in shared memory, so each weight is
loaded and decoded once for the block. Each thread multiplies several rows by several tokens in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ggjit import lang
from ggjit.dtypes import BlockFormat
from ggjit.dtypes.blocks import Block
from ggjit.kernels.core.grid import finish
from ggjit.kernels.core.operands import Operand, Row, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK, PackedMatmul
from ggjit.kernels.matmul.matmul_gpu import ROWS
from ggjit.kernels.matmul.panels import PANEL, Panel, panels_of
from ggjit.kernels.matmul.vec_dot import QUADS
from ggjit.lang import F32, U32, Capabilities, Index, Value

SHARED_BYTES = 16 << 10  # WebGPU's least. A tiling stages no more than this if it can, so that workgroups share a core.
INT_VECTORS = 3  # of four words, in a staged chunk of int8: two of codes, and one of scales and sums or offsets


@dataclass(frozen=True)
class Tiling:
    """A workgroup's block of results, and a thread's. With `floats`, quantized operands are staged as f32."""

    rows: int
    tokens: int
    thread_rows: int
    thread_tokens: int
    floats: bool = False

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.tokens // self.thread_tokens

    def stage(self, vectors: int, most: int) -> int:
        """How many runs of columns are in shared memory at once, if a run of one row takes so many vectors."""
        return max(min(SHARED_BYTES // (16 * vectors * (self.rows + self.tokens)), most), 1)

    def fits(self, caps: Capabilities) -> bool:
        staged = 16 * (QUADS if self.floats else 4) * (self.rows + self.tokens)
        return self.threads <= caps.workgroup and max(staged, SHARED_BYTES) <= caps.shared_bytes

    def for_experts(self) -> Tiling:
        """A plan cuts experts' tokens into single panels."""
        return replace(self, tokens=PANEL, thread_tokens=self.thread_tokens * PANEL // self.tokens)

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens} register tiles" + " of f32" * self.floats


# TINY is for a device that allows few threads. The other blocks have sizes that llama.cpp uses on Metal and Vulkan.
TINY, SMALL, MEDIUM, LARGE = Tiling(32, 32, 4, 8), Tiling(64, 32, 4, 4), Tiling(64, 64, 4, 8), Tiling(128, 128, 8, 8)


class _Staged:
    """Vectors of four words in shared memory. Those of adjacent lines (rows or tokens) lie in different banks."""

    def __init__(self, lines: int, vectors: int, padding: int = 0) -> None:
        self._stride = lines + padding
        self._buffer = lang.array(U32, 4 * vectors * self._stride, "shared").buffer

    def store(self, line: Value, first: Value, words: Sequence[Value]) -> None:
        for at in range(0, len(words), 4):
            vector = lang.pack([each.bitcast(U32) for each in words[at : at + 4]])
            self._buffer.store(((first + at // 4) * self._stride + line) * 16, vector)

    def load(self, line: Value, first: Value, vectors: int = 1) -> list[Value]:
        loads = [self._buffer.load(U32.vector(4), ((first + n) * self._stride + line) * 16) for n in range(vectors)]
        return [vector[lane] for vector in loads for lane in range(4)]


class _Sums:
    """A thread's results. Adjacent threads have adjacent rows, so that their stores are coalesced."""

    def __init__(self, tiling: Tiling, panel: Panel) -> None:
        across, self._panel = tiling.rows // tiling.thread_rows, panel
        self._rows = [lang.thread() % across + n * across for n in range(tiling.thread_rows)]
        self._token = lang.thread() // across * tiling.thread_tokens
        self._totals = [[lang.Var(lang.const(0.0, F32)) for _ in self._rows] for _ in range(tiling.thread_tokens)]

    def add(self, w: _Staged, x: _Staged, steps: Index, vectors: int, product: Callable[..., Value]) -> None:
        """Waits for the staging, and applies `product(total, w_words, x_words)` to `steps` runs of `vectors`."""
        lang.barrier()
        with lang.loop(lang.select(self._token < self._panel.width, steps, 0)) as step:
            weights = [w.load(row, step * vectors, vectors) for row in self._rows]
            for n, totals in enumerate(self._totals):
                inputs = x.load(self._token + n, step * vectors, vectors)
                for total, each in zip(totals, weights, strict=True):
                    total.value = product(total.value, each, inputs)
        lang.barrier()

    def store(self, out: View, epilogue: Operand, first_row: Value) -> None:
        """Tokens are a loop, so that the epilogue is compiled only once for each row. `first_row` may be negative."""
        with lang.loop(lang.minimum(self._panel.width - self._token, len(self._totals))) as n:
            for row, (first, *others) in zip(self._rows, zip(*self._totals, strict=True), strict=True):
                result, column = first.value, first_row + row
                for number, other in enumerate(others, 1):
                    result = lang.select(n.eq(number), other.value, result)
                with lang.when((column >= 0) & (column < out.shape[-1])):
                    finish(out, self._panel.target(self._token + n), column, epilogue, result)


def _float_product(total: Value, w: Sequence[Value], x: Sequence[Value]) -> Value:
    for a, b in zip(w, x, strict=True):
        total = lang.fma(a.bitcast(F32), b.bitcast(F32), total)
    return total


def weight_words(format: BlockFormat, block: Block, chunk: Value) -> tuple[list[Value], list[Value], list[Value]]:
    """A chunk's codes minus their zero, as words of signed bytes, and its groups' steps and offsets, if it has any."""
    chunk, parts = chunk % (format.block // CHUNK), CHUNK // format.group
    codes = [format.codes(block, chunk * QUADS + quad) for quad in range(QUADS)]
    if format.zero:
        codes = [each + (128 - format.zero) * 0x01010101 ^ 0x80808080 for each in codes]
    offsets = [format.offset(block, chunk * parts + part) for part in range(parts)]
    steps = [format.step(block, chunk * parts + part) for part in range(parts)]
    return codes, steps, [each for each in offsets if each is not None]


def dequantized(codes: Sequence[Value], steps: Sequence[Value], offsets: Sequence[Value] = ()) -> list[Value]:
    """The f32 elements of a chunk."""
    values = []
    for at in range(CHUNK):
        code, part = lang.byte(codes[at // 4], at % 4, signed=True).cast(F32), at * len(steps) // CHUNK
        values.append(lang.fma(code, steps[part], offsets[part]) if offsets else code * steps[part])
    return values


def packed(tiling: Tiling, *sources: Source, wanted: Value) -> None:
    p, inputs, plan = PackedMatmul(*sources), Operand(sources[3]), (*sources, None)[4]
    panels = panels_of(p.out, Operand(sources[2]), inputs, plan, tiling.tokens)
    block, panel = panels.task(lang.ceil_div(p.groups, tiling.rows // ROWS), tiling.threads, wanted)
    vectors = QUADS if tiling.floats else INT_VECTORS
    stage, group, sums = tiling.stage(vectors, 2), block * (tiling.rows // ROWS), _Sums(tiling, panel)
    w, x = (_Staged(lines, stage * vectors) for lines in (tiling.rows, tiling.tokens))
    # A thread stages chunks of one row and of one token. If some threads have no weights, those take the tokens.
    me, other = lang.thread(), (lang.thread() + tiling.threads // 2) % tiling.threads
    row, token = me % tiling.rows, other % tiling.tokens
    start, stride = p.q8.locate(inputs.shape[:-1], panel.source(lang.maximum(lang.minimum(token, panel.width - 1), 0)))
    with lang.loop(0, lang.select(panel.live & (panel.width > 0), p.chunks, 0), stage) as first:
        chunks = lang.minimum(p.chunks - first, stage) if p.chunks % stage else stage
        with lang.loop(me // tiling.rows, chunks, tiling.threads // tiling.rows) as n:
            stored = p.block(panel, group + row // ROWS, row % ROWS, first + n)
            codes, steps, offsets = weight_words(p.format, stored, first + n)
            padded = [*codes, *steps, *offsets, *[lang.const(0, U32)] * 3][: 4 * INT_VECTORS]
            w.store(row, n * vectors, dequantized(codes, steps, offsets) if tiling.floats else padded)
        with lang.loop(other // tiling.tokens, chunks, tiling.threads // tiling.tokens) as n:
            q8 = p.x.load(U32.vector(4 * INT_VECTORS), start + (first + n) * stride)
            words = [q8[lane] for lane in range(q8.lanes)]
            x.store(token, n * vectors, dequantized(words, [words[QUADS].bitcast(F32)]) if tiling.floats else words)

        def int_product(total: Value, a: list[Value], b: list[Value]) -> Value:
            scales, (x_scale, *x_sums) = ([each.bitcast(F32) for each in words[QUADS:]] for words in (a, b))
            for part in range(len(steps)):
                quads = slice(part * QUADS // len(steps), (part + 1) * QUADS // len(steps))
                total = lang.fma(lang.dot(a[quads], b[quads], -128, 127).cast(F32), scales[part] * x_scale, total)
                total = lang.fma(scales[len(steps) + part], x_sums[part], total) if offsets else total
            return total

        if tiling.floats:
            sums.add(w, x, chunks * QUADS, 1, _float_product)
        else:
            sums.add(w, x, chunks, INT_VECTORS, int_product)
    sums.store(p.out, p.epilogue, p.first_row(panel, group))


def dense(tiling: Tiling, *sources: Source, wanted: Value) -> None:
    """(..., M, K) times (..., N, K), of any types through any views. Adjacent threads stage adjacent columns."""
    out, (after, weights, inputs) = View(sources[0], writable=True), map(Operand, sources[1:4])
    panels, rows, size = (
        panels_of(out, weights, inputs, (*sources, None)[4], tiling.tokens),
        out.shape[-1],
        inputs.shape[-1],
    )
    block, panel = panels.task(lang.ceil_div(rows, tiling.rows), tiling.threads, wanted)
    depth = next(each for each in (32, 16, 8) if 4 * each * (tiling.rows + tiling.tokens + 2) <= SHARED_BYTES)
    run = 8 if size.multiple % 8 == 0 and weights.source.dtype.block == 1 else 4
    w, x = (_Staged(lines, depth // 4, padding=1) for lines in (tiling.rows, tiling.tokens))
    top, left, sums = lang.thread() // (depth // run), lang.thread() % (depth // run) * run, _Sums(tiling, panel)
    with lang.loop(0, lang.select(panel.live & (panel.width > 0), size, 0), depth) as first:
        with lang.loop(top, tiling.rows, tiling.threads * run // depth) as line:
            row = weights.row((*panel.matrix, lang.minimum(block * tiling.rows + line, rows - 1)))
            w.store(line, left // 4, _elements(row, first + left, run))
        with lang.loop(top, tiling.tokens, tiling.threads * run // depth) as line:
            row = inputs.row(panel.source(lang.minimum(line, panel.width - 1)))
            x.store(line, left // 4, _elements(row, first + left, run))
        sums.add(w, x, depth // 4, 1, _float_product)
    sums.store(out, after, block * tiling.rows)


def _elements(row: Row, first: Value, count: int) -> list[Value]:
    """Adjacent elements, with zeros past the end. Eight are asked for only where they can be one load."""
    if count == 8:
        values = lang.select(first < row.size, row.f32(lang.ramp(lang.minimum(first, row.size - 8), 8)), 0.0)
        return [values[lane] for lane in range(count)]
    columns = [first + n for n in range(count)]
    return [lang.select(each < row.size, row.f32(lang.minimum(each, row.size - 1)), 0.0) for each in columns]
