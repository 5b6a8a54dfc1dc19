r"""Cutting text into words with expressions that name Unicode categories.

`re` has no `\p{L}`, and spelling a category out as ranges costs a scan of every code point at start-up. So an
expression runs on a copy of the text in which each character beyond ASCII is replaced by one that stands for its
category, and the cuts are carried back to the text.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal

# Unicode's White_Space property. Python's own \s also takes the separators U+001C to U+001F.
WHITE_SPACE = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)

# The stand-ins are private-use characters, so that no literal range in an expression covers one.
_STAND_INS = {
    category: chr(0xE000 + index)
    for index, category in enumerate(("Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S", "other"))
}

_LONG_RUN = 200
_ATOM = re.compile(r"\\p\{\w+\}|\\.|.", re.DOTALL)


def normalize(form: Literal["NFC", "NFD"], text: str) -> str:
    """Python orders a run of combining marks by insertion, in quadratic time, so long runs are put in order first."""

    def in_order(run: re.Match[str]) -> str:
        if len(run[0]) <= _LONG_RUN:
            return run[0]
        return "".join(sorted("".join(map(marks.__getitem__, run[0])), key=unicodedata.combining))

    if len(text) > _LONG_RUN and not text.isascii():
        parts = {char: unicodedata.normalize("NFD", char) for char in set(text)}
        if marks := {char: part for char, part in parts.items() if unicodedata.combining(part[0])}:
            text = re.sub(f"[{''.join(sorted(marks))}]++", in_order, text)
    return unicodedata.normalize(form, text)


def _stand_in(char: str) -> str:
    if char.isascii() or char in WHITE_SPACE:
        return char
    category = unicodedata.category(char)
    return _STAND_INS.get(category) or _STAND_INS.get(category[0]) or _STAND_INS["other"]


def _members(category: str) -> str:
    """What belongs to `category` in a text of stand-ins, as the inside of a character class."""
    in_ascii = (char for char in map(chr, range(128)) if unicodedata.category(char).startswith(category))
    beyond = (char for name, char in _STAND_INS.items() if name.startswith(category))
    return re.escape("".join([*in_ascii, *beyond]))


def _compile(expression: str) -> re.Pattern[str]:
    parts = []
    depth = 0
    for atom in _ATOM.findall(expression):
        if atom in ("[", "]"):
            depth += 1 if atom == "[" else -1
        if atom == r"\s" or atom.startswith(r"\p"):
            members = WHITE_SPACE if atom == r"\s" else _members(atom[3:-1])
            parts.append(members if depth else f"[{members}]")
        elif atom == r"\S":
            parts.append(f"[^{WHITE_SPACE}]")
        else:
            parts.append(atom)
    translated = "".join(parts)
    if translated == f"[{WHITE_SPACE}]+$":
        # As written, a long run that does not end the text is scanned again from each of its characters.
        translated = rf"(?<![{WHITE_SPACE}])[{WHITE_SPACE}]++\Z"
    return re.compile(f"({translated})")


class Splitter:
    """Cuts before and after each match of each expression in turn. Nothing is dropped.

    An expression has no capturing group, and names either categories or characters beyond ASCII, not both.
    """

    def __init__(self, expressions: Sequence[str]) -> None:
        self._steps = [(_compile(expression), r"\p" in expression) for expression in expressions]

    def __call__(self, text: str) -> list[str]:
        categories = text if text.isascii() else text.translate({ord(char): _stand_in(char) for char in set(text)})
        words = [text]
        for pattern, by_category in self._steps:
            subject = categories if by_category else text
            words = [part for word in _cut_like(subject, words) for part in pattern.split(word) if part]
        return _cut_like(text, words)


def _cut_like(text: str, words: list[str]) -> list[str]:
    return [text[start:end] for start, end in pairwise(accumulate(map(len, words), initial=0))]
