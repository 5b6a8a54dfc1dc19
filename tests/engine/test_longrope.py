"""LongRoPE, as transformers has it: a sequence's length chooses the factors for all of its tokens."""

import numpy as np
import pytest
from support import drafts, numpy_llama, tiny, variants
from support.edited import Edited, assert_follows
from support.variants import TOLERANCE, error

import ggjit as gg

ORIGINAL = 40
IDS = np.random.RandomState(3).randint(3, tiny.VOCAB, 600).tolist()
OPTIONS = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
SHORT, LONG = np.linspace(1, 2, 16), np.geomspace(1.5, 30, 16)
pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    settings = {"rope.scaling.original_context_length": ORIGINAL, "rope.scaling.attn_factor": 1.2}
    edited = Edited.of(tmp_path_factory.mktemp("longrope"), context_length=1024, **settings)
    del edited.arrays["rope_freqs.weight"]
    edited.arrays |= {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}
    return edited


@pytest.fixture(scope="module")
def reference(edited):
    def logits(ids, **options):
        arrays = {**edited.arrays, "rope_freqs.weight": LONG if len(ids) > ORIGINAL else SHORT}
        return numpy_llama.logits(edited.metadata, arrays, ids, **options)

    return logits


@pytest.fixture(scope="module")
def model(edited):
    return edited.load()


@pytest.mark.parametrize("length", [ORIGINAL, ORIGINAL + 1, 600])
def test_logits_and_log_probs(model, reference, length):
    expected = reference(ids := IDS[:length])
    assert error(model.logits(ids), expected) < TOLERANCE
    scores = expected[range(length - 1), ids[1:]] - np.logaddexp.reduce(expected[:-1], 1)
    assert error(model.log_probs(ids), scores) < TOLERANCE


@pytest.mark.parametrize("context", [ORIGINAL, ORIGINAL + 1])
def test_the_context_does_not_choose(edited, reference, context):
    assert error(edited.load(context=context).logits(IDS[:ORIGINAL]), reference(IDS[:ORIGINAL])) < TOLERANCE


def test_short_and_long_texts_are_embedded_in_one_pass(model, reference):
    texts = [IDS[:ORIGINAL], IDS[:70], IDS[:9]]
    for text, vector in zip(texts, model.embed(texts, False, pooling="mean"), strict=True):
        expected = reference(text, states=True)
        assert error(vector, expected.mean(0)) < TOLERANCE
        assert error(model.hidden_states(text, -1)[0], expected) < TOLERANCE


@pytest.mark.parametrize("draft", [None, "lookup", "itself"])
def test_answers_that_stay_short_cross_and_begin_long_share_passes(edited, reference, draft, monkeypatch):
    drafts.fake_clock(monkeypatch)
    prompts = [IDS[:20], IDS[:34], IDS[:ORIGINAL], IDS[:70], IDS[:30] + [5] * 6]
    model = edited.load(draft=edited.folder / "f32.gguf" if draft == "itself" else draft)
    bias = {"logit_bias": {5: 100}} if draft == "lookup" else {}
    for _ in range(2):  # the second from kept prefixes
        for prompt, answer in zip(prompts, model.generate_many(prompts, 10, **OPTIONS, **bias), strict=True):
            assert_follows(answer, prompt, reference, 0.02)
    assert model.stats().accepted_tokens or draft != "lookup"


def test_a_prefix_serves_only_its_own_kind(edited):
    model, lengths = edited.load(), (30, 60, 35, 70)
    assert [model.generate(IDS[:length], 1, **OPTIONS).cached_tokens for length in lengths] == [0, 0, 30, 60]


@pytest.mark.exhaustive
def test_on_a_gpu(edited, reference, gpu):
    model, prompts = edited.load(device=gpu), [IDS[:5], IDS[:ORIGINAL]]
    for prompt, answer in zip(prompts, model.generate_many(prompts, 2, **OPTIONS), strict=True):
        assert_follows(answer, prompt, reference, 0.02)


def test_phi3_within_its_original_length_is_as_transformers_whatever_its_longest(tmp_path):
    """The stored logits are of a config whose two lengths are equal, which makes the attention factor 1."""
    config = variants.everything()["phi3-window"].config
    longer = {"max_position_embeddings": 4096, "rope_scaling": {**config["rope_scaling"], "attention_factor": 1.0}}
    tiny.write_json(variants.build(tmp_path, "phi3-window") / "config.json", config | longer)
    logits = gg.load(tmp_path, device="cpu", threads=1).logits(variants.IDS)
    assert error(variants.sample(logits), variants.reference("phi3-window")["logits"]) < TOLERANCE
