import json

import openai
import pytest
from support.serving import CHAT, HELLO, error_of, serving

pytestmark = pytest.mark.xdist_group("server")

ONE = {"messages": HELLO, "max_tokens": 1}
TOOL = {"type": "function", "function": {"name": "f"}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": None}, "messages: Field required"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]: should be an object"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        (user(None), "has no content"),
        (user(5), "messages[0].content: should be a string or a list of parts"),
        (user([{"type": "text"}]), "has no text"),
        (user([{"type": "image_url", "image_url": {"url": "data:;base64,"}}]), "only text"),
        (user([{"type": "input_audio", "input_audio": {}}]), "input_audio"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": [{"name": "f"}]}, "use tools"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 0}, "n: "),
        ({"n": 10**30}, "128"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"stop": [1]}, "stop[0]"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"word": 1}}, "token ids"),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is missing"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "not both"),
        ({"response_format": {"type": "json_object"}, "grammar": 'root ::= "a"'}, "one constraint"),
        ({"json_schema": {"type": "colour"}}, "colour"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [TOOL], "tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function"}}, "has no function"),
        ({"chat_template_kwargs": {"stream": False}}, "may not set 'stream'"),
        ({"chat_template_kwargs": {"logits_processor": 1}}, "may not set"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_chat(served, change, words):
    error = error_of(served.http.post(CHAT, json=ONE | {"stream": True} | change), 400)
    assert words in error.message
    assert error.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "empty"),
        ({"prompt": [1, "a"]}, "list of token ids"),
        ({"prompt": [True]}, "list of token ids"),
        ({"prompt": [10**30]}, "out of range"),
        ({"prompt": ["a"] * 100, "n": 100}, "2048"),
        ({"suffix": "b"}, "suffix"),
        ({"best_of": 3}, "best_of"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_completion(served, change, words):
    assert words in error_of(served.http.post("/v1/completions", json={"prompt": "a"} | change), 400).message


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud83d"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "seed": ' + b"9" * 10_000 + b"}",
        b'{"prompt": "a", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    ],
    ids=lambda body: str(body[:40]),
)
def test_a_bad_body(served, body):
    error_of(served.http.post("/v1/completions", content=body), 400)


def test_a_body_as_notepad_saves_it_and_curl_sends_it(endless):
    body = json.dumps({"prompt": "é\n", "max_tokens": 1, "echo": True}, ensure_ascii=False).encode("utf-8-sig")
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert endless.http.post("/v1/completions", content=body, headers=headers).json()["choices"][0]["text"] == "é\na"


def test_a_long_prompt_is_told_both_numbers(served):
    with pytest.raises(openai.BadRequestError, match=r"309 tokens.* 256") as caught:
        served.chat(user("x" * 300)["messages"], stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_each_request_has_the_whole_context(served):
    answer = served.complete([[5] * 250, [6] * 250], max_tokens=100, extra={"ignore_eos": True})
    assert [each.finish_reason for each in answer.choices] == ["length"] * 2
    assert answer.usage.completion_tokens == 2 * 7


def test_the_size_of_a_body(endless):
    fitting = json.dumps(ONE).encode().ljust(100_000)
    for wrap in (bytes, lambda body: iter([body[:60_000], body[60_000:]])):  # with a length, and chunked
        assert "100000" in error_of(endless.http.post(CHAT, content=wrap(fitting + b" ")), 413).message
        assert endless.http.post(CHAT, content=wrap(fitting)).status_code == 200
    error_of(endless.http.post(CHAT, content=bytes(20 << 20)), 413)


def test_unknown_paths_and_methods(served):
    for path in ("/v1/nothing", "/docs", "/redoc", "/openapi.json", "/%ff"):
        error_of(served.http.get(path), 404)
    response = served.http.get(CHAT)
    error_of(response, 405)
    assert response.headers["allow"] == "POST"


def test_the_key(endless):
    with serving(endless.model, api_key="secret") as server:
        for path in (CHAT, "/v1/completions", "/v1/embeddings", "/tokenize", "/detokenize"):
            assert error_of(server.http.post(path, json=ONE), 401).code == "invalid_api_key"
        for path in ("/v1/models", "/v1/models/tiny", "/metrics"):
            error_of(server.http.get(path), 401)
        for wrong in (b"secret", b"Bearer secre", b"Bearer secrets", b"Basic secret", b"Bearer", b"Bearer s\xe9cret"):
            error_of(server.http.get("/v1/models", headers={"Authorization": wrong}), 401)
        for right in ({"Authorization": "bearer secret"}, {"X-Api-Key": "secret"}):
            assert server.http.get("/metrics", headers=right).status_code == 200
        with pytest.raises(openai.AuthenticationError):
            server.chat()
        assert server.client.with_options(api_key="secret").models.list().data[0].id == "tiny"
        assert server.http.get("/health").json() == {"status": "ok"}
        assert server.http.get("/").status_code == 200


def test_no_other_site_by_default(served):
    for origin in ("https://other.example", "null", "http://127.0.0.1:1", f"{served.url}.other.example"):
        headers = {"Origin": origin, "Content-Type": "text/plain", "Access-Control-Request-Method": "POST"}
        for method in ("POST", "OPTIONS"):
            response = served.http.request(method, CHAT, content=json.dumps(ONE), headers=headers)
            assert error_of(response, 403).code == "origin_not_allowed"
            assert "access-control-allow-origin" not in response.headers
    assert served.http.post(CHAT, json=ONE, headers={"Origin": served.url}).status_code == 200
    for host in ("other.example:8080", "localhost.other.example", "127.0.0.1.other.example", "["):
        response = served.http.post(CHAT, json=ONE, headers={"Host": host, "Origin": f"http://{host}"})
        assert error_of(response, 403).code == "host_not_allowed"
    for host in ("LOCALHOST:1", "[::1]:8080", "app.localhost"):
        assert served.http.get("/health", headers={"Host": host}).status_code == 200


def test_allowed_sites(endless):
    site = {"Origin": "https://app.example"}
    with serving(endless.model, origins=(site["Origin"],), hosts=("llm.example",), api_key="secret") as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = server.http.options(CHAT, headers=site | asking)
        assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
        for key, status in (("secret", 200), ("wrong", 401)):
            response = server.http.post(CHAT, json=ONE, headers=site | {"X-Api-Key": key, "Host": "llm.example:443"})
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, site["Origin"])
        error_of(server.http.get("/health", headers={"Origin": "https://other.example"}), 403)


def test_a_large_body_is_answered_like_any_other(served):
    padding = {"unused": "x" * 300_000}
    assert served.http.post(CHAT, json=ONE | padding).json()["usage"]["prompt_tokens"] == 10
    assert "n: " in error_of(served.http.post(CHAT, json=ONE | padding | {"n": 0}), 400).message
