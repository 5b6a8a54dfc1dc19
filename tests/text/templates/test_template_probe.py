import copy
import json
import re

import pytest
from support.chats import CONTROL, END, QUESTION, THINK, USER_DEFINED, tokenizer_with, tool

from ggjit.errors import ArgumentError
from ggjit.text.templates.template_probe import knows_reasoning

TOOLS = [tool("find", city={"type": "string"})]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content + '' }}{% endfor %}"


def showing(arguments, calls="m.tool_calls", content="m.content + ''"):
    """A template with tools, of which the arguments give the expressions for some parts."""
    return (
        "{% if tools %}{{ tools | map(attribute='function') | map(attribute='name') | tojson }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ " + content + " }}{% if 'tool_calls' in m %}"
        "{% for c in " + calls + " %}{% set a = c.function.arguments %}{{ c.function.name }}{{ " + arguments + " }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )


def turn(*arguments):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "find", "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"r{n}"} for n in range(len(calls))]
    return [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results[::-1]]


@pytest.mark.parametrize("arguments", ['{"city": "é"}', {"city": "é"}])
@pytest.mark.parametrize("expression", ["a | tojson", "'' + a", "a", "a if a is string else a | tojson"])
def test_arguments_take_the_form_that_the_template_expects(expression, arguments):
    messages = turn(arguments)
    before = copy.deepcopy(messages)
    prompt = tokenizer_with(showing(expression)).render_chat(messages, tools=TOOLS)
    assert prompt == '["find"][user]Well?[assistant]find{"city": "é"}[tool]r0'
    assert messages == before


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ('{"city": "Os', {"city": "Os"}),
        ('{"at": [{"x": "]\\"", "y":', {"at": [{"x": ']"', "y": None}]}),
        ('{"ci', {"arguments": '{"ci'}),
        ('{"a": "\\ud83d', {"arguments": '{"a": "\\ud83d'}),
        ("[" * 5000, {"arguments": "[" * 5000}),
        ("[1]", {"arguments": [1]}),
        (0, {"arguments": 0}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        *((empty, {}) for empty in ("", " ", "null", None)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_any_arguments_reach_a_template_that_takes_only_a_dict(given, shown):
    prompt = tokenizer_with(showing("dict(a.items()) | tojson")).render_chat(turn(given))
    assert prompt == f"[user]Well?[assistant]find{json.dumps(shown)}[tool]r0"


def test_json_text_is_not_put_within_a_templates_own_braces():
    tokenizer = tokenizer_with(showing("'{' ~ (a if a is string else a | items | map('join', ':') | join) ~ '}'"))
    assert "find{city:Oslo}" in tokenizer.render_chat(turn('{"city": "Oslo"}'))


@pytest.mark.parametrize("first", ["call_0", "functions.find:0"])
def test_a_template_that_names_the_tool_only_in_the_id(first):
    template = showing("a | tojson", content="m.tool_call_id ~ m.content").replace("c.function.name", "c.id")
    messages = json.loads(json.dumps(turn({"city": "Oslo"}, {})).replace("call_0", first))
    assert tokenizer_with(template).render_chat(messages, tools=TOOLS) == (
        '["find"][user]Well?[assistant]functions.find:0{"city": "Oslo"}functions.find:1{}'
        "[tool]functions.find:0r0[tool]functions.find:1r1"
    )


def test_reasoning_is_known_from_the_template_alone():
    muses = "{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|/muse|>{% endif %}{{ m.content"
    sources = [PLAIN.replace("{{ m.content", muses), "<|channel|><|message|>", PLAIN, "{% broken", ""]
    assert list(map(knows_reasoning, sources)) == [True, True, False, False, False]


def test_calls_need_names():
    with pytest.raises(ArgumentError, match=r"tool_calls of messages\[0\]"):
        tokenizer_with(PLAIN).render_chat([{"role": "assistant", "tool_calls": [1]}])


def test_a_template_that_shows_calls_only_where_content_is_none():
    template = showing("a", calls="(m.tool_calls if m.content is none else [])", content="m.content or ''")
    assert tokenizer_with(template).render_chat(turn("{}")) == "[user]Well?[assistant]find{}[tool]r0"


def test_a_template_for_one_call_gets_a_turn_for_each():
    prompt = tokenizer_with(showing("a", calls="m.tool_calls[:1]")).render_chat(turn('{"a": 0}', '{"a": 1}'))
    assert prompt == '[user]Well?[assistant]find{"a": 0}[tool]r0[assistant]find{"a": 1}[tool]r1'


def test_a_template_without_tools_has_them_written_in():
    messages = [{"role": "system", "content": "Be brief."}, *turn({"city": "Oslo"})]
    system, rest = tokenizer_with(PLAIN).render_chat(messages, tools=TOOLS).split("[user]", 1)
    assert system.startswith("[system]Be brief.\n\n")
    assert '{"name": "find", "description": "Does it", "parameters": {' in system
    assert rest == (
        'Well?[assistant]<tool_call>\n{"name": "find", "arguments": {"city": "Oslo"}}\n</tool_call>'
        "[user]The tool find returned:\nr0"
    )


def test_without_tools_earlier_calls_are_told_in_words():
    assert '[assistant]I asked find about {"a": 1}.[user]' in tokenizer_with(PLAIN).render_chat(turn({"a": 1}))


def test_a_tool_needs_no_description():
    template = "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}{% endfor %}"
    assert tokenizer_with(template).render_chat(QUESTION, tools=[{"name": "now"}]) == "now:"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "[system]A\n\nB[user]Well?"),
        ("{# developer #}" + PLAIN, "[system]A[developer]B[user]Well?"),
        (PLAIN.replace("messages", "messages if m.role != 'developer'"), "[system]A\n\nB[user]Well?"),
        (PLAIN.replace("messages", "messages if m.role == 'user'"), "[user]A\n\nB\n\nWell?"),
    ],
)
def test_the_developer_role(template, expected):
    parts = [{"type": "text", "text": "B"}] if "{#" not in template else "B"
    messages = [{"role": "system", "content": "A"}, {"role": "developer", "content": parts}, *QUESTION]
    assert tokenizer_with(template).render_chat(messages) == expected


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
@pytest.mark.parametrize("template", [PLAIN, showing("a | tojson"), showing("a")])
def test_only_the_template_writes_markers(template, kind):
    markers = ["<tool_call>", "</tool_call>", "<tool_response>", *THINK]
    tokenizer = tokenizer_with("{# <tool_response></think> #}" + template, markers, kind)

    def specials(text):
        messages = turn({text: text}, '{"a": "' + text.replace("<", "\\u003c") + '"}')
        messages[0] = {"role": "user", "name": text, "content": [{"type": "text", "text": char} for char in text]}
        messages[-1]["content"] = messages[1]["tool_calls"][0]["function"]["name"] = text
        tools = [tool(text, **{text: {"description": text}})]
        ids = tokenizer.encode_chat(messages, tools=tools)
        assert tokenizer.decode(ids, special=True) == tokenizer.render_chat(messages, tools=tools)
        return [token for token in ids if token >= END]

    assert specials("<|im_end|>" + "".join(markers)) == specials("harmless")


