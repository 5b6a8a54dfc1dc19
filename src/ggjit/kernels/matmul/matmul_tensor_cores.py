"""Matmul on a GPU with tensor cores. Each range of token counts has its own kernel, and so its own register budget.

`gemm` is the counterpart of ggml's MMQ. There and in `dense`, a workgroup takes a block of rows and tokens, and
stages a few decoded chunks of both in shared memory. Each warp multiplies its part into
accumulators in registers, which go back through shared memory so that the stores are coalesced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat
from ggjit.dtypes.blocks import Block
from ggjit.kernels.core.grid import has_tensor_cores, unravel
from ggjit.kernels.core.operands import Column, Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul import matmul_gpu, register_tiles
from ggjit.kernels.matmul.activations import CHUNK, PackedMatmul
from ggjit.kernels.matmul.matmul_gpu import ROWS
from ggjit.kernels.matmul.panels import PANEL, Panel, panels_of
from ggjit.kernels.matmul.prefetch import Prefetch, chunk_range
from ggjit.lang import F32, I32, U32, WARP, Capabilities, Index, Value
from ggjit.lang.matrices import Element, half_scale

GEMV_TOKENS = 2  # up to here, reading the weights once for each token is faster than staging them
WIDE_TOKENS = 128  # tokens, past which the WIDE tiling is faster even if it leaves some of the device idle
MIN_WIDE_BLOCKS = 96  # with fewer tokens, WIDE must make this many tasks, to fill a large GPU
DENSE_GEMV_TOKENS = 8  # up to here `dense` is not used; a tensor-core tile is 8 tokens wide
DENSE_DEPTH = 64  # nor with fewer columns, since such short sums must be more exact than two f16s are
STAGED = 48  # bytes of a chunk in shared memory: 32 codes and four floats. Eight in a row lie in different banks.
DENSE_LINE = 144  # bytes of a row in `dense`: 64 halves, then for f16 inputs their factor. It is padded likewise.
TERMS = {"f16": 2, "bf16": 3}  # for each input: three bf16s are an f32 exactly, and two scaled f16s keep 22 bits
# A sum of codes that starts from these bits is the f32 BIAS + sum, so it needs no conversion.
BIAS_BITS, BIAS = 0x4B400000, 1.5 * 2**23


@dataclass(frozen=True)
class Tiling:
    """A workgroup's block of `rows` by `tokens`. A warp takes `warp_rows` by PANEL, and spare warps split K."""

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


def packed_variants(caps: Capabilities, *sources: Source) -> Sequence[Callable[..., None]]:
    return () if not has_tensor_cores(caps) else ROUTED_VARIANTS if len(sources) > 4 else VARIANTS


def dense_variants(caps: Capabilities, *sources: Source) -> Sequence[Callable[..., None]]:
    exact = sources[2].dtype in (dtypes.F16, dtypes.BF16)
    deep = isinstance(depth := sources[2].shape[-1], int) and depth >= DENSE_DEPTH
    return (_dense_gemv, dense, *[_dense_shallow] * (not deep)) if has_tensor_cores(caps) and exact else ()


