"""Matmul of a few tokens on a GPU, like ggml's MMVQ, and portable kernels that need no shared memory."""

import operator
from functools import partial

from ggjit import lang
from ggjit.kernels.core.grid import finish, per_thread, workgroup_size
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK, PackedMatmul
from ggjit.kernels.matmul.panels import PANEL, panels_of
from ggjit.kernels.matmul.prefetch import Prefetch, chunk_range
from ggjit.kernels.matmul.vec_dot import decode_chunk
from ggjit.lang import F32, Value

ROWS = 32  # in a repacked row group: one for each thread of a warp, so loads are coalesced
FEW_TOKENS = 8  # up to here threads split each row's columns; more tokens share tiles in shared memory
TOKENS_AT_ONCE = 4  # that share one decoding of the weights in `gemv`
PREFETCH_BYTES = 160  # of weights that a thread of `gemv` holds: more would leave registers for fewer threads
FEW_ROWS = 2048  # below this, a task of `gemv` takes 8 rows and not 16, to make enough tasks


def batch_size(
    output: Source, _epilogue: Source, weights: Source, _inputs: Source, plan: Source | None = None
) -> Value:
    """The tokens that a matrix multiplies. For experts it is their mean, and at least 2 if there are several tokens."""
    if plan is None:
        return Operand(output).shape[-2]
    tokens, slots, _ = Operand(output).shape
    return lang.maximum(lang.minimum(tokens, 2), lang.minimum(tokens * slots // Operand(weights).shape[0], tokens))


def gemv(batches: range, *sources: Source) -> None:
    """For batch sizes in `batches`. A task takes part of a row group, so that a few thousand rows fill a large GPU.

    Each thread takes runs of adjacent chunks of one row, and issues all of a run's loads together.
    """
    p, threads, batch = PackedMatmul(*sources), workgroup_size(), batch_size(*sources)
    rows = ROWS // 4 if (p.rows.known or FEW_ROWS) < FEW_ROWS else ROWS // 2
    block, panel = p.panels.task(p.groups * (ROWS // rows), threads, (batch >= batches.start) & (batch < batches.stop))
    at_once = 1 if 1 in batches else TOKENS_AT_ONCE
    longest = min(p.chunks * rows // threads, PREFETCH_BYTES * p.format.block // (p.format.size * CHUNK), 8 // at_once)
    longest = longest if p.chunks <= 8 * threads // rows else min(longest, 4)  # two runs may be held at once
    me, run = lang.thread(), max(size for size in (1, 2, 4, 8) if p.chunks % size == 0 and size <= max(longest, 1))
    group, row = block * rows // ROWS, block * rows % ROWS + me % rows
    column, partial_sums = p.first_row(panel, group) + row, lang.array(F32, at_once * threads, "shared")
    decode, mine, step = partial(decode_chunk, p.format), me // rows * run, threads // rows * run
    with lang.loop(0, panel.width, at_once) as token:
        inputs = [p.locate(panel, lang.minimum(token + n, panel.width - 1)) for n in range(at_once)]
        totals = [lang.Var(lang.const(0.0, F32)) for _ in inputs]
        prefetched = Prefetch(partial(p.block, panel, group, row), decode, chunk_range(mine, run, p.chunks))
        with lang.loop(mine, lang.select(panel.live, p.chunks, 0), step) as first:
            blocks = prefetched.take()
            if step < p.chunks:  # AMD's compiler cannot tell, and would keep registers for a second run
                with lang.when(first + step < p.chunks):
                    prefetched.fetch(chunk_range(first + step, run, p.chunks))
            for i, stored in enumerate(blocks):
                weights = decode(stored, first + i)
                for total, (start, stride) in zip(totals, inputs, strict=True):
                    total.value = weights.accumulate(total.value, p.x, start + (first + i) * stride)
        for n, total in enumerate(totals):
            partial_sums[n * threads + me] = total.value
        lang.barrier()
        ready = lang.select((column >= 0) & (column < p.rows), lang.minimum(panel.width - token, at_once), 0)
        with lang.loop(me // rows, ready, threads // rows) as own:
            one, *others = (partial_sums[own * threads + me % rows + at] for at in range(0, threads, rows))
            finish(p.out, panel.target(token + own), column, p.epilogue, sum(others, one))
        lang.barrier()


GEMVS = partial(gemv, range(1, 2)), partial(gemv, range(2, FEW_TOKENS + 1))


def dense_gemv(*sources: Source, wanted: Value | None = None) -> None:
    """(..., M, K) times (..., N, K), of any types through any views. A team of ROWS threads reads along each row."""
    out, (after, w, x) = View(sources[0], writable=True), map(Operand, sources[1:4])
    panels, rows, threads = panels_of(out, w, x, (*sources, None)[4]), out.shape[-1], workgroup_size()
    wanted = batch_size(*sources) <= FEW_TOKENS if wanted is None else wanted
    group, panel = panels.task(lang.ceil_div(rows, threads // ROWS), threads, wanted)
    row, lane = group * (threads // ROWS) + lang.thread() // ROWS, lang.thread() % ROWS
    # A thread reads 16 bytes or more where a model's sizes allow it.
    run = 8 if w.shape[-1].multiple % 8 == 0 and w.source.dtype.block == 1 else 1
    with lang.loop(panel.width) as token:
        total, own = lang.Var(lang.const(0.0, F32.vector(run))), x.row(panel.source(token))
        with lang.loop(lane * run, lang.select((row < rows) & panel.live, w.shape[-1], 0), ROWS * run) as k:
            some = lang.ramp(k, run)
            total.value = lang.fma(w.row((*panel.matrix, row)).f32(some), own.f32(some), total.value)
        result = lang.across_threads(lang.across_lanes(total.value, operator.add), operator.add, ROWS)
        with lang.when((row < rows) & lane.eq(0)):
            finish(out, panel.target(token), row, after, result)
        lang.barrier()  # without it PoCL merges that branch with what follows, and has every thread take it


def packed_portable(p: PackedMatmul) -> None:
    with per_thread((*p.panels.grid, PANEL, p.groups, ROWS)) as (*at, token, group, row):
        panel = p.panels[at]
        column = p.first_row(panel, group) + row
        with lang.when((token < panel.width) & (column >= 0) & (column < p.rows)):
            total, (start, stride) = lang.Var(lang.const(0.0, F32)), p.locate(panel, token)
            with lang.loop(lang.select(panel.live, p.chunks, 0)) as chunk:
                decoded = decode_chunk(p.format, p.block(panel, group, row, chunk), chunk)
                total.value = decoded.accumulate(total.value, p.x, start + chunk * stride)
            finish(p.out, panel.target(token), column, p.epilogue, total.value)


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
