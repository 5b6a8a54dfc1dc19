"""The state of a reply that is being parsed, and the parsing of patterns and of JSON calls."""

import json
import re
from typing import Literal, NamedTuple, Protocol

from ggjit.text.replies.family import END, ID, INDEX, NAME, CallSyntax, pieces
from ggjit.text.replies.markdown import CodeTracker
from ggjit.text.replies.reader import MalformedError, Reader, Step
from ggjit.text.replies.tools import Tools

_VARYING = {ID: re.compile(r"[-\w]*"), INDEX: re.compile(r"[0-9]*")}


class ReplyEvent(NamedTuple):
    """One event from the parser.

    "call" has a tool's name as its text, and "arguments" continue the latest call. "withdrawn" means that the call was
    malformed, and its text follows as content. An empty "reasoning" marks the end of the reasoning.
    """

    kind: Literal["content", "reasoning", "call", "arguments", "withdrawn"]
    text: str = ""


Phase = Literal["unsure", "reasoning", "answer"]


class CallConstraint(Protocol):
    """Constrains a call with a grammar from the parser's position on. `written` is the text already past it."""

    strict: frozenset[str]  # the tools whose calls count only if they were constrained

    def hold_call(self, written: str) -> bool: ...
    def hold_arguments(self, name: str, tagged: CallSyntax | None, written: str) -> bool: ...


