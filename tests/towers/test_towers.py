"""Each tower's tiny model, through `chat`, against what transformers and llama.cpp's converter made of it."""

import functools
import json

import pytest
from support import devices, tiny, towers, variants
from support.variants import TOLERANCE

import ggjit as gg
from ggjit import convert
from ggjit.engine.engine import ChunkSize
from ggjit.errors import ArgumentError, FormatError, UnsupportedError
from ggjit.towers.pixtral import BREAK_ROW
from ggjit.weights.convert import open_model

QUICK = ("qwen3vl",)
IN_CI = ("gemma3", "gemma4", "mistral3")


def params(names):
    def marks(name):
        rare = [] if name in QUICK else [pytest.mark.exhaustive, *[pytest.mark.slow] * (name in IN_CI)]
        return [pytest.mark.xdist_group(f"tower {name}"), *rare]

    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in names])


every_model = params(towers.MODELS)
converted = params(name for name, model in towers.MODELS.items() if model.variant.converted)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: towers.build(tmp_path_factory.mktemp(name), name))


def check(model, name, chat, tolerance=TOLERANCE):
    (logits, completion), expected = towers.answer(model, chat), towers.reference(name)
    assert completion.prompt_tokens == expected["lengths"][chat]
    assert variants.error(logits, expected[chat]) < tolerance
    return completion


@every_model
def test_two_images_and_then_a_turn_from_the_prefix_cache(folders, name):
    with gg.load(folders(name), device="cpu", threads=1) as model:
        first = check(model, name, "first")
        assert check(model, name, "second").cached_tokens >= first.prompt_tokens - 32


@every_model
def test_odd_sizes(folders, name):
    with gg.load(folders(name), device="cpu", threads=1) as model:
        for chat in list(towers.CHATS)[2:]:
            check(model, name, chat)


@every_model
def test_in_the_smallest_chunks(folders, name, monkeypatch):
    monkeypatch.setattr(ChunkSize, "observe", lambda *_: None)
    with gg.load(folders(name), device="cpu", threads=1) as model:
        check(model, name, "second")


@converted
def test_from_the_files_that_llama_cpps_converter_writes(folders, name, tmp_path):
    """Its tower's tensors are shown to be ours, and then both files run under its settings."""
    theirs, ours = towers.reference(name), convert(folders(name), tmp_path / "ours.gguf", "f32")
    text, tower = gg.GGUF(ours), gg.GGUF(tmp_path / "mmproj-ours.gguf")
    assert set(tower.tensors) - {BREAK_ROW} == set(theirs["prints"]) - {BREAK_ROW}  # which the converter leaves out
    for key, (shape, norm, total) in theirs["prints"].items():
        near = 1e-3 if key == "mm.input_projection.weight" else 1e-5  # it rounds Gemma 3's to f16
        wanted = [shape, *(pytest.approx(each, abs=near * norm) for each in (norm, total))]
        assert variants.fingerprint(tower.tensors[key].numpy()) == wanted, key
    prefix = text.metadata["general.architecture"] + "."
    others = {key: value for key, value in text.metadata.items() if not key.startswith(prefix)}
    assert text.metadata.get(prefix + "n_deepstack_layers", 0) == theirs["metadata"].get(
        prefix + "n_deepstack_layers", 0
    )
    gg.save_gguf(tmp_path / "theirs.gguf", text.tensors, others | theirs["metadata"])
    gg.save_gguf(tmp_path / "mmproj-theirs.gguf", tower.tensors, {"general.architecture": "clip"} | theirs["mmproj"])
    with gg.load(tmp_path / "theirs.gguf", device="cpu", threads=1) as model:
        check(model, name, "second")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", towers.MODELS)
@pytest.mark.parametrize(("quant", "tolerance"), [(None, TOLERANCE), ("q8_0", 0.1)])
def test_from_our_own_files(folders, name, tmp_path, quant, tolerance):
    with gg.load(convert(folders(name), tmp_path / "ours.gguf", quant), device="cpu", threads=1) as model:
        check(model, name, "first", tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x in QUICK)) for x in towers.MODELS])
def test_on_webgpu(folders, name):
    with gg.load(folders(name), device=devices.need("webgpu")) as model:
        check(model, name, "first")
        check(model, name, "second")


def test_llama_cpp_gets_the_embedding_of_mistrals_token_between_rows(folders):
    model = open_model(folders("mistral3"))
    row = model.tensors["token_embd.weight"].numpy()[towers.FIRST + 1]
    assert model.mmproj().tensors[BREAK_ROW].numpy().tolist() == row.tolist()


def test_qwen_refuses_an_image_that_its_processor_does(folders):
    with gg.load(folders("qwen3vl"), device="cpu", threads=1) as model, pytest.raises(ArgumentError, match="201 by 1"):
        model.chat([towers.message("user", (201, 1))], 1)


@pytest.mark.parametrize(
    ("name", "file", "changes"),
    [
        ("qwen3vl", "preprocessor_config", {"merge_size": 3}),
        ("gemma3", "preprocessor_config", {"do_pan_and_scan": True}),
        ("gemma3", "config", {"mm_tokens_per_image": 25}),
        ("gemma4", "preprocessor_config", {"do_resize": False}),
        ("mistral3", "config", {"vision_feature_layer": [-2, -1]}),
    ],
)
def test_a_setting_that_is_not_supported_is_named(tmp_path, name, file, changes):
    path = towers.build(tmp_path, name) / f"{file}.json"
    tiny.write_json(path, json.loads(path.read_text()) | changes)
    with pytest.raises((UnsupportedError, FormatError), match=next(iter(changes))):
        open_model(tmp_path).mmproj()
