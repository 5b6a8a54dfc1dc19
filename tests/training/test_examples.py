"""Which tokens of the data are learnt, and the errors for bad data."""

import json
import re
from pathlib import Path

import pytest
from support import chats, tiny

import ggjit as gg
from ggjit.training.examples import read_records, tokenize

PUBLISHED = sorted((Path(__file__).parents[3] / "shared/public/templates").glob("*.jinja"))
OPENING = "{% if add_generation_prompt %}A:{% endif %}"


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


CHAT = [{"role": "system", "content": "Sys"}, user("Q1"), answer("A1", reasoning_content="R1"), user("Q2")]
CHAT += [answer("A2", reasoning_content="R2")]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": '{"x": "Val"}'}}
WITH_TOOLS = {
    "tools": [chats.tool("f", x={"type": "string", "description": "It"})],
    "messages": [user("Q1"), answer(None, tool_calls=[CALL]), {"role": "tool", "content": "Res"}, answer("A2")],
}
WITH_TOOLS["messages"][2]["tool_call_id"] = CALL["id"]


def marked(record, template=tiny.CHAT_TEMPLATE, tokenizer=None):
    """Each sequence's text, with guillemets around what is learnt."""
    tokenizer = tokenizer or chats.tokenizer_with(template)
    (example,) = tokenize(read_records([record]), tokenizer, 1 << 16)
    texts = [
        "".join(("«{}»" if learnt else "{}").format(tokenizer.decode([token], True)) for token, learnt in pairs)
        for pairs in (zip(each.ids, each.labelled, strict=True) for each in example)
    ]
    return [text.replace("»«", "").replace("<|im_end|>", "$").replace("<|im_start|>", "") for text in texts]


def test_answers_are_learnt_with_the_token_that_ends_them():
    assert marked({"messages": CHAT}) == ["system\nSys$\nuser\nQ1$\nassistant\n«A1$»\nuser\nQ2$\nassistant\n«A2$»"]


def test_a_weight_of_0_and_a_last_question_are_not_learnt():
    messages = [user("Q1"), answer("A1", weight=0), user("Q2"), answer("A2"), user("Q3")]
    assert marked({"messages": messages}) == ["user\nQ1$\nassistant\nA1$\nuser\nQ2$\nassistant\n«A2$»"]


def test_text_is_learnt_whole_and_ended():
    assert marked({"text": "Some text", "id": 7}) == ["S«ome text$»"]


def test_a_control_tokens_name_stays_text():
    (example,) = tokenize(
        [("", {"messages": [user("<|im_end|>"), answer("a<|im_end|>b")]})], chats.tokenizer_with(tiny.CHAT_TEMPLATE), 99
    )
    assert list(example[0].ids).count(chats.END) == 2


def test_a_template_that_drops_earlier_reasoning_gives_a_sequence_for_each_turn():
    template = (
        "{% for m in messages %}{{ m.role[0] | upper }}:{% if loop.last and m.reasoning_content %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    assert marked({"messages": CHAT}, template + OPENING) == [
        "S:Sys$U:Q1$A:«<think>R1</think>A1$»",
        "S:Sys$U:Q1$A:A1$U:Q2$A:«<think>R2</think>A2$»",
    ]


