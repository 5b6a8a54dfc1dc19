import copy
import pickle

import gguf
import numpy as np
import pytest
from support import encoders, tiny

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


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq1_0", "tq2_0", "f16", "bf16"])
def test_encoders_give_the_bytes_of_the_gguf_package(name):
    x = samples()
    expected = gguf.quantize(x, gguf.GGMLQuantizationType[name.upper()]).tobytes()
    assert gg.tensor(x).astype(name).tobytes() == expected
    assert gg.tensor(x.astype(np.float64), name.upper()).tobytes() == expected


@pytest.fixture(scope="module")
def llama_cpp():
    with np.load(tiny.REFERENCE / "encoders.npz") as stored:
        return dict(stored)


@pytest.mark.parametrize("name", encoders.ROUNDED)
def test_rounded_formats_have_the_bytes_of_ggml_and_decode_as_there(llama_cpp, name):
    ours = gg.tensor(encoders.exacting(), name)
    assert [encoders.digest(ours.tobytes()), encoders.digest(ours.numpy().tobytes())] == llama_cpp[name].tolist()


@pytest.mark.parametrize(
    ("name", "weighted"), [pytest.param(*each, marks=encoders.marks(each[0])) for each in encoders.SEARCHES]
)
def test_searched_formats_are_as_accurate_as_llama_cpp(llama_cpp, name, weighted):
    importance = encoders.IMPORTANCE if weighted else None
    x = encoders.distributions()
    ours = gg.tensor(x).astype(name, importance).numpy()
    np.testing.assert_array_less(encoders.errors(x, ours, importance), 1.02 * llama_cpp[f"{name}.{weighted}"])


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "iq2_xxs"])
def test_only_the_proportions_of_an_importance_matter(name):
    x = gg.tensor(encoders.distributions())
    expected = x.astype(name, encoders.IMPORTANCE).tobytes()
    for factor in (2.0**-60, 2.0**60):
        assert x.astype(name, encoders.IMPORTANCE * factor).tobytes() == expected
    even, none = (x.astype(name, encoders.IMPORTANCE * 0 + number).numpy() for number in (1, 0))
    errors = [encoders.errors(x.numpy(), each, None) for each in (none, even)]
    np.testing.assert_allclose(*errors, rtol=0.02)


def test_an_importance_must_broadcast_to_the_tensor():
    x = gg.tensor(np.ones((2, 32), np.float32))
    for shape in ((31,), (3, 2, 32)):
        with pytest.raises(gg.ShapeError, match="broadcast"):
            x.astype("q4_0", np.ones(shape))


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0", "q4_k", "q6_k", "iq4_nl", "iq1_m", "iq2_xxs", "iq3_xxs"])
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


@pytest.mark.parametrize(
    "name", [pytest.param(each.name, marks=encoders.marks(each.name)) for each in dtypes.ALL if each.block > 1]
)
def test_a_number_out_of_range_is_an_error_and_never_a_wrong_value(name):
    row = np.tile(np.float32([1, -1, 1, -1]), 64)
    for size in [sign * 10.0**power for power in (3, 5, 6, 7, 8, 9, 12, 20, 37) for sign in (1, -1)]:
        try:
            np.testing.assert_allclose(gg.tensor(row * np.float32(size), name).numpy(), row * size, rtol=0.3)
        except gg.RangeError:
            assert abs(size) > 65504
    for bad in (np.nan, np.inf):
        row[77] = bad
        with pytest.raises(gg.RangeError, match="NaN or an infinity"):
            gg.tensor(row).astype(name).tobytes()


def test_writes_check_the_range_too(device):
    table, rows = gg.tensor(np.zeros((2, 32)), "q4_0", device), gg.tensor(np.full((1, 32), 1e7), "f32", device)
    with pytest.raises(gg.RangeError, match="too large"):
        gg.set_rows(table, rows, gg.tensor([1], device=device)).tobytes()
