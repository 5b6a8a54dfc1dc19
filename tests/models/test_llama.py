import os

import gguf
import numpy as np
import pytest
from support import numpy_llama, tiny

import ggjit as gg
from ggjit import convert


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_and_greedy_tokens_are_those_of_transformers(tmp_path, variant):
    model, expected = gg.load(tiny.build(tmp_path, variant), device="cpu"), tiny.reference(variant)
    logits = model.logits(tiny.IDS)
    assert (logits.shape, logits.dtype) == ((len(tiny.IDS), tiny.VOCAB), np.float32)
    assert tiny.logits_error(logits, variant) < 2e-3
    np.testing.assert_allclose(np.logaddexp.reduce(logits, 1), expected["logsumexp"], rtol=2e-3)
    assert model.generate(tiny.IDS[:8], 16, temperature=0, ignore_eos=True).tokens == expected["greedy"].tolist()


def dequantized_logits(path):
    """The f64 forward pass over the weights as the gguf package reads and decodes them."""
    arrays = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    return numpy_llama.logits(gg.GGUF(path).metadata, arrays, tiny.IDS)


# Rounding activations to int8 in blocks of 32 errs by about 0.55% in each product, and nine products lie on the path to
# a logit. Errors add in quadrature, to 1.7%. The weights' own rounding, which the reference shares, is 10% or more.
@pytest.mark.parametrize(
    ("variant", "quant", "types", "bound"),
    [
        ("untied", "f16", {"f16"}, 2e-3),
        ("untied", "q8_0", {"q8_0"}, 0.025),
        ("untied", "q4_0", {"q4_0", "q8_0"}, 0.025),
        ("wide", "q4_1", {"q4_1", "q6_k"}, 0.025),
    ],
)
def test_a_quantized_file_computes_with_its_dequantized_weights(tmp_path, variant, quant, types, bound):
    folder = tiny.build(tmp_path / "model", variant)
    path = convert(folder, tmp_path / "model.gguf", quant)
    assert {info.type for info in gg.GGUF(path).infos.values()} == {"f32", *types}
    logits = gg.load(path, device="cpu").logits(tiny.IDS)
    assert error(logits, dequantized_logits(path)) < bound
    np.testing.assert_array_equal(gg.load(folder, quant, "cpu").logits(tiny.IDS), logits)


def test_without_repacking_the_weights_are_read_from_the_file(tmp_path):
    path = convert(tiny.build(tmp_path / "model", "biases"), tmp_path / "model.gguf", "q4_0")
    model = gg.load(path, device="cpu", repack=False)
    assert error(model.logits(tiny.IDS), dequantized_logits(path)) < 2e-3  # activations stay in f32
    matrix, before = gg.GGUF(path).infos["output.weight"], path.stat()
    with path.open("r+b") as file:
        file.seek(matrix.offset)
        file.write(bytes(matrix.nbytes))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # or the change would be noticed and refused
    assert not model.logits(tiny.IDS).any()


@pytest.fixture
def edited(tmp_path):
    """Loads the untied model with settings and tensors replaced, or removed by None."""
    source = gg.GGUF(convert(tiny.build(tmp_path / "model"), tmp_path / "source.gguf"))

    def load(settings=None, tensors=None):
        metadata = source.metadata | {f"llama.{key}": value for key, value in (settings or {}).items()}
        parts = ({**source.tensors, **(tensors or {})}, metadata)
        gg.save_gguf(tmp_path / "x.gguf", *({k: v for k, v in part.items() if v is not None} for part in parts))
        return gg.load(tmp_path / "x.gguf", device="cpu")

    return load


def test_settings_of_other_widths_and_for_each_layer(edited):
    settings = {
        "block_count": np.uint64(2),
        "context_length": np.int32(256),
        "embedding_length": np.uint16(64),
        "rope.freq_base": np.float64(5000),
        "attention.head_count_kv": [2, 2],
        "feed_forward_length": np.array([160, 160], np.uint32),
        "attention.key_length": None,
        "rope.scaling.factor": 0.0,
        "rope.scaling.finetuned": True,
    }
    assert tiny.logits_error(edited(settings).logits(tiny.IDS), "untied") < 2e-3


