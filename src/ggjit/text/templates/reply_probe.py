"""Derives how a model writes reasoning, content and tool calls, from how its chat template writes them.

The template renders small chats whose names and values are known words. What stands between those words is syntax, and
comparing two renderings shows where one part of it ends and the next begins.
"""

import html
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from ggjit.text.replies.family import (
    ID,
    INDEX,
    KEY,
    MARKER,
    NAME,
    PIECE,
    REASONING_TAGS,
    ArgumentTags,
    Around,
    CallSyntax,
    Family,
)
from ggjit.text.replies.tools import JSON_TYPES, to_json
from ggjit.text.templates.repairs import named_id
from ggjit.text.templates.template import Message

_QUESTION, _WORDS, _THOUGHT, _TOOL, _ID = "probeask", "probewords", "probethought", "probetool", "probeid0"
_FIRST, _SECOND, _ONE, _TWO = "probekeya", "probekeyb", "probeone", "probetwo"
_ARGUMENTS = {_FIRST: _ONE, _SECOND: _TWO}
# The arguments as JSON with any white space, or as a JSON string that holds them.
_JSON = re.compile(
    r"\s*".join(map(re.escape, to_json(_ARGUMENTS).replace("{", "{ ").replace("}", " }").split()))
    + "|"
    + re.escape(to_json(to_json(_ARGUMENTS)))
)
_AWKWARD = "'\"\\\n<&"  # characters that a template may escape
# A value of each type, and its literal in any spelling.
_LITERALS: dict[str, tuple[Any, str]] = {
    "integer": (7351, "7351"),
    "number": (73.51, r"73\.51"),
    "boolean": (True, "[Tt]rue(?!.*[Tt]rue)"),
    "null": (None, "(null|None)(?!.*(null|None))"),
    "array": ([_ONE, True], rf"\[\s*(\S*){_ONE}\1,\s*\w+\s*\]"),
    "object": ({_SECOND: _ONE}, rf"\{{\s*\S*{_SECOND}\S*?:\s*(\S*){_ONE}\1\s*\}}"),
}
_REASONING = dict.fromkeys(("reasoning_content", "reasoning", "thinking", "thought"), _THOUGHT)
_SMALL = re.compile(r"(?<![A-Za-z0-9.])0*[012](?![A-Za-z0-9.])")


