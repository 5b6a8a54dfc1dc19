"""Estimates the cost of compiling a grammar, and refuses one that would take llguidance too much time or memory.

llguidance runs in this process and cannot be interrupted. Its own limits do not cover reading and rewriting a grammar,
so a few kilobytes of merged `$ref`s or of optional parts can fill memory, which aborts the process. The cost is
estimated from the Lark source, in points of about 2 microseconds and half a kilobyte.
"""

import graphlib
import json
import re
from collections import Counter, defaultdict
from functools import cached_property
from math import prod
from typing import Any

from ggjit.text.replies.tools import follow_pointer

MOST_POINTS, MOST_PARTS = 250_000, 30_000
MOST_SCHEMAS = 254  # llguidance numbers them in a byte
MOST_CONDITIONS = 8  # expressions that one text must match at once: their states multiply

# Points for each. Counts and bounds are written out in rules or alternatives, several for each digit.
_SCHEMA, _DIGIT, _CLASS, _FORMAT, _NARROWED_FORMAT, _FOLDED_RANGE = 6, 16, 20, 400, 1_000, 2_500
_WORD = re.compile(
    r"""(?://|\#)[^\n]*
      | (?P<text>"(?:\\.|[^"\\])*+"?)
      | /(?P<regex>(?:\\.|[^/\\])*+)/?(?P<flags>[imslux]*)
      | %(?P<directive>json|regex|llguidance)\s*+
      | (?P<nested>%lark)
      | (?P<name>[A-Za-z_][\w-]*+)(?P<defined>[ \t]*+:(?!:))?
      | \{\s*+(?P<least>[0-9]*+)\s*+(?:,\s*+(?P<most>[0-9]*+)\s*+)?\}
      | (?P<optional>[?*\[]|[|(:](?=[ \t]*+[|)\n]))
      | [^\s)\]]""",
    re.VERBOSE | re.DOTALL,
)
_ONE_CHARACTER = re.compile(r"\\x\{[0-9a-f]{1,6}\}")
_OPTIONAL = re.compile(r"(?<!\()\?|\*|\{\s*+[0,]|[|(:](?=[|)])")
_CLASSES = re.compile(r"\\[pPwWdD]")
_FOLDS = re.compile(r"\(\?[a-zA-Z]{0,8}i")
_WIDE_RANGES = re.compile(r"-[^\x00-\x7f]|-\\[xuU]|\\[SWDpP]|\[\^|\[:\^")
_NOTES = {"$comment", "$id", "$schema", "default", "deprecated", "description", "examples", "title", "x-guidance"}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_DEFINITIONS = ("$defs", "definitions")


class TooLargeError(Exception):
    """Its message says what a grammar has too much of."""


def check_lark(lark: str) -> int:
    """Raises `TooLargeError`, or returns the number of rules and groups, which bounds the grammar's depth."""
    points, at, rule, schemas, parts = 0, 0, "", 0, 0
    optional, conditions = Counter[str](), Counter[str]()  # by rule: parts that may match nothing, and `&` signs
    uses = defaultdict[str, list[str]](list)  # the lexemes that each rule names
    while word := _WORD.search(lark, at):
        at, points = word.end(), points + 1
        parts += bool(word["defined"]) or word[0] in "([{"
        if word["defined"]:
            rule = word["name"]
        elif word["name"]:
            uses[rule] += [word["name"]] if word["name"].isupper() else []
        elif word["regex"] is not None:
            if not _ONE_CHARACTER.fullmatch(word["regex"]):
                points += _regex_points(word["regex"], "i" in word["flags"])
                optional[rule] += len(_OPTIONAL.findall(word["regex"]))
            points += 1
        elif word["text"]:
            points += len(word[0]) // 8
            optional[rule] += word[0] == '""'
        elif word["directive"]:
            if (schemas := schemas + (word["directive"] == "json")) > MOST_SCHEMAS:
                raise TooLargeError(f"it has more than {MOST_SCHEMAS} different schemas")
            value, end = _json_at(lark, at)
            if "$ref" in (text := lark[at:end]) or "\\u00" in text:  # without a $ref, nesting is limited
                parts += text.count("{") + text.count("[")
            points, at = points + (_Schema(value).points() if word["directive"] == "json" else end - at), end
        elif word["nested"]:
            points += MOST_POINTS // 32  # what is inside is copied at each level
        elif word["least"] is not None:
            points += _count_points(word["most"] or word["least"])
            optional[rule] += not word["least"].strip("0")
        else:
            points += 4 * bool(word["optional"])
            optional[rule] += bool(word["optional"])
            conditions[rule] += word[0] == "&"
        _check(points)
    if parts > MOST_PARTS:
        raise TooLargeError(f"it has {parts:,} rules and groups, and {MOST_PARTS:,} fit")
    try:
        order = list(graphlib.TopologicalSorter({**dict.fromkeys([*optional, *conditions], ()), **uses}).static_order())
    except graphlib.CycleError:
        return parts  # llguidance says so itself
    for name in filter(str.isupper, order):  # a lexeme is written out wherever another one uses it
        optional[name] += sum(optional[used] for used in uses[name])
        conditions[name] += sum(conditions[used] for used in uses[name])
        _check(points + _optional_points(optional[name]))
        _check_conditions(conditions[name] + 1)
    return parts


def _check(points: int) -> int:
    if points > MOST_POINTS:
        raise TooLargeError("written out in full, it has too many parts, or too many that are optional")
    return points


def _check_conditions(count: int) -> None:
    if count > MOST_CONDITIONS:
        raise TooLargeError(f"it asks one text to match more than {MOST_CONDITIONS} expressions at once")


