"""What `grad` does around the ops' own rules, which the conformance cases hold to finite differences."""

import gc
import weakref

import numpy as np
import pytest

import ggjit as gg
from ggjit.ops.core import autograd_history

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(4, 6)).astype(np.float32), RNG.normal(size=(3, 6)).astype(np.float32)
SLOPE = 2 * (X @ W.T).T @ X  # of the sum of the squares of the product, by W


def squares(y):
    return gg.sum(y * y)


def test_reading_the_prediction_and_the_loss_first_changes_nothing():
    w = gg.tensor(W)
    y = gg.mul_mat(w, gg.tensor(X))
    y.numpy()
    loss = squares(y)
    float(loss)
    for _ in range(2):
        np.testing.assert_allclose(gg.grad(loss, [w])[0].numpy(), SLOPE, atol=1e-4)


def test_by_a_view_an_intermediate_an_unused_tensor_and_the_loss_itself():
    w, unused = gg.tensor(W.T).T, gg.tensor(X, "f16")
    y = gg.mul_mat(w, gg.tensor(X))
    loss = squares(y)
    by_w, by_y, by_unused, by_loss = gg.grad(loss, [w, y, unused, loss])
    np.testing.assert_allclose(by_w.numpy(), SLOPE, atol=1e-4)
    np.testing.assert_allclose(by_y.numpy(), 2 * X @ W.T, atol=1e-5)
    assert (by_unused.dtype, by_unused.numpy().tolist()) == ("f32", np.zeros(X.shape).tolist())
    assert by_loss.item() == 1


def test_a_copy_is_a_constant():
    w = gg.tensor(W)
    np.testing.assert_array_equal(gg.grad(gg.sum(w * gg.tensor(w)), [w])[0].numpy(), W)


def test_inside_a_compiled_function_with_a_varying_batch(device):
    def slope(w, x):
        return gg.grad(squares(gg.mul_mat(w, x)), [w])[0]

    step = gg.compile(slope, dynamic={"x": {0: gg.dim("rows", 8)}})
    for rows in (3, 1, 0):
        found = step(gg.tensor(W, device=device), gg.tensor(X[:rows], device=device)).numpy()
        np.testing.assert_allclose(found, 2 * (X[:rows] @ W.T).T @ X[:rows], atol=1e-4)


def test_a_compiled_result_is_a_constant_unless_it_depends_on_the_tensor():
    w, x = gg.tensor(W), gg.tensor(X)
    same = gg.compile(lambda x: x + 0.0)
    np.testing.assert_allclose(gg.grad(squares(gg.mul_mat(w, same(x))), [w])[0].numpy(), SLOPE, atol=1e-4)
    for y in (same(w * 2), gg.compile(lambda x: gg.mul_mat(w, x))(x)):
        with pytest.raises(gg.UnsupportedError, match=r"call gg\.grad inside"):
            gg.grad(squares(y), [w])


def test_what_has_no_gradient_is_named():
    w = gg.tensor(np.ones((2, 4, 32), np.float32))
    with pytest.raises(gg.UnsupportedError, match="mul_mat_id"):
        gg.grad(gg.sum(gg.mul_mat_id(w, w[0], gg.tensor([[0]] * 4))), [w])
    with pytest.raises(gg.UnsupportedError, match="through grad"):
        gg.grad(squares(gg.grad(squares(w), [w])[0]), [w])
    with pytest.raises(gg.UnsupportedError, match="astype to q8_0"):
        gg.grad(gg.sum(w.astype("q8_0")), [w])
    with pytest.raises(gg.ShapeError, match="one element"):
        gg.grad(w, [w])
    with pytest.raises(gg.DTypeError, match="i32"):
        gg.grad(gg.sum(w), [gg.tensor([1])])
    with pytest.raises(gg.DTypeError, match="ndarray"):
        gg.grad(gg.sum(w), {"w": W})


def test_a_long_loop_of_plain_descent_follows_numpy_and_frees_its_past():
    w, x, buffers, wanted = gg.tensor(W), gg.tensor(X), [], W
    for _ in range(5 * autograd_history.READS):
        loss = squares(gg.mul_mat(w, x))
        assert float(loss) == pytest.approx(np.sum((X @ wanted.T) ** 2), rel=1e-3)
        wanted = wanted - 0.03 * 2 * (X @ wanted.T).T @ X
        buffers.append(weakref.ref(gg.graph.realize(w._ref.node).buffer))
        w = w - 0.03 * gg.grad(loss, [w])[0]
    gc.collect()
    assert sum(buffer() is not None for buffer in buffers) <= autograd_history.READS + autograd_history.SWEEP + 2


