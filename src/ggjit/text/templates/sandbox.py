"""The Jinja environment for chat templates: what they may use, all of it metered. Importing this loads Jinja."""

import json
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial, wraps
from types import BuiltinMethodType, MethodType
from typing import Any, NoReturn

from jinja2 import nodes, pass_eval_context
from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment, safe_range
from jinja2.utils import Cycler, Joiner, Namespace

from ggjit.errors import ArgumentError
from ggjit.text.templates import operations
from ggjit.text.templates.budget import MAX_DEPTH, SCANNED, Budget, current, refuse
from ggjit.text.templates.metering import AddHooks, MeteredGenerator, check_tree
from ggjit.text.templates.operations import compared, measure, run, searched, spend, to_text, track

Function = Callable[..., Any]
Renderer = Callable[[dict[str, Any], Budget], str]

MAX_SOURCE, MAX_TOKENS = 500_000, 50_000  # characters, and Jinja's tokens
MAX_DATE_PATTERN = 200  # characters; Python gives up on a date that is 256 times as long


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CONSTANT_TIME_FILTERS = _names("count d default first last length random")
_FILTERS = _names(
    "abs attr batch capitalize center dictsort e escape float forceescape format indent int items join list lower map "
    "max min reject rejectattr replace reverse round safe select selectattr slice sort string sum title tojson trim "
    "truncate unique upper wordcount"
)
_CONSTANT_TIME_TESTS = _names(
    "boolean callable defined escaped false float integer iterable mapping none number sameas sequence string true "
    "undefined"
)
_HAVE_ATTRIBUTES = (Namespace, LoopContext, Cycler, int, float)
_BOUND_METHODS = (BuiltinMethodType, MethodType)
_METHODS: dict[Any, frozenset[str]] = {
    str: _names(
        "capitalize casefold center count endswith expandtabs find format format_map index isalnum isalpha isascii "
        "isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join ljust lower lstrip "
        "partition removeprefix removesuffix replace rfind rindex rjust rpartition rsplit rstrip split splitlines "
        "startswith strip swapcase title upper zfill"
    ),
    (list, tuple): _names("copy count index"),
    dict: _names("copy get items keys values"),
    (LoopContext, Cycler): _names("changed cycle next reset"),
}


class _TokenLimit(Extension):
    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for count, token in enumerate(stream):
            if count == MAX_TOKENS:
                refuse(f"has more than {MAX_TOKENS:,} words and signs")
            yield token


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance variable

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Hides private names, under which a template could plant hooks such as `__html__` for unsandboxed code."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__class__", "_Namespace__attrs"):
            raise AttributeError(name)
        return super().__getattribute__(name)