def _count_points(digits: str) -> int:
    return _DIGIT * len(digits) ** 2


def _optional_points(count: int) -> int:
    return count * count // 64  # in a row, each can be followed by every later one


def _regex_points(regex: str, folds: bool = False) -> int:
    points = _check(len(regex)) + _CLASS * len(_CLASSES.findall(regex))
    if folds or _FOLDS.search(regex):  # case is folded one character of a range at a time
        points += _FOLDED_RANGE * len(_WIDE_RANGES.findall(regex))
    return points + _optional_points(len(_OPTIONAL.findall(regex)))


def _json_at(lark: str, at: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(lark, at)
    except (ValueError, RecursionError):
        return None, len(lark)  # llguidance stops there too


class _Schema:
    """The cost of a JSON schema. Merging the schemas of one value copies their `$ref`s and multiplies branches."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._sizes: dict[int, tuple[int, int, int]] = {}
        self._named: list[Any] = [root]

    def points(self) -> int:
        total, seen = 0, set()
        try:
            for schema in self._named:
                if id(schema) not in seen:
                    seen.add(id(schema))
                    total = _check(total + self._size(schema, merged=False)[0])
        except RecursionError:
            raise TooLargeError("its schemas are nested too deep") from None
        return total

    def _size(self, schema: Any, merged: bool) -> tuple[int, int, int]:
        """Returns a schema's points, its number of alternatives and its number of patterns."""
        if not isinstance(schema, dict):
            return _SCHEMA, 1, 0
        if "$ref" in schema and not merged and schema.keys() <= {"$ref", *_NOTES, *_DEFINITIONS}:
            self._named.append(self._target(schema["$ref"]))
            return _SCHEMA, 1, 0
        key = 2 * id(schema) + merged
        if key not in self._sizes:
            self._sizes[key] = (_SCHEMA, 1, 0)  # llguidance refuses to merge a cycle
            self._sizes[key] = self._measure(schema, merged)
        return self._sizes[key]

    def _measure(self, schema: dict[str, Any], merged: bool) -> tuple[int, int, int]:
        own = schema.keys() - {"$ref", "allOf", "anyOf", "oneOf", *_NOTES, *_DEFINITIONS}
        merged = merged or len(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}) + bool(own) > 1
        parts = [self._size(part, merged=True) for part in _listed(schema.get("allOf"))]
        if own:
            parts.append((self._own_points(schema), 1, "pattern" in own))
        if "$ref" in schema:
            parts.append(self._size(self._target(schema["$ref"]), merged=True))
        for key in ("anyOf", "oneOf"):
            if options := [self._size(option, merged) for option in _listed(schema.get(key))]:
                sizes, counts, patterns = zip(*options, strict=True)
                parts.append((sum(sizes), sum(counts), max(patterns)))
        alternatives = _check(prod(count for _, count, _ in parts))
        _check_conditions(patterned := sum(count for _, _, count in parts))
        return _check(_SCHEMA + sum(size * alternatives // count for size, count, _ in parts)), alternatives, patterned

    def _own_points(self, schema: dict[str, Any]) -> int:
        def size(part: Any) -> int:
            return self._size(part, merged=False)[0]

        listed, patterned = (
            it if isinstance(it := schema.get(key), dict) else {} for key in ("properties", "patternProperties")
        )
        unlisted = sum(not isinstance(name, str) or name not in listed for name in _listed(schema.get("required")))
        points = sum(map(size, [*listed.values(), *_listed(schema.get("prefixItems")), *_listed(schema.get("items"))]))
        points += sum(size(schema[key]) for key in ("items", "additionalItems") if key in schema)
        points += (unlisted + 1) * size(schema.get("additionalProperties"))
        points += (len(listed) + unlisted + 1) * sum(map(size, patterned.values()))
        points += _SCHEMA * (len(listed) + unlisted) + sum(map(_regex_points, patterned))
        points += (len(listed) + unlisted) ** 2 // 16
        points += sum(_DIGIT * len(str(schema[key])) for key in schema.keys() & _NUMBERS)
        points += sum(_count_points(str(schema[key])) for key in schema.keys() & {"minItems", "maxItems"})
        if "format" in schema:
            points += _NARROWED_FORMAT if schema.keys() & {"minLength", "maxLength", "pattern"} else _FORMAT
        if isinstance(pattern := schema.get("pattern"), str):
            points += _regex_points(pattern)
        return points + _value_points([schema.get("const"), *_listed(schema.get("enum"))])

    def _target(self, reference: Any) -> Any:
        address, _, pointer = str(reference).partition("#")
        target = self._anchors.get(address.rpartition("/")[2], self._root) if address else self._root
        return follow_pointer(target, pointer) if pointer[:1] in ("", "/") else self._anchors.get("#" + pointer)

    @cached_property
    def _anchors(self) -> dict[str, Any]:
        """The schemas that have an `$id` or an `$anchor`."""
        found, pending = {}, [self._root]
        for value in pending:
            pending += value.values() if isinstance(value, dict) else _listed(value)
            for key, mark in (("$id", ""), ("$anchor", "#")) if isinstance(value, dict) else ():
                if isinstance(name := value.get(key), str):
                    found[mark + name.rpartition("/")[2]] = value
        return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _value_points(values: list[Any]) -> int:
    """The cost of constants. Each value inside a list or an object becomes a schema."""
    points, inner = sum(3 + len(value) // 8 if isinstance(value, str) else 3 for value in values), list[Any]()
    for value in values:
        inner += [*value, *value.values()] if isinstance(value, dict) else _listed(value)
    return _check(points + _SCHEMA * len(inner)) + (_value_points(inner) if inner else 0)
