"""Parser combinators for text that is still arriving.

Each step is a generator that yields when it needs more text, and decides nothing until more could not change the
decision. So a parser built from these steps gives the same result however its input was split.
"""

import math
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ggjit.text.replies.tools import to_json

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")
_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_LOOSE_PLAIN = re.compile(r"""[^"'\\\x00-\x1f]*""")
_PYTHON_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4})")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BARE_KEY = re.compile(r"[^:,{}\[\]\n]*")
_WORD = re.compile(r"[-+.\w]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
MAX_JSON_DEPTH = 90  # a call must fit in a later prompt, whose data may nest 100 deep


class MalformedError(Exception):
    """Text that began like a tool call is not a valid one."""


class Reader:
    def __init__(self, whole: str | None = None) -> None:
        self.text, self.at = whole or "", 0
        self.ended = whole is not None  # no more text will come
        self.reached = 0  # the furthest that a failed attempt has read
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

    def attempt(self, step: Step[T]) -> Step[T | None]:
        """What `step` gives, or None with nothing read."""
        start = self.at
        try:
            return (yield from step)
        except MalformedError:
            self.reached, self.at = max(self.reached, self.at), start
            return None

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

    def json_string(self, sink: Sink, quote: str | None = None) -> Step[None]:
        """With a `quote`, which may be empty, the string may also be Python's, or bare text between two of those."""
        if quote and (yield from self.accept(quote)):
            sink('"')
            if not (yield from self.until((quote,), lambda text: sink(to_json(text)[1:-1]))):
                raise MalformedError
            sink('"')
            return
        mark = yield from self.expect('"', *("" if quote is None else "'"))
        sink('"')
        while True:
            yield from self.span(_PLAIN if quote is None else _LOOSE_PLAIN, sink)
            char = yield from self.peek()
            if char == "\\":
                yield from self._escape(sink, quote is not None)
                continue
            if not char:
                raise MalformedError
            self.at += 1
            sink('"' if char == mark else to_json(char)[1:-1])  # models write line breaks unescaped
            if char == mark:
                return

    def _escape(self, sink: Sink, python: bool) -> Step[None]:
        escape = yield from self.peek({"\\u": 6, "\\x": 4, "\\U": 10}.get((yield from self.peek(2)), 2))
        if _ESCAPE.fullmatch(escape):
            sink(escape)
        elif not python or len(escape) < 2:
            raise MalformedError
        elif _PYTHON_ESCAPE.fullmatch(escape):
            sink(to_json(chr(int(escape[2:], 16)))[1:-1])
        else:
            escape = escape if escape == "\\'" else "\\"  # Python keeps a backslash that escapes nothing
            sink(to_json(escape[-1])[1:-1])
        self.at += len(escape)

    def json(
        self, sink: Sink, on_member: Callable[[], object] = lambda: None, quote: str | None = None, depth: int = 0
    ) -> Step[None]:
        """Reads one JSON value, giving `sink` only what is valid. `on_member` is called after each `"key":`.

        With a `quote`, as for `json_string`, it may have Python's words and bare keys, and `sink` still gets JSON.
        """
        quotes = ('"',) if quote is None else (quote or '"', '"', "'")
        first = yield from self.peek()
        if (yield from self.lookahead(*quotes)):
            yield from self.json_string(sink, quote)
        elif first in ("{", "[") and depth < MAX_JSON_DEPTH:
            last = "}" if first == "{" else "]"
            sink((yield from self.expect(first)))
            sink((yield from self.space()))
            following = yield from self.accept(last)
            while following != last:
                sink(following + (yield from self.space()))
                if first == "{":
                    if quote is None or (yield from self.lookahead(*quotes)):
                        yield from self.json_string(sink, quote)
                    else:
                        sink(to_json((yield from self.span(_BARE_KEY)).strip()))
                    sink((yield from self.space()) + (yield from self.expect(":")))
                    on_member()
                    sink((yield from self.space()))
                yield from self.json(sink, quote=quote, depth=depth + 1)
                sink((yield from self.space()))
                following = yield from self.expect(",", last)
            sink(last)
        else:
            word = yield from self.span(_WORD)
            word = word if quote is None else _PYTHON_WORDS.get(word, word)
            valid = _SCALAR.fullmatch(word) and (word.isalpha() or math.isfinite(float(word)))  # 1e999 cannot be sent
            if valid or self.at == len(self.text):
                sink(word)
            if not valid:
                raise MalformedError

    def json_text(self, quote: str | None = None) -> Step[str]:
        parts: list[str] = []
        yield from self.json(parts.append, quote=quote)
        return "".join(parts)