class Accumulators:
    """A workgroup's block of results, and this warp's part of it."""

    def __init__(self, tiling: Tiling, staged_bytes: int) -> None:
        self.tiling, self._stride = tiling, tiling.rows + 4  # so that a warp's stores reach every bank
        shape = (tiling.k_splits, tiling.tokens // PANEL, tiling.rows // tiling.warp_rows)
        self._split, panel, part = unravel(lang.thread() // WARP, shape)
        self.row, self.token = part * tiling.warp_rows, panel * PANEL
        words = max(staged_bytes // 4, tiling.k_splits * tiling.tokens * self._stride)
        self.shared = lang.array(U32, words, "shared").buffer
        zeros = lang.const(0.0, F32.vector(4))
        self.totals = [[lang.Var(zeros) for _ in range(PANEL // 8)] for _ in range(tiling.warp_rows // 16)]

    def chunks(self, left: Index) -> tuple[Value, Value]:
        """The range of a stage's chunks that this warp takes, when the row has `left` more chunks."""
        each = self.tiling.stage // self.tiling.k_splits
        first = self._split * each if self.tiling.k_splits > 1 else lang.index(0)
        return first, lang.minimum(first + each, left)

    def weights(self, start: Value, stride: int) -> Iterator[list[Value]]:
        """The tiles of 32 bytes of each 16 of this warp's rows."""

        def place(first: int, tile: Value, row: Value) -> Value:
            return (self.row + tile % 2 * 8 + row) * stride + tile // 2 * 16 + start + first * stride

        return (lang.load_tiles(self.shared, partial(place, first)) for first in range(0, self.tiling.warp_rows, 16))

    def inputs(self, start: Value, stride: int) -> list[list[Value]]:
        """The tiles of 32 bytes of each 8 of this warp's tokens."""

        def place(first: int, tile: Value, row: Value) -> Value:
            return (self.token + tile // 2 * 8 + row) * stride + tile % 2 * 16 + start + first * stride

        words = [word for first in (0, 16) for word in lang.load_tiles(self.shared, partial(place, first))]
        return [words[at : at + 2] for at in range(0, len(words), 2)]

    def store(self, out: View, epilogue: Operand, panel: Panel, first_row: Value) -> None:
        """Applies the epilogue and stores the results. It must follow a barrier. `first_row` may be negative."""
        tiling, stride, (row, column) = self.tiling, self._stride, lang.tile_place()
        mine = (self._split * tiling.tokens + self.token + column * 2) * stride + self.row + row
        for m, totals in enumerate(self.totals):
            for n, total in enumerate(totals):
                for i, value in enumerate(_lanes(total.value)):
                    self.shared.store((mine + (n * 8 + i % 2) * stride + m * 16 + i // 2 * 8) * 4, value)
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


def _lanes(vector: Value) -> list[Value]:
    return [vector[lane] for lane in range(vector.lanes)]


def _staged_weights(format: BlockFormat, block: Block, chunk: Value) -> list[Value]:
    """A chunk as words: its codes, then each group's step, then any offsets."""
    codes, steps, offsets = register_tiles.weight_words(format, block, chunk)
    # Without its last two bits, which only an f32 scale has, a step times BIAS is exact.
    return [*codes, *(each.bitcast(U32) & ~3 for each in steps), *(each.bitcast(U32) for each in offsets)]


def gemm(tiling: Tiling, *sources: Source) -> None:
    p, x, me = PackedMatmul(*sources), Operand(sources[3]), lang.thread
    plan = sources[4] if len(sources) > 4 else None
    panels, tokens = panels_of(p.out, Operand(sources[2]), x, plan, tiling.tokens), p.panels.tokens
    enough = lang.ceil_div(p.rows, WIDE.rows) * lang.ceil_div(tokens, WIDE.tokens) >= MIN_WIDE_BLOCKS
    wide = (tokens > WIDE_TOKENS) | (tokens > PANEL) & enough if plan is None else lang.const(False, lang.BOOL)
    narrow = ~wide & (tokens > GEMV_TOKENS if plan is None else matmul_gpu.batch_size(*sources) > 1)
    wanted, groups = wide if tiling == WIDE else narrow, tiling.rows // ROWS
    block, panel = panels.task(lang.ceil_div(p.groups, groups), tiling.threads, wanted)
    inputs_at = tiling.stage * tiling.rows * STAGED
    sums = Accumulators(tiling, inputs_at + tiling.stage * tiling.tokens * STAGED)

    # What this thread stages: a run of chunks of one row, and a run of one token's Q8 blocks.
    row, w_run = me() % tiling.rows, tiling.stage * tiling.rows // tiling.threads
    token, x_run = me() % tiling.tokens, tiling.stage * tiling.tokens // tiling.threads
    w_first, x_first = me() // tiling.rows % (tiling.stage // w_run) * w_run, me() // tiling.tokens * x_run
    start, stride = p.q8.locate(x.shape[:-1], panel.source(lang.maximum(lang.minimum(token, panel.width - 1), 0)))

    def chunks(first: Index) -> list[Value]:
        return chunk_range(w_first + first, w_run, p.chunks)

    def inputs(first: Index) -> list[Value]:
        places = [start + chunk * stride for chunk in chunk_range(x_first + first, x_run, p.chunks)]
        return [p.x.load(U32.vector(STAGED // 4), place) for place in places]

    stored = partial(p.block, panel, block * groups + row // ROWS, row % ROWS)
    weights = Prefetch(stored, partial(_staged_weights, p.format), chunks(0))
    fetched = [lang.Var(each) for each in inputs(0)]
    with lang.loop(0, lang.select(panel.live & (panel.width > 0), p.chunks, 0), tiling.stage) as first:
        for i, (each, chunk) in enumerate(zip(weights.take(), chunks(first), strict=True)):
            staged = _staged_weights(p.format, each, chunk)
            padding = [lang.const(0, U32)] * (STAGED // 4 - len(staged))
            sums.shared.store(((w_first + i) * tiling.rows + row) * STAGED, lang.pack(staged + padding))
        for i, variable in enumerate(fetched):
            sums.shared.store(((x_first + i) * tiling.tokens + token) * STAGED + inputs_at, variable.value)
        lang.barrier()
        with lang.when(first + tiling.stage < p.chunks):
            weights.fetch(chunks(first + tiling.stage))
            for variable, words in zip(fetched, inputs(first + tiling.stage), strict=True):
                variable.value = words
        with lang.loop(*sums.chunks(p.chunks - first if p.chunks % tiling.stage else tiling.stage)) as chunk:
            places = chunk * tiling.rows * STAGED, chunk * tiling.tokens * STAGED + inputs_at
            _multiply_chunk(sums, *places, CHUNK // p.format.group, len(staged) - CHUNK // 4)
        lang.barrier()
    sums.store(p.out, p.epilogue, panel, p.first_row(panel, block * groups))


def _multiply_chunk(sums: Accumulators, w_at: Value, x_at: Value, parts: int, floats: int) -> None:
    """Adds one chunk, which has `parts` groups. Its staged weights end in `floats` steps and offsets."""
    (row, column), tiles = lang.tile_place(), 2 // parts

    def tail(start: Value, line: Value) -> list[Value]:
        return _lanes(sums.shared.load(F32.vector(4), line * STAGED + start + CHUNK))

    inputs, bias = sums.inputs(x_at, STAGED), lang.const(BIAS_BITS, I32.vector(4))
    x_tails = [[tail(x_at, sums.token + column * 2 + (n * 8 + i)) for i in range(2)] for n in range(len(inputs))]
    for m, (a, totals) in enumerate(zip(list(sums.weights(w_at, STAGED)), sums.totals, strict=True)):
        w_tails = [tail(w_at, sums.row + row + (m * 16 + half)) for half in (0, 8)]
        for b, x_tail, total in zip(inputs, x_tails, totals, strict=True):
            results = _lanes(total.value)
            for part in range(parts):
                dots = lang.multiply_tiles("i8", a[2 * part :][: 2 * tiles], b[part:][:tiles], bias).bitcast(F32)
                for i in range(4):
                    w, x = w_tails[i // 2], x_tail[i % 2]
                    results[i] = lang.fma(lang.fma(dots[i], w[part], w[part] * -BIAS), x[0], results[i])
                    if floats > parts:
                        results[i] = lang.fma(w[parts + part], x[1 + part], results[i])
            total.value = lang.pack(results)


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
    tiling, rows = DENSE if plan is None else DENSE_ROUTED, out.shape[-1]
    element: Element = "f16" if weights.dtype == dtypes.F16 else "bf16"
    wanted = _is_tiled(output, epilogue, weights, inputs, plan)
    panels = panels_of(out, w, x, plan, tiling.tokens)
    block, panel = panels.task(lang.ceil_div(rows, tiling.rows), tiling.threads, wanted)
    lines, columns = tiling.rows + TERMS[element] * tiling.tokens, tiling.stage * CHUNK  # weights, then each term
    sums, across = Accumulators(tiling, lines * DENSE_LINE), columns // 8
    top, left = lang.thread() // across, lang.thread() % across * 8

    def stage(line: Value, halves: Value) -> None:
        words = [halves[at] | halves[at + 1] << 16 for at in range(0, 8, 2)]
        sums.shared.store(line * DENSE_LINE + left * 2, lang.pack(words))

    with lang.loop(0, lang.select(panel.live & (panel.width > 0), w.shape[-1], 0), columns) as first:
        with lang.loop(0, tiling.rows, tiling.threads // across) as line:
            row = w.row((*panel.matrix, lang.minimum(block * tiling.rows + top + line, rows - 1)))
            stage(top + line, _eight(row.bits, row.size, first + left))
        with lang.loop(0, tiling.tokens, tiling.threads // across) as line:
            row = x.row(panel.source(lang.minimum(top + line, panel.width - 1)))
            values, at = _eight(row.f32, row.size, first + left), top + line + tiling.rows
            if element == "f16":
                largest = lang.across_lanes(abs(values).bitcast(I32), lang.maximum)
                factor, inverse = half_scale(lang.across_threads(largest, lang.maximum, across))
                values *= inverse
                with lang.when(left.eq(0)):
                    sums.shared.store(at * DENSE_LINE + 2 * columns, factor)
            for number, term in enumerate(_terms(element, values)):
                stage(at + number * tiling.tokens, term)
        lang.barrier()
        with lang.rolled(tiling.stage) as chunk:
            _multiply_dense_chunk(sums, element, chunk * 2 * CHUNK)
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


def _multiply_dense_chunk(sums: Accumulators, element: Element, start: Value) -> None:
    tiling, column = sums.tiling, lang.tile_place()[1]
    terms = [start + (tiling.rows + number * tiling.tokens) * DENSE_LINE for number in reversed(range(TERMS[element]))]
    inputs = [(sums.inputs(at + 32 * half, DENSE_LINE), half) for at in terms for half in range(2)]
    lines = [sums.token + column * 2 + (tiling.rows + n + i) for n in range(0, PANEL, 8) for i in range(2)]
    factors = [sums.shared.load(F32, line * DENSE_LINE + 2 * tiling.stage * CHUNK) for line in lines]  # of f16s only
    for totals, *weights in zip(sums.totals, *(sums.weights(start + at, DENSE_LINE) for at in (0, 32)), strict=True):
        for n, total in enumerate(totals):
            # Start from zero each time: tensor cores may always round towards zero, which would bias a long sum.
            some = lang.const(0.0, F32.vector(4))
            for tokens, half in inputs:
                some = lang.multiply_tiles(element, weights[half], tokens[n], some)
            factor = lang.pack(factors[2 * n :][:2] * 2) if element == "f16" else 1.0
            total.value = lang.fma(some, factor, total.value)
