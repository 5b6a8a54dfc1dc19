"""Ollama's API, through its own client and against its types."""

import json

import numpy as np
import ollama
import pytest
from support import coder, rerankers, tiny, variants
from support.calling import ARGUMENTS, AS_PROMPTED, CALL, REPLY
from support.serving import HELLO, serving
from support.smolvlm import noise, saved, user

import ggjit as gg
from ggjit.server import exchange

pytestmark = pytest.mark.xdist_group("server")

TWO = {"num_predict": 2}


def client(server):
    return ollama.Client(server.url, trust_env=False, verify=False)


def strictly(kind, line):
    """The client's types drop a field that they lack. Ollama also sends a call's id and index, and a token's bytes."""

    def known(value):
        if isinstance(value, dict):
            return {key: known(each) for key, each in value.items() if key not in ("id", "index", "bytes")}
        return list(map(known, value)) if isinstance(value, list) else value

    parsed = kind.model_validate_json(line, strict=True)
    assert parsed.model_dump(mode="json", exclude_unset=True, by_alias=True) == known(json.loads(line))
    return parsed


def weather(city: str, days: int):
    """The forecast."""


def test_a_streamed_round_of_tool_use(thinker, dictate):
    dictate(REPLY)
    *parts, last = client(thinker).chat("llama3", HELLO, tools=[weather], think=True, stream=True)
    said = {key: "".join(each.message.get(key) or "" for each in parts) for key in ("thinking", "content")}
    (call,) = [call for each in parts for call in each.message.tool_calls or ()]
    assert said == {"thinking": "Ask.", "content": "One moment."}
    assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS)
    assert (last.model, last.done, last.done_reason, last.eval_count) == ("llama3", True, "stop", len(REPLY.encode()))

    prompts = dictate("It snows.")
    result = {"role": "tool", "tool_name": "weather", "content": "Snow"}
    messages = [*HELLO, ollama.Message(role="assistant", tool_calls=[call], **said), result]
    answer = client(thinker).chat("llama3", messages, tools=[weather], think=False)
    assert answer.message.content == "It snows."
    assert f"One moment.{AS_PROMPTED}<|im_start|>tool " in prompts[0]
    assert (prompts[0][:3], ":Snow<|im_end|>" in prompts[0]) == ("low", True)  # this template's least effort
    assert answer.prompt_eval_count == len(thinker.model.tokenizer.encode(prompts[0], parse_special=True))


@pytest.mark.parametrize(
    ("results", "order"),
    [
        ([{}, {}], "01"),
        ([{"tool_name": "now"}, {"tool_name": "weather"}], "10"),
        ([{"name": "now"}, {}], "10"),
        ([{"tool_call_id": "own"}, {"tool_call_id": "unknown"}], "10"),
    ],
)
def test_results_are_paired_with_their_calls(thinker, dictate, results, order):
    prompts = dictate("Ok")
    calls = [{"function": {"index": 0, "name": "weather"}}, {"id": "own", "function": {"name": "now", "arguments": {}}}]
    answers = [{"role": "tool", "content": str(at)} | each for at, each in enumerate(results)]
    from_go = {"type": "function", "function": {"name": "now", "parameters": {"properties": None, "required": None}}}
    body = {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *answers], "tools": [from_go]}
    assert thinker.http.post("/api/chat", json=body).is_success
    assert f"tool call_1_0:{order[0]}<|im_end|><|im_start|>tool own:{order[1]}<" in prompts[0]


@pytest.mark.parametrize(
    ("path", "kind", "body"),
    [
        ("/api/chat", ollama.ChatResponse, {"messages": HELLO, "tools": [{"function": {"name": "weather"}}]}),
        ("/api/generate", ollama.GenerateResponse, {"prompt": "Hello", "system": "Be brief", "template": ""}),
    ],
)
def test_lines_as_curl_asks_for_them(thinker, dictate, path, kind, body):
    dictate(REPLY)
    body = body | {"logprobs": True, "top_logprobs": 1, "keep_alive": "1h30m", "options": {"num_ctx": 9}, "format": ""}
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = thinker.http.post(path, content=json.dumps(body), headers=headers)
    assert response.headers["content-type"] == "application/x-ndjson"
    *parts, last = (strictly(kind, line) for line in response.text.splitlines())
    assert ({each.done for each in parts}, last.done) == ({False}, True)
    assert last.total_duration >= last.load_duration + last.prompt_eval_duration > 0
    whole = strictly(kind, thinker.http.post(path, json=body | {"stream": False}).text)
    assert whole.get("message", whole).thinking == "Ask."
    assert len(whole.logprobs) == whole.eval_count == last.eval_count


def test_what_open_webui_sends_and_reads(thinker, dictate):
    dictate(CALL * 2)
    body = {"messages": HELLO, "system": "Unread", "tools": [{"function": {"name": "weather"}}], "stream": False}
    calls = thinker.http.post("/api/chat", json=body).json()["message"]["tool_calls"]
    assert [each["function"]["index"] for each in calls] == [0, 1]


def test_a_union_as_the_client_writes_it_keeps_its_type(thinker, dictate):
    def scale(by: int | float):
        """Scales."""

    dictate("<tool_call>\n<function=scale>\n<parameter=by>\n2\n</parameter>\n</function>\n</tool_call>")
    assert client(thinker).chat("a", HELLO, tools=[scale]).message.tool_calls[0].function.arguments == {"by": 2}


