"""What a token costs a GPU's driver, and what happens when the driver drops work."""

import itertools
import linecache
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import devices, tiny

import ggjit as gg
from ggjit.backends import get_device

GREEDY = {"temperature": 0, "ignore_eos": True}
LAYERS = 32  # as Llama 3.1 8B has


class Driver:
    """Stands between ggjit and wgpu-native. It counts calls, and can drop some as Metal does: with no error."""

    def __init__(self, library):
        self.library, self.calls, self.dropped = library, Counter(), set()

    def drop(self, name, nth):
        self.dropped.add((name, self.calls[name] + nth))

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            return None if (name, self.calls[name]) in self.dropped else getattr(self.library, name)(*arguments)

        return call


@pytest.fixture
def commands():
    (gg.tensor([1.0], device=devices.need("webgpu")) + 1).numpy()  # the self-tests run now, and are not counted
    from ggjit.backends.webgpu import commands

    return commands


@pytest.fixture
def driver(commands, monkeypatch):
    monkeypatch.setattr("ggjit.backends.gpu.SUBMISSION_SECONDS", 1e9)  # however busy this machine is
    monkeypatch.setattr(commands, "libf", driver := Driver(commands.libf))
    monkeypatch.setattr(get_device("webgpu").commands, "_is_lost", False)  # so that it is put back
    return driver


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("deep"), "tied", layers=LAYERS)


def per_token(model, *counters):
    """What a further token adds to each counter, and its calls of Python functions."""

    def cost(tokens):
        before, calls = [each() for each in counters], Counter()
        sys.setprofile(lambda frame, event, argument: calls.update([event]))
        try:
            model.generate([5], tokens, **GREEDY)
        finally:
            sys.setprofile(None)
        return np.array([*(each() - old for each, old in zip(counters, before, strict=True)), calls["call"]])

    cost(2)
    return ((cost(3) - cost(1)) / 2).tolist()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_token_on_webgpu_is_one_submission_and_one_wait(driver, deep):
    counts = get_device("webgpu").counts
    names = ["wgpuQueueWriteBuffer", "wgpuQueueSubmit", "wgpuBufferMapAsync"]
    counters = [lambda name=name: driver.calls[name] for name in names]
    counters += [lambda name=name: counts[name] for name in ("submissions", "waits", "launches")]
    with gg.load(deep, "q4_0", "webgpu", draft_tokens=0) as model:
        writes, *found, launches, calls = per_token(model, *counters)
    assert found == [1, 1, 1, 1]
    assert writes <= 3  # the token, its position and the counter
    assert launches <= 10 * LAYERS + 16
    assert calls < 500


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_token_on_vulkan_is_one_submission_and_one_wait(deep, monkeypatch):
    monkeypatch.setattr("ggjit.backends.gpu.SUBMISSION_SECONDS", 1e9)
    vk, made = get_device(devices.need("vulkan")).gpu.vk, Counter()
    monkeypatch.setattr(vk, "call", lambda name, *args, call=vk.call: made.update([name]) or call(name, *args))
    counters = [lambda name=name: made[name] for name in ("QueueSubmit", "WaitForFences", "CmdDispatch")]
    with gg.load(deep, "q4_0", "vulkan", draft_tokens=0) as model:
        *found, calls = per_token(model, *counters)
    assert found == [1, 1, 0]
    assert calls < 500


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_token_on_cuda_is_one_graph_and_one_wait(deep):
    shim = devices.shim()
    counts = get_device("cuda").counts
    counters = [lambda name=name: getattr(shim, name) for name in ("graph_launches", "kernel_launches", "waits")]
    counters += [lambda name=name: counts[name] for name in ("submissions", "waits", "launches")]
    with gg.load(deep, "q4_0", "cuda", draft_tokens=0) as model:
        *found, launches, calls = per_token(model, *counters)
    assert found == [1, 0, 1, 1, 1]
    assert launches <= 10 * LAYERS + 16
    assert calls < 500


def chain(steps):
    """A compiled function of that many kernels, which reverses and adds 1 in each."""

    def function(x):
        for _ in range(steps):
            x = x[::-1] + 1
        return x

    return gg.compile(function)


def test_submissions_are_short_until_work_is_known_to_be_quick(driver, commands, monkeypatch):
    function, x, counts = chain(20), gg.tensor([0.0, 1.0], device="webgpu"), get_device("webgpu").counts

    def submissions():
        before = counts.copy()
        y = function(x)
        spent = counts - before
        assert (y.numpy().tolist(), spent["waits"], spent["launches"]) == ([20, 21], 1, 20)
        return spent["submissions"]

    assert [submissions(), submissions()] == [3, 1]
    monkeypatch.setattr("ggjit.backends.gpu.SUBMISSION_SECONDS", 1e-9)
    assert submissions() == 20


def test_repeated_work_is_encoded_while_the_device_runs(driver, tmp_path, monkeypatch):
    own, seen = get_device("webgpu").commands, []
    for name in ("_encode", "_queue", "_read"):
        method = getattr(own, name)
        monkeypatch.setattr(own, name, lambda *given, n=name, f=method: seen.append(n) or f(*given))
    with gg.load(tiny.build(tmp_path, "tied"), "q4_0", "webgpu", draft_tokens=0) as model:
        model.generate([5], 6, **GREEDY)
    assert seen[-6:] == ["_queue", "_encode", "_read"] * 2


