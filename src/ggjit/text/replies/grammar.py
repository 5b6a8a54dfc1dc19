"""Grammars, in llguidance's Lark, for a reply that must be a call or must have content of a given form.

Names and schemas enter them only as JSON: in string literals, and after `%json`.
"""

import json
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.replies import harmony
from ggjit.text.replies.family import ID, INDEX, KEY, NAME, ArgumentTags, Around, CallSyntax
from ggjit.text.replies.grammar_rules import (
    ANNOTATIONS,
    ANY,
    ANY_KEY,
    FAR_REFERENCE,
    OBJECT_KEYS,
    SPACE,
    WORDS,
    Rules,
    any_of,
    kinds_of,
    literal,
)
from ggjit.text.replies.parser import ReplyFormat
from ggjit.text.replies.tools import Schema, Tools, branches, types_of

MAX_SCHEMAS = 250  # different ones; llguidance numbers them in a byte
_MAX_TAGS = 1_000  # arguments of one tool
_MAX_NESTING = 4  # of tags; deeper values are JSON, as a schema may refer to itself
_COPIED_DEFINITIONS = 500_000  # characters; in tags, each argument that has a $ref needs its own copy of $defs
ANY_OBJECT = {"type": "object", "additionalProperties": True}

_SPACES = r"/[ \n]/{0,3}"
_OVERHANG = "/(?s:.+)/?"  # the token that ends a call may hold more, as `}}` does
_GAP = r"/\n{1,2}/?"
_LENGTHS = range(33)  # the lexer runs out of states if it must count further while it watches for a closing tag
_COMBINATIONS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}