def test_a_context_carries_the_conversation(thinker, dictate):
    prompts = dictate("<think>Hm</think>Jä")
    *_, first = client(thinker).generate("a", "One", system="Be brief", context=[], stream=True)
    second = client(thinker).generate("a", "Two", context=first["context"])
    client(thinker).generate("a", "Three", context=second["context"])
    turns = ["system :Be brief", "user :One", "assistant :Jä", "user :Two", "assistant :Jä", "user :Three"]
    assert prompts[2] == "".join(f"<|im_start|>{each}<|im_end|>" for each in turns) + "<|im_start|>assistant:"


def test_options_and_formats(endless, served):
    assert client(endless).generate("a", "Hi", options={"stop": ["c"], "num_predict": -2}).response == "ab"
    assert client(endless).generate("a", "Hi", options=TWO).done_reason == "length"
    assert client(served).chat("a", HELLO, format={"const": 7}).message.content == "7"
    assert client(served).generate("a", "Hi", format="json", options=TWO).response.startswith("{")
    options = {"temperature": 1.5, "top_k": 9, "seed": 3}
    expected = served.model.chat(HELLO, 20, **options).content
    assert client(served).chat("a", HELLO, options=options | {"num_predict": 20}).message.content == expected


def test_raw_text_has_no_template_and_no_limit_of_its_own(endless):
    answer = client(endless).generate("a", "a", raw=True, options={"stop": ["bca" * 7]})
    assert (answer.prompt_eval_count, answer.eval_count, answer.done_reason) == (1, 21, "stop")


def test_a_suffix(tmp_path):
    with gg.load(coder.build(tmp_path)[0], device="cpu", threads=1) as model, serving(model) as server:
        answer = client(server).generate("a", "def f(", "):", options={"num_predict": 6, "temperature": 0})
        assert answer.response == model.infill("def f(", "):", 6, 0).text
        assert "insert" in client(server).show("a").capabilities


def test_images_are_data_only(seeing, tmp_path):
    expected, options = seeing.model.chat([user(noise(90, 70), "What")], 4, 0), {"num_predict": 4, "temperature": 0}
    (path := tmp_path / "a.png").write_bytes(saved(noise(90, 70)))
    assert client(seeing).generate("a", "What", images=[path], options=options).response == expected.content
    assert "vision" in client(seeing).show("a").capabilities
    for image in (str(path), f"{seeing.url}/icon.svg"):
        assert seeing.http.post("/api/chat", json={"messages": [HELLO[0] | {"images": [image]}]}).status_code == 400


def test_embeddings(tmp_path):
    path = variants.build(tmp_path, "bert") / "tokenizer.json"
    tiny.write_json(path, json.loads(path.read_text()) | {"post_processor": rerankers.KINDS["bert"].post_processor})
    with gg.load(path.parent, device="cpu", threads=1) as model, serving(model) as server:
        texts = ["the world", "the " * 700, ""]  # the last is only [CLS] and [SEP]
        answer = strictly(ollama.EmbedResponse, server.http.post("/api/embed", json={"input": texts}).text)
        np.testing.assert_allclose(answer.embeddings, model.embed(texts, True, truncate=True), atol=1e-6)
        assert answer.prompt_eval_count == len(model.tokenizer.encode(texts[0])) + model.context + 2
        np.testing.assert_allclose(client(server).embeddings("a", texts[0]).embedding, model.embed(texts[0], False))
        assert len(client(server).embed("a", texts[0], dimensions=8).embeddings[0]) == 8
        assert client(server).show("a").capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match="context length"):
            client(server).embed("a", texts, truncate=False)


def test_what_apps_ask_first(thinker):
    assert thinker.http.head("/").status_code == 200
    assert thinker.http.get("/api/version").json()["version"].count(".") == 2
    (listed,) = strictly(ollama.ListResponse, thinker.http.get("/api/tags").text).models
    (running,) = strictly(ollama.ProcessResponse, thinker.http.get("/api/ps").text).models
    shown = strictly(ollama.ShowResponse, thinker.http.post("/api/show", json={"name": "tiny"}).text)
    assert (listed.model, listed.details.family, running.context_length) == ("tiny", "llama", thinker.model.context)
    assert shown.modelinfo["llama.context_length"] == thinker.model.context
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert [each.status for each in client(thinker).pull("tiny", stream=True)] == ["success"]
    assert client(thinker).chat("tiny").done_reason == client(thinker).generate("tiny").done_reason == "load"
    assert client(thinker).generate("tiny", keep_alive=0).done_reason == "unload"
    assert len(client(thinker).ps().models) == 1  # a lone model stays


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt": "x" * 300}, "309 tokens"),
        ({"format": "yaml"}, "format"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"options": {"top_p": 5}}, "options.top_p"),
        ({"context": [1, 3000]}, "an earlier answer"),
        ({"template": "{{ .Prompt }}"}, "raw"),
    ],
)
def test_a_bad_request(served, change, words):
    response = served.http.post("/api/generate", json={"prompt": "Hi"} | change)
    assert (response.status_code, list(response.json())) == (400, ["error"])
    assert words in response.json()["error"]


def test_a_failure_in_a_stream(breaking):
    with pytest.raises(ollama.ResponseError, match=r"^the device is lost"):
        list(client(breaking).chat("a", HELLO, stream=True))


def test_pings_leave_each_line_an_object(endless, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.01)
    with endless.http.stream("POST", "/api/chat", json={"messages": HELLO}) as response:
        assert not json.loads(next(line for line in response.iter_lines() if not line.startswith("{")))["done"]
    endless.wait_for(running=0)
