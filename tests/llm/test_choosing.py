import numpy as np
import pytest

import ggjit as gg
from ggjit.backends import DeviceInfo, get_device
from ggjit.llm import placement


@pytest.mark.parametrize(
    ("kinds", "wins", "chosen"),
    [
        (["software"], True, None),
        (["software", "integrated"], False, None),
        (["software", "integrated"], True, "gpu:1"),
        (["software", "integrated", "discrete"], True, "gpu:2"),
    ],
)
def test_auto(monkeypatch, kinds, wins, chosen):
    found = [DeviceInfo(f"gpu:{index}", "", kind, {}, ()) for index, kind in enumerate(kinds)]
    monkeypatch.setattr(placement, "gpus", lambda: found)
    monkeypatch.setattr(placement, "beats_cpu", lambda name: wins)
    monkeypatch.setattr(placement, "get_device", lambda name: name)
    assert placement.model_device("auto") == chosen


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
    monkeypatch.setattr(placement, "get_device", lambda name=None: get_device())
    monkeypatch.setattr(placement, "race", lambda name: (np.ones(3), 1.0) if name == "cpu" else outcome())
    assert placement.beats_cpu("gpu") == wins
    monkeypatch.delattr(placement, "race")
    assert placement.beats_cpu("gpu") == wins


def test_the_race_gives_one_answer_on_every_device(gpu, monkeypatch):
    monkeypatch.setattr(placement, "RACE_SIZE", 256)
    (ours, seconds), (theirs, _) = placement.race(gpu), placement.race("cpu")
    assert seconds > 0
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)
