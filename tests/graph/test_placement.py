"""Graphs that span devices."""

import random
import warnings

import numpy as np
import pytest
from support import devices

import ggjit as gg
from ggjit.backends import get_device
from ggjit.conformance import Guarded
from ggjit.conformance.cases import select
from ggjit.conformance.sweep import _attempt
from ggjit.graph import multi_device, placement
from ggjit.ops.core import cpu_fallback

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((5, 64), np.float32), RANDOM.standard_normal((64, 64), np.float32) / 8


@pytest.fixture
def crossings(monkeypatch):
    """The bytes of each move that runs."""
    seen = []
    monkeypatch.setattr(
        multi_device, "carry", lambda nbytes, *rest: (seen.append(nbytes), placement.carry(nbytes, *rest))
    )
    return seen


@pytest.fixture
def narrow(monkeypatch):
    """A device with no 64-bit arithmetic, which has not yet warned of that."""
    monkeypatch.setattr(cpu_fallback, "_warned", set())
    return devices.need("webgpu/no-64")


def test_only_activations_cross_and_each_once(gpu, crossings):
    here, there = gg.tensor(W), gg.tensor(W)

    def step(x):
        y = gg.tanh(gg.mul_mat(here, x))
        return (gg.mul_mat(there.to(gpu), y.to(gpu)) + y.to(gpu)).to("cpu") * y

    compiled = gg.compile(step, dynamic={0: {0: gg.dim("tokens", 8)}})
    for rows in (2, 5, 0, 1):
        crossings.clear()
        y, result = np.tanh(X[:rows] @ W.T), compiled(gg.tensor(X[:rows]))
        np.testing.assert_allclose(result.numpy(), (y @ W.T + y) * y, atol=1e-4)
        assert (result.device, crossings) == ("cpu", [4 * 64 * rows] * 2)


def test_results_are_where_the_function_left_them_each_in_its_own_memory(gpu):
    first, second, third = gg.compile(lambda x: (x.to(gpu), x.to(gpu), x.T[3:9].to(gpu)))(gg.tensor(X))
    gg.compile(lambda x: gg.cpy(x + 1, x), donate=0)(first)
    np.testing.assert_array_equal(second.numpy(), X)
    np.testing.assert_array_equal(third.numpy(), X.T[3:9])
    assert (second.device, third.device) == (gpu, gpu)


def test_a_quantized_argument_crosses_whatever_its_layout(gpu):
    w, x = gg.tensor(W, "q8_0"), gg.tensor(X)
    expected = w.numpy()

    def step(w, x):
        there, cut = w.to(gpu), w[:, 3:40].to(gpu)
        return gg.mul_mat(w, x), gg.mul_mat(there, x.to(gpu)), cut.astype("f32")

    for _ in range(2):
        here, there, cut = gg.compile(step)(w, x)
        np.testing.assert_allclose(there.numpy(), X @ expected.T, atol=0.05)
        np.testing.assert_allclose(here.numpy(), there.numpy(), atol=1e-4)
        np.testing.assert_array_equal(cut.numpy(), expected[:, 3:40])


@pytest.mark.parametrize("read_later", [False, True])
def test_a_donated_buffer_is_written_in_place_unless_a_later_segment_reads_it(gpu, read_later):
    def step(table, rows):
        written = gg.set_rows(table, rows.to(gpu), gg.tensor([1, 3], device=gpu))
        back = (written.to("cpu") * 2).to(gpu)
        return written, back + table if read_later else back

    table = gg.tensor(X, device=gpu)
    buffer = table._ref.node.storage.buffer
    written, result = gg.compile(step, donate=0)(table, gg.tensor(W[:2]))
    expected = X.copy()
    expected[[1, 3]] = W[:2]
    np.testing.assert_array_equal(written.numpy(), expected)
    np.testing.assert_array_equal(result.numpy(), 2 * expected + X * read_later)
    assert (written._ref.node.storage.buffer is buffer) != read_later


def test_gradients_cross_back(gpu):
    there = gg.tensor(W, device=gpu)
    (gradient,) = gg.compile(lambda x: gg.grad(gg.sum(gg.mul_mat(there, (x * x).to(gpu))), [x]))(gg.tensor(X))
    assert gradient.device == "cpu"
    np.testing.assert_allclose(gradient.numpy(), 2 * X * W.sum(0), atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.xdist_group("webgpu")
def test_random_graphs_over_three_devices(seed):
    draw, names = random.Random(seed), ["cpu", devices.need("webgpu"), devices.need("opencl")]
    steps = [(draw.randrange(n), draw.randrange(n), draw.choice(names), draw.random() < 0.5) for n in range(2, 16)]
    kept = [15, *draw.sample(range(16), 3)]

    def graph(values, move):
        for a, b, name, subtract in steps:
            a, b = move(values[a], name), move(values[b], name)
            values.append(a - b if subtract else a + b)
        return [values[at] for at in kept]

    compiled = gg.compile(lambda *given: graph(list(given), gg.Tensor.to))
    for pair in ((X, W[:5]), (W[5:10], X)):
        results = compiled(gg.tensor(pair[0]), gg.tensor(pair[1], device=names[1]))
        for result, expected in zip(results, graph(list(pair), lambda x, _: x), strict=True):
            np.testing.assert_array_equal(result.numpy(), expected)


@pytest.mark.xdist_group("webgpu")
def test_what_a_device_cannot_compute_runs_on_the_cpu_with_one_warning(narrow, crossings):
    exact = 1 + np.arange(6) * 1e-12
    x = gg.tensor(exact, device=narrow)
    with pytest.warns(RuntimeWarning, match="webgpu/no-64 can move f64 but not compute") as warned:
        results = (x * x - x) * x, gg.compile(lambda y: (y * x - y) * y)(x)
    assert len(warned) == 1
    assert crossings == [48, 48]  # there and back, and not for each op
    for result in results:
        assert result.device == narrow
        np.testing.assert_array_equal(result.numpy(), (exact * exact - exact) * exact)


@pytest.mark.xdist_group("webgpu")
def test_strict_mode_makes_that_an_error(narrow):
    x = gg.tensor(np.ones(3), device=narrow)
    with gg.strict(), pytest.raises(gg.UnsupportedError, match="webgpu/no-64 can move f64"):
        x + x
    with pytest.warns(RuntimeWarning):
        assert (x + x).numpy().tolist() == [2, 2, 2]


@pytest.mark.xdist_group("webgpu")
def test_every_case_that_needs_64_bits_passes_by_way_of_the_cpu(narrow):
    cases = [case for case in select() if case.needs - get_device(narrow).caps.features and not case.raises]
    assert len(cases) > 20
    device = Guarded(get_device(narrow), falls_back=True)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        assert {str(case): failure for case in cases if (failure := _attempt(case, device, False))} == {}
