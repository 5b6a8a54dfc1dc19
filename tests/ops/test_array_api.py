"""Each function of the array API standard, 2024.12, gives NumPy's answer. docs/numpy.md states the share."""

import inspect
import math
import operator
from pathlib import Path

import numpy as np
import pytest

import ggjit as gg
import ggjit.numpy as xp
from ggjit import conformance, ops
from ggjit.conformance import coverage

MISSING = {"conj", "imag", "real", "__array_namespace_info__"}

SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -0.5, 2, 2.5, -3, 1e-4, 0.3, 7, -20, 89, 1e20, np.inf, -np.inf, np.nan], "f")
WHOLE = np.array([0, 1, -1, 2, -3, 5, 31, 40, -77, 2**31 - 1], np.int32)
X = np.random.default_rng(0).integers(-3, 4, (2, 3, 4)).astype(np.float32) / 2  # with ties and zeros
HOLED = np.where(np.arange(24).reshape(X.shape) % 11 == 5, np.nan, X).astype(np.float32)
M, V, IDS, EMPTY, POINT = X[0], X[0, 0], np.array([2, 0, -1, 2]), X[:, :0], X[0, 0, 0, ...]


def call(*args, **named):
    return args, named


def pairs(values):
    return call(values[:, None], values)


AXES = [call(X), call(HOLED, axis=1), call(X, axis=-1, keepdims=True), call(POINT), call(EMPTY, axis=0)]
REDUCED = [*AXES, call(X, axis=(0, -1)), call(X, axis=(2, 1), keepdims=True), call(X, axis=()), call(X > 0, axis=1)]
SUMMED = [*REDUCED, call(EMPTY, axis=1)]
SCANNED = [call(V), call(HOLED, axis=1), call(X, axis=-1, include_initial=True), call(EMPTY, axis=1), call(V > 0)]
ORDERED = [call(X, stable=True), call(HOLED, axis=0, stable=True), call(EMPTY, axis=1), call(WHOLE)]
NUMBERS = [pairs(SPECIAL), pairs(WHOLE), call(SPECIAL, 2), call(0.5, SPECIAL), call(WHOLE[:9], 3), call(EMPTY, POINT)]
LIKE = [call(X), call(WHOLE), call(X > 0), call(POINT, dtype=np.int8)]
FLOAT_FUNCTIONS = """acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 reciprocal sin sinh sqrt
    tan tanh"""
EXACT_FUNCTIONS = "abs ceil floor isfinite isinf isnan logical_not negative positive round sign signbit square trunc"
OF_NUMBERS = """add divide equal greater greater_equal less less_equal logical_and logical_or logical_xor maximum
    minimum multiply not_equal subtract copysign"""
