"""Flash attention by one thread: on a CPU, or as a GPU's last resort.

A task takes its keys a stretch at a time: it scores them, modifies and masks the scores, updates an online softmax, and
adds the weighted values to its sums. `_Attention` has the state, the softmax and the sums. Its subclasses differ in
what the lanes of a vector of scores are, which follows from how the keys lie in memory:

- `_KeyLanes`, where keys are stored transposed, as in the paged cache;
- `_QueryLanes`, where many queries share keys that are rows, as in the latent cache or a prompt over plain tensors;
- `_DimensionLanes`, where few queries do.

Each sum has the same terms in the same order whichever other queries share the task, so a token's bits over a cache do
not depend on its batch.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

from ggjit import lang
from ggjit.kernels.attention.paged_cache import KEY, PAGE, VALUE
from ggjit.kernels.attention.scoring import FLOOR, is_hidden
from ggjit.kernels.attention.template import Task
from ggjit.kernels.core.grid import is_gpu
from ggjit.kernels.core.operands import LOWEST, Column
from ggjit.kernels.core.runs import runs, spans, vectors_of
from ggjit.lang import BOOL, F32, I32, U32, Index, Value

TILE = 4  # rows whose sums are in registers together
UNROLL = 4  # turns of an inner loop, whose counting would otherwise be a quarter of its instructions
MANY = 12  # queries in a task, from which they are best taken as lanes
AHEAD = 16  # keys between a row's prefetch and its use
LINE = 16  # f32s in a cache line


def attend(task: Task) -> None:
    kind = _KeyLanes if task.source.transposed else _QueryLanes if task.capacity >= MANY else _DimensionLanes
    attention = kind(task)
    attention.begin()
    with lang.loop(task.start, task.stop, attention.stretch) as first:
        attention.add_stretch(first, lang.minimum(task.stop - first, attention.stretch))
    attention.store()


def _zeros(lanes: int) -> lang.Var:
    return lang.Var(lang.const(0.0, F32.vector(lanes)))


def _add_outer(totals: Sequence[Sequence[lang.Var]], scalars: Iterable[Value], vectors: Sequence[Value]) -> None:
    """One step of a matmul whose result is in registers: totals[i][j] += scalars[i] * vectors[j]."""
    for row, scalar in zip(totals, scalars, strict=True):
        for total, vector in zip(row, vectors, strict=True):
            total.value = lang.fma(scalar, vector, total.value)


def _unrolled(first: Index, end: Value, prefetch: Callable[[Value, int], None] | None = None) -> Iterator[Value]:
    """`range(first, end)`, UNROLL at a turn and then singly. Each turn starts with `prefetch(its first, how many)`."""
    unroll = 1 if is_gpu() else UNROLL
    whole = end - lang.maximum(end - first, 0) % unroll
    for begin, stop, count in ((first, whole, unroll), (whole, end, 1))[:unroll]:
        with lang.loop(begin, stop, count) as at:
            if prefetch:
                prefetch(at, count)
            yield from (at + step for step in range(count))


def _tile_width(rows: int) -> int:
    """The most lanes for each of these rows that leave registers for the operands."""
    caps = lang.capabilities()
    return caps.lanes << ((caps.registers - 2) // (rows + 1)).bit_length() - 1


class _Attention(ABC):
    """For each row: its query, its scores in this stretch, its sums, and the state of its online softmax."""

    def __init__(self, task: Task, stretch: int, scored_rows: int) -> None:
        self.task, self.source, self.scoring, self.stretch = task, task.source, task.scoring, stretch
        self.key_size, self.value_size = task.source.key_size, task.source.value_size
        self.lanes, self.filled = lang.capabilities().lanes, task.rows  # the last row stands in for any beyond
        self.queries, self.sums = (lang.array(F32, task.capacity * max(n, 1)) for n in (self.key_size, self.value_size))
        self.scores = lang.array(F32, scored_rows * stretch)
        # The largest score so far, the sum of weights, and the factor by which the last stretch shrank earlier weights.
        self.peaks, self.weights, self.shrinks = (lang.array(F32, task.capacity) for _ in range(3))
        self.heads, self.positions = (lang.array(lang.capabilities().index, task.capacity) for _ in range(2))

    @abstractmethod
    def add_stretch(self, first: Value, count: Value) -> None:
        """Takes `count` keys from position `first` on into the softmax and the sums."""

    def query_at(self, row: Value, d: Value) -> Value:
        return d + row * self.key_size

    def score_at(self, row: Value, key: Value) -> Value:
        return key + row * self.stretch

    def sum_at(self, row: Value, d: Value) -> Value:
        return d + row * self.value_size

    def begin(self) -> None:
        task = self.task
        with lang.loop(self.filled) as row:
            own = row if self.filled is task.rows else lang.minimum(row, task.rows - 1)
            for start, size, elements in task.query(own):

                def keep(d: Value, x: Value, start: int = start) -> None:
                    self.queries[self.query_at(row, d + start)] = x * task.scale

                lang.strips(0, size, self.lanes, elements, keep)
            for d in runs(self.value_size, self.lanes):
                self.sums[self.sum_at(row, d)] = lang.const(0.0, F32)
            self.peaks[row], self.weights[row] = lang.const(FLOOR, F32), lang.const(0.0, F32)
            if self.scoring:
                self.heads[row], self.positions[row] = task.head(own), task.position(own)

    def softmax(self, row: Value, count: Value, score: Column | None = None) -> None:
        """Turns the scores of one row, or of a vector of rows, into weights.

        They are in `scores` already, or `score(key)` gives a vector of them from that key on.
        """
        scores, step = self.scores, self.lanes if row.lanes == 1 else 1

        def across_keys(x: Value, combine: lang.Combine) -> Value:
            return lang.across_lanes(x, combine) if step > 1 else x

        highest = lang.Var(lang.splat(self.peaks[row], step * row.lanes))
        with lang.loop(0, count, step) as key:
            at = self.score_at(row, lang.ramp(key, step))
            if score:
                scores[at] = score(key)
            highest.value = lang.maximum(scores[at], highest.value)
        peak = across_keys(highest.value, lang.maximum)

        def earlier() -> Value:
            self.shrinks[row] = shrink = lang.exp(self.peaks[row] - peak)
            self.peaks[row] = peak
            return self.weights[row] * shrink

        total = _zeros(step) if row.lanes == 1 else lang.Var(earlier())
        with lang.loop(0, count, step) as key:
            at = self.score_at(row, lang.ramp(key, step))
            scores[at] = weight = lang.exp(scores[at] - peak)
            total.value += weight
        self.weights[row] = earlier() + across_keys(total.value, operator.add) if row.lanes == 1 else total.value

    def add_values(
        self,
        rows: Sequence[Value],
        dims: Sequence[Value],
        keys: Iterable[Value],
        value: Callable[[Value], Column],
        weight: Callable[[int, Value], Value] | None = None,
        shrink: bool = True,
    ) -> None:
        """Adds `value(key)(d)` to a tile of the sums, times the softmax's weight or `weight(index in rows, key)`."""
        sums, starts = self.sums, [self.score_at(row, lang.index(0)) for row in rows]
        weight = weight or (lambda n, key: self.scores[starts[n] + self.score_at(lang.index(0), key)])
        places = [[self.sum_at(row, d) for d in dims] for row in rows]
        totals = [
            [lang.Var(sums[at] * self.shrinks[row] if shrink else sums[at]) for at in its]
            for row, its in zip(rows, places, strict=True)
        ]
        for key in keys:
            _add_outer(totals, (weight(n, key) for n in range(len(rows))), list(map(value(key), dims)))
        for its, row_totals in zip(places, totals, strict=True):
            for at, total in zip(its, row_totals, strict=True):
                sums[at] = total.value

    def store(self) -> None:
        with lang.loop(self.task.rows) as row:
            at, weight = self.task.result(row), self.weights[row]
            for d in runs(self.value_size, self.lanes):
                self.task.store_sum(at, d, self.sums[self.sum_at(row, d)], weight)
            self.task.store_tail(at, self.peaks[row], weight)


