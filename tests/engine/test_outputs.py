import json

import pytest
from support.chats import CONTROL, END, FAMILIES, QUESTION, SPELLED, USER_DEFINED, family, replied, tokenizer_with, tool

from ggjit.engine.outputs import Detokenizer
from ggjit.engine.stop_strings import StopFilter
from ggjit.sampling.sampler import SampledToken

KINDS = [CONTROL, USER_DEFINED, SPELLED]
TOOLS = [tool("tide", port={"type": "string"})]
CALL = "<tool_call>\n<function=tide>\n<parameter=port>\n%s\n</parameter>\n</function>\n</tool_call>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", ["Q:", "\n", "\n\n", "<", "think", "assistant", "l"])
@pytest.mark.parametrize(
    ("name", "prompt_end", "before", "after"),
    [
        ("qwen", "<think>\n", "", "\n</think>\n\n"),
        ("qwen", "", "\n<think>\n", "\n</think>\n\n"),
        ("harmony", "", "<|channel|>analysis<|message|>", FINAL),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(name, prompt_end, before, after, stop, kind):
    tokenizer, thought = family(name, kind, prompt_end), f"A {stop} b"
    answer, _ = replied(tokenizer, f"{before}{thought}{after}Noon.{stop}More", stop=stop)
    assert (answer.reasoning, answer.content, answer.finish_reason) == (thought, "Noon.", "stop")
    assert answer.text == tokenizer.decode(tokenizer.encode(f"{before}{thought}{after}Noon.", parse_special=True))


@pytest.mark.parametrize("kind", KINDS)
def test_stop_strings_at_the_edges_of_reasoning(kind):
    tokenizer = family("qwen", kind)
    answer, _ = replied(tokenizer, "<think>Hm.</think>Noon.", stop="</think>")
    assert (answer.reasoning, answer.content) == ("Hm.", "")
    assert replied(tokenizer, " <thing> b", stop="<th")[0].text == " "
    assert replied(tokenizer, " <thi", stop="h")[0].text == " <t"
    assert replied(tokenizer, "<think>Q</think>:a", stop="Q:")[0].content == ":a"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|eot_id|>", "a"),
        ("<|eot", "a"),
        ("a<|eot_id|>é", ""),
        ("aé", ""),
        ("<|im_end|>", "aé<tag>b"),
        ("b<|im_end|>", "aé<tag>"),
        ("g>b", "aé<ta"),
        ("é", "a"),
        ("_", "aé<tag>bc"),
        ("<|eot_id|>x", "aé<tag>bc"),
    ],
)
def test_stop_strings_whatever_tokens_spell_them(stop, expected):
    tokenizer = tokenizer_with("", ["<|eot_id|>"], CONTROL)
    writer, text = Detokenizer(tokenizer, frozenset(), StopFilter(stop), True), ""
    for token in [*b"a", END + 1, *"é<tag>b".encode(), END, *b"c"]:
        delta = writer.write(SampledToken(token), "length" if token == ord("c") else None)
        text += delta.text
        if delta.finish_reason:
            break
    assert (text, delta.finish_reason) == (expected, "length" if expected.endswith("c") else "stop")


def test_a_stop_string_may_end_in_the_end_token_or_be_a_marker():
    assert replied(family("qwen"), "ab", stop="b<|im_end|>")[0].text == "a"
    for kind in KINDS:
        answer, _ = replied(family("coder", kind), "So." + CALL % "Cork", stop="<tool_call>", tools=TOOLS)
        assert (answer.text, answer.content, answer.tool_calls) == ("So.", "So.", [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("text", "cut", "reasoning", "ports"),
    [
        (f"Try {CALL % 'Cork'} no.</think>{CALL % 'Brest'}", False, f"Try {CALL % 'Cork'} no.", ["Brest"]),
        (f"{CALL % 'Cork'}\n</think>", False, CALL % "Cork", []),
        (f"Hm.{CALL % 'Cork'}\n{CALL % 'Brest'}", False, "Hm.", ["Cork", "Brest"]),
        (f"{CALL % 'Cork'} No. {CALL % 'Brest'}", False, f"{CALL % 'Cork'} No.", ["Brest"]),
        (f"{CALL % 'Cork'} But", True, f"{CALL % 'Cork'} But", []),
    ],
)
def test_a_call_drafted_in_reasoning_is_no_call(text, cut, reasoning, ports, kind):
    answer, deltas = replied(family("coder", kind, "<think>\n"), text, cut, tools=TOOLS)
    assert (answer.reasoning, answer.content) == (reasoning, "")
    assert [json.loads(call.arguments)["port"] for call in answer.tool_calls] == ports
    assert sum(bool(piece.id) for delta in deltas for piece in delta.tool_calls) == len(ports)


@pytest.mark.parametrize(
    ("name", "reasoned", "rest"),
    [
        ("qwen", "<think>\né.\n</think>", "\n\nNoon."),
        ("qwen", "<think>Hm.</think>", "\n\n"),
        ("qwen", "<think>Hm. ", ""),
        ("qwen", "", "Noon."),
        ("coder", "<think>Hm.", CALL % "Cork"),
        ("coder", f"<think>{CALL % 'Cork'}</think>", CALL % "Brest"),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|>", FINAL.removeprefix("<|end|>") + "Noon."),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_reasoning_tokens(name, reasoned, rest, kind):
    tokenizer = family(name, kind)
    answer, _ = replied(tokenizer, reasoned + rest, tools=TOOLS)
    assert answer.reasoning_tokens == len(tokenizer.encode(reasoned, parse_special=True))


@pytest.mark.parametrize(
    ("name", "last", "text", "reasoning", "content"),
    [
        ("qwen", {"content": "It is"}, " <think>noon", "", " <think>noon"),
        ("qwen", {"content": "<think>Hm</think>It is"}, " noon", "", " noon"),
        ("qwen", {"content": "<think>\nLet"}, " me</think>\n\nNoon", " me", "Noon"),
        ("qwen", {"content": "", "reasoning": "Let"}, " me</think>\n\nNoon", " me", "Noon"),
        ("qwen", {"content": "It is", "reasoning": "Hm"}, " noon", "", " noon"),
        ("harmony", {"content": "It is"}, " to=noon", "", " to=noon"),
        ("harmony", {"thinking": "Let"}, f" me{FINAL}Noon", " me", "Noon"),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_reply_goes_on_in_the_state_that_its_prefill_left(name, last, text, reasoning, content, tools):
    signs, specials = FAMILIES[name]
    template = "{# " + signs + " #}{{ messages | map(attribute='content') | join }}"
    template += "{% if add_generation_prompt %}<think>{% endif %}"
    messages = [*QUESTION, {"role": "assistant", **last}]
    answer, _ = replied(tokenizer_with(template, specials), text, messages=messages, tools=tools)
    assert (answer.reasoning, answer.content) == (reasoning, content)
