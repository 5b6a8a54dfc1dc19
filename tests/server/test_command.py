import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from support import tiny
from support.serving import CHAT, HELLO

from ggjit.cli import main

pytestmark = pytest.mark.xdist_group("server")

LOAD = Path(__file__).parents[2] / "benchmarks" / "load.py"


@contextmanager
def started(*arguments, **variables):
    command = [sys.executable, "-m", "ggjit", "serve", "--port", "0", "--device", "cpu", "-t", "1", *arguments]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would hand on SIG_IGN
    try:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        process = subprocess.Popen(command, env=os.environ | variables, **pipes)
    finally:
        signal.signal(signal.SIGINT, before)
    with process:
        try:
            ready = re.fullmatch(r"Serving .* at (http://127\.0\.0\.1:\d+)\n", process.stdout.readline())
            assert ready, process.stderr.read()
            with httpx.Client(base_url=ready[1], trust_env=False, timeout=120) as http:
                yield process, http
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("sent", "status"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGTERM, 0, marks=[pytest.mark.exhaustive, pytest.mark.slow])],
)
def test_flags_and_an_orderly_end(endless_folder, sent, status):
    flags = ["-c", "500000", "-np", "1", "--queue-size", "0", "-n", "2", "--allow-origin", "HTTPS://App.example:443/"]
    with started(endless_folder, *flags, GGJIT_API_KEY="secret") as (process, http):
        assert http.get("/v1/models").status_code == 401
        http.headers.update({"Authorization": "Bearer secret", "Origin": "https://app.example"})
        (card,) = http.get("/v1/models").json()["data"]
        assert (card["id"], card["meta"]["n_ctx"]) == (endless_folder.name, 500_000)
        assert http.get("/health", headers={"Host": "other.example"}).status_code == 403
        assert http.post(CHAT, json={"messages": HELLO}).json()["choices"][0]["message"]["content"] == "ab"
        with http.stream("POST", CHAT, json={"messages": HELLO, "stream": True, "max_tokens": -1}) as response:
            assert http.post(CHAT, json={"messages": HELLO}).status_code == 429
            process.send_signal(sent)
            last = [line for line in response.iter_lines() if line][-1]
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "shutting_down"
        assert (process.communicate(timeout=120), process.returncode) == (("", ""), status)


def test_the_log_has_no_control_codes(endless_folder):
    with started(endless_folder, "-v", "--pooling", "last") as (process, http):
        assert http.post("/v1/embeddings", json={"input": "a"}).status_code == 200
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
            connection.sendall(b"GET /%1b%0a HTTP/1.1\r\nHost: localhost\r\nX-Forwarded-For: \x1b[2J\x9b\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 404"
        process.terminate()
        embedded, absent = process.communicate(timeout=120)[1].splitlines()
    assert "/v1/embeddings" in embedded
    assert absent.isprintable()
    assert "404" in absent


@pytest.mark.exhaustive
@pytest.mark.slow
def test_several_models(folder, endless_folder):
    with started(folder, endless_folder, "-c", "1000", "--models-max", "1") as (_, http):
        listed = http.get("/api/tags").json()["models"]
        assert [each["name"] for each in listed] == [folder.name, endless_folder.name]
        assert listed[0]["size"] == sum(each.nbytes for each in tiny.weights(tiny.VARIANTS["untied"]).values())
        for name, context in ((folder.name, 256), (str(endless_folder), 1000)):
            assert http.post("/api/show", json={"model": name}).json()["model_info"]["llama.context_length"] == context
            assert http.get("/props", params={"model": name}).json()["default_generation_settings"]["n_ctx"] == context
        assert [each["name"] for each in http.get("/api/ps").json()["models"]] == [endless_folder.name]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["serve", "absent.gguf", *arguments])
    return ended.value.code, capsys.readouterr().err


def test_a_port_in_use_is_found_before_the_model_is_loaded(capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        status, message = refusal(capsys, "--port", str(port))
    assert status == 1
    assert f"port {port}: Address already in use" in message


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["other.gguf"], 1, "absent.gguf' does not exist"),
        (["absent.gguf"], 2, "two models are named"),
        (["other.gguf", "-a", "one"], 2, "once for each model"),
        (["other.gguf", "--lora", "a.gguf"], 2, "every model"),
    ],
)
def test_mistakes_with_several_models(capsys, arguments, status, words):
    code, message = refusal(capsys, "--port", "0", *arguments)
    assert (code, words in message) == (status, True)


def test_without_the_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, message = refusal(capsys, "--port", "0")
    assert status == 1
    assert 'needs uvicorn; run `pip install ".[server]"`' in message


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--api-key", ""), ("--allow-origin", "app.example"), ("--allow-host", "a.example:80"), ("--pooling", "max")],
)
def test_a_misused_flag(capsys, flag, value):
    assert refusal(capsys, "--port", "0", flag, value)[0] == 2


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_small_load_run(folder):
    flags = ["--clients", "8", "--requests", "60", "--json"]
    done = subprocess.run([sys.executable, LOAD, folder, *flags], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["requests"], report["cancelled"], report["wrong"], report["left_running"]) == (60, 6, 0, 0)
    assert report["distinct_answers"] > 30
