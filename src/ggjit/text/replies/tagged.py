"""Parses arguments that are written one by one, in tags or as keywords, and streams them as JSON."""

import html
import json
import re
from typing import Any

from ggjit.text.replies.family import END, KEY, NAME, ArgumentTags, Around, CallSyntax, pieces
from ggjit.text.replies.reader import MAX_JSON_DEPTH, MalformedError, Reader, Sink, Step
from ggjit.text.replies.reply import Reply
from ggjit.text.replies.tools import JSON_TYPES, Schema, branches, to_json, types_of

_MISSPELT = re.compile(r"[0-9/> ]*")  # in place of the last character of a closing tag


class TaggedArguments:
    """The arguments of one call to `name`."""

    def __init__(self, reply: Reply, syntax: CallSyntax, tags: ArgumentTags, name: str) -> None:
        self._reply, self._syntax, self._tags, self._name = reply, syntax, tags, name
        self._root = reply.tools[name]
        self._properties = _properties(self._root, self._root)
        self._given: set[str] = set()
        self._forms = sorted(dict.fromkeys([*tags.texts, *tags.values.values()]), key=lambda form: -len(form[0]))
        firsts = "".join(opening[:1] for opening, _ in self._forms) + ("" if tags.key.strip() else " ")
        self._unlisted = re.compile(rf"""[^\n<>/"'(){{}}\[\],={re.escape(firsts)}]*""")
        last = syntax.tail + syntax.after
        more = [] if syntax.between is None else [syntax.tail + syntax.between + syntax.head.partition(NAME)[0] + NAME]
        # What shows that the call ends: beyond doubt, soon after a closing text, and where values have none.
        self._whole_ends = [last + syntax.ending + END, *more]
        self._ends = list(map(_first_word, self._whole_ends))
        self._bare_ends = [last, *more] if re.search(r"\w", last) else self._ends

    def read(self) -> Step[None]:
        """They may also be one JSON object. The call's tail must follow, and is not read."""
        reply, name, tags = self._reply, self._name, self._tags
        reply.hold_arguments(name, self._syntax)
        while found := (yield from reply.attempt(self._key(tags.separator if self._given else ""))):
            key, form = found
            reply.begin_call(name)
            reply.arguments(f"{', ' if self._given else '{'}{to_json(key)}: ")
            self._given.add(key)
            yield from self._value(key, form)
        if not self._given and (yield from reply.sees("{")):
            yield from reply.json_arguments(name)
            return
        if not (yield from reply.sees("".join(pieces(self._syntax.tail)[:1]))):
            yield from reply.match(tags.separator)  # a trailing comma
            if not (yield from reply.sees(pieces(self._syntax.tail)[0])):
                raise MalformedError
        reply.begin_call(name)
        reply.arguments("}" if self._given else "{}")
        reply.end_call()

    def _key(self, separator: str) -> Step[tuple[str, Around]]:
        """Reads up to a value, and returns its key and the texts around it."""
        reply = self._reply
        yield from reply.match(separator + self._tags.key)
        yield from reply.space()
        start = reply.at
        for listed in (*sorted(self._properties, key=len, reverse=True), None):
            reply.at = start
            if not (key := (yield from reply.span(self._unlisted) if listed is None else reply.accept(listed))):
                continue
            for form in self._forms:
                if (yield from reply.attempt(self._opening(form[0].replace(KEY, key)))):
                    return key, form
        raise MalformedError

    def _opening(self, pattern: str) -> Step[bool]:
        """White space at its end, beyond what the pattern has, belongs to the value."""
        yield from self._reply.match(pattern)
        if not (yield from self._reply.accept(pattern[len(pattern.rstrip()) :])) and pattern.isspace():
            raise MalformedError
        return True

    def _value(self, key: str, form: Around) -> Step[None]:
        reply, tags, schema = self._reply, self._tags, self._properties.get(key)
        closing, is_text, is_literal = form[1].replace(KEY, key), form in tags.texts, form in tags.values.values()
        types = types_of(schema, self._root) if is_text else frozenset(JSON_TYPES.values())
        nullable = types == {"string", "null"}
        if not is_literal or types == {"string"} or (nullable and not (yield from reply.lookahead("null", "None"))):
            reply.arguments('"')
            held: list[str] = []  # an entity may come in pieces
            try:
                yield from self._text(key, form, held.append if tags.entities else self._characters)
            finally:
                self._characters(html.unescape("".join(held)))
            reply.arguments('"')
            return
        if not is_text and not (tags.texts and closing.strip()):
            yield from reply.space()
            yield from reply.json(reply.arguments, quote=tags.quote)
            yield from reply.match(closing)
            return
        start = reply.at
        yield from reply.space()
        if not (yield from reply.attempt(reply.json_text(tags.quote))):  # whose strings may hold the closing tag
            reply.at = start
        parts = [reply.text[start : reply.at]]
        try:
            yield from self._text(key, form, parts.append)
        except MalformedError:
            reply.arguments("".join(parts))
            raise
        # Where the tag says that it holds a literal, quotes are the literal's. Elsewhere they belong to the string.
        reply.arguments(to_json(self._typed("".join(parts), schema, types - {"string"} if is_text else types)))

    def _characters(self, text: str) -> None:
        self._reply.arguments(to_json(text)[1:-1])

    def _text(self, key: str, form: Around, sink: Sink) -> Step[None]:
        """Reads up to the closing text that another argument or the call's end follows: bare text has no escapes.

        Models misspell a closing tag, name it after the `key`, or leave out one that has a line of its own.
        """
        reply, tags, start = self._reply, self._tags, self._reply.at
        closing = form[1].replace(KEY, key)
        core = closing.strip()
        closers = [closing.rstrip(), core] if core else [closing] if closing else []
        # With no closing text, the value ends where something else begins.
        rests = (tags.separator + tags.key, *self._whole_ends)
        others = [] if closing else [it[:1] for it in rests if it[:1] not in ("", END)]
        if is_tag := re.fullmatch(r"</[^<>]+>", core):
            closers += [closers[0].removesuffix(core) + f"</{key}>", f"</{key}>", closers[0][:-1]]
            others = ["\n" + it[:2] for it in rests if closing[0] == "\n" and it[0] == "<"]
        while end := (yield from reply.until((*closers, *others), sink)):
            at = reply.at - len(end)
            if end not in closers:
                reply.at = at
            elif is_tag and not end.endswith(">"):
                yield from reply.span(_MISSPELT)
            # A value may quote whole arguments, whose closing texts are then not its own.
            if core and form[0].endswith(core):
                inner, doubtful = reply.text.count(core, start, at) % 2 == 1, False
            else:
                opened = reply.text.count(tags.key.strip(), start, at) if len(tags.key.strip()) > 2 else 0
                doubtful = bool(core) and (end not in closers or opened > reply.text.count(core, start, at))
                inner = doubtful or (not core and bool(self._properties))
            ends = self._whole_ends if doubtful else self._ends if closing else self._bare_ends
            blank_line = not core and reply.text[at] == "\n" and (yield from self._blank_line(rests))
            if not blank_line and (yield from self._goes_on(inner, ends)):
                return
            reply.at = at + 1
            sink(end[0])
        if reply.cut or pieces(closing + self._syntax.tail):
            raise MalformedError

    def _blank_line(self, rests: tuple[str, ...]) -> Step[bool]:
        """Whether more line breaks follow than the syntax has, so that the first is the value's."""
        most = max(len(it) - len(it.lstrip("\n")) for it in rests)
        return bool((yield from self._reply.lookahead("\n" * (most + 1))))

    def _goes_on(self, listed_only: bool, ends: list[str]) -> Step[bool]:
        """Whether a new argument or the end of the call comes next."""
        reply, start = self._reply, self._reply.at
        if found := (yield from reply.attempt(self._key(self._tags.separator))):
            reply.at = start
            if found[0] not in self._given and (found[0] in self._properties or not listed_only):
                return True
        for end in ends:
            if (yield from reply.sees(end, partly=True)):
                return True
        return False

    def _typed(self, text: str, schema: Any, types: frozenset[str], depth: int = 0) -> Any:
        """What `text` reads as, if that is one of `types`, and else the string."""
        reader, parts = Reader(text.strip()), list[str]()
        try:
            next(reader.json(parts.append, quote=self._tags.quote), None)
            value = json.loads("".join(parts))
            json.dumps(value, allow_nan=False)
            if reader.at == len(reader.text) and JSON_TYPES[type(value)] in types:
                return value
        except (MalformedError, ValueError):
            pass
        if self._tags.elements and depth < MAX_JSON_DEPTH // 2:
            members = _elements(text, *self._tags.elements)
            listed = members and ("object" not in types or all(key == "item" for key, _ in members))
            if "array" in types and (listed or (not text and "string" not in types_of(schema, self._root))):
                items = next((it["items"] for it in branches(schema, self._root) if "items" in it), None)
                return [self._member(inner, items, depth) for _, inner in members]
            if "object" in types and (members or (not text and "string" not in types_of(schema, self._root))):
                known = _properties(schema, self._root)
                return {key: self._member(inner, known.get(key), depth) for key, inner in members}
        return html.unescape(text) if self._tags.entities else text

    def _member(self, text: str, schema: Any, depth: int) -> Any:
        types = types_of(schema, self._root)
        return (
            None
            if not text and "string" not in types and "null" in types
            else (self._typed(text, schema, types - {"string"}, depth + 1))
        )


def _properties(schema: Any, root: Schema) -> dict[str, Any]:
    listed = (it.get("properties") for it in [schema, *branches(schema, root)] if isinstance(it, dict))
    return {str(key): inner for each in listed if isinstance(each, dict) for key, inner in each.items()}


def _elements(text: str, opening: str, closing: str) -> list[tuple[str, str]]:
    """The key and the text of each outermost element in `text`."""
    tags = "|".join(re.escape(it).replace(KEY, "([^<>/]+)", 1) for it in (opening, closing))
    found, depth, start = [], 0, 0
    for tag in re.finditer(tags, text):
        start = start if depth else tag.end()
        depth += 1 if tag[1] else -1
        if not depth and tag[2]:
            found.append((tag[2], text[start : tag.start()]))
    return found


def _first_word(pattern: str) -> str:
    """`pattern` up to its first piece that is more than punctuation."""
    parts = pieces(pattern)
    count = next((at for at, part in enumerate(parts) if part in (NAME, END) or re.search(r"\w", part)), len(parts))
    return " ".join(parts[: count + 1])
