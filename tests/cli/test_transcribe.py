"""`ggjit transcribe`."""

import json

import pytest
from support import whisper


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transcribe")
    (folder / "talk.wav").write_bytes(whisper.encoded(whisper.sound(2)))
    return whisper.build(folder / "model"), folder / "talk.wav"


def test_formats(ggjit, paths, monkeypatch):
    model, talk = paths
    prompts = whisper.dictate(monkeypatch, *["<0> Grüß<1><1> dich.<2>"] * 4)
    assert ggjit("transcribe", "-m", model, "-", stdin=talk.read_bytes()).out == "Grüß\ndich.\n"
    assert ggjit("transcribe", *paths, "--format", "srt").out.startswith("1\n00:00:00,000 --> 00:00:01,000\nGrüß\n\n2")
    monkeypatch.setattr("ggjit.system.progress.visible", lambda: True)
    assert ggjit("transcribe", *paths, "--format", "vtt").out.endswith("00:00:01.000 --> 00:00:02.000\ndich.\n\n")
    result = json.loads(ggjit("transcribe", *paths, "--json", "-l", "en", "--translate").out)
    assert (result["text"], result["language"], result["segments"][1]["start"]) == ("Grüß dich.", "en", 1)
    assert prompts[-1][-1] == whisper.ID["translate"]


def test_a_bad_recording_is_reported_before_the_model_is_looked_for(ggjit, tmp_path):
    assert "absent.mp3' does not exist" in ggjit("transcribe", tmp_path / "model", tmp_path / "absent.mp3").err
    assert "and then a recording" in ggjit("transcribe", "talk.mp3").err
