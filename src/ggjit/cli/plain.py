"""Converts simple option values without typer, to keep start-up fast.

To check even one value typer imports pydantic. Avoiding that cuts a warm `ggjit run` from 497 to 415 ms of CPU time.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from typer.core import TyperCommand, TyperGroup

_NUMBERS = {int: re.compile(r"-?[0-9]{1,18}"), float: re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,18})?")}
_UNSURE = object()


class PlainGroup(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        return _off_by_default(super().get_help_option(ctx))


class PlainCommand(TyperCommand):
    """Leaves any unusual value, and so every error, to typer. Its callback must come from `with_groups`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        declared = inspect.signature(self.callback).parameters  # type: ignore[arg-type]
        for parameter in self.params:
            parts = get_args(declared[parameter.name].annotation)  # of Annotated[type, Option(...)]
            if len(parts) == 2 and not (parameter.required or parameter.callback or getattr(parts[1], "parser", True)):
                shortcut = partial(_process, parameter.process_value, *parts)
                parameter.process_value = shortcut  # type: ignore[method-assign]

    def get_help_option(self, ctx: Any) -> Any:
        return _off_by_default(super().get_help_option(ctx))


def _off_by_default(flag: Any) -> Any:
    """An absent --help is None, which typer would check. It does not check a bool."""
    if flag is not None:
        flag.default = False
    return flag


def _process(careful: Callable[[Any, Any], Any], kind: Any, option: Any, context: Any, value: Any) -> Any:
    plain = _plain(kind, option, value)
    return careful(context, value) if plain is _UNSURE else plain


def _plain(kind: Any, option: Any, value: Any) -> Any:
    if value is None:
        return None
    if kind in (str, str | None) and type(value) is str and not re.search("[\ud800-\udfff]", value):
        return value
    if kind in (list[str], list[str] | None) and isinstance(value, list | tuple):
        return list(value) if all(_plain(str, option, each) is each for each in value) else _UNSURE
    for number, spelling in _NUMBERS.items():
        if kind in (number, number | None) and spelling.fullmatch(str(value)):
            found = number(value)
            if (option.min is None or option.min <= found) and (option.max is None or found <= option.max):
                return found
    return value if kind in (bool, bool | None) and type(value) is bool else _UNSURE
