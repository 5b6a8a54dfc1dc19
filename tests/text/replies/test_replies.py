import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import CONTROL, SPELLED, USER_DEFINED, family, replied, tokenizer_with, tool, wide
from support.work import within_lines

from ggjit.text.replies.parser import ReplyParser
from ggjit.text.replies.tools import check_tools
from ggjit.text.templates.template import plain_data

STRING = {"type": "string"}
TOOLS = [
    tool("find", city=STRING, days={"type": "integer"}, tags={"type": "array"}, hot={"type": "boolean"}),
    tool("find_all", note={"anyOf": [STRING, {"type": "null"}]}),
    tool("function"),
]
FIND, ALL = ("find", {"city": "Zürich"}), ("find_all", {})
CITY = '{"city": "Zürich"}'
QWEN = f'<tool_call>\n{{"name": "find", "arguments": {CITY}}}\n</tool_call>'
LLAMA = f'{{"name": "find", "parameters": {CITY}}}'
V3 = wide(f"<|tool~call~begin|>function<|tool~sep|>find\n```json\n{CITY}\n```<|tool~call~end|>")
HARMONY = f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{CITY}"
NESTED = "a\n<parameter=city>\n<parameter=other>\n</function>\nb"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def coder(name="find", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def deepseek(calls):
    return wide(f"<|tool~calls~begin|>{calls}<|tool~calls~end|>")


def dsml(block):
    return wide(
        f'<|DSML|{block}>\n<|DSML|invoke name="find">\n'
        '<|DSML|parameter name="city" string="true">12\n</|DSML|parameter>\n'
        '<|DSML|parameter name="tags" string="false">["a"]</|DSML|parameter>\n</|DSML|invoke>\n'
        f'<|DSML|invoke name="find_all">\n\n</|DSML|invoke>\n</|DSML|{block}>'
    )


# The family, the reply, and its content, reasoning and calls.
REPLIES = [
    ("plain", " Just <b>words</b> {}\n", " Just <b>words</b> {}\n", "", []),
    ("plain", QWEN, "", "", [FIND]),
    ("qwen", "<think>\nHm.\n</think>\n\nYes.", "Yes.", "Hm.", []),
    ("qwen", "<think>It keeps `<think></think>` in.\n</think>\n\nYes.", "Yes.", "It keeps `<think></think>` in.", []),
    ("qwen", "<think>Say `a`</think>`a`", "`a`", "Say `a`", []),
    ("qwen", "<think>A ` and\n```</think>Yes.", "Yes.", "A ` and\n```", []),
    ("qwen", f"<think>{QWEN}</think>Yes.", "Yes.", QWEN, []),
    ("qwen", f"<think>\n\n</think>\n\nFirst.\n{QWEN}\n{QWEN}\nThen.", "First.\nThen.", "", [FIND, FIND]),
    ("qwen", f'<tool_call>{{"arguments": {CITY}, "name": "find"}}', "", "", [FIND]),
    ("qwen", '<tool_call>{"name": "find_all"}</tool_call>', "", "", [ALL]),
    ("qwen", QWEN.replace(CITY, json.dumps(CITY)), "", "", [FIND]),
    ("qwen", QWEN.replace("Zürich", '</tool_call>\\"}\n'), "", "", [("find", {"city": '</tool_call>"}\n'})]),
    ("coder", "So.\n\n" + coder(city="Zürich") + "\n" + coder("find_all"), "So.", "", [FIND, ALL]),
    ("coder", coder(city=12, days=12, hot=True), "", "", [("find", {"city": "12", "days": 12, "hot": True})]),
    ("coder", coder(days="many", other="[1]"), "", "", [("find", {"days": "many", "other": [1]})]),
    ("coder", coder(city='  "a"</parameter>b\n'), "", "", [("find", {"city": '  "a"</parameter>b\n'})]),
    ("coder", coder(tags='["</parameter></function>"]'), "", "", [("find", {"tags": ["</parameter></function>"]})]),
    ("coder", coder("find_all", note="None"), "", "", [("find_all", {"note": None})]),
    ("coder", coder("find_all", note="None of it"), "", "", [("find_all", {"note": "None of it"})]),
    ("coder", coder(city="Zürich").removeprefix("<tool_call>\n"), "", "", [FIND]),
    ("coder", "<think>Hm.\n" + coder(city="Zürich"), "", "Hm.", [FIND]),
    ("coder", coder(city="a", days=1).replace("</parameter>\n", ""), "", "", [("find", {"city": "a", "days": 1})]),
    ("coder", coder(days=1, city="a").replace("</parameter>\n", ""), "", "", [("find", {"days": 1, "city": "a"})]),
    *[
        ("coder", coder(city="a", days=1).replace("</parameter>", end), "", "", [("find", {"city": "a", "days": 1})])
        for end in ("</parameter/>", "</parameter1>", "</parameter")
    ],
    ("coder", coder(city="a\n</parameters>"), "", "", [("find", {"city": "a\n</parameters>"})]),
    ("coder", coder(city="Zürich").replace("</parameter>", "</city>"), "", "", [FIND]),
    ("coder", coder(city="<city>\n</city>"), "", "", [("find", {"city": "<city>\n</city>"})]),
    ("coder", coder(city=NESTED), "", "", [("find", {"city": NESTED})]),
    *[("qwen", text, text, "", []) for text in (f"So:\n```xml\n{QWEN}\n```", f"````\n```\n{QWEN}", f"Say `{QWEN}`.")],
    *[("qwen", text + QWEN, text, "", [FIND]) for text in ("```\na\n```", "Run `ls`", "Use ``` or ` here.", "`a\nb")],
    ("nemo", f'[TOOL_CALLS] [{{"name": "find", "arguments": {CITY}, "id": "a"}}, {LLAMA}]', "", "", [FIND, FIND]),
    ("devstral", f"So.[TOOL_CALLS]find[ARGS]{CITY}[TOOL_CALLS]find_all[CALL_ID]a1[ARGS]{{}}", "So.", "", [FIND, ALL]),
    ("llama", LLAMA, "", "", [FIND]),
    ("llama", f"<|python_tag|>{LLAMA}; {LLAMA}", "", "", [FIND, FIND]),
    ("llama", '{"type":"function","name":"find_all","parameters":{}}', "", "", [ALL]),
    ("llama", f"Looking. <function=find>{CITY}</function>", "Looking.", "", [FIND]),
    ("llama", '<|python_tag|>find.call(city="Zürich")', "", "", [FIND]),
    ("llama", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', "", []),
    ("llama", f'{{"seen": {LLAMA}}}', f'{{"seen": {LLAMA}}}', "", []),
    ("llama", f"```json\n{LLAMA}\n```", f"```json\n{LLAMA}\n```", "", []),
    ("v3", "<think>Hm.</think>So." + deepseek(f"{V3}\n{V3}"), "So.", "Hm.", [FIND, FIND]),
    ("v3.1", deepseek(f"<|tool~call~begin|>find<|tool~sep|>{CITY}<|tool~call~end|>"), "", "", [FIND]),
    ("v3.1", deepseek("<|tool~call~begin|>function<|tool~sep|>{}<|tool~call~end|>"), "", "", [("function", {})]),
    ("v3.2", "So.\n\n" + dsml("function_calls"), "So.", "", [("find", {"city": "12\n", "tags": ["a"]}), ALL]),
    ("v4", dsml("tool_calls"), "", "", [("find", {"city": "12\n", "tags": ["a"]}), ALL]),
    ("harmony", ANALYSIS + "<|channel|>final<|message|>Yes.<|return|>", "Yes.", "Hm.", []),
    ("harmony", ANALYSIS + HARMONY + "<|call|>", "", "Hm.", [FIND]),
    ("harmony", " to=functions.find_all<|channel|>commentary json<|message|>{}<|call|>", "", "", [ALL]),
    ("harmony", "<|channel|>commentary<|message|>So.<|end|><|start|>assistant" + HARMONY, "So.", "", [FIND]),
    ("harmony", HARMONY.replace("Zürich", "<|end|>"), "", "", [("find", {"city": "<|end|>"})]),
    ("harmony", "<|channel|>analysis to=python<|message|>print(1)<|call|>", "", "print(1)", []),
    ("harmony", "<|channel|>commentary?commentary?<|end|><|start|>assistant" + HARMONY, "", "", [FIND]),
    ("harmony", "<|channel|>final It is final.<|return|>", "It is final.", "", []),
    ("harmony", "No header.", "No header.", "", []),
]


def calls_of(completion):
    return [(call.name, json.loads(call.arguments)) for call in completion.tool_calls]


@pytest.mark.parametrize(("name", "text", "content", "reasoning", "calls"), REPLIES)
def test_replies(name, text, content, reasoning, calls):
    for kind in (CONTROL, USER_DEFINED, SPELLED):
        tokenizer = family(name, kind)
        completion, _ = replied(tokenizer, text, tools=TOOLS)
        assert (completion.content, completion.reasoning, calls_of(completion)) == (content, reasoning, calls)
        assert completion.finish_reason == ("tool_calls" if calls else "stop")
        assert completion.text == tokenizer.decode(completion.tokens)
        assert len({call.id for call in completion.tool_calls}) == len(calls)


def parsed(name, parts, cut):
    parser = ReplyParser(family(name).prompts.probe({}).reply_format(""), check_tools(TOOLS))
    pieces = [piece for part in parts for piece in parser.feed(part)] + parser.finish(cut)
    return [(kind, "".join(piece.text for piece in run)) for kind, run in groupby(pieces, lambda piece: piece.kind)]


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(REPLIES), st.lists(st.integers(0, 250), min_size=2, max_size=20), st.booleans())
def test_any_split_of_any_damaged_reply_gives_the_same(reply, places, cut):
    name, whole = reply[:2]
    text = whole[: places[0]] + whole[places[1] :]  # a stretch is left out or repeated
    expected = parsed(name, [text], cut)
    assert parsed(name, [text[a:b] for a, b in pairwise([0, *sorted(places), None])], cut) == expected
    assert parsed(name, text, cut) == expected
    for (kind, arguments), (following, _) in pairwise([*expected, ("withdrawn" if cut else "", "")]):
        assert kind != "arguments" or following == "withdrawn" or isinstance(json.loads(arguments), dict)


@pytest.mark.parametrize(("name", "text"), [("qwen", QWEN), ("coder", coder(city="Zürich")), ("harmony", HARMONY)])
def test_arguments_come_as_they_are_written(name, text):
    _, deltas = replied(family(name), text, tools=TOOLS)
    first, *rest = [piece for delta in deltas for piece in delta.tool_calls]
    assert (first.index, first.name, first.id[:5]) == (0, "find", "call_")
    assert {(piece.index, piece.name, piece.id) for piece in rest} == {(0, None, None)}
    assert "ü" in [piece.arguments for piece in rest]
    completion, _ = replied(family(name), text[: text.index("ich")], cut=True, tools=TOOLS)
    assert (completion.finish_reason, completion.content) == ("length", "")
    assert [call.arguments for call in completion.tool_calls] == ['{"city": "Zür']


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", "Use <tool_call> for that."),
        ("qwen", "<tool_"),
        ("qwen", QWEN.replace("find", "lose")),
        ("qwen", QWEN.replace(CITY, "{city: 1}")),
        ("qwen", QWEN.replace(CITY, '{"city": "a", "days": 01}')),
        ("qwen", QWEN.replace(CITY, "[1]")),
        ("qwen", QWEN.replace(CITY, '{"tags": ' + "[" * 2000)),
        ("qwen", QWEN[:-20]),
        ("coder", coder(city="a").partition("</parameter>")[0]),
        ("devstral", "[TOOL_CALLS]lose[ARGS]{}"),
        ("llama", "<|python_tag|>print(1)"),
        ("llama", "<|python_tag|>find.call(city=open('x'))"),
        ("v3", deepseek(V3.replace("}", ",}"))),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_not_a_call_is_content(name, text):
    completion, deltas = replied(family(name, CONTROL), text, tools=TOOLS)
    assert (completion.content, completion.tool_calls, completion.finish_reason) == (text, [], "stop")
    assert any(delta.withdrawn for delta in deltas) == any(delta.tool_calls for delta in deltas)


def test_a_call_after_a_withdrawn_one_has_its_own_index():
    broken = QWEN.replace('"}', '",}')
    completion, deltas = replied(family("qwen"), broken + QWEN, tools=TOOLS)
    assert (completion.content, calls_of(completion)) == (broken, [FIND])
    assert [piece.index for delta in deltas for piece in delta.tool_calls if piece.id] == [0, 1]


@pytest.mark.parametrize("options", [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_nothing_is_a_call(options):
    for name, text, content in [("qwen", QWEN, QWEN), ("llama", LLAMA, LLAMA), ("harmony", HARMONY, CITY)]:
        completion, _ = replied(family(name), text, **options)
        assert (completion.content, completion.tool_calls, completion.finish_reason) == (content, [], "stop")


def test_a_broken_call_in_a_list_leaves_those_before_it():
    text = f"[TOOL_CALLS][{LLAMA}, {LLAMA.replace('}}', ',}}')}]"
    assert calls_of(replied(family("nemo"), text, tools=TOOLS)[0]) == [FIND]


def test_the_first_call_ends_a_reply_that_may_have_one():
    completion, _ = replied(family("qwen"), f"{QWEN}\n{QWEN}", tools=TOOLS, parallel_tool_calls=False)
    assert (completion.text, calls_of(completion), completion.finish_reason) == (QWEN, [FIND], "tool_calls")


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED, SPELLED])
def test_reasoning_that_the_prompt_opened(kind):
    completion, _ = replied(family("qwen", kind, "<think>\n"), "Hm.\n</think>\n\nYes.")
    assert completion.message == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    completion, _ = replied(family("qwen", kind, "<think>\n"), "Hm, </", cut=True)
    assert (completion.reasoning, completion.content) == ("Hm, </", "")
    completion, _ = replied(family("qwen", kind, "<think></think>"), "Yes.")
    assert (completion.reasoning, completion.content) == ("", "Yes.")


def test_a_stop_string_cuts_content_and_keeps_markers_in_their_places():
    text = ANALYSIS + "<|channel|>final<|message|>Yes. No."
    completion, _ = replied(family("harmony", CONTROL), text, stop=["Hm.assistantfinally", " No"])
    assert (completion.text, completion.reasoning, completion.content) == (
        "analysisHm.assistantfinalYes.",
        "Hm.",
        "Yes.",
    )


def test_the_template_decides_the_family_before_the_vocabulary():
    tagged = ["<|python_tag|>"]
    assert calls_of(replied(tokenizer_with("x", tagged), LLAMA, tools=TOOLS)[0]) == [FIND]
    assert calls_of(replied(tokenizer_with("<tool_call>", tagged), LLAMA, tools=TOOLS)[0]) == []


OPEN_VALUE = "<tool_call>\n<function=find>\n<parameter=tags>\n"


@pytest.mark.parametrize(
    ("name", "head", "run"),
    [
        ("qwen", "", "<tool_call>"),
        ("qwen", "", '<tool_call>{"name": "'),
        ("qwen", '<tool_call>{"name": "find", "arguments": {"a": ', "["),
        ("qwen", "<think>", " "),
        ("coder", OPEN_VALUE, "\n</parameter>  "),
        ("coder", OPEN_VALUE, '["\n</parameter>\n<parameter=tags>\n'),
        ("coder", "", "<function=find><parameter="),
        ("llama", "", '{"name": "find"}'),
        ("llama", "", '}{"id":['),
        ("llama", "<|python_tag|>find.call(a=", "-"),
        ("llama", "<|python_tag|>find.call(a=", "1+"),
        ("v3", "", wide("<|tool~call~begin|>function")),
        ("harmony", "", "<|start|>to=find<|message|>{"),
        ("harmony", "<|channel|>", "to=find "),
    ],
)
def test_long_adversarial_replies_take_no_quadratic_time(name, head, run):
    text = head + run * (12_000 // len(run)) + "1)"
    pieces, limit = [text[at : at + 7] for at in range(0, len(text), 7)], 200 * len(text)
    assert within_lines(limit, parsed, name, pieces, False) == within_lines(limit, parsed, name, [text], False)


@pytest.mark.parametrize(
    "value", ['["\\ud800"]', f"[{'9' * 400} + 1j]", "[" * 150 + "]" * 150, "[" * 5000 + "]" * 5000]
)
def test_any_value_makes_arguments_that_can_be_sent_and_sent_back(value):
    (_, name), (_, arguments) = parsed("coder", [coder(tags=value)], False)
    assert name == "find"
    assert plain_data(json.loads(arguments.encode())) in ({"tags": value}, {"tags": ["\ud800"]})
