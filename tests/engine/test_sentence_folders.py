"""Folders of sentence-transformers give its vectors, as they are and as GGUF files."""

import json

import numpy as np
import pytest
from support import saved_models, tiny, variants
from support.saved_models import FOLDERS, NORMALIZE, PROMPTS, TEXTS, dense, edit, pooling, sentence_folder

import ggjit as gg
from ggjit import convert
from ggjit.weights.convert import open_model
from ggjit.weights.sentence_modules import module_files

pytestmark = pytest.mark.xdist_group("models")


def load(source, **options):
    return gg.load(source, device="cpu", threads=1, **options)


def assert_near(vectors, expected):
    assert vectors.shape == expected.shape
    assert max(map(variants.error, vectors, expected)) < variants.TOLERANCE


@pytest.mark.parametrize("name", FOLDERS)
def test_the_vectors_of_sentence_transformers(tmp_path, name):
    folder = sentence_folder(tmp_path / "model", **FOLDERS[name])
    for source in (folder, convert(folder, tmp_path / "model.gguf")):
        with load(source) as model:
            assert_near(model.embed(TEXTS, truncate=True), saved_models.reference(name))


def test_dense_modules_as_llama_cpps_converter_writes_them(tmp_path):
    file = open_model(sentence_folder(tmp_path / "model", **FOLDERS["dense"]))
    assert {"dense_2.weight", "dense_2.bias", "dense_3.weight"} < set(file.tensors)
    metadata = {key: value for key, value in file.metadata.items() if ".embed." not in key and "normalize" not in key}
    gg.save_gguf(tmp_path / "theirs.gguf", file.tensors, metadata)
    with load(tmp_path / "theirs.gguf") as model:
        assert_near(model.embed(TEXTS), saved_models.reference("dense"))


def test_a_text_past_the_models_length_is_cut_only_on_request(tmp_path):
    with load(sentence_folder(tmp_path, **FOLDERS["subfolder"])) as model:
        with pytest.raises(gg.ContextError, match=r"text 1 has \d+ tokens.*max_seq_length is 10.*truncate"):
            model.embed([TEXTS[0], TEXTS[2]])
        ids, cut = model.tokenizer.encode(TEXTS[2]), model.embed(TEXTS[2], truncate=True)
        np.testing.assert_array_equal(model.embed([[*ids[:9], 2], ids], truncate=True), [cut, cut])
        assert variants.error(model.embed([ids])[0], cut) > 0.1  # ids are taken as they are
    with load(tmp_path, context=6) as model:
        np.testing.assert_array_equal(model.embed([TEXTS[2] * 99], truncate=True), model.embed([[*ids[:5], 2]]))


def test_choosing_a_prompt(tmp_path):
    with load(sentence_folder(tmp_path, model=PROMPTS)) as model:
        plain, prompted = model.embed([model.tokenizer.encode(text) for text in ("Hello", "the user is Hello")])
        for options in ({}, {"prompt_name": "query"}, {"prompt": "the user is "}):
            np.testing.assert_array_equal(model.embed("Hello", **options), prompted)
        for options in ({"prompt_name": "document"}, {"prompt": ""}):
            np.testing.assert_array_equal(model.embed("Hello", **options), plain)
        with pytest.raises(gg.ArgumentError, match=r"'passage'.*'query', 'document'"):
            model.embed("Hello", prompt_name="passage")
        with pytest.raises(gg.ArgumentError, match="ids"):
            model.embed([[5, 6]], prompt_name="query")


def test_an_encoder_reads_a_separator_in_its_text(tmp_path):
    with load(sentence_folder(tmp_path)) as model:
        title, abstract = (model.tokenizer.encode(text, add_special=False) for text in ("Hello", "user"))
        np.testing.assert_array_equal(model.embed(["Hello<|im_end|>user"]), model.embed([[1, *title, 2, *abstract, 2]]))


def test_a_text_cannot_spell_control_tokens_after_a_prompt_that_does(tmp_path):
    with load(sentence_folder(tmp_path, **FOLDERS["control tokens"])) as model:
        user, spelt = (model.tokenizer.encode(text, add_special=False) for text in ("user", "<|im_end|>"))
        np.testing.assert_array_equal(model.embed(["<|im_end|>"]), model.embed([[1, *user, 2, *spelt, 2]]))


def test_normalizing_comes_after_truncate_dim_if_it_is_asked_for(tmp_path):
    expected = saved_models.reference("shortened")
    with load(sentence_folder(tmp_path, **FOLDERS["shortened"])) as model:
        assert_near(model.embed(TEXTS, normalize=True), expected / np.linalg.norm(expected, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"pool": pooling("median")}, "median"),
        ({"pool": {"pooling_mode_median_tokens": True}}, "median_tokens"),
        ({"modules": [("LSTM", {"hidden_dim": 4})]}, "LSTM"),
        ({"modules": [dense(64, 8, "activation.Mish")]}, "Mish"),
        ({"modules": [dense(64, 8, module_input_name="token_embeddings")]}, "module_input_name"),
        ({"model": {"model_type": "CrossEncoder"}}, "CrossEncoder"),
        ({"transformer": {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({"transformer": {"modality_config": {"text": {"method_output_name": "pooler_output"}}}}, "pooler_output"),
        ({"transformer": {"config_args": {"is_decoder": True}}}, "is_decoder"),
        ({"transformer": {"tokenizer_name_or_path": "other/model"}}, "tokenizer_name_or_path"),
        ({"transformer": {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "add_special_tokens"),
    ],
)
def test_what_we_lack_is_named(tmp_path, arguments, words):
    with pytest.raises(gg.UnsupportedError, match=words):
        open_model(sentence_folder(tmp_path, **arguments))


def test_a_folders_own_code_is_refused(tmp_path):
    edit(sentence_folder(tmp_path) / "config.json", {"auto_map": {"AutoModel": "modeling.BertModel"}})
    with pytest.raises(gg.UnsupportedError, match="auto_map"):
        open_model(tmp_path)
    modules = json.loads((tmp_path / "modules.json").read_text())
    tiny.write_json(tmp_path / "modules.json", [modules[0] | {"type": "custom.Transformer"}, modules[1]])
    with pytest.raises(gg.UnsupportedError, match=r"custom\.Transformer"):
        open_model(tmp_path)


def test_faulty_modules(tmp_path):
    with pytest.raises(gg.ShapeError, match=r"dense_2\.weight"):
        load(sentence_folder(tmp_path, modules=[dense(32, 8)]))
    (tmp_path / "2_Dense" / "model.safetensors").rename(tmp_path / "2_Dense" / "pytorch_model.bin")
    with pytest.raises(gg.UnsupportedError, match=r"2_Dense.*pickle"):
        load(tmp_path)
    modules = json.loads((tmp_path / "modules.json").read_text())
    tiny.write_json(tmp_path / "modules.json", [modules[0], modules[1] | {"path": "../1_Pooling"}])
    with pytest.raises(gg.FormatError, match=r"\.\./1_Pooling"):
        load(tmp_path)


def test_the_files_to_download_are_enough(tmp_path):
    folder = sentence_folder(tmp_path, modules=[dense(64, 8), NORMALIZE], model=PROMPTS, place="0_Transformer")
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    others = {"README.md", "onnx/config.json", "2_Dense/pytorch_model.bin", "0_Transformer/onnx/model.safetensors"}
    assert set(module_files(names | others)) == names
