"""`convert` with adapters, against NumPy's sums and against what peft computed."""

import json

import numpy as np
import pytest
from support import adapters, tiny, variants

import ggjit as gg
from ggjit.weights.convert import open_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("tied"), "tied")


def adapter_for(folder, path, *names):
    shapes = adapters.matrices(open_model(folder))
    halves = adapters.random_tensors({name: shapes.get(name, shapes[adapters.TABLE]) for name in names})
    return adapters.write(path, "llama", halves), halves


@pytest.mark.parametrize(
    ("source", "quant", "expected", "tolerance"),
    [(None, None, "f32", 1e-6), ("q4_0", None, "q8_0", 0.01), (None, "q4_0", "q4_0", 0.1)],
)
def test_matrices_get_the_scaled_product(source, quant, expected, tolerance, folder, tmp_path):
    base, name = gg.convert(folder, tmp_path / "base.gguf", source), "blk.1.attn_q.weight"
    path, halves = adapter_for(folder, tmp_path / "a.gguf", name)
    before = gg.GGUF(base).tensors
    after = gg.GGUF(gg.convert(base, tmp_path / "out.gguf", quant, lora=(path, 2.0))).tensors
    assert (after[name].dtype, list(after)) == (expected, list(before))
    assert variants.error(after[name].numpy(), before[name].numpy() + adapters.change(halves, name, 2.0)) < tolerance
    assert quant or all(after[key].tobytes() == before[key].tobytes() for key in before if key != name)


@pytest.mark.parametrize(("name", "unties"), [(adapters.TABLE, False), ("output.weight", True)])
def test_a_tied_table_is_untied_only_if_its_two_uses_differ(name, unties, folder, tmp_path):
    path, halves = adapter_for(folder, tmp_path / "a.gguf", name)
    table = open_model(folder).tensors[adapters.TABLE].numpy()
    after = gg.GGUF(gg.convert(folder, tmp_path / "out.gguf", lora=path)).tensors
    assert ("output.weight" in after, np.array_equal(after[adapters.TABLE].numpy(), table)) == (unties, unties)
    assert variants.error(after[name].numpy(), table + adapters.change(halves, name)) < 1e-6


@pytest.mark.parametrize(
    "name", ["llama3", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("gpt-oss", "gpt2", "deepseek-v3"))]
)
def test_a_peft_adapter(name, tmp_path):
    with np.load(tiny.REFERENCE / "peft" / f"{name}.npz") as stored:
        made, expected = json.loads(stored["json"].tobytes()), stored["results"]
    adapter = adapters.write_peft(tmp_path / "adapter", made["config"], made["shapes"])
    path = gg.convert(variants.build(tmp_path / "model", name), tmp_path / "out.gguf", lora=adapter)
    with gg.load(path, device="cpu", threads=1, draft=None) as model:
        found = variants.sample(model.logits(variants.IDS))[::4]
    assert np.median(list(map(variants.error, found, expected))) < variants.TOLERANCE


def test_nothing_is_written_over_an_adapter_or_without_all_of_it(folder, tmp_path):
    path, _ = adapter_for(folder, tmp_path / "a.gguf", "blk.9.attn_q.weight")
    with pytest.raises(gg.FileError, match="would change the source"):
        gg.convert(folder, path, overwrite=True, lora=path)
    with pytest.raises(gg.FormatError, match="which the model lacks"):
        gg.convert(folder, tmp_path / "out.gguf", lora=path)
    assert list(tmp_path.iterdir()) == [path]