class Reply(Reader):
    def __init__(self, tools: Tools, parallel: bool, enforcer: CallConstraint | None = None) -> None:
        super().__init__()
        self.tools, self.parallel, self._enforcer = tools, parallel, enforcer
        self._names = sorted(tools, key=len, reverse=True)
        self.phase: Phase = "unsure"  # what the latest text belongs to
        self.ahead = ""  # what the model has written after `text`
        self._constrained = False  # the call that is being read follows a grammar
        self.pieces: list[ReplyEvent] = []
        self.cut = False  # the text ended for want of room, not because the model had finished
        self.calls = 0  # complete ones
        self._open = False  # a call is announced, and its arguments are not complete
        self._spaces = {"content": "", "reasoning": ""}  # held back, since a marker may follow
        self._begun: set[str] = set()
        self.code, self._braces = CodeTracker(), 0  # of the content

    @property
    def done(self) -> bool:
        return self.calls > 0 and not self.parallel

    @property
    def in_json_object(self) -> bool:
        """Whether the content is inside a JSON object."""
        return self._braces > 0

    def content(self, text: str) -> None:
        if not self.tools:
            self._add("content", text)
            return
        self.code.feed(text)
        for char in text:
            self._braces = max(0, self._braces + (char == "{") - (char == "}"))
        self._add_trimmed("content", text)

    def reasoning(self, text: str) -> None:
        self._add_trimmed("reasoning", text if "reasoning" in self._begun else text.lstrip())

    def end_reasoning(self) -> None:
        self.pieces.append(ReplyEvent("reasoning"))

    def resume(self, kind: Literal["content", "reasoning"], prefill: str) -> None:
        """Continues after `prefill`, so white space at the start of the reply is kept."""
        if prefill.strip():
            self._begun.add(kind)
        if kind == "content":
            self.code.feed(prefill)

    def hold_call(self) -> None:
        if self._enforcer:
            self._constrained = self._enforcer.hold_call(self.text[self.at :] + self.ahead)

    def hold_arguments(self, name: str, tagged: CallSyntax | None = None) -> None:
        if (enforcer := self._enforcer) and not self._constrained and name in enforcer.strict:
            self._constrained = enforcer.hold_arguments(name, tagged, self.text[self.at :] + self.ahead)
            if not self._constrained:
                raise MalformedError

    def paragraph(self, kind: Literal["content", "reasoning"]) -> None:
        """Puts a line break between any earlier text of this kind and the next."""
        if kind in self._begun:
            self._spaces[kind] = "\n"

    def end_content(self) -> None:
        if self._spaces["content"] and not self.calls and not self._open:
            self.pieces.append(ReplyEvent("content", self._spaces["content"]))

    def begin_call(self, name: str) -> None:
        if not self._open:
            self._open = True
            self.pieces.append(ReplyEvent("call", name))

    def arguments(self, text: str) -> None:
        self._add("arguments", text)

    def end_call(self) -> None:
        self._open = self._constrained = False
        self.calls += 1
        if "content" not in self._begun:
            self._spaces["content"] = ""

    def drop_hold(self) -> None:
        self._constrained = False

    def try_call(self, call: Step[None]) -> Step[bool]:
        """Reads a call. If it is none, nothing is read, unless it was announced: then its text becomes content."""
        start, calls, constrained = self.at, self.calls, self._constrained
        try:
            yield from call
        except MalformedError:
            if self.calls > calls:
                return True
            if not self._open:
                self.reached, self.at, self._constrained = max(self.reached, self.at), start, constrained
                return False
            if self.cut and self.hit_end:
                self.at = len(self.text)
                return True
            self._open = self._constrained = False
            self.pieces.append(ReplyEvent("withdrawn"))
            self.content(self.text[start : self.at])
            return False
        return True

    def match(self, pattern: str, partly: bool = False) -> Step[str]:
        """Reads `pattern` with any white space, and returns the tool it names. `partly`: the text may end within it."""
        name = ""
        for piece in pieces(pattern):
            yield from self.space()
            if piece == NAME:
                found = name = yield from self.accept(*self._names)
                if name and re.match(r"\w", (yield from self.peek())):
                    raise MalformedError
            elif piece in _VARYING:
                found = yield from self.span(_VARYING[piece])
            else:
                found = yield from self.accept(piece)
            if not found:
                if partly and any(map(self.ends_within, self._names if piece == NAME else [piece.strip(END)])):
                    self.at = len(self.text)
                    break
                raise MalformedError
        return name

    def sees(self, pattern: str, partly: bool = False) -> Step[bool]:
        """Whether `pattern` comes next. Nothing is read."""
        start = self.at
        found = yield from self.attempt(self.match(pattern, partly))
        self.at = start
        return found is not None

    def closing(self, pattern: str) -> Step[None]:
        """Passes over the pieces of `pattern` that are there. Once one is missing, words are taken for content."""
        whole = True
        for piece in pieces(pattern):
            if whole or not (piece.isalnum() or piece in _VARYING):
                whole &= (yield from self.attempt(self.match(piece, partly=True))) is not None

    def json_arguments(self, name: str) -> Step[None]:
        """Reads a whole call's arguments. The call is emitted at the first key, since most bad JSON shows by then."""
        held: list[str] = []

        def announce() -> None:
            self.begin_call(name)
            self.arguments("".join(held))
            held.clear()

        self.hold_arguments(name)
        yield from self.space()
        if (yield from self.peek()) != "{":
            raise MalformedError
        quote = "" if (yield from self.lookahead("{'")) else None  # a template that prints a dict teaches Python's
        yield from self.json(lambda text: self.arguments(text) if self._open else held.append(text), announce, quote)
        announce()
        self.end_call()

    def whole_call(self, name: str, arguments: str) -> None:
        if self._enforcer and not self._constrained and name in self._enforcer.strict:
            raise MalformedError
        self.begin_call(name)
        self.arguments(arguments)
        self.end_call()

    def json_call(self, name_key: str, arguments_key: str, *keys: str) -> Step[None]:
        """Reads `{"name": ..., "arguments": {...}}` in any order, with the template's keys or those that models use."""
        name, arguments, calls = None, "{}", self.calls
        names, holders = (name_key, '"name"', '"function"'), (arguments_key, '"arguments"', '"parameters"')
        yield from self.space()
        following = yield from self.expect("{")
        while following != "}":
            yield from self.space()
            if self.calls > calls:
                key = yield from self.json_text()
            else:
                key = yield from self.expect(*names, *holders, *keys, '"type"', '"id"')
            yield from self.space()
            yield from self.expect(":")
            if name is not None and self.calls == calls and key in holders:
                self.hold_arguments(name)
            yield from self.space()
            if self.calls > calls or key not in names + holders:
                yield from self.json_text()
            elif key in names and key != arguments_key:
                parts: list[str] = []
                yield from self.json_string(parts.append)
                if (name := json.loads("".join(parts))) not in self.tools:
                    raise MalformedError
            elif name is not None and (yield from self.peek()) == "{":
                yield from self.json_arguments(name)
            else:
                arguments = _object_text((yield from self.json_text()))
            yield from self.space()
            following = yield from self.expect(",", "}")
        if name is None:
            raise MalformedError
        if self.calls == calls:
            self.whole_call(name, arguments)

    def _add(self, kind: Literal["content", "reasoning", "arguments"], text: str) -> None:
        if text:
            self._begun.add(kind)
            self.pieces.append(ReplyEvent(kind, self._spaces.pop(kind, "") + text))
            self._spaces[kind] = ""

    def _add_trimmed(self, kind: Literal["content", "reasoning"], text: str) -> None:
        words = text.rstrip()
        self._add(kind, words)
        self._spaces[kind] += text[len(words) :]


def _object_text(value: str) -> str:
    """Arguments that were written as an object, as null, or as a string that holds an object."""
    if value.startswith('"'):
        inner = Reader(json.loads(value).strip() or "{}")
        parts: list[str] = []
        next(inner.json(parts.append), None)
        value = "".join(parts) if inner.at == len(inner.text) else ""
    if value != "null" and not value.startswith("{"):
        raise MalformedError
    return "{}" if value == "null" else value
