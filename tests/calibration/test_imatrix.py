import numpy as np
import pytest
from support import imatrices, tiny, variants
from support.imatrices import CONTEXT, TEXT

import ggjit as gg
from ggjit import convert
from ggjit.calibration import imatrix


@pytest.fixture
def files(tmp_path):
    model, text = imatrices.build(tmp_path, "mixtral")
    return model, tmp_path / "imatrix.gguf", text


def arrays(path):
    return {name: x.numpy() for name, x in gg.GGUF(path).tensors.items()}


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[] if each == "mixtral" else pytest.mark.exhaustive) for each in imatrices.VARIANTS],
)
def test_the_sums_and_counts_are_those_of_llama_imatrix(tmp_path, monkeypatch, name):
    monkeypatch.setattr(imatrix, "CHUNKS_AT_ONCE", 3)
    model, text = imatrices.build(tmp_path, name)
    path = gg.imatrix(model, tmp_path / "out.gguf", text, context=CONTEXT, process_output=True)
    with np.load(tiny.REFERENCE / "imatrix.npz") as stored:
        theirs = {key.split("/")[1]: stored[key] for key in stored if key.startswith(f"{name}/")}
    ours, theirs = arrays(path), {key: x for key, x in theirs.items() if "gate_inp_shexp" not in key}  # a vector
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        found = ours[key].ravel()
        if key.endswith("counts"):  # llama.cpp has one count for all of a latent attention's heads
            np.testing.assert_array_equal(found, np.broadcast_to(expected.ravel(), found.shape), key)
        else:
            np.testing.assert_allclose(found, expected.ravel(), rtol=variants.TOLERANCE, err_msg=key)
    facts = [gg.GGUF(path).metadata[f"imatrix.{key}"] for key in ("datasets", "chunk_count", "chunk_size")]
    assert facts == [[str(text)], 5, CONTEXT]


def test_the_file_guides_quantizing(files, tmp_path):
    found = arrays(gg.imatrix(*files, context=CONTEXT, chunks=2))
    assert found["blk.0.attn_q.weight.counts"] == 2 * CONTEXT
    assert all(name.startswith("blk.") for name in found)
    name = "blk.1.ffn_up_exps.weight"
    means = found[f"{name}.in_sum2"] / found[f"{name}.counts"]
    ours = gg.GGUF(convert(files[0], tmp_path / "q.gguf", "q4_0", imatrix=files[1])).tensors[name]
    assert ours.tobytes() == gg.GGUF(files[0]).tensors[name].astype("q4_0", means[:, None]).tobytes()


def test_an_expert_that_no_token_chose_is_reported(files):
    files[2].write_text("BB")
    with pytest.warns(UserWarning, match="no token chose some experts"):
        found = arrays(gg.imatrix(*files, context=2))
    assert found["blk.0.ffn_up_exps.weight.counts"].min() == 0


def test_a_text_as_windows_saves_it(files):
    lines = TEXT.replace("B", "\n") + "\n"
    files[2].write_bytes(lines.encode())
    expected = gg.imatrix(*files, context=CONTEXT).read_bytes()
    files[2].write_bytes(lines.replace("\n", "\r\n").encode("utf-16"))
    assert gg.imatrix(*files, context=CONTEXT, overwrite=True).read_bytes() == expected


@pytest.mark.parametrize(("text", "message"), [("", "empty"), (TEXT[:31], "31 tokens, too few for one chunk of 32")])
def test_too_short_a_text(files, text, message):
    files[2].write_text(text)
    with pytest.raises(gg.ArgumentError, match=message):
        gg.imatrix(*files, context=CONTEXT)
    assert not files[1].exists()


def test_no_file_is_lost(files):
    model, out, text = files
    for each in (model, text):
        with pytest.raises(gg.FileError, match="would change the source"):
            gg.imatrix(model, each, text, overwrite=True)
    out.write_text("earlier")
    with pytest.raises(gg.FileError, match="exists already"):
        gg.imatrix(*files)
    assert out.read_text() == "earlier"


def test_a_stopped_run_leaves_nothing(files, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = set(tmp_path.iterdir())
    monkeypatch.setattr("ggjit.gguf.writer._data", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gg.imatrix(*files, context=CONTEXT)
    assert set(tmp_path.iterdir()) == before


def test_damaged_weights_are_an_error(files, tmp_path):
    tensors = arrays(files[0])
    tensors["blk.0.attn_v.weight"] = tensors["blk.0.attn_v.weight"] * np.float32("nan")
    gg.save_gguf(tmp_path / "damaged.gguf", tensors, gg.GGUF(files[0]).metadata)
    with pytest.raises(gg.FormatError, match="not finite"):
        gg.imatrix(tmp_path / "damaged.gguf", *files[1:], context=CONTEXT)
    assert not files[1].exists()


@pytest.mark.exhaustive
def test_an_encoder_has_no_output_matrix_to_measure(tmp_path):
    model, text = imatrices.build(tmp_path, "bert")
    found = arrays(gg.imatrix(model, tmp_path / "out.gguf", text, context=CONTEXT, process_output=True))
    assert found["blk.1.ffn_down.weight.counts"] == 5 * CONTEXT
    assert all(name.startswith("blk.") for name in found)
