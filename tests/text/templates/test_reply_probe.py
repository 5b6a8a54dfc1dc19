"""What a template writes, rendered by plain Jinja, is parsed back, and the grammars allow it."""

import json
import os
import re
from datetime import datetime
from functools import cache
from itertools import groupby, takewhile
from pathlib import Path

import jinja2
import jsonschema
import numpy as np
import pytest
from support.chats import CONTROL, END, QUESTION, SPELLED, USER_DEFINED, tokenizer_with, tool, written

from ggjit.engine.chat import prepare_chat
from ggjit.sampling.sampler import Sampler, Sampling
from ggjit.text.replies.parser import ReplyParser
from ggjit.text.tokenizers.vocabulary import END_TEXTS

PUBLIC = Path(os.environ.get("GGJIT_TEST_TEMPLATES") or Path(__file__).parents[4] / "shared/public/templates")


def typed(kind, **more):
    return {"type": kind, "description": "A value", **more}


STRING = typed("string")
PLACE = typed(
    "object", properties={"city": STRING, "at": typed("array", items=typed("number")), "ok": typed("boolean")}
)
PLACE["additionalProperties"] = False
TOOLS = [
    tool("fs.write-file", ["text"], text=STRING, path=STRING, mode=typed("string", enum=["a", "w"])),
    tool("fs", count=typed("integer"), ratio=typed("number"), deep=typed("boolean"), note=typed(["string", "null"])),
    tool("plan", tags=typed("array", items=STRING), place=PLACE, stops=typed("array", items=PLACE)),
    tool("now"),
]
CODE = "  if a < b and c[\"k\"] > 'é':\n\tprint(\"<b>日本\\n</b> & 🙂\", end='')\n\n"
CASES = {
    "code": [("fs.write-file", {"text": CODE, "path": "C:\\new\\x.py", "mode": "w"})],
    "lookalikes": [("fs.write-file", {"text": '{"a": [1, true]}', "path": "007"}), ("fs", {"note": "12"})],
    "scalars": [("fs", {"count": -3, "ratio": 1.5e-07, "deep": False})],
    "null": [("fs", {"note": None, "deep": True})],
    "nested": [("plan", {"tags": ["1", 'it\'s "b"\n'], "place": {"city": "Köln", "at": [1.5, 2], "ok": True}})],
    "empty": [("plan", {"tags": [], "stops": [{"city": "a"}, {"ok": False}]}), ("fs.write-file", {"text": ""})],
    "none": [("now", {})],
    "several": [("fs", {"count": 1}), ("now", {}), ("fs.write-file", {"text": "a, b"})],
}


