"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import socket
import threading
import warnings

import openai
import pytest
from support import whisper
from support.serving import error_of, serving, strictly, until
from support.whisper import ID, encoded, sound

import ggjit as gg

PATH, FILE, SAID = "/v1/audio/transcriptions", ("talk.wav", encoded(sound(2))), "<0> Grüß<1><1> dich.<2>"


@pytest.fixture(scope="module")
def heard(tmp_path_factory):
    with (
        gg.load(whisper.build(tmp_path_factory.mktemp("whisper")), device="cpu", threads=1) as model,
        serving(model, max_body=100_000) as served,
    ):
        yield served


def test_every_format_through_openai_s_client(heard, monkeypatch):
    whisper.dictate(monkeypatch, *[SAID] * 7)
    result = heard.model.transcribe(FILE[1])

    def create(**options):
        return heard.client.audio.transcriptions.create(model="whisper-1", file=FILE, **options)

    assert create().text == "Grüß dich."
    texts = [create(response_format=kind) for kind in ("text", "srt", "vtt")]
    assert texts == ["Grüß dich.\n", result.srt(), result.vtt()]
    verbose = create(response_format="verbose_json", timestamp_granularities=["segment"]).to_dict()
    verbose = strictly(openai.types.audio.TranscriptionVerbose, verbose, ["task"])
    assert (verbose.language, verbose.duration, [each.end for each in verbose.segments]) == ("german", 2, [1, 2])
    *deltas, done = create(stream=True)
    assert ([each.delta for each in deltas], done.text) == (["Grüß", " dich."], "Grüß dich.")


def test_fields_reach_the_model(heard, monkeypatch):
    prompts = whisper.dictate(monkeypatch, SAID, SAID)
    heard.client.audio.transcriptions.create(model="any", file=FILE, language="en", prompt="é", temperature=0.2)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's opinion of the route
        heard.client.audio.translations.create(model="any", file=FILE)
    assert prompts == [
        [ID["startofprev"], *" é".encode(), ID["startoftranscript"], ID["en"], ID["transcribe"]],
        [ID["startoftranscript"], ID["de"], ID["translate"]],
    ]


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"json": {"file": "talk.wav"}}, 400, "multipart"),
        ({"files": {"other": (None, "a")}}, 400, "file: Field required"),
        ({"files": {"file": (None, __file__)}}, 400, "is not WAV"),
        ({"files": {"file": ("a.wav", b"")}}, 400, "is empty"),
        ({"files": [("file", ("a", b"a"))] * 2}, 400, "more than one"),
        ({"files": [("a", (None, "a"))] * 99}, 413, "fields"),
        ({"files": {"file": ("a.wav", bytes(100_000))}}, 413, "limit"),
        ({"files": {"file": FILE}, "data": {"language": "xx"}}, 400, "unknown language"),
        ({"files": {"file": FILE}, "data": {"temperature": "hot"}}, 400, "temperature"),
        ({"files": {"file": FILE}, "data": {"response_format": "diarized_json"}}, 400, "response_format"),
        ({"files": {"file": FILE}, "data": {"timestamp_granularities[]": "word"}}, 400, "=word"),
        ({"files": {"file": FILE}, "headers": {"origin": "http://other.example"}}, 403, "may not call"),
        ({"content": b"--a\r\n\r\nb", "headers": {"content-type": "multipart/form-data; boundary=a"}}, 400, "cut"),
    ],
)
def test_refusals(heard, request_, status, words):
    assert words in error_of(heard.http.post(PATH, **request_), status).message


def test_each_kind_of_model_refuses_the_other_s_routes(heard, served):
    assert "speech model" in error_of(heard.http.post("/v1/completions", json={"prompt": "a"}), 400).message
    assert "speech model" in error_of(heard.http.post("/v1/embeddings", json={"input": "a"}), 400).message
    assert "not audio" in error_of(served.http.post(PATH, files={"file": FILE}), 400).message


def test_work_stops_when_the_client_leaves(heard, monkeypatch):
    began, stopped = threading.Event(), threading.Event()

    def endless(window, *_):
        began.set()
        try:
            until(window._check)
        finally:
            stopped.set()

    monkeypatch.setattr("ggjit.speech.window.Window.logits", endless)
    request = heard.http.build_request("POST", PATH, files={"file": FILE})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection((request.url.host, request.url.port)) as client:
        client.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        assert began.wait(60)
    assert stopped.wait(60)


def test_health_follows_the_model(heard, monkeypatch):
    def fail(*_):
        raise gg.DeviceError("planted")

    with monkeypatch.context() as patch:
        patch.setattr(heard.model._engine.get_executor().audio, "advance", fail)
        assert heard.http.post(PATH, files={"file": FILE}).status_code == 500
        assert heard.http.get("/health").status_code == 503
    until(lambda: heard.http.get("/health").status_code == 200)
