import linecache
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from ggjit import lang
from ggjit.backends import Launch, get_device
from ggjit.backends.cpu.pool import pool


def mixing():
    """Each task reads another's result of the step before, so a step that starts early, or a task run twice, shows."""
    count, size = lang.param(0, lang.I64), lang.param(1, lang.I64)
    task, out = lang.tasks(count), lang.argument(0, constant=False)
    earlier = lang.argument(1).load(lang.U32, (task * 7 + 1) % size * 4)
    out.store(task * 4, out.load(lang.U32, task * 4) + earlier * 3 + 1)


@pytest.mark.parametrize("threads", [1, 2, 3, 9])
def test_each_task_runs_once_and_steps_run_in_order(threads):
    cpu, size, repeats = get_device(), 300, 40
    kernel, buffers = lang.build("mixing", cpu.caps, mixing), [cpu.upload(np.zeros(4 * size, np.uint8)) for _ in "ab"]
    counts = np.random.default_rng(threads).choice([0, 1, 2, 5, 17, 100, size], 50).tolist()
    launches = [Launch(kernel, ((n % 2, 0), (1 - n % 2, 0)), (n, len(counts)), n) for n in range(len(counts))]
    recording, expected = cpu.record(launches), np.zeros((2, size), np.uint32)
    for _ in range(repeats):
        recording.run(buffers, np.array([*counts, size]), threads)
        for n, count in enumerate(counts):
            expected[n % 2, :count] += expected[1 - n % 2, (np.arange(count) * 7 + 1) % size] * 3 + 1
    assert np.array_equal([cpu.read(buffer, 4 * size).view(np.uint32) for buffer in buffers], expected)


def test_a_profile_repeats_the_last_run_and_times_each_launch():
    cpu = get_device()
    counted, zeros = (cpu.upload(np.zeros(16, np.uint8)) for _ in "ab")
    recording = cpu.record([Launch(lang.build("mixing", cpu.caps, mixing), ((counted, 0), (zeros, 0)), (0, 0), 0)] * 2)
    recording.run([], np.array([4]))
    assert [seconds > 0 for seconds in recording.profile(repeats=3)] == [True, True]
    assert cpu.read(counted, 16).view(np.uint32).tolist() == [2 * (1 + 3)] * 4


def test_idle_workers_go_to_sleep():
    (worker,) = pool(2)._workers
    pool(2).run(0, 0)
    deadline = time.monotonic() + 30
    while "acquire" not in _line_of(worker):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _line_of(thread):
    frame = sys._current_frames()[thread.ident]
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_its_own_workers():
    script = """
import os, numpy as np, ggjit as gg
x = gg.tensor(np.ones((64, 9000), "f4"))
gg.sum(x).item()
if os.fork() == 0:
    print(gg.sum(x).item())
else:
    raise SystemExit(os.wait()[1])
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "576000.0\n")