@pytest.mark.parametrize("blocks", [True, False])  # on Metal it does not
@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_compute_pass_that_is_dropped_is_an_error(driver, commands, monkeypatch, nth, blocks):
    """Metal runs the writes, the compute pass and the copies of a submission as separate command buffers."""
    function, x = chain(20), gg.tensor([0.0, 1.0], device="webgpu")
    (encode, *rest), passes = commands._native(), []

    def ending_early(*arguments):  # it is called for a pass's dispatches, and then for its counter
        passes.append(None)
        if len(passes) not in (2 * nth - 1, 2 * nth):
            encode(*arguments)

    monkeypatch.setattr(commands, "_native", lambda: (ending_early, *rest))
    monkeypatch.setattr(get_device("webgpu").commands, "blocks", blocks)
    with pytest.raises(gg.DeviceError, match="ended webgpu's work before it was done"):
        function(x)
    before = driver.calls["wgpuQueueSubmit"]
    assert function(x).numpy().tolist() == [20, 21]
    assert driver.calls["wgpuQueueSubmit"] - before == 20 + 1  # a kernel at a time, and the read


def test_a_model_is_right_after_a_dropped_pass(driver, commands, tmp_path, monkeypatch):
    with gg.load(tiny.build(tmp_path, "tied"), "q4_0", "webgpu", draft_tokens=0, cache_ram=0) as model:
        expected = model.generate(tiny.IDS[:9], 6, **GREEDY).tokens
    with gg.load(tmp_path, "q4_0", "webgpu", draft_tokens=0) as model:
        native, stream = commands._native(), model.stream(tiny.IDS[:9], 6, **GREEDY)
        next(stream)
        with monkeypatch.context() as patch:
            patch.setattr(commands, "_native", lambda: (lambda *_: None, *native[1:]))
            with pytest.raises(gg.DeviceError, match="before it was done"):
                list(stream)
        assert model.generate(tiny.IDS[:9], 6, **GREEDY).tokens == expected


@pytest.mark.parametrize("name", ["wgpuQueueSubmit", "wgpuQueueWriteBuffer"])
def test_a_device_that_drops_data_is_lost_for_good(driver, name):
    x = gg.tensor([1.0], device="webgpu")
    assert x.item() == 1
    driver.drop(name, 1)
    for _ in range(2):
        with pytest.raises(gg.DeviceError, match="nothing there can be trusted; restart"):
            x.item()


def test_a_freed_tensor_is_not_kept_by_the_function_that_read_it(commands):
    function, x = chain(1), gg.tensor([0.0, 1.0], device="webgpu")
    function(x)
    (segment,) = x._ref.node.storage.buffer.segments
    del x
    with pytest.raises(commands.wgpu.GPUValidationError, match="destroyed"):
        get_device("webgpu").commands.write(segment, 0, np.zeros(1, np.uint32))
    assert function(gg.tensor([2.0, 3.0], device="webgpu")).numpy().tolist() == [4, 3]


def test_runs_that_are_put_off_keep_their_order_and_their_errors(gpu):
    device, double = get_device(gpu), gg.compile(lambda x: x + x)
    x, rows = gg.tensor([1.0], device=gpu), gg.compile(gg.get_rows)
    assert device.together(lambda: double(double(double(x)))).item() == 8
    with pytest.raises(gg.RangeError, match="index 3"):
        device.together(lambda: double(rows(x[None], gg.tensor([3], "i32", gpu))))
    assert rows(x[None], gg.tensor([0], "i32", gpu)).item() == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["webgpu", "vulkan", "opencl", "cuda"])
def test_threads_load_run_and_close_models_on_one_device(name, tmp_path):
    folder, name, interval = tiny.build(tmp_path, "tied"), devices.need(name), sys.getswitchinterval()

    def work(number):
        with gg.load(folder, "q4_0", name, gpu_layers=1 if number % 2 else -1, draft_tokens=0) as model:
            return model.generate(tiny.IDS[number : number + 5], 8, **GREEDY).tokens

    expected = [work(number) for number in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(work, [0, 1, 2, 3] * 2)) == expected * 2
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", ["webgpu", "vulkan", "cuda"])
def test_ctrl_c_at_any_line_of_a_run_leaves_the_device_right(name):
    device, function = get_device(devices.need(name)), chain(2)
    inputs = [gg.tensor([n, 10.0], device=name) for n in range(2)]

    def run(n):
        return device.together(lambda: function(inputs[n]).numpy().tolist())

    def interrupt(frame, event, argument):
        nonlocal left
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        # Left out: the lines that release a lock or a context, where a trace can raise but a signal seldom does.
        if event == "line" and frame.f_code.co_name not in ("driver", "together") and not line.startswith("with "):
            left -= 1
            if left == 0:
                raise KeyboardInterrupt
        watched = "/ggjit/backends/" in frame.f_code.co_filename and frame.f_code.co_name not in (
            "_destroy",
            "_release",
            "_when_idle",
            "free",
        )
        return interrupt if watched else None

    assert run(1) == [3, 12]
    for line in itertools.count(1):
        left, previous = line, sys.gettrace()
        sys.settrace(interrupt)
        try:
            run(0)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        assert [run(0), run(1)] == [[2, 12], [3, 12]]
        if left > 0:
            break
    assert line > 50
