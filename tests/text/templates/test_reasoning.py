import pytest
from support.chats import QUESTION, tokenizer_with

from ggjit.errors import ArgumentError

WORDS = "{% for m in messages %}{{ m.content }}|{% endfor %}"
PICKY = "{{ raise_exception('no') if reasoning_effort not in ['low', 'high'] }}{{ reasoning_effort }}"
HARMONY = "{# <|channel|><|message|> #}{{ reasoning_effort | default('medium') }}"


@pytest.mark.parametrize(
    ("ending", "effort", "expected"),
    [
        ("{{ 'off' if enable_thinking is false else '<think>' }}", "none", "off"),
        ("{{ 'off' if enable_thinking is false else '<think>' }}", "low", "<think>"),
        ("{{ 'on' if thinking | default(true) else 'off' }}{# </think> #}", "none", "off"),
        ("{{ thinking_budget | default(-1) }}", "none", "0"),
        ("{{ thinking_mode | default('enabled') }}", "none", "disabled"),
        ("{{ 'off' if reasoning_effort == 'no_think' else 'on' }}", "none", "off"),
        ("{{ '<think>\\n' }}", "none", "<think>\n\n</think>\n\n"),
        ("{# </think> #}", "none", "<think></think>"),
        ("{# [/THINK] #}", "none", "[THINK][/THINK]"),
        ("{{ '<|START_THINKING|>' }}{# <|END_THINKING|> #}", "none", "<|START_THINKING|><|END_THINKING|>"),
        ("{# <|inner_suffix|> #}", "none", "<|inner_prefix|><|inner_suffix|>"),
        (
            "Here are my reasoning steps:{# [BEGIN FINAL RESPONSE] #}",
            "none",
            "Here are my reasoning steps:[BEGIN FINAL RESPONSE]",
        ),
        ("", "none", ""),
        (PICKY, "minimal", "low"),
        (PICKY, "medium", "high"),
        (PICKY, "max", "high"),
        (PICKY, "none", "low"),
        (HARMONY, "none", "low"),
        (HARMONY, "xhigh", "high"),
        (HARMONY, None, "medium"),
    ],
)
def test_the_effort_is_put_in_the_templates_terms(ending, effort, expected):
    assert tokenizer_with(WORDS + ending).render_chat(QUESTION, reasoning_effort=effort) == "Well?|" + expected


def test_a_switch_in_the_system_message_and_the_callers_own():
    assert (
        tokenizer_with(WORDS + "{# /no_think #}").render_chat(QUESTION, reasoning_effort="none") == "/no_think|Well?|"
    )
    tokenizer = tokenizer_with(WORDS + "{{ '<think>' if enable_thinking }}")
    assert tokenizer.render_chat(QUESTION, reasoning_effort="none", enable_thinking=True) == "Well?|<think>"


TEXT = {"type": "text", "text": "Yes."}


@pytest.mark.parametrize(
    "fields",
    [
        *({name: "Hm."} for name in ("reasoning_content", "reasoning", "thinking", "reasoning_text")),
        {"reasoning_content": "", "reasoning": "Hm."},
        {
            "reasoning_details": [
                {"type": "reasoning.encrypted", "data": "x"},
                {"type": "reasoning.text", "text": "Hm."},
            ]
        },
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, TEXT]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, TEXT]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "redacted_thinking", "data": "x"}, TEXT]},
    ],
)
@pytest.mark.parametrize(
    "shown",
    [
        *("{{ m." + name + " }}{{ m.content }}" for name in ("reasoning_content", "thinking", "reasoning", "thought")),
        "{{ m.content if m.content is string else m.content[0].thinking ~ m.content[1].text }}",
    ],
)
def test_reasoning_comes_back_under_any_name(shown, fields):
    tokenizer = tokenizer_with("{% for m in messages %}" + shown + "|{% endfor %}")
    assert tokenizer.render_chat([*QUESTION, {"role": "assistant", "content": "Yes."} | fields]) == "Well?|Hm.Yes.|"


@pytest.mark.parametrize(
    ("shown", "last", "expected"),
    [
        ("m.content", {"content": "It is "}, "It is "),
        ("m.content | trim", {"content": "It is "}, "It is"),
        ("m.content", {"content": [TEXT, TEXT]}, "Yes.Yes."),
        ("m.content", {"content": "CONTINUE_FINAL_MESSAGE_TAG !"}, "CONTINUE_FINAL_MESSAGE_TAG !"),
        ("m.reasoning_content ~ '/' ~ m.content", {"content": "", "reasoning": "Hm"}, "Hm"),
        ("m.content", {"reasoning": "Hm"}, "<think>\nHm"),
        ("m.content.split('<think>')[0]", {"content": "<think>Hm"}, "<think>Hm"),
    ],
)
def test_the_last_message_is_left_open(shown, last, expected):
    ending = "{{ '<think></think>' if add_generation_prompt }}"
    tokenizer = tokenizer_with("{% for m in messages %}{{ " + shown + " }}<|im_end|>{% endfor %}" + ending)
    messages = [*QUESTION, {"role": "assistant", **last}]
    prompt = tokenizer.render_chat(messages, continue_final_message=True)
    assert prompt.partition("<|im_end|>")[2] == expected
    assert tokenizer.decode(tokenizer.encode_chat(messages, continue_final_message=True), special=True) == prompt


def test_calls_cannot_be_continued():
    with pytest.raises(ArgumentError, match="has tool calls"):
        tokenizer_with(WORDS).render_chat(
            [{"role": "assistant", "tool_calls": [{"name": "f"}]}], continue_final_message=True
        )


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"content": "Write </think> last."}, "Write </think> last."),
        ({"content": "Use `<think>` and `</think>`."}, "Use `<think>` and `</think>`."),
        ({"content": "A</think>B", "reasoning_content": "Hm."}, "A</think>B"),
        ({"content": "<think>Hm. </think>A</think>B"}, "A</think>B"),
        ({"content": "Hm.\n</think>Write </think> last."}, "Write </think> last."),
        ({"content": [{"type": "text", "text": "Write </think> last."}]}, "Write </think> last."),
        ({"refusal": "No."}, "No."),
    ],
)
def test_an_earlier_answer_loses_only_its_reasoning(fields, shown):
    tokenizer = tokenizer_with(WORDS.replace("m.content", "m.content.split('</think>')[-1]"))
    assert tokenizer.render_chat([*QUESTION, {"role": "assistant", **fields}, *QUESTION]) == f"Well?|{shown}|Well?|"
