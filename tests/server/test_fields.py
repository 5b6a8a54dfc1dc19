import pytest
from support.serving import CHAT, HELLO, error_of

pytestmark = pytest.mark.xdist_group("server")

ROUTES = {CHAT: {"messages": HELLO}, "/v1/completions": {"prompt": "Hello"}}
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
# A value that changes the answer, and one that does not.
FIELDS = {
    "top_a": (0.5, 0),
    "adaptive_target": (0.5, -1),
    "stop_token_ids": ([5], []),
    "encoder_repetition_penalty": (1.5, 1),
    "add_bos_token": (False, True),
    "min_tokens": (3, 0),
    "guided_choice": (["a"], None),
    "skip_special_tokens": (False, True),
    "prompt_logprobs": (0, None),
}


def answer(served, route, **fields):
    response = served.http.post(route, json=ROUTES[route] | GREEDY | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_field_that_is_not_honoured_is_refused_unless_it_is_off(served, route):
    for name, (on, _) in FIELDS.items():
        error = error_of(served.http.post(route, json=ROUTES[route] | {name: on}), 400)
        assert (error.param, error.code) == (name, "unsupported_parameter")
        assert name in error.message
    off = {name: value for name, (_, value) in FIELDS.items()} | {"dry_base": 1.75, "cache_prompt": True}
    assert answer(served, route, **off) == answer(served, route)


def test_other_spellings_of_honoured_fields(served):
    plain, unpenalized = answer(served, CHAT), ["top_k", "typ_p", "top_p", "min_p", "temperature"]
    assert answer(served, CHAT, samplers="edkypmxt") == answer(served, CHAT, samplers=unpenalized) == plain
    assert answer(served, CHAT, max_tokens=None, max_new_tokens=12) == plain
    assert answer(served, CHAT, logit_bias={"5": False}) == answer(served, CHAT, logit_bias={"5": -100})
    assert answer(served, CHAT, dry_base=0, dry_sequence_breakers='["a"]', samplers=[*unpenalized, "tfs_z"]) == plain
    assert error_of(served.http.post(CHAT, json=ROUTES[CHAT] | {"samplers": 3}), 400).param == "samplers"


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 0.4, "top_n_sigma": 1.5, "dynatemp_range": 0.5, "dynatemp_exponent": 2},
        {"dry_multiplier": 3, "dry_base": 2, "dry_allowed_length": 0, "dry_sequence_breakers": ["l"]},
        {"xtc_probability": 0.5, "xtc_threshold": 0.02, "samplers": "tkx"},
        {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.3},
    ],
)
def test_llama_servers_samplers(served, fields):
    options = GREEDY | {"temperature": 1, "seed": 1, "max_tokens": 40}
    wanted = served.model.generate("Hello", **options, **fields).text
    assert wanted != served.model.generate("Hello", **options).text
    assert answer(served, "/v1/completions", **options, **fields)[0]["text"] == wanted


def test_history_with_a_null_result_and_redacted_reasoning(served):
    def history(result, *thoughts):
        call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
        called = {"role": "assistant", "content": [*thoughts, {"type": "text", "text": "Wait."}], "tool_calls": [call]}
        return [*HELLO, called, {"role": "tool", "tool_call_id": "a", "content": result}]

    odd = history(None, {"type": "redacted_thinking", "data": "x"})
    assert answer(served, CHAT, messages=odd) == answer(served, CHAT, messages=history(""))


def test_a_field_of_the_other_route_is_refused(served):
    for route, name, value in ((CHAT, "echo", True), ("/v1/completions", "tools", [{}]), (CHAT, "best_of", 2)):
        assert error_of(served.http.post(route, json=ROUTES[route] | {name: value}), 400).param == name


def test_repetition_penalty_covers_the_whole_sequence(served):
    ids = list(range(5, 100))
    wanted = served.model.generate(ids, **GREEDY, repeat_penalty=0.2, repeat_last_n=-1).text
    assert wanted != served.model.generate(ids, **GREEDY).text
    assert answer(served, "/v1/completions", prompt=ids, repetition_penalty=0.2)[0]["text"] == wanted


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": {"effort": "high"}},
        {"think": "high"},
        {"reasoning_effort": "high", "thinking": {"type": "enabled"}},
    ],
)
def test_effort_under_other_names(thinker, dictate, fields):
    prompts = dictate("<think>Hm.</think>Yes")
    usage = thinker.http.post(CHAT, json={"messages": HELLO} | fields).json()["usage"]
    assert prompts[0].startswith("high")
    assert (
        len("Hm.") <= usage["completion_tokens_details"]["reasoning_tokens"] <= usage["completion_tokens"] - len("Yes")
    )


def test_a_budget_for_reasoning_is_refused(served):
    body = {"messages": HELLO, "thinking": {"type": "enabled", "budget_tokens": 100}}
    assert "budget_tokens" in error_of(served.http.post(CHAT, json=body), 400).message