def test_large_tensors_are_forgotten_sooner_and_that_is_an_error(monkeypatch):
    monkeypatch.setattr(autograd_history, "BYTES", 0)
    y = w = gg.tensor(W)
    for _ in range(2):
        y = y * y
        y.numpy()
    np.testing.assert_allclose(gg.grad(gg.sum(y), [w])[0].numpy(), 4 * W**3, rtol=1e-5)
    y = y * y
    y.numpy()
    with pytest.raises(gg.ArgumentError, match="forgotten"):
        gg.grad(gg.sum(y), [w])


def test_a_prediction_that_was_read_holds_no_activations():
    x = gg.tensor(X)
    buffer = weakref.ref(gg.graph.realize(x._ref.node).buffer)
    best = gg.argmax(gg.mul_mat(gg.tensor(W), x), -1)
    del x
    np.testing.assert_array_equal(best.numpy(), (X @ W.T).argmax(-1))
    gc.collect()
    assert buffer() is None


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (gg.mul_mat, [(4, 0), (2, 3, 0)]),
        (gg.mul_mat, [(0, 6), (3, 6)]),
        (gg.out_prod, [(0, 4), (0, 3)]),
        (gg.conv_2d_dw, [(0, 1, 2, 2), (1, 0, 4, 4)]),
    ],
)
def test_an_empty_axis_gives_zeros(op, shapes):
    xs = [gg.tensor(np.ones(shape, np.float32)) for shape in shapes]
    for found, shape in zip(gg.grad(gg.sum(op(*xs)), xs), shapes, strict=True):
        np.testing.assert_array_equal(found.numpy(), np.zeros(shape, np.float32), strict=True)


def test_an_f64_loss_is_differentiated_in_f64():
    x = gg.tensor(np.ones(2))
    assert gg.grad(gg.sum(x / 3), [x])[0].numpy().tolist() == [1 / 3, 1 / 3]
    assert gg.grad(x[0] * 0.1, [x])[0].numpy().tolist() == [0.1, 0.0]


def test_results_that_are_collected_do_not_each_hold_their_inputs(monkeypatch):
    monkeypatch.setattr(autograd_history, "BYTES", 3 << 20)
    results, buffers = [], []
    for _ in range(12):
        x = gg.tensor(np.ones(1 << 18, np.float32))
        buffers.append(weakref.ref(gg.graph.realize(x._ref.node).buffer))
        results.append(squares(x))
        assert float(results[-1]) == 1 << 18
    assert sum(buffer() is not None for buffer in buffers) <= 5


def test_gradients_have_the_form_of_the_tree_that_asks_for_them():
    def step(tree):
        gradients = gg.grad(gg.sum(tree["w"] * tree["layers"][0][0]), tree)
        return gg.tree_map(lambda x, g: x - g, tree, gradients)

    tree = {"w": gg.tensor([1.0, 2.0]), "layers": [(gg.tensor(5.0), gg.tensor([7.0]))], "bias": None}
    for run in (step, gg.compile(step)):
        found = gg.tree_map(lambda x: x.numpy().tolist(), run(tree))
        assert found == {"w": [-4, -3], "layers": [(2, [7])], "bias": None}
    assert gg.grad(gg.sum(tree["w"] * 3), tree["w"]).numpy().tolist() == [3, 3]
    with pytest.raises(gg.ArgumentError, match="trees differ"):
        gg.tree_map(gg.add, tree, {"w": 1})


def test_integer_labels(device):
    logits, labels = np.random.default_rng(0).normal(0, 5, (2, 3, 21)), np.array([[0, 20, -100], [7, -100, 7]])
    logits[0, 0, 1] = -np.inf
    kept, shares = labels >= 0, np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    x = gg.tensor(logits, "f32", device)
    loss = gg.cross_entropy_loss(x, labels)
    np.testing.assert_allclose(loss.numpy(), -np.log(shares[kept, labels[kept]]).mean(), 1e-5)
    expected = (shares - (labels[..., None] == np.arange(21))) * kept[..., None] / 4
    np.testing.assert_allclose(gg.grad(loss, x).numpy(), expected, atol=1e-6)
    for bad in (21, -1):
        with pytest.raises(gg.RangeError, match=f"index {bad} "):
            gg.cross_entropy_loss(x, np.full((2, 3), bad)).numpy()
