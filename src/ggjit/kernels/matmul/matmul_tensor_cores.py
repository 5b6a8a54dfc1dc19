"""Products on a GPU that has matrix tiles. Each size has a kernel of its own, so that each has its own registers.

A workgroup takes a block of rows and tokens. It stages a few chunks of both in shared memory, decoded, and each warp
multiplies its part of them into sums in registers. Those go back through shared memory, to be stored side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat
from ggjit.dtypes.blocks import Block
from ggjit.kernels.core.grid import count, finish, has_matrices, unravel
from ggjit.kernels.core.operands import Operand, Row, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul import matmul_gpu
from ggjit.kernels.matmul.activations import CHUNK, PackedProduct, Weights
from ggjit.kernels.matmul.matmul_gpu import ROWS
from ggjit.kernels.matmul.panels import PANEL, Panel, Panels, panels_of
from ggjit.kernels.matmul.prefetch import Prefetch, run_of
from ggjit.lang import F32, I32, U32, WARP, Capabilities, Index, Value
from ggjit.lang.matrices import TF32

FEW = 2  # tokens, up to which reading the weights once for each is faster than staging them
MANY = 128  # tokens, past which a wide block pays even if it leaves some of the device idle
BUSY = 96  # wide blocks that are enough for a large GPU
IN_FLIGHT = 160  # bytes of weights that a thread of generation holds: more would leave registers for fewer threads
SHORT = 2048  # rows, below which a task of generation takes fewer
DENSE_FEW, DENSE_DEPTH = 8, 64  # tokens and columns. Shorter sums are held to less error than two tf32s have.
RECORD = 48  # bytes: 32 codes and four floats. Eight records in a row lie in different banks.
LINE, DENSE_CHUNK = 80, 16  # bytes, likewise, and the f32s in them
# A sum of codes that starts from these bits is the f32 BIAS + sum, so it needs no conversion.
BIAS_BITS, BIAS = 0x4B400000, 1.5 * 2**23


@dataclass(frozen=True)
class Tiling:
    """A warp takes `warp_rows` rows for PANEL tokens. Any warps that are left over share out a stage's chunks."""

    rows: int
    tokens: int
    stage: int  # chunks
    warp_rows: int
    threads: int

    @property
    def ways(self) -> int:
        return self.threads // WARP * self.warp_rows * PANEL // (self.rows * self.tokens)


NARROW, WIDE = Tiling(32, PANEL, 16, 32, 256), Tiling(128, 2 * PANEL, 4, 64, 128)
DENSE, DENSE_ROUTED = Tiling(128, 2 * PANEL, 2, 64, 128), Tiling(128, PANEL, 2, 32, 128)


def packed_forms(caps: Capabilities, *sources: Source) -> Sequence[Callable[..., None]]:
    tilings = [NARROW] if len(sources) > 4 else [NARROW, WIDE]  # a plan cuts experts' tokens into single panels
    return [streamed, *(partial(packed, each) for each in tilings)] if has_matrices(caps) else ()


def dense_forms(caps: Capabilities, *sources: Source) -> Sequence[Callable[..., None]]:
    exact = sources[2].dtype in (dtypes.F16, dtypes.BF16)  # as a tf32
    return (_dense_few, dense) if has_matrices(caps) and exact else ()


