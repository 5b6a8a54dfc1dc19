"""The operators, filters, tests and methods that a chat template may use, and what each costs.

One call into Python's C code cannot be interrupted, so each is paid for, and the size of its result checked, before it
runs. What is not listed here does not exist for a template.
"""

import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial, wraps
from typing import Any

from jinja2 import Environment, Undefined
from jinja2.exceptions import SecurityError
from jinja2.filters import FILTERS, make_attrgetter, make_multi_attrgetter
from jinja2.sandbox import SandboxedEscapeFormatter, SandboxedFormatter
from jinja2.tests import TESTS
from jinja2.utils import Namespace

from ggjit.text.templates.budget import COPIED, INTEGER_BITS, SCANNED, Budget, current, refuse

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]

_ARITHMETIC: dict[str, Function] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "**": operator.pow,
}  # fmt: skip
OPERATORS = frozenset(_ARITHMETIC)
_ORDERS: dict[str, Function] = {
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "lteq": operator.le, "gt": operator.gt,
    "gteq": operator.ge,
}  # fmt: skip
_SEQUENCES = (str, list, tuple)
_PERCENT_WIDTHS = re.compile(r"[%)][-#0 +]*+([\d*]*)\.?([\d*]*)")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Filters: those that take constant time, pass over items, compare items, and read their subject as text or a number.
_INSTANT = _names("count d default first last length random")
_ITEMWISE = _names("batch items list map reject rejectattr reverse select selectattr slice")
_COMPARING = _names("dictsort max min sort sum unique")
_TEXTUAL = _names(
    "abs attr capitalize center e escape float forceescape format indent int join lower replace round safe string "
    "title tojson trim truncate upper wordcount"
)
_ATTRIBUTE_AT = {"join": 1, "max": 1, "min": 1, "sort": 2, "sum": 0, "unique": 1}  # among the arguments
_INSTANT_TESTS = _names(
    "boolean callable defined escaped false float integer iterable mapping none number sameas sequence string true "
    "undefined"
)
_SPLITTING = _names("partition rpartition rsplit split splitlines")
_STRING_METHODS = _SPLITTING | _names(
    "capitalize casefold center count endswith expandtabs find index isalnum isalpha isascii isdecimal isdigit "
    "isidentifier islower isnumeric isprintable isspace istitle isupper join ljust lower lstrip removeprefix "
    "removesuffix replace rfind rindex rjust rstrip startswith strip swapcase title upper zfill"
)
_LIST_METHODS, _DICT_METHODS = _names("copy count index"), _names("copy get items keys values")
LIST_CHANGES = ("append", "pop")  # of a template's own lists; transformers refuses them, but Kimi's templates use them
_METHODS = ((str, _STRING_METHODS), (list, _LIST_METHODS), (tuple, _LIST_METHODS), (dict, _DICT_METHODS))
_PADDING = _names("center ljust rjust zfill")
# At worst these try the whole argument at each character.
_SEARCHING = _names("lstrip rfind rindex rpartition rsplit rstrip strip trim")


def calculate(symbol: str, left: Any, right: Any) -> Any:
    budget = current.get()
    if isinstance(left, int | float) and isinstance(right, int | float):
        whole = isinstance(left, int) and isinstance(right, int)
        if symbol == "**" and whole and abs(left) > 1 and right > INTEGER_BITS:
            refuse(f"makes an integer of more than {INTEGER_BITS} bits")
    elif symbol == "+" and isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
        # Text that meets `safe` text is escaped.
        _copy(budget, len(left) + len(right), COPIED if type(left) is type(right) is str else SCANNED)
    elif symbol == "*":
        sequence, times = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(sequence, _SEQUENCES) and isinstance(times, int):
            _copy(budget, len(sequence) * max(times, 0), SCANNED)
    elif symbol == "%" and isinstance(left, str):
        _interpolate(budget, left, right)
    elif symbol == "-" and not isinstance(left, Undefined) and not isinstance(right, Undefined):
        raise TypeError("only numbers can be subtracted")  # the keys of a dict would make a set
    return budget.keep(_ARITHMETIC[symbol](left, right))


