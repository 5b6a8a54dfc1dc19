"""Seeded graphs of views, broadcasts, writes and fused chains. Their values are whole numbers, so results are exact."""

import numpy as np
import pytest

import ggjit as gg
from ggjit.backends import get_device
from ggjit.conformance import Guarded

SIDE = 6
LIMIT = 2**16  # so that no sum of products reaches 2^24


def set_rows(table, rows, ids):
    result = table.copy()
    result[ids] = rows
    return result


def on_both(function):
    return function, function


# Each takes two matrices of (rows, SIDE), a square one and a permutation of the rows, and gives (rows, SIDE).
STEPS = [
    on_both(lambda a, b, square, ids: a + b),
    on_both(lambda a, b, square, ids: a * b - a),
    on_both(lambda a, b, square, ids: 2 - a),
    on_both(lambda a, b, square, ids: a[:, ::-1]),
    on_both(lambda a, b, square, ids: a + b[:, 2:3]),
    on_both(lambda a, b, square, ids: a - square[:, 1]),
    on_both(lambda a, b, square, ids: (a.T + b.T).T),
    on_both(lambda a, b, square, ids: a.reshape(-1, 2, 3)[:, ::-1].reshape(-1, SIDE)),
    on_both(lambda a, b, square, ids: a.T.reshape(-1, SIDE)),
    on_both(lambda a, b, square, ids: a @ square),
    on_both(lambda a, b, square, ids: a @ square.T + b),
    (lambda a, b, *_: gg.sum_rows(a) - b, lambda a, b, *_: a.sum(-1, keepdims=True) - b),
    (lambda a, b, *_: gg.sum_rows(a.T).T + b, lambda a, b, *_: a.sum(0) + b),
    (lambda a, b, *_: gg.reglu(a, b), lambda a, b, *_: np.maximum(a, 0) * b),
    (lambda a, *_: a.astype("i32").astype("i8").astype("f32"), lambda a, *_: a.astype(int).astype(np.int8) * 1.0),
    (lambda a, b, *_: gg.concat([a[:, 4:], b[:, :4]], 1), lambda a, b, *_: np.hstack([a[:, 4:], b[:, :4]])),
    (lambda a, b, *_: gg.repeat(a[:, 1::2], b), lambda a, *_: np.tile(a[:, 1::2], 2)),
    (lambda a, b, _, ids: gg.get_rows(a, ids), lambda a, b, _, ids: a[ids]),
    (lambda a, b, _, ids: gg.set_rows(a, b, ids), lambda a, b, _, ids: set_rows(a, b, ids)),
    (lambda a, b, _, ids: gg.set_rows(a, b + 1, ids), lambda a, b, _, ids: set_rows(a, b + 1, ids)),
]


def check(seed, device, length):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(1, 12))
    values = [rng.integers(-3, 4, (rows, SIDE)).astype(np.float64) for _ in range(2)]
    shared = [rng.integers(-1, 2, (SIDE, SIDE)), rng.permutation(rows)]
    plan = []
    while len(plan) < length:
        step, picked = rng.integers(len(STEPS)), [max(len(values) - rng.geometric(p), 0) for p in (0.7, 0.3)]
        value = STEPS[step][1](*(values[each] for each in picked), *shared)
        if np.abs(value).max() < LIMIT:
            plan.append((step, picked))
            values.append(value)
    wanted = [*rng.choice(len(values), 2), -1]

    def build(a, b, square, ids):
        tensors = [a, b]
        for step, picked in plan:
            tensors.append(STEPS[step][0](*(tensors[each] for each in picked), square, ids))
        return [tensors[each] for each in wanted]

    varying = {position: {0: gg.dim("rows", 16)} for position in (0, 1, 3)}
    run = [build, gg.compile(build, donate=(0, 1)), gg.compile(build, donate=(0, 1), dynamic=varying)][seed % 3]
    arguments = [gg.tensor(each, "f32", device) for each in (*values[:2], shared[0])] + [
        gg.tensor(shared[1], "i32", device)
    ]
    for result, each in zip(run(*arguments), wanted, strict=True):
        np.testing.assert_array_equal(result.numpy(), values[each])


@pytest.mark.parametrize("seed", range(3))
def test_short_graphs_on_every_device(device, seed):
    check(seed, device, 6)


@pytest.mark.parametrize("seed", range(3, 24))
def test_long_graphs(seed):
    device = Guarded(get_device("cpu"))
    device.arena_bytes, device.bindings = (1 << 62, 32) if seed % 2 else (0, 6)
    check(seed, device, 14)
