"""JSON schemas as pydantic, zod and MCP servers write them, rewritten into the part that llguidance enforces.

A rewriting may narrow what a schema allows, but never widens it unless the schema asks for llguidance's `lenient`.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from ggjit.errors import ArgumentError, UnsupportedError
from ggjit.sampling.lookaround import ANY, Patterns
from ggjit.sampling.schema_conditions import Conditions
from ggjit.text.replies.tools import follow_pointer
from ggjit.text.templates.template import check_size

Schema = dict[str, Any]

LONGEST_SOURCE = 2_000_000  # characters, of any constraint
MOST_VALUES = 200_000  # in a schema
LARGEST = 2**63 - 1024  # llguidance holds a bound as an f64, and then as an i64
UNIQUE = "x-uniqueItems"  # llguidance passes over it, and unique_items.py enforces it
# A model that may write any amount of white space can write nothing else.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_OBJECT_KEYS = {"properties", "patternProperties", "additionalProperties", "required", "minProperties"}
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-%s[0-9a-fA-F]{3}-%s[0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
_FORMAT_PATTERNS = {f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)} | {
    "uuid": _UUID % ("[0-9a-fA-F]", "[0-9a-fA-F]"),
    "date": r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])$",
    "base64": "^([0-9a-zA-Z+/]{4})*([0-9a-zA-Z+/]{2}[0-9a-zA-Z+/=]=)?$",
}


def schema_text(schema: object) -> str:
    """A dict, JSON text or a pydantic class, as JSON with bounds on white space and on unlisted properties."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        check_size(schema, "the JSON schema", MOST_VALUES, LONGEST_SOURCE)
        if isinstance(schema, str):
            check_size(schema := json.loads(schema), "the JSON schema", MOST_VALUES, LONGEST_SOURCE)
        if schema is True or isinstance(schema, Mapping):
            root = json.loads(json.dumps({} if schema is True else dict(schema), allow_nan=False))
            options = {**LAYOUT, **root.get("x-guidance", {})}
            _rewrite(root, bool(options.get("lenient")))
            return json.dumps(root | {"x-guidance": options})
    except ArgumentError:
        raise
    except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise ArgumentError(f"json_schema is not valid JSON Schema: {error}") from None
    raise ArgumentError(f"json_schema must be a dict, the JSON text of one, or a pydantic class, not {schema!r:.60}")


def referenced(schema: Any, root: Schema) -> Any:
    """What a schema's `$ref` points to within `root`, or None."""
    if not isinstance(schema, dict) or not str(pointer := schema.get("$ref")).startswith("#"):
        return None
    return follow_pointer(root, str(pointer))


def _parts(schema: object) -> Iterator[Schema]:
    """A schema and those within it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in list(schema.items()):  # the caller may rewrite any part meanwhile
            if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif key in ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
                yield from _parts(value)


def _rewrite(root: Schema, lenient: bool) -> None:
    tolerated = (UnsupportedError,) if lenient else ()
    patterns, conditions = Patterns(), Conditions(lambda schema: referenced(schema, root) or schema)
    for part in _parts(root):
        _standardize(part, root)
        with suppress(*tolerated):
            conditions.rewrite(part)
    parts = list(_parts(root))
    _close_objects(parts)
    for part in reversed(parts):  # names come first, since a definition that they refer to is rewritten too
        with suppress(*tolerated):
            _rewrite_names(part, root, patterns)
    for part in parts:
        _rewrite_bounds(part)
        with suppress(*tolerated):
            _rewrite_string(part, patterns)
            _check_constants(part)
        if part.pop("uniqueItems", False):
            part[UNIQUE] = True
            if (choices := finite_values(part.get("items"), root)) is not None and "prefixItems" not in part:
                part["maxItems"] = min(part.get("maxItems", math.inf), len(choices))


def _standardize(part: Schema, root: Schema) -> None:
    """Drops what restricts nothing, and respells what OpenAPI and older drafts say in their own way."""
    for key in [key for key in part if part[key] is None and key != "const"]:
        del part[key]
    for key in ("deprecated", "contentSchema", *(["required"] if isinstance(part.get("required"), bool) else [])):
        part.pop(key, None)
    if str(part.get("$id")).startswith("#/"):
        del part["$id"]
    if isinstance(part.get("$ref"), str) and part["$ref"].startswith("#"):
        part["$ref"] = "#" + quote(unquote(part["$ref"][1:]), safe="/$")
    if isinstance(part.get("type"), str):
        part["type"] = [part["type"].lower(), "null"] if part.get("nullable") is True else part["type"].lower()
    if isinstance(part.get("oneOf"), list) and "anyOf" not in part and _are_tagged(part, root):
        part["anyOf"] = part.pop("oneOf")  # llguidance cannot see through recursion that they do not overlap
        part.pop("discriminator", None)


def _are_tagged(union: Schema, root: Schema) -> bool:
    """Whether a property tells the branches of a `oneOf` apart. A discriminator's is made required, so that it does."""
    branches = [referenced(each, root) or each for each in union["oneOf"]]
    if not branches or not all(
        isinstance(each, dict) and isinstance(each.get("properties"), dict) for each in branches
    ):
        return False
    named = union["discriminator"].get("propertyName") if isinstance(union.get("discriminator"), dict) else None
    for tag in [named] if named else branches[0]["properties"]:
        choices = [finite_values(each["properties"].get(tag), root) or [] for each in branches]
        values = [json.dumps(value) for each in choices for value in each]
        needed = named or all(tag in each.get("required", ()) for each in branches)
        if needed and all(choices) and len(set(values)) == len(values):
            for each in branches:
                each["required"] = list(dict.fromkeys([*(each.get("required") or ()), tag]))
            return True
    return False


