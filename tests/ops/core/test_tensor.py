import copy
import itertools
import mmap
import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
from support.counting import Counting

import ggjit as gg
from ggjit.ops.core.creation import from_mapping

NUMBERS = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def same(tensor, array):
    found = tensor.numpy()
    np.testing.assert_array_equal(found, array, strict=True)


def quantized(shape=(4, 64)):
    return gg.tensor(np.random.default_rng(0).normal(size=shape), "q8_0")


def test_attributes():
    x = gg.tensor(NUMBERS, "F16")
    assert (x.shape, x.ne, x.ndim, x.size, len(x)) == ((2, 3, 4), (4, 3, 2, 1), 3, 24, 2)
    assert (x.device, str(x.dtype), repr(x[0, 0])) == ("cpu", "f16", "Tensor([0., 1., 2., 3.], dtype=f16, device=cpu)")
    assert x.to("CPU:0") is x


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (1.5, "f32"),
        (3, "i32"),
        (True, "bool"),
        ([[1, 2.5]], "f32"),
        (range(3), "i32"),
        ([2**40], "i64"),
        ([], "f32"),
        (np.float64(0.1), "f64"),
        (np.array(7, np.int16), "i16"),
        (np.array([255], np.uint8), "i16"),
        (np.array([2**32 - 1], np.uint32), "i64"),
        (np.array([1.5], ml_dtypes.bfloat16), "bf16"),
        (NUMBERS[::-1, :, ::-2], "f32"),
        (np.asfortranarray(NUMBERS), "f32"),
        (NUMBERS.astype(">f4"), "f32"),
        (NUMBERS.astype(">i8"), "i64"),
        (np.broadcast_to(np.float16(2), (3, 2)), "f16"),
        (np.frombuffer(bytes(9), np.int32, 2, 1), "i32"),
        (np.zeros((3, 0, 2), np.int8), "i8"),
    ],
)
def test_a_tensor_holds_what_it_was_given(given, dtype):
    x = gg.tensor(given)
    assert (x.dtype, x.shape) == (dtype, np.shape(given))
    assert x.numpy().tolist() == np.asarray(given).tolist()


def test_nothing_outside_can_change_a_tensor():
    array, raw = NUMBERS.copy(), bytearray(NUMBERS.tobytes())
    tensors = gg.tensor(array), gg.from_bytes(raw, "f32", (2, 3, 4))
    array[:], raw[:] = -1, bytes(len(raw))
    for x in tensors:
        x.numpy()[:] = np.asarray(x)[:] = np.from_dlpack(x)[:] = -1
        same(x, NUMBERS)
        with pytest.raises(TypeError):
            x[0] = 1


def test_a_tensor_of_no_axes_is_a_number():
    x = gg.tensor(2.5)
    same(x * x + 1, np.array(7.25, np.float32))
    assert (float(x), int(x), bool(x), x.item(), x.T.shape, x[None].shape, x[...].shape) == (
        2.5,
        2,
        True,
        2.5,
        (),
        (1,),
        (),
    )
    with pytest.raises(gg.ShapeError):
        list(x)


def test_dlpack_goes_both_ways():
    class Foreign:
        __dlpack__, __dlpack_device__ = NUMBERS.__dlpack__, NUMBERS.__dlpack_device__

    np.testing.assert_array_equal(np.from_dlpack(gg.tensor(Foreign()).T), NUMBERS.T, strict=True)


def test_bytes_are_in_row_major_order():
    assert gg.tensor(NUMBERS).T[::-1].tobytes() == NUMBERS.T[::-1].tobytes()
    w = quantized()
    blocks = np.frombuffer(w.tobytes(), np.uint8).reshape(4, 2, 34)
    assert w[::-2, 32:].tobytes() == blocks[::-2, 1:].tobytes()
    assert w[1:3].reshape(-1, 4).tobytes() == blocks[1:3].tobytes()


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), gg.tensor, lambda x: x.to(Counting())],
)
def test_any_tensor_can_be_copied_and_moved(duplicate):
    repacked = quantized()
    gg.mul_mat(repacked, gg.tensor(np.ones((1, 64), np.float32)))
    plain = gg.tensor(NUMBERS, "bf16")
    views = [
        quantized().T,
        quantized().reshape(4, 16, 4),
        quantized()[1:, 3:9],
        repacked,
        repacked[1:],
        repacked[:, :5],
    ]
    for x in (plain, plain.T, plain * 2, plain[:0], plain[0, 0, 1], quantized()[:0], *views):
        twin = duplicate(x)
        assert twin.dtype is x.dtype
        same(twin, x.numpy())


