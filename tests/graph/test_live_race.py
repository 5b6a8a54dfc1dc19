"""The race among CPU kernels, on a simulated processor whose kernels take the times that a test gives them."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import tiny

import ggjit as gg
from ggjit.backends import Launch, get_device
from ggjit.errors import DeviceError, OutOfMemoryError
from ggjit.graph import live_race
from ggjit.graph.lowering import Rivals

PASS, COMPILING = 0.02, 0.3  # seconds
pytestmark = pytest.mark.usefixtures("own_kernel_cache")


class Kernel:
    def __init__(self, shape, name):
        self.name, self.digest = name, f"{shape} {name}"


class Process:
    """A program of two shapes of kernel in `layers` layers. `compiled` is the machine's cache of kernels."""

    def __init__(self, monkeypatch, times, compiled, layers=8, noise=0.05, seed=0, least_size=1):
        self.times, self.compiled, self.noise, self.random = times, compiled, noise, np.random.default_rng(seed)
        self.clock, self.compiling, self.slowdown = 0.0, 0.0, lambda: 1.0
        self.ticks = [0]
        monkeypatch.setattr(live_race, "perf_counter", lambda: self.clock)
        kernels = {shape: {name: Kernel(shape, name) for name in times} for shape in ("wide", "narrow")}
        rivals = {
            own["default"]: Rivals("products", list(times), lambda name, own=own: self.compile(own[name]), least_size)
            for own in kernels.values()
        }
        self.launches = [Launch(kernel, (), (), 0) for _ in range(layers) for kernel in rivals]
        device = SimpleNamespace(info=get_device("cpu").info, done_compiling=lambda: None)
        self.race = live_race.LiveRace(device, self.launches, self, rivals, lambda position, kernel: position)

    def compile(self, kernel):
        if isinstance(error := self.times[kernel.name], Exception):
            raise error
        if kernel.name != "default" and kernel.digest not in self.compiled:
            self.compiled.add(kernel.digest)
            self.clock, self.compiling = self.clock + COMPILING, self.compiling + COMPILING
        return kernel

    def swap(self, launches):
        self.launches = launches

    def run(self, buffers, values, threads):
        times = np.array([self.times[each.kernel.name] for each in self.launches]) * self.slowdown()
        self.ticks = (1e6 * times * np.exp(self.random.normal(0, self.noise, len(times)))).astype(np.int64)
        self.clock += PASS * times.mean()

    def work(self, seconds):
        end = self.clock + seconds
        while self.clock < end:
            self.race.run([], lambda: np.ones(1, np.int64), None)
        return self

    @property
    def in_use(self):
        return {each.kernel.name for each in self.race.launches()}


TIMES = {"default": 1.0, "slow": 1.3, "fast": 0.8, "fair": 0.9}


@pytest.mark.parametrize("layers", [1, 8])
def test_the_fastest_wins_and_the_next_process_starts_with_it(monkeypatch, layers):
    first = Process(monkeypatch, TIMES, compiled := set(), layers, noise=0.02).work(90)
    assert first.in_use == {"fast"}
    assert first.compiling <= live_race.SHARE * first.clock + COMPILING
    second = Process(monkeypatch, TIMES, compiled, layers)
    assert ({each.kernel.name for each in second.launches}, second.compiling) == ({"fast"}, 0)


def test_a_short_answer_waits_for_no_compiler_even_if_another_model_found_a_winner(monkeypatch):
    assert Process(monkeypatch, TIMES, set()).work(2.5).compiling == 0
    race = Process(monkeypatch, TIMES, set()).work(90).race
    race.records["products"].compiled.clear()
    race._store(next(iter(race.rivals.values())))
    other = Process(monkeypatch, TIMES, set()).work(2.5)
    assert (other.in_use, other.compiling) == ({"default"}, 0)
    assert other.work(15).in_use == {"fast"}


