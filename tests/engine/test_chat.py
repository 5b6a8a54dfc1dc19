import json
import re

import jsonschema
import numpy as np
import pytest
from support.chats import CONTROL, END, FAMILIES, QUESTION, SPELLED, USER_DEFINED, family, tokenizer_with, tool, written

import ggjit as gg
from ggjit.sampling.sampler import Sampler, Sampling

SHORT = {"type": "string", "maxLength": 5}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
ODD = 'a"b> /x/ | %json {\\'
TOOLS = [
    tool("find", ["city", "days"], city=SHORT, days=DIGIT, unit={"enum": ["c", "1"]}, hot={"type": "boolean"}),
    tool("find_all", ["note", "at"], note={"anyOf": [SHORT, {"type": "null"}]}, at={"$ref": "#/$defs/place"}),
    tool("code", ["zip"], zip={"type": "string", "pattern": "^[0-9]{3}$"}),
    tool(ODD, [ODD], **{ODD: {"enum": [ODD]}}),
    {"type": "function", "function": {"name": "now"}},
]
TOOLS[1]["function"]["parameters"]["$defs"] = {"place": {"type": "object", "properties": {"x": DIGIT}}}
SCHEMAS = {each["function"]["name"]: each["function"].get("parameters", {"const": {}}) for each in TOOLS}


def steered(tokenizer, seed=0, wish="", room=2000, sampling=None, **options):
    """The reply of a model that says `wish` as far as it is let, and otherwise anything at all."""
    random, wished = np.random.default_rng(seed), [*tokenizer.encode(wish, parse_special=True), END] if wish else []

    def choose(sampling, guide):
        sampler = Sampler(sampling, [0], len(tokenizer), tokenizer, tokenizer.stop_tokens, guide=guide)
        for step in range(room):
            logits = random.normal(size=len(tokenizer)).astype(np.float32)
            logits[wished[step : step + 1]] = 100
            token = sampler(logits).token
            yield token, "stop" if sampler.done else "length" if step == room - 1 else None

    return written(tokenizer, choose, Sampling(temperature=0, **sampling or {}), room, **options)[0]


@pytest.mark.parametrize("kind", [CONTROL, SPELLED])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_that_says_anything_makes_valid_calls(name, kind):
    for seed, choice in enumerate(["required", *SCHEMAS]):
        wish = "<|channel|>c" if name == "harmony" else ""  # no reasoning, which would be long
        answer = steered(family(name, kind, "</think>"), seed, wish, tools=TOOLS, tool_choice=choice)
        assert (answer.finish_reason, answer.content) == ("tool_calls", ""), answer.text
        assert choice == "required" or [call.name for call in answer.tool_calls] == [choice]
        for call in answer.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED, SPELLED])
@pytest.mark.parametrize(
    ("name", "wish", "count"),
    [
        ("qwen", f"<think>\nHm <b>\n</think>\n\n{CALL}\n{CALL}", 2),
        (
            "coder",
            "<think>Hm <b></think>\n\n<tool_call>\n<function=find>\n<parameter=city>\n<a\n\n</parameter>\n"
            "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
            1,
        ),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm <b><|end|><|start|>assistant"
            "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
            1,
        ),
    ],
)
def test_a_forced_call_is_in_the_familys_own_words(name, wish, count, kind):
    tokenizer = family(name, kind, "{# </think> #}")
    answer = steered(tokenizer, wish=wish, tools=TOOLS, tool_choice="required")
    assert tokenizer.decode(answer.tokens, special=True) == wish
    assert (answer.reasoning, len(answer.tool_calls)) == ("Hm <b>", count)
    single = steered(tokenizer, wish=wish, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert len(single.tool_calls) == 1


@pytest.mark.parametrize("kind", [CONTROL, SPELLED])
@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": DIGIT},
        {"regex": "[0-9]"},
        {"grammar": "root ::= [0-9]"},
        {"grammar": '%llguidance {}\nstart: "7"'},
    ],
)
@pytest.mark.parametrize(
    ("name", "prompt_end", "wish"),
    [("qwen", "<think>\n", "Hm\n</think>\n\nNo"), ("harmony", "", "<|channel|>analysis<|message|>Hm<|end|>No")],
)
def test_a_constraint_is_on_the_content(name, prompt_end, wish, constraint, kind):
    answer = steered(family(name, kind, prompt_end), wish=wish, sampling=constraint)
    assert (answer.reasoning, answer.finish_reason) == ("Hm", "stop")
    assert re.fullmatch("[0-9]", answer.content)


