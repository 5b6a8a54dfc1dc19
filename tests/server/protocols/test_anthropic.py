"""Anthropic's Messages, through its own client and against its types."""

import base64

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.shared import ErrorResponse
from support.calling import ARGUMENTS, AS_PROMPTED, BROKEN_CALL, CALL, LONG_ARGUMENTS, LONG_CALL, REPLY, SCHEMA
from support.serving import HELLO, read_named_events, serving, strictly
from support.smolvlm import noise, saved, user

from ggjit.server import exchange

pytestmark = pytest.mark.xdist_group("server")

PATH = "/v1/messages"
ASK = {"model": "claude", "max_tokens": 300, "messages": HELLO}
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
THINK = {"thinking": {"type": "adaptive"}}
PHOTO = noise(90, 70)
IMAGE = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(saved(PHOTO)).decode()}}


def client(server, key="none"):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=http)


def answer(server, **body):
    response = server.http.post(PATH, json=ASK | body)
    assert response.status_code == 200, response.text
    return strictly(Message, response.json())


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_a_streamed_round_of_tool_use(thinker, dictate):
    dictate(REPLY)
    with client(thinker).messages.stream(**ASK, **THINK, tools=TOOLS) as stream:
        assert "".join(stream.text_stream) == "One moment."
        first = stream.get_final_message()
    thought, _, call = first.content
    assert (thought.thinking, call.name, call.input, first.stop_reason) == ("Ask.", "weather", ARGUMENTS, "tool_use")
    assert thought.signature

    prompts = dictate("It snows.")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Snow"}]}
    messages = [*HELLO, {"role": "assistant", "content": first.content}, result]
    last = client(thinker).messages.create(**ASK | {"messages": messages}, **THINK, tools=TOOLS)
    assert (last.content[0].text, last.stop_reason) == ("It snows.", "end_turn")
    assert prompts[0].endswith(
        f"One moment.{AS_PROMPTED}<|im_start|>tool {call.id}:Snow<|im_end|><|im_start|>assistant:"
    )
    assert last.usage.cache_read_input_tokens > 0
    counted = client(thinker).messages.count_tokens(model="claude", messages=messages, **THINK, tools=TOOLS)
    assert counted.input_tokens == last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert counted.input_tokens == len(thinker.model.tokenizer.encode(prompts[0], parse_special=True))


def test_the_tool_runner_and_threads_keep_their_history(thinker, dictate):
    """Both would leave it to the server, and send only what is new."""

    @anthropic.beta_tool
    def weather(city: str, days: int):
        prompts.append(dictate("It snows."))
        return "Snow"

    prompts, messages = [dictate(CALL)], client(thinker).beta.messages
    assert messages.tool_runner(**ASK, tools=[weather]).until_done().content[0].text == "It snows."
    assert all(words in prompts[1][0] for words in ('"name": "weather"', ":Hello<", AS_PROMPTED, ":Snow<"))
    thread = messages.thread(model="claude", max_tokens=300)
    for word in ("One", "Two", "Three"):
        thread.send({"role": "user", "content": word})
    assert all(f"user :{word}<" in prompts[1][-1] for word in ("One", "Two", "Three"))


