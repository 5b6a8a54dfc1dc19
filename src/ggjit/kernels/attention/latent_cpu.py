"""Attention over the latent cache, with each thread working alone: on a CPU, or as a GPU's last resort.

A task is one split of one token's keys, for a group of heads. It converts a page to f32 once, and that copy is the keys
and then the values of the whole group. Lanes are heads while it scores and softens, and columns while it sums, so
nothing is ever summed across lanes.
"""

import math

from ggjit import lang
from ggjit.kernels.attention.latent import LatentAttention
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.core.grid import alone, has_workgroups
from ggjit.kernels.core.operands import LOWEST, Row, View
from ggjit.kernels.matmul.matmul_cpu import CACHE_LINE
from ggjit.lang import F32, Index, Value

GROUP = 16  # heads: their queries, and their sums, each about fill a first-level cache at a rank of 512
SUMS = 8  # registers that accumulate scores: enough to hide the latency of two multipliers
TILE_HEADS = 4  # that share each load of values


def attend(problem: LatentAttention) -> None:
    group = 1 if has_workgroups() else GROUP
    with alone(problem.grid(group)) as (split, token, team):
        pages, sight = problem.pages(token)
        used, first_page, end_page = sight.split(split, problem.sizes.splits)
        with lang.when(used):
            task = _Task(problem, group)
            task.begin(token, team * group)
            with lang.loop(first_page, end_page) as number:
                page, seen = pages[number], lang.minimum(pages.position + 1 - number * PAGE, PAGE)
                task.convert(page, seen)
                task.score(page, seen, pages[lang.minimum(number + 1, end_page - 1)])
                task.soften(seen)
                task.add_values(page, seen)
            task.store(split, token, team * group)


class _Task:
    """Queries are (width, group), scores (PAGE, group) and sums (group, rank)."""

    def __init__(self, problem: LatentAttention, group: int) -> None:
        self.problem, self.group, self.lanes = problem, group, lang.capabilities().lanes
        self.rank, self.width = problem.sizes.rank, problem.sizes.width
        self.queries, self.scores, self.sums = (lang.array(F32, group * n) for n in (self.width, PAGE, self.rank))
        self.peaks, self.weights, self.shrinks = (lang.array(F32, group) for _ in range(3))
        self.copy = lang.array(F32, PAGE * self.width) if group > 1 else None
        self.tile_keys = max(SUMS * self.lanes // group, 1)

    def heads(self, row: Index = 0) -> Value:
        return lang.ramp(lang.index(row) * self.group, self.group)

    def latent(self, page: Value, seen: Value, slot: Value, column: Value) -> Value:
        return self.copy[column + slot * self.width] if self.copy else self._stored(page, seen, slot).f32(column)

    def _stored(self, page: Value, seen: Value, slot: Value) -> Row:
        return self.problem.cache.row((page, lang.minimum(slot, seen - 1)))

    def begin(self, token: Value, first_head: Value) -> None:
        with lang.loop(self.group) as head:
            for start, row in self.problem.query(token, first_head + head):
                with lang.loop(row.size) as d:
                    self.queries[(d + start) * self.group + head] = row.f32(d) * self.problem.scale
        with lang.loop(self.rank) as column:
            self.sums[self.heads(column)] = lang.const(0.0, F32)
        self.peaks[self.heads()], self.weights[self.heads()] = lang.const(LOWEST, F32), lang.const(0.0, F32)

    def convert(self, page: Value, seen: Value) -> None:
        if copy := self.copy:
            with lang.loop(lang.ceil_div(seen, self.tile_keys) * self.tile_keys) as slot:
                row = self._stored(page, seen, slot)
                lang.strips(0, self.width, self.lanes, row.f32, lambda d, x: copy.__setitem__(d + slot * self.width, x))

    def score(self, page: Value, seen: Value, following: Value) -> None:
        cache = View(self.problem.cache.source)
        with lang.loop(0, seen, self.tile_keys) as first:
            totals = [lang.Var(lang.const(0.0, F32.vector(self.group))) for _ in range(self.tile_keys)]
            ahead, pace = cache.place((following, first, 0)) * cache.dtype.size, self.tile_keys * cache.dtype.size
            run = math.gcd(self.width, max(CACHE_LINE // pace, 1))
            with lang.loop(0, self.width, run) as start:
                cache.buffer.prefetch(ahead + start * pace)  # the next page arrives as fast as this one is scored
                for d in (start + step for step in range(run)):
                    queries = self.queries[self.heads(d)]
                    for key, total in enumerate(totals):
                        total.value = lang.fma(queries, self.latent(page, seen, first + key, d), total.value)
            for key, total in enumerate(totals):
                self.scores[self.heads(first + key)] = total.value

    def soften(self, seen: Value) -> None:
        before = self.peaks[self.heads()]
        peak = lang.Var(before)
        with lang.loop(seen) as key:
            peak.value = lang.maximum(self.scores[self.heads(key)], peak.value)
        self.shrinks[self.heads()] = shrink = lang.exp(before - peak.value)
        total = lang.Var(self.weights[self.heads()] * shrink)
        with lang.loop(seen) as key:
            self.scores[self.heads(key)] = weight = lang.exp(self.scores[self.heads(key)] - peak.value)
            total.value += weight
        self.peaks[self.heads()], self.weights[self.heads()] = peak.value, total.value

    def add_values(self, page: Value, seen: Value) -> None:
        strip, tile = self.lanes * max(lang.capabilities().registers // 8, 1), min(TILE_HEADS, self.group)
        whole = self.rank // strip * strip
        for begin, end, step in ((0, whole, strip), (whole, self.rank, self.rank - whole)):
            if begin < end:
                with lang.loop(begin, end, step) as d, lang.loop(0, self.group, tile) as first:
                    self._add_tile(page, seen, [first + head for head in range(tile)], lang.ramp(d, step))

    def _add_tile(self, page: Value, seen: Value, heads: list[Value], columns: Value) -> None:
        totals = [lang.Var(self.sums[columns + head * self.rank] * self.shrinks[head]) for head in heads]
        with lang.loop(seen) as key:
            values = self.latent(page, seen, key, columns)
            for head, total in zip(heads, totals, strict=True):
                total.value = lang.fma(self.scores[key * self.group + head], values, total.value)
        for head, total in zip(heads, totals, strict=True):
            self.sums[columns + head * self.rank] = total.value

    def store(self, split: Value, token: Value, first_head: Value) -> None:
        with lang.loop(lang.minimum(self.problem.heads - first_head, self.group)) as head:
            at, weight = (split, token, first_head + head), self.weights[head]

            def keep(d: Value, total: Value) -> None:
                self.problem.store_sum(at, d, total, weight)

            lang.strips(0, self.rank, self.lanes, lambda d: self.sums[d + head * self.rank], keep)
            self.problem.store_tail(at, self.peaks[head], weight)
