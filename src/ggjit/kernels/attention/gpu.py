"""Flash attention by a GPU's workgroup.

It takes a task's keys a stretch at a time. Its threads are first keys, which they score for every query; then parts of
a query's scores, which they turn into weights; and then dimensions, which they sum. Scores and weights pass between
these steps through shared memory. A key of a sparse source that is hidden from all the queries is never read.
"""

import operator

from ggjit import lang
from ggjit.kernels.attention.paged_cache import KEY, PAGE, VALUE
from ggjit.kernels.attention.scoring import FLOOR, is_hidden
from ggjit.kernels.attention.template import Task
from ggjit.kernels.core.operands import LOWEST
from ggjit.lang import BOOL, F32, Capabilities, Value


def threads_for(caps: Capabilities, value_size: int) -> int:
    return min(64 if value_size <= 64 else 128, caps.workgroup)


def most_rows(caps: Capabilities, key_size: int, value_size: int) -> int:
    """How many queries a workgroup has shared memory for. It is 0 if this template does not suit the device."""
    threads = threads_for(caps, value_size)
    room = caps.shared_bytes - 32 * threads  # less the keys' slots, and the reductions
    return max(room // (4 * (key_size + threads + 6)), 0) if threads >= PAGE else 0


def attend(task: Task) -> None:
    """A task without rows or keys runs its loops no times, since some drivers mishandle a barrier inside a branch."""
    attention = _Attention(task)
    attention.begin()
    with lang.loop(task.start, task.stop, attention.threads) as first:
        lang.barrier()
        attention.score(first)
        lang.barrier()
        attention.softmax()
        lang.barrier()
        attention.add_values(first)
    lang.barrier()
    attention.store()


class _Attention:
    def __init__(self, task: Task) -> None:
        self.task, self.source, self.scoring, self.count = task, task.source, task.scoring, task.capacity
        self.threads, self.me, zero = lang.workgroup(), lang.thread(), lang.const(0.0, F32)
        self.sharing = self.threads >> (self.count - 1).bit_length()  # threads that take one query's softmax
        self.mine, self.part = self.me // self.sharing, self.me % self.sharing
        self.queries, self.scores, self.factors = (
            lang.array(F32, self.count * max(size, 1), "shared") for size in (self.source.key_size, self.threads, 1)
        )
        self.heads, self.positions, self.slots = (
            lang.array(lang.capabilities().index, size, "shared") for size in (self.count, self.count, self.threads)
        )
        self.peak, self.weight = lang.Var(lang.const(FLOOR, F32)), lang.Var(zero)
        self.dims = [self.me + first for first in range(0, self.source.value_size, self.threads)]
        self.sums = [[lang.Var(zero) for _ in self.dims] for _ in range(self.count)]
        self.first_key = task.span(0)[0]

    def begin(self) -> None:
        """The last query stands in for any beyond."""
        task = self.task
        with lang.loop(lang.select(task.rows > 0, self.count, 0)) as row:
            for start, size, elements in task.query(lang.minimum(row, task.rows - 1)):
                with lang.loop(self.me, size, self.threads) as d:
                    self.queries[(d + start) * self.count + row] = elements(d) * task.scale
        if self.scoring:
            with lang.when(self.me < self.count):
                own = lang.minimum(self.me, task.rows - 1)
                self.heads[self.me], self.positions[self.me] = task.head(own), task.position(own)

    def score(self, first: Value) -> None:
        task, source, key = self.task, self.source, lang.clamp(first + self.me, self.first_key, self.task.stop - 1)
        (page, slot), outside, size = source.locate(key), ~key.eq(first + self.me), lang.index(source.key_size)

        def bias(row: Value) -> Value:
            return lang.select(outside, LOWEST, task.bias(self.positions[row], key, slot))

        if source.sparse:
            shown = lang.Var(lang.const(False, BOOL))
            with lang.loop(self.count) as row:
                shown.value |= ~is_hidden(bias(row))
            self.slots[self.me], size = lang.select(shown.value, slot, -1), lang.select(shown.value, size, 0)
        for n, total in enumerate(self._dots(page, slot, size)):
            self.scores[self.me + n * self.threads] = total if self.scoring else lang.select(outside, LOWEST, total)
        if self.scoring:
            with lang.loop(self.count) as row:
                at, head = self.me + row * self.threads, self.heads[row]
                score = self.scoring.modified(self.scores[at], head, self.positions[row], key)
                self.scores[at] = self.scoring.biased(score, bias(row), head)

    def _dots(self, page: Value, slot: Value, size: Value) -> list[Value]:
        """Of every query with one key."""
        source, width, run = self.source, self.source.load_width, self.source.block or max(self.source.key_size, 1)
        totals = [lang.Var(lang.const(0.0, F32)) for _ in range(self.count)]
        with lang.loop(0, size, run) as first:
            decode = source.decoder(page, KEY, slot, first)
            with (lang.rolled if width > 1 or self.count > 8 else lang.loop)(0, run, width) as offset:
                elements = decode(lang.ramp(first + offset, width))
                for lane in range(width):
                    for row, total in enumerate(totals):
                        query = self.queries[(first + offset + lane) * self.count + row]
                        total.value = lang.fma(query, elements[lane], total.value)
        return [total.value for total in totals]

    def softmax(self) -> None:
        """Each thread keeps its own part of the sum of weights."""
        start, has_row = self.mine * self.threads + self.part, self.mine < self.count
        stop, highest = lang.select(has_row, (self.mine + 1) * self.threads, 0), lang.Var(self.peak.value)
        with lang.loop(start, stop, self.sharing) as at:
            highest.value = lang.maximum(self.scores[at], highest.value)
        peak = lang.across_threads(highest.value, lang.maximum, self.sharing)
        shrink, self.peak.value = lang.exp(self.peak.value - peak), peak
        self.weight.value *= shrink
        with lang.loop(start, stop, self.sharing) as at:
            score = self.scores[at]
            weight = lang.exp(score - peak)
            # A hidden value may be NaN, which a weight of 0 would not hide, so -1 marks it.
            self.scores[at] = lang.select(is_hidden(score), -1.0, weight) if self.source.sparse else weight
            self.weight.value += weight
        with lang.when(self.part.eq(0) & has_row):
            self.factors[self.mine] = shrink

    def add_values(self, first: Value) -> None:
        for row, sums in enumerate(self.sums):
            for each in sums:
                each.value *= self.factors[row]
        if self.source.sparse:
            with lang.loop(self.threads) as number, lang.when(self.slots[number] >= 0):
                self._add_value(number, lang.index(0), self.slots[number])
            return
        seen = lang.minimum(self.task.stop - first, self.threads)
        with lang.loop(0, seen, PAGE) as at:
            page = self.source.page((first + at) // PAGE)
            with lang.loop(lang.maximum(self.first_key - first - at, 0), lang.minimum(seen - at, PAGE)) as slot:
                self._add_value(at + slot, page, slot)

    def _add_value(self, number: Value, page: Value, slot: Value) -> None:
        source, dims = self.source, [lang.minimum(d, self.source.value_size - 1) for d in self.dims]
        values = [source.decoder(page, VALUE, slot, d)(d) for d in dims]
        for row, sums in enumerate(self.sums):
            weight = self.scores[number + row * self.threads]
            for each, value in zip(sums, values, strict=True):
                added = lang.fma(weight, value, each.value)
                each.value = lang.select(weight < 0.0, each.value, added) if source.sparse else added

    def store(self) -> None:
        task, weight = self.task, lang.across_threads(self.weight.value, operator.add, self.sharing)
        with lang.when(self.part.eq(0) & (self.mine < task.rows)):
            task.store_tail(task.result(self.mine), self.peak.value, weight)
            self.factors[self.mine] = weight
        if task.final:
            lang.barrier()
        for place, d in enumerate(self.dims):  # through the thread's own slots, so that a loop can store them
            for each, sums in enumerate(self.sums):
                self.scores[self.me + each * self.threads] = sums[place].value
            with lang.loop(lang.select(d < self.source.value_size, task.rows, 0)) as row:
                task.store_sum(task.result(row), d, self.scores[self.me + row * self.threads], self.factors[row])
