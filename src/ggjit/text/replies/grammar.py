"""Grammars, in llguidance's Lark, for a reply that must be a call or must have content of a given form.

Names and schemas enter them only as JSON: in string literals, and after `%json`.
"""

import json
import re
from collections.abc import Callable
from functools import reduce
from itertools import takewhile
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.replies import harmony
from ggjit.text.replies.family import ArgumentTags
from ggjit.text.replies.parser import ReplyFormat
from ggjit.text.replies.tools import Schema, Tools, branches, types_of

MAX_SCHEMAS = 250  # different ones; llguidance numbers them in a byte
_MAX_TAGS = 1_000  # arguments of one tool
_MAX_UNORDERED = 24  # of them; llguidance keeps the ones that have come in a rule's parameter, a bit each
_COPIED_DEFINITIONS = 500_000  # characters; in tags, each argument that has a $ref needs its own copy of $defs
AFTER = "x-after"  # in a schema that has uniqueItems: the text of a call just before its JSON, for unique_items.py
ANY_OBJECT = {"type": "object", "additionalProperties": True}

_ANY = "/(?s:.*)/"
_SPACE = r"/[ \n]/?"
_OVERHANG = "/(?s:.+)/?"  # the token that ends a call may hold more, as `}}` does
_GAP = r"/\n{1,2}/?"
_LENGTHS = range(33)  # the lexer runs out of states if it must count further while it watches for a closing tag
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "deprecated", "$comment"}
_OBJECT_KEYS = {"properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}
_COMBINATIONS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}


