"""Flash attention for prompts, on a GPU without tensor cores. It reads a paged cache of any type.

A workgroup takes runs of queries (see runs.py), and holds them in shared memory. A team of LANES threads takes TILE of
the queries. Each thread scores TILE keys for them, and then sums some dimensions of the values, in registers. Weights
pass between the two steps through shared memory. Keys and values come straight from the cache, whose layout gives a
thread adjacent elements in both steps.

Idle threads run their loops no times, since some drivers mishandle a barrier inside a branch.
"""

import operator
from collections.abc import Sequence

from ggjit import lang
from ggjit.kernels.attention.paged import Heads, Problem
from ggjit.kernels.attention.paged_cache import KEY, PAGE, VALUE
from ggjit.kernels.attention.runs import FEW, Run, runs
from ggjit.kernels.attention.scoring import FLOOR, Scoring
from ggjit.kernels.core.operands import LOWEST
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, I32, Capabilities, Value

TILE, LANES = 4, 16
KEYS = TILE * LANES  # between updates of the softmax
LARGEST = 256  # head size: a thread then has 64 sums
PADDING = 4  # floats after each line in shared memory, so that lines start in different banks
SPARE_BYTES = 6 << 10  # of shared memory, for the reductions and the tokens' ranges


def rows_for(caps: Capabilities, size: int) -> int:
    """How many queries a workgroup takes; 0 if this kernel does not suit the device or the head size."""
    for rows in (32, 16) if size % 4 == 0 and 0 < size <= LARGEST else ():
        floats = rows * (size + PADDING) + KEYS * (rows + PADDING)
        if 4 * floats + SPARE_BYTES <= caps.shared_bytes and rows // TILE * LANES <= caps.workgroup:
            return rows
    return 0


