"""The choice of draft lengths, on known answers and with made-up times."""

import random

import pytest
from support.drafts import replay

from ggjit.engine.drafters import Lookup
from ggjit.engine.speculative import Speculator

PROMPT = 300


def linear(slope):
    return lambda tokens, _: 1 + slope * (tokens - 1)


def edited(seed, length=PROMPT):
    """A prompt, and then copies of it in which every fortieth token is new."""
    draw = random.Random(seed)
    prompt = draw.choices(range(5000), k=PROMPT)
    return prompt + [prompt[at % PROMPT] if at % 40 else draw.randrange(5000) for at in range(length)]


def misleading(seed, length=1000):
    """A few phrases of four tokens in a random order, so that matches are many and soon end."""
    draw = random.Random(seed)
    starts = draw.choices(range(12), k=(PROMPT + length) // 5)
    return [token for start in starts for token in (*range(4 * start, 4 * start + 4), draw.randrange(100, 5000))]


def babble(seed, length=1000):
    """Five tokens in a random order: long matches that predict nothing."""
    return random.Random(seed).choices(range(5), k=PROMPT + length)


def gain(texts, cost, recurs=False, speculator=None):
    plain = sum(replay(Speculator(False, None, recurs), texts, PROMPT, cost))
    return plain / sum(replay(speculator or Speculator(True, None, recurs), texts, PROMPT, cost))


COSTS = {
    "free": (linear(0), 5),
    "cpu": (linear(0.3), 1.9),
    "experts": (linear(0.7), 1.1),
    "compute-bound": (linear(1), 0.96),
    "a slower kernel for batches": (lambda tokens, _: 1 if tokens == 1 else 2 + 0.1 * tokens, 2),
    "tiles of four": (lambda tokens, _: 1 if tokens == 1 else 0.6 + -(-tokens // 4), 2.3),
}


@pytest.mark.parametrize("name", COSTS)
def test_editing_gains_and_other_text_loses_little(name):
    cost, least = COSTS[name]
    assert gain([edited(0, 1000)], cost) > least
    assert gain([misleading(0)], cost) > 0.96
    assert gain([babble(0)], cost) > 0.96


@pytest.mark.parametrize("slope", [0.05, 0.3, 1])
def test_eight_streams(slope):
    assert gain([edited(seed) for seed in range(8)], linear(slope)) > (1.3 if slope < 0.1 else 0.97)
    assert gain([babble(seed, 300) for seed in range(8)], linear(slope)) > 0.97


def test_drafting_resumes_when_a_new_text_starts_to_quote():
    def passes(text):
        return len(replay(Speculator(True, None, False), [text], PROMPT, linear(0.3)))

    new = edited(0)[:PROMPT] + babble(0, 200)
    assert passes(new + edited(0)[PROMPT:]) - passes(new) < PROMPT / 3


@pytest.mark.parametrize("noisy", [range(1), range(1, 3), range(30), range(5, 60), range(0, 1000, 7)], ids=str)
def test_a_noisy_moment_does_not_stop_drafting(noisy):
    def passes(noisy):
        def cost(tokens, number):
            return linear(0.3)(tokens, number) * (20 if number in noisy else 1)

        return len(replay(Speculator(True, None, False), [edited(0, 1000)], PROMPT, cost))

    assert passes(noisy) < 1.2 * passes(())


def test_drafting_returns_after_batches_were_slow():
    speculator = Speculator(True, None, False)
    assert gain([edited(0, 2000)], linear(1.5), speculator=speculator) > 0.95
    assert gain([edited(1, 2000)], linear(0.2), speculator=speculator) > 1.8


def test_a_growing_context_does_not_stop_drafting():
    def cost(tokens, number):
        return linear(0.3)(tokens, number) * (1 + number / 100)

    assert len(replay(Speculator(True, None, False), [edited(0, 3000)], PROMPT, cost)) < 3000 / 4


def test_lookup_takes_the_latest_of_the_longest_matches():
    def propose(tokens):
        return [token for token, _ in Lookup().propose(tokens, 3)]

    assert propose([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3]) == [4, 5, 6]
    assert propose([1, 2, 8, 1, 2, 9, 1, 2]) == [9, 1, 2]
    assert propose([4, 4]) == [4, 4, 4]
    assert propose([0xD800, 4_000_000, 7, 0xD800]) == [4_000_000, 7, 0xD800]
    assert propose([1]) == propose([1, 2, 3]) == []
