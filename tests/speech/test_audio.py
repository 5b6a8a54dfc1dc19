"""Reading audio from files and arrays."""

import io
import struct
import sys
import tracemalloc
import types

import av
import numpy as np
import pytest
from support.whisper import RATE, encoded, sound

import ggjit as gg
from ggjit.speech.audio import Audio

KINDS = [
    (48000, "wav", "pcm_s16le", "stereo"),
    (8000, "wav", "pcm_u8", "mono"),
    (96000, "wav", "pcm_s24le", "7.1"),
    (11025, "wav", "pcm_f32le", "hexadecagonal"),
    (44100, "mp3", "mp3", "stereo"),
    (44100, "ipod", "aac", "stereo"),
    (22050, "flac", "flac", "5.1"),
    (48000, "ogg", "libopus", "mono"),
    (48000, "webm", "libopus", "stereo"),
    (44100, "avi", "pcm_s16le", "stereo"),
    (48000, "mpeg", "pcm_s16be", "stereo"),
    (8000, "au", "pcm_mulaw", "mono"),
]


def whole(source, rate=None):
    return Audio(source, rate).read(0, 100 * RATE)


def check(samples, seconds=2):
    wanted = sound(seconds)
    assert abs(len(samples) - len(wanted)) < 0.05 * RATE
    assert np.linalg.norm(samples[:30000] - wanted[:30000]) < 0.1 * np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kind_of_file_gives_the_same_samples(kind):
    check(whole(encoded(sound(2, kind[0]), *kind)))


def test_a_path_a_file_and_a_pipe(tmp_path):
    class Pipe:
        read = io.BytesIO(data := encoded(sound(2))).read

    (path := tmp_path / "concat:é.mp3").write_bytes(Pipe.data)
    with path.open("rb") as file:
        for source in (path, str(path), file, Pipe()):
            check(whole(source))


def test_arrays():
    stereo = np.stack([sound(2, 44100) * 2, sound(2, 44100) * 0])
    for samples, rate in [(sound(2).tolist(), None), ((sound(2) * 32767).astype(np.int16), None), (stereo, 44100)]:
        check(whole(samples, rate))
    check(whole(stereo.T, 44100))
    check(whole(np.stack([sound(2), -sound(2)])))


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("matroska", "libopus"), ("mpegts", "mp2")])
def test_a_track_that_starts_late_or_skips_keeps_a_player_s_times(format, codec):
    with av.open(file := io.BytesIO(), "w", format) as container:
        video, track = container.add_stream("mpeg4", 5, width=16, height=16), container.add_stream(codec, 48000)
        container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode(None)])
        frame = av.AudioFrame.from_ndarray(np.sin(np.arange(96000, dtype=np.float32) / 20)[None], "flt", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        for packet in [*track.encode(frame), *track.encode(None)]:
            packet.pts = packet.dts = packet.pts + (2 if packet.pts < 48000 else 5) * 48000
            container.mux(packet)
    samples = whole(file.getvalue())
    assert [samples[RATE * at + RATE // 2 :][:999].std() > 0.1 for at in range(7)] == [0, 0, 1, 0, 0, 0, 1]


def test_a_pipe_that_would_have_to_seek_says_so():
    with pytest.raises(gg.FormatError, match="give its path"):
        whole(types.SimpleNamespace(read=io.BytesIO(encoded(sound(20), RATE, "mov")).read))


def test_joined_mp3_files_of_different_rates():
    parts = [
        encoded(sound(2, rate), rate, "mp3", "mp3", layout) for rate, layout in ((44100, "stereo"), (32000, "mono"))
    ]
    assert len(whole(b"".join(parts))) == pytest.approx(4 * RATE, abs=0.2 * RATE)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (b"", gg.FormatError, "is empty"),
        (b"just some words\n" * 99, gg.FormatError, "is not WAV"),
        (encoded(sound(1))[:30], gg.FormatError, "damaged"),
        (encoded(sound(1))[:78], gg.FormatError, "no samples|damaged"),
        (encoded(sound(9), RATE, "flac", "flac")[:30000], gg.FormatError, "damaged"),
        (encoded(sound(9), RATE, "ipod", "aac")[:9000], gg.FormatError, "damaged"),
        (encoded(sound(9), RATE, "matroska", "flac")[:50000], gg.FormatError, "cut short"),
        (encoded(sound(1), 10), gg.UnsupportedError, "10 Hz"),
        ("absent.wav", gg.NotFoundError, "does not exist"),
        (".", gg.FileError, "cannot read"),
        (io.StringIO("a"), gg.ArgumentError, "rb"),
        ([], gg.ArgumentError, "no samples"),
        (None, gg.ArgumentError, "must be a path"),
        ([0.0, np.nan], gg.FormatError, "NaN"),
        (sound(1) * 32767, gg.FormatError, "-1 to 1"),
        (np.zeros((80, 3000)), gg.ArgumentError, "channels"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_audio(source, error, message):
    with pytest.raises(error, match=message):
        whole(source)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encoded(sound(2), RATE, "mp3", "mp3"))
    (tmp_path / name).write_text(text)
    for source in (name, text.encode()):
        with pytest.raises(gg.FormatError, match="is not WAV"):
            whole(source)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failed_read_is_not_taken_for_the_end(error):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() > 500_000:
                raise error
            return super().read(size)

    with pytest.raises(error):
        whole(Failing(encoded(sound(30))))


def test_memory_does_not_grow_with_the_length():
    audio, start = Audio(encoded(np.zeros(100 * RATE), RATE, "flac", "flac")), 0
    tracemalloc.start()
    while count := len(audio.read(start, RATE)):
        start += count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (start, audio.duration, peak < 1 << 20) == (100 * RATE, 100, True)


def test_only_samples_at_16_khz_do_without_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    check(whole(sound(2)))
    with pytest.raises(gg.UnsupportedError, match=r"\[audio\]"):
        whole(b"RIFF")


def test_a_title_that_is_not_utf_8_is_no_harm():
    body = b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, 1, 16000, 32000, 2, 16)
    body += b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + b"Caf\xe9\0\0"
    body += b"data" + struct.pack("<I", 3200) + np.full(1600, 8192, "<i2").tobytes()
    assert Audio(b"RIFF" + struct.pack("<I", len(body)) + body).read(0, 2000).tolist() == [0.25] * 1600
