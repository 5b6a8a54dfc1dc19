import numpy as np
import pytest

import ggjit as gg
from ggjit.backends import DeviceInfo, get_device
from ggjit.llm import choosing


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
    monkeypatch.setattr(choosing, "gpus", lambda: found)
    monkeypatch.setattr(choosing, "beats_cpu", lambda name: wins)
    assert choosing.best_gpus(raced) == chosen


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
    monkeypatch.setattr(choosing, "get_device", lambda name=None: get_device())
    monkeypatch.setattr(choosing, "race", lambda name: (np.ones(3), 1.0) if name == "cpu" else outcome())
    assert choosing.beats_cpu("gpu") == wins
    monkeypatch.delattr(choosing, "race")
    assert choosing.beats_cpu("gpu") == wins


def test_the_race_gives_one_answer_on_every_device(gpu, monkeypatch):
    monkeypatch.setattr(choosing, "RACE_SIZE", 256)
    (ours, seconds), (theirs, _) = choosing.race(gpu), choosing.race("cpu")
    assert seconds > 0
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)
