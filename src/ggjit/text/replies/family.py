"""`Family`, the description of how a model writes a reply. The parser and the grammars both work from it.

Its texts are patterns: literal text, with a control character for each part that varies.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ggjit.text.replies.tools import JSON_TYPES, to_json

NAME, KEY, ID, INDEX, END = SLOTS = "\0", "\1", "\2", "\3", "\4"  # END is the end of the reply
MARKER = re.compile(r"<[^<>\s\0-\4]+>|\[/?[A-Z_]+\]")
PIECE = rf'{MARKER.pattern}|</?[^<>\s"=\0-\4]+|\w+|(?s:.)'

# How reasoning opens and closes, for templates that mention the markers and never write them.
REASONING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)

Around = tuple[str, str]  # the text before something, and the text after it


@lru_cache(1024)
def pieces(pattern: str) -> tuple[str, ...]:
    """The markers, words and other characters of a pattern, between which a model may vary the white space."""
    return tuple(piece for piece in re.findall(PIECE, pattern) if not piece.isspace())


@dataclass(frozen=True)
class ArgumentTags:
    """Arguments that are not one JSON object. Each is `key`, its name, and its value between two texts."""

    key: str
    texts: tuple[Around, ...]  # around a string that is written bare; none where strings are quoted and escaped
    values: Mapping[str, Around]  # around a literal, by its JSON type
    separator: str = ""
    loose: frozenset[str] = frozenset()  # the types whose literals are not JSON, such as Python's `True`
    quote: str = ""  # a marker that stands for quotes within a literal, and allows no escapes
    entities: bool = False  # bare strings have XML's escapes
    elements: Around | None = None  # around each member of an array or object, where those are tags too

    def around(self, kind: str) -> Around:
        return self.values.get(kind, self.values["integer"])

    def write(self, key: str, value: Any) -> str:
        bare = isinstance(value, str) and self.texts
        opening, closing = self.texts[0] if bare else self.around(JSON_TYPES[type(value)])
        return self.key + key + opening + (value if bare else to_json(value)) + closing.replace(KEY, key)


@dataclass(frozen=True)
class CallSyntax:
    """One call is `head`, the arguments and `tail`. Calls have `between` them, and `before` and `after` them all."""

    head: str
    tail: str = ""
    before: str = ""
    between: str | None = "\n"  # None where a reply holds one call
    after: str = ""
    tags: ArgumentTags | None = None  # None where the arguments are a JSON object
    empty: str = ""  # a whole call with no arguments, where that is not just `head` and `tail`
    ending: str = ""  # what may stand between `after` and the token that ends the turn
    indented: bool = False  # JSON has a line for each member

    @property
    def opener(self) -> str:
        return pieces(self.before + self.head)[0]

    def escape(self, name: str) -> str:
        return to_json(name)[1:-1] if re.search(rf'[:{{]\s*"{NAME}"', self.head + self.tail) else name

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of calls, each a name and arguments as a dict or as JSON text."""
        texts = []
        for index, (name, given) in enumerate(calls):
            slots = {ord(NAME): self.escape(name), ord(ID): f"call{index:05}", ord(INDEX): str(index)}
            if self.tags and isinstance(given, dict):
                arguments = self.tags.separator.join(self.tags.write(str(key), it) for key, it in given.items())
            else:
                arguments = given if isinstance(given, str) else to_json(given)
            texts.append(self.head.translate(slots) + arguments + self.tail.translate(slots))
        return self.before + ("\n" if self.between is None else self.between).join(texts) + self.after


@dataclass(frozen=True)
class Family:
    calls: tuple[CallSyntax, ...]  # the ways to write calls that a grammar allows, the usual one first
    variants: tuple[CallSyntax, ...] = ()  # other ways that are read
    trigger: str = ""  # a marker that always begins the usual calls
    thought: Around = ("<think>", "</think>")
    reasons: bool = False  # the template knows of reasoning
    openings: tuple[str, ...] = ()  # what stands before content
    closings: tuple[str, ...] = ()  # and after it
    channels: bool = False  # the reply is a series of messages in gpt-oss's Harmony format

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return self.calls[0].write(calls)

    @property
    def call_text(self) -> str:
        """All the text that calls are made of, in which to look for a vocabulary's special tokens."""
        texts = []
        for it in (*self.calls, *self.variants):
            texts += [it.before, it.head, it.tail, it.between or "", it.after, it.empty, it.ending]
            if tags := it.tags:
                texts += [tags.key, tags.separator, tags.quote, *map(KEY.join, (*tags.texts, *tags.values.values()))]
        return END.join(texts)
