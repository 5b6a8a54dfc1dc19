"""Every rival of a CPU's matmul kernels is right, and gives the default's bits."""

import gguf
import numpy as np
import pytest
from support.software_vnni import AVX512_VNNI

import ggjit as gg
from ggjit.backends.cpu import CpuDevice
from ggjit.backends.cpu.target import host
from ggjit.conformance.formats import BLOCKS

ROWS, COLUMNS = 77, 1280  # rows that fill no task, and more columns than one slice of the dense kernels
X86 = pytest.mark.skipif(not host().is_x86, reason="needs an x86-64 host")


def weights(dtype, rng):
    if dtype not in BLOCKS:
        w = gg.tensor(rng.standard_normal((ROWS, COLUMNS)), dtype)
        return w.tobytes(), w.astype("f32").numpy()
    raw, kind = BLOCKS[dtype].random(rng, ROWS * COLUMNS), gguf.GGMLQuantizationType[dtype.upper()]
    return raw, gguf.quants.dequantize(np.frombuffer(raw, np.uint8).reshape(ROWS, -1), kind)


def check_every_rival(device, dtype):
    rng = np.random.default_rng(0)
    raw, values = weights(dtype, rng)
    w = gg.from_bytes(raw, dtype, values.shape, device)
    x = rng.integers(-127, 128, (39, COLUMNS)).astype(np.float32)
    x[:, ::32] = 127  # so that rounding to int8 is exact
    multiply = gg.compile(lambda x: gg.mul_mat(w, x), dynamic={0: {0: gg.dim("tokens", 64)}})
    first, expected = multiply(gg.tensor(x, device=device)).numpy(), x @ values.astype(np.float64).T
    assert np.abs(first - expected).max() < 1e-5 * np.abs(expected).max()
    race = multiply.program(gg.tensor(x, device=device))._parts[0].race
    assert len(race.rivals) == 2
    for default, rivals in race.rivals.items():
        assert len({rivals.compile(name).digest for name in rivals.names}) == len(rivals.names) > 2
        for name in rivals.names:
            race.records[rivals.subject].winner = name
            race.adopt([default])
            for tokens in (1, 7, 39):
                assert np.array_equal(multiply(gg.tensor(x[:tokens], device=device)).numpy(), first[:tokens]), name


@pytest.mark.parametrize(
    "dtype", ["q4_0", "f16", pytest.param("q6_k", marks=[pytest.mark.exhaustive, pytest.mark.slow])]
)
def test_rivals_give_the_same_bits(dtype, own_kernel_cache):
    check_every_rival(CpuDevice(host()), dtype)


@X86
def test_rivals_of_either_width_give_the_same_bits_with_avx512(own_kernel_cache):
    check_every_rival(CpuDevice(AVX512_VNNI), "q8_0")


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [host(), pytest.param(AVX512_VNNI, marks=X86)], ids=["host", "avx512"])
@pytest.mark.parametrize("dtype", ["q4_k", "q5_k", "q2_k", "q5_1", "iq4_xs", "iq2_xs", "iq3_s", "mxfp4", "tq1_0"])
def test_rivals_give_the_same_bits_in_each_kind_of_format(dtype, target, own_kernel_cache):
    check_every_rival(CpuDevice(target), dtype)


@pytest.mark.parametrize("dtype", ["q4_0", "q5_0", "q5_1", "q6_k", "q8_0", "iq2_xxs", "iq3_xxs"])
def test_sums_of_16_bits_hold_the_largest_products(dtype):
    """Rows of the lowest and the highest codes, and activations at the end of their range with the weights' signs."""
    format, kind, rng = gg.dtypes.dtype(dtype), gguf.GGMLQuantizationType[dtype.upper()], np.random.default_rng(0)
    raw = np.frombuffer(BLOCKS[dtype].random(rng, 16 * 256), np.uint8).reshape(16, -1, format.size).copy()
    for field in format.fields:
        if field.size > 2:
            for row, byte in enumerate((0x00, 0xFF, 0x80, 0x7F)):
                raw[row, :, field.start : field.start + field.size] = byte
    if dtype == "q6_k":  # a subscale of zero would hide the lowest codes
        raw[0, :, 192:208] = 0x80
    values = gguf.quants.dequantize(raw.reshape(16, -1), kind).astype(np.float64)
    x = np.where(np.concatenate([values, -values]) < 0, -127, 127).astype(np.float32)
    w = gg.from_bytes(raw.tobytes(), dtype, values.shape, "cpu")
    slack = 1e-5 * np.abs(x) @ np.abs(values).T
    for tokens in (1, len(x)):
        got = gg.mul_mat(w, gg.tensor(x[:tokens], device="cpu")).numpy()
        assert np.all(np.abs(got - x[:tokens] @ values.T) <= slack[:tokens])
