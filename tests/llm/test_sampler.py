import numpy as np
import pytest

import ggjit as gg
from ggjit.llm.sampler import Sampler, Sampling

DRAWS = 2000


def probabilities(logits, temperature, top_k, top_p, min_p):
    def softmax(x):
        odds = np.exp(x - x.max())
        return odds / odds.sum()

    x = logits.astype(np.float64)
    order = np.argsort(-x)
    if top_k > 0:
        x[order[top_k:]] = -np.inf
    shares = softmax(x)[order]
    x[order[1:][shares.cumsum()[:-1] >= top_p]] = -np.inf  # those likelier than it have reached top_p already
    x[softmax(x) < min_p * softmax(x).max()] = -np.inf
    return softmax(x / temperature)


@pytest.mark.parametrize(
    ("size", "temperature", "top_k", "top_p", "min_p"),
    [
        (12, 1.0, 0, 1.0, 0.0),
        (12, 0.4, -1, 1.0, 0.0),
        (12, 3.0, 99, 1.0, 0.0),
        (300, 5.0, 5, 1.0, 0.0),
        (300, 5.0, 0, 0.5, 0.0),
        (300, 5.0, 0, 1.0, 0.2),
        (300, 5.0, 8, 0.7, 0.0),
        (300, 0.8, 40, 0.95, 0.05),
        (300, 1.0, 0, 0.0, 0.0),
        (300, 1.0, 0, 1.0, 1.0),
        (5000, 5.0, 12, 1.0, 0.0),
    ],
)
def test_draws_follow_the_filtered_distribution(size, temperature, top_k, top_p, min_p):
    logits = np.random.RandomState(size).normal(0, 2, size).astype(np.float32)
    # Likely tokens at the very end, and 2048 apart, where the search for the largest takes short cuts.
    logits[[-1, 7, (7 + 2048) % size]] = logits.max() + np.array([0.1, 0.2, 0.3])
    expected = probabilities(logits, temperature, top_k, top_p, min_p)
    sampler = Sampler(Sampling(temperature, top_k, top_p, min_p, seed=1), [], size)
    counts = np.bincount([sampler(logits).token for _ in range(DRAWS)], minlength=size)
    assert not counts[expected == 0].any()
    assert (abs(counts - DRAWS * expected) <= 4 * np.sqrt(DRAWS * expected * (1 - expected)) + 1).all()


def test_greedy_and_nearly_greedy():
    logits = np.array([0, 3, -np.inf, 2.999], np.float32)
    assert {
        Sampler(Sampling(temperature, 0, 1, 0, seed), [], 4)(logits).token
        for temperature in (0, 1e-300)
        for seed in range(20)
    } == {1}


def test_a_seed_repeats_and_none_does_not():
    def draws(seed):
        sampler = Sampler(Sampling(1, 0, 1, 0, seed), [], 100)
        return [sampler(np.zeros(100, np.float32)) for _ in range(20)]

    assert draws(3) == draws(np.int64(3)) != draws(4)
    assert draws(None) != draws(None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", 10**400),
        ("temperature", "hot"),
        ("top_k", 1.5),
        ("top_p", 1.1),
        ("min_p", None),
        ("seed", -1),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(gg.ArgumentError, match=name):
        Sampling(**{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0, name: value})
