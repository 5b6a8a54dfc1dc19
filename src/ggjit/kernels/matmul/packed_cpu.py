"""Matmul with repacked quantized weights on a CPU: `gemv` for one token, and `gemm` for more.

As in ggml's repacked kernels, a vector's lanes are rows, so no horizontal sum is needed. A token's sums are added in
the same order in both kernels and with every `Tiling`, so its results are bit-identical however it is batched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ggjit import lang
from ggjit.dtypes import BlockFormat, StoredBlock
from ggjit.dtypes.blocks import Block, Field
from ggjit.dtypes.codebooks import Codebook
from ggjit.kernels.core.grid import task_at
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK, PackedMatmul
from ggjit.kernels.matmul.matmul_cpu import store_results
from ggjit.kernels.matmul.panels import PANEL
from ggjit.kernels.matmul.vec_dot import QUADS, WeightChunk, decode_chunk, int_dots
from ggjit.lang import F32, U32, Capabilities, Index, Value
from ggjit.lang.ir import Op

CACHE_LINE = 64
GROUP_ROWS = 8  # the most rows that are interleaved. On Zen 4, generation in K-quants was slower with 16.
FAR = 3072  # bytes of prefetching with which a single stream keeps Zen 5's memory busy


@dataclass(frozen=True)
class Tiling:
    lanes: int  # rows in a vector: one row group of the repacked matrix, or two
    streams: int  # vectors of rows in a task. They lie far apart, since memory delivers several streams faster.
    together: int = 1  # streams that are decoded at once, and share their loads of activations
    tokens: int = 1  # in each turn of `gemm`'s inner loop
    prefetch: int = 384  # bytes beyond the next block; 0 leaves it to the hardware


@dataclass(frozen=True)
class JoinedBlock(Block):
    """The blocks of several row groups, as one with all their lanes."""

    parts: Sequence[StoredBlock]

    def read(self, field: Field, at: Index, width: int) -> Value:
        return lang.pack([part.read(field, at, width) for part in self.parts])


class _Task:
    """One panel of tokens times a vector of rows from each stream."""

    def __init__(self, p: PackedMatmul, tiling: Tiling, wanted: Value) -> None:
        self.p, self.tiling, self.block_chunks = p, tiling, p.format.block // CHUNK
        self._joined = tiling.lanes // p.layout.rows
        self._apart = lang.ceil_div(p.groups, tiling.streams * self._joined)
        *outer, first = task_at((*p.panels.grid, self._apart), wanted=wanted)
        self.panel, self._rows = p.panels[outer], tiling.streams * tiling.lanes
        self.chunks = lang.select(self.panel.live & (self.panel.width > 0), p.chunks, 0)
        self.totals = lang.array(F32, PANEL * self._rows)
        # Each stream is a group further on than the last, or they would often fall into the same cache sets.
        self._groups = lang.array(lang.capabilities().index, tiling.streams * self._joined)
        self._starts = lang.array(lang.capabilities().index, tiling.streams * self._joined)
        with lang.loop(tiling.streams * self._joined) as number:
            self._groups[number] = group = self._apart * number + (first + number) % self._apart
            self._starts[number] = self._block(group, lang.index(0)).start
        with lang.loop(0, self.panel.width * self._rows, tiling.lanes) as at:
            self.totals[lang.ramp(at, tiling.lanes)] = lang.const(0.0, F32)

    def _block(self, group: Index, chunk: Value) -> StoredBlock:
        return self.p.block(self.panel, group, lang.ramp(0, self.p.layout.rows), chunk)

    def slot(self, stream: Value, token: Value) -> Value:
        """Where a vector's sums for a token are, in `totals`."""
        return lang.ramp(token * self._rows + stream * self.tiling.lanes, self.tiling.lanes)

    def open(self, stream: Value, chunk: Value, reload: bool) -> Callable[[Value], WeightChunk]:
        """Starts on the block at `chunk`, and returns a function that decodes one of its chunks.

        With `reload`, a word that holds several quads is loaded for each, and takes no register in between.
        """
        format, lanes, first = self.p.format, self.tiling.lanes, self._block(0, chunk)
        size, ahead = format.size * self.p.layout.rows, self.tiling.prefetch
        starts = [self._starts[stream * self._joined + i] for i in range(self._joined)]
        block = JoinedBlock([replace(first, start=start + chunk // self.block_chunks * size) for start in starts])
        volatile = JoinedBlock([replace(each, buffer=replace(each.buffer, volatile=True)) for each in block.parts])
        # A codebook's indices are computed now, as vectors, and read one by one later. Reading each straight after its
        # vector is stored would stall, and take twice as long.
        points = lang.array(U32, format.block // 4 * lanes)
        if isinstance(format, Codebook):
            for quad in range(0, format.block // 4, format.quads):
                points[lang.ramp(quad // format.quads * lanes, lanes)] = format.point(block, lang.index(quad))

        def codes(part: Value, number: int) -> Value:
            quad = part * QUADS + number
            if not isinstance(format, Codebook):
                return format.codes(volatile if reload else block, quad)
            table, indices = format.words(), replace(points, buffer=replace(points.buffer, constant=True))
            word = lang.pack([table[indices[quad // format.quads * lanes + lane]] for lane in range(lanes)])
            return format.codes_from(word, block, quad)

        def decode(part: Value) -> WeightChunk:
            share = size // self.block_chunks
            for each in block.parts if ahead else ():
                for line in range(0, max(share - 8, 1), CACHE_LINE):  # up to 8 more bytes are not worth a prefetch
                    each.buffer.prefetch(each.start + part * share + (line + size + ahead))
            return decode_chunk(format, block, part, partial(codes, part))

        return decode

    def store(self) -> None:
        p, rows = self.p, self.p.layout.rows
        with lang.with_lanes(rows), lang.loop(self._rows // rows) as number:
            group = self._groups[number]
            with lang.when(group < p.groups), lang.loop(self.panel.width) as token:
                first, at = p.first_row(self.panel, group), token * self._rows + number * rows
                store_results(p.out, p.epilogue, self.panel.target(token), first, rows, self.totals, at)


def gemv(task: _Task) -> None:
    """Whole rows for each token in turn. A block's chunks are unrolled, so its codes' places are constants."""
    p, tiling = task.p, task.tiling
    with lang.loop(task.panel.width) as token:
        start = p.locate(task.panel, token)[0]
        with lang.loop(0, task.chunks, task.block_chunks) as chunk, lang.loop(0, tiling.streams, tiling.together) as s:
            slots = [task.slot(s + i, token) for i in range(tiling.together)]
            blocks = [task.open(s + i, chunk, reload=True) for i in range(tiling.together)]
            sums = [task.totals[slot] for slot in slots]
            for part in map(lang.index, range(task.block_chunks)):
                at, decoded = start + (chunk + part) * p.q8.size, [decode(part) for decode in blocks]
                terms = zip(decoded, sums, int_dots(decoded, p.x, [at])[0], strict=True)
                sums = [lang.in_order(weights.add_scaled(total, dots, p.x, at)) for weights, total, dots in terms]
            for slot, total in zip(slots, sums, strict=True):
                task.totals[slot] = total


def gemm(task: _Task) -> None:
    """Decodes each chunk of 32 columns once, into registers, and multiplies it by every token."""
    p, tiling, width = task.p, task.tiling, task.panel.width
    starts, (first, stride) = lang.array(lang.capabilities().index, PANEL), p.locate(task.panel, 0)
    with lang.loop(width) as token:
        starts[token] = p.locate(task.panel, token)[0]

    def multiply(stream: Value, decoded: Sequence[WeightChunk], chunk: Value) -> None:
        def place(token: Value) -> Value:
            return (starts[token] if p.routed else first + token * p.q8.size) + chunk * stride

        def dots_of(token: Value, count: int) -> list[Value]:
            found = int_dots(decoded, p.x, [place(token + t) for t in range(count)])
            return [lang.in_order(dot) for tokens in found for dots in tokens for dot in dots]

        def add_scaled(token: Value, dots: Sequence[Value]) -> None:
            steps = len(decoded[0].steps)
            for number in range(len(dots) // steps):
                t, i = divmod(number, len(decoded))
                slot, own = task.slot(stream + i, token + t), dots[number * steps :][:steps]
                task.totals[slot] = decoded[i].add_scaled(task.totals[slot], own, p.x, place(token + t))

        # Each turn's float work overlaps the next turn's integer work, or it would stall.
        step, whole = tiling.tokens, width // tiling.tokens * tiling.tokens
        with lang.when(whole > 0):
            pending = [lang.Var(each) for each in dots_of(lang.index(0), step)]
            with lang.loop(0, whole - step, step) as token:
                following = dots_of(token + step, step)
                add_scaled(token, [each.value for each in pending])
                for variable, dot in zip(pending, following, strict=True):
                    variable.value = dot
            add_scaled(whole - step, [each.value for each in pending])
        with lang.loop(whole, width) as token:
            add_scaled(token, dots_of(token, 1))

    with lang.loop(0, task.chunks, task.block_chunks) as chunk, lang.loop(0, tiling.streams, tiling.together) as s:
        blocks = [task.open(s + i, chunk, reload=False) for i in range(tiling.together)]
        with lang.loop(task.block_chunks) as part:
            decoded = [decode(part) for decode in blocks]
            held = [replace(each, codes=[each.codes(quad) for quad in range(QUADS)].__getitem__) for each in decoded]
            multiply(s, held, chunk + part)


@dataclass(frozen=True)
class Product:
    """The template of one kernel."""

    multiply: Callable[[_Task], None]
    tiling: Tiling

    def __call__(self, *sources: Source) -> None:
        p = PackedMatmul(*sources)
        with lang.with_lanes(self.tiling.lanes):
            task = _Task(p, self.tiling, p.panels.width <= 1 if self.multiply is gemv else p.panels.width > 1)
            self.multiply(task)
        task.store()

    def rivals(self, caps: Capabilities) -> dict[str, Product]:
        """Itself, and then the tilings that may be faster on some processor, the likeliest first."""
        own, narrow = self.tiling, min(caps.lanes, GROUP_ROWS)
        if self.multiply is gemv:
            others = [Tiling(lanes, 1, prefetch=FAR) for lanes in (caps.lanes, narrow)]
            others += [Tiling(narrow, 4, 2), Tiling(narrow, 4, 1), Tiling(narrow, 2, 2, prefetch=768)]
            others += [Tiling(narrow, 6, 2, prefetch=128), replace(own, prefetch=1536), replace(own, prefetch=0)]
        else:
            single = replace(own, streams=max(GROUP_ROWS // caps.lanes, 1), together=1)
            others = [replace(own, streams=2, together=2, tokens=2), *(replace(single, tokens=n) for n in (3, 1, 2, 4))]
            others += [replace(single, lanes=narrow), replace(own, streams=4)]
        return {f"{self.multiply.__name__} {each}": replace(self, tiling=each) for each in (own, *others)}


def kernels(caps: Capabilities, weights: Source) -> list[Product]:
    """The defaults. They were measured with AVX2 and AVX-512, and follow from the count of registers elsewhere."""
    if caps.lanes > GROUP_ROWS:  # one token reads memory no faster with 512 bits, and on Zen 4 more slowly
        return [
            Product(gemv, Tiling(GROUP_ROWS, 1, prefetch=FAR)),
            Product(gemm, Tiling(caps.lanes, 2, 2, 1, FAR // 2)),
        ]
    format, short = weights.dtype, Op.DOT_SHORT in caps.features
    assert isinstance(format, BlockFormat)
    together = 1 if isinstance(format, Codebook) else 2  # a codebook leaves too few registers for two
    # An instruction that adds to its sum needs many sums to hide its latency. Moving signs takes registers.
    tokens = 1 if short and format.lowest < 0 else 4 if caps.registers > 16 else 2
    return [
        Product(gemv, Tiling(caps.lanes, 4, together)),
        Product(gemm, Tiling(caps.lanes, GROUP_ROWS // caps.lanes, tokens=tokens)),
    ]