def test_whole_numbers_written_with_a_point(tmp_path):
    config = {"max_position_embeddings": 256.0, "hidden_size": 64.0, "vocab_size": 320.0}
    assert (
        tiny.logits_error(gg.load(tiny.build(tmp_path, config=config), device="cpu").logits(tiny.IDS), "untied") < 2e-3
    )


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"block_count": None}, gg.FormatError, "lacks block_count"),
        ({"block_count": 0}, gg.FormatError, "block_count .* is 0"),
        ({"block_count": 1 << 40}, gg.FormatError, "block_count .* from 1 to 1,024"),
        ({"block_count": True}, gg.FormatError, "block_count .* is True"),
        ({"block_count": 3}, gg.FormatError, "lacks the tensor 'blk.2.attn_qkv.weight'"),
        ({"block_count": 1}, gg.UnsupportedError, "9 tensors that ggjit would not use, such as 'blk.1"),
        ({"block_count": 2.5}, gg.FormatError, "block_count .* is 2.5"),
        ({"context_length": -1}, gg.FormatError, "context_length"),
        ({"embedding_length": (1 << 31) - 1}, gg.ShapeError, r"has shape \(64,\)"),
        ({"feed_forward_length": 1 << 30}, gg.ShapeError, r"ffn_gate.weight' has shape \(160, 64\)"),
        ({"feed_forward_length": [160, 128]}, gg.ShapeError, r"blk.1.ffn_gate.* imply \(128, 64\)"),
        ({"attention.head_count": "four"}, gg.FormatError, "head_count .* is 'four'"),
        ({"attention.head_count": 1 << 10}, gg.UnsupportedError, "query heads"),
        ({"attention.head_count_kv": 3}, gg.FormatError, "a divisor of the 4 attention heads"),
        ({"attention.key_length": 1 << 20}, gg.FormatError, "key_length"),
        ({"attention.value_length": 8}, gg.UnsupportedError, "keys and values differ"),
        ({"attention.layer_norm_rms_epsilon": float("nan")}, gg.FormatError, "epsilon .* is nan"),
        ({"rope.dimension_count": 15}, gg.FormatError, "dimension_count .* even"),
        ({"rope.dimension_count": 18}, gg.FormatError, "dimension_count .* from 1 to 16"),
        ({"rope.scaling.factor": np.float64(1e-320)}, gg.FormatError, "rope.scaling.factor"),
        ({"rope.scaling.type": "dynamic"}, gg.UnsupportedError, "dynamic"),
        ({"expert_count": 8}, gg.FormatError, "expert_used_count"),
    ],
)
def test_bad_settings_are_named(edited, settings, kind, message):
    with pytest.raises(kind, match=message):
        edited(settings)


@pytest.mark.parametrize(
    ("name", "array", "kind", "message"),
    [
        ("output_norm.weight", None, gg.FormatError, "lacks the tensor 'output_norm.weight'"),
        ("token_embd.weight", np.ones((0, 64), "f"), gg.ShapeError, r"shape \(0, 64\)"),
        ("output.weight", np.ones((300, 64), "f"), gg.ShapeError, r"imply \(320, 64\)"),
        ("blk.0.attn_k.weight", np.ones((64, 32), "f"), gg.ShapeError, r"attn_k.weight' has shape \(64, 32\)"),
        ("blk.0.attn_k.weight", np.ones((2, 32, 64), "f"), gg.ShapeError, r"shape \(2, 32, 64\)"),
        ("blk.0.attn_k.weight", np.ones((32, 64), "i"), gg.DTypeError, "holds integers"),
        ("blk.0.attn_q_norm.weight", np.ones(16, "f"), gg.UnsupportedError, "attn_q_norm"),
    ],
)
def test_bad_tensors_are_named(edited, name, array, kind, message):
    with pytest.raises(kind, match=message):
        edited(tensors={name: array})


def test_a_vast_context_costs_nothing_until_it_is_used(edited):
    model = edited({"context_length": (1 << 31) - 1})
    assert model.context == (1 << 31) - 1
    assert tiny.logits_error(model.logits(tiny.IDS), "untied") < 2e-3


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_nan_among_the_weights_is_reported(edited, temperature):
    matrix = np.ones((tiny.VOCAB, 64), np.float32)
    matrix[200, 3] = np.nan
    with pytest.raises(gg.FormatError, match="not finite"):
        edited(tensors={"output.weight": matrix}).generate([5], temperature=temperature)
