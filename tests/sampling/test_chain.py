from dataclasses import replace

import numpy as np
import pytest
from support import samplers
from support.drafts import fake_clock

import ggjit as gg
from ggjit.sampling.dry import Dry
from ggjit.sampling.options import Sampling, read_order
from ggjit.sampling.sampler import Sampler

PROMPT = [5, 9, 17] * 4
OPTIONS = [
    {"typical_p": 0.4},
    {"dry_multiplier": 3, "dry_allowed_length": 0},
    {"xtc_probability": 0.5, "xtc_threshold": 0.02},
    {"top_n_sigma": 0.5},
    {"dynatemp_range": 0.7, "dynatemp_exponent": 2},
    {"mirostat": 1},
    {"mirostat": 2},
    {"samplers": "temperature;min_p;dry", "dry_multiplier": 1},
]


@pytest.fixture(scope="module")
def model(folder):
    with gg.load(folder, device="cpu", threads=1) as model:
        yield model


@pytest.mark.parametrize("kind", samplers.KINDS)
def test_the_same_tokens_survive_as_in_llama_cpp_with_the_same_probabilities(model, kind):
    with np.load(samplers.REFERENCE) as stored:
        steps = list(zip(*(stored[f"{kind}.{name}"] for name in ("p", "token", "mu")), strict=True))
    for seed in samplers.SEEDS:
        case, expected = samplers.make_case(kind, seed, model.tokenizer), steps[seed * samplers.STEPS :]
        shares, mu = np.max(list(samplers.errors(case, model.tokenizer, expected[: samplers.STEPS])), axis=0)
        assert shares < 1e-5, case.sampling
        assert mu < 1e-4, case.sampling


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_seed_gives_one_answer_however_it_is_run(model, options):
    options = {"max_tokens": 20, "seed": 3, "ignore_eos": True, "logit_bias": {5: -0.01}, **options}
    alone = model.generate(PROMPT, **options).tokens
    assert alone != model.generate(PROMPT, 20, seed=3, ignore_eos=True, logit_bias={5: -0.01}).tokens
    assert model.generate_many([[7, 8], PROMPT, [1] * 9], **options)[1].tokens == alone
    assert model.generate(PROMPT, logprobs=2, **options).tokens == alone  # from whole rows
    constrained = [model.generate(PROMPT, regex="[a-z ]{30}", logprobs=n, **options).text for n in (None, 0)]
    assert constrained[0] == constrained[1] != ""
    assert set(constrained[0]) <= set("abcdefghijklmnopqrstuvwxyz ")


def test_drafts_change_no_answer(folder, model, monkeypatch):
    fake_clock(monkeypatch)
    with gg.load(folder, device="cpu", threads=1, draft="lookup") as drafting:
        for options in OPTIONS:
            options = {"max_tokens": 20, "seed": 3, "ignore_eos": True, "temperature": 0.3, **options}
            options["logit_bias"] = dict.fromkeys(PROMPT, 8)
            assert drafting.generate(PROMPT, **options).tokens == model.generate(PROMPT, **options).tokens
        assert 0 < drafting.stats().accepted_tokens < drafting.stats().drafted_tokens


def test_typical_xtc_and_dry_need_only_the_shortlist():
    row = np.random.RandomState(0).normal(0, 2, 5000).astype(np.float32)
    listed = replace(samplers.shortlist(row), whole=None)
    sampling = Sampling(seed=1, typical_p=0.9, xtc_probability=0.5, dry_multiplier=1, dynatemp_range=0.3)
    one, other = Sampler(sampling, [], row.size), Sampler(sampling, [], row.size)
    assert not one.needs_whole_row
    assert [one(listed).token for _ in range(50)] == [other(row).token for _ in range(50)]


def test_xtc_acts_as_often_as_its_probability_says():
    sampler = Sampler(Sampling(0, seed=1, xtc_probability=0.3), [], 3)
    tokens = [sampler(np.log([0.6, 0.35, 0.05], dtype=np.float32)).token for _ in range(1000)]
    assert tokens.count(1) == 1000 - tokens.count(0) == pytest.approx(300, abs=50)


@pytest.mark.parametrize("period", [1, 7])
def test_dry_over_a_long_context_of_nothing_but_repeats(period):
    ids, row = np.arange(100_001, dtype=np.int32) % period, np.zeros(10, np.float32)
    dry = Dry(Sampling(dry_multiplier=1, dry_base=1.0001, dry_penalty_last_n=-1), ids[:-1].tolist(), None)
    dry.add(ids)
    dry.apply(ids, row)
    assert row.nonzero()[0].tolist() == [ids.size % period]
    assert row.min() == pytest.approx(-(1.0001 ** (ids.size - period - 2)))


@pytest.mark.parametrize("options", [*OPTIONS, {"samplers": "t" * 16}, {"samplers": "i"}], ids=str)
@pytest.mark.parametrize("temperature", [0, 1e-300, 1e6])
def test_extreme_logits_still_give_a_token_that_is_not_banned(options, temperature):
    for values in ([0.0] * 3, [3e38, -3e38, 0], [1.0, -np.inf, -np.inf]):
        sampler = Sampler(Sampling(temperature, seed=0, **options), [1, 1, 1], 4)
        row = np.array([-np.inf, *values], np.float32)
        assert all(row[sampler(row).token] > -np.inf for _ in range(5))


def test_spellings_of_an_order():
    for given in ("kyt", "top_k;typ_p;temperature", ["Top-K", "typical", "temp"]):
        assert read_order(given) == (["top_k", "typ_p", "temperature"], [])
    assert read_order("temp") == (["temperature"], [])


@pytest.mark.parametrize(
    "options",
    [
        *({"typical_p": 2}, {"dry_base": 0.5}, {"dry_multiplier": -1}, {"dry_sequence_breakers": "\n"}),
        *({"mirostat": 3}, {"mirostat_tau": float("nan")}, {"samplers": ["top_q"]}, {"samplers": 3}),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(gg.ArgumentError, match=next(iter(options))[:-1]):
        Sampling(**options)