def invented(calls, message="{{ m.content }}", prompt=""):
    """A template in which `calls` writes the list `cs`, whose items have `name`, `arguments` and `id`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>" + message + "{% if m.tool_calls %}"
        "{% set cs = m.tool_calls | map(attribute='function') | list %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"
    )


def each(call, between=""):
    return "{% for c in cs %}" + call + "{{ " + repr(between) + " if not loop.last }}{% endfor %}"


def pairs(argument, between=""):
    return (
        "{% for k, v in c.arguments.items() %}" + argument + "{{ " + repr(between) + " if not loop.last }}{% endfor %}"
    )


BARE, JSON = "{{ v if v is string else v | tojson }}", "{{ c.arguments | tojson }}"
PONDER = "{% if m.reasoning_content %}@@ponder@@{{ m.reasoning_content }}@@/ponder@@{% endif %}{{ m.content }}"
INVENTED = {
    "brackets": invented(each("⟦run {{ c.name }} #{{ loop.index }}⟧" + JSON + "⟦/run⟧", "\n"), PONDER),
    "name last": invented(each("<act>{{ c | tojson(sort_keys=true) }}</act>")),
    "name after": invented(each("<with>" + JSON + "<do>{{ c.name }}</do>")),
    "openai": invented("<|acts|>{{ m.tool_calls | tojson(indent=2) }}<|/acts|>"),
    "encoded twice": invented(each('<act>{"f": "{{ c.name }}", "a": {{ c.arguments | tojson | tojson }}}</act>')),
    "react": invented(each("\nAction: {{ c.name }}\nAction Input: " + JSON)),
    "fenced": invented(each("\n```tool_code\n{{ c.name }}(" + pairs("{{ k }}={{ v | tojson }}", ", ") + ")\n```")),
    "python": invented(
        "[" + each("{{ c.name }}(" + pairs("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", ") + "]"
    ),
    "yaml": invented(each("\n<<<CALL {{ c.name }}\n" + pairs("- {{ k }}: {{ v | tojson }}\n") + ">>>")),
    "named tags": invented(
        each("<use:{{ c.name }}>" + pairs("<{{ k }}>" + BARE + "</{{ k }}>") + "</use:{{ c.name }}>")
    ),
    "nested tags": "{% macro xml(v) %}{% if v is mapping %}"
    "{% for k in v %}<a:{{ k }}>{{ xml(v[k]) }}</a:{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}<a:item>{{ xml(x) }}</a:item>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    + invented(each('<use f="{{ c.name }}">{{ xml(c.arguments) }}</use>')),
    "entities": invented(
        each('<do f="{{ c.name }}">' + pairs('<a k="{{ k }}">{{ v | e if v is string else v | tojson }}</a>') + "</do>")
    ),
    "optional block": invented(
        each(
            "<go>{{ c.name }}{% if c.arguments %}<args>"
            + pairs("<k>{{ k }}<v>" + BARE, "<and>")
            + "</args>{% endif %}</go>"
        )
    ),
    "numbered": invented(
        each(
            '<f id="call_{{ "%03d" % loop.index }}" n="{{ c.name }}">'
            + pairs('<p i="{{ loop.index }}" k="{{ k }}">' + BARE + "</p>")
            + "</f>"
        )
    ),
    "pair list": invented(
        each(
            '%%TOOL%% {"tool": "{{ c.name }}", "args": ['
            + pairs('{"k": "{{ k }}", "v": {{ v | tojson }}}', ", ")
            + "]}",
            "\n",
        )
    ),
    "counted": invented(
        "<calls n={{ cs | length }}>" + each("<c>{{ c.name }}:{{ c.arguments | tojson(indent=2) }}</c>") + "</calls>"
    ),
    "pipes": invented(each("[[call:{{ c.name }}" + pairs("|{{ k }}={{ v | tojson }}") + "]]")),
    "guillemets": invented(each("«call»{{ c.name }}\n" + pairs("«arg {{ k }}»{{ v }}«/arg»\n") + "«/call»"), PONDER),
    "opened": invented(
        "<|ops|>" + each("<|op|>{{ c.name }}" + pairs("<|key|>{{ k }}<|is|>" + BARE) + "<|/op|>") + "<|/ops|>",
        "{% if m.role == 'assistant' %}<muse>{{ m.reasoning_content }}</muse>{% endif %}"
        "{% if m.content %}<say>{{ m.content }}</say>{% endif %}",
        "<muse>",
    ),
}
TEMPLATES = INVENTED | {path.stem: path.read_text("utf-8") for path in sorted(PUBLIC.glob("*.jinja"))}
MARKERS = re.compile(r"\]<\]minimax\[>\[|\[e~\[|<\|\"\|>|<[|\uff5c/]?[\w:|\uff5c\u2581/]+>|\[[A-Z_]+\]")
TURN_ENDS = (
    *END_TEXTS,
    "<|END_OF_TURN_TOKEN|>",
    "<|START_OF_TURN_TOKEN|>",
    "<|end_of_msg|>",
    "</assistant>",
    "<|content_model_end_sampling|>",
)


@cache
def compiled(name):
    def refuse(words):
        raise jinja2.TemplateError(words)

    jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
        value, ensure_ascii=ensure_ascii, **more
    )
    jinja.filters["from_json"] = json.loads
    jinja.globals |= {"raise_exception": refuse, "strftime_now": datetime(2026, 1, 1).strftime}
    return jinja.from_string(re.sub(r"\{%(-?) *(end)?generation *(-?)%\}", r"{#\1 \3#}", TEMPLATES[name]))


def rendered(name, *answer):
    """What follows the question, or "" if the template fails."""
    variables = {"bos_token": "<s>", "eos_token": "</s>", "functions": "[]", "datetime": "now"}
    tools = json.loads(json.dumps(TOOLS).replace('["string", "null"]', '"string"'))  # not all take a list of types
    try:
        text = compiled(name).render(
            messages=[*map(dict, QUESTION), *answer], tools=tools, add_generation_prompt=not answer, **variables
        )
    except (jinja2.TemplateError, TypeError, AttributeError):
        return ""
    return text.rpartition("Well?")[2]


def turn(name, calls, content="", reasoning=""):
    """The template's text for an answer, from the first form of message that it shows."""
    for encode in (dict, json.dumps):
        for blank in ("", None):
            made = [
                {"id": f"abcdefgh{at}", "type": "function", "function": {"name": it, "arguments": encode(arguments)}}
                for at, (it, arguments) in enumerate(calls)
            ]
            message = {"role": "assistant", "content": content or blank, "reasoning_content": reasoning}
            text = rendered(name, message | ({"tool_calls": made} if calls else {}))
            if text and all(it in text and f"{it}\n{arguments}" not in text for it, arguments in calls):
                return text
    return ""


