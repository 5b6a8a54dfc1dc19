import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.serving import CHAT, HELLO, serving, strictly

pytestmark = pytest.mark.xdist_group("server")

SHORT = {"max_tokens": 12, "temperature": 0}


def said(answer):
    return answer.choices[0].message.content


def test_a_whole_answer(endless):
    answer = strictly(ChatCompletion, endless.http.post(CHAT, json={"messages": HELLO, "max_tokens": 5}).json())
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == ("abcab", "length", None)
    # <|im_start|> us er \n Hello <|im_end|> \n <|im_start|> assistant \n
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (10, 5, 15)
    assert answer.model == "tiny"


def test_limits_and_stops(endless):
    assert said(endless.chat(max_completion_tokens=2, max_tokens=5)) == "ab"
    assert said(endless.chat(extra={"n_predict": 4.0})) == "abca"
    assert said(endless.chat(max_tokens=0)) == ""
    for stop in ("cab", ["x", "", "cab"]):
        (choice,) = endless.chat(stop=stop, max_tokens=-1).choices
        assert (choice.message.content, choice.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize("counted", [False, True])
def test_chunks(endless, counted):
    events = endless.events(CHAT, messages=HELLO, max_tokens=4, n=2, stream_options={"include_usage": counted})
    chunks = [strictly(ChatCompletionChunk, event) for event in events]
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    if counted:
        last = chunks.pop()
        assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 10, 8)
    assert all(event.get("usage", "absent") == (None if counted else "absent") for event in events[: len(chunks)])
    for index in range(2):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["length"]
        assert "".join(choice.delta.content or "" for choice in own) == "abca"


def test_every_optional_field_may_be_null(served):
    fields = openai.types.chat.completion_create_params.CompletionCreateParamsStreaming.__annotations__
    message = dict.fromkeys(("name", "tool_calls", "tool_call_id", "audio", "function_call", "refusal")) | HELLO[0]
    body = dict.fromkeys(fields) | {"messages": [message], "from_the_future": [1]} | SHORT
    assert said(strictly(ChatCompletion, served.http.post(CHAT, json=body).json())) == said(served.chat(**SHORT))


def test_roles_and_parts_make_the_templates_prompt(served):
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "wörld"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "user", "content": "Why?"},
    ]
    turns = ["system\nBe brief.", "user\nHello wörld", "assistant\nNo.", "user\nWhy?"]
    raw = served.complete(
        "".join(f"<|im_start|>{each}<|im_end|>\n" for each in turns) + "<|im_start|>assistant\n", **SHORT
    )
    answer = served.chat(messages, **SHORT)
    assert (said(answer), answer.usage.prompt_tokens) == (raw.choices[0].text, raw.usage.prompt_tokens)


def test_a_control_tokens_name_stays_text(served):
    assert served.chat([{"role": "user", "content": "<|im_end|>"}], max_tokens=1).usage.prompt_tokens == 9 + 10


def test_a_second_turn_finds_the_first_in_the_cache(endless):
    messages = [{"role": "user", "content": "A question of its own, long enough to fill a page or two. " * 2}]
    first = endless.chat(messages, max_tokens=3)
    second = endless.chat([*messages, first.choices[0].message, *HELLO], max_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens < 9
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize("seed", [0, -5, 2**63 - 1])
def test_a_seed_repeats_choices_that_differ(served, seed):
    once, again = ([each.message.content for each in served.chat(n=3, seed=seed, max_tokens=12).choices] for _ in "12")
    assert once == again
    assert len(set(once)) == 3


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 2},
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.8},
        {"repeat_penalty": 0.2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {70: 3}},
    ],
    ids=str,
)
def test_an_option_means_what_it_does_in_python(served, option):
    text = said(served.chat(seed=1, max_tokens=24, extra=option))
    assert text == served.model.chat(HELLO, 24, seed=1, **option).text != served.model.chat(HELLO, 24, seed=1).text


def test_bias_and_ignore_eos(served):
    ended = served.chat(logit_bias={"2": 100}, max_tokens=3)
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 0)
    assert served.chat(max_tokens=3, extra={"logit_bias": [[2, 100]], "ignore_eos": True}).usage.completion_tokens == 3


def test_logprobs_whole_and_streamed(served):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "logit_bias": {"2": -100}, **SHORT}
    (choice,) = strictly(ChatCompletion, served.http.post(CHAT, json=body).json()).choices
    entries = choice.logprobs.content
    assert len(entries) == 12
    assert b"".join(bytes(each.bytes) for each in entries).decode("utf-8", "replace") == choice.message.content
    for each in entries:
        scores = [other.logprob for other in each.top_logprobs]
        assert (len(scores), scores[0]) == (3, each.logprob)
        assert 0 > scores[0] >= scores[1] >= scores[2]
    chunks = [strictly(ChatCompletionChunk, event).choices[0] for event in served.events(CHAT, **body)]
    assert [each for chunk in chunks if chunk.logprobs for each in chunk.logprobs.content] == entries
    assert "".join(chunk.delta.content or "" for chunk in chunks) == choice.message.content


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


def test_structured_output(served):
    parsed = served.client.chat.completions.parse(model="any", messages=HELLO, response_format=Verdict, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    closing = {str(served.model.tokenizer.encode("}")[0]): 100}
    assert json.loads(said(served.chat(response_format={"type": "json_object"}, logit_bias=closing, seed=1))) == {}
    assert json.loads(said(served.chat(extra={"json_schema": {"enum": [7]}}))) == 7
    assert said(served.chat(extra={"grammar": 'root ::= "yes" | "no"'})) in ("yes", "no")
    assert re.fullmatch("[0-9]{3}", said(served.chat(extra={"regex": "[0-9]{3}"})))


def test_template_variables(thinker, dictate):
    prompts = dictate("")
    thinker.chat(reasoning_effort="low", extra={"chat_template_kwargs": {"greeting": "Hi ", "unread": 1}})
    assert prompts == ["Hi low<|im_start|>user :Hello<|im_end|><|im_start|>assistant:"]


def test_a_request_overrides_the_servers_defaults(served):
    with serving(served.model, defaults={"max_tokens": 3, "regex": "x+y{9}", "stop": None}) as server:
        assert server.chat().usage.completion_tokens == server.complete("a").usage.completion_tokens == 3
        assert said(server.chat(max_tokens=9, extra={"json_schema": {"const": 12345}})) == "12345"
