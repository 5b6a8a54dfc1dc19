"""Matrix products on a CPU. A token's sums are taken in one order, however many tokens share the call."""

import operator
from collections.abc import Callable, Sequence

from ggjit import lang
from ggjit.dtypes import StoredBlock
from ggjit.dtypes.codebooks import Codebook
from ggjit.kernels.core.grid import count, unravel
from ggjit.kernels.core.operands import Operand, Row, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK, Codes, PackedProduct, Weights
from ggjit.kernels.matmul.panels import PANEL, Panels, panels_of
from ggjit.lang import F32, U32, Index, Value

CACHE_LINE = 64
PREFETCH = 512  # bytes, and two blocks: about what memory delivers during one access's latency. Twice that is slower.
STREAMS = 2  # distant runs of rows that a task reads side by side: one alone gets about 12% less bandwidth
DENSE_ROWS, DENSE_PANEL = 16, 24  # a task of the dense product; both tiles below divide it
DECODED_PANEL, DECODED_DEPTH = 96, 1056  # for block formats, which it decodes once; no power of two, to spread the rows
OUTER_ROWS, OUTER_PANEL, OUTER_DEPTH = 64, 96, 128  # a task of the outer product, and the part of K that it copies


def _finish(
    output: View, epilogue: Operand, outer: Sequence[Value], first: Value, rows: int, results: lang.Array, at: Value
) -> None:
    """Stores one token's `rows` results, which start at `results[at]` and are for the columns from `first` on."""
    row = epilogue.carrying(lambda column: results[column - first + at]).row(outer)
    start, stop = lang.maximum(first, 0), lang.minimum(first + rows, output.shape[-1])
    lang.strips(start, stop, lang.capabilities().lanes, row.bits, lambda j, bits: output.store_bits((*outer, j), bits))


