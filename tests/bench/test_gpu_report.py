"""benchmarks/gpu.py keeps what a crashed job had found, and counts loads rightly."""

import importlib
import sys
from pathlib import Path

import pytest

from ggjit import lang


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu")


def test_a_crash_on_one_device_loses_nothing_else(gpu_report, monkeypatch, capsys):
    def job(seconds, name, device, *_):
        lines = '{"cases": 2}\nthe driver says hello\n{"case_passed": true}\n{"doing": "ADD"}'
        ending = "os._exit(9)" if (name, device) == ("cases", "broken") else "pass"
        return gpu_report.Findings(
            [sys.executable, "-S", "-c", f"import os; print({lines!r}, flush=True); {ending}"], 60
        )

    monkeypatch.setattr(gpu_report, "job", job)
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    devices = {name: job(60, "describe", name) for name in ("broken", "sound")}
    assert not gpu_report.check(devices, None, 60)
    broken, sound = capsys.readouterr().out.split("Checks on ")[1:]
    assert "(exit status 9) at: ADD" in broken
    assert "FAILED" not in sound
    assert all("1 of the 2 quick cases passed" in each for each in (broken, sound))


def test_loads_are_counted_through_loops_and_branches(gpu_report):
    def body():
        lang.tasks(1, 4)
        staged = lang.array(lang.U32, 16, "shared")
        with lang.loop(lang.thread(), lang.param(0, lang.I32), 4) as at:  # 10 times among the threads
            staged[at] = lang.argument(1).load(lang.U32, at * 2, 2)
        with lang.when(lang.thread() < 3):
            lang.argument(0, constant=False).store(0, staged[lang.ramp(0, 4)])

    kernel = lang.build("test", gpu_report.gpu_counts.PLAIN, body)
    assert gpu_report.gpu_counts.loaded_bytes(kernel, [10]) == {"argument": 10 * 2, "shared": 3 * 16}


def test_a_product_of_one_token_loads_each_weight_and_its_activation_once(gpu_report, monkeypatch):
    monkeypatch.setattr(gpu_report.gpu_counts, "PRODUCTS", {"logits": ("q4_0", 4096, 4096)})
    monkeypatch.setattr(gpu_report.gpu_counts, "registers", lambda kernel: " | ")
    for line in list(gpu_report.gpu_counts.products())[2:4]:
        assert float(line.split("|")[5]) == pytest.approx((18 + 48) / 32, abs=1e-3)  # a Q4_0 block and a Q8 block
