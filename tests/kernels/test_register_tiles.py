"""Every tiling that a race may choose gives NumPy's results, and each batch size reaches one kernel."""

from dataclasses import replace

import numpy as np
import pytest
from support import devices

import ggjit as gg
from ggjit.backends import get_device
from ggjit.conformance import Guarded
from ggjit.conformance.cases.matmul import in_f32, on_whole_numbers, whole_numbers
from ggjit.conformance.formats import BLOCKS
from ggjit.conformance.inputs import Input
from ggjit.graph import autotune
from ggjit.kernels.matmul.register_tiles import LARGE, MEDIUM, SMALL, TINY

LONG = [pytest.mark.exhaustive, pytest.mark.slow]


def floats(tiling):
    return replace(tiling, floats=True)


def check(monkeypatch, name, tiling, dtype, experts, batches, columns=None):
    device, random, packed = Guarded(get_device(devices.need(name))), np.random.default_rng(0), dtype in BLOCKS
    if not tiling.fits(device.caps):
        pytest.skip(f"{name} has no room for {tiling}")

    def forced(device, tuned, *_, **__):
        return replace(tuned, variants=replace(tuned.variants, tiling=tiling)) if tuned.variants else tuned

    monkeypatch.setattr(autotune, "fastest", forced)
    columns = columns or (max(3 * gg.dtypes.dtype(dtype).block, 96) if packed else 72)
    w, exact = Input((experts, 141, columns) if experts else (141, columns), dtype).make(random, device, False)
    n = {0: gg.dim("n", 512)}
    run = gg.compile(lambda x, ids: gg.mul_mat_id(w, x, ids) if experts else gg.mul_mat(w, x), dynamic={0: n, 1: n})
    for tokens in batches:
        x = whole_numbers(random, (tokens, columns)) if packed else random.standard_normal((tokens, columns), "f")
        ids = np.minimum(random.geometric(0.6, (tokens, 1)) - 1, max(experts - 1, 0))
        arguments = gg.tensor(x, "f32", device), gg.tensor(ids, "i32", device)
        run.program(*arguments)
        before, y = device.launches, run(*arguments)
        assert device.launches - before == 1 + packed + 2 * bool(experts)
        y = y.numpy().reshape(tokens, -1)
        for number, matrix in enumerate(exact.astype(float).reshape(-1, 141, columns)):
            expected = (on_whole_numbers if packed else in_f32)(matrix, x[ids[:, 0] == number])
            assert np.all(np.abs(y[ids[:, 0] == number] - expected.values) <= expected.slack)


@pytest.mark.parametrize(
    ("tiling", "dtype", "experts"),
    [(MEDIUM, "q4_k", 0), (floats(MEDIUM), "q6_k", 3), (LARGE, "f16", 0)],
    ids=str,
)
def test_a_tiling_serves_every_batch_size(monkeypatch, tiling, dtype, experts):
    check(monkeypatch, "webgpu", tiling, dtype, experts, (1, 2, 7, 9, 64, 65, 133))


@pytest.mark.exhaustive
@pytest.mark.parametrize("experts", [0, 3])
@pytest.mark.parametrize("tiling", [TINY, SMALL, MEDIUM, LARGE], ids=str)
@pytest.mark.parametrize(("dtype", "as_floats"), [("q2_k", False), ("q5_1", True), ("bf16", False)])
def test_every_tiling(monkeypatch, gpu, tiling, dtype, as_floats, experts):
    check(monkeypatch, gpu, replace(tiling, floats=as_floats), dtype, experts, (133,))


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("dtype", BLOCKS)
@pytest.mark.parametrize("tiling", [SMALL, floats(SMALL)], ids=str)
def test_every_format(monkeypatch, tiling, dtype):
    check(monkeypatch, "webgpu", tiling, dtype, 0, (1, 5, 37))


@pytest.mark.parametrize("name", ["webgpu", pytest.param("webgpu/workgroup=32", marks=LONG)])
def test_long_rows_are_read_in_runs(monkeypatch, name):
    check(monkeypatch, name, TINY, "q4_0", 0, (1, 5), columns=4352)


def test_the_usual_tilings_fit_the_least_that_webgpu_promises():
    least = replace(get_device(devices.need("webgpu")).caps, workgroup=256, shared_bytes=16 << 10)
    assert all(each.fits(least) for each in (SMALL, MEDIUM, LARGE, floats(SMALL), floats(MEDIUM)))
    assert not floats(LARGE).fits(least)
