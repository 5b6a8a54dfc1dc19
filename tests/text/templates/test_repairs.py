import random
import re
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from support.chats import QUESTION, tokenizer_with
from support.conversations import LETTERS, ODD_TOOLS, SHAPES, TOOLS, conversation, lost

from ggjit.text import ChatTemplate

FOLDER = Path(__file__).resolve().parents[4] / "shared" / "public" / "templates"
ABSENT = pytest.mark.skip(reason="the published templates are not in ../shared/public/templates")
PUBLISHED = sorted(path.name for path in FOLDER.glob("*.jinja")) or [pytest.param("", marks=ABSENT)]

CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.arguments | tojson }}){% endfor %}"


def template(check="false", shown="true", content="{{ m.content }}" + CALLS, among="messages"):
    return (
        "{{ tools | tojson if tools }}{% for m in " + among + " %}"
        "{% if " + check + " %}{{ raise_exception('no') }}{% endif %}"
        "{% if " + shown + " %}[{{ m.role[0] }}]" + content + "{% endif %}{% endfor %}"
    )


OWN = {
    "lenient": template(),
    "one system": template("m.role == 'system' and not loop.first"),
    "skips systems": template(shown="m.role != 'system' or loop.first"),
    "no system": template(shown="m.role != 'system'"),
    "alternates": template("(m.role == 'user') != (loop.index0 is even)"),
    "needs a user": template("not messages | selectattr('role', 'eq', 'user') | list"),
    "no empties": template("not m.content and not m.tool_calls"),
    "calls or words": template(content="{{ m.content if not m.tool_calls }}" + CALLS),
    "first part": template(content="{{ m.content if m.content is string else m.content[0].text }}" + CALLS),
    "nine": template("m.role == 'tool' and m.tool_call_id | length != 9"),
    "paired": template("m.role == 'tool' and not (loop.previtem and loop.previtem.tool_calls)"),
    "last only": template(among="messages[-1:]"),
}


@cache
def loaded(name):
    return tokenizer_with(OWN.get(name) or (FOLDER / name).read_text(encoding="utf-8"))


def rendered(name, messages, **variables):
    return loaded(name).render_chat(messages, bos_token="<s>", **variables)


@pytest.mark.parametrize(
    ("shapes", "odd_tools"),
    [
        pytest.param(["s", "sct", "ssuubtaasdUxtou"], ["nulls"], id="few"),
        pytest.param(SHAPES, ODD_TOOLS, id="all", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
@pytest.mark.parametrize("name", [*OWN, *PUBLISHED])
def test_no_words_are_lost(name, shapes, odd_tools):
    for shape, tools in product(shapes, [TOOLS] if len(shapes) < len(SHAPES) else [TOOLS, None]):
        messages = conversation(shape)
        prompt = rendered(name, messages, tools=tools)
        assert not lost(messages, prompt), shape
        assert "'type': 'text'" not in prompt, shape
        assert not tools or "tide" in prompt, shape
        assert name == "last only" or not re.search(r"user: w\d+x\n\nassistant: ", prompt), shape
    for kind in odd_tools:
        assert "tide" in rendered(name, QUESTION, tools=ODD_TOOLS[kind]), kind


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*OWN, *PUBLISHED])
def test_no_words_are_lost_from_random_chats(name):
    pick = random.Random(name)
    for _ in range(60):
        shape = "".join(pick.choice(LETTERS) + "0" * (pick.random() < 0.05) for _ in range(pick.randint(1, 12)))
        messages, continued = conversation(shape), shape[-1] == "a" and pick.random() < 0.5
        prompt = rendered(name, messages, tools=pick.choice([None, TOOLS]), continue_final_message=continued)
        assert not lost(messages, prompt), shape


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("lenient", "ssuusa", "[s]w0x[s]w1x[u]w2x[u]w3x[s]w4x[a]w5x"),
        ("one system", "ssuasu", "[s]w0x\n\nw1x[u]w2x[a]w3x[u]w4x[u]w5x"),
        ("skips systems", "suuasu", "[s]w0x[u]w1x[u]w2x[a]w3x[u]w4x[u]w5x"),
        ("no system", "su", "[u]w0x\n\nw1x"),
        ("alternates", "aauu", "[u][a]w0x\n\nw1x[u]w2x\n\nw3x"),
        ("needs a user", "sct", '[s]w0x[u][a]({"port": "w1x"})[t]w2x'),
        ("no empties", "ua0u", "[u]w0x[a] [u]w2x"),
        ("calls or words", "ubt", '[u]w0x[a]w1x[a]({"port": "w2x"})[t]w3x'),
        ("first part", "U", "[u]w0xw1x"),
        ("nine", "unj", '[u]w0x[a]({"port": "w1x"})[t]w2x'),
        (
            "paired",
            "umtto",
            '[u]w0x[a]({"port": "w1x"})[t]w3x[a]({"port": "w2x"})[t]w4x[u]The tool call returned:\nw5x',
        ),
        ("last only", "uau", "[u]user: w0x\n\nassistant: w1x\n\nuser: w2x"),
    ],
)
def test_only_the_needed_repairs_are_made(name, shape, expected):
    assert rendered(name, conversation(shape)) == expected


@pytest.mark.parametrize("name", [name for name in OWN if name != "last only"])
def test_earlier_turns_keep_their_text(name):
    turns = ["ssuu", "au", "asu", "aau", "btau", "aUa0u"]
    prompts = [rendered(name, conversation("".join(turns[:count])), tools=TOOLS) for count in range(1, 7)]
    assert all(map(str.startswith, prompts[1:], prompts))


@pytest.mark.parametrize("name", PUBLISHED)
def test_an_ordinary_chat_is_the_templates_own_and_can_be_continued(name):
    messages, source = conversation("uau"), (FOLDER / name).read_text(encoding="utf-8")
    variables = {"tools": [], "functions": "[]", "datetime": "", "date_string": "", "eos_token": "</s>"}
    expected = ChatTemplate(source).render(messages, bos_token="<s>", **variables)
    assert rendered(name, messages, **variables) == expected
    assert rendered(name, messages[:2], continue_final_message=True).endswith("w1x")
    assert rendered(name, conversation("ur"), continue_final_message=True).endswith("Hm.")
    for effort in ("none", "minimal", "max"):
        prompt = rendered(name, messages, reasoning_effort=effort)
        assert not lost(messages, prompt)
        assert effort != "none" or not prompt.rstrip().endswith("<think>")


def test_a_template_may_change_its_own_lists_and_its_copy_of_the_messages():
    source = (
        "{% set seen = [] %}{% for m in messages %}{% set m.content = m.content + '!' %}"
        "{% set _ = seen.append(m.content) %}{% endfor %}{{ seen.pop(0) }}"
    )
    assert ChatTemplate(source).render(QUESTION) == "Well?!"
    assert QUESTION[0]["content"] == "Well?"
