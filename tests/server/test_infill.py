import json

import pytest
from support import coder, scripted, tiny
from support.serving import error_of, serving

import ggjit as gg

pytestmark = pytest.mark.xdist_group("server")

CODE = {"input_prefix": "def f(", "input_suffix": "):"}


@pytest.fixture(scope="module")
def coding(tmp_path_factory):
    folder, _ = coder.build(tmp_path_factory.mktemp("coder"))
    with gg.load(folder, device="cpu", threads=1) as model, serving(model, api_key="key") as server:
        server.http.headers["authorization"] = "Bearer key"
        yield server


def infill(server, **fields):
    response = server.http.post("/infill", json=CODE | fields)
    assert response.status_code == 200, response.text
    return response.json()


def streamed(server, **fields):
    *events, rest = server.http.post("/infill", json=CODE | fields | {"stream": True}).text.split("\n\n")
    assert not rest
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_an_editors_requests(coding):
    files = [{"filename": "a.py", "text": "x = 1\n" * 8, "time": [1, 2]}]
    empty = {"input_prefix": "", "input_suffix": "", "n_predict": 0, "samplers": [], "t_max_predict_ms": 1}
    assert infill(coding, **empty, input_extra=files, response_fields=[""]) == {}
    options = {"top_k": 3, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "seed": 1}
    wanted = ["content", "timings/cache_n", "timings/predicted_per_second", "truncated", "no/such"]
    answer = infill(coding, input_extra=files, n_predict=8, id_slot=0, response_fields=wanted, **options)
    assert [*answer] == wanted[:-1]
    assert answer["timings/cache_n"] > 48
    assert (
        answer["content"] == coding.model.infill("def f(", "):", 8, extra={"a.py": "x = 1\n" * 8}, **options).text != ""
    )


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({}, "a\n  b\n c\nd", "eos", ""),
        ({"n_predict": 3}, "a\n ", "limit", ""),
        ({"stop": ["zz", " c"]}, "a\n  b\n", "word", " c"),
        ({"n_indent": 2}, "a\n  b\n ", "limit", ""),
        ({"t_max_predict_ms": 1e-9}, "a\n", "limit", ""),
    ],
)
def test_how_an_answer_ends(coding, monkeypatch, fields, content, stop_type, word):
    def stream(prompt, **options):
        script = [*scripted.byte_ids("a\n  b\n c\nd"), 0, 0]

        def force(ids, logits):
            logits[script[len(ids) - len(prompt.ids)]] += 1000

        return gg.Model.stream(coding.model, prompt, logits_processor=force, **options)

    monkeypatch.setattr(coding.model, "stream", stream)
    whole, events = infill(coding, **fields), streamed(coding, **fields)
    assert whole["content"] == "".join(each["content"] for each in events) == content
    assert [each["stop"] for each in events] == [False] * (len(events) - 1) + [True]
    for last in (whole, events[-1]):
        assert (last["stop_type"], last["stopping_word"]) == (stop_type, word)
    coding.wait_for(running=0)


def test_a_long_file_is_cut_to_fit(coding):
    answer = infill(coding, input_prefix="1" * 1_000_000, input_extra=[{"text": "2" * 999}], n_predict=1)
    assert (answer["truncated"], answer["tokens_evaluated"]) == (True, tiny.CONTEXT * 7 // 8)


def test_a_completion_with_a_suffix(coding):
    options = {"max_tokens": 8, "seed": 1}
    answer = coding.http.post("/v1/completions", json={"prompt": "def f(", "suffix": "):"} | options).json()
    assert answer["choices"][0]["text"] == coding.model.infill("def f(", "):", **options).text != ""


def test_refusals(coding, served):
    assert "fill in the middle" in error_of(served.http.post("/infill", json=CODE), 400).message
    error_of(coding.http.post("/infill", json=CODE, headers={"authorization": "Bearer other"}), 401)
    for fields, param in (({"input_suffix": None}, "input_suffix"), ({"input_extra": [{}]}, "input_extra[0].text")):
        assert error_of(coding.http.post("/infill", json=CODE | fields), 400).param == param
