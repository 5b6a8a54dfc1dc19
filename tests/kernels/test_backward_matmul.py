"""A matmul's gradient by its input, where the weights are quantized or are experts'."""

import numpy as np
import pytest

import ggjit as gg
from ggjit import dtypes
from ggjit.backends import get_device
from ggjit.backends.cpu import CpuDevice
from ggjit.backends.cpu.target import Target, host
from ggjit.kernels.matmul.backward_cpu import TOKENS
from ggjit.ops.matmul import _random_weights, mul_mat_as_stored

FORMATS = [each.name for each in dtypes.registry.ALL if each.block > 1]


def through(multiply, x, g):
    return gg.grad(gg.sum(multiply(x) * gg.tensor(g, "f32", x._ref.node.device)), [x])[0].numpy()


def in_int8(name, rows, g, device="cpu"):
    dtype = dtypes.dtype(name)
    w = _random_weights(dtype, True, (rows, 3 * dtype.block), get_device(device))
    x = gg.tensor(np.zeros((len(g), w.shape[1])), "f32", device)
    return through(lambda x: mul_mat_as_stored(w, x), x, g), w.numpy().astype(np.float64)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=() if each in ("q4_k", "q8_0") else pytest.mark.exhaustive) for each in FORMATS]
)
def test_each_token_is_near_numpy_whatever_its_size(name):
    random = np.random.default_rng(0)
    for rows, tokens in ((299, 37), (5, 1), (128, TOKENS + 3)):
        g = random.normal(size=(tokens, rows)) * 10 ** random.uniform(-9, 3, (tokens, 1))
        found, w = in_int8(name, rows, g)
        usual = np.linalg.norm(g, axis=1) * np.linalg.norm(w) / rows**0.5  # a result's norm, unless its terms cancel
        assert (np.linalg.norm(found - g @ w, axis=1) < 0.03 * usual).all()


@pytest.mark.exhaustive
@pytest.mark.skipif("avx2" not in host().features, reason="needs an x86-64 host with AVX2")
@pytest.mark.parametrize("features", [(), ("ssse3",), ("ssse3", "sse4.1", "avx", "avx2", "fma", "f16c")], ids=len)
def test_older_instruction_sets(features):
    g = np.random.default_rng(0).normal(size=(37, 299))
    found, w = in_int8("q6_k", 299, g, CpuDevice(Target(host().triple, "x86-64", frozenset(features))))
    assert np.linalg.norm(found - g @ w) < 0.03 * np.linalg.norm(g @ w)


def test_zeros_stay_zeros_and_a_nan_reaches_its_token():
    g = np.zeros((3, 200))
    g[1, 150] = np.nan
    found = in_int8("q8_0", 200, g)[0]
    assert not found[[0, 2]].any()
    assert np.isnan(found[1]).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "copies"), [("q4_0", 1), ("f16", 2)])
def test_experts(dtype, copies, device):
    random = np.random.default_rng(0)
    w, ids = gg.tensor(random.normal(size=(3, 21, 64)), dtype, device), random.integers(-1, 3, (70, 2))
    x, g = gg.tensor(np.zeros((70, copies, 64)), "f32", device), random.normal(size=(70, 2, 21))
    expected = np.einsum("tum,tumk->tuk", g * (ids >= 0)[..., None], w.numpy().astype(np.float64)[ids])
    found = through(lambda x: gg.mul_mat_id(w, x, gg.tensor(ids, "i32", device)), x, g)
    np.testing.assert_allclose(found, expected.reshape(70, -1, copies, 64).sum(1), atol=1e-4)
