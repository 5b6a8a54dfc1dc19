"""SmolVLM, tiny and published, against what tests/reference/smolvlm.py recorded."""

import numpy as np
import pytest
from support import hub, smolvlm, variants

import ggjit as gg
from ggjit import convert
from ggjit.gguf import GGUF


@pytest.fixture(scope="module")
def stored():
    return smolvlm.reference()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return smolvlm.build(tmp_path_factory.mktemp("smolvlm"))


def check(model, messages, stored, name, step=1):
    logits, answer = smolvlm.last_logits(model, messages)
    ids = np.array(model.save_state().tokens[: answer.prompt_tokens])
    assert (
        np.where(ids < 0, model.tokenizer.encode("<image>", False, True), ids).tolist()
        == stored[f"{name} ids"].tolist()
    )
    assert variants.error(logits[::step], stored[f"{name} logits"]) < variants.TOLERANCE


def test_logits(checkpoint, stored):
    with gg.load(checkpoint, device="cpu") as model:
        for name, messages in smolvlm.CHATS.items():
            check(model, messages, stored, name)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
def test_logits_on_a_gpu(checkpoint, stored, gpu, split):
    with gg.load(checkpoint, device=[str(gpu), "cpu"] if split else str(gpu)) as model:
        check(model, smolvlm.CHATS["three"], stored, "three")


def test_convert_writes_what_llama_cpps_converter_does(checkpoint, stored, tmp_path):
    path = convert(checkpoint, tmp_path / "tiny.gguf")
    file = GGUF(tmp_path / "mmproj-tiny.gguf")
    for key, value in stored["metadata"].items():
        assert file.metadata[key] == (value if isinstance(value, str | bool) else pytest.approx(value)), key
    assert file.tensors.keys() == stored["prints"].keys()
    for name, (shape, *sums) in stored["prints"].items():
        assert variants.fingerprint(file.tensors[name].numpy()) == [shape, *map(pytest.approx, sums)], name
    with gg.load(path, device="cpu") as model:
        check(model, smolvlm.CHATS["three"], stored, "three")


def test_an_older_file_has_its_mlps_names_swapped(checkpoint, stored, tmp_path):
    path = convert(checkpoint, tmp_path / "tiny.gguf")
    file, swap = GGUF(tmp_path / "mmproj-tiny.gguf"), {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors = {".".join(swap.get(word, word) for word in name.split(".")): x for name, x in file.tensors.items()}
    gg.save_gguf(tmp_path / "old.bin", tensors, file.metadata)
    with gg.load(path, device="cpu", mmproj=tmp_path / "old.bin") as model:
        check(model, smolvlm.CHATS["one"], stored, "one")


@pytest.fixture(scope="module")
def published():
    with hub.load(smolvlm.PUBLISHED) as model:
        yield model


@pytest.mark.exhaustive
@pytest.mark.slow
def test_published_tiles(published, stored):
    tower = published._engine.get_images().tower
    for size, expected in zip(smolvlm.SIZES, stored["tiles"], strict=True):
        runs = tower.patches(smolvlm.noise(*size))
        assert len(runs) == len(expected) == sum(not isinstance(each, str) for each in tower.layout(*size)), size
        for run, (shape, *sums) in zip(runs, expected, strict=True):
            tile = np.empty((3, 32, 16, 32, 16))
            tile[:, run["rows"], :, run["columns"]] = run["pixels"].reshape(-1, 3, 16, 16) / 127.5 - 1
            found = variants.fingerprint(tile.reshape(3, 512, 512)[:, ::7, ::5])
            assert found == [shape, *(pytest.approx(each, abs=1e-3) for each in sums)], size


@pytest.mark.exhaustive
def test_published_logits(published, stored):
    check(published, smolvlm.PUBLISHED_CHAT, stored, "published", 16)


@pytest.mark.exhaustive
def test_it_tells_two_pictures_apart(published):
    for colour in ("red", "blue", "red"):
        answer = published.chat([smolvlm.user(smolvlm.disc(colour), "What color is the circle?")], 8, 0)
        assert colour in answer.text.lower()