CASES = {
    **{name: [call(SPECIAL)] for name in FLOAT_FUNCTIONS.split()},
    **{name: [call(SPECIAL), call(WHOLE)] for name in EXACT_FUNCTIONS.split()},
    **dict.fromkeys(OF_NUMBERS.split(), NUMBERS),
    **{name: [pairs(SPECIAL), call(SPECIAL, 2)] for name in ("atan2", "hypot", "logaddexp", "nextafter")},
    **{name: [pairs(SPECIAL[SPECIAL != 1e20]), pairs(WHOLE), call(7, WHOLE)] for name in ("floor_divide", "remainder")},
    **{f"bitwise_{name}": [pairs(WHOLE), pairs(V > 0), call(WHOLE, 6)] for name in ("and", "or", "xor")},
    **{f"bitwise_{name}_shift": [call(WHOLE[:, None], abs(WHOLE))] for name in ("left", "right")},
    "bitwise_invert": [call(WHOLE), call(V > 0)],
    "pow": [pairs(SPECIAL), call(WHOLE[:, None], abs(WHOLE)), call(SPECIAL, 3), call(2, X), call(X.astype("d"), -3)],
    "clip": [call(SPECIAL, min=-1, max=2), call(X, min=V), call(WHOLE, max=4), call(X, min=np.nan), call(X)],
    **dict.fromkeys(("max", "min"), (*REDUCED, call(WHOLE), call(SPECIAL[-3:-1]))),
    **dict.fromkeys(("all", "any", "count_nonzero", "mean"), SUMMED),
    **dict.fromkeys(("sum", "prod"), (*SUMMED, call(WHOLE, dtype=np.int64))),
    **dict.fromkeys(("std", "var"), (*SUMMED, call(X, axis=1, correction=1), call(V[:1], correction=1))),
    **dict.fromkeys(("argmax", "argmin"), (*AXES, call(WHOLE), call(X > 0, axis=0))),
    **dict.fromkeys(("cumulative_sum", "cumulative_prod"), SCANNED),
    **dict.fromkeys(("sort", "argsort"), ORDERED),
    **{f"unique_{name}": [call(X), call(WHOLE // 9)] for name in ("all", "counts", "inverse", "values")},
    **dict.fromkeys(("zeros", "ones", "empty"), (call((2, 3)), call(0), call((), dtype=np.int64), call(2, dtype=bool))),
    **dict.fromkeys(("zeros_like", "ones_like", "empty_like"), LIKE),
    **dict.fromkeys(("tril", "triu"), (call(HOLED), call(M, k=1), call(M > 0, k=-1))),
    "arange": [call(5), call(2, 9, 3), call(0, 1, 0.1), call(3, 0), call(4, dtype=np.float32), call(1, 1.3, 0.1)],
    "asarray": [call([[1, 2]]), call(X, dtype=np.float16), call(True), call(X, copy=True)],
    "from_dlpack": [call(X)],
    "eye": [call(3), call(2, 4, k=1, dtype=np.int32)],
    "full": [call((2, 1), 1.5), call(3, True), call(2, 2**40), call((), 7, dtype=np.float64)],
    "full_like": [call(X, 3), call(WHOLE, 2.5, dtype=np.float32)],
    "linspace": [call(0, 1, 7), call(-2, 3, 4, endpoint=False), call(0, 1, 0)],
    "meshgrid": [call(V, V[:3]), call(V, V[:3], V[:2], indexing="ij")],
    "astype": [call(X, np.int8), call(HOLED, bool)],
    "can_cast": [call(np.int8, np.int32), call(np.float32, np.int64), call(np.float64, np.float32)],
    "finfo": [call(np.float32), call(np.float16)],
    "iinfo": [call(np.int16)],
    "isdtype": [call(np.float32, "real floating"), call(np.int8, ("bool", "unsigned integer")), call(np.int8, np.int8)],
    "result_type": [call(X, np.float64), call(np.int8, np.int32, 1), call(np.float16, 2.5), call(np.bool, np.int8)],
    "take": [call(V, IDS), call(X, IDS, axis=1), call(X > 0, IDS[:0], axis=-1)],
    "take_along_axis": [call(X, X.argsort(1), axis=1), call(M, IDS[None], axis=-1)],
    "matmul": [call(X, M.T), call(V, V), call(X[:, None], X.mT), call(EMPTY.mT, EMPTY)],
    "matrix_transpose": [call(X)],
    "tensordot": [call(X, M), call(X, X, axes=([0, 2], [0, 2])), call(V, M, axes=0)],
    "vecdot": [call(X, V), call(X, M, axis=-2), call(WHOLE, WHOLE)],
    "broadcast_arrays": [call(X[:, :1], M, POINT)],
    "broadcast_to": [call(V, (2, 0, 4)), call(M[:, :1], X.shape)],
    "concat": [call([X, EMPTY, X], axis=1), call((X, V), axis=None), call([V > 0, V])],
    "expand_dims": [call(X, axis=-1), call(POINT, axis=0), call(M, axis=(0, -2))],
    "flip": [call(X), call(X, axis=-2), call(X, axis=(0, 2))],
    "moveaxis": [call(X, 0, -1), call(X, (0, 1), (2, 0))],
    "permute_dims": [call(X, (1, 2, 0))],
    "repeat": [call(M, 2), call(X, np.array([1, 0, 2]), axis=1), call(V, 0)],
    "reshape": [call(X.T, (-1, 3)), call(POINT, (1, 1), copy=False)],
    "roll": [call(X, 5), call(X, -1, axis=1), call(X, (1, 2), axis=(0, 2)), call(X, 1, axis=(0, 1))],
    "squeeze": [call(X[:1, :, :1], axis=0), call(X[:1, :, :1], axis=(0, -1))],
    "stack": [call([M, -M]), call([M, M, -M], axis=-1), call([POINT, POINT])],
    "tile": [call(M, (2,)), call(V, (2, 1, 2)), call(M, (0, 1))],
    "unstack": [call(X), call(X, axis=-1)],
    "nonzero": [call(HOLED), call(EMPTY)],
    "searchsorted": [
        call(np.sort(SPECIAL), SPECIAL),
        call(SPECIAL, SPECIAL, side="right", sorter=SPECIAL.argsort()),
        call(V[:0], V),
    ],
    "where": [call(X > 0, HOLED, V), call(M > 0, 1, X), call(V > 0, 1.5, -np.inf), call(V > 0, WHOLE[:4], 9)],
    "diff": [call(X), call(X, axis=1, n=2), call(M, prepend=M, append=M[:, :1]), call(V > 0), call(V, n=9)],
}
EXTRAS = {
    "diag": [call(M, 1), call(V), call(V, 2), call(V, -1)],
    "pad": [call(M, 1), call(X, (0, 2)), call(M, ((1, 0), (2, 3)))],
    "tri": [call(3, dtype=np.float32), call(2, 4, 1, np.int32)],
    "split": [call(X, 2, axis=-1), call(X, [1, 5], axis=1)],
    "array_split": [call(WHOLE, 4)],
    "cumsum": [call(X), call(X, 0)],
    "transpose": [call(X), call(X, (1, 0, 2))],
    "swapaxes": [call(X, 0, -1)],
    "diagonal": [call(X), call(X, -1, 2, 1)],
    "allclose": [call(X, X), call(X, HOLED)],
    "broadcast_shapes": [call((2, 1), (3,))],
    "ravel": [call(X.mT)],
    "rint": [call(SPECIAL)],
    "dot": [call(X, X.mT), call(M, V)],
    "isin": [call(X, V[:2]), call(WHOLE, [2, 5], invert=True)],
    "outer": [call(M, V)],
    "isclose": [pairs(SPECIAL), call(SPECIAL, SPECIAL * 1.000001, equal_nan=True)],
    "einsum": [
        call("bqd,bkd->bqk", X, X),
        call("...j,kj", X, M),
        call("abc->ca", X),
        call("ij,j,ki,->k", M, V, X[..., 0], POINT),
    ],
}
READ_VALUES = ("nonzero", "repeat", "unique", "empty", "can_cast", "finfo", "iinfo", "isdtype", "result_type")


def tensors(tree, device="cpu"):
    return gg.tree_map(lambda x: gg.tensor(x, device=device) if isinstance(x, np.ndarray) else x, tree)


def assert_agrees(found, expected, name):
    """Types may be narrower than NumPy's 64 bits, but are of the same kind."""
    if isinstance(expected, tuple | list):
        for one, other in zip(found, expected, strict=True):
            assert_agrees(one, other, name)
    elif name.endswith("info"):
        assert (found.bits, found.min, found.max) == (expected.bits, expected.min, expected.max)
    elif not isinstance(expected, np.ndarray | np.generic):
        assert found == expected
    else:
        found = found.numpy()
        assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
        assert found.dtype == expected.dtype or (found.itemsize, expected.itemsize) == (4, 8)
        if name.startswith("empty"):
            return
        if found.dtype.kind == "f" and name != "nextafter":
            np.testing.assert_allclose(
                found, expected, 2e-5 if name == "pow" else 3e-6, 1e-6 * (name in ABSOLUTE) + 1e-37
            )
        else:
            np.testing.assert_array_equal(found, expected)


ABSOLUTE = ("sin", "cos", "logaddexp")  # whose error does not shrink with the result


def check(name, cases, wrap=lambda function: function, device="cpu"):
    for args, named in cases:
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*args, **named)
        if name == "unique_values":  # NumPy promises no order
            expected = np.sort(expected)
        function = wrap(lambda args, named: getattr(xp, name)(*args, **named))
        assert_agrees(function(*tensors((args, named), device)), expected, name)


def exhaustive(test):
    return pytest.mark.exhaustive(pytest.mark.slow(test))


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of empty axes
every_function = pytest.mark.parametrize(("name", "cases"), (CASES | EXTRAS).items(), ids=[*CASES, *EXTRAS])


@every_function
def test_a_function_gives_numpys_answer(name, cases):
    check(name, cases[:1])


@exhaustive
@every_function
def test_every_case_eagerly_and_replayed(name, cases):
    check(name, [case for case in cases for _ in range(3)])


@pytest.mark.exhaustive
@every_function
def test_every_case_compiled_and_on_each_device(name, cases, device):
    check(name, cases, (lambda function: function) if name.startswith(READ_VALUES) else gg.compile, device)


def test_a_sample_on_each_device(device):
    for name in ("pow", "where", "argmin"):
        check(name, CASES[name][:1], gg.compile, device)


ERF = np.vectorize(math.erf)
TORCHS = {  # each with its arguments and its result
    "cat": (([M, M], 1), np.concatenate([M, M], 1)),
    "erf": ((X,), ERF(X)),
    "flatten": ((X, 1), X.reshape(2, -1)),
    "layer_norm": ((M, V, V), (M - M.mean(1, keepdims=True)) / np.sqrt(M.var(1, keepdims=True) + 1e-5) * V + V),
    "log_softmax": ((M, 0), M - np.logaddexp.reduce(M, 0)),
    "logsumexp": ((M, 0), np.logaddexp.reduce(M, 0)),
    "one_hot": ((IDS[:2], 3), np.eye(3)[IDS[:2]]),
    "rsqrt": ((M + 2,), (M + 2) ** -0.5),
    "softmax": ((M, 0), np.exp(M) / np.exp(M).sum(0)),
}


@pytest.mark.parametrize("name", TORCHS)
def test_a_function_of_torchs_follows_its_formula(name):
    args, expected = TORCHS[name]
    np.testing.assert_allclose(getattr(gg, name)(*tensors(args)).numpy(), expected, 3e-6, 1e-6)


def test_every_public_op_has_cases_here_or_in_the_conformance_suite():
    no_ops = {"tensor", "from_bytes", "compile", "grad", "tree_map", "get_num_threads", "set_num_threads"}
    public = {name for name in ops.__all__ if inspect.isfunction(getattr(gg, name))} - no_ops
    conforming = {case.op.lower() for case in conformance.select()} & public
    tested = {getattr(gg, name) for name in (*CASES, *EXTRAS, *TORCHS, *conforming)}
    assert len(conforming) > 110
    assert [name for name in public if getattr(gg, name) not in tested] == []
    assert {op.lower() for op in coverage.families().get("Other", [])} <= public, "a case names an op that is not there"


def test_the_documented_share():
    page, total = (Path(__file__).parents[2] / "docs/numpy.md").read_text("utf-8"), len(CASES) + len(MISSING)
    assert total == 134
    assert f"{len(CASES)} of the {total} functions ({len(CASES) / total:.0%})" in page
    assert [name for name in MISSING if hasattr(xp, name) or f"`{name}`" not in page] == []


def test_gg_differs_only_where_ggml_has_the_name():
    different = {name for name in CASES | EXTRAS if getattr(gg, name) is not getattr(xp, name)}
    assert different == {*"arange argmax cumsum diag mean pad repeat roll round transpose tri".split()}  # noqa: SIM905
    x = gg.tensor(X)
    assert x.__array_namespace__() is xp
    for name, first in (("mean", ()), ("argmax", ()), ("cumsum", ()), ("repeat", (2,))):
        for axis in (None, 1):
            assert_agrees(getattr(gg, name)(x, *first, axis=axis), getattr(np, name)(X, *first, axis=axis), name)
    assert_agrees(
        (gg.round(x, 0), gg.mean(x, dim=0), gg.argsort(x, 0)), (X.round(), X.mean(0), X.argsort(0, "stable")), ""
    )
    with pytest.warns(UserWarning, match="each row") as caught:
        assert_agrees(gg.mean(x), X.mean(-1, keepdims=True), "mean")
    assert caught[0].filename == __file__


def test_methods_and_operators():
    x, whole = gg.tensor(X), gg.tensor(WHOLE)
    for name in "sum mean max min var std prod any all argmax argmin cumsum round transpose flatten squeeze".split():  # noqa: SIM905
        assert_agrees(getattr(x, name)(), getattr(X, name)(), name)
    for apply in (operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor):
        assert_agrees((apply(whole, 3), apply(3, whole)), (apply(WHOLE, 3), apply(3, WHOLE)), "")
    assert_agrees(gg.where((x > 0) & ~(x == 1), x**2, -x), np.where((X > 0) & ~(X == 1), X**2, -X), "")
    assert_agrees(((x > 0) + (x < 0), (x > 0) * 1000), ((X > 0) + (X < 0), (X > 0) * 1000), "")
    assert_agrees(x.transpose(-2, -1).sum(dim=1, keepdim=True), X.mT.sum(1, keepdims=True), "")
    assert_agrees((x.argsort(dim=0), gg.any(x > 0, dim=1)), (X.argsort(0, "stable"), (X > 0).any(1)), "")
    assert_agrees(gg.sort(x.astype("f32", copy=False), kind="stable"), np.sort(X), "")
    assert (np.mean(x), np.max(x), type(np.transpose(x))) == (X.mean(), X.max(), np.ndarray)


KEYS = [
    [1, 0],
    np.s_[:, IDS],
    np.s_[..., IDS.reshape(2, 2)],
    np.s_[[[0], [1]], [2, 0], 1:],
    np.s_[[0, 1], :, [3, -4]],
    np.s_[1, ::-1, IDS],
    np.s_[None, :, IDS, ..., IDS],
    np.s_[:, None, IDS, 0],
    X > 0,
    np.s_[:, M > 0],
    np.s_[V[:2] > 9],
    np.s_[[1], :, np.array([True, False, True, True])],
    np.s_[0, True],
    False,
    [],
    np.array(1),
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing(key):
    for array in (X, X.astype(np.float16)):
        for given in (key, tensors(key)):
            np.testing.assert_array_equal(gg.tensor(array)[given].numpy(), array[key], strict=True)
    x, expected = gg.tensor(X), np.zeros_like(X)
    np.add.at(expected, key, 1)
    np.testing.assert_array_equal(gg.grad(x[key].sum(), x).numpy(), expected)


SMOOTH = {
    **{name: lambda m, a, b, name=name: getattr(m, name)(a) for name in FLOAT_FUNCTIONS.split() if name != "acosh"},
    **{
        name: lambda m, a, b, name=name: getattr(m, name)(a, b)
        for name in ("pow", "atan2", "hypot", "logaddexp", "maximum", "minimum", "remainder", "copysign", "vecdot")
    },
    **{
        name: lambda m, a, b, name=name: getattr(m, name)(a * b, axis=0)
        for name in ("sum", "mean", "max", "min", "prod", "var", "std", "sort", "cumulative_prod", "cumulative_sum")
    },
    "acosh": lambda m, a, b: m.acosh(a + 1),
    "powers of numbers": lambda m, a, b: (-a) ** 3 + 2**b + a**0.5 + a**2 + (a - a) ** 0,
    "a product with a zero": lambda m, a, b: m.prod(a - m.asarray(np.float32(0.25)), axis=1),
    "where": lambda m, a, b: m.where(a > b, a * a, b) + m.where(a > 0.5, 1, b),
    "clip": lambda m, a, b: m.clip(a, b, 0.7),
    "stack": lambda m, a, b: m.split(m.stack([a, m.tile(b, (3, 1))], axis=1), 2, axis=2)[1],
    "einsum": lambda m, a, b: m.einsum("ij,j,kj->ik", a, b, m.tril(a), optimize=True),
    "lists": lambda m, a, b: m.array([[a.sum(), b[0]], (1, b[1])]) * [b[2], 3],
    "arrays among tensors": lambda m, a, b: m.concat([a, m.stack([np.ones(4, "f4"), b]), [[1, 2, 3, 4]]]),
}


def check_gradient(function, wrap, device):
    rng = np.random.default_rng(1)
    point = [rng.uniform(0.1, 0.9, shape).astype(np.float32).astype(float) for shape in ((3, 4), (4,))]
    point[0][1, 2] = 0.25
    weights = rng.normal(size=np.shape(function(np, *point)))
    expected = [np.zeros_like(each) for each in point]
    for array, slopes in zip(point, expected, strict=True):
        for at in np.ndindex(array.shape):
            for step in (1e-6, -1e-6):
                array[at] += step
                slopes[at] += (function(np, *point) * weights).sum() / (2 * step)
                array[at] -= step
    run = wrap(lambda xs: gg.grad((function(xp, *xs) * weights.astype(np.float32)).sum(), xs))
    for _ in range(3):  # the last replays its ops
        for found, slopes in zip(run([gg.tensor(each, "f32", device) for each in point]), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), slopes, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "name", [n if n in ("where", "max", "lists") else pytest.param(n, marks=pytest.mark.exhaustive) for n in SMOOTH]
)
def test_gradients_are_finite_differences(name):
    for wrap in (lambda function: function, gg.compile):
        check_gradient(SMOOTH[name], wrap, "cpu")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["pow", "max", "sort", "where", "clip", "einsum", "var"])
def test_gradients_on_a_gpu(name, gpu):
    check_gradient(SMOOTH[name], gg.compile, gpu)


def test_softmax_along_an_axis(device):
    x, wide = gg.tensor(X * 100, device=device), X.astype(float) * 100
    total = np.logaddexp.reduce(wide, 1, keepdims=True)
    for found, expected in (
        (gg.log_softmax(x, 1), wide - total),
        (gg.softmax(x, dim=1), np.exp(wide - total)),
        (gg.logsumexp(x, 1, keepdims=True), total),
        (gg.grad((gg.log_softmax(x, 1) * V).sum(), x), V - 3 * V * np.exp(wide - total)),
    ):
        np.testing.assert_allclose(found.numpy(), expected, 1e-6, 1e-6)


def test_equal_maxima_share_a_gradient():
    x = gg.tensor([1.0, 3.0, 3.0])
    assert gg.grad(x.max() + gg.maximum(x, 1).sum() * 10, x).tolist() == [5, 10.5, 10.5]


def test_the_deviation_of_equal_elements_has_no_gradient():
    x = gg.tensor([[2.0, 2.0], [1.0, 3.0]])
    assert gg.grad(x.std(1).sum(), x).tolist() == [[0, 0], [-0.5, 0.5]]


def test_values_print_as_in_numpy():
    for array in (X, POINT, WHOLE, V > 0, EMPTY, np.arange(2000.0)):
        assert (str(gg.tensor(array)), f"{gg.tensor(array)}") == (str(array), str(array))
    assert f"{gg.tensor([2 / 3]):.2f} {gg.tensor(7):03d} {gg.tensor([1.5], 'bf16')}" == "0.67 007 [1.5]"
    assert repr(gg.zeros(50, 50)) == "Tensor(shape=(50, 50), dtype=f32, device=cpu)"
    assert gg.compile(lambda x: (x, str(x)))(gg.ones(2))[1] == "Tensor(shape=(2,), dtype=f32, device=cpu)"
    assert "abc"[gg.tensor([0, 5]).argmax()] == "b"


def test_a_seed_gives_numpys_numbers():
    ours, theirs = gg.random.default_rng(3), np.random.default_rng(3)
    assert_agrees(ours.normal(1, 2, size=(2, 3)), theirs.normal(1, 2, size=(2, 3)), "")
    assert_agrees(ours.integers(9, size=5), theirs.integers(9, size=5), "")
    gg.random.seed(4)
    theirs = np.random.RandomState(4)
    assert_agrees((gg.randn(2, 3), gg.rand((2,))), (theirs.randn(2, 3), theirs.rand(2)), "")
    assert_agrees(gg.randn(2, seed=5), np.random.RandomState(5).randn(2), "")
    assert gg.randn(32, dtype="q8_0").dtype == "q8_0"


def test_bf16_goes_to_and_from_torch():
    torch = pytest.importorskip("torch")
    theirs = torch.tensor(X / 3, dtype=torch.bfloat16, requires_grad=True).permute(2, 0, 1)
    ours = gg.tensor(theirs)
    assert (ours.dtype, ours.dtype, ours.tolist()) == ("bf16", torch.bfloat16, theirs.tolist())
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.tolist()) == (torch.bfloat16, theirs.tolist())


def test_bf16_goes_through_dlpack():
    class Foreign:
        x = gg.tensor(X, "bf16")
        dtype, __dlpack__, __dlpack_device__ = "bfloat16", x.__dlpack__, x.__dlpack_device__

    assert gg.tensor(Foreign()).tobytes() == Foreign.x.tobytes()


def test_the_number_of_threads():
    usual = gg.get_num_threads()
    try:
        gg.set_num_threads(3)
        assert (gg.get_num_threads(), gg.ones(300, 300).sum().item()) == (3, 90000)
        assert 3 in gg.backends.cpu.pool._pools
    finally:
        gg.set_num_threads(None)
    assert gg.get_num_threads() == usual
