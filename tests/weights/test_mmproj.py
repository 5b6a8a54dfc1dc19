"""Which mmproj file a model gets, and what `convert` writes."""

import shutil

import numpy as np
import pytest
from support import local_hub, smolvlm, tiny

import ggjit as gg
from ggjit import convert
from ggjit.gguf import GGUF
from ggjit.weights.convert import open_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return smolvlm.build(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def write(checkpoint, tmp_path_factory):
    """Writes a model or an encoder, as its file's name says. After a colon comes its general.name."""
    path = convert(checkpoint, tmp_path_factory.mktemp("converted") / "a.gguf")

    def write(folder, *names, **keys):
        folder.mkdir(exist_ok=True)
        for name, _, recorded in (each.partition(":") for each in names):
            file = GGUF(path.with_name("mmproj-a.gguf") if "mmproj" in name else path)
            gg.save_gguf(folder / f"{name}.gguf", file.tensors, file.metadata | {"general.name": recorded} | keys)
        return folder / f"{names[0].partition(':')[0]}.gguf"

    return write


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("Eye-2B-Q4_K_M Eye-2B-Q8_0 mmproj-F32 mmproj-F16", "mmproj-F16"),
        ("Eye-2B-UD-Q4_K_XL mmproj-model-f16", "mmproj-model-f16"),
        ("Eye-2B-Q4_0 Eye-2B-tuned-Q4_0 mmproj-Eye-2B-tuned-f16 mmproj-Eye-2B-Q8_0", "mmproj-Eye-2B-Q8_0"),
        ("a_eye.i1-IQ3_M b_eye.Q8_0 a_eye.mmproj-f16 b_eye.mmproj-f16", "a_eye.mmproj-f16"),
        ("eye-q8_0 eye-f16 mmproj-eye-f16 mmproj-eye-q8_0", "mmproj-eye-q8_0"),
        ("mine:Eye other:Ear mmproj-F16:Eye", "mmproj-F16"),
        ("Eye-2B-Q4_0 mmproj-Eye-2B-tuned-f16", None),
        ("Eye-2B-Q4_0 Other-Q4_0 mmproj-F16", None),
        ("eye:Same other:Same mmproj-other:Same", None),
        ("model:Text mmproj-model:Eye", None),
        ("Text-Q4_0:Text mmproj-F16:Eye", None),
        ("alone", None),
    ],
)
def test_the_file_beside_it(write, tmp_path, names, chosen):
    model = open_model(write(tmp_path, *names.split()))
    if chosen:
        assert model.mmproj().paths[0].stem == chosen
    else:
        with pytest.raises(gg.UnsupportedError, match=r"only text.*--mmproj"):
            model.mmproj()


def test_a_model_that_was_replaced_does_not_get_the_new_ones_encoder(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = open_model(convert(checkpoint, "a.gguf"))
    monkeypatch.chdir(checkpoint)
    assert model.mmproj()
    convert(checkpoint, tmp_path / "a.gguf", overwrite=True)
    with pytest.raises(gg.UnsupportedError, match="has changed"):
        model.mmproj()


def test_a_file_that_does_not_fit(write, tmp_path):
    path, wide = write(tmp_path, "eye"), write(tmp_path, "mmproj-eye", **{"clip.vision.projection_dim": 96})
    with pytest.raises(gg.UnsupportedError, match="only text"):
        open_model(path).mmproj()
    with pytest.raises(gg.FormatError, match="another model's"):
        gg.load(path, mmproj=wide)
    with pytest.raises(gg.FormatError, match="not an mmproj"):
        gg.load(path, mmproj=path)


def test_a_repository_gives_its_encoder_only_when_asked(write, tmp_path, monkeypatch):
    write(tmp_path / "repo", "Eye-Q8_0:Eye", "mmproj-F32:Hf", "mmproj-F16:Hf")
    with local_hub.serving(tmp_path / "repo", monkeypatch) as hub:
        model = open_model("owner/name")
        assert hub.fetched == {"Eye-Q8_0.gguf"}
        assert model.mmproj().paths[0].name == "mmproj-F16.gguf"
        assert hub.fetched == {"Eye-Q8_0.gguf", "mmproj-F16.gguf"}


def test_a_checkpoint_that_was_downloaded_for_text(checkpoint, tmp_path, monkeypatch):
    with local_hub.serving(shutil.copytree(checkpoint, tmp_path / "repo"), monkeypatch):
        (open_model("owner/name").paths[0] / "preprocessor_config.json").unlink()
        assert open_model("owner/name").mmproj().metadata["clip.vision.preproc_image_size"] == 64


def test_convert(checkpoint, folder, tmp_path):
    def written():
        return sorted(each.name for each in tmp_path.glob("*.gguf"))

    (tmp_path / "mmproj-a.gguf").write_text("precious")
    with pytest.raises(gg.FileError, match=r"mmproj-a\.gguf"):
        convert(checkpoint, tmp_path / "a.gguf")
    assert written() == ["mmproj-a.gguf"]
    convert(checkpoint, tmp_path / "a.gguf", mmproj=False)
    convert(folder, tmp_path / "text.gguf")
    convert(convert(checkpoint, tmp_path / "b.gguf"), tmp_path / "c.gguf", "q4_0")
    assert written() == ["a.gguf", "b.gguf", "c.gguf", "mmproj-a.gguf", "mmproj-b.gguf", "mmproj-c.gguf", "text.gguf"]
    tensors = open_model(tmp_path / "c.gguf").mmproj().tensors
    assert [tensors[f"v.{name}.weight"].dtype.name for name in ("blk.0.attn_q", "position_embd")] == ["q8_0", "f32"]


def test_only_matrices_stay_in_bf16(checkpoint, tmp_path):
    arrays = {name: np.ones(shape, np.float32) for name, shape in smolvlm.reference()["shapes"].items()}
    tiny.write_safetensors(shutil.copytree(checkpoint, tmp_path / "copy") / "model.safetensors", arrays, "BF16")
    tensors = GGUF(convert(tmp_path / "copy", tmp_path / "a.gguf").with_name("mmproj-a.gguf")).tensors
    assert [tensors[f"v.{name}.weight"].dtype.name for name in ("blk.0.attn_q", "patch_embd")] == ["bf16", "f32"]


def test_a_checkpoint_without_its_processor_converts_for_text(checkpoint, tmp_path):
    (shutil.copytree(checkpoint, tmp_path / "copy") / "preprocessor_config.json").unlink()
    with pytest.warns(UserWarning, match="no mmproj file.*preprocessor_config"):
        convert(tmp_path / "copy", tmp_path / "a.gguf")
    assert [each.name for each in tmp_path.glob("*.gguf")] == ["a.gguf"]
