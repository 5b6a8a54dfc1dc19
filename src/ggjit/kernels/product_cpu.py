"""Matrix products on a CPU. A token's sums are taken in one order, however many tokens share the call."""

import operator
from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat
from ggjit.kernels.activations import CHUNK, PANEL, Weights, records_for
from ggjit.kernels.grid import count, unravel
from ggjit.kernels.operands import Operand, Row, View
from ggjit.kernels.sources import Source
from ggjit.lang import F32, Value

CACHE_LINE = 64
PREFETCH = 2048  # bytes ahead: about what memory delivers during one access's latency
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
    assert isinstance(format, BlockFormat) and layout is not None
    records, lanes, (tokens, rows) = records_for(format, layout), layout.rows, out.shape
    grid = (lang.ceil_div(tokens, PANEL), lang.ceil_div(rows, lanes))
    panel, group = unravel(lang.tasks(count(grid)), grid)
    start = panel * PANEL
    width = lang.minimum(tokens - start, PANEL)
    chunks, totals = format.block // CHUNK, lang.array(F32, PANEL * lanes)
    zeros, lines = lang.const(0.0, F32.vector(lanes)), -(-format.size * lanes // CACHE_LINE)

    def decode(number: Value, chunk: int) -> Weights:
        block = dtypes.woven_block(w.buffer, format, layout, group, lang.ramp(0, lanes), number)
        for line in range(chunk, lines, chunks):
            w.buffer.prefetch(block.start + PREFETCH + line * CACHE_LINE)
        return Weights(format, block, chunk)

    with lang.when(width.eq(1)):  # generation: the sum stays in a register
        total = lang.Var(zeros)
        with lang.loop(layout.columns // format.block) as number:
            for chunk in range(chunks):
                at = records.address(start, 1, number * chunks + chunk, 0)
                total.value = decode(number, chunk).add_product(total.value, x, at)
        totals[lang.ramp(0, lanes)] = total.value
    with lang.otherwise():
        with lang.loop(width) as token:
            totals[lang.ramp(token * lanes, lanes)] = zeros
        with lang.loop(layout.columns // format.block) as number:
            for chunk in range(chunks):
                decoded = decode(number, chunk)
                with lang.loop(width) as token:
                    mine = lang.ramp(token * lanes, lanes)
                    at = records.address(start, width, number * chunks + chunk, token)
                    totals[mine] = decoded.add_product(totals[mine], x, at)
    with lang.loop(width) as token:
        _finish(out, Operand(epilogue), (start + token,), group * lanes, lanes, totals, token * lanes)


def matrix_of(operand: Operand, batch: Sequence[Value], sizes: Sequence[Value]) -> list[Value]:
    """The operand's batch indices for the output's: each of its matrices serves a run of the output's."""
    return [i // (size // own) for i, size, own in zip(batch, sizes, operand.shape, strict=False)]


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
