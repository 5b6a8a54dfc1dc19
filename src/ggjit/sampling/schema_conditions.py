"""Rewrites JSON Schema's conditions, such as `not` and `if`, into the `allOf` and `anyOf` that llguidance enforces."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from ggjit.errors import UnsupportedError

Schema = dict[str, Any]

MAX_STEPS = 10_000  # schemas and keywords that are visited for all of a schema's conditions

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_NEGATED = {"type", "const", "enum", "required", "properties"}
_ANNOTATIONS = {"title", "description", "$comment"}


class Conditions:
    """Rewrites the parts of one schema. `resolve` follows a `$ref`. A keyword that it cannot rewrite is left in."""

    def __init__(self, resolve: Callable[[Any], Any]) -> None:
        self._resolve, self._steps = resolve, 0

    def rewrite(self, part: Schema) -> None:
        self._close(part)
        if "not" in part and self._is_simple(part["not"], loosely=True):
            _require(part, self._opposite(part["not"]), "not")
        if "if" in part and self._is_simple(part["if"]):
            either = [part["if"], part.get("then", True)], [self._opposite(part["if"]), part.get("else", True)]
            _require(part, {"anyOf": [{"allOf": each} for each in either]}, "if", "then", "else")
        for key in ("dependentRequired", "dependentSchemas", "dependencies"):
            for name, needed in part.pop(key).items() if isinstance(part.get(key), dict) else ():
                wanted = {"required": needed} if isinstance(needed, list) else needed
                _require(part, {"anyOf": [{"properties": {name: False}}, wanted]})
        if isinstance(part.get("oneOf"), list):
            self._separate(part)

    def _separate(self, part: Schema) -> None:
        """Keeps a `oneOf` of open objects apart: a branch lacks a property that each other one requires."""
        branches, apart = [self._schema(each) for each in part["oneOf"]], []
        if not all(map(_required, branches)) or all(each.get("additionalProperties") is False for each in branches):
            return
        for at, own in enumerate(branches):
            others = map(self._schema, branches[:at] + branches[at + 1 :])
            choices = [[name for name in _required(other) if name not in _required(own)] for other in others]
            if not all(choices):
                return
            absent = [min(names, key=(own.get("properties") or {}).__contains__) for names in choices]
            apart.append({"allOf": [part["oneOf"][at], {"type": "object", "properties": dict.fromkeys(absent, False)}]})
        _require(part, {"anyOf": apart}, "oneOf")

    def _schema(self, given: Any) -> Schema:
        schema = self._resolve(given)
        given = schema.items() if isinstance(schema, dict) else ()
        schema = {key: value for key, value in given if value is not None or key == "const"}
        self._steps += 1 + sum(len(value) for key in _NEGATED if isinstance(value := schema.get(key), list | dict))
        if self._steps > MAX_STEPS:
            raise UnsupportedError("the schema's conditions, such as not, if and oneOf, are too complex to enforce")
        return schema

    def _close(self, part: Schema) -> None:
        """`unevaluatedProperties` is `additionalProperties`, once the names that `allOf` lists are listed beside it."""
        if "unevaluatedItems" in part and not part.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if", "contains"}:
            part.setdefault("items", part.pop("unevaluatedItems"))
        if "unevaluatedProperties" not in part:
            return
        found, names = [part], dict[str, Any]()
        for schema in found:
            found += map(self._schema, [*schema.get("allOf", ()), *([schema] if "$ref" in schema else [])])
            names |= dict.fromkeys(schema.get("properties") or (), True)
            if schema.keys() & {"anyOf", "oneOf", "if", "dependentSchemas", "patternProperties"}:
                return
        part["properties"] = names | (part.get("properties") or {})
        part.setdefault("additionalProperties", part.pop("unevaluatedProperties"))

    def _is_simple(self, given: Any, loosely: bool = False) -> bool:
        """Whether `_opposite` leaves out nothing that matters."""
        schema = self._schema(given)
        known = _NEGATED | _ANNOTATIONS | ({"items"} if loosely else set())
        inner = (schema.get("properties") or {}).values()
        return schema.keys() <= known and schema.get("type") != "integer" and all(map(self._is_simple, inner))

    def _opposite(self, given: Any, depth: int = 2) -> Schema | bool:
        """A schema whose values all fail `given`. Keywords outside `_NEGATED` add no values to it."""
        failures = list(self._failures(self._schema(given), depth))
        return given is False or ({"anyOf": failures} if failures else False)

    def _failures(self, schema: Schema, depth: int) -> Iterator[Schema]:
        if "type" in schema:
            allowed = str(schema["type"]).lower().replace("integer", "number")
            if others := [
                kind for kind in _TYPES if kind not in allowed and not (kind == "null" and schema.get("nullable"))
            ]:
                yield {"type": others}
        if schema.keys() & {"const", "enum"}:
            yield from _other_values([schema["const"]] if "const" in schema else schema["enum"])
        for name in _required(schema):
            yield {"type": "object", "properties": {name: False}}
        for name, inner in (schema.get("properties") or {}).items() if depth else ():
            if wrong := self._opposite(inner, depth - 1):
                yield {"type": "object", "properties": {name: wrong}, "required": [name]}


def _required(schema: Schema) -> list[str]:
    return names if isinstance(names := schema.get("required"), list) else []


def _require(part: Schema, condition: Schema | bool, *replaced: str) -> None:
    part.setdefault("allOf", []).append(condition)
    for key in replaced:
        part.pop(key, None)


def _other_values(values: list[Any]) -> Iterator[Schema]:
    """Schemas for the strings, numbers, booleans and null that are not among `values`."""
    texts = "|".join(re.escape(each) for each in values if isinstance(each, str))
    yield {"type": "string"} | ({"pattern": f"^(?!(?:{texts})$)"} if str in map(type, values) else {})
    for ends in pairwise([None, *sorted({each for each in values if type(each) in (int, float)}), None]):
        bounds = zip(("exclusiveMinimum", "exclusiveMaximum"), ends, strict=True)
        yield {"type": "number"} | {key: bound for key, bound in bounds if bound is not None}
    yield from ({"const": it} for it in (None, False, True) if not any(it is each for each in values))
