"""Flash attention for prompts, on tiles whose layout is hidden, such as Vulkan's. It reads the f16 paged cache.

A softmax needs each score's query and key, so scores and weights pass through shared memory, where tensor_cores.py
keeps them in registers. For each page, the warps share the tiles of scores, a team of threads weighs each row of them,
and the warps share the tiles of sums. Queries and weights are each the sum of two scaled f16s, as they are there.
"""

from __future__ import annotations

import operator

from ggjit import lang
from ggjit.kernels.attention.paged import Heads, Problem
from ggjit.kernels.attention.paged_cache import KEY, PAGE, VALUE
from ggjit.kernels.attention.runs import FEW, Run, runs
from ggjit.kernels.attention.scoring import FLOOR, Scoring
from ggjit.kernels.core.grid import unravel
from ggjit.kernels.core.operands import LOWEST, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, I32, U32, Value
from ggjit.lang.matrices import HALF_TOP, half_scale
from ggjit.lang.tiles import Lines, OpaqueTiles, tiles_of

ROWS, TEAM = 32, 4  # queries in a workgroup, and threads for each. Heads of 128 then fit 32 KiB of shared memory.
THREADS, KEYS = ROWS * TEAM, PAGE // TEAM


def attend(*sources: Source, heads: Heads, scoring: Scoring) -> None:
    problem = Problem(*sources, heads=heads, scoring=scoring)
    with runs(problem, ROWS, THREADS, problem.tokens > FEW) as run:
        task = _Workgroup(problem, run)
        with lang.loop(run.first_page, run.end_page) as number:
            page, position = run.pages[number], number.cast(I32) * PAGE
            task.stage(task.keys, task.fetch(page, KEY))
            lang.barrier()
            values = task.fetch(page, VALUE)
            task.score()
            lang.barrier()
            scores = task.shared.load(F32.vector(KEYS), task.weights.at(task.row, task.lane * (4 * KEYS)))
            task.stage(task.values, values, (run.low - position, run.high - position))
            lang.barrier()
            task.weigh(scores, position)
            lang.barrier()
            task.add_values()
            lang.barrier()
        task.store()


