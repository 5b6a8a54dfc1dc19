import json

import pytest
from support import tiny

import ggjit as gg
from ggjit import convert

PROMPT, FILE = [5, 9, 17], "generation_config.json"
PLAIN = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def tokens(model, **options):
    return model.generate(PROMPT, 24, seed=1, ignore_eos=True, **options).tokens


@pytest.fixture(scope="module")
def plain(folder):
    with gg.load(folder, device="cpu", threads=1) as model:
        yield model


def load(tmp_path, config, converted=False):
    folder = tiny.build(tmp_path / "model")
    (folder / FILE).write_text(json.dumps(config))
    return gg.load(convert(folder, tmp_path / "m.gguf") if converted else folder, device="cpu", threads=1)


@pytest.mark.parametrize("converted", [False, True])
def test_a_file_sets_what_the_caller_leaves_out(plain, tmp_path, converted):
    config = {"do_sample": True, "temperature": 1.6, "top_k": 7, "top_p": 0.9, "repetition_penalty": 0.7}
    same = {"temperature": 1.6, "top_k": 7, "top_p": 0.9, "repeat_penalty": 0.7, "repeat_last_n": -1}
    with load(tmp_path, config, converted) as model:
        assert tokens(model) == tokens(plain, **same) != tokens(plain)
        assert tokens(model, top_k=2) == tokens(plain, **same | {"top_k": 2})
        assert tokens(model, **PLAIN, repeat_penalty=1) == tokens(plain)


def test_without_sampling_a_model_is_greedy(plain, tmp_path):
    with load(tmp_path, {"do_sample": False, "temperature": 0.6}) as model:
        assert tokens(model) == tokens(plain, temperature=0)


@pytest.mark.parametrize(
    ("config", "same"),
    [
        ({"mirostat": 2, "mirostat_tau": 2.5, "mirostat_eta": 0.3}, None),
        ({"typical_p": 0.3, "xtc_probability": 0.9, "xtc_threshold": 0.03}, None),
        ({"sequence": "temperature;min_p"}, {"samplers": "tm"}),
    ],
)
def test_a_file_chooses_samplers_but_a_temperature_of_0_stays_greedy(plain, tmp_path, config, same):
    with load(tmp_path, config, converted=True) as model:
        assert tokens(model) == tokens(plain, **same or config) != tokens(plain)
        assert tokens(model, temperature=0) == tokens(plain, temperature=0)


def test_suppressed_tokens(plain, tmp_path):
    first, second, third = (-plain.logits(PROMPT)[-1]).argsort()[:3].tolist()
    with load(tmp_path, {"suppress_tokens": [first, 10**6], "begin_suppress_tokens": [second]}, True) as model:
        assert tokens(model, temperature=0)[0] == third
        assert tokens(model, temperature=0, logit_bias={first: 0})[0] == first
        later = iter([0, 1000])
        nudged = model.generate(
            PROMPT, 2, 0, logits_processor=lambda _, row: row.put(second, row[second] + next(later))
        )
        assert nudged.tokens == [third, second]


def test_stop_strings(plain, tmp_path):
    text = plain.generate(PROMPT, 24, seed=1, ignore_eos=True).text
    with load(tmp_path, {"stop_strings": text[5]}) as model:
        assert model.generate(PROMPT, 24, seed=1, ignore_eos=True).text == text.partition(text[5])[0]
        assert model.generate(PROMPT, 24, seed=1, ignore_eos=True, stop=()).text == text


def test_a_sampler_that_ggjit_lacks_is_named(tmp_path):
    config = {"typical_p": 1.0, "num_beams": 1, "no_repeat_ngram_size": 3}
    with load(tmp_path, config) as model, pytest.warns(UserWarning, match="with 'no_repeat_ngram_size', which"):
        tokens(model)


@pytest.mark.parametrize("config", [{"top_p": 7}, {"top_p": "high"}, {"suppress_tokens": ["a"]}])
def test_a_bad_setting_is_named(tmp_path, config):
    with pytest.raises(gg.FormatError, match=next(iter(config))):
        tokens(load(tmp_path, config))