class _Points:
    """The numbers of a whole block's points in a codebook, worked out as vectors and then read one by one.

    Reading them straight after they are stored would stall, and take twice as long.
    """

    def __init__(self, format: Codebook, lanes: int) -> None:
        self._format, self._lanes, self._count = format, lanes, format.block // 4 // format.quads
        self._numbers = lang.array(U32, STREAMS * self._count * lanes)

    def _first(self, stream: Index, quad: Value) -> Value:
        return (quad // self._format.quads + lang.index(stream) * self._count) * self._lanes

    def find(self, stream: Index, block: StoredBlock) -> None:
        for quad in map(lang.index, range(0, self._format.block // 4, self._format.quads)):
            self._numbers[lang.ramp(self._first(stream, quad), self._lanes)] = self._format.point(block, quad)

    def codes(self, stream: Index) -> Codes:
        table, words = self._format.words(), list[Value]()

        def codes(block: StoredBlock, quad: Value) -> Value:
            if (quad % self._format.quads).known == 0:
                first = self._first(stream, quad)
                words.append(lang.pack([table[self._numbers[first + lane]] for lane in range(self._lanes)]))
            return self._format.codes_from(words[-1], block, quad)

        return codes


def packed(p: PackedProduct) -> None:
    """A vector's lanes are rows, so no lanes are ever summed.

    A block is decoded once into registers, and a panel of tokens streams past it.
    """
    grid = (*p.panels.grid, lang.ceil_div(p.groups, STREAMS))
    *outer, first = unravel(lang.tasks(count(grid)), grid)
    panel, lanes, per_block = p.panels[outer], p.layout.rows, p.format.block // CHUNK
    width, chunks = panel.width, lang.select(panel.live & (panel.width > 0), p.chunks, 0)
    totals, starts = lang.array(F32, STREAMS * PANEL * lanes), lang.array(lang.capabilities().index, PANEL)
    zeros, chunk_bytes = lang.const(0.0, F32.vector(lanes)), p.format.size * lanes // per_block

    def group(stream: Index) -> Value:
        return first + grid[-1] * stream

    def slot(stream: Index, token: Index) -> Value:
        return (lang.index(stream) * PANEL + token) * lanes

    def record(token: Value) -> Value:
        return starts[token] if p.records.panel == 1 else p.locate(panel, token)[0]  # adjacent tokens need no list

    points = _Points(p.format, lanes) if isinstance(p.format, Codebook) else None

    def stored(stream: Index, chunk: Value) -> StoredBlock:
        return p.block(panel, group(stream), lang.ramp(0, lanes), chunk)

    def decode(stream: Index, first_chunk: Value, part: Value) -> Weights:
        block = stored(stream, first_chunk)
        ahead = block.start + part * chunk_bytes + (2 * p.format.size * lanes + PREFETCH)
        for line in range(0, max(chunk_bytes - 8, 1), CACHE_LINE):  # a few bytes more are not worth another
            p.w.buffer.prefetch(ahead + line)
        return Weights(p.format, block, part, points.codes(stream) if points else None)

    def in_turn(decoded: Weights, stream: Index, at: Value) -> None:
        """A token's sums are scaled while the next one's are being made. Else waiting floats clog the processor."""

        def scale(token: Value) -> None:
            place, dots = lang.ramp(slot(stream, token), lanes), [each.value for each in pending]
            totals[place] = decoded.add_dots(totals[place], dots, p.x, record(token) + at)

        pending = [lang.Var(each) for each in decoded.dots(p.x, record(lang.index(0)) + at)]
        with lang.loop(width - 1) as token:
            following = [lang.in_order(each) for each in decoded.dots(p.x, record(token + 1) + at)]
            scale(token)
            for variable, dot in zip(pending, following, strict=True):
                variable.value = dot
        scale(width - 1)

    def in_pairs(decoded: Weights, stream: Index, at: Value) -> None:
        with lang.loop(0, width // 2 * 2, 2) as token:
            a, b = (lang.ramp(slot(stream, token + t), lanes) for t in range(2))
            places = [record(token + t) + at for t in range(2)]
            totals[a], totals[b] = decoded.add_products([totals[a], totals[b]], p.x, places)
        with lang.loop(width // 2 * 2, width) as token:
            last = lang.ramp(slot(stream, token), lanes)
            totals[last] = decoded.add_product(totals[last], p.x, record(token) + at)

    def generate(streams: Sequence[Index]) -> None:
        """For one token, whose sums stay in registers."""
        sums, start = [lang.Var(zeros) for _ in streams], p.locate(panel, 0)[0]
        with lang.loop(0, chunks, per_block) as block:
            if points:
                points.find(streams[0], stored(streams[0], block))
            with lang.cases(per_block) as part:
                place, each_stream = start + (block + part) * p.records.size, []
                for stream in streams:  # as in `in_turn`, the floats wait until all integers are under way
                    decoded = decode(stream, block, part)
                    each_stream.append((decoded, [lang.in_order(each) for each in decoded.dots(p.x, place)]))
                for total, (decoded, dots) in zip(sums, each_stream, strict=True):
                    total.value = decoded.add_dots(total.value, dots, p.x, place)
        for stream, total in zip(streams, sums, strict=True):
            totals[lang.ramp(slot(stream, 0), lanes)] = total.value

    alone = width.eq(1)
    if not points:
        with lang.when(alone):
            generate(range(STREAMS))
    with lang.loop(STREAMS) as run, lang.when(group(run) < p.groups):
        if points:  # a codebook leaves no registers for two streams
            with lang.when(alone):
                generate([run])
        with lang.when(~alone):
            pitch = p.locate(panel, 0)[1]
            with lang.loop(width) as token:
                totals[lang.ramp(slot(run, token), lanes)] = zeros
                starts[token] = p.locate(panel, token)[0]
            with lang.loop(0, chunks, per_block) as block:
                if points:
                    points.find(run, stored(run, block))
                with lang.loop(per_block) as part:
                    stream_past = in_pairs if lang.has("dot_pair") else in_turn
                    stream_past(decode(run, block, part), run, (block + part) * pitch)
        with lang.loop(width) as token:
            column = p.first_row(panel, group(run))
            _finish(p.out, p.epilogue, panel.target(token), column, lanes, totals, slot(run, token))


def dense(output: Source, epilogue: Source, weights: Source, inputs: Source, plan: Source | None = None) -> None:
    """(..., M, K) times (..., N, K), of any types through any views, in f32. A vector's lanes run along K."""
    out, w, x = View(output, writable=True), Operand(weights), Operand(inputs)
    in_blocks = weights.dtype.block > 1
    size = DECODED_PANEL if in_blocks else DENSE_PANEL
    panels, rows = panels_of(out, w, x, plan, size), out.shape[-1]
    grid = (*panels.grid, lang.ceil_div(rows, DENSE_ROWS))
    *at, group = unravel(lang.tasks(count(grid)), grid)
    panel, first = panels[at], group * DENSE_ROWS
    results, depth = lang.array(F32, max(size, PANEL) * DENSE_ROWS), lang.select(panel.live, w.shape[-1], 0)

    def stored(row: Value) -> Row:
        return w.row((*panel.matrix, lang.minimum(first + row, rows - 1)))

    def multiply(w_row: Callable[[Value], Row], start: Value, steps: Value) -> None:
        # The sums, a vector of each token and one of weights just fill the registers.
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
        _finish(out, Operand(epilogue), panel.target(token), first, DENSE_ROWS, results, token * DENSE_ROWS)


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
    """`dense` for weights that lie as (..., K, M). A vector's lanes run along M, and nothing need be transposed."""
    out, w, x, caps = View(output, writable=True), Operand(weights), Operand(inputs), lang.capabilities()
    panels, (depth, rows) = Panels(out, w, x, OUTER_PANEL), w.shape[-2:]
    grid = (*panels.grid, lang.ceil_div(rows, OUTER_ROWS))
    *at, group = unravel(lang.tasks(count(grid)), grid)
    panel, first = panels[at], group * OUTER_ROWS
    columns, strip = lang.minimum(rows - first, OUTER_ROWS), caps.lanes * caps.registers // 8  # 6 of those fill a tile
    results, copy = lang.array(F32, OUTER_PANEL * OUTER_ROWS), lang.array(F32, OUTER_DEPTH * OUTER_ROWS)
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
        _finish(out, Operand(epilogue), panel.target(token), first, OUTER_ROWS, results, token * OUTER_ROWS)
