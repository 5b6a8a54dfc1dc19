"""However an array is laid out or wrapped, it gives what a clean one gives."""

import array

import numpy as np
import pytest
from support import tiny

import ggjit as gg


class Subclass(np.ndarray):
    pass


class OnlyDLPack:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


def unaligned(a):
    return np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape)


def stepped(a):
    return np.repeat(a[..., None], 3, -1)[..., 1]


def backwards(a):
    return np.flip(np.flip(a).copy()) if a.ndim else a


def big_endian(a):
    return a.astype(a.dtype.newbyteorder(">"))


ARRAYS = {
    "stepped": stepped,
    "column-major": lambda a: a.copy("F"),
    "negatively strided": backwards,
    "broadcast": lambda a: np.broadcast_to(a, (3, *a.shape))[1, ...],
    "unaligned and read-only": unaligned,
    "big-endian": big_endian,
    "big-endian, unaligned and backwards": lambda a: backwards(unaligned(big_endian(a))),
    "masked": lambda a: np.ma.masked_array(a, a > 3),
    "subclass": lambda a: a.view(Subclass),
    "memoryview": memoryview,
    "stepped big-endian memoryview": lambda a: memoryview(stepped(big_endian(a))),
    "DLPack": OnlyDLPack,
    "backwards DLPack": lambda a: OnlyDLPack(backwards(a)),
    "tensor": gg.tensor,
    "NumPy scalar": lambda a: a[()],
}
LISTS = {"list": lambda a: a.tolist(), "tuple": lambda a: tuple(a.tolist()) if a.ndim else a.item()}
CLEAN = {
    "matrix": np.arange(-20, 44, dtype=np.float32).reshape(2, 32) / 4,
    "integers": np.arange(7, dtype=np.int32),
    "0-d": np.array(5.5, np.float32),
    "empty": np.zeros((3, 0), np.float32),
}
each_clean = pytest.mark.parametrize("clean", CLEAN.values(), ids=CLEAN)


def assert_same(result, expected, kind):
    np.testing.assert_array_equal(result.numpy(), expected, kind, strict=True)


@each_clean
def test_tensor_and_operators(clean):
    x = gg.tensor(clean)
    for kind, make in (ARRAYS | LISTS).items():
        assert_same(gg.tensor(make(clean)), clean, kind)
        assert_same(gg.tensor(make(clean), "f16"), clean.astype(np.float16), kind)
        assert_same(x + make(clean), clean + clean, kind)
        assert_same(make(clean) * x, clean * clean, kind)
        if clean.shape == (2, 32):
            assert gg.tensor(make(clean), "q8_0").tobytes() == gg.tensor(clean, "q8_0").tobytes(), kind
            assert_same(make(clean) @ x.T, clean @ clean.T, kind)


@each_clean
def test_from_bytes(clean):
    for kind, make in (ARRAYS | {"bytes": np.ndarray.tobytes}).items():
        assert_same(gg.from_bytes(make(clean), f"{clean.dtype.kind}32", clean.shape), clean, kind)


@each_clean
def test_save_gguf(tmp_path, clean):
    gg.save_gguf(tmp_path / "clean.gguf", {"w": clean}, {})
    assert_same(gg.GGUF(tmp_path / "clean.gguf").tensors["w"], clean, "clean")
    for kind, make in (ARRAYS | LISTS).items():
        gg.save_gguf(tmp_path / "other.gguf", {"w": make(clean)}, {})
        assert (tmp_path / "other.gguf").read_bytes() == (tmp_path / "clean.gguf").read_bytes(), kind


def test_ranges_and_the_standard_librarys_arrays():
    for given in (range(9, 2, -3), array.array("i", [9, 6, 3])):
        assert_same(gg.tensor(given), np.array([9, 6, 3], np.int32), "")


def test_an_ops_options_may_be_arrays():
    clean = CLEAN["matrix"]
    x = gg.tensor(clean)
    assert_same(gg.scale(x, np.array(0.5), np.float16(1)), clean / 2 + 1, "")
    assert_same(gg.pad(x, np.array([[1, 0], [2, 3]])), np.pad(clean, [[1, 0], [2, 3]]), "")
    assert_same(gg.roll(x, np.array([1, 5]), np.array([0, 1])), np.roll(clean, (1, 5), (0, 1)), "")
    assert_same(gg.view(x, np.array([2, 3]), np.array([32, 2]), np.array([0, 1])), clean[:, 1:7:2], "")


def test_token_ids(tmp_path):
    ids = np.arange(3, 9)
    others = {"range": lambda _: range(3, 9), "scalars": list, "u16": lambda a: a.astype(">u2"), "iterator": iter}
    with gg.load(tiny.build(tmp_path), device="cpu") as model:
        logits, tokens = model.logits(ids.tolist()), model.generate(ids.tolist(), max_tokens=3, temperature=0).tokens
        for kind, make in (ARRAYS | LISTS | others).items():
            np.testing.assert_array_equal(model.logits(make(ids)), logits, kind)
            assert model.generate(make(ids), max_tokens=3, temperature=0).tokens == tokens, kind
