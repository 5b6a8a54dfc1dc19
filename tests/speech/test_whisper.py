"""Whisper's features and logits against transformers', and its place among `Model`'s methods."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import devices, hub, tiny, whisper
from support.variants import TOLERANCE, error
from support.whisper import IDS, RATE, STORED_COLUMNS, sound

import ggjit as gg
from ggjit import convert
from ggjit.engine import engine
from ggjit.speech.audio import Audio
from ggjit.speech.features import WINDOW, log_mel, power_spectrum
from ggjit.speech.window import Window

STORED, SOUND = dict(np.load(tiny.REFERENCE / "whisper.npz")), sound(3.1)
WORDS = "and so my fellow americans ask not what your country can do for you ask what you can do for your country "
slow = lambda test: pytest.mark.exhaustive(pytest.mark.slow(test))  # noqa: E731


def logit_error(model):
    return error(model.logits(IDS, audio=SOUND)[STORED_COLUMNS], STORED["random"])


@pytest.mark.parametrize("mels", [80, 128])
def test_features(mels):
    ours = log_mel(power_spectrum(SOUND), mels)[whisper.STORED_FRAMES]
    np.testing.assert_allclose(ours, STORED[f"mels{mels}"], atol=1e-4)


def test_logits(listener):
    assert logit_error(listener) < TOLERANCE
    assert error(listener.logits(IDS, audio=SOUND[:RATE])[STORED_COLUMNS], STORED["random"]) > 10 * TOLERANCE


@slow
def test_logits_on_webgpu(whisper_folder):
    assert logit_error(gg.load(whisper_folder, device=devices.need("webgpu"))) < TOLERANCE


@pytest.mark.exhaustive
def test_logits_on_gpus_and_split_with_the_cpu(whisper_folder, gpu):
    for device in (gpu, ["cpu", gpu]):
        assert logit_error(gg.load(whisper_folder, device=device)) < TOLERANCE


@slow
def test_a_converted_file_is_the_model_as_it_loads(whisper_folder, tmp_path):
    direct = gg.load(whisper_folder, "q8_0", "cpu", 1)
    converted = gg.load(convert(whisper_folder, tmp_path / "w.gguf", "q8_0"), device="cpu", threads=1)
    assert TOLERANCE < logit_error(direct) == logit_error(converted) < 0.05
    assert converted.transcribe(SOUND, temperature=0) == direct.transcribe(SOUND, temperature=0)


@slow
def test_keys_too_large_for_f16_widen_the_cache(tmp_path):
    name = "decoder.layers.1.encoder_attn.{}_proj.{}".format
    scaled = {name("k", "weight"): 2.0**20, name("q", "weight"): 2.0**-20, name("q", "bias"): 2.0**-20}
    model = gg.load(whisper.build(tmp_path, scaled), device="cpu", threads=1, cache_type="f16")
    assert logit_error(model) < TOLERANCE
    assert not model._engine.get_executor().narrow


def test_threads_share_a_model(listener):
    def hear(seconds):
        return listener.transcribe(sound(seconds), temperature=0)

    alone = [hear(2), hear(3)]
    assert alone[0].segments != alone[1].segments
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(hear, (2, 3))) == alone


def test_recordings_that_each_fit_alone_are_all_transcribed(listener, monkeypatch):
    def hear(seconds):
        return listener.transcribe(sound(seconds), temperature=0)

    alone, admission, waits = [hear(2), hear(3)], listener._engine._open().admission, threading.Event()
    cache, logits, second = listener._engine.get_executor().cache, Window.logits, []

    def overtaken(window, *args):
        rows = logits(window, *args)
        if not second:
            second.append(pool.submit(hear, 3))
            second[0].add_done_callback(lambda _: waits.set())
            waits.wait()
        return rows

    admission.reclaim(())
    monkeypatch.setattr(cache, "limit", cache.page_bytes(2500))  # a window takes 1,500, and its text
    monkeypatch.setattr(Window, "logits", overtaken)
    monkeypatch.setattr(engine, "time", SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda _: waits.set()))
    with ThreadPoolExecutor(1) as pool:
        assert [hear(2), second[0].result()] == alone
    assert (cache.held_bytes(), admission.borrowers) == (0, [])


@pytest.mark.parametrize("stage", [0, 2, 6])
def test_ctrl_c_ends_a_transcription_and_spares_the_model(listener, monkeypatch, stage):
    encoder = listener._engine.get_executor().audio
    advance = encoder.advance

    def interrupted(clip):
        if clip.stage == stage:
            raise KeyboardInterrupt
        return advance(clip)

    work = listener.transcribe(SOUND, stream=True)
    with monkeypatch.context() as patch:
        patch.setattr(encoder, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            work.finish()
    with pytest.raises(gg.ArgumentError, match="closed or has failed"):
        work.finish()
    assert logit_error(listener) < TOLERANCE


def test_closing_the_model_ends_a_transcription(whisper_folder):
    with gg.load(whisper_folder, device="cpu", threads=1) as model:
        work = model.transcribe(SOUND, stream=True)
    with pytest.raises(gg.ArgumentError, match="model is closed"):
        work.finish()


def test_each_kind_of_model_refuses_the_other_s_work(listener, model):
    calls = {"generate": ["a"], "chat": [[]], "embed": ["a"], "rerank": ["a", []], "logits": [[1]]}
    for name, arguments in (calls | {"hidden_states": [[1]], "log_probs": [[1, 2]]}).items():
        with pytest.raises(gg.UnsupportedError, match="speech model"):
            getattr(listener, name)(*arguments)
    with pytest.raises(gg.UnsupportedError, match="reads text, not audio"):
        model.transcribe(SOUND)


@pytest.fixture(scope="module")
def published():
    with hub.load("openai/whisper-tiny") as model:
        yield model


@slow
def test_published_logits(published):
    assert error(published.logits(whisper.PUBLISHED_IDS, audio=SOUND)[STORED_COLUMNS], STORED["published"]) < TOLERANCE


@slow
def test_noise_that_swells_faintly_gives_no_words(published):
    noise = np.random.default_rng(0).normal(0, 1e-3, WINDOW) * (1.2 + np.sin(np.arange(WINDOW) / 2e4))
    assert published.transcribe(noise).segments == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("copies", "gap"), [pytest.param(4, 0, marks=pytest.mark.slow), (1, 0), (5, 0.7), (11, 1), (9, 3), (6, 10), (4, 20)]
)
def test_real_speech_that_repeats(published, copies, gap):
    if not whisper.JFK.exists():
        pytest.skip(f"{whisper.JFK} is absent")
    samples = np.tile(np.pad(Audio(whisper.JFK).read(0, WINDOW), (0, round(gap * RATE))), copies)
    result = published.transcribe(whisper.encoded(np.repeat(samples, 3), 3 * RATE, layout="stereo"))
    assert (re.findall(r"\w+", result.text.lower()), result.language) == ((WORDS * copies).split(), "en")
