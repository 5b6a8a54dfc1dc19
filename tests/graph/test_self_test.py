"""A tuned path that goes wrong on a device is not used, with a warning, and the verdict is remembered."""

import warnings
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from support import devices

import ggjit as gg
from ggjit import conformance
from ggjit.backends import get_device
from ggjit.graph import lowering, self_test
from ggjit.graph.nodes import Tuned
from ggjit.graph.self_test import level_of  # before conftest.py replaces it
from ggjit.kernels.core import probes
from ggjit.kernels.matmul import register_tiles
from ggjit.lang import tiles
from ggjit.lang.ir import Op
from ggjit.ops import matmul, paged_attention

WRONG_SHUFFLE, WRONG_DOT, WRONG_MMA, WRONG_LDMATRIX = 1, 2, 3, 4  # in cuda_shim/kernel.h


@pytest.fixture
def new_driver(monkeypatch, request):
    """Gives a device a driver that it has no verdicts for. Its compiled kernels are kept."""

    def install(name, version=request.node.name):
        monkeypatch.setattr(get_device(devices.need(name)), "driver_version", version)
        monkeypatch.setattr(self_test, "_verdicts", {})

    return install


@pytest.fixture
def shim():
    shim = devices.shim()
    yield shim
    shim.fault = 0


def checked_matmul(device, tokens=5):
    """Checks a matmul, and returns the warnings that came with it."""
    random = np.random.default_rng(0)
    w, x = gg.tensor(random.standard_normal((37, 96)), "q4_0"), random.integers(-127, 128, (tokens, 96))
    x[:, ::32] = 127  # so that int8 holds them
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = gg.mul_mat(w.to(device), gg.tensor(x, "f32", device)).numpy()
    np.testing.assert_allclose(y, x @ w.numpy().T, atol=2e-3)
    return [str(each.message) for each in caught if each.category is RuntimeWarning]


def test_a_sound_device_keeps_all_that_it_has(gpu, new_driver):
    new_driver(gpu)
    device = get_device(gpu)
    with warnings.catch_warnings(action="error"):
        assert self_test.verified_caps(device, device.caps, None, False) == device.caps


@pytest.mark.parametrize(
    ("fault", "subject", "tokens"),
    [
        (WRONG_MMA, "matrix tiles", 5),
        (WRONG_LDMATRIX, "matrix tiles", 5),
        pytest.param(WRONG_DOT, "packed dot products", 1, marks=[pytest.mark.exhaustive, pytest.mark.slow]),
        pytest.param(WRONG_SHUFFLE, "subgroups", 5, marks=[pytest.mark.exhaustive, pytest.mark.slow]),
    ],
)
def test_a_wrong_instruction_is_not_used(shim, new_driver, fault, subject, tokens):
    new_driver("cuda")
    shim.fault = fault
    (message,) = checked_matmul("cuda", tokens)
    assert subject in message
    assert checked_matmul("cuda", tokens) == []


def test_without_its_self_test_a_wrong_instruction_would_show(shim):
    checked_matmul("cuda")
    shim.fault = WRONG_MMA
    with pytest.raises(AssertionError, match="Mismatched"):
        checked_matmul("cuda")


def test_a_verdict_lasts_as_long_as_the_driver(shim, new_driver, monkeypatch):
    new_driver("cuda", "faulty")
    shim.fault = WRONG_MMA
    assert checked_matmul("cuda")
    shim.fault = 0
    with monkeypatch.context() as patch:
        patch.delattr(probes, "run")
        new_driver("cuda", "faulty")  # as in a new process
        assert checked_matmul("cuda")
    new_driver("cuda", "mended")
    assert checked_matmul("cuda") == []