class Grammar(Rules):
    """Reasoning is brought to an end after `thinking` tokens."""

    def __init__(self, form: ReplyFormat, schema_text: Callable[[Schema], str], thinking: int = 1) -> None:
        super().__init__(form, schema_text)
        self._thinking, self._copied = max(thinking, 1), 0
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
            thought = f"{self._fixed(form.thought[0])} {self._reasoning(form.thought[1])}"
            start = f"({SPACE} ({thought} | {self._fixed(form.thought[1])}) {gap})?"
        return self._whole(f"{start} ({' | '.join(answers)})")

    def rest_of_call(self, tools: Tools) -> str:
        """A whole grammar for one call after the family's trigger."""
        family = self._form.family
        syntax = family.calls[0]
        self._spaces_optional = not syntax.tags
        rest = (syntax.before + syntax.head.partition(NAME)[0]).partition(family.trigger)[2]
        return self._whole(f"{self._fixed(rest)} {self._named(syntax, tools)} {_OVERHANG}")

    def arguments(self, name: str, schema: Schema, tagged: CallSyntax | None) -> str:
        """A whole grammar for one call after its head. Arguments in tags have no end but the call's."""
        tail = self._fixed((tagged.tail or tagged.after).rstrip(), name) if tagged and tagged.tags else ""
        return self._whole(f"{_SPACES} {self._arguments(name, schema, 0, '', tagged)} {tail} {_OVERHANG}")

    def content(self, lark: str) -> str:
        """An answer whose content matches the grammar `lark`."""
        family, header = self._form.family, ""
        if family.channels and not self._in_message:
            header = self._fixed(harmony.FINAL)
        elif family.openings and not self._in_message:
            header = f"({self._fixed(family.openings[0])})?"
        return header + " " + self._rule(f"%lark {{\n{lark}\n}}")

    def calls(self, tools: Tools, most: int) -> str:
        """An answer that is a call to one of `tools`, or up to `most` of them."""
        family, options = self._form.family, []
        for syntax in family.calls:
            call = self._rule(f"{self._fixed(syntax.head.partition(NAME)[0])} {self._named(syntax, tools)}")
            if most > 1 and syntax.between is not None:
                call += f" ({self._fixed(syntax.between)} {call}){{0,{most - 1}}}"
            parts = [part for text in self._split(syntax.ending) for part in self._pieces(text)]
            ending = reduce(lambda rest, part: f"({self._fixed(part)} {rest})?", reversed(parts[:8]), "")
            options.append(f"{self._fixed(syntax.before)} {call} {self._fixed(syntax.after)} {ending}")
        before = harmony.END + harmony.ASSISTANT if family.channels and self._in_message else ""
        return f"{self._fixed(before)} {'' if self._form.exact else _SPACES} ({' | '.join(options)})"

    def _named(self, syntax: CallSyntax, tools: Tools) -> str:
        """A call from its name on."""
        start, options = len(syntax.head.partition(NAME)[0]), []
        for (name, schema), later in zip(tools.items(), reversed(range(len(tools))), strict=True):
            head, written = syntax.head[start:], syntax.escape(name)
            lead = re.split(f"[{ID}{INDEX}]", head)[-1].replace(NAME, written)
            arguments = self._arguments(name, schema, later, lead, syntax)
            options.append(f"{self._fixed(head, written)} {arguments} {self._fixed(syntax.tail, written)}")
            if syntax.empty.startswith(syntax.head[:start] + NAME) and _may_be_empty(schema):
                options.append(self._fixed(syntax.empty[start:], written))
        return f"({' | '.join(options)})"

    def _bare_text(self, syntax: CallSyntax, form: Around, key: str, most: int | None = None, least: int = 0) -> str:
        """Any text that would not be read as ending sooner, between the texts of `form`."""
        assert syntax.tags
        closer, core = form[1].replace(KEY, key), form[1].replace(KEY, key).strip()
        rests = (syntax.tags.separator + syntax.tags.key, syntax.tail + syntax.after)
        following = [it.partition("\n")[0] or it[0] for it in rests if it]
        if len(core) > 1:
            endings = [literal(closer.rstrip())]
            if re.fullmatch(r"</[^<>]+>", core) and following:
                endings += [literal("\n" + it) for it in following if closer[0] == "\n"]
                endings.append(rf"{literal(core[:-1])} /[0-9\/> \t\r\n]*/ ({' | '.join(map(literal, following))})")
        else:  # a quote may occur within the text
            starts = (it[0] if self._split(it)[0] else self._split(it)[1] for it in following)
            endings = [literal(closer + it if core or not closer else closer) for it in starts]
        free = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        # The lexer is greedy, so what the closer has before its first token must be part of the same lexeme.
        lead = self._split(closer)[0]
        body = f"({free} & ~({ANY} ({' | '.join(endings or [literal(closer or chr(10))])}) {ANY}))"
        text = self._terminal(f"{body} {literal(lead) if lead else ''}")
        if len(closer) == 1 and core and most is None and syntax.tail and syntax.after:
            # As in `f('a')`, it goes on past a quote and a bracket if the next character does not end the call.
            seconds = any_of(literal(it[:1] or core) for it in (syntax.after, syntax.between or "", core))
            more = self._terminal(f"{literal(syntax.tail[0])} ((/(?s:.)/ & ~{seconds}) {body})? {literal(core)}")
            text += f" {more}*" if len(syntax.tail) == 1 else ""
        return f"{self._fixed(form[0], key)} {text} {self._fixed(closer.removeprefix(lead))}"

    def _reasoning(self, closer: str) -> str:
        if lead := self._split(closer)[0]:  # spelled, it is part of the text, whose bound is then in characters
            text = self._rule(f"/(?s:.{{0,{self._thinking}}})/ {literal(lead)}", "[lazy]")
            return f"{text} {self._fixed(closer.removeprefix(lead))}"
        text = self._terminal(f"{ANY} & ~({ANY} {literal(closer)} {ANY})")
        return f"{self._rule(text, f'[max_tokens={self._thinking}]')} {self._fixed(closer)}"

    def _arguments(self, name: str, schema: Schema, later: int, lead: str, syntax: CallSyntax | None) -> str:
        """The grammar of one tool's arguments. It leaves room for a schema for each of the `later` tools."""
        if "object" not in types_of(schema, schema):
            raise ArgumentError(f"the parameters of the tool {name!r} should be the JSON Schema of an object")
        schema = _closed({"properties": {}} | schema if schema.keys() <= ANNOTATIONS else schema) | {"type": "object"}
        tags = syntax and syntax.tags
        if syntax and tags and schema == ANY_OBJECT and KEY not in "".join(tags.around("string")):
            options = [self._bare_text(syntax, form, "") for form in tags.texts]
            options += [
                f"{self._fixed(form[0])} {self._json({}, '')} {self._fixed(form[1])}"
                for form in dict.fromkeys(tags.values.values())
                if form not in tags.texts
            ]
            one = self._rule(f"{self._fixed(tags.key)} {ANY_KEY} ({' | '.join(options)})")
            return f"({one} ({self._fixed(tags.separator)} {one})*)?"
        if _is_plain(schema):
            rules, schemas, shared = len(self._rules), dict(self._schemas), dict(self._shared)
            if syntax and tags:
                whole = self._tagged(schema, schema, syntax, tags)
            else:
                whole = self._shaped(schema, schema, None)
            if whole and len(self._schemas) <= max(MAX_SCHEMAS - later, len(schemas)):
                return whole
            self._rules, self._schemas, self._shared = self._rules[:rules], schemas, shared
        return self._json(schema, lead)  # what tags cannot hold to its schema is written as one JSON object

    def _tagged(self, schema: Schema, root: Schema, syntax: CallSyntax, tags: ArgumentTags, depth: int = 0) -> str:
        """The members of a closed object, in tags. "" if one of them cannot be."""
        properties, each = schema.get("properties", {}), []
        for key, inner in properties.items():
            if not (value := self._value(str(key), inner, root, syntax, tags, depth)):
                return ""
            each.append(f"{self._fixed(tags.key)} {literal(str(key))} {value}")
        required = [key in schema.get("required", []) for key in properties]
        return self._in_any_order(each, required, self._fixed(tags.separator))

    def _nested(self, schema: Schema, root: Schema, syntax: CallSyntax, tags: ArgumentTags, depth: int) -> str:
        """An array or object whose members are tags as arguments are, or "" if that is not its form."""
        opening, closing = tags.around("object")
        if tags.elements != (tags.key + KEY + opening, closing) or depth > _MAX_NESTING or len(self._rules) > _MAX_TAGS:
            return ""
        if schema.get("type") == "array" and schema.keys() <= ANNOTATIONS | {"items"}:
            item = self._value("item", schema.get("items"), root, syntax, tags, depth)
            return item and f"({self._fixed(tags.key)} {literal('item')} {item})*"
        return (
            self._tagged(schema, root, syntax, tags, depth)
            if schema.get("type") == "object" and _is_plain(schema)
            else ""
        )

    def _value(self, name: str, schema: Any, root: Schema, syntax: CallSyntax, tags: ArgumentTags, depth: int) -> str:
        """What follows an argument's name, or "" if tags cannot express its schema unambiguously."""
        written = json.dumps(schema)
        if not isinstance(schema, dict) or FAR_REFERENCE.search(written):
            return ""
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root and '"$ref"' in written}
        self._copied += len(json.dumps(definitions))
        if self._copied > _COPIED_DEFINITIONS:
            return ""
        types, options = types_of(schema, root), branches(schema, root)
        strings = [option for option in options if "string" in types_of(option, root)]

        def between(form: Around, value: str) -> str:
            return f"{self._fixed(form[0], name)} {value} {self._fixed(form[1], name)}"

        simple = types <= {"string", "null"} and schema.keys() <= ANNOTATIONS | {"anyOf", "$ref"}
        if (
            tags.texts
            and len(strings) == 1
            and ((simple and "allOf" not in schema) or (options == [schema] and types <= {"string", "null"}))
        ):
            rules = {key: value for key, value in strings[0].items() if key not in ANNOTATIONS}
            null = " | " + between(tags.around("null"), f"({WORDS['null']})") if "null" in types else ""
            if rules.keys() <= {"minLength", "maxLength"} and all(
                type(n) is int and n in _LENGTHS for n in rules.values()
            ):
                sizes = rules.get("maxLength"), rules.get("minLength", 0)
                return f"({' | '.join(self._bare_text(syntax, form, name, *sizes) for form in tags.texts)}{null})"
            words = [rules["const"]] if rules.keys() == {"const"} else rules.get("enum") if len(rules) == 1 else None
            if isinstance(words, list):
                null, words = null if None in words or options != [schema] else "", [w for w in words if w is not None]
            if isinstance(words, list) and words and all(isinstance(w, str) and "</" not in w for w in words):
                return f"({between(tags.texts[0], any_of(map(literal, words)))}{null})"
        if strings and tags.around("string") in tags.texts:
            return ""
        kinds = {kind for option in options for kind in kinds_of(option, root)}
        alone = options == [schema] or (len(options) == 1 and schema.keys() <= ANNOTATIONS | {"$ref"})
        forms = dict.fromkeys(tags.around(kind) for kind in sorted(kinds))
        value = self._nested(options[0], root, syntax, tags, depth + 1) if alone else ""
        value = value or (self._shaped(schema, root, tags.quote) if kinds & tags.loose else "")
        value = value or self._shaped(schema, root, None)
        value = value or self._json(schema | definitions, tags.key + name + next(iter(forms), ("",))[0])
        return any_of(between(form, value) for form in forms) if forms else ""


def _is_plain(schema: Schema) -> bool:
    """Whether it is a closed object with no rule but which of its properties are required."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.keys() <= ANNOTATIONS | OBJECT_KEYS
        and schema.get("additionalProperties") is False
        and isinstance(listed, dict)
        and len(listed) <= _MAX_TAGS
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
    )


def _may_be_empty(schema: Schema) -> bool:
    return not schema.get("required") and schema.keys() <= ANNOTATIONS | OBJECT_KEYS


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
