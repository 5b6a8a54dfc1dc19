"""Parser combinators for text that is still arriving.

Each step is a generator that yields when it needs more text, and decides nothing until more could not change the
decision. So a parser built from these steps gives the same result however its input was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")
_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_WORD = re.compile(r"[-+.\w]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
MAX_JSON_DEPTH = 90  # a call must fit in a later prompt, whose data may nest 100 deep


class MalformedError(Exception):
    """Text that began like a tool call is not a valid one."""


class Reader:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.ended = False  # no more text will come
        self.hit_end = False  # a step needed text past the end

    def more(self) -> Step[bool]:
        if not self.ended:
            yield
            return True
        self.hit_end = True
        return False

    def peek(self, count: int = 1) -> Step[str]:
        while len(self.text) < self.at + count and (yield from self.more()):
            pass
        return self.text[self.at : self.at + count]

    def lookahead(self, *options: str) -> Step[str]:
        """The first of `options` that comes next, or ""."""
        for option in options:
            while (ahead := self.text[self.at : self.at + len(option)]) != option:
                if not option.startswith(ahead) or not (yield from self.more()):
                    break
            else:
                return option
        return ""

    def accept(self, *options: str) -> Step[str]:
        found = yield from self.lookahead(*options)
        self.at += len(found)
        return found

    def expect(self, *options: str) -> Step[str]:
        if found := (yield from self.accept(*options)):
            return found
        raise MalformedError

    def span(self, characters: re.Pattern[str], sink: Sink | None = None) -> Step[str]:
        """Reads a run of `characters`, a pattern of the form `[...]*`."""
        start = self.at
        while True:
            if (match := characters.match(self.text, self.at)) and match[0]:
                self.at = match.end()
                if sink:
                    sink(match[0])
            if self.at < len(self.text) or not (yield from self.more()):
                return self.text[start : self.at]

    def space(self) -> Step[str]:
        return self.span(_SPACE)

    def closing(self, *markers: str) -> Step[None]:
        """Passes over each of `markers` that is there, or that the end of the text cut short."""
        for marker in markers:
            start = self.at
            yield from self.space()
            if not (yield from self.accept(marker)):
                self.at = len(self.text) if self.ends_within(marker) else start

    def ends_within(self, marker: str) -> bool:
        """Whether all that is left is a beginning of `marker`."""
        return marker.startswith(self.text[self.at : self.at + len(marker) + 1])

    def until(self, markers: tuple[str, ...], sink: Sink) -> Step[str]:
        """Gives `sink` the text before the first of `markers`, and reads and returns that marker: "" at the end."""
        firsts = {marker[0] for marker in markers}
        others = re.compile(f"[^{re.escape(''.join(sorted(firsts)))}]*" if firsts else "(?s).*")
        while True:
            yield from self.span(others, sink)
            if self.at == len(self.text):
                return ""
            if found := (yield from self.accept(*markers)):
                return found
            self.at += 1
            sink(self.text[self.at - 1])

    def json_string(self, sink: Sink) -> Step[None]:
        sink((yield from self.expect('"')))
        while True:
            yield from self.span(_PLAIN, sink)
            char = yield from self.peek()
            if char == "\\":
                escape = yield from self.peek(6 if (yield from self.lookahead("\\u")) else 2)
                if not _ESCAPE.fullmatch(escape):
                    raise MalformedError
                self.at += len(escape)
                sink(escape)
                continue
            if not char:
                raise MalformedError
            self.at += 1
            sink(char if char == '"' else f"\\u{ord(char):04x}")  # models write line breaks unescaped
            if char == '"':
                return

    def json(self, sink: Sink, on_member: Callable[[], object] = lambda: None, depth: int = 0) -> Step[None]:
        """Reads one JSON value, giving `sink` only what is valid. `on_member` is called after each `"key":`."""
        first = yield from self.peek()
        if first == '"':
            yield from self.json_string(sink)
        elif first in ("{", "[") and depth < MAX_JSON_DEPTH:
            last = "}" if first == "{" else "]"
            sink((yield from self.expect(first)))
            sink((yield from self.space()))
            following = yield from self.accept(last)
            while following != last:
                sink(following + (yield from self.space()))
                if first == "{":
                    yield from self.json_string(sink)
                    sink((yield from self.space()) + (yield from self.expect(":")))
                    on_member()
                    sink((yield from self.space()))
                yield from self.json(sink, depth=depth + 1)
                sink((yield from self.space()))
                following = yield from self.expect(",", last)
            sink(last)
        else:
            word = yield from self.span(_WORD)
            if (valid := _SCALAR.fullmatch(word)) or self.at == len(self.text):
                sink(word)
            if not valid:
                raise MalformedError

    def json_text(self) -> Step[str]:
        parts: list[str] = []
        yield from self.json(parts.append)
        return "".join(parts)