def reply(name, text):
    """The part of a turn that the model writes: what follows the prompt, up to the end of the turn."""
    prompt, turn_pieces = (re.findall(f"{MARKERS.pattern}|(?s:.)", it) for it in (rendered(name), text))
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(prompt, turn_pieces, strict=False))))
    text, left = "".join(turn_pieces[shared:]), "".join(prompt[shared:]).strip()
    if left.endswith("<|CHATBOT_TOKEN|>"):
        text = text.removeprefix("<|CHATBOT_TOKEN|>")
    elif closed := re.search(r"</think[\w:]*>$|<channel\|>$|<\|END_THINKING\|>$", left):
        text = text.split(closed[0], 1)[-1] if closed[0] in text.split("</s>")[0].split("<|END_OF_TURN")[0] else text
    elif "".join(prompt).rstrip().endswith("<think>") and "</think>" not in text:
        text = "</think>" + text
    elif prompt[-1:] == ["<|START_THINKING|>"] and "<|END_THINKING|>" not in text:
        text = "<|END_THINKING|>" + text
    elif name.startswith("Apriel") and "[BEGIN FINAL" not in text:
        text = "[BEGIN FINAL RESPONSE]" + text
    ends = [it for it in TURN_ENDS if it != "<|end|>" or not re.search(r"<\|(call|calls)\|>", TEMPLATES[name])]
    return re.split("|".join(map(re.escape, ends)), text)[0]


@cache
def tokenizer_of(name, kind):
    texts = (
        rendered(name)
        + turn(name, CASES["scalars"], "Hi", "Hm")
        + turn(name, [], "Hi", "Hm")
        + turn(name, CASES["scalars"])
    )
    markers = set(MARKERS.findall(texts)) - {
        "<|im_end|>",
        "<use:fs>",
        "</use:fs>",
        *(f"<{end}{key}>" for key in CASES["scalars"][0][1] for end in ("", "/", "a:", "/a:")),
    }
    return tokenizer_with(
        "{% set bos_token = '<s>' %}" + TEMPLATES[name],
        sorted(markers if kind else markers & {*END_TEXTS}),
        kind or CONTROL,
    )


def said(tokenizer, text, check=False, **options):
    """The answer of a model that writes `text`. With `check`, any constraint must allow each token."""

    def choose(sampling, guide):
        sampler = check and Sampler(sampling, [0], len(tokenizer), tokenizer, tokenizer.stop_tokens, guide=guide)
        ids = [*tokenizer.encode(text, parse_special=True), END]
        for at, token in enumerate(ids):
            if sampler:
                logits = np.zeros(len(tokenizer), np.float32)
                logits[token] = 1
                assert sampler(logits).token == token, f"refused after {tokenizer.decode(ids[:at])[-60:]!a}"
            yield token, None

    return written(tokenizer, choose, Sampling(temperature=0), 4000, **{"tools": TOOLS} | options)[0]


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


