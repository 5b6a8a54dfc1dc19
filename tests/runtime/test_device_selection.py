import numpy as np
import pytest

import ggjit as gg
from ggjit.backends import DeviceInfo, get_device
from ggjit.runtime import device_selection


@pytest.mark.parametrize(
    ("kinds", "wins", "raced", "chosen"),
    [
        (["software"], True, True, []),
        (["software"], True, False, []),
        (["software", "integrated"], False, True, []),
        (["software", "integrated"], False, False, ["gpu:1"]),
        (["software", "integrated"], True, True, ["gpu:1"]),
        (["software", "integrated", "discrete", "discrete"], True, True, ["gpu:2", "gpu:3"]),
    ],
)
def test_auto(monkeypatch, kinds, wins, raced, chosen):
    found = [DeviceInfo(f"gpu:{index}", "", kind, {"memory_bytes": 1}, ()) for index, kind in enumerate(kinds)]
    monkeypatch.setattr(device_selection, "gpus", lambda: found)
    monkeypatch.setattr(device_selection, "beats_cpu", lambda name: wins)
    assert device_selection.best_gpus(raced) == chosen


def lost():
    raise gg.DeviceError("lost")


@pytest.mark.parametrize(
    ("outcome", "wins"),
    [
        (lambda: (np.ones(3), 0.5), True),
        (lambda: (np.ones(3), 0.95), False),
        (lambda: (np.zeros(3), 0.1), False),
        (lost, False),
    ],
)
def test_a_gpu_must_be_right_and_faster_and_is_raced_once(monkeypatch, tmp_path, outcome, wins):
    monkeypatch.setenv("GGJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device_selection, "get_device", lambda name=None: get_device())
    monkeypatch.setattr(device_selection, "race", lambda name: (np.ones(3), 1.0) if name == "cpu" else outcome())
    assert device_selection.beats_cpu("gpu") == wins
    monkeypatch.delattr(device_selection, "race")
    assert device_selection.beats_cpu("gpu") == wins


def test_the_race_gives_one_answer_on_every_device(gpu, monkeypatch):
    monkeypatch.setattr(device_selection, "RACE_SIZE", 256)
    (ours, seconds), (theirs, _) = device_selection.race(gpu), device_selection.race("cpu")
    assert seconds > 0
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)
