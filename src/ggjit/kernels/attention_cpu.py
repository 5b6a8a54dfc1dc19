"""Flash attention over the paged cache, with each thread working alone: on a CPU, or as a GPU's last resort.

A task is one split of one token's keys, for a group of query heads with one key head. It takes the keys a stretch at a
time: scores, then their exponentials, then the weighted values, with a running maximum between stretches.
"""

from ggjit import lang
from ggjit.kernels.grid import alone
from ggjit.kernels.online import Softmax
from ggjit.kernels.operands import LOWEST
from ggjit.kernels.paging import PAGE, Attention, Pages, key_at, value_at
from ggjit.lang import F32, Value

STRETCH = 8  # pages
KEYS = STRETCH * PAGE


def attend(problem: Attention) -> None:
    with alone(problem.grid) as (team, split, token):
        pages, sight = problem.pages(token)
        used, first_page, end_page = sight.split(split, problem.heads.splits)
        with lang.when(used):
            task = _Task(problem, pages, team)
            task.begin(token)
            with lang.loop(first_page, end_page, STRETCH) as start:
                stop = lang.minimum(start + STRETCH, end_page)
                seen = lang.minimum(stop * PAGE, sight.last + 1) - start * PAGE
                behind = sight.first - start * PAGE  # slots that the window has left, if positive
                with lang.loop(start, stop) as number:
                    task.score(pages[number], pages[lang.minimum(number + 1, end_page - 1)], (number - start) * PAGE)
                with lang.loop(task.group) as row:
                    task.soften(row, behind, seen)
                task.add_values(start, behind, seen)
            task.store(split, token)


class _Task:
    """Its arrays have a row for each query head."""

    def __init__(self, problem: Attention, pages: Pages, team: Value) -> None:
        self.problem, self.cache, self.pages = problem, problem.cache, pages
        self.head, self.first_query = team // problem.heads.groups, team * problem.heads.group
        self.size, self.group, self.lanes = problem.heads.size, problem.heads.group, lang.capabilities().lanes
        self.queries, self.sums = (lang.array(F32, self.group * self.size) for _ in range(2))
        self.softmax = Softmax(self.group, KEYS)

    def tiles(self) -> list[tuple[range, int]]:
        """Runs of query heads, each with as many lanes as leave registers for its operands."""
        runs = [range(first, min(first + 4, self.group)) for first in range(0, self.group, 4)]
        vectors = [(lang.capabilities().registers - 2) // (len(rows) + 1) for rows in runs]
        return [(rows, self.lanes << most.bit_length() - 1) for rows, most in zip(runs, vectors, strict=True)]

    def begin(self, token: Value) -> None:
        with lang.loop(self.group) as row:

            def keep(d: Value, x: Value) -> None:
                self.queries[d + row * self.size] = x * self.problem.scale
                self.sums[d + row * self.size] = lang.const(0.0, F32)

            lang.strips(0, self.size, self.lanes, self.problem.q.row((token, self.first_query + row)).f32, keep)
            self.softmax.begin(row, LOWEST)

    def score(self, page: Value, following: Value, at: Value) -> None:
        for rows, width in self.tiles():
            width = min(width, PAGE)
            for slot in range(0, PAGE, width):
                totals = [lang.Var(lang.const(0.0, F32.vector(width))) for _ in rows]
                with lang.loop(self.size) as d:
                    # A dimension's keys fill a cache line, so this loop can fetch a page at the pace that it reads one.
                    if rows.start == 0 and slot == 0:
                        self.problem.prefetch(key_at(following, self.head, 0, d))
                    if rows.start == 0 and slot == PAGE - width:
                        self.problem.prefetch(value_at(page, self.head, 0, d * PAGE, self.size))
                    keys = self.cache[key_at(page, self.head, lang.ramp(slot, width), d)]
                    for row, total in zip(rows, totals, strict=True):
                        total.value = lang.fma(self.queries[d + row * self.size], keys, total.value)
                for row, total in zip(rows, totals, strict=True):
                    self.softmax.scores[lang.ramp(at + (row * KEYS + slot), width)] = total.value

    def soften(self, row: Value, behind: Value, seen: Value) -> None:
        softmax, lanes = self.softmax, self.lanes
        last = (seen - 1) // lanes * lanes  # the last vector may reach into slots that this token must not see
        ahead = lang.const(range(lanes), lang.I32) >= (seen - last).cast(lang.I32)
        softmax.scores[softmax.at(row, last)] = lang.select(ahead, LOWEST, softmax.scores[softmax.at(row, last)])
        with lang.loop(0, behind, lanes) as key:
            gone = lang.const(range(lanes), lang.I32) < (behind - key).cast(lang.I32)
            softmax.scores[softmax.at(row, key)] = lang.select(gone, LOWEST, softmax.scores[softmax.at(row, key)])
        softmax.add(row, seen)

    def add_values(self, start: Value, behind: Value, seen: Value) -> None:
        for rows, width in self.tiles():
            whole = self.size // width * width
            for begin, end, step in ((0, whole, width), (whole, self.size, self.size - whole)):
                if begin < end:
                    with lang.loop(begin, end, step) as d:
                        self._add_tile(rows, lang.ramp(d, step), start, behind, seen)

    def _add_tile(self, rows: range, dims: Value, start: Value, behind: Value, seen: Value) -> None:
        totals = [lang.Var(self.sums[dims + row * self.size] * self.softmax.shrinks[row]) for row in rows]
        with lang.loop(0, seen, PAGE) as key:
            page = self.pages[start + key // PAGE]
            with lang.loop(lang.maximum(behind - key, 0), lang.minimum(seen - key, PAGE)) as slot:
                values = self.cache[value_at(page, self.head, slot, dims, self.size)]
                for row, total in zip(rows, totals, strict=True):
                    total.value = lang.fma(self.softmax.scores[key + slot + row * KEYS], values, total.value)
        for row, total in zip(rows, totals, strict=True):
            self.sums[dims + row * self.size] = total.value

    def store(self, split: Value, token: Value) -> None:
        out, size = self.problem.out, self.size
        with lang.loop(self.group) as row:
            at = (split, token, self.first_query + row)
            lang.strips(
                0, size, self.lanes, lambda d: self.sums[d + row * size], lambda d, x: out.__setitem__((*at, d), x)
            )
            out[*at, size], out[*at, size + 1] = self.softmax.peaks[row], self.softmax.weights[row]
