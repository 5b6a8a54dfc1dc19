"""Flash attention over the paged cache, with each thread working alone: on a CPU, or as a GPU's last resort.

A task is one split of one token's keys, for a group of query heads with one key head. It takes the keys a stretch at a
time: scores, then their exponentials, then the weighted values, with a running maximum between stretches.

Adjacent tokens of a prompt that see the same pages form a party, and the first one's task does the work of all: a page
is then fetched once for them, and their heads fill the registers. Each sum has the same terms in the same order either
way, so a token's bits do not depend on its company.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ggjit import lang
from ggjit.kernels.attention.online_softmax import Softmax
from ggjit.kernels.attention.paged_cache import BLOCK, KEY, PAGE, VALUE, Attention, Heads, Pages, Sight
from ggjit.kernels.core.grid import alone, has_workgroups
from ggjit.kernels.core.operands import LOWEST
from ggjit.lang import F32, I32, Value

STRETCH = 3  # pages: what is prefetched for a longer one has left the first-level cache by the time it is read
KEYS = STRETCH * PAGE
TILE = 4  # rows whose sums are in registers together
UNROLL = 4  # turns of an inner loop, whose counting would otherwise be a quarter of its instructions
RESIDENT = 2048  # f32s of queries, or of sums, that leave the first-level cache room for a page


def attend(problem: Attention) -> None:
    with alone(problem.grid) as (team, split, token):
        pages, sight = problem.pages(token)
        used, first_page, end_page = sight.split(split, problem.heads.splits)
        with lang.when(used):
            party = _Party(problem, token, pages, sight)
            with lang.when(party.count > 0):
                task = _Task(problem, party, team)
                task.begin(token)
                with lang.loop(first_page, end_page, STRETCH) as start:
                    stop = lang.minimum(start + STRETCH, end_page)
                    with lang.loop(start, stop) as number:
                        task.score(pages[number], (number - start) * PAGE)
                    task.soften(start * PAGE, stop * PAGE)
                    with lang.loop(start, stop) as number:
                        later = pages[lang.minimum(number + STRETCH, end_page - 1)]
                        task.add_values(pages[number], later, number * PAGE, (number - start) * PAGE)
                task.store(split, token)


def _party_size(heads: Heads) -> int:
    """Its rows make whole tiles."""
    if has_workgroups():
        return 1
    fitting = (size for size in (1, 2, 4) if size * heads.group * heads.size <= RESIDENT)
    return max([TILE // math.gcd(TILE, heads.group), *fitting])


class _Party:
    """The tokens that a token's task works for: none, itself, or `size` from itself on."""

    def __init__(self, problem: Attention, token: Value, pages: Pages, sight: Sight) -> None:
        self.size = size = _party_size(problem.heads)
        self.firsts, self.lasts = (lang.array(token.type, size) for _ in range(2))
        rank = pages.position % size
        together = lang.Var(lang.index(0))
        if size > 1:
            with lang.when((token >= rank) & (token - rank + size <= problem.q.shape[0])), lang.rolled(size) as member:
                its_pages, its = problem.pages(token - rank + member)
                follows = its_pages.sequence.eq(pages.sequence) & its_pages.position.eq(pages.position - rank + member)
                together.value += lang.select(follows & its.has_pages_of(sight), lang.index(1), 0)
                self.firsts[member], self.lasts[member] = its.first, its.last
        self.firsts[0], self.lasts[0] = sight.first, sight.last
        self.count = lang.select(together.value.eq(size), lang.select(rank.eq(0), lang.index(size), 0), 1)


class _Visit(NamedTuple):
    page: Value
    later: Value
    first: Value  # slot
    end: Value


