"""Flash attention for a few heads of one token, by one thread: generation on a CPU, and a GPU's last resort.

Lanes are dimensions, and each vector of a key or a value is loaded once for all the heads. Keys are taken a stretch at
a time, and only those that the mask shows are listed, so nothing under a hidden key is ever read.
"""

from ggjit import lang
from ggjit.kernels.attention.flash import FLOOR, Team, biased, capped, is_hidden
from ggjit.kernels.attention.online_softmax import Softmax
from ggjit.kernels.core.operands import LOWEST
from ggjit.kernels.core.runs import runs, spans, vectors_of
from ggjit.lang import F32, Value

KEYS = 64
AHEAD = 16  # keys between a prefetch and its use


def attend(team: Team, token: Value, heads: int) -> None:
    task, mask_row = _Task(team, heads), team.mask_row(token, team.head)
    task.begin(token)
    with lang.loop(team.start, team.stop, KEYS) as first:
        seen = task.list_keys(mask_row, first, lang.minimum(first + KEYS, team.stop))
        with lang.when(seen > 0):
            with lang.loop(seen) as slot:
                task.score(slot)
            with lang.loop(heads) as head:
                task.soften(head, seen)
            task.add_values(seen)
    task.store(token)


def _lane_sums(x: Value, count: int) -> Value:
    """The sum of each of the `count` vectors that lie end to end in `x`."""
    while x.lanes > count:
        half = x.lanes // count // 2
        lower = [i // half * 2 * half + i % half for i in range(x.lanes // 2)]
        x = lang.shuffle(x, lower) + lang.shuffle(x, [i + half for i in lower])
    return x


def _padded(x: Value, lanes: int) -> Value:
    spare = lang.const(range(lanes), lang.I32) >= x.lanes
    return lang.select(spare, 0.0, lang.shuffle(x, [i % x.lanes for i in range(lanes)]))


class _Task:
    def __init__(self, team: Team, heads: int) -> None:
        settings, self.lanes = team.problem.settings, lang.capabilities().lanes
        self.team, self.heads, self.key_size, self.value_size = team, heads, settings.key_size, settings.value_size
        self.rows, self.biases = lang.array(lang.capabilities().index, KEYS), lang.array(F32, KEYS)
        # These have a row for each head. `products` holds a vector for each key, whose lanes add up to its score.
        self.queries, self.sums, self.products, self.slopes = (
            lang.array(F32, heads * max(size, 1)) for size in (self.key_size, self.value_size, KEYS * self.lanes, 1)
        )
        self.softmax = Softmax(heads, KEYS)

    def begin(self, token: Value) -> None:
        with lang.loop(self.heads) as head:
            for d in runs(self.key_size, self.lanes):
                self.queries[d + head * self.key_size] = self.team.query(token, self.team.head + head, d)
            for d in runs(self.value_size, self.lanes):
                self.sums[d + head * self.value_size] = lang.const(0.0, F32)
            self.softmax.begin(head, FLOOR)
            self.slopes[head] = self.team.slope(self.team.head + head)

    def list_keys(self, mask_row: Value, start: Value, stop: Value) -> Value:
        seen = lang.Var(lang.index(0))
        with lang.loop(start, stop) as key:
            self.rows[seen.value] = row = self.team.row(key)
            self.biases[seen.value] = bias = self.team.bias(mask_row, key, row)
            seen.value += lang.select(is_hidden(bias), 0, 1)
        return seen.value

    def score(self, slot: Value) -> None:
        row, lanes = self.rows[slot], self.lanes
        self.team.prefetch(row + AHEAD, row)
        totals = [lang.Var(lang.const(0.0, F32.vector(lanes))) for _ in range(self.heads)]
        for start, length in spans(self.key_size, 8 * lanes):
            for d in vectors_of(start, length):
                key = self.team.key(row, d)
                for head, total in enumerate(totals):
                    query = self.queries[d + head * self.key_size]
                    whole = d.lanes == lanes
                    total.value = (
                        lang.fma(query, key, total.value) if whole else total.value + _padded(query * key, lanes)
                    )
        for head, total in enumerate(totals):
            self.products[lang.ramp((slot + head * KEYS) * lanes, lanes)] = total.value

    def soften(self, head: Value, seen: Value) -> None:
        lanes = self.lanes

        def scores(slot: Value) -> Value:
            score = _lane_sums(self.products[lang.ramp((slot + head * KEYS) * lanes, lanes * lanes)], lanes)
            beyond = lang.const(range(lanes), lang.I32) >= (seen - slot).cast(lang.I32)
            bias = lang.select(beyond, LOWEST, self.biases[lang.ramp(slot, lanes)])
            return biased(capped(score, self.team.problem.softcap), bias, self.slopes[head])

        self.softmax.add(head, seen, scores)

    def add_values(self, seen: Value) -> None:
        vectors = (lang.capabilities().registers - 2) // (self.heads + 1) if self.heads > 1 else 8
        for start, length in spans(self.value_size, self.lanes << vectors.bit_length() - 1):
            self._add_tile(vectors_of(start, length), seen)

    def _add_tile(self, dims: list[Value], seen: Value) -> None:
        places = [(head, d) for d in dims for head in range(self.heads)]
        totals = [lang.Var(self.sums[d + head * self.value_size] * self.softmax.shrinks[head]) for head, d in places]
        with lang.loop(seen) as slot:
            row, weights = self.rows[slot], [self.softmax.scores[slot + head * KEYS] for head in range(self.heads)]
            for (head, d), total in zip(places, totals, strict=True):
                total.value = lang.fma(weights[head], self.team.value(row, d), total.value)
        for (head, d), total in zip(places, totals, strict=True):
            self.sums[d + head * self.value_size] = total.value

    def store(self, token: Value) -> None:
        out, size = self.team.problem.out, self.value_size
        with lang.loop(self.heads) as head:
            result = self.team.result(token, self.team.head + head)
            for d in runs(size, self.lanes):
                out[result, d] = self.sums[d + head * size]
            out[result, size], out[result, size + 1] = self.softmax.peaks[head], self.softmax.weights[head]
