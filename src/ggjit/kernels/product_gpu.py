"""Matrix products on a GPU: tuned for few tokens and for many, and a portable form in which threads work alone."""

import operator
from dataclasses import replace

from ggjit import dtypes, lang
from ggjit.dtypes import BlockFormat
from ggjit.kernels.activations import CHUNK, PANEL, Weights, records_for
from ggjit.kernels.grid import alone, count, finish, matrix_of, unravel, workgroup_size
from ggjit.kernels.operands import Operand, View
from ggjit.kernels.sources import Source
from ggjit.lang import F32, U32, Value

ROWS = 32  # that are woven together, and the side of a dense tile: the threads of a warp then read adjacent bytes
FEW = 4  # tokens. Up to here threads divide each row's columns; beyond, tokens share tiles in shared memory.
STAGE = 4  # chunks of a panel's activations that are in shared memory at once
SHARED_BYTES = 12 << 10  # the most that either tuned kernel declares


def suits() -> bool:
    caps = lang.capabilities()
    return caps.workgroup >= ROWS and caps.shared_bytes >= SHARED_BYTES


class _Packed:
    """(M, K) repacked weights times N tokens' records."""

    def __init__(self, output: Source, epilogue: Source, weights: Source, activations: Source) -> None:
        self.out, self.epilogue, self.w = View(output, writable=True), Operand(epilogue), View(weights)
        format, layout = self.w.dtype, self.w.source.layout
        assert isinstance(format, BlockFormat)
        assert layout is not None
        self.format, self.layout, self.x = format, layout, View(activations).buffer
        self.records, self.chunks = records_for(format, layout), layout.columns // CHUNK

    def decode(self, group: Value, row: Value, chunk: Value) -> Weights:
        per_block = self.format.block // CHUNK
        block = dtypes.woven_block(self.w.buffer, self.format, self.layout, group, row, chunk // per_block)
        return Weights(self.format, block, chunk % per_block)

    def partial_sum(self, group: Value, row: Value, token: Value, first: Value, step: int) -> Value:
        total = lang.Var(lang.const(0.0, F32))
        with lang.loop(first, self.chunks, step) as chunk:
            at = self.records.locate(self.out.shape[0], token, chunk)
            total.value = self.decode(group, row, chunk).add_product(total.value, self.x, at)
        return total.value


def packed(*sources: Source) -> None:
    """A workgroup takes ROWS rows for a panel of tokens. Its threads form teams of ROWS, a thread for each row."""
    p, threads = _Packed(*sources), workgroup_size()
    (tokens, rows), teams, size = p.out.shape, threads // ROWS, p.records.size
    grid = (lang.ceil_div(rows, ROWS), lang.ceil_div(tokens, PANEL))  # panels last: neighbours read the same weights
    group, panel = unravel(lang.tasks(count(grid), threads), grid)
    me, start = lang.thread(), panel * PANEL
    team, row, width = me // ROWS, me % ROWS, lang.minimum(tokens - start, PANEL)
    column = group * ROWS + row

    partial = lang.array(F32, threads, "shared")
    with lang.loop(lang.select(width <= FEW, width, 0)) as token:
        partial[me] = p.partial_sum(group, row, start + token, team, teams)
        lang.barrier()
        with lang.when(team.eq(0) & (column < rows)):
            total = sum((partial[row + other * ROWS] for other in range(1, teams)), partial[row])
            finish(p.out, (start + token,), column, p.epilogue, total)
        lang.barrier()

    staged = lang.array(U32, STAGE * PANEL * size // 4, "shared").buffer
    mine = [team + first for first in range(0, PANEL, teams)]
    totals = [lang.Var(lang.const(0.0, F32)) for _ in mine]
    with lang.loop(0, lang.select(width > FEW, p.chunks, 0), STAGE) as first:
        chunks = lang.minimum(p.chunks - first, STAGE)
        with lang.loop(me * 16, chunks * width * size, threads * 16) as at:
            staged.store(at, p.x.load(U32.vector(4), p.records.address(start, width, first, 0) + at))
        lang.barrier()
        with lang.loop(chunks) as chunk:
            decoded = p.decode(group, row, first + chunk)  # between the barriers, `staged` is as good as constant
            for token, each in zip(mine, totals, strict=True):
                at = (chunk * width + lang.minimum(token, width - 1)) * size
                each.value = decoded.add_product(each.value, replace(staged, constant=True), at)
        lang.barrier()
    for token, each in zip(mine, totals, strict=True):
        with lang.when((width > FEW) & (token < width) & (column < rows)):
            finish(p.out, (start + token,), column, p.epilogue, each.value)


def packed_portable(*sources: Source) -> None:
    p = _Packed(*sources)
    with alone(p.out.shape) as (token, row):
        finish(p.out, (token,), row, p.epilogue, p.partial_sum(row // ROWS, row % ROWS, token, lang.index(0), 1))


def dense(output: Source, epilogue: Source, weights: Source, inputs: Source) -> None:
    """(..., M, K) times (..., N, K), of any types through any views. Threads form teams of ROWS, which read along K."""
    out, after, w, x = View(output, writable=True), Operand(epilogue), Operand(weights), Operand(inputs)
    (*batches, tokens, rows), size, threads = out.shape, w.shape[-1], workgroup_size()
    teams, few, zero = threads // ROWS, tokens <= FEW, lang.const(0.0, F32)
    across = lang.select(few, lang.ceil_div(rows, teams), lang.ceil_div(rows, ROWS))
    grid = (*batches, across, lang.select(few, tokens, lang.ceil_div(tokens, ROWS)))
    *batch, group, panel = unravel(lang.tasks(count(grid), threads), grid)
    w_at, x_at = matrix_of(w, batch, batches), matrix_of(x, batch, batches)
    team, lane = lang.thread() // ROWS, lang.thread() % ROWS

    # Few tokens: a team for each row.
    row, total = group * teams + team, lang.Var(zero)
    with lang.loop(lane, lang.select(few & (row < rows), size, 0), ROWS) as k:
        total.value = lang.fma(w.row((*w_at, row)).f32(k), x.row((*x_at, panel)).f32(k), total.value)
    result = lang.across_threads(total.value, operator.add, ROWS)
    with lang.when(few & (row < rows) & lane.eq(0)):
        finish(out, (*batch, panel), row, after, result)
    lang.barrier()  # without it PoCL merges that branch with the loop below, and has every thread take it

    # Many: a square tile, in which a thread has one row for several tokens.
    pitch = ROWS + 1  # so that a column of a tile lies in different banks
    w_tile, x_tile = (lang.array(F32, ROWS * pitch, "shared") for _ in range(2))
    mine = [team + first for first in range(0, ROWS, teams)]
    totals = [lang.Var(zero) for _ in mine]
    with lang.loop(0, lang.select(few, 0, size), ROWS) as first:
        with lang.loop(team, ROWS, teams) as line, lang.when(first + lane < size):
            w_tile[line * pitch + lane] = w.row((*w_at, lang.minimum(group * ROWS + line, rows - 1))).f32(first + lane)
            x_tile[line * pitch + lane] = x.row((*x_at, lang.minimum(panel * ROWS + line, tokens - 1))).f32(
                first + lane
            )
        lang.barrier()
        with lang.loop(lang.minimum(size - first, ROWS)) as k:
            weight = w_tile[lane * pitch + k]
            for token, each in zip(mine, totals, strict=True):
                each.value = lang.fma(weight, x_tile[token * pitch + k], each.value)
        lang.barrier()
    for token, each in zip(mine, totals, strict=True):
        with lang.when(~few & (group * ROWS + lane < rows) & (panel * ROWS + token < tokens)):
            finish(out, (*batch, panel * ROWS + token), group * ROWS + lane, after, each.value)


def dense_portable(output: Source, epilogue: Source, weights: Source, inputs: Source) -> None:
    out, w, x = View(output, writable=True), Operand(weights), Operand(inputs)
    with alone(out.shape) as (*batch, token, row):
        a, b = w.row((*matrix_of(w, batch, out.shape), row)), x.row((*matrix_of(x, batch, out.shape), token))
        total = lang.Var(lang.const(0.0, F32))
        with lang.loop(a.size) as k:
            total.value = lang.fma(a.f32(k), b.f32(k), total.value)
        finish(out, (*batch, token), row, Operand(epilogue), total.value)
