"""What DeepSeek's files and checkpoints vary in, beyond the tiny variants."""

import numpy as np
import pytest
from support import tiny, variants
from support.deepseek import unsplit
from support.variants import COLUMNS, IDS, TOLERANCE

import ggjit as gg
from ggjit.backends import get_device
from ggjit.ops import latent_attention
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.checkpoint import ModelFile, map_config
from ggjit.weights.convert import open_model

NAME = "deepseek-v3"
pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    opened = open_model(variants.build(tmp_path_factory.mktemp(NAME), NAME))
    return ModelFile(opened.metadata, dict(opened.tensors))


def errors(file, repack=True):
    """Of each token."""
    executor = LocalExecutor(load_network(file, get_device("cpu"), repack))
    logits, expected = (
        executor([BatchEntry(SequenceState(), IDS, len(IDS))])[:, COLUMNS],
        variants.reference(NAME)["logits"],
    )
    return [variants.error(*pair) for pair in zip(logits, expected, strict=True)]


def test_an_older_file(file):
    assert max(errors(unsplit(file))) < TOLERANCE


@pytest.mark.parametrize(("older", "repack"), [(False, True), (True, True), (True, False)])
def test_quantized_matrices_for_each_head(file, older, repack):
    file = unsplit(file) if older else file
    mine = ("k_b.weight", "v_b.weight")
    tensors = {name: x.astype("q8_0") if name.endswith(mine) else x for name, x in file.tensors.items()}
    # The median, since rounding may send a token to another expert.
    assert np.median(errors(ModelFile(file.metadata, tensors), repack)) < 0.02


def test_without_room_for_splits(file, monkeypatch):
    monkeypatch.setattr(latent_attention, "PARTIAL_BYTES", 0)
    assert max(errors(file)) < TOLERANCE


def test_a_token_takes_one_latent_and_one_key(file):
    states = load_network(file, get_device("cpu"), repack=False).states
    assert [state.nbytes for state in states] == [32 * (64 + 16) * 2] * 2


@pytest.mark.parametrize("change", [{"rope_interleave": False}, {"scoring_func": "softmax"}, {"moe_layer_freq": 2}])
def test_other_arithmetic_is_refused(tmp_path, change):
    tiny.write_json(tmp_path / "config.json", variants.everything()[NAME].config | change)
    with pytest.raises(gg.UnsupportedError, match=next(iter(change))):
        map_config(tmp_path)
