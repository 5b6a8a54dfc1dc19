"""Adapters and control vectors that each request chooses."""

import re

import numpy as np
import pytest
from support import adapters, devices, nextn, variants
from support.variants import IDS, TOLERANCE, error

import ggjit as gg
from ggjit.backends import get_device
from ggjit.dtypes import F32
from ggjit.engine.stream import finish_all
from ggjit.model import Model
from ggjit.runtime.executor import BatchEntry, LocalExecutor
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.checkpoint import ModelFile
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("models")

UP = "blk.1.ffn_up.weight"
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def write(path, file, names=None, seed=0, **more):
    shapes = adapters.matrices(file)
    tensors = adapters.random_tensors({name: shapes[name] for name in names or shapes}, seed=seed)
    return adapters.write(path, file.metadata["general.architecture"], tensors | more)


def logits(file, **changed):
    tensors = {**file.tensors, **{name: gg.tensor(array, "f32") for name, array in changed.items()}}
    with Model(ModelFile(file.metadata, tensors), get_device(), 1, None, True, F32) as model:
        return model.logits(IDS)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def folder(place):
    return variants.build(place / "model", "llama3")


@pytest.fixture(scope="module")
def model(place, folder):
    file = open_model(folder)
    style = write(place / "style.gguf", file, [UP])
    facts = write(place / "facts.gguf", file, [UP, "output.weight"], seed=1)
    adapters.write_control_vector(place / "calm.gguf", [1])
    vectors = {place / "calm.gguf": 0}
    with gg.load(folder, device="cpu", threads=1, lora={style: 0.5, facts: 0}, control_vectors=vectors) as loaded:
        yield loaded


def test_each_choice_is_its_merged_model(model, place, folder):
    file = open_model(folder)
    both = adapters.merged(adapters.merged(file, place / "style.gguf", -1), place / "facts.gguf", 2)
    for lora, merged in (
        (None, adapters.merged(file, place / "style.gguf", 0.5)),
        ("facts", adapters.merged(file, place / "facts.gguf")),
        ({0: -1, "facts": 2}, both),
    ):
        assert error(model.logits(IDS, lora=lora), logits(merged)) < TOLERANCE < error(logits(file), logits(merged))
    np.testing.assert_array_equal(model.logits(IDS, lora={}), logits(file))


def test_a_control_vector_is_a_bias_on_its_layers_output(model, place, folder):
    direction = gg.GGUF(place / "calm.gguf").tensors["direction.1"].numpy()
    expected = logits(open_model(folder), **{"blk.1.ffn_down.bias": -1.5 * direction})
    assert error(model.logits(IDS, lora={}, control_vectors={"calm": -1.5}), expected) < 1e-5
    assert error(model.logits(IDS, lora={}), expected) > 0.1


def test_requests_share_passes_and_not_their_caches(model):
    choices = [{}, {"lora": {}}, {"lora": "facts"}, {"lora": {0: 2, 1: -1}}, {"control_vectors": 0}]
    alone = [model.generate(IDS[:40], **GREEDY, **each) for each in choices]
    assert [each.cached_tokens for each in alone] == [0] * 5
    assert len({each.logprobs[0].logprob for each in alone}) == 5
    before, streams = model.stats().passes, [model.stream(IDS[:40], **GREEDY, **each) for each in choices]
    together = finish_all(streams)
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]
    assert model.stats().passes - before < 2 * GREEDY["max_tokens"]
    assert all(each.cached_tokens for each in together)
    assert model.generate_many([IDS[:40]], **GREEDY, lora="facts")[0].logprobs == alone[2].logprobs
    scores = model.log_probs(IDS[:40] + alone[2].tokens, 40, lora="facts")
    np.testing.assert_allclose(scores, [each.logprob for each in alone[2].logprobs], atol=1e-5)


def test_equal_choices_have_equal_scales(model, place):
    scales, path = model.adapters.scales, place / "facts.gguf"
    same = ["facts", 1, np.int64(1), path, str(path), ["facts"], ("facts", 1), {1: 1 + 1e-12, "style": -0.0}]
    assert {repr(scales(each)) for each in same} == {"(0.0, 1.0, 0.0)"}
    assert {scales(each) for each in ({}, [], (), "", {"style": 0})} == {(0, 0, 0)}
    assert scales() == scales({"style": 0.5}, {}) == ()
    assert scales(None, "calm") == (0.5, 0, 1)


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ("calm", "'calm' was not loaded.*0 is 'style', 1 is 'facts'"),
        (2, "2 was not loaded"),
        (-1, "-1 was not loaded"),
        (True, "name or index"),
        ([0, 1], "indices or scales"),
        ({0: 1, "style": 2}, "twice"),
        ({0: float("inf")}, "finite"),
    ],
)
def test_a_bad_choice(model, lora, words):
    with pytest.raises(gg.ArgumentError, match=words):
        model.generate([1], lora=lora)


