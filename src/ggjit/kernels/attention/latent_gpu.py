"""Attention over the latent cache, on a GPU.

A workgroup takes one split of one token's keys, for as many heads as shared memory has room for. Its threads are first
keys, which they read 16 bytes at a time, and then columns; the weights pass between the two through shared memory.
"""

import math

from ggjit import lang
from ggjit.kernels.attention.latent import LatentAttention, Sizes
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.core.grid import count, unravel, workgroup_size
from ggjit.kernels.core.operands import LOWEST
from ggjit.lang import F32

THREADS = 128


def group_size(sizes: Sizes) -> int:
    """The heads that a workgroup takes, or 0 if this schedule does not suit the device."""
    threads, room = workgroup_size(THREADS), lang.capabilities().shared_bytes
    # Queries, weights, and room for reductions.
    fitting = (heads for heads in (8, 4, 2, 1) if 4 * heads * (sizes.width + 3 * threads) + 8 * threads <= room)
    return next(fitting, 0) if threads % PAGE == 0 else 0


def attend(problem: LatentAttention) -> None:
    rank, width, threads, cache = problem.sizes.rank, problem.sizes.width, workgroup_size(THREADS), problem.cache
    group, run, zero = group_size(problem.sizes), math.gcd(width, 8), lang.const(0.0, F32)
    split, token, team = unravel(lang.tasks(count(problem.grid(group)), threads), problem.grid(group))
    me, (pages, sight), heads = lang.thread(), problem.pages(token), range(group)
    used, first_page, end_page = sight.split(split, problem.sizes.splits)
    queries, weights = lang.array(F32, group * width, "shared"), lang.array(F32, group * threads, "shared")
    columns = [me + first for first in range(0, rank, threads)]
    peaks, totals = lang.Var(lang.const(LOWEST, F32.vector(group))), [lang.Var(zero) for _ in heads]
    sums = [[lang.Var(zero) for _ in columns] for _ in heads]
    # An unused split runs its loops no times: some drivers mishandle a barrier inside a branch.
    end = lang.select(used, lang.minimum(end_page * PAGE, pages.position + 1), 0)

    with lang.loop(lang.select(used, group, 0)) as number:
        for start, row in problem.query(token, team * group + number):
            with lang.loop(me, row.size, threads) as d:
                queries[number * width + start + d] = row.f32(d) * problem.scale
    lang.barrier()
    with lang.loop(first_page * PAGE, end, threads) as first_key:
        lang.barrier()
        key, scores = lang.minimum(first_key + me, end - 1), [lang.Var(zero) for _ in heads]
        latent = cache.row((pages[key // PAGE], key % PAGE))
        with lang.rolled(0, width, run) as d:
            elements = latent.f32(lang.ramp(d, run))
            for head, score in enumerate(scores):
                for lane in range(run):
                    score.value = lang.fma(queries[d + (head * width + lane)], elements[lane], score.value)
        mine = lang.pack([score.value for score in scores])
        peak = lang.maximum(lang.across_threads(mine, lang.maximum), peaks.value)
        weight, shrink, peaks.value = lang.exp(mine - peak), lang.exp(peaks.value - peak), peak
        for head in heads:
            weights[me + head * threads] = weight[head]
            for each in (totals[head], *sums[head]):
                each.value *= shrink[head]
        lang.barrier()
        seen = lang.minimum(end - first_key, threads)
        with lang.loop(0, seen, PAGE) as first:
            page = pages[(first_key + first) // PAGE]
            with lang.loop(lang.minimum(seen - first, PAGE)) as slot:
                values = [cache[page, slot, lang.minimum(d, rank - 1)] for d in columns]
                for head in heads:
                    share = weights[first + slot + head * threads]
                    totals[head].value += share
                    for each, value in zip(sums[head], values, strict=True):
                        each.value = lang.fma(share, value, each.value)
    for head in heads:
        at = (split, token, team * group + head)
        with lang.when(used & (at[2] < problem.heads)):
            for d, each in zip(columns, sums[head], strict=True):
                with lang.when(d < rank):
                    problem.store_sum(at, d, each.value, totals[head].value)
            with lang.when(me.eq(0)):
                problem.store_tail(at, peaks.value[head], totals[head].value)
