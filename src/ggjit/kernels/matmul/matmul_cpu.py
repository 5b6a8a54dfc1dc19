"""Matmul on a CPU: `Dense` and `outer`, in f32, for all weights but the repacked ones of packed_cpu.py.

A token's sums are added in the same order in any batch, so its results are bit-identical however it is batched.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ggjit import dtypes, lang
from ggjit.kernels.core.grid import count, task_at
from ggjit.kernels.core.operands import Operand, Row, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK
from ggjit.kernels.matmul.panels import PANEL, panels_of
from ggjit.lang import F32, U32, Capabilities, Index, Value

# `Dense` sums this many columns at a time: not a power of two, so that copied rows fall in different cache sets.
DEPTH = 1056
TILE_ROWS = 4  # by 3 or 6 tokens: the sums, a vector for each token and one of weights take 16 or 31 registers
FEW_TOKENS, MANY_TOKENS = 24, 192  # in a task that reads weights where they lie, and in one that first copies them
FEWEST_ROWS, FEWEST_TASKS = 16, 32
OUTER_ROWS, OUTER_TOKENS, OUTER_DEPTH = 64, 96, 128  # a task of `outer`; its copy of rows x depth weights is 32 KiB


def store_results(
    output: View, epilogue: Operand, outer: Sequence[Value], first: Value, rows: Index, results: lang.Array, at: Value
) -> None:
    """Applies the epilogue to one token's `rows` results at `results[at]`, and stores them from column `first` on."""
    row = epilogue.carrying(lambda column: results[column - first + at]).row(outer)
    start, stop = lang.maximum(first, 0), lang.minimum(first + rows, output.shape[-1])
    lang.strips(start, stop, lang.capabilities().lanes, row.bits, lambda j, bits: output.store_bits((*outer, j), bits))


@dataclass(frozen=True)
class Dense:
    """(..., M, K) times (..., N, K), of any types through any views, in f32. A vector's lanes run along K.

    For a few tokens, the rows of a tile stream from memory. For more, the weights are first `copied` to f32.
    """

    copied: bool
    rows: int  # the most in a task
    prefetch: int = 0  # bytes

    def __call__(
        self, output: Source, epilogue: Source, weights: Source, inputs: Source, plan: Source | None = None
    ) -> None:
        out, w, x, caps = View(output, writable=True), Operand(weights), Operand(inputs), lang.capabilities()
        size, rows = MANY_TOKENS if self.copied else FEW_TOKENS, out.shape[-1]
        panels = panels_of(out, w, x, plan, size)
        spread = rows * count(panels.grid) // (FEWEST_TASKS * FEWEST_ROWS) * FEWEST_ROWS
        task_rows = lang.clamp(spread, FEWEST_ROWS, self.rows)
        many = (panels.width > FEW_TOKENS) | (weights.dtype.block > 1)
        *at, group = task_at((*panels.grid, lang.ceil_div(rows, task_rows)), wanted=many if self.copied else ~many)
        panel, first = panels[at], group * task_rows
        results, depth = lang.array(F32, max(size, PANEL) * self.rows), lang.select(panel.live, w.shape[-1], 0)
        # Read where they lie, a tile's rows are this far apart, so that each is followed in memory by the next tile's.
        apart = lang.ceil_div(lang.minimum(rows - first, task_rows), TILE_ROWS)
        tile_tokens = 6 if caps.registers >= 32 else 3
        tiled = panel.width // tile_tokens * tile_tokens
        spans = (lang.index(0), tiled, tile_tokens), (tiled, panel.width, 1)

        def index(row: Value) -> tuple[Value, ...]:
            return (*panel.matrix, lang.minimum(first + row, rows - 1))

        def stored(row: Value) -> Row:
            return w.row(index(row)).part(start, steps)

        def tile(w_row: Callable[[Value], Row], row: Value, token: Value, tokens: int) -> None:
            own = [row * TILE_ROWS + i if self.copied else row + apart * i for i in range(TILE_ROWS)]

            def prefetch(column: Value) -> None:
                for each in own if self.prefetch else ():
                    place = View(weights).place((*index(each), start + column))
                    View(weights).buffer.prefetch(place * weights.dtype.size + self.prefetch)

            x_rows = [x.row(panel.source(token + t)).part(start, steps) for t in range(tokens)]
            run = TILE_ROWS if self.copied else 1  # of adjacent rows
            for t, sums in enumerate(_dots(list(map(w_row, own)), x_rows, steps, prefetch)):
                for i in range(0, TILE_ROWS, run):
                    slot = lang.ramp((token + t) * self.rows + own[i], run)
                    total = lang.shuffle(sums, range(i, i + run))
                    results[slot] = lang.select(start > 0, results[slot] + total, total)

        if self.copied:
            copy = lang.array(U32, self.rows * DEPTH)
            with lang.loop(0, lang.maximum(depth, 1), DEPTH) as start, lang.when(panel.width > 0):
                steps = lang.minimum(depth - start, DEPTH)
                with lang.loop(apart * TILE_ROWS) as row:
                    lanes, source = CHUNK if steps.multiple % CHUNK == 0 else caps.lanes, stored(row)
                    bits = lambda k: source.f32(k).bitcast(U32)  # noqa: E731
                    lang.strips(0, steps, lanes, bits, lambda k, value: copy.__setitem__(k + row * DEPTH, value))
                for begin, end, step in spans:
                    with lang.loop(begin, end, step) as token, lang.loop(apart) as row:
                        tile(lambda own: Row(steps, dtypes.F32, lambda k: copy[k + own * DEPTH]), row, token, step)
        else:
            with lang.loop(apart) as row, lang.loop(0, lang.maximum(depth, 1), DEPTH) as start:
                steps = lang.minimum(depth - start, DEPTH)
                for begin, end, step in spans:
                    with lang.loop(begin, end, step) as token:
                        tile(stored, row, token, step)
        with lang.loop(panel.width) as token:
            store_results(out, Operand(epilogue), panel.target(token), first, task_rows, results, token * self.rows)

    def rivals(self) -> dict[str, Dense]:
        changes = [] if self.copied else [replace(self, prefetch=n) for n in (0, 512, 1536)]
        return {str(each): each for each in (self, *changes, *(replace(self, rows=n) for n in (32, 128)))}