class _Environment(SandboxedEnvironment):
    code_generator_class = MeteredGenerator
    intercepted_binops = frozenset(SandboxedEnvironment.default_binop_table)
    concat = staticmethod(operations.concatenate)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        operations.check_operator(operator, left, right)
        return track(self.binop_table[operator](left, right))

    def getitem(self, obj: Any, argument: Any) -> Any:
        spend(6)
        return super().getitem(obj, compared(argument))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return isinstance(obj, _HAVE_ATTRIBUTES) and not attr.startswith("_") and not isinstance(value, _BOUND_METHODS)

    def wrap_str_format(self, value: Any) -> Function | None:
        """Jinja passes every attribute through this, so a template gets a method only in its metered form."""
        if not isinstance(value, _BOUND_METHODS):
            return None
        subject, name = value.__self__, value.__name__
        # A template may change its own lists. transformers refuses that, but Kimi's templates do it.
        changes = name in ("append", "pop") and type(subject) is list and id(subject) in current.get().created
        if not changes and not any(isinstance(subject, kind) and name in names for kind, names in _METHODS.items()):
            return None
        if name in ("format", "format_map"):
            return lambda *args, **kwargs: self._format(subject, args, kwargs, by_name=name == "format_map")
        if name == "join":
            return lambda items: run(name, lambda listed, _: value(listed), items, subject)
        return lambda *args, **kwargs: run(name, lambda _, *a, **k: value(*a, **k), subject, *args, **kwargs)

    def _format(self, pattern: Any, args: Any, kwargs: Any, by_name: bool) -> Any:
        spend(len(pattern) + measure([args, kwargs])[0] * pattern.count("!") // SCANNED)  # for each `!r`
        escape = getattr(pattern, "escape", None)
        formatter = operations.EscapeFormatter(self, escape=escape) if escape else operations.Formatter(self)
        text = formatter.vformat(pattern, (), *args) if by_name else formatter.vformat(pattern, args, kwargs)
        return type(pattern)(text)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = current.get()
        budget.spend(30 + (len(function.arguments) if isinstance(function, Macro) else 0))
        budget.depth += 1
        if budget.depth > MAX_DEPTH:
            refuse(f"nests calls more than {MAX_DEPTH} deep")
        result = context.call(function, *args, **kwargs)
        budget.depth -= 1
        return budget.track(result)


def _metered_filter(name: str, function: Function) -> Function:
    at = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters a context first; `wraps` copies the mark
    return wraps(function)(lambda *args, **kwargs: run(name, partial(function, *args[:at]), *args[at:], **kwargs))


def _metered_test(name: str, function: Function) -> Function:
    def test(*args: Any) -> Any:
        if name in ("divisibleby", "even", "odd"):  # these apply `%`, which formats a text
            operations.check_operator("%", args[0], args[-1] if args[1:] else 2)
        return function(*map(compared, args[:-1]), (searched if name == "in" else compared)(args[-1]))

    return wraps(function)(test)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _dict(pairs: Any = (), /, **items: Any) -> Any:
    """`dict` itself would give a template its methods, such as `dict.update`."""
    return track((run("copy" if isinstance(pairs, dict) else "dict", dict, pairs) if pairs != () else {}) | items)


def _raise_exception(message: object) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {to_text(message)[:1000]!r}")


def _strftime_now(pattern: str) -> str:
    if len(pattern) > MAX_DATE_PATTERN:
        refuse(f"has a pattern for a date of more than {MAX_DATE_PATTERN} characters")
    spend(20 + 20 * len(pattern))
    return datetime.now().strftime(pattern)


def compile_template(source: str) -> Renderer:
    if len(source) > MAX_SOURCE:
        refuse(f"has {len(source):,} characters, and at most {MAX_SOURCE:,} are read")
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_TokenLimit, _Generation, loopcontrols],
        optimized=False,
        # Jinja evaluates `{{ }}` while compiling, unless this needs a context.
        finalize=pass_eval_context(lambda _, value: to_text(value)),
    )
    filters: dict[str, Any] = environment.filters | {"tojson": _tojson}
    environment.filters = {name: filters[name] for name in _CONSTANT_TIME_FILTERS}
    environment.filters |= {name: _metered_filter(name, filters[name]) for name in _FILTERS}
    tests: dict[str, Any] = environment.tests
    tests |= {name: _metered_test(name, tests[name]) for name in tests.keys() - _CONSTANT_TIME_TESTS}
    environment.globals = {
        "raise_exception": _raise_exception,
        "strftime_now": _strftime_now,
        "range": safe_range,
        "dict": _dict,
        "namespace": lambda *args, **kwargs: _Namespace(_dict(*args, **kwargs)),
        "cycler": lambda *items: Cycler(*track(items)),
        "joiner": lambda sep=", ": Joiner(sep),
    }
    try:
        tree = environment.parse(source)
    except RecursionError:
        refuse("nests too deep to be read")
    check_tree(tree)
    AddHooks().visit(tree)
    template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]

    def render(context: dict[str, Any], budget: Budget) -> Any:
        token = current.set(budget)
        try:
            # `Template.render` would rewrite an error's traceback, at a cost for each frame and line.
            return operations.concatenate(template.root_render_func(template.new_context(context)))
        finally:
            current.reset(token)
            budget.created.clear()  # an error's traceback refers to the budget

    return render
