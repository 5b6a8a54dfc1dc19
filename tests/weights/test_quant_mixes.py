import struct
import warnings

import gguf
import numpy as np
import pytest
from support import mixes, tiny

import ggjit as gg
from ggjit import convert
from ggjit.weights.convert import open_model
from ggjit.weights.imatrix import read_importance
from ggjit.weights.quant_mixes import FILE_TYPES, choose_types, mix_named

UP, EXPERTS = "blk.0.ffn_up.weight", "blk.0.ffn_up_exps.weight"
RNG = np.random.default_rng(0)
WEIGHTS = {UP: RNG.standard_normal((8, 256), "f"), EXPERTS: RNG.standard_normal((3, 8, 256), "f")}
MEANS = {UP: RNG.random((1, 256), "f") ** 4, EXPERTS: RNG.random((3, 256), "f") ** 4}


def model_file(folder, tensors=WEIGHTS):
    gg.save_gguf(folder / "model.gguf", tensors, {"general.architecture": "one-that-we-cannot-run"})
    return folder / "model.gguf"


def imatrix_gguf(path, means=MEANS, counts=None):
    tensors = {}
    for name, mean in means.items():
        tokens = np.float32(counts or [4, 2, 8])[: len(mean), None]
        tensors |= {f"{name}.in_sum2": mean * tokens, f"{name}.counts": tokens}
    facts = {"imatrix.datasets": ["wiki.txt"], "imatrix.chunk_count": 7, "imatrix.chunk_size": 512}
    gg.save_gguf(path, tensors, {"general.type": "imatrix", **facts})
    return path


def imatrix_dat(path, means=MEANS, ending=b"\x07\0\0\0\x08\0\0\0wiki.txt"):
    entries = [
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 4, mean.size) + (mean * 4).tobytes()
        for name, mean in means.items()
    ]
    path.write_bytes(struct.pack("<i", len(means)) + b"".join(entries) + ending)
    return path


@pytest.mark.parametrize("model", mixes.MODELS)
def test_every_mix_chooses_the_types_that_llama_cpp_does(model):
    with np.load(tiny.REFERENCE / "mixes.npz") as stored:
        table = stored[model].astype(str)
    shapes = mixes.shapes(model)
    for mix, both in zip(mixes.MIXES, table.tolist(), strict=True):
        for has_importance, expected in zip((False, True), both, strict=True):
            if not expected[0] and mix.startswith("iq"):
                with pytest.raises(gg.ArgumentError, match=f"{mix} needs .* --imatrix"):
                    choose_types(mix, mixes.metadata(model), shapes, has_importance)
                continue
            if not expected[0]:  # llama.cpp wants an importance matrix for one, and has no fallback for the other
                assert (mix, has_importance) == ("q2_k_s", False) or (mix, model) == ("q1_0", "odd")
                continue
            choices = choose_types(mix, mixes.metadata(model), shapes, has_importance)
            found = {name: choices[name].dtype if name in choices else "f32" for name in shapes}
            assert found == dict(zip(shapes, expected, strict=True)), (mix, has_importance)


def test_mixes_have_the_numbers_of_the_gguf_package():
    theirs = {kind.name.split("_", 1)[1].lower(): kind.value for kind in gguf.LlamaFileType if "_" in kind.name}
    assert theirs | FILE_TYPES == FILE_TYPES | theirs
    assert mix_named("Q4_K") == "q4_k_m"


def test_a_fallback_is_reported_once(tmp_path):
    source = model_file(tmp_path, {UP: WEIGHTS[UP][:, :96], EXPERTS: WEIGHTS[EXPERTS][..., :40]})
    with pytest.warns(UserWarning, match="1 as q5_0 instead of q4_k, 1 as f16 instead of q4_k") as caught:
        file = gg.GGUF(convert(source, tmp_path / "out.gguf", "q4_k"))
    assert len(caught) == 1
    assert [info.type for info in file.infos.values()] == ["q5_0", "f16"]
    assert file.metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M


def test_requantizing(tmp_path):
    with warnings.catch_warnings(action="error"):
        middle = convert(model_file(tmp_path), tmp_path / "middle.gguf", "q8_0")
        file = gg.GGUF(convert(middle, tmp_path / "out.gguf", "q4_0"))
    for name, tensor in gg.GGUF(middle).tensors.items():
        assert file.tensors[name].tobytes() == gguf.quantize(tensor.numpy(), gguf.GGMLQuantizationType.Q4_0).tobytes()


