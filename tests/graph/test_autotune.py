"""Races between kernels, on a clock that only the kernels move."""

import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import devices

import ggjit as gg
from ggjit.backends import get_device
from ggjit.backends.device import BuildError
from ggjit.graph import autotune, self_test
from ggjit.graph.nodes import Race, Tuned
from ggjit.kernels.matmul.register_tiles import MEDIUM
from ggjit.ops import matmul


class Bench:
    """A schedule whose variants are just names, and take as long as `costs` says."""

    def __init__(self, monkeypatch, request):
        self.device, self.now, self.runs = get_device(devices.need("webgpu")), 1e9, Counter()
        self.costs, self.compiling, self.wait = {"usual": 0.02, "a": 0.03, "b": 0.01}, 0.1, 0.001
        self.tuned = Tuned("testing", None, "usual", Race(lambda caps: {"a": "a", "b": "b"}, lambda _: self.compiled))
        monkeypatch.setattr(self.device, "_info", replace(self.device.info(), kind="discrete"))
        monkeypatch.setattr(self.device, "driver_version", request.node.name)
        monkeypatch.setattr(autotune, "winners", {})
        for clock in ("time", "perf_counter"):
            monkeypatch.setattr(autotune, clock, lambda: self.now)

    def compiled(self, repetitions):
        name = autotune.fastest(self.device, self.tuned, (), may_race=True).variants
        self.now += self.compiling
        if isinstance(self.costs[name], Exception):
            raise self.costs[name]

        def run():
            self.runs[name] += 1
            cost = self.costs[name]
            self.now += self.wait + repetitions * (cost(self.runs[name]) if callable(cost) else cost)

        return run

    def start(self, later=0.0, may_race=True):
        """The choice of a new process."""
        self.now += later
        self.runs.clear()
        autotune.winners.clear()
        return autotune.fastest(self.device, self.tuned, (), may_race).variants


@pytest.fixture
def bench(monkeypatch, request):
    return Bench(monkeypatch, request)


def test_the_fastest_wins_and_is_remembered(bench):
    assert bench.start() == "b"
    assert (bench.start(later=60), bench.runs) == ("b", {})


def test_a_new_driver_gets_a_new_race(bench):
    assert bench.start() == "b"
    bench.device.driver_version += " updated"
    bench.costs["a"] = 0.005
    assert bench.start() == "a"


def test_a_tie_keeps_the_default(bench):
    bench.costs["b"] = 0.0199
    assert bench.start() == "usual"


def test_short_work_is_repeated_so_that_the_wait_does_not_hide_it(bench):
    bench.costs, bench.wait = {"usual": 5e-5, "a": 5e-5, "b": 3e-5}, 0.001
    assert bench.start() == "b"


def test_one_slow_run_does_not_decide(bench):
    bench.costs["b"] = lambda run: 0.5 if run <= 2 else 0.01
    assert bench.start() == "b"


def test_a_race_in_a_busy_spell_is_put_right_later(bench):
    bench.costs["b"] = 0.1
    assert bench.start() == "usual"
    bench.costs["b"] = 0.01
    assert bench.start(later=4000) == "b"
    bench.costs["b"] = 0.1  # and another busy spell undoes nothing
    assert bench.start(later=4000) == "b"
    assert (bench.start(later=1e6), bench.runs) == ("b", {})


def test_a_race_ends_on_time_and_the_next_takes_up_the_rest(bench):
    bench.compiling, began = 1.4, bench.now
    assert bench.start() == "usual"
    assert bench.now - began < autotune.BUDGET_SECONDS + bench.compiling
    assert "b" not in bench.runs
    assert bench.start(later=4000) == "b"


def test_a_candidate_that_does_not_build_loses(bench):
    bench.costs["b"] = BuildError("no")
    assert bench.start() == "usual"


@pytest.mark.parametrize("error", [gg.OutOfMemoryError, gg.DeviceError])
def test_a_full_or_busy_device_keeps_the_default_for_now(bench, error):
    bench.costs["a"] = error("not now")
    assert bench.start() == "usual"
    bench.costs["a"] = 0.03
    assert bench.start() == "b"


def test_emulators_and_single_ops_have_no_race(bench):
    assert (bench.start(may_race=False), bench.runs) == ("usual", {})
    bench.device._info = replace(bench.device.info(), kind="software")
    assert (bench.start(), bench.runs) == ("usual", {})


@pytest.mark.parametrize("routed", [False, pytest.param(True, marks=[pytest.mark.exhaustive, pytest.mark.slow])])
def test_a_matmul_runs_and_tests_the_winner(bench, monkeypatch, routed):
    for name, small in {"RACE_SIDE": 64, "RACE_TOKENS": 70, "RACED_WEIGHTS": 1, "TEST_TOKENS": (70,)}.items():
        monkeypatch.setattr(matmul, name, small)
    monkeypatch.setattr("ggjit.kernels.dispatch.LARGE", MEDIUM)  # fewer to compile
    monkeypatch.setattr(autotune, "REPETITIONS", 2)
    winner, used, tested = replace(MEDIUM, floats=True), [], []
    fastest, race = autotune.fastest, autotune._race

    def noting(*arguments, **options):
        tuned = fastest(*arguments, **options)
        used.extend([tuned.variants.tiling] if tuned.variants else [])
        return tuned

    def timed(prepare, name, repetitions):
        run = prepare(name, repetitions)
        cost = 0.001 if used[-1] == winner else 0.002
        return lambda: (run(), setattr(bench, "now", bench.now + cost))

    def level_of(device, tuned, best):
        if "matmuls" in tuned.subject and not tested:
            tested.append(tuned.subject)
            used.clear()
            tuned.problem(device)
        return best

    monkeypatch.setattr(autotune, "fastest", noting)
    monkeypatch.setattr(autotune, "_race", lambda a, b, prepare, d: race(a, b, lambda *x: timed(prepare, *x), d))
    monkeypatch.setattr(self_test, "level_of", level_of)
    random = np.random.default_rng(0)
    w, x = gg.tensor(random.standard_normal((37, 96)), "q4_0"), random.integers(-127, 128, (70, 96))
    x[:, ::32] = 127  # so that int8 holds them
    there, n = w.to("webgpu"), {0: gg.dim("n", 512)}
    run = gg.compile(
        lambda x, ids: gg.mul_mat_id(there[None], x, ids)[:, 0] if routed else gg.mul_mat(there, x), (), {0: n, 1: n}
    )
    with warnings.catch_warnings(action="error"):
        y = run(gg.tensor(x, "f32", "webgpu"), gg.tensor(np.zeros((70, 1)), "i32", "webgpu"))
    np.testing.assert_allclose(y.numpy(), x @ w.numpy().T, atol=2e-3)
    assert tested[0].endswith(f" on {winner}")
    assert set(used) == {winner}
