"""Kinds of fault that ggml's users have met, each tried on every op that could have it."""

import numpy as np
import pytest

import ggjit as gg

TERM = 2048.0  # 64 of these pass f16's largest number, 65504


def terms(*shape, value=TERM):
    return gg.tensor(np.full(shape, value), "f16")


def ones(*shape):
    return terms(*shape, value=1)


def ids(*shape):
    return gg.tensor(np.zeros(shape, np.int32))


def gathered():
    table = ones(1, 4)
    return gg.grad(gg.sum(gg.get_rows(table, ids(64)) * TERM), [table])[0]


def broadcast():
    row = ones(4)
    return gg.grad(gg.sum((row + ones(64, 4)) * terms(64, 4)), [row])[0]


SUMS = {  # the op, and its largest element as a multiple of TERM
    "mul_mat": (lambda: gg.mul_mat(ones(3, 64), terms(2, 64)), 64),
    "mul_mat_id": (lambda: gg.mul_mat_id(ones(2, 3, 64), terms(2, 64), ids(2, 1)), 64),
    "out_prod": (lambda: gg.out_prod(ones(64, 3), terms(64, 2)), 64),
    "conv_1d": (lambda: gg.conv_1d(ones(2, 16, 4), terms(1, 16, 5)), 64),
    "conv_1d_dw": (lambda: gg.conv_1d_dw(terms(2, 1, 2, value=32), terms(1, 2, 5)), 64),
    "conv_2d": (lambda: gg.conv_2d(ones(2, 16, 2, 2), terms(1, 16, 3, 3)), 64),
    "conv_2d_dw": (lambda: gg.conv_2d_dw(terms(2, 1, 2, 2, value=16), terms(1, 2, 3, 3)), 64),
    "conv_3d": (lambda: gg.conv_3d(ones(2, 8, 2, 2, 2), terms(1, 8, 3, 3, 3)), 64),
    "conv_transpose_1d": (lambda: gg.conv_transpose_1d(ones(32, 2, 2), terms(1, 32, 3)), 64),
    "conv_transpose_2d": (lambda: gg.conv_transpose_2d(ones(16, 2, 2, 2), terms(1, 16, 3, 3)), 64),
    "ssm_conv": (lambda: gg.ssm_conv(terms(1, 3, 5), terms(3, 4, value=16)), 64),
    "pool_1d": (lambda: gg.pool_1d(terms(1, 2, 8, value=16 * TERM), "avg", 4), 16),
    "pool_2d": (lambda: gg.pool_2d(terms(1, 2, 4, 4, value=16 * TERM), "avg", 2), 16),
    "sum": (lambda: gg.sum(terms(8, 8)), 64),
    "sum_rows": (lambda: gg.sum_rows(terms(2, 64)), 64),
    "sum_rows down columns": (lambda: gg.sum_rows(terms(64, 2).T), 64),
    "mean": (lambda: gg.mean(terms(2, 64), -1, keepdims=True), 1),
    "cumsum": (lambda: gg.cumsum(terms(2, 64), -1), 64),
    "rms_norm": (lambda: gg.rms_norm(terms(2, 64), 1e-5), 1 / TERM),
    "l2_norm": (lambda: gg.l2_norm(terms(2, 64), 1e-5), 1 / 8 / TERM),
    "norm": (lambda: gg.norm(gg.concat([terms(2, 64), -terms(2, 64)], 1), 1e-5), 1 / TERM),
    "group_norm": (lambda: gg.group_norm(gg.concat([terms(1, 1, 8, 8), -terms(1, 1, 8, 8)], 1), 1, 1e-5), 1 / TERM),
    "flash_attn_ext": (lambda: gg.flash_attn_ext(ones(1, 2, 64), terms(1, 64, 64), terms(1, 64, 64), scale=1), 1),
    "get_rows' gradient": (gathered, 64),
    "a broadcast's gradient": (broadcast, 64),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_f16_may_pass_the_largest_f16(name):
    op, multiple = SUMS[name]
    assert op().numpy().max() == pytest.approx(multiple * TERM, rel=1e-6)


# Shuffled neighbours, which a float of the same width cannot tell apart.
STEPS = np.random.default_rng(0).permutation(24).reshape(4, 6)
LARGE = {"i32": (STEPS + 2**30 + 1).astype(np.int32), "i64": STEPS + 2**62 + 1}


def replaced(a, key, value):
    a = a.copy()
    a[key] = value
    return a


EXACT = {  # the op of a tensor, and NumPy's of an array
    "cont": (lambda x: gg.cont(x.T), lambda a: a.T),
    "astype": (lambda x: x.astype("i64"), lambda a: a),
    "concat": (lambda x: gg.concat([x, x], 1), lambda a: np.hstack([a, a])),
    "repeat": (lambda x: gg.repeat(x, (8, 12)), lambda a: np.tile(a, (2, 2))),
    "get_rows": (lambda x: gg.get_rows(x, gg.tensor([3, 0])), lambda a: a[[3, 0]]),
    "set_rows": (lambda x: gg.set_rows(x, x[:1], gg.tensor([2])), lambda a: replaced(a, 2, a[0])),
    "set": (lambda x: gg.set(x, x[3]), lambda a: replaced(a, 0, a[3])),
    "acc": (lambda x: gg.acc(x, -x[3]), lambda a: replaced(a, 0, a[0] - a[3])),
    "cpy": (lambda x: gg.cpy(x[3], x, 1), lambda a: replaced(a, 1, a[3])),
    "pad": (lambda x: gg.pad(x, [(1, 0), (2, 1)]), lambda a: np.pad(a, [(1, 0), (2, 1)])),
    "pad_reflect_1d": (lambda x: gg.pad_reflect_1d(x, 2, 1), lambda a: np.pad(a, [(0, 0), (2, 1)], "reflect")),
    "roll": (lambda x: gg.roll(x, 2, 1), lambda a: np.roll(a, 2, 1)),
    "diag": (lambda x: gg.diag(x[0]), lambda a: np.diag(a[0])),
    "tri": (gg.tri, np.tril),
    "win_part": (lambda x: gg.win_unpart(gg.win_part(x.reshape(2, 3, 4), 2), 3, 2, 2).reshape(4, 6), lambda a: a),
    "argmax": (lambda x: gg.argmax(x, -1), lambda a: a.argmax(-1)),
    "ggml's argmax": (lambda x: gg.stack([gg.argmax(row) for row in x]), lambda a: a.argmax(-1)),
    "argsort": (gg.argsort, np.argsort),
    "top_k": (lambda x: gg.top_k(x, 2), lambda a: np.argsort(-a)[:, :2]),
    "count_equal": (lambda x: gg.count_equal(x[:3], x[::-1][:3]), lambda _: 0),
    "sum_rows": (gg.sum_rows, lambda a: a.sum(-1, a.dtype, keepdims=True)),
    "cumsum": (lambda x: gg.cumsum(x, -1), lambda a: a.cumsum(-1, a.dtype)),
}


@pytest.mark.parametrize("dtype", LARGE)
@pytest.mark.parametrize("name", EXACT)
def test_large_integers_do_not_pass_through_floats(name, dtype):
    op, reference = EXACT[name]
    assert op(gg.tensor(LARGE[dtype])).numpy().tolist() == np.asarray(reference(LARGE[dtype])).tolist()


ATTENTIONS = {  # (H, N, D), (H, K, D), (N, K) -> (N, H, D)
    "soft_max": lambda q, k, *rest, **options: gg.mul_mat(
        gg.transpose(k), gg.soft_max(gg.mul_mat(k, q), *rest, **options)
    ).permute(1, 0, 2),
    "flash_attn_ext": lambda q, k, *rest, **options: gg.flash_attn_ext(q, k, k, *rest, **options),
}


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "with ALiBi and sinks"])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_wholly_masked_row_gives_zeros_and_a_gradient_of_zeros(name, extras):
    rng = np.random.default_rng(0)
    q, k = (gg.tensor(rng.standard_normal((2, rows, 8)), "f32") for rows in (3, 5))
    mask = gg.tensor(replaced(np.zeros((3, 5)), 1, -np.inf), "f16")
    options = {"max_bias": 8.0, "sinks": gg.tensor([0.5, -1.0])} if extras else {}
    y = ATTENTIONS[name](q, k, mask, **options)
    of_q, of_k = (each.numpy() for each in gg.grad(gg.sum(y), [q, k]))
    assert [bool(row.any()) for row in y.numpy()] == [True, False, True]
    assert not of_q[:, 1].any()
    assert all(np.isfinite(each).all() for each in (y.numpy(), of_q, of_k))
