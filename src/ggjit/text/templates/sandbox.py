"""The Jinja environment that chat templates are written for, with bounds on all they do. Importing it loads Jinja."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NoReturn

from jinja2 import Undefined, nodes, pass_eval_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Cycler, Joiner, Namespace

from ggjit.errors import ArgumentError
from ggjit.text.templates import operations
from ggjit.text.templates.budget import DEEPEST, Budget, current, refuse
from ggjit.text.templates.metering import MeteredGenerator, check_tree

Renderer = Callable[[dict[str, Any], Budget], str]

LONGEST_SOURCE, MOST_WORDS = 500_000, 50_000  # characters, and Jinja's tokens
LONGEST_DATE = 200  # characters of a pattern; Python gives up on a date that is 256 times as long

_METHODS = (BuiltinMethodType, MethodType)
_HAVE_ATTRIBUTES = (str, int, float, list, tuple, dict, Cycler, Macro)


class _Counting(Extension):
    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for count, word in enumerate(stream):
            if count == MOST_WORDS:
                refuse(f"has more than {MOST_WORDS:,} words and signs")
            yield word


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

    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds can change after it has been weighed


class _Environment(ImmutableSandboxedEnvironment):
    code_generator_class = MeteredGenerator
    intercepted_binops = operations.OPERATORS

    # For the generated code.
    concat = staticmethod(operations.concatenate)
    compare = staticmethod(operations.compare)
    listed = staticmethod(operations.listed)
    sliced = staticmethod(operations.sliced)

    def spend(self, steps: int) -> None:
        current.get().spend(steps)

    def keep(self, value: Any) -> Any:
        return current.get().keep(value)

    def weighed(self, value: Any) -> Any:
        value = operations.listed(value) if isinstance(value, Iterator) else value
        current.get().weigh(value)
        return value

    def joined(self, *parts: Any) -> str:
        return operations.concatenate(parts)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return operations.calculate(operator, left, right)

    def getitem(self, obj: Any, argument: Any) -> Any:
        budget = current.get()
        budget.spend(8)
        if type(argument) is not int and (type(argument) is not str or len(argument) > 100):
            budget.weigh(argument)
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (_Namespace, LoopContext):  # Jinja's own check is slow, and these are what templates read most
            return not attr.startswith("_")
        if type(obj) is list and attr in operations.LIST_CHANGES:
            return current.get().made(obj)
        return isinstance(obj, _HAVE_ATTRIBUTES) and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        formats = isinstance(value, _METHODS) and value.__name__ in ("format", "format_map")
        if formats and isinstance(value.__self__, str):
            return operations.formatter(self, value.__self__, value.__name__ == "format_map")
        return None

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = current.get()
        budget.spend(30 + (len(function.arguments) if isinstance(function, Macro) else 0))
        kwargs.pop("_loop_vars", None)
        if isinstance(function, _METHODS):
            if not isinstance(function.__self__, LoopContext | Cycler):
                return operations.call_method(function, args, kwargs)
            if function.__name__ == "changed":
                budget.weigh(args)
        # The only plain functions within reach are those of this module.
        elif not isinstance(function, Macro | LoopContext | Joiner | FunctionType | partial | Undefined):
            raise SecurityError(f"a chat template cannot call a {type(function).__name__}")
        budget.depth += 1
        if budget.depth > DEEPEST:
            refuse(f"nests calls more than {DEEPEST} deep")
        result = context.call(function, *args, **kwargs)
        budget.depth -= 1
        return budget.keep(result)


def _raise_exception(message: object) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {operations.printable(message)[:1000]!r}")


def _strftime_now(pattern: str) -> str:
    if len(pattern) > LONGEST_DATE:
        refuse(f"has a pattern for a date of more than {LONGEST_DATE} characters")
    current.get().spend(20 + 20 * len(pattern))
    return datetime.now().strftime(pattern)


def compile_template(source: str) -> Renderer:
    if len(source) > LONGEST_SOURCE:
        refuse(f"has {len(source):,} characters, and at most {LONGEST_SOURCE:,} are read")
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_Counting, _Generation, loopcontrols],
        optimized=False,
        # Jinja evaluates `{{ }}` while compiling, unless this needs a context.
        finalize=pass_eval_context(lambda _, value: operations.printable(value)),
    )
    environment.filters = operations.filters(environment)
    environment.tests = dict(operations.tests())
    environment.globals = {
        "raise_exception": _raise_exception,
        "strftime_now": _strftime_now,
        "range": safe_range,
        # The classes themselves would hand over their methods, such as `dict.update`.
        "namespace": partial(operations.mapping, _Namespace),
        "dict": partial(operations.mapping, lambda made: made),
        "cycler": lambda *items: Cycler(*current.get().keep(items)),
        "joiner": lambda sep=", ": Joiner(sep),
    }
    try:
        tree = environment.parse(source)
    except RecursionError:
        refuse("nests too deep to be read")
    check_tree(tree)
    template = environment.from_string(tree)

    def render(context: dict[str, Any], budget: Budget) -> str:
        token = current.set(budget)
        try:
            # `Template.render` would rewrite an error's traceback, at a cost for each frame and line.
            return operations.concatenate(template.root_render_func(template.new_context(context)))
        finally:
            current.reset(token)
            budget.release()

    return render