class ReplyProbe:
    """`render(messages, add_generation_prompt, tools)` gives a prompt, or "" where the template fails."""

    def __init__(
        self,
        source: str,
        render: Callable[[list[Message], bool, list[Message]], str],
        specials: Collection[str],
        stops: Collection[str],
    ) -> None:
        self._source, self._render, self._specials = source, render, specials
        self._stop = re.compile("|".join(map(re.escape, filter(None, stops))) or "(?!)")
        self._header = ""  # what follows the question in a prompt, up to any reasoning
        self._thought = REASONING_TAGS[0]
        self._content: str | None = ""  # of a message that has only calls
        self._as_text = self._counted = False  # the template takes arguments as JSON text; it numbers the calls
        self._id = _ID

    def family(self) -> Family:
        """Its `calls` are empty if the template writes none that could be told from other text."""
        prompt, answer = self._turn(None), self._turn({"content": _WORDS})
        has_calls = "tool_call" in self._source and self._choose_form()
        thought = self._reasoning(prompt, answer, has_calls)
        self._thought = thought or REASONING_TAGS[0]
        self._header = prompt.partition(self._thought[0])[0].partition(self._thought[1])[0]
        opening, found, ending = self._reply(answer).partition(_WORDS)
        openings, closings = ([opening], [self._to_stop(ending)]) if found and prompt else ([], [])
        family = Family((), thought=self._thought, reasons=thought is not None)
        if has_calls and (syntax := self._syntax(ending)):
            opener, start = syntax.opener, syntax.head.partition(NAME)[0]
            other = prompt + answer + "".join(self._thought)
            trigger = opener if MARKER.fullmatch(opener) and opener not in other else ""
            family = replace(family, calls=(syntax,), trigger=trigger)
            lead = self._calls([_ARGUMENTS], content="").partition(NAME)[0].lstrip()
            if self._content is None and opening.strip() and lead.startswith(opening.strip()) and lead.endswith(start):
                family = replace(
                    family, calls=(syntax, replace(syntax, before=lead.removesuffix(start)))
                )  # empty content
            # Content may be wrapped otherwise when calls follow it.
            opening, found, rest = self._calls([_ARGUMENTS], content=_WORDS).partition(_WORDS)
            if found and NAME in rest and (lead := rest.partition(NAME)[0]).endswith(start):
                before = lead.removesuffix(start).lstrip()
                openings.append(opening)
                if before != syntax.before and not self._stop.search(before):
                    family = replace(family, variants=(replace(syntax, before=before),))
                    closings.append(before.removesuffix(syntax.before))
        openings = [it.lstrip() for it in openings if it.strip()]
        closings = [it.strip() for it in closings if it.strip() and (openings or MARKER.match(it.strip()))]
        return replace(family, openings=tuple(dict.fromkeys(openings)), closings=tuple(dict.fromkeys(closings)))

    def _turn(self, fields: Message | None, arguments: Message = _ARGUMENTS) -> str:
        """What follows the question, given an answer with `fields`, or with None a prompt for one."""
        properties = {key: {"type": JSON_TYPES[type(it)], "description": "A key"} for key, it in arguments.items()}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        tool = {"type": "function", "function": {"name": _TOOL, "description": "A tool", "parameters": schema}}
        answer = [] if fields is None else [{"role": "assistant", **fields}]
        prompt = self._render([{"role": "user", "content": _QUESTION}, *answer], fields is None, [tool])
        # Some templates list the tools after the question.
        return re.split(rf"(?s){_QUESTION}(?:.*A (?:key|tool))?", prompt)[-1] if _QUESTION in prompt else ""

    def _called(self, calls: Sequence[Message], **fields: Any) -> str:
        functions = [{"name": _TOOL, "arguments": to_json(it) if self._as_text else it} for it in calls]
        made = [{"id": f"{self._id}{at}", "type": "function", "function": it} for at, it in enumerate(functions)]
        return self._turn({"content": self._content, "tool_calls": made} | fields, calls[0] or _ARGUMENTS)

    def _calls(self, calls: Sequence[Message], **fields: Any) -> str:
        """A reply that makes calls with these arguments, as a pattern."""
        text = re.sub(_ID[:-1] + r"\d*", ID, self._reply(self._called(calls, **fields))).replace(_TOOL, NAME)
        return _SMALL.sub(INDEX, text) if self._counted else text

    def _reply(self, turn: str) -> str:
        """What the model would write of a turn, without its empty reasoning."""
        text = turn[len(shared := self._common(self._header, turn)) :]
        if shared != self._header:  # the prompt has a turn of its own before the answer's
            parts = self._pieces(text)
            starts = ("".join(parts[:count]) for count in range(min(len(parts), 16), 0, -1))
            text = text.removeprefix(
                next((it for it in starts if it.strip() and self._header.rstrip().endswith(it.strip())), "")
            )
        opening, closing = self._thought
        first = min((text.find(word) for word in (_WORDS, _TOOL, _ONE) if word in text), default=0)
        if closing in text[:first]:
            return text.partition(closing)[2]
        return text.partition(opening)[2] if opening in text[:first] else text

    def _choose_form(self) -> bool:
        """Finds the form of message whose calls the template shows best, if it shows any."""
        shown = {}
        for self._as_text in (False, True):
            for self._content in ("", None):
                if _TWO in (turn := self._called([_ARGUMENTS])):
                    shown[self._as_text, self._content] = (str(_ARGUMENTS) in turn, len(turn), _TOOL in turn)
            if any(not printed for printed, *_ in shown.values()):
                break
        if shown:
            self._as_text, self._content = best = min(shown, key=shown.__getitem__)
            if not shown[best][2]:  # Kimi's ids hold the name
                self._id = named_id(_TOOL)
        return bool(shown)

    def _reasoning(self, prompt: str, answer: str, has_calls: bool) -> Around | None:
        known = next((pair for pair in REASONING_TAGS if pair[1] in self._source), None)
        plain = answer.partition(_WORDS)[0]
        turn = called = ""
        if re.search("reasoning|thinking|thought", self._source):
            turn = self._turn({"content": _WORDS} | _REASONING)
            called = self._called([_ARGUMENTS], **_REASONING) if has_calls else ""
        if _THOUGHT in turn and _WORDS in turn.rpartition(_THOUGHT)[2]:
            closing = turn.rpartition(_THOUGHT)[2].partition(_WORDS)[0].strip()
            opening = plain[len(self._common(prompt, plain)) :].strip()  # of content
            if closing.endswith(opening) and closing != opening:
                closing = closing.removesuffix(opening)
            elif _THOUGHT in called:
                closing = self._common(closing, called.rpartition(_THOUGHT)[2].lstrip())
        elif _THOUGHT in called:
            turn, rest = called, called.rpartition(_THOUGHT)[2].lstrip()
            first = self._called([_ARGUMENTS])
            closing = rest.removesuffix(self._common(rest, first[len(self._common(prompt, first)) :], -1))
            closing = closing or "".join(self._pieces(rest)[:1])
        else:  # a template that drops reasoning still names the marker that it cuts at
            names = re.findall(r"</([\w:|]*(?:think|thought|reason)[\w:|]*)>", self._source)
            names += [it for it in re.findall(r"<([^<>/]+)>\s*\Z", prompt) if f"<{it}>" not in plain]
            return known or next(((f"<{it}>", f"</{it}>") for it in names if f"</{it}>" in self._source), None)
        if listed := next((pair for pair in REASONING_TAGS if pair[1] in closing), None):
            return listed
        lead = turn.partition(_THOUGHT)[0]
        opening = lead[len(self._common(prompt, lead)) :].strip()
        if not opening:  # the prompt has it too, so it is the shortest end of the lead that occurs nowhere else
            parts = self._pieces(lead.rstrip())
            ends = ("".join(parts[at:]) for at in reversed(range(len(parts))) if not parts[at][0].isalnum())
            opening = next((it.strip() for it in ends if turn.count(it) == 1 and not it[-1].isalnum()), "")
            word = lead.rstrip().removesuffix(opening)
            opening = word[len(word.rstrip(opening[:1])) :] + opening
        return (opening, closing.strip()) if opening and closing.strip() else known

    def _syntax(self, turn_end: str) -> CallSyntax | None:
        one, two = self._calls([_ARGUMENTS]), self._calls([_ARGUMENTS] * 2)
        numbers = set(_SMALL.findall(one))  # of calls, or of arguments
        if numbers != set(_SMALL.findall(two)) or (len(numbers) > 1 and not _JSON.search(one)):
            self._counted = True
            one, two = _SMALL.sub(INDEX, one), _SMALL.sub(INDEX, two)
        tags, arguments = None, _JSON
        if not _JSON.search(one):
            if not (tags := self._tags(one)):
                return None
            arguments = re.compile(re.escape(self._written(one, tags)))
        parts, pair = arguments.split(one), arguments.split(two)
        if len(parts) != 2:
            return None
        lead, end = self._stop.split(parts[0])[-1].lstrip(), parts[1]
        whole = self._to_stop(end)
        # What also ends a turn of words is optional.
        needed = min(whole, end.removesuffix(self._common(end, turn_end, -1)), key=len).rstrip()
        syntax = CallSyntax(lead, needed, between=None, tags=tags, ending=whole[len(needed) :])
        if len(pair) == 3 and not self._stop.search(joint := pair[1]):
            tail = self._common(joint, whole)
            head = self._common(lead, joint[len(tail) :], -1)
            if NAME in lead and NAME not in head:  # the tail took too much
                head = self._common(lead, joint, -1)
                tail = joint.removesuffix(head)
            tail = tail.rstrip()
            between, after = joint[len(tail) :].removesuffix(head), needed[len(tail) :]
            after = after if lead != head else ""  # nothing was opened, so it only ends the turn
            ending = max(whole, self._to_stop(pair[2]), key=len)[len(tail + after) :]
            syntax = CallSyntax(head, tail, lead.removesuffix(head), between, after, tags, ending=ending)
        if NAME not in syntax.head + ("" if tags else syntax.tail) or not syntax.head or syntax.opener in (ID, INDEX):
            return None
        empty = self._stop.split(self._calls([{}]).lstrip().removeprefix(syntax.before))[0]
        empty = empty.removesuffix(self._stop.split(end)[0][len(syntax.tail) :])
        usual = syntax.head + ("" if tags else "{}") + syntax.tail
        indented = bool(re.search(rf'\n +"{_SECOND}"', one))
        return replace(syntax, empty=empty if NAME in empty and empty != usual else "", indented=indented)

    def _written(self, one: str, tags: ArgumentTags) -> str:
        """The two probe arguments within `one`."""
        closing = (tags.texts[0] if tags.texts else tags.around("string"))[1].replace(KEY, _SECOND)
        quote = 0 if tags.texts else 1
        return one[one.index(_FIRST) - len(tags.key) : one.index(_TWO) + len(_TWO) + quote + len(closing)]

    def _tags(self, one: str) -> ArgumentTags | None:
        if not (found := re.fullmatch(rf"(?s)(.*?){_FIRST}(.*?){_ONE}(.*?){_SECOND}.*?{_TWO}(.*)", one)):
            return None
        lead, opening, joint, end = (re.sub(f"{_FIRST}|{_SECOND}", KEY, it) for it in found.groups())
        closing = self._common(joint, end)
        # The next tag may begin as the closing one does. That much belongs to the next tag.
        parts = self._pieces(closing)
        borders = ("".join(parts[:count]) for count in range(len(parts) // 2, 0, -1))
        closing = closing.removesuffix(
            next((it for it in borders if it.strip() and closing.endswith(it) and it in lead), "")
        )
        key = self._common(lead.rpartition(NAME)[2], joint[len(closing) :], -1)
        separator, rest = joint[len(closing) :].removesuffix(key), end[len(closing) :]

        def around(value: Any, literal: str) -> tuple[Around, re.Match[str]] | None:
            text = self._calls([{_FIRST: value}]).partition(_FIRST)[2].replace(_FIRST, KEY)
            match = re.search(literal, text.removesuffix(rest), re.DOTALL) if text.endswith(rest) else None
            return match and ((text[: match.start()], match.string[match.end() :]), match)

        literals = {kind: it for kind, probe in _LITERALS.items() if (it := around(*probe))}
        values = {"integer": (opening, closing)} | {kind: form for kind, (form, _) in literals.items()}
        loose = {
            kind
            for kind, (_, it) in literals.items()
            if "".join(it[0].split()) != to_json(_LITERALS[kind][0]).replace(" ", "")
        }
        quotes = [literals[kind][1][1] for kind in ("array", "object") if kind in literals]
        tags = ArgumentTags(key, ((opening, closing),), values, separator, frozenset(loose))
        tags = replace(tags, quote=next((it for it in quotes if it not in "\"'"), ""))
        if "object" not in literals and (nested := around({_SECOND: 7351}, "7351")):
            inner = nested[0][0].removeprefix(opening), nested[0][1].removesuffix(closing)
            if all(_SECOND in it for it in inner):
                tags = replace(tags, elements=(inner[0].replace(_SECOND, KEY), inner[1].replace(_SECOND, KEY)))
        if not (awkward := around(_ONE + _AWKWARD + _TWO, f"{_ONE}(.*){_TWO}")):
            return tags
        form, written = awkward[0], awkward[1][1]
        if written.count("\\") > 1 and opening[-1:] == closing[:1] and closing[:1] in ("'", '"'):
            values["string"] = opening[:-1], closing[1:]
            return replace(tags, texts=(), loose=tags.loose | ({"string"} if closing[0] == "'" else set()))
        entities = written != _AWKWARD == html.unescape(written)
        return replace(tags, texts=tuple(dict.fromkeys([*tags.texts, form])), entities=entities)

    def _to_stop(self, text: str) -> str:
        return self._stop.split(text)[0]

    def _pieces(self, text: str) -> list[str]:
        tokens = sorted((it for it in self._specials if it in text and it.strip()), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), PIECE]), text)

    def _common(self, one: str, other: str, step: int = 1) -> str:
        """The start that two texts share, or with a `step` of -1 their end. It splits no marker or word."""
        shared = []
        for mine, theirs in zip(self._pieces(one)[::step], self._pieces(other)[::step], strict=False):
            if mine != theirs:
                break
            shared.append(mine)
        return "".join(shared[::step])
