"""The kernels of the lightning indexer, which scores keys and picks the best for sparse attention.

Each lane of a CPU, or thread of a GPU, scores one key, so no sum crosses them. A cache of the indexer's keys is
(pages, D, keys in a page), where each key may stand for several tokens.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ggjit import lang
from ggjit.kernels.attention.paged_cache import PAGE, Pages, storable
from ggjit.kernels.core import sorting
from ggjit.kernels.core.grid import is_gpu, per_thread, row_slices
from ggjit.kernels.core.operands import Operand, Row, View, checked, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, I32, Value

MAX_SIZE = 4096  # so that a tile of keys fits a task's private memory
TOKENS = 32  # that share a tile of keys on a CPU
TASK_PAGES = 4  # that a CPU's task scores for one token


def _total(
    q: Operand, w: Operand, at: tuple[Value, ...], key: Callable[[Value], Value], lanes: int, size: int, group: int
) -> Value:
    """The score for the token `at`. `key(d)` has a lane for each of `lanes` keys, or on a GPU for each index in d."""
    result, run = lang.Var(lang.const(0, F32.vector(lanes))), math.gcd(size, 4) if is_gpu() else 1
    with lang.loop(0, q.shape[-2], group) as first:
        rows = [q.row((*at, first + n)) for n in range(group)]
        dots = [lang.Var(lang.const(0, F32.vector(lanes))) for _ in rows]
        with lang.loop(0, size, run) as start:
            own = key(d := lang.ramp(start, run))
            for row, dot in zip(rows, dots, strict=True):
                query = row.f32(d)
                for n in range(run):
                    dot.value = lang.fma(query[n], own[n] if run > 1 else own, dot.value)
        for n, dot in enumerate(dots):
            result.value = lang.fma(lang.maximum(0.0, dot.value), w[*at, first + n].cast(F32), result.value)
    return result.value


def score(
    output: Source, queries: Source, keys: Source, weights: Source, mask: Source, *, size: int, group: int
) -> None:
    """(B, T, H, D), (B, N, D), (B, T, H), (Bm, T, N) -> (B, T, N). `group` heads, which divides H, go at once."""
    target, (q, k, w, m) = View(output, writable=True), map(Operand, (queries, keys, weights, mask))
    sequences, tokens, count = target.shape

    if is_gpu():
        with per_thread(target.shape) as (b, token, key):
            result = _total(q, w, (b, token), k.row((b, key)).f32, 1, size, group)
            target[b, token, key] = result + m[b % m.shape[0], token, key].cast(F32)
        return

    lanes = lang.capabilities().lanes
    width, run = 2 * lanes, math.gcd(size, lanes)
    with per_thread((sequences, lang.ceil_div(tokens, TOKENS), lang.ceil_div(count, width))) as (b, down, across):
        tile, results, first = lang.array(F32, size * width), lang.array(F32, width), across * width
        with lang.loop(width) as n, lang.loop(0, size, run) as start:
            elements = k.row((b, lang.minimum(first + n, count - 1))).f32(lang.ramp(start, run))
            for lane in range(run):
                tile[(start + lane) * width + n] = elements[lane]
        with lang.loop(down * TOKENS, lang.minimum(down * TOKENS + TOKENS, tokens)) as token:
            total = _total(q, w, (b, token), lambda d: tile[lang.ramp(d * width, width)], width, size, group)
            results[lang.ramp(0, width)] = total
            masks = m.row((b % m.shape[0], token))
            lang.strips(
                first,
                lang.minimum(first + width, count),
                lanes,
                lambda key: results[key - first] + masks.f32(key),
                lambda key, value: target.__setitem__((b, token, key), value),
            )


def write(output: Source, keys: Source, *batch: Source, ratio: int) -> None:
    """Of (T, D) keys, stores those of the tokens that end a run of `ratio`."""
    cache, k = View(output, writable=True), Operand(keys)
    with row_slices(k.shape, k.reduces) as mine:
        pages, row = Pages(mine.outer[0], cache.shape[0], *batch), k.row(mine.outer)
        (page, good), slot = pages.own(), pages.position % PAGE
        with lang.when(good & (pages.position % ratio).eq(ratio - 1)):
            mine.each(row.f32, lambda d, x: cache.__setitem__((page, d, slot // ratio), storable(x, cache.dtype)))


class _Round:
    """As many tokens as have room for their scores at once. A row of scores is as long as the page table allows."""

    def __init__(self, scores: Source, table: Source, tokens: Value, scalars: Sequence[Any], ratio: int) -> None:
        number, longest = map(scalar, scalars)  # of this round; the most pages in a sequence
        self.pitch = lang.minimum(scalar(table.shape[1]), longest) * (PAGE // ratio)
        most = scalar(scores.shape[0]) // self.pitch
        self.first, self._ratio = number * most, ratio
        self.tokens = lang.clamp(tokens - self.first, 0, most)

    def keys(self, position: Value) -> Value:
        """How many a token sees."""
        return (checked(position, self.pitch * self._ratio) + 1) // self._ratio


def score_pages(output: Source, *sources: Any, size: int, group: int, ratio: int, top_k: int) -> None:
    """Scores one round's tokens, as integers that are least for the best key. A token with few keys needs no scores."""
    scores, (q, w, cache), batch = View(output, writable=True), map(Operand, sources[:3]), sources[3:6]
    this, slots = _Round(output, batch[2], q.shape[0], sources[6:], ratio), PAGE // ratio
    width, span = (1, 1) if is_gpu() else (min(2 * lang.capabilities().lanes, slots), TASK_PAGES * PAGE)
    with per_thread((this.tokens, lang.ceil_div(this.pitch, span))) as (row, part):
        pages = Pages(token := this.first + row, cache.shape[0], *batch)
        count = this.keys(pages.position)
        with lang.when(count > top_k), lang.loop(part * span, lang.minimum(part * span + span, count), width) as key:
            page, own = pages[key // slots], lang.ramp(key % slots, width)
            total = _total(q, w, (token,), lambda d: cache[page, d, own], width, size, group)
            scores[(lang.ramp(row * this.pitch + key, width),)] = sorting.key(total, lang.index(-1))


def pick(output: Source, scores: Source, positions: Source, table: Source, *scalars: Any, ratio: int) -> None:
    """Lists the numbers of each token's best keys in order, with ties going to the earliest.

    It finds the worst score that is picked by bisection. Then each thread lists what is picked in its part of the row.
    """
    picks, every = View(output, writable=True), Operand(scores).row(())
    this, top_k = _Round(scores, table, picks.shape[0], scalars, ratio), picks.shape[1]
    with row_slices((this.tokens, top_k), whole_rows=True) as mine:
        token = this.first + mine.outer[0]
        count = this.keys(Operand(positions)[token])
        row = every.part(mine.outer[0] * this.pitch, lang.select(count > top_k, count, 0))
        with lang.when(count <= top_k), mine.loop() as key:
            picks[token, key] = key.cast(I32)
        worst = lang.Var(lang.const(-(1 << 31), I32))
        with lang.rolled(32) as bit:
            middle = worst.value ^ (lang.const(1, I32) << 31 - bit)  # the first step flips the sign
            below = row.sum(lambda key: _one(row[key] < middle), I32)
            worst.value = lang.select(lang.index(below) < top_k, middle, worst.value)
        nan = row.sum(lambda key: _one(row[key].eq(sorting.largest(I32))), I32) > 0
        ties = top_k - lang.index(row.sum(lambda key: _one(row[key] < worst.value), I32))
        length = lang.ceil_div(row.size, mine.step)
        start, stop = mine.start * length, lang.minimum(mine.start * length + length, row.size)
        better, equal = _before(row, start, stop, worst.value, mine.step)
        with lang.loop(start, stop) as key:
            is_better, is_equal = row[key] < worst.value, row[key].eq(worst.value)
            with lang.when(is_better | is_equal & (equal.value < ties)):
                picks[token, better.value + lang.minimum(equal.value, ties)] = lang.select(nan, -1, key.cast(I32))
            better.value += lang.index(_one(is_better))
            equal.value += lang.index(_one(is_equal))


def _one(condition: Value) -> Value:
    return lang.select(condition, lang.const(1, I32), 0)


def _before(row: Row, start: Value, stop: Value, worst: Value, threads: int) -> tuple[lang.Var, lang.Var]:
    """How many scores in the parts of earlier threads are better than `worst`, and how many equal it."""
    if threads == 1:
        return lang.Var(lang.index(0)), lang.Var(lang.index(0))
    counts = lang.array(I32, 2 * threads, "shared")
    own, before = (lang.Var(lang.const(0, I32.vector(2))) for _ in range(2))
    with lang.loop(start, stop) as key:
        own.value += lang.pack([_one(row[key] < worst), _one(row[key].eq(worst))])
    counts[lang.thread() * 2] = own.value
    lang.barrier()
    with lang.loop(lang.thread()) as other:
        before.value += counts[lang.ramp(other * 2, 2)]
    return lang.Var(lang.index(before.value[0])), lang.Var(lang.index(before.value[1]))
