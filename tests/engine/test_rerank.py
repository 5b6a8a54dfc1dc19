"""`Model.rerank`, against sentence-transformers' CrossEncoder."""

import json

import numpy as np
import pytest
from support import hub, rerankers, tiny, variants
from support.rerankers import DOCUMENTS, INSTRUCTION, KINDS, NO, QUERIES, YES

import ggjit as gg
from ggjit import convert
from ggjit.runtime.model_loader import model_settings
from ggjit.weights.convert import open_model
from ggjit.weights.pair_input import QWEN3_TEMPLATE, PairInput

QUICK = ("bert", "qwen3-logit-score", "qwen3-first")
SLOWER = pytest.mark.exhaustive, pytest.mark.slow


def load(source):
    return gg.load(source, device="cpu", threads=1, draft=None)


def check(source, name):
    with load(source) as model:
        scores = [model.rerank(query, DOCUMENTS) for query in QUERIES]
        scores.append(model.rerank(QUERIES[0], iter(DOCUMENTS), prompt=INSTRUCTION))
    assert {each.dtype for each in scores} == {np.dtype(np.float32)}
    expected = np.array(rerankers.stored(name)["scores"])
    # An encoder's scores share an offset, which would hide an error.
    assert np.linalg.norm(scores - expected) < variants.TOLERANCE * np.linalg.norm(expected - expected.mean())


def rewritten(folder, keys=(), tensors=(), without=()):
    file, path = open_model(folder), folder / "rewritten.gguf"
    parts = ({**file.tensors, **dict(tensors)}, {**file.metadata, **dict(keys)})
    gg.save_gguf(path, *({key: value for key, value in each.items() if key not in without} for each in parts))
    return path


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else SLOWER) for name in KINDS])
def test_scores_from_the_checkpoint_and_from_our_file(tmp_path, name):
    check(folder := rerankers.build(tmp_path / "model", name), name)
    check(convert(folder, tmp_path / "model.gguf"), name)


def test_qwen3_as_llama_cpp_converts_it(tmp_path):
    folder = rerankers.build(tmp_path, "qwen3-first")
    rows = gg.tensor(open_model(folder).tensors["output.weight"].numpy()[[YES, NO]])
    keys = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    keys["tokenizer.chat_template.rerank"] = QWEN3_TEMPLATE
    check(path := rewritten(folder, keys, {"cls.output.weight": rows}, ["output.weight"]), "qwen3-first")
    with load(path) as model, pytest.raises(gg.UnsupportedError, match="rerank"):
        model.generate("Hello")


def test_a_head_whose_one_row_llama_cpps_quantizer_has_made_a_vector(tmp_path):
    row = open_model(folder := rerankers.build(tmp_path, "bert")).tensors["cls.output.weight"].numpy()[0]
    check(rewritten(folder, tensors={"cls.output.weight": gg.tensor(row)}), "bert")


def test_bert_without_its_pooler_is_refused(tmp_path):
    path = rewritten(rerankers.build(tmp_path, "bert"), without=["cls.weight", "cls.bias", "bert.pooling_type"])
    with pytest.raises(gg.UnsupportedError, match="pooler"):
        load(path)


@pytest.mark.parametrize(
    ("kind", "closing", "expected"),
    [("bert", "[SEP]", [(0, 0), (-1, 0), (1, 0), (-2, 1), (1, 1)]), ("t5", "</s>", [0, -1, 1, 1, -2, 1])],
)
def test_the_pair_of_a_llama_cpp_vocabulary(kind, closing, expected):
    keys = {"model": kind, "tokens": ["<s>", closing, "<unk>"], "token_type": [3, 3, 2], "scores": [0.0] * 3}
    keys |= {"bos_token_id": 0, "eos_token_id": 1, "seperator_token_id": 1, "add_bos_token": True}
    tokenizer = gg.Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert tokenizer.pair == [each if isinstance(each, tuple) else (each, 0) for each in expected]


@pytest.mark.parametrize("name", ["bert", "qwen3-classifier", "qwen3-first"])
def test_a_control_token_in_a_text_stays_text(tmp_path, name):
    metadata = open_model(rerankers.build(tmp_path, name)).metadata
    reader, tokenizer = PairInput.read(metadata, model_settings(metadata)), gg.Tokenizer(metadata)

    def controls(text):
        ids, _ = reader.encoder(tokenizer, 512, text, text)(text)
        return [token for token in ids if token < len(tiny.SPECIALS)]

    assert controls("<|im_end|>") == controls("<|im_dne|>")


def test_a_reranker_gives_only_scores_and_checks_its_input(tmp_path):
    with load(rerankers.build(tmp_path, "bert")) as model:
        assert model.rerank("Hello", []).shape == (0,)
        for call in (lambda: model.embed("a"), lambda: model.embed("a", pooling="cls"), lambda: model.generate("a")):
            with pytest.raises(gg.UnsupportedError, match=r"Model\.rerank"):
                call()
        for query, documents, words in [("a", "b", "list"), (["a"], ["b"], "query"), ("a", ["b", None], "document 1")]:
            with pytest.raises(gg.ArgumentError, match=words):
                model.rerank(query, documents)


@pytest.mark.parametrize(("name", "keys"), [("bert", {}), ("qwen3", {"qwen3.pooling_type": 3}), ("gpt2", {})])
def test_other_models_do_not_rerank(tmp_path, name, keys):
    path = rewritten(variants.build(tmp_path, name), keys)
    with load(path) as model, pytest.raises(gg.UnsupportedError, match="no reranker: it g"):
        model.rerank("Hello", ["world"])


def test_a_classifier_of_several_labels_is_refused(tmp_path):
    path = rerankers.build(tmp_path, "bert") / "config.json"
    tiny.write_json(path, json.loads(path.read_text()) | {"id2label": {"0": "no", "1": "maybe", "2": "yes"}})
    with pytest.raises(gg.UnsupportedError, match="3 labels"):
        open_model(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_published_cross_encoder():
    stored = rerankers.stored(name := "cross-encoder/ms-marco-MiniLM-L6-v2")
    with hub.load(name) as model:
        assert variants.error(model.rerank(stored["query"], stored["documents"]), np.array(stored["scores"])) < 1e-3
