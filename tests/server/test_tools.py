import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.serving import CHAT, HELLO, error_of, strictly

pytestmark = pytest.mark.xdist_group("server")


def tool(name):
    schema = {"properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", **schema}}}


TOOLS = [tool("weather"), tool("time")]
TWO_CALLS = (
    '<think>Both.</think><tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {"city": "Köln"}}\n</tool_call>'
)


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def test_calls_and_reasoning_whole_and_streamed(thinker, dictate):
    dictate(TWO_CALLS)
    body = {"messages": HELLO, "tools": TOOLS}
    (whole,) = strictly(ChatCompletion, thinker.http.post(CHAT, json=body).json(), ["reasoning_content"]).choices
    with thinker.client.chat.completions.stream(model="any", **body) as stream:
        (joined,) = stream.get_final_completion().choices
    for choice in (whole, joined):
        assert calls_of(choice.message) == [("weather", {"city": "Oslo"}), ("time", {"city": "Köln"})]
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Both.")
        assert len({call.id for call in choice.message.tool_calls}) == 2
    assert whole.message.content is None

    chunks = [strictly(ChatCompletionChunk, each, ["reasoning_content"]) for each in thinker.events(CHAT, **body)]
    pieces = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or () if call.index == 0]
    assert len(pieces) > 2
    assert [(each.type, each.function.name) for each in pieces[:2]] == [("function", "weather"), (None, None)]


def test_results_go_back_to_the_model(thinker, dictate):
    prompts = dictate(TWO_CALLS)
    message = thinker.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "Snow"}]}
    thinker.chat([*HELLO, message, result], tools=TOOLS, max_tokens=1)
    assert 'assistant :weather({"city": "Oslo"})<|im_end|>' in prompts[1]
    assert f"<|im_start|>tool {call.id}:Snow<|im_end|>" in prompts[1]


def test_none_makes_no_call(thinker, dictate):
    dictate(TWO_CALLS)
    (choice,) = thinker.chat(tools=TOOLS, tool_choice="none").choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "time"}),
        ({"type": "function", "function": {"name": "time"}}, {"time"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("weather")]}}, {"weather"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_model_of_random_weights_is_made_to_call(thinker, choice, names):
    quiet = {"chat_template_kwargs": {"enable_thinking": False}}
    answer = thinker.chat(
        tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, max_tokens=300, seed=1, extra=quiet
    )
    ((name, arguments),) = calls_of(answer.choices[0].message)
    assert name in names
    assert arguments in ({"city": "Oslo"}, {"city": "Köln"})


def test_a_tool_that_is_not_there(thinker):
    absent = {"type": "function", "function": {"name": "absent"}}
    for choice in (absent, {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [absent]}}):
        body = {"messages": HELLO, "tools": TOOLS, "tool_choice": choice}
        assert "absent" in error_of(thinker.http.post(CHAT, json=body), 400).message
