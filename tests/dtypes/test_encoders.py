import copy
import pickle

import gguf
import numpy as np
import pytest

import ggjit as gg
from ggjit import dtypes


def samples():
    rng = np.random.default_rng(0)
    rows = [rng.normal(0, scale, (40, 256)) for scale in (1, 1e-3, 1e-6, 300)]
    ties = rng.integers(-254, 255, (40, 256)) / 2
    ties[:, ::32] = 127
    both_signs = np.tile([3.0, -3.0, 1.5, 0.25], (1, 64))
    special = [np.zeros((1, 256)), np.full((1, 256), -2.5), both_signs, -both_signs]
    return np.concatenate([*rows, ties, rng.integers(-8, 9, (40, 256)) / 2, *special]).astype(np.float32)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0", "f16", "bf16"])
def test_encoders_give_the_bytes_of_the_gguf_package(name):
    x = samples()
    expected = gguf.quantize(x, gguf.GGMLQuantizationType[name.upper()]).tobytes()
    assert gg.tensor(x).astype(name).tobytes() == expected
    assert gg.tensor(x.astype(np.float64), name.upper()).tobytes() == expected


# The errors of llama.cpp f5e6915's ggml_quantize_chunk on the same numbers. RandomState's streams never change.
@pytest.mark.parametrize(
    ("distribution", "parameters", "llama_cpp"),
    [
        ("normal", (), 0.0177736),
        ("laplace", (), 0.0307244),
        ("standard_t", (3,), 0.0450449),
        ("uniform", (), 0.0075737),
    ],
)
def test_q6_k_is_as_accurate_as_llama_cpp(distribution, parameters, llama_cpp):
    x = getattr(np.random.RandomState(0), distribution)(*parameters, size=(64, 1024)).astype(np.float32)
    raw = np.frombuffer(gg.tensor(x, "q6_k").tobytes(), np.uint8).reshape(64, -1)
    error = gguf.dequantize(raw, gguf.GGMLQuantizationType.Q6_K) - x.astype(np.float64)
    assert np.sqrt(np.mean(error**2)) <= 1.001 * llama_cpp


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0", "q6_k"])
def test_blocks_too_small_for_an_f16_scale_become_zeros(name):
    x = np.array([[1e-44], [1e-38], [1e-20]], np.float32) * np.linspace(-1, 1, 256, dtype=np.float32)
    assert not gg.tensor(x, name).numpy().any()


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_a_type_has_ggmls_sizes_and_stays_one_object(dtype):
    # The gguf package lacks two of these, and gives Q8_1 the f32 scales that it once had.
    sizes = {kind.name.lower(): size for kind, size in gguf.GGML_QUANT_SIZES.items()}
    sizes |= {"q2_0": (64, 18), "f8_e4m3": (1, 1), "q8_1": (32, 36)}
    assert (dtype.block, dtype.size) == sizes[dtype.name]
    assert dtype == dtype.name.upper()
    assert copy.deepcopy(dtype) is pickle.loads(pickle.dumps(dtype)) is dtype
