from collections import Counter

import numpy as np
import pytest

import ggjit as gg
from ggjit.sampling.sampler import Sampler, Sampling, Shortlist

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
        ("repeat_penalty", 0),
        ("repeat_last_n", -2),
        ("presence_penalty", float("nan")),
        ("frequency_penalty", "1"),
        ("logit_bias", [(1, 2.0)]),
        ("logit_bias", {"word": 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", {1: float("nan")}),
        ("logits_processor", [len, 3]),
        ("logprobs", -1),
        ("json_schema", "{"),
        ("json_schema", [1]),
        ("json_schema", {"const": {1, 2}}),
        ("regex", b"a"),
        ("grammar", 3),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(gg.ArgumentError, match=name):
        Sampling(**{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0, name: value})


def changed(logits, prompt, answer, options):
    """The logits after the bias and the penalties, a token at a time."""
    logits, last = logits.copy(), options.get("repeat_last_n", 64)
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += np.float32(bias)
    penalty = np.float32(options.get("repeat_penalty", 1))
    for token in set([*prompt, *answer][::-1][: None if last == -1 else last]):
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token, count in Counter(answer).items():
        logits[token] -= np.float32(count * options.get("frequency_penalty", 0) + options.get("presence_penalty", 0))
    return logits


def drawn(logits, share, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, **_):
    """The token at that share of the whole ranked distribution."""
    order = np.argsort(-logits, kind="stable")
    if temperature == 0:
        return order[0]
    return order[probabilities(logits, temperature, top_k, top_p, min_p)[order].cumsum().searchsorted(share)]


def shortlist(logits):
    ids = np.argsort(-logits, kind="stable")[:64]
    return Shortlist(ids.tolist(), logits[ids].tolist(), lambda: logits)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 1},
        {"top_k": 100, "top_p": 0.99, "min_p": 0},
        {"top_k": 700, "top_p": 1, "min_p": 0, "temperature": 2},
        {"top_k": 0},
        {"top_k": 0, "min_p": 0, "temperature": 1.5},
        {"top_k": 0, "top_p": 1, "min_p": 0.001},
        {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1.3},
        {"repeat_penalty": 1.5, "repeat_last_n": 5},
        {"repeat_penalty": 3, "repeat_last_n": -1, "temperature": 0},
        {"repeat_penalty": 3, "repeat_last_n": 0},
        {"repeat_penalty": 0.5},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.75, "temperature": 0},
        {"presence_penalty": -1, "frequency_penalty": 0.25, "repeat_penalty": 1.25},
        {"logit_bias": {3: 9.5, 2499: 7}, "repeat_penalty": 1.25},
        {"logit_bias": dict.fromkeys(range(2450), -np.inf)},
    ],
    ids=lambda options: str(options)[:70],
)
def test_every_short_cut_draws_the_token_that_sorting_everything_would(options):
    random, answer, shares = np.random.RandomState(2), [], np.random.default_rng(7).random(100)
    habit = random.normal(0, 1, 2500)
    prompt = habit.argsort()[-8:].tolist()
    whole, short = (Sampler(Sampling(seed=7, **options), prompt, habit.size) for _ in range(2))
    for share, spread in zip(shares, [0.2, 1, 3, 8] * 25, strict=True):
        logits = (spread * (habit + random.normal(0, 0.3, habit.size)) - 2).astype(np.float32)
        logits.flags.writeable = False
        answer.append(drawn(changed(logits, prompt, answer, options), share, **options))
        assert (whole(logits).token, short(shortlist(logits)).token) == (answer[-1], answer[-1])


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(3, 1, 3), (0, 0.001, 3), (0, 1, 2500), (300, 1, 300)])
def test_equals_are_ranked_by_id(top_k, top_p, kept):
    sampler = Sampler(Sampling(1, top_k, top_p, 0, seed=0), [], 2500)
    expected = (np.random.default_rng(0).random(20) * kept).astype(int).tolist()
    assert [sampler(np.zeros(2500, np.float32)).token for _ in expected] == expected


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 0}, {"presence_penalty": 1}, {"logprobs": 1}])
@pytest.mark.parametrize(("place", "value"), [(5, np.nan), (-1, np.nan), (5, np.inf), (slice(None), -np.inf)])
def test_logits_that_are_not_finite_are_refused(options, place, value):
    for size in (10, 2500):
        logits = np.arange(size, dtype=np.float32)
        logits[place] = value
        with pytest.raises(gg.FormatError, match="not finite"):
            Sampler(Sampling(**options), [], size)(logits)


def test_a_bias_is_held_to_the_vocabulary():
    logits = np.array([3, 2, 1], np.float32)
    assert Sampler(Sampling(0, logit_bias={"0": False, np.int64(1): -(10**400)}), [], 3)(logits).token == 2
    with pytest.raises(gg.RangeError, match="token id 3 in logit_bias"):
        Sampler(Sampling(logit_bias={3: 1}), [], 3)
    with pytest.raises(gg.ArgumentError, match="bans every token"):
        Sampler(Sampling(logit_bias=dict.fromkeys(range(3), -np.inf)), [], 3)


def test_callbacks_run_in_order_on_a_copy():
    seen, logits = [], np.array([3, 2, 1, 0], np.float32)

    def ban_the_last(ids, scores):
        seen.append((ids.tolist(), scores.tolist()))
        scores[ids[-1]], ids[:] = -np.inf, 0

    def rotate(_, scores):
        return np.roll(scores, 1).tolist()

    sampler = Sampler(Sampling(0, logit_bias={3: 0.5}, logits_processor=[ban_the_last, rotate]), [3, 0], 4)
    assert [sampler(logits).token for _ in range(2)] == [2, 1]
    assert seen == [([3, 0], [3, 2, 1, 0.5]), ([3, 0, 2], [3, 2, 1, 0.5])]
    assert logits.tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("result", "message"),
    [([0, 1], "shape"), (1, "shape"), ("ab", "an array"), ([0, np.nan, 1], "NaN"), ([-np.inf] * 3, "no token")],
)
def test_what_a_callback_returns_is_checked(result, message):
    with pytest.raises(gg.ArgumentError, match=message):
        Sampler(Sampling(logits_processor=lambda *_: result), [0], 3)(np.zeros(3, np.float32))


@pytest.mark.parametrize("count", [0, 3, 3000])
def test_log_probabilities_are_the_models_own(count):
    logits = np.random.RandomState(0).normal(40, 30, 2500).astype(np.float32)
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
    token, logprob = Sampler(Sampling(0.3, logprobs=count, logit_bias={9: 500}), [], 2500)(logits)
    assert token == logprob.token == 9
    assert logprob.logprob == pytest.approx(expected[9], abs=1e-6)
    assert [each for each, _ in logprob.top] == np.argsort(-logits)[:count].tolist()
    assert [each for _, each in logprob.top] == pytest.approx(np.sort(expected)[::-1][:count], abs=1e-6)
