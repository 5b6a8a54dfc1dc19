"""Flash attention for many queries with one key head, by one thread of a CPU: a prompt.

Lanes are queries, so nothing is summed across lanes and K and V are never transposed. A task holds a tile of queries,
in panels of a few vectors. It widens a block of keys and values to f32 once, and multiplies each panel by them in
registers. A panel skips a block that its mask hides wholly, and adds no mask where that is all zero.
"""

import operator

from ggjit import lang
from ggjit.kernels.attention.flash import FLOOR, Settings, Team, biased, capped, is_hidden
from ggjit.kernels.core.operands import LOWEST
from ggjit.kernels.core.runs import runs, spans, vectors_of
from ggjit.lang import BOOL, F32, U32, Value

TILE = 64  # queries
DEPTH = 6  # keys, or dimensions of the values, that a panel's sums in registers are for
KEYS = 8 * DEPTH
AHEAD = 8  # keys between a prefetch and its use
MOST_SIZES = 2048  # of a key and a value together, for the arrays to fit a thread's scratch memory


def suits(settings: Settings) -> bool:
    return lang.capabilities().lanes > 1 and settings.key_size + settings.value_size <= MOST_SIZES


def attend(team: Team, tile: Value) -> None:
    """The team's queries are numbered by token and then by head, and this task takes one TILE of them."""
    task = _Task(team, tile * TILE)
    task.begin()
    with lang.loop(team.start, team.stop, KEYS) as first:
        task.add_block(first, lang.minimum(team.stop - first, KEYS))
    task.store()


def _either(x: Value) -> Value:
    return ~lang.across_lanes(x, operator.or_).eq(0)


