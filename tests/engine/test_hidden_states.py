"""Hidden states against transformers', and embeddings that are pooled from them by choice."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import variants
from support.variants import IDS, TOLERANCE

import ggjit as gg
from ggjit.runtime.executor import LocalExecutor
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("models")

EXPECTED = {
    name: stored["states"] for name in variants.everything() if "states" in (stored := variants.reference(name))
}
USUAL = ("llama3", "bert")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: variants.build(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def models(folders):
    return functools.cache(lambda name: gg.load(folders(name), device="cpu", context=640 if name in USUAL else None))


def check(model, name):
    states = model.hidden_states(IDS)
    assert (states.dtype, states.shape) == (np.float32, (len(EXPECTED[name]), len(IDS), 64))
    assert max(map(variants.error, states[variants.STATES], EXPECTED[name])) < TOLERANCE


@pytest.mark.parametrize(
    "name", [name if name in USUAL else pytest.param(name, marks=pytest.mark.exhaustive) for name in EXPECTED]
)
def test_every_layer_is_transformers(models, name):
    check(models(name), name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", USUAL)
def test_on_every_gpu(gpu, folders, name):
    with gg.load(folders(name), device=gpu, cache_type="f16") as model:
        check(model, name)


@pytest.mark.parametrize("name", USUAL)
def test_picking_layers_of_a_text_longer_than_a_pass(models, name):
    model, ids = models(name), IDS * 8
    states = model.hidden_states(ids)
    for layers in ([-1], [2, 0, -2, 0], range(2), np.array([1]), []):
        np.testing.assert_array_equal(model.hidden_states(ids, layers), states[list(layers)])
    np.testing.assert_array_equal(model.hidden_states(ids, -3), states[:1])
    assert model.hidden_states([]).shape == (3, 0, 64)


def test_chunks_of_a_long_text_see_those_before(models, folders):
    model, ids = models("llama3"), IDS * 8
    logits = model.hidden_states(ids, -1)[0] @ open_model(folders("llama3")).tensors["output.weight"].numpy().T
    assert variants.error(logits, model.logits(ids)) < 1e-5


def test_bad_arguments(models):
    model = models("llama3")
    for layers in (3, -4, [0, 3]):
        with pytest.raises(gg.RangeError, match=r"0 .* to 2"):
            model.hidden_states(IDS, layers)
    for layers in ("1", 1.0, True, [[0]], b"\1"):
        with pytest.raises(gg.ArgumentError, match="layers"):
            model.hidden_states(IDS, layers)
    with pytest.raises(gg.ContextError, match=r"641 .* 640"):
        model.hidden_states([5] * 641)
    for pooling in ("max", "", 1, ["mean"]):
        with pytest.raises(gg.ArgumentError, match="pooling"):
            model.embed("Hello", pooling=pooling)
    with pytest.raises(gg.UnsupportedError, match='pooling="mean"'):
        model.embed("Hello")


@pytest.mark.parametrize("name", [*USUAL, pytest.param("qwen35", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("pooling", "rows"), [("mean", slice(None)), ("last", slice(-1, None)), ("cls", slice(1))])
def test_a_chosen_pooling(models, name, pooling, rows):
    model, texts = models(name), [IDS, *(IDS[start : start + 3] for start in range(20))]
    expected = np.array([model.hidden_states(text, -1)[0, rows].mean(0) for text in texts])
    np.testing.assert_allclose(model.embed(texts, False, pooling=pooling), expected, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(model.embed(texts, True, pooling=pooling), axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("name", USUAL)
def test_short_texts_share_a_pass(models, name, monkeypatch):
    passes, run = [], LocalExecutor.__call__
    monkeypatch.setattr(LocalExecutor, "__call__", lambda self, parts: passes.append(len(parts)) or run(self, parts))
    models(name).embed([IDS[:10]] * 60, pooling="mean")
    assert passes == [51, 9]


def test_beside_generation(folders, models):
    def calls(model):
        return [
            lambda: model.generate(IDS, 40, temperature=0, ignore_eos=True).tokens,
            lambda: model.hidden_states(IDS),
            lambda: model.embed([IDS, IDS[:5]], pooling="mean"),
        ]

    with gg.load(folders("llama3"), device="cpu") as model, ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda call: call(), calls(model) * 4))
    for result, call in zip(results, calls(models("llama3")) * 4, strict=True):
        np.testing.assert_array_equal(result, call())


def test_its_pass_is_traced_once_when_needed_and_freed_on_closing(folders, monkeypatch):
    made = []
    of_states = LocalExecutor.of_states
    monkeypatch.setattr(
        LocalExecutor, "of_states", lambda *given: made.append(weakref.ref(one := of_states(*given))) or one
    )
    model = gg.load(folders("llama3"), device="cpu")
    model.generate(IDS, 2)
    assert not made
    model.hidden_states(IDS), model.hidden_states(IDS, 1)
    model.close()
    gc.collect()
    assert [each() for each in made] == [None]
    with pytest.raises(gg.ArgumentError, match="closed"):
        model.hidden_states(IDS)
