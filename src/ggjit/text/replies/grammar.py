"""Grammars, in llguidance's Lark, for a reply that must be a call or must have content of a given form.

Names and schemas enter them only as JSON: in string literals, and after `%json`.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import takewhile
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.replies import harmony
from ggjit.text.replies.family import ID, INDEX, KEY, NAME, PIECE, ArgumentTags, Around, CallSyntax
from ggjit.text.replies.parser import ReplyFormat
from ggjit.text.replies.tools import Schema, Tools, branches, follow_pointer, to_json, types_of

MAX_SCHEMAS = 250  # different ones; llguidance numbers them in a byte
_MAX_TAGS = 1_000  # arguments of one tool
_MAX_UNORDERED = 24  # of them; llguidance keeps the ones that have come in a rule's parameter, a bit each
_MAX_SHAPED = 2_000  # rules; later tools get `%json`, which is smaller
_COPIED_DEFINITIONS = 500_000  # characters; in tags, each argument that has a $ref needs its own copy of $defs
AFTER = "x-after"  # in a schema that has uniqueItems: the text of a call just before its JSON, for unique_items.py
ANY_OBJECT = {"type": "object", "additionalProperties": True}

_ANY = "/(?s:.*)/"
_SPACE = r"/[ \n]/?"
_SPACES = r"/[ \n]/{0,3}"
_VARYING = {ID: "/[-A-Za-z0-9_]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_INDENT = r"/ |\n {0,32}/?"
_FAR_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_GUIDANCE = {"x-guidance": {"lenient": True, "json_allow_general_unicode_escapes": True}}
_ANY_KEY = "/[A-Za-z_][-.A-Za-z0-9_]*/"
_STRINGS = (r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-f]{4})*"/', r"/'([^'\\\x00-\x1f]|\\.)*'/")
_WORDS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}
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
        self._shared: dict[object, str] = {}  # rules that are used more than once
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
            thought = f"{self._fixed(form.thought[0])} {self._reasoning(form.thought[1])}"
            start = f"({_SPACE} ({thought} | {self._fixed(form.thought[1])}) {gap})?"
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

    def _whole(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._rules, ""])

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

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _fixed(self, pattern: str, name: str = "") -> str:
        """A family's own syntax, in which markers are tokens where the model has them. `name` is a tool's or a key."""
        parts = re.split(f"[{NAME}{KEY}]", pattern)
        for part in parts:
            if part and part not in self._shared:
                self._shared[part] = self._rule(" ".join(map(self._spelled, filter(None, self._split(part)))))
        return f" {_literal(name)} ".join(self._shared.get(part, "") for part in parts)

    def _spelled(self, text: str) -> str:
        """Each piece is a lexeme: the lexer never goes back, so longer ones would hide those that they begin with."""
        if text in self._form.tokens:
            return f"<[{self._form.tokens[text]}]>"
        return " ".join(
            _SPACE if self._spaces_optional and it.isspace() else _VARYING.get(it) or _literal(it)
            for it in self._pieces(text)
        )

    def _pieces(self, text: str) -> list[str]:
        return [text] if text in self._form.tokens else re.findall(PIECE, text)

    def _split(self, text: str) -> list[str]:
        tokens = sorted(self._form.tokens, key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})", text)

    def _bare_text(self, syntax: CallSyntax, form: Around, key: str, most: int | None = None, least: int = 0) -> str:
        """Any text that would not be read as ending sooner, between the texts of `form`."""
        assert syntax.tags
        closer, core = form[1].replace(KEY, key), form[1].replace(KEY, key).strip()
        rests = (syntax.tags.separator + syntax.tags.key, syntax.tail + syntax.after)
        following = [it.partition("\n")[0] or it[0] for it in rests if it]
        if len(core) > 1:
            endings = [_literal(closer.rstrip())]
            if re.fullmatch(r"</[^<>]+>", core) and following:
                endings += [_literal("\n" + it) for it in following if closer[0] == "\n"]
                endings.append(rf"{_literal(core[:-1])} /[0-9\/> \t\r\n]*/ ({' | '.join(map(_literal, following))})")
        else:  # a quote may occur within the text
            starts = (it[0] if self._split(it)[0] else self._split(it)[1] for it in following)
            endings = [_literal(closer + it if core or not closer else closer) for it in starts]
        free = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        # The lexer is greedy, so what the closer has before its first token must be part of the same lexeme.
        lead = self._split(closer)[0]
        body = f"({free} & ~({_ANY} ({' | '.join(endings or [_literal(closer or chr(10))])}) {_ANY}))"
        if (shared := (body, lead)) not in self._shared:
            self._shared[shared] = self._terminal(f"{body} {_literal(lead) if lead else ''}")
        return f"{self._fixed(form[0], key)} {self._shared[shared]} {self._fixed(closer.removeprefix(lead))}"

    def _terminal(self, body: str) -> str:
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _reasoning(self, closer: str) -> str:
        if lead := self._split(closer)[0]:  # spelled, it is part of the text, whose bound is then in characters
            text = self._rule(f"/(?s:.{{0,{self._thinking}}})/ {_literal(lead)}", "[lazy]")
            return f"{text} {self._fixed(closer.removeprefix(lead))}"
        text = self._terminal(f"{_ANY} & ~({_ANY} {_literal(closer)} {_ANY})")
        return f"{self._rule(text, f'[max_tokens={self._thinking}]')} {self._fixed(closer)}"

    def _json(self, schema: Schema, lead: str) -> str:
        # Tools' schemas are often generated, with formats and keywords that no grammar can hold a model to.
        meant = {key: value for key, value in schema.items() if key == "type" or key not in _ANNOTATIONS}
        meant |= {AFTER: lead} if '"uniqueItems"' in json.dumps(meant) else {}
        if (text := self._schema_text(meant | _GUIDANCE)) not in self._schemas:
            self._schemas[text] = self._rule("%json " + text)
        return self._schemas[text]

    def _arguments(self, name: str, schema: Schema, later: int, lead: str, syntax: CallSyntax | None) -> str:
        """The grammar of one tool's arguments. It leaves room for a schema for each of the `later` tools."""
        if "object" not in types_of(schema, schema):
            raise ArgumentError(f"the parameters of the tool {name!r} should be the JSON Schema of an object")
        schema = _closed({"properties": {}} | schema if schema.keys() <= _ANNOTATIONS else schema) | {"type": "object"}
        tags, properties = syntax and syntax.tags, schema.get("properties", {})
        if syntax and tags and schema == ANY_OBJECT and KEY not in "".join(tags.around("string")):
            options = [self._bare_text(syntax, form, "") for form in tags.texts]
            options += [
                f"{self._fixed(form[0])} {self._json({}, '')} {self._fixed(form[1])}"
                for form in dict.fromkeys(tags.values.values())
                if form not in tags.texts
            ]
            one = self._rule(f"{self._fixed(tags.key)} {_ANY_KEY} ({' | '.join(options)})")
            return f"({one} ({self._fixed(tags.separator)} {one})*)?"
        required = schema.get("required", [])
        plain = schema.keys() <= _ANNOTATIONS | _OBJECT_KEYS and schema.get("additionalProperties") is False
        plain = plain and len(properties) <= _MAX_TAGS
        if plain and all(isinstance(key, str) and key in properties for key in required):
            rules, schemas, shared = len(self._rules), dict(self._schemas), dict(self._shared)
            if syntax and tags:
                written = (self._value(str(key), value, schema, syntax, tags) for key, value in properties.items())
                values = dict(zip(properties, takewhile(bool, written), strict=False))
                each = [f"{self._fixed(tags.key)} {_literal(str(key))} {value}" for key, value in values.items()]
                whole = self._in_any_order(each, [key in required for key in values], self._fixed(tags.separator))
                whole = whole if len(values) == len(properties) else ""
            else:
                whole = self._shaped(schema, schema, None)
            if whole and len(self._schemas) <= max(MAX_SCHEMAS - later, len(schemas)):
                return whole
            self._rules, self._schemas, self._shared = self._rules[:rules], schemas, shared
        return self._json(schema, lead)  # what tags cannot hold to its schema is written as one JSON object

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

    def _value(self, name: str, schema: Any, root: Schema, syntax: CallSyntax, tags: ArgumentTags) -> str:
        """What follows an argument's name, or "" if tags cannot express its schema unambiguously."""
        written = json.dumps(schema)
        if not isinstance(schema, dict) or _FAR_REFERENCE.search(written):
            return ""
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root and '"$ref"' in written}
        self._copied += len(json.dumps(definitions))
        if self._copied > _COPIED_DEFINITIONS:
            return ""
        types, options = types_of(schema, root), branches(schema, root)
        strings = [option for option in options if "string" in types_of(option, root)]

        def between(form: Around, value: str) -> str:
            return f"{self._fixed(form[0], name)} {value} {self._fixed(form[1], name)}"

        simple = types <= {"string", "null"} and schema.keys() <= _ANNOTATIONS | {"anyOf", "$ref"}
        if (
            tags.texts
            and len(strings) == 1
            and ((simple and "allOf" not in schema) or (options == [schema] and types <= {"string", "null"}))
        ):
            rules = {key: value for key, value in strings[0].items() if key not in _ANNOTATIONS}
            null = " | " + between(tags.around("null"), f"({_WORDS['null']})") if "null" in types else ""
            if rules.keys() <= {"minLength", "maxLength"} and all(
                type(n) is int and n in _LENGTHS for n in rules.values()
            ):
                sizes = rules.get("maxLength"), rules.get("minLength", 0)
                return f"({' | '.join(self._bare_text(syntax, form, name, *sizes) for form in tags.texts)}{null})"
            words = [rules["const"]] if rules.keys() == {"const"} else rules.get("enum") if len(rules) == 1 else None
            if isinstance(words, list):
                null, words = null if None in words or options != [schema] else "", [w for w in words if w is not None]
            if isinstance(words, list) and words and all(isinstance(w, str) and "</" not in w for w in words):
                return f"({between(tags.texts[0], _any_of(map(_literal, words)))}{null})"
        if strings and tags.around("string") in tags.texts:
            return ""
        kinds = {kind for option in options for kind in _kinds(option, root)}
        forms = dict.fromkeys(tags.around(kind) for kind in sorted(kinds))
        value = self._shaped(schema, root, tags.quote) if kinds & tags.loose else ""
        value = value or self._shaped(schema, root, None)
        value = value or self._json(schema | definitions, tags.key + name + next(iter(forms), ("",))[0])
        return _any_of(between(form, value) for form in forms) if forms else ""

    def _shaped(self, schema: Schema, root: Schema, quote: str | None) -> str:
        """A value whose objects take their members in any order, which `%json` does not allow. "" if it cannot be.

        With a `quote` it may also be spelled as `Reader.json` takes it.
        """
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        written = json.dumps([schema, definitions])
        if _FAR_REFERENCE.search(written) or re.search('"(allOf|oneOf|uniqueItems)"', written):
            return ""
        fits = len(self._rules) + len(written) // 16 < _MAX_SHAPED and len(json.dumps(definitions)) < _MAX_SHAPED
        return self._shape(schema, definitions, quote) if fits else ""

    def _shape(self, schema: Any, root: Schema, quote: str | None) -> str:
        schema = schema if isinstance(schema, dict) else {"not": {}} if schema is False else {}
        meant = {key: it for key, it in schema.items() if key == "type" or key not in _ANNOTATIONS | root.keys()}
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
            _kinds(schema, root),
        )
        if schema.keys() == {"$ref"} and isinstance(target := follow_pointer(root, str(schema["$ref"])), dict):
            return [inner(target)]
        if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
            return list(map(inner, schema["anyOf"]))
        if quote is None and not rules:
            return []
        if len(kinds) > 1 and not rules & {"$ref", "anyOf", "enum", "const", "not"}:
            own = {"array": {"items"}, "object": _OBJECT_KEYS}
            others = {"items", *_OBJECT_KEYS}
            return [
                inner({k: v for k, v in schema.items() if k not in others - own.get(it, set())} | {"type": it})
                for it in kinds
            ]
        pad = _INDENT if "\n  " in self._form.family.calls[0].head else ""
        comma, quoted = f'"," {pad or _SPACE}', self._fixed(quote or "")

        def word(it: str) -> list[str]:
            spelled = [to_json(it), json.dumps(it), *([] if quote is None else [repr(it)])]
            return [
                *map(_literal, dict.fromkeys(spelled)),
                *([f"{quoted} {_literal(it)} {quoted}"] if quote and it else []),
            ]

        words, listed, needed = schema.get("enum"), schema.get("properties"), schema.get("required", [])
        more = schema.get("additionalProperties", True)
        if kinds == ["array"] and rules <= {"items"} and isinstance(item := schema.get("items", {}), dict):
            return [f'"[" {pad} ({inner(item)} ({comma} {inner(item)})* {pad})? "]"']
        if kinds == ["object"] and rules <= _OBJECT_KEYS and isinstance(needed, list):
            if more is False and isinstance(listed, dict) and all(str(it) in listed for it in needed):
                bare = {it: [_literal(it)] if quote is not None and str(it).isidentifier() else [] for it in listed}
                members = [f'{_any_of(word(str(it)) + bare[it])} ":" {_SPACE} {inner(listed[it])}' for it in listed]
                return [f'"{{" {pad} {self._in_any_order(members, [it in needed for it in listed], comma)} {pad} "}}"']
            if quote is not None and more is not False and not listed and not needed:
                member = self._rule(f'({_ANY_KEY} | {inner({"type": "string"})}) ":" {_SPACE} {inner(more)}')
                return [f'"{{" ({member} ({comma} {member})*)? "}}"']
        if quote is None:
            return []
        if rules == {"enum"} and kinds == ["string"] and isinstance(words, list):
            return [each for it in words if isinstance(it, str) for each in word(it)]
        if rules or kinds != ["string"]:
            return [] if rules else [_WORDS[it] for it in kinds if it in _WORDS]
        if not quote:
            return list(_STRINGS)
        lead = self._split(quote)[0]
        text = self._terminal(f"({_ANY} & ~({_ANY} {_literal(quote)} {_ANY})) {_literal(lead) if lead else ''}")
        return [*_STRINGS, f"{quoted} {text} {self._fixed(quote.removeprefix(lead))}"]


def _kinds(schema: Schema, root: Schema) -> list[str]:
    """The types of a schema that has no alternatives. Unlike `types_of`, it tells an integer from a number."""
    named = schema.get("type")
    return sorted(set(map(str, named if isinstance(named, list) else [named])) if named else types_of(schema, root))


def _may_be_empty(schema: Schema) -> bool:
    return not schema.get("required") and schema.keys() <= _ANNOTATIONS | _OBJECT_KEYS


def _any_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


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