def attend(*sources: Source, heads: Heads, scoring: Scoring) -> None:
    problem, rows = Problem(*sources, heads=heads, scoring=scoring), rows_for(lang.capabilities(), heads.size)
    with runs(problem, rows, rows // TILE * LANES, problem.tokens > FEW) as run:
        tile = _Tile(problem, run, rows)
        tile.stage_queries()
        with lang.loop(run.first_page, run.end_page, KEYS // PAGE) as page:
            lang.barrier()
            tile.softmax(page, tile.scores(page))
            lang.barrier()
            tile.add_values(page)
        tile.store()


class _Tile:
    """A thread's part of a run. Peaks, totals and weights are vectors with a lane for each of its rows."""

    def __init__(self, problem: Problem, run: Run, rows: int) -> None:
        self.problem, self.run, self.size = problem, run, problem.heads.size
        self.source = problem.paged_source(run.pages, run.key_head)
        self.top, self.lane = lang.thread() // LANES * TILE, lang.thread() % LANES
        self.busy = self.top < run.rows
        self.rows = [lang.maximum(lang.minimum(self.top + i, run.rows - 1), 0) for i in range(TILE)]
        self.query_pitch, self.weight_pitch = self.size + PADDING, rows + PADDING
        self.queries = lang.array(F32, rows * self.query_pitch, "shared")
        self.weights = lang.array(F32, KEYS * self.weight_pitch, "shared")
        self.peak, self.total = (lang.Var(lang.const(each, F32.vector(TILE))) for each in (FLOOR, 0.0))
        self.width = 8 if self.size % (8 * LANES) == 0 else 4  # adjacent dimensions of a value in one load
        self.dims = [self.lane * self.width + first for first in range(0, self.size, LANES * self.width)]
        self.sums = [[lang.Var(lang.const(0.0, F32.vector(self.width))) for _ in self.rows] for _ in self.dims]

    def stage_queries(self) -> None:
        """Each team stages its own rows. The last query stands in for any beyond."""
        row, part = self.top + self.lane % TILE, self.lane // TILE
        with lang.when(self.busy), lang.without_cooperation():
            query = self.problem.queries[0].row(self.run.place(lang.minimum(row, self.run.rows - 1)))
            with lang.loop(part * 4, self.size, LANES // TILE * 4) as d:
                values = lang.pack([query.f32(d + i) for i in range(4)])
                self.queries[row * self.query_pitch + d] = values * self.problem.scale

    def scores(self, first_page: Value) -> list[Value]:
        """For each row, a vector of this thread's keys."""
        number, slots = first_page + self.lane * TILE // PAGE, lang.ramp(self.lane * TILE % PAGE, TILE)
        page = self.source.page(lang.minimum(number, self.run.end_page - 1))
        totals = [lang.Var(lang.const(0.0, F32.vector(TILE))) for _ in self.rows]
        with lang.loop(0, lang.select(self.busy & (number < self.run.end_page), self.size, 0), 4) as d:
            decode = self.source.decoder(page, KEY, slots, d)
            keys = [decode(d + i) for i in range(4)]
            for row, total in enumerate(totals):
                query = self.queries[lang.ramp((self.top + row) * self.query_pitch + d, 4)]
                for i, key in enumerate(keys):
                    total.value = lang.fma(query[i], key, total.value)
        return [total.value for total in totals]

    def softmax(self, page: Value, scores: Sequence[Value]) -> None:
        """Each thread keeps its own part of the sums of weights."""
        keys, masked = lang.ramp(page * PAGE + self.lane * TILE, TILE), []
        for own, score in zip(self.rows, scores, strict=True):
            query = self.run.query(own)
            last = lang.minimum(query.last, (self.run.end_page * PAGE - 1).cast(I32))
            seen = (query.first <= keys.cast(I32)) & (keys.cast(I32) <= last)
            masked.append(lang.select(seen, self.problem.scoring(score, query.head, query.position, keys), LOWEST))
        highest = lang.pack([lang.across_lanes(each, lang.maximum) for each in masked])
        peak = lang.maximum(lang.across_threads(highest, lang.maximum, LANES), self.peak.value)
        shrink, self.peak.value = lang.exp(self.peak.value - peak), peak
        self.total.value *= shrink
        for key in range(TILE):
            weights = lang.exp(lang.pack([each[key] for each in masked]) - peak)
            self.weights[(self.lane * TILE + key) * self.weight_pitch + self.top] = weights
            self.total.value += weights
        for sums in self.sums:
            for row, each in enumerate(sums):
                each.value *= shrink[row]

    def add_values(self, first_page: Value) -> None:
        """Slots that no query sees are never read: they may hold NaNs, which no weight would hide."""
        run = self.run
        pages = lang.select(self.busy, lang.minimum(run.end_page - first_page, KEYS // PAGE), 0)
        with lang.loop(pages) as number:
            page, start = self.source.page(first_page + number), (first_page + number) * PAGE
            low, high = lang.index(run.low) - start, lang.index(run.high) - start
            with lang.loop(lang.maximum(low, 0), lang.minimum(high + 1, PAGE)) as slot:
                weights = self.weights[lang.ramp((number * PAGE + slot) * self.weight_pitch + self.top, TILE)]
                for d, sums in zip(self.dims, self.sums, strict=True):
                    dims = lang.ramp(lang.minimum(d, self.size - self.width), self.width)
                    values = self.source.decoder(page, VALUE, slot, dims)(dims)
                    for row, each in enumerate(sums):
                        each.value = lang.fma(weights[row], values, each.value)

    def store(self) -> None:
        out, total = self.problem.out, lang.across_threads(self.total.value, operator.add, LANES)
        for row in range(TILE):
            at = self.run.split, *self.run.place(self.top + row)
            with lang.when(self.top + row < self.run.rows):
                for d, sums in zip(self.dims, self.sums, strict=True):
                    with lang.when(d < self.size):
                        out[*at, lang.ramp(d, self.width)] = sums[row].value
                with lang.when(self.lane.eq(0)):
                    out[*at, self.size], out[*at, self.size + 1] = self.peak.value[row], total[row]
        lang.barrier()