@pytest.mark.parametrize("kind", [USER_DEFINED, SPELLED])
def test_endless_reasoning_leaves_room_for_the_call(kind):
    answer = steered(family("qwen", kind, "<think>"), wish="m" * 500, room=200, tools=TOOLS, tool_choice="now")
    assert (answer.reasoning, answer.finish_reason) == ("m" * 100, "tool_calls")


@pytest.mark.parametrize("kind", [CONTROL, SPELLED])
@pytest.mark.parametrize("name", ["coder", "v4"])
def test_forced_tags_come_in_any_order_and_hold_any_text(name, kind):
    tokenizer, tools = (
        family(name, kind, "</think>"),
        [tool("read", ["path"], path={"type": "string"}, at=DIGIT, n=DIGIT)],
    )
    arguments = {"n": 5, "path": "<a>b</parameter>\n</a>", "at": 9}
    wish = tokenizer.prompts.probe({}).family.write([("read", arguments)])
    (call,) = steered(tokenizer, wish=wish, tools=tools, tool_choice="read").tool_calls
    assert json.loads(call.arguments) == arguments


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED, SPELLED])
@pytest.mark.parametrize("reasoning", ["Hm", ""])
def test_a_model_may_open_reasoning_before_it_follows_a_schema(reasoning, kind):
    wish = f"<think>\n{reasoning}\n</think>\n\n[7]" if reasoning else "[7]"
    schema = {"type": "array", "items": DIGIT}
    answer = steered(family("qwen", kind, "{{ '\\n' }}"), wish=wish, sampling={"json_schema": schema})
    assert (answer.reasoning, answer.content, answer.finish_reason) == (reasoning, "[7]", "stop")


def test_white_space_that_a_constraint_asks_for_is_content():
    answer = steered(family("qwen", USER_DEFINED, "<think>\n"), wish="Hm</think>", sampling={"regex": r"\n a "})
    assert answer.content == "\n a "


def test_a_format_that_no_grammar_knows_does_not_prevent_a_call():
    tools = [tool("open", ["path"], path=SHORT | {"format": "file-path"})]
    assert len(steered(family("plain"), tools=tools, tool_choice="open").tool_calls) == 1


def test_with_a_schema_and_tools_the_model_gives_either():
    options = {"tools": TOOLS, "sampling": {"json_schema": DIGIT}}
    assert steered(family("qwen"), wish="7", **options).content == "7"
    assert [call.name for call in steered(family("qwen"), wish=CALL, **options).tool_calls] == ["now"]


