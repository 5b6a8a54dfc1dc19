import gc
import os
import sys
from pathlib import Path

import pytest
from support import cuda_shim, devices, scripted, tiny

import ggjit as gg


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """A kernel cache for the tests and the processes that they start. The user's is never touched.

    It is empty, unless GGJIT_TEST_CACHE_DIR names one that several runs share.
    """
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernel-cache"  # one for all workers
    folder = Path(os.environ.get("GGJIT_TEST_CACHE_DIR", folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # else each of those processes compiles all of ggjit
        patch.setenv("GGJIT_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def schedules_on_trust():
    """A schedule that stepped aside would hide its fault from the tests. tests/graph/test_trials.py undoes this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ggjit.graph.self_test.level_of", lambda device, tuned, best: best)
        yield


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="run the tests that take a device on this one; may be repeated")
    parser.addoption(
        "--exhaustive", action="store_true", help="add the long tests, every conformance case on GPUs among them"
    )


def pytest_configure(config):
    sys.dont_write_bytecode = False  # else each worker of each run rewrites every test's assertions
    gc.set_threshold(50_000)  # with the default, a tenth of the time goes to the collector
    if not config.getoption("exhaustive"):  # compiling is most of the time that the emulators take
        os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
        cuda_shim.FURTHER_ARCHITECTURES.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if name := params.get("device") or params.get("gpu"):
            item.add_marker("on_device")
            if name != "cpu":  # one process for each, so that its kernels are compiled once
                item.add_marker(pytest.mark.xdist_group(name))
    if not config.getoption("exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # modules and tests last to the end, so no later collection need visit them


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("device") or devices.DEFAULT
    for fixture, its_names in (("device", names), ("gpu", [name for name in names if name != "cpu"])):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, its_names, indirect=True)


@pytest.fixture
def own_kernel_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def device(request):
    return devices.need(request.param)


@pytest.fixture
def gpu(request):
    return devices.need(request.param)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("untied"), config=scripted.LONG)


@pytest.fixture
def model(folder):
    with gg.load(folder, device="cpu") as model:
        yield model


@pytest.fixture
def saying(tmp_path):
    """Loads a model that follows a newline with the given text."""
    return lambda answer, **options: gg.load(scripted.build(tmp_path, answer), device="cpu", **options)
