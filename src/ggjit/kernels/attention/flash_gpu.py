"""Flash attention on plain tensors, on a GPU.

A workgroup takes a few queries with one key head, and one split of their keys. For each stretch of those, its threads
are first keys, which they score for every query; then parts of a query's scores, which they turn into weights; and
then dimensions, which they sum. A key that is hidden from all the queries is never read.
"""

import operator

from ggjit import lang
from ggjit.kernels.attention.flash import FLOOR, Flash, Settings, Team, biased, capped, is_hidden
from ggjit.kernels.core.grid import count, unravel, workgroup_size
from ggjit.kernels.core.operands import LOWEST
from ggjit.lang import BOOL, F32, Value

MOST_SUMS = 32  # in a thread's registers


def _threads(settings: Settings) -> int:
    return workgroup_size(64 if settings.value_size <= 64 else 128)


def _queries(settings: Settings) -> int:
    """How many a workgroup takes: a power of two, or 0 if not even one fits."""
    threads = _threads(settings)
    queries = {True: 16, None: 8, False: 1 << (settings.heads - 1).bit_length()}[settings.many]

    def fits() -> bool:
        shared = 4 * queries * (settings.key_size + threads + 6) + 32 * threads  # the last for rows and reductions
        sums = queries * -(-settings.value_size // threads)
        return shared <= lang.capabilities().shared_bytes and sums <= MOST_SUMS and queries <= threads

    while queries and not fits():
        queries //= 2
    return queries


def suits(settings: Settings) -> bool:
    return _queries(settings) > 0


def attend(problem: Flash) -> None:
    task = _Task(problem)
    task.begin()
    lang.barrier()
    with lang.loop(task.team.start, task.team.stop, task.threads) as first:
        lang.barrier()
        task.score(first)
        lang.barrier()
        task.soften()
        lang.barrier()
        task.add_values()
    lang.barrier()
    task.store()


class _Task:
    def __init__(self, problem: Flash) -> None:
        settings = problem.settings
        self.problem, self.key_size, self.value_size = problem, settings.key_size, settings.value_size
        self.threads, self.count = threads, queries = _threads(settings), _queries(settings)
        self.all = problem.tokens * problem.group  # the team's queries, numbered by token and then by head
        grid = (*problem.batch, problem.heads // problem.group, problem.splits, lang.ceil_div(self.all, queries))
        *batch, number, split, tile = unravel(lang.tasks(count(grid), threads), grid)
        self.team, self.first = Team(problem, batch, number * problem.group, split), tile * queries
        self.me, self.sharing = lang.thread(), threads // queries  # threads that have the same query
        self.mine, self.part = self.me // self.sharing, self.me % self.sharing
        self.queries, self.scores, self.shrinks, self.slopes = (
            lang.array(F32, queries * max(size, 1), "shared") for size in (self.key_size, threads, 1, 1)
        )
        self.mask_rows, self.rows = (lang.array(lang.capabilities().index, n, "shared") for n in (queries, threads))
        zero = lang.const(0.0, F32)
        self.peak, self.weight = lang.Var(lang.const(FLOOR, F32)), lang.Var(zero)
        self.dims = [self.me + first for first in range(0, self.value_size, threads)]
        self.sums = [[lang.Var(zero) for _ in self.dims] for _ in range(queries)]

    def _query(self, number: lang.Index) -> tuple[Value, Value]:
        """Its token and its head. The last one fills the rest of the tile."""
        number = lang.minimum(self.first + number, self.all - 1)
        return number // self.problem.group, self.team.head + number % self.problem.group

    def begin(self) -> None:
        token, head = self._query(self.mine)
        with lang.loop(self.part, self.key_size, self.sharing) as d:
            self.queries[d * self.count + self.mine] = self.team.query(token, head, d)
        with lang.when(self.part.eq(0)):
            self.mask_rows[self.mine], self.slopes[self.mine] = self.team.mask_row(token, head), self.team.slope(head)

    def score(self, first: Value) -> None:
        team, key = self.team, lang.minimum(first + self.me, self.team.stop - 1)
        row, beyond = team.row(key), first + self.me >= team.stop

        def bias(number: Value) -> Value:
            return lang.select(beyond, LOWEST, team.bias(self.mask_rows[number], key, row))

        shown = lang.Var(lang.const(False, BOOL))
        with lang.loop(self.count) as number:
            shown.value |= ~is_hidden(bias(number))
        self.rows[self.me] = lang.select(shown.value, row, -1)
        totals = [lang.Var(lang.const(0.0, F32)) for _ in range(self.count)]
        with lang.loop(lang.select(shown.value, self.key_size, 0)) as d:
            element = team.key(row, d)
            for each, total in enumerate(totals):
                total.value = lang.fma(self.queries[d * self.count + each], element, total.value)
        for each, total in enumerate(totals):
            self.scores[self.me + each * self.threads] = total.value
        with lang.loop(self.count) as number:
            at = self.me + number * self.threads
            self.scores[at] = biased(capped(self.scores[at], self.problem.softcap), bias(number), self.slopes[number])

    def soften(self) -> None:
        start, stop = self.mine * self.threads + self.part, (self.mine + 1) * self.threads
        highest = lang.Var(self.peak.value)
        with lang.loop(start, stop, self.sharing) as at:
            highest.value = lang.maximum(self.scores[at], highest.value)
        peak = lang.across_threads(highest.value, lang.maximum, self.sharing)
        shrink, self.peak.value = lang.exp(self.peak.value - peak), peak
        self.weight.value *= shrink
        hidden = -1.0 if self.problem.hides else 0.0  # a hidden key's value may be NaN, so 0 times it will not do
        with lang.loop(start, stop, self.sharing) as at:
            score = self.scores[at]
            weight = lang.exp(score - peak)
            self.scores[at] = lang.select(is_hidden(score), hidden, weight)
            self.weight.value += weight
        with lang.when(self.part.eq(0)):
            self.shrinks[self.mine] = shrink

    def add_values(self) -> None:
        for number, sums in enumerate(self.sums):
            for each in sums:
                each.value *= self.shrinks[number]
        with lang.loop(self.threads) as slot, lang.when(self.rows[slot] >= 0):
            values = [self.team.value(self.rows[slot], lang.minimum(d, self.value_size - 1)) for d in self.dims]
            for number, sums in enumerate(self.sums):
                weight = self.scores[slot + number * self.threads]
                for each, value in zip(sums, values, strict=True):
                    added = lang.fma(weight, value, each.value)
                    each.value = lang.select(weight < 0.0, each.value, added) if self.problem.hides else added

    def store(self) -> None:
        out, size, here = self.problem.out, self.value_size, lang.minimum(self.all - self.first, self.count)
        weight = lang.across_threads(self.weight.value, operator.add, self.sharing)
        with lang.when(self.part.eq(0) & (self.mine < here)):
            result = self.team.result(*self._query(self.mine))
            out[result, size], out[result, size + 1] = self.peak.value, weight
        for place, d in enumerate(self.dims):  # through the thread's own slots, so that a loop can store them
            for each, sums in enumerate(self.sums):
                self.scores[self.me + each * self.threads] = sums[place].value
            with lang.loop(lang.select(d < size, here, 0)) as number:
                out[self.team.result(*self._query(number)), d] = self.scores[self.me + number * self.threads]
