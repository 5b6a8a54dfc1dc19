"""Requests that hold too much."""

import json
import re
import socket
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.serving import CHAT, HELLO, error_of, serving, until

from ggjit.server import exchange, limits
from ggjit.server.errors import ApiError

pytestmark = pytest.mark.xdist_group("server")

TEXT, EMBED, SIZE = "/v1/completions", "/v1/embeddings", 6_000_000


def chat(**fields):
    return CHAT, {"messages": HELLO, "max_tokens": 1} | fields


def said(content):
    return chat(messages=[{"role": "user", "content": content}])


def called(arguments="{}", calls=1, turns=1):
    call = {"function": {"name": "f", "arguments": arguments}}
    return chat(messages=[{"role": "assistant", "tool_calls": [call] * calls}] * turns)


CASES = {
    "arrays": (lambda: (TEXT, {"x": [[]] * 300_000}), 413, "262144 objects"),
    "strings": (lambda: (EMBED, {"input": ["ab"] * 300_000}), 413, "262144 objects"),
    "ids": (lambda: (TEXT, {"prompt": [1] * 2_100_000}), 413, "2097152 values"),
    "numbers": (lambda: chat(x=[1] * 140_000), 413, "131072 values"),
    "arguments": (lambda: called("[" + "{}," * 2_000_000 + "1]"), 413, "in the tool calls"),
    "calls": (lambda: called(calls=1000, turns=9), 400, "9000 tool calls"),
    "messages": (lambda: chat(messages=HELLO * 8193), 400, "8192"),
    "tools": (lambda: chat(tools=[{"function": {"name": f"f{n}"}} for n in range(1025)]), 400, "1024"),
    "stops": (lambda: chat(stop=["a"] * 65), 400, "64"),
    "stop": (lambda: chat(stop="a" * 1025), 400, "1024"),
    "biases": (lambda: chat(logit_bias=dict.fromkeys(range(65537), 1)), 400, "65536"),
    "prompts": (lambda: (TEXT, {"prompt": ["a"] * 2049}), 400, "2048"),
    "inputs": (lambda: (EMBED, {"input": ["a"] * 2049}), 400, "2048"),
    "regex": (lambda: chat(regex="a?" * 5000), 400, "8192"),
    "grammar": (lambda: chat(grammar="a" * SIZE), 400, "262144"),
    "schema": (lambda: chat(json_schema={"const": "a" * SIZE}), 400, "262144"),
    "pieces": (lambda: ("/tokenize", {"content": "a" * SIZE, "with_pieces": True}), 400, "1048576"),
    "a long word": (lambda: said("x" * 1_000_000), 400, r"about 99\d{4} tokens.* 256"),
    "a long prompt": (lambda: (TEXT, {"prompt": ["a", "x" * SIZE]}), 400, "prompt 1 has about 6000000 tokens.* 256"),
    "a long input": (lambda: (EMBED, {"input": "x" * SIZE}), 400, "input 0 has about 6000000 tokens.* 256"),
}


@pytest.fixture(scope="module")
def pooled(served):
    with serving(served.model, pooling="mean") as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_too_much_is_refused_in_little_memory(pooled, name):
    make, status, pattern = CASES[name]
    path, body = make()
    content = json.dumps(body, separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        response = pooled.http.post(path, content=content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert re.search(pattern, error_of(response, status).message)
    assert peak < 100e6


def count(value):
    """Its objects, arrays and strings."""
    if isinstance(value, dict | list):
        return 1 + sum(map(count, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, str)


TEXTS = st.text('\\"[{,a\n')


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8))
def test_only_what_is_outside_strings_is_counted(value):
    texts = [json.dumps([value]).encode()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_STRUCTURES", count([value]))
        limits.check_json_size(texts, 1000)
        patch.setattr(limits, "MAX_STRUCTURES", count([value]) - 1)
        with pytest.raises(ApiError):
            limits.check_json_size(texts, 1000)


def test_text_that_the_template_leaves_out_is_not_counted(served):
    earlier = {"role": "assistant", "content": "Hi", "reasoning_content": "x" * 500_000}
    assert served.chat([*HELLO, earlier, *HELLO], max_tokens=1).usage.prompt_tokens < 40


def test_a_body_that_stalls_holds_a_place_and_then_loses_it(served, monkeypatch):
    apps = []
    with (
        serving(served.model, lambda app: apps.append(app) or app, queue_size=1 - served.model.parallel) as server,
        socket.create_connection(("127.0.0.1", server.http.base_url.port), 120) as connection,
    ):
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {SIZE}\r\n\r\n".encode())
        connection.sendall(bytes(300_000))
        until(lambda: apps[0].state.service.slots)
        error_of(server.http.post(CHAT, json=chat()[1]), 429)
        monkeypatch.setattr(exchange, "READ_SECONDS", 0.05)
        connection.sendall(b" ")
        assert connection.recv(12) == b"HTTP/1.1 408"
        assert server.chat(max_tokens=0).choices[0].finish_reason == "length"


def test_endless_headers(served):
    with socket.create_connection(("127.0.0.1", served.http.base_url.port), 120) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX: " + b"a" * 70_000)
        assert connection.recv(12) == b"HTTP/1.1 400"
