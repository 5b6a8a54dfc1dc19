"""Options that several commands take, and the means to declare a group of them once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option("--device", "-dev", metavar="NAME", help="A name that `ggjit devices` lists.")]
Quant = Annotated[
    str | None,
    Option("--quant", metavar="TYPE", help="Convert the weights to a type such as q4_k_m, q4_0, q8_0 or f16."),
]
CacheType = Annotated[
    str,
    Option("--cache-type", "-ctk", metavar="TYPE", help="Keep keys and values as f16, or as q8_0 in half the memory."),
]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` for typer: each parameter that is a dataclass is replaced by its fields, and is built from them."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if dataclasses.is_dataclass(each.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def call(**given: Any) -> None:
        built = {name: group(**{field: given.pop(field) for field in members[name]}) for name, group in groups.items()}
        command(**built, **given)

    flat = [
        member.replace(kind=member.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for member in members.get(name, {name: parameter}).values()
    ]
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call