class _KeyLanes(_Attention):
    """Works a page at a time, straight from the source. Each token of the task sees its own span of the keys."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, task.source.stretch, task.capacity)
        self.group, self.tokens = task.group, task.rows // task.group

    def add_stretch(self, first: Value, count: Value) -> None:
        source, sums, start, end = self.source, self.sums, first // PAGE, lang.ceil_div(first + count, PAGE)
        with lang.loop(start, end) as number:
            self._score(source.page(number), (number - start) * PAGE)
        with lang.loop(self.task.rows) as row:
            self.softmax(row, self._mask(row, first, end * PAGE))
            base, shrink = row * self.value_size, self.shrinks[row]
            lang.strips(base, base + self.value_size, self.lanes, lambda d: sums[d] * shrink, sums.__setitem__)
        last = (self.task.stop - 1) // PAGE
        with lang.loop(start, end) as number:
            page, later = source.page(number), source.page(lang.minimum(number + self.stretch // PAGE, last))
            for rows, slots in self._visits(number * PAGE):
                self._add_page(page, later, (number - start) * PAGE, rows, slots)

    def _tiles(self, first: Value, count: Value) -> Iterator[list[Value]]:
        """The rows of one token or of all, a tile at a time."""
        if self.task.capacity >= TILE:
            with lang.loop(count // TILE) as number:
                yield [first + number * TILE + row for row in range(TILE)]
        if rest := self.group % TILE:
            with lang.when(count.eq(self.group)):
                yield [first + (self.group - rest) + row for row in range(rest)]

    def _score(self, page: Value, at: Value) -> None:
        source, run = self.source, self.source.block or self.key_size
        unroll = 1 if is_gpu() else math.gcd(max(UNROLL, source.load_width), self.key_size)
        for rows in self._tiles(lang.index(0), self.task.rows):
            width = min(_tile_width(len(rows)), PAGE)
            anchors = lang.array(F32, len(rows) * self.key_size // run) if source.anchored else None  # their scores
            for slot in range(0, PAGE, width):
                slots = lang.ramp(slot, width)
                with lang.loop(0, self.key_size, run) as first:
                    totals = [[_zeros(width)] for _ in rows]
                    with lang.loop(first, first + run, unroll) as dims:
                        for step in range(unroll):
                            d = dims + step
                            # The passes over a page share out the fetching of its values.
                            if step % (PAGE // width) == slot // width % unroll:
                                source.prefetch(page, VALUE, d)
                            queries = (self.queries[self.query_at(row, d)] for row in rows)
                            _add_outer(totals, queries, [source.element(page, KEY, slots, d)])
                    for n, (row, (total,)) in enumerate(zip(rows, totals, strict=True)):
                        place, score = self.score_at(row, slots + at), total.value
                        if source.block:
                            scale = source.scale(page, KEY, slots, first)
                            earlier = lang.select(first > 0, self.scores[place], 0.0)
                            if anchors:
                                its = first // run * len(rows) + n
                                if slot == 0:
                                    anchors[its] = score[0] * scale[0]
                                earlier = lang.fma(anchors[its], source.share(page, slots, first), earlier)
                            score = lang.fma(score, scale, earlier)
                        self.scores[place] = score

    def _mask(self, row: Value, start: Value, stop: Value) -> Value:
        """Modifies a row's scores and hides those outside its span. Returns how many reach to the end of that."""
        scores, lanes, (first, last) = self.scores, self.lanes, self.task.span(row // self.group)
        behind, seen = first - start, lang.minimum(stop, last + 1) - start
        if self.scoring:
            head, position = self.heads[row], self.positions[row]
            with lang.loop(0, seen, lanes) as key:
                at = self.score_at(row, keys := lang.ramp(key, lanes))
                scores[at] = self.scoring(scores[at], head, position, keys + start)

        def hide(key: Value, hidden: Callable[[Value], Value]) -> None:
            at = self.score_at(row, lang.ramp(key, lanes))
            scores[at] = lang.select(hidden(lang.const(range(lanes), I32)), LOWEST, scores[at])

        final = (seen - 1) // lanes * lanes  # the last vector may reach into slots that this token must not see
        hide(final, lambda lane: lane >= (seen - final).cast(I32))
        with lang.loop(0, behind, lanes) as key:
            hide(key, lambda lane: lane < (behind - key).cast(I32))
        return seen

    def _visits(self, position: Value) -> Iterator[tuple[list[Value], tuple[Value, Value]]]:
        """Tiles of rows, with the slots that they see of a page. If any token sees only a part, each takes it alone."""
        task, whole = self.task, lang.Var(lang.index(1))
        with lang.loop(self.tokens) as token:
            first, last = task.span(token)
            whole.value = lang.select((first > position) | (last < position + (PAGE - 1)), 0, whole.value)
        jointly = whole.value > 0
        with lang.loop(lang.select(jointly, 1, self.tokens)) as token:
            first, last = task.span(token)
            slots = lang.maximum(first - position, 0), lang.minimum(last - position + 1, PAGE)
            for rows in self._tiles(token * self.group, lang.select(jointly, task.rows, self.group)):
                yield rows, slots

    def _add_page(self, page: Value, later: Value, at: Value, rows: list[Value], slots: tuple[Value, Value]) -> None:
        """Meanwhile it fetches the keys of a `later` page, so that memory is never idle."""
        source, width = self.source, _tile_width(len(rows))

        def add(dims: Value, weights: lang.Array, starts: Sequence[Index]) -> None:
            def prefetch(slot: Value, count: int) -> None:
                for part in range(count * dims.lanes // PAGE):
                    source.prefetch(later, KEY, dims[0] + slot * dims.lanes // PAGE + part)

            def value(slot: Value) -> Column:
                return partial(source.element, page, VALUE, slot)

            keys = _unrolled(*slots, prefetch)
            self.add_values(rows, [dims], keys, value, lambda n, slot: weights[slot + starts[n]], shrink=False)

        if not source.block:
            for dims in runs(self.value_size, width):
                add(dims, self.scores, [self.score_at(row, at) for row in rows])
            return
        scaled = lang.array(F32, len(rows) * PAGE)  # the scales go into the weights, which are fewer than the values
        with lang.loop(0, self.value_size, source.block) as first:
            for some in runs(PAGE, self.lanes):
                scales = source.scale(page, VALUE, some, first)
                for n, row in enumerate(rows):
                    scaled[some + n * PAGE] = self.scores[self.score_at(row, some + at)] * scales
            for dims in runs(source.block, width):
                add(dims + first, scaled, range(0, len(rows) * PAGE, PAGE))


class _QueryLanes(_Attention):
    """Converts a stretch of keys and values to f32 once, and multiplies each panel of queries by that copy.

    Queries lie as (panels, D, panel) and scores as (keys, panel). A panel skips a stretch that its mask hides wholly,
    and adds no bias where that is all zero.
    """

    def __init__(self, task: Task) -> None:
        caps, source = lang.capabilities(), task.source
        self.panel = caps.lanes * (4 if caps.registers >= 32 and caps.lanes == 4 else 2)
        self.panel = math.gcd(self.panel, task.capacity)
        super().__init__(task, source.stretch, self.panel)
        self.filled = lang.ceil_div(task.rows, self.panel) * self.panel
        # Keys whose scores are in registers together. Eight registers hide the latency of two multipliers.
        self.depth = 6 if self.stretch % 6 == 0 else 8 * caps.lanes // self.panel
        self.keys = self.values = lang.array(F32, self.stretch * max(self.key_size, 1))
        self.pitch = self.key_size
        if not source.values_in_keys:
            self.pitch = -(-self.value_size // LINE) * LINE | LINE  # an odd number of lines uses all the cache's sets
            self.values = lang.array(F32, self.stretch * self.pitch)
        self.slots = lang.array(caps.index, self.stretch)
        self.biases = lang.array(F32, self.panel * self.stretch)  # as (panel, keys)

    def query_at(self, row: Value, d: Value) -> Value:
        return d * self.panel + (row // self.panel * (self.panel * self.key_size) + row % self.panel)

    def score_at(self, row: Value, key: Value) -> Value:
        return row % self.panel + key * self.panel

    def _bias(self, row: Value, key: Value) -> Value:
        return self.biases[row % self.panel * self.stretch + key]

    def begin(self) -> None:
        super().begin()
        if self.source.sparse:  # `_has_nan` reads the padding too
            for at in runs(self.stretch * self.pitch, self.lanes):
                self.values[at] = lang.const(0.0, F32)

    def add_stretch(self, first: Value, count: Value) -> None:
        if self.source.has_gaps:
            with lang.loop(count) as key:
                self.slots[key] = self.source.locate(first + key)[1]
        converted = lang.Var(lang.const(False, BOOL))
        with lang.loop(0, self.task.rows, self.panel) as panel:
            shown, has_bias = self._read_mask(panel, first, count)
            with lang.when(shown):
                with lang.when(~converted.value):
                    converted.value = lang.const(True, BOOL)
                    self._convert(first, count)
                self._score(panel, first, count)
                self._mask(lang.ramp(panel, self.panel), first, count, has_bias)
                self.softmax(lang.ramp(panel, self.panel), count)
                self._add_panel(panel, count, has_bias)

    def _read_mask(self, panel: Value, first: Value, count: Value) -> tuple[Value, Value]:
        """Whether the panel sees any of the keys, and whether any of its biases is not 0."""
        if not (self.scoring.mask or self.source.has_gaps):
            return lang.const(True, BOOL), lang.const(False, BOOL)
        shown, nonzero = (lang.Var(lang.const(0, U32.vector(self.lanes))) for _ in range(2))
        with lang.loop(self.panel) as row:
            position = self.positions[panel + row]

            def read(key: Value) -> None:
                self.biases[key + row * self.stretch] = bias = self.task.bias(position, first + key, self.slots[key])
                shown.value |= bias.bitcast(U32) ^ lang.const(LOWEST, F32).bitcast(U32)
                nonzero.value |= bias.bitcast(U32)

            with lang.when(count.eq(self.stretch)):
                for keys in vectors_of(lang.index(0), self.stretch):
                    read(keys)
            with lang.otherwise(), lang.loop(count) as key:
                read(key)
        return lang.any_lane(~shown.value.eq(0)), lang.any_lane(~nonzero.value.eq(0))

    def _convert(self, first: Value, count: Value) -> None:
        source, halves = self.source, [(KEY, self.keys, self.key_size, self.key_size)]
        if not source.values_in_keys:
            halves.append((VALUE, self.values, self.value_size, self.pitch))
        with lang.loop(lang.ceil_div(count, self.depth) * self.depth) as number:
            key = lang.minimum(number, count - 1)
            page, slot = (lang.index(0), self.slots[key]) if source.has_gaps else source.locate(first + key)
            with lang.when(slot >= 0) if source.has_gaps else nullcontext():
                source.prefetch_rows(slot + AHEAD // 2, slot + AHEAD // 2)
                for half, copy, size, pitch in halves:
                    for start, length in spans(size, 8 * self.lanes):
                        for d in vectors_of(start, length):
                            copy[d + number * pitch] = source.element(page, half, slot, d)

    def _score(self, panel: Value, first: Value, count: Value) -> None:
        size, unroll = self.key_size, math.gcd(self.key_size, PAGE // self.depth)
        following = self.source.page(lang.minimum(first + self.stretch, self.task.stop - 1) // PAGE)
        with lang.loop(0, count, self.depth) as key:
            totals = [[_zeros(self.panel)] for _ in range(self.depth)]
            with lang.loop(0, size, unroll) as dims:
                # The next page arrives as fast as this one is scored.
                self.source.prefetch(following, KEY, (key * size + dims * self.depth) // PAGE)
                for d in (dims + step for step in range(unroll)):
                    elements = (self.keys[key * size + d + n * size] for n in range(self.depth))
                    _add_outer(totals, elements, [self.queries[lang.ramp(panel * size + d * self.panel, self.panel)]])
            for n, (total,) in enumerate(totals):
                self.scores[self.score_at(lang.ramp(0, self.panel), key + n)] = total.value

    def _mask(self, rows: Value, first: Value, count: Value, has_bias: Value) -> None:
        scores, scoring, heads, positions = self.scores, self.scoring, self.heads[rows], self.positions[rows]
        with lang.when(scoring.modifies), lang.loop(count) as key:
            at = self.score_at(rows, key)
            scores[at] = scoring.modified(scores[at], heads, positions, first + key)
        with lang.when(has_bias), lang.loop(count) as key:
            at = self.score_at(rows, key)
            scores[at] = scoring.biased(scores[at], self._bias(rows, key), heads)

    def _has_nan(self, count: Value) -> Value:
        """Whether 0 times any of the values is NaN."""
        zeros = lang.Var(lang.const(0, U32.vector(self.lanes)))
        with lang.loop(0, count * self.pitch, self.lanes) as at:
            values = self.values[lang.ramp(at, self.lanes)]
            zeros.value |= (values - values).bitcast(U32)
        return lang.any_lane(~zeros.value.eq(0))

    def _add_panel(self, panel: Value, count: Value, has_bias: Value) -> None:
        def value(key: Value) -> Column:
            return lambda d: self.values[d + key * self.pitch]

        def visible(row: Value) -> Iterator[Value]:
            with lang.loop(count) as key, lang.when(~is_hidden(self._bias(row, key))):
                yield key

        no, end = lang.const(False, BOOL), lang.minimum(panel + self.panel, self.task.rows)
        # A weight of 0 does not hide a NaN, so then each row skips its hidden keys.
        careful = lang.choose(has_bias, lambda: self._has_nan(count), lambda: no) if self.source.sparse else no
        with lang.when(careful), lang.loop(panel, end) as row:
            for dims in runs(self.value_size, _tile_width(1)):
                self.add_values([row], [dims], visible(row), value)
        with lang.otherwise():
            for dims in runs(self.value_size, _tile_width(TILE)):
                with lang.loop(panel, end, TILE) as row:
                    self.add_values([row + n for n in range(TILE)], [dims], _unrolled(0, count), value)


class _DimensionLanes(_Attention):
    """For heads of one token. It lists the keys that the mask shows, and loads each of those once for all the heads."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, 64, task.capacity)
        self.rows = [lang.index(row) for row in range(task.capacity)]
        self.filled = lang.index(task.capacity)
        # For each listed key: its position, its row in the source, and its bias.
        self.keys, self.slots = (lang.array(lang.capabilities().index, self.stretch) for _ in range(2))
        self.biases = lang.array(F32, self.stretch)
        self.products = lang.array(F32, task.capacity * self.stretch * self.lanes)  # lanes that add up to each score

    def add_stretch(self, first: Value, count: Value) -> None:
        seen = self._list_keys(first, count)
        with lang.when(seen > 0):
            with lang.loop(seen) as number:
                self._multiply(number)
            with lang.loop(len(self.rows)) as row:
                self.softmax(row, seen, partial(self._scores, row, seen))
            width = _tile_width(len(self.rows)) if len(self.rows) > 1 else 8 * self.lanes
            for start, length in spans(self.value_size, width):
                self.add_values(self.rows, vectors_of(start, length), _unrolled(0, seen), self._value)

    def _list_keys(self, first: Value, count: Value) -> Value:
        seen, position = lang.Var(lang.index(0)), self.positions[0]
        with lang.loop(first, first + count) as key:
            page, slot = self.source.locate(key)
            number, bias = seen.value, self.task.bias(position, key, slot)
            self.keys[number], self.slots[number], self.biases[number] = key, page * PAGE + slot, bias
            seen.value += lang.select(is_hidden(bias), 0, 1)
        return seen.value

    def _value(self, number: Value) -> Column:
        return partial(self.source.element, lang.index(0), VALUE, self.slots[number])

    def _multiply(self, number: Value) -> None:
        slot, lanes, totals = self.slots[number], self.lanes, [_zeros(self.lanes) for _ in self.rows]
        self.source.prefetch_rows(slot + AHEAD, slot)
        for start, length in spans(self.key_size, 8 * lanes):
            for d in vectors_of(start, length):
                key = self.source.element(lang.index(0), KEY, slot, d)
                for row, total in zip(self.rows, totals, strict=True):
                    query = self.queries[self.query_at(row, d)]
                    whole = d.lanes == lanes
                    total.value = lang.fma(query, key, total.value) if whole else total.value + _padded(query * key)
        for row, total in zip(self.rows, totals, strict=True):
            self.products[lang.ramp(self.score_at(row, number) * lanes, lanes)] = total.value

    def _scores(self, row: Value, seen: Value, first: Value) -> Value:
        lanes, numbers, head = self.lanes, lang.ramp(first, self.lanes), self.heads[row]
        products = self.products[lang.ramp(self.score_at(row, first) * lanes, lanes * lanes)]
        score = lang.across_lanes(products, operator.add, lanes)
        beyond = lang.const(range(lanes), I32) >= (seen - first).cast(I32)
        score = self.scoring.modified(score, head, self.positions[0], self.keys[numbers])
        return self.scoring.biased(score, lang.select(beyond, LOWEST, self.biases[numbers]), head)


def _padded(x: Value) -> Value:
    """With zeros, to a whole vector."""
    lanes = lang.capabilities().lanes
    spare = lang.const(range(lanes), I32) >= x.lanes
    return lang.select(spare, 0.0, lang.shuffle(x, [i % x.lanes for i in range(lanes)]))
