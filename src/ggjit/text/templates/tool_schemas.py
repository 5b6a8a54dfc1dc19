"""Rewrites tool schemas and call arguments into forms that chat templates can render."""

import json
import re
from contextlib import suppress
from typing import Any

from ggjit.errors import ArgumentError
from ggjit.text.replies.tools import JSON_TYPES, Schema, branches, function_of, to_json, types_of
from ggjit.text.templates.template import plain_data

_MAX_SCHEMA_DEPTH = 4  # levels of a simplified schema
_PLAIN_KEYS = {"type", "title", "description", "properties", "required", "items"}
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+("?)|[][{}]', re.DOTALL)


def arguments_object(arguments: Any) -> dict[str, Any]:
    """A call's arguments as a dict. JSON that was cut short is closed, and anything else becomes the only value."""
    for _ in range(2):  # some clients encode them twice
        if isinstance(arguments, str) and arguments.strip():
            with suppress(ValueError, RecursionError, ArgumentError):
                value = plain_data(json.loads(arguments + _closers(arguments), strict=False), depth=10)
                json.dumps(value, ensure_ascii=False).encode()  # half of a surrogate pair has no tokens
                arguments = value
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        return {}
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _closers(text: str) -> str:
    """What would end the strings, lists and objects that are open at the end of JSON text."""
    closers = []
    for match in _STRING_OR_BRACKET.finditer(text):
        if match[0] in "[{" or match[1] == "":
            closers.append({"[": "]", "{": "}"}.get(match[0], '"'))
        elif match[0] in "]}" and closers:
            closers.pop()
    return ("null" if text.rstrip().endswith('":') and closers[-1:] == ["}"] else "") + "".join(reversed(closers))


def with_defaults(tool: Schema) -> Schema:
    """`tool` with the keys that OpenAI lets it leave out."""
    function = {key: value for key, value in function_of(tool).items() if value is not None}
    function.setdefault("description", "")
    parameters = function.get("parameters")
    if isinstance(parameters, dict | None):
        function["parameters"] = {"type": "object", "properties": {}} | (parameters or {})
    return {"type": "function", "function": function}


def has_references(tool: Schema) -> bool:
    return bool(re.search(r'"(\$ref|anyOf|allOf)": ', to_json(function_of(tool).get("parameters"))))


def simplified(tool: Schema) -> Schema:
    """`tool` with one type and a description for every value. What that leaves out goes in the descriptions."""
    function = with_defaults(tool)["function"]
    root = function["parameters"] if isinstance(function["parameters"], dict) else {}
    parameters = _simple(root, root, 0)
    note = f"{function['description']} {parameters.pop('description')}".strip()
    return {"type": "function", "function": function | {"description": note, "parameters": parameters}}


def _simple(schema: Any, root: Schema, depth: int) -> Schema:
    """A `$ref` is described and not followed, so the result is no larger than `schema` but for a constant factor."""
    schema = schema if isinstance(schema, dict) else {}
    types = types_of(schema, root)
    named = (branch.get("type") for branch in branches(schema, root))
    kinds = [kind for kind in (*named, "string", *JSON_TYPES.values()) if isinstance(kind, str) and kind in types]
    kind = next((kind for kind in kinds if kind != "null" and kind in JSON_TYPES.values()), "string")
    simple: Schema = {"type": kind}
    deep = depth >= _MAX_SCHEMA_DEPTH
    if kind == "array":
        simple["items"] = {"type": "string"} if deep else _simple(schema.get("items"), root, depth + 1)
    if kind == "object":
        listed, required = schema.get("properties"), schema.get("required")
        listed = listed if isinstance(listed, dict) and not deep else {}
        simple["properties"] = {key: _simple(value, root, depth + 1) for key, value in listed.items()}
        simple["required"] = [key for key in listed if isinstance(required, list) and key in required]
    rest = {
        key: value
        for key, value in schema.items()
        if key not in _PLAIN_KEYS
        or (key == "type" and value != kind)
        or (key in ("items", "properties") and (deep or key not in simple or not isinstance(value, dict)))
    }
    note = f"JSON Schema: {to_json(rest)}" if rest else ""
    return simple | {"description": f"{schema.get('description') or ''} {note}".strip()}
