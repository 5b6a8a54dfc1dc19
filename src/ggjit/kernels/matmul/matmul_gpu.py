"""Matmul on a GPU without tensor cores: GEMV and GEMM in one kernel, and portable kernels with no shared memory."""

import operator
from dataclasses import replace

from ggjit import lang
from ggjit.kernels.core.grid import finish, per_thread, task_at, workgroup_size
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import PackedMatmul
from ggjit.kernels.matmul.panels import PANEL, Panel, panels_of
from ggjit.kernels.matmul.vec_dot import decode_chunk
from ggjit.lang import F32, U32, Value

ROWS = 32  # in a repacked row group and in a dense tile: one for each thread of a warp, so loads are coalesced
GEMV_TOKENS = 4  # up to here threads split each row's columns; more tokens share tiles in shared memory
STAGE = 4  # chunks of a panel's activations that are in shared memory at once
SHARED_BYTES = 12 << 10  # the most that either tuned kernel declares


def suits() -> bool:
    caps = lang.capabilities()
    return caps.workgroup >= ROWS and caps.shared_bytes >= SHARED_BYTES


def _partial_sum(
    p: PackedMatmul, panel: Panel, group: Value, row: Value, token: Value, first: Value, step: int
) -> Value:
    total, (start, stride) = lang.Var(lang.const(0.0, F32)), p.locate(panel, token)
    with lang.loop(first, lang.select(panel.live, p.chunks, 0), step) as chunk:
        decoded = decode_chunk(p.format, p.block(panel, group, row, chunk), chunk)
        total.value = decoded.accumulate(total.value, p.x, start + chunk * stride)
    return total.value


