import gguf
import numpy as np
import pytest
from support import numpy_llama, raw_gguf, tiny

from ggjit import convert
from ggjit.errors import DTypeError, FileError, FormatError, UnsupportedError
from ggjit.weights.convert import open_model


def read(path):
    """Metadata and dequantized tensors, by the `gguf` package."""
    reader = gguf.GGUFReader(path)
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    return metadata, {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}


@pytest.mark.parametrize("quant", ["f16", "bf16", "q8_0", "q4_0", "q4_1", "q6_k"])
@pytest.mark.parametrize("case", tiny.TYPE_CASES)
@pytest.mark.filterwarnings("ignore:tensors whose rows")
def test_each_tensor_gets_the_type_that_llama_cpp_gives_it(tmp_path, case, quant):
    variant, changes = tiny.TYPE_CASES[case]
    model = open_model(tiny.build(tmp_path, variant, **changes), quant.upper())
    with np.load(tiny.REFERENCE / "types.npz") as stored:
        expected = dict(stored[f"{case}.{quant}"].astype(str).tolist())
    assert {name: str(tensor.dtype) for name, tensor in model.tensors.items()} == expected
    assert model.metadata["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"]


@pytest.mark.parametrize(
    ("variant", "quant", "file_type"),
    [("llama3", None, "ALL_F32"), ("bf16", None, "MOSTLY_BF16"), ("bf16", "f32", "ALL_F32")],
)
def test_a_converted_file_computes_what_transformers_does(tmp_path, variant, quant, file_type):
    metadata, arrays = read(convert(tiny.build(tmp_path, variant), tmp_path / "out.gguf", quant))
    assert tiny.logits_error(numpy_llama.logits(metadata, arrays, tiny.IDS), variant) < 1e-5
    assert metadata["general.file_type"] == gguf.LlamaFileType[file_type]
    assert metadata["general.quantization_version"] == gguf.GGML_QUANT_VERSION


@pytest.mark.parametrize("quant", ["f16", "bf16", "q8_0", "q4_0", "q4_1"])
def test_weights_are_rounded_as_the_gguf_package_rounds_them(tmp_path, quant):
    tiny.build(tmp_path, "biases")
    _, exact = read(convert(tmp_path, tmp_path / "f32.gguf"))
    for tensor in gguf.GGUFReader(convert(tmp_path, tmp_path / "out.gguf", quant)).tensors:
        assert tensor.data.tobytes() == gguf.quantize(exact[tensor.name], tensor.tensor_type).tobytes(), tensor.name


def test_from_a_gguf_as_from_its_checkpoint(tmp_path):
    middle = convert(tiny.build(tmp_path, "wide"), tmp_path / "bf16.gguf")
    direct = convert(tmp_path, tmp_path / "direct.gguf", "q4_0")
    metadata, arrays = read(convert(middle, tmp_path / "again.gguf", "q4_0"))
    assert metadata == read(direct)[0]
    np.testing.assert_equal(arrays, read(direct)[1])


def test_a_gguf_keeps_its_own_types(tmp_path):
    source = convert(tiny.build(tmp_path, "wide"), tmp_path / "q4_0.gguf", "q4_0")
    assert convert(source, tmp_path / "copy.gguf").read_bytes() == source.read_bytes()


def test_overwriting_must_be_asked_for(tmp_path):
    output = tiny.build(tmp_path) / "out.gguf"
    output.write_bytes(b"old")
    with pytest.raises(FileError, match="exists already"):
        convert(tmp_path, output)
    assert output.read_bytes() == b"old"
    assert convert(tmp_path, output, overwrite=True).read_bytes().startswith(b"GGUF")


def test_an_unknown_quant(tmp_path):
    with pytest.raises(DTypeError, match=r"'q3_z'.*q4_0"):
        open_model(tiny.build(tmp_path), "Q3_Z")


@pytest.mark.parametrize(
    ("architecture", "role", "message"),
    [("made-up", "model", "'made-up'"), ("llama", "adapter", "an adapter"), ("clip", "mmproj", "audio projector")],
)
def test_ggufs_that_we_cannot_run(tmp_path, architecture, role, message):
    path = raw_gguf.write(tmp_path / "x.gguf", {}, lambda writer: writer.add_type(role), architecture)
    with pytest.raises(UnsupportedError, match=message):
        open_model(path)


def test_a_gguf_that_is_no_model(tmp_path):
    (tmp_path / "x.gguf").write_bytes(raw_gguf.pack())
    with pytest.raises(FormatError, match=r"general\.architecture"):
        open_model(tmp_path / "x.gguf")
