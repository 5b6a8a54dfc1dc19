import math
import re

import numpy as np
import pytest

import ggjit as gg
from ggjit import ArgumentError, DTypeError, RangeError, ShapeError
from ggjit import kernel as k

FACTOR = 2


def floats():
    return gg.tensor([1.0, 2.0, 3.0])


def mapped(fn, **options):
    return gg.map_custom(fn, floats(), **options)


def indexed(fn):
    return gg.custom(fn, 3, floats())


def differentiated(**options):
    x = floats()
    return gg.grad(gg.sum(gg.map_custom(abs, x, **options)), [x])


def leaked():
    kept = []
    mapped(lambda x: kept.append(x) or x)
    return kept[0]


MISUSES = [
    (lambda: mapped(lambda x: x if x > 0 else 0), DTypeError, "gg.kernel.select"),
    (lambda: mapped(lambda x: max(x, 0)), DTypeError, "maximum"),
    (lambda: mapped(math.exp), DTypeError, "functions of gg.kernel"),
    (lambda: mapped(lambda x: np.exp(x)), DTypeError, "functions of gg.kernel"),
    (lambda: mapped(lambda x: [1, 2][k.to_int(x)]), DTypeError, "gg.custom"),
    (lambda: mapped(lambda x: gg.exp(x)), DTypeError, "takes tensors"),
    (lambda: mapped(lambda x: x * floats()), DTypeError, "as an argument"),
    (lambda: mapped(lambda x: floats() * x), gg.Error, "kernel value"),
    (lambda: mapped(lambda x: x > 0 & x), DTypeError, "(a < b) & (c < d)"),
    (lambda: mapped(lambda x: 2 ** k.to_int(x)), DTypeError, "1 << n"),
    (lambda: mapped(lambda x: k.to_int(x) + 2**31), RangeError, "32 bits"),
    (lambda: mapped(lambda x: None), DTypeError, "NoneType"),
    (lambda: mapped(lambda x: (x, x)), DTypeError, "one value"),
    (lambda: mapped(lambda x, y: x), ArgumentError, "1 argument"),
    (lambda: mapped(abs, dtype="q4_0"), DTypeError, "astype"),
    (lambda: mapped(lambda x: x + leaked()), ArgumentError, "another custom op"),
    (lambda: leaked() + 1, ArgumentError, "only inside"),
    (lambda: k.exp(1.0), ArgumentError, "only inside"),
    (lambda: gg.map_custom(k.row_sum, gg.tensor(1.0)), ShapeError, "no row"),
    (lambda: indexed(lambda at, x: x * 2), DTypeError, "x[at]"),
    (lambda: indexed(lambda at, x: x[at[0] / 2]), DTypeError, "//"),
    (lambda: indexed(lambda at, x: x[0, 0]), ShapeError, "1 axes"),
    (lambda: indexed(lambda at, x: x[:]), ShapeError, "slice"),
    (lambda: indexed(lambda at, x: k.row_sum(x[at])), ArgumentError, "gg.map_custom"),
    (lambda: differentiated(), gg.UnsupportedError, "grad="),
    (lambda: differentiated(grad=lambda g, x: None), ArgumentError, "float tensor"),
    (lambda: differentiated(grad=lambda g, x: g[:2]), ShapeError, "do not broadcast"),
]


@pytest.mark.parametrize(("act", "error", "words"), MISUSES, ids=[words for _, _, words in MISUSES])
def test_misuse_says_what_to_do(act, error, words):
    with pytest.raises(error, match=re.escape(words)):
        act()


def test_what_a_function_reads_is_taken_when_the_op_is_called(monkeypatch):
    offsets, weights = [1], np.array([0.5], np.float32)

    def fn(x):
        return weights[0] * (x * FACTOR + offsets[0])

    x = gg.tensor([1, 2])
    before = gg.map_custom(fn, x)
    offsets[0], weights[0] = 10, 2
    monkeypatch.setitem(globals(), "FACTOR", 3)
    after = gg.map_custom(fn, x)
    assert (after - before).numpy().tolist() == [26 - 1.5, 32 - 2.5]


def test_neither_a_float_nor_a_name_is_in_the_source():
    def source(factor, name):
        def fn(x):
            return x * factor

        fn.__name__ = fn.__qualname__ = name
        return gg.Program(mapped(fn)).source()

    assert source(0.5, "plain") == source(1.5, 'größe"; }')


def test_a_custom_op_is_a_matmuls_epilogue():
    w = gg.tensor(np.ones((4, 3)), "f32")
    y = gg.map_custom(lambda x: k.minimum(x, 5), gg.mul_mat(w, floats()[None]))
    assert gg.Program(y).kernels[-1].endswith("mul_mat_map_custom")
    assert y.numpy().tolist() == [[5] * 4]


def test_types_mix_as_in_python():
    whole, wide = gg.tensor([7, -7]), gg.tensor([2**40 + 1, -1])
    for fn, x, dtype in (
        (lambda x: x / 2, whole, "f32"),
        (lambda x: x // 2 + (x > 0) + True, whole, "i32"),
        (lambda x: x * 2**20 % (2**33 + 1), wide, "i64"),
        (lambda x: x > 0, whole.astype("f16"), "i32"),
        (lambda x: x % 2, whole.astype("f16"), "f16"),
    ):
        result = gg.map_custom(fn, x)
        assert (str(result.dtype), result.numpy().tolist()) == (dtype, [fn(each) for each in x.numpy().tolist()])


def test_an_op_of_no_tensors_or_no_axes():
    assert gg.custom(lambda at: at[0] == at[1], (2, 2), dtype="f32").numpy().tolist() == [[1, 0], [0, 1]]
    assert gg.custom(lambda at, x, y: x[2] * y[at], (), floats(), gg.tensor(2)).item() == 6


def test_a_varying_size_is_a_kernel_value():
    def backwards(x):
        return gg.custom(lambda at, x: x[x.shape[0] - 1 - at[0]], x.shape, x)

    step = gg.compile(backwards, dynamic={0: {0: gg.dim("n", 64)}})
    for size in (0, 3, 37):
        assert step(gg.tensor(np.arange(size), "i32")).numpy().tolist() == list(range(size))[::-1]