class _Workgroup:
    """A line of queries or of weights has the high halves and then the low ones. It also fits as many f32s."""

    def __init__(self, problem: Problem, run: Run) -> None:
        tiles, size = tiles_of(lang.capabilities(), "f16"), problem.heads.size
        assert isinstance(tiles, OpaqueTiles)
        self.problem, self.run, self.tiles, self.size, self.cache = problem, run, tiles, size, View(problem.cache)
        weights_at = ROWS * tiles.line_bytes(4 * size, 0)
        page_at = weights_at + ROWS * tiles.line_bytes(4 * PAGE, 1)  # a row's factor is by how much its sums shrink
        page_bytes = max(size * tiles.line_bytes(2 * PAGE, 0), PAGE * tiles.line_bytes(2 * size, 0))
        self.shared = shared = lang.array(U32, (page_at + page_bytes) // 4, "shared").buffer
        self.queries, self.weights = Lines(shared, 0, ROWS, 4 * size), Lines(shared, weights_at, ROWS, 4 * PAGE)
        self.keys, self.values = Lines(shared, page_at, size, 2 * PAGE), Lines(shared, page_at, PAGE, 2 * size)
        self.row, self.lane = unravel(lang.thread(), (ROWS, TEAM))
        self.own = lang.maximum(lang.minimum(self.row, run.rows - 1), 0)  # the last query stands in for any beyond
        # Warps lie in a grid. Each takes one row of tiles, and every `across`th tile in it.
        warp, self.across = lang.thread() // lang.capabilities().subgroup, THREADS // lang.capabilities().subgroup
        self.across //= ROWS // tiles.rows
        self.top, self.left = warp // self.across * tiles.rows, warp % self.across * tiles.columns
        self.sums = [(column, lang.Var(tiles.zeros())) for column in self._columns(size)]
        self.peak, self.total = (lang.Var(lang.const(each, F32)) for each in (FLOOR, 0.0))
        self.scale = self._stage_query() * problem.scale

    def _columns(self, count: int) -> list[Value]:
        """Where this warp's tiles start. One past the end stands for the last, and is not stored."""
        return [self.left + first for first in range(0, count, self.across * self.tiles.columns)]

    def _within(self, column: Value, count: int) -> Value:
        is_whole = count % (self.across * self.tiles.columns) == 0
        return column if is_whole else lang.minimum(column // 8, (count - self.tiles.columns) // 8) * 8

    def _stage_halves(self, lines: Lines, first: Value, values: Value) -> None:
        high = lang.to_half(values)
        for start, halves in ((0, high), (lines.nbytes // 2, lang.to_half(values - lang.from_half(high)))):
            words = [halves[at] | halves[at + 1] << 16 for at in range(0, halves.lanes, 2)]
            self.shared.store(lines.at(self.row, first * 2 + start), lang.pack(words))

    def _stage_query(self) -> Value:
        """Returns the power of two that the row has been divided by."""
        mine, largest = lang.array(F32, self.size // TEAM), lang.Var(lang.const(0, I32))
        with lang.without_cooperation():
            query = self.problem.queries[0].row(self.run.place(self.own))
            with lang.loop(self.size // TEAM) as n:
                mine[n] = element = query.f32(self.lane * (self.size // TEAM) + n)
                largest.value = lang.maximum(abs(element).bitcast(I32), largest.value)
        factor, inverse = half_scale(lang.across_threads(largest.value, lang.maximum, TEAM))
        with lang.loop(0, self.size // TEAM, 4) as n:
            self._stage_halves(self.queries, self.lane * (self.size // TEAM) + n, mine[lang.ramp(n, 4)] * inverse)
        return factor

    def _pieces(self) -> list[Value]:
        """The runs of 8 elements that this thread moves, of a page's keys or of its values."""
        pieces = PAGE * self.size // 8
        return [lang.thread() + first for first in range(0, pieces, THREADS)]

    def fetch(self, page: Value, half: int) -> list[Value]:
        start, last = self.cache.place((page, self.run.key_head, half, 0)), PAGE * self.size // 8 - 1
        places = [(start + lang.minimum(piece, last) * 8) * 2 for piece in self._pieces()]
        return [self.cache.buffer.load(U32.vector(4), place) for place in places]

    def stage(self, lines: Lines, vectors: list[Value], seen: tuple[Value, Value] | None = None) -> None:
        """Lines outside `seen` become zeros: they may be NaNs, which no weight would hide."""
        for piece, words in zip(self._pieces(), vectors, strict=True):
            line, part = unravel(piece, (lines.count, lines.nbytes // 16))
            kept = lang.select((seen[0] <= line.cast(I32)) & (line.cast(I32) <= seen[1]), words, 0) if seen else words
            with lang.when(line < lines.count):
                self.shared.store(lines.at(line, part * 16), kept)

    def _add(self, a: Lines, b: Lines, first: lang.Index, columns: list[Value], sums: list[Value]) -> list[Value]:
        """Adds one tile's depth of both halves of `a`, the low one first, times `b`."""
        tiles, starts = self.tiles, (a.nbytes // 2, 0)
        halves = [tiles.load(self.shared, "a", a.at(self.top, first * 2 + start), a.pitch) for start in starts]
        places = [b.at(first, self._within(column, b.nbytes // 2) * 2) for column in columns]
        rights = [tiles.load(self.shared, "b", place, b.pitch) for place in places]
        return [tiles.multiply(halves, [right] * 2, each) for right, each in zip(rights, sums, strict=True)]

    def score(self) -> None:
        for column in self._columns(PAGE):
            with lang.when(column < PAGE):
                scores = lang.Var(self.tiles.zeros())
                with lang.loop(0, self.size, self.tiles.depth) as d:
                    (scores.value,) = self._add(self.queries, self.keys, d, [column], [scores.value])
                self.tiles.store(
                    self.shared, self.weights.at(self.top, column * 4), self.weights.pitch, scores.value, False
                )

    def weigh(self, scores: Value, position: Value) -> None:
        query, keys = self.run.query(self.own), lang.ramp(lang.index(position) + self.lane * KEYS, KEYS)
        seen = (query.first <= keys.cast(I32)) & (keys.cast(I32) <= query.last)
        masked = lang.select(seen, self.problem.scoring(scores * self.scale, query.head, query.position, keys), LOWEST)
        highest = lang.across_threads(lang.across_lanes(masked, lang.maximum), lang.maximum, TEAM)
        peak = lang.maximum(highest, self.peak.value)
        weights, shrink, self.peak.value = lang.exp(masked - peak), lang.exp(self.peak.value - peak), peak
        self.total.value = lang.fma(self.total.value, shrink, lang.across_lanes(weights, operator.add))
        self._stage_halves(self.weights, self.lane * KEYS, weights * 2.0**HALF_TOP)
        with lang.when(self.lane.eq(0)):
            self.tiles.stage(self.weights, self.row, (), [shrink])

    def add_values(self) -> None:
        """Each page starts from zero: a device may always round towards zero, which would bias a long sum."""
        columns, sums = [column for column, _ in self.sums], [self.tiles.zeros()] * len(self.sums)
        for slot in range(0, PAGE, self.tiles.depth):
            sums = self._add(self.weights, self.values, slot, columns, sums)
        (shrinks,) = self.tiles.factors(self.weights, self.top, 1, of_rows=True)
        for (_, total), more in zip(self.sums, sums, strict=True):
            total.value = lang.fma(total.value, shrinks, more)

    def store(self) -> None:
        """The sums take the place of the queries."""
        lang.barrier()
        for column, sums in self.sums:
            with lang.when(column < self.size):
                self.tiles.store(
                    self.shared, self.queries.at(self.top, column * 4), self.queries.pitch, sums.value, False
                )
        lang.barrier()
        out, at = self.problem.out, (self.run.split, *self.run.place(self.row))
        total = lang.across_threads(self.total.value, operator.add, TEAM)
        with lang.when(self.row < self.run.rows):
            with lang.loop(self.lane * 4, self.size, TEAM * 4) as d:
                results = self.shared.load(F32.vector(4), self.queries.at(self.row, d * 4))
                out[*at, lang.ramp(d, 4)] = results * 2.0**-HALF_TOP
            with lang.when(self.lane.eq(0)):
                out[*at, self.size], out[*at, self.size + 1] = self.peak.value, total
        lang.barrier()