def test_tensors_move_between_devices(device):
    for x in (gg.tensor([1, 2, 3], "i8"), gg.tensor([2**40]), gg.tensor([]), quantized()):
        moved = x.to(device)
        assert (moved.device, moved.to("cpu").tobytes()) == (device, x.tobytes())


@pytest.mark.parametrize("offset", [0, 2, 8])
def test_a_mapping_is_read_at_any_offset(offset):
    numbers = np.arange(64, dtype=np.float32)
    mapping = mmap.mmap(-1, 512)
    mapping[offset : offset + 256] = numbers.tobytes()
    double = gg.compile(lambda x, y: x + y, dynamic={0: {0: gg.dim("rows", 2)}})
    same(double(gg.tensor(numbers[None]), from_mapping(mapping, offset, "f32", (64,))), 2 * numbers[None])


@pytest.mark.parametrize("combine", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_operators_take_numbers_and_arrays_on_either_side(combine):
    a, b = NUMBERS + 1, NUMBERS[0, 0] + 2
    for other in (b, 4, 0.5, np.float32(2)):
        same(combine(gg.tensor(a), other), combine(a, other))
        same(combine(other, gg.tensor(a)), combine(other, a))


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [("i8", "i32", "i32"), ("i64", "f16", "f16"), ("f16", "bf16", "f32"), ("f32", "f64", "f64"), ("q8_0", "i8", "f32")],
)
def test_the_wider_type_wins(a, b, result):
    x, y = gg.tensor(np.ones(32), a), gg.tensor(np.ones(32), b)
    assert (x + y).dtype == (y * x).dtype == result


def test_a_python_number_takes_the_tensors_type():
    same(gg.tensor([2**62]) + (2**53 + 1), np.array([2**62 + 2**53 + 1]))
    same(gg.tensor([1.0], "f64") * 0.1, np.array([0.1]))
    same(gg.tensor([127], "i8") + 1, np.array([-128], np.int8))
    same(gg.tensor([3]) * 0.5, np.array([1.5], np.float32))
    same(gg.tensor([3]) / 2, np.array([1.5], np.float32))


def test_matmul_is_numpys_for_every_rank():
    rng = np.random.default_rng(0)
    lefts = [(5,), (3, 5), (2, 3, 5), (4, 1, 3, 5), (0, 3, 5), (0, 5)]
    rights = [(5,), (5, 6), (5, 1), (2, 5, 6), (1, 5, 6), (4, 2, 5, 6), (4, 5, 6), (6, 5)]
    for left, right in itertools.product(lefts, rights):
        a, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in (left, right))
        try:
            expected = np.asarray(a @ b)
        except ValueError:
            with pytest.raises(gg.ShapeError):
                gg.tensor(a) @ gg.tensor(b)
        else:
            for product in (gg.tensor(a) @ gg.tensor(b), a @ gg.tensor(b), gg.tensor(a) @ b):
                same(product, expected)


def test_matmul_takes_a_quantized_matrix_on_either_side():
    w, x = quantized(), np.ones((2, 3, 64), np.float32)
    expected = x @ w.numpy().T
    np.testing.assert_allclose((x @ w.T).numpy(), expected, atol=1e-4)
    np.testing.assert_allclose((w @ x.swapaxes(1, 2)).numpy(), expected.swapaxes(1, 2), atol=1e-4)
    np.testing.assert_allclose((w @ x[0, 0]).numpy(), expected[0, 0], atol=1e-4)
