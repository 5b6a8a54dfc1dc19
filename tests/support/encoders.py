"""The numbers on which our encoders are compared with ggml's. RandomState's streams never change."""

import hashlib

import numpy as np
import pytest

ROUNDED = ("q1_0", "q2_0", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1", "q8_k", "tq1_0", "tq2_0", "mxfp4", "nvfp4")
CODEBOOKS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
_SEARCHED = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", *CODEBOOKS)
# A type, and whether it is given an importance.
SEARCHES = [(name, False) for name in _SEARCHED] + [(name, True) for name in (*ROUNDED[2:6], *_SEARCHED)]
IMPORTANCE = np.random.RandomState(1).lognormal(0, 1.5, 1024).astype(np.float32)


def marks(name):
    """The codebook formats share their search, so the quick tests take one of each family."""
    return [pytest.mark.exhaustive, pytest.mark.slow] * (name in ("iq1_s", "iq2_xs", "iq2_s", "iq3_s"))


def exacting():
    """Many sizes, ties, extremes of both signs, zeros, and extremes just below a power of two."""
    rng = np.random.RandomState(0)
    sizes = rng.normal(size=(64, 256)) * 2.0 ** np.linspace(-24, 12, 64)[:, None]
    ties = [rng.randint(-2 * reach, 2 * reach + 1, (8, 256)) / 2 for reach in (1, 8, 12, 16, 127)]
    below = rng.uniform(-1, 1, (8, 256)) / 512
    below[:, ::32] = (1 - np.arange(8) * 2.0**-24) / 256
    return np.concatenate([sizes, *ties, below, np.zeros((1, 256)), np.full((1, 256), -2.5)]).astype(np.float32)


def distributions():
    """(distributions, 32, 1024): bells, heavy tails, one sign, mostly zeros, tiny and huge."""
    rng, size = np.random.RandomState(0), (32, 1024)
    normal = rng.normal(size=size)
    tails = [rng.laplace(size=size), rng.standard_t(3, size), rng.uniform(-1, 1, size)]
    signs = [rng.uniform(size=size), -np.abs(normal), normal + 20]
    return np.float32([normal, *tails, *signs, normal * (rng.uniform(size=size) < 0.1), normal * 1e-4, normal * 1e4])


def errors(x, values, importance):
    squares = np.square(values - x, dtype=np.float64) * (1 if importance is None else importance)
    return np.sqrt(squares.mean((1, 2)))


def digest(raw):
    return hashlib.sha256(raw).hexdigest()[:16]
