"""How many int8 products a CPU can make at all: the limit of a prompt in a quantized format."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ggjit import lang
from ggjit.backends import Buffer, Device, Launch
from ggjit.bench.bandwidth import median_seconds
from ggjit.lang import I64, U32, Capabilities

HIGHEST = 15  # codes of four bits let x86 without VNNI add the most products before it widens them
ROUNDS, TASKS_PER_THREAD, TRIES = 10_000, 64, 5  # a try takes some tens of milliseconds


def peak_products(device: Device, threads: int) -> float | None:
    """Products a second, by the fastest of a few loops. None for a GPU, or a CPU with no int8 instruction."""
    if device.info().kind != "cpu" or "dot" not in device.caps.features:
        return None
    caps, tasks, rates = device.caps, TASKS_PER_THREAD * threads, []
    for words, chains, paired in forms(caps):
        start = device.upload(np.ones(4 * caps.lanes * (chains + words), np.uint8))
        results = device.allocate(4 * caps.lanes * chains * tasks)
        run = prepare(device, partial(multiply, words, chains, paired), start, results, tasks, ROUNDS, threads)
        rates.append(tasks * ROUNDS * chains * words * 4 * caps.lanes / median_seconds(run, TRIES))
    return max(rates)


def forms(caps: Capabilities) -> list[tuple[int, int, bool]]:
    """Arguments of `multiply` that fit the registers. Long dots spread their overhead, and many chains hide latency."""
    if "dot_u8" in caps.features:
        return [(32, 12, False)]
    if "dot_short" in caps.features:  # as many products as 16 bits can hold
        return [(8, 4, False)]
    return [(8, 11, False), (16, 7, False)] + [(32, 12, True)] * ("dot_pair" in caps.features)


def multiply(words: int, chains: int, paired: bool) -> None:
    """Replaces each of `chains` vectors by a dot product of `words` vectors, again and again.

    Each result is a factor of the next, so nothing can be hoisted or folded, and the loop loads no operand. Where the
    instruction adds to a running sum, the first factor is enough for that, and one register serves for all others.
    """
    task, vector = lang.tasks(lang.param(0, I64)), U32.vector(lang.capabilities().lanes)
    size = 4 * vector.lanes
    loaded = [lang.argument(0).load(vector, size * at) for at in range(chains + words)]
    states, codes = [lang.Var(each) for each in loaded[:chains]], loaded[chains:]
    same = codes[:1] * words
    with lang.loop(lang.param(1, I64)):
        if paired:
            for a, b in zip(states[::2], states[1::2], strict=True):
                dots = lang.dot_pair(same, [a.value, b.value, *same][: words // 2], 0, HIGHEST)
                a.value, b.value = (each.bitcast(U32) for each in dots)
        else:
            for state in states:
                factors = (same, [state.value, *same[1:]]) if lang.has("dot_u8") else (codes, [state.value] * words)
                state.value = lang.dot(*factors, 0, HIGHEST).bitcast(U32)
    for at, state in enumerate(states):
        lang.argument(1, constant=False).store((task * chains + at) * size, state.value)


def prepare(
    device: Device, body: Callable[[], None], start: Buffer, results: Buffer, tasks: int, rounds: int, threads: int
) -> Callable[[], None]:
    launch = Launch(lang.build("peak", device.caps, body), ((start, 0), (results, 0)), (0, 1), 0)
    return partial(device.record([launch]).run, [], np.array([tasks, rounds], np.int64), threads)
