import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.counting import Counting

import ggjit as gg

X = np.arange(-8, 8, dtype=np.float32).reshape(4, 4)


@pytest.mark.parametrize(
    ("build", "launches"),
    [
        (lambda x: x.T[1:].T.reshape(4, 3, 1)[2], 0),
        (lambda x: gg.silu(x * 2 + x.T).astype("f16"), 1),
        (lambda x: (y := x + 1) * y, 1),
        (lambda x: gg.rms_norm(x + 1, 1e-5) * x[0], 1),
        (lambda x: gg.soft_max(x * x, x), 1),
        (lambda x: gg.swiglu(x) + 1, 1),
        (lambda x: gg.silu(gg.mul_mat(x, x) + x[0]), 1),
        (lambda x: gg.rms_norm(gg.mul_mat(x, x), 1e-5), 2),
        (lambda x: gg.mul_mat(x, x) + gg.mul_mat(x[::-1], x), 2),
        (lambda x: (y := x + 1) * y.T, 2),
        (lambda x: gg.sum_rows(x + 1) + gg.sum_rows(x + 1).T, 2),
        (lambda x: gg.concat([x + 1, x[:0], x * 2]), 2),
        (lambda x: (x + 1)[:0] * 2, 0),
    ],
)
def test_launches(build, launches):
    device = Counting()
    build(device.tensor(X)).numpy()
    assert device.launches == launches


def test_a_matmul_that_is_stored_is_not_also_computed_in_an_epilogue():
    device = Counting()
    y = gg.mul_mat(device.tensor(X), device.tensor(X + 1))
    assert_array_equal(y + y.T, (X + 1) @ X.T + X @ (X + 1).T)
    assert sum("mul_mat" in launch.kernel.name for launch in device.recorded) == 1


def test_a_fused_value_is_rounded_as_if_it_were_stored():
    x = np.array([1.0004, 70000, 300.7], np.float32)
    assert gg.tensor(x).astype("f16").astype("f32").numpy().tolist() == [1, np.inf, 300.75]
    assert (gg.tensor([100], "i8") * 2).astype("i32").item() == -56


def test_a_kernel_keeps_to_the_devices_bindings():
    device = Counting()
    device.bindings = 5
    total, expected = device.tensor(X), X
    for number in range(12):
        term = device.tensor(X + number) + device.tensor(X)
        total, expected = total + term * term.T, expected + (2 * X + number) * (2 * X + number).T
    assert_array_equal(total, expected)
    assert max(len(launch.buffers) for launch in device.recorded) == 4  # the fifth is for the status record


def test_a_very_long_chain():
    device = Counting()
    x = device.tensor(X)
    for _ in range(5000):
        x = x + 1
    assert_array_equal(x, X + 5000)
    assert device.launches < 200
    assert len(device.kernels) <= 2


def test_a_chain_that_uses_each_value_twice_does_not_explode():
    device = Counting()
    x = device.tensor(X)
    for _ in range(60):
        x = x + x
    assert_array_equal(x, X * 2.0**60)
    assert device.launches <= 15


@pytest.mark.parametrize("read", [lambda x: x, gg.sum_rows])
def test_a_loop_does_not_redo_its_past(read):
    device = Counting()
    x = device.tensor(X)
    for _ in range(40):
        x = x[::-1] + 1
        read(x).numpy()
    assert_array_equal(x, X + 40)
    assert device.launches <= 3 * 40


def test_a_hundred_tensors_concatenate_with_one_kernel():
    device = Counting()
    parts = [np.full((2, 1 + number % 3), number, np.float32) for number in range(100)]
    assert_array_equal(gg.concat([device.tensor(part) for part in parts], 1), np.concatenate(parts, 1))
    assert (device.launches, len(device.kernels)) == (100, 1)


def test_a_new_size_compiles_nothing():
    device = Counting()

    def everything(m, n):
        x, ids = device.tensor(np.ones((m, 2 * n))), device.tensor(np.arange(m), "i32")
        w = device.tensor(np.ones((n, 64)), "q8_0")
        return [
            gg.soft_max(gg.rms_norm(x + x[0], m * 1e-5), x, n),
            gg.sum(gg.swiglu(x) * m),
            gg.set_rows(x, gg.get_rows(x, ids), ids),
            gg.concat([x, gg.repeat(x, (m, 4 * n))], 1),
            gg.mul_mat(x, x),
            gg.mul_mat(w, device.tensor(np.ones((m, 64)))),
            gg.conv_1d(x.reshape(1, m, -1), x[None], stride=m, padding=n),
            gg.cont(x.T[:: m + 1]),
        ]

    counts = []
    for sizes in ((3, 5), (2, 40), (33, 129), (37, 141)):
        for result in everything(*sizes):
            assert np.isfinite(result.numpy()).all()
        counts.append(len(device.kernels))
    assert counts == [counts[0]] * 2 + [counts[0] + 1] * 2  # a float matmul has a second kernel, for many tokens


def test_a_matmul_repacks_a_matrix_once():
    device = Counting()
    w, x = device.tensor(np.ones((5, 32)), "q8_0"), device.tensor(np.ones((1, 32)))
    gg.mul_mat(w, x).numpy()
    before = device.launches
    assert_allclose(gg.mul_mat(w, x), np.full((1, 5), 32), rtol=1e-3)
    assert device.launches - before == 2  # rounding the activations, and the product