def same(one, other):
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)  # `==` takes 1 for True


def cases(name):
    """The calls that the template can write, and its text for them."""
    for label, calls in CASES.items():
        if (text := turn(name, calls)) in ("", turn(name, calls[:1])):  # it writes only one
            calls, text = calls[:1], turn(name, calls[:1])
        if name.endswith("Distill-Llama-8B"):  # its template ends the turn after the second call
            calls = calls[:2]
        if text and (label != "null" or "note" in text):
            yield label, calls, reply(name, text)


@pytest.fixture(params=[name for name in TEMPLATES if "tool_call" in TEMPLATES[name]])
def name(request):
    if not turn(request.param, CASES["scalars"]):
        pytest.skip("under Jinja this template writes no calls")
    return request.param


def test_the_published_templates_are_there():
    if not PUBLIC.is_dir():
        pytest.skip(f"{PUBLIC} is absent, so only the invented templates are checked")
    assert sum(bool(turn(name, CASES["scalars"])) for name in TEMPLATES.keys() - INVENTED.keys()) >= 40


SLOW = [pytest.mark.exhaustive, pytest.mark.slow]


@pytest.mark.parametrize("kind", [CONTROL, pytest.param(SPELLED, marks=SLOW)])
def test_calls_are_parsed_back(name, kind):
    tokenizer = tokenizer_of(name, kind)  # its other tokens are bytes, so the parser gets a character at a time
    for label, calls, text in cases(name):
        answer = said(tokenizer, text)
        assert same(calls_of(answer), calls), (label, text, answer)
        assert (answer.content, answer.reasoning, answer.finish_reason) == ("", "", "tool_calls"), (label, text)
        chat = prepare_chat(tokenizer, QUESTION, {}, TOOLS)
        parser = ReplyParser(chat.form, chat.tools)
        events = parser.feed(text) + parser.finish()
        assert "".join(it.text for it in events if it.kind != "reasoning") == "".join(
            it.name + it.arguments for it in answer.tool_calls
        )


@pytest.mark.parametrize("kind", [pytest.param(it, marks=SLOW) for it in (CONTROL, USER_DEFINED)])
def test_words_and_reasoning_come_apart_from_calls(name, kind):
    tokenizer = tokenizer_of(name, kind)
    for calls in (CASES["scalars"], []):
        text = reply(name, turn(name, calls, "Let me see.", "So, hm."))
        if calls and "fs" not in text:
            continue
        answer = said(tokenizer, text)
        words, thought = (it if it in text else "" for it in ("Let me see.", "So, hm."))
        if calls and "<|channel|>analysis" in text:  # Harmony's templates take words before a call for reasoning
            words, thought = "", words
        assert (answer.content.strip(), answer.reasoning, calls_of(answer)) == (words, thought, calls), text


