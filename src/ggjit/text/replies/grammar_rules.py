"""The parts of a Lark grammar for llguidance: a family's own text, and values that follow a JSON Schema."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from ggjit.text.replies.family import ID, INDEX, KEY, NAME, PIECE
from ggjit.text.replies.parser import ReplyFormat
from ggjit.text.replies.tools import Schema, follow_pointer, to_json, types_of

_MAX_UNORDERED = 24  # members of an object; llguidance keeps the ones that have come in a rule's parameter, a bit each
_MAX_SHAPED = 2_000  # rules; later tools get `%json`, which is smaller
AFTER = "x-after"  # in a schema that has uniqueItems: the text of a call just before its JSON, for unique_items.py
ANY = "/(?s:.*)/"
SPACE = r"/[ \n]/?"
_VARYING = {ID: "/[-A-Za-z0-9_]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_INDENT = r"/ |\n {0,32}/?"
FAR_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_GUIDANCE = {"x-guidance": {"lenient": True, "json_allow_general_unicode_escapes": True}}
ANY_KEY = "/[A-Za-z_][-.A-Za-z0-9_]*/"
_STRINGS = (r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-f]{4})*"/', r"/'([^'\\\x00-\x1f]|\\.)*'/")
WORDS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}
ANNOTATIONS = {"type", "title", "description", "default", "examples", "deprecated", "$comment"}
OBJECT_KEYS = {"properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}


class Rules:
    """The rules of one grammar. `schema_text` writes a schema for `%json`."""

    def __init__(self, form: ReplyFormat, schema_text: Callable[[Schema], str]) -> None:
        self._form, self._schema_text = form, schema_text
        self._rules: list[str] = []
        self._schemas: dict[str, str] = {}  # the rule of each
        self._shared: dict[object, str] = {}  # rules that are used more than once
        self._spaces_optional = False  # in the family's own syntax

    def _whole(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._rules, ""])

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        if (key := ("terminal", body)) not in self._shared:
            self._shared[key] = f"TEXT_{len(self._rules)}"
            self._rules.append(f"{self._shared[key]}: {body}")
        return self._shared[key]

    def _fixed(self, pattern: str, name: str = "") -> str:
        """A family's own syntax, in which markers are tokens where the model has them. `name` is a tool's or a key."""
        parts = re.split(f"[{NAME}{KEY}]", pattern)
        for part in parts:
            if part and part not in self._shared:
                self._shared[part] = self._rule(" ".join(map(self._spelled, filter(None, self._split(part)))))
        return f" {literal(name)} ".join(self._shared.get(part, "") for part in parts)

    def _spelled(self, text: str) -> str:
        """Each piece is a lexeme: the lexer never goes back, so longer ones would hide those that they begin with."""
        if text in self._form.tokens:
            return f"<[{self._form.tokens[text]}]>"
        return " ".join(
            SPACE if self._spaces_optional and it.isspace() else _VARYING.get(it) or literal(it)
            for it in self._pieces(text)
        )

    def _pieces(self, text: str) -> list[str]:
        return [text] if text in self._form.tokens else re.findall(PIECE, text)

    def _split(self, text: str) -> list[str]:
        tokens = sorted(self._form.tokens, key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})", text)

    def _json(self, schema: Schema, lead: str) -> str:
        # Tools' schemas are often generated, with formats and keywords that no grammar can hold a model to.
        meant = {key: value for key, value in schema.items() if key == "type" or key not in ANNOTATIONS}
        meant |= {AFTER: lead} if '"uniqueItems"' in json.dumps(meant) else {}
        if (text := self._schema_text(meant | _GUIDANCE)) not in self._schemas:
            self._schemas[text] = self._rule("%json " + text)
        return self._schemas[text]

    def _in_any_order(self, parts: list[str], required: list[bool], separator: str) -> str:
        """`parts` in any order: in a fixed one, a model that began with a later argument would lose those before it."""
        if not 1 < len(parts) <= _MAX_UNORDERED:
            first = rest = '""'  # the parts from one on, with none before them and with some
            for part, must in zip(parts[::-1], required[::-1], strict=True):
                first = self._rule(f"{part} {rest}" + ("" if must else f" | {first}"))
                rest = self._rule(f"({separator} {part}){'' if must else '?'} {rest}")
            return first
        name, needed = f"rule_{len(self._rules)}", [f"bit_set({at})" for at, must in enumerate(required) if must]
        ending = '""' + (" %if " + reduce("and({}, {})".format, needed) if needed else "")
        options = (f"{separator} {it} {name}::set_bit({at}) %if bit_clear({at})" for at, it in enumerate(parts))
        self._rule("\n | ".join([ending, *options]), "::_ ")
        return f"({' | '.join(f'{it} {name}::{1 << at:#x}' for at, it in enumerate(parts))}){'' if needed else '?'}"

    def _shaped(self, schema: Schema, root: Schema, quote: str | None) -> str:
        """A value whose objects take their members in any order, which `%json` does not allow. "" if it cannot be.

        With a `quote` it may also be spelled as `Reader.json` takes it.
        """
        definitions: Schema = {key: root[key] for key in ("$defs", "definitions") if key in root}
        written = json.dumps([schema, definitions])
        if FAR_REFERENCE.search(written) or re.search('"(allOf|oneOf|uniqueItems)"', written):
            return ""
        fits = len(self._rules) + len(written) // 16 < _MAX_SHAPED and len(json.dumps(definitions)) < _MAX_SHAPED
        return self._shape(schema, definitions, quote) if fits else ""

    def _shape(self, schema: Any, root: Schema, quote: str | None) -> str:
        schema = schema if isinstance(schema, dict) else {"not": {}} if schema is False else {}
        meant = {key: it for key, it in schema.items() if key == "type" or key not in ANNOTATIONS | root.keys()}
        root_text = json.dumps(root) if '"$ref"' in (written := json.dumps(meant)) else ""
        if (key := (written, root_text, quote)) not in self._shared:
            at = len(self._rules)
            self._shared[key] = self._rule("")  # named first, since a schema may refer to itself
            options = self._spellings(meant, root, quote) or [self._json(meant | (root if root_text else {}), "")]
            self._rules[at] += " | ".join(options)
        return self._shared[key]

    def _spellings(self, schema: Schema, root: Schema, quote: str | None) -> list[str]:
        """The alternatives for a value, or none if it is left to `%json`."""
        inner, rules, kinds = (
            partial(self._shape, root=root, quote=quote),
            schema.keys() - {"type"},
            kinds_of(schema, root),
        )
        if schema.keys() == {"$ref"} and isinstance(target := follow_pointer(root, str(schema["$ref"])), dict):
            return [inner(target)]
        if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
            return list(map(inner, schema["anyOf"]))
        if quote is None and not rules:
            return []
        if len(kinds) > 1 and not rules & {"$ref", "anyOf", "enum", "const", "not"}:
            own = {"array": {"items"}, "object": OBJECT_KEYS}
            others = {"items", *OBJECT_KEYS}
            return [
                inner({k: v for k, v in schema.items() if k not in others - own.get(it, set())} | {"type": it})
                for it in kinds
            ]
        pad = _INDENT if self._form.family.calls[0].indented else ""
        comma, quoted = f'"," {pad or SPACE}', self._fixed(quote or "")

        def word(it: str) -> list[str]:
            spelled = [to_json(it), json.dumps(it), *([] if quote is None else [repr(it)])]
            return [
                *map(literal, dict.fromkeys(spelled)),
                *([f"{quoted} {literal(it)} {quoted}"] if quote and it else []),
            ]

        words, listed, needed = schema.get("enum"), schema.get("properties"), schema.get("required", [])
        more = schema.get("additionalProperties", True)
        if kinds == ["array"] and rules <= {"items"} and isinstance(item := schema.get("items", {}), dict):
            return [f'"[" {pad} ({inner(item)} ({comma} {inner(item)})* {pad})? "]"']
        if kinds == ["object"] and rules <= OBJECT_KEYS and isinstance(needed, list):
            if more is False and isinstance(listed, dict) and all(str(it) in listed for it in needed):
                bare = {it: [literal(it)] if quote is not None and str(it).isidentifier() else [] for it in listed}
                members = [f'{any_of(word(str(it)) + bare[it])} ":" {SPACE} {inner(listed[it])}' for it in listed]
                return [f'"{{" {pad} {self._in_any_order(members, [it in needed for it in listed], comma)} {pad} "}}"']
            if quote is not None and more is not False and not listed and not needed:
                member = self._rule(f'({ANY_KEY} | {inner({"type": "string"})}) ":" {SPACE} {inner(more)}')
                return [f'"{{" ({member} ({comma} {member})*)? "}}"']
        if quote is None:
            return []
        if rules == {"enum"} and kinds == ["string"] and isinstance(words, list):
            return [each for it in words if isinstance(it, str) for each in word(it)]
        if rules or kinds != ["string"]:
            return [] if rules else [WORDS[it] for it in kinds if it in WORDS]
        if not quote:
            return list(_STRINGS)
        lead = self._split(quote)[0]
        text = self._terminal(f"({ANY} & ~({ANY} {literal(quote)} {ANY})) {literal(lead) if lead else ''}")
        return [*_STRINGS, f"{quoted} {text} {self._fixed(quote.removeprefix(lead))}"]


def kinds_of(schema: Schema, root: Schema) -> list[str]:
    """The types of a schema that has no alternatives. Unlike `types_of`, it tells an integer from a number."""
    named = schema.get("type")
    return sorted(set(map(str, named if isinstance(named, list) else [named])) if named else types_of(schema, root))


def any_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