@pytest.fixture
def real_self_tests(monkeypatch):
    """Kernels are traced afresh, since a test may have altered what they are traced from."""
    monkeypatch.setattr(self_test, "level_of", level_of)
    monkeypatch.setattr(lowering, "_build", lowering._build.__wrapped__)
    monkeypatch.setattr(lowering, "cached_kernel", lambda spec, trace: trace())


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_wrong_schedule_of_tiles_is_not_used(shim, new_driver, real_self_tests, monkeypatch):
    new_driver("cuda")
    monkeypatch.setattr(tiles, "BIAS", tiles.BIAS + 1024)
    (message,) = checked_matmul("cuda")
    assert "q4_0 matrices on matrix tiles" in message
    assert (
        self_test._verdicts["cuda", "matmuls with repacked q4_0 matrices on matrix tiles"] == self_test.Level.WORKGROUPS
    )


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_wrong_schedule_of_workgroups_is_not_used(new_driver, real_self_tests, monkeypatch):
    new_driver("webgpu")
    device = get_device("webgpu")
    monkeypatch.setattr(device, "_info", replace(device.info(), kind="discrete"))
    weight_words = register_tiles.weight_words

    def misplacing_codes(*arguments):
        codes, *scales = weight_words(*arguments)
        return codes[::-1], *scales

    monkeypatch.setattr(register_tiles, "weight_words", misplacing_codes)
    (message,) = checked_matmul("webgpu", 20)
    assert "matmuls with repacked q4_0 matrices" in message


@pytest.mark.parametrize(("wrong", "verdict"), [([], 1), ([1], 0), ([0], 1), ([0, 1], None)])
def test_a_fault_that_the_portable_kernel_shares_is_found_by_the_cpu(new_driver, monkeypatch, wrong, verdict):
    new_driver("webgpu")
    device, workgroups = get_device("webgpu"), self_test.Level.WORKGROUPS
    monkeypatch.setattr(device, "_info", replace(device.info(), kind="discrete"))

    def problem(on):
        return np.ones((2, 2)) + (on is device and level_of(on, tuned, workgroups) in wrong)

    tuned = Tuned("sums", problem)
    refusal = pytest.raises(gg.DeviceError, match="wrong results for sums")
    with warnings.catch_warnings(action="ignore"), refusal if verdict is None else nullcontext():
        assert level_of(device, tuned, workgroups) == verdict


def test_a_device_that_flushes_small_halves_converts_them_in_software(new_driver, monkeypatch):
    new_driver(name := "webgpu/workgroup=16/no-64")
    from ggjit.backends.webgpu.render import Renderer

    flushing = "select(unpack2x16float({0}).x, 0.0, ({0} & 0x7C00u) == 0u)"
    monkeypatch.setitem(Renderer.CALLS, Op.FROM_HALF, flushing)
    halves = np.array([3e-6, -1.5], np.float16)
    with pytest.warns(RuntimeWarning, match="conversions from f16"):
        assert gg.tensor(halves, "f16", name).astype("f32").numpy().tolist() == halves.tolist()


def test_fast_math_breaks_only_kernels_that_were_not_built_for_it():
    for declared in (True, False):
        device = get_device(devices.fast_math(declared))
        assert probes.run(probes.arithmetic, device, device.caps).any() != declared


def test_the_cases_that_fast_math_has_broken():
    cases = [case for op in ("hardsigmoid", "sin", "exp") for case in conformance.select(op=op)[:1]]
    cases += [case for case in conformance.select(conformance.Level.QUICK, "norm") if case.note == "a large mean"]
    assert [each.failure for each in conformance.sweep(devices.fast_math(), cases)] == [None] * 4


@pytest.mark.exhaustive
def test_sound_schedules_pass_their_self_tests(gpu, new_driver, real_self_tests, monkeypatch):
    new_driver(gpu)
    device, named = get_device(gpu), gg.dtypes.dtype
    monkeypatch.setattr(device, "_info", replace(device.info(), kind="discrete"))
    best = self_test.Level.MATRICES if "matrix" in device.caps.features else self_test.Level.WORKGROUPS
    for tuned in (
        matmul.quantize_self_test(16),
        matmul.matmul_self_test(named("q4_k"), packed=True, routed=False),
        matmul.matmul_self_test(named("mxfp4"), packed=True, routed=True),
        matmul.matmul_self_test(named("bf16"), packed=False, routed=False),
        matmul.matmul_self_test(named("i8"), packed=False, routed=True),
        paged_attention.self_test(32, 3, named("f16")),
        paged_attention.self_test(32, 3, named("q8_0")),
    ):
        with warnings.catch_warnings(action="error"):
            assert level_of(device, tuned, best) == best
