"""Forks, exits, signals and limits. support/hazards.py has what each process does."""

import ast
import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import hazards, scripted, tiny

import ggjit as gg
from ggjit.backends import get_device

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


def long(test):
    return pytest.mark.exhaustive(pytest.mark.slow(test))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("untied"), config=scripted.LONG)


def test_a_forked_child_uses_its_parents_model_and_stream(folder):
    assert hazards.run(hazards.forking_a_pool, folder) == "(True, 0)"


@long
def test_a_child_works_though_other_threads_were_generating_and_compiling(folder):
    assert hazards.run(hazards.forking_amid_work, folder) == "([0, 0, 0, 0, 0, 0], True)"


@pytest.mark.exhaustive
def test_a_child_is_refused_the_gpu_and_exits_well(gpu):
    assert hazards.run(hazards.forking_with_a_gpu, device=gpu) == "([0, 0, 0], 2.0)"


@long
def test_the_exit_amid_threads_that_compute_and_compile(device):
    assert hazards.run(hazards.leaving_threads_at_work, device=device) == "left"


@pytest.mark.exhaustive
def test_the_exit_amid_unfinished_requests(folder, device):
    assert hazards.run(hazards.leaving_requests_unfinished, folder, device) == "left"


@pytest.mark.exhaustive
def test_ctrl_c_at_any_moment_spoils_no_later_result(device):
    assert hazards.run(hazards.interrupting, device=device) == "{1048576.0}"


def test_a_signal_handler_computes_and_closes_and_never_waits_for_itself(folder):
    ending, outcomes = ast.literal_eval(hazards.run(hazards.using_from_a_signal_handler, folder))
    assert ending == "ArgumentError"
    assert set(outcomes) - {"ArgumentError"} == {"2.0", "3"}


@long
def test_each_cap_on_memory_is_an_error_until_one_is_enough(folder):
    assert hazards.run(hazards.running_out_of_address_space, folder) == "[12, 0]"


def assert_no_growth(report, kilobytes):
    growth = ast.literal_eval(report)
    assert growth.pop("kilobytes") < kilobytes
    assert growth.pop("objects") < 100
    assert growth.pop("mappings") < 10  # the C library's heaps come and go
    assert set(growth.values()) == {0}, growth


@long
def test_loading_and_closing_a_hundred_times_leaks_nothing(folder):
    assert_no_growth(hazards.run(hazards.loading_and_closing, folder), 4096)


@pytest.mark.exhaustive
@pytest.mark.parametrize("split", ["", "cpu,"])
def test_loading_and_closing_on_a_gpu_leaks_nothing(folder, gpu, split):
    assert_no_growth(hazards.run(hazards.loading_and_closing, folder, split + gpu, TIMES="15"), 16384)


@pytest.mark.exhaustive
def test_small_graphs_leak_nothing(device):
    assert_no_growth(hazards.run(hazards.making_small_graphs, device=device), 2048)


def test_without_threads_a_model_is_slower_and_asyncio_is_refused(folder, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async def read():
        return await anext(model.stream(hazards.PROMPT))

    with gg.load(folder, device="cpu", threads=1) as model:
        expected = model.logits(hazards.PROMPT)
    monkeypatch.setattr("ggjit.backends.cpu.pool._pools", {})
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with gg.load(folder, device="cpu", threads=4) as model:
        with pytest.raises(gg.DeviceError, match="would not start a thread"):
            asyncio.run(read())
        with pytest.raises(gg.OutOfMemoryError, match="start the thread"):
            model.generate("Hello", regex="a+")
        assert np.array_equal(model.logits(hazards.PROMPT), expected)
        assert model.stats().running == 0


def test_a_bare_memory_error_in_a_pass_becomes_ours_and_the_model_goes_on(folder, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    with gg.load(folder, device="cpu") as model:
        with monkeypatch.context() as patch:
            patch.setattr(get_device(), "write_indices", exhausted)
            for use in (model.logits, model.generate):
                with pytest.raises(gg.OutOfMemoryError, match="too little memory"):
                    use(hazards.PROMPT)
        assert len(model.generate(hazards.PROMPT, 3, **hazards.GREEDY).tokens) == 3


def test_closing_from_a_callback_ends_the_request(folder):
    model = gg.load(folder, device="cpu")
    with pytest.raises(gg.ArgumentError, match="the model is closed"):
        model.generate(hazards.PROMPT, logits_processor=lambda _, logits: model.close() or logits, **hazards.GREEDY)


def test_threads_that_share_a_compiled_function_each_get_their_own_results(device):
    shifted = gg.compile(lambda x: x - gg.sum(x), dynamic={0: {0: gg.dim("n", 64)}})

    def work(count):
        x = np.arange(count, dtype=np.float32)
        return all(np.array_equal(shifted(gg.tensor(x, device=device)).numpy(), x - x.sum()) for _ in range(10))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(2, 14)))