class _Task:
    """Its arrays have a row for each query head of each token."""

    def __init__(self, problem: Attention, party: _Party, team: Value) -> None:
        self.problem, self.cache, self.party = problem, problem.cache, party
        self.head, self.first_query = team // problem.heads.groups, team * problem.heads.group
        self.size, self.group, self.lanes = problem.heads.size, problem.heads.group, lang.capabilities().lanes
        self.unroll = 1 if has_workgroups() else math.gcd(UNROLL, self.size)
        self.queries, self.sums = (lang.array(F32, party.size * self.group * self.size) for _ in range(2))
        self.softmax, self.rows = Softmax(party.size * self.group, KEYS), party.count * self.group

    def tiles(self, first: Value, count: Value) -> Iterator[tuple[list[Value], int]]:
        """Runs of the rows of one token or of all, each with as many lanes as leave registers for its operands."""

        def tile(start: Value, rows: int) -> tuple[list[Value], int]:
            vectors = (lang.capabilities().registers - 2) // (rows + 1)
            return [start + row for row in range(rows)], self.lanes << vectors.bit_length() - 1

        if self.party.size * self.group >= TILE:
            with lang.loop(count // TILE) as number:
                yield tile(first + number * TILE, TILE)
        if rest := self.group % TILE:
            with lang.when(count.eq(self.group)):
                yield tile(first + (self.group - rest), rest)

    def begin(self, token: Value) -> None:
        with lang.loop(self.rows) as row:

            def keep(d: Value, x: Value) -> None:
                self.queries[d + row * self.size] = x * self.problem.scale
                self.sums[d + row * self.size] = lang.const(0.0, F32)

            query = self.problem.q.row((token + row // self.group, self.first_query + row % self.group))
            lang.strips(0, self.size, self.lanes, query.f32, keep)
            self.softmax.begin(row, LOWEST)

    def score(self, page: Value, at: Value) -> None:
        cache, scores = self.cache, self.softmax.scores
        for rows, most in self.tiles(lang.index(0), self.rows):
            width = min(most, PAGE)
            for slot in range(0, PAGE, width):
                slots = lang.ramp(slot, width)
                with lang.loop(0, self.size, cache.run) as first:
                    totals = [lang.Var(lang.const(0.0, F32.vector(width))) for _ in rows]
                    with lang.loop(first, first + cache.run, self.unroll) as dims:
                        for step in range(self.unroll):
                            d = dims + step
                            # The passes over a page share out the fetching of its values.
                            if step % (PAGE // width) == slot // width % self.unroll:
                                cache.prefetch(page, self.head, VALUE, d)
                            keys = cache.element(page, self.head, KEY, slots, d)
                            for row, total in zip(rows, totals, strict=True):
                                total.value = lang.fma(self.queries[d + row * self.size], keys, total.value)
                    for row, total in zip(rows, totals, strict=True):
                        place, score = slots + (at + row * KEYS), total.value
                        if cache.quantized:
                            earlier = lang.select(first > 0, scores[place], 0.0)
                            score = lang.fma(score, cache.scale(page, self.head, KEY, slots, first), earlier)
                        scores[place] = score

    def soften(self, start: Value, stop: Value) -> None:
        """Turns the scores of these positions into weights, and shrinks the sums so far to match."""
        softmax, lanes = self.softmax, self.lanes
        with lang.loop(self.rows) as row:
            behind = self.party.firsts[row // self.group] - start
            seen = lang.minimum(stop, self.party.lasts[row // self.group] + 1) - start

            def hide(key: Value, hidden: Callable[[Value], Value]) -> None:
                place = softmax.at(row, key)
                softmax.scores[place] = lang.select(
                    hidden(lang.const(range(lanes), I32)), LOWEST, softmax.scores[place]
                )

            last = (seen - 1) // lanes * lanes  # the last vector may reach into slots that this token must not see
            hide(last, lambda lane: lane >= (seen - last).cast(I32))
            with lang.loop(0, behind, lanes) as key:
                hide(key, lambda lane: lane < (behind - key).cast(I32))
            softmax.add(row, seen)
            base, shrink = row * self.size, softmax.shrinks[row]
            lang.strips(base, base + self.size, lanes, lambda d: self.sums[d] * shrink, self.sums.__setitem__)

    def add_values(self, page: Value, later: Value, position: Value, at: Value) -> None:
        """A page that some token sees only a part of is taken by each token alone.

        Meanwhile it fetches the keys of a `later` page, so that memory is never idle.
        """
        party, whole = self.party, lang.Var(lang.index(1))
        with lang.loop(party.count) as member:
            partly = (party.firsts[member] > position) | (party.lasts[member] < position + (PAGE - 1))
            whole.value = lang.select(partly, 0, whole.value)
        jointly = whole.value > 0
        with lang.loop(lang.select(jointly, 1, party.count)) as member:
            first, last = party.firsts[member] - position, party.lasts[member] - position
            slots = lang.maximum(first, 0), lang.minimum(last + 1, PAGE)
            for rows, width in self.tiles(member * self.group, lang.select(jointly, self.rows, self.group)):
                add = self._add_codes if self.cache.quantized else self._add_floats
                add(_Visit(page, later, *slots), at, rows, width)

    def _add_floats(self, visit: _Visit, at: Value, rows: list[Value], width: int) -> None:
        whole, starts = self.size // width * width, [at + row * KEYS for row in rows]
        for begin, end, step in ((0, whole, width), (whole, self.size, self.size - whole)):
            if begin < end:
                with lang.loop(begin, end, step) as d:
                    self._add_tile(visit, rows, lang.ramp(d, step), self.softmax.scores, starts)

    def _add_codes(self, visit: _Visit, at: Value, rows: list[Value], width: int) -> None:
        """The scales go into the weights, which are fewer than the values."""
        weights, starts = lang.array(F32, len(rows) * PAGE), [lang.index(n * PAGE) for n in range(len(rows))]
        with lang.loop(0, self.size, BLOCK) as first:
            with lang.loop(0, PAGE, self.lanes) as slot:
                some = lang.ramp(slot, self.lanes)
                scales = self.cache.scale(visit.page, self.head, VALUE, some, first)
                for row, start in zip(rows, starts, strict=True):
                    weights[some + start] = self.softmax.scores[some + (at + row * KEYS)] * scales
            with lang.loop(first, first + BLOCK, min(width, BLOCK)) as d:
                self._add_tile(visit, rows, lang.ramp(d, min(width, BLOCK)), weights, starts)

    def _add_tile(
        self, visit: _Visit, rows: list[Value], dims: Value, weights: lang.Array, starts: list[Value]
    ) -> None:
        totals = [lang.Var(self.sums[dims + row * self.size]) for row in rows]
        whole = visit.end - lang.maximum(visit.end - visit.first, 0) % self.unroll
        for begin, end, count in ((visit.first, whole, self.unroll), (whole, visit.end, 1))[: self.unroll]:
            with lang.loop(begin, end, count) as slot:
                for part in range(count * dims.lanes // PAGE):
                    self.cache.prefetch(visit.later, self.head, KEY, dims[0] + slot * dims.lanes // PAGE + part)
                for step in range(count):
                    values = self.cache.element(visit.page, self.head, VALUE, slot + step, dims)
                    for start, total in zip(starts, totals, strict=True):
                        total.value = lang.fma(weights[start + slot + step], values, total.value)
        for row, total in zip(rows, totals, strict=True):
            self.sums[dims + row * self.size] = total.value

    def store(self, split: Value, token: Value) -> None:
        out, size = self.problem.out, self.size
        with lang.loop(self.rows) as row:
            at = (split, token + row // self.group, self.first_query + row % self.group)
            lang.strips(
                0, size, self.lanes, lambda d: self.sums[d + row * size], lambda d, x: out.__setitem__((*at, d), x)
            )
            out[*at, size], out[*at, size + 1] = self.softmax.peaks[row], self.softmax.weights[row]
