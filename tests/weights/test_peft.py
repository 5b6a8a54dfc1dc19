"""PEFT adapters, against what the peft library gave: see tests/reference/peft_adapters.py."""

import json

import numpy as np
import pytest
from support import adapters, local_hub, tiny, variants
from support.variants import IDS, TOLERANCE, error

import ggjit as gg
from ggjit import convert
from ggjit.backends import get_device
from ggjit.runtime.executor import BatchEntry, LocalExecutor, load_network
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.adapters import read_adapters, with_adapters
from ggjit.weights.convert import open_model

pytestmark = pytest.mark.xdist_group("models")

CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 6}
LAYER, TABLE = "base_model.model.model.layers.0.", "base_model.model.model.embed_tokens.base_layer.weight"
V = {f"{LAYER}self_attn.v_proj.lora_A.weight": (4, 64), f"{LAYER}self_attn.v_proj.lora_B.weight": (64, 4)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return open_model(variants.build(tmp_path_factory.mktemp("llama"), "llama3"))


@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        pytest.param("deepseek-v3", marks=[pytest.mark.exhaustive, pytest.mark.slow]),
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("qwen35", "gpt2", "gpt-oss", "bert")),
    ],
)
def test_every_matrix_of_a_checkpoint_and_of_its_gguf_file(tmp_path, name):
    with np.load(tiny.REFERENCE / "peft" / f"{name}.npz") as stored:
        expected, made = stored["results"], json.loads(stored["json"].tobytes())
    read = read_adapters(adapters.write_peft(tmp_path / "adapter", made["config"], made["shapes"]))
    folder = variants.build(tmp_path / "model", name)
    file, converted = (with_adapters(open_model(each), read) for each in (folder, convert(folder, tmp_path / "m.gguf")))
    results = LocalExecutor(load_network(file, get_device(), True), 1)([BatchEntry(SequenceState(), IDS, len(IDS))])
    assert np.median(list(map(error, variants.sample(results)[::4], expected))) < TOLERANCE
    np.testing.assert_equal(*({k: (x.a, x.b) for k, x in f.adapters[0].pairs.items()} for f in (file, converted)))


def test_experts_that_were_modules_of_their_own(tmp_path):
    """As transformers 4 had them. Only two have a pair, and their ranks differ."""
    file = open_model(variants.build(tmp_path / "model", "mixtral"))
    count, rows, columns = file.tensors["blk.0.ffn_up_exps.weight"].shape
    random, tensors, expected = np.random.RandomState(0), {}, np.zeros((count, rows, columns))
    for expert, rank in ((0, 2), (2, 4)):
        a, b = random.normal(size=(rank, columns)), random.normal(size=(rows, rank))
        name, expected[expert] = f"{LAYER}block_sparse_moe.experts.{expert}.w3", 6 / rank * b @ a
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    (adapter,) = with_adapters(file, read_adapters(adapters.write_peft(tmp_path / "a", CONFIG, {}, tensors))).adapters
    ((name, pair),) = adapter.pairs.items()
    assert name == "blk.0.ffn_up_exps.weight"
    np.testing.assert_allclose(pair.gain * pair.b @ pair.a, expected, atol=1e-4)


def test_a_saved_token_table_must_be_the_models(llama, tmp_path):
    table = llama.tensors[adapters.TABLE].numpy().copy()
    assert with_adapters(llama, read_adapters(adapters.write_peft(tmp_path / "a", CONFIG, V, {TABLE: table}))).adapters
    table[7] = table[8]
    for name, changed in (("b", table), ("c", table[1:])):
        with pytest.raises(gg.UnsupportedError, match=r"replaces the whole of .model\.embed_tokens"):
            with_adapters(llama, read_adapters(adapters.write_peft(tmp_path / name, CONFIG, V, {TABLE: changed})))


@pytest.mark.parametrize(
    ("config", "shapes", "kind", "words"),
    [
        ({"use_dora": True}, V, gg.UnsupportedError, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, V, gg.UnsupportedError, "modules_to_save"),
        ({"peft_type": "IA3"}, V, gg.UnsupportedError, "IA3"),
        ({"init_lora_weights": "pissa"}, V, gg.UnsupportedError, "pissa"),
        ({"alora_invocation_tokens": [1]}, V, gg.UnsupportedError, "alora"),
        ({"lora_alpha": "16"}, V, gg.FormatError, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, V, gg.FormatError, "alpha_pattern"),
        ({}, {}, gg.FormatError, "no lora_A"),
        ({}, dict(list(V.items())[:1]), gg.FormatError, "half a pair"),
        ({}, V | {f"{LAYER}self_attn.v_proj.base_layer.bias": (64,)}, gg.UnsupportedError, "bias"),
        ({}, {key.replace("v_proj", "q_proj"): x for key, x in V.items()}, gg.ShapeError, r"q_proj.*\(128, 64\)"),
        ({}, {key.replace(".0.", ".2."): x for key, x in V.items()}, gg.FormatError, "layers.2.*lacks"),
    ],
)
def test_what_cannot_be_applied_is_named(llama, tmp_path, config, shapes, kind, words):
    with pytest.raises(kind, match=words):
        with_adapters(llama, read_adapters(adapters.write_peft(tmp_path, CONFIG | config, shapes)))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_gguf_model_whose_metadata_is_not_enough(tmp_path, monkeypatch):
    """Falcon-H1's multipliers are folded into its matrices, and so into an adapter's."""
    folder = variants.build(tmp_path / "repo", "falcon-h1")
    settings, file = variants.everything()["falcon-h1"].config, open_model(convert(folder, tmp_path / "m.gguf"))
    rows, columns = file.tensors[name := "blk.0.ffn_down.weight"].shape
    a, b, module = np.ones((4, columns)), np.ones((rows, 4)), f"{LAYER}feed_forward.down_proj"
    halves = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    with pytest.raises(gg.NotFoundError, match=r"names no base model.*adapter's folder"):
        with_adapters(file, read_adapters(adapters.write_peft(tmp_path / "a", CONFIG, {}, halves)))
    with local_hub.serving(folder, monkeypatch) as hub:
        for base in (str(folder), "owner/base"):
            path = adapters.write_peft(tmp_path / "a", CONFIG | {"base_model_name_or_path": base}, {}, halves)
            pair = with_adapters(file, read_adapters(path)).adapters[0].pairs[name]
            np.testing.assert_allclose(pair.b @ pair.a, 6 / 4 * settings["mlp_multipliers"][1] * b @ a, rtol=1e-6)
        assert hub.fetched == {"config.json"}


def test_a_pickle_is_never_loaded(tmp_path):
    (adapters.write_peft(tmp_path, CONFIG, V) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(gg.UnsupportedError, match="pickle"):
        read_adapters(tmp_path)


def test_from_the_hub_and_then_offline(tmp_path, monkeypatch):
    with local_hub.serving(adapters.write_peft(tmp_path / "repo", CONFIG, V), monkeypatch) as hub:
        hub.add("training_args.bin", "checkpoint-1/adapter_model.safetensors")
        (adapter,) = read_adapters("owner/style-v1.5")
        assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}
        assert (adapter.name, adapter.source, len(adapter.halves)) == ("style-v1.5", "owner/style-v1.5", 1)
        hub.asked.clear()
        assert (read_adapters("owner/style-v1.5")[0].path, hub.asked) == (adapter.path, [])