def test_events_are_in_order_and_of_the_clients_types(thinker, dictate):
    dictate(REPLY + CALL)
    events = [strictly(RawMessageStreamEvent, x) for x in thinker.named_events(PATH, **ASK, **THINK, tools=TOOLS)]
    marks = [(each.type, getattr(each, "index", None)) for each in events if each.type != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert marks == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    whole = answer(thinker, **THINK, tools=TOOLS)
    assert [each.type for each in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert whole.usage.output_tokens == events[-2].usage.output_tokens == len((REPLY + CALL).encode())


def test_what_claude_code_sends(thinker, dictate):
    prompts = dictate("Fine.")
    thought = {"type": "thinking", "thinking": "Hm", "signature": "another server's"}
    calls = [{"type": "tool_use", "id": name, "name": "weather", "input": {}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No city", "is_error": True},
        {"type": "tool_result", "tool_use_id": "b", "content": [IMAGE]},
    ]
    body = ASK | {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("One"), text("Two")],
        "messages": [
            *HELLO,
            {"role": "system", "content": "Late"},
            {"role": "assistant", "content": [thought, {"type": "redacted_thinking", "data": "x"}, *calls]},
            {"role": "user", "content": [*results, text("Go on")]},
        ],
        "tools": [{"name": "now", "input_schema": {"type": "object", "properties": None, "required": None}}],
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
        "metadata": {"user_id": "a"},
    }
    assert thinker.http.post(f"{PATH}?beta=true", json=body).json()["content"] == [{"type": "text", "text": "Fine."}]
    assert prompts[0].startswith("high")
    assert "]<|im_start|>system :One\n\nTwo<|im_end|>" in prompts[0]
    for words in ("system :Late", "tool a:Error: No city", "tool b:[An image is left out", "user :Go on"):
        assert words in prompts[0]


def test_thinking_is_off_unless_asked_for(thinker, dictate):
    prompts = dictate("Fine.")
    for asked in ({}, THINK):
        answer(thinker, **asked)
    assert [each.partition("<")[0] for each in prompts] == ["low", ""]  # this template's least effort


def test_why_it_stopped(endless, served):
    stopped = answer(endless, stop_sequences=["x", "ca"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("ab", "stop_sequence", "ca")
    assert answer(endless, max_tokens=2).stop_reason == "max_tokens"
    assert answer(served, ignore_eos=True).stop_reason == "model_context_window_exceeded"


def test_a_prefill(endless):
    assert (
        answer(endless, messages=[*HELLO, {"role": "assistant", "content": "ab"}], max_tokens=2).content[0].text == "ca"
    )


def test_a_schema_and_a_forced_call(served, endless):
    form = {"type": "json_schema", "schema": {"const": 7}}
    assert answer(served, output_config={"format": form}).content[0].text == "7"
    closed = {"name": "f", "input_schema": {"type": "object", "properties": {}, "additionalProperties": False}}
    (call,) = answer(endless, tools=[*TOOLS, closed], tool_choice={"type": "tool", "name": "f"}).content
    assert (call.name, call.input) == ("f", {})


def test_a_short_call_that_is_malformed_or_cut_is_never_given(thinker, dictate):
    broken = [(each, 300, "end_turn") for each in (BROKEN_CALL, CALL.replace("2", "1e999"))]
    for script, limit, reason in (*broken, (CALL, len(CALL) - 18, "max_tokens")):
        dictate(script)
        with client(thinker).messages.stream(**ASK | {"max_tokens": limit}, tools=TOOLS) as stream:
            message = stream.get_final_message()
        assert message.stop_reason == reason
        assert [each.text for each in message.content] == [script] * (script != CALL)


def test_a_long_call_comes_in_pieces_and_stops_only_if_it_is_whole(thinker, dictate):
    def streamed(script, limit=900):
        dictate(script)
        with client(thinker).messages.stream(**ASK | {"max_tokens": limit}, tools=TOOLS) as stream:
            return [each.type for each in stream], stream.get_final_message()

    kinds, message = streamed(f"{LONG_CALL}Soon.")
    assert kinds.count("input_json") > 100
    assert (message.content[0].input, message.content[1].text) == (LONG_ARGUMENTS, "Soon.")
    kinds, message = streamed(LONG_CALL, len(LONG_CALL) - 18)
    assert ("input_json" in kinds, "content_block_stop" in kinds, message.stop_reason) == (True, False, "max_tokens")
    with pytest.raises(anthropic.APIStatusError, match="malformed call to 'weather'"):
        streamed(broken := LONG_CALL.replace('"days"', "days"))
    assert [each.text for each in answer(thinker, tools=TOOLS, max_tokens=900).content] == [broken]


def test_images_are_data_only(seeing, tmp_path):
    expected = seeing.model.chat([user(PHOTO, "What")], 4, 0)
    got = answer(seeing, messages=[{"role": "user", "content": [IMAGE, text("What")]}], max_tokens=4, temperature=0)
    assert got.content[0].text == expected.content
    (path := tmp_path / "a.png").write_bytes(saved(PHOTO))
    for source in ({"type": "url", "url": f"{seeing.url}/icon.svg"}, {"type": "base64", "data": str(path)}, str(path)):
        messages = [{"role": "user", "content": [IMAGE | {"source": source}]}]
        assert seeing.http.post(PATH, json=ASK | {"messages": messages}).status_code == 400


def test_a_prompt_that_is_too_long_can_still_be_counted(served):
    long = ASK | {"messages": [{"role": "user", "content": "x" * 300}]}
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 309 tokens > 256 maximum"):
        client(served).messages.create(**long, stream=True)
    assert served.http.post(f"{PATH}/count_tokens", json=long).json() == {"input_tokens": 309}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "has no tool_use_id"),
        ({"messages": [{"role": "user", "content": [{"type": "document", "source": IMAGE["source"]}]}]}, "document"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "only text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"top_p": 5}, "top_p"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
    ],
)
def test_a_bad_request(served, change, words):
    response = served.http.post(PATH, json=ASK | change)
    error = strictly(ErrorResponse, response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_a_failure_in_a_stream(breaking):
    with pytest.raises(anthropic.APIStatusError, match="the device is lost") as caught:
        list(client(breaking).messages.create(**ASK, stream=True))
    assert strictly(ErrorResponse, caught.value.body).error.type == "api_error"


def test_a_silent_stream_is_pinged(endless, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)
    with endless.http.stream("POST", PATH, json=ASK | {"stream": True, "max_tokens": None}) as response:
        assert {"type": "ping"} in read_named_events(response.iter_lines())
    endless.wait_for(running=0)


def test_the_key_and_the_models(endless):
    with serving(endless.model, api_key="secret") as server:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client(server).models.list()
        (card,) = client(server, "secret").models.list()
        assert server.http.get(
            "/v1/models", headers={"Authorization": "Bearer stale", "X-Api-Key": "secret"}
        ).is_success
    assert (card.id, card.type, card.max_input_tokens) == ("tiny", "model", endless.model.context)