class Sums:
    """A workgroup's block of results, and this warp's part of it."""

    def __init__(self, tiling: Tiling, staged_bytes: int) -> None:
        self.tiling, self._pitch = tiling, tiling.rows + 4  # so that a warp's stores reach every bank
        shape = (tiling.ways, tiling.tokens // PANEL, tiling.rows // tiling.warp_rows)
        self._way, panel, part = unravel(lang.thread() // WARP, shape)
        self.row, self.token = part * tiling.warp_rows, panel * PANEL
        words = max(staged_bytes // 4, tiling.ways * tiling.tokens * self._pitch)
        self.shared = lang.array(U32, words, "shared").buffer
        zeros = lang.const(0.0, F32.vector(4))
        self.totals = [[lang.Var(zeros) for _ in range(PANEL // 8)] for _ in range(tiling.warp_rows // 16)]

    def chunks(self, left: Index) -> tuple[Value, Value]:
        """The range of a stage's chunks that this warp takes, of those that are left."""
        each = self.tiling.stage // self.tiling.ways
        first = self._way * each if self.tiling.ways > 1 else lang.index(0)
        return first, lang.minimum(first + each, left)

    def weights(self, start: Value, pitch: int) -> list[list[Value]]:
        """The tiles of 32 bytes of each 16 of this warp's rows."""

        def place(first: int, tile: Value, row: Value) -> Value:
            return (self.row + tile % 2 * 8 + row) * pitch + tile // 2 * 16 + start + first * pitch

        return [lang.load_tiles(self.shared, partial(place, first)) for first in range(0, self.tiling.warp_rows, 16)]

    def inputs(self, start: Value, pitch: int) -> list[list[Value]]:
        """The tiles of 32 bytes of each 8 of this warp's tokens."""

        def place(first: int, tile: Value, row: Value) -> Value:
            return (self.token + tile // 2 * 8 + row) * pitch + tile % 2 * 16 + start + first * pitch

        words = [word for first in (0, 16) for word in lang.load_tiles(self.shared, partial(place, first))]
        return [words[at : at + 2] for at in range(0, len(words), 2)]

    def store(self, out: View, epilogue: Operand, panel: Panel, first_row: Value) -> None:
        """Must follow a barrier. `first_row` may be negative."""
        tiling, pitch, (row, column) = self.tiling, self._pitch, lang.tile_place()
        mine = (self._way * tiling.tokens + self.token + column * 2) * pitch + self.row + row
        for m, totals in enumerate(self.totals):
            for n, total in enumerate(totals):
                for i, value in enumerate(_lanes(total.value)):
                    self.shared.store((mine + (n * 8 + i % 2) * pitch + m * 16 + i // 2 * 8) * 4, value)
        lang.barrier()
        across = tiling.rows // 4
        start = first_row + lang.thread() % across * 4
        with lang.loop(lang.thread() // across, panel.width, tiling.threads // across) as token:
            outer = panel.target(token)

            def result(columns: Value) -> Value:
                places = (columns - first_row + (token + way * tiling.tokens) * pitch for way in range(tiling.ways))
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


def _task(panels: Panels, blocks: Value, threads: int, wanted: Value) -> tuple[Value, Panel]:
    grid = (*panels.grid[:-1], blocks, panels.grid[-1])  # panels last: neighbours read the same weights
    *batch, block, number = unravel(lang.tasks(lang.select(wanted, count(grid), 0), threads), grid)
    return block, panels[*batch, number]


def streamed(*sources: Source) -> None:
    """For generation. Part of a group of rows makes a task, so that a few thousand rows are enough for a large GPU.

    Threads share out each row in runs of adjacent chunks, whose loads are all in flight together.
    """
    p, threads = PackedProduct(*sources), 256
    rows = ROWS // 4 if (p.rows.known or SHORT) < SHORT else ROWS // 2
    block, panel = _task(p.panels, p.groups * (ROWS // rows), threads, p.panels.tokens <= FEW)
    longest = min(p.chunks * rows // threads, IN_FLIGHT * p.format.block // (p.format.size * CHUNK))
    longest = longest if p.chunks <= 8 * threads // rows else min(longest, 4)  # two runs may be held at once
    me, run = lang.thread(), max(size for size in (1, 2, 4, 8) if p.chunks % size == 0 and size <= max(longest, 1))
    group, row = block * rows // ROWS, block * rows % ROWS + me % rows
    column, partial_sums = p.first_row(panel, group) + row, lang.array(F32, threads, "shared")
    decode = cast("Callable[[Block, Value], Weights]", p.decode)  # it only reads the block
    mine, step = me // rows * run, threads // rows * run
    with lang.loop(panel.width) as token:
        total, (start, pitch) = lang.Var(lang.const(0.0, F32)), p.locate(panel, token)
        ahead = Prefetch(partial(p.block, panel, group, row), decode, run_of(mine, run, p.chunks))
        with lang.loop(mine, lang.select(panel.live, p.chunks, 0), step) as first:
            blocks = ahead.take()
            with lang.when(first + step < p.chunks):
                ahead.fetch(run_of(first + step, run, p.chunks))
            for i, stored in enumerate(blocks):
                chunk = first + i
                total.value = decode(stored, chunk).add_product(total.value, p.x, start + chunk * pitch)
        partial_sums[me] = total.value
        lang.barrier()
        with lang.when((me < rows) & (column >= 0) & (column < p.rows)):
            result = sum((partial_sums[me + other] for other in range(rows, threads, rows)), total.value)
            finish(p.out, panel.target(token), column, p.epilogue, result)
        lang.barrier()


def _record(format: BlockFormat, block: Block, chunk: Value) -> list[Value]:
    """A chunk as words: its codes less their zero, as signed bytes, then each group's step, then any offsets."""
    chunk, parts = chunk % (format.block // CHUNK), CHUNK // format.group
    codes = [format.codes(block, chunk * (CHUNK // 4) + quad) for quad in range(CHUNK // 4)]
    if format.zero:
        codes = [each + (128 - format.zero) * 0x01010101 ^ 0x80808080 for each in codes]
    # Without its last two bits, which only an f32 scale has, a step times BIAS is exact.
    steps = [format.step(block, chunk * parts + part).bitcast(U32) & ~3 for part in range(parts)]
    offsets = [format.offset(block, chunk * parts + part) for part in range(parts)]
    return [*codes, *steps, *(each.bitcast(U32) for each in offsets if each is not None)]


def packed(tiling: Tiling, *sources: Source) -> None:
    p, x, me = PackedProduct(*sources), Operand(sources[3]), lang.thread
    plan = sources[4] if len(sources) > 4 else None
    panels, tokens = panels_of(p.out, Operand(sources[2]), x, plan, tiling.tokens), p.panels.tokens
    busy = lang.ceil_div(p.rows, WIDE.rows) * lang.ceil_div(tokens, WIDE.tokens) >= BUSY
    wide = (tokens > MANY) | (tokens > PANEL) & busy if plan is None else lang.const(False, lang.BOOL)
    wanted, groups = wide if tiling == WIDE else (tokens > FEW) & ~wide, tiling.rows // ROWS
    block, panel = _task(panels, lang.ceil_div(p.groups, groups), tiling.threads, wanted)
    inputs_at = tiling.stage * tiling.rows * RECORD
    sums = Sums(tiling, inputs_at + tiling.stage * tiling.tokens * RECORD)

    # What this thread stages: a run of chunks of one row, and a run of one token's records.
    row, w_run = me() % tiling.rows, tiling.stage * tiling.rows // tiling.threads
    token, x_run = me() % tiling.tokens, tiling.stage * tiling.tokens // tiling.threads
    w_first, x_first = me() // tiling.rows % (tiling.stage // w_run) * w_run, me() // tiling.tokens * x_run
    start, pitch = p.records.locate(x.shape[:-1], panel.source(lang.maximum(lang.minimum(token, panel.width - 1), 0)))

    def chunks(first: Index) -> list[Value]:
        return run_of(w_first + first, w_run, p.chunks)

    def inputs(first: Index) -> list[Value]:
        places = [start + chunk * pitch for chunk in run_of(x_first + first, x_run, p.chunks)]
        return [p.x.load(U32.vector(RECORD // 4), place) for place in places]

    stored = partial(p.block, panel, block * groups + row // ROWS, row % ROWS)
    weights, fetched = Prefetch(stored, partial(_record, p.format), chunks(0)), [lang.Var(each) for each in inputs(0)]
    with lang.loop(0, lang.select(panel.live & (panel.width > 0), p.chunks, 0), tiling.stage) as first:
        for i, (each, chunk) in enumerate(zip(weights.take(), chunks(first), strict=True)):
            record = _record(p.format, each, chunk)
            padding = [lang.const(0, U32)] * (RECORD // 4 - len(record))
            sums.shared.store(((w_first + i) * tiling.rows + row) * RECORD, lang.pack(record + padding))
        for i, variable in enumerate(fetched):
            sums.shared.store(((x_first + i) * tiling.tokens + token) * RECORD + inputs_at, variable.value)
        lang.barrier()
        with lang.when(first + tiling.stage < p.chunks):
            weights.fetch(chunks(first + tiling.stage))
            for variable, words in zip(fetched, inputs(first + tiling.stage), strict=True):
                variable.value = words
        with lang.loop(*sums.chunks(p.chunks - first if p.chunks % tiling.stage else tiling.stage)) as chunk:
            places = chunk * tiling.rows * RECORD, chunk * tiling.tokens * RECORD + inputs_at
            _multiply_records(sums, *places, CHUNK // p.format.group, len(record) - CHUNK // 4)
        lang.barrier()
    sums.store(p.out, p.epilogue, panel, p.first_row(panel, block * groups))


def _multiply_records(sums: Sums, w_at: Value, x_at: Value, parts: int, floats: int) -> None:
    """Adds one chunk, which has `parts` groups. A record of weights ends in so many `floats`."""
    (row, column), tiles = lang.tile_place(), 2 // parts

    def tail(start: Value, line: Value) -> list[Value]:
        return _lanes(sums.shared.load(F32.vector(4), line * RECORD + start + CHUNK))

    inputs, bias = sums.inputs(x_at, RECORD), lang.const(BIAS_BITS, I32.vector(4))
    x_tails = [[tail(x_at, sums.token + column * 2 + (n * 8 + i)) for i in range(2)] for n in range(len(inputs))]
    for m, (a, totals) in enumerate(zip(sums.weights(w_at, RECORD), sums.totals, strict=True)):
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


def _is_tiled(output: Source, _epilogue: Source, weights: Source, _inputs: Source, plan: Source | None = None) -> Value:
    tokens = Operand(output).shape[-2 if plan is None else 0]
    return (tokens > DENSE_FEW) & (Operand(weights).shape[-1] >= DENSE_DEPTH)


def _dense_few(*sources: Source) -> None:
    is_deep = (Operand(sources[2]).shape[-1].known or 0) >= DENSE_DEPTH
    matmul_gpu.dense(*sources, wanted=~_is_tiled(*sources), only_few=is_deep)


def dense(output: Source, epilogue: Source, weights: Source, inputs: Source, plan: Source | None = None) -> None:
    """Each input is the sum of two tf32s, which keeps f32's range and all but a bit of its precision."""
    out, w, x = View(output, writable=True), Operand(weights), Operand(inputs)
    tiling, rows = DENSE if plan is None else DENSE_ROUTED, out.shape[-1]
    wanted = _is_tiled(output, epilogue, weights, inputs, plan)
    panels = panels_of(out, w, x, plan, tiling.tokens)
    block, panel = _task(panels, lang.ceil_div(rows, tiling.rows), tiling.threads, wanted)
    lines, columns = tiling.rows + 2 * tiling.tokens, tiling.stage * DENSE_CHUNK  # weights, then high and low inputs
    sums, across = Sums(tiling, tiling.stage * lines * LINE), columns // 8
    top, left = lang.thread() // across, lang.thread() % across * 8

    def stage(line: Value, values: Value) -> None:
        sums.shared.store((left // DENSE_CHUNK * lines + line) * LINE + left % DENSE_CHUNK * 4, values)

    with lang.loop(0, lang.select(panel.live & (panel.width > 0), w.shape[-1], 0), columns) as first:
        with lang.loop(0, tiling.rows, tiling.threads // across) as line:
            row = lang.minimum(block * tiling.rows + top + line, rows - 1)
            stage(top + line, _eight(w.row((*panel.matrix, row)), first + left))
        with lang.loop(0, tiling.tokens, tiling.threads // across) as line:
            values = _eight(x.row(panel.source(lang.minimum(top + line, panel.width - 1))), first + left)
            finite, high = abs(values) < 3e38, _nearest_tf32(values)
            stage(top + line + tiling.rows, lang.select(finite, high, values))
            stage(top + line + tiling.rows + tiling.tokens, lang.select(finite, _nearest_tf32(values - high), 0.0))
        lang.barrier()
        with lang.loop(tiling.stage) as chunk:
            _multiply_lines(sums, chunk * lines * LINE)
        lang.barrier()
    sums.store(out, Operand(epilogue), panel, block * tiling.rows)


def _eight(row: Row, first: Value) -> Value:
    """Adjacent elements, with zeros past the end."""
    if row.size.multiple % 8 == 0:
        return lang.select(first < row.size, row.f32(lang.ramp(lang.minimum(first, row.size - 8), 8)), 0.0)
    columns = lang.ramp(first, 8)
    return lang.select(columns < row.size, row.f32(lang.minimum(columns, row.size - 1)), 0.0)


def _nearest_tf32(x: Value) -> Value:
    return (x.bitcast(U32) + 0x1000 & TF32).bitcast(F32)


def _multiply_lines(sums: Sums, start: Value) -> None:
    high_at, low_at = (start + (sums.tiling.rows + each) * LINE for each in (0, sums.tiling.tokens))
    weights = [sums.weights(start + half, LINE) for half in (0, 32)]
    inputs = [(sums.inputs(at + 32 * half, LINE), half) for at in (low_at, high_at) for half in range(2)]
    for m, totals in enumerate(sums.totals):
        for n, total in enumerate(totals):
            # From zero each time: a tile's additions may all round one way, which a long sum would pile up.
            some = lang.const(0.0, F32.vector(4))
            for tokens, half in inputs:
                some = lang.multiply_tiles("tf32", weights[half][m], tokens[n], some)
            total.value += some
