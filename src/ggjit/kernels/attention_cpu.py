"""Causal flash attention over the paged cache, on a CPU.

A task is one split of one token's keys, for all the query heads that share a key head. It takes the keys a stretch at a
time: scores, then their exponentials, then the weighted values, with a running maximum between stretches.
"""

import operator

from ggjit import lang
from ggjit.kernels.grid import count, unravel
from ggjit.kernels.operands import LOWEST, Operand, View, scalar
from ggjit.kernels.paging import PAGE, Heads, Pages, key_at, value_at
from ggjit.kernels.sources import Source
from ggjit.lang import F32, Value

STRETCH = 8  # pages
KEYS = STRETCH * PAGE
SPARE = 4  # registers for the operands of a tile of sums


def _tiles(group: int) -> list[tuple[range, int]]:
    """Runs of query heads, each with as many lanes as leave registers for its operands."""
    caps, tiles = lang.capabilities(), []
    for first in range(0, group, 4):
        rows = range(first, min(first + 4, group))
        vectors = min((caps.registers - SPARE) // len(rows), 8)
        tiles.append((rows, caps.lanes << vectors.bit_length() - 1))
    return tiles


def attend(output: Source, queries: Source, keys_values: Source, *rest: Source, heads: Heads) -> None:
    """(T, H, D) queries to (splits, T, H, D + TAIL) partial results. `rest` is the batch's three tensors and the scale."""
    out, q, cache, (*batch, scale) = View(output, writable=True), Operand(queries), Operand(keys_values), rest
    size, group, lanes = heads.size, heads.group, lang.capabilities().lanes
    grid = (cache.shape[1], heads.splits, q.shape[0])  # tokens last: neighbours read the same pages
    head, split, token = unravel(lang.tasks(count(grid)), grid)
    pages = Pages(token, cache.shape[0], *batch)
    used, first_page, end_page = pages.split(split, heads.splits)
    scaled, sums, scores = (lang.array(F32, group * each) for each in (size, size, KEYS))
    peaks, weights, shrinks = (lang.array(F32, group) for _ in range(3))

    def score(page: Value, at: Value) -> None:
        for rows, width in _tiles(group):
            width = min(width, PAGE)
            with lang.loop(0, PAGE, width) as slot:
                totals = [lang.Var(lang.const(0.0, F32.vector(width))) for _ in rows]
                with lang.loop(size) as d:
                    keys = cache[key_at(page, head, lang.ramp(slot, width), d)]
                    for row, total in zip(rows, totals, strict=True):
                        total.value = lang.fma(scaled[row * size + d], keys, total.value)
                for row, total in zip(rows, totals, strict=True):
                    scores[lang.ramp(row * KEYS + at + slot, width)] = total.value

    def soften(row: Value, seen: Value) -> None:
        mine = row * KEYS
        last = (seen - 1) // lanes * lanes  # the last vector may reach into slots that this token must not see
        ahead = lang.const(range(lanes), lang.I32) >= (seen - last).cast(lang.I32)
        scores[lang.ramp(mine + last, lanes)] = lang.select(ahead, LOWEST, scores[lang.ramp(mine + last, lanes)])
        highest, total = lang.Var(lang.splat(peaks[row], lanes)), lang.Var(lang.const(0.0, F32.vector(lanes)))
        with lang.loop(0, seen, lanes) as key:
            highest.value = lang.maximum(scores[lang.ramp(mine + key, lanes)], highest.value)
        peak = lang.across_lanes(highest.value, lang.maximum)
        with lang.loop(0, seen, lanes) as key:
            scores[lang.ramp(mine + key, lanes)] = weight = lang.exp(scores[lang.ramp(mine + key, lanes)] - peak)
            total.value += weight
        shrinks[row] = shrink = lang.exp(peaks[row] - peak)
        peaks[row], weights[row] = peak, weights[row] * shrink + lang.across_lanes(total.value, operator.add)

    def add_values(start: Value, seen: Value) -> None:
        for rows, width in _tiles(group):
            for d in range(0, size, width):
                dims = lang.ramp(d, min(width, size - d))
                totals = [lang.Var(sums[dims + row * size] * shrinks[row]) for row in rows]
                with lang.loop(0, seen, PAGE) as key:
                    page = pages[start + key // PAGE]
                    with lang.loop(lang.minimum(seen - key, PAGE)) as slot:
                        values = cache[value_at(page, head, slot, dims, size)]
                        for row, total in zip(rows, totals, strict=True):
                            total.value = lang.fma(scores[row * KEYS + key + slot], values, total.value)
                for row, total in zip(rows, totals, strict=True):
                    sums[dims + row * size] = total.value

    with lang.when(used):
        with lang.loop(group) as row:
            query = q.row((token, head * group + row))

            def begin(d: Value, x: Value) -> None:
                scaled[d + row * size] = x * scalar(scale)
                sums[d + row * size] = lang.const(0.0, F32)

            lang.strips(0, size, lanes, query.f32, begin)
            peaks[row], weights[row] = lang.const(LOWEST, F32), lang.const(0.0, F32)
        with lang.loop(first_page, end_page, STRETCH) as start:
            stop = lang.minimum(start + STRETCH, end_page)
            seen = lang.minimum(stop * PAGE, pages.position + 1) - start * PAGE
            with lang.loop(start, stop) as number:
                score(pages[number], (number - start) * PAGE)
            with lang.loop(group) as row:
                soften(row, seen)
            add_values(start, seen)
        with lang.loop(group) as row:
            at = (split, token, head * group + row)
            lang.strips(0, size, lanes, lambda d: sums[d + row * size], lambda d, x: out.__setitem__((*at, d), x))
            out[*at, size], out[*at, size + 1] = peaks[row], weights[row]
