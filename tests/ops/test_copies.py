"""What conformance cases do not reach in the copy ops and the elementwise ops."""

import re

import numpy as np
import pytest

import ggjit as gg
from ggjit import ArgumentError, DTypeError, RangeError, ShapeError
from ggjit.conformance.cases import glu, unary


def ones(*shape, dtype="f32"):
    return gg.tensor(np.ones(shape), dtype)


def numbers(*shape):
    return np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)


ERRORS = [
    (lambda: gg.view(ones(2, 3), (2, 2), (3, 1), 2), RangeError, "reaches outside shape (2, 3)"),
    (lambda: gg.view(ones(2, 3), (2,), (-1,)), RangeError, "strides (-1,)"),
    (lambda: gg.view(ones(2, 3), (2, 2), (1,)), ArgumentError, "a stride for each axis"),
    (lambda: gg.set(ones(3, 3), ones(2, 2), offset=(0, 2)), RangeError, "at (0, 2)"),
    (lambda: gg.set(ones(9), ones(2, 2), (1, 1)), ArgumentError, "share a place"),
    (lambda: gg.set(ones(30), ones(4, 3), (2, 3)), ArgumentError, "strides (2, 3)"),
    (lambda: gg.set(ones(2, 32, dtype="q8_0"), ones(16)), ShapeError, "cuts through"),
    (lambda: gg.acc(ones(4, dtype="i32"), ones(2)), DTypeError, "only integers"),
    (lambda: gg.cpy(ones(4), ones(2, 3)), ShapeError, "different numbers"),
    (lambda: gg.set_rows(ones(3, 2, 4), ones(3, 1, 4), gg.tensor([[0], [0]])), ShapeError, "b divides B"),
    (lambda: gg.get_rows(ones(3, 2, 4), gg.tensor([[0], [0]])), ShapeError, "(2, 1)"),
    (lambda: gg.add_id(ones(2, 4), ones(3, 4), gg.tensor([0])), ShapeError, "(1,)"),
    (lambda: gg.pad(ones(3), [1, 1]), ArgumentError, "last axes"),
    (lambda: gg.pad(ones(3), -4), ShapeError, "cuts off"),
    (lambda: gg.pad(ones(0), 1, circular=True), ShapeError, "wrap around"),
    (lambda: gg.pad_reflect_1d(ones(3), 3, 0), ShapeError, "rows of 3"),
    (lambda: gg.win_unpart(ones(3, 2, 2, 1), 4, 4, 2), ShapeError, "windows of side 2"),
    (lambda: gg.tri(ones(2, 2), "left"), ArgumentError, "'left'"),
    (lambda: gg.diag(ones(2, 2)), ShapeError, "(2, 2)"),
    (lambda: gg.fill(ones(2, dtype="i8"), 128), RangeError, "i8 cannot hold 128"),
    (lambda: gg.arange(0, 1, 0), ArgumentError, "step"),
    (lambda: gg.arange(0, 200, dtype="i8"), RangeError, "199"),
]


@pytest.mark.parametrize(("act", "error", "words"), ERRORS, ids=[words for _, _, words in ERRORS])
def test_bad_input_is_named(act, error, words):
    with pytest.raises(error, match=re.escape(words)):
        act()


PLAIN = ["tanh", "elu", "gelu", "gelu_quick", "gelu_erf", "hardswish", "hardsigmoid", "leaky_relu", "round"]
GATED = ["reglu", "geglu", "geglu_erf", "geglu_quick", "swiglu_oai", "swiglu_clamp"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"limit": 2.0} if name.startswith("swiglu") else {}) for name in PLAIN + GATED),
        ("clamp", {"min": -1, "max": 2}),
        ("xielu", {"alpha_n": 0.3, "alpha_p": -0.2, "beta": 0.5, "eps": -0.5}),
    ],
)
def test_slopes_that_ggml_lacks_agree_with_finite_differences(name, options):
    reference = glu._halved(glu.GATED[name.upper()]) if name in GATED else unary.REFERENCES[name.upper()][0]
    options = {"negative_slope": 0.2} if name == "leaky_relu" else options
    check_gradient(lambda x: getattr(gg, name)(x, **options), lambda x: reference(x, **options).values, 4, 10)


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (lambda x: gg.pad(x, [(1, 0), (7, 2)], True), lambda x: np.pad(x, [(1, 0), (7, 2)], "wrap")),
        (lambda x: gg.roll(x, (1, -2)), lambda x: np.roll(x, (1, -2), (0, 1))),
        (lambda x: gg.pad_reflect_1d(x, 4, 2), lambda x: np.pad(x, [(0, 0), (4, 2)], "reflect")),
        (lambda x: gg.diag(x[1]), lambda x: np.diag(x[1])),
        (lambda x: gg.set_rows(x, x[:2] * 2, gg.tensor([2, 0])), lambda x: np.stack([2 * x[1], x[1], 2 * x[0]])),
        (lambda x: gg.cpy(x[0], x, np.s_[2, ::-1]), lambda x: np.stack([x[0], x[1], x[0, ::-1]])),
    ],
    ids=["circular pad", "roll", "pad_reflect_1d", "diag", "set_rows", "cpy"],
)
def test_moves_that_ggml_does_not_differentiate(ours, reference):
    check_gradient(ours, reference, 3, 5)


