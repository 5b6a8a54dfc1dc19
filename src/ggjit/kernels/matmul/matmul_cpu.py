"""Matmul on a CPU: `packed` for repacked quantized weights, and `dense` and `outer` for all others, in f32.

A token's sums are added in the same order in any batch, so its results are bit-identical however it is batched.
"""

import operator
from collections.abc import Callable, Sequence

from ggjit import lang
from ggjit.dtypes import StoredBlock
from ggjit.dtypes.blocks import Block
from ggjit.dtypes.codebooks import Codebook
from ggjit.kernels.core.grid import task_at
from ggjit.kernels.core.operands import Operand, Row, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK, PackedMatmul
from ggjit.kernels.matmul.panels import PANEL, Panels, panels_of
from ggjit.kernels.matmul.vec_dot import Codes, WeightChunk
from ggjit.lang import F32, U32, Index, Value

CACHE_LINE = 64
# Weights are prefetched this far and two blocks ahead: about what memory delivers during one access's latency.
PREFETCH_BYTES = 512  # twice that is slower
TASK_GROUPS = 2  # distant row groups that a task reads side by side: a single stream gets about 12% less bandwidth
DENSE_ROWS, DENSE_TOKENS = 16, 24  # a task of `dense`: multiples of both its register tiles, 4 x 3 and 4 x 6
# For block formats, `dense` takes more tokens, to decode weights less often, and decodes this many columns at a time.
DECODED_TOKENS, DECODED_DEPTH = 96, 1056  # not a power of two, so that the rows fall in different cache sets
OUTER_ROWS, OUTER_TOKENS, OUTER_DEPTH = 64, 96, 128  # a task of `outer`; its copy of rows x depth weights is 32 KiB


def _store_results(
    output: View, epilogue: Operand, outer: Sequence[Value], first: Value, rows: int, results: lang.Array, at: Value
) -> None:
    """Applies the epilogue to one token's `rows` results at `results[at]`, and stores them from column `first` on."""
    row = epilogue.carrying(lambda column: results[column - first + at]).row(outer)
    start, stop = lang.maximum(first, 0), lang.minimum(first + rows, output.shape[-1])
    lang.strips(start, stop, lang.capabilities().lanes, row.bits, lambda j, bits: output.store_bits((*outer, j), bits))


