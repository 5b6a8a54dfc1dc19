"""Validates a request's `tools` and `tool_choice`, and reads types from their JSON Schemas."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ggjit.errors import ArgumentError
from ggjit.text.templates.template import check_size, plain_data

Schema = dict[str, Any]
Tools = Mapping[str, Schema]  # each tool's name, and the schema of its arguments

MAX_TOOLS, MAX_VALUES, MAX_CHARACTERS = 4_096, 300_000, 8_000_000  # in one list

JSON_TYPES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object",
}  # fmt: skip


def function_of(entry: Any) -> dict[str, Any]:
    """The "function" of a tool or a call, or the entry itself in transformers' shorter form. {} if it has no name."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}


def check_tools(tools: object) -> dict[str, Schema]:
    if tools is None:
        return {}
    if not isinstance(tools, list | tuple):
        raise ArgumentError(f"tools should be a list, not {type(tools).__name__}")
    if len(tools) > MAX_TOOLS:
        raise ArgumentError(f"there are {len(tools):,} tools, and at most {MAX_TOOLS:,} fit")
    check_size(tools, "the list of tools", MAX_VALUES, MAX_CHARACTERS)
    checked: dict[str, Schema] = {}
    for index, tool in enumerate(plain_data(tools)):
        function = function_of(tool)
        if not function.get("name") or tool.get("type", "function") != "function":
            raise ArgumentError(f"tools[{index}] should be {{'type': 'function', 'function': {{'name': ..., ...}}}}")
        name, schema = function["name"], function.get("parameters")
        if name in checked:
            raise ArgumentError(f"two tools are named {name!r}")
        if not isinstance(function.get("description"), str | None):
            raise ArgumentError(f"the description of the tool {name!r} should be a string")
        schema = {} if schema is None else schema
        if not (
            isinstance(schema, dict)
            and isinstance(schema.get("properties", {}), dict)
            and isinstance(schema.get("required", []), list)
        ):
            raise ArgumentError(
                f"the parameters of the tool {name!r} should be the JSON Schema of an object: "
                "a dict, in which 'properties' is a dict and 'required' a list"
            )
        checked[name] = schema
    return checked


def strict_tools(tools: Any) -> frozenset[str]:
    """The names of the `strict` tools, whose calls must match their schemas under any `tool_choice`."""
    entries = ((tool, tool.get("function", tool)) for tool in tools or ())
    return frozenset(function["name"] for tool, function in entries if function.get("strict", tool.get("strict")))


def check_choice(choice: object, tools: Tools) -> tuple[Tools, bool]:
    """The tools that `tool_choice` leaves to the model, and whether it must call one."""
    if choice is None or choice in ("auto", "none"):
        return {} if choice == "none" else tools, False
    name = choice if isinstance(choice, str) else function_of(plain_data(choice)).get("name")
    if name is None:
        raise ArgumentError(
            "tool_choice should be 'auto', 'none', 'required', a tool's name or "
            f"{{'type': 'function', 'function': {{'name': ...}}}}, not {choice!r:.80}"
        )
    if not tools:
        raise ArgumentError(f"tool_choice is {name!r:.80}, but no tools are given")
    if choice == "required":
        return tools, True
    if name not in tools:
        raise ArgumentError(f"tool_choice names {name!r:.80}, but the tools are {', '.join(map(repr, tools)):.200}")
    return {name: tools[name]}, True


def follow_pointer(target: Any, pointer: str) -> Any:
    """The value at a JSON pointer such as `#/$defs/a`, or None."""
    for key in unquote(pointer).split("/")[1:]:
        if isinstance(target, list) and key.isascii() and key.isdigit() and len(key) < 9 and int(key) < len(target):
            target = target[int(key)]
        else:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that `schema` offers, through `$ref`, `anyOf` and their like."""
    found, pending, seen = [], [schema], set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, dict):
            found.append(Schema())
        elif isinstance(node.get("$ref"), str):
            pending.append(follow_pointer(root, node["$ref"]))
        elif "type" not in node and isinstance(of := node.get("anyOf") or node.get("oneOf") or node.get("allOf"), list):
            pending += of
        else:
            found.append(node)
    return found


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    """The JSON types that a value may have: all of them where `schema` does not say."""
    types: set[str] = set()
    for branch in branches(schema, root):
        named, values = branch.get("type"), [branch["const"]] if "const" in branch else branch.get("enum")
        if named:  # Ollama's client writes a union as "integer, number"
            types.update(map(str, named) if isinstance(named, list) else str(named).split(", "))
        elif isinstance(values, list):
            types.update(JSON_TYPES[type(value)] for value in values)
        else:
            types.update(JSON_TYPES.values())
    return frozenset(types | {"integer", "number"} if types & {"integer", "number"} else types)


def to_json(value: object) -> str:
    """Half of a surrogate pair stays escaped, since UTF-8 has no way to write it."""
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace").decode()
