"""llama.cpp's GBNF, translated to llguidance's Lark.

llguidance's lexer is greedy and GBNF has none, so its own converter, which makes a lexeme of each rule that it can,
changes what `[0-9]+ "0"` accepts. Here a grammar without recursion is one lexeme, and any other has one for each
character. Neither leaves the lexer a choice.
"""

import graphlib
import re
from collections.abc import Callable
from typing import NoReturn

from ggjit.errors import ArgumentError

# Of a grammar written out with no rules. llguidance's own limits on work do not cover building a lexeme.
LEXEME_WORDS, LEXEME_DEPTH, LEXEME_OPTIONS = 100_000, 64, 2_000
MOST_WORDS, DEEPEST = 100_000, 100  # each character of a literal is a word

_CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\[^xuU]|[^\\]"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in '\\"[]-'}
_WORD = re.compile(
    r"""(?P<blank>(?:\s++|\#[^\r\n]*+)++)
      | (?P<rule>[\w-]+)[ \t]*::=
      | (?P<name>[\w-]+)
      | "(?P<text>(?:\\.|[^"\\])*+)"
      | \[(?P<set>(?:\\.|[^\]\\])*+)\]
      | (?P<token>!?<[^>]+>)
      | (?P<count>[*+?]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?\})
      | (?P<mark>[()|.])""",
    re.VERBOSE | re.DOTALL,
)


def to_lark(source: str, token_of: Callable[[str], int]) -> tuple[str, bool]:
    """The grammar in Lark, and whether it names tokens. `token_of` gives the id that `<text>` stands for."""
    rules = _rules(source)
    if "root" not in rules:
        raise ArgumentError('the grammar has no rule named "root", where GBNF starts')
    names_tokens = any(word["token"] for words in rules.values() for word in words)
    prefix = "R" if not names_tokens and _fits_a_lexeme(rules) else "r"  # Lark's lexemes have capitals
    names = {name: f"{prefix}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {_body(words, names, token_of)}" for name, words in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines]), names_tokens


def _fits_a_lexeme(rules: dict[str, list[re.Match[str]]]) -> bool:
    uses = {name: [word["name"] for word in words if word["name"] in rules] for name, words in rules.items()}
    sizes: dict[str, int] = {}
    depths: dict[str, int] = {}
    options: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(uses).static_order():
            sizes[name] = len(rules[name]) + sum(sizes[used] for used in uses[name])
            depths[name] = 1 + max((depths[used] for used in uses[name]), default=0)
            options[name] = _options(rules[name]) + sum(options[used] for used in uses[name])
            if sizes[name] > LEXEME_WORDS or depths[name] > LEXEME_DEPTH or options[name] > LEXEME_OPTIONS:
                return False
    except graphlib.CycleError:
        return False
    return True


def _options(words: list[re.Match[str]]) -> int:
    """At least as many as the places where a rule may match nothing."""
    signs = "(" + "".join(
        word[0] if word["mark"] else "?" if word["count"] or word[0] == '""' else "a" for word in words
    )
    return signs.count("?") + len(re.findall(r"[(|](?=[|)]|$)", signs))


def _fail(source: str, at: int, problem: str) -> NoReturn:
    line = source.count("\n", 0, at) + 1
    raise ArgumentError(f"the grammar is not valid GBNF: {problem} on line {line}, at {source[at : at + 30]!r}")


def _rules(source: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    words, at, count = None, 0, 0
    while at < len(source):
        if not (word := _WORD.match(source, at)):
            _fail(source, at, "something unclosed or unknown")
        if (count := count + len(word["text"] or word["set"] or " ") - bool(word["blank"])) > MOST_WORDS:
            raise ArgumentError(f"the grammar is too large: {MOST_WORDS:,} names, signs and quoted characters fit")
        if word["rule"]:
            words = rules[word["rule"]] = []
        elif not word["blank"]:
            if words is None:
                _fail(source, at, 'expected "name ::="')
            words.append(word)
        at = word.end()
    return rules


def _body(words: list[re.Match[str]], names: dict[str, str], token_of: Callable[[str], int]) -> str:
    groups: list[list[list[str]]] = [[[]]]  # for each open parenthesis, its alternatives, each a list of items

    def close() -> str:
        return " | ".join(" ".join(items) or '""' for items in groups.pop())

    for word in words:
        items = groups[-1][-1]
        if len(groups) > DEEPEST or (items and items[-1].startswith("(" * DEEPEST)):
            _fail(word.string, word.start(), f"nesting more than {DEEPEST} deep")
        if word[0] == "(":
            groups.append([[]])
        elif word[0] == "|":
            groups[-1].append([])
        elif word[0] == ")":
            if len(groups) == 1:
                _fail(word.string, word.start(), "a parenthesis that was never opened")
            group = close()
            groups[-1][-1].append(f"({group})")
        elif word["count"]:
            if not items:
                _fail(word.string, word.start(), "nothing to repeat")
            items[-1] = _repeated(items[-1], word)
        elif word["name"]:
            if word["name"] not in names:
                _fail(word.string, word.start(), f"no rule is named {word['name']!r}")
            items.append(names[word["name"]])
        elif word["token"]:
            negated, name = word[0].startswith("!"), word[0].removeprefix("!")
            ids = name[2:-2] if re.fullmatch(r"<\[[0-9,-]+\]>", name) else token_of(name)
            items.append(f"<[{'^' * negated}{ids}]>")
        else:
            items.append(_terminal(word))
    if len(groups) > 1:
        _fail(words[-1].string, words[-1].start(), "a parenthesis is left open")
    return close()


def _repeated(item: str, word: re.Match[str]) -> str:
    count = "".join(word[0].split())
    bounds = [int(bound) for bound in re.findall("[0-9]+", count)]
    if bounds != sorted(bounds):
        _fail(word.string, word.start(), "the larger count comes first")
    if bounds and not bounds[-1] and not count.endswith(",}"):
        return '""'
    return f"({item}){count}" if item[-1] in "*+?}" else item + count


def _terminal(word: re.Match[str]) -> str:
    def spelled(text: str) -> str:
        if len(text) == 2 and text[1] not in _ESCAPES:
            _fail(word.string, word.start(), f"unknown escape {text}")
        code = int(text[2:], 16) if len(text) > 2 else ord(_ESCAPES[text[1]] if len(text) == 2 else text)
        if code > 0x10FFFF or 0xD800 <= code < 0xE000:
            _fail(word.string, word.start(), f"U+{code:X} is no character")
        return f"\\x{{{code:x}}}"

    if word[0] == ".":
        return "/(?s:.)/"
    inside = word[0][1:-1]
    if "".join(characters := re.findall(_CHARACTER, inside)) != inside:
        _fail(word.string, word.start(), "an escape lacks its hexadecimal digits")
    if word["text"] is not None:
        return "(" + (" ".join(f"/{spelled(each)}/" for each in characters) or '""') + ")"
    negated = inside.startswith("^")
    ranges = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", inside[negated:])
    if not ranges:
        _fail(word.string, word.start(), "an empty set of characters")
    members = "".join(spelled(first) + (f"-{spelled(last)}" if last else "") for first, last in ranges)
    return f"/[{'^' * negated}{members}]/"