@pytest.mark.parametrize(("number", "message"), [(np.nan, "a NaN"), (-np.inf, "an infinity"), (1e9, "too large")])
def test_a_number_that_cannot_be_quantized_is_an_error(tmp_path, number, message):
    spoilt = WEIGHTS[EXPERTS].copy()
    spoilt[2, 5, 77] = number
    source = model_file(tmp_path, {**WEIGHTS, EXPERTS: spoilt})
    with pytest.raises(gg.RangeError, match=f"{EXPERTS}.*{message}"):
        convert(source, tmp_path / "out.gguf", "q8_0")
    assert list(tmp_path.iterdir()) == [source]


def test_a_number_beyond_f16_is_an_error_when_loading_too(tmp_path):
    name, spoilt = "blk.0.ffn_up.weight", np.full((4, 32), 1e5, np.float32)
    gg.save_gguf(source := tmp_path / "model.gguf", {name: gg.tensor(spoilt)}, {"general.architecture": "llama"})
    with pytest.raises(gg.RangeError, match=f"{name}.*too large for f16"):
        convert(source, tmp_path / "out.gguf", "f16")
    with pytest.raises(gg.RangeError, match=f"{name}.*too large for f16"):
        open_model(source, "f16").tensors[name]
    np.testing.assert_allclose(open_model(source, "bf16").tensors[name].astype("f32").numpy(), spoilt, rtol=2**-8)


@pytest.mark.parametrize("write", [imatrix_gguf, imatrix_dat])
def test_each_expert_is_quantized_with_its_own_importance(tmp_path, write):
    imatrix = write(tmp_path / "imatrix")
    file = gg.GGUF(convert(model_file(tmp_path), tmp_path / "out.gguf", "q4_0", imatrix=imatrix))
    for name, weights in WEIGHTS.items():
        pairs = zip(weights.reshape(-1, 8, 256), MEANS[name], strict=True)
        assert file.tensors[name].tobytes() == b"".join(gg.tensor(x).astype("q4_0", w).tobytes() for x, w in pairs)
        assert file.tensors[name].tobytes() != gg.tensor(weights, "q4_0").tobytes()
    keys = ("file", "dataset", "entries_count", "chunks_count")
    assert [file.metadata[f"quantize.imatrix.{key}"] for key in keys] == [str(imatrix), "wiki.txt", 2, 7]


def test_an_expert_that_no_token_chose_has_even_importance(tmp_path):
    found = read_importance(imatrix_gguf(tmp_path / "imatrix", counts=[4, 0, 8])).of(EXPERTS, (3, 8, 256))
    np.testing.assert_array_equal(found[:, 0], [MEANS[EXPERTS][0], np.ones(256), MEANS[EXPERTS][2]])


def test_tensors_that_an_imatrix_lacks_are_reported(tmp_path):
    imatrix = imatrix_dat(tmp_path / "imatrix", {UP: MEANS[UP]}, ending=b"")
    with pytest.warns(UserWarning, match=f"no importance for 1 tensors, such as '{EXPERTS}'"):
        file = gg.GGUF(convert(model_file(tmp_path), tmp_path / "out.gguf", "q4_0", imatrix=imatrix))
    assert "quantize.imatrix.dataset" not in file.metadata


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda path: None, gg.NotFoundError, "does not exist"),
        (lambda path: path.write_text("Some text to calibrate on."), gg.FormatError, "not an importance matrix"),
        (lambda path: path.write_bytes(imatrix_dat(path).read_bytes()[:2000]), gg.FormatError, "cut short"),
        (lambda path: gg.save_gguf(path, WEIGHTS, {}), gg.FormatError, "not an importance matrix"),
        (lambda path: gg.save_gguf(path, {f"{UP}.in_sum2": MEANS[UP]}, {}), gg.FormatError, "sums and counts"),
        (lambda path: imatrix_gguf(path, {UP: MEANS[UP] * np.nan}), gg.FormatError, f"{UP}.*not finite"),
        (lambda path: imatrix_gguf(path, {UP: MEANS[UP][:, :128]}), gg.ShapeError, f"128 numbers.*{UP}.*256"),
        (lambda path: imatrix_dat(path, {"other.weight": MEANS[UP]}), gg.FormatError, "another model"),
    ],
)
def test_a_wrong_imatrix(tmp_path, write, error, message):
    write(tmp_path / "imatrix")
    with pytest.raises(error, match=message):
        convert(model_file(tmp_path), tmp_path / "out.gguf", "q4_0", imatrix=tmp_path / "imatrix")
    assert not (tmp_path / "out.gguf").exists()


def test_an_imatrix_needs_a_quant(tmp_path):
    with pytest.raises(gg.ArgumentError, match="needs --quant"):
        convert(model_file(tmp_path), tmp_path / "out.gguf", imatrix=imatrix_dat(tmp_path / "imatrix"))
