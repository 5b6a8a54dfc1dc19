"""Matrix products on a CPU. A token's sums are taken in one order, however many tokens share the call."""

import operator
from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat
from ggjit.kernels.activations import CHUNK, PANEL, Weights, records_for
from ggjit.kernels.grid import count, matrix_of, unravel
from ggjit.kernels.operands import Operand, Row, View
from ggjit.kernels.sources import Source
from ggjit.lang import F32, Index, Value

CACHE_LINE = 64
PREFETCH = 1280  # bytes beyond the current block: about what memory delivers during one access's latency
STREAMS = 2  # distant runs of rows that a task reads side by side: one alone gets about 12% less bandwidth
DENSE_ROWS, DENSE_PANEL = 16, 24  # a task of the dense product; both tiles below divide it


def _finish(
    output: View, epilogue: Operand, outer: Sequence[Value], first: Value, rows: int, results: lang.Array, at: Value
) -> None:
    """Stores one token's `rows` results, which start at `results[at]`, from column `first` on."""
    row = epilogue.carrying(lambda column: results[column - first + at]).row(outer)
    stop = lang.minimum(first + rows, output.shape[-1])
    lang.strips(first, stop, lang.capabilities().lanes, row.bits, lambda j, bits: output.store_bits((*outer, j), bits))


def packed(output: Source, epilogue: Source, weights: Source, activations: Source) -> None:
    """(M, K) repacked weights times N tokens' records. A vector's lanes are rows, so no lanes are ever summed.

    A block is decoded once into registers, and a panel of tokens streams past it.
    """
    out, w, x = View(output, writable=True), View(weights), View(activations).buffer
    format, layout = w.dtype, w.source.layout
    assert isinstance(format, BlockFormat)
    assert layout is not None
    records, lanes, (tokens, rows) = records_for(format, layout), layout.rows, out.shape
    groups = lang.ceil_div(rows, lanes)
    grid = (lang.ceil_div(tokens, PANEL), lang.ceil_div(groups, STREAMS))
    panel, first = unravel(lang.tasks(count(grid)), grid)
    start = panel * PANEL
    width = lang.minimum(tokens - start, PANEL)
    per_block, totals = format.block // CHUNK, lang.array(F32, STREAMS * PANEL * lanes)
    zeros, chunk_bytes = lang.const(0.0, F32.vector(lanes)), format.size * lanes // per_block

    def group(stream: Index) -> Value:
        return first + grid[1] * stream

    def slot(stream: Index, token: Index) -> Value:
        return (lang.index(stream) * PANEL + token) * lanes

    def decode(group: Value, chunk: Value) -> Weights:
        block = dtypes.woven_block(w.buffer, format, layout, group, lang.ramp(0, lanes), chunk // per_block)
        for line in range(0, chunk_bytes, CACHE_LINE):
            w.buffer.prefetch(block.start + chunk % per_block * chunk_bytes + (format.size * lanes + PREFETCH + line))
        return Weights(format, block, chunk % per_block)

    with lang.when(width.eq(1)):  # generation: the sums stay in registers
        sums = [lang.Var(zeros) for _ in range(STREAMS)]
        with lang.loop(layout.columns // CHUNK) as chunk:
            for stream, total in enumerate(sums):
                decoded = decode(lang.minimum(group(stream), groups - 1), chunk)
                total.value = decoded.add_product(total.value, x, records.address(start, 1, chunk, 0))
        for stream, total in enumerate(sums):
            totals[lang.ramp(slot(stream, 0), lanes)] = total.value
    with lang.loop(STREAMS) as run, lang.when(group(run) < groups):
        with lang.when(width > 1):
            with lang.loop(width) as token:
                totals[lang.ramp(slot(run, token), lanes)] = zeros
            with lang.loop(layout.columns // CHUNK) as chunk:
                decoded = decode(group(run), chunk)
                with lang.loop(width) as token:
                    mine = lang.ramp(slot(run, token), lanes)
                    totals[mine] = decoded.add_product(totals[mine], x, records.address(start, width, chunk, token))
        with lang.loop(width) as token:
            _finish(out, Operand(epilogue), (start + token,), group(run) * lanes, lanes, totals, slot(run, token))


def dense(output: Source, epilogue: Source, weights: Source, inputs: Source) -> None:
    """(..., M, K) times (..., N, K), of any types through any views, in f32. A vector's lanes run along K."""
    out, w, x = View(output, writable=True), Operand(weights), Operand(inputs)
    *batches, tokens, rows = out.shape
    grid = (*batches, lang.ceil_div(tokens, DENSE_PANEL), lang.ceil_div(rows, DENSE_ROWS))
    *batch, panel, group = unravel(lang.tasks(count(grid)), grid)
    start, first = panel * DENSE_PANEL, group * DENSE_ROWS
    width = lang.minimum(tokens - start, DENSE_PANEL)
    w_at, x_at = matrix_of(w, batch, batches), matrix_of(x, batch, batches)
    results = lang.array(F32, DENSE_PANEL * DENSE_ROWS)
    # The sums, a vector of each token and one of weights just fill the registers.
    tile_rows, tile_tokens = 4, 6 if lang.capabilities().registers >= 32 else 3
    tiled = width // tile_tokens * tile_tokens
    for begin, end, step in ((lang.index(0), tiled, tile_tokens), (tiled, width, 1)):
        with lang.loop(begin, end, step) as token, lang.loop(0, DENSE_ROWS, tile_rows) as row:
            w_rows = [w.row((*w_at, lang.minimum(first + row + i, rows - 1))) for i in range(tile_rows)]
            x_rows = [x.row((*x_at, start + token + t)) for t in range(step)]
            for (i, t), total in _dots(w_rows, x_rows).items():
                results[(token + t) * DENSE_ROWS + row + i] = total
    with lang.loop(width) as token:
        _finish(out, Operand(epilogue), (*batch, start + token), first, DENSE_ROWS, results, token * DENSE_ROWS)


def _dots(w_rows: list[Row], x_rows: list[Row]) -> dict[tuple[int, int], Value]:
    """The dot product of every pair of rows."""
    lanes, size = lang.capabilities().lanes, w_rows[0].size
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
