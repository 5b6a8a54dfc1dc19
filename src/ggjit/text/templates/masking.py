"""Stops text in messages from being read as control tokens.

A template's output does not say which characters came from a message. So before rendering, the first character of
each control token in a message is swapped for a placeholder, and it is swapped back once the output has been split at
the control tokens that are left.
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.templates.template import REASONING_KEYS, Message
from ggjit.text.tokenizers.special_tokens import SpecialTokens, any_of

# Rare ideographs: printable, caseless and no white space, so that trim, upper and repr leave them alone.
_PLACEHOLDERS = range(0x20000, 0x2A6D7)
_JSON_ESCAPE = re.compile(r"\\ud8[0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
# Keys, roles and types, which code and templates look for as they are.
_STRUCTURE = re.compile(
    "role|content|name|id|type|text|tool_calls|tool_call_id|function|arguments|description|parameters|properties|required"
    "|items|enum|system|developer|user|assistant|tool|string|integer|number|boolean|array|object|"
    + "|".join(REASONING_KEYS)
)


class ControlTokens(SpecialTokens):
    @cached_property
    def _firsts(self) -> re.Pattern[str]:
        return re.compile(any_of({text[0] for text in self.ids}) if self.ids else "(?!)")

    def starts(self, text: str) -> Iterator[int]:
        """Where a control token begins in `text`, or could once the template has joined it to what follows."""
        yield from (at for at, _ in self.find_all(text))
        for end in {len(text), len(text.rstrip())}:
            places = (match.start() for match in self._firsts.finditer(text, max(0, end - self._longest), end))
            yield from (at for at in places if self._lexicon.continues(text[at:end]))


class Mask:
    """The placeholders of one rendering. `context` is plain data with all the text that can reach the output."""

    def __init__(self, controls: ControlTokens, context: object) -> None:
        self._controls = controls
        self._unused = _unused_characters(context, controls)
        self._placeholders: dict[str, str] = {}

    def hide(self, text: str, only: ControlTokens | None = None) -> str:
        starts = set((only or self._controls).starts(text))
        if not starts:
            return text
        chars = list(text)
        for at in starts:
            if text[at] not in self._placeholders:
                self._placeholders[text[at]] = next(self._unused)
            chars[at] = self._placeholders[text[at]]
        return "".join(chars)

    def hide_all(self, value: Any, only: ControlTokens | None = None, names: bool = False) -> Any:
        """`hide` for all the text in plain data. `names` says that `value` is a key, a role or a type."""
        if isinstance(value, str):
            return value if names and _STRUCTURE.fullmatch(value) else self.hide(value, only)
        if isinstance(value, dict):
            return {
                self.hide_all(key, only, True): self.hide_all(item, only, key in ("role", "type"))
                for key, item in value.items()
            }
        return [self.hide_all(item, only, names) for item in value] if isinstance(value, list) else value

    def reveal(self, text: str) -> str:
        for char, placeholder in self._placeholders.items():
            text = text.replace(placeholder, char).replace(_escaped(placeholder), _escaped(char))
        return text


def hide_mentions(message: Message, opening: str, closing: str, mask: Mask) -> Message:
    """Hides the markers of reasoning that an answer only writes about, since templates drop the text before them.

    The closing marker is real once, in an answer that begins with the opening one. A prompt may have opened the
    reasoning too, so it is also real where it does not stand as a word, unless the reasoning came apart.
    """

    def hidden(text: Any) -> Any:
        if isinstance(text, list):
            return [it | {"text": hidden(it["text"])} if isinstance(it, dict) and "text" in it else it for it in text]
        if not isinstance(text, str) or (opening not in text and closing not in text):
            return text
        start = text.index(opening) + len(opening) if text.lstrip().startswith(opening) else 0
        quotes = "`" if start else " `'\"("
        end = re.search(f"(?<![{quotes}]){re.escape(closing)}", text)
        if not end or (not start and message.get("reasoning_content")):
            return text[:start] + mask.hide(text[start:])
        return text[:start] + mask.hide(text[start : end.start()]) + closing + mask.hide(text[end.end() :])

    is_answer = message["role"] == "assistant" and "content" in message
    return message | {"content": hidden(message["content"])} if is_answer else message


def _escaped(char: str) -> str:
    """`char` as `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(char)[1:-1]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _unused_characters(context: object, controls: ControlTokens) -> Iterator[str]:
    text = "".join([*_strings(context), *controls.ids])
    taken = {*text, *_JSON_ESCAPE.findall(text)}
    yield from (char for char in map(chr, _PLACEHOLDERS) if char not in taken and _escaped(char) not in taken)
    raise ArgumentError("the messages hold control tokens and every character that could stand in for them")
