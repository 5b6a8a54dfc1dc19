"""What clients rely on beyond OpenAI's specification."""

import pytest
from support.serving import CHAT, HELLO, error_of

from ggjit.server import exchange

pytestmark = pytest.mark.xdist_group("server")

SEVEN = {"const": 7}


@pytest.mark.parametrize(
    "form", [{"json_schema": {"schema": SEVEN}}, {"schema": SEVEN}, {"json_schema": {"name": "n"}, "schema": SEVEN}]
)
def test_a_schema_is_followed_in_either_place(served, form):
    answer = served.chat(response_format={"type": "json_schema", **form}, max_tokens=4)
    assert answer.choices[0].message.content == "7"


def test_a_schema_without_its_wrapper_is_refused(served):
    body = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": SEVEN}}
    assert error_of(served.http.post(CHAT, json=body), 400).param == "response_format.json_schema"


def test_an_overflow_is_in_words_that_litellm_knows(served):
    response = served.http.post("/v1/completions", json={"prompt": [5] * (served.model.context + 1)})
    assert "is longer than the model's context length" in error_of(response, 400).message


def test_a_stream_that_waits_in_the_queue_is_kept_open(endless, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)
    body = {"messages": HELLO, "stream": True}
    with endless.http.stream("POST", CHAT, json=body | {"n": 2}) as busy:
        endless.wait_for(running=2)
        with endless.http.stream("POST", CHAT, json=body | {"max_tokens": 1}) as waiting:
            lines = waiting.iter_lines()
            assert ":" in lines
            busy.close()
            assert "data: [DONE]" in lines
    endless.wait_for(running=0)
