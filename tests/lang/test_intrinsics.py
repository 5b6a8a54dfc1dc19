"""Each intrinsic against NumPy, as the device's instruction and as its fallback."""

import operator
from dataclasses import replace

import numpy as np
import pytest
from support import kernels

from ggjit import lang
from ggjit.backends import get_device


@pytest.fixture(params=["own", "fallback"])
def target(request, device, monkeypatch):
    if request.param == "fallback":
        opened = get_device(device)
        monkeypatch.setattr(opened, "caps", replace(opened.caps, features=frozenset(), subgroup=1))
    return device


def test_every_half_decodes(target):
    bits = np.arange(65536, dtype=np.uint32)
    expected = bits.astype(np.uint16).view(np.float16).astype(np.float32)
    np.testing.assert_array_equal(kernels.apply(target, lang.from_half, np.float32, bits), expected)


def test_halves_round_to_nearest_even(target):
    exact = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((exact[:-2] + exact[1:-1]) / 2, np.float32(65520))
    x = np.concatenate(
        [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([1e-30, 1e9, np.nan])]
    )
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16)
    got = kernels.apply(target, lang.to_half, np.uint32, x).astype(np.uint16).view(np.float16)
    np.testing.assert_array_equal(got, expected)
    assert np.array_equal(np.signbit(got)[x == x], np.signbit(expected)[x == x])


def test_lookup_replaces_each_byte(target):
    entries = np.random.default_rng(0).integers(-128, 128, 16).astype(np.int8)
    positions = np.indices((16,) * 4, np.uint8).reshape(4, -1).T.copy()
    words = positions.view(np.uint32).ravel()
    got = kernels.apply(target, lambda x: lang.lookup(entries.tolist(), x), np.uint32, words)
    np.testing.assert_array_equal(got.view(np.int8), entries[positions].ravel())


def test_a_kernel_reads_its_constant_tables(device):
    first, second = np.random.default_rng(0).integers(0, 1 << 32, (2, 256), np.uint32)
    at = np.arange(256, dtype=np.uint32)[::-1].copy()
    got = kernels.apply(
        device, lambda x: lang.table(first.tobytes())[x] ^ lang.table(second.tobytes())[x], np.uint32, at
    )
    np.testing.assert_array_equal(got, (first ^ second)[at])


@pytest.mark.parametrize(("lowest", "highest"), [(0, 15), (0, 63), (-128, 127)])
def test_dot_does_not_overflow_at_the_ends_of_its_range(target, lowest, highest):
    rng, lanes = np.random.default_rng(0), get_device(target).caps.lanes
    codes, others = rng.integers(lowest, highest + 1, (8, 64, 4)), rng.integers(-127, 128, (8, 64, 4))
    codes[:, :2], codes[:, 2:4], others[:, 0:4:2], others[:, 1:4:2] = lowest, highest, 127, -127

    def body():
        at = lang.ramp(lang.tasks(64 // lanes) * lanes, lanes) * 4
        a, b = ([lang.argument(n).load(lang.U32, at + 256 * word) for word in range(8)] for n in (1, 2))
        lang.argument(0, constant=False).store(at, lang.dot(a, b, lowest, highest))

    got = kernels.run(target, body, np.zeros(64, np.int32), codes.astype(np.int8), others.astype(np.int8))
    assert np.array_equal(got, (codes * others).sum((0, 2)))


def test_dot_pair_gives_each_token_its_own_sums(target):
    rng, lanes = np.random.default_rng(0), get_device(target).caps.lanes
    codes, tokens = rng.integers(-128, 128, (4, 2, 64, 4)), rng.integers(-127, 128, (4, 2, 2, 4))

    def body():
        at = lang.ramp(lang.tasks(64 // lanes) * lanes, lanes) * 4
        words = [lang.argument(1).load(lang.U32, at + 256 * word) for word in range(8)]
        pairs = [lang.argument(2).load(lang.U32.vector(4), lang.index(16 * pair)) for pair in range(4)]
        for token, sums in enumerate(lang.dot_pair(words, pairs, -128, 127)):
            lang.argument(0, constant=False).store(at + 256 * token, sums)

    got = kernels.run(target, body, np.zeros((2, 64), np.int32), codes.astype(np.int8), tokens.astype(np.int8))
    assert np.array_equal(got, np.einsum("pwrb,ptwb->tr", codes, tokens))


def test_threads_combine_in_groups(target):
    threads = min(get_device(target).caps.workgroup, 256)
    groups = sorted({threads, min(threads, 32), min(threads, 2)})
    x = np.random.default_rng(0).integers(-1000, 1000, 3 * threads, np.int32)

    def body():
        at = (lang.tasks(3, threads) * threads + lang.thread()) * 4
        for row, group in enumerate(groups):
            total = lang.across_threads(lang.argument(1).load(lang.I32, at), operator.add, group)
            lang.argument(0, constant=False).store(at + row * x.nbytes, total)

    got = kernels.run(target, body, np.zeros((len(groups), len(x)), np.int32), x)
    assert np.array_equal(got, [x.reshape(-1, group).sum(1).repeat(group) for group in groups])


def test_exp(device):
    x = np.linspace(-86, 88.7, 20001, dtype=np.float32)
    np.testing.assert_allclose(kernels.apply(device, lang.exp, np.float32, x), np.exp(x.astype(np.float64)), rtol=4e-7)
    edges = kernels.apply(device, lang.exp, np.float32, np.float32([-np.inf, -200, 0, 89, np.inf, np.nan]))
    np.testing.assert_array_equal(edges, [0, 0, 1, np.inf, np.inf, np.nan])


def test_sine_and_cosine_of_long_contexts(device):
    x = np.concatenate([np.linspace(-7, 7, 5001), np.linspace(0, 1e6, 15001)]).astype(np.float32)
    for which, expected in enumerate((np.sin, np.cos)):
        got = kernels.apply(device, lambda angle, which=which: lang.sin_cos(angle)[which], np.float32, x)
        np.testing.assert_allclose(got, expected(x.astype(np.float64)), atol=1e-6)
