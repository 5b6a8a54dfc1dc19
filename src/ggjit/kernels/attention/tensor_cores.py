"""Flash attention on a GPU's tensor cores. It reads the f16 paged cache.

A workgroup takes runs of up to ROWS queries (see runs.py). It stages a page at a time, while the next is on its way,
and each warp takes 16 of the queries.
Queries and weights are each the sum of two f16s, scaled to the top of that range, for the accuracy of f32.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

from ggjit import dtypes, lang
from ggjit.kernels.attention import opaque_tiles, paged
from ggjit.kernels.attention.paged import Heads, Problem
from ggjit.kernels.attention.paged_cache import KEY, PAGE, VALUE
from ggjit.kernels.attention.runs import FEW, Run, runs
from ggjit.kernels.attention.scoring import FLOOR, Scoring
from ggjit.kernels.core.grid import has_tiles, unravel
from ggjit.kernels.core.operands import LOWEST, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, I32, U32, WARP, Capabilities, Value
from ggjit.lang.matrices import HALF_TOP, half_scale

ROWS, THREADS = 64, 128
LARGEST = 128  # head size: a warp keeps its queries and its sums in registers
KEY_PITCH = 2 * PAGE + 16  # bytes. Padding puts eight rows in different banks.


def variants(caps: Capabilities, cache: Source, heads: Heads) -> Sequence[Callable[..., None]]:
    """The kernels on matrix tiles, if those suit the device, the cache and the heads."""
    if not has_tiles(caps, "f16") or cache.dtype != dtypes.F16 or heads.size % 16 or heads.size > LARGEST:
        return ()
    return [partial(paged.attend, most_tokens=FEW), opaque_tiles.attend] if caps.tiles else [attend]


def attend(*sources: Source, heads: Heads, scoring: Scoring) -> None:
    problem = Problem(*sources, heads=heads, scoring=scoring)
    with runs(problem, ROWS, THREADS) as run, lang.when(run.rows > 0):
        Workgroup(problem, run).attend()


class Workgroup:
    """Stages the pages of one split in shared memory, for its warps."""

    def __init__(self, problem: Problem, run: Run) -> None:
        self.problem, self.run, self.cache = problem, run, View(problem.cache)
        self.size = size = problem.heads.size
        self.query_pitch, self.value_pitch, self.values_at = 4 * size + 32, 2 * size + 16, size * KEY_PITCH
        self.lows_at = self.values_at + PAGE * self.value_pitch
        # The queries pass through it first. Then it has a page's keys and values, and the queries' low halves.
        nbytes = max(ROWS * self.query_pitch, self.lows_at + ROWS * size * 2)
        self.shared = lang.array(U32, nbytes // 4, "shared").buffer

    def attend(self) -> None:
        run, me = self.run, lang.thread()
        rows, pages, end_page = run.rows, run.pages, run.end_page
        fetched = [lang.Var(vector) for vector in self._fetch(pages[run.first_page])]
        with lang.loop(me // 8, rows, THREADS // 8) as row, lang.without_cooperation():
            query = self.problem.queries[0].row(run.place(row))
            with lang.loop(0, self.size, 8) as d:
                self.shared.store(row * self.query_pitch + (d + me % 8) * 4, query.f32(d + me % 8))
        lang.barrier()
        top = me // WARP * 16
        mine = [top + lang.tile_place()[0] + half for half in (0, 8)]
        warp = Warp(self, [lang.minimum(row, rows - 1) for row in mine])
        with lang.loop(run.first_page, end_page) as page:
            position = page.cast(I32) * PAGE
            lang.barrier()
            self._stage([each.value for each in fetched], run.low - position, run.high - position)
            lang.barrier()
            with lang.when(page + 1 < end_page):
                for each, vector in zip(fetched, self._fetch(pages[page + 1]), strict=True):
                    each.value = vector
            with lang.when(top < rows):
                warp.add_page(position)
        for half, row in enumerate(mine):
            warp.store(half, (run.split, *run.place(row)), row < rows)
        lang.barrier()

    def _pieces(self) -> list[Value]:
        """The runs of 8 elements that this thread moves, of a page's keys or of its values."""
        pieces = PAGE * self.size // 8
        numbers = [lang.thread() + first for first in range(0, pieces, THREADS)]
        return [number % pieces for number in numbers] if pieces % THREADS else numbers

    def _fetch(self, page: Value) -> list[Value]:
        starts = [self.cache.place((page, self.run.key_head, half, 0)) for half in (KEY, VALUE)]
        return [
            self.cache.buffer.load(U32.vector(4), (at + piece * 8) * 2) for at in starts for piece in self._pieces()
        ]

    def _stage(self, vectors: list[Value], low: Value, high: Value) -> None:
        """Values outside the slots from `low` to `high` become zeros: they may be NaNs, which no weight would hide."""
        pieces = self._pieces()
        for piece, keys, values in zip(pieces, vectors, vectors[len(pieces) :], strict=False):
            self.shared.store(piece // (PAGE // 8) * KEY_PITCH + piece % (PAGE // 8) * 16, keys)
            slot, part = unravel(piece, (PAGE, self.size // 8))
            seen = (low <= slot.cast(I32)) & (slot.cast(I32) <= high)
            self.shared.store(slot * self.value_pitch + part * 16 + self.values_at, lang.select(seen, values, 0))

    def tiles(self, start: int, pitch: int, line: int, column: int) -> list[list[Value]]:
        """Of 16 lines and 16 columns of halves, transposed: the tiles for each 8 of those columns."""

        def place(tile: Value, row: Value) -> Value:
            return (tile % 2 * 8 + row) * pitch + tile // 2 * 16 + (start + line * pitch + column * 2)

        words = lang.load_tiles(self.shared, place, transposed=True)
        return [words[:2], words[2:]]


class Warp:
    """The running softmax of 16 queries. A thread has parts of two of them, which it shares with three neighbours."""

    def __init__(self, task: Workgroup, rows: list[Value]) -> None:
        self.task, self.column = task, lang.tile_place()[1]
        self.queries = [task.run.query(row) for row in rows]
        self.scales, pairs = [], []
        for row in rows:
            places = (row * task.query_pitch + self.column * 8 + d * 4 for d in range(0, task.size, 8))
            loaded = [task.shared.load(F32.vector(2), place) for place in places]
            largest = _across_row([abs(pair[i]).bitcast(I32) for pair in loaded for i in range(2)], lang.maximum)
            factor, inverse = half_scale(largest)
            self.scales.append(factor * task.problem.scale)
            pairs.append([_halves(pair * inverse) for pair in loaded])
        lows, self.highs = zip(*_operands(pairs), strict=True)
        self.lows_at = [lang.thread() * 16 + (task.lows_at + step * THREADS * 16) for step in range(len(lows))]
        lang.barrier()
        for at, words in zip(self.lows_at, lows, strict=True):  # registers would not hold them too
            task.shared.store(at, lang.pack(words))
        self.peaks = [lang.Var(lang.const(FLOOR, F32)) for _ in rows]
        self.totals = [lang.Var(lang.const(0.0, F32)) for _ in rows]
        self.sums = [lang.Var(lang.const(0.0, F32.vector(4))) for _ in range(task.size // 8)]

    def add_page(self, position: Value) -> None:
        task, scores = self.task, [lang.const(0.0, F32.vector(4))] * (PAGE // 8)
        lows = (task.shared.load(U32.vector(4), at) for at in self.lows_at)
        queries = ([[low[i] for i in range(4)], high] for low, high in zip(lows, self.highs, strict=True))
        _multiply(scores, queries, partial(task.tiles, 0, KEY_PITCH))
        shrinks, pairs = zip(*(self._weigh(half, scores, position) for half in range(2)), strict=True)
        sums = [each.value * lang.pack([shrinks[i // 2] for i in range(4)]) for each in self.sums]
        _multiply(sums, _operands(pairs), partial(task.tiles, task.values_at, task.value_pitch))
        for each, value in zip(self.sums, sums, strict=True):
            each.value = value

    def _weigh(self, half: int, scores: list[Value], position: Value) -> tuple[Value, list[tuple[Value, Value]]]:
        """By how much a row's earlier sums shrink, and its weights."""
        query = self.queries[half]
        keys = [position + self.column.cast(I32) * 2 + n * 8 + i for n in range(len(scores)) for i in range(2)]
        seen = [(query.first <= key) & (key <= query.last) for key in keys]
        scaled = [each[2 * half + i] * self.scales[half] for each in scores for i in range(2)]
        scoring = partial(self.task.problem.scoring, head=query.head, query=query.position)
        scaled = [scoring(score, key=lang.index(key)) for score, key in zip(scaled, keys, strict=True)]
        masked = [lang.select(is_seen, score, LOWEST) for is_seen, score in zip(seen, scaled, strict=True)]
        peak = lang.maximum(_across_row(masked, lang.maximum), self.peaks[half].value)
        weights = lang.exp(lang.pack(masked) - peak)
        shrink, self.peaks[half].value = lang.exp(self.peaks[half].value - peak), peak
        self.totals[half].value = lang.fma(self.totals[half].value, shrink, lang.across_lanes(weights, operator.add))
        return shrink, [
            _halves(lang.shuffle(weights, [at, at + 1]) * 2.0**HALF_TOP) for at in range(0, weights.lanes, 2)
        ]

    def store(self, half: int, at: tuple[Value, ...], exists: Value) -> None:
        out, size, total = self.task.problem.out, self.task.size, _across_row([self.totals[half].value], operator.add)
        with lang.when(exists):
            for n, each in enumerate(self.sums):
                pair = lang.shuffle(each.value, [2 * half, 2 * half + 1]) * 2.0**-HALF_TOP
                out[*at, lang.ramp(self.column * 2 + n * 8, 2)] = pair
            with lang.when(self.column.eq(0)):
                out[*at, size], out[*at, size + 1] = self.peaks[half].value, total


def _across_row(values: list[Value], combine: lang.Combine) -> Value:
    return lang.across_threads(reduce(combine, values), combine, 4)


def _halves(pair: Value) -> tuple[Value, Value]:
    """Two f32s as a word of f16s, and a word of what those leave out."""
    high = lang.to_half(pair)
    low = lang.to_half(pair - lang.from_half(high))
    return high[0] | high[1] << 16, low[0] | low[1] << 16


def _operands(pairs: Sequence[Sequence[tuple[Value, Value]]]) -> list[list[list[Value]]]:
    """From `_halves` of each 8 columns of the thread's two rows, the low and the high tiles of each 16 columns."""
    return [
        [[row[at + i][part] for i in range(2) for row in pairs] for part in (1, 0)] for at in range(0, len(pairs[0]), 2)
    ]


def _multiply(sums: list[Value], a: Iterable[list[list[Value]]], b: Callable[[int, int], list[list[Value]]]) -> None:
    """Adds to `sums`, one for each 8 columns, `_operands` times the staged matrix whose tiles `b` gives."""
    for step, parts in enumerate(a):
        for first in range(0, len(sums), 2):
            tiles = b(16 * step, 8 * first)
            for part in parts:
                for n, words in enumerate(tiles, first):
                    sums[n] = lang.multiply_tiles("f16", part, words, sums[n])
