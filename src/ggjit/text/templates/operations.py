"""Charges a chat template's budget for its operators, filters and methods.

A call into Python's C code cannot be interrupted, so its time and the size of its result are bounded before it runs.
"""

import re
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from operator import length_hint
from typing import Any

from jinja2.sandbox import SandboxedEscapeFormatter, SandboxedFormatter
from jinja2.utils import Cycler, Namespace

from ggjit.text.templates.budget import COMPARED, MAX_DEPTH, SCANNED, current, refuse

# These pass over a collection without reading inside its items.
_ITEMWISE = frozenset({"items", "list", "map", "reject", "rejectattr", "reverse", "select", "selectattr", "copy"})
_COMPARING = frozenset({"dict", "dictsort", "max", "min", "sort", "sum", "unique"})
# These take a text as a list of characters.
_LISTING = _ITEMWISE - {"reverse"} | _COMPARING | {"batch", "join", "slice"}
# These do not go through their subject. The first kind compares an argument with some of it.
_LOOKUPS = frozenset({"changed", "endswith", "get", "startswith"})
_CHEAP = _LOOKUPS | {"append", "cycle", "keys", "next", "pop", "reset", "values"}
_COLLECTIONS = (list, tuple, dict, range, ItemsView, KeysView, ValuesView)
_PERCENT_WIDTHS = re.compile(r"[%)][-#0 +]*+([\d*]*)\.?([\d*]*)")


def spend(steps: int) -> None:
    current.get().spend(steps)


def track(value: Any) -> Any:
    return current.get().track(value)