def kernels(caps: Capabilities, weights: Source) -> list[Dense]:
    """The defaults, as measured with AVX-512 and with AVX2."""
    streaming = Dense(False, rows=128, prefetch=1536) if caps.lanes > 8 else Dense(False, rows=32, prefetch=512)
    copying = Dense(copied=True, rows=64)
    return [copying] if weights.dtype.block > 1 else [streaming, copying]


def _dots(w_rows: list[Row], x_rows: list[Row], size: Value, prefetch: Callable[[Value], None]) -> list[Value]:
    """For each of `x_rows`, a vector of its dot products with `w_rows`."""
    lanes = lang.capabilities().lanes
    whole = size if size.multiple % lanes == 0 else size // lanes * lanes
    sums = [[lang.Var(lang.const(0.0, F32.vector(lanes))) for _ in x_rows] for _ in w_rows]
    with lang.loop(0, whole, lanes) as column:
        prefetch(column)
        xs = [row.f32(lang.ramp(column, lanes)) for row in x_rows]
        for row, its in zip(w_rows, sums, strict=True):
            for x, total in zip(xs, its, strict=True):
                total.value = lang.fma(row.f32(lang.ramp(column, lanes)), x, total.value)
    joined = [lang.pack([total.value for total in its]) for its in zip(*sums, strict=True)]
    totals = [lang.Var(lang.across_lanes(each, operator.add, len(w_rows))) for each in joined]
    if whole is not size:
        with lang.loop(whole, size) as column:
            weights = lang.pack([row.f32(column) for row in w_rows])
            for row, total in zip(x_rows, totals, strict=True):
                total.value = lang.fma(weights, row.f32(column), total.value)
    return [total.value for total in totals]


def outer(output: Source, epilogue: Source, weights: Source, inputs: Source, plan: Source | None = None) -> None:
    """`Dense` for weights stored as (..., K, M). A vector's lanes run along M, so nothing has to be transposed."""
    out, w, x, caps = View(output, writable=True), Operand(weights), Operand(inputs), lang.capabilities()
    panels, (depth, rows) = panels_of(out, w, x, plan, OUTER_TOKENS), w.shape[-2:]
    *at, row_group = task_at((*panels.grid, lang.ceil_div(rows, OUTER_ROWS)))
    panel, first = panels[at], row_group * OUTER_ROWS
    columns, depth = lang.minimum(rows - first, OUTER_ROWS), lang.select(panel.live & (panel.width > 0), depth, 0)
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
        store_results(out, Operand(epilogue), panel.target(token), first, OUTER_ROWS, results, token * OUTER_ROWS)