def compare(name: str, left: Any, right: Any) -> Any:
    budget = current.get()
    if name in ("in", "notin"):
        right = listed(right) if isinstance(right, Iterator) else right
        budget.weigh(left)
        budget.weigh(None if isinstance(right, dict) else right)
        return (left in right) == (name == "in")
    if isinstance(left, str) and isinstance(right, str):
        budget.spend(2 + min(len(left), len(right)) // SCANNED)
    elif isinstance(left, Sized) and isinstance(right, Sized):
        budget.weigh((left, right) if len(left) == len(right) else min(left, right, key=len))
    return _ORDERS[name](left, right)


def printable(value: Any) -> Any:
    """`value`, once turning it into text is known to be safe."""
    if type(value) is str:
        return value
    budget = current.get()
    budget.weigh(value)
    return budget.keep(str(value))


def concatenate(parts: Any) -> str:
    budget, length, texts = current.get(), 0, []
    for part in parts:
        texts.append(text := printable(part))
        budget.fit(length := length + len(text))
    budget.spend(4 + 2 * len(texts) + length // COPIED)
    return budget.keep("".join(texts))


def sliced(value: Any) -> Any:
    budget = current.get()
    if isinstance(value, _SEQUENCES):
        budget.spend(len(value) // (COPIED // 4 if isinstance(value, str) else SCANNED))
    return budget.keep(value)


def listed(value: Any) -> Any:
    """`value`, paid for item by item. What has no length until it is read becomes a list."""
    budget = current.get()
    if isinstance(value, Namespace):  # Python would call its `keys` or `items`, which the template chose
        raise TypeError("a namespace has no items")
    if isinstance(value, Sized):
        budget.spend(4 * len(value))
    return budget.keep_all(list(value)) if isinstance(value, Iterator | str) else value


def mapping(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`dict` and `namespace`."""
    budget, sources = current.get(), [listed(source) for source in args]
    for source in sources:
        budget.weigh(list(source) if isinstance(source, dict) else source)
        if not isinstance(source, dict):
            budget.spend(len(source) ** 2 // SCANNED)  # keys can be chosen to collide
            if any(isinstance(pair, Iterator) for pair in source):
                raise TypeError("a dict is made of pairs")
    return make(budget.keep(dict(*sources, **kwargs)))


def call_method(method: Any, args: Arguments, kwargs: Keywords) -> Any:
    budget, subject, name = current.get(), method.__self__, method.__name__
    if type(subject) is list and name in LIST_CHANGES:
        budget.spend(len(subject) // SCANNED)
        budget.weigh(args)
        return method(*args, **kwargs)
    if not any(isinstance(subject, kind) and name in names for kind, names in _METHODS):
        raise SecurityError(f"a chat template cannot call {type(subject).__name__}.{name}")
    if name == "join" and args:
        args = (listed(args[0]), *args[1:])
        budget.fit(len(subject) * len(args[0]))
    for argument in args[:1] if name == "get" else (*args, *kwargs.values()):
        budget.weigh(argument)
    if name == "copy":
        budget.spend(len(subject))
    elif not isinstance(subject, dict) and name not in ("startswith", "endswith"):
        _check_text(budget, name, subject, args, kwargs)
    result = method(*args, **kwargs)
    return budget.keep_all(result) if name in _SPLITTING else budget.keep(result)


def formatter(environment: Environment, pattern: str, by_name: bool) -> Function:
    """`pattern.format`, or `pattern.format_map`."""

    def fill(*args: Any, **kwargs: Any) -> str:
        budget = current.get()
        budget.spend(20 + len(pattern) // SCANNED + 10 * (pattern.count("{") + pattern.count("}")))
        escape = getattr(pattern, "escape", None)
        writer = _EscapingFormatter(environment, escape=escape) if escape else _Formatter(environment)
        text = writer.vformat(pattern, (), *args) if by_name else writer.vformat(pattern, args, kwargs)
        return budget.keep(type(pattern)(text))

    return fill


class _Formatter(SandboxedFormatter):
    length = 0

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> tuple[Any, str]:
        budget = current.get()
        budget.spend(20 + 4 * len(field_name))
        found = super().get_field(field_name, args, kwargs)
        self.length += budget.weigh(found[0]).length
        budget.fit(self.length)
        return found

    def format_field(self, value: Any, format_spec: str) -> Any:
        budget, width = current.get(), sum(map(_width, re.findall(r"\d+", format_spec[:100])))
        self.length += width if len(format_spec) < 100 else budget.length
        budget.fit(self.length)
        budget.spend(width // SCANNED)
        return super().format_field(value, format_spec)


class _EscapingFormatter(_Formatter, SandboxedEscapeFormatter):
    pass


def _width(digits: str) -> int:
    return int(digits or 0) if len(digits) < 20 else 10**20


def _copy(budget: Budget, length: int, per_step: int) -> None:
    budget.fit(length)
    budget.spend(4 + length // per_step)


def _interpolate(budget: Budget, pattern: str, values: Any) -> None:
    budget.spend(20 * (pattern.count("%") + pattern.count(")")))
    given = budget.weigh(values).length * (pattern.count("%") if isinstance(values, dict) else 1)
    widest = _largest(values) if isinstance(values, tuple) else 0
    widths = (widest if "*" in it else _width(it) for pair in _PERCENT_WIDTHS.findall(pattern) for it in pair)
    _copy(budget, len(pattern) + given + sum(widths), SCANNED)


def _largest(values: Arguments) -> int:
    return max((abs(it) if isinstance(it, int) else len(str(it)) for it in values if it is not None), default=0)


def _check_text(budget: Budget, name: str, subject: Any, args: Arguments, kwargs: Keywords) -> None:
    """Pays for a filter or a method that reads all of `subject`. Its arguments have been weighed."""
    length, values, depth = budget.weigh(subject)
    largest = _largest((*args, *kwargs.values()))
    if name in _PADDING:
        length += largest
    elif name == "expandtabs":
        length += subject.count("\t") * max(largest, 8)
    elif name == "indent":
        budget.spend(lines := len(str(subject).splitlines()) + 1)
        length += lines * max(largest, 4)
    elif name == "replace":
        given = dict(zip(("old", "new", "count"), args, strict=False)) | dict(kwargs)
        budget.spend(found := str(subject).count(str(given.get("old"))))
        length += found * len(str(given.get("new")))
    elif name == "join" and not isinstance(subject, str):
        length += len(subject) * largest
    elif name == "tojson":
        budget.spend(40 + values * (depth if args or kwargs.get("indent") is not None else 1))
        length += values * depth * largest
    elif name == "format":
        _interpolate(budget, str(subject), dict(kwargs) or args)
    elif name == "round" and largest > INTEGER_BITS:
        refuse(f"makes an integer of more than {INTEGER_BITS} bits")
    elif name in ("title", "wordcount"):
        budget.spend(2 * length)
    elif name in _SEARCHING:
        budget.spend(length * sum(len(it) for it in (*args, *kwargs.values()) if isinstance(it, str)) // 128)
    _copy(budget, length, SCANNED)


def _check_comparing(budget: Budget, name: str, keys: Any, args: Arguments, kwargs: Keywords) -> None:
    length, values, _ = budget.weigh(keys)
    if name in ("sort", "dictsort"):
        budget.spend((values + length // SCANNED) * len(keys).bit_length())
    elif name == "unique" and not all(isinstance(key, str) for key in keys):
        budget.spend(values * len(keys) // SCANNED)  # keys can be chosen to collide
    elif name == "sum" and not isinstance(start := kwargs.get("start", args[1] if args[1:] else 0), int | float):
        budget.spend((values + len(start)) * len(keys) // SCANNED)  # each list is copied into the next


def _run_filter(environment: Environment, name: str, function: Function, /, *given: Any, **kwargs: Any) -> Any:
    budget, at = current.get(), int(hasattr(function, "jinja_pass_arg"))
    passed, subject, args = given[:at], given[at], given[at + 1 :]
    budget.spend(12)
    for argument in (*args, *kwargs.values()):
        budget.weigh(argument)
    if name == "reverse" and isinstance(subject, str):
        budget.weigh(subject)
    elif name not in _TEXTUAL or name == "join" or (name == "tojson" and isinstance(subject, Iterator)):
        subject = listed(subject)
    read, place = subject, _ATTRIBUTE_AT.get(name)
    if place is not None and (attribute := kwargs.get("attribute", args[place] if args[place:] else None)) is not None:
        budget.spend(4 * len(str(attribute)))
        getter = make_multi_attrgetter if name == "sort" else make_attrgetter
        read = list(map(getter(environment, attribute), subject))
    if name in _TEXTUAL:
        _check_text(budget, name, read, args, kwargs)
    elif name in _COMPARING:
        by_key = name == "dictsort" and not args and not kwargs
        _check_comparing(budget, name, list(read) if by_key else read, args, kwargs)
    elif name in ("batch", "slice"):
        budget.spend(8 * _largest((*args, *kwargs.values())))
        return iter(listed(function(*passed, subject, *args, **kwargs)))
    elif name not in ("items", "list", "reverse") and isinstance(subject, Sized):
        path = args[0] if args else kwargs.get("attribute")
        budget.spend((8 + len(args) + len(kwargs)) * len(subject) + len(str(path)))
    result = function(*passed, subject, *args, **kwargs)
    return budget.keep_all(result) if name == "dictsort" else budget.keep(result)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def filters(environment: Environment) -> dict[str, Function]:
    table: dict[str, Any] = FILTERS | {"tojson": _tojson}
    # `wraps` carries over the mark by which Jinja knows to pass a context first.
    return {name: table[name] for name in _INSTANT} | {
        name: wraps(table[name])(partial(_run_filter, environment, name, table[name]))
        for name in _ITEMWISE | _COMPARING | _TEXTUAL
    }


def tests() -> dict[str, Function]:
    def weighing(test: Function) -> Function:
        def run(*args: Any) -> Any:
            current.get().weigh(args)
            return test(*args)

        return wraps(test)(run)

    table: dict[str, Any] = TESTS
    orders = {function: name for name, function in _ORDERS.items()}
    return {
        **{name: table[name] for name in _INSTANT_TESTS},
        **{name: weighing(table[name]) for name in ("filter", "lower", "test", "upper")},
        **{name: partial(compare, orders[test]) for name, test in table.items() if test in orders},
        "in": lambda value, seq: compare("in", value, seq),
        "divisibleby": lambda value, num: calculate("%", value, num) == 0,
        "even": lambda value: calculate("%", value, 2) == 0,
        "odd": lambda value: calculate("%", value, 2) == 1,
    }