# What a grammar makes the model write otherwise, as docs/tools.md says.
UNENFORCEABLE = {
    "encoded twice": CASES,
    **dict.fromkeys([("optional block", SPELLED), ("opened", SPELLED), "LFM2.5-VL"], ("code",)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [pytest.param(CONTROL, marks=pytest.mark.slow), SPELLED])
@pytest.mark.parametrize("strict", [False, True])
def test_the_grammars_allow_what_the_template_writes(name, kind, strict):
    tools = [it | {"function": it["function"] | {"strict": strict}} for it in TOOLS]
    for label, calls, text in cases(name):
        if label in UNENFORCEABLE.get((name, kind), UNENFORCEABLE.get(name, ())):
            continue
        answer = said(tokenizer_of(name, kind), text, True, tools=tools, tool_choice="auto" if strict else "required")
        assert same(calls_of(answer), calls), (label, text, answer)


def events(name, parts, cut=False):
    chat = chat_of(name)
    parser = ReplyParser(chat.form, chat.tools)
    found = [it for part in parts for it in parser.feed(part)] + parser.finish(cut)
    return [(kind, "".join(it.text for it in run)) for kind, run in groupby(found, lambda it: it.kind)]


@cache
def chat_of(name):
    return prepare_chat(tokenizer_of(name, SPELLED), QUESTION, {}, TOOLS)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_marker_within_a_value_is_text(name):
    markers = set(MARKERS.findall(reply(name, turn(name, CASES["scalars"], "Hi")))) - {
        *TURN_ENDS,
        "</think>",
        "<|END_THINKING|>",
    }
    for marker in [*sorted(markers), "')", '")', "}", "]]>", "\n\n"]:
        calls = [("fs.write-file", {"text": f"a {marker} b", "path": f"c\n{marker}\nd"})]
        if "a < |" in (text := reply(name, turn(name, calls))):
            continue  # Muse's template breaks such a marker up
        found = events(name, [text])
        assert [kind for kind, text in found if text] == ["call", "arguments"], (marker, found)
        assert json.loads(found[-1][1]) == calls[0][1], marker


@pytest.mark.exhaustive
def test_a_reply_that_stops_anywhere_loses_nothing(name):
    text = reply(name, turn(name, [("fs.write-file", {"text": "some words", "path": "there"})]))
    for end in range(1, len(text), 5):
        for cut in (False, True):
            found = events(name, [text[:end]], cut)
            assert found == events(name, text[:end], cut)
            kept = dict(found)
            if "arguments" in kept and "withdrawn" not in kept and not cut:
                assert json.loads(kept["arguments"]).get("text", "some words") == "some words", text[:end]
            if "fs.write-file" in text[:end] and "<|channel|>" not in text:
                assert "fs.write-file" in "".join(kept.values()), text[:end]
            assert "some words" not in text[:end] or "some words" in "".join(kept.values()), text[:end]


def test_what_only_looks_like_a_call_is_content(name):
    call = reply(name, turn(name, [("fs", {"count": 1})]))
    if "<|channel|>" in call:
        pytest.skip("Harmony's headers are never content")
    start = reply(name, turn(name, [], "Yo")).partition("Yo")[0]
    call = call.removeprefix(start).strip()
    for words in (
        f"So {call.replace('fs', 'fsck')} ok",
        f"So\n````\n{call}\n````\nok",
        "now and then, fs {} or [fs] to <fs>",
    ):
        found = [it for it in events(name, [start + words]) if it[1]]
        assert [(kind, text.strip()) for kind, text in found] == [("content", words)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [CONTROL, SPELLED])
def test_a_model_that_says_anything_makes_valid_calls(name, kind):
    short, digit = typed("string", maxLength=4), typed("integer", minimum=0, maximum=9)
    inner = typed(
        "object", properties={"b": typed("boolean"), "e": typed("string", enum=["x"])}, additionalProperties=False
    )
    tools = [tool("f", ["s", "n", "o"], s=short, n=digit, o=inner, p=typed("boolean"))]
    tokenizer = tokenizer_of(name, kind)
    for seed in range(2):
        random = np.random.default_rng(seed)

        def choose(sampling, guide, random=random):
            sampler = Sampler(sampling, [0], len(tokenizer), tokenizer, tokenizer.stop_tokens, guide=guide)
            for _ in range(2000):
                yield (
                    sampler(random.normal(size=len(tokenizer)).astype(np.float32)).token,
                    "stop" if sampler.done else None,
                )

        answer = written(tokenizer, choose, Sampling(temperature=0), 20, tools=tools, tool_choice="f")[0]
        assert (answer.finish_reason, answer.content) == ("tool_calls", ""), tokenizer.decode(
            answer.tokens, special=True
        )
        jsonschema.validate(calls_of(answer)[0][1], tools[0]["function"]["parameters"])