class Grammar:
    """`schema_text` writes a schema for `%json`. Reasoning is brought to an end after `thinking` tokens."""

    def __init__(self, form: ReplyFormat, schema_text: Callable[[Schema], str], thinking: int = 1) -> None:
        self._form, self._schema_text, self._thinking = form, schema_text, max(thinking, 1)
        self._rules: list[str] = []
        self._schemas: dict[str, str] = {}  # the rule of each
        self._copied = 0
        self._spaces_optional = False  # in the family's own syntax
        self._in_message = form.prefill is not None and not form.opened

    def lark(self, answers: list[str]) -> str:
        """The whole grammar."""
        form, start = self._form, ""
        gap = self._fixed(form.gap) if form.exact else _GAP
        if form.family.channels:
            if form.prefill is None or form.opened:
                thought = f"{self._reasoning(harmony.END)} {self._fixed(harmony.ASSISTANT)}"
                start = thought if form.opened else f"({self._fixed(harmony.ANALYSIS)} {thought})?"
        elif form.thought and form.opened:
            start = f"{self._reasoning(form.thought[1])} {gap}"
        elif form.thought and form.reasons:
            start = f"({self._fixed(form.thought[0])} {self._reasoning(form.thought[1])} {gap})?"
        return self._whole(f"{start} ({' | '.join(answers)})")

    def rest_of_call(self, tools: Tools, opener: str) -> str:
        """A whole grammar for one call after its `opener`, or "" if the family seldom begins that way."""
        family = self._form.family
        _, found, rest = (family.before + family.head).partition(opener)
        if not found or opener == "{":
            return ""
        self._spaces_optional = not family.tags
        return self._whole(f"{self._fixed(rest)} {self._named(tools)} {_OVERHANG}")

    def arguments(self, name: str, schema: Schema, tagged: bool) -> str:
        """A whole grammar for one call after its name. Arguments in tags have no end but the call's."""
        tail = self._fixed(self._form.family.tail) if tagged else ""
        return self._whole(f"{_SPACE} {self._arguments(name, schema, 0, '', tagged)} {tail} {_OVERHANG}")

    def content(self, lark: str) -> str:
        """An answer whose content matches the grammar `lark`."""
        header = self._fixed(harmony.FINAL) if self._form.family.channels and not self._in_message else ""
        return header + " " + self._rule(f"%lark {{\n{lark}\n}}")

    def calls(self, tools: Tools, most: int) -> str:
        """An answer that is a call to one of `tools`, or up to `most` of them."""
        family = self._form.family
        call = self._rule(f"{self._fixed(family.head)} {self._named(tools)}")
        if most > 1 and family.between is not None:
            call += f" ({self._fixed(family.between)} {call}){{0,{most - 1}}}"
        before = harmony.END + harmony.ASSISTANT if family.channels and self._in_message else family.before
        return f"{self._fixed(before)} {call} {self._fixed(family.after)}"

    def _whole(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._rules, ""])

    def _named(self, tools: Tools) -> str:
        """A call from its name on."""
        family = self._form.family
        each = (
            f"{_literal(family.escape(name))} {self._fixed(family.middle)} "
            + self._arguments(name, schema, later, family.escape(name) + family.middle)
            for (name, schema), later in zip(tools.items(), reversed(range(len(tools))), strict=True)
        )
        return f"({' | '.join(each)}) {self._fixed(family.tail)}"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _fixed(self, text: str) -> str:
        """A family's own syntax, in which markers are tokens where the model has them."""
        tokens = self._form.tokens
        return " ".join(f"<[{tokens[it]}]>" if it in tokens else self._spelled(it) for it in self._split(text) if it)

    def _spelled(self, text: str) -> str:
        if not self._spaces_optional:
            return _literal(text)
        return " ".join(_SPACE if part.isspace() else _literal(part) for part in re.findall(r"\s|\S+", text))

    def _split(self, text: str) -> list[str]:
        return re.split(f"({'|'.join(map(re.escape, self._form.tokens)) or '(?!)'})", text)

    def _bare_text(self, tags: ArgumentTags, most: int | None = None, least: int = 0) -> str:
        """Any text that would not be read as ending sooner, and then the closing tag."""
        closer, following = tags.end, (tags.key, self._form.family.tail.partition("\n")[0])
        endings = [_literal(it) for it in (closer.rstrip("\n"), *("\n" + it for it in following))]
        endings.append(rf"{_literal(closer.strip()[:-1])} /[0-9\/> \t\r\n]*/ ({' | '.join(map(_literal, following))})")
        free = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        # The lexer is greedy, so what the closer has before its first token must be part of the same lexeme.
        lead = self._split(closer)[0]
        text = self._terminal(f"({free} & ~({_ANY} ({' | '.join(endings)}) {_ANY})) {_literal(lead)}")
        return f"{text} {self._fixed(closer.removeprefix(lead))}"

    def _terminal(self, body: str) -> str:
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _reasoning(self, closer: str) -> str:
        if closer not in self._form.tokens:  # spelled, it is part of the text, whose bound is then in characters
            return self._rule(f"/(?s:.{{0,{self._thinking}}})/ {_literal(closer)}", "[lazy]")
        text = self._terminal(f"{_ANY} & ~({_ANY} {_literal(closer)} {_ANY})")
        return f"{self._rule(text, f'[max_tokens={self._thinking}]')} {self._fixed(closer)}"

    def _json(self, schema: Schema, lead: str) -> str:
        # Tools' schemas are often generated, with formats and keywords that no grammar can hold a model to.
        meant = {key: value for key, value in schema.items() if key == "type" or key not in _ANNOTATIONS}
        meant |= {AFTER: lead} if '"uniqueItems"' in json.dumps(meant) else {}
        if (text := self._schema_text(meant | {"x-guidance": {"lenient": True}})) not in self._schemas:
            self._schemas[text] = self._rule("%json " + text)
        return self._schemas[text]

    def _arguments(self, name: str, schema: Schema, later: int, lead: str, tagged: bool = True) -> str:
        """The grammar of one tool's arguments. It leaves room for a schema for each of the `later` tools."""
        if "object" not in types_of(schema, schema):
            raise ArgumentError(f"the parameters of the tool {name!r} should be the JSON Schema of an object")
        schema = _closed({"properties": {}} | schema if schema.keys() <= _ANNOTATIONS else schema) | {"type": "object"}
        tags, properties = self._form.family.tags if tagged else None, schema.get("properties", {})
        if tags and schema == ANY_OBJECT:
            starts = " | ".join(map(self._fixed, dict.fromkeys([tags.text, tags.value])))
            return rf'({self._fixed(tags.key)} /[^<>"\n]+/ ({starts}) {self._bare_text(tags)})*'
        required = schema.get("required", [])
        plain = schema.keys() <= _ANNOTATIONS | _OBJECT_KEYS and schema.get("additionalProperties") is False
        plain = plain and len(properties) <= _MAX_TAGS
        if tags and plain and all(isinstance(key, str) and key in properties for key in required):
            rules, schemas = len(self._rules), dict(self._schemas)
            written = (self._value(str(key), value, schema, tags) for key, value in properties.items())
            values = dict(zip(properties, takewhile(bool, written), strict=False))
            fits = len(self._schemas) <= max(MAX_SCHEMAS - later, len(schemas))
            if fits and len(values) == len(properties):
                each = [f"{self._fixed(tags.key)} {_literal(str(key))} {value}" for key, value in values.items()]
                return self._in_any_order(each, [key in required for key in values])
            self._rules, self._schemas = self._rules[:rules], schemas
        return self._json(schema, lead)  # what tags cannot hold to its schema is written as one JSON object

    def _in_any_order(self, parts: list[str], required: list[bool]) -> str:
        """`parts` in any order: in a fixed one, a model that began with a later argument would lose those before it."""
        if not 1 < len(parts) <= _MAX_UNORDERED:
            return " ".join(f"({part}){'' if must else '?'}" for part, must in zip(parts, required, strict=True))
        name, needed = f"rule_{len(self._rules)}", [f"bit_set({at})" for at, must in enumerate(required) if must]
        ending = '""' + (" %if " + reduce("and({}, {})".format, needed) if needed else "")
        options = (f"{part} {name}::set_bit({at}) %if bit_clear({at})" for at, part in enumerate(parts))
        return self._rule("\n | ".join([ending, *options]), "::_ ") + "::0"

    def _value(self, name: str, schema: Any, root: Schema, tags: ArgumentTags) -> str:
        """What follows an argument's name, or "" if tags cannot express its schema unambiguously."""
        written = json.dumps(schema)
        if not isinstance(schema, dict) or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', written):
            return ""
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root and '"$ref"' in written}
        self._copied += len(json.dumps(definitions))
        if self._copied > _COPIED_DEFINITIONS:
            return ""
        types, options = types_of(schema, root), branches(schema, root)
        strings = [option for option in options if "string" in types_of(option, root)]
        end = self._fixed(tags.end)
        simple = types <= {"string", "null"} and schema.keys() <= _ANNOTATIONS | {"anyOf", "$ref"}
        if len(strings) == 1 and (
            (simple and "allOf" not in schema) or (options == [schema] and types <= {"string", "null"})
        ):
            rules = {key: value for key, value in strings[0].items() if key not in _ANNOTATIONS}
            null = f" | {self._fixed(tags.value + 'null' + tags.end)}" if "null" in types else ""
            if rules.keys() <= {"minLength", "maxLength"} and all(
                type(n) is int and n in _LENGTHS for n in rules.values()
            ):
                text = self._bare_text(tags, rules.get("maxLength"), rules.get("minLength", 0))
                return f"({self._fixed(tags.text)} {text}{null})"
            words = [rules["const"]] if rules.keys() == {"const"} else rules.get("enum") if len(rules) == 1 else None
            if isinstance(words, list):
                null, words = null if None in words or options != [schema] else "", [w for w in words if w is not None]
            if isinstance(words, list) and words and all(isinstance(w, str) and "</" not in w for w in words):
                return f"({self._fixed(tags.text)} ({' | '.join(map(_literal, words))}) {end}{null})"
        if strings and tags.text == tags.value:
            return ""
        return f"{self._fixed(tags.value)} {self._json(schema | definitions, tags.key + name + tags.value)} {end}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _closed(schema: Any) -> Any:
    """`schema` with no room for properties that it does not list, unless it asks for them. No function takes those."""
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(inner) for name, inner in schema[key].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    if isinstance(schema.get("anyOf"), list) and "properties" not in schema:
        closed["anyOf"] = [_closed(inner) for inner in schema["anyOf"]]
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and not schema.keys() & _COMBINATIONS:
        closed.setdefault("additionalProperties", not all(str(key) in listed for key in required))
    return closed
