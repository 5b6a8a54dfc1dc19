"""The kernel of `lightning_indexer`, which gives the scores by which sparse attention picks keys.

Each lane of a CPU, or thread of a GPU, takes one key, so no sum crosses them.
"""

import math
from collections.abc import Callable

from ggjit import lang
from ggjit.kernels.core.grid import is_gpu, per_thread
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, Value

MAX_SIZE = 4096  # so that a tile of keys fits a task's private memory
TOKENS = 32  # that share a tile of keys on a CPU


def score(
    output: Source, queries: Source, keys: Source, weights: Source, mask: Source, *, size: int, group: int
) -> None:
    """(B, T, H, D), (B, N, D), (B, T, H), (Bm, T, N) -> (B, T, N). `group` heads, which divides H, go at once."""
    target, (q, k, w, m) = View(output, writable=True), map(Operand, (queries, keys, weights, mask))
    sequences, tokens, count = target.shape

    def total(b: Value, token: Value, key: Callable[[Value], Value], lanes: int, run: int) -> Value:
        """`key(d)` has a lane for each of `lanes` keys, or one for each of `run` indices d."""
        result = lang.Var(lang.const(0, F32.vector(lanes)))
        with lang.loop(0, q.shape[2], group) as first:
            rows = [q.row((b, token, first + n)) for n in range(group)]
            dots = [lang.Var(lang.const(0, F32.vector(lanes))) for _ in rows]
            with lang.loop(0, size, run) as start:
                own = key(d := lang.ramp(start, run))
                for row, dot in zip(rows, dots, strict=True):
                    query = row.f32(d)
                    for n in range(run):
                        dot.value = lang.fma(query[n], own[n] if run > 1 else own, dot.value)
            for n, dot in enumerate(dots):
                weight = w[b, token, first + n].cast(F32)
                result.value = lang.fma(lang.maximum(dot.value, 0.0), weight, result.value)
        return result.value

    if is_gpu():
        with per_thread(target.shape) as (b, token, key):
            result = total(b, token, k.row((b, key)).f32, 1, math.gcd(size, 4))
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
            results[lang.ramp(0, width)] = total(b, token, lambda d: tile[lang.ramp(d * width, width)], width, 1)
            masks = m.row((b % m.shape[0], token))
            lang.strips(
                first,
                lang.minimum(first + width, count),
                lanes,
                lambda key: results[key - first] + masks.f32(key),
                lambda key, value: target.__setitem__((b, token, key), value),
            )