def _close_objects(parts: list[Schema]) -> None:
    """As in llama.cpp, an object that lists properties gets no others unless it says so: a model would invent them."""
    for part in parts:
        if part.get("type") in ("string", "number", "integer"):
            continue
        # Where several schemas describe one object, each must leave room for the others' properties.
        alternatives = part.keys() & {"anyOf", "oneOf", "$ref", "allOf"}
        if len(part.get("allOf", ())) > 1 or len(alternatives) + bool(part.keys() & _OBJECT_KEYS) > 1:
            return
        if "oneOf" in part:  # closing could hide that two branches overlap
            return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        lists_all = listed and isinstance(listed, dict) and all(name in listed for name in required)
        if lists_all and not part.keys() & {"patternProperties", "minProperties"}:
            part.setdefault("additionalProperties", False)


def _rewrite_names(part: Schema, root: Schema, patterns: Patterns) -> None:
    """Expresses `propertyNames` through `properties` or `patternProperties`."""
    if isinstance(patterned := part.get("patternProperties"), dict):
        part["patternProperties"] = {patterns.joined([pattern]): value for pattern, value in patterned.items()}
    names = referenced(part.get("propertyNames"), root) or part.get("propertyNames")
    if not isinstance(names, dict) or names.keys() & {"$ref", "not", "allOf", "anyOf", "oneOf"}:
        return
    conditions = _string_patterns(names)
    if names.keys() & {"minLength", "maxLength"}:
        conditions.append(f"^{ANY}{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    listed, value = finite_values(names, root), part.get("additionalProperties", True)
    if listed is not None or conditions:
        if part.get("properties") or (patterned and listed is not None):
            return
        if listed is not None:
            part["properties"] = dict.fromkeys(map(str, listed), value)
        else:
            narrowed = {patterns.joined([name, *conditions]): each for name, each in (patterned or {}).items()}
            part["patternProperties"] = narrowed or {patterns.joined(conditions): value}
        part["additionalProperties"] = False
    del part["propertyNames"]


def _string_patterns(schema: Schema) -> list[str]:
    pattern = schema.get("pattern", _FORMAT_PATTERNS.get(str(schema.get("format"))))
    return [pattern] if isinstance(pattern, str) else []


def _rewrite_string(part: Schema, patterns: Patterns) -> None:
    """Rewrites look-arounds in a pattern, and drops an unknown `format`, which restricts nothing."""
    # zod's pattern for a time may leave out the seconds or the zone, which the format requires.
    own_clock = part.get("format") in ("time", "date-time") and re.search(
        r":\[0-5\].*\$$", str(part.get("pattern"))[-300:]
    )
    enforced = part.get("format") in _ENFORCED_FORMATS and not own_clock
    given = _string_patterns(part) if "pattern" in part or not enforced else []
    if not enforced:
        part.pop("format", None)
    if given:
        part.pop("pattern", None)
        *others, part["pattern"] = patterns.plain(given[0])
        if others:
            part["allOf"] = [*part.get("allOf", ()), *({"pattern": each} for each in others)]


def _rewrite_bounds(part: Schema) -> None:
    """Moves each bound that llguidance cannot hold inwards, to the nearest one that it can."""
    for sign, key, other in ((1, "maximum", "minimum"), (-1, "minimum", "maximum")):
        for name in (key, exclusive := f"exclusive{key.title()}"):
            if isinstance(bound := part.get(name), int | float) and abs(bound) >= 2**53:
                del part[name]
                excluded = name == exclusive or (part.get(exclusive) is True and part.pop(exclusive))
                limit = min(sign * int(bound) - excluded, sign * part.get(key, sign * LARGEST), LARGEST)
                part[key] = sign * (limit if float(limit) <= limit else int(math.nextafter(limit, -math.inf)))
                part.setdefault(other, -sign * LARGEST)


def _check_constants(part: Schema) -> None:
    for value in (part.get("const"), *part.get("enum", ())):
        if type(value) is int and float(value) != value:
            raise UnsupportedError(f"the JSON schema's constant {value!r:.40} cannot be enforced; make it a string")


def finite_values(schema: Any, root: Schema) -> list[Any] | None:
    """The values that a schema allows, if they are few."""
    match referenced(schema, root) or schema:
        case {"const": value}:
            return [value]
        case {"enum": list(values)}:
            return values
        case {"type": "boolean"}:
            return [False, True]
        case {"type": "integer", "minimum": int(low), "maximum": int(high)} if high - low < 1000:
            return list(range(low, high + 1))
    return None