def test_short_processes_carry_the_race_on(monkeypatch):
    compiled = set()
    for seed in range(6):
        last = Process(monkeypatch, TIMES, compiled, seed=seed).work(5)
    assert last.in_use == {"fast"}


@pytest.mark.parametrize("seed", range(3))
def test_a_busy_machine_makes_no_slower_kernel_win(monkeypatch, seed):
    process = Process(monkeypatch, {"default": 1.0, "slower": 1.05, "slow": 1.1}, set(), noise=0.2, seed=seed)
    process.slowdown = lambda: process.random.choice([1, 1, 2, 5])
    for _ in range(60):
        assert process.work(1).in_use == {"default"}
    assert process.race.records["products"].turn >= 2


@pytest.mark.parametrize("restart", [False, True])
def test_a_wrong_verdict_is_overturned(monkeypatch, restart):
    process = Process(monkeypatch, {"default": 1.0, "odd": 0.5}, compiled := set()).work(40)
    assert process.in_use == {"odd"}
    process.times["odd"] = 1.2
    if restart:
        assert Process(monkeypatch, process.times, compiled).work(10).in_use == {"default"}
    else:
        assert process.work(live_race.REST_SECONDS + 10).in_use == {"default"}


def test_small_passes_do_not_judge_a_kernel_that_is_meant_for_large_ones(monkeypatch):
    process = Process(monkeypatch, TIMES, set(), least_size=32).work(90)
    assert (process.in_use, process.compiling) == ({"default"}, 0)


@pytest.mark.parametrize("error", [OutOfMemoryError("no room"), MemoryError(), DeviceError("not compiled")])
def test_a_kernel_that_cannot_be_compiled_stops_neither_passes_nor_the_race(monkeypatch, error):
    times = {"default": 1.0, "broken": error, "fast": 0.8}
    assert Process(monkeypatch, times, set()).work(30).in_use == {"fast"}
    assert Process(monkeypatch, {**times, "fast": error}, set()).work(5).in_use == {"default"}


def test_ctrl_c_at_a_verdict_does_not_leave_the_challenge_open(monkeypatch):
    process = Process(monkeypatch, {"default": 1.0, "fast": 0.5}, set())

    def interrupted():
        del process.race.withdraw
        raise KeyboardInterrupt

    process.race.withdraw = interrupted
    with pytest.raises(KeyboardInterrupt):
        process.work(30)
    assert process.work(30).in_use == {"fast"}


def test_nothing_is_compiled_for_a_recording_that_gives_no_times(monkeypatch):
    process = Process(monkeypatch, TIMES, set())
    process.ticks, process.run = (), lambda *_: setattr(process, "clock", process.clock + PASS)
    assert process.work(10).compiling == 0


def test_a_model_says_the_same_while_its_kernels_race(tmp_path, monkeypatch):
    folder, options = tiny.build(tmp_path, "wide", layers=2), {"max_tokens": 40, "ignore_eos": True, "logprobs": 1}
    with gg.load(folder, "q4_0", "cpu", draft=None) as model:
        expected, defaults = model.generate(tiny.IDS[:9], temperature=0, **options), model.last_pass().variants
    for name, value in {"FIRST_SECONDS": 0, "LEAST_SECONDS": 0, "SHARE": 1e9, "MARGIN": 1e9, "WINS": 2}.items():
        monkeypatch.setattr(live_race, name, value)  # every challenger wins at once
    adopted, adopt = [], live_race.LiveRace.adopt
    monkeypatch.setattr(live_race.LiveRace, "adopt", lambda race, kernels: adopted.append(adopt(race, kernels)))
    with gg.load(folder, "q4_0", "cpu", draft=None) as model:
        found = model.generate(tiny.IDS[:9], temperature=0, **options)
        assert set(model.last_pass().variants) - set(defaults)
    assert len(adopted) > 2
    assert (found.tokens, found.logprobs) == (expected.tokens, expected.logprobs)
