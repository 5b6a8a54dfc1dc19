"""The Jinja environment that chat templates are written for. Importing it loads Jinja."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ggjit.errors import ArgumentError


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


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, escapes no HTML and keeps the order of keys."""
    value = list(value) if isinstance(value, Iterator) else value  # what `map` and `select` give
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {str(message)!r}")


def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        namespace=_Namespace,
        # The class itself would hand over `dict.update`, which the sandbox forbids only on instances.
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
    )
    return environment.from_string(source)