class _Task:
    def __init__(self, team: Team, first: Value) -> None:
        caps, problem = lang.capabilities(), team.problem
        self.team, self.problem, self.first, self.lanes = team, problem, first, caps.lanes
        self.count = lang.minimum(problem.tokens * problem.group - first, TILE)
        self.panel = caps.lanes * (4 if caps.registers >= 32 and caps.lanes == 4 else 2)
        self.key_size, self.value_size = problem.settings.key_size, problem.settings.value_size
        self.pitch = -(-self.value_size // DEPTH) * DEPTH
        # (panels, dimensions, queries)
        self.queries, self.sums = lang.array(F32, TILE * self.key_size), lang.array(F32, TILE * self.pitch)
        self.peaks, self.weights, self.slopes = (lang.array(F32, TILE) for _ in range(3))
        self.mask_rows, self.rows = lang.array(caps.index, TILE), lang.array(caps.index, KEYS)
        # (keys, dimensions)
        self.keys, self.values = lang.array(F32, KEYS * self.key_size), lang.array(F32, KEYS * self.pitch)
        # One panel's: (keys, queries) and (queries, keys)
        self.scores, self.biases = (lang.array(F32, KEYS * self.panel) for _ in range(2))

    def _query(self, number: Value) -> tuple[Value, Value]:
        """Its token and its head. The last one fills the rest of its panel."""
        number = self.first + lang.minimum(number, self.count - 1)
        return number // self.problem.group, self.team.head + number % self.problem.group

    def _place(self, number: Value, d: Value, size: int) -> Value:
        return d * self.panel + (number // self.panel * (self.panel * size) + number % self.panel)

    def begin(self) -> None:
        filled = lang.ceil_div(self.count, self.panel) * self.panel
        with lang.loop(filled) as number:
            token, head = self._query(number)
            for d in runs(self.key_size, self.lanes):
                self.queries[self._place(number, d, self.key_size)] = self.team.query(token, head, d)
            self.peaks[number], self.weights[number] = lang.const(FLOOR, F32), lang.const(0.0, F32)
            self.mask_rows[number], self.slopes[number] = self.team.mask_row(token, head), self.team.slope(head)
        with lang.loop(0, filled * self.pitch, self.lanes) as at:
            self.sums[lang.ramp(at, self.lanes)] = lang.const(0.0, F32)

    def add_block(self, first: Value, count: Value) -> None:
        if self.problem.rows:
            with lang.loop(count) as key:
                self.rows[key] = self.team.row(first + key)
        widened, spoiled = lang.Var(lang.const(False, BOOL)), lang.Var(lang.const(False, BOOL))
        with lang.loop(0, self.count, self.panel) as panel:
            shown, has_bias = self._read_mask(panel, first, count)
            with lang.when(shown):
                with lang.when(~widened.value):
                    widened.value, spoiled.value = lang.const(True, BOOL), self._widen(first, count)
                self._score(panel, count)
                self._adjust(panel, count, has_bias)
                shrinks = self._soften(panel, count)
                with lang.when(spoiled.value & has_bias):  # 0 times what lies under a hidden key would be NaN
                    self._add_values(panel, count, shrinks, careful=True)
                with lang.otherwise():
                    self._add_values(panel, count, shrinks, careful=False)

    def _read_mask(self, panel: Value, first: Value, count: Value) -> tuple[Value, Value]:
        """Whether any of the block is shown to the panel, and whether any of its mask is not 0."""
        if not self.problem.hides:
            return lang.const(True, BOOL), lang.const(False, BOOL)
        shown, nonzero = (lang.Var(lang.const(0, U32.vector(self.lanes))) for _ in range(2))
        lowest = lang.const(LOWEST, F32).bitcast(U32)
        with lang.loop(self.panel) as number:
            mask_row = self.mask_rows[panel + number]

            def read(key: Value) -> None:
                self.biases[key + number * KEYS] = bias = self.team.bias(mask_row, first + key, self.rows[key])
                shown.value |= bias.bitcast(U32) ^ lowest
                nonzero.value |= bias.bitcast(U32)

            with lang.when(count.eq(KEYS)):
                for keys in vectors_of(lang.index(0), KEYS):
                    read(keys)
            with lang.otherwise(), lang.loop(count) as key:
                read(key)
        return _either(shown.value), _either(nonzero.value)

    def _widen(self, first: Value, count: Value) -> Value:
        """Returns whether any value is infinite or NaN."""
        spoiled = lang.Var(lang.const(0, U32.vector(self.lanes)))
        with lang.loop(lang.ceil_div(count, DEPTH) * DEPTH) as slot:
            key = lang.minimum(slot, count - 1)
            row = self.rows[key] if self.problem.rows else first + key
            with lang.when(row >= 0):
                self.team.prefetch(row + AHEAD, row + AHEAD)
                for start, length in spans(self.key_size, 8 * self.lanes):
                    for d in vectors_of(start, length):
                        self.keys[d + slot * self.key_size] = self.team.key(row, d)
                for start, length in spans(self.value_size, 8 * self.lanes):
                    for d in vectors_of(start, length):
                        self.values[d + slot * self.pitch] = value = self.team.value(row, d)
                        zero = (value - value).bitcast(U32)
                        spoiled.value |= lang.shuffle(zero, [i % d.lanes for i in range(self.lanes)])
            with lang.otherwise():
                for d in runs(self.value_size, self.lanes):
                    self.values[d + slot * self.pitch] = lang.const(0.0, F32)
            for spare in range(self.value_size, self.pitch):
                self.values[slot * self.pitch + spare] = lang.const(0.0, F32)
        return _either(spoiled.value) if self.problem.hides else lang.const(False, BOOL)

    def _vectors(self, start: Value) -> list[Value]:
        return vectors_of(start, self.panel)

    def _biases(self, key: Value, numbers: Value) -> Value:
        return self.biases[numbers * KEYS + key]

    def _score(self, panel: Value, count: Value) -> None:
        zero = lang.const(0.0, F32.vector(self.lanes))
        with lang.loop(0, count, DEPTH) as key:
            places = [self._vectors((key + i) * self.panel) for i in range(DEPTH)]
            totals = [[lang.Var(zero) for _ in row] for row in places]
            with lang.loop(self.key_size) as d:
                queries = [self.queries[at] for at in self._vectors(panel * self.key_size + d * self.panel)]
                for i, row in enumerate(totals):
                    element = self.keys[key * self.key_size + d + i * self.key_size]
                    for query, total in zip(queries, row, strict=True):
                        total.value = lang.fma(element, query, total.value)
            _store(self.scores, places, totals)

    def _adjust(self, panel: Value, count: Value, has_bias: Value) -> None:
        scores, softcap = self.scores, self.problem.softcap
        with lang.when(~softcap.eq(0.0)), lang.loop(0, count * self.panel, self.lanes) as start:
            at = lang.ramp(start, self.lanes)
            scores[at] = capped(scores[at], softcap)
        with lang.when(has_bias), lang.loop(count) as key:
            for numbers in self._vectors(lang.index(0)):
                at = numbers + key * self.panel
                scores[at] = biased(scores[at], self._biases(key, numbers), self.slopes[numbers + panel])

    def _soften(self, panel: Value, count: Value) -> list[Value]:
        """Turns scores into weights. Returns what the earlier sums must be multiplied by."""
        scores, mine = self.scores, self._vectors(panel)
        peaks = [lang.Var(self.peaks[at]) for at in mine]
        totals = [lang.Var(lang.const(0.0, F32.vector(self.lanes))) for _ in mine]
        with lang.loop(count) as key:
            for at, peak in zip(self._vectors(key * self.panel), peaks, strict=True):
                peak.value = lang.maximum(scores[at], peak.value)
        with lang.loop(count) as key:
            for at, peak, total in zip(self._vectors(key * self.panel), peaks, totals, strict=True):
                scores[at] = weight = lang.exp(scores[at] - peak.value)
                total.value += weight
        shrinks = [lang.exp(self.peaks[at] - peak.value) for at, peak in zip(mine, peaks, strict=True)]
        for at, peak, total, shrink in zip(mine, peaks, totals, shrinks, strict=True):
            self.peaks[at], self.weights[at] = peak.value, lang.fma(self.weights[at], shrink, total.value)
        return shrinks

    def _add_values(self, panel: Value, count: Value, shrinks: list[Value], careful: bool) -> None:
        with lang.loop(0, self.pitch, DEPTH) as d:
            places = [self._vectors(panel * self.pitch + (d + i) * self.panel) for i in range(DEPTH)]
            totals = [[lang.Var(self.sums[at] * x) for at, x in zip(row, shrinks, strict=True)] for row in places]
            with lang.loop(count) as key:
                weights = [self.scores[at] for at in self._vectors(key * self.panel)]
                hidden = [is_hidden(self._biases(key, numbers)) for numbers in self._vectors(lang.index(0))]
                for i, row in enumerate(totals):
                    element = self.values[key * self.pitch + d + i]
                    for weight, skipped, total in zip(weights, hidden, row, strict=True):
                        shown = lang.select(skipped, 0.0, element) if careful else element
                        total.value = lang.fma(weight, shown, total.value)
            _store(self.sums, places, totals)

    def store(self) -> None:
        out, size = self.problem.out, self.value_size
        with lang.loop(self.count) as number:
            result = self.team.result(*self._query(number))
            for d in runs(size, self.lanes):
                out[result, d] = self.sums[self._place(number, d, self.pitch)]
            out[result, size], out[result, size + 1] = self.peaks[number], self.weights[number]


def _store(array: lang.Array, places: list[list[Value]], totals: list[list[lang.Var]]) -> None:
    for row, sums in zip(places, totals, strict=True):
        for at, total in zip(row, sums, strict=True):
            array[at] = total.value
