"""The state of a reply that is being parsed, and the parsing of JSON calls, which all families share."""

import json
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from ggjit.text.replies.markdown import CodeTracker
from ggjit.text.replies.reader import MalformedError, Reader, Step
from ggjit.text.replies.tools import Tools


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

    def hold_call(self, opener: str, written: str) -> bool: ...
    def hold_arguments(self, name: str, tagged: bool, written: str) -> bool: ...


class Reply(Reader):
    def __init__(self, tools: Tools, parallel: bool, enforcer: CallConstraint | None = None) -> None:
        super().__init__()
        self.tools, self.parallel, self._enforcer = tools, parallel, enforcer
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

    def hold_call(self, opener: str) -> None:
        if self._enforcer:
            self._constrained = self._enforcer.hold_call(opener, self.text[self.at :] + self.ahead)

    def hold_arguments(self, name: str, tagged: bool = False) -> None:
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

    def try_call(self, call: Step[None], start: int) -> Step[bool]:
        """Reads a call whose text began at `start`. If it is none, that text is content."""
        calls = self.calls
        try:
            yield from call
        except MalformedError:
            self._constrained = False
            if self.calls > calls and not self._open:
                return True
            if self._open and self.cut and self.hit_end:
                self.at = len(self.text)
                return True
            if self._open:
                self._open = False
                self.pieces.append(ReplyEvent("withdrawn"))
            self.content(self.text[start : self.at])
            return False
        return True

    def tool_name(self, *endings: str) -> Step[str]:
        """Reads the name of a tool, and one of `endings` after it."""
        names = {name + ending: name for name in self.tools for ending in endings}
        return names[(yield from self.expect(*sorted(names, key=len, reverse=True)))]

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
        yield from self.json(lambda text: self.arguments(text) if self._open else held.append(text), announce)
        announce()
        self.end_call()

    def whole_call(self, name: str, arguments: str) -> None:
        if self._enforcer and not self._constrained and name in self._enforcer.strict:
            raise MalformedError
        self.begin_call(name)
        self.arguments(arguments)
        self.end_call()

    def json_call(self) -> Step[None]:
        """Reads `{"name": ..., "arguments": {...}}`, in either order. Llama writes "parameters"."""
        name, arguments, calls = None, "{}", self.calls
        following = yield from self.expect("{")
        while following != "}":
            yield from self.space()
            if self.calls > calls:
                key = yield from self.json_text()
            else:
                key = yield from self.expect('"name"', '"function"', '"arguments"', '"parameters"', '"type"', '"id"')
            yield from self.space()
            yield from self.expect(":")
            if name is not None and self.calls == calls and key in ('"arguments"', '"parameters"'):
                self.hold_arguments(name)
            yield from self.space()
            if self.calls > calls or key in ('"type"', '"id"'):
                yield from self.json_text()
            elif key in ('"name"', '"function"'):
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


CallReader = Callable[[Reply], Step[None]]


def _object_text(value: str) -> str:
    """Arguments that were written as an object, as null, or as a string that holds an object."""
    if value.startswith('"'):
        inner = Reader()
        inner.text, inner.ended = json.loads(value).strip() or "{}", True
        parts: list[str] = []
        next(inner.json(parts.append), None)
        value = "".join(parts) if inner.at == len(inner.text) else ""
    if value != "null" and not value.startswith("{"):
        raise MalformedError
    return "{}" if value == "null" else value