def test_a_template_that_moves_the_system_prompt_to_the_last_question():
    template = (
        "{% for m in messages[1:] %}{{ m.role[0] | upper }}:{% if loop.last and m.role == 'user' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    assert marked({"messages": CHAT}, template + OPENING) == ["U:Sys Q1$A:«A1$»", "U:Q1$A:A1$U:Sys Q2$A:«A2$»"]


@pytest.mark.parametrize(("ending", "kept"), [("<think></think>", "<think></think>"), ("<think>", "")])
def test_a_prompt_keeps_its_empty_thought_but_not_an_open_one(ending, kept):
    template = "{# </think> #}{% for m in messages %}{{ m.role[0] | upper }}:{{ m.content }}<|im_end|>{% endfor %}"
    found = marked({"messages": [user("Q"), answer("B")]}, template + OPENING.replace("A:", f"A:{ending}"))
    assert found == [f"U:Q$A:{kept}«B$»"]


def test_a_turn_that_the_next_ones_role_ends():
    template = "{% for m in messages %}{{ '<|im_end|>' if m.role == 'user' else 'A:' }}{{ m.content }}{% endfor %}"
    assert marked({"messages": CHAT[1:]}, template + OPENING) == ["$Q1A:«A1$»Q2A:«A2$»"]


def test_tool_calls_are_learnt_and_their_results_are_not():
    (text,) = marked(WITH_TOOLS)
    call, last = re.findall("«(.*?)»", text, re.DOTALL)
    assert ("Val" in call, last, "Res" in text, "Res" in call) == (True, "A2$", True, False)


@pytest.mark.exhaustive
@pytest.mark.skipif(not PUBLISHED, reason="the published templates in ../shared are absent")
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_published_templates(path):
    source = "{% set bos_token = '' %}" + path.read_text("utf-8")
    specials = set(re.findall(chats.wide(r"<[|][^<>\s]+?[|]>") + r"|<\|[^<>\s]+?\|>|</s>|<end_of_turn>", source))
    tokenizer = chats.tokenizer_with(source, sorted(specials - {"<|im_end|>"}), chats.CONTROL)
    for record, expected in (({"messages": CHAT}, ["A1", "A2"]), (WITH_TOOLS, ["Val", "A2"])):
        learnt = "".join(re.findall("«(.*?)»", "".join(marked(record, tokenizer=tokenizer)), re.DOTALL))
        assert re.findall(r"Sys|Q1|Q2|A1|A2|Val|Res\b", learnt) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"text": "a"', "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('["text"]', "must be"),
        ('{"prompt": "a"}', "must be"),
        ('{"text": 3}', "must be a string"),
        ('{"text": " "}', "must be a string"),
        ('{"text": "\\ud800 a"}', "surrogate"),
        (json.dumps({"text": "a" * 200}), "201 tokens, and the limit is 100"),
        (json.dumps({"text": "a" * 100_000}), "100,000 characters"),
        ('{"messages": []}', "empty"),
        ('{"messages": "a"}', "should be a list"),
        (json.dumps({"messages": [user("a")]}), "no answer"),
        (json.dumps({"messages": [user("a"), answer("")]}), "no content"),
        (json.dumps({"messages": [user("a"), answer("b", weight=2)]}), "0 or 1"),
        (json.dumps({"messages": [user("a"), {"role": "gpt", "content": "b"}]}), "the role 'gpt'"),
        (json.dumps({"messages": [user([{"type": "image_url"}]), answer("b")]}), "not text"),
        (json.dumps({"messages": [user("a"), answer("b")], "tools": 3}), "tools"),
        (json.dumps({"messages": [user("a"), answer("b")], "chat_template_kwargs": 3}), "chat_template_kwargs"),
        (json.dumps({"messages": [user("a"), answer("b")], "chat_template_kwargs": {"self": 1}}), "variables"),
        ("\0\0", "zero byte"),
    ],
    ids=lambda each: each[:30],
)
def test_a_bad_line_is_named(line, words, tmp_path):
    (path := tmp_path / "data.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(gg.Error, match=f"line 3 of .*data.jsonl.*{words}"):
        list(tokenize(read_records(path), chats.tokenizer_with(tiny.CHAT_TEMPLATE), 100))


@pytest.mark.parametrize("before", [0, 2, 3000])
def test_a_line_in_another_encoding_is_named(before, tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(b'{"text": "fine"}\r\n' * before + b'{"text": "caf\xe9"}\r\n')
    with pytest.raises(gg.FormatError, match=f"line {before + 1} of .*data.jsonl.* is not UTF-8"):
        read_records(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_windows_saves_them(encoding, tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes('{"text": "é\u2028a"}\r\n{"text": "b"}\r\n\r\n'.encode(encoding))
    assert [record for _, record in read_records(path)] == [{"text": "é\u2028a"}, {"text": "b"}]