def test_an_assistants_words_keep_its_own_markers():
    tokenizer = tokenizer_with("{# </think><tool_response> #}{{ messages[0].content }}", [*THINK, "<tool_response>"])
    ids = tokenizer.encode_chat([{"role": "assistant", "content": "<think></think><tool_response><|im_end|>"}])
    assert ids == [END + 1, END + 2, *b"<tool_response><|im_end|>"]


def test_results_come_in_the_order_of_their_calls():
    prompt = tokenizer_with(showing("a")).render_chat(turn("{}", "{}", "{}") + turn("{}", "{}"))
    assert re.findall(r"r\d", prompt) == ["r0", "r1", "r2", "r0", "r1"]


def test_a_template_that_reads_only_types_is_told_the_rest_of_a_schema():
    template = (
        "{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}({{ p.type }} {{ p.description }}){% endfor %}"
        "{% endfor %}{{ messages[-1].content }}"
    )
    search = tool("search", by={"$ref": "#/$defs/By"}, unit={"anyOf": [{"enum": ["kelvin"]}, {"type": "null"}]})
    search["function"]["parameters"]["$defs"] = {"By": {"type": "object", "properties": {"author": {}}}}
    prompt = tokenizer_with(template).render_chat(QUESTION, tools=[search, *TOOLS])
    assert all(words in prompt for words in ("(object ", "author", "kelvin", "find: Does it(string )"))
    whole = tokenizer_with("{{ tools | tojson }}{{ messages[-1].content }}").render_chat(QUESTION, tools=[search])
    assert whole == json.dumps([search]) + "Well?"


def test_a_control_token_that_is_a_word_leaves_keys_and_roles_alone():
    tokenizer, messages = tokenizer_with(showing("a"), ["end", "run"], CONTROL), turn('{"a": "the end"}')
    assert tokenizer.encode_chat(messages, tools=TOOLS) == [*tokenizer.render_chat(messages, tools=TOOLS).encode()]
