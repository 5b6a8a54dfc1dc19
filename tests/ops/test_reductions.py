import re

import numpy as np
import pytest

import ggjit as gg
from ggjit import ArgumentError, DTypeError, ShapeError


def ones(*shape, dtype="f32"):
    return gg.tensor(np.ones(shape), dtype)


ERRORS = [
    (lambda: gg.argmax(ones(0)), ShapeError, "empty"),
    (lambda: gg.argsort(ones(2), "up"), ArgumentError, "'up'"),
    (lambda: gg.top_k(ones(2, 3), 4), ShapeError, "4 elements"),
    (lambda: gg.count_equal(ones(2), ones(1)), ShapeError, "(2,) and (1,)"),
    (lambda: gg.top_k_mask(ones(2, 8), ones(3, 2, dtype="i32")), ShapeError, "do not divide"),
    (lambda: gg.top_k_mask(ones(8), ones(2)), DTypeError, "integer"),
    (lambda: gg.group_norm(ones(2, 2, 2), 0, 1e-5), ArgumentError, "one group"),
    (lambda: gg.soft_max(ones(2, 3), max_bias=8), ArgumentError, "mask"),
    (lambda: gg.soft_max(ones(4, 3), ones(2, 3)), ShapeError, "(2, 3)"),
    (lambda: gg.soft_max(ones(4, 2, 3), sinks=ones(2)), ShapeError, "4 head"),
    (lambda: gg.cross_entropy_loss(ones(2, 3), ones(2)), ShapeError, "(2,)"),
    (lambda: gg.opt_step_sgd(ones(32, dtype="q8_0"), ones(32)), DTypeError, "q8_0"),
    (lambda: gg.opt_step_sgd(ones(2), ones(2), ones(2)), ShapeError, "alpha"),
    (lambda: gg.opt_step_adamw(*[ones(2)] * 4, 0), ArgumentError, "from 1"),
    (lambda: gg.opt_step_adamw(*[ones(2)] * 4, 1, beta2=1), ArgumentError, "below 1"),
]


@pytest.mark.parametrize(("act", "error", "words"), ERRORS, ids=[words for _, _, words in ERRORS])
def test_bad_input_is_named(act, error, words):
    with pytest.raises(error, match=re.escape(words)):
        act()


def test_rows_of_a_varying_length():
    def fn(x):
        running = gg.cumsum(x, -1)
        with pytest.warns(UserWarning, match="each row, as in ggml"):
            best = gg.argmax(x)
        return gg.argsort(x), running, best, gg.grad(gg.sum(running), [x])[0]

    step = gg.compile(fn, dynamic={0: {1: gg.dim("n", 1000)}})
    for size in (1, 300, 777):
        x = np.random.default_rng(size).permutation(2 * size).reshape(2, size).astype(np.float32)
        wanted = np.argsort(x), np.cumsum(x, 1), np.argmax(x, 1), np.tile(np.arange(size, 0, -1), (2, 1))
        for found, expected in zip(step(gg.tensor(x)), wanted, strict=True):
            np.testing.assert_array_equal(found, expected)


def test_a_bias_gradient_is_summed_down_the_columns():
    x, bias = ones(4, 8, 16), ones(16)
    (gradient,) = gg.grad(gg.sum((x + bias) * x), [bias])
    assert gg.Program(gradient).kernels.count("sum_columns") == 1
    assert gradient.numpy().tolist() == [32] * 16


def test_a_donated_step_is_in_place_and_traced_once():
    traces = []

    def fn(state, count, rate):
        traces.append(count)
        a, m, v = state
        (gradient,) = gg.grad(gg.sum(a * a), [a])
        return gg.opt_step_adamw(a, gradient, m, v, count, rate)

    step, eager = gg.compile(fn, donate="state"), (ones(3, 5), ones(3, 5) * 0, ones(3, 5) * 0)
    state = tuple(map(gg.tensor, eager))
    buffers = [x._ref.node.storage.buffer for x in state]
    for count, rate in ((1, 0.5), (2, 0.125)):
        state = step(state, gg.tensor(count), gg.tensor(rate))
        eager = gg.opt_step_adamw(eager[0], 2 * eager[0], *eager[1:], count, rate)
    assert len(traces) == 1
    assert [x._ref.node.storage.buffer for x in state] == buffers
    np.testing.assert_allclose([x.numpy() for x in state], [x.numpy() for x in eager], 1e-6)


def test_a_step_leaves_its_operand_and_has_no_history():
    a = ones(4)
    stepped = gg.opt_step_sgd(a, a, 0.25)
    assert gg.grad(gg.sum(stepped), [a])[0].numpy().tolist() == [0] * 4
    assert (stepped.numpy().tolist(), a.numpy().tolist()) == ([0.75] * 4, [1] * 4)
