"""Rewriting a JSON schema's patterns for llguidance, whose regular expressions have no look-around.

A pattern that has some becomes a deterministic automaton by derivatives, and is then written out as a plain pattern.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import regex

from ggjit.errors import UnsupportedError

MAX_STEPS = 100_000  # for all of a schema's patterns together; each takes a few microseconds
ANY = r"[\s\S]"

_TOKEN = re.compile(
    r"""\[\^\] | \[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\]? | \\(?:[pPxu]\{[^}]*+\}|u\w{4}|x\w\w|.)
      | \((?:\?(?:[:=!]|<[=!]|P?<\w+>))? | (?:[*+?]|\{\d{1,9}(?:,\d{0,9})?\})\?? | .""",
    re.VERBOSE | re.DOTALL,
)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_AS_LOOKS = {
    "^": f"(?<!{ANY})",
    "$": f"(?!{ANY})",
    r"\b": r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))",
    r"\B": r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))",
}
_RESPELLED = {r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", r"\<": "<", r"\>": ">"}
_ATOM = re.compile(r"[^()|^$*+?{\\]|\\[^bB]")  # a token that matches one character
_COUNTS = {"*": (0, -1), "+": (1, -1), "?": (0, 1)}  # -1 is no limit
# Classes that Rust reads otherwise than JavaScript and Python do.
_AMBIGUOUS = re.compile(r"\[\^\]$|\[.*?(?:(?<!\\)\[(?!:)|&&|--|~~|\\[dsw]-[^\]]|\\[b0<>])", re.DOTALL)

# A node is a one-character pattern, ("|", sequences), ("*", node, least, most) or (a look's opener, node).
Nodes = tuple[Any, ...]
# What the rest of a text must satisfy: any one of some sets of conditions. A condition is either nodes that must match
# next, the first of them a character, or a Formula that must not hold.
Formula = frozenset[frozenset[Any]]
TRUE, FALSE = Formula([frozenset()]), Formula()


class Patterns:
    """Rewrites the patterns of one schema, within one budget of steps."""

    def __init__(self) -> None:
        self._steps = 0
        self._ranges, self._rewritten = cache(self._find_ranges), cache(self._rewrite)  # schemas repeat themselves

    def plain(self, pattern: str) -> list[str]:
        """Patterns without look-around that a text matches all of exactly when it matches `pattern`."""
        tokens = self._without_guards(_tokens(pattern))
        if tokens[:3] == ["(?=", ".", "*"]:  # a password's pattern, which is meant to hold from the start
            tokens.insert(0, "^")
        depths = np.cumsum([token.startswith("(") - (token == ")") for token in tokens]).tolist()
        parts = []
        # Look-arounds at either end are conditions of their own, which keeps the automata small.
        if not any(token == "|" and not depth for token, depth in zip(tokens, depths, strict=True)):
            if tokens[:1] in (["(?="], ["(?!"]) and 0 in depths and tokens[(end := depths.index(0) + 1) :][:1] == ["^"]:
                tokens, depths = ["^", *tokens[:end], *tokens[end + 1 :]], [0, *depths[:end], *depths[end + 1 :]]
            while tokens[-2:] == [")", "$"] and not depths[-2]:
                self._spend(len(tokens) // 16 + 1)
                start = max((at + 1 for at, depth in enumerate(depths[:-2]) if not depth), default=0)
                if tokens[start] not in _LOOKS[2:]:
                    break
                ending = ["(?:", *tokens[start + 1 :]]
                parts.append(ending if "=" in tokens[start] else ["^", "(?!", ANY, "*", *ending, ")"])
                del tokens[start:-1], depths[start:-1]
            while tokens[:2] in (["^", "(?="], ["^", "(?!"]) and 0 in depths[1:]:
                self._spend(len(tokens) // 16 + 1)
                end = depths.index(0, 1) + 1
                parts.append(["^", tokens[1].replace("=", ":"), *tokens[2:end]])
                del tokens[1:end], depths[1:end]
        return [self._rewritten(tuple(part)) for part in (*parts, tokens)]

    def joined(self, patterns: list[str]) -> str:
        """One pattern for texts that match all of `patterns`."""
        whole = patterns[0] if len(patterns) == 1 else "^" + "".join(f"(?={ANY}*(?:{each}))" for each in patterns)
        return self._rewritten(tuple(_tokens(whole)))

    def _without_guards(self, tokens: list[str]) -> list[str]:
        """Spells out a run whose two ends are guarded, such as a host's label. Its automaton would be too large."""
        done, at = list[str](), 0
        while at < len(tokens):
            match tokens[at : at + 9]:
                case ["(?!", first, ")", run, count, "(?<!", last, ")", *after] if (
                    (bounds := re.fullmatch(r"\{([1-9]\d*),(\d*)\}", count))
                    and all(_ATOM.match(each) for each in (first, run, last))
                    and not any(each[0] in "*+?{" for each in after)
                    and (most := int(bounds[2] or -1)) not in (0, 1)
                ):
                    self._spend(1)
                    opens, closes, alone = (
                        _spelled(self._ranges(f"(?!{banned}){run}")) for banned in (first, last, f"{first}|{last}")
                    )
                    middle = f"{{{max(int(bounds[1]) - 2, 0)},{most - 2 if most > 0 else ''}}}"
                    done += ["(?:", opens, run, middle, closes, *(["|", alone] if bounds[1] == "1" else []), ")"]
                    at += 8
                case _:
                    done.append(tokens[at])
                    at += 1
        return done

    def _rewrite(self, tokens: tuple[str, ...]) -> str:
        try:
            if {*_LOOKS, r"\b", r"\B"}.isdisjoint(tokens):
                return "".join(_spelled(self._ranges(each)) if _AMBIGUOUS.match(each) else each for each in tokens)
            expanded = [part for token in tokens for part in _TOKEN.findall(_AS_LOOKS.get(token, token))]
            return self._written(*self._automaton(expanded))
        except (regex.error, ValueError, RecursionError) as error:
            raise UnsupportedError(f"the pattern {''.join(tokens)!r:.80} cannot be enforced: {error}") from None

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise UnsupportedError("the look-arounds in the schema's patterns are too complex to enforce")

    def _find_ranges(self, atom: str) -> list[tuple[int, int]]:
        self._spend(MAX_STEPS // 200)
        source = ANY if atom == "[^]" else re.sub(r"\\[xu]\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", atom)
        flags = regex.ASCII if re.search(r"\\[dwDW]", atom) and not re.search(r"\\[pP]", atom) else 0
        return [found.span() for found in regex.finditer(f"(?:{source})+", _every_character(), flags)]

    def _automaton(self, tokens: list[str]) -> tuple[list[list[tuple[int, int]]], list[list[int]], list[bool]]:
        """Classes of characters, each state's next state for each class, and which states accept. State 0 is first."""
        behind = {tokens[at + 1] for at, token in enumerate(tokens[:-1]) if token in _LOOKS[2:]}
        atoms = {ANY}
        start = (("*", ANY, 0, -1), _parsed(iter([*tokens, ")"]), atoms))
        ranges = {atom: self._ranges(atom) for atom in atoms}
        edges = sorted({0xD800, 0xE000, *(edge for spans in ranges.values() for span in spans for edge in span)})
        inside = {atom: np.searchsorted(np.ravel(spans), edges, "right") % 2 for atom, spans in ranges.items()}
        self._spend(len(edges) * len(atoms))
        classes = defaultdict[frozenset[str], list[tuple[int, int]]](list)
        for at, span in enumerate(pairwise(edges)):
            if not 0xD800 <= span[0] < 0xE000:
                classes[frozenset(atom for atom in atoms if inside[atom][at])].append(span)
        states, moves = [self._expand(start, frozenset())], list[list[int]]()
        numbers = {states[0]: 0}
        for state in states:
            moves.append([])
            for matched in classes:
                after = self._step(state, matched, matched & behind)
                moves[-1].append(numbers.setdefault(after, len(states)))
                states += [after] * (len(numbers) - len(states))
        return list(classes.values()), moves, [_holds_at_end(state) for state in states]

    def _expand(self, nodes: Nodes, last: frozenset[str], seen: frozenset[Nodes] = frozenset()) -> Formula:
        """`last` holds the atoms that match the previous character. `seen` ends loops that match nothing."""
        self._spend(1)
        match nodes:
            case ():
                return TRUE
            case (str(), *_):
                return Formula([frozenset([nodes])])
            case (("|", options), *_):
                return _either([self._expand(option + nodes[1:], last, seen) for option in options])
            case (("*", node, least, most), *_):
                again = (node, ("*", node, max(least - 1, 0), max(most - 1, -1)), *nodes[1:])
                more = self._expand(again, last, seen | {nodes}) if most and nodes not in seen else FALSE
                return more if least else _either([more, self._expand(nodes[1:], last, seen)])
            case ((("(?=" | "(?!") as look, node), *_):
                holds = self._expand((node,), last)
            case ((look, ("|", ((str(atom),),))), *_):
                holds = TRUE if atom in last else FALSE
            case _:
                raise ValueError("a look-behind may see only one character")
        return self._both(_negated(holds) if "!" in look else holds, self._expand(nodes[1:], last, seen))

    def _step(self, formula: Formula, matched: frozenset[str], last: frozenset[str]) -> Formula:
        def after(condition: Any) -> Formula:
            if isinstance(condition, frozenset):
                return _negated(self._step(condition, matched, last))
            return self._expand(condition[1:], last) if condition[0] in matched else FALSE

        self._spend(1)
        return _either([reduce(self._both, map(after, conditions), TRUE) for conditions in formula])

    def _both(self, one: Formula, other: Formula) -> Formula:
        self._spend(len(one) * len(other))
        return Formula(first | second for first in one for second in other)

    def _written(self, classes: list[list[tuple[int, int]]], moves: list[list[int]], accepts: list[bool]) -> str:
        """Merges equal states, and then takes out one state at a time, the cheapest first."""
        groups, count = list(map(int, accepts)), 0
        while count < (count := len(set(groups))):
            self._spend(len(moves) * len(classes) // 8)
            numbers: dict[tuple[int, ...], int] = {}
            kinds = [(own, *(groups[to] for to in row)) for own, row in zip(groups, moves, strict=True)]
            groups = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        spans = defaultdict[tuple[int, int], set[tuple[int, int]]](set)
        for own, row in zip(groups, moves, strict=True):
            for to, members in zip(row, classes, strict=True):
                spans[own, groups[to]].update(members)
        first, last = -1, -2
        paths = {pair: _spelled(sorted(members)) for pair, members in spans.items()} | {(first, groups[0]): ""}
        paths |= {(own, last): "" for own, accept in zip(groups, accepts, strict=True) if accept}
        left = set(groups)
        while left:
            self._spend(len(paths) // 4)
            into, out_of = defaultdict[int, dict[int, str]](dict), defaultdict[int, dict[int, str]](dict)
            for (source, target), path in paths.items():
                if source != target:
                    into[target][source] = out_of[source][target] = path
            costs = {at: _growth(into[at], out_of[at]) + _growth(out_of[at], into[at]) for at in left}
            left.remove(state := min(left, key=costs.__getitem__))
            self._spend(max(costs[state], 0))
            loop = f"(?:{paths[state, state]})*" if (state, state) in paths else ""
            paths = {pair: path for pair, path in paths.items() if state not in pair}
            for source, before in into[state].items():
                for target, after in out_of[state].items():
                    path, other = before + loop + after, paths.get((source, target))
                    paths[source, target] = path if other is None else f"(?:{other}|{path})"
        return f"^{paths.get((first, last), _spelled([]))}$"


def _tokens(pattern: str) -> list[str]:
    """A pattern's tokens, with what only JavaScript or Python can read respelled."""
    pairs = pairwise([*_TOKEN.findall(pattern), ""])
    return [token if (token, after) == ("{", ",") else _RESPELLED.get(token, token) for token, after in pairs]


def _parsed(tokens: Iterator[str], atoms: set[str]) -> Nodes:
    """The alternatives up to the next unmatched ")". It adds the one-character patterns to `atoms`."""
    options: list[list[Any]] = [[]]
    for token in tokens:
        if token == ")":
            return "|", tuple(map(tuple, options))
        if token == "|":
            options.append([])
        elif token[0] == "(":
            inner = _parsed(tokens, atoms)
            options[-1].append((token, inner) if token in _LOOKS else inner)
        elif token[0] in _COUNTS or (token[0] == "{" and len(token) > 1):
            if not options[-1]:
                raise ValueError("it has flags, or nothing to repeat")
            bounds = token.strip("{}?").split(",")
            least, most = _COUNTS.get(token[0]) or (int(bounds[0]), int(bounds[-1] or -1))
            options[-1][-1] = ("*", options[-1][-1], least, most)
        else:
            options[-1].append(token)
            atoms.add(token)
    raise ValueError("a group is left open")


def _either(formulas: list[Formula]) -> Formula:
    return TRUE if TRUE in formulas else FALSE.union(*formulas)


def _negated(formula: Formula) -> Formula:
    return FALSE if formula == TRUE else Formula([frozenset([formula])]) if formula else TRUE


def _holds_at_end(formula: Formula) -> bool:
    return any(all(isinstance(each, frozenset) and not _holds_at_end(each) for each in either) for either in formula)


def _growth(paths: dict[int, str], others: dict[int, str]) -> int:
    """By how much `paths` grow when each is joined to each of `others`."""
    return (len(others) - 1) * sum(map(len, paths.values()))


def _spelled(spans: list[tuple[int, int]]) -> str:
    """A class of characters, given sorted spans of code points."""
    starts, stops = {start for start, _ in spans}, {stop for _, stop in spans}
    joined = zip(sorted(starts - stops), sorted(stops - starts), strict=True)
    ends = [(chr(start), chr(stop - 1)) for start, stop in joined]
    text = "".join(
        "-".join(rf"\x{ord(end):02x}" if end < "\x80" else end for end in dict.fromkeys(pair)) for pair in ends
    )
    return f"[{text}]" if text else r"[^\s\S]"


@cache
def _every_character() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
