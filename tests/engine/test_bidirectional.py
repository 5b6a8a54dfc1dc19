"""A decoder's architecture with `attention.causal` false is an encoder."""

import numpy as np
import pytest
from support import tiny
from support.edited import Edited
from support.variants import TOLERANCE, error

import ggjit as gg
from ggjit.runtime import executor

IDS = np.random.RandomState(3).randint(3, tiny.VOCAB, 600).tolist()
BOTH_WAYS = {"attention.causal": False}
pytestmark = pytest.mark.xdist_group("models")


@pytest.mark.parametrize("window", [{}, {"attention.sliding_window": 5}])
def test_tokens_see_ahead(tmp_path, window):
    edited, texts = Edited.of(tmp_path, **BOTH_WAYS, **window), [IDS[:70], IDS[3:9], IDS[:1]]
    model = edited.load()
    for text, vector in zip(texts, model.embed(texts, False), strict=True):
        expected = edited.logits(text, states=True)
        assert error(model.hidden_states(text, -1)[0], expected) < TOLERANCE
        assert error(vector, expected.mean(0)) < TOLERANCE
    with pytest.raises(gg.UnsupportedError, match="encoder"):
        model.generate(IDS[:3])


def test_memory_is_planned_for_the_longest_text_so_far_and_not_for_the_context(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "FIRST_ENCODER_TOKENS", 1)
    edited = Edited.of(tmp_path, context_length=1 << 30, **BOTH_WAYS)
    model = edited.load()
    for text in (IDS[:9], IDS, IDS[:40]):
        assert error(model.hidden_states(text, -1)[0], edited.logits(text, states=True)) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen35", "zaya1", "deepseek-v3"])
def test_recurrent_and_latent_layers_refuse_it_by_name(tmp_path, name):
    with pytest.raises(gg.UnsupportedError, match=r"attention\.causal"):
        Edited.of(tmp_path, name, **BOTH_WAYS).load()
