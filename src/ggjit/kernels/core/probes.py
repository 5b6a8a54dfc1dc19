"""Self-test kernels for what GPU drivers may get wrong. A feature must match its fallback bit for bit."""

import math
import operator
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ggjit import lang
from ggjit.backends import Device, Launch
from ggjit.kernels.core.grid import workgroup_size
from ggjit.lang import F32, I32, U32, Capabilities, Value
from ggjit.lang.ir import Op

TASKS, WORDS = 2, 8  # each thread is given this many random words
MAX_RESULTS = 32  # of a thread

Probe = Callable[[Value], list[Value]]


def _word(thread: Value, number: int) -> Value:
    return lang.argument(1).load(U32, (thread * WORDS + number) * 4)


def _sums(me: Value) -> list[Value]:
    results = []
    for group in sorted({min(4, lang.workgroup()), lang.workgroup()}):
        if lang.capabilities().shared_bytes:
            results.append(lang.across_threads(_word(me, 0), operator.add, group))
        else:
            total = lang.Var(lang.const(0, U32))
            with lang.loop(group) as other:
                total.value += _word(me // group * group + other, 0)
            results.append(total.value)
    return results


def _halves(me: Value) -> list[Value]:
    """Subnormal numbers, which small scales are, and finite ones of any size."""
    return [lang.from_half(_word(me, n) & mask).bitcast(U32) for n, mask in enumerate((0x83FF, 0xBFFF, 0xFBFF))]


def arithmetic(me: Value) -> list[Value]:
    """What kernels need to hold even under fast math. Each result is 1 if its claim fails."""
    one = (_word(me, 0) >> 9 | 0x3F800000).bitcast(F32)  # from 1 to 2
    infinity, nan, angle = one * math.inf, one * math.nan, (_word(me, 0) & 1 | 10**6).bitcast(I32)
    sine = lang.select((angle & 1).eq(0), math.sin(10**6), math.sin(10**6 + 1))
    claims = [
        lang.is_nan(nan) & lang.is_nan(lang.exp(nan)) & ~lang.is_nan(infinity) & ~(nan < one) & ~(nan >= one),
        lang.is_nan(lang.select(one < 1.0, one, math.nan)),
        lang.exp(one - infinity).eq(0.0) & lang.sigmoid(-infinity).eq(0.0) & lang.maximum(-math.inf, one).eq(one),
        abs(lang.sin_cos(angle.cast(F32))[0] - sine) < 1e-5,
    ]
    return [lang.select(claim, lang.const(0, U32), 1) for claim in claims]


def _dots(me: Value) -> list[Value]:
    a, b, c, d = (_word(me, number) for number in range(4))
    return [lang.dot([a, b], [c | 0x01010101, d | 0x01010101], -128, 127), lang.dot([a & 0x0F0F0F0F], [d], 0, 15)]


def _matrices(me: Value) -> list[Value]:
    shared, warp = lang.array(U32, lang.workgroup() * 4, "shared").buffer, lang.thread() // lang.WARP
    shared.store(lang.thread() * 16, lang.pack([_word(me, number) for number in range(4)]))
    lang.barrier()

    def start(tile: Value, row: Value) -> Value:
        return (warp * lang.WARP + row * 4 + tile) * 16

    a, b = lang.load_tiles(shared, start), lang.load_tiles(shared, start, transposed=True)
    whole = lang.pack([_word(me, number).bitcast(I32) >> 24 for number in range(4, 8)])
    products = [lang.multiply_tiles("i8", a[: 2 * count], b[:count], whole) for count in (1, 2)]
    # Numbers from 1 to 2 of either sign, with few bits: their sums are exact in any order.
    halves, brains = (
        [word & mask | one for word in (*a, *b[2:])]
        for mask, one in ((0x83808380, 0x3C003C00), (0x80708070, 0x3F803F80))
    )
    products.append(lang.multiply_tiles("f16", halves[:4], halves[4:], whole.cast(F32)) * 64.0)
    products.append(lang.multiply_tiles("bf16", brains[:4], brains[4:], whole.cast(F32)) * 64.0)
    return [*a, *b, *(each[number].cast(I32) for each in products for number in range(4))]


# In order: a probe may use the features of those before it.
PROBES: dict[Op, tuple[str, Probe]] = {
    Op.FROM_HALF: ("conversions from f16", _halves),
    Op.BARRIER: ("sums through shared memory", _sums),
    Op.EXCHANGE: ("sums across subgroups", _sums),
    Op.DOT: ("packed dot products", _dots),
    Op.MATRIX: ("matrix tiles", _matrices),
}


def run(probe: Probe, device: Device, caps: Capabilities) -> NDArray[np.uint8]:
    def body() -> None:
        threads = workgroup_size(64)
        me = lang.tasks(TASKS, threads) * threads + lang.thread()
        for number, result in enumerate(probe(me)):
            lang.argument(0, constant=False).store((me * MAX_RESULTS + number) * 4, result)

    kernel = lang.build("probe", caps, body)
    count = TASKS * kernel.workgroup
    given = device.upload(np.random.default_rng(0).integers(0, 256, count * WORDS * 4, np.uint8))
    results = device.upload(np.zeros(count * MAX_RESULTS * 4, np.uint8))
    device.record([Launch(kernel, ((results, 0), (given, 0)), (), 0)]).run([], np.array([TASKS], np.int64))
    return device.read(results, results.nbytes)
