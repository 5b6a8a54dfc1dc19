"""The real model, by its hub name, against what transformers computed for the picture that the example draws."""

import runpy

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from support import examples, tiny

import ggjit as gg


@pytest.fixture(scope="module")
def example():
    names = runpy.run_path(str(examples.FOLDER / "resnet.py"))
    try:
        for file in ("config.json", "preprocessor_config.json", "model.safetensors"):
            hf_hub_download(names["MODEL"], file)
    except LocalEntryNotFoundError as error:  # the hub cannot be reached, or HF_HUB_OFFLINE is set
        pytest.skip(str(error))
    return names


# The least error shows that the kernels really have the type: each narrower one keeps fewer bits of a weight.
@pytest.mark.parametrize(("dtype", "least", "most"), [("f32", 0, 1e-4), ("bf16", 1e-3, 0.03), ("q8_0", 1e-3, 0.08)])
def test_logits(example, dtype, least, most):
    with np.load(tiny.REFERENCE / "resnet.npz") as file:
        expected = file["logits"]
    pixels = gg.tensor(example["preprocess"](example["clock"]()))
    (logits,) = example["resnet"](dtype, "cpu")(pixels).numpy()
    assert least <= np.linalg.norm(logits - expected) / np.linalg.norm(expected - expected.mean()) < most
    assert np.argsort(-logits)[:3].tolist() == np.argsort(-expected)[:3].tolist()


def test_it_names_what_a_file_shows(example, tmp_path, capsys):
    example["clock"]().convert("L").rotate(90, expand=True).save(tmp_path / "grey.png")
    example["main"]([str(tmp_path / "grey.png"), "--type", "BF16"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5
    assert lines[0].endswith(" clock")


def test_a_missing_file_is_named(example, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        example["main"]([str(tmp_path / "absent.png")])
    assert "absent.png" in capsys.readouterr().err
