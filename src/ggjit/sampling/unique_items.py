"""Enforces JSON Schema's `uniqueItems`, which no grammar can express, by checking the JSON as it grows."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ggjit.sampling.json_schema import UNIQUE, Schema, finite_values, referenced
from ggjit.text.replies.grammar_rules import AFTER


@dataclass(frozen=True)
class _Container:
    """An array or an object that is still open."""

    schemas: list[Schema]  # all that may describe it
    is_array: bool
    start: int  # where its current member begins in the text
    items: tuple[str, ...] = ()  # those that are complete, each spelled in one way


@dataclass(frozen=True)
class UniqueItems:
    root: Schema
    text: bytes = b""
    open: tuple[_Container, ...] = ()
    in_string: bool = False
    escaped: bool = False

    def after(self, piece: bytes) -> UniqueItems | None:
        """The state after more text, or None if an array then repeats an item or is bound to."""
        if (self.text or piece).lstrip()[:1] not in b"[{":  # reasoning, or a value with nothing in it
            return replace(self, text=self.text or piece)
        piece = piece if self.text else piece.lstrip()
        text, stack, in_string, escaped = self.text + piece, list(self.open), self.in_string, self.escaped
        for at in range(len(self.text), len(text)):
            mark = chr(text[at])
            if in_string:
                in_string, escaped = escaped or mark != '"', not escaped and mark == "\\"
            elif mark in "[{":
                schemas = self._members(stack[-1], text[stack[-1].start : at]) if stack else [self.root]
                stack.append(_Container(self._branches(schemas), mark == "[", at + 1))
            elif stack and mark == '"':
                in_string = True
            elif stack and mark in ",]}":
                top = stack.pop()
                item = _canonical(text[top.start : at])
                if _is_unique(top) and item in top.items:
                    return None
                if mark == ",":
                    stack.append(replace(top, start=at + 1, items=(*top.items, item)))
        if stack and _is_unique(stack[-1]) and not self._can_differ(stack[-1], text[stack[-1].start :].lstrip()):
            return None
        return UniqueItems(self.root, text, tuple(stack), in_string, escaped)

    def _can_differ(self, array: _Container, begun: bytes) -> bool:
        choices = [finite_values(each, self.root) for each in self._members(array, b"")]
        if choices and None not in choices:
            spelled = (json.dumps(value, ensure_ascii=False).encode() for each in choices for value in each or ())
            return not begun or any(each.startswith(begun) and _canonical(each) not in array.items for each in spelled)
        return begun[-1:].isdigit() or _canonical(begun) not in array.items  # a number may go on

    def _members(self, parent: _Container, before: bytes) -> list[Any]:
        """The schemas of the parent's current member. In an object, `before` is its key and the colon."""
        found, key = [], _canonical(before.rstrip().removesuffix(b":"))
        for schema in parent.schemas:
            if not parent.is_array:
                listed = [each for name, each in schema.get("properties", {}).items() if json.dumps(name) == key]
                found += listed or [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
            else:
                older = isinstance(schema.get("items"), list)
                first, rest = ("items", "additionalItems") if older else ("prefixItems", "items")
                found += schema.get(first, [])[len(parent.items) :][:1] or [schema.get(rest)]
        return found

    def _branches(self, schemas: list[Any]) -> list[Schema]:
        found: dict[int, Schema] = {}
        for schema in schemas:
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                schemas += [each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, ())]
                schemas.append(referenced(schema, self.root))
        return list(found.values())


@dataclass(frozen=True)
class UniqueArguments:
    """`UniqueItems` for the JSON within tool calls. Each schema is known by the text that comes before its value."""

    schemas: dict[bytes, Schema]  # by that text, without white space
    before: bytes = b""
    value: UniqueItems | None = None

    def after(self, piece: bytes) -> UniqueArguments | None:
        if self.value:
            value = self.value.after(piece)
            return UniqueArguments(self.schemas, value=value if value.open else None) if value else None
        before = self.before + b"".join(piece.split())
        for at in (at for at, byte in enumerate(piece) if byte in b"[{"):
            leads = filter((self.before + b"".join(piece[:at].split())).endswith, self.schemas)
            if (lead := max(leads, key=len, default=None)) is not None:
                return UniqueArguments(self.schemas, value=UniqueItems(self.schemas[lead])).after(piece[at:])
        return UniqueArguments(self.schemas, before[-max(map(len, self.schemas)) - 1 :])


def unique_items(kind: str, source: str) -> UniqueItems | UniqueArguments | None:
    """For the schema of the answer, also where a chat has put it in a larger grammar, or else for those of tools."""
    found = re.findall(r"^(\w+): %json (.*)$", source, re.MULTILINE) if kind == "grammar" else []
    schemas = {}
    for rule, text in [("start", source)] if kind == "json_schema" else found:
        with suppress(ValueError):
            schema = json.loads(text) if f'"{UNIQUE}"' in text else {}
            if schema and rule == "start":
                return UniqueItems(schema)
            if AFTER in schema:
                schemas[b"".join(str(schema[AFTER]).encode().split())] = schema
    return UniqueArguments(schemas) if schemas else None


def _is_unique(container: _Container) -> bool:
    return container.is_array and any(UNIQUE in schema for schema in container.schemas)


def _canonical(text: bytes) -> str:
    """Empty for what is not a whole JSON value."""
    try:
        value = json.loads(text, parse_float=lambda digits: int(x) if (x := float(digits)).is_integer() else x)
    except ValueError:
        return ""
    return json.dumps(value, sort_keys=True)
