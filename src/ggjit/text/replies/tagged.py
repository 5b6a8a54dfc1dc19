"""Parses arguments that are written one to an XML tag, and streams them as JSON."""

import ast
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ggjit.text.replies.family import ArgumentTags
from ggjit.text.replies.reader import MAX_JSON_DEPTH, MalformedError, Sink, Step
from ggjit.text.replies.reply import Reply
from ggjit.text.replies.tools import JSON_TYPES, branches, to_json, types_of

_MISSPELT = re.compile(r"[0-9/> ]*")  # in place of the last character of a closing tag
_LONGEST_LITERAL = 100_000  # characters; Python's parser is not made for untrusted text of any size


def tagged_arguments(reply: Reply, name: str, tags: ArgumentTags, closer: str) -> Step[None]:
    """Reads the arguments of a call to `name`, and `closer`. They may also be one JSON object."""
    reply.hold_arguments(name, tagged=True)
    yield from reply.space()
    if (yield from reply.peek()) == "{":
        yield from reply.json_arguments(name)
        yield from reply.closing(closer)
        return
    root, separator = reply.tools[name], "{"
    properties = {
        key: schema
        for branch in [root, *branches(root, root)]
        if isinstance(branch.get("properties"), dict)
        for key, schema in branch["properties"].items()
    }
    endings = (tags.text.rstrip("\n"), tags.value.rstrip("\n"))
    known = {f"{key}{ending}": (str(key), ending) for key in properties for ending in endings}
    given = set[str]()
    while (yield from reply.expect(tags.key, closer)) == tags.key:
        if found := (yield from reply.accept(*sorted(known, key=len, reverse=True))):
            key, ending = known[found]
        else:
            parts: list[str] = []
            if (ending := (yield from reply.until((*endings, "\n"), parts.append))) not in endings:
                raise MalformedError
            key = "".join(parts)
        if tags.text == tags.value:
            types = types_of(properties.get(key), root)
            yield from reply.accept("\n")
        else:
            types = frozenset(["string"] if ending == tags.text else JSON_TYPES.values())
        reply.begin_call(name)
        reply.arguments(f"{separator}{to_json(key)}: ")
        separator = ", "
        given.add(key)
        missing = [text for text, (other, _) in known.items() if other not in given]
        yield from _value(reply, types, tags, partial(_text, reply, tags, closer, key, missing))
    reply.begin_call(name)
    reply.arguments("{}" if separator == "{" else "}")
    reply.end_call()


def _value(reply: Reply, types: frozenset[str], tags: ArgumentTags, read: Callable[[Sink], Step[None]]) -> Step[None]:
    if types == {"string"} or (types == {"string", "null"} and not (yield from reply.lookahead("null", "None"))):
        reply.arguments('"')
        yield from read(lambda text: reply.arguments(to_json(text)[1:-1]))
        reply.arguments('"')
        return
    start = reply.at
    try:  # the closing tag may occur inside the strings of a JSON value
        yield from reply.space()
        yield from reply.json_text()
    except MalformedError:
        reply.at = start
    parts = [reply.text[start : reply.at]]
    try:
        yield from read(parts.append)
    except MalformedError:
        reply.arguments("".join(parts))
        raise
    # Where the tag says that it holds JSON, quotes are JSON's. Elsewhere they belong to the string.
    reply.arguments(_typed("".join(parts), types - {"string"} if tags.text == tags.value else types))


def _text(reply: Reply, tags: ArgumentTags, closer: str, key: str, missing: list[str], sink: Sink) -> Step[None]:
    """Reads up to the closing tag that another argument or `closer` follows: bare text has no way to escape one.

    Models misspell that tag, name it after the `key`, or leave it out. A line that opens one of the `missing`
    arguments, or that ends the call, then ends the value.
    """
    ends = (tags.end.rstrip("\n"), tags.end.strip("\n"), f"\n</{key}>", f"</{key}>")
    lines = ["\n" + it for it in (tags.key, *tags.unclosed)]
    while end := (yield from reply.until((*ends, ends[0].removesuffix(">"), *lines), sink)):
        if end in lines:
            if end != lines[0] or (yield from reply.lookahead(*missing)):
                reply.at -= len(end) - 1
                return
            sink(end)
            continue
        end += "" if end in ends else (yield from reply.span(_MISSPELT))
        after = reply.at
        yield from reply.space()
        if (yield from reply.lookahead(tags.key, closer)) or reply.ends_within(closer):
            return
        reply.at = after
        sink(end)
    raise MalformedError


def python_literal(source: str, pick: Callable[[Any], Any] = ast.literal_eval) -> Any:
    """What `pick` makes of a Python expression, which is parsed and never run."""
    if len(source) > _LONGEST_LITERAL:
        raise MalformedError
    try:
        value = pick(ast.parse(source.strip(), mode="eval").body)
        return json.loads(json.dumps(value, allow_nan=False))
    except (ValueError, TypeError, OverflowError, SyntaxError, RecursionError, MemoryError):
        raise MalformedError from None


def _typed(text: str, types: frozenset[str]) -> str:
    """JSON for `text`, if it reads as one of `types`, and else for the string. Templates teach `True` and `None`."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        try:
            if not text.lstrip().startswith(("True", "False", "None", "[", "{")):
                raise MalformedError from None
            value = python_literal(text)
        except MalformedError:
            return to_json(text)
    return to_json(value if JSON_TYPES[type(value)] in types and _depth(value) < MAX_JSON_DEPTH else text)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [
        it
        for part in level
        if isinstance(part, list | dict)
        for it in (part.values() if isinstance(part, dict) else part)
    ]:
        depth += 1
    return depth
