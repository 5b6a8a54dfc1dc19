"""Matmul on CUDA's or Vulkan's matrix tiles. Each range of token counts has its own kernel and register budget.

`gemm` is the counterpart of ggml's MMQ. There and in `dense`, a workgroup takes a block of rows and tokens, and
stages a few decoded chunks of both in shared memory. Each warp multiplies its part into
accumulators in registers, which go back through shared memory so that the stores are coalesced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from ggjit import dtypes, lang
from ggjit.kernels.core.grid import has_tiles, unravel
from ggjit.kernels.core.operands import Column, Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul import matmul_gpu, register_tiles
from ggjit.kernels.matmul.activations import CHUNK, PackedMatmul
from ggjit.kernels.matmul.matmul_gpu import ROWS
from ggjit.kernels.matmul.panels import PANEL, Panel, panels_of
from ggjit.kernels.matmul.prefetch import Prefetch, chunk_range
from ggjit.kernels.matmul.vec_dot import QUADS
from ggjit.lang import F32, I32, U32, WARP, Capabilities, Index, Value
from ggjit.lang.matrices import Element, half_scale
from ggjit.lang.tiles import STEP, Lines, tiles_of

GEMV_TOKENS = 2  # up to here, reading the weights once for each token is faster than staging them
WIDE_TOKENS = 128  # tokens, past which the WIDE tiling is faster even if it leaves some of the device idle
MIN_WIDE_BLOCKS = 96  # with fewer tokens, WIDE must make this many tasks, to fill a large GPU
DENSE_GEMV_TOKENS = 8  # up to here `dense` is not used; a tensor-core tile is 8 tokens wide
DENSE_DEPTH = 64  # nor with fewer columns, since such short sums must be more exact than two f16s are
FACTORS = 4  # of a staged chunk, at most: two steps and two offsets, or a scale and two sums
ELEMENTS: dict[dtypes.DType, Element] = {dtypes.F16: "f16", dtypes.BF16: "bf16"}
TERMS = {"f16": 2, "bf16": 3}  # for each input: three bf16s are an f32 exactly, and two scaled f16s keep 22 bits


@dataclass(frozen=True)
class Tiling:
    """A workgroup's block of `rows` by `tokens`. Each 32 threads take `warp_rows` by PANEL, or spare ones split K."""

    rows: int
    tokens: int
    stage: int  # chunks that are in shared memory at once
    warp_rows: int
    threads: int

    @property
    def k_splits(self) -> int:
        return self.threads // WARP * self.warp_rows * PANEL // (self.rows * self.tokens)


NARROW, WIDE = Tiling(32, PANEL, 16, 32, 256), Tiling(128, 2 * PANEL, 4, 64, 128)
DENSE, DENSE_ROUTED = Tiling(128, 2 * PANEL, 2, 64, 128), Tiling(128, PANEL, 2, 32, 128)
# Opaque tiles need more registers for their factors, and some of their drivers have only 32 KiB of shared memory.
COMPACT = {
    NARROW: Tiling(32, PANEL, 8, 32, 128),
    WIDE: Tiling(64, 2 * PANEL, 4, 32, 128),
    DENSE: Tiling(64, 2 * PANEL, 2, 32, 128),
}


def _fitted(tiling: Tiling) -> Tiling:
    return COMPACT.get(tiling, tiling) if lang.capabilities().tiles else tiling


def packed_variants(caps: Capabilities, *sources: Source) -> Sequence[Callable[..., None]]:
    return () if not has_tiles(caps, "i8") else ROUTED_VARIANTS if len(sources) > 4 else VARIANTS


def dense_variants(caps: Capabilities, *sources: Source) -> Sequence[Callable[..., None]]:
    exact = sources[2].dtype in ELEMENTS and has_tiles(caps, ELEMENTS[sources[2].dtype])
    deep = isinstance(depth := sources[2].shape[-1], int) and depth >= DENSE_DEPTH
    return (_dense_gemv, dense, *[_dense_shallow] * (not deep)) if exact else ()


