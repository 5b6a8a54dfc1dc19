"""Processors with efficiency cores, simulated by the time that a run takes on each count of threads."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from ggjit import lang
from ggjit.backends import Launch
from ggjit.backends.cpu import CpuDevice
from ggjit.backends.cpu.target import host
from ggjit.backends.cpu.thread_tuner import ThreadTuner
from ggjit.system import machine


def choices(seconds, runs, noise=lambda run: 1):
    tuner, chosen = ThreadTuner(sorted(seconds)), []
    for run in range(runs):
        chosen.append(tuner.threads)
        tuner.record(seconds[tuner.threads] * noise(run))
    return chosen


@pytest.mark.parametrize(
    ("seconds", "best"),
    [
        ({8: 0.010, 24: 0.013}, 8),
        ({8: 0.0101, 24: 0.010}, 8),  # too small a gain
        ({4: 0.014, 10: 0.010}, 10),
        ({1: 0.05, 4: 0.02, 8: 0.03}, 4),
        ({2: 0.01, 6: 0.02, 12: 0.03}, 2),
    ],
)
def test_the_fewest_threads_that_are_as_fast_as_any_do_nearly_all_runs(seconds, best):
    chosen = choices(seconds, 2000, lambda run: 10 if run % 9 == 0 else 1)
    assert chosen[30] == best
    assert chosen.count(best) > 0.96 * len(chosen)


def test_a_long_prompt_spends_two_passes_on_trying_fewer_threads():
    assert choices({6: 0.8, 14: 0.6, 16: 0.45}, 50) == [16] * 7 + [14] * 2 + [16] * 41


def test_a_noisy_moment_is_soon_corrected():
    chosen = choices({4: 0.014, 10: 0.010}, 300, lambda run: 3 if run < 7 else 1)
    assert (chosen[20], set(chosen[100:])) == (4, {10})


def test_each_size_of_batch_gets_its_own_count_and_an_explicit_one_is_obeyed(monkeypatch):
    def run(size, table, steps, profile, threads=None):
        used.append(threads or size)
        return seconds.get((recording._steps[0, 2], used[-1]), 1)

    used, seconds = [], {(1, 8): 0.010, (1, 24): 0.012, (256, 8): 0.5, (256, 24): 0.3}  # by tasks and threads
    monkeypatch.setattr(machine, "thread_counts", lambda: [8, 24])
    monkeypatch.setattr("ggjit.backends.cpu.runtime.pool", lambda size: SimpleNamespace(run=partial(run, size)))
    cpu = CpuDevice(host())
    monkeypatch.setattr(cpu, "compile", lambda _: 0)
    recording = cpu.record([Launch(lang.build("idle", cpu.caps, lambda: lang.tasks(1)), (), (), 0)])
    for tokens in [256, 1] * 20:
        recording.run([], np.array([tokens]))
    assert used[-4:] == [24, 8] * 2
    for threads in (24, 3):
        recording.run([], np.array([1]), threads)
        assert used[-1] == threads