def check_gradient(ours, reference, *shape):
    x = gg.tensor(numbers(*shape))
    y, at = ours(x), x.numpy().astype(np.float64)
    weights = np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)
    steps = np.eye(at.size).reshape(-1, *shape) * 1e-6
    slopes = [np.sum((reference(at + step) - reference(at - step)) * weights) / 2e-6 for step in steps]
    np.testing.assert_allclose(gg.grad(gg.sum(y * weights), [x])[0].numpy().ravel(), slopes, atol=2e-5)


def test_special_values_go_as_in_ggml():
    x = gg.tensor([np.nan, -np.inf, -0.3])
    assert gg.clamp(x, -1, 2).numpy()[0] == 2
    assert gg.relu(x).numpy()[0] == gg.gelu(x).numpy()[1] == 0
    assert np.signbit(gg.round(x).numpy()[2])
    assert np.isnan(gg.tanh(x).numpy()[0])
    assert abs(gg.tensor([-(2**24) - 1])).item() == 2**24 + 1


WRITES = {
    "set_rows": lambda table, rows: gg.set_rows(table, rows, gg.tensor([3, 4])),
    "set": lambda table, rows: gg.set(table, rows, offset=(3, 0)),
    "cpy": lambda table, rows: gg.cpy(rows, table, np.s_[3:5]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("repacked", ["never", "before", "after"])
def test_a_quantized_table_is_written_in_any_layout(write, repacked):
    values = numbers(21, 64)
    table, rows = gg.tensor(values[:19], "q4_0"), gg.tensor(values[19:])
    values[3:5] = values[19:]
    if repacked == "before":
        gg.mul_mat(table, rows)
    written = write(table, rows)
    if repacked == "after":
        gg.mul_mat(table, rows)
    assert written.tobytes() == gg.tensor(values[:19], "q4_0").tobytes()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_donated_repacked_table_keeps_its_memory(write):
    table, rows = gg.tensor(numbers(19, 64), "q4_0"), ones(2, 64)
    gg.mul_mat(table, rows)
    storage = table._ref.node.storage
    written = gg.compile(write, donate=0)(table, rows)
    assert written._ref.node.storage.buffer is storage.buffer
    assert written._ref.node.layout == storage.layout is not None
    assert (written.numpy()[3:5] == 1).all()


def test_a_donated_acc_is_one_kernel():
    assert gg.compile(gg.acc, donate=0).program(ones(4, 4), ones(2, 2)).kernels == ["acc"]


def test_a_varying_axis_passes_through():
    tokens = gg.dim("tokens", 40)

    def model(x):
        count = x.shape[0]
        half = gg.view(x, (count, 3), (6, 1), 3)
        y = gg.acc(x, gg.roll(half, 1, -1), offset=(0, 1)) + gg.arange(0, count).reshape(count, 1) + gg.fill(x, 2)
        y = gg.concat([y, gg.relu(x)])
        return y, gg.grad(gg.sum(y), [x])[0]

    compiled = gg.compile(model, dynamic={0: {0: tokens}})
    for count in (0, 1, 33):
        x = numbers(count, 6)
        wanted = x + np.pad(np.roll(x[:, 3:], 1, 1), [(0, 0), (1, 2)]) + np.arange(count)[:, None] + 2
        y, gradient = compiled(gg.tensor(x))
        np.testing.assert_allclose(y.numpy(), np.concatenate([wanted, np.maximum(x, 0)]), atol=1e-5)
        np.testing.assert_array_equal(gradient.numpy(), (x > 0) + np.array([1, 1, 1, 2, 2, 2]))
    with pytest.raises(RangeError, match="reaches outside"):  # it would fit at the bound
        gg.compile(lambda x: gg.view(x, (2, 6)), dynamic={0: {0: tokens}})(ones(2, 6))
