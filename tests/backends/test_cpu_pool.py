import ctypes
import linecache
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ggjit import lang
from ggjit.backends import Launch, get_device
from ggjit.backends.cpu.pool import TUNING, Pool, _runner, pool, runner_text
from ggjit.backends.cpu.render import SCRATCH_BYTES
from ggjit.backends.cpu.target import host
from ggjit.system import machine


def mixing():
    """Each task reads another's result of the step before, so a step that starts early, or a task run twice, shows."""
    count, size = lang.param(0, lang.I64), lang.param(1, lang.I64)
    task, out = lang.tasks(count), lang.argument(0, constant=False)
    earlier = lang.argument(1).load(lang.U32, (task * 7 + 1) % size * 4)
    out.store(task * 4, out.load(lang.U32, task * 4) + earlier * 3 + 1)


@pytest.mark.parametrize("threads", [1, 2, 3, 9, 48, 64])
def test_each_task_runs_once_and_steps_run_in_order(threads, monkeypatch):
    monkeypatch.setattr(machine, "cpu_quota", lambda: None)
    cpu, size, repeats = get_device(), 300, 40 if threads < 48 else 8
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


@pytest.mark.parametrize("present", [(), range(8, 48, 3)])
def test_a_large_pool_finishes_whichever_of_its_workers_come(present):
    runner, runs = _runner(), []
    serve = lambda address, me, scratch: me in present and runner.serve(address, me, scratch)  # noqa: E731
    with closing(Pool(48, replace(runner, serve=serve))) as large:
        for threads, tasks in [(48, 5000), (5, 100), (20, 3), (48, 1), (9, 700)]:
            runs.clear()
            run_python(large, lambda first, end: runs.extend(range(first, end)), tasks, threads=threads)
            assert sorted(runs) == list(range(tasks))


def test_a_job_for_fewer_threads_gets_the_first_ones_and_the_others_leave():
    with closing(Pool(12)) as twelve:
        for threads in (12, 3, 10):
            together, met = threading.Barrier(threads, timeout=60), set()

            def kernel(*_, together=together, met=met):
                met.add(threading.current_thread())
                together.wait()

            run_python(twelve, kernel, threads, threads=threads)
            assert met == {threading.current_thread(), *twelve._workers[: threads - 1]}
            run_python(twelve, lambda *_, met=met: met.add(threading.current_thread()), 5000, threads=threads)
            assert len(met) == threads


