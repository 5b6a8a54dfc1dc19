"""Requests side by side: the queue, clients that leave, and failures."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from support.serving import CHAT, HELLO, error_of, serving, until

import ggjit as gg

pytestmark = pytest.mark.xdist_group("server")


def begin(server, missing=0, **body):
    """A connection with an endless request on it, but for its last `missing` bytes."""
    content = json.dumps({"messages": HELLO} | body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode()
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    connection.sendall(head + content[: len(content) - missing])
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(endless, stream):
    left = endless.metric("ggjit_http_requests_total", status="499")
    with begin(endless, stream=stream, n=2):
        endless.wait_for(running=2)
        with begin(endless, stream=stream):
            endless.wait_for(running=2, waiting=1)
            response = endless.http.post(CHAT, json={"messages": HELLO})
            assert (error_of(response, 429).code, response.headers["retry-after"]) == ("queue_full", "1")
            assert endless.http.get("/health").json() == {"status": "ok"}
            assert endless.metric("ggjit_requests_waiting") >= 1
        endless.wait_for(running=2)
        next_in_line = endless.chat(stream=True)  # endless, or it could finish while the others' reader lags
        endless.wait_for(running=2, waiting=1)
    with next_in_line:
        assert "".join(next(next_in_line).choices[0].delta.content for _ in range(4)) == "abc"
    endless.wait_for(running=0)
    until(lambda: endless.metric("ggjit_http_requests_total", status="499") == left + 3)


def test_an_idle_server_takes_more_choices_than_it_has_places(endless):
    assert [each.message.content for each in endless.chat(n=5, max_tokens=2).choices] == ["ab"] * 5


def test_a_client_that_leaves_within_its_body(endless, caplog):
    left = endless.metric("ggjit_http_requests_total", status="499")
    with begin(endless, missing=5):
        assert endless.chat(max_tokens=1).choices[0].message.content == "a"
    until(lambda: endless.metric("ggjit_http_requests_total", status="499") == left + 1)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_slow_preparation_holds_up_nobody_else(endless, monkeypatch):
    entered, released, chat = threading.Event(), threading.Event(), endless.model.chat

    def slow(**options):
        if options["seed"] == 13:
            entered.set()
            released.wait(120)
        return chat(**options)

    monkeypatch.setattr(endless.model, "chat", slow)
    with ExitStack() as stack:
        stack.callback(released.set)
        stack.enter_context(begin(endless, seed=13))
        assert entered.wait(120)
        assert endless.chat(max_tokens=2).choices[0].message.content == "ab"
    endless.wait_for(running=0)


@pytest.mark.parametrize("error", [gg.DeviceError("the device is lost"), KeyError("private")], ids=repr)
def test_a_failure_midway_is_its_own_requests_alone(endless, monkeypatch, error):
    chat = endless.model.chat

    def failing(ids, logits):
        if len(ids) > 12:
            raise error

    with endless.chat(stream=True) as neighbour:
        monkeypatch.setattr(endless.model, "chat", lambda **options: chat(logits_processor=failing, **options))
        words = "the device is lost" if isinstance(error, gg.Error) else "its log has the cause"
        assert words in error_of(endless.http.post(CHAT, json={"messages": HELLO}), 500).message
        pieces = []
        with pytest.raises(openai.APIError, match=words):
            pieces.extend(chunk.choices[0].delta.content for chunk in endless.chat(stream=True))
        assert "".join(pieces) == "abc"
        assert "".join(next(neighbour).choices[0].delta.content for _ in range(31)) == "abc" * 10
    endless.wait_for(running=0)


def test_answers_in_a_crowd_are_those_given_alone(served):
    def answer(number):
        if number % 4 == 3:
            return error_of(served.http.post("/v1/completions", json={"prompt": [number] * 300}), 400).code
        return served.complete(f"Request {number}" + "!" * number, temperature=0, max_tokens=12).choices[0].text

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(answer, range(12)))
    assert together == [answer(number) for number in range(12)]
    assert len(set(together)) > 6


def test_a_shutdown_tells_those_who_wait(endless):
    with ExitStack() as stack:
        with serving(endless.model) as server:
            connection = stack.enter_context(begin(server))
            server.wait_for(running=1)
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 503")
    assert json.loads(body)["error"]["code"] == "shutting_down"
    endless.wait_for(running=0)