def packed(p: PackedMatmul) -> None:
    """A workgroup takes ROWS rows for a panel of tokens. Its threads form teams of ROWS, a thread for each row."""
    threads = workgroup_size()
    teams, size = threads // ROWS, p.q8.size
    group, *at = task_at((p.groups, *p.panels.grid), threads)  # panels last: neighbours read the same weights
    me, panel = lang.thread(), p.panels[at]
    team, row, width = me // ROWS, me % ROWS, panel.width
    column = p.first_row(panel, group) + row
    exists = (column >= 0) & (column < p.rows)

    # GEMV: the teams split the chunks of each row, and add their partial sums through shared memory.
    partial = lang.array(F32, threads, "shared")
    with lang.loop(lang.select(width <= GEMV_TOKENS, width, 0)) as token:
        partial[me] = _partial_sum(p, panel, group, row, token, team, teams)
        lang.barrier()
        with lang.when(team.eq(0) & exists):
            total = sum((partial[row + other * ROWS] for other in range(1, teams)), partial[row])
            finish(p.out, panel.target(token), column, p.epilogue, total)
        lang.barrier()

    # GEMM: activations are staged in shared memory, and the teams split the tokens.
    staged = lang.array(U32, STAGE * PANEL * size // 4, "shared").buffer
    mine = [team + first for first in range(0, PANEL, teams)]
    totals = [lang.Var(lang.const(0.0, F32)) for _ in mine]
    with lang.loop(0, lang.select((width > GEMV_TOKENS) & panel.live, p.chunks, 0), STAGE) as first:
        chunks = lang.minimum(p.chunks - first, STAGE)
        with lang.loop(me * 16, chunks * width * size, threads * 16) as byte:
            if p.q8.panel == 1:
                source = p.locate(panel, byte // size % width)[0] + (first + byte // size // width) * size + byte % size
            else:
                source = p.locate(panel, 0)[0] + first * width * size + byte
            staged.store(byte, p.x.load(U32.vector(4), source))
        lang.barrier()
        with lang.loop(chunks) as chunk:
            decoded = decode_chunk(p.format, p.block(panel, group, row, first + chunk), first + chunk)
            for token, each in zip(mine, totals, strict=True):  # `staged` does not change between the barriers
                q8_at = (chunk * width + lang.minimum(token, width - 1)) * size
                each.value = decoded.accumulate(each.value, replace(staged, constant=True), q8_at)
        lang.barrier()
    for token, each in zip(mine, totals, strict=True):
        with lang.when((width > GEMV_TOKENS) & (token < width) & exists):
            finish(p.out, panel.target(token), column, p.epilogue, each.value)


def packed_portable(p: PackedMatmul) -> None:
    with per_thread((*p.panels.grid, PANEL, p.groups, ROWS)) as (*at, token, group, row):
        panel = p.panels[at]
        column = p.first_row(panel, group) + row
        with lang.when((token < panel.width) & (column >= 0) & (column < p.rows)):
            total = _partial_sum(p, panel, group, row, token, lang.index(0), 1)
            finish(p.out, panel.target(token), column, p.epilogue, total)


def dense(
    output: Source,
    epilogue: Source,
    weights: Source,
    inputs: Source,
    plan: Source | None = None,
    *,
    wanted: Value | None = None,
    only_few: bool = False,
) -> None:
    """(..., M, K) times (..., N, K), of any types through any views. Threads form teams of ROWS, which read along K.

    Beside a tensor-core kernel, this one runs only for the sizes that are `wanted`. `only_few` leaves out its GEMM.
    """
    out, after, w, x = View(output, writable=True), Operand(epilogue), Operand(weights), Operand(inputs)
    panels, rows, threads = panels_of(out, w, x, plan), out.shape[-1], workgroup_size()
    teams, few, zero = threads // ROWS, panels.tokens <= GEMV_TOKENS, lang.const(0.0, F32)
    if only_few:
        few = lang.const(True, lang.BOOL)
    across = lang.select(few, lang.ceil_div(rows, teams), lang.ceil_div(rows, ROWS))
    group, panel = panels.task(across, threads, wanted)
    team, lane = lang.thread() // ROWS, lang.thread() % ROWS
    size = lang.select(panel.live, w.shape[-1], 0)

    # GEMV: a team for each row, and 16 bytes or more for a thread where a model's sizes allow it.
    run = 8 if w.shape[-1].multiple % 8 == 0 and weights.dtype.block == 1 else 1
    with lang.loop(lang.select(few, panel.width, 0)) as token:
        row, total, own = group * teams + team, lang.Var(lang.splat(zero, run)), x.row(panel.source(token))
        with lang.loop(lane * run, lang.select(row < rows, size, 0), ROWS * run) as k:
            some = lang.ramp(k, run)
            total.value = lang.fma(w.row((*panel.matrix, row)).f32(some), own.f32(some), total.value)
        result = lang.across_threads(lang.across_lanes(total.value, operator.add), operator.add, ROWS)
        with lang.when((row < rows) & lane.eq(0)):
            finish(out, panel.target(token), row, after, result)
        lang.barrier()  # without it PoCL merges that branch with what follows, and has every thread take it

    # GEMM: a square tile, in which a thread has one row for several tokens.
    stride = ROWS + 1  # so that a column of a tile lies in different banks
    w_tile, x_tile = (lang.array(F32, ROWS * stride, "shared") for _ in range(2))
    mine = [team + first for first in range(0, PANEL, teams)]
    totals = [lang.Var(zero) for _ in mine]
    with lang.loop(0, lang.select(few, 0, size), ROWS) as first:
        with lang.loop(team, ROWS, teams) as line, lang.when(first + lane < size):
            w_row = w.row((*panel.matrix, lang.minimum(group * ROWS + line, rows - 1)))
            w_tile[line * stride + lane] = w_row.f32(first + lane)
            x_tile[line * stride + lane] = x.row(panel.source(lang.minimum(line, panel.width - 1))).f32(first + lane)
        lang.barrier()
        with lang.loop(lang.minimum(size - first, ROWS)) as k:
            weight = w_tile[lane * stride + k]
            for token, each in zip(mine, totals, strict=True):
                each.value = lang.fma(weight, x_tile[token * stride + k], each.value)
        lang.barrier()
    for token, each in zip(mine, totals, strict=True):
        with lang.when(~few & (group * ROWS + lane < rows) & (token < panel.width)):
            finish(out, panel.target(token), group * ROWS + lane, after, each.value)


def dense_portable(
    output: Source, epilogue: Source, weights: Source, inputs: Source, plan: Source | None = None
) -> None:
    out, w, x = View(output, writable=True), Operand(weights), Operand(inputs)
    panels = panels_of(out, w, x, plan, 1)
    with per_thread((*panels.grid, out.shape[-1])) as (*at, row):
        panel = panels[at]
        with lang.loop(panel.width) as token:
            a, b, total = w.row((*panel.matrix, row)), x.row(panel.source(token)), lang.Var(lang.const(0.0, F32))
            with lang.loop(lang.select(panel.live, a.size, 0)) as k:
                total.value = lang.fma(a.f32(k), b.f32(k), total.value)
            finish(out, panel.target(token), row, Operand(epilogue), total.value)