def test_a_loop_with_a_model_that_knows_no_tools(model):
    messages = list(QUESTION)
    for choice in ("required", {"type": "function", "function": {"name": "find"}}):
        stream = model.chat(messages, tools=TOOLS[:1], tool_choice=choice, seed=1, stream=True)
        streamed = "".join(piece.arguments for delta in stream.deltas() for piece in delta.tool_calls)
        (call,) = stream.completion.tool_calls
        assert (call.arguments, stream.completion.finish_reason) == (streamed, "tool_calls")
        jsonschema.validate(json.loads(streamed), SCHEMAS["find"])
        messages += [stream.completion.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert stream.completion.cached_tokens > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": TOOLS[0]}, "should be a list"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\]"),
        ({"tools": TOOLS[:1] * 2}, "two tools are named 'find'"),
        ({"tools": [{"name": "f", "parameters": []}]}, "parameters of the tool 'f'"),
        ({"tools": [{"name": "f", "parameters": SHORT}], "tool_choice": "f"}, "parameters of the tool 'f'"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "cannot be set too"),
        ({"add_generation_prompt": "no"}, "True or False"),
        ({"continue_final_message": "words"}, "continue_final_message is True"),
        ({"continue_final_message": "thinking"}, "needs reasoning_content"),
        ({"tool_choice": "required"}, "no tools are given"),
        ({"tools": TOOLS, "tool_choice": "lose"}, "names 'lose'"),
        ({"tools": TOOLS, "tool_choice": 1}, "tool_choice should be"),
        ({"tools": TOOLS, "parallel_tool_calls": "no"}, "True or False"),
        ({"tools": TOOLS, "regex": "("}, "regular expression"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(gg.ArgumentError, match=words):
        steered(
            family("qwen"),
            sampling={"regex": options.get("regex")},
            **{k: options[k] for k in options.keys() - {"regex"}},
        )


def strict(tools):
    return [each | {"function": each["function"] | {"strict": True}} for each in tools]


@pytest.mark.parametrize("kind", [CONTROL, SPELLED])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_strict_call_is_held_to_its_schema_once_it_begins(name, kind):
    tokenizer = family(name, kind)
    syntax = tokenizer.prompts.probe({}).family
    good, bad = ({"city": "Oslo", "days": 3}, {"days": "many", "town": "Constantinople"})
    words = "" if syntax.channels else "So {1} <b>.\n"
    wish = words + syntax.write([("find", good)])
    answer = steered(tokenizer, wish=wish, tools=strict(TOOLS))
    assert (answer.content, [json.loads(call.arguments) for call in answer.tool_calls]) == (words.strip(), [good])
    wish = words + syntax.write([("find", bad)])
    assert [json.loads(call.arguments) for call in steered(tokenizer, wish=wish, tools=TOOLS).tool_calls] == [bad]
    (call,) = steered(tokenizer, wish=wish, tools=strict(TOOLS), parallel_tool_calls=False).tool_calls
    jsonschema.validate(json.loads(call.arguments), SCHEMAS["find"])
    lax = steered(tokenizer, wish=wish, tools=[TOOLS[0], *strict(TOOLS[1:])])
    assert [json.loads(call.arguments) for call in lax.tool_calls] == [bad]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_set_in_a_call_repeats_no_item(name):
    tokenizer, items = family(name), {"type": "array", "items": {"enum": [1, 2, 3]}}
    tools = [tool("pick", ["many", "once"], many=items, once=items | {"uniqueItems": True})]
    wish = tokenizer.prompts.probe({}).family.write([("pick", {"many": [1, 1], "once": [1, 1]})])
    for options in ({"tools": tools, "tool_choice": "pick"}, {"tools": strict(tools), "parallel_tool_calls": False}):
        (call,) = steered(tokenizer, wish=wish, **options).tool_calls
        jsonschema.validate(arguments := json.loads(call.arguments), tools[0]["function"]["parameters"])
        assert (arguments["many"], arguments["once"][0]) == ([1, 1], 1)


def test_strict_tools_leave_words_and_reasoning_free():
    draft = '<tool_call>{"name": "find", "arguments": {"days": "many"}}'
    answer = steered(family("qwen"), wish=f"<think>{draft}</think>No need.", tools=strict(TOOLS))
    assert (answer.reasoning, answer.content, answer.tool_calls) == (draft, "No need.", [])
    assert steered(family("llama"), wish='{"name": "Ada"}', tools=strict(TOOLS)).content == '{"name": "Ada"}'


@pytest.mark.parametrize(("days", "count"), [(3, 1), (30, 0)])
def test_a_strict_call_in_unclosed_reasoning_counts_only_if_it_fits(days, count):
    tokenizer = family("coder", USER_DEFINED, "<think>")
    call = tokenizer.prompts.probe({}).family.write([("find", {"city": "Oslo", "days": days})])
    assert len(steered(tokenizer, wish="Hm." + call, tools=strict(TOOLS)).tool_calls) == count


@pytest.mark.parametrize("name", ["qwen", "coder", "llama"])
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "word"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"type": "string", "pattern": r"^(a)\1($"},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"type": "array", "items": 7, "maxItems": "few"},
    ],
)
def test_what_cannot_be_enforced_leaves_the_rest_enforced(name, odd):
    tokenizer, tools = family(name), [tool("find", ["odd", "days"], odd=odd, days=DIGIT)]
    value = {"integer": 3, "array": []}.get(odd.get("type"), "aa")
    wish = tokenizer.prompts.probe({}).family.write([("find", {"odd": value, "days": 77})])
    for options in ({"tools": tools, "tool_choice": "find"}, {"tools": strict(tools), "parallel_tool_calls": False}):
        (call,) = steered(tokenizer, wish=wish, **options).tool_calls
        assert json.loads(call.arguments)["days"] in range(10)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": ["string", "null"], "enum": ["a", None]}, "a"),
        ({"type": ["string", "null"], "enum": ["a", None]}, None),
        ({"type": ["string", "null"], "maxLength": 3}, "12"),
        ({"const": "12", "type": "string"}, "12"),
        ({"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}], "default": None}, "1"),
        ({"anyOf": [DIGIT, {"type": "null"}]}, None),
        ({"type": "array", "items": {"$ref": "#/$defs/unit"}}, ["1"]),
    ],
)
@pytest.mark.parametrize("name", ["coder", "v4"])
def test_typed_values_stay_in_tags(name, schema, value):
    tokenizer, tools = family(name), [tool("find", ["x"], x=schema)]
    tools[0]["function"]["parameters"]["$defs"] = {"unit": {"type": "string", "enum": ["c", "1"]}}
    wish = tokenizer.prompts.probe({}).family.write([("find", {"x": value})])
    answer = steered(tokenizer, wish=wish, tools=strict(tools))
    assert (answer.text, json.loads(answer.tool_calls[0].arguments)) == (wish, {"x": value})