TOUCH = """
declare ptr @pthread_getspecific(i64)
define internal void @touch(ptr %at, i64 %writes) {
  %counts = call ptr @pthread_getspecific(i64 KEY)
  %address = ptrtoint ptr %at to i64
  %offset = sub i64 %address, BASE
  %line = udiv i64 %offset, 128
  %count = getelementptr [2 x i64], ptr %counts, i64 %line, i64 %writes
  atomicrmw add ptr %count, i64 1 monotonic
  ret void
}
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthreads")
@pytest.mark.parametrize("threads", [48, 64])
def test_no_line_is_busy_with_dozens_of_threads(threads, monkeypatch):
    """Counts each thread's atomic reads and writes of each line."""
    monkeypatch.setitem(TUNING, "LONG_WAIT", 1 << 40)  # on a few cores every wait would be a long one
    libc, key, steps = ctypes.CDLL(None), ctypes.c_uint64(), 20
    libc.pthread_key_create(ctypes.byref(key), None)
    memory = np.frombuffer(machine.map_memory((threads + 1) * SCRATCH_BYTES, huge=False), np.uint8)
    counts = np.zeros((threads, 2 + threads // 8 * 10, 2), np.int64)  # thread, line, reads and writes
    text = re.sub(
        r"^.*(load atomic|store atomic|atomicrmw|cmpxchg) .*?ptr (%[\w.]+).*$",
        lambda found: f"call void @touch(ptr {found[2]}, i64 {int(found[1] != 'load atomic')})\n{found[0]}",
        runner_text(host()),
        flags=re.MULTILINE,
    )
    text += TOUCH.replace("KEY", str(key.value)).replace("BASE", str(memory.ctypes.data))
    names = [f"counted_{threads}_{name}" for name in ("run", "serve")]
    addresses = host().load(host().assemble(text.replace("@ggjit_", f"@counted_{threads}_")), *names)

    def counted(address, me, *arguments):
        libc.pthread_setspecific(key, ctypes.c_void_p(counts[me].ctypes.data))
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(address)(*arguments)

    runner = replace(
        _runner(),
        run=lambda *words: counted(addresses[0], 0, *words),
        serve=lambda *words: counted(addresses[1], words[1], *words),
        zeroed_memory=lambda nbytes: memory[:nbytes],
    )
    together = threading.Barrier(threads, timeout=60)  # so that every thread takes part in every step
    with closing(Pool(threads, runner)) as large:
        run_python(large, lambda *_: together.wait(), threads, steps)
    reads, writes = counts[..., 0], counts[..., 1]
    assert (writes[1:, 0].sum(), writes[0, 0]) == (0, 3)  # the settings, which all read, change only between jobs
    assert (reads[:, 1].sum(), writes[:, 1].sum()) == (0, 1 + steps * threads // 8)  # the total
    assert (reads[:, 2::10] > 0).sum(axis=0).tolist() == [8] * (threads // 8)  # the lines that are polled
    assert writes[:, 2::10].sum(axis=0).tolist() == [3 + steps] * (threads // 8)
    assert (writes[:, 3::10] > 0).sum(axis=0).max() == 8  # the groups' counts
    assert (counts[:, 2:].sum(axis=2) > 0).sum(axis=0)[np.arange(threads // 8 * 10) % 10 > 1].max() == 7 + threads // 8


def test_the_chunks_of_a_thread_that_never_comes_are_done_by_the_others():
    runs, absent = [], Pool(4, replace(_runner(), serve=lambda *_: None))
    run_python(absent, lambda first, end: runs.append(range(first, end)), 1000)
    absent.close()
    assert sorted(task for run in runs for task in run) == list(range(1000))
    assert max(map(len, runs)) <= 32  # an eighth of a thread's share
    assert len(runs[-1]) <= 8


def test_a_fast_core_takes_over_from_a_stalled_one():
    caller, done, mine, rest_done = threading.get_ident(), [], [], threading.Event()

    def kernel(first, end):
        done.extend(range(first, end))
        if len(done) == 640:
            rest_done.set()
        if threading.get_ident() == caller:
            mine.extend(range(first, end))
            assert rest_done.wait(60)

    with closing(Pool(2)) as both:
        run_python(both, kernel, 640)
    assert sorted(done) == list(range(640))
    assert len(mine) <= 40


def run_python(workers, kernel, tasks, steps=1, threads=None):
    """Equal steps, whose kernel is a Python function of its first task and its end."""
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(lambda _, first, end, __: kernel(first, end))
    table = np.array([ctypes.cast(function, ctypes.c_void_p).value, 0, tasks, 0] * steps, np.int64)
    workers.run(table.ctypes.data, steps, threads=threads)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_idle_workers_leave_native_code_and_block():
    runner, entered, left = _runner(), [], []

    def serve(address, me, scratch):
        entered.append(me)
        runner.serve(address, me, scratch)
        left.append(me)

    with closing(Pool(3, replace(runner, serve=serve))) as three:
        run_python(three, lambda *_: None, 100)

        def all_blocked():
            waiting = all("acquire" in _line_of(worker) for worker in three._workers)
            return waiting and all(lock.locked() for lock in three._wakeups) and len(left) == len(entered) >= 2

        eventually(all_blocked)
        assert sorted(set(entered)) == [1, 2]
        assert len(entered) <= 4  # each worker is woken when it starts, and once for the job


def _line_of(thread):
    frame = sys._current_frames()[thread.ident]
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def test_a_long_wait_for_one_task_is_slept_through_and_the_job_ends_without_the_sleeper():
    caller, asleep, over = threading.get_ident(), threading.Event(), threading.Event()
    woken = []

    @ctypes.CFUNCTYPE(None, ctypes.c_uint32)
    def sleep(_):
        if threading.get_ident() != caller and began.is_set():
            asleep.set()
            woken.append(over.wait(30))

    def kernel(*_):
        began.set()
        slept.append(asleep.wait(30))

    def serve(*arguments):
        began.wait(30)  # so that the one task is the caller's
        _runner().serve(*arguments)

    began, slept = threading.Event(), []
    functions = _runner().waiting_functions[0], ctypes.cast(sleep, ctypes.c_void_p).value
    with closing(Pool(2, replace(_runner(), serve=serve, waiting_functions=functions))) as both:
        run_python(both, kernel, 1)
        over.set()
    assert slept == [True]
    assert all(woken)


def test_no_more_threads_start_than_a_quota_can_pay_for(monkeypatch):
    monkeypatch.setattr(machine, "cpu_quota", lambda: 2)
    monkeypatch.setattr("ggjit.backends.cpu.pool._pools", {})
    with closing(pool(4)) as four:
        assert (four.threads, len(four._workers), pool(1).threads) == (2, 1, 1)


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
