"""A model's own multi-token prediction layer as its draft."""

import functools

import numpy as np
import pytest
from support import drafts, nextn, tiny, variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit import convert
from ggjit.backends import get_device
from ggjit.engine.drafters import NextN
from ggjit.runtime.executor import BatchEntry, LocalExecutor
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.convert import open_model

CHAIN = list(range(10, 70))
load = functools.partial(gg.load, device="cpu", threads=1)
pytestmark = [
    pytest.mark.xdist_group("models"),
    pytest.mark.filterwarnings("ignore:no mmproj file is written"),  # these checkpoints have no image processor
]


@pytest.fixture(scope="module", params=nextn.NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(name, tmp_path_factory):
    return nextn.build(tmp_path_factory.mktemp(name), name)


@pytest.fixture(scope="module")
def converted(checkpoint):
    return convert(checkpoint, checkpoint.with_suffix(".gguf"))


def main_only(monkeypatch):
    """A clock by which the prediction layer, which has one layer, is free."""
    return drafts.fake_clock(monkeypatch, lambda executor, _: 1e-3 * (executor.layers > 1))


def test_convert_keeps_the_layer_as_llama_cpp_does(name, converted):
    ours, theirs = gg.GGUF(converted), nextn.reference(name)
    assert {key: ours.metadata[key] for key in theirs["metadata"]} == theirs["metadata"]
    assert set(ours.tensors) == set(theirs["prints"])
    for key, (shape, *sums) in theirs["prints"].items():
        expected = [shape, *(pytest.approx(each, abs=1e-5 * sums[0]) for each in sums)]
        assert variants.fingerprint(ours.tensors[key].numpy()) == expected, key


def test_two_guesses_have_the_logits_of_transformers(name, converted):
    main, sequence = load(converted)._engine.get_executor(), SequenceState()
    layer = LocalExecutor(main.load_nextn(), 1)
    rows = main.start([BatchEntry(SequenceState(), IDS[:-2], len(IDS) - 2)])()
    assert variants.error(variants.sample(rows.numpy()), variants.reference(name)["logits"][:-2]) < TOLERANCE
    rows = layer.start([BatchEntry(sequence, IDS[1:-1], len(IDS) - 2, rows.hidden)])()
    first, second = rows.numpy(), layer([BatchEntry(sequence, IDS[-1:], 1, rows.hidden[-1:])])
    for logits, expected in zip((first, second), np.split(nextn.reference(name)["logits"], [-1]), strict=True):
        assert variants.error(variants.sample(logits), expected) < TOLERANCE


def test_the_layer_follows_answers_through_rejected_drafts(name, checkpoint, monkeypatch):
    main_only(monkeypatch)
    monkeypatch.setattr("ggjit.engine.drafters.MIN_CONFIDENCE", 0)  # random weights are sure of nothing
    seen, catch_up = {}, NextN._catch_up

    def spy(self, request, most):
        entry = catch_up(self, request, 7)  # so that a prompt takes two passes
        if request.tokens[0] == IDS[0]:
            fork = self._executor.cache.fork(entry.sequence, len(entry.sequence.tokens))
            seen[len(request.tokens) - 2] = self._executor([BatchEntry(fork, entry.tokens, 1, entry.hidden)])[0]
        return entry

    def steer(ids, logits):
        logits[IDS[len(ids)]] = 1e3

    monkeypatch.setattr(NextN, "_catch_up", spy)
    model = load(checkpoint, draft="mtp")
    model.generate_many([IDS[3:20], IDS[:50]], 29, 0, ignore_eos=True, logits_processor=steer)
    assert len(seen) > 20
    assert model.stats().drafted_tokens > model.stats().accepted_tokens
    expected = nextn.reference(name)["logits"][list(seen)]
    assert variants.error(variants.sample(np.array(list(seen.values()))), expected) < TOLERANCE


@pytest.mark.parametrize("draft", ["auto", "mtp"])
def test_no_token_changes(checkpoint, monkeypatch, draft):
    main_only(monkeypatch)
    plain, drafting = load(checkpoint, draft=None), load(checkpoint, draft=draft)
    monkeypatch.setattr("ggjit.engine.drafters.MIN_CONFIDENCE", 0)
    for temperature, prompts in ((0, [IDS]), (1, [IDS[:3], IDS, IDS[:40]])):
        options = {"max_tokens": 30, "temperature": temperature, "seed": 1, "ignore_eos": True, "logprobs": 1}
        assert drafting.generate_many(prompts, **options) == plain.generate_many(prompts, **options)
    assert drafting.stats().drafted_tokens


def test_a_layer_that_is_right_saves_passes_by_default(name, tmp_path, monkeypatch):
    main_only(monkeypatch)
    folder = nextn.build_agreeing(tmp_path, name, CHAIN)
    model = load(folder)
    assert model.generate(CHAIN[:3], 55, 0).tokens == CHAIN[3:58]  # nothing repeats, so lookup has no part
    stats = model.stats()
    assert stats.accepted_tokens == stats.drafted_tokens > 35
    for draft in (None, "lookup"):
        assert load(folder, draft=draft)._engine.get_executor().load_nextn is None


def test_a_layer_that_is_wrong_is_dropped(tmp_path, monkeypatch):
    clock = drafts.fake_clock(monkeypatch, lambda executor, tokens: (0.7 + 0.3 * tokens) * (executor.layers / 3))
    model = load(nextn.build(tmp_path, "qwen35"), context=1000)
    model.generate(IDS[:1], 900, 1, top_k=0, min_p=0, seed=0, ignore_eos=True)
    assert 0.96 < 900 / clock() < 1


def test_a_damaged_or_missing_layer_stops_only_those_who_ask_for_it(tmp_path, folder):
    file, path = open_model(nextn.build(tmp_path, "qwen35")), tmp_path / "damaged.gguf"
    gg.save_gguf(path, {key: x for key, x in file.tensors.items() if "hnorm" not in key}, file.metadata)
    with pytest.warns(RuntimeWarning, match="prediction layer is not used.*hnorm"):
        assert len(load(path).generate(IDS, 3, ignore_eos=True).tokens) == 3
    with pytest.raises(gg.FormatError, match="hnorm"):
        load(path, draft="mtp")
    with pytest.raises(gg.UnsupportedError, match="prediction layer"):
        load(folder, draft="mtp")


def test_the_layer_is_left_out_when_memory_is_short(tmp_path, monkeypatch):
    folder = nextn.build(tmp_path, "qwen35")
    monkeypatch.setattr("ggjit.runtime.memory_estimate.MemoryEstimate.check", lambda *_: None)
    monkeypatch.setattr(type(get_device()), "free_bytes", lambda _: 400_000)
    with pytest.warns(RuntimeWarning, match="over half of the memory"):
        load(folder)


def test_a_checkpoint_may_keep_the_layer_inside_its_model(tmp_path):
    folder, arrays = nextn.build(tmp_path, "qwen35"), variants.arrays("qwen35", nextn.shapes("qwen35"))
    tiny.write_safetensors(
        folder / "model.safetensors", {key.replace("mtp.", "model.mtp."): x for key, x in arrays.items()}
    )
    assert set(open_model(folder).tensors) == set(nextn.reference("qwen35")["prints"])