@pytest.mark.parametrize("name", ["qwen", "harmony"])
@pytest.mark.parametrize(
    ("prefill", "rest"),
    [('{"days":', "7}"), ('{\n  "days": ', "7}"), ("In JSON:", '{"days":7}'), ('{"days": 7}', "")],
)
def test_a_constraint_completes_a_prefill_that_fits_it(name, prefill, rest):
    schema = {"type": "object", "properties": {"days": {"const": 7}}, "required": ["days"]}
    messages = [*QUESTION, {"role": "assistant", "content": prefill}]
    tokenizer = tokenizer_with("{# " + FAMILIES[name][0] + " #}{{ messages | map(attribute='content') | join }}")
    answer = steered(tokenizer, wish="?", sampling={"json_schema": schema}, messages=messages)
    assert answer.content.replace(" ", "") == rest


def test_a_prefill_is_continued_by_default(model):
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    opened = model.tokenizer.render_chat(QUESTION) + "It is"
    assert model.tokenizer.render_chat(begun, continue_final_message=True) == opened
    ids = model.tokenizer.encode_chat(begun, continue_final_message=True)
    assert model.chat(begun, 8, seed=1).content == model.generate(ids, 8, seed=1).text
    for options, prompted in [
        ({"add_generation_prompt": True}, True),
        ({"continue_final_message": False}, True),
        ({"continue_final_message": False, "add_generation_prompt": False}, False),
    ]:
        assert model.chat(begun, 1, **options).prompt_tokens == len(model.tokenizer.encode_chat(begun, prompted))


@pytest.mark.parametrize(
    ("name", "wish"),
    [
        ("llama", '{"name": "find", "parameters": %s}'),
        ("qwen", '<tool_call>{"name":"find","arguments":%s}</tool_call>'),
    ],
)
def test_a_strict_call_may_be_compact_and_end_within_a_token(name, wish):
    tokenizer, arguments = (
        tokenizer_with(FAMILIES[name][0] + "{{ messages[0].content }}", ["}}"]),
        '{"city":"a","days":3}',
    )
    answer = steered(tokenizer, wish=wish % arguments, tools=strict(TOOLS))
    assert (answer.text, [call.arguments for call in answer.tool_calls]) == (wish % arguments, [arguments])
