"""Keys and values kept as Q8_0."""

import numpy as np
import pytest
from support import numpy_llama, tiny, variants
from support.variants import error

import ggjit as gg
from ggjit.runtime.executor import BatchEntry
from ggjit.runtime.kv_cache import SequenceState
from ggjit.weights.convert import open_model

IDS = np.random.RandomState(3).randint(0, tiny.VOCAB, 200).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return variants.build(tmp_path_factory.mktemp("llama3"), "llama3")


def as_q8_0(x):
    blocks = x.reshape(-1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks / scales) * scales.astype(np.float16)).reshape(x.shape)


def in_chunks(model, size):
    executor, sequence = model._engine.get_executor(), SequenceState()
    chunks = [IDS[start : start + size] for start in range(0, len(IDS), size)]
    return np.concatenate([executor([BatchEntry(sequence, chunk, len(chunk))]) for chunk in chunks])


def assert_rounds_as_q8_0(logits, folder):
    """Some codes fall the other way in f32, so the reference is not met exactly."""
    file = open_model(folder)
    arrays = {name: tensor.numpy() for name, tensor in file.tensors.items()}
    rounded, exact = (numpy_llama.logits(file.metadata, arrays, IDS, kept) for kept in (as_q8_0, np.asarray))
    assert error(logits, rounded) < error(logits, exact) / 4


def test_it_rounds_as_the_format_does(folder):
    with gg.load(folder, device="cpu", cache_type="q8_0") as model:
        assert_rounds_as_q8_0(model.logits(IDS), folder)


def test_on_a_gpu(gpu, folder):
    with gg.load(folder, device=gpu, cache_type="q8_0") as model:
        assert_rounds_as_q8_0(in_chunks(model, 199), folder)


@pytest.mark.parametrize("name", ["llama3", "mistral"])
def test_it_is_near_f16_in_about_half_the_memory_and_chunks_change_no_bit(name, tmp_path):
    folder = variants.build(tmp_path, name)
    with gg.load(folder, device="cpu") as f16, gg.load(folder, device="cpu", cache_type="q8_0") as q8_0:
        forwards = [model._engine.get_executor() for model in (f16, q8_0)]
        wide, narrow = (sum(buffer.nbytes for buffer in executor.runner.memory.buffers) for executor in forwards)
        assert narrow / wide == 8.5 / 16
        assert forwards[0].runner.launches_per_layer() == forwards[1].runner.launches_per_layer()
        whole = in_chunks(q8_0, len(IDS))
        assert 0 < error(whole, f16.logits(IDS)) < 4 / 127
        for size in (1, 7, 33):
            np.testing.assert_array_equal(in_chunks(q8_0, size), whole)


def test_a_head_that_blocks_do_not_divide_is_refused(tmp_path):
    with pytest.raises(gg.UnsupportedError, match="head size that 32 divides, not 16"):
        gg.load(tiny.build(tmp_path), device="cpu", cache_type="q8_0")


@pytest.mark.parametrize("name", ["q4_0", None])
def test_another_type_is_refused_before_the_model_is_opened(name):
    with pytest.raises(gg.ArgumentError, match="f16 or q8_0"):
        gg.load("absent.gguf", device="cpu", cache_type=name)
