"""Causal attention over sequences that are packed end to end, and its gradients, as in FlashAttention-2.

No score is stored: the forward kernel keeps each query's log of its sum of weights, and the backward ones compute the
scores again. All three have one form. A thread owns some tokens of one head, one in each lane, and sweeps over the
tokens that they meet a few at a time, so nothing is summed across lanes or threads.

Queries are (T, H, DK), keys (T, HK, DK) and values (T, HK, DV). `spans` is (T, 3) integers: each token's position, the
first token that it sees, and the last that sees it. Neither of those two ever falls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ggjit import lang
from ggjit.kernels.attention.scoring import FLOOR, Scoring, SoftCap
from ggjit.kernels.core.grid import is_gpu, per_thread
from ggjit.kernels.core.operands import LOWEST, Operand, Row, View, scalar
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.packed_cpu import CACHE_LINE
from ggjit.lang import F32, I32, Value

POSITION, FIRST, LAST = range(3)
Tile = list[list[Value]]  # by the other token, and then by the vector of own tokens


class _Sweep:
    """A thread's own tokens, which are queries unless `of_keys`."""

    def __init__(self, at: Sequence[Value], heads: Value, spans: Operand, of_keys: bool) -> None:
        (self.head, number), self.heads, self.spans, self.of_keys = at, heads, spans, of_keys
        self.lanes = lang.capabilities().lanes
        self.size, self.step = _own_tokens(), 4 if is_gpu() else lang.capabilities().registers // 4
        self.vectors, self.start = range(0, self.size, self.lanes), number * self.size
        self.count, self.last = lang.minimum(spans.shape[0] - self.start, self.size), spans.shape[0] - 1
        copy = self.gather(spans.row, 3, I32)
        self.own = [[self.vector(copy, column, at) for column in range(3)] for at in self.vectors]

    def vector(self, array: lang.Array, column: Value | int, at: int) -> Value:
        return array[lang.ramp(column * self.size + at, self.lanes)]

    def gather(self, row_of: Callable[[list[Value]], Row], columns: int, type: lang.Type = F32) -> lang.Array:
        """(columns, own tokens), in which the last token fills the spare lanes."""
        array = lang.array(type, columns * self.size)
        with lang.loop(self.size) as token:
            row = row_of([lang.minimum(self.start + token, self.last)])
            with lang.loop(columns) as column:
                array[column * self.size + token] = row[column].cast(type)
        return array

    def transposed(self, x: Operand, columns: int) -> lang.Array:
        return self.gather(lambda at: self.row(x, at[0]), columns)

    def zeros(self, columns: int) -> lang.Array:
        array = lang.array(F32, columns * self.size)
        with lang.loop(0, columns * self.size, self.lanes) as at:
            array[lang.ramp(at, self.lanes)] = lang.const(0.0, F32)
        return array

    def row(self, x: Operand, token: Value) -> Row:
        return x.row([token, self.head // (self.heads // x.shape[1])])

    @contextmanager
    def others(self) -> Iterator[list[Value]]:
        """A loop over the tokens on the other side. The last few may lie past the end."""
        end = self.start + self.count - 1
        first = self.start if self.of_keys else lang.index(self.spans[self.start, FIRST])
        with lang.loop(first, (lang.index(self.spans[end, LAST]) if self.of_keys else end) + 1, self.step) as token:
            yield [token + n for n in range(self.step)]

    def rows(self, x: Operand, tokens: Sequence[Value]) -> list[Row]:
        return [self.row(x, lang.minimum(token, self.last)) for token in tokens]

    def dots(self, own: lang.Array, x: Operand, tokens: Sequence[Value]) -> Tile:
        rows, zero = self.rows(x, tokens), lang.const(0.0, F32.vector(self.lanes))
        sums = [[lang.Var(zero) for _ in self.vectors] for _ in rows]
        view = View(x.source)
        for token in tokens if not is_gpu() else ():  # a head's rows are too far apart for the processor to follow
            with lang.loop(0, x.shape[2], CACHE_LINE // view.dtype.size) as column:
                ahead = view.place((token + self.step, self.head // (self.heads // x.shape[1]), column))
                view.buffer.prefetch(ahead * view.dtype.size)
        with lang.loop(x.shape[2]) as column:
            vectors = [self.vector(own, column, at) for at in self.vectors]
            for row, totals in zip(rows, sums, strict=True):
                for vector, total in zip(vectors, totals, strict=True):
                    total.value = lang.fma(vector, row.f32(column), total.value)
        return [[total.value for total in totals] for totals in sums]

    def add(
        self, sums: lang.Array, weights: Tile, x: Operand, tokens: Sequence[Value], decays: Sequence[Value] = ()
    ) -> None:
        """Adds the other tokens' rows, each times its weight, to the sums times their `decays`."""
        rows = self.rows(x, tokens)
        with lang.loop(x.shape[2]) as column:
            for n, at in enumerate(self.vectors):
                total = self.vector(sums, column, at) * (decays[n] if decays else 1.0)
                for row, own in zip(rows, weights, strict=True):
                    total = lang.fma(own[n], row.f32(column), total)
                sums[lang.ramp(column * self.size + at, self.lanes)] = total

    def score(self, dot: Value, token: Value, vector: int, scale: Value, scoring: Scoring) -> tuple[Value, Value]:
        """A score, which is LOWEST if it is hidden, and its derivative by the dot product."""
        own, other = self.own[vector], token.cast(I32)
        mine = lang.spread(self.start.cast(I32), range(self.vectors[vector], self.vectors[vector] + self.lanes))
        visible = (other >= mine) & (other <= own[LAST]) if self.of_keys else (other <= mine) & (other >= own[FIRST])
        score, slope, positions = dot * scale, scale, (own[POSITION], own[POSITION] + other - mine)
        query, key = map(lang.index, positions[::-1] if self.of_keys else positions)
        for modify in scoring.score_mods:
            assert isinstance(modify, SoftCap)
            score = modify(score, self.head, query, key)
            slope *= 1.0 - score * score * modify.cap**-2
        return lang.select(visible & scoring.mask(query, key) if scoring.mask else visible, score, LOWEST), slope

    def store(self, output: Source, array: lang.Array, columns: int, first: int = 0) -> None:
        out = View(output, writable=True)
        with lang.loop(self.count) as token, lang.loop(columns) as column:
            out[self.start + token, self.head, first + column] = array[column * self.size + token]


def _own_tokens() -> int:
    return 1 if is_gpu() else 2 * lang.capabilities().lanes


@dataclass(frozen=True)
class Kernels:
    key_size: int
    value_size: int
    scoring: Scoring

    def forward(self, output: Source, *sources: Any) -> None:
        """Gives (T, H, DV + 1): the result, and the log of the sum of weights. The (H,) sinks are optional."""
        (q, k, v, *sinks, spans), scale = map(Operand, sources[:-1]), scalar(sources[-1])
        with per_thread((q.shape[1], lang.ceil_div(q.shape[0], _own_tokens()))) as at:
            sweep = _Sweep(at, q.shape[1], spans, of_keys=False)
            queries, sums = sweep.transposed(q, self.key_size), sweep.zeros(self.value_size + 1)
            floor = sinks[0][sweep.head].cast(F32) if sinks else lang.const(FLOOR, F32)
            peaks = [lang.Var(lang.splat(floor, sweep.lanes)) for _ in sweep.vectors]
            totals = [lang.Var(lang.const(float(len(sinks)), F32.vector(sweep.lanes))) for _ in sweep.vectors]
            with sweep.others() as tokens:
                tile, decays = sweep.dots(queries, k, tokens), []
                for n, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                    highest = before = peak.value
                    for token, own in zip(tokens, tile, strict=True):
                        own[n] = sweep.score(own[n], token, n, scale, self.scoring)[0]
                        highest = lang.maximum(highest, own[n])
                    for own in tile:
                        own[n] = _weight(own[n] - highest)
                    decays.append(_weight(before - highest))
                    peak.value, total.value = highest, sum((own[n] for own in tile), total.value * decays[n])
                sweep.add(sums, tile, v, tokens, decays)
            for first, peak, total in zip(sweep.vectors, peaks, totals, strict=True):
                inverse = 1.0 / total.value
                with lang.loop(self.value_size) as column:
                    sums[lang.ramp(column * sweep.size + first, sweep.lanes)] *= inverse
                sums[lang.ramp(self.value_size * sweep.size + first, sweep.lanes)] = peak.value + lang.log(total.value)
            sweep.store(output, sums, self.value_size + 1)

    def backward(self, output: Source, *sources: Any, of_keys: bool) -> None:
        """Gives the queries' gradient, or with `of_keys` (T, H, DK + DV): each query head's part of the others'.

        `g` is the result's gradient. `stats` is (T, H, 2): the log from `forward`, and the result's product with `g`.
        """
        (q, k, v, g, stats, spans), scale = map(Operand, sources[:-1]), scalar(sources[-1])
        with per_thread((q.shape[1], lang.ceil_div(q.shape[0], _own_tokens()))) as at:
            sweep = _Sweep(at, q.shape[1], spans, of_keys)
            own, others = ((k, v), (q, g)) if of_keys else ((q, g), (k, v))
            first, second = sweep.transposed(own[0], self.key_size), sweep.transposed(own[1], self.value_size)
            own_stats, sums = sweep.transposed(stats, 2), sweep.zeros(self.key_size)
            value_sums = sweep.zeros(self.value_size) if of_keys else sums
            with sweep.others() as tokens:
                weights, slopes = sweep.dots(first, others[0], tokens), sweep.dots(second, others[1], tokens)
                for token, row, weight, slope in zip(tokens, sweep.rows(stats, tokens), weights, slopes, strict=True):
                    for n, lane in enumerate(sweep.vectors):
                        log, mean = (row.f32(i) if of_keys else sweep.vector(own_stats, i, lane) for i in range(2))
                        score, derivative = sweep.score(weight[n], token, n, scale, self.scoring)
                        weight[n] = _weight(score - log)
                        slope[n] = weight[n] * (slope[n] - mean) * derivative
                sweep.add(sums, slopes, others[0], tokens)
                if of_keys:
                    sweep.add(value_sums, weights, g, tokens)
            sweep.store(output, sums, self.key_size)
            if of_keys:
                sweep.store(output, value_sums, self.value_size, self.key_size)


def _weight(exponent: Value) -> Value:
    """Tiny weights are dropped, since their products would be subnormal, and slow."""
    return lang.select(exponent < -40.0, 0.0, lang.exp(lang.maximum(-40.0, exponent)))