class Accumulators:
    """A workgroup's block of results, and this warp's part of it.

    `staged` has the count of lines, their bytes and their factors, for each matrix in shared memory.
    """

    def __init__(self, tiling: Tiling, element: Element, *staged: tuple[int, int, int]) -> None:
        tiles, warp = tiles_of(lang.capabilities(), element), lang.capabilities().subgroup
        assert tiles is not None
        self.tiling, self.tiles, self._stride = tiling, tiles, tiling.rows + 4  # so that stores reach every bank
        rows = tiling.warp_rows * warp // WARP
        shape = (tiling.k_splits, tiling.tokens // PANEL, tiling.rows // rows)
        self._split, panel, part = unravel(lang.thread() // warp, shape)
        self.rows, self.token = [part * rows + first for first in range(0, rows, tiles.rows)], panel * PANEL
        self.tokens = [self.token + first for first in range(0, PANEL, tiles.columns)]
        starts = [0, *accumulate(count * tiles.line_bytes(*line) for count, *line in staged)]
        words = max(starts[-1] // 4, tiling.k_splits * tiling.tokens * self._stride)
        self.shared = lang.array(U32, words, "shared").buffer
        self.lines = [Lines(self.shared, start, *each[:2]) for start, each in zip(starts, staged, strict=False)]
        self.totals = [[lang.Var(tiles.zeros()) for _ in self.tokens] for _ in self.rows]

    def chunks(self, left: Index) -> tuple[Value, Value]:
        """The range of a stage's chunks that this warp takes, when the row has `left` more chunks."""
        each = self.tiling.stage // self.tiling.k_splits
        first = self._split * each if self.tiling.k_splits > 1 else lang.index(0)
        return first, lang.minimum(first + each, left)

    def store(self, out: View, epilogue: Operand, panel: Panel, first_row: Value) -> None:
        """Applies the epilogue and stores the results. It must follow a barrier. `first_row` may be negative."""
        tiling, stride = self.tiling, self._stride
        for row, totals in zip(self.rows, self.totals, strict=True):
            for column, total in zip(self.tokens, totals, strict=True):
                corner = (self._split * tiling.tokens + column) * stride + row
                self.tiles.store(self.shared, corner * 4, stride * 4, total.value)
        lang.barrier()
        across = tiling.rows // 4
        start = first_row + lang.thread() % across * 4
        with lang.loop(lang.thread() // across, panel.width, tiling.threads // across) as token:
            outer = panel.target(token)

            def result(columns: Value) -> Value:
                places = (
                    columns - first_row + (token + split * tiling.tokens) * stride for split in range(tiling.k_splits)
                )
                first, *others = (self.shared.load(F32, place * 4) for place in places)
                return sum(others, first)

            lang.strips(
                lang.maximum(start, 0),
                lang.minimum(start + 4, out.shape[-1]),
                4,
                epilogue.carrying(result).row(outer).bits,
                lambda columns, bits: out.store_bits((*outer, columns), bits),
            )


def gemm(kind: Tiling, *sources: Source) -> None:
    p, x, me, tiling = PackedMatmul(*sources), Operand(sources[3]), lang.thread, _fitted(kind)
    plan, parts, widest = sources[4] if len(sources) > 4 else None, CHUNK // p.format.group, _fitted(WIDE)
    panels, tokens = panels_of(p.out, Operand(sources[2]), x, plan, tiling.tokens), p.panels.tokens
    enough = lang.ceil_div(p.rows, widest.rows) * lang.ceil_div(tokens, widest.tokens) >= MIN_WIDE_BLOCKS
    wide = (tokens > WIDE_TOKENS) | (tokens > PANEL) & enough if plan is None else lang.const(False, lang.BOOL)
    narrow = ~wide & (tokens > GEMV_TOKENS if plan is None else matmul_gpu.batch_size(*sources) > 1)
    wanted, groups = wide if kind == WIDE else narrow, tiling.rows // ROWS
    block, panel = panels.task(lang.ceil_div(p.groups, groups), tiling.threads, wanted)
    sums = Accumulators(tiling, "i8", *((tiling.stage * each, CHUNK, FACTORS) for each in (tiling.rows, tiling.tokens)))
    w_lines, x_lines = sums.lines

    # What this thread stages: a run of chunks of one row, and a run of one token's Q8 blocks.
    row, w_run = me() % tiling.rows, tiling.stage * tiling.rows // tiling.threads
    token, x_run = me() % tiling.tokens, tiling.stage * tiling.tokens // tiling.threads
    w_first, x_first = me() // tiling.rows % (tiling.stage // w_run) * w_run, me() // tiling.tokens * x_run
    start, stride = p.q8.locate(x.shape[:-1], panel.source(lang.maximum(lang.minimum(token, panel.width - 1), 0)))

    def chunks(first: Index) -> list[Value]:
        return chunk_range(w_first + first, w_run, p.chunks)

    def inputs(first: Index) -> list[Value]:
        places = [start + chunk * stride for chunk in chunk_range(x_first + first, x_run, p.chunks)]
        return [p.x.load(U32.vector(QUADS + FACTORS), place) for place in places]

    stored = partial(p.block, panel, block * groups + row // ROWS, row % ROWS)
    weights = Prefetch(stored, partial(register_tiles.weight_words, p.format), chunks(0))
    fetched = [lang.Var(each) for each in inputs(0)]
    with lang.loop(0, lang.select(panel.live & (panel.width > 0), p.chunks, 0), tiling.stage) as first:
        for i, (each, chunk) in enumerate(zip(weights.take(), chunks(first), strict=True)):
            codes, steps, offsets = register_tiles.weight_words(p.format, each, chunk)
            steps = [step.bitcast(U32) & ~3 for step in steps]  # only an f32 scale has those bits
            sums.tiles.stage(w_lines, (w_first + i) * tiling.rows + row, codes, [*steps, *offsets], parts)
        for i, q8 in enumerate([variable.value for variable in fetched]):
            words = [q8[lane] for lane in range(q8.lanes)]
            sums.tiles.stage(x_lines, (x_first + i) * tiling.tokens + token, words[:QUADS], words[QUADS:])
        lang.barrier()
        with lang.when(first + tiling.stage < p.chunks):
            weights.fetch(chunks(first + tiling.stage))
            for variable, q8 in zip(fetched, inputs(first + tiling.stage), strict=True):
                variable.value = q8
        with lang.loop(*sums.chunks(p.chunks - first if p.chunks % tiling.stage else tiling.stage)) as chunk:
            _multiply_chunk(sums, chunk * tiling.rows, chunk * tiling.tokens, parts, bool(offsets))
        lang.barrier()
    sums.store(p.out, p.epilogue, panel, p.first_row(panel, block * groups))


def _multiply_chunk(sums: Accumulators, w_first: Value, x_first: Value, parts: int, has_offsets: bool) -> None:
    """Adds one chunk, which has `parts` groups, and starts at those lines."""
    tiles, (w_lines, x_lines) = sums.tiles, sums.lines
    inputs = tiles.rights(x_lines, x_first + sums.token, PANEL)
    x_factors = [tiles.factors(x_lines, x_first + token, FACTORS, of_rows=False) for token in sums.tokens]
    weights = [tiles.left(w_lines, w_first + row, parts=parts) for row in sums.rows]
    for row, a, totals in zip(sums.rows, weights, sums.totals, strict=True):
        w = tiles.factors(w_lines, w_first + row, FACTORS, of_rows=True)
        for b, (scale, *x_sums), total in zip(inputs, x_factors, totals, strict=True):
            result = total.value
            for part in range(parts):
                result = lang.fma(tiles.scaled_dots(a, b, part, parts, w[part]), scale, result)
                result = lang.fma(w[parts + part], x_sums[part], result) if has_offsets else result
            total.value = result


VARIANTS = partial(matmul_gpu.gemv, range(1, GEMV_TOKENS + 1)), partial(gemm, NARROW), partial(gemm, WIDE)
ROUTED_VARIANTS = matmul_gpu.GEMVS[0], partial(gemm, NARROW)  # a plan cuts experts' tokens into single panels


def _is_tiled(output: Source, _epilogue: Source, weights: Source, _inputs: Source, plan: Source | None = None) -> Value:
    tokens = Operand(output).shape[-2 if plan is None else 0]
    return (tokens > DENSE_GEMV_TOKENS) & (Operand(weights).shape[-1] >= DENSE_DEPTH)


def _dense_gemv(*sources: Source) -> None:
    matmul_gpu.dense_gemv(
        *sources, wanted=~_is_tiled(*sources) & (matmul_gpu.batch_size(*sources) <= DENSE_GEMV_TOKENS)
    )


def _dense_shallow(*sources: Source) -> None:
    wanted = ~_is_tiled(*sources) & (matmul_gpu.batch_size(*sources) > DENSE_GEMV_TOKENS)
    register_tiles.dense(register_tiles.SMALL, *sources, wanted=wanted)


def dense(output: Source, epilogue: Source, weights: Source, inputs: Source, plan: Source | None = None) -> None:
    """f16 or bf16 weights are multiplied as they are stored, and each input as a sum of terms of their type."""
    out, w, x = View(output, writable=True), Operand(weights, raw=True), Operand(inputs)
    tiling, rows, element = _fitted(DENSE if plan is None else DENSE_ROUTED), out.shape[-1], ELEMENTS[weights.dtype]
    wanted = _is_tiled(output, epilogue, weights, inputs, plan)
    panels = panels_of(out, w, x, plan, tiling.tokens)
    block, panel = panels.task(lang.ceil_div(rows, tiling.rows), tiling.threads, wanted)
    columns = tiling.stage * CHUNK
    terms = [(tiling.tokens, 2 * columns, 1)] * TERMS[element]  # the first has each token's factor, for f16s
    sums, across = Accumulators(tiling, element, (tiling.rows, 2 * columns, 0), *terms), columns // 8
    top, left = lang.thread() // across, lang.thread() % across * 8

    def stage(lines: Lines, line: Value, halves: Value) -> None:
        words = [halves[at] | halves[at + 1] << 16 for at in range(0, 8, 2)]
        sums.shared.store(lines.at(line, left * 2), lang.pack(words))

    with lang.loop(0, lang.select(panel.live & (panel.width > 0), w.shape[-1], 0), columns) as first:
        with lang.loop(0, tiling.rows, tiling.threads // across) as line:
            row = w.row((*panel.matrix, lang.minimum(block * tiling.rows + top + line, rows - 1)))
            stage(sums.lines[0], top + line, _eight(row.bits, row.size, first + left))
        with lang.loop(0, tiling.tokens, tiling.threads // across) as line:
            row = x.row(panel.source(lang.minimum(top + line, panel.width - 1)))
            values = _eight(row.f32, row.size, first + left)
            if element == "f16":
                largest = lang.across_lanes(abs(values).bitcast(I32), lang.maximum)
                factor, inverse = half_scale(lang.across_threads(largest, lang.maximum, across))
                values *= inverse
                with lang.when(left.eq(0)):
                    sums.tiles.stage(sums.lines[1], top + line, (), [factor])
            for lines, term in zip(sums.lines[1:], _terms(element, values), strict=True):
                stage(lines, top + line, term)
        lang.barrier()
        with lang.rolled(tiling.stage) as chunk:
            _multiply_dense_chunk(sums, chunk * 2 * CHUNK)
        lang.barrier()
    sums.store(out, Operand(epilogue), panel, block * tiling.rows)


def _eight(read: Column, size: Value, first: Value) -> Value:
    """Adjacent elements of a row, with zeros past the end."""
    if size.multiple % 8 == 0:
        return lang.select(first < size, read(lang.ramp(lang.minimum(first, size - 8), 8)), 0)
    columns = lang.ramp(first, 8)
    return lang.select(columns < size, read(lang.minimum(columns, size - 1)), 0)


def _terms(element: Element, x: Value) -> Iterator[Value]:
    """The bits of numbers that add up to `x`, largest first."""
    for _ in range(TERMS[element]):
        bits = lang.to_half(x) if element == "f16" else x.bitcast(U32) >> 16
        yield bits
        term = lang.from_half(bits) if element == "f16" else (bits << 16).bitcast(F32)
        x = lang.select(x.eq(term), 0.0, x - term)  # an infinity leaves nothing


def _multiply_dense_chunk(sums: Accumulators, start: Value) -> None:
    tiles, (w_lines, *terms), halves = sums.tiles, sums.lines, (start, start + STEP)
    inputs = [
        (tiles.rights(term, sums.token, PANEL, at), half) for term in terms[::-1] for half, at in enumerate(halves)
    ]
    factors = [tiles.factors(terms[0], token, 1, of_rows=False)[0] for token in sums.tokens]  # of f16s only
    for row, totals in zip(sums.rows, sums.totals, strict=True):
        weights = [tiles.left(w_lines, row, at) for at in halves]
        for n, total in enumerate(totals):
            # Start from zero each time: tensor cores may always round towards zero, which would bias a long sum.
            some = tiles.zeros()
            for tokens, half in inputs:
                some = tiles.multiply(weights[half], tokens[n], some)
            total.value = lang.fma(some, factors[n], total.value) if tiles.element == "f16" else some + total.value
