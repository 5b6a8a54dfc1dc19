"""Seeded graphs whose ranks, views, broadcasts and types are random too. Values are small and whole, so exact."""

import numpy as np
import pytest

import ggjit as gg
from ggjit.backends import get_device
from ggjit.conformance import Guarded

LIMIT, MOST_ELEMENTS = 2**14, 4000
# Each step takes a generator and two arrays, and returns what to do to two tensors and to two arrays.


def both(function):
    return function, function


def permuted(rng, a, b):
    order = tuple(map(int, rng.permutation(a.ndim)))
    return (lambda a, b: a.permute(order)), (lambda a, b: a.transpose(order))


def sliced(rng, a, b):
    def one(size):
        start, step = int(rng.integers(size)), int(rng.choice([1, 1, 2, -1, -3]))
        return rng.choice([slice(None), slice(None, None, step), slice(start, None, step)])

    key = tuple(map(one, a.shape))
    return both(lambda a, b: a[key])


def reshaped(rng, a, b):
    divisors = [each for each in range(1, a.size + 1) if a.size % each == 0]
    shape = [(-1,), (int(rng.choice(divisors)), -1), (*a.shape[:-1], 1, -1)[-5:]][rng.integers(3)]
    return both(lambda a, b: a.reshape(shape))


def broadcast(rng, a, b):
    """Where the sizes differ, `b` is cut to one element, or both to the shorter."""
    keys = []
    for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False):
        cut = slice(min(m, n))
        keys.insert(0, (slice(None), slice(n - 1, n)) if m != n and rng.random() < 0.6 else (cut, cut))
    of_a, of_b = ((..., *key) for key in zip(*keys, strict=True))
    combine = rng.choice([lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: b - a * 2])
    return both(lambda a, b: combine(a[of_a], b[of_b]))


def mapped(rng, a, b):
    ours, theirs = [
        (gg.abs, np.abs),
        (gg.sgn, np.sign),
        (gg.sqr, np.square),
        (gg.relu, lambda x: np.maximum(x, 0)),
        (lambda x: gg.clamp(x, -5, 7), lambda x: np.clip(x, -5, 7)),
        (lambda x: gg.floor(x.astype("f32") * 0.25), lambda x: x // 4),
        (
            lambda x: gg.map_custom(lambda v: gg.kernel.select(v > 1, v - 3, -v), x),
            lambda x: np.where(x > 1, x - 3, -x),
        ),
    ][rng.integers(7)]
    return (lambda a, b: ours(a)), (lambda a, b: theirs(a))


def reduced(rng, a, b):
    ours, theirs = [
        (gg.sum_rows, lambda x: x.sum(-1, keepdims=True)),
        (lambda x: x - gg.sum_rows(x), lambda x: x - x.sum(-1, keepdims=True)),
        (lambda x: x + gg.sum(x), lambda x: x + x.sum()),
        (lambda x: gg.cumsum(x, -1), lambda x: x.cumsum(-1)),
        (lambda x: gg.argsort(x + 0), lambda x: x.argsort(-1, kind="stable")),
    ][rng.integers(5)]
    return (lambda a, b: ours(a)), (lambda a, b: theirs(a))


def moved(rng, a, b):
    axis, shift = int(rng.integers(a.ndim)), int(rng.integers(-9, 9))
    padding = [tuple(map(int, rng.integers(0, 3, 2))) for _ in a.shape]
    return [
        (lambda a, b: gg.roll(a, shift, axis), lambda a, b: np.roll(a, shift, axis)),
        (lambda a, b: gg.pad(a, padding), lambda a, b: np.pad(a, padding)),
        (lambda a, b: gg.concat([a, -a], axis), lambda a, b: np.concatenate([a, -a], axis)),
        (lambda a, b: gg.repeat(a, (*a.shape[:-1], 2 * a.shape[-1])), lambda a, b: np.tile(a, 2)),
    ][rng.integers(4)]


def multiplied(rng, a, b):
    depth = min(a.shape[-1], b.shape[-1])
    key = (*(0,) * max(b.ndim - 2, 0), ..., *(None,) * (b.ndim == 1), slice(depth))
    return (lambda a, b: gg.mul_mat(b[key], a[..., :depth])), (lambda a, b: a[..., :depth] @ b[key].T)


def converted(rng, a, b):
    """To a narrower type and on to one that later sums fit."""
    narrow = rng.choice(["f16", "bf16", "i8", "i16"] if np.abs(a).max() < 128 else ["i16", "f32"])
    wide = rng.choice(["f32", "i32"])
    return (lambda a, b: a.astype(str(narrow)).astype(str(wide))), (lambda a, b: a)


STEPS = [
    permuted,
    sliced,
    sliced,
    reshaped,
    broadcast,
    broadcast,
    mapped,
    mapped,
    reduced,
    moved,
    multiplied,
    converted,
]


def check(seed, device, length):
    rng = np.random.default_rng(seed)
    shapes = [(*rng.integers(1, 5, rng.integers(4)), rng.choice([1, 3, 8, 19, 40])) for _ in range(3)]
    arrays, plan = [rng.integers(-4, 5, shape) for shape in shapes], []
    while len(plan) < length:
        picked = [max(len(arrays) - rng.geometric(chance), 0) for chance in (0.75, 0.25)]
        operands = [arrays[each] for each in picked]
        ours, theirs = rng.choice(STEPS)(rng, *operands)
        try:
            result = theirs(*operands)
        except ValueError:  # a reshape that does not fit
            continue
        if result.size <= MOST_ELEMENTS and np.abs(result).max() < LIMIT:
            plan.append((ours, picked))
            arrays.append(result)
    wanted = [int(rng.integers(len(arrays))), -2, -1]

    def build(*inputs):
        tensors = list(inputs)
        for step, picked in plan:
            tensors.append(step(*(tensors[each] for each in picked)))
        return [tensors[each] for each in wanted]

    results = (gg.compile(build) if seed % 2 else build)(*(gg.tensor(each, "f32", device) for each in arrays[:3]))
    for result, each in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result.numpy(), arrays[each])


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 16))])
def test_on_every_device(device, seed):
    check(seed, Guarded(get_device(device)), 10)


@pytest.mark.parametrize("seed", range(16, 36))
def test_long_graphs(seed):
    check(seed, Guarded(get_device("cpu")), 20)