@pytest.mark.parametrize(
    ("layers", "width", "within", "kind", "words"),
    [
        ([1], 32, None, gg.ShapeError, r"direction.1 in shape \(32,\).*width is 64"),
        ([1, 2], 64, None, gg.ShapeError, "up to layer 2.*0 to 1"),
        ([0, 1], 64, None, gg.FormatError, "numbered from 1"),
        (["one"], 64, None, gg.FormatError, "not a control vector"),
        ([1], 64, (2, 5), gg.FormatError, "no direction for layers 2 to 5"),
        ([1], 64, (5, 2), gg.ArgumentError, "first, last"),
    ],
)
def test_a_control_vector_that_does_not_fit(folder, tmp_path, layers, width, within, kind, words):
    adapters.write_control_vector(path := tmp_path / "v.gguf", layers, width)
    with pytest.raises(kind, match=words):
        gg.load(folder, device="cpu", control_vectors=path, control_vector_layers=within)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_an_adapter_that_overflows_harms_no_request_without_it(folder, tmp_path):
    tensors = {f"{UP}.lora_a": np.full((4, 64), 3e38, np.float32), f"{UP}.lora_b": np.ones((160, 4), np.float32)}
    with gg.load(folder, device="cpu", lora=(adapters.write(tmp_path / "a.gguf", "llama", tensors), 0)) as model:
        np.testing.assert_array_equal(model.logits(IDS), logits(open_model(folder)))


def mixed_pass(folder, place, **options):
    """Checks one pass of sequences that differ in their scales and wanted rows, with all that can be adapted."""
    file = open_model(folder)
    names = [name for name in file.tensors if name.endswith("_norm.weight") and not re.search("ssm|indexer", name)]
    norms = {name: file.tensors[name].numpy()[..., ::-1] for name in names}
    width = file.tensors[adapters.TABLE].shape[1]
    adapters.write_control_vector(place / "v.gguf", [1], width)
    lora = [write(place / "a.gguf", file), write(place / "b.gguf", file, seed=1, **norms)]
    cases = [((1.0, 0.0, 0.0), 3), ((0.0, 0.0, 0.0), 20), ((0.5, -0.25, 1.0), 1), ((), 7)]

    def run(source, cases):
        entries = [BatchEntry(SequenceState(adapters=scales), IDS[:20], wanted) for scales, wanted in cases]
        return source._engine.get_executor()(entries)

    loading = {"threads": 1, "lora": lora, "control_vectors": place / "v.gguf"}
    with gg.load(folder, device="cpu", **loading) as model, gg.load(folder, device="cpu", threads=1) as base:
        alone = [run(model, [case]) for case in cases]
        np.testing.assert_array_equal(alone[1], run(base, [((), 20)]))
        np.testing.assert_array_equal(run(model, cases), np.concatenate(alone))
        assert min(error(each[-1], alone[1][-1]) for each in (alone[0], *alone[2:])) > 10 * TOLERANCE
    if options:
        with gg.load(folder, **loading, **options) as model:
            errors = list(map(error, run(model, cases), np.concatenate(alone)))
        assert np.quantile(errors, 0.9) < TOLERANCE  # experts all but tie for some tokens


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "deepseek-v3")) for x in variants.everything()]
)
def test_a_mixed_pass(tmp_path, name):
    mixed_pass(variants.build(tmp_path / "model", name), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("split", [{}, {"cpu_moe": True}, {"gpu_layers": 1}], ids=["whole", "experts", "layers"])
def test_a_mixed_pass_on_every_gpu(gpu, tmp_path, split):
    mixed_pass(variants.build(tmp_path / "model", "deepseek-v3"), tmp_path, device=devices.need(gpu), **split)


@pytest.mark.exhaustive
def test_the_prediction_layer_drafts_with_the_requests_adapters(tmp_path, monkeypatch):
    folder = nextn.build(tmp_path / "model", "qwen35")
    path = write(tmp_path / "a.gguf", open_model(folder), [adapters.TABLE, UP])
    seen, start = set(), LocalExecutor.start

    def watched(executor, entries, *args):
        seen.update(each.sequence.adapters for each in entries if each.hidden is not None)
        return start(executor, entries, *args)

    monkeypatch.setattr(LocalExecutor, "start", watched)
    with gg.load(folder, device="cpu", threads=1, lora=(path, 0), draft="mtp") as model:
        answer = model.generate(IDS[:20], 40, temperature=0, ignore_eos=True, lora="a")
    assert seen == {(1.0,)}
    with gg.load(folder, device="cpu", threads=1, lora=path, draft=None) as model:
        assert answer.tokens == model.generate(IDS[:20], 40, temperature=0, ignore_eos=True).tokens
