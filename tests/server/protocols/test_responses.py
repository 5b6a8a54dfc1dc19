"""OpenAI's Responses, through its own client and its Agents SDK, and against its types."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.calling import ARGUMENTS, AS_PROMPTED, CALL, LONG_ARGUMENTS, LONG_CALL, REPLY, SCHEMA
from support.serving import error_of, read_named_events, serving, strictly
from support.smolvlm import data_url, noise, saved, user

import ggjit as gg
from ggjit.server import exchange
from ggjit.server.protocols import response_store

pytestmark = pytest.mark.xdist_group("server")

PATH = "/v1/responses"
ASK = {"model": "gpt", "input": "Hello"}
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]


def answer(server, **body):
    response = server.http.post(PATH, json=ASK | body)
    assert response.status_code == 200, response.text
    return strictly(Response, response.json())


def events_of(server, **body):
    events = [strictly(ResponseStreamEvent, each) for each in server.named_events(PATH, **ASK | body)]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    return events


@pytest.mark.parametrize("history", ["items", "previous", "references"])
def test_a_streamed_round_of_tool_use(thinker, dictate, history):
    dictate(REPLY)
    with thinker.client.responses.stream(**ASK, tools=TOOLS, instructions="First", store=history != "items") as stream:
        assert "".join(each.delta for each in stream if each.type == "response.output_text.delta") == "One moment."
        first = stream.get_final_response()
    thought, _, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("Ask.", "weather", ARGUMENTS)

    prompts = dictate("It snows.")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
    said = first.output if history == "items" else [{"type": "item_reference", "id": x.id} for x in first.output]
    rest = {"input": [{"role": "user", "content": "Hello"}, *said, result]}
    if history == "previous":
        rest = {"input": [result], "previous_response_id": first.id}
    last = thinker.client.responses.create(model="gpt", tools=TOOLS, instructions="Second", **rest)
    assert (last.output_text, last.status) == ("It snows.", "completed")
    assert prompts[0].partition("<|im_start|>")[2] == (
        f"system :Second<|im_end|><|im_start|>user :Hello<|im_end|><|im_start|>assistant :One moment.{AS_PROMPTED}"
        f"<|im_start|>tool {call.call_id}:Snow<|im_end|><|im_start|>assistant:"
    )
    assert last.usage.input_tokens == len(thinker.model.tokenizer.encode(prompts[0], parse_special=True))
    assert last.usage.input_tokens_details.cached_tokens > 0


def test_events_are_in_order_and_of_the_clients_types(thinker, dictate):
    dictate(REPLY)
    events = events_of(thinker, tools=TOOLS, top_logprobs=1)
    assert [each.type.removeprefix("response.") for each in events if not each.type.endswith(".delta")] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done", "completed"),
    ]
    final = events[-1].response
    assert [each.item for each in events if each.type == "response.output_item.done"] == final.output
    assert "".join(each.token for each in final.output[1].content[0].logprobs).endswith("One moment.")
    assert final.usage.output_tokens_details.reasoning_tokens == len("<think>Ask.</think>")
    assert strictly(Response, thinker.http.get(f"{PATH}/{final.id}").json()) == final


@pytest.mark.parametrize("custom", [False, True])
def test_a_long_call_comes_in_pieces(thinker, dictate, custom):
    dictate(LONG_CALL.replace("city", "input").replace(', "days": 2', "") if custom else LONG_CALL)
    events = events_of(thinker, tools=[{"type": "custom", "name": "weather"}] if custom else TOOLS)
    deltas, (call,) = [each.delta for each in events if each.type.endswith(".delta")], events[-1].response.output
    assert len(deltas) > 100
    assert "".join(deltas) == (call.input if custom else call.arguments)
    assert call.input == LONG_ARGUMENTS["city"] if custom else json.loads(call.arguments) == LONG_ARGUMENTS


def test_a_long_call_that_is_cut_or_malformed_is_never_done(thinker, dictate):
    dictate(LONG_CALL)
    *events, last = events_of(thinker, tools=TOOLS, max_output_tokens=len(LONG_CALL) - 18)
    assert (events[-1].type, last.response.output) == ("response.function_call_arguments.delta", [])
    dictate(broken := LONG_CALL.replace('"days"', "days"))
    *_, delta, error, failed = events_of(thinker, tools=TOOLS)
    assert (delta.type, failed.type) == ("response.function_call_arguments.delta", "response.failed")
    assert "malformed call to 'weather'" in error.message
    assert answer(thinker, tools=TOOLS).output_text == broken


def test_less_usual_histories(thinker, dictate):
    dictate(f"One.{CALL}Two.")
    first = answer(thinker, tools=TOOLS)
    assert [each.type for each in first.output] == ["message", "function_call", "message"]
    prompts, file = dictate("Ok"), {"type": "input_file", "filename": "a.pdf", "file_data": "AA=="}
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    result = {"type": "function_call_output", "output": [file]}
    items = [{"role": "user", "content": "Hi"}, searched, *({"id": each.id} for each in first.output), result]
    answer(thinker, input=items, tools=[*TOOLS, {"type": "image_generation"}])
    assert f"Hi<|im_end|><|im_start|>assistant :One.\nTwo.{AS_PROMPTED}<|im_start|>tool " in prompts[0]
    assert "input_file is left out" in prompts[0]


def test_what_codex_sends(thinker, dictate):
    prompts = dictate('<tool_call>\n{"name": "files__patch", "arguments": {"input": "a\\nb"}}\n</tool_call>')
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "x"}}
    spaces = [{"type": "namespace", "name": "files", "description": "", "tools": [patch]}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": spaces},
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": x} for x in "AB"]},
        {"role": "user", "content": "Hello"},
        {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
    ]
    body = {"tools": [{"type": "web_search"}], "store": False, "include": ["reasoning.encrypted_content"]}
    final = events_of(thinker, input=items, reasoning={"effort": "low", "summary": "auto"}, **body)[-1].response
    (call,) = final.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "a\nb")
    error_of(thinker.http.get(f"{PATH}/{final.id}"), 404)

    image = [{"type": "input_image", "image_url": data_url(saved(noise(9, 9)))}]
    items += [call.to_dict(), {"type": "custom_tool_call_output", "call_id": call.call_id, "output": image}]
    answer(thinker, input=items, max_output_tokens=1, **body)
    assert prompts[0].startswith("low")
    assert "web_search" not in prompts[0]
    for words in (":A\n\nB<|im_end|>", 'files__patch({"input": "a\\nb"})', f"{call.call_id}:[An image is left out"):
        assert words in prompts[1]


def test_reasoning_goes_back_to_the_template(endless_folder):
    template = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }};{% endfor %}"
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]}
    said = [{"role": "user", "content": "A"}, thought, thought, {"role": "assistant", "content": "B"}]
    with gg.load(endless_folder, device="cpu", threads=1, chat_template=template) as model, serving(model) as server:
        usage = answer(server, input=[*said, said[0]], max_output_tokens=0).usage
    assert usage.input_tokens == len("|A;HmHm|B;|A;")


def test_a_schema_and_a_forced_call(served, endless):
    class Seven(pydantic.BaseModel):
        n: int = pydantic.Field(ge=7, le=7)

    assert served.client.responses.parse(**ASK, text_format=Seven, temperature=0).output_parsed == Seven(n=7)
    closed = TOOLS[0] | {"name": "f", "parameters": {"type": "object", "additionalProperties": False}}
    for choice in ({"type": "function", "name": "f"}, {"type": "allowed_tools", "mode": "required", "tools": [closed]}):
        one = {"max_output_tokens": 200, "parallel_tool_calls": False}
        assert [x.name for x in answer(endless, tools=[*TOOLS, closed], tool_choice=choice, **one).output] == ["f"]


def test_an_image(seeing):
    parts = [{"type": "input_image", "image_url": data_url(saved(noise(90, 70)))}, {"type": "input_text", "text": "A"}]
    got = answer(seeing, input=[{"role": "user", "content": parts}], max_output_tokens=4, temperature=0)
    assert got.output_text == seeing.model.chat([user(noise(90, 70), "A")], 4, 0).content


def test_an_answer_that_is_cut(endless):
    last = events_of(endless, max_output_tokens=2)[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output_text, last.response.output[0].status) == ("ab", "incomplete")


def test_a_failure_in_a_stream(breaking):
    *_, error, failed = events_of(breaking)
    assert (error.type, failed.type, failed.response.status) == ("error", "response.failed", "failed")
    assert error.message == failed.response.error.message == "the device is lost"


def test_a_ping_repeats_the_output_so_far(endless, monkeypatch):
    """OpenAI's JavaScript client replaces its response with a ping's, and fails on a delta of an item that it lacks."""
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)
    with endless.http.stream("POST", PATH, json=ASK | {"stream": True}) as response:
        text = ""
        for event in read_named_events(response.iter_lines()):
            text += event.get("delta", "")
            if text and event["type"] == "response.in_progress":
                break
        assert event["response"]["output"][0]["content"][0]["text"] == text
    endless.wait_for(running=0)


def test_the_store_is_bounded(endless, monkeypatch):
    def kept(*responses):
        return [server.http.get(f"{PATH}/{each.id}").is_success for each in responses]

    monkeypatch.setattr(response_store, "MAX_BYTES", 5000)
    padded = [{"role": "user", "content": "Hi"}, {"type": "reasoning", "summary": [{"text": "", "unused": "x" * 1200}]}]
    with serving(endless.model, max_body=3000) as server:
        first, second = (answer(server, input=padded, max_output_tokens=1) for _ in range(2))
        third = answer(server, max_output_tokens=1, previous_response_id=first.id)
        assert kept(first, second, third) == [True, False, True]
        error_of(server.http.post(PATH, json={"input": padded * 2, "previous_response_id": third.id}), 413)
        assert error_of(server.http.get(f"{PATH}/{third.id}?stream=true"), 400).param == "stream"
        server.client.responses.delete(third.id)
        refusal = error_of(server.http.post(PATH, json=ASK | {"previous_response_id": third.id}), 400)
        assert refusal.code == "previous_response_not_found"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"input": []}, "input is missing"),
        ({"input": "x" * 300}, "309 tokens"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]: has no call_id"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "not found"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]}, "data URL"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, "input_file"),
        ({"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "has no schema"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
)
def test_a_bad_request(served, change, words):
    assert words in error_of(served.http.post(PATH, json=ASK | {"stream": True} | change), 400).message


@pytest.mark.exhaustive
@pytest.mark.slow
def test_an_agent_of_the_agents_sdk_completes_a_task(thinker, dictate):
    import agents  # slow to import

    asked, prompts = [], []

    @agents.function_tool
    def weather(city: str, days: int) -> str:
        asked.append({"city": city, "days": days})
        prompts.append(dictate("<think>Done.</think>Take a coat."))
        return "Snow"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(base_url=f"{thinker.url}/v1", api_key="none", http_client=http) as client:
            model = agents.OpenAIResponsesModel("tiny", client)
            agent = agents.Agent("Guide", instructions="Advise.", tools=[weather], model=model)
            result = agents.Runner.run_streamed(agent, "What do I wear?")
            async for _ in result.stream_events():
                pass
            return result.final_output

    agents.set_trace_processors([])  # its own would send traces to OpenAI
    agents.set_tracing_disabled(True)
    dictate(f"<think>Ask.</think>{CALL}")
    assert (asyncio.run(run()), asked) == ("Take a coat.", [ARGUMENTS])
    assert ":Snow<|im_end|>" in prompts[0][0]
