"""Translates tokenizer.json's regular expressions from Oniguruma's syntax, and runs them with the `regex` package.

Published expressions are known to take linear time. Any other is limited in size and has a timeout.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ggjit.errors import FormatError, UnsupportedError

MAX_SIZE = 20_000  # characters, with counted repetitions written out, as `regex` does to compile them
MAX_DEPTH = 32
SECONDS, SECONDS_PER_CHARACTER = 2.0, 2e-5  # published expressions take under a twentieth of the second figure
WORD = r"\w\u200c\u200d"  # the inside of a set: \w as Rust has it, in which `tokenizers` writes its own expressions

_ATOM = re.compile(
    r"\\[pP]\{[^}]*\}|\\x\{\w+\}|\\x\w\w|\\u\w{4}|\\.|\[:\^?\w+:\]|\[\^?\]?"
    r"|\(\?(?:[:=!>]|<[=!]|<\w+>|[im]*-?[im]+[:)])?|\{(?:\d{1,9}(?:,\d{0,9})?|,\d{1,9})\}[+?]?|.",
    re.DOTALL,
)
_ESCAPES = {r"\h": "[0-9A-Fa-f]", r"\H": "[^0-9A-Fa-f]", r"\z": r"\Z", r"\Z": r"(?=\n?\Z)", r"\e": r"\x1b"}
_WORD = r"[\w--[\u200c\u200d]]"
_BARE_WORD = rf"[{_WORD}\xb2\xb3\xb9\xbc-\xbe]"  # outside a set, Oniguruma's \w also takes Latin-1's numbers
_IN_SETS = _ESCAPES | {r"\w": _WORD, r"\W": f"[^{_WORD}]", r"\b": r"\x08"}
_IN_SETS |= {"[:digit:]": r"\d", "[:alnum:]": r"[:alpha:]\d", "[:punct:]": r"\p{P}\p{S}"}
_OUTSIDE_SETS = _ESCAPES | {
    r"\w": _BARE_WORD,
    r"\W": f"[^{_BARE_WORD}]",
    r"\b": f"(?:(?<={_BARE_WORD})(?!{_BARE_WORD})|(?<!{_BARE_WORD})(?={_BARE_WORD}))",
    r"\B": f"(?:(?<={_BARE_WORD})(?={_BARE_WORD})|(?<!{_BARE_WORD})(?!{_BARE_WORD}))",
}
_SAME_ESCAPES = "AdDGsSXafnrtvuxpP"
_seconds_left: ContextVar[float] = ContextVar("seconds_left")


@contextmanager
def time_limit(characters: int) -> Iterator[None]:
    """Sets one timeout for all the untrusted expressions that run on a text of this length."""
    token = _seconds_left.set(SECONDS + SECONDS_PER_CHARACTER * characters)
    try:
        yield
    finally:
        _seconds_left.reset(token)


class Pattern:
    """A `trusted` expression is one of ours, or a literal. Any other must run within `time_limit`."""

    def __init__(self, expression: str, trusted: bool = True) -> None:
        import regex

        self._expression, self._trusted = expression, trusted
        try:
            self._compiled = regex.compile(f"({_translate(expression)})", regex.V1 | regex.MULTILINE)
        except (regex.error, ValueError, OverflowError) as error:
            raise UnsupportedError(f"the tokenizer's expression {expression!r:.200} cannot be used: {error}") from None

    def split(self, text: str) -> list[str]:
        """Like `re.split` with a group: the matches are at odd indices, and the text around them at even ones."""
        if self._trusted:
            return self._compiled.split(text, 0, False)  # short calls keep the GIL
        left, began = _seconds_left.get(), time.thread_time()
        pieces: list[str] = []
        done = start = 0
        try:
            # Unlike Python, Oniguruma moves on after an empty match, and takes none just after another match.
            while start <= len(text):
                if (timeout := left - (time.thread_time() - began)) <= 0:
                    raise TimeoutError
                if not (match := self._compiled.search(text, start, timeout=timeout)):
                    break
                if match[0] or not pieces or match.end() != done:
                    pieces += [text[done : match.start()], match[0]]
                    done = match.end()
                start = match.end() + (not match[0])
        except (TimeoutError, MemoryError):
            raise FormatError(f"the tokenizer's expression {self._expression!r:.200} takes too long") from None
        _seconds_left.set(left - (time.thread_time() - began))
        return [*pieces, text[done:]]


def literal(text: str) -> str:
    """An expression that matches just `text`."""
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


def _translate(expression: str) -> str:
    """The same expression for `regex`, with no capturing group."""
    if len(expression) > MAX_SIZE:
        raise ValueError(f"it is longer than the limit of {MAX_SIZE:,}")
    groups: list[list[tuple[str, int]]] = [[]]  # in each open group or set, the parts with their sizes
    sets = 0
    for atom in _ATOM.findall(expression):
        parts = groups[-1]
        if same := (_IN_SETS if sets else _OUTSIDE_SETS).get(atom):
            parts.append((same, len(same)))
        elif atom[0] == "\\":
            parts.append((_escape(atom), 1))
        elif atom.startswith("[:") and sets:
            parts.append((atom, 1))
        elif atom[0] == "[" and not atom.startswith("[:"):
            sets += 1
            groups.append([(atom, 1)])
        elif sets and atom != "]":
            doubled = atom == "-" and parts[-1][0] == "-"  # --, || and ~~ are operators in `regex` alone
            parts.append((r"\-" if doubled else re.sub("[|~]", r"\\\g<0>", atom), 1))
        elif atom == "(?":
            raise ValueError("it has an unknown kind of group")
        elif atom[0] == "(" and atom[-1] == ")":
            parts.append((atom.replace("m", "s"), 1))
        elif atom[0] == "(":
            groups.append([("(?:" if re.fullmatch(r"\((\?<\w+>)?", atom) else atom.replace("m", "s"), 1)])
        elif atom == ")" or sets:
            if len(groups) == 1:
                raise ValueError("its brackets are unbalanced")
            sets = max(0, sets - 1)
            groups.pop()
            groups[-1].append(("".join(text for text, _ in parts) + atom, sum(size for _, size in parts)))
        elif parts and (atom == "+" or (atom[0] == "{" and len(atom) > 1)):
            text, size = parts.pop()
            size *= 2 if atom == "+" else int(re.split("[,}]", atom[1:])[0] or 0) + 1
            # After a count, + repeats again, and ? makes an exact count optional.
            again = atom.endswith("}+") or (atom.endswith("}?") and "," not in atom)
            parts.append((f"(?:{text}{atom[:-1]}){atom[-1]}", 2 * size) if again else (text + atom, size))
        else:
            parts.append((r"\{" if atom == "{" else atom, 1))
        if len(groups) > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
    if len(groups) > 1:
        raise ValueError("its brackets are unbalanced")
    if sum(size for _, size in groups[0]) > MAX_SIZE:
        raise ValueError(f"its repetitions make it longer than the limit of {MAX_SIZE:,}")
    return "".join(text for text, _ in groups[0])


def _escape(atom: str) -> str:
    if atom.startswith(r"\x{"):
        return f"\\U{int(atom[3:-1], 16):08x}"
    if atom[1:2].isascii() and atom[1:2].isalnum() and atom[1] not in _SAME_ESCAPES:
        raise ValueError(f"{atom} is not supported")
    return atom