class _CodebookIndices:
    """The codebook indices of a whole block, computed as vectors into an array and later read one by one.

    Reading each index straight after its vector is stored would stall, and take twice as long.
    """

    def __init__(self, format: Codebook, lanes: int) -> None:
        self._format, self._lanes, self._count = format, lanes, format.block // 4 // format.quads
        self._numbers = lang.array(U32, TASK_GROUPS * self._count * lanes)

    def _first(self, g: Index, quad: Value) -> Value:
        return (quad // self._format.quads + lang.index(g) * self._count) * self._lanes

    def compute(self, g: Index, block: StoredBlock) -> None:
        for quad in map(lang.index, range(0, self._format.block // 4, self._format.quads)):
            self._numbers[lang.ramp(self._first(g, quad), self._lanes)] = self._format.point(block, quad)

    def codes(self, g: Index) -> Codes:
        table, words = self._format.words(), list[Value]()

        def codes(block: Block, quad: Value) -> Value:
            if (quad % self._format.quads).known == 0:
                first = self._first(g, quad)
                words.append(lang.pack([table[self._numbers[first + lane]] for lane in range(self._lanes)]))
            return self._format.codes_from(words[-1], block, quad)

        return codes


def packed(p: PackedMatmul) -> None:
    """Like ggml's repacked GEMV and GEMM kernels, a vector's lanes are adjacent rows, so no horizontal sum is needed.

    A task takes TASK_GROUPS row groups, each as many rows as a vector has lanes, and one panel of tokens. `g` numbers
    the task's groups. Each chunk of 32 columns is decoded once into registers, and multiplied by every token in turn.
    """
    grid = (*p.panels.grid, lang.ceil_div(p.groups, TASK_GROUPS))
    *outer, first = task_at(grid)
    panel, lanes, block_chunks = p.panels[outer], p.layout.rows, p.format.block // CHUNK
    width, chunks = panel.width, lang.select(panel.live & (panel.width > 0), p.chunks, 0)
    totals, starts = lang.array(F32, TASK_GROUPS * PANEL * lanes), lang.array(lang.capabilities().index, PANEL)
    zeros, chunk_bytes = lang.const(0.0, F32.vector(lanes)), p.format.size * lanes // block_chunks

    def row_group(g: Index) -> Value:
        return first + grid[-1] * g

    def slot(g: Index, token: Index) -> Value:
        return (lang.index(g) * PANEL + token) * lanes

    def q8_start(token: Value) -> Value:
        return starts[token] if p.q8.panel == 1 else p.locate(panel, token)[0]  # adjacent tokens need no list

    indices = _CodebookIndices(p.format, lanes) if isinstance(p.format, Codebook) else None

    def stored(g: Index, chunk: Value) -> StoredBlock:
        return p.block(panel, row_group(g), lang.ramp(0, lanes), chunk)

    def decode(g: Index, first_chunk: Value, part: Value) -> WeightChunk:
        block = stored(g, first_chunk)
        upcoming = block.start + part * chunk_bytes + (2 * p.format.size * lanes + PREFETCH_BYTES)
        for line in range(0, max(chunk_bytes - 8, 1), CACHE_LINE):  # up to 8 more bytes are not worth a prefetch
            p.w.buffer.prefetch(upcoming + line)
        return WeightChunk(p.format, block, part, indices.codes(g) if indices else None)

    def gemm_step(decoded: WeightChunk, g: Index, at: Value) -> None:
        """Adds one chunk for every token. Token t's float work overlaps t + 1's integer work, or it would stall."""

        def scale(token: Value) -> None:
            place, dots = lang.ramp(slot(g, token), lanes), [each.value for each in pending]
            totals[place] = decoded.add_scaled(totals[place], dots, p.x, q8_start(token) + at)

        pending = [lang.Var(each) for each in decoded.int_dots(p.x, q8_start(lang.index(0)) + at)]
        with lang.loop(width - 1) as token:
            following = [lang.in_order(each) for each in decoded.int_dots(p.x, q8_start(token + 1) + at)]
            scale(token)
            for variable, dot in zip(pending, following, strict=True):
                variable.value = dot
        scale(width - 1)

    def gemm_step_i8mm(decoded: WeightChunk, g: Index, at: Value) -> None:
        """`gemm_step` for two tokens at a time."""
        with lang.loop(0, width // 2 * 2, 2) as token:
            a, b = (lang.ramp(slot(g, token + t), lanes) for t in range(2))
            places = [q8_start(token + t) + at for t in range(2)]
            totals[a], totals[b] = decoded.accumulate_pair([totals[a], totals[b]], p.x, places)
        with lang.loop(width // 2 * 2, width) as token:
            last = lang.ramp(slot(g, token), lanes)
            totals[last] = decoded.accumulate(totals[last], p.x, q8_start(token) + at)

    def gemv(groups: Sequence[Index]) -> None:
        """Whole rows for a single token, whose sums stay in registers."""
        sums, start = [lang.Var(zeros) for _ in groups], p.locate(panel, 0)[0]
        with lang.loop(0, chunks, block_chunks) as block:
            if indices:
                indices.compute(groups[0], stored(groups[0], block))
            with lang.cases(block_chunks) as part:
                place, in_flight = start + (block + part) * p.q8.size, []
                for g in groups:  # as in `gemm_step`, all integer work is issued before the float work
                    decoded = decode(g, block, part)
                    in_flight.append((decoded, [lang.in_order(each) for each in decoded.int_dots(p.x, place)]))
                for total, (decoded, dots) in zip(sums, in_flight, strict=True):
                    total.value = decoded.add_scaled(total.value, dots, p.x, place)
        for g, total in zip(groups, sums, strict=True):
            totals[lang.ramp(slot(g, 0), lanes)] = total.value

    one_token = width.eq(1)
    if not indices:
        with lang.when(one_token):
            gemv(range(TASK_GROUPS))
    with lang.loop(TASK_GROUPS) as g, lang.when(row_group(g) < p.groups):
        if indices:  # a codebook leaves too few registers for two groups at once
            with lang.when(one_token):
                gemv([g])
        with lang.when(~one_token):
            stride = p.locate(panel, 0)[1]
            with lang.loop(width) as token:
                totals[lang.ramp(slot(g, token), lanes)] = zeros
                starts[token] = p.locate(panel, token)[0]
            with lang.loop(0, chunks, block_chunks) as block:
                if indices:
                    indices.compute(g, stored(g, block))
                with lang.loop(block_chunks) as part:
                    gemm = gemm_step_i8mm if lang.has("dot_pair") else gemm_step
                    gemm(decode(g, block, part), g, (block + part) * stride)
        with lang.loop(width) as token:
            column = p.first_row(panel, row_group(g))
            _store_results(p.out, p.epilogue, panel.target(token), column, lanes, totals, slot(g, token))


def dense(output: Source, epilogue: Source, weights: Source, inputs: Source, plan: Source | None = None) -> None:
    """(..., M, K) times (..., N, K), of any types through any views, in f32. A vector's lanes run along K."""
    out, w, x = View(output, writable=True), Operand(weights), Operand(inputs)
    in_blocks = weights.dtype.block > 1
    size = DECODED_TOKENS if in_blocks else DENSE_TOKENS
    panels, rows = panels_of(out, w, x, plan, size), out.shape[-1]
    *at, row_group = task_at((*panels.grid, lang.ceil_div(rows, DENSE_ROWS)))
    panel, first = panels[at], row_group * DENSE_ROWS
    results, depth = lang.array(F32, max(size, PANEL) * DENSE_ROWS), lang.select(panel.live, w.shape[-1], 0)

    def stored(row: Value) -> Row:
        return w.row((*panel.matrix, lang.minimum(first + row, rows - 1)))

    def multiply(w_row: Callable[[Value], Row], start: Value, steps: Value) -> None:
        # The tile's sums, a vector for each token and one of weights take 16 or 31 registers.
        tile_rows, tile_tokens = 4, 6 if lang.capabilities().registers >= 32 else 3
        tiled = panel.width // tile_tokens * tile_tokens
        for begin, end, step in ((lang.index(0), tiled, tile_tokens), (tiled, panel.width, 1)):
            with lang.loop(begin, end, step) as token:
                x_rows = [x.row(panel.source(token + t)).part(start, steps) for t in range(step)]
                with lang.loop(0, lang.minimum(rows - first, DENSE_ROWS), tile_rows) as row:
                    for (i, t), total in _dots([w_row(row + i) for i in range(tile_rows)], x_rows, steps).items():
                        slot = (token + t) * DENSE_ROWS + row + i
                        results[slot] = lang.select(start > 0, results[slot] + total, total)

    if not in_blocks:
        multiply(stored, lang.index(0), depth)
    else:
        with lang.loop(0, lang.maximum(depth, 1), DECODED_DEPTH) as start:
            steps, copy = lang.minimum(depth - start, DECODED_DEPTH), lang.array(U32, DENSE_ROWS * DECODED_DEPTH)
            with lang.loop(DENSE_ROWS) as row:
                lanes = CHUNK if steps.multiple % CHUNK == 0 else lang.capabilities().lanes
                bits = stored(row).part(start, steps).bits
                lang.strips(0, steps, lanes, bits, lambda k, value: copy.__setitem__(k + row * DECODED_DEPTH, value))
            multiply(lambda row: Row(steps, w.type, lambda k: copy[k + row * DECODED_DEPTH]), start, steps)
    with lang.loop(panel.width) as token:
        _store_results(out, Operand(epilogue), panel.target(token), first, DENSE_ROWS, results, token * DENSE_ROWS)


def _dots(w_rows: list[Row], x_rows: list[Row], size: Value) -> dict[tuple[int, int], Value]:
    """The dot product of every pair of rows."""
    lanes = lang.capabilities().lanes
    whole = size if size.multiple % lanes == 0 else size // lanes * lanes
    pairs = [(i, t) for i in range(len(w_rows)) for t in range(len(x_rows))]

    def accumulate(firsts: list[Value], begin: Value, end: Value, step: int) -> list[Value]:
        sums = [lang.Var(first) for first in firsts]
        with lang.loop(begin, end, step) as column:
            at = lang.ramp(column, step)
            xs = [row.f32(at) for row in x_rows]
            for (i, t), total in zip(pairs, sums, strict=True):
                total.value = lang.fma(w_rows[i].f32(at), xs[t], total.value)
        return [lang.across_lanes(total.value, operator.add) for total in sums]

    totals = accumulate([lang.const(0.0, F32.vector(lanes))] * len(pairs), lang.index(0), whole, lanes)
    return dict(zip(pairs, totals if whole is size else accumulate(totals, whole, size, 1), strict=True))


def outer(output: Source, epilogue: Source, weights: Source, inputs: Source) -> None:
    """`dense` for weights stored as (..., K, M). A vector's lanes run along M, so nothing has to be transposed."""
    out, w, x, caps = View(output, writable=True), Operand(weights), Operand(inputs), lang.capabilities()
    panels, (depth, rows) = Panels(out, w, x, OUTER_TOKENS), w.shape[-2:]
    *at, row_group = task_at((*panels.grid, lang.ceil_div(rows, OUTER_ROWS)))
    panel, first = panels[at], row_group * OUTER_ROWS
    columns = lang.minimum(rows - first, OUTER_ROWS)
    strip = caps.lanes * caps.registers // 8  # a tile is 6 tokens' strips
    results, copy = lang.array(F32, OUTER_TOKENS * OUTER_ROWS), lang.array(F32, OUTER_DEPTH * OUTER_ROWS)
    zeros, tiled = lang.const(0.0, F32.vector(strip)), panel.width // 6 * 6

    def place(k: Value, column: Value) -> Value:
        return (column // strip * OUTER_DEPTH + k) * strip + column % strip

    with lang.loop(0, lang.maximum(depth, 1), OUTER_DEPTH) as start:
        steps = lang.minimum(depth - start, OUTER_DEPTH)
        with lang.loop(steps) as k:
            row = w.row((*panel.matrix, start + k))
            copy[place(k, lang.ramp((columns - 1) // strip * strip, strip))] = zeros  # a subnormal there would be slow
            lang.strips(
                0, columns, caps.lanes, lambda j: row.f32(j + first), lambda j, v: copy.__setitem__(place(k, j), v)
            )
        for begin, end, step in ((lang.index(0), tiled, 6), (tiled, panel.width, 1)):
            with lang.loop(begin, end, step) as token, lang.loop(0, columns, strip) as column:
                x_rows = [x.row(panel.source(token + t)) for t in range(step)]
                slots = [lang.ramp((token + t) * OUTER_ROWS + column, strip) for t in range(step)]
                sums = [lang.Var(lang.select(start.eq(0), zeros, results[slot])) for slot in slots]
                with lang.loop(steps) as k:
                    line = copy[place(k, lang.ramp(column, strip))]
                    for x_row, total in zip(x_rows, sums, strict=True):
                        total.value = lang.fma(x_row.f32(start + k), line, total.value)
                for slot, total in zip(slots, sums, strict=True):
                    results[slot] = total.value
    with lang.loop(panel.width) as token:
        _store_results(out, Operand(epilogue), panel.target(token), first, OUTER_ROWS, results, token * OUTER_ROWS)