def measure(value: object) -> tuple[int, int, int]:
    """The length of `value` as text, its number of values and its depth. A part that is shared counts at each use.

    Charges for going through it once, as printing, comparing or hashing it does.
    """
    budget, level = current.get(), [value]
    length = values = depth = 0
    while level:
        values, depth, below = values + len(level), depth + 1, list[object]()
        if depth > MAX_DEPTH:
            refuse(f"nests values more than {MAX_DEPTH} deep")
        for part in level:
            if isinstance(part, str):
                length += len(part)
            elif part is None or isinstance(part, int | float):
                length += 2 + (part.bit_length() // 4 if isinstance(part, int) else 0)
            elif isinstance(part, _COLLECTIONS):
                budget.spend(4 + 6 * len(part))
                below += [*part, *part.values()] if isinstance(part, dict) else part
            elif isinstance(part, Iterator | Cycler):
                raise TypeError(f"a {type(part).__name__} cannot be used as data")  # what it holds is not known
            else:
                length += 50
                below += [part._Namespace__attrs] if isinstance(part, Namespace) else ()
        level = below
        budget.check_length(length + values)
    budget.spend(8 + length // SCANNED)
    return length + values, values, depth


def listed(value: Any) -> Any:
    """`value`, charged for item by item. An iterator or a text becomes a list."""
    if isinstance(value, Namespace):  # Python would call its `keys` or `items`, which the template chose
        raise TypeError("a namespace has no items")
    spend(4 * len(value) if isinstance(value, (str, *_COLLECTIONS)) else 0)
    return track(list(map(track, value))) if isinstance(value, Iterator | str) else value


def compared(value: Any) -> Any:
    """`value`, once it is safe to compare or hash."""
    if isinstance(value, str):
        spend(2 + len(value) // COMPARED)
    elif value is not None and not isinstance(value, int):
        measure(value := _drained(value))
    return value


def searched(value: Any) -> Any:
    """The right side of `in`."""
    return value if isinstance(value, dict) else compared(value)


def to_text(value: Any) -> Any:
    if type(value) is not str:
        measure(value := _drained(value))
        track(value := str(value))
    return value


def concatenate(parts: Any) -> Any:
    budget, length, texts = current.get(), 0, []
    for part in parts:
        texts.append(text := to_text(part))
        budget.check_length(length := length + len(text))
    budget.spend(2 * len(texts))
    return budget.track("".join(texts))


def check_operator(symbol: str, left: Any, right: Any) -> None:
    if symbol == "*":
        sequence, times = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(sequence, str | list | tuple) and isinstance(times, int):
            current.get().check_length(len(sequence) * times)
    elif symbol == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
        track(2 ** min(right, 1000))  # the power is at least this
    elif symbol == "%" and isinstance(left, str):
        _check_cost("%", left, list(right) if isinstance(right, tuple) else [right])
    elif symbol == "-" and (isinstance(left, _COLLECTIONS) or isinstance(right, _COLLECTIONS)):
        raise TypeError("only numbers can be subtracted")  # the keys of a dict would make a set


def run(name: str, function: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(subject, *args, **kwargs)`, where `name` is that of a filter or a method."""
    args, subject = tuple(map(_drained, args)), listed(subject) if name in _LISTING else subject
    arguments = [*args, *(kwargs[key] for key in sorted(kwargs, reverse=True))]  # `old` comes before `new`
    if name in _CHEAP:
        spend(len(subject) // SCANNED if name == "pop" else 0)
        if name in _LOOKUPS:
            measure(arguments[:1] if name == "get" else arguments)
    elif name in _ITEMWISE:
        items = length_hint(subject := _drained(subject))
        spend(items // SCANNED + (measure(arguments)[0] + items * (8 + len(arguments)) if arguments else 0))
    else:
        _check_cost(name, subject := _drained(subject), arguments)
    result = function(subject, *args, **kwargs)
    if isinstance(result, Iterator) and name not in _ITEMWISE:
        return iter(listed(result))  # now, before the template can change what was measured
    if isinstance(result, list | tuple) and (isinstance(subject, str) or name == "dictsort"):
        listed(iter(result))  # its items are new too
    return track(result)


def _drained(value: Any) -> Any:
    return listed(value) if isinstance(value, Iterator) else value


def _check_cost(name: str, subject: Any, arguments: list[Any]) -> None:
    """Charges for an operation that reads all of `subject`, and refuses one whose result could be too long."""
    (length, values, depth), (given, _, _) = measure(subject), measure(arguments)
    largest = max((abs(it) if isinstance(it, int) else len(str(it)) for it in arguments), default=0)
    match name:
        case "center" | "ljust" | "rjust" | "zfill":
            length += largest
        case "batch" | "slice":
            length += 64 * largest  # each makes a list
        case "round":
            length += largest**2  # the time to compute 10**largest
        case "expandtabs" | "indent":
            spend(places := subject.count("\t") if name == "expandtabs" else len(str(subject).splitlines()) + 1)
            length += places * max(largest, 8)
        case "replace":
            spend(places := str(subject).count(str(arguments[0])))
            length += places * len(str(arguments[1]))
        case "join":
            spend(given)  # an attribute's path is parsed
            length += len(subject) * largest
        case "tojson":
            spend(40 + values * (depth if arguments else 1))
            length += values * depth * largest
        case "%" | "format":
            spend(length)
            text = str(subject)
            widths = (largest if "*" in it else _width(it) for pair in _PERCENT_WIDTHS.findall(text) for it in pair)
            length += given * (1 + text.count("%(")) + 400 * text.count("%") + sum(widths)  # 1e308 has 309 digits
        case "title" | "wordcount":
            spend(2 * length)
        case "lstrip" | "rfind" | "rindex" | "rpartition" | "rsplit" | "rstrip" | "strip" | "trim":
            spend(length * given // COMPARED if arguments else 0)  # each character may be tried against the argument
        case _ if name in _COMPARING:
            # Keys can be chosen to collide, and `sum` copies each list into the next. `sort` takes many attributes.
            spend((values + given) * len(subject) // SCANNED + given)
            length *= 1 + sum(it.count(",") for it in arguments if isinstance(it, str))
    current.get().check_length(length)
    spend(12 + length // SCANNED)


def _width(digits: str) -> int:
    return int(digits or 0) if len(digits) < 20 else 10**20


class Formatter(SandboxedFormatter):
    """`str.format`, which checks the length so far before each field."""

    length = 0

    def format_field(self, value: Any, format_spec: str) -> Any:
        added = measure(value)[0] + len(format_spec) + sum(map(_width, re.findall(r"\d+", format_spec)))
        self.length += added
        current.get().check_length(self.length)
        spend(30 + len(format_spec) + added // SCANNED)
        return super().format_field(value, format_spec)


class EscapeFormatter(Formatter, SandboxedEscapeFormatter):
    """The same for a text that is marked `safe`."""
