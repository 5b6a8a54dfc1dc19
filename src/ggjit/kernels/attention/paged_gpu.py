"""Flash attention over the paged cache, on a GPU.

A workgroup takes one split of one token's keys, for a group of query heads with one key head. Its threads are first
keys, which they score, and then dimensions, which they sum; the weights pass between the two through shared memory.
"""

from ggjit import lang
from ggjit.kernels.attention.paged_cache import KEY, MOST_HEADS, PAGE, VALUE, Attention, Heads
from ggjit.kernels.core.grid import count, unravel
from ggjit.kernels.core.operands import LOWEST
from ggjit.lang import F32, Capabilities, Value


def _threads(size: int, caps: Capabilities) -> int:
    return min(64 if size <= 64 else 128, caps.workgroup)


def _room(size: int, caps: Capabilities) -> int:
    """How many heads' queries, weights and reductions fit in shared memory."""
    threads = _threads(size, caps)
    return (caps.shared_bytes - 8 * threads) // (4 * (size + 3 * threads)) if threads >= PAGE else 0


def most_heads(size: int, caps: Capabilities) -> int:
    """For one task. Fewer heads in a workgroup are far better than no workgroups."""
    return room if 0 < (room := _room(size, caps)) < MOST_HEADS else MOST_HEADS


def suits(heads: Heads) -> bool:
    return heads.group <= _room(heads.size, lang.capabilities())


def attend(problem: Attention) -> None:
    size, rows, cache = problem.heads.size, range(problem.heads.group), problem.cache
    threads = _threads(size, lang.capabilities())
    team, split, token = unravel(lang.tasks(count(problem.grid), threads), problem.grid)
    head, me, (pages, sight) = team // problem.heads.groups, lang.thread(), problem.pages(token)
    used, first_page, end_page = sight.split(split, problem.heads.splits)
    queries, weights = lang.array(F32, len(rows) * size, "shared"), lang.array(F32, len(rows) * threads, "shared")
    zero = lang.const(0.0, F32)
    dims = [me + first for first in range(0, size, threads)]
    peaks, totals = [lang.Var(lang.const(LOWEST, F32)) for _ in rows], [lang.Var(zero) for _ in rows]
    sums = [[lang.Var(zero) for _ in dims] for _ in rows]
    # An unused split runs its loops no times: some drivers mishandle a barrier inside a branch.
    end = lang.select(used, lang.minimum(end_page * PAGE, sight.last + 1), 0)

    def value_at(page: Value, slot: Value, d: Value) -> Value:
        element = cache.element(page, head, VALUE, slot, d)
        return element * cache.scale(page, head, VALUE, slot, d) if cache.quantized else element

    with lang.loop(lang.select(used, len(rows), 0)) as number:
        query = problem.q.row((token, team * len(rows) + number))
        with lang.loop(me, size, threads) as d:
            queries[number * size + d] = query.f32(d) * problem.scale
    with lang.loop(first_page * PAGE, end, threads) as start:
        lang.barrier()
        key, scores = lang.clamp(start + me, sight.first, end - 1), [lang.Var(zero) for _ in rows]
        page = pages[key // PAGE]
        with lang.loop(0, size, cache.run) as first:
            scale = cache.scale(page, head, KEY, key % PAGE, first) if cache.quantized else None
            with lang.loop(first, first + cache.run) as d:
                element = cache.element(page, head, KEY, key % PAGE, d)
                element = element if scale is None else element * scale
                for row in rows:
                    scores[row].value = lang.fma(queries[d + row * size], element, scores[row].value)
        for row in rows:
            peak = lang.maximum(lang.across_threads(scores[row].value, lang.maximum), peaks[row].value)
            weights[me + row * threads] = lang.exp(scores[row].value - peak)
            shrink, peaks[row].value = lang.exp(peaks[row].value - peak), peak
            for each in (totals[row], *sums[row]):
                each.value *= shrink
        lang.barrier()
        seen = lang.minimum(end - start, threads)
        with lang.loop(0, seen, PAGE) as first:
            page = pages[(start + first) // PAGE]
            with lang.loop(lang.maximum(sight.first - start - first, 0), lang.minimum(seen - first, PAGE)) as slot:
                values = [value_at(page, slot, lang.minimum(d, size - 1)) for d in dims]
                for row in rows:
                    weight = weights[first + slot + row * threads]
                    totals[row].value += weight
                    for each, value in zip(sums[row], values, strict=True):
                        each.value = lang.fma(weight, value, each.value)
    for row in rows:
        at = (split, token, team * len(rows) + row)
        for d, each in zip(dims, sums[row], strict=True):
            with lang.when(used & (d < size)):
                problem.out[*at, d] = each.value
        with lang.when(used & me.eq(0)):
            problem.out[*at, size], problem.out[*at, size + 1] = peaks[row].value, totals[row].value
