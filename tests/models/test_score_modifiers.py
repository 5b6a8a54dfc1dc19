"""An architecture can give attention its own score modifiers and mask."""

import pytest
from support import variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit.nn.attention import Attention


@pytest.mark.xdist_group("models")
def test_a_modifier_and_a_mask_can_stand_in_for_mistrals_scale_and_window(tmp_path, monkeypatch):
    load = Attention.load

    def changed(*arguments, window):
        return load(
            *arguments,
            scale=1.0,
            score_mods=[lambda score, head, query, key: score * variants.SIZES["head_dim"] ** -0.5],
            mask=lambda query, key: query - key < window,
        )

    monkeypatch.setattr(Attention, "load", changed)
    with gg.load(variants.build(tmp_path, "mistral"), device="cpu", threads=1) as model:
        logits = variants.sample(model.logits(IDS))
    assert variants.error(logits, variants.reference("mistral")["logits"]) < TOLERANCE
