import re

import gguf
import numpy as np
import pytest
from support import tiny, variants

import ggjit as gg
from ggjit.calibration import sensitivity, sequential, sizing
from ggjit.calibration.hessians import Hessian
from ggjit.calibration.layers import windows
from ggjit.dtypes import dtype
from ggjit.weights.convert import open_model

WORDS = "Hello world of the user and the assistant is in it that".split()  # noqa: SIM905


def prose(seed, words=1500):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(prose(0) + "\nthe end")
    return path


def error(source, path):
    """Of the logits, on text that calibration has not seen."""
    with gg.load(source, device="cpu", threads=1) as original, gg.load(path, device="cpu", threads=1) as quantized:
        ids = original.tokenizer.encode(prose(1))[:100]
        return variants.error(np.asarray(quantized.logits(ids)), np.asarray(original.logits(ids)))


def types(path):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}


def test_a_calibrated_file_has_the_mixs_types_and_errs_less(folder, text, tmp_path):
    plain = gg.convert(folder, tmp_path / "plain.gguf", "q4_0")
    calibrated = gg.convert(folder, tmp_path / "calibrated.gguf", "q4_0", calibrate=text, threads=1)
    assert types(calibrated) == types(plain)
    assert gg.GGUF(calibrated).metadata == gg.GGUF(plain).metadata
    assert error(folder, calibrated) < 0.75 * error(folder, plain)
    assert sorted(tmp_path.iterdir()) == [calibrated, plain]


@pytest.mark.exhaustive
def test_the_text_may_be_saved_as_windows_does(folder, text, tmp_path):
    (other := tmp_path / "other.txt").write_text(text.read_text() + "\n\n", "utf-16", newline="\r\n")
    files = [gg.convert(folder, tmp_path / f"{each.stem}.gguf", "q4_0", calibrate=each) for each in (text, other)]
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.exhaustive
def test_one_word_of_text_does_no_harm(folder, tmp_path):
    (word := tmp_path / "word.txt").write_text("Hello")
    plain = gg.convert(folder, tmp_path / "plain.gguf", "q4_0")
    assert error(folder, gg.convert(folder, tmp_path / "a.gguf", "q4_0", calibrate=word)) < 1.1 * error(folder, plain)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", [pytest.param("mixtral", marks=pytest.mark.slow), "deepseek-v3", "gemma3n", "qwen35moe"]
)
def test_other_kinds_of_layer(name, text, tmp_path):
    folder = variants.build(tmp_path / name, name)
    plain = gg.convert(folder, tmp_path / "plain.gguf", "q4_0")
    assert error(folder, gg.convert(folder, tmp_path / "a.gguf", "q4_0", calibrate=text, threads=1)) < error(
        folder, plain
    )


def test_an_expert_that_saw_no_token_weighs_all_columns_alike():
    (hessian := Hessian(32)).damp()
    assert hessian.sum[0, 0] > 0
    np.testing.assert_array_equal(hessian.sum, hessian.sum[0, 0] * np.eye(32))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_size_is_filled_and_never_passed(folder, text, tmp_path):
    with pytest.raises(gg.ArgumentError, match="does not fit in 1,000 bytes") as refusal:
        gg.convert(folder, tmp_path / "a.gguf", size="1kB", calibrate=text)
    least = int(re.search(r"the least is ([\d,]+),", str(refusal.value))[1].replace(",", ""))
    with pytest.raises(gg.ArgumentError, match="does not fit"):
        gg.convert(folder, tmp_path / "a.gguf", size=least - 1, calibrate=text)
    limits = least, least * 4 // 3
    files = [gg.convert(folder, tmp_path / f"{size}.gguf", size=size, calibrate=text, threads=1) for size in limits]
    assert files[0].stat().st_size == least
    assert 0.98 * limits[1] < files[1].stat().st_size <= limits[1]
    assert error(folder, files[1]) < 0.6 * error(folder, files[0])


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_quantized_source_that_fits_the_size_loses_nothing(folder, text, tmp_path):
    source = gg.convert(folder, tmp_path / "source.gguf", "iq4_nl")
    sized = gg.convert(source, tmp_path / "a.gguf", size=source.stat().st_size, calibrate=text, threads=1)
    assert types(sized) == types(source)


@pytest.mark.exhaustive
def test_a_first_tokens_huge_input_does_not_decide_between_types(folder, text, monkeypatch):
    """A type whose search fits that one column would otherwise seem better than q8_0."""

    def spiked(hessians, x, ids, add=sensitivity.add_inputs):
        add(
            hessians, x + 1e4 * x.std() * np.outer(np.arange(len(x)) == 0, np.arange(x.shape[1]) == 5).astype("f4"), ids
        )

    monkeypatch.setattr(sensitivity, "add_inputs", spiked)
    model, name = open_model(folder), "blk.0.ffn_down.weight"
    measured = sensitivity.sensitivities(model, [name], windows(model, text.read_text()))[name]
    losses = sizing._losses_of(model.tensors[name], list(map(dtype, ("q8_0", "q5_1", "q5_0", "iq4_nl"))), measured)
    assert list(losses.values()) == sorted(losses.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "80MB", "calibrate": None}, "needs --calibrate"),
        ({"size": "80MB", "quant": "q4_0"}, "not both"),
        ({"quant": "q4_0", "imatrix": "imatrix.gguf"}, "not both"),
        ({}, "needs --quant or --size"),
        ({"quant": "q4_0", "threads": 0}, "threads must be"),
        ({"quant": "q4_0", "calibrate": "absent.txt"}, "does not exist"),
    ],
)
def test_options_that_do_not_go_together(folder, text, tmp_path, options, message):
    with pytest.raises(gg.Error, match=message):
        gg.convert(folder, tmp_path / "a.gguf", **{"calibrate": text} | options)


def test_the_text_is_never_overwritten(folder, text):
    with pytest.raises(gg.FileError, match="would change the source"):
        gg.convert(folder, text, "q4_0", overwrite=True, calibrate=text)


def test_a_stopped_run_keeps_the_old_file_and_leaves_no_other(folder, text, tmp_path, monkeypatch):
    def stopping(matrices, *rest, rounded=sequential.rounded):
        if "blk.0.attn_output.weight" in matrices:
            raise KeyboardInterrupt
        return rounded(matrices, *rest)

    monkeypatch.setattr(sequential, "rounded", stopping)
    (old := tmp_path / "a.gguf").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        gg.convert(folder, old, "q4_0", overwrite=True, calibrate=text, threads=1)
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(old, b"old")]
