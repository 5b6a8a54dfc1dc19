"""Keys, values and latents kept in 8 or 4 bits."""

import itertools

import numpy as np
import pytest
from support import numpy_llama, tiny, variants
from support.variants import error

import ggjit as gg
from ggjit.ops.latent_attention import latent_layout
from ggjit.ops.paged_attention import float_shape, page_layout
from ggjit.runtime.executor import BatchEntry
from ggjit.runtime.kv_cache import SequenceState
from ggjit.runtime.model_loader import default_cache_type
from ggjit.weights.convert import open_model

IDS = np.random.RandomState(3).randint(0, tiny.VOCAB, 200).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return variants.build(tmp_path_factory.mktemp("llama3"), "llama3")


HADAMARD = np.array([[(-1) ** (i & j).bit_count() for i in range(32)] for j in range(32)]) / 32**0.5
cache_types = pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])


def in_8_bits(blocks):
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    return np.rint(blocks / scales) * scales.astype(np.float16)


def in_4_bits(blocks, dropped=0):
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    codes = np.minimum(np.rint(blocks / extremes * -8), 7)
    scales = ((blocks**2).sum(-1, keepdims=True) / (blocks * codes).sum(-1, keepdims=True)).astype(np.float16)
    return codes * (scales.view(np.uint16) + (1 << dropped) // 2 >> dropped << dropped).view(np.float16)


def after_anchors(blocks):
    anchors = in_4_bits(blocks[::32], 4).repeat(32, 0)[: len(blocks)]
    shares = np.rint(12 * (blocks * anchors).sum(-1, keepdims=True) / (anchors**2).sum(-1, keepdims=True))
    shares[::32] = 0
    shared = shares.clip(0, 15) / 12 * anchors
    return shared + in_4_bits(blocks - shared, 4)


def in_chunks(model, size):
    executor, sequence = model._engine.get_executor(), SequenceState()
    chunks = [IDS[start : start + size] for start in range(0, len(IDS), size)]
    return np.concatenate([executor([BatchEntry(sequence, chunk, len(chunk))]) for chunk in chunks])


def assert_rounds_as_described(logits, folder, cache_type):
    """Some codes fall the other way in f32, so the reference is not met exactly."""
    file = open_model(folder)
    arrays = {name: tensor.numpy() for name, tensor in file.tensors.items()}
    keys_then_values = itertools.cycle([in_8_bits] if cache_type == "q8_0" else [after_anchors, in_4_bits])

    def kept(x):
        return (next(keys_then_values)(x.reshape(len(x), -1, 32) @ HADAMARD) @ HADAMARD).reshape(x.shape)

    rounded, exact = (numpy_llama.logits(file.metadata, arrays, IDS, each) for each in (kept, np.asarray))
    assert error(logits, rounded) < error(logits, exact) / 4


@cache_types
def test_it_rounds_as_described(folder, cache_type):
    with gg.load(folder, device="cpu", cache_type=cache_type) as model:
        assert_rounds_as_described(model.logits(IDS), folder, cache_type)


@pytest.mark.parametrize("cache_type", [pytest.param("q8_0", marks=[pytest.mark.exhaustive, pytest.mark.slow]), "q4_0"])
def test_on_a_gpu(gpu, folder, cache_type):
    with gg.load(folder, device=gpu, cache_type=cache_type) as model:
        assert_rounds_as_described(in_chunks(model, 199), folder, cache_type)


@pytest.mark.parametrize(
    ("name", "cache_type", "bits", "launches"),
    [("llama3", "q8_0", 8.5, 2), ("mistral", "q4_0", 4.5, 4), ("deepseek-v3", "q8_0", 9, 3)],
)
def test_it_is_near_f16_in_less_memory_and_chunks_change_no_bit(name, cache_type, bits, launches, tmp_path):
    folder = variants.build(tmp_path, name)
    if name == "deepseek-v3":  # with every expert in use, rounding cannot change which are
        every = {"num_experts_per_tok": 12, "topk_group": 4}
        tiny.write_json(folder / "config.json", variants.everything()[name].config | every)
    f16, quantized = (gg.load(folder, device="cpu", cache_type=each) for each in ("f16", cache_type))
    with f16, quantized:
        runners = [model._engine.get_executor().runner for model in (f16, quantized)]
        wide, narrow = (sum(buffer.nbytes for buffer in runner.memory.buffers) for runner in runners)
        assert narrow / wide == bits / 16
        assert runners[1].launches_per_layer() <= runners[0].launches_per_layer() + launches
        whole = in_chunks(quantized, len(IDS))
        assert 0 < error(whole, f16.logits(IDS)) < 4 / (2 ** (int(cache_type[1]) - 1) - 1)
        for size in (1, 7, 33):
            np.testing.assert_array_equal(in_chunks(quantized, size), whole)


@pytest.mark.parametrize(
    ("name", "quant", "expected"),
    [
        ("llama3", None, "f32"),
        ("deepseek-v4", None, "f32"),
        ("llama3", "q8_0", "f16"),
        ("llama3", "bf16", "f16"),
        ("bert", None, "f16"),
    ],
)
def test_the_default_follows_a_decoders_weights(name, quant, expected, tmp_path):
    assert default_cache_type(open_model(variants.build(tmp_path, name), quant)).name == expected


def test_an_f32_model_is_not_rounded_by_default(tmp_path):
    with gg.load(variants.build(tmp_path, "llama3"), device="cpu") as model:
        assert error(variants.sample(model.logits(variants.IDS)), variants.reference("llama3")["logits"]) < 1e-5


@cache_types
def test_widening_gives_the_shapes_of_floats(cache_type):
    dtype = gg.dtypes.dtype(cache_type)
    for size in range(8, 520, 8):
        assert float_shape(*page_layout(3, size, dtype)) == (3, 2, 32 * size)
        assert float_shape(*latent_layout(size, 64, dtype)) == (32, size + 64)


def test_a_head_that_blocks_do_not_divide_is_refused():
    with pytest.raises(gg.UnsupportedError, match="head size that 8 divides, not 100"):
        page_layout(1, 100, gg.dtypes.dtype("q4_0"))


@pytest.mark.parametrize("name", ["q5_0", None])
def test_another_type_is_refused_before_the_model_is_opened(name):
    with pytest.raises(gg.ArgumentError, match="q8_0 or q4_0"):
        gg.load("absent.gguf", device="cpu", cache_type=name)
